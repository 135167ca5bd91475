//! The memory cap that all streams and parsers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::flow::hash::{PAIRS, pair_of};
use crate::model::Tuple;

/// Charges move in steps of this size, so that few packets touch the shared counter.
const STEP: usize = 1024;

/// The last quarter of the budget is rationed, or the last eighth for a holder of no more than this.
const MODEST: usize = 64 << 10;
/// The ration of two hosts is what is still free, divided by this. So no two can leave the others nothing.
const RATIONS: usize = 32;

#[derive(Debug)]
pub struct Budget {
    cap: usize,
    used: AtomicUsize,
    /// What each pair of hosts holds of the rationed part.
    pairs: [AtomicUsize; PAIRS],
}

impl Budget {
    pub fn new(cap: usize) -> Arc<Self> {
        Arc::new(Self { cap, used: AtomicUsize::new(0), pairs: [const { AtomicUsize::new(0) }; PAIRS] })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Whether only the last quarter is left.
    pub fn is_short(&self) -> bool {
        self.used() > self.cap - self.cap / 4
    }
}

/// One holder's share of a budget, returned when it is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    budget: Option<Arc<Budget>>,
    bytes: usize,
    /// How much of it counts towards the ration of `pair`.
    rationed: usize,
    pair: usize,
}

impl Charge {
    /// An empty one, for the tuple's two hosts.
    #[inline]
    pub fn between(tuple: &Tuple) -> Self {
        Self { budget: None, bytes: 0, rationed: 0, pair: pair_of(tuple) }
    }

    /// An empty one for the same hosts.
    #[inline]
    pub fn sibling(&self) -> Self {
        Self { budget: None, bytes: 0, rationed: 0, pair: self.pair }
    }

    /// Sets the share. False, with nothing changed, if that would pass the cap or the ration.
    #[inline]
    #[must_use]
    pub fn set(&mut self, budget: &Arc<Budget>, bytes: usize) -> bool {
        let bytes = bytes.next_multiple_of(STEP);
        if bytes < self.bytes {
            self.lower(bytes);
        }
        bytes == self.bytes || self.raise(budget, bytes)
    }

    pub fn lower(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes.next_multiple_of(STEP));
        if let Some(budget) = self.budget.as_ref().filter(|_| freed > 0) {
            budget.used.fetch_sub(freed, Relaxed);
            self.bytes -= freed;
            if self.rationed > 0 {
                let returned = freed.min(self.rationed);
                budget.pairs[self.pair].fetch_sub(returned, Relaxed);
                self.rationed -= returned;
            }
        }
    }

    fn raise(&mut self, budget: &Arc<Budget>, bytes: usize) -> bool {
        let budget = self.budget.get_or_insert_with(|| budget.clone());
        let (former, more) = (self.bytes, bytes - self.bytes);
        let free = budget.cap.saturating_sub(budget.used.fetch_add(more, Relaxed) + more);
        self.bytes = bytes;
        if free < budget.cap / if bytes > MODEST { 4 } else { 8 } {
            self.rationed += more;
            if budget.pairs[self.pair].fetch_add(more, Relaxed) + more > free / RATIONS {
                self.lower(former);
            }
        }
        self.bytes == bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.lower(0);
    }
}

#[test]
fn rations_keep_the_cap_and_come_back() {
    let budget = Budget::new(16 << 20);
    let take = |pair| {
        let mut charge = Charge { budget: None, bytes: 0, rationed: 0, pair };
        charge.set(&budget, 8 << 10).then_some(charge)
    };
    let fill = |pair| Vec::from_iter(std::iter::from_fn(|| take(pair)));
    let held: Vec<_> = (0..200).map(fill).collect();
    assert!(held[..50].iter().all(|charges| !charges.is_empty()) && budget.used() <= budget.cap);
    drop(held);
    assert_eq!(budget.used() + budget.pairs.iter().map(|pair| pair.load(Relaxed)).sum::<usize>(), 0);
}
