//! Makes the packets that a firewall sends by itself: resets and ICMP errors.

use super::vlan::Tags;
use super::{ETHERNET_LEN, Headers, IPV4_LEN, IPV6_LEN, checksum, ether_type, icmp, tcp};
use crate::model::{Address, Tuple, protocol};

const TTL: u8 = 64;
/// The longest ICMP errors that RFC 1812 and RFC 4443 allow.
const MAX_ERROR_V4: usize = 576;
const MAX_ERROR_V6: usize = 1280;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpError {
    TimeExceeded,
    TooBig { mtu: u16 },
    Prohibited,
}

/// A frame with the link header of `like`, its addresses swapped if this is an `answer`.
fn packet(like: &[u8], headers: &Headers, answer: bool, tuple: &Tuple, transport: &[&[u8]]) -> Vec<u8> {
    let mut frame = like[..headers.network].to_vec();
    if answer {
        frame[..ETHERNET_LEN - 2].rotate_left(6);
    }
    append_ip(&mut frame, tuple, transport);
    frame
}

/// A frame from the second of `macs` to the first.
pub fn frame(macs: [[u8; 6]; 2], tags: Tags, tuple: &Tuple, transport: &[&[u8]]) -> Vec<u8> {
    let ((tags, len), kind) = (tags.bytes(), if tuple.ipv6 { ether_type::IPV6 } else { ether_type::IPV4 });
    let mut frame = [macs.as_flattened(), &tags[..len], &kind.to_be_bytes()].concat();
    append_ip(&mut frame, tuple, transport);
    frame
}

/// Appends an IP packet that carries the parts of `transport`, and fills in its checksums.
pub fn append_ip(frame: &mut Vec<u8>, tuple: &Tuple, transport: &[&[u8]]) {
    let network = frame.len();
    let len: usize = transport.iter().map(|part| part.len()).sum();
    if tuple.ipv6 {
        let [high, low] = (len as u16).to_be_bytes();
        frame.extend([0x60, 0, 0, 0, high, low, tuple.protocol, TTL]);
    } else {
        let [high, low] = ((IPV4_LEN + len) as u16).to_be_bytes();
        frame.extend([0x45, 0, high, low, 0, 0, 0x40, 0, TTL, tuple.protocol, 0, 0]);
    }
    frame.extend(tuple.src.bytes(tuple.ipv6));
    frame.extend(tuple.dst.bytes(tuple.ipv6));
    frame.extend(transport.iter().copied().flatten());
    if !tuple.ipv6 {
        checksum::fill_ipv4(frame, network);
    }
    let made = Headers::decode_ip(frame, network, tuple.ipv6).expect("it was just built");
    checksum::fill_transport(frame, &made);
}

/// A reset for the segment's sender, or else one for its receiver. A reset gets none.
pub fn reset(frame: &[u8], headers: &Headers, to_sender: bool) -> Option<Vec<u8>> {
    let segment = headers.tcp(frame).filter(|segment| !segment.has(tcp::RST))?;
    let (tuple, seq, ack) = if to_sender {
        (headers.tuple.reverse(), if segment.has(tcp::ACK) { segment.ack() } else { 0 }, segment.end())
    } else {
        (headers.tuple, segment.seq(), segment.ack())
    };
    let parts: [&[u8]; 5] = [
        &tuple.src_port.to_be_bytes(),
        &tuple.dst_port.to_be_bytes(),
        &seq.to_be_bytes(),
        &ack.to_be_bytes(),
        &[0x50, tcp::RST | tcp::ACK, 0, 0, 0, 0, 0, 0],
    ];
    Some(packet(frame, headers, to_sender, &tuple, &parts))
}

/// An error about a packet, for its sender. An error, or a packet to or from a group, gets none.
pub fn icmp_error(frame: &[u8], headers: &Headers, from: Address, error: IcmpError) -> Option<Vec<u8>> {
    let (about, ipv6) = (&headers.tuple, headers.tuple.ipv6);
    let is_error = headers.icmp(frame).is_some_and(|(kind, _)| icmp::is_error(kind, ipv6));
    let to_group = frame[0] & 1 != 0 || about.dst_ip().is_multicast();
    if is_error || to_group || about.src_ip().is_multicast() || about.src_ip().is_unspecified() {
        return None;
    }
    let (kind, code, mtu) = match (error, ipv6) {
        (IcmpError::TimeExceeded, false) => (11, 0, 0),
        (IcmpError::TimeExceeded, true) => (3, 0, 0),
        (IcmpError::TooBig { mtu }, false) => (3, 4, mtu),
        (IcmpError::TooBig { mtu }, true) => (2, 0, mtu),
        (IcmpError::Prohibited, false) => (3, 13, 0),
        (IcmpError::Prohibited, true) => (1, 1, 0),
    };
    let room = if ipv6 { MAX_ERROR_V6 - IPV6_LEN } else { MAX_ERROR_V4 - IPV4_LEN } - icmp::LEN;
    let quote = &frame[headers.network..headers.end.min(headers.network + room)];
    let protocol = if ipv6 { protocol::ICMPV6 } else { protocol::ICMP };
    let tuple = Tuple { src: from, dst: about.src, protocol, ipv6, ..Tuple::default() };
    Some(packet(frame, headers, true, &tuple, &[&[kind, code, 0, 0, 0, 0], &mtu.to_be_bytes(), quote]))
}
