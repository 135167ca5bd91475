//! State that all workers share.

mod cost;
mod dataset;
mod expiring;
mod rate;
mod reputation;
mod tag;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use cost::{Costs, Sampler};
pub use dataset::{Dataset, DatasetKind, Entries, Entry};
use expiring::Expiring;
pub use rate::{Ruling, Tally};
pub use reputation::Reputations;
use strum::{EnumCount, EnumIter, IntoEnumIterator, IntoStaticStr};
pub use tag::Tag;

use super::rule::{BitScope, Name, Track};
use crate::model::{Address, Tuple};

/// A limit that inspection can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Overrun {
    RuleWork,
    FlowWork,
    StreamMemory,
    StreamDepth,
    Parser,
    AlertsPerPacket,
    AlertRate,
    Thresholds,
    Xbits,
    Tags,
    Store,
    Dataset,
}

/// The hosts that a threshold or an xbit belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hosts {
    addresses: [Option<Address>; 2],
    ipv6: bool,
}

impl Hosts {
    pub fn tracked(track: Track, tuple: &Tuple) -> Self {
        let addresses = match track {
            Track::Source => [Some(tuple.src), None],
            Track::Destination => [Some(tuple.dst), None],
            Track::Pair => [Some(tuple.src.min(tuple.dst)), Some(tuple.src.max(tuple.dst))],
            Track::Rule | Track::Flow => return Self::default(),
        };
        Self { addresses, ipv6: tuple.ipv6 }
    }

    /// `None` for a bit that belongs to a transaction.
    pub fn holding(scope: BitScope, tuple: &Tuple) -> Option<Self> {
        let track = match scope {
            BitScope::Source => Track::Source,
            BitScope::Destination => Track::Destination,
            BitScope::Pair => Track::Pair,
            BitScope::Transaction => return None,
        };
        Some(Self::tracked(track, tuple))
    }
}

#[derive(Default)]
pub struct Shared {
    /// By rule, the limit's place in it, and hosts.
    pub tallies: Expiring<(u32, u8, Hosts), Tally>,
    pub xbits: Expiring<(Name, Hosts), ()>,
    pub tags: Expiring<Hosts, Tag>,
    pub store_ticket: std::sync::Arc<()>,
    overruns: [AtomicU64; Overrun::COUNT],
}

impl Shared {
    #[cold]
    pub fn count(&self, overrun: Overrun, times: u64) {
        self.overruns[overrun as usize].fetch_add(times, Relaxed);
    }

    pub fn overruns(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Overrun::iter().map(|overrun| (overrun.into(), self.overruns[overrun as usize].load(Relaxed)))
    }
}
