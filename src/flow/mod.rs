//! Flow table, TCP tracking and reassembly.

pub mod stream;
pub mod tcp;
