//! Loads, attaches and pins the programs of bpf/, and owns the maps that they share with the workers.

mod link;
mod maps;
mod pins;
mod programs;

pub use link::Hook;
pub use maps::{Action, Maps};
pub use pins::Pins;
pub use programs::{Attachment, Programs};
