//! What each rule costs, estimated by timing one try in so many.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A prime, so that it does not fall in step with a set of rules that are tried together.
const EVERY: u32 = 251;
/// A try that seems to have taken longer was most likely interrupted.
const LONGEST: Duration = Duration::from_micros(500);

/// One for each worker.
#[derive(Default)]
pub struct Sampler {
    tries: u32,
}

impl Sampler {
    /// The time, if this try is one to be timed.
    #[inline]
    pub fn start(&mut self) -> Option<Instant> {
        self.tries += 1;
        (self.tries == EVERY).then(|| {
            self.tries = 0;
            Instant::now()
        })
    }
}

/// The nanoseconds of the timed tries, by rule.
pub struct Costs(Box<[AtomicU64]>);

impl Costs {
    pub fn new(rules: usize) -> Self {
        Self((0..rules).map(|_| AtomicU64::default()).collect())
    }

    #[inline]
    pub fn charge(&self, rule: u32, started: Option<Instant>) {
        if let Some(started) = started {
            self.0[rule as usize].fetch_add(started.elapsed().min(LONGEST).as_nanos() as u64, Relaxed);
        }
    }

    pub fn estimates(&self) -> impl Iterator<Item = Duration> {
        self.0.iter().map(|nanos| Duration::from_nanos(nanos.load(Relaxed)) * EVERY)
    }
}
