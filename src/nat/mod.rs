//! Address translation: which rule applies to a connection, and who holds which outside port.

mod book;
mod busy;
mod compile;
mod journal;
mod plan;
mod ports;
mod rules;
#[cfg(test)]
mod tests;

pub use book::{Binding, End, Inbound, Mapping, Mappings, Outlook, Usage};
pub use busy::{BusyPorts, NONE_BUSY, PortSet};
pub use journal::{Entry, Event, Grant, Journal};
pub use plan::Plan;
pub use ports::Kind;
pub use rules::{Forward, Rules, Source};
