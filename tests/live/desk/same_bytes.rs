//! The worker and the programs turn the same packet into the same bytes.

use anyhow::Result;
use xskfw::pipeline::Fate;
use xskfw::wire::tcp::{ACK, FIN, SYN};

use super::packet::{Body, CLIENT, Connection, Packet, SERVER};
use super::{Desk, at_desk};

const NAT: &str = r#"
nat.source = [{ out = "wan", src = "10.1.0.0/16, fd00:a::/32", to = "masquerade" }]
nat.static = [{ out = "wan", inside = "10.2.0.0/16", outside = "198.18.0.0/16" },
              { out = "wan", inside = "fd00:b::/32", outside = "2001:db9::/32" }]
nat.destination = [{ in = "wan", port = 443, to = "10.3.0.5:8443" }, { in = "wan", port = 443, to = "[fd00:c::5]:8443" }]
"#;

/// Routed, masqueraded, mapped, forwarded, and turned round with both ends translated.
fn ends(random: &mut fastrand::Rng) -> (&'static str, String, String) {
    let (host, port, ipv6) = (random.u8(2..200), random.u16(1..), random.bool());
    let address = |v4: &str, v6: &str, port: u16| match ipv6 {
        true => format!("[{v6}:{host:x}:ffff::{host:x}]:{port}"),
        false => format!("{v4}.{host}.{host}:{port}"),
    };
    let (far, forwarded) = (
        address("9.9", "2001:dbb", 80),
        ["203.0.113.1:443", "[2001:db8:2::1]:443"][usize::from(ipv6)].into(),
    );
    match random.u8(..5) {
        0 => ("lan", address("10.9", "fd00:9", port), far),
        1 => ("lan", address("10.1", "fd00:a", port), far),
        2 => ("lan", address("10.2", "fd00:b", port), far),
        3 => ("wan", address("9.8", "2001:dbc", port), forwarded),
        _ => ("lan", address("10.1", "fd00:a", port), forwarded),
    }
}

/// Returns the frame as it left.
fn compare(desk: &mut Desk, port: &str, packet: &Packet, random: &mut fastrand::Rng) -> super::Outcome {
    let payload = std::iter::repeat_with(|| random.u8(..)).take(packet.payload.len()).collect();
    let mut frame = Packet { payload, ttl: random.u8(2..), ..packet.clone() }.frame(port);
    // A wrong checksum must stay wrong in the same way, and an absent one absent.
    let field =
        xskfw::wire::checksum::transport_field(&xskfw::wire::Headers::decode(&frame).unwrap()).unwrap();
    if random.u8(..3) == 0 {
        frame[field..field + 2]
            .copy_from_slice(&[0, 0xffff, random.u16(..)][random.usize(..3)].to_be_bytes());
    }
    frame.extend(std::iter::repeat_n(0xaa, random.usize(..3) * 3));
    let trackers =
        |desk: &Desk| desk.pipeline.index().flows().map(|(_, record)| record.tracker()).collect::<Vec<_>>();
    let tuple = xskfw::wire::Headers::decode(&frame).unwrap().tuple;
    let ends = ((tuple.src, tuple.src_port), (tuple.dst, tuple.dst_port));
    let before = trackers(desk);
    let (by_xdp, by_tc) =
        (desk.in_xdp(port, &frame).expect("the flow is offloaded"), desk.in_tc(port, &frame, 0));
    let after = trackers(desk);
    desk.pipeline.index().flows().zip(&before).for_each(|((_, record), tracker)| record.set_tracker(tracker));
    let express = desk.in_worker(port, frame.clone());
    assert_eq!(trackers(desk), after, "the windows differ");
    for ((_, record), tracker) in desk.pipeline.index().flows().zip(&before) {
        record.set_tracker(tracker);
        // That sends the next packet the long way, which enters the flow again.
        record
            .sides
            .iter()
            .filter(|side| {
                (side.source(), side.destination()) == ends && record.protocol.get() == tuple.protocol
            })
            .for_each(|side| side.recall());
    }
    let by_worker = desk.in_worker(port, frame);
    assert_eq!((express.fate, &express.bytes), (by_worker.fate, &by_worker.bytes), "the short way differs");
    assert_eq!((by_xdp.fate, &by_xdp.bytes), (by_worker.fate, &by_worker.bytes), "XDP differs");
    assert_eq!(by_tc, by_worker.bytes, "tc differs");
    assert_eq!(trackers(desk), after, "the windows differ");
    by_worker
}

#[test]
fn the_worker_and_the_programs_make_the_same_bytes() -> Result<()> {
    at_desk(&format!("flows.max = 512\n{NAT}"), true, |desk| {
        let random = &mut fastrand::Rng::with_seed(5);
        for _ in 0..60 {
            let (port, src, dst) = ends(random);
            let mut connection = Connection::new(port, &src, &dst);
            connection
                .0
                .iter_mut()
                .for_each(|peer| peer.next = random.u32(..) | (0xffff_f000 * random.u32(..2)));
            connection.open(desk).unwrap();
            for _ in 0..8 {
                let (side, len) = ([CLIENT, SERVER][random.usize(..2)], random.usize(..1400));
                connection.0[side].window = random.u16(500..);
                compare(
                    desk,
                    connection.0[side].port,
                    &connection.segment(side, ACK, len, [0, -random.i32(0..500)]),
                    random,
                );
                connection.0[side].next = connection.0[side].next.wrapping_add(len as u32);
            }

            let is_ping = random.bool() && !dst.ends_with(":443");
            let body = |reply| if is_ping { Body::Echo { reply } } else { Body::Udp };
            let asking =
                Packet { payload: vec![0; random.usize(..1400)], ..Packet::new(body(false), src, dst) };
            let arrived = desk.send(port, &asking);
            let tuple = arrived.headers().tuple;
            let answer = Packet::new(
                body(true),
                std::net::SocketAddr::new(tuple.dst_ip(), tuple.dst_port),
                arrived.src(),
            );
            let back = connection.0[SERVER].port;
            assert!(desk.send(back, &answer).passed() && desk.send(port, &asking).passed());
            for _ in 0..4 {
                compare(desk, port, &asking, random);
                compare(desk, back, &answer, random);
            }
        }
    })
}

/// An accepted flow's first packet takes a short way through the worker, and an inspected one's the long way.
#[test]
fn a_first_packet_fares_alike_on_the_short_way_and_the_long() -> Result<()> {
    let fates = |action: &str| {
        let settings = format!(
            r#"
            policy.default = "{action}"
            nat.clamp = [{{ interface = "wan", mss = 1400 }}]
            nat.source = [{{ out = "wan", src = "10.1.0.0/16", to = "198.51.100.0/28", ports = "5000" }}]
            nat.static = [{{ out = "wan", inside = "10.2.0.0/16", outside = "198.18.0.0/16" }},
                          {{ out = "wan", inside = "fd00:b::/32", outside = "2001:db9::/32" }}]
            "#
        );
        let fates = std::sync::Mutex::new(Vec::new());
        at_desk(&settings, false, |desk| {
            let random = &mut fastrand::Rng::with_seed(6);
            for _ in 0..400 {
                let (port, src, dst) = ends(random);
                let flags = [SYN, SYN, SYN, SYN | ACK, SYN | FIN, ACK][random.usize(..6)];
                let segment = Connection::new(port, &src, &dst).segment(CLIENT, flags, 0, [0; 2]);
                let datagram = Packet { payload: vec![0; random.usize(..1600)], ..Packet::udp(src, dst) };
                let packet = if random.bool() { segment } else { datagram };
                let mut frame = Packet { ttl: random.u8(1..20), ..packet }.frame(port);
                *frame.last_mut().unwrap() ^= u8::from(random.u8(..8) == 0);
                let tuple = xskfw::wire::Headers::decode(&frame).unwrap().tuple;
                let left = desk.in_worker(port, frame);
                let index = desk.pipeline.index();
                let record = index.find(&tuple, 0).map(|found| index.record(found.slot));
                let kept = record
                    .map(|record| (record.tracker(), record.translation(), record.sides[0].in_worker()));
                fates.lock().unwrap().push((left.fate, left.bytes, kept));
            }
        })?;
        anyhow::Ok(fates.into_inner()?)
    };
    let (short, long) = (fates("accept")?, fates("inspect")?);
    assert!(short.iter().filter(|(fate, ..)| matches!(fate, Fate::Transmit(_))).count() > 100);
    short.iter().zip(&long).for_each(|(short, long)| assert_eq!(short, long));
    Ok(())
}

#[test]
fn tc_translates_a_merged_packet_whose_header_states_no_length() -> Result<()> {
    fn ipv4(frame: &mut [u8]) {
        frame[16..18].fill(0);
        xskfw::wire::checksum::fill_ipv4(frame, 14);
    }
    // Older kernels move the length into a hop-by-hop header.
    fn jumbo(frame: &mut Vec<u8>) {
        let [high, low] = (frame.len() as u16 - 46).to_be_bytes();
        frame[18..21].fill(0);
        frame.splice(54..54, [6, 0, 0xc2, 4, 0, 0, high, low]);
    }
    type Edit = fn(&mut Vec<u8>);
    let cases: [(_, _, Edit); 3] = [
        ("10.1.0.2:4000", "9.9.9.9:80", |frame| ipv4(frame)),
        ("[fd00:a::2]:4000", "[2001:dbb::9]:80", |frame| frame[18..20].fill(0)),
        ("[fd00:a::2]:4001", "[2001:dbb::9]:80", jumbo),
    ];
    at_desk(NAT, true, |desk| {
        for (src, dst, remove_length) in cases {
            let mut connection = Connection::new("lan", src, dst);
            connection.open(desk).unwrap();
            let frame = connection.segment(CLIENT, ACK, 1000, [0, 0]).frame("lan");
            let mut frames = [desk.in_tc("lan", &frame, 500), frame];
            frames.iter_mut().for_each(remove_length);
            let [expected, big] = frames;
            assert_ne!(expected, big);
            assert_eq!([desk.in_tc("lan", &big, 500), desk.in_tc("lan", &big, 0)], [expected, big]);
        }
    })
}
