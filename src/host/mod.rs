//! What Linux was told to do, read over netlink.

mod address;
pub mod bridge;
pub mod conntrack;
mod duty;
mod fib;
mod kernel;
pub mod labels;
pub mod link;
mod monitor;
pub mod neighbour;
mod netfilter;
mod netlink;
mod ports;
mod rules;
mod sys;

pub use duty::Duty;
pub use kernel::KernelVersion;
pub use monitor::{Changes, HostState, Monitor};
pub use netfilter::HostNat;
