//! Finds the headers of a frame.

use super::{ETHERNET_LEN, IPV4_LEN, UDP_LEN, be16, ether_type, icmp, ip, tcp};
use crate::model::{Tuple, protocol};

/// More tags than this are malformed.
const MAX_TAGS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    Ethernet,
    Vlan,
    Ipv4,
    Ipv6,
    Ipv6Extension,
    Tcp,
    Udp,
    Icmp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// A sound frame that carries something else, starting at `offset`.
    NotIp {
        ether_type: u16,
        offset: usize,
        vlans: [u16; 2],
    },
    Malformed(Malformed),
}

impl From<Malformed> for DecodeError {
    fn from(what: Malformed) -> Self {
        Self::Malformed(what)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub id: u32,
    /// In bytes.
    pub offset: u16,
    pub more: bool,
    /// IPv6: where the next-header byte that names the fragment header lies.
    pub named_at: u32,
}

/// The layout of an IP packet. Offsets count from the start of its frame.
///
/// A fragment has no ports and no transport header: its data starts at `transport`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers {
    pub tuple: Tuple,
    /// Identifiers from the outermost tag in; zero where there is none.
    pub vlans: [u16; 2],
    pub network: usize,
    pub transport: usize,
    pub payload: usize,
    /// Where the IP packet ends, before any padding.
    pub end: usize,
    pub fragment: Option<Fragment>,
}

impl Headers {
    /// Decodes an Ethernet frame.
    #[inline(always)]
    pub fn decode(frame: &[u8]) -> Result<Self, DecodeError> {
        Self::decode_ethernet(frame, 0)
    }

    /// The same for the usual frame only: whole TCP or UDP in IPv4, without tags or options. Its offsets are
    /// constants, so code that this is inlined into loses most of its branches.
    #[inline(always)]
    pub fn decode_usual(frame: &[u8]) -> Option<Self> {
        let start = frame.first_chunk::<{ ETHERNET_LEN + IPV4_LEN }>()?;
        let [.., kind_high, kind_low, version] = *start.first_chunk::<{ ETHERNET_LEN + 1 }>()?;
        if [kind_high, kind_low] != ether_type::IPV4.to_be_bytes() || version != 0x45 {
            return None;
        }
        let Ok(mut headers @ Headers { fragment: None, .. }) = ip::decode(frame, ETHERNET_LEN, false) else {
            return None;
        };
        let segment = frame.get(headers.transport..headers.end)?;
        if !matches!(headers.tuple.protocol, protocol::TCP | protocol::UDP) {
            return None;
        }
        headers.payload += transport_len(&headers.tuple, segment).ok()?;
        headers.read_ports(segment);
        Some(Self { fragment: None, ..headers })
    }

    /// Decodes the Ethernet frame that starts at `start`.
    #[inline(always)]
    pub fn decode_ethernet(frame: &[u8], start: usize) -> Result<Self, DecodeError> {
        let mut offset = start + ETHERNET_LEN;
        if frame.len() < offset {
            return Err(Malformed::Ethernet.into());
        }
        let mut kind = be16(frame, offset - 2);
        let mut vlans = [0; 2];
        let mut tags = 0;
        while matches!(kind, ether_type::VLAN | ether_type::QINQ | ether_type::QINQ_OLD) {
            if tags == MAX_TAGS || frame.len() < offset + 4 {
                return Err(Malformed::Vlan.into());
            }
            if let Some(id) = vlans.get_mut(tags) {
                *id = be16(frame, offset) & 0x0fff;
            }
            kind = be16(frame, offset + 2);
            offset += 4;
            tags += 1;
        }
        if kind != ether_type::IPV4 && kind != ether_type::IPV6 {
            return Err(DecodeError::NotIp { ether_type: kind, offset, vlans });
        }
        let mut headers = Self::decode_ip(frame, offset, kind == ether_type::IPV6)?;
        headers.vlans = vlans;
        Ok(headers)
    }

    /// Decodes the IP packet that starts at `start`.
    #[inline(always)]
    pub fn decode_ip(frame: &[u8], start: usize, ipv6: bool) -> Result<Self, Malformed> {
        let mut headers = ip::decode(frame, start, ipv6)?;
        if headers.end > frame.len() {
            return Err(if ipv6 { Malformed::Ipv6 } else { Malformed::Ipv4 });
        }
        if headers.fragment.is_none() {
            let segment = &frame[headers.transport..headers.end];
            headers.payload += transport_len(&headers.tuple, segment)?;
            headers.read_ports(segment);
        }
        Ok(headers)
    }

    /// Decodes only the IP header, of a packet whose transport header is broken. The result has the
    /// form of a fragment, since nothing past that header can be trusted.
    pub fn decode_network(frame: &[u8], start: usize, ipv6: bool) -> Option<Self> {
        let headers = ip::decode(frame, start, ipv6).ok().filter(|headers| headers.end <= frame.len())?;
        Some(Self { fragment: Some(Fragment { id: 0, offset: 0, more: false, named_at: 0 }), ..headers })
    }

    /// The packet that an ICMP error quotes. Only eight bytes of its transport header are certain,
    /// and its `end` is where the quote ends.
    #[inline(always)]
    pub fn quoted(&self, frame: &[u8]) -> Option<Self> {
        let (kind, _) = self.icmp(frame)?;
        if icmp::is_error(kind, self.tuple.ipv6) { self.decode_quote(frame) } else { None }
    }

    fn decode_quote(&self, frame: &[u8]) -> Option<Self> {
        let mut quoted = ip::decode(&frame[..self.end], self.payload, self.tuple.ipv6).ok()?;
        quoted.end = quoted.end.min(self.end);
        let segment = &frame[quoted.transport..quoted.end];
        if segment.len() < 8 || quoted.fragment.is_some_and(|fragment| fragment.offset > 0) {
            return None;
        }
        quoted.read_ports(segment);
        quoted.vlans = self.vlans;
        Some(quoted)
    }

    #[inline(always)]
    fn read_ports(&mut self, segment: &[u8]) {
        let tuple = &mut self.tuple;
        if tuple.has_ports() && segment.len() >= 4 {
            (tuple.src_port, tuple.dst_port) = (be16(segment, 0), be16(segment, 2));
        } else if tuple.is_icmp() && segment.len() >= icmp::LEN {
            (tuple.src_port, tuple.dst_port) = icmp::ports(segment, tuple.ipv6);
        }
    }

    #[inline]
    pub fn payload<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        &frame[self.payload..self.end]
    }

    /// The length of the IP packet.
    #[inline]
    pub fn ip_len(&self) -> usize {
        self.end - self.network
    }

    /// Whether IPv4 options or IPv6 extension headers are present.
    #[inline(always)]
    pub fn has_ip_options(&self) -> bool {
        self.transport - self.network != if self.tuple.ipv6 { super::IPV6_LEN } else { IPV4_LEN }
    }

    /// Whether the packet has options that each router must read.
    #[inline(always)]
    pub fn has_per_hop_options(&self, frame: &[u8]) -> bool {
        self.has_ip_options() && (!self.tuple.ipv6 || frame[self.network + 6] == 0)
    }

    #[inline(always)]
    pub fn ttl(&self, frame: &[u8]) -> u8 {
        frame[self.network + if self.tuple.ipv6 { 7 } else { 8 }]
    }

    /// Whether a router must refuse the packet rather than fragment it.
    #[inline]
    pub fn forbids_fragmenting(&self, frame: &[u8]) -> bool {
        self.tuple.ipv6 || frame[self.network + 6] & 0x40 != 0
    }

    #[inline(always)]
    pub fn tcp<'a>(&self, frame: &'a [u8]) -> Option<tcp::Segment<'a>> {
        let is_whole = self.tuple.protocol == protocol::TCP && self.payload > self.transport;
        if is_whole { Some(tcp::Segment::new(&frame[self.transport..self.end])) } else { None }
    }

    /// Type and code.
    #[inline(always)]
    pub fn icmp(&self, frame: &[u8]) -> Option<(u8, u8)> {
        (self.tuple.is_icmp() && self.fragment.is_none())
            .then(|| (frame[self.transport], frame[self.transport + 1]))
    }
}

/// Checks the transport header and returns its length.
#[inline(always)]
fn transport_len(tuple: &Tuple, segment: &[u8]) -> Result<usize, Malformed> {
    match tuple.protocol {
        protocol::TCP => tcp::header_len(segment).ok_or(Malformed::Tcp),
        // A receiver ignores bytes past the stated length, so they are inspected as payload too.
        protocol::UDP => match segment.get(..UDP_LEN).map(|header| usize::from(be16(header, 4))) {
            Some(stated) if (UDP_LEN..=segment.len()).contains(&stated) => Ok(UDP_LEN),
            _ => Err(Malformed::Udp),
        },
        protocol::SCTP if segment.len() >= 12 => Ok(12),
        _ if tuple.is_icmp() => (segment.len() >= icmp::LEN).then_some(icmp::LEN).ok_or(Malformed::Icmp),
        _ => Ok(0),
    }
}
