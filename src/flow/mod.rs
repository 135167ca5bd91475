//! Flow table, TCP tracking and reassembly.
