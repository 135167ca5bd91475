//! `xskfw drops` and `xskfw kill`.

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use ipnet::IpNet;

use super::flows;
use super::table::endpoint;
use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::inquiry::{DropReport, Selection};

#[derive(Debug, Args)]
pub struct Filter {
    /// Only with this inside address or prefix at either end
    #[arg(long, value_name = "ADDRESS", value_parser = prefix)]
    host: Option<IpNet>,
    /// And with this at the other
    #[arg(long, value_name = "ADDRESS", value_parser = prefix)]
    peer: Option<IpNet>,
    /// Only with this port at either end
    #[arg(long)]
    port: Option<u16>,
    /// Only of this protocol
    #[arg(long, ignore_case = true, value_parser = ["tcp", "udp", "icmp", "sctp", "gre", "esp"])]
    proto: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn prefix(text: &str) -> Result<IpNet, ipnet::AddrParseError> {
    text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse())
}

impl Filter {
    fn selection(&self) -> Selection {
        Selection {
            host: self.host,
            peer: self.peer,
            port: self.port,
            proto: self.proto.as_deref().map(str::to_lowercase),
        }
    }
}

pub fn drops(config: &Config, filter: &Filter) -> Result<ExitCode> {
    let titles = ["TIME", ">PACKETS", "STAGE", "REASON", "PORT", "PROTO", "FROM", "TO", "RULE"];
    let zone = jiff::tz::TimeZone::system();
    super::list(
        config,
        &Request::Drops(filter.selection()),
        filter.json,
        titles,
        |table, each: &DropReport| {
            let end =
                |ip: Option<IpAddr>, port| ip.map_or(String::new(), |ip| endpoint(ip, port).to_string());
            let line = each.line.map_or(String::new(), |line| format!(", line {line}"));
            let rule = each
                .rule
                .as_ref()
                .map(|rule| format!("{rule}{line}"))
                .or(each.sid.map(|sid| format!("sid {sid}")));
            table.row([
                &zone.to_datetime(each.timestamp).strftime("%m-%d %H:%M:%S"),
                &each.packets,
                &each.stage,
                &each.reason,
                &each.in_iface.as_deref().unwrap_or_default(),
                &each.proto.as_deref().unwrap_or_default(),
                &end(each.src_ip, each.src_port),
                &end(each.dest_ip, each.dest_port),
                &rule.unwrap_or_default(),
            ]);
        },
    )
}

pub fn kill(config: &Config, filter: &Filter, reset: bool) -> Result<ExitCode> {
    let selection = filter.selection();
    ensure!(!selection.is_everything(), "say which flows to end, with --host, --peer, --port or --proto");
    super::list(config, &Request::Kill { selection, reset }, filter.json, flows::TITLES, flows::add)
}
