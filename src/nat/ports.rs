//! The ports of one outside address and protocol, and whose they are.

use std::ops::Range;

use ahash::{HashMap, RandomState};
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, EnumString};

use super::busy::Bitmap;
use crate::model::{Tuple, protocol};

/// From so many mappings on, a plain array of all ports is smaller than it is slow to do without.
const DENSE_FROM: usize = 4096;
/// So many ports are tried at random before the rest are searched.
const DRAWS: usize = 12;
const PORTS: usize = 1 << 16;

/// The protocols whose ports are translated. Those of ICMP are the identifiers of its queries.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumCount, EnumIter, EnumString, Serialize, Deserialize,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Kind {
    Tcp,
    Udp,
    Icmp,
}

impl Kind {
    #[inline]
    pub fn of(tuple: &Tuple) -> Option<Self> {
        match tuple.protocol {
            protocol::TCP => Some(Self::Tcp),
            protocol::UDP => Some(Self::Udp),
            _ => tuple.is_icmp().then_some(Self::Icmp),
        }
    }
}

/// A subscriber's number and one of its own ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Owner {
    pub subscriber: u32,
    pub port: u16,
}

/// The owner in the high forty bits and the number of its flows in the rest. Zero is a free port.
type Slot = u64;
const FLOW_BITS: u32 = 24;

impl Owner {
    #[inline]
    fn key(self) -> u64 {
        u64::from(self.subscriber) << 16 | u64::from(self.port)
    }

    #[inline]
    fn of(slot: Slot) -> Self {
        Self { subscriber: (slot >> (FLOW_BITS + 16)) as u32, port: (slot >> FLOW_BITS) as u16 }
    }
}

enum Slots {
    Sparse(HashMap<u16, Slot>),
    Dense { slots: Box<[Slot]>, taken: Box<[u64]> },
}

impl Slots {
    #[inline]
    fn get(&self, port: u16) -> Slot {
        match self {
            Self::Sparse(slots) => slots.get(&port).copied().unwrap_or(0),
            Self::Dense { slots, .. } => slots[usize::from(port)],
        }
    }

    #[inline]
    fn set(&mut self, port: u16, slot: Slot) {
        match self {
            Self::Sparse(slots) if slot == 0 => drop(slots.remove(&port)),
            Self::Sparse(slots) => drop(slots.insert(port, slot)),
            Self::Dense { slots, taken } => {
                let (word, bit) = (&mut taken[usize::from(port / 64)], port % 64);
                *word = *word & !(1 << bit) | u64::from(slot != 0) << bit;
                slots[usize::from(port)] = slot;
            }
        }
    }

    #[inline]
    fn is_taken(&self, port: u32) -> bool {
        match self {
            Self::Sparse(slots) => slots.contains_key(&(port as u16)),
            Self::Dense { taken, .. } => taken[port as usize / 64] >> (port % 64) & 1 != 0,
        }
    }

    /// The first port in `range` that is neither taken nor busy.
    fn first_free(&self, mut range: Range<u32>, busy: &Bitmap) -> Option<u32> {
        while !range.is_empty() {
            let word = range.start as usize / 64;
            let taken = if let Self::Dense { taken, .. } = self { taken[word] } else { 0 };
            range.start = match !(taken | busy[word]) >> (range.start % 64) {
                0 => (range.start | 63) + 1,
                free if self.is_taken(range.start + free.trailing_zeros()) => {
                    range.start + free.trailing_zeros() + 1
                }
                free => return Some(range.start + free.trailing_zeros()).filter(|port| range.contains(port)),
            };
        }
        None
    }
}

pub(super) struct Ports {
    slots: Slots,
    /// Outside ports, found by their owner.
    by_owner: HashTable<u16>,
    hasher: RandomState,
}

impl Default for Ports {
    fn default() -> Self {
        Self {
            slots: Slots::Sparse(HashMap::default()),
            by_owner: HashTable::new(),
            hasher: RandomState::new(),
        }
    }
}

impl Ports {
    #[inline]
    pub fn len(&self) -> usize {
        self.by_owner.len()
    }

    #[inline]
    pub fn find(&self, owner: Owner) -> Option<u16> {
        let is_owners = |&port: &u16| Owner::of(self.slots.get(port)) == owner;
        self.by_owner.find(self.hasher.hash_one(owner.key()), is_owners).copied()
    }

    /// Whose the port is, and how many flows use it.
    #[inline]
    pub fn owner(&self, port: u16) -> Option<(Owner, u32)> {
        let slot = self.slots.get(port);
        (slot != 0).then(|| (Owner::of(slot), slot as u32 & ((1 << FLOW_BITS) - 1)))
    }

    pub fn in_use(&self) -> impl Iterator<Item = u16> {
        self.by_owner.iter().copied()
    }

    /// A port of `range` that is neither taken nor busy. `secret` picks it.
    #[inline]
    pub fn choose(&self, range: Range<u32>, secret: u64, busy: &Bitmap) -> Option<u16> {
        let mut random = fastrand::Rng::with_seed(secret);
        let is_free =
            |&port: &u32| busy[port as usize / 64] >> (port % 64) & 1 == 0 && !self.slots.is_taken(port);
        let drawn = std::iter::repeat_with(|| random.u32(range.clone())).take(DRAWS).find(is_free);
        // Searching onwards favours the ports after a taken one, so it comes last.
        let search = || {
            let start = random.u32(range.clone());
            [start..range.end, range.start..start]
                .into_iter()
                .find_map(|part| self.slots.first_free(part, busy))
        };
        drawn.or_else(search).map(|port| port as u16)
    }

    /// Gives a free port to `owner`, for one flow.
    #[inline]
    pub fn give(&mut self, port: u16, owner: Owner) {
        let Self { slots, by_owner, hasher } = self;
        if let Slots::Sparse(few) = slots
            && few.len() >= DENSE_FROM
        {
            let few = std::mem::take(few);
            *slots = Slots::Dense { slots: vec![0; PORTS].into(), taken: vec![0; PORTS / 64].into() };
            few.into_iter().for_each(|(port, slot)| slots.set(port, slot));
        }
        slots.set(port, owner.key() << FLOW_BITS | 1);
        let rehash = |&port: &u16| hasher.hash_one(slots.get(port) >> FLOW_BITS);
        by_owner.insert_unique(hasher.hash_one(owner.key()), port, rehash);
    }

    #[inline]
    pub fn add_flow(&mut self, port: u16) {
        self.slots.set(port, self.slots.get(port) + 1);
    }

    /// Returns whether that was the port's last flow, which leaves it free.
    #[inline]
    pub fn remove_flow(&mut self, port: u16) -> bool {
        let Some((owner, flows)) = self.owner(port) else { return false };
        self.slots.set(port, if flows > 1 { self.slots.get(port) - 1 } else { 0 });
        if flows == 1
            && let Ok(entry) =
                self.by_owner.find_entry(self.hasher.hash_one(owner.key()), |&found| found == port)
        {
            entry.remove();
        }
        flows == 1
    }
}
