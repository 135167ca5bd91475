//! What the pipeline shows to the rules, and what it gets back.

use crate::flow::tcp::Step;
use crate::model::{DropReason, FlowSummary, Timestamp};
use crate::wire::Headers;

/// How verdicts are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// Drop rules block. Otherwise they only alert, and every packet is accepted.
    pub blocking: bool,
    /// Packets come from ports, not from a capture. A drop rule that tests only addresses, ports and
    /// `flow` then drops its whole flow, and open connections are always picked up.
    pub live: bool,
}

/// One packet to judge, with inside addresses.
pub struct Subject<'a> {
    /// Writable so that a segment that contradicts earlier data can be given the first bytes.
    pub frame: &'a mut [u8],
    pub headers: &'a Headers,
    pub time: Timestamp,
    /// False if checksums are being checked and one is wrong.
    pub checksum_ok: bool,
    /// It was put together from fragments.
    pub rebuilt: bool,
    /// Absent for a fragment, and for a packet that no flow tracks.
    pub flow: Option<FlowContext>,
}

#[derive(Clone, Copy, Debug)]
pub struct FlowContext {
    pub summary: FlowSummary,
    /// Present for a TCP segment.
    pub tcp: Option<Step>,
    /// The packet is an ICMP error about the flow, not one of its own packets.
    pub related: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Judgement {
    pub packet: PacketVerdict,
    pub flow: FlowVerdict,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PacketVerdict {
    #[default]
    Accept,
    Drop(DropReason),
    /// Drop it, and answer with a reset or an ICMP error.
    Reject(Reject),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reject {
    Source,
    Destination,
    Both,
}

/// What becomes of the flow's later packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FlowVerdict {
    #[default]
    Inspect,
    /// A `pass` rule ended inspection, but not that of packets tunnelled inside.
    Pass {
        sid: u32,
    },
    /// A `bypass` rule ended inspection.
    Bypass {
        sid: u32,
    },
    /// No loaded rule can still match.
    Exhausted,
    Drop {
        sid: u32,
    },
}
