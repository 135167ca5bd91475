//! Which connections the policy lets in.

use anyhow::Result;
use serde_json::json;
use xskfw::model::Happening;
use xskfw::pipeline::totals;
use xskfw::policy::{Line, Trail};
use xskfw::wire::tcp::{ACK, RST};
use xskfw::wire::{Headers, fragment};

use super::packet::{Body, CLIENT, Packet, SERVER};
use super::{Desk, with_and_without_offload};

const ZONES: &str = r#"
zones = { inside = ["lan", "dm*"], wan = "wan" }
sets.bad.addresses = ["9.9.0.0/16", "2001:db9:bad::/48", "1.1.1.1-1.1.1.3"]
"#;

#[test]
fn each_condition_selects_and_can_be_negated() -> Result<()> {
    let udp = |src, dst| Packet::udp(src, dst);
    let (plain, ipv6) = (udp("10.0.1.2:5", "8.8.8.8:53"), udp("[fd00:1::2]:5", "[2001:db9:bad::1]:53"));
    let (ping, ping6) = (Packet::ping("10.0.1.2:5", "8.8.8.8"), Packet::ping("[fd00:1::2]:5", "2001:db9::1"));
    let (inward, to_dmz) = (udp("8.8.8.8:5", "10.0.1.2:53"), udp("10.0.1.2:5", "192.168.0.2:53"));
    let cases = [
        ("from", "inside", ("lan", &plain), ("wan", &inward)),
        ("to", "inside", ("lan", &to_dmz), ("lan", &plain)),
        ("in", "l*", ("lan", &plain), ("wan", &inward)),
        ("out", "wan", ("lan", &ipv6), ("lan", &to_dmz)),
        ("src", "10.0.0.0/8", ("lan", &plain), ("lan", &ipv6)),
        ("src", "::/0", ("lan", &ipv6), ("lan", &plain)),
        ("dst", "@bad", ("lan", &ipv6), ("lan", &plain)),
        ("dst", "@bad", ("lan", &udp("10.0.1.2:5", "1.1.1.3:1")), ("lan", &udp("10.0.1.2:5", "1.1.1.4:1"))),
        ("proto", "icmp", ("lan", &ping6), ("lan", &plain)),
        ("proto", "47", ("lan", &Packet::new(Body::Gre, "10.0.1.2", "8.8.8.8")), ("lan", &ping)),
        ("port", "50-53", ("lan", &plain), ("lan", &udp("10.0.1.2:53", "8.8.8.8:54"))),
        ("src-port", "5", ("lan", &plain), ("lan", &ping)),
        (
            "icmp-type",
            "echo-request",
            ("lan", &ping),
            ("lan", &Packet::new(Body::Echo { reply: true }, "10.0.1.2", "8.8.8.8")),
        ),
    ];
    with_and_without_offload("", |desk| {
        for (key, value, selected, other) in cases {
            for not in ["", "!"] {
                desk.reconfigure(&format!(
                    "{ZONES}\npolicy.rule = [{{ {key} = '{not}{value}', action = 'accept' }}]"
                ));
                desk.wait(1000);
                for _ in 0..2 {
                    let passed = [selected, other].map(|(port, packet)| desk.send(port, packet).passed());
                    assert_eq!(passed, [not.is_empty(), !not.is_empty()], "{key} = {not}{value}");
                }
            }
        }
    })
}

#[test]
fn tagged_traffic_never_gets_untagged_policy() -> Result<()> {
    let settings = r#"policy.rule = [{ in = "lan", action = "accept" }, { vlan = 7, action = "accept" }]"#;
    with_and_without_offload(settings, |desk| {
        assert!(desk.udp("lan", "10.0.1.2:5", "8.8.8.8:53").passed());
        let mut hidden = Packet::udp("10.0.1.2:5", "8.8.8.8:53").frame("lan");
        hidden.splice(12..12, [0x81, 0, 0, 0].repeat(3));
        assert_eq!(desk.send_frame("lan", hidden), "drop malformed");
        for (vlan, passes) in [(6, false), (7, true)] {
            for port in [5, vlan] {
                let mut frame = Packet::udp(format!("10.0.1.2:{port}"), "8.8.8.8:53").frame("lan");
                frame.splice(12..12, [0x81, 0, 0, vlan]);
                assert_eq!(desk.send_frame("lan", frame).passed(), passes);
            }
        }
    })
}

#[test]
fn the_default_reaches_the_host_only_once_a_rule_names_it() -> Result<()> {
    with_and_without_offload("policy.default = 'drop'", |desk| {
        assert_eq!(desk.udp("wan", "8.8.8.8:5", "203.0.113.1:23"), "host 8.8.8.8:5 -> 203.0.113.1:23");
        assert_eq!(desk.udp("wan", "8.8.8.8:5", "10.0.1.2:23"), "drop policy");
        assert_eq!(desk.udp("lan", "10.0.1.2:5", "169.254.1.1:23"), "drop policy", "Linux would route it");
        desk.reconfigure("policy.rule = [{ to = 'self', port = 22, action = 'accept' }]");
        assert_eq!(desk.udp("wan", "8.8.8.8:5", "203.0.113.1:23"), "drop policy");
        assert!(desk.udp("wan", "8.8.8.8:5", "203.0.113.1:22").passed());
    })
}

#[test]
fn a_reject_is_answered_each_time() -> Result<()> {
    with_and_without_offload("policy.default = 'reject'", |desk| {
        for _ in 0..2 {
            assert!(desk.connect("lan", "10.0.1.2:5", "8.8.8.8:80").is_err());
            assert_eq!(desk.udp("lan", "[fd00:1::2]:5", "[2001:db9::1]:53"), "drop policy");
            let [reset, error] = &desk.made()[..] else { panic!("not two answers") };
            assert_eq!(*reset, "lan 8.8.8.8:80 -> 10.0.1.2:5");
            assert_eq!(reset.headers().tcp(&reset.bytes).unwrap().flags(), RST | ACK);
            assert_eq!(*error, "lan fd00:1::1 -> fd00:1::2");
        }
    })
}

#[test]
fn spoofed_and_martian_sources_are_not_routed() -> Result<()> {
    with_and_without_offload(&format!("{ZONES}\npolicy.default = 'accept'"), |desk| {
        for martian in ["127.0.0.1", "0.0.0.0", "224.0.0.1", "255.255.255.255", "169.254.1.1", "10.0.1.1"] {
            assert_eq!(desk.udp("lan", format!("{martian}:5"), "8.8.8.8:53"), "drop martian", "{martian}");
        }
        assert_eq!(desk.udp("lan", "[fe80::1]:5", "[2001:db9::1]:53"), "drop martian");
        assert_eq!(desk.udp("lan", "9.9.9.9:5", "8.8.8.8:53"), "drop spoofed");
        assert_eq!(desk.udp("wan", "[fd00:1::3]:5", "[fd00:1::2]:53"), "drop spoofed");
        assert!(desk.udp("dmz", "10.0.1.2:5", "8.8.8.8:53").passed(), "within a zone, paths may differ");
        assert!(desk.udp("lan", "0.0.0.0:68", "255.255.255.255:67").passed());

        let mut connection = desk.connect("lan", "10.0.1.2:5", "192.168.0.2:80").unwrap();
        for side in [CLIENT, SERVER] {
            assert_eq!(desk.send("wan", &connection.segment(side, RST, 0, [0, 0])), "drop spoofed");
            assert_eq!(desk.send("wan", &connection.segment(side, ACK, 9, [0, 0])), "drop spoofed");
        }
        connection.chat(desk);
    })
}

#[test]
fn traffic_among_skipped_interfaces_is_left_alone() -> Result<()> {
    with_and_without_offload("policy.skip = ['lan', 'dmz']", |desk| {
        let connection = desk.connect("lan", "10.0.1.2:5", "192.168.0.2:80").unwrap();
        assert!(connection.stray(desk, CLIENT, ACK, 1, [1 << 30, 0]).passed());
        assert_eq!(desk.udp("wan", "8.8.8.8:5", "10.0.1.2:7"), "drop policy");
    })
}

#[test]
fn a_source_is_held_to_its_limits() -> Result<()> {
    let settings = r#"policy.rule = [{ port = 80, action = "accept", max-connections = 2 },
                                     { port = 53, action = "accept", max-rate = "3/min" }]"#;
    with_and_without_offload(settings, |desk| {
        let mut open =
            [1, 2].map(|port| desk.connect("lan", format!("10.0.1.2:{port}"), "8.8.8.8:80").unwrap());
        assert_eq!(desk.connect("lan", "10.0.1.2:3", "8.8.8.8:80").err().unwrap(), "drop policy_limit");
        assert!(desk.connect("lan", "10.0.1.3:3", "8.8.8.8:80").is_ok());
        desk.reconfigure(settings);
        assert!(
            desk.connect("lan", "10.0.1.2:3", "8.8.8.8:80").is_err(),
            "a new policy counts the open ones"
        );
        assert!(open[1].stray(desk, CLIENT, RST, 0, [0, 0]).passed());
        assert!(desk.connect("lan", "10.0.1.2:3", "8.8.8.8:80").is_err(), "a reset may be feigned");
        open[0].close(desk);
        assert!(desk.connect("lan", "10.0.1.2:3", "8.8.8.8:80").is_ok());
        open[1].chat(desk);

        let ask = |desk: &mut Desk, ports: std::ops::Range<u16>| {
            ports.filter(|port| desk.udp("lan", format!("10.0.1.2:{port}"), "8.8.8.8:53").passed()).count()
        };
        assert_eq!(ask(desk, 1..10), 3);
        desk.wait(21);
        assert_eq!(ask(desk, 10..20), 1);
    })
}

fn lines(desk: &Desk) -> Vec<String> {
    let mut ledger = desk.pipeline.ledger().clone();
    for (_, record) in desk.pipeline.index().flows() {
        ledger.add(Trail(record.trail.get()), record.ingress.get(), totals(record));
    }
    let lines = ledger
        .lines(desk.network.rulebook.policy.as_ref().unwrap(), |at| desk.network.interface(at).to_string());
    let show = |Line { rule, interface, evaluated, matched, .. }: Line| {
        format!(
            "{rule} {}: {} of {} in {}",
            interface.unwrap_or_default(),
            matched.packets,
            evaluated.packets,
            matched.flows
        )
    };
    lines.into_iter().map(show).collect()
}

#[test]
fn rules_mark_log_and_count_whatever_the_path() -> Result<()> {
    let settings = r#"
        bypass = { mark = 0x100, extra-marks = "0x5/0xf" }
        policy.rule = [{ name = "tag", port = 53, set-mark = "0x2/0xf" },
                       { name = "freed", mark = "0x100/0x100", extra-mark = "5", log = "bypassed" },
                       { name = "tagged", mark = "2/0xf", action = "inspect" },
                       { name = "web", port = 80, action = "accept" }]"#;
    with_and_without_offload(settings, |desk| {
        for _ in 0..5 {
            assert!(
                desk.udp("lan", "10.0.1.2:5", "8.8.8.8:53").passed()
                    && desk.udp("wan", "8.8.8.8:53", "10.0.1.2:5").passed()
            );
            assert!(!desk.udp("wan", "8.8.8.8:53", "10.0.1.2:6").passed());
        }
        assert_eq!(desk.pipeline.index().flows().next().unwrap().1.mark.get(), 0x102);
        let events = std::mem::take(&mut desk.pipeline.output().events);
        let logged = events.iter().filter_map(|event| match &event.what {
            Happening::Described("policy", fields) => fields.to_map().remove("policy"),
            _ => None,
        });
        let expected = json!({ "prefix": "bypassed", "rule": "freed", "line": 4, "action": "inspect", "in": "lan",
                               "out": "wan", "mark": 0x102, "extra_marks": [5, 0, 0] });
        assert_eq!(logged.collect::<Vec<_>>(), [expected]);
        let expected = [
            "tag lan: 10 of 10 in 1",
            "tag wan: 0 of 5 in 0",
            "freed lan: 9 of 10 in 1",
            "freed wan: 0 of 5 in 0",
            "tagged lan: 10 of 10 in 1",
            "tagged wan: 0 of 5 in 0",
            "web wan: 0 of 5 in 0",
            "(default) wan: 5 of 5 in 1",
        ];
        assert_eq!(lines(desk), expected);
        desk.wait(1000);
        assert_eq!((desk.pipeline.flow_count(), lines(desk)), (0, expected.map(String::from).into()));
    })
}

#[test]
fn a_verdict_is_revoked_in_both_directions_and_given_back() -> Result<()> {
    let (outbound, inbound) =
        ("{ in = 'lan', action = 'accept' }", "{ in = 'wan', port = 22, action = 'accept' }");
    with_and_without_offload(&format!("policy.rule = [{outbound}, {inbound}]"), |desk| {
        let mut kept = desk.connect("lan", "10.0.1.2:5", "8.8.8.8:80").unwrap();
        let mut revoked = desk.connect("wan", "8.8.8.8:5", "10.0.1.2:22").unwrap();
        desk.reconfigure(&format!("policy.rule = [{outbound}]"));
        assert_eq!(kept.send(desk, SERVER, ACK, 1).by_xdp, desk.offload);
        for side in [SERVER, CLIENT] {
            assert_eq!(revoked.stray(desk, side, ACK, 1, [0, 0]), "drop policy");
        }
        desk.reconfigure(&format!("policy.rule = [{outbound}, {inbound}]"));
        revoked.chat(desk);
    })
}

#[test]
fn fragments_inside_pppoe_meet_the_policy() -> Result<()> {
    with_and_without_offload("policy.rule = [{ in = 'lan', port = 8, action = 'accept' }]", |desk| {
        let mut passed = |port, src: &str, dst: &str, id| {
            let whole = Packet::udp(src, dst).frame(port);
            let pieces = fragment::cut(&whole, &Headers::decode(&whole).unwrap(), 28, id);
            [0, 1, 2, 2].map(|number| {
                let piece = &pieces[number];
                let session = [0x88, 0x64, 0x11, 0, 0, 1, 0, piece.len() as u8 - 12, 0, 0x21];
                desk.send_frame(port, [&piece[..12], &session, &piece[14..]].concat()).passed()
            })
        };
        assert_eq!(passed("lan", "10.0.1.2:5", "8.8.8.8:8", 1), [true; 4]);
        assert_eq!(passed("wan", "8.8.8.8:8", "10.0.1.2:5", 2), [true; 4]);
        assert_eq!(passed("lan", "10.0.1.2:5", "8.8.4.4:7", 3), [true, true, false, false]);
    })
}
