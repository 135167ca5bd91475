//! Changes a packet on its way through, and mends its checksums. bpf/rewrite.h gives the same bytes.

use super::checksum::{self, Change, add, sum};
use super::{Headers, be16, icmp, put_be16, tcp};
use crate::model::{Address, protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

impl End {
    fn other(self) -> Self {
        if self == Self::Source { Self::Destination } else { Self::Source }
    }
}

/// Replaces one end's address, and returns the sums of the old and the new one.
#[inline(always)]
fn set_address(frame: &mut [u8], headers: &Headers, end: End, address: Address) -> (u16, u16) {
    fn swap<const LEN: usize>(field: &mut [u8], address: Address) -> (u16, u16) {
        let old = sum(&field[..LEN]);
        field[..LEN].copy_from_slice(&address.0[..LEN]);
        (old, sum(&address.0[..LEN]))
    }
    let (ip, source) = (&mut frame[headers.network..], end == End::Source);
    if headers.tuple.ipv6 {
        return swap::<16>(&mut ip[if source { 8 } else { 24 }..], address);
    }
    let (old, new) = swap::<4>(&mut ip[if source { 12 } else { 16 }..], address);
    checksum::update(ip, 10, old, new);
    (old, new)
}

/// Where this end's port, or the ICMP identifier that stands for it, lies.
#[inline(always)]
pub fn port_field(frame: &[u8], headers: &Headers, end: End) -> Option<usize> {
    let source = end == End::Source;
    match headers.tuple.protocol {
        protocol::TCP | protocol::UDP => Some(headers.transport + if source { 0 } else { 2 }),
        _ if headers.tuple.is_icmp() => {
            let (_, request) = icmp::query(frame[headers.transport], headers.tuple.ipv6)?;
            (request == source).then_some(headers.transport + 4)
        }
        _ => None,
    }
}

/// Replaces the address and port of one end. `headers` may be a quoted packet's, and keeps the old tuple.
#[inline(always)]
pub fn translate(frame: &mut [u8], headers: &Headers, end: End, (address, port): (Address, u16)) {
    let (mut old, mut new) = set_address(frame, headers, end, address);
    if headers.tuple.protocol == protocol::ICMP {
        (old, new) = (0, 0);
    }
    if let Some(field) = port_field(frame, headers, end) {
        (old, new) = (add(old, be16(frame, field)), add(new, port));
        put_be16(frame, field, port);
    }
    let Some(field) = checksum::transport_field(headers).filter(|field| field + 2 <= headers.end) else {
        return;
    };
    mend_transport(frame, field, headers.tuple.protocol == protocol::UDP, old, new);
}

/// The same for both ends of a whole TCP or UDP packet, whichever of them change.
#[inline(always)]
pub fn translate_both(frame: &mut [u8], headers: &Headers, src: (Address, u16), dst: (Address, u16)) {
    if headers.tuple.ipv6 {
        translate(frame, headers, End::Source, src);
        return translate(frame, headers, End::Destination, dst);
    }
    let (ip, transport) = frame[headers.network..].split_at_mut(headers.transport - headers.network);
    let ipv4 = |address: Address| *address.0.first_chunk().expect("it has sixteen bytes");
    let change = Change::default().replace(&mut ip[12..], ipv4(src.0)).replace(&mut ip[16..], ipv4(dst.0));
    change.mend(&mut ip[10..]);
    let change = change.replace(transport, (u32::from(src.1) << 16 | u32::from(dst.1)).to_be_bytes());
    if headers.tuple.protocol == protocol::TCP {
        change.mend(&mut transport[16..]);
    } else if be16(transport, 6) != 0 {
        change.mend(&mut transport[6..]);
        put_be16(transport, 6, Some(be16(transport, 6)).filter(|&sum| sum != 0).unwrap_or(0xffff));
    }
}

/// A UDP checksum of zero is an absent one.
#[inline(always)]
fn mend_transport(frame: &mut [u8], field: usize, udp: bool, old: u16, new: u16) {
    if (old, new) == (0, 0) || (udp && be16(frame, field) == 0) {
        return;
    }
    checksum::update(frame, field, old, new);
    if udp && be16(frame, field) == 0 {
        put_be16(frame, field, 0xffff);
    }
}

/// Translates one end of an ICMP error, and the opposite end of the packet that it quotes.
pub fn translate_error(frame: &mut [u8], headers: &Headers, quoted: &Headers, end: End, to: (Address, u16)) {
    let before = sum(headers.payload(frame));
    translate(frame, quoted, end.other(), to);
    let after = sum(headers.payload(frame));
    checksum::update(frame, headers.transport + 2, before, after);
    translate(frame, headers, end, to);
}

/// Lowers the maximum segment size that a SYN announces.
pub fn clamp_mss(frame: &mut [u8], headers: &Headers, most: u16) {
    let option = headers.tcp(frame).and_then(|segment| segment.placed_option(tcp::option::MSS));
    let Some((at, &[high, low])) = option else { return };
    let old = u16::from_be_bytes([high, low]);
    if old > most {
        put_be16(frame, headers.transport + at, most);
        let aligned = |value: u16| if at % 2 == 0 { value } else { value.swap_bytes() };
        checksum::update(frame, headers.transport + 16, aligned(old), aligned(most));
    }
}

/// Takes one off the TTL and addresses the frame to its next hop.
#[inline(always)]
pub fn route(frame: &mut [u8], headers: &Headers, from: [u8; 6], to: [u8; 6]) {
    frame[..6].copy_from_slice(&to);
    frame[6..12].copy_from_slice(&from);
    let ip = &mut frame[headers.network..];
    if headers.tuple.ipv6 {
        ip[7] -= 1;
    } else {
        ip[8] -= 1;
        checksum::update(ip, 10, 0x0100, 0);
    }
}

/// Where a TCP header has its two numbers.
pub const SEQUENCE: usize = 4;
pub const ACKNOWLEDGEMENT: usize = 8;

pub fn shift_sequence(frame: &mut [u8], headers: &Headers, field: usize, by: i32) {
    let number = &mut frame[headers.transport + field..][..4];
    let (old, new) = (sum(number), super::be32(number, 0).wrapping_add_signed(by).to_be_bytes());
    number.copy_from_slice(&new);
    checksum::update(frame, headers.transport + 16, old, sum(&new));
}

/// Has the IP header say that the packet ends where `headers` do.
#[inline]
pub(super) fn set_ip_len(frame: &mut [u8], headers: &Headers) {
    let (field, uncounted) = if headers.tuple.ipv6 { (4, super::IPV6_LEN) } else { (2, 0) };
    put_be16(frame, headers.network + field, (headers.ip_len() - uncounted) as u16);
    if !headers.tuple.ipv6 {
        checksum::fill_ipv4(frame, headers.network);
    }
}

/// A copy of a TCP segment's frame that carries other bytes.
pub fn with_payload(frame: &[u8], headers: &Headers, payload: &[u8]) -> Vec<u8> {
    let mut made = [&frame[..headers.payload], payload].concat();
    let headers = Headers { end: made.len(), ..*headers };
    set_ip_len(&mut made, &headers);
    checksum::fill_transport(&mut made, &headers);
    made
}
