//! What goes into the pipeline and what comes out.

use std::net::IpAddr;

use crate::flow::Slot;
use crate::model::{Alert, DropReason, Event, Timestamp};
use crate::route::Station;
use crate::wire::vlan::Retag;

pub struct Frame<'a> {
    pub bytes: &'a mut [u8],
    pub origin: Origin,
    pub time: Timestamp,
    /// Set by the pipeline.
    pub fate: Fate,
    /// What must still be done to the bytes before the fate is carried out.
    pub retag: Option<Retag>,
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn new(bytes: &'a mut [u8], origin: Origin, time: Timestamp) -> Self {
        Self { bytes, origin, time, fate: Fate::Consumed, retag: None }
    }
}

/// Where a frame came from. It goes along when the frame moves to another worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// Index into the list of held ports.
    pub port: u8,
    /// Present if the host's stack was sending the frame out of the port.
    pub egress: Option<Egress>,
    /// Present if the packet was put together from fragments, and must leave as such.
    pub fragmented: Option<Fragmented>,
    /// The packet's number in its capture; zero for live traffic.
    pub number: u64,
    /// What was wrong with its link header in a capture.
    pub fault: Option<crate::model::Fault>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Egress {
    pub mark: u32,
    pub priority: u32,
    pub ticket: u32,
    /// It was inspected when it arrived.
    pub judged: bool,
    /// The interface that it came into the host by; zero if the host made it.
    pub ingress: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragmented {
    /// The length of the largest fragment's IP packet.
    pub size: u16,
    pub id: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Drop(DropReason),
    /// Nothing is to be sent for it: it was replayed, or went into other frames.
    Consumed,
    /// Another worker owns its flow.
    HandOver(u16),
    /// Transmit it on this port.
    Transmit(u8),
    /// Have the kernel find the next hop on the interface with this index, and send it there.
    Resolve(u32),
    /// Give it to the host's stack as if it had just arrived on its port.
    Stack {
        ticket: u32,
    },
    /// Let it go on out of the port that the stack chose.
    Resume,
}

/// A frame that the pipeline made.
#[derive(Debug)]
pub struct Made {
    pub bytes: Vec<u8>,
    pub origin: Origin,
    pub fate: Fate,
}

/// Work for whoever may make system calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Give conntrack an entry for this flow, so that it can move to the kernel.
    Introduce(Slot),
    /// Flows that the kernel does not see are using this neighbour.
    KeepNeighbour { ifindex: u32, address: IpAddr },
    /// The same for a station behind this port of a bridge.
    KeepStation { ifindex: u32, station: Station },
}

/// What the pipeline leaves for its caller to take.
#[derive(Debug, Default)]
pub struct Output {
    pub frames: Vec<Made>,
    pub alerts: Vec<Alert>,
    pub events: Vec<Event>,
    pub requests: Vec<Request>,
    /// Fragments that were held, and whose packet never came together.
    pub fragments_given_up: u64,
}
