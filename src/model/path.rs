//! The five ways that a flow's packets can take.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, FromRepr, IntoStaticStr};

/// The numbers are stored in flow records.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, FromRepr, IntoStaticStr, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum Path {
    /// A worker runs the rules on each packet.
    Inspect = 0,
    /// A worker forwards each packet without inspecting it.
    Local = 1,
    /// XDP passes each packet to the host's stack.
    Kernel = 2,
    /// The BPF programs rewrite and forward each packet.
    Offload = 3,
    /// XDP drops each packet.
    Drop = 4,
}
