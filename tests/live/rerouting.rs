//! The policy and NAT hold for the way out that the host's routing rules choose.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{CLIENT, Daemon, Lab, WAN, wait_until};

use crate::support::*;

const ALL_PORTS: &str = "--iface lan --iface wan --iface dmz";
const TARGETS: [&str; 2] = ["192.0.2.7", "2001:db8:7::7"];
const MARK_ALL: &str = "nft 'table inet steer { chain in { type filter hook prerouting priority 0; iif lan meta mark set 1; }; }'";

fn targets() -> [IpAddr; 2] {
    TARGETS.map(|target| target.parse().unwrap())
}

/// The main table reaches the server's further addresses by `dmz`, and table 1000 by `wan`. Answers
/// always come back by `wan`.
fn lab() -> Result<Lab> {
    let (lab, [ipv4, ipv6]) = (plain_lab()?, TARGETS);
    lab.firewall.run(&format!(
        "ip link add dmz index 12 up type veth peer name eth1 index 3 netns {}; \
         ip address add 192.168.0.1/24 dev dmz; ip address add 2001:db8:d::1/64 dev dmz nodad",
        lab.server.network_path()
    ))?;
    lab.server.run(&format!(
        "ip link set eth1 up; ip link set lo up; ip address add {ipv4} dev lo; ip address add {ipv6} dev lo; \
         ip address add 192.168.0.2/24 dev eth1; ip address add 2001:db8:d::2/64 dev eth1 nodad"
    ))?;
    lab.firewall.wait_for_carrier("dmz")?;
    for (host, name) in [(&lab.firewall, "wan"), (&lab.server, "eth1")] {
        ["all", name].iter().try_for_each(|name| host.sysctl(&format!("ipv4.conf.{name}.rp_filter"), 0))?;
    }
    lab.firewall.run(&format!(
        "ip route add {ipv4} via 192.168.0.2; ip route add {ipv6} via 2001:db8:d::2; \
         ip route add {ipv4} via 203.0.113.2 table 1000; ip route add {ipv6} via 2001:db8:2::2 table 1000"
    ))?;
    Ok(lab)
}

fn ip_rule(lab: &Lab, words: &str) -> Result<()> {
    lab.firewall.run(&format!("ip rule {words}; ip -6 rule {words}")).map(drop)
}

fn wait_for_exit(daemon: &Daemon, exit: &str) {
    for (client, target) in CLIENT.both().into_iter().zip(targets()) {
        let allowed = SocketAddr::new(target, if exit == "dmz" { 7 } else { 8 });
        let explain = || daemon.command(&format!("explain udp {client} {allowed}"))?.finish();
        let foresees = |text: String| text.contains(&format!("most likely for {exit}"));
        assert!(wait_until(|| explain().is_ok_and(foresees)), "{:?}", explain());
    }
}

#[test]
fn a_source_needs_a_way_back_in_one_of_the_tables() -> Result<()> {
    let lab = lab()?;
    ip_rule(&lab, "add pref 100 iif lan lookup 1000")?;
    let daemon = configured(
        &lab,
        "policy.default = 'accept'\nzones = { a = ['lan'], b = ['wan'] }",
        ALL_PORTS,
        NO_RULES,
    )?;
    for target in targets() {
        Datagrams::connect(&lab.server, &lab.client, CLIENT.like(target), 7)?
            .round_trip(b"by the main table")?;
        let listener = lab.client.enter(|| UdpSocket::bind((CLIENT.like(target), 9)))?;
        listener.set_read_timeout(Some(xskfw::lab::PATIENCE))?;
        lab.server
            .enter(|| UdpSocket::bind((target, 0)))?
            .send_to(b"by the other", listener.local_addr()?)?;
        listener.recv(&mut [0; 99])?;
    }
    lab.client.run("ip address add 9.9.9.9 dev eth0")?;
    lab.client.enter(|| UdpSocket::bind("9.9.9.9:0"))?.send_to(b"forged", (TARGETS[0], 7))?;
    wait_for_status(&daemon, |status| status["drops"]["spoofed"] == 1).map(drop)
}

#[test]
fn a_rule_by_address_or_interface_is_followed_even_to_a_port_that_is_not_held() -> Result<()> {
    let lab = lab()?;
    let settings = "policy.antispoof = false\npolicy.rule = [{ out = 'dmz', port = 7, action = 'accept' }, { out = 'wan', port = 8, action = 'accept' }]";
    let daemon = configured(&lab, settings, "--iface lan --iface dmz", NO_RULES)?;
    let open = targets().map(|target| Datagrams::connect(&lab.client, &lab.server, target, 7).unwrap());
    open.iter().try_for_each(|datagrams| datagrams.round_trip(b"by dmz").map(drop))?;
    ip_rule(&lab, "add pref 100 iif lan lookup 1000")?;
    wait_for_exit(&daemon, "wan");
    for (datagrams, target) in open.iter().zip(targets()) {
        datagrams.client.send(b"by wan")?;
        assert!(datagrams.server_hears_nothing());
        Datagrams::connect(&lab.client, &lab.server, target, 8)?.round_trip(b"allowed by wan alone")?;
    }
    for (change, exit) in [
        ("add pref 90 lookup main suppress_prefixlength 0", "dmz"),
        ("add pref 80 not iif dmz goto 100", "wan"),
    ] {
        ip_rule(&lab, change)?;
        wait_for_exit(&daemon, exit);
    }
    TARGETS
        .iter()
        .try_for_each(|to| lab.firewall.run(&format!("ip route replace throw {to} table 1000")).map(drop))?;
    wait_for_exit(&daemon, "dmz");
    open.iter().try_for_each(|datagrams| datagrams.round_trip(b"by dmz again").map(drop))
}

#[test]
fn a_rule_by_mark_is_caught_as_the_packet_leaves() -> Result<()> {
    let lab = lab()?;
    ip_rule(&lab, "add fwmark 1 lookup 1000")?;
    lab.firewall.run(MARK_ALL)?;
    let settings = "masquerade = ['wan']\npolicy.rule = [{ out = 'dmz', action = 'accept' },
        { port = 8, action = 'inspect' }, { port = 9, action = 'reject' }, { port = 10, action = 'accept', max-connections = 1 }]";
    let forbid = r#"drop udp any any -> any any (content:"forbidden"; sid:2;)"#;
    let daemon = configured(&lab, settings, ALL_PORTS, forbid)?;
    for target in targets() {
        assert!(is_silent(&lab.client, target)?);
        for (port, text) in [(7, "denied"), (8, "forbidden")] {
            let datagrams = Datagrams::connect(&lab.client, &lab.server, target, port)?;
            (0..if port == 8 { 1 } else { 20 })
                .try_for_each(|_| datagrams.client.send(text.as_bytes()).map(drop))?;
            assert!(datagrams.server_hears_nothing(), "{target} port {port}");
        }
        let mut echo = Echo::connect(&lab.client, &lab.server, target, 8)?;
        echo.chat(3)?;
        assert_eq!(echo.seen_as.ip(), WAN.like(target));

        let _open = lab.server.enter(|| TcpListener::bind((target, 9)))?;
        let rejected = lab.client.enter(|| anyhow::Ok(TcpStream::connect((target, 9))))?;
        assert_eq!(rejected.unwrap_err().kind(), ErrorKind::ConnectionRefused);

        Datagrams::connect(&lab.client, &lab.server, target, 10)?.round_trip(b"the first")?;
        let second = Datagrams::connect(&lab.client, &lab.server, target, 10)?;
        second.client.send(b"one too many")?;
        assert!(second.server_hears_nothing());
    }
    assert_eq!(daemon.status()?["warnings"], serde_json::json!([]));
    Ok(())
}

#[test]
fn a_flow_that_goes_direct_again_is_judged_by_its_route() -> Result<()> {
    let lab = lab()?;
    // With a route of two paths anywhere, exits are watched under direct forwarding too.
    lab.firewall.run("ip route add 198.18.0.0/24 nexthop via 192.168.0.2 nexthop via 203.0.113.2")?;
    ip_rule(&lab, "add fwmark 1 lookup 1000")?;
    lab.firewall.run(MARK_ALL)?;
    let settings = "policy.antispoof = false
        policy.rule = [{ out = 'wan', action = 'accept' }, { out = 'dmz', action = 'inspect' }]";
    let forbid = r#"drop udp any any -> any any (content:"forbidden"; sid:2;)"#;
    let daemon = configured(&lab, settings, ALL_PORTS, forbid)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, targets()[0], 7)?;
    ["hello", "forbidden"].iter().try_for_each(|text| datagrams.round_trip(text.as_bytes()).map(drop))?;

    ip_rule(&lab, "del fwmark 1 lookup 1000")?;
    lab.firewall.run("nft flush ruleset")?;
    wait_for_status(&daemon, |status| status["forwarding"]["kind"] == "direct")?;
    datagrams.round_trip(b"by dmz")?;
    assert!(wait_until(|| datagrams.client.send(b"forbidden").is_ok() && datagrams.server_hears_nothing()));
    alerts(&daemon, 2, 1).map(drop)
}

#[test]
fn a_tunnel_is_caught_although_its_packets_name_no_flow() -> Result<()> {
    let lab = lab()?;
    ip_rule(&lab, "add fwmark 1 lookup 1000")?;
    let _daemon = configured(&lab, "policy.rule = [{ out = 'dmz', action = 'inspect' }]", ALL_PORTS, WATCH)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, targets()[0], 4789)?;
    datagrams.round_trip(b"by dmz")?;
    lab.firewall.run(MARK_ALL)?;
    datagrams.client.send(b"by wan")?;
    assert!(datagrams.server_hears_nothing());
    Ok(())
}

#[test]
fn an_open_flow_is_judged_by_where_it_really_leaves() -> Result<()> {
    let lab = lab()?;
    ip_rule(&lab, "add fwmark 1 lookup 1000")?;
    let policy = |on_wan| {
        format!(
            "policy.rule = [{{ out = 'dmz', action = 'accept' }}, {{ in = 'lan', port = {on_wan}, action = 'accept' }}]"
        )
    };
    let mut daemon = configured(&lab, &policy(8), ALL_PORTS, NO_RULES)?;
    let [moved, revoked, unwatched] =
        [7, 8, 9].map(|port| Datagrams::connect(&lab.client, &lab.server, targets()[0], port).unwrap());
    for datagrams in [&moved, &revoked, &unwatched].repeat(3) {
        datagrams.round_trip(b"by dmz")?;
    }
    lab.firewall.run(MARK_ALL)?;
    moved.client.send(b"by wan")?;
    assert!(moved.server_hears_nothing());
    let client = revoked.round_trip(b"by wan")?;

    lab.firewall.write("/run/lab.toml", &policy(7))?;
    daemon.command("reload")?.finish()?;
    revoked.server.send_to(b"too late", client)?;
    revoked.client.set_read_timeout(Some(SILENCE))?;
    assert!(revoked.client.recv(&mut [0; 99]).is_err());
    (0..3).try_for_each(|_| moved.round_trip(b"by wan").map(drop))?;

    daemon.process.signal(Signal::SIGKILL)?;
    daemon.process.wait()?;
    moved.round_trip(b"as it was allowed")?;
    unwatched.client.send(b"with nobody to judge it")?;
    assert!(unwatched.server_hears_nothing());
    Ok(())
}

#[test]
fn a_flow_from_a_port_that_is_not_held_is_judged_again_when_it_moves() -> Result<()> {
    let lab = lab()?;
    let settings = "policy = { antispoof = false, rule = [{ out = 'dmz', action = 'accept' }] }";
    let _daemon = configured(&lab, settings, "--iface wan --iface dmz", NO_RULES)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, targets()[0], 7)?;
    datagrams.round_trip(b"by dmz")?;
    ip_rule(&lab, "add iif lan lookup 1000")?;
    datagrams.client.send(b"by wan")?;
    assert!(datagrams.server_hears_nothing());
    Ok(())
}

#[test]
fn the_kernels_choice_among_several_paths_is_judged() -> Result<()> {
    let (lab, target) = (lab()?, targets()[0]);
    lab.firewall.sysctl("ipv4.fib_multipath_hash_policy", 1)?;
    lab.firewall
        .run(&format!("ip route replace {target} nexthop via 192.168.0.2 nexthop via 203.0.113.2"))?;
    let server = lab.server.enter(|| UdpSocket::bind((target, 7)))?;
    server.set_read_timeout(Some(SILENCE))?;
    let daemon = configured(&lab, "[policy]", &format!("{ALL_PORTS} --set forwarding=kernel"), NO_RULES)?;
    let mut heard = 0;
    // xskfw foresees one of the two for these addresses, and the kernel chooses by the ports.
    for (allowed, far_end) in [("dmz", "eth1"), ("wan", "eth0")] {
        lab.firewall
            .write("/run/lab.toml", &format!("policy.rule = [{{ out = '{allowed}', action = 'accept' }}]"))?;
        daemon.command("reload")?.finish()?;
        lab.server.run(&format!(
            "nft flush ruleset; nft 'table ip seen {{ chain in {{ type filter hook input priority 0; \
             iif != {far_end} udp dport 7 counter; }}; }}'"
        ))?;
        lab.client.enter(|| {
            (0..40).try_for_each(|_| UdpSocket::bind("0.0.0.0:0")?.send_to(b"hello", (target, 7)).map(drop))
        })?;
        heard += (0..40).take_while(|_| server.recv(&mut [0; 9]).is_ok()).count();
        let rules = lab.server.run("nft list ruleset")?;
        assert!(rules.contains("counter packets 0 "), "{rules}");
    }
    assert!(heard > 0);
    Ok(())
}

#[test]
fn a_way_out_that_can_be_neither_foreseen_nor_watched_is_named() -> Result<()> {
    let lab = lab()?;
    let daemon = configured(&lab, "[policy]", "--iface lan --iface dmz", NO_RULES)?;
    ip_rule(&lab, "add fwmark 1 lookup 1000")?;
    wait_for_status(&daemon, |status| status["warnings"].to_string().contains("out of wan, which")).map(drop)
}
