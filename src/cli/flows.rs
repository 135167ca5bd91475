//! `xskfw flows`.

use std::io::{self, BufWriter, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::Result;

use super::table::Table;
use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::report::{Counts, FlowReport};

/// A longer listing is printed in parts, each with its own heading.
const PART: usize = 10_000;
const TITLES: [&str; 8] = [
    "PROTO",
    "CLIENT",
    "SERVER",
    "PATH",
    "STATE",
    ">TO SERVER (WORKER/XDP)",
    ">TO CLIENT (WORKER/XDP)",
    "NOTES",
];

pub fn run(config: &Config, json: bool) -> Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut table = Table::new(TITLES);
    super::ask(config, &Request::Flows, |line| {
        if json {
            return Ok(writeln!(out, "{line}")?);
        }
        if table.len() == PART {
            writeln!(out, "{}", std::mem::replace(&mut table, Table::new(TITLES)))?;
        }
        add(&mut table, &serde_json::from_str(line)?);
        Ok(())
    })?;
    if !json {
        write!(out, "{table}")?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn add(table: &mut Table<8>, flow: &FlowReport) {
    let has_ports = matches!(flow.proto.as_str(), "TCP" | "UDP" | "SCTP");
    let end =
        |ip: IpAddr, port| if has_ports { SocketAddr::new(ip, port).to_string() } else { ip.to_string() };
    let packets = |counts: &Counts| format!("{}/{}", counts.worker_packets, counts.xdp_packets);
    let notes = [
        flow.nat.as_ref().map(|nat| format!("leaves as {}", end(nat.src_ip, nat.src_port))),
        flow.sid.map(|sid| format!("sid {sid}")),
        flow.why.clone(),
    ];
    table.row([
        &flow.proto,
        &end(flow.src_ip, flow.src_port),
        &end(flow.dest_ip, flow.dest_port),
        &flow.path,
        &flow.state,
        &packets(&flow.to_server),
        &packets(&flow.to_client),
        &notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]);
}
