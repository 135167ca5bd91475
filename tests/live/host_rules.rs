//! Nothing that the host was told to do is skipped.

use anyhow::Result;
use serde_json::Value;
use xskfw::lab::{CLIENT, Daemon, Lab, Layout, SERVER, WAN, WebServer};
use xskfw::offload::Programs;

use crate::support::*;

const BYPASS: &str =
    r#"alert tcp any any -> any 5001 (msg:"bypassed"; bypass; flow:established,to_server; sid:40;)"#;

fn wait_for_forwarding(daemon: &Daemon, kind: &str, reason: &str) -> Result<Value> {
    wait_for_status(daemon, |status| {
        status["forwarding"]["kind"] == kind && status["forwarding"]["reason"].to_string().contains(reason)
    })
}

fn a_new_nftables_rule_drops_and_open_connections_carry_on(layout: Layout) -> Result<()> {
    for masquerade in ["", "--masquerade wan"] {
        let lab = Lab::new(layout)?;
        // Without this, conntrack would take up any connection by itself.
        lab.firewall.run("conntrack -C")?;
        lab.firewall.sysctl("netfilter.nf_conntrack_tcp_loose", 0)?;
        let daemon = start(&lab, &format!("{BOTH_PORTS} {masquerade}"), &format!("{BYPASS}\n{WATCH}"))?;
        let _web = WebServer::start(&lab.server, 80)?;
        let connect =
            |port| SERVER.both().map(|server| Echo::connect(&lab.client, &lab.server, server, port).unwrap());
        let mut allowed: Vec<_> = [5001, 7].into_iter().flat_map(connect).collect();
        let mut denied = connect(9);
        allowed.iter_mut().chain(&mut denied).try_for_each(|echo| echo.chat(3))?;
        wait_for_forwarding(&daemon, "direct", "")?;
        assert_eq!(flow_to(&daemon, "TCP", SERVER.ipv6, 5001)?["path"], "offload");

        lab.firewall.run(
            "nft 'table inet guard { chain forward { type filter hook forward priority 0; \
             ct state invalid counter drop; tcp dport 9 drop; meta l4proto { icmp, icmpv6 } drop; }; }'",
        )?;
        wait_for_forwarding(&daemon, "kernel", "nftables table inet guard")?;
        allowed.iter_mut().try_for_each(|echo| echo.chat(20))?;
        assert!(denied.iter_mut().all(Echo::is_cut));
        assert_eq!(flow_to(&daemon, "TCP", SERVER.ipv6, 5001)?["path"], "kernel");
        for server in SERVER.both() {
            assert!(is_silent(&lab.client, server)?);
            let expected = if masquerade.is_empty() { CLIENT } else { WAN };
            assert_eq!(fetch(&lab.client, server, "/")?, expected.like(server).to_string());
            assert_eq!(fetch(&lab.client, server, "/bytes/3000000")?.len(), 3_000_000);
        }
        let rules = lab.firewall.run("nft list ruleset")?;
        assert!(rules.contains("invalid counter packets 0 "), "{rules}");

        lab.firewall.run("nft flush ruleset")?;
        wait_for_forwarding(&daemon, "direct", "")?;
        allowed.iter_mut().try_for_each(|echo| echo.chat(3))?;
        assert_eq!(flow_to(&daemon, "TCP", SERVER.ipv4, 5001)?["path"], "offload");
    }
    Ok(())
}
on_every_layout!(a_new_nftables_rule_drops_and_open_connections_carry_on);

#[test]
fn a_flow_that_nobody_has_answered_is_not_established_for_a_new_rule() -> Result<()> {
    [false, true].into_iter().try_for_each(unanswered_meets_a_new_rule)
}

fn unanswered_meets_a_new_rule(is_mirrored: bool) -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --set bypass.conntrack={is_mirrored}"), NO_RULES)?;
    let [answered, flood] =
        [7, 9].map(|port| Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    answered.round_trip(b"hello")?;
    flood.client.send(b"early")?;
    assert!(!flood.server_hears_nothing());
    let is_listed = || lab.firewall.succeeds("conntrack -L -p udp --dport 9 | grep UNREPLIED").unwrap();
    assert!(!is_mirrored || xskfw::lab::wait_until(is_listed));
    lab.firewall.run(
        "nft 'table inet guard { chain forward { type filter hook forward priority 0; policy drop; \
         ct state established accept; }; }'",
    )?;
    wait_for_forwarding(&daemon, "kernel", "nftables table inet guard")?;
    answered.round_trip(b"still here")?;
    flood.client.send(b"late")?;
    assert!(flood.server_hears_nothing());
    Ok(())
}

#[test]
fn each_duty_of_the_host_is_followed_as_it_comes_and_goes() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let ipsec = "src 10.0.1.2 dst 203.0.113.2 dir fwd";
    // A classic BPF program whose only instruction returns TC_ACT_SHOT.
    let drop_all = |port, hook| {
        format!("tc qdisc add dev {port} clsact; tc filter add dev {port} {hook} bpf da bytecode '1,6 0 0 2'")
    };
    for (add, remove, reason) in [
        ("iptables-legacy -A FORWARD -p tcp -j DROP", "iptables-legacy -F", "iptables-legacy"),
        ("ip rule add from 10.0.1.2 blackhole", "ip rule del from 10.0.1.2 blackhole", "policy routing"),
        (&format!("ip xfrm policy add {ipsec} action block"), "ip xfrm policy flush", "IPsec"),
        ("tc qdisc add dev wan root pfifo limit 0", "tc qdisc del dev wan root", "pfifo qdisc on wan"),
        (&drop_all("lan", "ingress"), "tc qdisc del dev lan clsact", "tc filter on lan"),
        (&drop_all("wan", "egress"), "tc qdisc del dev wan clsact", "tc filter on wan"),
    ] {
        let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
        echo.chat(3)?;
        lab.firewall.run(add)?;
        wait_for_forwarding(&daemon, "kernel", reason)?;
        assert!(echo.is_cut(), "`{add}` was skipped");
        lab.firewall.run(remove)?;
        wait_for_forwarding(&daemon, "direct", "")?;
    }
    Ok(())
}

#[test]
fn another_tcx_program_on_a_port_sees_transit_traffic() -> Result<()> {
    let lab = plain_lab()?;
    let dropper = lab.firewall.enter(|| Programs::load(64, None)?.0.tapping())?;
    let lan = lab.firewall.run("ip -o link show lan | cut -d: -f1")?.trim().parse()?;
    let early = lab.firewall.enter(|| dropper.seal(lan))?;
    let daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    assert!(daemon.process.stderr().contains("kernel forwarding, because the host has tcx program on lan"));
    drop(early);
    wait_for_forwarding(&daemon, "direct", "")?;
    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    echo.chat(3)?;
    let _late = lab.firewall.enter(|| dropper.seal(lan))?;
    wait_for_forwarding(&daemon, "kernel", "tcx program on lan")?;
    assert!(echo.is_cut());
    Ok(())
}

#[test]
fn the_forwarding_sysctls_count_unless_direct_is_forced() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let mut echoes = SERVER.both().map(|server| Echo::connect(&lab.client, &lab.server, server, 7).unwrap());
    echoes.iter_mut().try_for_each(|echo| echo.chat(3))?;
    lab.firewall.sysctl("ipv6.conf.all.forwarding", 0)?;
    lab.firewall.sysctl("ipv4.ip_forward", 0)?;
    wait_for_status(&daemon, |status| status["warnings"].to_string().contains("ip_forward=1"))?;
    assert!(echoes.iter_mut().all(Echo::is_cut));
    drop(daemon);
    let _daemon = start(&lab, &format!("{BOTH_PORTS} --set forwarding=direct"), NO_RULES)?;
    assert!(pings(&lab.client, SERVER.ipv4)? && pings(&lab.client, SERVER.ipv6)?);
    Ok(())
}

#[test]
fn a_connection_that_the_host_translates_is_one_flow_and_a_conflict_is_named() -> Result<()> {
    for masquerade in ["", "--masquerade wan"] {
        let lab = plain_lab()?;
        lab.firewall.run("nft 'table ip home { chain out { type nat hook postrouting priority 100; oif wan masquerade; }; }'")?;
        let daemon = start(&lab, &format!("{BOTH_PORTS} {masquerade}"), WATCH)?;
        let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
        echo.say("needle")?;
        assert_eq!(echo.seen_as.ip(), WAN.ipv4);
        let logged = alerts(&daemon, 1, 2)?;
        assert!(logged.len() == 2 && logged.iter().all(|line| line.contains("10.0.1.2:")), "{logged:#?}");
        flow_to(&daemon, "TCP", SERVER.ipv4, 7)?;
        let warnings = daemon.status()?["warnings"].to_string();
        let named = ["NAT conflict on wan", "table ip home", "--masquerade wan"]
            .iter()
            .all(|part| warnings.contains(part));
        assert_eq!(named, !masquerade.is_empty(), "{warnings}");
    }
    Ok(())
}
