//! Cuts an IP packet into fragments.

use super::{Headers, IPV4_LEN, IPV6_LEN, be16, checksum, ip, put_be16};

/// Frames whose IP packets are at most `size` long, where the headers leave any room for data.
/// `id` is used in IPv6 only; an IPv4 packet keeps its own.
pub fn cut(frame: &[u8], headers: &Headers, size: usize, id: u32) -> Vec<Vec<u8>> {
    let start = headers.network;
    let (named_at, data_at) =
        if headers.tuple.ipv6 { ip::per_hop_part(frame, start) } else { (0, headers.transport) };
    let header_len = data_at - start + if headers.tuple.ipv6 { 8 } else { 0 };
    let step = (size.saturating_sub(header_len) & !7).max(8);
    let data = &frame[data_at..headers.end];
    let fragment = |(number, piece): (usize, &[u8])| {
        let offset = number * step;
        let more = u16::from(offset + piece.len() < data.len());
        let mut out = frame[..data_at].to_vec();
        if headers.tuple.ipv6 {
            out.extend([frame[named_at], 0]);
            out.extend((offset as u16 | more).to_be_bytes());
            out.extend(id.to_be_bytes());
            out[named_at] = ip::FRAGMENT;
            put_be16(&mut out, start + 4, (header_len - IPV6_LEN + piece.len()) as u16);
        } else {
            if offset > 0 {
                blank_uncopied_options(&mut out[start + IPV4_LEN..]);
            }
            put_be16(&mut out, start + 2, (header_len + piece.len()) as u16);
            put_be16(&mut out, start + 6, be16(frame, start + 6) & 0x4000 | more << 13 | (offset / 8) as u16);
            checksum::fill_ipv4(&mut out, start);
        }
        out.extend_from_slice(piece);
        out
    };
    data.chunks(step).enumerate().map(fragment).collect()
}

/// Options without the "copied" bit belong in the first fragment only (RFC 791).
fn blank_uncopied_options(mut options: &mut [u8]) {
    const NO_OPERATION: u8 = 1;
    while let [kind @ 1..=255, len, ..] = *options {
        let len = if kind == NO_OPERATION { 1 } else { usize::from(len).clamp(2, options.len()) };
        let (option, rest) = options.split_at_mut(len);
        if kind & 0x80 == 0 {
            option.fill(NO_OPERATION);
        }
        options = rest;
    }
}
