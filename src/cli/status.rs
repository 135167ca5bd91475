//! `xskfw status`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use strum::IntoEnumIterator;

use super::table::{Table, scaled};
use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::report::Status;
use crate::model::printable;
use crate::offload::Action;

pub fn run(config: &Config, json: bool, audit: bool) -> Result<ExitCode> {
    let mut healthy = false;
    super::ask(config, if audit { &Request::Audit } else { &Request::Status }, |line| {
        let status: Status = serde_json::from_str(line)?;
        healthy = status.healthy;
        Ok(if json { writeln!(io::stdout(), "{line}") } else { print(&mut io::stdout().lock(), &status) }?)
    })?;
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { rules, alerts, flows, .. } = status;
    let health = if status.healthy { "Every queue is forwarding" } else { "NOT every queue is forwarding" };
    writeln!(out, "{health}: {}.", printable(&status.forwarding.to_string()))?;
    writeln!(
        out,
        "Rules: {} loaded, {} skipped. Alerts: {} raised, {} lost. Flows: {} of {}.",
        rules.loaded, rules.skipped, alerts.raised, alerts.lost, flows.active, flows.max
    )?;
    writeln!(out, "{}", status.held)?;
    status.failover.iter().try_for_each(|standing| writeln!(out, "{standing}"))?;
    if status.log_records_lost > 0 {
        writeln!(out, "Warning: {} log records were lost to a slow or full disk.", status.log_records_lost)?;
    }
    if status.copies.lost > 0 {
        writeln!(
            out,
            "Warning: captures or the mirror fell behind, and lost {} copies.",
            status.copies.lost
        )?;
    }
    status.warnings.iter().try_for_each(|warning| writeln!(out, "Warning: {}", printable(warning)))?;

    let mut ports = Table::new(["PORT", "DRIVER", ">QUEUES", "XDP", "SOCKETS", "OFFLOAD BY", "STATE"]);
    for port in &status.ports {
        let xdp = if port.native_xdp { "native" } else { "generic" };
        let sockets = if port.zero_copy { "zero-copy" } else { "copy mode" };
        let state = port.problem.as_deref().unwrap_or("forwarding");
        ports.row([&port.name, &port.driver, &port.queues, &xdp, &sockets, &port.offload, &state]);
    }
    let mut workers =
        Table::new([">WORKER", ">CPU", ">PACKETS", ">BYTES", ">HANDED OVER", ">FLOWS", "STATE"]);
    for (number, worker) in status.workers.iter().enumerate() {
        let state = if worker.alive { "running" } else { "hung" };
        workers.row([
            &number,
            &worker.cpu,
            &worker.packets,
            &worker.bytes,
            &worker.handed_over,
            &worker.flows,
            &state,
        ]);
    }
    let mut actions = Table::new(["XDP ACTION", ">PACKETS", ">BYTES", ">PACKETS/S", ">BIT/S"]);
    for (name, traffic) in Action::iter().filter_map(|action| status.xdp.get_key_value(<&str>::from(action)))
    {
        actions.row([
            name,
            &traffic.packets,
            &traffic.bytes,
            &scaled(traffic.rate.pps),
            &scaled(traffic.rate.bps),
        ]);
    }
    write!(out, "\n{ports}\n{workers}\n{actions}")?;
    print_counts(out, ["DROPPED BY WORKERS", ">PACKETS"], &status.drops)?;
    print_counts(out, ["LIMIT REACHED", ">TIMES"], &status.limits)
}

fn print_counts(
    out: &mut impl Write,
    titles: [&'static str; 2],
    counts: &BTreeMap<String, u64>,
) -> io::Result<()> {
    let mut table = Table::new(titles);
    counts.iter().filter(|(_, count)| **count > 0).for_each(|(name, count)| table.row([name, count]));
    if table.is_empty() { Ok(()) } else { write!(out, "\n{table}") }
}
