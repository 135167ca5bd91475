//! What a router owes its neighbours.

use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, bind, send, socket};
use xskfw::lab::{Host, LAN, Lab, Layout, SERVER, WebServer, Wiring, wait_until};

use crate::support::*;

/// Sends frames as they are from a host's `eth0`.
pub fn inject(host: &Host, frames: &[Vec<u8>]) -> Result<()> {
    host.enter(|| {
        let own = nix::ifaddrs::getifaddrs()?.filter(|found| found.interface_name == "eth0");
        let link = own.filter_map(|found| found.address?.as_link_addr().copied()).next().unwrap();
        let raw = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        bind(raw.as_raw_fd(), &link)?;
        frames.iter().try_for_each(|frame| send(raw.as_raw_fd(), frame, MsgFlags::empty()).map(drop))
    })
}

pub fn mac_of(host: &Host, name: &str) -> Result<[u8; 6]> {
    Ok(host.enter(|| xskfw::host::link::find(name))?.and_then(|link| link.mac).unwrap())
}

#[test]
fn the_first_packet_to_an_unresolved_neighbour_arrives() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, &format!("{BOTH_PORTS} --masquerade wan"), WATCH)?;
    lab.firewall.run("ip neighbour flush dev wan; ip -6 neighbour flush dev wan; sleep 0.5")?;
    for server in SERVER.both() {
        assert_eq!(lab.firewall.run(&format!("ip neighbour show {server} nud reachable nud stale"))?, "");
        Datagrams::connect(&lab.client, &lab.server, server, 7)?.round_trip(b"the only one")?;
    }
    Ok(())
}

#[test]
fn an_expiring_or_oversize_packet_is_answered_on_every_path() -> Result<()> {
    for rules in [WATCH, NO_RULES] {
        let lab = plain_lab()?;
        lab.firewall.run("ip link set wan mtu 1300")?;
        lab.server.run("ip link set eth0 mtu 1300")?;
        let daemon = start(&lab, &format!("{BOTH_PORTS} --masquerade wan"), rules)?;
        for server in SERVER.both() {
            // The same identifier keeps these in one flow, which has left the workers if it can.
            let ping = |options| lab.client.run(&format!("ping -e 7 -i 0.05 {options} {server} || true"));
            assert!(loses_none(&lab.client, "-e 7", 3, server)?);
            let (expired, router) = (ping("-c 1 -t 1")?, format!("From {} ", LAN.like(server)));
            assert!(expired.contains(&router) && expired.contains("exceeded"), "{expired}");
            if server.is_ipv4() {
                assert!(ping("-c 1 -s 1400 -M dont")?.contains(" 1 received"), "it is fragmented");
            }
            let refused = ping("-c 1 -s 1400 -M do")?;
            assert!(refused.contains(&router) && refused.contains("1300"), "{refused}");
            assert!(ping("-c 1 -s 1400")?.contains(" 1 received"), "the sender now fragments it");
        }
        let drops = &daemon.status()?["drops"];
        assert!(drops["ttl_expired"] == 2 && drops["too_big"] == 2, "{drops:#}");
    }
    Ok(())
}

fn jumbo_frames_pass_whole(layout: Layout) -> Result<()> {
    for (ports, rules) in [(BOTH_PORTS, WATCH), (BOTH_PORTS, NO_RULES), ("--iface wan", WATCH)] {
        let lab = Lab::new(Layout { mtu: 9000, ..layout })?;
        let daemon = start(&lab, &format!("{ports} --masquerade wan"), rules)?;
        let _web = WebServer::start(&lab.server, 80)?;
        for server in SERVER.both() {
            assert!(loses_none(&lab.client, "-M do -s 8952", 3, server)?);
            assert_eq!(fetch(&lab.client, server, "/bytes/2000000")?, "0123456789abcdef".repeat(125_000));
            let datagrams = Datagrams::connect(&lab.client, &lab.server, server, 7)?;
            for size in (1700..1800).step_by(7).chain([3536, 3537, 8900]) {
                datagrams.round_trip(&[&vec![b'x'; size][..], b"needle"].concat())?;
            }
        }
        if rules == WATCH {
            assert_eq!(alerts(&daemon, 1, 72)?.len(), 72);
        }
    }
    Ok(())
}
on_every_layout!(jumbo_frames_pass_whole);

fn an_inspected_stream_leaves_merged_while_the_port_takes_that(layout: Layout) -> Result<()> {
    const BYTES: usize = 8_000_000;
    let lab = Lab::new(layout)?;
    let (daemon, _web) =
        (start(&lab, &format!("{BOTH_PORTS} --masquerade wan"), WATCH)?, WebServer::start(&lab.server, 80)?);
    let received =
        || anyhow::Ok(lab.client.read("/sys/class/net/eth0/statistics/rx_packets")?.trim().parse::<usize>()?);
    // xskfw does not follow the limit on size, so the kernel refuses those packets.
    for (setting, merges) in [
        ("true", true),
        ("ip link set lan gso_max_size 2000", false),
        ("ip link set lan gso_max_size 65536; ethtool -K lan tso off", false),
    ] {
        lab.firewall.run(setting)?;
        for server in SERVER.both() {
            let before = received()?;
            assert!(
                fetch(&lab.client, server, &format!("/bytes/{BYTES}"))?
                    == "0123456789abcdef".repeat(BYTES / 16)
            );
            let mean = BYTES / (received()? - before);
            assert_eq!(mean > 1500, merges, "{mean} bytes in a packet after `{setting}`");
        }
    }
    wait_for_status(&daemon, |status| status["held"]["frames"] == 0).map(drop)
}
on_every_layout!(an_inspected_stream_leaves_merged_while_the_port_takes_that);

#[test]
fn a_port_with_more_queues_than_asked_for_loses_and_leaks_nothing() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 4))?;
    let rules = r#"drop udp any any -> any any (msg:"blocked"; content:"secret"; sid:2;)"#;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --queues 1"), rules)?;
    let pairs: Vec<_> = (7000..7040)
        .map(|port| Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap())
        .collect();
    for datagrams in &pairs {
        datagrams.round_trip(b"hello")?;
        datagrams.client.send(b"secret")?;
    }
    assert_eq!(alerts(&daemon, 2, 40)?.len(), 40);
    assert_eq!(daemon.status()?["workers"].as_array().map(Vec::len), Some(1));
    let used = lab.firewall.run("ethtool -S lan | grep -c 'rx_queue_._xdp_redirect: [1-9]'")?;
    assert_eq!(used, "4\n");
    Ok(())
}

#[test]
fn a_new_route_or_neighbour_reaches_an_offloaded_flow() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    let is_offloaded = || flow_to(&daemon, "UDP", SERVER.ipv4, 7).is_ok_and(|flow| flow["path"] == "offload");
    (0..3).try_for_each(|_| datagrams.round_trip(b"hello").map(drop))?;
    assert!(is_offloaded());
    let is_cut = || datagrams.client.send(b"hello").is_ok() && datagrams.server_hears_nothing();

    lab.server.run("ip link set eth0 address 02:00:00:00:00:99")?;
    assert!(is_cut());
    lab.firewall.run("ip neighbour replace 203.0.113.2 lladdr 02:00:00:00:00:99 dev wan")?;
    assert!(wait_until(|| !is_cut()) && is_offloaded());
    lab.firewall.run("ip route add blackhole 203.0.113.2")?;
    assert!(wait_until(is_cut));
    Ok(())
}

#[test]
fn offloaded_traffic_keeps_a_flow_and_silence_ends_it() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --set flows.timeouts.icmp=2"), NO_RULES)?;
    lab.client.run("ping -c 25 -i 0.2 203.0.113.2")?;
    let flow = &daemon.flows()?[0];
    assert!(both_ways(flow, "worker_packets") + both_ways(flow, "xdp_packets") == 50, "{flow:#}");
    assert!(wait_until(|| daemon.flows().unwrap().is_empty()));
    Ok(())
}

#[test]
fn malformed_frames_are_counted_and_dropped() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let daemon = start(&lab, BOTH_PORTS, WATCH)?;
    let builder =
        etherparse::PacketBuilder::ethernet2(mac_of(&lab.client, "eth0")?, mac_of(&lab.firewall, "lan")?);
    let mut whole = Vec::new();
    builder
        .ipv4([10, 0, 1, 2], [203, 0, 113, 2], 64)
        .tcp(1000, 7, 1, 1000)
        .syn()
        .write(&mut whole, b"0123456789")?;
    let cut: Vec<_> = (14..whole.len()).map(|len| whole[..len].to_vec()).collect();
    inject(&lab.client, &cut)?;
    wait_for_status(&daemon, |status| status["drops"]["malformed"] == cut.len())?;
    assert!(daemon.flows()?.is_empty() && pings(&lab.client, SERVER.ipv4)?);
    Ok(())
}

#[test]
fn a_virtual_mac_is_routed_while_it_is_up() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.run("ip link add vrrp link lan address 00:00:5e:00:01:07 up type macvlan mode private")?;
    lab.client.run(
        "ip route replace default via 10.0.1.7; ip neighbour add 10.0.1.7 lladdr 00:00:5e:00:01:07 dev eth0",
    )?;
    let daemon = configured(&lab, "policy.rule = [{ in = 'lan', action = 'accept' }]", BOTH_PORTS, NO_RULES)?;
    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    echo.chat(20)?;
    assert!(number(&flow_to(&daemon, "TCP", SERVER.ipv4, 7)?["to_server"]["xdp_packets"]) > 15);
    lab.firewall.run("ip link set vrrp down")?;
    assert!(wait_until(|| echo.is_cut()));
    Ok(())
}

#[test]
fn a_multipath_route_spreads_flows_and_survives_a_path() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let peer = format!("name eth1 netns {}", lab.server.network_path());
    lab.firewall.run(&format!(
        "ip link add wan2 up type veth peer {peer}; ip address add 198.51.100.1/24 dev wan2"
    ))?;
    lab.server.run(
        "ip link set eth1 up; ip address add 198.51.100.2/24 dev eth1; ip route add local 9.9.9.0/24 dev lo",
    )?;
    lab.firewall.run(
        "ip route add default nexthop via 203.0.113.2 nexthop via 198.51.100.2; ping -c 1 -w 5 198.51.100.2",
    )?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --iface wan2"), NO_RULES)?;
    let connect = |host| Datagrams::connect(&lab.client, &lab.server, [9, 9, 9, host].into(), 7).unwrap();
    let flows: Vec<_> = (1..=20).map(connect).collect();
    let talk =
        || (0..10).try_for_each(|_| flows.iter().try_for_each(|flow| flow.round_trip(b"hello").map(drop)));
    talk()?;
    let received = |name| {
        lab.server
            .read(&format!("/sys/class/net/{name}/statistics/rx_packets"))
            .unwrap()
            .trim()
            .parse::<u32>()
    };
    assert!(received("eth0")? > 40 && received("eth1")? > 40);
    lab.server.run("ip link set eth1 down")?;
    wait_for_status(&daemon, |status| status["healthy"] == false)?;
    talk()?;
    assert!(
        daemon.flows()?.iter().filter(|flow| flow["proto"] == "UDP").all(|flow| flow["path"] == "offload")
    );
    Ok(())
}

#[test]
fn a_port_that_is_made_again_is_held_again() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Untouched, 1))?;
    let settings = "masquerade = ['wan']\npolicy.rule = [{ in = 'lan', action = 'accept' }]";
    let daemon = configured(&lab, settings, BOTH_PORTS, NO_RULES)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    let seen_as = datagrams.round_trip(b"before")?;
    let peer = format!("name eth0 netns {}", lab.client.network_path());
    lab.firewall.run(&format!(
        "ip link delete lan; ip link add lan up type veth peer {peer}; ip address add 10.0.1.1/24 dev lan"
    ))?;
    lab.client
        .run("ip link set eth0 up; ip address add 10.0.1.2/24 dev eth0; ip route add default via 10.0.1.1")?;
    assert!(
        wait_until(|| daemon.process.stderr().matches("ready").count() == 2),
        "{}",
        daemon.process.transcript()
    );
    assert!(pings(&lab.client, SERVER.ipv4)?);
    let before = both_ways(&flow_to(&daemon, "UDP", SERVER.ipv4, 7)?, "xdp_packets");
    for _ in 0..10 {
        assert_eq!(datagrams.round_trip(b"after")?, seen_as);
    }
    assert!(both_ways(&flow_to(&daemon, "UDP", SERVER.ipv4, 7)?, "xdp_packets") > before + 10);
    Ok(())
}

#[test]
fn a_neighbour_that_only_offloaded_flows_use_stays_fresh() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.sysctl("ipv4.neigh.wan.delay_first_probe_time", 1)?;
    let _daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    datagrams.round_trip(b"hello")?;
    lab.firewall.run("ip neighbour change 203.0.113.2 dev wan nud stale")?;
    let is_fresh = || lab.firewall.run("ip neighbour show 203.0.113.2").unwrap().contains("REACHABLE");
    assert!(wait_until(|| datagrams.round_trip(b"hello").is_ok() && is_fresh()));
    Ok(())
}
