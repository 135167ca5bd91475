//! Events of broken headers and odd connections.

use xskfw::pipeline::{Frame, Origin};

use crate::traffic::{Engine, Talk, datagram, fires};

#[test]
fn a_broken_header_raises_its_event() {
    let sound = Talk::open().frames.remove(0);
    let cases = [
        ("ipv4.wrong_ip_version", 14, 0x55),
        ("ipv4.hlen_too_small", 14, 0x44),
        ("ipv4.trunc_pkt", 16, 1),
        ("ipv4.icmpv6", 23, 58),
        ("icmpv4.unknown_type", 23, 1),
        ("gre.version0_recur", 23, 47),
        ("tcp.hlen_too_small", 46, 0xf0),
        ("ethernet.unknown_ethertype", 12, 0x77),
    ];
    for (event, at, byte) in cases {
        let mut broken = sound.clone();
        broken[at] = byte;
        let outcomes =
            [broken, sound.clone()].map(|frame| fires("pkthdr", &format!("decode-event:{event};"), &[frame]));
        assert_eq!(outcomes, [true, false], "{event}");
    }
}

#[test]
fn an_odd_connection_raises_its_event() {
    let moved = |mut talk: Talk, side: usize, by: i32| {
        talk.next[side] = talk.next[side].wrapping_add_signed(by);
        talk
    };
    let begun = || Talk::open().ask("first");
    let cases = [
        ("reassembly_overlap_different_data", moved(begun(), 0, -5).ask("other")),
        ("reassembly_seq_gap", moved(begun(), 0, 5).ask("third").answer("").ask("")),
        ("est_packet_out_of_window", moved(begun(), 0, 1 << 24).ask("far")),
        ("est_invalid_ack", moved(begun(), 1, 100_000).ask("")),
        ("est_syn_toclient", begun().send(1, "S", b"")),
        ("pkt_spurious_retransmission", moved(begun().answer(""), 0, -5).ask("first")),
        ("fin_syn", begun().send(0, "SF", b"")),
    ];
    let plain = begun().answer("reply").send(0, "FA", b"").send(1, "FA", b"").ask("");
    for (event, odd) in cases {
        let outcomes =
            [&odd, &plain].map(|talk| fires("tcp", &format!("stream-event:{event};"), &talk.frames));
        assert_eq!(outcomes, [true, false], "{event}");
    }
}

#[test]
fn damaged_frames_never_cause_a_panic() {
    let mut engine = Engine::new(
        r#"alert pkthdr any any -> any any (decode-event:ipv4.trunc_pkt; sid:1;)
        alert tcp any any -> any any (stream-event:fin_syn; sid:2;)
        alert ip any any -> any any (ttl:>0; ipv4.hdr; content:"|45|"; sid:3;)
        alert ip any any -> any any (itype:>0; icmp_id:>0; sid:4;)
        alert ip any any -> any any (tcp.mss:>0; sid:5;)
        alert ip any any -> any any (ipopts:any; udpv4-csum:invalid; sid:6;)"#,
    );
    let mut random = fastrand::Rng::with_seed(3);
    let mut ipv6 = [&[0; 12][..], &[0x86, 0xdd, 0x60, 0, 0, 0, 0, 48]].concat();
    ipv6.resize(102, 0);
    let samples = [datagram(1, &[0; 40]), Talk::open().ask([1; 40]).frames.remove(3), ipv6];
    let telling =
        [0, 1, 2, 4, 6, 8, 41, 43, 44, 47, 51, 58, 60, 0x46, 0x47, 0x4f, 0x63, 0x64, 0x81, 0x88, 0xff];
    let mut alerts = 0;
    for _ in 0..100_000 {
        let mut frame = samples[random.usize(..3)].clone();
        for _ in 0..random.usize(1..6) {
            frame[random.usize(12..70)] =
                if random.bool() { random.u8(..) } else { telling[random.usize(..telling.len())] };
        }
        frame.truncate(random.usize(..300));
        alerts += engine.sids(&[frame]).iter().filter(|&&sid| sid == 1).count();
    }
    assert!(alerts > 1000, "{alerts}");
}

#[test]
fn a_flood_of_urgent_bytes_raises_its_event() {
    let mut engine = Engine::new(
        "alert tcp any any -> any any (stream-event:reassembly_urgent_oob_limit_reached; sid:1;)",
    );
    let urgent = |talk: Talk, _| talk.send(0, "AU", b"!").answer("");
    let frames = (0..1 << 16).fold(Talk::open(), urgent).frames;
    let (most, last) = frames.split_at(frames.len() - 2);
    assert_eq!([engine.sids(most), engine.sids(last)], [vec![], vec![1]]);
}

#[test]
fn urgent_data_reaches_the_receiver_as_the_rules_read_it() {
    let mut engine = Engine::new(r#"drop tcp any any -> any any (content:"evil"; sid:1;)"#);
    engine.alerts(&Talk::open().frames);
    let mut bytes = Talk::open().send(0, "AU", b"!vil").frames.remove(3);
    engine.pipeline.process(&mut [Frame::new(&mut bytes, Origin::default(), engine.now)]);
    assert_eq!(bytes, Talk::open().ask("!vil").frames[3]);
}
