//! Cuts up a packet as a device with segmentation offload does.

use super::{Headers, UDP_LEN, put_be16, rewrite, tcp};
use crate::model::protocol;

const CONGESTION_WINDOW_REDUCED: u8 = 0x80;

/// The frames of a TCP or UDP packet, each with at most `len` bytes of its payload. Nothing for any other.
pub fn cut(frame: &[u8], len: usize) -> Option<Vec<Vec<u8>>> {
    let headers = Headers::decode(frame).ok().filter(|headers| headers.fragment.is_none())?;
    let (kind, payload) = (headers.tuple.protocol, headers.payload(frame));
    if ![protocol::TCP, protocol::UDP].contains(&kind) || len == 0 || payload.len() <= len {
        return None;
    }
    let piece = |(number, part): (usize, &[u8])| {
        let mut head = frame[..headers.payload].to_vec();
        if !headers.tuple.ipv6 {
            let id = u16::from_be_bytes([head[headers.network + 4], head[headers.network + 5]]);
            put_be16(&mut head, headers.network + 4, id.wrapping_add(number as u16));
        }
        if kind == protocol::UDP {
            put_be16(&mut head, headers.transport + 4, (UDP_LEN + part.len()) as u16);
        } else {
            rewrite::shift_sequence(&mut head, &headers, 4, (number * len) as i32);
            let only_first = if number > 0 { CONGESTION_WINDOW_REDUCED } else { 0 };
            let only_last = if (number + 1) * len < payload.len() { tcp::FIN | tcp::PSH } else { 0 };
            head[headers.transport + 13] &= !(only_first | only_last);
        }
        rewrite::with_payload(&head, &headers, part)
    };
    Some(payload.chunks(len).enumerate().map(piece).collect())
}
