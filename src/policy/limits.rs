//! How many connections one source may hold, and how fast it may open them.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ahash::HashMap;

use crate::model::{Address, Timestamp};

/// Sources that hold no connection are remembered for their rate, per rule, up to this many. Then new ones are
/// refused.
const MAX_SOURCES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rate {
    pub count: u32,
    pub period: Duration,
}

pub struct Limit {
    connections: u32,
    rate: Option<Rate>,
    sources: Mutex<Sources>,
}

#[derive(Default)]
struct Sources {
    each: HashMap<Address, Source>,
    /// The size at which idle sources are next looked for, and the earliest time.
    crowded: usize,
    not_before: Timestamp,
}

#[derive(Default)]
struct Source {
    connections: u32,
    /// When its allowance will be whole again.
    rested: Timestamp,
}

impl Rate {
    /// `N/s`, `N/min` or `N/h`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (count, unit) = text.split_once('/').unwrap_or((text, "s"));
        let seconds = match unit.trim().to_ascii_lowercase().as_str() {
            "s" | "sec" | "second" => Some(1),
            "m" | "min" | "minute" => Some(60),
            "h" | "hour" => Some(3600),
            _ => None,
        };
        match (count.trim().parse(), seconds) {
            (Ok(count @ 1..), Some(seconds)) => Ok(Self { count, period: Duration::from_secs(seconds) }),
            _ => Err(format!("`{text}` is no rate; write one such as 20/s, 100/min or 1000/h")),
        }
    }
}

impl Limit {
    pub(super) fn new(connections: Option<u32>, rate: Option<Rate>) -> Self {
        Self { connections: connections.unwrap_or(u32::MAX), rate, sources: Mutex::default() }
    }

    fn sources(&self) -> MutexGuard<'_, Sources> {
        self.sources.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a new connection, unless it is one too many.
    pub fn take(&self, address: Address, now: Timestamp) -> bool {
        let sources = &mut *self.sources();
        if sources.each.len() >= sources.crowded && now >= sources.not_before {
            sources.each.retain(|_, source| source.connections > 0 || source.rested > now);
            sources.crowded = (2 * sources.each.len()).clamp(1024, MAX_SOURCES);
            sources.not_before = now + Duration::from_secs(1);
        }
        if sources.each.len() >= MAX_SOURCES && !sources.each.contains_key(&address) {
            return false;
        }
        let source = sources.each.entry(address).or_default();
        if source.connections >= self.connections {
            return false;
        }
        if let Some(Rate { count, period }) = self.rate {
            let rested = source.rested.max(now) + period / count;
            if rested > now + period {
                return false;
            }
            source.rested = rested;
        }
        source.connections += 1;
        true
    }

    /// Counts a connection that is open already.
    pub fn hold(&self, address: Address) {
        self.sources().each.entry(address).or_default().connections += 1;
    }

    pub(super) fn forget(&self) {
        *self.sources() = Sources::default();
    }

    pub fn release(&self, address: Address) {
        if let Some(source) = self.sources().each.get_mut(&address) {
            source.connections = source.connections.saturating_sub(1);
        }
    }
}
