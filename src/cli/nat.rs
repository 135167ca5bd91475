//! `xskfw nat`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;

use super::table::{Table, endpoint};
use crate::config::Config;
use crate::daemon::control::Request;
use crate::nat::{Grant, Kind, Mapping, Usage};
use crate::output::mappings::{self, Holder, Question};

#[derive(Debug, Args)]
pub struct Nat {
    /// List each mapping, instead of each outside address
    #[arg(long, conflicts_with = "who")]
    mappings: bool,
    /// Search the mapping log for who had this outside address and port
    #[arg(long, value_name = "ADDRESS:PORT")]
    who: Option<SocketAddr>,
    /// At this time, such as 2027-01-04T09:30:00Z; without an offset it is local [default: now]
    #[arg(long, value_name = "TIME", requires = "who", value_parser = time)]
    at: Option<Timestamp>,
    /// Only for tcp, udp or icmp
    #[arg(long, requires = "who")]
    proto: Option<Kind>,
    /// The logs to search, plain or gzipped [default: nat.log and its rotations in the log folder]
    #[arg(requires = "who")]
    files: Vec<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn time(text: &str) -> Result<Timestamp, jiff::Error> {
    let local = |_| {
        text.parse::<jiff::civil::DateTime>().and_then(|time| jiff::tz::TimeZone::system().to_timestamp(time))
    };
    text.parse().or_else(local)
}

pub fn run(config: &Config, nat: &Nat) -> Result<ExitCode> {
    match nat.who {
        Some(end) => search(config, nat, end),
        None if nat.mappings => {
            let titles = ["PROTO", "INSIDE", "OUTSIDE", ">FLOWS"];
            super::list(config, &Request::Mappings, nat.json, titles, |table, each: &Mapping| {
                let inside = SocketAddr::new(each.inside_ip, each.inside_port);
                table.row([
                    &each.proto,
                    &inside,
                    &SocketAddr::new(each.outside_ip, each.outside_port),
                    &each.flows,
                ]);
            })
        }
        None => {
            let titles = ["OUTSIDE", ">SUBSCRIBERS", ">TCP", ">UDP", ">ICMP", ">PORTS EACH"];
            super::list(config, &Request::Nat, nat.json, titles, |table, each: &Usage| {
                table.row([
                    &each.outside_ip,
                    &each.subscribers,
                    &each.tcp,
                    &each.udp,
                    &each.icmp,
                    &each.ports,
                ]);
            })
        }
    }
}

fn search(config: &Config, nat: &Nat, end: SocketAddr) -> Result<ExitCode> {
    let mut files = nat.files.clone();
    if files.is_empty() {
        let log = config.paths.live_logs().join(mappings::FILE);
        files.extend(glob::glob(&format!("{}*", glob::Pattern::escape(&log.to_string_lossy())))?.flatten());
        ensure!(
            !files.is_empty(),
            "there is no {}; name the log, or set `log = true` in [[nat.source]]",
            log.display()
        );
    }
    let time = nat.at.unwrap_or_else(Timestamp::now);
    let answer =
        mappings::who_had(&Question { address: end.ip(), port: end.port(), proto: nat.proto, time }, &files)?;
    let mut table = Table::new(["PROTO", "INSIDE", "OUTSIDE PORTS", "FROM", "UNTIL", "NOTES"]);
    for holder in &answer.holders {
        if nat.json {
            writeln!(io::stdout(), "{}", serde_json::to_string(holder)?)?;
        }
        add(&mut table, holder);
    }
    if answer.missing > 0 {
        eprintln!("xskfw: warning: {} lines of the log are missing", answer.missing);
    }
    ensure!(!table.is_empty(), "the log shows nobody with {end} at {time}");
    if !nat.json {
        write!(io::stdout(), "{table}")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn add(table: &mut Table<6>, holder: &Holder) {
    let Grant { proto, inside_ip, inside_port, outside_ports: [first, last], .. } = holder.grant;
    let shown = |time: Option<Timestamp>| time.map_or("-".into(), |time| time.to_string());
    table.row([
        &proto.map_or("any".into(), |proto| proto.to_string()),
        &endpoint(inside_ip, inside_port),
        &if first == last { first.to_string() } else { format!("{first}-{last}") },
        &shown(holder.from),
        &shown(holder.until),
        &if holder.certain { "" } else { "uncertain: lines are missing in this time" },
    ]);
}
