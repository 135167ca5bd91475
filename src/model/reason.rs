//! Why a worker did not deliver a packet.

use strum::{EnumCount, EnumIter, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum DropReason {
    /// A header is cut short or contradicts itself.
    Malformed,
    /// A `drop` or `reject` rule matched this packet.
    Rule,
    /// A rule dropped the packet's flow earlier.
    DroppedFlow,
    /// The policy refuses the connection.
    Policy,
    /// Its source holds too many connections, or opens them too fast.
    PolicyLimit,
    /// No packet that is routed can have this source.
    Martian,
    /// Its source lies behind another zone.
    Spoofed,
    /// The segment does not fit its TCP connection.
    InvalidSegment,
    /// The checksum is wrong, so the packet cannot be inspected.
    BadChecksum,
    /// Inspecting the packet would pass a limit on memory or work.
    InspectionLimit,
    /// Inspecting the packet ran into a fault of xskfw's own.
    InspectionFailed,
    /// The fragment contradicts the others, or they never came.
    BadFragment,
    FragmentLimit,
    FlowTableFull,
    TtlExpired,
    TooBig,
    /// The masquerading port has no address of the packet's family.
    NatNoAddress,
    NatNoPort,
    /// The subscriber has all the ports or connections that it may.
    NatLimit,
    /// It is addressed to a port of a pool that nobody holds.
    NatNoMapping,
    /// The mapping's filtering keeps its sender out.
    NatFiltered,
    /// The packet has no port or identifier to translate, or belongs to no mapping.
    NatUntranslatable,
    /// The workers fell behind, and the kernel found no room in a socket.
    ReceiveFull,
    HandOverFull,
    TransmitFull,
    /// The packet waited so long for a worker that its egress note was reused.
    StaleEgress,
    /// A zero-copy driver delivered a frame that it had not been given, or one twice.
    StrayFrame,
}

impl DropReason {
    /// Where on a packet's way this happens.
    pub fn stage(self) -> &'static str {
        match self {
            Self::Malformed | Self::BadChecksum | Self::BadFragment | Self::FragmentLimit => "decode",
            Self::DroppedFlow | Self::InvalidSegment | Self::FlowTableFull => "flow",
            Self::Policy | Self::PolicyLimit | Self::Martian | Self::Spoofed => "policy",
            Self::Rule | Self::InspectionLimit | Self::InspectionFailed => "inspect",
            Self::TtlExpired | Self::TooBig => "route",
            Self::NatNoAddress | Self::NatNoPort | Self::NatLimit => "nat",
            Self::NatNoMapping | Self::NatFiltered | Self::NatUntranslatable => "nat",
            Self::ReceiveFull
            | Self::HandOverFull
            | Self::TransmitFull
            | Self::StaleEgress
            | Self::StrayFrame => "ring",
        }
    }
}
