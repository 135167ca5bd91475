//! xskfw beside Suricata, nftables and bare forwarders. docs/performance.md describes the method.
//!
//! An argument selects the rows that have it in their name. `ROUNDS` sets how often each is repeated, and
//! `BASELINE` names another build of xskfw to compare with.

mod burst;
mod commands;
mod contender;
mod crafted;
mod failover;
mod firewall;
mod hold;
mod made;
mod probe;
mod protocols;
mod replay;
mod report;
mod soak;
mod sockets;
mod threads;
mod traffic;
mod watching;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use xskfw::model::Path::{Inspect, Kernel, Local, Offload};

use contender::Contender::{self, *};
use contender::Joint::*;
use firewall::Job;
use report::Samples;
use traffic::Traffic;

const INSPECTORS: &[Contender] = &[SuricataAfPacket, SuricataNfqueue, BareAfXdp];
const TRANSLATORS: &[Contender] = &[Nftables, BareXdp];
const CONNECTIONS: u32 = 944_000;
const FLOWS: Traffic = Traffic::USUAL;

/// Each can match on every flow, so none leaves inspection.
const TWO_RULES: &str = r#"
drop ip any any -> any any (msg:"Forbidden"; content:"forbidden!"; sid:1;)
alert ip any any -> any any (msg:"Watched"; content:"/etc/shadow"; nocase; sid:2;)
"#;

/// Beside xskfw as a router that offloads.
const ROUTERS: &[Contender] = &[On(Routed, Inspect), On(Routed, Local), On(Routed, Kernel), Nftables];
const WIRES: &[Contender] = &[On(Wire, Inspect), On(Wire, Local), On(Wire, Offload)];
const BRIDGES: &[Contender] =
    &[On(Bridged, Inspect), On(Bridged, Local), On(Bridged, Kernel), On(Bridged, Offload), LinuxBridge];

fn paths(others: &[Contender]) -> Result<Vec<(String, Samples)>> {
    let title = |traffic| format!("{traffic}, tracked only; the first line is routed and offloaded");
    Ok(vec![
        (title("one TCP stream"), sockets::iperf3(others, Job::Track)?),
        (title("64-byte UDP packets of 10,000 flows"), burst::compare(others, Job::Track, FLOWS)?),
    ])
}

/// The usual traffic with one thing changed, on each path.
fn shapes() -> Result<Vec<(String, Samples)>> {
    let sizes = [64, 512, 1500, 9000].map(|size| Traffic { size, ..FLOWS });
    let counts = [1, 1_000_000].map(|flows| Traffic { flows, ..FLOWS });
    let room = firewall::conntrack_room()?;
    let measure = |traffic: Traffic| {
        let others = [On(Routed, Inspect), On(Routed, Local), Nftables];
        let others = &others[..if traffic.flows > room { 2 } else { 3 }];
        Ok((format!("{traffic}; the first line is offloaded"), burst::compare(others, Job::Track, traffic)?))
    };
    sizes.into_iter().chain([Traffic { ipv6: true, ..FLOWS }]).chain(counts).map(measure).collect()
}

/// Its name, and what makes its tables, each with a title.
type Row = (&'static str, fn() -> Result<Vec<(String, Samples)>>);

fn table(title: &str, samples: Result<Samples>) -> Result<Vec<(String, Samples)>> {
    Ok(vec![(title.into(), samples?)])
}

const ROWS: &[Row] = &[
    ("inspect-packets", || {
        let samples = burst::compare(INSPECTORS, Job::Inspect(TWO_RULES), FLOWS);
        table("64-byte UDP packets of 10,000 flows, two content rules", samples)
    }),
    ("inspect-iperf3", || {
        table("one TCP stream, two content rules", sockets::iperf3(INSPECTORS, Job::Inspect(TWO_RULES)))
    }),
    ("offload-packets", || {
        let samples = burst::compare(TRANSLATORS, Job::Masquerade, FLOWS);
        table("64-byte UDP packets of 10,000 flows, masqueraded", samples)
    }),
    ("offload-iperf3", || {
        table("one TCP stream, masqueraded", sockets::iperf3(TRANSLATORS, Job::Masquerade))
    }),
    ("offload-connections", || {
        let tracked = CONNECTIONS.min(firewall::conntrack_room()?);
        let title = |count| format!("64-byte TCP packets of {count} connections behind a pool");
        let beside = burst::compare(TRANSLATORS, Job::Pool, Traffic { flows: tracked, tcp: true, ..FLOWS })?;
        if tracked == CONNECTIONS {
            return table(&title(tracked), Ok(beside));
        }
        let alone = burst::compare(&[], Job::Pool, Traffic { flows: CONNECTIONS, tcp: true, ..FLOWS })?;
        Ok(vec![(title(tracked) + ", near conntrack's limit here", beside), (title(CONNECTIONS), alone)])
    }),
    ("offload-ping-pong", || sockets::ping_pong("512 bytes, masqueraded", &[Nftables], Job::Masquerade)),
    ("inspect-ping-pong", || {
        sockets::ping_pong(
            "512 bytes, two content rules",
            &[SuricataAfPacket, SuricataNfqueue],
            Job::Inspect(TWO_RULES),
        )
    }),
    ("inspect-round-trip", || {
        let samples = sockets::round_trip(INSPECTORS, Job::Inspect(TWO_RULES));
        table("99th percentile of one client beside a TCP stream, two content rules", samples)
    }),
    ("worker-packets", || {
        let samples = burst::compare(&[On(Routed, Local), On(Wire, Local), BareAfXdp], Job::Track, FLOWS);
        table("64-byte UDP packets of 10,000 flows, no rules; the first line is offloaded", samples)
    }),
    ("paths-routed", || paths(ROUTERS)),
    ("paths-wire", || paths(WIRES)),
    ("paths-bridged", || paths(BRIDGES)),
    ("paths-one-port", || paths(&[On(OnePort, Inspect), On(OnePort, Local), On(OnePort, Kernel), Nftables])),
    ("shapes", shapes),
    ("flow-commands", commands::with_flows),
    ("capture-unheard", || {
        table(
            "64-byte UDP packets of 10,000 offloaded flows, with nobody listening",
            watching::idle_capture(),
        )
    }),
    ("capture-stream", || {
        let (rates, lost) = watching::capturing()?;
        table(&format!("TCP offered at 1 Gbit/s; {:.2}% of the copies were lost", 100.0 * lost), Ok(rates))
    }),
    ("eve-live", || table("short HTTP connections, all of the process's CPU time", watching::full_eve())),
    ("hold", hold::measure),
    ("failover", failover::measure),
    ("soak", soak::measure),
    ("et-open-reloads", soak::reloads),
    ("idle", || table("no traffic", sockets::idle(&[SuricataAfPacket], Job::Inspect(TWO_RULES)))),
    ("et-open-packets", || {
        let samples =
            burst::compare(INSPECTORS, Job::Inspect(&(TWO_RULES.to_owned() + &replay::et_open()?)), FLOWS);
        table("64-byte UDP packets of 10,000 flows, ET Open", samples)
    }),
    ("et-open-iperf3", || {
        let rules = TWO_RULES.to_owned() + &replay::et_open()?;
        table("one TCP stream, ET Open", sockets::iperf3(INSPECTORS, Job::Inspect(&rules)))
    }),
    ("et-open-replay", replay::compare),
    ("et-open-workers", replay::workers),
    ("et-open-eve", replay::full_eve),
    ("et-open-commands", commands::with_rules),
    ("protocols", protocols::compare),
    ("crafted", crafted::compare),
];

fn main() -> ExitCode {
    let wanted: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let mut outcome = ExitCode::SUCCESS;
    for &(name, row) in ROWS.iter().filter(|(name, _)| wanted.iter().all(|word| name.contains(word))) {
        if (name.starts_with("et-open") || matches!(name, "protocols" | "crafted")) && !replay::has_data() {
            println!("{name}: not run, because it needs ../shared/et-open and ../shared/traffic\n");
            continue;
        }
        match row() {
            Ok(tables) => {
                for (title, samples) in tables {
                    println!("{name}: {title}\n{samples}");
                    if samples.has_fallen() {
                        outcome = ExitCode::FAILURE;
                    }
                }
            }
            Err(error) => {
                println!("{name}: FAILED: {error:#}\n");
                outcome = ExitCode::FAILURE;
            }
        }
    }
    outcome
}
