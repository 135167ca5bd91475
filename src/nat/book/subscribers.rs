//! Pairs each subscriber with an outside address, for as long as it has flows.

use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::HashMap;
use smallvec::SmallVec;
use strum::IntoEnumIterator;

use super::{Book, Outlook, Public, Subscriber};
use crate::model::DropReason;
use crate::nat::{Kind, Plan};

/// So many ports in use weigh as much as one subscriber when the least used address is chosen.
pub(super) const PORTS_PER_SUBSCRIBER: usize = 256;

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
    pub(super) fn subscriber(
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

    /// Forgets a subscriber that has no flows, and brings its address's load up to date.
    pub(super) fn settle(&mut self, number: usize) {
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
