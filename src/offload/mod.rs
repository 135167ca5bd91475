//! Loads, attaches and pins the programs of bpf/, and owns the maps that they share with the workers.

mod link;
mod maps;
mod pins;
mod programs;
mod tap;

pub use link::{Hook, Link as BpfLink};
pub use maps::{Action, Maps, monotonic};
pub use pins::Pins;
pub use programs::{Attachment, Programs};
pub use tap::{CopyRing, Tapping};
