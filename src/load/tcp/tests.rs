use std::time::Duration;

use super::*;
use crate::wire::tcp::{ACK, RST, SYN};

const CONNECTIONS: u64 = 300;
const ROUNDS: u64 = 3;

fn plan(server: &str, first: &str, last: &str) -> Plan {
    Plan {
        server: server.parse().unwrap(),
        addresses: first.parse().unwrap()..=last.parse().unwrap(),
        ports: 65_500..=65_535,
        connections: CONNECTIONS as usize,
        rounds: ROUNDS as u32,
        window: 32,
        rate: u32::MAX,
        duration: Duration::MAX,
    }
}

fn ipv4() -> Plan {
    plan("203.0.113.2:7", "10.1.0.250", "10.1.1.9")
}

/// Runs both ends over a network that may change each segment, and says how many copies of it arrive.
fn play(plan: Plan, mut network: impl FnMut(&mut Segment) -> usize) -> (Counts, Served) {
    plan.check().unwrap();
    let (mut echo, mut clients, mut now) = (Echo::new(plan.server), Clients::new(plan), Duration::ZERO);
    let mut flying = Vec::<Vec<u8>>::new();
    while !clients.is_done() {
        let arriving = std::mem::take(&mut flying);
        let mut send = |segment: &Segment| {
            let (mut segment, mut packet) = (*segment, Vec::new());
            let copies = network(&mut segment);
            segment.write(&mut packet);
            flying.extend(std::iter::repeat_n(packet, copies));
        };
        for segment in arriving.iter().map(|packet| Segment::read(packet).unwrap()) {
            echo.answer(&segment).iter().for_each(&mut send);
            clients.receive(&segment, &mut send);
        }
        clients.advance(now, u64::MAX, &mut send);
        now += Duration::from_millis(100);
    }
    (clients.counts, echo.served)
}

const FLAWLESS: Counts = Counts {
    established: CONNECTIONS,
    failed: 0,
    lost: 0,
    exchanges: ROUNDS * CONNECTIONS,
    crossed: 0,
    resent: 0,
    closed: CONNECTIONS,
};

#[test]
fn every_connection_opens_exchanges_and_closes() {
    let served =
        Served { opened: CONNECTIONS, requests: ROUNDS * CONNECTIONS, closed: CONNECTIONS, stray: 0 };
    assert_eq!(play(ipv4(), |_| 1), (FLAWLESS, served));
    assert_eq!(play(plan("[2001:db8::2]:7", "fd00::", "fd00::ffff:0:0:0:0"), |_| 1), (FLAWLESS, served));
}

#[test]
fn loss_and_duplication_cost_only_resending() {
    let mut random = fastrand::Rng::with_seed(1);
    let (counts, served) = play(ipv4(), |_| [0, 2].get(random.usize(..50)).copied().unwrap_or(1));
    assert!(counts.resent > 0);
    assert_eq!((Counts { resent: 0, ..counts }, served.stray), (FLAWLESS, 0));
}

#[test]
fn replies_that_reach_the_wrong_client_are_crossed() {
    let [one, other] = [0, 1].map(|number| ipv4().source(number));
    let (counts, _) = play(ipv4(), |segment| {
        if segment.to == one && !segment.payload.is_empty() {
            segment.to = other;
        }
        1
    });
    assert_eq!((counts.crossed, counts.lost, counts.closed), (4, 1, CONNECTIONS - 1));
}

#[test]
fn changed_data_is_crossed() {
    let one = ipv4().source(7);
    let (counts, _) = play(ipv4(), |segment| {
        if segment.to == one && !segment.payload.is_empty() {
            segment.payload = &[0; 64];
        }
        1
    });
    assert_eq!((counts.crossed, counts.lost), (4, 1));
}

#[test]
fn a_mapping_that_changes_shows_at_both_ends() {
    let one = ipv4().source(0);
    let (counts, served) = play(ipv4(), |segment| {
        if segment.from == one && !segment.has(SYN) {
            segment.from.set_port(9);
        }
        1
    });
    assert_eq!((counts.lost, served.stray), (1, 4));
}

#[test]
fn refused_and_unanswered_openings_fail() {
    let [refused, unanswered] = [0, 1].map(|number| ipv4().source(number));
    let (counts, _) = play(ipv4(), |segment| {
        if segment.to == refused {
            segment.flags = RST | ACK;
        }
        usize::from(segment.from != unanswered)
    });
    assert_eq!((counts.failed, counts.resent, counts.closed), (2, 3, CONNECTIONS - 2));
}

#[test]
fn a_segment_with_a_wrong_checksum_is_ignored() {
    let mut packet = Vec::new();
    Segment { from: ipv4().source(0), to: ipv4().server, seq: 1, ack: 2, flags: ACK, payload: b"data" }
        .write(&mut packet);
    *packet.last_mut().unwrap() ^= 1;
    assert_eq!(Segment::read(&packet), None);
}

#[test]
fn an_impossible_plan_is_refused_with_its_cause() {
    for (plan, cause) in [
        (plan("203.0.113.2:7", "10.1.0.1", "10.1.0.8"), "8 addresses and 36 ports"),
        (plan("203.0.113.2:7", "10.1.0.9", "10.1.0.1"), "ends before"),
        (plan("203.0.113.2:7", "fd00::1", "fd00::ff"), "all IPv4 or all IPv6"),
        (plan("224.0.0.1:7", "10.1.0.1", "10.1.0.99"), "not the address of one host"),
    ] {
        assert!(plan.check().unwrap_err().to_string().contains(cause), "{cause}");
    }
}
