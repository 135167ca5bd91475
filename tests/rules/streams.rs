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
