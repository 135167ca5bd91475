//! How many alerts a worker may log.
//!
//! A few bytes can cost a kilobyte of logs for each rule that they match. Past the rate, each rule still gets an
//! alert now and then, so that a flood of some cannot hide the others.

use crate::detect::compile::RuleId;

/// How many can be logged at once.
const BURST: u64 = 20_000;
/// An alert is made up for in so many nanoseconds.
const EACH: u64 = 10_000;
/// It must also be made up for by so many bytes of traffic, or by so many nanoseconds.
const BYTES_EACH: u64 = 4000;
const QUIETLY_EACH: u64 = 1_000_000;
/// Between two alerts of one rule that are past the rate.
const TRICKLE: u64 = 1_000_000_000;

#[derive(Default)]
pub(super) struct Floodgate {
    /// What time has yet to make up for, and what traffic has, both in nanoseconds.
    owed: [u64; 2],
    clock: u64,
    /// By rule, and empty until there is a flood.
    silent_until: Vec<u64>,
}

impl Floodgate {
    #[inline]
    pub fn pass(&mut self, nanoseconds: u64, bytes: u64) {
        let by_traffic = nanoseconds.saturating_add(bytes * (QUIETLY_EACH / BYTES_EACH));
        self.owed = [self.owed[0].saturating_sub(nanoseconds), self.owed[1].saturating_sub(by_traffic)];
        self.clock += nanoseconds.min(TRICKLE);
    }

    fn has_room(&self) -> bool {
        self.owed[0] < BURST * EACH && self.owed[1] < BURST * QUIETLY_EACH
    }

    #[inline]
    pub fn is_open(&self, rule: RuleId) -> bool {
        self.has_room() || self.silent_until.get(rule as usize).is_none_or(|&until| until <= self.clock)
    }

    /// Counts an alert that it is open to.
    pub fn count(&mut self, rule: RuleId) {
        if self.has_room() {
            self.owed = [self.owed[0] + EACH, self.owed[1] + QUIETLY_EACH];
        } else {
            self.silent_until.resize(self.silent_until.len().max(rule as usize + 1), 0);
            self.silent_until[rule as usize] = self.clock + TRICKLE;
        }
    }
}

#[test]
fn a_lasting_flood_is_held_to_the_traffic_that_brings_it() {
    let logged_in_a_second = |packets: u64, bytes| {
        let mut gate = Floodgate::default();
        let mut second = || {
            (0..packets)
                .filter(|_| {
                    gate.pass(1_000_000_000 / packets, bytes);
                    gate.is_open(0).then(|| gate.count(0)).is_some()
                })
                .count()
        };
        (0..10).map(|_| second()).last().unwrap()
    };
    assert_eq!(logged_in_a_second(50_000, 4000), 50_000);
    assert_eq!(logged_in_a_second(50_000, 800), 10_000 + 1000 + 1);
    assert_eq!(logged_in_a_second(200_000, 4000), 100_000 + 1);
}
