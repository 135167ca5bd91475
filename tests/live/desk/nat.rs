//! What NAT owes its users. docs/nat.md ties the RFCs' requirements to these tests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use xskfw::pipeline::Fate;
use xskfw::wire::tcp::{ACK, RST, SYN, option};
use xskfw::wire::{Headers, checksum, fragment};

use super::packet::{Body, CLIENT, Connection, Packet, SERVER, end};
use super::{Desk, Outcome, with_and_without_offload};

const INSIDE: &str = "10.0.1.2:5000";
const FAR: &str = "9.9.9.9:3478";

fn pool(more: &str) -> String {
    format!("[[nat.source]]\nout = 'wan'\nto = '198.51.100.0/30'\n{more}")
}

/// Runs on masquerade for each family, and on a pool.
fn on_each_kind(more: &str, test: impl Fn(&mut Desk, &str, &str) + Sync) -> Result<()> {
    let masquerade = format!("[[nat.source]]\nout = 'wan'\nto = 'masquerade'\n{more}");
    with_and_without_offload(&pool(more), |desk| test(desk, INSIDE, FAR))?;
    with_and_without_offload(&masquerade, |desk| {
        test(desk, INSIDE, FAR);
        test(desk, "[fd00:1::2]:5000", "[2001:db9::9]:3478");
    })
}

/// The same end with another last digit in its address, or with another port.
fn neighbour(end: &str) -> String {
    end.replace(".9:", ".8:").replace(":9]", ":8]").replace(".2:", ".3:").replace(":2]", ":3]")
}

fn other_port(text: &str) -> SocketAddr {
    SocketAddr::new(end(text).ip(), 999)
}

#[test]
fn a_mapping_is_independent_of_the_far_end() -> Result<()> {
    on_each_kind("", |desk, inside, far| {
        let targets = [end(far), other_port(far), end(neighbour(far))];
        let by_udp = BTreeSet::from(targets.map(|target| desk.udp("lan", inside, target).src()));
        let by_tcp = BTreeSet::from(
            targets.map(|target| desk.connect("lan", inside, target).unwrap().0[SERVER].other),
        );
        let by_ping =
            BTreeSet::from(targets.map(|target| desk.send("lan", &Packet::ping(inside, target)).src()));
        assert_eq!([by_udp.len(), by_tcp.len(), by_ping.len()], [1; 3]);
        let (outside, asker) = (by_udp.first().unwrap(), by_ping.first().unwrap());
        assert!(outside.ip() != end(inside).ip() && outside.ip() == asker.ip());
        for _ in 0..3 {
            assert_eq!(desk.udp("wan", far, outside).to_string(), format!("lan {far} -> {inside}"));
            let pong = desk.send("wan", &Packet::new(Body::Echo { reply: true }, far, asker));
            assert_eq!(pong.headers().tuple.dst_port, 5000);
        }
        assert_ne!(desk.udp("lan", neighbour(inside), far).src(), *outside, "no port is overloaded");
    })
}

#[test]
fn the_filtering_says_who_may_send_to_a_mapping() -> Result<()> {
    let kinds =
        [("", [false, false]), ("address-dependent", [true, false]), ("endpoint-independent", [true, true])];
    for (filtering, expected) in kinds {
        let filtering =
            if filtering.is_empty() { String::new() } else { format!("filtering = '{filtering}'") };
        on_each_kind(
            &format!("{filtering}\n[[policy.rule]]\nin = 'lan'\naction = 'accept'"),
            |desk, inside, far| {
                let outside = desk.udp("lan", inside, far).src();
                for (sender, admitted) in [other_port(far), end(neighbour(far))].into_iter().zip(expected) {
                    let wanted = if admitted {
                        format!("lan {sender} -> {inside}")
                    } else {
                        "drop nat_filtered".into()
                    };
                    assert_eq!(desk.udp("wan", sender, outside).to_string(), wanted);
                    assert_eq!(desk.udp("lan", inside, sender).src(), outside);
                }
                let by_tcp = desk.connect("wan", far, outside).err().unwrap();
                assert!(!matches!(by_tcp.fate, Fate::Transmit(_)), "each protocol has its own mappings");
            },
        )?;
    }
    Ok(())
}

#[test]
fn a_subscriber_keeps_one_address_and_gets_the_least_used() -> Result<()> {
    with_and_without_offload(&pool(""), |desk| {
        let mut use_ports = |host: u8, count: u16| {
            let used: BTreeSet<_> = (1..=count)
                .map(|port| desk.udp("lan", format!("10.0.1.{host}:{port}"), FAR).src().ip())
                .collect();
            assert_eq!(used.len(), 1);
            *used.first().unwrap()
        };
        let heavy = use_ports(2, 1000);
        let mut subscribers = BTreeMap::new();
        (3..12).for_each(|host| *subscribers.entry(use_ports(host, 5)).or_insert(0) += 1);
        assert!(!subscribers.contains_key(&heavy) && subscribers.values().eq(&[3; 3]), "{subscribers:?}");
        let tunnel = desk.send("lan", &Packet::new(Body::Gre, "10.0.1.2", FAR)).src();
        assert_eq!(tunnel.ip(), heavy);
        assert_eq!(desk.send("wan", &Packet::new(Body::Gre, FAR, tunnel)), "lan 9.9.9.9 -> 10.0.1.2");
    })
}

#[test]
fn ports_cannot_be_guessed_and_leave_the_hosts_own_alone() -> Result<()> {
    with_and_without_offload("masquerade = ['wan']", |desk| {
        desk.change(|network| network.busy_ports.insert(17, (0..=u16::MAX).step_by(2)));
        let ports: Vec<_> =
            (1..300).map(|port| desk.udp("lan", format!("10.0.1.2:{port}"), FAR).src().port()).collect();
        let steps: BTreeSet<_> = ports.array_windows().map(|[one, next]| next.wrapping_sub(*one)).collect();
        assert!(steps.len() > 280 && ports.iter().all(|port| port % 2 == 1 && *port >= 1024), "{ports:?}");
        desk.wait(400);
        let again = (1..300)
            .zip(ports)
            .filter(|(port, old)| desk.udp("lan", format!("10.0.1.2:{port}"), FAR).src().port() == *old);
        assert!(again.count() < 5);
    })
}

#[test]
fn mappings_last_as_long_as_the_rfcs_ask() -> Result<()> {
    with_and_without_offload(&pool(""), |desk| {
        let lasts = |desk: &mut Desk, seconds: u64| {
            desk.wait(seconds - 1);
            assert_eq!(desk.network.mappings.usage().len(), 1, "it is gone before {seconds} s");
            desk.wait(3);
            assert!(desk.network.mappings.usage().is_empty(), "it stays after {seconds} s");
        };
        let outside = desk.udp("lan", INSIDE, FAR).src();
        desk.wait(200);
        assert_eq!(desk.udp("lan", INSIDE, FAR).src(), outside);
        lasts(desk, 300);
        assert_eq!(desk.udp("wan", FAR, outside), "drop nat_no_mapping");
        desk.send("lan", &Packet::ping(INSIDE, FAR));
        lasts(desk, 60);
        Connection::new("lan", INSIDE, FAR).send(desk, CLIENT, SYN, 0);
        lasts(desk, 240);
        desk.connect("lan", INSIDE, FAR).unwrap();
        lasts(desk, 7440);
        desk.connect("lan", INSIDE, FAR).unwrap().send(desk, SERVER, RST, 0);
        lasts(desk, 240);
    })
}

#[test]
fn both_ends_can_open_at_once() -> Result<()> {
    on_each_kind("[[policy.rule]]\nin = 'lan'\naction = 'accept'", |desk, inside, far| {
        let outside = desk.connect("lan", inside, other_port(far)).unwrap().0[SERVER].other;
        let mut connection = Connection::new("lan", inside, far);
        connection.0[SERVER].other = outside;
        assert_eq!(connection.stray(desk, SERVER, SYN, 0, [0, 0]), "drop nat_filtered");
        assert!(desk.made().is_empty(), "an early SYN gets no answer");
        assert_eq!(connection.send(desk, CLIENT, SYN, 0).src(), outside);
        assert!(connection.send(desk, SERVER, SYN, 0).passed());
        for side in [CLIENT, SERVER] {
            assert!(connection.stray(desk, side, SYN | ACK, 0, [-1, 0]).passed());
        }
        connection.chat(desk);
    })
}

fn quoted(error: &Outcome) -> String {
    let quoted = error.headers().quoted(&error.bytes).unwrap();
    assert!(
        checksum::ip_is_valid(&error.bytes, &quoted) && checksum::transport_is_valid(&error.bytes, &quoted)
    );
    quoted.tuple.to_string()
}

#[test]
fn errors_are_translated_with_what_they_quote_and_end_nothing() -> Result<()> {
    on_each_kind("", |desk, inside, far| {
        let (sent, ipv6) = (desk.udp("lan", inside, far), end(far).is_ipv6());
        let routers = if ipv6 { ["2001:db9::1", "fd00:1::254"] } else { ["8.8.8.8", "10.0.1.254"] };
        let inward = desk.send("wan", &Packet::error(routers[0], &sent));
        assert_eq!(inward.to_string(), format!("lan {} -> {}", routers[0], end(inside).ip()));
        assert_eq!(quoted(&inward), format!("{inside} -> {far}"));

        let answer = desk.udp("wan", far, sent.src());
        let outward = desk.send("lan", &Packet::error(routers[1], &answer));
        assert_eq!(
            (outward.src().ip(), quoted(&outward)),
            (sent.src().ip(), format!("{far} -> {}", sent.src()))
        );

        let mut damaged = Packet::error(routers[0], &sent).frame("wan");
        *damaged.last_mut().unwrap() ^= 1;
        assert_eq!(desk.send_frame("wan", damaged), "drop bad_checksum");
        let mut unrelated = Packet::error(routers[1], &answer);
        unrelated.payload = Packet::udp(far, other_port(inside)).frame("lan")[14..].into();
        assert_eq!(desk.send("lan", &unrelated), "drop nat_untranslatable");
        assert_eq!(desk.udp("lan", inside, far).src(), sent.src());
    })
}

#[test]
fn fragments_pass_in_any_order() -> Result<()> {
    on_each_kind("", |desk, inside, far| {
        let outside = desk.udp("lan", inside, far).src();
        let random = &mut fastrand::Rng::with_seed(4);
        for id in 0..12 {
            let (port, packet) = if id % 2 == 0 {
                ("lan", Packet::udp(inside, far))
            } else {
                ("wan", Packet::udp(far, outside))
            };
            let mut whole = Packet { payload: vec![id as u8; 4000], ..packet }.frame(port);
            if outside.is_ipv4() {
                whole[20] = 0;
                checksum::fill_ipv4(&mut whole, 14);
            }
            let mut pieces = fragment::cut(&whole, &Headers::decode(&whole).unwrap(), 1280, id);
            random.shuffle(&mut pieces);
            pieces.into_iter().for_each(|piece| assert!(desk.send_frame(port, piece).passed()));
            let left = desk.made();
            let data: Vec<u8> =
                left.iter().flat_map(|piece| &piece.bytes[piece.headers().transport..]).copied().collect();
            let (src, dst) = if port == "lan" { (outside, end(far)) } else { (end(far), end(inside)) };
            let expected = Packet { payload: vec![id as u8; 4000], ..Packet::udp(src, dst) }.frame(port);
            assert!(left.len() == 4 && data == expected[expected.len() - 4008..]);
            assert!(
                left.iter()
                    .map(|piece| piece.headers().tuple)
                    .all(|ends| (ends.src_ip(), ends.dst_ip()) == (src.ip(), dst.ip()))
            );
        }
    })
}

#[test]
fn an_absent_udp_checksum_stays_absent() -> Result<()> {
    with_and_without_offload(&pool(""), |desk| {
        let mut frame = Packet::udp(INSIDE, FAR).frame("lan");
        frame[40..42].fill(0);
        for _ in 0..3 {
            let sent = desk.send_frame("lan", frame.clone());
            assert!(sent.src() != end(INSIDE) && sent.bytes[40..42] == [0, 0]);
        }
    })
}

#[test]
fn inside_hosts_meet_at_their_outside_addresses() -> Result<()> {
    on_each_kind("", |desk, inside, far| {
        let peer = neighbour(inside);
        let [ours, theirs] = [inside, &peer].map(|host| desk.udp("lan", host, far).src());
        for _ in 0..3 {
            assert_eq!(desk.udp("lan", inside, theirs).to_string(), format!("lan {ours} -> {peer}"));
            assert_eq!(desk.udp("lan", &peer, ours).to_string(), format!("lan {theirs} -> {inside}"));
        }
        let arrived = desk.udp("lan", inside, theirs);
        let error = desk.send("lan", &Packet::error(&peer, &arrived));
        assert_eq!((error.src().ip(), quoted(&error)), (theirs.ip(), format!("{inside} -> {theirs}")));
    })
}

#[test]
fn forwards_take_ports_and_ranges_and_turn_round() -> Result<()> {
    let settings = r#"
        masquerade = ["wan"]
        policy.rule = [{ src = "6.6.6.6", action = "drop" }]
        nat.destination = [
            { in = "wan", proto = "tcp", port = 443, to = "10.0.1.5:8443", action = "inspect" },
            { in = "wan", proto = "tcp", port = 443, to = "[fd00:1::5]:8443", action = "accept" },
            { in = "wan", port = "6000-6009", to = "192.168.0.2:7000-7009", action = "accept" },
            { in = "wan", dst = "198.51.100.7", to = "192.168.0.3", action = "accept", hairpin = false },
            { in = "wan", port = 25, to = "192.168.0.2" }]"#;
    with_and_without_offload(settings, |desk| {
        let mut server = |port, src: &str, dst: &str| {
            let seen = desk.connect(port, src, dst).map(|connection| connection.0[SERVER].clone());
            seen.map_or_else(
                |outcome| outcome.to_string(),
                |server| format!("{} from {}", server.own, server.other.ip()),
            )
        };
        assert_eq!(server("wan", FAR, "203.0.113.1:443"), "10.0.1.5:8443 from 9.9.9.9");
        assert_eq!(
            server("wan", "[2001:db9::9]:1", "[2001:db8:2::1]:443"),
            "[fd00:1::5]:8443 from 2001:db9::9"
        );
        assert_eq!(server("wan", FAR, "203.0.113.1:6007"), "192.168.0.2:7007 from 9.9.9.9");
        assert_eq!(server("wan", FAR, "198.51.100.7:99"), "192.168.0.3:99 from 9.9.9.9");
        assert_eq!(server("wan", FAR, "203.0.113.1:25"), "drop policy", "it has no action");
        assert_eq!(server("wan", "6.6.6.6:1", "203.0.113.1:443"), "drop policy", "rules come first");
        assert_eq!(
            server("wan", "9.9.9.9:1", "10.0.1.5:8443"),
            "drop policy",
            "only the forward is admitted"
        );
        assert_eq!(server("lan", INSIDE, "203.0.113.1:443"), "10.0.1.5:8443 from 203.0.113.1");
        assert_eq!(server("lan", INSIDE, "203.0.113.1:6000"), "192.168.0.2:7000 from 10.0.1.2");
        assert_eq!(server("lan", INSIDE, "198.51.100.7:99"), "drop policy");
        assert_eq!(server("lan", INSIDE, "10.0.1.1:443"), "host 10.0.1.2:5000 -> 10.0.1.1:443");

        let mut open = desk.connect("wan", "9.9.9.9:2", "203.0.113.1:443").unwrap();
        desk.reconfigure(settings);
        open.chat(desk);
        desk.reconfigure(&settings.replace("port = 443", "port = 444"));
        assert!(!matches!(open.send(desk, CLIENT, ACK, 1).fate, Fate::Transmit(_)));
    })
}

#[test]
fn a_server_calls_out_from_its_forwards_port_so_that_its_peer_can_call_too() -> Result<()> {
    let forwards = r#"
        nat.destination = [
            { in = "wan", proto = "udp", port = 500, to = "10.0.1.2:5000", src = "9.9.9.9", dst = "203.0.113.1" },
            { in = "wan", proto = "udp", port = "6000-6009", to = "10.0.1.2:7000-7009" },
            { in = "wan", proto = "udp", port = [53, 123], to = "10.0.1.2" }]"#;
    ["masquerade", "203.0.113.1"].into_iter().try_for_each(|to| {
        let settings = format!("nat.source = [{{ out = 'wan', to = '{to}' }}]{forwards}");
        with_and_without_offload(&settings, |desk| {
            for (inside, outside) in [(5000, 500), (7003, 6003), (123, 123)] {
                let [inside, outside] = [format!("10.0.1.2:{inside}"), format!("203.0.113.1:{outside}")];
                for _ in 0..3 {
                    assert_eq!(desk.udp("lan", &inside, FAR).to_string(), format!("wan {outside} -> {FAR}"));
                    assert_eq!(desk.udp("wan", FAR, &outside).to_string(), format!("lan {FAR} -> {inside}"));
                    desk.reconfigure(&settings);
                }
            }
            assert_ne!(
                desk.udp("lan", INSIDE, neighbour(FAR)).src().port(),
                500,
                "the forward is not for it"
            );
            assert_ne!(desk.udp("lan", neighbour(INSIDE), FAR).src().port(), 500);
            desk.reconfigure(&settings.replace("10.0.1.2:5000", "10.0.1.3:5001"));
            assert_eq!(
                desk.udp("wan", FAR, "203.0.113.1:500").to_string(),
                format!("lan {FAR} -> 10.0.1.3:5001")
            );
        })
    })
}

#[test]
fn static_maps_work_both_ways_and_yield_to_exemptions() -> Result<()> {
    let settings = r#"
        nat.source = [{ out = "wan", dst = "172.16.0.0/12", to = "none" }, { out = "wan", to = "masquerade" }]
        nat.static = [{ out = "wan", inside = "10.0.1.9", outside = "198.51.100.9" },
                      { out = "wan", inside = "10.7.0.0/16", outside = "198.18.0.0/16" },
                      { out = "wan", inside = "fd00:7::/48", outside = "2001:db8:77::/48" }]"#;
    with_and_without_offload(settings, |desk| {
        let pairs = [
            ("10.0.1.9:80", "198.51.100.9:80", FAR),
            ("10.7.3.4:80", "198.18.3.4:80", FAR),
            ("[fd00:7:0:5::6]:80", "[2001:db8:77:5::6]:80", "[2001:db9::9]:1"),
        ];
        for (inside, outside, far) in pairs {
            assert_eq!(desk.connect("lan", inside, far).unwrap().0[SERVER].other, end(outside));
            assert_eq!(desk.connect("wan", other_port(far), outside).unwrap().0[SERVER].own, end(inside));
        }
        let turned = desk.connect("lan", "10.7.3.4:1", "198.51.100.9:80").unwrap();
        assert_eq!((turned.0[SERVER].other, turned.0[SERVER].own), (end("198.18.3.4:1"), end("10.0.1.9:80")));
        for (inside, far) in [
            ("10.0.1.9:1", "172.16.0.1:1"),
            (INSIDE, "172.16.0.1:1"),
            ("[2001:db8:d::2]:1", "[2001:db9::9]:1"),
        ] {
            let port = if end(far).is_ipv6() { "dmz" } else { "lan" };
            assert_eq!(desk.connect(port, inside, far).unwrap().0[SERVER].other, end(inside));
        }
    })
}

#[test]
fn the_segment_size_is_clamped_both_ways() -> Result<()> {
    with_and_without_offload(
        "nat.clamp = [{ interface = 'dmz', mss = 1300 }, { interface = 'wan' }]",
        |desk| {
            desk.change(|network| Arc::make_mut(&mut network.routing.links).get_mut(&11).unwrap().mtu = 1492);
            let cases = [
                (INSIDE, FAR, "wan", 1452u16),
                ("[fd00:1::2]:1", "[2001:db9::9]:1", "wan", 1432),
                (INSIDE, "192.168.0.2:1", "dmz", 1300),
            ];
            for (src, dst, port, size) in cases {
                let mut connection = Connection::new("lan", src, dst);
                connection.0[SERVER].port = port;
                for (side, flags) in [(CLIENT, SYN), (SERVER, SYN | ACK)] {
                    let sent = connection.send(desk, side, flags, 0);
                    assert_eq!(
                        sent.headers().tcp(&sent.bytes).unwrap().option(option::MSS),
                        Some(&size.to_be_bytes()[..])
                    );
                }
            }
        },
    )
}

#[test]
fn every_port_is_used_before_a_flow_is_refused_and_none_is_evicted() -> Result<()> {
    with_and_without_offload(
        "nat.source = [{ out = 'wan', to = '198.51.100.1', ports = '2000-2099' }]",
        |desk| {
            let inside = |number: u16| format!("10.0.1.{}:{number}", 2 + number % 7);
            let mut open: Vec<_> =
                (1..=100).map(|number| desk.connect("lan", inside(number), FAR).unwrap()).collect();
            let ports: BTreeSet<_> =
                open.iter().map(|connection| connection.0[SERVER].other.port()).collect();
            assert!(ports.into_iter().eq(2000..2100));
            assert_eq!(desk.connect("lan", inside(101), FAR).err().unwrap(), "drop nat_no_port");
            assert_eq!(desk.pipeline.flow_count(), 100);
            open.iter_mut().for_each(|connection| connection.chat(desk));
            open[40].close(desk);
            assert_eq!(
                desk.connect("lan", inside(101), FAR).unwrap().0[SERVER].other,
                open[40].0[SERVER].other
            );
        },
    )
}

#[test]
fn a_subscriber_is_held_to_its_limits() -> Result<()> {
    with_and_without_offload(&pool("max-ports = 2\nmax-connections = 3"), |desk| {
        let mut ask = |src: &str, port: u16| desk.udp("lan", src, format!("9.9.9.9:{port}"));
        assert!(ask("10.0.1.2:1", 1).passed() && ask("10.0.1.2:2", 1).passed());
        assert_eq!(ask("10.0.1.2:3", 1), "drop nat_limit");
        assert!(ask("10.0.1.2:1", 2).passed());
        assert_eq!(ask("10.0.1.2:1", 3), "drop nat_limit");
        assert!(ask("10.0.1.3:1", 3).passed());
    })
}

#[test]
fn blocks_are_a_subscribers_own_and_deterministic_ones_follow_from_its_address() -> Result<()> {
    with_and_without_offload(&pool("block = 64"), |desk| {
        let mut owners = BTreeMap::new();
        for (host, port) in (2..12).flat_map(|host| (1..=100).map(move |port| (host, port))) {
            let outside = desk.udp("lan", format!("10.0.1.{host}:{port}"), FAR).src();
            assert_eq!(*owners.entry((outside.ip(), outside.port() / 64)).or_insert(host), host);
        }
        assert_eq!(owners.len(), 20);
    })?;
    with_and_without_offload(&pool("src = '100.64.0.0/24'\ndeterministic = true"), |desk| {
        // Sixty-four subscribers share each address, with 64,512 / 64 ports each.
        for (host, address, first) in [(0, 0, 1024), (1, 0, 2032), (64, 1, 1024), (255, 3, 64528)] {
            let outside = desk.udp("lan", format!("100.64.0.{host}:7"), FAR).src();
            assert_eq!(outside.ip().to_string(), format!("198.51.100.{address}"));
            assert!((first..=first + 1007).contains(&outside.port()), "{outside}");
        }
    })
}

#[test]
fn a_pool_may_hold_the_address_that_masquerade_uses() -> Result<()> {
    let settings = "nat.source = [{ out = 'wan', src = '10.7.0.0/16', to = '203.0.113.0/31' }, { out = 'wan', to = 'masquerade' }]";
    with_and_without_offload(settings, |desk| {
        for _ in 0..2 {
            for host in ["10.0.1.2", "10.7.0.1", "10.7.0.2", "10.7.0.3", "10.7.0.4"] {
                assert!(desk.udp("lan", format!("{host}:5"), FAR).passed());
            }
            assert!(desk.send("lan", &Packet::new(Body::Gre, "10.0.1.2", FAR)).passed());
            desk.wait(400);
            assert!(desk.network.mappings.usage().is_empty());
        }
    })
}

#[test]
fn a_forward_of_every_destination_leaves_outbound_traffic_alone() -> Result<()> {
    ["any", "0.0.0.0/0", "!192.0.2.1"].into_iter().try_for_each(|dst| {
        let settings =
            format!("nat.destination = [{{ in = 'wan', dst = '{dst}', port = 7, to = '192.168.0.2' }}]");
        with_and_without_offload(&settings, |desk| {
            assert_eq!(desk.udp("lan", INSIDE, "8.8.8.8:7"), "wan 10.0.1.2:5000 -> 8.8.8.8:7");
            assert_eq!(desk.udp("lan", INSIDE, "203.0.113.1:7"), "dmz 10.0.1.2:5000 -> 192.168.0.2:7");
            assert_eq!(desk.udp("wan", FAR, "198.51.100.1:7"), "dmz 9.9.9.9:3478 -> 192.168.0.2:7");
        })
    })
}
