//! What a connection's state lets through.

use anyhow::Result;
use xskfw::model::Path;
use xskfw::wire::tcp::{ACK, FIN, RST, SYN};

use super::packet::{Body, CLIENT, Connection, Packet, SERVER};
use super::{Desk, with_and_without_offload};

const OUTBOUND: &str = r#"policy.rule = [{ in = "lan", action = "accept" }]"#;

fn state(desk: &Desk) -> &'static str {
    desk.pipeline.index().flows().next().map_or("gone", |(_, record)| record.tcp_state().into())
}

fn connect(desk: &mut Desk) -> Connection {
    desk.connect("lan", "10.0.1.2:40000", "9.9.9.9:80").unwrap()
}

#[test]
fn replies_and_related_errors_follow_the_state() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        for (inside, far, router) in
            [("10.0.1.2:5", "9.9.9.9:53", "8.8.8.8"), ("[fd00:1::2]:5", "[2001:db9::9]:53", "2001:db9::8")]
        {
            assert_eq!(desk.udp("wan", far, inside), "drop policy");
            assert_eq!(desk.udp("wan", far, inside), "drop policy");
            // The record of that refusal does not stand in the way of the other direction.
            let sent = desk.udp("lan", inside, far);
            assert!(
                desk.udp("wan", far, inside).passed()
                    && desk.send("wan", &Packet::error(router, &sent)).passed()
            );

            let mut other = Packet::error(router, &sent);
            other.payload = Packet::udp(inside, format!("{far}0")).frame("lan")[14..].into();
            assert_eq!(desk.send("wan", &other), "drop policy");
            let pong = Packet::new(Body::Echo { reply: true }, far, inside);
            assert_eq!(desk.send("wan", &pong), "drop policy");
            assert!(
                desk.send("lan", &Packet::ping(inside, far)).passed() && desk.send("wan", &pong).passed()
            );
            assert_eq!(desk.send("wan", &Packet::ping(far, inside)), "drop policy");
        }
    })
}

#[test]
fn segments_outside_the_window_are_dropped() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        let mut connection = connect(desk);
        const WINDOW: i32 = 1000 << 7;
        for side in [CLIENT, SERVER] {
            for off_by in [[WINDOW + 200, 0], [-WINDOW - 200, 0], [i32::MIN, 0], [0, 1], [0, -WINDOW - 1]] {
                assert_eq!(
                    connection.stray(desk, side, ACK, 10, off_by),
                    "drop invalid_segment",
                    "{off_by:?}"
                );
            }
            for flags in [0, FIN, SYN | FIN, SYN | RST, FIN | RST | ACK] {
                assert_eq!(
                    connection.stray(desk, side, flags, 0, [0, 0]),
                    "drop invalid_segment",
                    "{flags:#x}"
                );
            }
            // A keep-alive, a retransmission, and the old acknowledgement that goes with selective ones.
            for (len, off_by) in [(1, [-1, 0]), (100, [-WINDOW, 0]), (0, [0, -WINDOW])] {
                assert!(connection.stray(desk, side, ACK, len, off_by).passed(), "{off_by:?}");
            }
        }
        connection.chat(desk);
        assert!(connection.stray(desk, CLIENT, ACK, 10, [WINDOW - 10, 0]).passed(), "the window is scaled");
    })
}

#[test]
fn only_an_exact_reset_ends_a_connection() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        let mut connection = connect(desk);
        assert_eq!(connection.stray(desk, SERVER, RST, 0, [1 << 20, 0]), "drop invalid_segment");
        assert!(connection.stray(desk, SERVER, RST, 0, [500, 0]).passed(), "the client will challenge it");
        desk.wait(3600);
        connection.chat(desk);
        assert!(connection.send(desk, SERVER, RST, 0).passed());
        assert_eq!(state(desk), "reset");
        desk.wait(61);
        assert_eq!(connection.send(desk, SERVER, ACK, 1), "drop policy");
    })
}

#[test]
fn numbers_wrap_and_a_half_closed_connection_carries_on() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        let mut connection = Connection::new("lan", "[fd00:1::2]:40000", "[2001:db9::9]:80");
        (connection.0[CLIENT].next, connection.0[SERVER].next) = (u32::MAX, u32::MAX - 5000);
        connection.open(desk).unwrap();
        assert!(connection.send(desk, CLIENT, FIN | ACK, 0).passed());
        for _ in 0..200 {
            assert!(
                connection.send(desk, SERVER, ACK, 1400).passed()
                    && connection.send(desk, CLIENT, ACK, 0).passed()
            );
        }
        assert_eq!(state(desk), "half_closed");
        assert!(
            connection.send(desk, SERVER, FIN | ACK, 0).passed()
                && connection.send(desk, CLIENT, ACK, 0).passed()
        );
        assert_eq!(state(desk), "closed");
    })
}

#[test]
fn a_tuple_can_be_used_again_but_not_from_outside() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        let mut connection = connect(desk);
        connection.close(desk);
        assert_eq!(connection.stray(desk, SERVER, SYN, 0, [77, 0]), "drop policy");
        // First after a close, and then after both ends have forgotten the connection without one.
        for _ in 0..2 {
            connection.0.iter_mut().for_each(|peer| peer.next = peer.next.wrapping_add(1 << 30));
            connection.open(desk).unwrap();
        }
    })
}

#[test]
fn an_open_connection_is_picked_up_only_in_an_allowed_direction() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        for (src, dst) in [("10.0.1.2:40000", "9.9.9.9:80"), ("10.0.1.2:22", "9.9.9.9:40000")] {
            let mut connection = Connection::new("lan", src, dst);
            assert_eq!(connection.send(desk, SERVER, ACK, 100), "drop policy");
            connection.chat(desk);
            desk.wait(1);
            connection.chat(desk);
        }
    })
}

#[test]
fn a_full_map_keeps_its_flows_offloaded_and_new_ones_work_in_the_worker() -> Result<()> {
    with_and_without_offload(&format!("flows.max = 64\n{OUTBOUND}"), |desk| {
        let mut first = connect(desk);
        for port in 1..1000 {
            assert_eq!(desk.udp("wan", format!("9.9.9.9:{port}"), "10.0.1.2:7"), "drop policy");
        }
        assert_eq!(desk.pipeline.flow_count(), 32, "refusals take half of the table at most");
        desk.wait(11);
        let open = |desk: &mut Desk, host: u8, tries: u16| {
            (1..=tries)
                .filter(|port| desk.udp("lan", format!("10.0.1.{host}:{port}"), "9.9.9.9:7").passed())
                .count()
        };
        assert_eq!(open(desk, 3, 63), 63);
        let mut late = Connection::new("lan", "10.0.1.5:1000", "9.9.9.9:80");
        assert!(late.send(desk, CLIENT, SYN, 0).passed() && late.send(desk, SERVER, SYN | ACK, 0).passed());
        let mut works_in_the_worker = |desk: &mut Desk| {
            [CLIENT, SERVER]
                .map(|side| late.send(desk, side, ACK, 10))
                .iter()
                .all(|left| left.passed() && !left.by_xdp)
        };
        assert!(works_in_the_worker(desk));
        assert_eq!(first.send(desk, SERVER, ACK, 10).by_xdp, desk.offload);
        let paths = desk.pipeline.index().flows().map(|(_, record)| record.path());
        assert_eq!(paths.last(), Some(Path::Local));
        assert_eq!(open(desk, 6, 100), 15, "the overflow has a quarter as many slots again");
        assert_eq!(desk.udp("lan", "10.0.1.4:1", "9.9.9.9:7"), "drop flow_table_full");
        first.chat(desk);
        desk.wait(400);
        assert!(works_in_the_worker(desk));
        assert_eq!(open(desk, 7, 100), 63 + 15, "every slot comes back");
    })
}

#[test]
fn a_flow_that_loses_its_entry_goes_on_in_the_worker() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        let mut connection = connect(desk);
        desk.pipeline
            .index()
            .flows()
            .for_each(|(_, record)| record.sides.iter().for_each(|side| side.clear_entry()));
        assert!(!connection.send(desk, SERVER, ACK, 10).by_xdp);
        connection.chat(desk);
    })
}

#[test]
fn a_client_cannot_acknowledge_in_its_servers_name() -> Result<()> {
    with_and_without_offload("", |desk| {
        let mut open = connect(desk);
        assert_eq!(desk.send("lan", &open.segment(SERVER, ACK, 0, [0, 0])), "drop spoofed");
        open.chat(desk);
    })
}

#[test]
fn a_connection_that_was_killed_with_a_reset_can_be_opened_again() -> Result<()> {
    with_and_without_offload(OUTBOUND, |desk| {
        let (open, now) = (connect(desk), desk.now());
        let (slot, started) =
            desk.pipeline.index().flows().map(|(slot, record)| (slot, record.started.get())).next().unwrap();
        assert!(desk.pipeline.kill(slot, started, true, now));
        assert!(!open.stray(desk, CLIENT, ACK, 1, [0, 0]).passed());
        connect(desk).chat(desk);
    })
}
