//! A rule's tests of packets and of remembered state, and what it changes when it matches.

use std::sync::Arc;

use super::{Among, Comparison, End, Group, Number, ProtocolSet};
use crate::app::Keepsake;
use crate::detect::events::Events;
use crate::detect::shared::Reputations;
use crate::model::Direction;

/// The index of a flowbit's, xbit's or variable's name.
pub type Name = u32;

#[derive(Clone, Debug)]
pub enum Condition {
    Number(Property, Number),
    /// One of the two passes.
    Either([Property; 2], Number),
    Vlan(Number, Among),
    SameAddress,
    /// The host at one of these ends has a score that passes, or with no test has no score.
    Reputation {
        scores: Arc<Reputations>,
        ends: &'static [End],
        test: Option<Number>,
    },
    Event(Events),
    /// `None` stands for any option.
    IpOption(Option<u8>),
    Checksum {
        transport: bool,
        valid: bool,
    },
    /// A Sun RPC call: program, then version and procedure where given.
    Rpc([Option<u32>; 3]),
    /// `protocols` may hold [`ProtocolSet::FAILED`] and [`ProtocolSet::UNKNOWN`].
    Protocol {
        protocols: ProtocolSet,
        negated: bool,
        view: ProtocolView,
    },
    /// One of the bits is in this state.
    Flowbits {
        any_of: Box<[Name]>,
        set: bool,
    },
    CounterIsSet(Name, bool),
    Counter(Name, Comparison, Amount),
    Text(TextVariable, Box<[u8]>),
    Xbit {
        name: Name,
        scope: BitScope,
        set: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    PayloadLen,
    Ttl,
    Tos,
    IpId,
    /// The reserved, don't-fragment and more-fragments bits, from high to low.
    FragmentBits,
    FragmentOffset,
    Seq,
    Ack,
    Window,
    TcpFlags,
    Mss,
    WindowScale,
    IcmpType,
    IcmpCode,
    IcmpId,
    IcmpSeq,
    IcmpMtu,
    VlanLayers,
    FlowAge,
    FlowPackets(Direction),
    FlowBytes(Direction),
    StreamSize(Direction),
}

/// Which of a flow's protocols `app-layer-protocol` means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolView {
    OwnDirection,
    Direction(Direction),
    Either,
    Final,
    Original,
}

#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Fixed(u32),
    Counter(Name),
}

/// Where a `pcre` keeps a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextVariable {
    pub name: Name,
    pub scope: TextScope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextScope {
    Packet,
    Flow,
    Alert,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BitScope {
    Source,
    Destination,
    Pair,
    Transaction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BitChange {
    Set,
    Unset,
    Toggle,
}

impl BitChange {
    pub fn applied_to(self, set: bool) -> bool {
        self == Self::Set || self == Self::Toggle && !set
    }
}

#[derive(Clone, Debug)]
pub enum Effect {
    Flowbit(Name, BitChange),
    Counter(Name, CounterChange, Amount),
    Xbit {
        name: Name,
        scope: BitScope,
        change: BitChange,
        seconds: u32,
    },
    Bypass,
    /// Logs the packets of the host at this end, or else of the flow.
    Tag(Option<End>, Extent),
    /// Keeps transactions out of EVE.
    Unlog(Reach),
    Store(Store),
}

impl Effect {
    pub fn store(&self) -> Option<Store> {
        if let Self::Store(store) = *self { Some(store) } else { None }
    }
}

/// How long a tag lasts.
#[derive(Clone, Copy, Debug)]
pub enum Extent {
    Packets(u32),
    Bytes(u32),
    Seconds(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// What the rule matched.
    File,
    Transaction,
    Flow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Store {
    pub kind: Keepsake,
    /// `None` stands for both.
    pub side: Option<Direction>,
    pub reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterChange {
    Assign,
    Add,
    Subtract,
}

/// A threshold, detection filter, rate filter or suppression.
#[derive(Clone, Debug)]
pub enum Limit {
    Rate(Rate),
    Suppress { sources: Option<Arc<Group>>, destinations: Option<Arc<Group>> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub kind: RateKind,
    pub track: Track,
    pub count: u32,
    pub seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RateKind {
    Limit,
    Threshold,
    Both,
    Detection,
    Backoff { multiplier: u32 },
    Filter { action: super::Action, timeout: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Track {
    Source,
    Destination,
    Pair,
    Rule,
    Flow,
}
