//! Who holds which outside address and port. All workers share it, since one mapping serves many flows.
//!
//! It keeps nothing that the flow records do not say, so a new process fills it again from them.

mod bindings;
mod listing;
mod subscribers;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ahash::HashMap;
use rand::rngs::StdRng;
use slab::Slab;
use smallvec::SmallVec;
use strum::EnumCount;

use super::busy::Bitmap;
use super::ports::ByPort;
use super::{Journal, Kind, Plan};
use crate::classify::{address_number, number_address};
use crate::config::Filtering;
use crate::model::shared::{BriefGuard, BriefLock, Hint};
use crate::model::{DropReason, Timestamp};

pub use listing::{Mapping, Usage};

/// An address, as a number, and a port.
pub type End = (u128, u16);

/// One flow's use of a mapping. A protocol without a `kind` has only its address translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    pub kind: Option<Kind>,
    pub inside: End,
    pub outside: End,
    /// Whom the subscriber called. None for a flow that was opened from outside.
    pub peer: Option<u128>,
}

/// The mapping that a packet from outside is addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inbound {
    pub inside: (IpAddr, u16),
    /// Its filtering lets the sender in.
    pub admitted: bool,
}

/// What a subscriber's next mapping will most likely be, and touch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outlook {
    /// Zero if it cannot be told.
    pub port: u16,
    subscriber: usize,
    holders: Hint,
    outside_ports: Hint,
}

impl Outlook {
    #[inline(always)]
    pub fn prefetch(&self, inside_port: u16) {
        self.holders.prefetch(size_of::<Holder>() * usize::from(self.port));
        self.outside_ports.prefetch(size_of::<u16>() * usize::from(inside_port));
    }
}

#[derive(Default)]
pub struct Mappings(BriefLock<Book>);

#[derive(Default)]
struct Book {
    /// A pool's are made when it is first used, and stay.
    publics: Slab<Public>,
    public_of: HashMap<u128, usize>,
    /// The load and number of each of a pool's addresses, by its first address.
    pools: HashMap<u128, BTreeSet<(usize, usize)>>,
    subscribers: Slab<Subscriber>,
    /// By the pool's first address or the masquerading one, and the inside address.
    subscriber_of: HashMap<(u128, u128), usize>,
    secret: Secret,
    journal: Option<Journal>,
}

struct Secret(StdRng);

impl Default for Secret {
    fn default() -> Self {
        Self(rand::make_rng())
    }
}

/// Whose an outside port is: from the top, a subscriber's number, its own port and the number of its flows.
#[derive(Clone, Copy, Default)]
struct Holder(u64);

impl Holder {
    const FLOW_BITS: u32 = 24;

    /// For one flow.
    fn new(subscriber: usize, port: u16) -> Self {
        Self(((subscriber as u64) << u16::BITS | u64::from(port)) << Self::FLOW_BITS | 1)
    }

    fn subscriber(self) -> usize {
        (self.0 >> (Self::FLOW_BITS + u16::BITS)) as usize
    }

    fn port(self) -> u16 {
        (self.0 >> Self::FLOW_BITS) as u16
    }

    fn flows(self) -> u32 {
        self.0 as u32 & ((1 << Self::FLOW_BITS) - 1)
    }
}

struct Public {
    address: u128,
    plan: Arc<Plan>,
    load: usize,
    subscribers: usize,
    ports: [ByPort<Holder>; Kind::COUNT],
    /// How many subscribers have ports in each block: one, unless the size of blocks was changed.
    blocks: HashMap<u32, u32>,
}

struct Subscriber {
    address: u128,
    /// What it is found under, with its address.
    scope: u128,
    public: usize,
    plan: Arc<Plan>,
    flows: u32,
    /// Those of its flows that have no port.
    portless: u32,
    ports: u32,
    /// The outside port for each of its own.
    outside: [ByPort<u16>; Kind::COUNT],
    /// Its port is drawn one mapping ahead, so that what depends on it can be loaded in time.
    next: Outlook,
    /// With the number of mappings in each.
    blocks: SmallVec<(u32, u32), 2>,
    /// How many flows each mapping has to each address, where the filtering asks.
    peers: HashMap<(Kind, u16, u128), u32>,
}

impl Public {
    fn scope(&self) -> u128 {
        self.plan.pool.first().copied().unwrap_or(self.address)
    }

    #[inline]
    fn ports(&mut self, kind: Kind) -> &mut ByPort<Holder> {
        &mut self.ports[kind as usize]
    }

    fn used(&self, kind: Kind) -> usize {
        self.ports[kind as usize].len()
    }
}

impl Mappings {
    #[inline(always)]
    fn book(&self) -> BriefGuard<'_, Book> {
        self.0.lock()
    }

    pub fn set_journal(&self, journal: Option<Journal>) {
        self.book().journal = journal;
    }

    pub fn hurry_journal(&self) {
        self.book().journal.iter_mut().for_each(|journal| journal.waits = false);
    }

    /// Finds or makes the mapping of a flow's inside end. `wanted.outside` counts only for masquerade, where it
    /// has the interface's address. `busy` says which ports of an address the host uses itself. `outlook` is
    /// renewed, and saves a lookup if it was this subscriber's.
    #[inline(always)]
    pub fn acquire<'a>(
        &self,
        plan: &Arc<Plan>,
        wanted: &Binding,
        busy: impl Fn(u128) -> &'a Bitmap,
        outlook: &mut Outlook,
        now: Timestamp,
    ) -> Result<End, DropReason> {
        let book = &mut *self.book();
        let own = plan.masquerades().then_some(wanted.outside.0);
        let subscriber = book.subscriber(plan, wanted.inside.0, own, outlook.subscriber)?;
        let address = book.publics[book.subscribers[subscriber].public].address;
        match book.port_for(subscriber, wanted, busy(address)) {
            Ok((port, is_new)) => {
                book.bind(subscriber, &Binding { outside: (address, port), ..*wanted }, is_new, now);
                *outlook = Outlook { subscriber, ..book.subscribers[subscriber].next };
                Ok((address, port))
            }
            Err(reason) => {
                book.settle(subscriber);
                Err(reason)
            }
        }
    }

    /// Counts one more flow of a mapping, and makes that mapping if need be. Fails if the port is another's.
    /// `plan` serves a subscriber that is not known yet.
    pub fn hold(&self, plan: &Arc<Plan>, binding: &Binding, now: Timestamp) -> bool {
        let book = &mut *self.book();
        let outside = binding.outside.0;
        let Ok(subscriber) = book.subscriber(plan, binding.inside.0, Some(outside), 0) else {
            return false;
        };
        let public = &mut book.publics[book.subscribers[subscriber].public];
        let holder = binding.kind.and_then(|kind| public.ports(kind).get(binding.outside.1).copied());
        let is_own = |holder: Holder| (holder.subscriber(), holder.port()) == (subscriber, binding.inside.1);
        let held = public.address == outside && holder.is_none_or(is_own);
        if held {
            book.bind(subscriber, binding, holder.is_none(), now);
        } else {
            book.settle(subscriber);
        }
        held
    }

    #[inline]
    pub fn release(&self, binding: &Binding, now: Timestamp) {
        self.book().unbind(binding, now);
    }

    pub fn inbound(&self, kind: Kind, outside: (IpAddr, u16), sender: IpAddr) -> Option<Inbound> {
        let book = self.book();
        let public = &book.publics[*book.public_of.get(&address_number(outside.0))?];
        let holder = public.ports[kind as usize].get(outside.1)?;
        let subscriber = &book.subscribers[holder.subscriber()];
        let admitted = match subscriber.plan.filtering {
            Filtering::EndpointIndependent => true,
            Filtering::AddressDependent => {
                subscriber.peers.contains_key(&(kind, outside.1, address_number(sender)))
            }
            Filtering::AddressAndPortDependent => false,
        };
        Some(Inbound { inside: (number_address(subscriber.address), holder.port()), admitted })
    }
}
