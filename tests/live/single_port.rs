//! One port sees both directions of all that crosses it, once.

use anyhow::Result;
use xskfw::lab::{CLIENT, LAN, Lab, Layout, SERVER, WAN, WebServer};

use crate::support::*;

fn transit_and_the_hosts_own_traffic_are_inspected_once(layout: Layout) -> Result<()> {
    let lab = Lab::new(layout)?;
    let daemon = start(&lab, &format!("--iface lan --queues {}", layout.queues), WATCH)?;
    let _webs = [WebServer::start(&lab.server, 80)?, WebServer::start(&lab.firewall, 80)?];
    let Lab { client, firewall, server } = &lab;
    let ways = [
        (client, server, SERVER),
        (server, client, CLIENT),
        (client, firewall, LAN),
        (firewall, client, CLIENT),
    ];
    let mut expected = 0;
    for (port, (from, to, addresses)) in (7000..).zip(ways) {
        for address in addresses.both() {
            let datagrams = Datagrams::connect(from, to, address, port)?;
            (0..5).try_for_each(|_| datagrams.round_trip(b"needle").map(drop))?;
            let flow = flow_to(&daemon, "UDP", address, port)?;
            assert!(
                flow["to_server"]["worker_packets"] == 5 && flow["to_client"]["worker_packets"] == 5,
                "{flow:#}"
            );
            Echo::connect(from, to, address, port)?.say("needle")?;
            expected += 12;
            assert_eq!(alerts(&daemon, 1, expected)?.len(), expected);
        }
    }
    for address in SERVER.both().into_iter().chain(LAN.both()) {
        assert_eq!(fetch(client, address, "/bytes/3000000")?.len(), 3_000_000);
    }
    let status = daemon.status()?;
    assert!(status["forwarding"]["kind"] == "kernel" && status["drops"]["stale_egress"] == 0, "{status:#}");
    Ok(())
}
on_every_layout!(transit_and_the_hosts_own_traffic_are_inspected_once);

#[test]
fn the_outside_port_alone_can_masquerade() -> Result<()> {
    for rules in [WATCH, NO_RULES] {
        let lab = plain_lab()?;
        let _daemon = start(&lab, "--iface wan --masquerade wan", rules)?;
        let _web = WebServer::start(&lab.server, 80)?;
        for server in SERVER.both() {
            assert!(pings(&lab.client, server)?);
            assert_eq!(fetch(&lab.client, server, "/")?, WAN.like(server).to_string());
            assert_eq!(fetch(&lab.client, server, "/bytes/3000000")?.len(), 3_000_000);
        }
    }
    Ok(())
}

#[test]
fn inspected_segments_enter_the_stack_merged_only_from_a_port_with_gro() -> Result<()> {
    const BYTES: usize = 4_000_000;
    let lab = Lab::new(Layout::new(xskfw::lab::Wiring::Tuned, 1))?;
    let _web = WebServer::start(&lab.server, 80)?;
    for gro in ["off", "on"] {
        lab.firewall.run(&format!("ethtool -K wan gro {gro}"))?;
        let daemon = start(&lab, "--iface wan --masquerade wan", WATCH)?;
        for server in SERVER.both() {
            lab.firewall.run(
                "nft flush ruleset; nft add table inet t; nft add chain inet t c '{ type filter hook forward priority 0; }'
                 nft add rule inet t c iif wan meta length gt 1500 counter",
            )?;
            let body = fetch(&lab.client, server, &format!("/bytes/{BYTES}"))?;
            assert!(body == "0123456789abcdef".repeat(BYTES / 16));
            assert_eq!(lab.firewall.run("nft list ruleset")?.contains("counter packets 0 "), gro == "off");
        }
        wait_for_status(&daemon, |status| status["held"]["frames"] == 0)?;
    }
    Ok(())
}

#[test]
fn a_driver_without_xdp_is_served_too() -> Result<()> {
    let lab = Lab::new(Layout::new(xskfw::lab::Wiring::Tuned, 1))?;
    lab.firewall.run(
        "ip address flush dev lan scope global; ip link add plain link lan up type macvlan; ip link set lan arp off; \
         ip address add 10.0.1.1/24 dev plain; ip address add fd00:1::1/64 dev plain nodad",
    )?;
    for ports in ["--iface plain", "--iface plain --iface wan"] {
        let daemon = start(&lab, ports, WATCH)?;
        assert_eq!(daemon.status()?["ports"][0]["native_xdp"], false);
        for (host, address) in [(&lab.server, SERVER.ipv4), (&lab.firewall, LAN.ipv6)] {
            Datagrams::connect(&lab.client, host, address, 7)?.round_trip(b"needle")?;
        }
        assert_eq!(alerts(&daemon, 1, 4)?.len(), 4);
        drop(daemon);
        lab.firewall.run("rm -r /run/log")?;
    }
    Ok(())
}
