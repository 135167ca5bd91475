//! The log files of a running firewall.

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{Lab, Layout, SERVER, WAN, Wiring, wait_until};

use crate::support::*;

const PINGS: &str = "alert icmp any any -> any any (msg:\"Ping\"; itype:8; sid:1;)";

fn ping(lab: &Lab, count: u32) -> Result<()> {
    // ping waits for its last answer only twice as long as for the others, so the answers are counted afterwards.
    let answered = || {
        let counters = lab.client.run("nstat -asz IcmpInEchoReps").unwrap();
        counters.split_whitespace().filter_map(|word| word.parse::<u32>().ok()).next().unwrap()
    };
    let before = answered();
    lab.client.run(&format!("ping -q -f -W 30 -c {count} {}", SERVER.ipv4))?;
    assert!(wait_until(|| answered() == before + count), "{} of {count}", answered() - before);
    Ok(())
}

#[test]
fn a_hangup_reopens_rotated_logs() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let mut daemon = start(&lab, BOTH_PORTS, PINGS)?;
    ping(&lab, 2)?;
    assert!(wait_until(|| daemon.eve().is_ok_and(|records| records.len() == 2)));
    lab.firewall.run("cd /run/log; mv fast.log fast.log.1; mv eve.json eve.json.1")?;
    daemon.process.signal(Signal::SIGHUP)?;
    assert!(wait_until(|| daemon.eve().is_ok()));
    ping(&lab, 3)?;
    assert!(wait_until(|| daemon.eve().is_ok_and(|records| records.len() == 3)));
    assert_eq!(daemon.fast_log()?.lines().count(), 3);
    assert_eq!(lab.firewall.read("/run/log/eve.json.1")?.lines().count(), 2);
    Ok(())
}

#[test]
fn a_full_disk_loses_whole_counted_lines_and_no_traffic() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.run("mkdir /run/log; mount -t tmpfs -o size=16k tmpfs /run/log")?;
    let daemon = start(&lab, BOTH_PORTS, PINGS)?;
    ping(&lab, 200)?;
    let counts = || -> Result<_> {
        let written = daemon.eve()?.len() + daemon.fast_log()?.lines().count();
        Ok((written as u64, daemon.status()?["log_records_lost"].as_u64().unwrap()))
    };
    assert!(
        wait_until(|| counts().is_ok_and(|(written, lost)| written + lost == 400 && lost > 0)),
        "{:?}",
        counts()
    );
    assert!(daemon.process.stderr().contains("No space left"));
    Ok(())
}

#[test]
fn a_stalled_disk_does_not_stall_forwarding() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.run("mkdir /run/log; mkfifo /run/log/eve.json")?;
    let _never_reads = lab.firewall.start("sleep 600 <>/run/log/eve.json")?;
    // The limit on the rate of alerts would keep them from filling the log's queue.
    let daemon = configured(&lab, "rules.work.per-byte = 0", BOTH_PORTS, PINGS)?;
    ping(&lab, 40_000)?;
    let alerts = &daemon.status()?["alerts"];
    assert!(alerts["raised"] == 40_000 && alerts["lost"] != 0, "{alerts}");
    Ok(())
}

#[test]
fn a_flows_record_counts_its_offloaded_packets() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let settings = "eve.types = ['alert', 'flow']\nflows.timeouts = { answered = 3, nat-udp = 3 }";
    let rules = format!("{WATCH}\nalert udp any any -> any any (content:\"trusted\"; bypass; sid:2;)");
    let daemon = configured(&lab, settings, &format!("{BOTH_PORTS} --masquerade wan"), &rules)?;
    let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    for round in 0..5000 {
        pair.round_trip(if round == 1000 { b"trusted" } else { b"unknown" })?;
    }
    let listed = flow_to(&daemon, "UDP", SERVER.ipv4, 5001)?;
    let in_xdp = both_ways(&listed, "xdp_packets");
    assert_eq!((both_ways(&listed, "worker_packets"), in_xdp), (2001, 7999));

    let record =
        || daemon.eve().ok()?.into_iter().find(|it| it["event_type"] == "flow" && it["dest_port"] == 5001);
    assert!(wait_until(|| record().is_some()));
    let record = record().unwrap();
    let packets =
        |totals: &serde_json::Value| number(&totals["pkts_toserver"]) + number(&totals["pkts_toclient"]);
    let flow = &record["flow"];
    assert_eq!((packets(flow), packets(&flow["bypassed"])), (10_000, in_xdp), "{record}");
    assert!(flow["alerted"] == true && flow["reason"] == "timeout" && flow["path"] == "offload", "{record}");
    assert_eq!(record["nat"]["src_ip"], WAN.ipv4.to_string());
    assert_eq!(record["community_id"], daemon.eve()?[0]["community_id"]);
    Ok(())
}
