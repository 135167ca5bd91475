//! How much work a packet may cause.
//!
//! A flow earns an allowance with each byte on the wire. Harmless flows sometimes need more, for a body
//! that was compressed, say, so there are loans, which time repays. Two hosts can borrow only a part of
//! what the worker lends, so that one attacker leaves enough for the others.

use crate::flow::{PAIRS, pair_of};
use crate::model::{Timestamp, Tuple};

/// The most that a flow can save.
const MAX_SAVINGS: i64 = 20_000_000;
/// The longest that a loan takes to repay, in nanoseconds.
const TERM: u64 = 500_000_000;
/// One unit of work is repaid in so many nanoseconds.
const WORKER_RATE: u64 = 2;
const PAIR_RATE: u64 = 10;

/// Each debt is kept as the time at which it will have been repaid.
pub(super) struct Lender {
    worker: u64,
    pairs: Box<[u64; PAIRS]>,
    /// The latest of `pairs`.
    deepest: u64,
    /// It only moves forward, whatever a capture's times do.
    clock: u64,
    last_seen: Timestamp,
}

impl Default for Lender {
    fn default() -> Self {
        Self { worker: 0, pairs: Box::new([0; PAIRS]), deepest: 0, clock: 0, last_seen: Timestamp::default() }
    }
}

impl Lender {
    /// What can be lent for a packet.
    #[inline]
    pub fn offer(&mut self, tuple: &Tuple, now: Timestamp) -> i64 {
        self.clock += now.0.saturating_sub(std::mem::replace(&mut self.last_seen, now).0).min(TERM);
        let room = |repaid: u64| TERM - repaid.saturating_sub(self.clock);
        // While nobody owes much, the pair need not be looked up.
        let pair = if room(self.deepest) > TERM / 8 * 7 { self.deepest } else { self.pairs[pair_of(tuple)] };
        (room(pair) / PAIR_RATE).min(room(self.worker) / WORKER_RATE) as i64
    }

    /// Takes what the flow has, less what its packet cost, and returns its savings.
    #[inline]
    pub fn settle(&mut self, tuple: &Tuple, balance: i64) -> u32 {
        if balance < 0 {
            let (clock, pair) = (self.clock, pair_of(tuple));
            let later = |repaid: u64, rate: u64| {
                (repaid.max(clock) + balance.unsigned_abs() * rate).min(clock + TERM)
            };
            (self.worker, self.pairs[pair]) =
                (later(self.worker, WORKER_RATE), later(self.pairs[pair], PAIR_RATE));
            self.deepest = self.deepest.max(self.pairs[pair]);
        }
        balance.clamp(0, MAX_SAVINGS) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pair_cannot_take_what_others_need_and_time_repays() {
        let tuple =
            |host: u8| Tuple { src: std::net::IpAddr::from([10, 0, 0, host]).into(), ..Tuple::default() };
        let (mut lender, now) = (Lender::default(), Timestamp::from_secs(5));
        let full = lender.offer(&tuple(0), now);
        lender.settle(&tuple(0), -full);
        assert_eq!(lender.offer(&tuple(0).reverse(), now), 0);
        assert!((1..4).any(|host| lender.offer(&tuple(host), now) == full));
        (1..20).for_each(|host| _ = lender.settle(&tuple(host), -full));
        assert_eq!(lender.offer(&tuple(99), now), 0);
        assert_eq!(lender.offer(&tuple(0), Timestamp::from_secs(6)), full);
    }
}
