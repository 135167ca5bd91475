//! What traffic has taken and must give back. Once every flow has ended, all of it is zero.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Firewall;
use crate::model::shared::SharedU64;
use crate::pipeline::Holdings;

/// One worker's, as of its latest tick.
#[derive(Default)]
pub struct Gauges {
    /// Signed, since one worker may give back what another took.
    frames: SharedU64,
    slots: SharedU64,
    fragment_bytes: SharedU64,
    pub(super) flows_evicted: SharedU64,
}

impl Gauges {
    pub(super) fn set(&self, holdings: Holdings, frames: isize) {
        self.frames.set(frames as u64);
        self.slots.set(holdings.slots as u64);
        self.fragment_bytes.set(holdings.fragment_bytes as u64);
        self.flows_evicted.set(holdings.flows_evicted);
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Held {
    /// Of the UMEM. The workers count at different moments, so this is exact only while no packet moves.
    pub frames: i64,
    /// Of the flow table.
    pub slots: u64,
    /// Only in an audit, since it takes a walk over the whole index.
    pub index_entries: Option<usize>,
    /// Nothing while a worker hangs, since it may do so with the mappings locked.
    pub nat_ports: Option<usize>,
    pub stream_bytes: usize,
    pub fragment_bytes: u64,
}

impl Held {
    pub(super) fn of(Firewall { crew, maps, network, in_force, .. }: &Firewall) -> Self {
        let ports =
            || network.load().mappings.usage().iter().map(|each| each.tcp + each.udp + each.icmp).sum();
        Self {
            frames: crew.tallies.iter().map(|tally| tally.held.frames.get() as i64).sum(),
            slots: crew.total(|tally| &tally.held.slots),
            index_entries: None,
            nat_ports: maps.is_alive().then(ports),
            stream_bytes: in_force.load().rules.stream_memory(),
            fragment_bytes: crew.total(|tally| &tally.held.fragment_bytes),
        }
    }
}

impl fmt::Display for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [streams, fragments] =
            [self.stream_bytes as u64, self.fragment_bytes].map(|bytes| bytes.div_ceil(1024));
        write!(f, "Held: {streams} KiB of streams, {fragments} KiB of fragments")?;
        self.nat_ports.iter().try_for_each(|ports| write!(f, ", {ports} NAT ports"))?;
        if let Some(entries) = self.index_entries {
            write!(f, ", {} frames, {} flow slots, {entries} index entries", self.frames, self.slots)?;
        }
        write!(f, ".")
    }
}
