//! Meters the work that one packet causes, so that reassembly, parsers and rules can all stop in time.
//!
//! The unit is about a nanosecond of a current server core. Costs are estimates and not times, so the same
//! traffic gets the same verdicts on any machine. Outside a metered packet there is no limit.

use std::cell::Cell;

pub const UNLIMITED: i64 = i64::MAX;
/// The flag that [`require`] sets, by taking this off what is left. One sign test then covers both ways to run out.
const REFUSED: i64 = 1 << 62;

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

/// Spends `units` on `work`, which may use that many of its own even if they exhaust the allowance.
#[inline]
pub fn pay_for<T>(units: usize, work: impl FnOnce() -> T) -> T {
    let advance = units as i64 - left().min(units as i64);
    LEFT.set(left() + advance);
    let outcome = work();
    spend(units + advance as usize);
    outcome
}

pub fn exhaust() {
    LEFT.set(left().min(-1));
}

/// For work that cannot be stopped once it has begun: exhausts the allowance unless it has this much left.
pub fn require(units: usize) -> bool {
    if (0..units as i64).contains(&left()) {
        LEFT.set(left() - REFUSED);
    }
    !is_exhausted()
}

/// What is left, without the flag of [`require`]: refused work bought nothing, so nobody should pay for it.
#[inline]
pub fn unspent(left: i64) -> i64 {
    if left < -REFUSED / 2 { left + REFUSED } else { left }
}

#[test]
fn work_that_is_refused_is_not_paid_for() {
    allow(100);
    assert!(require(100) && spend(30));
    assert!(!require(100) && !require(100) && is_exhausted());
    assert_eq!(unspent(allow(100)), 70);
    assert!(!spend(130));
    assert_eq!(unspent(allow(UNLIMITED)), -30);
}

#[test]
fn work_that_is_paid_for_is_not_cut_short_before_it_has_used_that_much() {
    allow(10);
    assert_eq!(pay_for(100, || [spend(100), spend(1)]), [true, false]);
    assert_eq!(allow(1000), 10 - 201);
    assert!(pay_for(100, || spend(500)));
    assert_eq!(allow(UNLIMITED), 400);
}
