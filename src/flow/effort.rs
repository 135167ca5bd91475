//! Meters the work that one packet causes, so that reassembly, parsers and rules can all stop in time.
//!
//! The unit is about a nanosecond of a current server core. Costs are estimates and not times, so the same
//! traffic gets the same verdicts on any machine. Outside a metered packet there is no limit.

use std::cell::Cell;

pub const UNLIMITED: i64 = i64::MAX;

thread_local! {
    static LEFT: Cell<i64> = const { Cell::new(UNLIMITED) };
}

/// Sets what may be spent from now on, and returns what was left.
#[inline]
pub fn allow(units: i64) -> i64 {
    LEFT.replace(units)
}

#[inline]
pub fn left() -> i64 {
    LEFT.get()
}

/// Once it is, work is cut short, so the packet and its flow must not count as inspected.
#[inline]
pub fn is_exhausted() -> bool {
    left() < 0
}

/// False if the allowance is now exhausted.
#[inline]
pub fn spend(units: usize) -> bool {
    LEFT.set(left() - units as i64);
    !is_exhausted()
}

/// For work that cannot be stopped once it has begun: exhausts the allowance unless it has this much left.
pub fn require(units: usize) -> bool {
    LEFT.set(if left() < units as i64 { left().min(-1) } else { left() });
    !is_exhausted()
}
