//! What is logged besides alerts.

use super::json::Members;
use super::{AlertSource, DropReason, FlowSummary, Path, Timestamp, Tuple};

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub time: Timestamp,
    /// With inside addresses.
    pub tuple: Tuple,
    /// Identifiers from the outermost tag in; zero where there is none.
    pub vlans: [u16; 2],
    pub flow: Option<FlowSummary>,
    pub source: AlertSource,
    pub what: Happening,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Happening {
    Drop(DropReason, PacketHead),
    FlowEnd(Ending),
    /// Its `event_type`, and further top-level fields.
    Described(&'static str, Members),
    Stored(Box<StoredFile>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredFile {
    /// Within the log folder.
    pub path: String,
    pub bytes: Vec<u8>,
    /// The top-level fields of its `fileinfo` record.
    pub facts: Members,
    /// By counting these, the sender knows how much waits for the disk.
    pub tickets: Vec<std::sync::Arc<()>>,
}

/// The start of a packet's IP header, and of its transport header if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacketHead {
    pub ip: [u8; 20],
    pub transport: Option<[u8; 20]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    /// To the second.
    pub last_seen: Timestamp,
    /// `new`, `established` or `closed`.
    pub state: &'static str,
    pub tcp_state: Option<&'static str>,
    /// `timeout`, `forced` or `shutdown`.
    pub reason: &'static str,
    pub path: Path,
    pub app_proto: Option<&'static str>,
    pub alerted: bool,
    /// Of the flow's packets and bytes, those that no worker saw. Indexed by direction.
    pub bypassed_packets: [u64; 2],
    pub bypassed_bytes: [u64; 2],
    /// The opening direction as it is outside, if it is translated.
    pub outside: Option<Tuple>,
}
