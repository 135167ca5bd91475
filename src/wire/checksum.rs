//! The Internet checksum (RFC 1071) and its incremental update (RFC 1624).

use super::{Headers, IPV4_LEN, be16, put_be16};
use crate::model::protocol;

/// The one's complement sum of big-endian words; an odd last byte is padded.
#[inline(always)]
pub fn sum(bytes: &[u8]) -> u16 {
    u16::from_be(fold(wide_sum(bytes)))
}

/// Native words vectorise, and their sum is the same but for one final swap.
#[inline(always)]
fn wide_sum(bytes: &[u8]) -> u64 {
    let (words, tail) = bytes.as_chunks::<4>();
    let mut total: u64 = words.iter().map(|word| u64::from(u32::from_ne_bytes(*word))).sum();
    total += u64::from(u32::from_ne_bytes(match *tail {
        [a] => [a, 0, 0, 0],
        [a, b] => [a, b, 0, 0],
        [a, b, c] => [a, b, c, 0],
        _ => [0; 4],
    }));
    total
}

/// The same as [`sum`], at nearly twice the speed for a full segment. The sum of the low halves of wider words follows
/// from that of the whole words and that of their high halves, and neither of those needs them unpacked.
#[inline(always)]
fn long_sum(bytes: &[u8]) -> u16 {
    let (words, tail) = bytes.as_chunks::<8>();
    let words = words.iter().map(|word| u64::from_ne_bytes(*word));
    let (whole, high) =
        words.fold((0u64, 0), |(whole, high), word| (whole.wrapping_add(word), high + (word >> 32)));
    u16::from_be(fold(whole.wrapping_sub(high << 32) + high + wide_sum(tail)))
}

#[inline(always)]
fn fold(total: u64) -> u16 {
    let (half, carry) = (total as u32).overflowing_add((total >> 32) as u32);
    let half = half + u32::from(carry);
    add(half as u16, (half >> 16) as u16)
}

#[inline(always)]
pub fn add(a: u16, b: u16) -> u16 {
    let (total, carry) = a.overflowing_add(b);
    total + u16::from(carry)
}

/// Mends the checksum at `at` after covered words that summed to `old` came to sum to `new`.
#[inline(always)]
pub fn update(frame: &mut [u8], at: usize, old: u16, new: u16) {
    put_be16(frame, at, !add(add(!be16(frame, at), !old), new));
}

/// What replacing some whole words adds to the sum that covers them.
#[derive(Clone, Copy, Default)]
pub struct Change(u64);

impl Change {
    /// Writes `new` over `word`, and adds that to this change.
    #[inline(always)]
    pub fn replace(self, word: &mut [u8], new: [u8; 4]) -> Self {
        let old = std::mem::replace(word.first_chunk_mut().expect("it is part of a header"), new);
        Self(self.0 + u64::from(!u32::from_ne_bytes(old)) + u64::from(u32::from_ne_bytes(new)))
    }

    #[inline(always)]
    pub fn mend(self, checksum: &mut [u8]) {
        let checksum = checksum.first_chunk_mut().expect("it is part of a header");
        *checksum = (!fold(self.0 + u64::from(!u16::from_ne_bytes(*checksum)))).to_ne_bytes();
    }
}

/// Where the transport checksum lies, for the protocols whose checksum is known.
#[inline(always)]
pub fn transport_field(headers: &Headers) -> Option<usize> {
    match headers.tuple.protocol {
        protocol::TCP => Some(headers.transport + 16),
        protocol::UDP => Some(headers.transport + 6),
        _ => headers.tuple.is_icmp().then_some(headers.transport + 2),
    }
}

/// The bytes that the transport checksum covers.
#[inline(always)]
fn covered<'a>(frame: &'a [u8], headers: &Headers) -> &'a [u8] {
    let segment = &frame[headers.transport..headers.end];
    if headers.tuple.protocol == protocol::UDP { &segment[..usize::from(be16(segment, 4))] } else { segment }
}

#[inline(always)]
pub(super) fn pseudo_header(headers: &Headers, len: usize) -> u16 {
    let tuple = &headers.tuple;
    if tuple.protocol == protocol::ICMP && !tuple.ipv6 {
        return 0;
    }
    let rest = (u32::from(tuple.protocol) + len as u32).to_be_bytes();
    u16::from_be(fold(wide_sum(&tuple.src.0) + wide_sum(&tuple.dst.0) + wide_sum(&rest)))
}

#[inline(always)]
pub fn ip_is_valid(frame: &[u8], headers: &Headers) -> bool {
    let header = &frame[headers.network..headers.transport];
    // With its length known, the usual header needs no loop.
    match <&[u8; IPV4_LEN]>::try_from(header) {
        _ if headers.tuple.ipv6 => true,
        Ok(plain) => sum(plain) == 0xffff,
        Err(_) => sum(header) == 0xffff,
    }
}

/// True too where there is nothing to check: a fragment, another protocol, or IPv4 UDP without one.
#[inline(always)]
pub fn transport_is_valid(frame: &[u8], headers: &Headers) -> bool {
    let Some(field) = transport_field(headers).filter(|_| headers.fragment.is_none()) else { return true };
    if headers.tuple.protocol == protocol::UDP && !headers.tuple.ipv6 && be16(frame, field) == 0 {
        return true;
    }
    let segment = covered(frame, headers);
    let is_routed = headers.tuple.ipv6 && headers.has_ip_options();
    let pseudo = if is_routed {
        final_pseudo_header(frame, *headers, segment.len())
    } else {
        pseudo_header(headers, segment.len())
    };
    add(pseudo, long_sum(segment)) == 0xffff
}

/// RFC 8200, section 8.1.
#[cold]
fn final_pseudo_header(frame: &[u8], mut headers: Headers, len: usize) -> u16 {
    headers.tuple.dst = super::ip::final_destination(frame, headers.network).unwrap_or(headers.tuple.dst);
    pseudo_header(&headers, len)
}

/// Whether the sender left the checksum to a device, and so wrote only the pseudo-header's sum.
#[inline(always)]
pub fn is_unfinished(frame: &[u8], headers: &Headers) -> bool {
    headers.fragment.is_none()
        && matches!(headers.tuple.protocol, protocol::TCP | protocol::UDP)
        && transport_field(headers)
            .is_some_and(|field| be16(frame, field) == pseudo_header(headers, covered(frame, headers).len()))
}

/// Computes the checksum of the IPv4 header that starts at `start`.
pub fn fill_ipv4(frame: &mut [u8], start: usize) {
    let header = start..start + usize::from(frame[start] & 0x0f) * 4;
    put_be16(frame, start + 10, 0);
    put_be16(frame, start + 10, !sum(&frame[header]));
}

/// Computes the transport checksum of a whole packet.
pub fn fill_transport(frame: &mut [u8], headers: &Headers) {
    let Some(field) = transport_field(headers) else { return };
    put_be16(frame, field, 0);
    let segment = covered(frame, headers);
    let value = !add(pseudo_header(headers, segment.len()), long_sum(segment));
    let absent = value == 0 && headers.tuple.protocol == protocol::UDP;
    put_be16(frame, field, if absent { 0xffff } else { value });
}

#[test]
fn both_sums_are_those_of_the_words() {
    let mut random = fastrand::Rng::with_seed(1);
    for len in (0..200).chain([1499, 65_535]) {
        let least = [0, 0xfe, 0xff][len % 3];
        let bytes = Vec::from_iter((0..len).map(|_| random.u8(least..)));
        let words = bytes.chunks(2).map(|word| u16::from_be_bytes([word[0], *word.get(1).unwrap_or(&0)]));
        assert_eq!([sum(&bytes), long_sum(&bytes)], [words.fold(0, add); 2]);
    }
}

#[test]
fn a_routing_header_names_the_destination_that_is_summed() {
    let mut frame = Vec::new();
    let packet = etherparse::PacketBuilder::ethernet2([1; 6], [2; 6]).ipv6([0x20; 16], [0x21; 16], 9);
    packet.udp(7, 8).write(&mut frame, b"text").unwrap();
    frame.splice(54..54, [&[17, 4, 4, 1, 1, 0, 0, 0][..], &[0x21; 16], &[0x22; 16]].concat());
    (frame[19], frame[20]) = (frame[19] + 40, 43);
    frame[38..54].fill(0x22);
    assert!(transport_is_valid(&frame, &Headers::decode(&frame).unwrap()));
    frame[57] = 0;
    assert!(!transport_is_valid(&frame, &Headers::decode(&frame).unwrap()));
}
