//! The memory cap that all streams and parsers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Charges move in steps of this size, so that few packets touch the shared counter.
const STEP: usize = 1024;

/// A holder of more than this leaves the last quarter of the budget to smaller ones.
const MODEST: usize = 64 << 10;

#[derive(Debug)]
pub struct Budget {
    cap: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(cap: usize) -> Arc<Self> {
        Arc::new(Self { cap, used: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// The other half is not for bytes that one end alone can pile up: those out of order, or never answered.
    pub fn is_half_used(&self) -> bool {
        self.used() > self.cap / 2
    }
}

/// One holder's share of a budget, returned when it is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    budget: Option<Arc<Budget>>,
    bytes: usize,
}

impl Charge {
    /// Sets the share. False, with nothing changed, if that would pass the cap.
    #[inline]
    #[must_use]
    pub fn set(&mut self, budget: &Arc<Budget>, bytes: usize) -> bool {
        let bytes = bytes.next_multiple_of(STEP);
        bytes == self.bytes || self.change(budget, bytes)
    }

    pub fn lower(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes.next_multiple_of(STEP));
        if let Some(budget) = self.budget.as_ref().filter(|_| freed > 0) {
            budget.used.fetch_sub(freed, Relaxed);
            self.bytes -= freed;
        }
    }

    fn change(&mut self, budget: &Arc<Budget>, bytes: usize) -> bool {
        let budget = self.budget.get_or_insert_with(|| budget.clone());
        let cap = if bytes > MODEST { budget.cap - budget.cap / 4 } else { budget.cap };
        let moved =
            |used: usize| Some(used - self.bytes + bytes).filter(|&total| total <= cap || total < used);
        let allowed = budget.used.fetch_update(Relaxed, Relaxed, moved).is_ok();
        if allowed {
            self.bytes = bytes;
        }
        allowed
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(budget) = &self.budget {
            budget.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}
