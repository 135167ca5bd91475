//! `xskfw flows`.

use std::fmt;
use std::process::ExitCode;

use anyhow::Result;

use super::table::{Table, endpoint};
use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::report::{Counts, FlowReport};

pub const TITLES: [&str; 8] = [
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
    super::list(config, &Request::Flows, json, TITLES, add)
}

pub fn add(table: &mut Table<8>, flow: &FlowReport) {
    let end = |ip, port| endpoint(ip, flow.has_ports().then_some(port));
    let packets = |&Counts { worker_packets, xdp_packets, .. }| {
        fmt::from_fn(move |f| write!(f, "{worker_packets}/{xdp_packets}"))
    };
    let notes = [
        flow.nat.and_then(|nat| Some(format!("leaves as {}", end(nat.src_ip?, nat.src_port?)))),
        flow.nat.and_then(|nat| Some(format!("reached as {}", end(nat.dest_ip?, nat.dest_port?)))),
        flow.rule.as_ref().map(|rule| format!("policy {rule}")),
        (flow.mark != 0).then(|| format!("mark {:#x}", flow.mark)),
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
