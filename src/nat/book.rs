//! Who holds which outside address and port. All workers share it, since one mapping serves many flows.
//!
//! It keeps nothing that the flow records do not say, so a new process fills it again from them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ahash::HashMap;
use rand::rngs::StdRng;
use serde::{Deserialize, Serialize};
use slab::Slab;
use smallvec::SmallVec;
use strum::{EnumCount, IntoEnumIterator};

use super::busy::Bitmap;
use super::ports::{ByPort, draw};
use super::{Entry, Event, Journal, Kind, Plan};
use crate::classify::{address_number, number_address};
use crate::config::Filtering;
use crate::model::shared::{BriefGuard, BriefLock, Hint};
use crate::model::{DropReason, Timestamp};

/// So many ports in use weigh as much as one subscriber when the least used address is chosen.
const PORTS_PER_SUBSCRIBER: usize = 256;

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

#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    pub outside_ip: IpAddr,
    pub subscribers: usize,
    pub tcp: usize,
    pub udp: usize,
    pub icmp: usize,
    /// How many each protocol can have.
    pub ports: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mapping {
    pub proto: Kind,
    pub inside_ip: IpAddr,
    pub inside_port: u16,
    pub outside_ip: IpAddr,
    pub outside_port: u16,
    pub flows: u32,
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
    blocks: SmallVec<[(u32, u32); 2]>,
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

    /// Each address that has subscribers, in order.
    pub fn usage(&self) -> Vec<Usage> {
        let describe = |(_, public): (usize, &Public)| Usage {
            outside_ip: number_address(public.address),
            subscribers: public.subscribers,
            tcp: public.used(Kind::Tcp),
            udp: public.used(Kind::Udp),
            icmp: public.used(Kind::Icmp),
            ports: public.plan.ports.len(),
        };
        let mut usage: Vec<_> =
            self.book().publics.iter().map(describe).filter(|each| each.subscribers > 0).collect();
        usage.sort_unstable_by_key(|each| each.outside_ip);
        usage
    }

    /// The mappings of one address. The workers are let in between every few.
    pub fn list(&self, outside_ip: IpAddr) -> impl Iterator<Item = Mapping> {
        const LOT: usize = 256;
        let address = address_number(outside_ip);
        let with_ports = move |book: &Book, kind: Kind| {
            let ports = &book.publics[*book.public_of.get(&address)?].ports;
            Some(ports[kind as usize].items().map(|(port, _)| port).collect::<Vec<_>>())
        };
        Kind::iter().flat_map(move |proto| {
            let mut in_use = with_ports(&self.book(), proto).unwrap_or_default();
            in_use.sort_unstable();
            let describe = |lot: &[u16]| {
                let book = self.book();
                let describe = |&outside_port: &u16| {
                    let ports = &book.publics[*book.public_of.get(&address)?].ports;
                    let holder = ports[proto as usize].get(outside_port)?;
                    let inside_ip = number_address(book.subscribers[holder.subscriber()].address);
                    Some(Mapping {
                        proto,
                        inside_ip,
                        inside_port: holder.port(),
                        outside_ip,
                        outside_port,
                        flows: holder.flows(),
                    })
                };
                lot.iter().filter_map(describe).collect::<Vec<_>>()
            };
            in_use.chunks(LOT).flat_map(describe).collect::<Vec<_>>()
        })
    }
}

impl Book {
    fn public(&mut self, address: u128, plan: &Arc<Plan>) -> usize {
        let Self { publics, public_of, .. } = self;
        let blank = || Public {
            address,
            plan: plan.clone(),
            load: 0,
            subscribers: 0,
            ports: Default::default(),
            blocks: HashMap::default(),
        };
        *public_of.entry(address).or_insert_with(|| publics.insert(blank()))
    }

    /// Finds a subscriber, or pairs a new one with `outside` or else with an address of the pool.
    #[inline(always)]
    fn subscriber(
        &mut self,
        plan: &Arc<Plan>,
        inside: u128,
        outside: Option<u128>,
        guess: usize,
    ) -> Result<usize, DropReason> {
        let scope = plan.pool.first().copied().or(outside).ok_or(DropReason::NatNoAddress)?;
        match self.subscribers.get(guess) {
            Some(known) if known.scope == scope && known.address == inside => Ok(guess),
            _ => self.find_or_enrol(plan, scope, inside, outside),
        }
    }

    fn find_or_enrol(
        &mut self,
        plan: &Arc<Plan>,
        scope: u128,
        inside: u128,
        outside: Option<u128>,
    ) -> Result<usize, DropReason> {
        if let Some(&subscriber) = self.subscriber_of.get(&(scope, inside)) {
            return Ok(subscriber);
        }
        if !plan.masquerades() && !self.pools.contains_key(&scope) {
            let mut loads = BTreeSet::new();
            for &address in &plan.pool {
                // Masquerade may have come to this address first.
                let at = self.public(address, plan);
                self.publics[at].plan = plan.clone();
                loads.insert((self.publics[at].load, at));
            }
            self.pools.insert(scope, loads);
        }
        let public = match outside.or_else(|| Some(plan.seat(inside)?.0)) {
            Some(address) => self.public(address, plan),
            None => self.pools[&scope].first().ok_or(DropReason::NatNoAddress)?.1,
        };
        self.publics[public].subscribers += 1;
        let (plan, blocks, peers) = (plan.clone(), SmallVec::new(), HashMap::default());
        let subscriber = self.subscribers.insert(Subscriber {
            address: inside,
            scope,
            public,
            plan,
            flows: 0,
            portless: 0,
            ports: 0,
            outside: Default::default(),
            next: Outlook::default(),
            blocks,
            peers,
        });
        self.subscriber_of.insert((scope, inside), subscriber);
        Ok(subscriber)
    }

    /// The outside port, and whether it is still to be given.
    #[inline(always)]
    fn port_for(
        &mut self,
        number: usize,
        wanted: &Binding,
        busy: &Bitmap,
    ) -> Result<(u16, bool), DropReason> {
        let (subscriber, secret) = (&mut self.subscribers[number], &mut self.secret.0);
        let (plan, public) = (&subscriber.plan, &mut self.publics[subscriber.public]);
        if subscriber.flows >= plan.max_connections {
            return Err(DropReason::NatLimit);
        }
        let Some(kind) = wanted.kind else { return Ok((wanted.inside.1, false)) };
        if let Some(&port) = subscriber.outside[kind as usize].get(wanted.inside.1) {
            return Ok((port, false));
        }
        if subscriber.ports >= plan.max_ports {
            return Err(DropReason::NatLimit);
        }
        let ports = &public.ports[kind as usize];
        let port = match (plan.block, plan.seat(subscriber.address)) {
            (None, _) => {
                let port = match subscriber.next.port {
                    drawn @ 1.. if ports.is_free(drawn, busy) => drawn,
                    _ => ports.choose(plan.ports.clone(), secret, busy).ok_or(DropReason::NatNoPort)?,
                };
                subscriber.next = Outlook {
                    port: ports.choose(plan.ports.clone(), secret, busy).unwrap_or(0),
                    subscriber: number,
                    holders: ports.hint(),
                    outside_ports: subscriber.outside[kind as usize].hint(),
                };
                Some(port)
            }
            (_, Some((_, block))) => ports.choose(plan.block_ports(block), secret, busy),
            (_, None) => {
                let count = plan.blocks_per_address();
                let start = draw(&(0..count), secret);
                let vacant = (0..count).map(|step| (start + step) % count);
                let own = subscriber.blocks.iter().map(|&(block, _)| block);
                own.chain(vacant.filter(|block| !public.blocks.contains_key(block)))
                    .find_map(|block| ports.choose(plan.block_ports(block), secret, busy))
            }
        };
        Ok((port.ok_or(DropReason::NatNoPort)?, true))
    }

    #[inline(always)]
    fn bind(&mut self, number: usize, binding: &Binding, is_new: bool, now: Timestamp) {
        let subscriber = &mut self.subscribers[number];
        let mut moves_load = subscriber.flows == 0;
        subscriber.flows += 1;
        subscriber.portless += u32::from(binding.kind.is_none());
        if let Some(kind) = binding.kind {
            let (ports, port) = (self.publics[subscriber.public].ports(kind), binding.outside.1);
            if let (Filtering::AddressDependent, Some(peer)) = (subscriber.plan.filtering, binding.peer) {
                *subscriber.peers.entry((kind, port, peer)).or_default() += 1;
            }
            if is_new {
                ports.insert(port, Holder::new(number, binding.inside.1));
                subscriber.outside[kind as usize].insert(binding.inside.1, port);
                subscriber.ports += 1;
                moves_load |= ports.len().is_multiple_of(PORTS_PER_SUBSCRIBER);
                self.note(number, binding, Event::Map, now);
            } else if let Some(holder) = ports.get_mut(port) {
                holder.0 += 1;
            }
        }
        if moves_load {
            self.settle(number);
        }
    }

    #[inline]
    fn unbind(&mut self, binding: &Binding, now: Timestamp) -> Option<()> {
        let at = *self.public_of.get(&binding.outside.0)?;
        let public = &mut self.publics[at];
        let number = match binding.kind {
            Some(kind) => public.ports(kind).get(binding.outside.1)?.subscriber(),
            None => {
                let keys = [public.scope(), public.address].map(|scope| (scope, binding.inside.0));
                let mut known = keys.iter().filter_map(|key| self.subscriber_of.get(key).copied());
                known.find(|&number| {
                    self.subscribers[number].public == at && self.subscribers[number].portless > 0
                })?
            }
        };
        let (subscriber, port) = (&mut self.subscribers[number], binding.outside.1);
        subscriber.flows -= 1;
        subscriber.portless -= u32::from(binding.kind.is_none());
        if let Some(kind) = binding.kind {
            if let Some(key) = binding.peer.map(|peer| (kind, port, peer)) {
                count_down(&mut subscriber.peers, key);
            }
            let holder = public.ports(kind).get_mut(port)?;
            holder.0 -= 1;
            if holder.flows() == 0 {
                let (own, own_port) = (&mut subscriber.outside[kind as usize], holder.port());
                if own.get(own_port) == Some(&port) {
                    own.remove(own_port);
                }
                public.ports(kind).remove(port);
                subscriber.ports -= 1;
                self.note(number, binding, Event::Unmap, now);
            }
        }
        self.settle(number);
        Some(())
    }

    /// Keeps the blocks and the journal in step with a mapping that was just made or ended.
    #[inline(always)]
    fn note(&mut self, number: usize, binding: &Binding, event: Event, now: Timestamp) {
        let plan = &self.subscribers[number].plan;
        if plan.logs || plan.block.is_some() {
            self.note_fully(number, binding, event, now);
        }
    }

    fn note_fully(&mut self, number: usize, binding: &Binding, event: Event, now: Timestamp) {
        let Subscriber { plan, blocks, public, .. } = &mut self.subscribers[number];
        let ((inside_ip, inside_port), (outside_ip, port)) = (binding.inside, binding.outside);
        let mut entry = Entry {
            event,
            proto: binding.kind,
            inside_ip: number_address(inside_ip),
            inside_port: Some(inside_port),
            outside_ip: number_address(outside_ip),
            outside_ports: [port; 2],
        };
        if let Some(block) = plan.block_of(port) {
            let holders = &mut self.publics[*public].blocks;
            match (event, blocks.iter().position(|&(held, _)| held == block)) {
                (Event::Map, Some(at)) => return blocks[at].1 += 1,
                (Event::Unmap, Some(at)) if blocks[at].1 > 1 => return blocks[at].1 -= 1,
                (Event::Map, None) => {
                    blocks.push((block, 1));
                    *holders.entry(block).or_default() += 1;
                }
                (Event::Unmap, _) => {
                    blocks.retain(|(held, _)| *held != block);
                    count_down(holders, block);
                }
            }
            let ports = plan.block_ports(block);
            let outside_ports = [ports.start as u16, (ports.end - 1) as u16];
            entry = Entry { proto: None, inside_port: None, outside_ports, ..entry };
        }
        if let Some(journal) = self.journal.as_mut().filter(|_| plan.logs) {
            journal.note(now, entry);
        }
    }

    /// Forgets a subscriber that has no flows, and brings its address's load up to date.
    fn settle(&mut self, number: usize) {
        let &Subscriber { public: at, flows, address, scope, .. } = &self.subscribers[number];
        let public = &mut self.publics[at];
        if flows == 0 {
            self.subscribers.remove(number);
            self.subscriber_of.remove(&(scope, address));
            public.subscribers -= 1;
        }
        let load = public.subscribers
            + Kind::iter().map(|kind| public.used(kind) / PORTS_PER_SUBSCRIBER).sum::<usize>();
        if load != public.load
            && let Some(loads) = self.pools.get_mut(&public.scope())
        {
            loads.remove(&(public.load, at));
            loads.insert((load, at));
        }
        public.load = load;
    }
}

fn count_down<K: std::hash::Hash + Eq>(counts: &mut HashMap<K, u32>, key: K) {
    match counts.get_mut(&key) {
        Some(count @ 2..) => *count -= 1,
        Some(_) => drop(counts.remove(&key)),
        None => {}
    }
}
