//! What is logged when a rule matches.

use std::sync::Arc;

use super::json::Members;
use super::{Direction, Timestamp, Tuple};

/// The part of a rule that logs show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    pub gid: u32,
    pub sid: u32,
    pub rev: u32,
    pub message: Box<str>,
    /// The classtype's description.
    pub category: Option<Arc<str>>,
    pub priority: u8,
    /// The text of the `metadata` keywords, joined by commas.
    pub metadata: Box<str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlertAction {
    Allowed,
    /// The rule drops, but nothing is being blocked.
    WouldBlock,
    Blocked,
}

/// A flow as it stood when a packet arrived, that packet included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowSummary {
    pub id: u64,
    pub start: Timestamp,
    /// The packet's direction.
    pub direction: Direction,
    /// Indexed by direction.
    pub packets: [u64; 2],
    pub bytes: [u64; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub struct Alert {
    pub time: Timestamp,
    pub signature: Arc<Signature>,
    pub action: AlertAction,
    /// The matching packet's, with inside addresses.
    pub tuple: Tuple,
    /// Type and code.
    pub icmp: Option<(u8, u8)>,
    /// Identifiers from the outermost tag in; zero where there is none.
    pub vlans: [u16; 2],
    pub flow: Option<FlowSummary>,
    pub app_proto: Option<&'static str>,
    /// Further top-level EVE fields, such as `http` and `tx_id`.
    pub details: Members,
    /// Further fields of EVE's `alert` object.
    pub findings: Members,
    /// Where the packet came from; the pipeline fills it in.
    pub source: AlertSource,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AlertSource {
    /// Raised when a flow ended, by no packet.
    #[default]
    FlowEnd,
    /// Index into the list of held ports.
    Port(u8),
    /// Number of the packet in its capture, from one.
    Capture(u64),
}
