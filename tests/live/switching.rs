//! Wires and bridges.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use anyhow::Result;
use etherparse::{PacketBuilder, VlanId};
use nix::sys::signal::Signal;
use xskfw::lab::{Addresses, Daemon, Host, Lab, Layout, Wiring, wait_until};

use crate::failure::{end, traces};
use crate::guest::within_guest;
use crate::routing::{inject, mac_of};
use crate::support::*;

fn on_link(host: u8) -> Addresses {
    Addresses { ipv4: [10, 9, 0, host].into(), ipv6: [0xfd09, 0, 0, 0, 0, 0, 0, host.into()].into() }
}

/// The client is host 1 of one link, and the server host 2. The firewall has no address.
fn one_link(layout: Layout) -> Result<Lab> {
    let lab = Lab::new(layout)?;
    // The machine's own ebtables modules would keep bridges from being offloaded.
    lab.firewall
        .run("ip address flush dev lan; ip address flush dev wan; mount -t tmpfs none /sys/module")?;
    for (host, Addresses { ipv4, ipv6 }) in [(&lab.client, on_link(1)), (&lab.server, on_link(2))] {
        host.run(&format!("ip address add {ipv4}/24 dev eth0; ip address add {ipv6}/64 dev eth0 nodad"))?;
    }
    Ok(lab)
}

/// The frames from the client's made-up address that reach the server, as tcpdump prints their bytes.
fn arriving(lab: &Lab, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
    let mut tcpdump = lab
        .server
        .start(&format!("tcpdump -i eth0 -qnnxx -B 8192 -c {} ether src 02:00:00:00:00:01", frames.len()))?;
    tcpdump.wait_for("listening")?;
    for frame in frames {
        inject(&lab.client, std::slice::from_ref(frame))?;
    }
    let mut seen: Vec<Vec<u8>> = Vec::new();
    for line in tcpdump.finish()?.lines() {
        match line.trim().strip_prefix("0x").and_then(|line| line.split_once(":  ")) {
            Some((offset, digits)) => {
                let bytes = hex::decode(digits.replace(' ', ""))?;
                if offset == "0000" { seen.push(bytes) } else { seen.last_mut().unwrap().extend(bytes) }
            }
            None => continue,
        }
    }
    // It also dumps what it cannot decode.
    seen.retain(|bytes| bytes.get(6..12) == Some(&[2, 0, 0, 0, 0, 1]));
    seen.sort();
    Ok(seen)
}

fn a_wire_changes_no_byte(layout: Layout) -> Result<()> {
    let from = [2, 0, 0, 0, 0, 1];
    let datagram = |tags: &[u8], len: usize| {
        let mut frame = Vec::new();
        let builder = PacketBuilder::ethernet2(from, [2, 0, 0, 0, 0, 2])
            .ipv4([10, 9, 0, 7], [10, 9, 0, 8], 1)
            .udp(5, 7);
        builder.write(&mut frame, &vec![b'x'; len]).unwrap();
        frame.splice(12..12, tags.iter().copied());
        frame
    };
    let other = |to: [u8; 6], kind: u16| [&to[..], &from, &kind.to_be_bytes(), &[0x42; 46]].concat();
    let mut frames = vec![
        datagram(&[], 18),
        datagram(&[], 8900),
        datagram(&[0x81, 0, 0xa0, 5], 100),
        datagram(&[0x81, 0, 0, 6], 100),
        datagram(&[0x88, 0xa8, 0x20, 5, 0x81, 0, 0x60, 9], 100),
        other([0xff; 6], 0x0806),
        other([1, 0x80, 0xc2, 0, 0, 2], 0x8809),
        other([2, 0, 0, 0, 0, 2], 0x88b5),
    ];
    frames.sort();
    for (rules, path) in [(WATCH, "inspect"), (NO_RULES, "offload")] {
        let lab = one_link(Layout { mtu: 9000, ..layout })?;
        let daemon = start(&lab, &format!("{BOTH_PORTS} --wire"), rules)?;
        for _ in 0..2 {
            assert!(arriving(&lab, &frames)? == frames);
        }
        let flows = flows_to(&daemon, "UDP", [10, 9, 0, 8].into(), 7)?;
        assert!(flows.len() == 4 && flows.iter().all(|flow| flow["path"] == path), "{flows:#?}");
        for server in on_link(2).both() {
            let mut echo = Echo::connect(&lab.client, &lab.server, server, 7)?;
            (0..10).try_for_each(|_| echo.say(&"x".repeat(30_000)))?;
            assert_eq!(flow_to(&daemon, "TCP", server, 7)?["path"], path);
        }
    }
    Ok(())
}
on_every_layout!(a_wire_changes_no_byte);

#[test]
fn a_wire_passes_on_its_link_state_and_fails_as_it_was_told() -> Result<()> {
    let lab = one_link(Layout::new(Wiring::Untouched, 1))?;
    let untouched = traces(&lab)?;
    let has_link = |host: &Host| host.read("/sys/class/net/eth0/carrier").is_ok_and(|state| state == "1\n");
    for (option, stays_open) in [("--fail-open", true), ("", false)] {
        let mut daemon = start(&lab, &format!("{BOTH_PORTS} --wire {option}"), WATCH)?;
        for (near, far) in [(&lab.client, &lab.server), (&lab.server, &lab.client)] {
            near.run("sleep 0.2; ip link set eth0 down")?;
            assert!(wait_until(|| !has_link(far)));
            near.run("ip link set eth0 up")?;
            assert!(wait_until(|| has_link(far)) && pings(&lab.client, on_link(2).ipv4)?);
        }
        daemon.process.signal(Signal::SIGKILL)?;
        daemon.process.wait()?;
        assert_eq!(is_silent(&lab.client, on_link(2).ipv4)?, !stays_open);
    }
    lab.firewall.run(&format!("{BINARY} detach"))?;
    assert_eq!(traces(&lab)?, untouched);
    Ok(())
}

fn connects(from: &Host, to: &Host, address: IpAddr, port: u16) -> Result<bool> {
    let _listener = to.enter(|| TcpListener::bind((address, port)))?;
    from.enter(|| {
        anyhow::Ok(TcpStream::connect_timeout(&SocketAddr::new(address, port), 3 * SILENCE).is_ok())
    })
}

fn check_telnet_policy(lab: &Lab, daemon: &Daemon, path: &str) -> Result<()> {
    for (client, server) in on_link(1).both().into_iter().zip(on_link(2).both()) {
        assert!(pings(&lab.server, client)? && is_silent(&lab.client, server)?);
        assert!(
            !connects(&lab.client, &lab.server, server, 24)?
                && !connects(&lab.server, &lab.client, client, 23)?
        );
        for (from, to, address, port) in
            [(&lab.client, &lab.server, server, 23), (&lab.server, &lab.client, client, 24)]
        {
            let mut echo = Echo::connect(from, to, address, port)?;
            (0..10).try_for_each(|_| echo.say(&"x".repeat(5000)))?;
            let flow = flow_to(daemon, "TCP", address, port)?;
            assert!(
                flow["path"] == path && (both_ways(&flow, "xdp_packets") > 15) == (path != "inspect"),
                "{flow:#}"
            );
        }
    }
    let mut open = Echo::connect(&lab.client, &lab.server, on_link(2).ipv4, 23)?;
    open.chat(3)?;
    let mut invalid = Vec::new();
    let link = PacketBuilder::ethernet2(mac_of(&lab.client, "eth0")?, mac_of(&lab.server, "eth0")?);
    link.ipv4([10, 9, 0, 1], [10, 9, 0, 2], 64)
        .tcp(open.seen_as.port(), 23, 7, 7)
        .ack(7)
        .write(&mut invalid, b"stray")?;
    inject(&lab.client, &[invalid])?;
    wait_for_status(daemon, |status| status["drops"]["invalid_segment"] == 1)?;
    open.chat(3)
}

#[test]
fn a_bridge_has_a_policy_for_each_port_and_follows_its_state() -> Result<()> {
    let settings = "policy.rule = [{ in = 'lan', out = 'wan', port = 23, action = 'inspect' }, { in = 'wan', port = '!23', action = 'inspect' }]";
    let cases = [
        (WATCH, "auto", "inspect"),
        (NO_RULES, "auto", "offload"),
        (WATCH, "kernel", "inspect"),
        (NO_RULES, "kernel", "kernel"),
    ];
    for (rules, forwarding, path) in cases {
        let lab = one_link(Layout::new(Wiring::Tuned, 2))?;
        lab.firewall
            .run("ip link add br0 up type bridge; ip link set lan master br0; ip link set wan master br0")?;
        lab.firewall.run("ip address add 10.9.0.3/24 dev br0")?;
        let daemon =
            configured(&lab, settings, &format!("--iface br0 --set forwarding={forwarding}"), rules)?;
        check_telnet_policy(&lab, &daemon, path)?;
        assert!(pings(&lab.client, on_link(3).ipv4)? && pings(&lab.firewall, on_link(2).ipv4)?);

        let mut echo = Echo::connect(&lab.server, &lab.client, on_link(1).ipv4, 7)?;
        echo.chat(3)?;
        lab.firewall.run("ip link set br0 type bridge fdb_flush")?;
        echo.chat(30)?;
        lab.firewall.run("bridge link set dev lan state disabled")?;
        assert!(wait_until(|| echo.is_cut()));
    }
    Ok(())
}

#[test]
fn a_bridge_that_is_made_later_is_filtered_and_keeps_its_own_rules() -> Result<()> {
    let lab = one_link(Layout::new(Wiring::Tuned, 1))?;
    let daemon = configured(&lab, "policy.rule = [{ in = 'lan', action = 'accept' }]", BOTH_PORTS, NO_RULES)?;
    let forwards = |kind: &str| wait_for_status(&daemon, |status| status["forwarding"]["kind"] == kind);
    lab.firewall
        .run("ip link add br0 up type bridge; ip link set lan master br0; ip link set wan master br0")?;
    assert!(pings(&lab.client, on_link(2).ipv4)? && is_silent(&lab.server, on_link(1).ipv4)?);
    let datagrams = Datagrams::connect(&lab.client, &lab.server, on_link(2).ipv4, 7)?;
    assert!(wait_until(|| {
        datagrams.round_trip(b"hello").unwrap();
        flow_to(&daemon, "UDP", on_link(2).ipv4, 7).is_ok_and(|flow| flow["path"] == "offload")
    }));

    lab.firewall.run(
        "nft 'table bridge t { chain f { type filter hook forward priority 0; udp dport 7 drop; }; }'",
    )?;
    assert!(forwards("kernel")?.to_string().contains("nftables table bridge t, chain f"));
    assert!(wait_until(|| datagrams.client.send(b"denied").is_ok() && datagrams.server_hears_nothing()));
    assert!(pings(&lab.client, on_link(2).ipv4)?);
    lab.firewall.run("nft flush ruleset")?;
    forwards("direct")?;
    datagrams.round_trip(b"again")?;

    // Few kernels have the module, so a folder stands in for it.
    lab.firewall.run("mkdir /sys/module/ebtable_filter")?;
    assert!(forwards("kernel")?.to_string().contains("ebtables-legacy"));
    Ok(())
}

#[test]
fn a_named_bridges_ports_are_held_at_boot_before_it_is_made() -> Result<()> {
    const BRIDGE: &str =
        "ip link add br0 up type bridge; ip link set lan master br0; ip link set wan master br0";
    let lab = one_link(Layout::new(Wiring::Untouched, 1))?;
    let run = || start(&lab, "--iface br0", "drop tcp any any -> any 23 (sid:1;)");
    lab.firewall.run(BRIDGE)?;
    let mut daemon = run()?;
    // The network goes down first, a port at a time.
    lab.firewall.run("ip link set wan nomaster")?;
    wait_for_status(&daemon, |status| status["ports"].as_array().is_some_and(|ports| ports.len() == 1))?;
    lab.firewall.run("ip link del br0")?;
    end(&mut daemon, Signal::SIGTERM)?;
    lab.firewall.run(&format!("{BINARY} detach"))?;

    let daemon = run()?;
    assert_eq!(daemon.status()?["ports"].as_array().map(Vec::len), Some(2));
    // A port that has joined stays held when the network starts over.
    lab.firewall
        .run("ip link add br0 type bridge; ip link set lan master br0; sleep 1; ip link del br0; sleep 1")?;
    lab.firewall.run(BRIDGE)?;
    let server = on_link(2).ipv4;
    assert!(!connects(&lab.client, &lab.server, server, 23)? && pings(&lab.client, server)?);
    assert!(
        !connects(&lab.client, &lab.server, server, 23)? && connects(&lab.client, &lab.server, server, 80)?
    );
    assert!(!daemon.process.transcript().contains("binding them again"));
    Ok(())
}

#[test]
fn another_address_does_not_take_a_flow_to_another_port() -> Result<()> {
    for forwarding in ["auto", "kernel"] {
        let lab = one_link(Layout::new(Wiring::Tuned, 1))?;
        lab.firewall.run(
            "ip link add br0 up type bridge; ip link add spare up type veth peer name far; ip link set far up; \
             for port in lan wan spare; do ip link set $port master br0; done; \
             bridge fdb add 02:00:00:00:00:77 dev spare master static",
        )?;
        let settings = "policy.rule = [{ in = 'lan', out = 'spare', action = 'accept' }, { in = 'wan', action = 'accept' }]";
        let daemon =
            configured(&lab, settings, &format!("--iface br0 --set forwarding={forwarding}"), NO_RULES)?;
        assert!(pings(&lab.server, on_link(1).ipv4)?);
        let (datagrams, sender) =
            (Datagrams::connect(&lab.client, &lab.server, on_link(2).ipv4, 7)?, mac_of(&lab.client, "eth0")?);
        let addressed_to = |mac| {
            let mut frame = Vec::new();
            PacketBuilder::ethernet2(sender, mac)
                .ipv4([10, 9, 0, 1], [10, 9, 0, 2], 64)
                .udp(5, 7)
                .write(&mut frame, b"hi")
                .unwrap();
            [frame]
        };
        assert!(wait_until(|| {
            inject(&lab.client, &addressed_to([2, 0, 0, 0, 0, 0x77])).unwrap();
            flow_to(&daemon, "UDP", on_link(2).ipv4, 7).is_ok_and(|flow| both_ways(&flow, "xdp_packets") > 0)
        }));
        inject(&lab.client, &addressed_to(mac_of(&lab.server, "eth0")?))?;
        assert!(datagrams.server_hears_nothing());
    }
    Ok(())
}

#[test]
fn guest_bridge_with_vlans() -> Result<()> {
    within_guest("6.12", "virtio", || {
        let lab = one_link(Layout::new(Wiring::Tuned, 1))?;
        lab.firewall.run(
            "ip link add br0 up type bridge vlan_filtering 1; for port in lan wan; do ip link set $port master br0; \
             bridge vlan add dev $port vid 200 pvid untagged; done",
        )?;
        for (rules, path) in [(WATCH, "inspect"), (NO_RULES, "offload")] {
            check_telnet_policy(&lab, &start(&lab, &example("bridge"), rules)?, path)?;
            lab.firewall.run(&format!("{BINARY} detach --force"))?;
        }

        // The same tuple in three VLANs, of which the server's port lacks one and tags another.
        lab.firewall.run("bridge vlan add dev lan vid 300-301; bridge vlan add dev wan vid 300")?;
        let server = mac_of(&lab.server, "eth0")?;
        lab.firewall.run(&format!(
            "bridge fdb add {} dev wan master static vlan 300",
            server.map(|byte| format!("{byte:02x}")).join(":")
        ))?;
        let daemon = start(&lab, "--iface br0", NO_RULES)?;
        let datagram = |id: u16| {
            let mut frame = Vec::new();
            let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], server)
                .single_vlan(VlanId::try_new(id).unwrap());
            link.ipv4([10, 9, 0, 7], [10, 9, 0, 8], 64).udp(5, 7).write(&mut frame, &[0; 30]).unwrap();
            frame[14] |= 0xa0;
            frame
        };
        let mut expected = vec![[&datagram(200)[..12], &datagram(200)[16..]].concat(), datagram(300)];
        expected.sort();
        for _ in 0..4 {
            inject(&lab.client, &[datagram(301)])?;
            assert!(arriving(&lab, &[datagram(200), datagram(300)])? == expected);
        }
        let flows = flows_to(&daemon, "UDP", [10, 9, 0, 8].into(), 7)?;
        let offloaded =
            flows.iter().filter(|flow| flow["path"] == "offload" && both_ways(flow, "xdp_packets") > 0);
        assert_eq!((flows.len(), offloaded.count()), (3, 2), "{flows:#?}");
        Ok(())
    })
}
