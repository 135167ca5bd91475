use etherparse::{PacketBuilder, TcpHeader, TcpOptionElement};

use super::*;
use crate::wire::Headers;

/// One end, in numbers that start at zero and never wrap.
#[derive(Clone, Copy, Default)]
struct End {
    origin: u32,
    scale: u8,
    sent: i64,
    /// The furthest that the other end has let it send.
    allowed: i64,
    widest: i64,
    closed: bool,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    flags: u8,
    seq: i64,
    ack: i64,
    len: i64,
    window: u16,
}

/// Guido van Rooij's four bounds, on which pf and conntrack rest too.
fn model_accepts(sender: &End, receiver: &End, sent: &Sent) -> bool {
    let slack = |end: &End| end.widest.max(MIN_SLACK.into());
    let end = sent.seq + sent.len + i64::from(sent.flags & FIN != 0);
    sent.seq <= sender.allowed + 1
        && end >= sender.sent - slack(receiver)
        && (receiver.sent - slack(sender)..=receiver.sent).contains(&sent.ack)
}

fn offer(tracker: &mut Tracker, side: usize, ends: &[End; 2], sent: &Sent) -> bool {
    let number = |end: &End, offset: i64| end.origin.wrapping_add(offset as u32);
    let mut header = TcpHeader::new(1, 2, number(&ends[side], sent.seq), sent.window);
    [header.syn, header.ack, header.fin] = [SYN, ACK, FIN].map(|flag| sent.flags & flag != 0);
    header.acknowledgment_number = number(&ends[1 - side], sent.ack);
    header.set_options(&[TcpOptionElement::WindowScale(ends[side].scale)]).unwrap();
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2([0; 6], [0; 6]).ipv4([1; 4], [2; 4], 9).tcp_header(header);
    builder.write(&mut frame, &vec![0; sent.len as usize]).unwrap();
    let (segment, direction) = (Headers::decode(&frame).unwrap().tcp(&frame).unwrap(), Direction::BOTH[side]);
    tracker.vet(direction, &segment) == Fit::Sound && tracker.track(direction, &segment).fits
}

#[test]
fn the_tracker_accepts_what_a_model_without_wrapping_does() {
    let (random, mut verdicts) = (&mut fastrand::Rng::with_seed(11), [0; 2]);
    for _ in 0..60 {
        let end = |()| End {
            origin: u32::MAX - random.u32(..200_000),
            scale: random.u8(..=10),
            sent: 1,
            ..End::default()
        };
        let (mut ends, mut tracker) = ([(); 2].map(end), Tracker::default());
        for (side, flags) in [(0, SYN), (1, SYN | ACK)] {
            assert!(offer(&mut tracker, side, &ends, &Sent { flags, seq: 0, ack: 1, len: 0, window: 0 }));
        }
        for step in 0..200 {
            let side = if step < 2 { step } else { random.usize(..2) };
            let (sender, receiver) = (ends[side], ends[1 - side]);
            // Mostly where an honest end would be, and else just beside one of the bounds.
            let mut near = |honest: i64, bounds: [i64; 2]| match random.u8(..4) {
                0 if step >= 2 => bounds[random.usize(..2)] + random.i64(-2..=2),
                _ => honest,
            };
            let slack = |end: &End| end.widest.max(MIN_SLACK.into());
            let seq = near(sender.sent, [sender.allowed, sender.sent - slack(&receiver)]);
            let ack = near(receiver.sent, [receiver.sent, receiver.sent - slack(&sender)]);
            let flags = if step > 150 && random.u8(..20) == 0 { FIN | ACK } else { ACK };
            let sent = Sent {
                flags,
                seq,
                ack,
                len: random.i64(0..2) * random.i64(0..1400),
                window: random.u16(2000..),
            };
            let accepted = step < 2 || model_accepts(&sender, &receiver, &sent);
            assert_eq!(offer(&mut tracker, side, &ends, &sent), accepted, "{sent:?}");
            verdicts[usize::from(accepted)] += 1;
            if accepted {
                let window = i64::from(sent.window) << sender.scale;
                ends[side].sent = sender.sent.max(seq + sent.len + i64::from(flags & FIN != 0));
                ends[side].widest = sender.widest.max(window);
                ends[side].closed |= flags & FIN != 0;
                ends[1 - side].allowed = receiver.allowed.max(ack + window);
            }
            let closed = ends.iter().filter(|end| end.closed).count();
            assert_eq!(tracker.state, [State::Established, State::HalfClosed, State::Closed][closed]);
        }
    }
    assert!(verdicts.iter().all(|&count| count > 1000), "{verdicts:?}");
}
