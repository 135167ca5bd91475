//! Policy and NAT with real clients and servers, on every path.

use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::Value;
use xskfw::lab::{CLIENT, LAN, Lab, Layout, SERVER, WAN, WebServer, Wiring, wait_until};

use crate::support::*;

const BRANCH: &str = r#"
zones = { lan = "lan", wan = "wan" }
policy.rule = [
    { name = "no mail", from = "lan", proto = "tcp", port = 25, action = "reject", log = "mail" },
    { name = "outbound", from = "lan", action = "inspect" },
    { name = "own", from = "self", action = "inspect" },
]
nat.source = [{ out = "wan", to = "198.51.100.0/30", log = true }, { out = "wan", to = "masquerade" }]
nat.destination = [
    { in = "wan", proto = "tcp", port = 80, to = "10.0.1.2:8080", action = "inspect" },
    { in = "wan", proto = "tcp", port = 80, to = "[fd00:1::2]:8080", action = "inspect" },
]
"#;

fn branch_router(ports: &str, rules: &str, path: &str) -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Untouched, 2))?;
    let daemon = configured(&lab, BRANCH, ports, rules)?;
    let _webs = [WebServer::start(&lab.server, 80)?, WebServer::start(&lab.client, 8080)?];
    for (server, seen_as) in SERVER.both().into_iter().zip(["198.51.100.0", "2001:db8:2::1"]) {
        assert_eq!(fetch(&lab.client, server, "/")?, seen_as);
        assert_eq!(fetch(&lab.client, server, "/bytes/3000000")?.len(), 3_000_000);
        assert!(loses_none(&lab.client, "", 3, server)? && pings(&lab.firewall, server)?);
        let mut echo = Echo::connect(&lab.client, &lab.server, server, 7)?;
        echo.chat(5)?;
        assert_eq!(flow_to(&daemon, "TCP", server, 7)?["path"], path);

        assert_eq!(fetch(&lab.server, WAN.like(server), "/")?, server.to_string());
        assert_eq!(fetch(&lab.server, WAN.like(server), "/bytes/3000000")?.len(), 3_000_000);
        assert!(is_silent(&lab.server, CLIENT.like(server))? && is_silent(&lab.server, WAN.like(server))?);
        if ports != "--iface wan" {
            assert_eq!(fetch(&lab.client, WAN.like(server), "/")?, seen_as, "a forward turns round");
        }
        let _open = lab.server.enter(|| std::net::TcpListener::bind((server, 25)))?;
        let refused = lab.client.enter(|| anyhow::Ok(TcpStream::connect((server, 25))))?;
        assert_eq!(refused.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    }
    let lines = listing(&daemon, "policy")?;
    let matched = |rule: &str, from: &str| {
        lines
            .iter()
            .find(|line| line["rule"] == rule && line["interface"] == from)
            .map_or(0, |line| number(&line["matched"]["bytes"]))
    };
    assert!(matched("outbound", "lan") > 6_000_000 && matched("(nat)", "wan") > 6_000_000, "{lines:#?}");
    assert!(matched("(default)", "wan") > 0 && matched("no mail", "lan") < 1000, "{lines:#?}");
    let logged = |record: &Value| {
        record["policy"]["prefix"] == "mail" && record["dest_port"] == 25 && record["in_iface"].is_string()
    };
    assert!(wait_until(|| daemon.eve().unwrap().iter().filter(|record| logged(record)).count() == 2));
    Ok(())
}

#[test]
fn a_branch_router_works_while_inspecting() -> Result<()> {
    branch_router(BOTH_PORTS, WATCH, "inspect")
}

#[test]
fn a_branch_router_works_offloaded() -> Result<()> {
    branch_router(BOTH_PORTS, NO_RULES, "offload")
}

#[test]
fn a_branch_router_works_through_the_kernel() -> Result<()> {
    let ports = format!("{BOTH_PORTS} --set forwarding=kernel");
    branch_router(&ports, WATCH, "inspect")?;
    branch_router(&ports, NO_RULES, "kernel")
}

#[test]
fn a_branch_router_works_on_its_outside_port_alone() -> Result<()> {
    branch_router("--iface wan", WATCH, "inspect")?;
    branch_router("--iface wan", NO_RULES, "kernel")
}

#[test]
fn rules_see_inside_addresses_and_logs_show_both() -> Result<()> {
    let lab = plain_lab()?;
    let rules = r#"alert tcp 10.0.1.2 any -> any 7 (msg:"out"; flags:S; sid:1;)
                   alert tcp any any -> 10.0.1.2 8080 (msg:"in"; flags:S; sid:2;)"#;
    let daemon = configured(&lab, BRANCH, BOTH_PORTS, rules)?;
    let _web = WebServer::start(&lab.client, 8080)?;
    let outside = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?.seen_as;
    fetch(&lab.server, WAN.ipv4, "/")?;
    assert!(wait_until(|| daemon.eve().unwrap().len() == 2));
    let [outbound, inbound] = &daemon.eve()?[..] else { unreachable!() };
    assert_eq!(outbound["nat"], serde_json::json!({ "src_ip": outside.ip(), "src_port": outside.port() }));
    assert_eq!(inbound["nat"], serde_json::json!({ "dest_ip": WAN.ipv4, "dest_port": 80 }));
    assert!(outbound["src_ip"] == "10.0.1.2" && inbound["dest_ip"] == "10.0.1.2");
    Ok(())
}

#[test]
fn the_mapping_log_says_who_had_a_port_across_a_crash() -> Result<()> {
    let lab = plain_lab()?;
    let arguments = format!("{BOTH_PORTS} --set flows.timeouts.nat-udp=3");
    let mut daemon = configured(&lab, BRANCH, &arguments, WATCH)?;
    let before = jiff::Timestamp::now();
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    let (outside, mut lasting) =
        (datagrams.round_trip(b"hello")?, Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?);
    let during = jiff::Timestamp::now();
    assert_eq!(listing(&daemon, "nat")?[0]["tcp"], 1);
    let mappings = listing(&daemon, "nat --mappings")?;
    assert!(
        mappings
            .iter()
            .any(|each| each["outside_port"] == lasting.seen_as.port() && each["inside_ip"] == "10.0.1.2")
    );
    assert!(wait_until(|| lab.firewall.read("/run/log/nat.log").unwrap().contains("unmap")));

    daemon.process.signal(Signal::SIGKILL)?;
    daemon.process.wait()?;
    let daemon = configured(&lab, BRANCH, &arguments, WATCH)?;
    lasting.chat(2)?;
    lab.firewall.run("sleep 0.1; cd /run/log; head -2 nat.log | gzip > nat.log.1.gz; sed -i 1,2d nat.log")?;
    let who = |end: SocketAddr, time: jiff::Timestamp| {
        listing(&daemon, &format!("--set paths.logs=/run/log nat --who {end} --at {time}"))
    };
    let holder = &who(outside, during)?[0];
    assert!(
        holder["inside_port"] == datagrams.client.local_addr()?.port() && holder["certain"] == true,
        "{holder}"
    );
    assert!(who(outside, before).is_err() && who(outside, jiff::Timestamp::now()).is_err());
    for time in [during, jiff::Timestamp::now()] {
        assert_eq!(who(lasting.seen_as, time)?[0]["inside_ip"], "10.0.1.2");
    }
    lab.firewall.run("sed -i 2d /run/log/nat.log")?;
    assert_eq!(who(outside, during)?[0]["certain"], false, "its last line is missing");
    Ok(())
}

#[test]
fn connections_that_conntrack_knows_survive_the_start() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.run("nft 'table inet old { chain forward { type filter hook forward priority 0; ct state new counter; }; }'")?;
    let mut open =
        SERVER.both().map(|server| Datagrams::connect(&lab.client, &lab.server, server, 7).unwrap());
    let clients = open.each_mut().map(|datagrams| datagrams.round_trip(b"hello").unwrap());
    let mut inbound = Echo::connect(&lab.server, &lab.client, CLIENT.ipv4, 7)?;
    let _daemon = configured(&lab, "policy.rule = [{ in = 'lan', action = 'inspect' }]", BOTH_PORTS, WATCH)?;
    for (datagrams, client) in open.iter().zip(clients) {
        datagrams.server.send_to(b"the server speaks first", client)?;
        assert_eq!(datagrams.client.recv(&mut [0; 99])?, 23);
    }
    assert!(inbound.is_cut());
    Ok(())
}

#[test]
fn detach_needs_force_after_a_policy() -> Result<()> {
    let lab = plain_lab()?;
    let mut daemon = configured(&lab, "[policy]", BOTH_PORTS, WATCH)?;
    assert!(pings(&lab.client, LAN.ipv4)? && is_silent(&lab.client, SERVER.ipv4)?);
    daemon.process.signal(Signal::SIGTERM)?;
    daemon.process.wait()?;
    assert!(format!("{:#}", daemon.command("detach")?.finish().unwrap_err()).contains("--force"));
    assert!(is_silent(&lab.client, SERVER.ipv4)?);
    daemon.command("detach --force")?.finish()?;
    assert!(pings(&lab.client, SERVER.ipv4)?);
    Ok(())
}

#[test]
fn the_hosts_own_nat_neither_hides_from_the_policy_nor_leaks_when_it_goes() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.run(
        "nft 'table ip old { chain in { type nat hook prerouting priority -100; iifname wan udp dport 7-8 dnat to 10.0.1.2; }; \
         chain out { type nat hook postrouting priority 100; oifname wan masquerade; }; }'",
    )?;
    let settings = "masquerade = ['wan']\npolicy.rule = [{ in = 'lan', action = 'accept' }, { out = 'lan', port = 8, action = 'accept' }]";
    let daemon = configured(&lab, settings, BOTH_PORTS, NO_RULES)?;
    for (port, is_allowed) in [(7, false), (8, true)] {
        let inward = Datagrams::connect(&lab.server, &lab.client, CLIENT.ipv4, port)?;
        inward.client.connect((WAN.ipv4, port))?;
        inward.client.send(b"published?")?;
        assert_eq!(inward.server_hears_nothing(), !is_allowed);
    }
    let outward = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 9)?;
    (0..3).try_for_each(|_| outward.round_trip(b"hello").map(drop))?;
    lab.firewall.run("nft flush ruleset")?;
    wait_for_status(&daemon, |status| status["forwarding"]["kind"] == "direct")?;
    assert_eq!(outward.round_trip(b"hello")?.ip(), WAN.ipv4);
    Ok(())
}

#[test]
fn neither_a_tunnels_port_nor_an_earlier_refusal_gets_past_the_hosts_nat() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.run(
        "nft 'table ip old { chain in { type nat hook prerouting priority -100; iifname wan udp dport 7-8 dnat to 10.0.1.2; }; }'",
    )?;
    let settings = "policy.rule = [{ out = 'lan', port = 8, action = 'inspect' }]";
    let _daemon = configured(&lab, settings, BOTH_PORTS, WATCH)?;
    lab.server.run("ip route replace 10.0.1.0/24 via 203.0.113.1")?;
    for (from, port, is_allowed) in [(4789, 7, false), (4789, 8, true), (5000, 7, false)] {
        let listener = lab.client.enter(|| UdpSocket::bind((CLIENT.ipv4, port)))?;
        listener.set_read_timeout(Some(SILENCE))?;
        let sender = lab.server.enter(|| UdpSocket::bind((SERVER.ipv4, from)))?;
        if from == 5000 {
            sender.send_to(b"refused", (CLIENT.ipv4, port))?;
        }
        sender.send_to(b"published?", (WAN.ipv4, port))?;
        assert_eq!(listener.recv(&mut [0; 99]).is_ok(), is_allowed, "from {from} to {port}");
    }
    Ok(())
}

#[test]
fn multicast_that_the_host_sends_on_meets_the_policy() -> Result<()> {
    let (lab, group) = (plain_lab()?, Ipv4Addr::new(239, 1, 1, 1));
    // This kernel may lack multicast routing, and the programs cannot tell the two apart.
    lab.firewall.run(&format!(
        "tc qdisc add dev lan clsact
         tc filter add dev lan ingress protocol ip u32 match ip dst {group} action mirred egress redirect dev wan"
    ))?;
    let settings = "policy.rule = [{ in = 'lan', out = 'wan', port = 8, action = 'accept' }]";
    let _daemon = configured(&lab, settings, BOTH_PORTS, NO_RULES)?;
    for (port, is_allowed) in [(7, false), (8, true)] {
        let listener = lab.server.enter(|| {
            let listener = UdpSocket::bind((group, port))?;
            listener.join_multicast_v4(&group, &Ipv4Addr::new(203, 0, 113, 2)).map(|()| listener)
        })?;
        listener.set_read_timeout(Some(SILENCE))?;
        let sender = lab.client.enter(|| UdpSocket::bind((CLIENT.ipv4, 0)))?;
        for _ in 0..3 {
            sender.send_to(b"to all", (group, port))?;
            assert_eq!(listener.recv(&mut [0; 99]).is_ok(), is_allowed);
        }
    }
    Ok(())
}

#[test]
fn a_tc_filter_that_accepts_cuts_no_translated_connection() -> Result<()> {
    for (action, rules) in [("inspect", WATCH), ("accept", NO_RULES)] {
        let lab = plain_lab()?;
        for port in ["lan", "wan"] {
            lab.firewall.run(&format!(
                "tc qdisc add dev {port} clsact; tc filter add dev {port} ingress u32 match u32 0 0 classid 1:1"
            ))?;
        }
        let settings = format!("masquerade = ['wan']\npolicy.rule = [{{ in = 'lan', action = '{action}' }}]");
        let daemon = configured(&lab, &settings, BOTH_PORTS, rules)?;
        let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
        echo.chat(10).and_then(|()| echo.say("needle"))?;
        assert_eq!(echo.seen_as.ip(), WAN.ipv4);
        assert!(rules == NO_RULES || alerts(&daemon, 1, 2)?.len() == 2);
        let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
        datagrams.round_trip(&[b'x'; 5000])?;
        datagrams.await_refusal()?;
    }
    Ok(())
}

#[test]
fn what_comes_out_of_the_hosts_tunnel_meets_the_policy() -> Result<()> {
    let lab = plain_lab()?;
    for (host, remote, own) in [(&lab.firewall, SERVER.ipv4, 1), (&lab.server, WAN.ipv4, 2)] {
        host.run(&format!("ip link add tun up type vxlan id 1 remote {remote} dstport 4789; ip address add 10.5.0.{own}/24 dev tun"))?;
    }
    lab.server.run("ip route add 10.0.1.0/24 via 10.5.0.1")?;
    let _daemon =
        configured(&lab, "policy.rule = [{ in = 'tun', port = 8, action = 'inspect' }]", BOTH_PORTS, WATCH)?;
    Datagrams::connect(&lab.server, &lab.client, CLIENT.ipv4, 8)?.round_trip(b"allowed")?;
    let denied = Datagrams::connect(&lab.server, &lab.client, CLIENT.ipv4, 7)?;
    denied.client.send(b"denied")?;
    assert!(denied.server_hears_nothing());
    Ok(())
}
