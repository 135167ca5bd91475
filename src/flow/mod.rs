//! Flow table, TCP tracking and reassembly.

pub mod defrag;
pub mod effort;
pub mod expected;
pub mod stream;
pub mod tcp;

mod hash;
mod index;
mod record;
mod table;

pub use hash::{PAIRS, TupleHasher, pair_of};
pub use index::{FlowIndex, Found, MAX_FLOWS, Refusal, Slot};
pub use record::Translation;
pub use table::{FlowTable, Milestone};
