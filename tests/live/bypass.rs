//! Rules that end a flow's inspection: `bypass` and `drop`.

use anyhow::{Result, ensure};
use serde_json::Value;
use xskfw::lab::{Lab, Layout, SERVER, WebServer, wait_until};

use crate::support::*;

const BYPASS: &str = r#"
alert tcp any any -> any 5001 (msg: "Skipping test traffic"; bypass; flow: established, to_server; sid: 40;)
alert udp any any -> any 5002 (msg: "Skipping test datagrams"; bypass; flow: established, to_server; sid: 41;)
"#;
const DROP: &str = r#"
drop tcp any any -> any 5000 (msg: "Dropping test traffic"; flow: established, to_server; sid: 50;)
drop udp any any -> any 5003 (msg: "Dropping test datagrams"; sid: 51;)
"#;
/// A handshake, the packets in flight when the verdict fell, and the two ends' goodbyes.
const FEW: u64 = 60;

/// On `local` a worker still forwards the flow. On the other paths its counters stop.
fn check_path(flow: &Value, path: &str, least: u64) -> Result<()> {
    let (worker, xdp) = (both_ways(flow, "worker_packets"), both_ways(flow, "xdp_packets"));
    // iperf3's server resets each segment that is in flight when it closes, and resets always reach a worker.
    let worker = if flow["state"] == "reset" && path != "local" {
        number(&flow["to_server"]["worker_packets"])
    } else {
        worker
    };
    let as_expected =
        if path == "local" { worker >= least && xdp == 0 } else { worker < FEW && xdp >= least };
    ensure!(flow["path"] == path && as_expected, "not on the path {path}: {flow:#}");
    Ok(())
}

pub fn bypass_on(lab: &Lab, path: &str) -> Result<()> {
    let daemon = start(lab, &format!("{BOTH_PORTS} --set bypass.path={path}"), &format!("{BYPASS}{WATCH}"))?;
    for (done, server) in SERVER.both().into_iter().enumerate() {
        let _iperf3 = iperf3_server(&lab.server, 5001)?;
        lab.client.run(&format!("iperf3 --client {server} --port 5001 --bytes 4M --length 64K"))?;
        let flows = flows_to(&daemon, "TCP", server, 5001)?;
        assert_eq!(flows.len(), 2, "{flows:#?}");
        flows.iter().try_for_each(|flow| check_path(flow, path, 5))?;
        let bytes = |counter| flows.iter().map(|flow| both_ways(flow, counter)).sum::<u64>();
        assert!(bytes(if path == "local" { "worker_bytes" } else { "xdp_bytes" }) > 1 << 20, "{flows:#?}");
        let logged = alerts(&daemon, 40, 2 * (done + 1))?;
        assert_eq!(logged.len(), 2 * (done + 1));
        assert!(logged[0].contains("  [**] [1:40:0] Skipping test traffic [**] "), "{logged:?}");

        let datagrams = Datagrams::connect(&lab.client, &lab.server, server, 5002)?;
        (0..3).try_for_each(|_| datagrams.round_trip(b"hello").map(drop))?;
        let before = flow_to(&daemon, "UDP", server, 5002)?;
        (0..100).try_for_each(|_| datagrams.round_trip(b"needle").map(drop))?;
        let after = flow_to(&daemon, "UDP", server, 5002)?;
        check_path(&after, path, 200)?;
        let seen_by_worker = both_ways(&after, "worker_packets") - both_ways(&before, "worker_packets");
        assert_eq!(seen_by_worker, if path == "local" { 200 } else { 0 });
        assert_eq!(alerts(&daemon, 41, done + 1)?.len(), done + 1);
    }
    // No bypassed needle was seen, but the rule that looks for them works.
    Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?.round_trip(b"needle")?;
    assert_eq!(alerts(&daemon, 1, 2)?.len(), 2);
    Ok(())
}

fn a_bypass_rule_alerts_once_and_frees_the_worker(layout: Layout) -> Result<()> {
    ["local", "kernel", "offload"].into_iter().try_for_each(|path| bypass_on(&Lab::new(layout)?, path))
}
on_every_layout!(a_bypass_rule_alerts_once_and_frees_the_worker);

pub fn drop_on(lab: &Lab) -> Result<()> {
    let daemon = start(lab, BOTH_PORTS, DROP)?;
    let _web = WebServer::start(&lab.server, 80)?;
    for (done, server) in SERVER.both().into_iter().enumerate() {
        let listener = iperf3_server(&lab.server, 5000)?;
        let client = lab.client.start(&format!("iperf3 --client {server} --port 5000 --time 1"))?;
        let logged = alerts(&daemon, 50, done + 1)?;
        assert!(logged[done].contains("  [Drop] [**] [1:50:0] Dropping test traffic [**] "), "{logged:?}");
        let connections = lab.client.run("ss --no-header --tcp --numeric state established dport 5000")?;
        assert!(connections.contains(&server.to_string()), "the client's handshake did not finish");
        let mut flow = Value::Null;
        let died_in_xdp = wait_until(|| {
            flow = flow_to(&daemon, "TCP", server, 5000).unwrap();
            number(&flow["to_server"]["xdp_packets"]) >= 2
        });
        assert!(died_in_xdp && flow["path"] == "drop" && flow["sid"] == 50, "{flow:#}");
        assert!(!listener.stdout().contains("Accepted"), "{}", listener.stdout());
        drop(client);

        let datagrams = Datagrams::connect(&lab.client, &lab.server, server, 5003)?;
        datagrams.client.send(b"first")?;
        assert!(alerts(&daemon, 51, done + 1)?[done].contains("[Drop]"));
        (0..20).try_for_each(|_| datagrams.client.send(b"later").map(drop))?;
        assert!(datagrams.server_hears_nothing());
        let counted = wait_until(|| {
            flow = flow_to(&daemon, "UDP", server, 5003).unwrap();
            flow["to_server"]["xdp_packets"] == 20
        });
        assert!(counted && flow["path"] == "drop" && flow["to_server"]["worker_packets"] == 1, "{flow:#}");

        assert!(pings(&lab.client, server)?);
        assert_eq!(fetch(&lab.client, server, "/bytes/100000")?.len(), 100_000);
    }
    assert_eq!((alerts(&daemon, 50, 2)?.len(), alerts(&daemon, 51, 2)?.len()), (2, 2));
    let records = daemon.eve()?;
    assert!(
        records.iter().all(|record| record["alert"]["action"] == "blocked" && record["in_iface"] == "lan")
    );
    assert!(records.len() == 4 && number(&daemon.status()?["xdp"]["drop"]["packets"]) >= 44);
    Ok(())
}

fn a_drop_rule_lets_the_handshake_finish_and_xdp_do_the_rest(layout: Layout) -> Result<()> {
    drop_on(&Lab::new(layout)?)
}
on_every_layout!(a_drop_rule_lets_the_handshake_finish_and_xdp_do_the_rest);

#[test]
fn content_is_blocked_and_a_reject_resets_both_ends() -> Result<()> {
    let lab = plain_lab()?;
    let rules = r#"
        drop tcp any any -> any 80 (msg:"secret"; content:"/secret"; sid:60;)
        reject tcp any any -> any 80 (msg:"refused"; content:"/refused"; sid:61;)"#;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --masquerade wan"), rules)?;
    let _web = WebServer::start(&lab.server, 80)?;
    for server in ["203.0.113.2", "[2001:db8:2::2]"] {
        let status = |path| lab.client.run(&format!("curl -s -o /dev/null {path} || echo $?"));
        assert_eq!(status(format!("-m 50 http://{server}/public"))?, "");
        assert_eq!(status(format!("-m 0.5 http://{server}/secret"))?, "28\n");
        assert_eq!(status(format!("-m 50 http://{server}/refused"))?, "56\n");
    }
    assert!(alerts(&daemon, 60, 2)?[0].contains(" 10.0.1.2:"), "logs show the inside address");
    Ok(())
}

#[test]
fn alert_only_lets_a_dropped_flow_through() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --alert-only"), DROP)?;
    Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 5000)?.chat(3)?;
    assert!(alerts(&daemon, 50, 1)?[0].contains("[wDrop]"));
    Ok(())
}
