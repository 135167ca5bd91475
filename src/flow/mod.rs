//! Flow table, TCP tracking and reassembly.

pub mod tcp;
