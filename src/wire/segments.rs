//! Cuts up a packet as a device with segmentation offload does, and joins what such a device could have cut.

use smallvec::SmallVec;

use super::{Headers, UDP_LEN, be16, checksum, put_be16, rewrite, tcp};
use crate::model::protocol;

const CONGESTION_WINDOW_REDUCED: u8 = 0x80;
/// Only bulk transfers are worth joining.
const LEAST_JOINED: usize = 4;
pub const LEAST_JOINED_LEN: usize = 512;

/// The headers of a frame.
type Head = SmallVec<u8, 128>;

/// Makes the headers of a packet's first piece those of a later one, but for its length.
fn number_piece(head: &mut [u8], headers: &Headers, number: usize, len: usize) {
    if !headers.tuple.ipv6 {
        put_be16(head, headers.network + 4, be16(head, headers.network + 4).wrapping_add(number as u16));
    }
    if headers.tuple.protocol == protocol::TCP {
        rewrite::shift_sequence(head, headers, 4, (number * len) as i32);
    }
}

/// The frames of a TCP or UDP packet, each with at most `len` bytes of its payload. Nothing for any other.
pub fn cut(frame: &[u8], len: usize) -> Option<Vec<Vec<u8>>> {
    let headers = Headers::decode(frame).ok().filter(|headers| headers.fragment.is_none())?;
    let (kind, payload) = (headers.tuple.protocol, headers.payload(frame));
    if ![protocol::TCP, protocol::UDP].contains(&kind) || len == 0 || payload.len() <= len {
        return None;
    }
    let piece = |(number, part): (usize, &[u8])| {
        let mut head = frame[..headers.payload].to_vec();
        number_piece(&mut head, &headers, number, len);
        if kind == protocol::UDP {
            put_be16(&mut head, headers.transport + 4, (UDP_LEN + part.len()) as u16);
        } else {
            let only_first = if number > 0 { CONGESTION_WINDOW_REDUCED } else { 0 };
            let only_last = if (number + 1) * len < payload.len() { tcp::FIN | tcp::PSH } else { 0 };
            head[headers.transport + 13] &= !(only_first | only_last);
        }
        rewrite::with_payload(&head, &headers, part)
    };
    Some(payload.chunks(len).enumerate().map(piece).collect())
}

/// One packet for several TCP segments: these headers, and then the payload of each.
pub struct Joined {
    /// Its TCP checksum is left for a device to finish.
    pub head: Head,
    pub headers: Headers,
    pub segment_len: usize,
    pub count: usize,
}

/// Joins as many of the first frames as [`cut`] would give back exactly. So each has a sound checksum, which
/// matters because a receiver takes the joined packet's on trust.
pub fn join<'a>(frames: impl Iterator<Item = &'a [u8]> + Clone) -> Option<Joined> {
    let first = frames.clone().next()?;
    let headers = Headers::decode(first).ok()?;
    if headers.has_ip_options() || headers.tcp(first)?.flags() != tcp::ACK || first.len() < LEAST_JOINED_LEN {
        return None;
    }
    let (segment_len, flags_at) = (first.len() - headers.payload, headers.transport + 13);
    let checksum_at = checksum::transport_field(&headers)?;
    let (mut count, mut len, mut flags) = (0, headers.payload, tcp::ACK);
    for frame in frames {
        let fits = (headers.payload + 1..=first.len()).contains(&frame.len())
            && len + frame.len() - headers.payload <= u16::MAX.into();
        if !fits {
            break;
        }
        let (mut expected, own) =
            (Head::from(&first[..headers.payload]), Headers { end: frame.len(), ..headers });
        number_piece(&mut expected, &own, count, segment_len);
        rewrite::set_ip_len(&mut expected, &own);
        expected[flags_at] |= frame[flags_at] & tcp::PSH;
        put_be16(&mut expected, checksum_at, be16(frame, checksum_at));
        if !frame.starts_with(&expected) || !checksum::transport_is_valid(frame, &own) {
            break;
        }
        (count, len, flags) = (count + 1, len + frame.len() - headers.payload, frame[flags_at]);
        if flags != tcp::ACK || frame.len() < first.len() {
            break;
        }
    }
    (count >= LEAST_JOINED).then(|| {
        let (mut head, headers) = (Head::from(&first[..headers.payload]), Headers { end: len, ..headers });
        head[flags_at] = flags;
        rewrite::set_ip_len(&mut head, &headers);
        put_be16(&mut head, checksum_at, checksum::pseudo_header(&headers, len - headers.transport));
        Joined { head, headers, segment_len, count }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Tuple;
    use crate::wire::build;
    use crate::wire::vlan::Tags;

    fn pieces(random: &mut fastrand::Rng) -> Vec<Vec<u8>> {
        let tuple = Tuple { protocol: protocol::TCP, ipv6: random.bool(), ..Tuple::default() };
        let (len, mut segment) = (random.usize(LEAST_JOINED_LEN..1500), vec![0; random.usize(6100..65_000)]);
        random.fill(&mut segment);
        segment[12..14].copy_from_slice(&[random.u8(5..16) << 4, tcp::ACK | random.u8(..) & tcp::PSH]);
        cut(&build::frame([[2; 6]; 2], Tags::NONE, &tuple, &[&segment]), len).unwrap()
    }

    /// How many frames were joined, once it is shown that they can be had back.
    fn joined_count(frames: &[Vec<u8>]) -> usize {
        join(frames.iter().map(Vec::as_slice)).map_or(0, |Joined { head, headers, segment_len, count }| {
            let payloads = frames[..count].iter().flat_map(|frame| &frame[head.len()..]);
            let packet = Vec::from_iter(head.iter().chain(payloads).copied());
            assert!(checksum::ip_is_valid(&packet, &headers) && checksum::is_unfinished(&packet, &headers));
            assert!(cut(&packet, segment_len).unwrap() == frames[..count]);
            count
        })
    }

    #[test]
    fn what_was_cut_is_joined_and_nothing_else() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut frames = pieces(&mut random);
            assert_eq!(joined_count(&frames), frames.len());
            let at = random.usize(..frames.len());
            let (frame, place) = (&mut frames[at], random.usize(..140));
            let (headers, place) = (Headers::decode(frame).unwrap(), place % frame.len());
            match random.u8(..4) {
                0 => frame.push(0),
                1 => frame[place] ^= 1 << random.u8(..8),
                2 => *frame = rewrite::with_payload(frame, &headers, &frame[headers.payload + 1..]),
                _ => {
                    frame[place] ^= 1 << random.u8(..8);
                    *frame = rewrite::with_payload(frame, &headers, headers.payload(frame));
                }
            }
            assert!(joined_count(&frames) >= at || at < LEAST_JOINED);
        }
    }
}
