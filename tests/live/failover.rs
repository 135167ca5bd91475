//! A pair with the real keepalived and conntrackd and the files in examples/, and nodes that share the traffic.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use xskfw::lab::{CLIENT, Crowd, Daemon, Node, PAIRED, Process, SERVER, Site, wait_until};

use crate::support::*;

/// Nothing can match on port 5001 after the bypass, which needs the opening to have been seen.
const RULES: &str = r#"
alert tcp any any -> any 5001 (msg:"bypassed"; flags:S; bypass; sid:40;)
alert tcp any any -> any any (msg:"watched"; flow:established,to_server; content:"needle"; sid:1;)
drop tcp any any -> any any (msg:"forbidden"; flow:established; content:"forbidden"; sid:2;)
"#;

fn xskfw<'a>(node: &'a Node, settings: &str) -> Result<Daemon<'a>> {
    node.xskfw(BINARY.as_ref(), settings, "--set flows.max=4096", RULES)
}

fn boot(node: &Node) -> Result<(Daemon<'_>, [Process; 2])> {
    node.boot(BINARY.as_ref(), PAIRED, "--set flows.max=4096", RULES)
}

fn wait_for_addresses(node: &Node, count: usize, [_, keepalived]: &[Process; 2]) -> Result<()> {
    let has_them = wait_until(|| node.virtual_addresses().is_ok_and(|held| held == count));
    ensure!(has_them, "node {} does not have {count} addresses: {}", node.number, keepalived.transcript());
    Ok(())
}

fn wait_for_flows(daemon: &Daemon, kind: &str, count: usize) -> Result<()> {
    wait_for_status(daemon, |status| status["failover"][kind] == count).map(drop)
}

/// From so many different connections, all of them to the port that is inspected.
fn wait_for_needles(daemon: &Daemon, count: usize) -> Result<()> {
    let mut ends = HashSet::new();
    wait_until(|| {
        let lines = alerts(daemon, 1, 0).unwrap_or_default();
        ends.extend(lines.iter().filter_map(|line| Some(line.split_once("{TCP}")?.1.to_owned())));
        ends.len() >= count
    });
    ensure!(ends.len() == count && ends.iter().all(|ends| ends.ends_with(":7")), "not {count}: {ends:?}");
    Ok(())
}

fn crowd(site: &Site, port: u16, count: usize) -> Result<Crowd> {
    Crowd::gather(&site.client, &Site::clients(), &site.server, (SERVER.ipv4, port).into(), count)
}

/// The node has let every packet through that reached it, on the path and from the port that it had before.
fn check_takeover(daemon: &Daemon, crowds: &[Crowd; 2]) -> Result<()> {
    crowds.iter().try_for_each(Crowd::carries_on)?;
    for (crowd, (port, path)) in crowds.iter().zip([(5001, "offload"), (7, "inspect")]) {
        let flows = flows_to(daemon, "TCP", SERVER.ipv4, port)?;
        assert_eq!(flows.iter().find(|flow| flow["path"] != path), None);
        let outside =
            |nat: &serde_json::Value| format!("{}:{}", nat["src_ip"].as_str().unwrap(), nat["src_port"]);
        let mut held: Vec<SocketAddr> =
            flows.iter().map(|flow| outside(&flow["nat"]).parse().unwrap()).collect();
        let mut seen_as = crowd.seen_as()?;
        held.sort();
        seen_as.sort();
        assert_eq!(held, seen_as);
    }
    let status = daemon.status()?;
    for reason in
        ["policy", "invalid_segment", "spoofed", "nat_no_mapping", "nat_filtered", "nat_untranslatable"]
    {
        assert_eq!(status["drops"][reason], 0, "{status:#}");
    }
    assert_eq!(status["failover"]["refused"], 0);
    Ok(())
}

#[test]
fn a_thousand_connections_survive_a_power_cut_and_the_way_back() -> Result<()> {
    let site = Site::new()?;
    site.client.run("ip route add default via 10.0.1.1")?;
    let (first, second) = (site.node(11)?, site.node(12)?);
    let (master, standby) = (boot(&first)?, boot(&second)?);
    wait_for_status(&standby.0, |status| status["failover"]["state"] == "ready")?;
    wait_for_addresses(&first, 13, &master.1)?;
    wait_for_addresses(&second, 0, &standby.1)?;
    // In real time, it would keep a worker from its CPU.
    assert!(first.host.run(&format!("chrt -p {}", master.1[0].id()))?.contains("SCHED_OTHER"));
    let crowds = [crowd(&site, 5001, 500)?, crowd(&site, 7, 500)?];
    let mut forwarded = Echo::connect_to(
        &site.server,
        "203.0.113.101:443".parse()?,
        &site.client,
        (CLIENT.ipv4, 8443).into(),
    )?;
    let mut dropped = Echo::connect(&site.client, &site.server, SERVER.ipv4, 9)?;
    dropped.chat(1)?;
    dropped.send("forbidden")?;
    let is_dropped = |daemon| flow_to(daemon, "TCP", SERVER.ipv4, 9).is_ok_and(|flow| flow["sid"] == 2);
    assert!(wait_until(|| is_dropped(&standby.0)));
    wait_for_flows(&standby.0, "standing_by", 1002)?;

    site.unplug(&first)?;
    drop(master);
    drop(first);
    wait_for_addresses(&second, 13, &standby.1)?;
    check_takeover(&standby.0, &crowds)?;
    crowds.iter().for_each(|crowd| crowd.say(b"a needle"));
    wait_for_needles(&standby.0, 500)?;

    // It comes back with nothing, and takes the addresses by itself. Two connections have been idle all along.
    let first = site.node(11)?;
    let master = boot(&first)?;
    wait_for_addresses(&first, 13, &master.1)?;
    wait_for_addresses(&second, 0, &standby.1)?;
    check_takeover(&master.0, &crowds)?;
    forwarded.chat(2)?;
    assert!(is_dropped(&master.0) && dropped.is_cut());

    wait_for_flows(&standby.0, "carried", 0)?;
    drop(crowds);
    wait_for_flows(&standby.0, "standing_by", 2)
}

/// Without keepalived, so that the test can move the traffic when it likes.
fn route_by(site: &Site, node: &Node) -> Result<()> {
    let number = node.number;
    site.server.run(&format!(
        "ip route replace 198.51.100.0/24 via 203.0.113.{number}
         ip route replace 2001:db8:77::/64 via 2001:db8:2::{number:x}"
    ))?;
    let default = format!(
        "ip route replace default via 10.0.1.{number}; ip route replace default via fd00:1::{number:x}"
    );
    site.client.run(&default).map(drop)
}

fn connections_move_to_and_fro(forwarding: &str, servers: &[IpAddr]) -> Result<()> {
    let settings = format!(
        "interfaces = ['lan', 'wan']\nfailover = true\nforwarding = '{forwarding}'
         nat.source = [{{ out = 'wan', to = '198.51.100.7' }}, {{ out = 'wan', to = '2001:db8:77::7' }}]
         policy.rule = [{{ in = 'lan', action = 'inspect' }}]"
    );
    let site = Site::new()?;
    let nodes = [site.node(11)?, site.node(12)?];
    let mut daemons = [xskfw(&nodes[0], &settings)?, xskfw(&nodes[1], &settings)?];
    let _conntrackds = [nodes[0].conntrackd()?, nodes[1].conntrackd()?];
    route_by(&site, &nodes[0])?;
    let mut talks = Vec::new();
    for &server in servers {
        let datagrams = Datagrams::connect(&site.client, &site.server, server, 7)?;
        let seen_as = datagrams.round_trip(b"hello")?;
        talks.push((Echo::connect(&site.client, &site.server, server, 7)?, datagrams, seen_as));
    }
    for (round, active) in [0, 1, 0, 1, 0, 1].into_iter().enumerate() {
        route_by(&site, &nodes[active])?;
        for (echo, datagrams, seen_as) in &mut talks {
            // Far beyond any window that the other node remembers.
            (0..40).try_for_each(|_| echo.say(&"x".repeat(20_000)))?;
            assert_eq!(datagrams.round_trip(b"again")?, *seen_as);
        }
        wait_for_flows(&daemons[active], "carried", 2 * talks.len())?;
        wait_for_flows(&daemons[1 - active], "standing_by", 2 * talks.len())?;
        if round == 2 {
            // A standby that has lost everything asks for it, and is not ready before it has it.
            daemons[1].process.signal(Signal::SIGKILL)?;
            daemons[1].process.wait()?;
            daemons[1].command("detach --force")?.finish()?;
            nodes[1].host.run("conntrack --flush")?;
            daemons[1] = xskfw(&nodes[1], &settings)?;
            assert_eq!(daemons[1].status()?["failover"]["standing_by"], 0);
            assert!(wait_until(|| daemons[1].command("failover ready").and_then(Process::finish).is_ok()));
            assert_eq!(daemons[1].status()?["failover"]["standing_by"], 2 * talks.len());
        }
        if round == 4 {
            // The master writes again what is taken from its conntrack.
            nodes[0].host.run("conntrack --flush")?;
            let entries =
                || nodes[0].host.run("conntrack --dump").map(|text| text.matches("sport=7 ").count());
            assert!(wait_until(|| entries().is_ok_and(|count| count == 2 * talks.len())));
            wait_for_flows(&daemons[1], "standing_by", 2 * talks.len())?;
        }
        if round == 3 {
            daemons[1].process.signal(Signal::SIGKILL)?;
            daemons[1].process.wait()?;
            daemons[1] = xskfw(&nodes[1], &settings)?;
            wait_for_flows(&daemons[1], "standing_by", 2 * talks.len())?;
        }
    }
    assert!(
        daemons
            .iter()
            .all(|daemon| daemon.status().is_ok_and(|status| status["drops"]["invalid_segment"] == 0))
    );
    Ok(())
}

#[test]
fn connections_of_both_families_move_to_and_fro() -> Result<()> {
    connections_move_to_and_fro("direct", &SERVER.both())
}

#[test]
fn connections_through_the_stack_move_to_and_fro() -> Result<()> {
    connections_move_to_and_fro("kernel", &[SERVER.ipv4])
}

#[test]
fn multipath_routing_spreads_connections_over_nodes_with_a_pool_each() -> Result<()> {
    let (site, settings) = (Site::new()?, include_str!("../../examples/scale-out.toml"));
    let nodes = [site.node(11)?, site.node(12)?];
    let daemons =
        [xskfw(&nodes[0], settings)?, xskfw(&nodes[1], &settings.replace("100.0/25", "100.128/25"))?];
    for (side, host) in [("inside$", &site.client), ("outside$", &site.server)] {
        for command in settings.lines().filter_map(|line| Some(line.split_once(side)?.1)) {
            host.run(command)?;
        }
    }
    let crowds = [crowd(&site, 5001, 48)?, crowd(&site, 7, 48)?];
    crowds[1].say(b"a needle");
    let seen_as = crowds[1].seen_as()?;
    for (daemon, pool) in daemons.iter().zip(["198.51.100.0/25", "198.51.100.128/25"]) {
        let pool: ipnet::IpNet = pool.parse()?;
        let share = seen_as.iter().filter(|client| pool.contains(&client.ip())).count();
        let flows = flows_to(daemon, "TCP", SERVER.ipv4, 7)?;
        assert!(share > 0 && flows.len() == share, "{share} of {seen_as:?}");
        assert!(flows.iter().all(|flow| number(&flow["to_client"]["worker_packets"]) > 0));
        wait_for_needles(daemon, share)?;
    }
    crowds.iter().try_for_each(Crowd::carries_on)?;

    site.unplug(&nodes[1])?;
    site.client.run(&format!("ip route replace default via 10.0.1.11 src {}", CLIENT.ipv4))?;
    crowd(&site, 9, 24).map(drop)
}
