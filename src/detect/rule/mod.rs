//! A parsed rule.

mod bounds;
mod check;
mod condition;
mod guard;
mod inspection;
mod magic;
mod number;
mod protocols;
mod ranges;
mod transform;

use std::sync::Arc;

pub use bounds::{Bounds, UNBOUNDED};
pub use check::*;
pub use condition::*;
pub use guard::Guard;
pub use inspection::*;
pub use magic::MAGIC_BYTES;
pub use number::{Among, Comparison, Number};
pub use protocols::{AppKeyword, ProtocolSet, Transports};
pub use ranges::{Group, Ranges, address_number};
pub use transform::*;

use super::Reject;
pub use super::literal::Needle;
use crate::model::{Direction, Signature, Tuple};

#[derive(Debug)]
pub struct Rule {
    pub signature: Arc<Signature>,
    pub action: Action,
    /// Whether a match is logged.
    pub alerts: bool,
    pub kind: Kind,
    pub header: Arc<Header>,
    pub transports: Transports,
    pub protocols: ProtocolSet,
    pub requires: Traits,
    /// Written with `=>`: it reads both sides of a transaction, and is judged with the response.
    pub transactional: bool,
    pub reads: PayloadUse,
    /// Its payload checks count from the start of the data.
    pub positional: bool,
    /// Checks pass numbers to one another, so each evaluation starts afresh.
    pub extracts: bool,
    pub conditions: Box<[Condition]>,
    pub inspections: Box<[Inspection]>,
    /// The inspection and check of a content that every match contains.
    pub key: Option<(u8, u8)>,
    pub guard: Option<Guard>,
    pub effects: Box<[Effect]>,
    pub limits: Vec<Limit>,
    pub target: Option<End>,
    /// A hash of its text, but for what only describes it.
    pub digest: u64,
}

impl Rule {
    pub fn payload(&self) -> Option<&Inspection> {
        self.inspections.iter().find(|inspection| matches!(inspection.source, Source::Payload))
    }

    pub fn runs(&self, direction: Direction) -> bool {
        !self.requires.contains(Traits::going(direction.reverse()))
    }

    /// Whether it blocks, or a rate filter can make it do so.
    pub fn may_block(&self) -> bool {
        let blocks = |limit: &Limit| matches!(limit, Limit::Rate(Rate { kind: RateKind::Filter { action, .. }, .. }) if action.blocks());
        self.action.blocks() || self.limits.iter().any(blocks)
    }

    pub fn key_inspection(&self) -> Option<&Inspection> {
        self.key.map(|(inspection, _)| &self.inspections[usize::from(inspection)])
    }

    /// Whether it tests nothing but addresses, ports and `flow`.
    pub fn tests_only_header(&self) -> bool {
        self.inspections.is_empty()
            && self.conditions.is_empty()
            && !self.requires.intersects(Traits::REBUILT | Traits::NOT_REBUILT)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    Drop,
    Reject(Reject),
    Alert,
}

impl Action {
    pub fn blocks(self) -> bool {
        matches!(self, Self::Drop | Self::Reject(_))
    }
}

/// Suricata's rule types, which decide when a rule is tried and how far its action reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Tried on the first packet of each direction; acts on the flow.
    Addresses,
    /// Tried once a direction's protocol is known; acts on the flow.
    Detection,
    /// Tried on every packet; acts on the flow.
    Flow,
    /// Tried on every packet; acts on the flow only if it matched the stream.
    Packet,
    /// Matches a transaction once; acts on the flow.
    Transaction,
}

/// What a rule's payload checks read in a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadUse {
    Packet,
    /// The stream, and any packet that is not part of it.
    Stream,
    /// The same, but never the data of a reset.
    StreamOnly,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

#[derive(Debug)]
pub struct Header {
    pub sources: Arc<Group>,
    pub source_ports: Arc<Group>,
    pub destinations: Arc<Group>,
    pub destination_ports: Arc<Group>,
    pub both_ways: bool,
}

impl Header {
    /// `has_ports` is false for a fragment, whatever its protocol.
    #[inline]
    pub fn matches(&self, tuple: &Tuple, has_ports: bool) -> bool {
        (has_ports || self.source_ports.any && self.destination_ports.any)
            && (self.matches_one_way(tuple) || self.both_ways && self.matches_one_way(&tuple.reverse()))
    }

    #[inline]
    fn matches_one_way(&self, tuple: &Tuple) -> bool {
        self.destination_ports.has_port(tuple.dst_port)
            && self.source_ports.has_port(tuple.src_port)
            && self.sources.has_address(&tuple.src, tuple.ipv6)
            && self.destinations.has_address(&tuple.dst, tuple.ipv6)
    }
}

bitflags::bitflags! {
    /// Facts about a packet that a rule can require, all tested in one step.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Traits: u16 {
        const TO_SERVER = 1;
        const TO_CLIENT = 1 << 1;
        const IPV4 = 1 << 2;
        const IPV6 = 1 << 3;
        const FLOW = 1 << 4;
        const ESTABLISHED = 1 << 5;
        const NOT_ESTABLISHED = 1 << 6;
        const PAYLOAD = 1 << 7;
        const SYN = 1 << 8;
        /// It was put together from fragments.
        const REBUILT = 1 << 9;
        const NOT_REBUILT = 1 << 10;
        /// It settled which protocol its direction speaks.
        const DETECTED = 1 << 11;
        /// It is on the wire, not a stand-in for the end of a flow.
        const REAL = 1 << 12;
        /// Its flow has a flowbit.
        const MARKED = 1 << 13;
        /// Its data comes before the connection counts as established, yet reaches the receiver.
        const EARLY_DATA = 1 << 14;
        /// It raised an event.
        const EVENT = 1 << 15;
    }
}

impl Traits {
    #[inline]
    pub fn standing(established: bool) -> Self {
        if established { Self::ESTABLISHED } else { Self::NOT_ESTABLISHED }
    }

    /// Data that comes with the handshake must not slip past the payload rules for established flows.
    #[inline]
    pub fn for_payload(self) -> Self {
        if self.contains(Self::EARLY_DATA) { self | Self::ESTABLISHED } else { self }
    }

    #[inline]
    pub fn going(direction: Direction) -> Self {
        if direction == Direction::ToServer { Self::TO_SERVER } else { Self::TO_CLIENT }
    }
}
