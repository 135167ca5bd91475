//! However a match is cut into segments or fragments, the packet that completes it is not delivered.

use fastrand::Rng;
use xskfw::model::Timestamp;
use xskfw::pipeline::{Frame, Origin};
use xskfw::wire::{Headers, checksum, fragment};

use crate::traffic::{CLIENT, Engine, INLINE, Talk};

const RULE: &str = r#"drop tcp any any -> any any (content:"attack"; sid:1;)"#;

/// Sends each text at its offset in the client's stream, which wraps around at offset 20.
fn scattered(mut talk: Talk, pieces: &[(u32, &str)]) -> Talk {
    let start = talk.next[0];
    for (offset, text) in pieces {
        talk.next[0] = start.wrapping_add(*offset);
        talk = talk.ask(text);
    }
    talk
}

/// The numbers of the frames that are dropped.
fn dropped(overrides: &[&str], frames: &[Vec<u8>]) -> Vec<usize> {
    let mut engine = Engine::with(RULE, overrides, INLINE);
    engine.alerts(frames);
    (0..frames.len()).filter(|&index| engine.dropped[index]).collect()
}

#[test]
fn segments_in_any_order_across_the_wrap_around() {
    let text = "seventeen bytes, attack and more";
    let mut random = Rng::with_seed(1);
    for _ in 0..100 {
        let mut pieces = Vec::new();
        let mut start = 0;
        while start < text.len() {
            let end = text.len().min(start + random.usize(1..9));
            pieces.push((start as u32, &text[start..end]));
            start = end;
        }
        random.shuffle(&mut pieces);
        // The receiver can read the match once it has every byte up to the match's end.
        let completing = pieces.iter().rposition(|piece| piece.0 < 23).unwrap();
        let frames = scattered(Talk::open(), &pieces[..=completing]).frames;
        assert!(dropped(&[], &frames).contains(&(3 + completing)), "{pieces:?}");
    }
}

#[test]
fn a_dropped_segment_cannot_be_sent_again_in_other_pieces() {
    let talk = scattered(Talk::open(), &[(0, "att"), (3, "ack"), (3, "a"), (4, "ck"), (0, "attack")]);
    assert_eq!(dropped(&[], &talk.frames), [4, 5, 6, 7]);
}

#[test]
fn the_first_bytes_win_on_the_wire_too() {
    for pieces in [[(0, "att__"), (3, "ack!")], [(3, "__k!"), (0, "attac")]] {
        let mut engine = Engine::new(RULE);
        let mut frames = scattered(Talk::open(), &pieces).frames;
        let mut last = frames.pop().unwrap();
        assert_eq!(engine.sids(&frames), [0; 0]);
        engine.pipeline.process(&mut [Frame::new(&mut last, Origin::default(), Timestamp::from_secs(1001))]);
        let (offset, text) = pieces[1];
        let mended = &"att__k!"[offset as usize..][..text.len()];
        let mut expected = scattered(Talk::open(), &[(offset, mended)]).frames.remove(3);
        checksum::fill_ipv4(&mut expected, 14);
        assert_eq!(last, expected);
    }
    assert_eq!(dropped(&[], &scattered(Talk::open(), &[(3, "ack"), (0, "att___")]).frames), [4]);
}

#[test]
fn a_match_does_not_span_a_gap_and_inspection_resumes_after_it() {
    let mut talk = Talk::open().ask("att");
    talk.next[0] += 9;
    let talk = talk.answer("").ask("ack").ask(" at").ask("tack");
    assert_eq!(dropped(&[], &talk.frames), [7]);
}

#[test]
fn data_in_a_syn_belongs_to_the_stream() {
    let open = |text: &str| Talk::new(CLIENT, 40000, 80).send(0, "S", text.as_bytes());
    assert_eq!(dropped(&[], &open("attack").frames), [0]);
    assert_eq!(dropped(&[], &open("att").send(1, "SA", b"").ask("ack").frames), [2]);
}

#[test]
fn a_connection_without_its_handshake_is_picked_up_if_asked_for() {
    let frames = Talk::open().ask("att").answer("").ask("ack").frames.split_off(3);
    assert_eq!(dropped(&["stream.midstream=true"], &frames), [2]);
}

#[test]
fn past_the_depth_packets_are_inspected_one_by_one() {
    let talk = Talk::open().ask("a".repeat(100)).ask("att").ask("ack").ask("attack");
    assert_eq!(dropped(&["stream.reassembly.depth=100"], &talk.frames), [6]);
    assert_eq!(dropped(&["stream.reassembly.depth=106"], &talk.frames)[0], 5);
}

#[test]
fn a_stream_is_not_given_its_own_start_again_after_4_gib() {
    const STEP: u32 = 1 << 15;
    let mut engine = Engine::with(RULE, &["stream.reassembly.depth=100"], INLINE);
    let mut talk = Talk::open().ask("a".repeat(STEP as usize)).answer("");
    for _ in 1..(1 << 32) / u64::from(STEP) {
        talk = talk.ask("b");
        talk.next[0] = talk.next[0].wrapping_add(STEP - 1);
        talk = talk.send(0, "A", b"").answer("");
        engine.alerts(&std::mem::take(&mut talk.frames));
    }
    assert!(!engine.dropped.contains(&true));
    assert_eq!(engine.sids(&talk.ask("attack").frames), [1]);
}

#[test]
fn a_client_cannot_lead_its_stream_past_the_depth_before_it_is_answered() {
    let mut talk = Talk::new(CLIENT, 40000, 80).send(0, "S", b"");
    for shift in [0x6000_0000, -0x4000_0000, -1] {
        talk = talk.stray(0, shift, "A", b"x");
    }
    let talk = talk.send(1, "SA", b"").ask("att").ask("ack");
    assert_eq!(dropped(&[], &talk.frames).last(), Some(&6));
}

#[test]
fn a_feigned_reopening_does_not_put_data_before_the_start() {
    let feigned = Talk::open().stray(0, 0, "R", b"").stray(0, 5000, "S", b"").stray(0, 5001, "A", b"");
    assert_eq!(dropped(&[], &feigned.ask("att").ask("ack").frames), [6, 7]);
    assert_eq!(
        dropped(&[], &Talk::open().stray(0, -1, "A", b"k").ask("fine").frames),
        [0; 0],
        "a keep-alive"
    );
    let unanswered = Talk::new(CLIENT, 40000, 80).send(0, "S", b"");
    assert_eq!(dropped(&[], &scattered(unanswered.clone(), &[(3, "ire"), (0, "att")]).frames), [0; 0]);
    assert_eq!(dropped(&[], &scattered(unanswered, &[(3, "ack"), (0, "att")]).frames), [2]);
}

#[test]
fn smb_is_parsed_past_the_depth() {
    let message = |command: u8, body: &[u8]| {
        let header = [&b"\xfeSMB"[..], &[0; 8], &[command], &[0; 51]].concat();
        [&[0, 0, 0, 64 + body.len() as u8], &header[..], body].concat()
    };
    let talk = (0..5).fold(Talk::open(), |talk, _| talk.ask(message(13, &[0; 4])));
    let talk = talk.ask(message(3, b"\0\0\0\0\x48\0\x04\0C\0$\0"));
    let rule = r#"drop smb any any -> any any (smb.share; content:"C$"; sid:1;)"#;
    assert_eq!(Engine::with(rule, &["stream.reassembly.depth=100"], INLINE).sids(&talk.frames), [1]);
}

#[test]
fn fragments_in_any_order_for_both_families() {
    let text = b"..............attack....................";
    let ipv4 = crate::traffic::datagram(9, text);
    let mut ipv6 = Vec::new();
    let builder = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6([0x20; 16], [0x21; 16], 64);
    builder.udp(9, 9).write(&mut ipv6, text).unwrap();
    let mut random = Rng::with_seed(2);
    for (frame, is_ipv6, mtu) in [(ipv4, false, 28), (ipv6, true, 56)] {
        let mut pieces = fragment::cut(&frame, &Headers::decode_ip(&frame, 14, is_ipv6).unwrap(), mtu, 7);
        assert_eq!(pieces.len(), 6);
        for _ in 0..20 {
            random.shuffle(&mut pieces);
            let mut engine = Engine::new(&RULE.replace("tcp", "udp"));
            assert_eq!(engine.sids(&pieces), [1]);
            assert_eq!(engine.dropped, [false, false, false, false, false, true]);
        }
    }
}

#[test]
fn a_piece_of_a_stream_or_a_body_is_not_judged_by_what_it_lacks() {
    let fires = |protocol, checks: &str, depth: &str, talk: &Talk| {
        let rule = format!("drop {protocol} any any -> any any ({checks} sid:1;)");
        !Engine::with(&rule, &[&format!("stream.reassembly.depth={depth}")], INLINE)
            .sids(&talk.frames)
            .is_empty()
    };
    let lacks_token = r#"content:"cmd="; content:!"token=";"#;
    assert!(!fires(
        "tcp",
        lacks_token,
        "0",
        &scattered(Talk::open(), &[(6, "cmd="), (0, "token="), (6, "cmd=")])
    ));
    assert!(fires("tcp", lacks_token, "0", &scattered(Talk::open(), &[(6, "cmd="), (0, "other=")])));

    let page = |end: &str| {
        let asked = Talk::open().ask("GET / HTTP/1.1\r\n\r\n");
        asked.answer("HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\n<form x ").answer(end)
    };
    for checks in
        [r#"file.data; content:"<form"; content:!"csrf";"#, r#"file.data; pcre:"/<form(?!.*csrf)/";"#]
    {
        assert!(
            !fires("http", checks, "0", &page("csrf")) && fires("http", checks, "0", &page("none")),
            "{checks}"
        );
        assert!(!fires("http", checks, "47", &page("csrf")), "{checks}");
        let start = Talk::open().ask("GET / HTTP/1.1\r\n\r\n").answer("HTTP/1.1 200 OK\r\n\r\n<form");
        let padded = (0..5).fold(start, |talk, _| talk.answer(" ".repeat(30_000)).ask(""));
        assert!(fires("http", checks, "140000", &padded), "{checks}");
    }
}

#[test]
fn a_leading_wildcard_does_not_tie_a_match_to_the_start() {
    let mut engine =
        Engine::new(r#"drop tcp any any -> any any (content:"evil"; pcre:"/.*evil\d/s"; sid:1;)"#);
    assert_eq!(engine.sids(&Talk::open().ask("a".repeat(9000)).ask("ev").ask("il1").frames), [1]);
}

#[test]
fn requests_whose_answers_are_past_the_depth_hold_no_memory() {
    let rules = r#"drop http any any -> any any (file.data; content:"x"; sid:1;)
        drop http any any -> any any (http.uri; content:"/attack"; sid:2;)"#;
    let mut engine =
        Engine::with(rules, &["stream.reassembly.depth=50000", "stream.reassembly.memcap=256kb"], INLINE);
    let ask = |talk: Talk| talk.ask("GET / HTTP/1.1\r\n\r\n");
    let talk = ask(Talk::open())
        .answer("HTTP/1.1 200 OK\r\nContent-Length: 50000\r\n\r\n")
        .answer("a".repeat(50_000));
    let talk = (0..600).fold(talk, |talk, _| ask(talk).answer("HTTP/1.1 204 No\r\n\r\n"));
    assert_eq!(engine.sids(&talk.ask("GET /attack HTTP/1.1\r\n\r\n").frames), [2]);
    assert_eq!(engine.dropped.iter().filter(|&&dropped| dropped).count(), 1);
}

#[test]
fn a_late_trailer_completes_a_rule_whose_key_is_in_another_field() {
    let rule = r#"drop http any any -> any any (http.uri; content:"/upload"; fast_pattern; http.header; content:"X-C"; sid:1;)"#;
    let begun =
        Talk::open().ask("POST /upload HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n").ask("1\r\na\r\n");
    assert_eq!(Engine::new(rule).sids(&begun.clone().ask("0\r\nX-C: 1\r\n\r\n").frames), [1]);
    assert_eq!(Engine::new(rule).sids(&begun.ask("0\r\nX-D: 1\r\n\r\n").frames), [0; 0]);
}

#[test]
fn a_leading_within_counts_from_the_start_of_a_packet_too() {
    let rule = r#"drop tcp any any -> any any (content:"attack"; within:8; sid:1;)"#;
    let sids = |text| Engine::new(rule).sids(&Talk::open().ask("a".repeat(9000)).ask(text).frames);
    assert_eq!([sids("..attack"), sids("...attack")], [vec![1], vec![]]);
}
