//! `--masquerade`, in the worker and in the programs.

use anyhow::Result;
use xskfw::lab::{Lab, Layout, SERVER, WAN, WebServer, Wiring};

use crate::support::*;

fn tcp_udp_and_ping_leave_with_the_ports_address(layout: Layout) -> Result<()> {
    for (rules, forwarding, path) in [
        (WATCH, "direct", "inspect"),
        (NO_RULES, "direct", "offload"),
        (WATCH, "kernel", "inspect"),
        (NO_RULES, "kernel", "kernel"),
    ] {
        let lab = Lab::new(layout)?;
        // The server can answer only what was translated.
        lab.server.run("ip route del default; ip -6 route del default")?;
        let daemon =
            start(&lab, &format!("{BOTH_PORTS} --masquerade wan --set forwarding={forwarding}"), rules)?;
        let _web = WebServer::start(&lab.server, 80)?;
        for server in SERVER.both() {
            assert!(loses_none(&lab.client, "", 5, server)?);
            assert_eq!(fetch(&lab.client, server, "/")?, WAN.like(server).to_string());
            assert_eq!(fetch(&lab.client, server, "/bytes/2000000")?.len(), 2_000_000);

            let datagrams = Datagrams::connect(&lab.client, &lab.server, server, 7)?;
            let seen_as = datagrams.round_trip(b"hello")?;
            for size in [1, 1400, 1, 1400, 5000] {
                assert_eq!(datagrams.round_trip(&vec![b'x'; size])?, seen_as);
            }
            let flow = flow_to(&daemon, "UDP", server, 7)?;
            assert!(
                flow["nat"]["src_ip"] == WAN.like(server).to_string()
                    && flow["nat"]["src_port"] == seen_as.port()
            );
            assert!(
                flow["path"] == path && (both_ways(&flow, "xdp_packets") > 4) == (path != "inspect"),
                "{flow:#}"
            );

            // The server's ICMP error finds its way to the socket inside.
            datagrams.await_refusal()?;
        }
    }
    Ok(())
}
on_every_layout!(tcp_udp_and_ping_leave_with_the_ports_address);

#[test]
fn merged_packets_of_over_64_kib_are_translated() -> Result<()> {
    const BIG: &str = "gso_max_size 185000 gro_max_size 185000";
    const BYTES: usize = 10_000_000;
    for forwarding in ["kernel", "direct"] {
        let lab = Lab::new(Layout::new(Wiring::Untouched, 1))?;
        lab.server.run(&format!("ip -6 route del default; ip link set eth0 {BIG}"))?;
        // A slow machine would send little at a time.
        lab.server.sysctl("ipv4.tcp_min_tso_segs", 120)?;
        lab.firewall.run(&format!("ethtool -K wan gro on; ip link set wan {BIG}; ip link set lan {BIG}"))?;
        let arguments = format!("{BOTH_PORTS} --masquerade wan --set forwarding={forwarding}");
        let (daemon, _web) = (start(&lab, &arguments, NO_RULES)?, WebServer::start(&lab.server, 80)?);
        let mut dump = lab.firewall.start("tcpdump -i wan -n -c 1 greater 66000")?;
        dump.wait_for("listening")?;
        assert_eq!(fetch(&lab.client, SERVER.ipv6, &format!("/bytes/{BYTES}"))?.len(), BYTES);
        dump.wait_for("IP6")?;
        let flow = flow_to(&daemon, "TCP", SERVER.ipv6, 80)?;
        assert!(number(&flow["to_client"]["xdp_bytes"]) > BYTES as u64 / 10 * 9, "{flow:#}");
    }
    Ok(())
}

#[test]
fn a_mapping_ends_with_the_outside_address() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --masquerade wan"), NO_RULES)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    (0..3).try_for_each(|_| datagrams.round_trip(b"old").map(drop))?;
    lab.firewall.run("ip address del 203.0.113.1/24 dev wan; ip address add 203.0.113.9/24 dev wan")?;
    assert!(xskfw::lab::wait_until(|| flows_to(&daemon, "UDP", SERVER.ipv4, 7).unwrap().is_empty()));
    assert!(pings(&lab.client, SERVER.ipv4)?);
    assert_eq!(datagrams.round_trip(b"new")?.ip().to_string(), "203.0.113.9");
    Ok(())
}

#[test]
fn an_outside_interface_that_is_not_there_is_warned_of_until_it_is() -> Result<()> {
    let lab = plain_lab()?;
    let settings = "masquerade = ['wan', 'late']\nnat.static = [{ out = 'late', inside = '10.0.1.9', outside = '192.0.2.9' }]";
    let daemon = configured(&lab, settings, BOTH_PORTS, NO_RULES)?;
    let warnings = daemon.status()?["warnings"].clone();
    let says = |at: usize, text| warnings[at].as_str().is_some_and(|warning| warning.contains(text));
    assert!(
        says(0, "no interface late to") && says(1, "rule on line 2") && warnings[2].is_null(),
        "{warnings}"
    );
    lab.firewall.run("ip link set lan down; ip link set lan name late; ip link set late up")?;
    wait_for_status(&daemon, |status| status["warnings"] == serde_json::json!([])).map(drop)
}
