//! Decides whether a rule's checks and conditions hold.

mod asn1;
mod bytes;
mod checks;
mod conditions;
mod memory;
mod packet;

pub use checks::{Awaited, Evaluator, Findings, Resume};
pub use conditions::Scene;
pub use memory::{Memory, Stored, Wishes, note};
pub use packet::{Packet, Protocols};
