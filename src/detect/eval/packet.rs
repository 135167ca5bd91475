//! A packet as rules see it.

use crate::app::{App, Detection, ProtocolId};
use crate::detect::rule::{PacketPart, Property, ProtocolSet, Traits};
use crate::model::{Direction, FlowSummary, Timestamp, Tuple};
use crate::wire::{ETHERNET_LEN, Headers, IPV4_LEN, be16, be32, ether_type, icmp, tcp};

/// What is known of a flow's application protocol.
#[derive(Clone, Copy, Debug, Default)]
pub struct Protocols {
    pub current: Detection,
    /// By true direction.
    pub directions: [Detection; 2],
    pub original: Option<ProtocolId>,
}

impl Protocols {
    #[inline]
    pub fn of(app: &App) -> Self {
        let directions = Direction::BOTH.map(|direction| app.detection_in(app.orient(direction)));
        Self { current: app.detection(), directions, original: app.original() }
    }
}

#[derive(Clone, Copy)]
pub struct Packet<'a> {
    /// Empty unless the packet is [`Traits::REAL`].
    pub frame: &'a [u8],
    pub headers: &'a Headers,
    /// Empty where payload rules may not read it.
    pub payload: &'a [u8],
    pub time: Timestamp,
    pub traits: Traits,
    /// The true direction.
    pub direction: Direction,
    pub flow: Option<&'a FlowSummary>,
    pub protocols: Protocols,
    /// By true direction: the sequence numbers used so far.
    pub stream_sizes: Option<[u32; 2]>,
    /// Its payload is part of a stream, out of order or once again.
    pub is_stored: bool,
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn tuple(&self) -> &'a Tuple {
        &self.headers.tuple
    }

    #[inline]
    pub fn has_ports(&self) -> bool {
        self.tuple().has_ports() && self.headers.fragment.is_none()
    }

    #[inline]
    pub fn protocol(&self) -> ProtocolSet {
        ProtocolSet::of(self.protocols.current)
    }

    pub fn part(&self, part: PacketPart) -> Option<&'a [u8]> {
        let Headers { tuple, network, transport, payload, .. } = self.headers;
        let range = match part {
            PacketPart::SourceAddress => return Some(tuple.src.bytes(tuple.ipv6)),
            PacketPart::DestinationAddress => return Some(tuple.dst.bytes(tuple.ipv6)),
            PacketPart::Ethernet => 0..ETHERNET_LEN,
            PacketPart::Ipv4 | PacketPart::Ipv6 => *network..*transport,
            _ => *transport..*payload,
        };
        self.frame.get(range).filter(|bytes| !bytes.is_empty())
    }

    /// Its length counts even where it is encrypted.
    fn stated_payload(&self) -> usize {
        let is_hidden = self.payload.is_empty() && self.has_ports();
        if is_hidden { self.headers.end - self.headers.payload } else { self.payload.len() }
    }

    fn ipv4(&self) -> Option<&'a [u8]> {
        self.part(PacketPart::Ipv4).filter(|_| !self.tuple().ipv6)
    }

    fn icmp(&self) -> Option<&'a [u8]> {
        self.part(PacketPart::Icmpv4).filter(|_| self.tuple().is_icmp())
    }

    pub fn number(&self, property: Property) -> Option<u64> {
        let segment = || self.headers.tcp(self.frame);
        let query = || self.icmp().filter(|message| icmp::query(message[0], self.tuple().ipv6).is_some());
        // The summary's directions are the flow's own, which may be the reverse of the true ones.
        let side = |flow: &FlowSummary, side: Direction| {
            if flow.direction == self.direction { side.index() } else { side.reverse().index() }
        };
        Some(match property {
            Property::PayloadLen => self.stated_payload() as u64,
            Property::Ttl => self.headers.ttl(self.frame).into(),
            Property::Tos => self.ipv4()?[1].into(),
            Property::IpId => be16(self.ipv4()?, 4).into(),
            Property::FragmentBits => (self.ipv4()?[6] >> 5).into(),
            Property::FragmentOffset if self.tuple().ipv6 => self.headers.fragment?.offset.into(),
            Property::FragmentOffset => (be16(self.ipv4()?, 6) << 3).into(),
            Property::Seq => segment()?.seq().into(),
            Property::Ack => segment()?.ack().into(),
            Property::Window => segment()?.window().into(),
            Property::TcpFlags => segment()?.flags().into(),
            Property::Mss => u16::from_be_bytes(segment()?.option(tcp::option::MSS)?.try_into().ok()?).into(),
            Property::WindowScale => (*segment()?.option(tcp::option::WINDOW_SCALE)?.first()?).into(),
            Property::IcmpType => self.icmp()?[0].into(),
            Property::IcmpCode => self.icmp()?[1].into(),
            Property::IcmpId => be16(query()?, 4).into(),
            Property::IcmpSeq => be16(query()?, 6).into(),
            Property::IcmpMtu => be32(self.icmp().filter(|message| message[0] == 2)?, 4).into(),
            Property::VlanLayers => self.vlans().count() as u64,
            Property::FlowAge => self.time.secs().saturating_sub(self.flow?.start.secs()),
            Property::FlowPackets(direction) => self.flow?.packets[side(self.flow?, direction)],
            Property::FlowBytes(direction) => self.flow?.bytes[side(self.flow?, direction)],
            Property::StreamSize(direction) => self.stream_sizes?[direction.index()].into(),
        })
    }

    /// Identifiers from the outermost tag in.
    pub fn vlans(&self) -> impl Iterator<Item = u64> {
        let tags = self.frame.get(ETHERNET_LEN - 2..self.headers.network).unwrap_or_default();
        let is_tag = |tag: &&[u8; 4]| {
            matches!(be16(*tag, 0), ether_type::VLAN | ether_type::QINQ | ether_type::QINQ_OLD)
        };
        tags.as_chunks().0.iter().take_while(is_tag).map(|tag| (be16(tag, 2) & 0x0fff).into())
    }

    /// The kinds of its IPv4 options.
    pub fn ip_options(&self) -> impl Iterator<Item = u8> {
        let mut rest = self.ipv4().map_or(&[][..], |header| &header[IPV4_LEN..]);
        std::iter::from_fn(move || {
            let kind = *rest.first()?;
            let len = match kind {
                0 => rest.len(),
                1 => 1,
                _ => usize::from(*rest.get(1).filter(|&&len| len >= 2)?),
            };
            rest = rest.get(len..)?;
            Some(kind)
        })
    }
}
