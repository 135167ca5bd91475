//! How many alerts a worker may log.
//!
//! A few bytes can cost a kilobyte of logs for each rule that they match. Past the rate, each rule still gets an
//! alert now and then, so that a flood of some cannot hide the others.

use crate::detect::compile::RuleId;
use crate::model::Timestamp;

/// In nanoseconds: what an alert uses up, and how much can be used ahead.
const EACH: u64 = 10_000;
const BURST: u64 = 500_000_000;
/// Between two alerts of one rule that are past the rate.
const TRICKLE: u64 = 1_000_000_000;

#[derive(Default)]
pub(super) struct Floodgate {
    used_until: u64,
    /// By rule, and empty until there is a flood.
    silent_until: Vec<u64>,
}

/// Nothing is left of a time that lies further ahead than any can be set: a capture's clock has gone back.
fn time_left(until: u64, now: Timestamp) -> u64 {
    until.checked_sub(now.0).filter(|&left| left <= 2 * TRICKLE).unwrap_or(0)
}

impl Floodgate {
    fn has_room(&self, now: Timestamp) -> bool {
        time_left(self.used_until, now) + EACH <= BURST
    }

    #[inline]
    pub fn is_open(&self, rule: RuleId, now: Timestamp) -> bool {
        self.has_room(now)
            || self.silent_until.get(rule as usize).is_none_or(|&until| time_left(until, now) == 0)
    }

    /// Counts an alert that it is open to.
    pub fn count(&mut self, rule: RuleId, now: Timestamp) {
        if self.has_room(now) {
            self.used_until = now.0.saturating_add(time_left(self.used_until, now) + EACH);
        } else {
            self.silent_until.resize(self.silent_until.len().max(rule as usize + 1), 0);
            self.silent_until[rule as usize] = now.0.saturating_add(TRICKLE);
        }
    }
}
