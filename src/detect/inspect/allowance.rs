//! How much work a packet may cause.
//!
//! A flow earns an allowance with each byte on the wire. Harmless flows sometimes need more, for a body that was
//! compressed, say, so each worker has a reserve to lend. That refills slowly, so loans never fill a worker, and a
//! trickle of bytes cannot buy much work.

use crate::flow::{PAIRS, pair_of};
use crate::model::Tuple;

/// The most that a flow can save, or pay back.
const MAX_BALANCE: i64 = 20_000_000;
/// The longest that a loan takes to repay, in ticks of the lender's clock.
const TERM: u64 = 500_000_000;
/// One unit of work is repaid in so many ticks. Two hosts can borrow only a part of what the worker lends, so that
/// one attacker leaves enough for the others.
const WORKER_RATE: u64 = 4;
const PAIR_RATE: u64 = 10;
/// The clock ticks for bytes, and slowly by itself, so that a quiet worker has something to lend too.
const TICKS_PER_BYTE: u64 = 4;
const TICKS_PER_MICROSECOND: u64 = 400;
/// Time does not count while the worker is busy. Each unit that a flow pays for itself keeps it so for this long.
const BUSY_NANOSECONDS: u64 = 4;

/// What a flow has earned and not used, or else what it has borrowed and not paid back.
#[derive(Clone, Copy, Default)]
pub(super) struct Balance(i32);

/// What one packet may spend.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub units: i64,
    /// The part of it that is lent.
    loan: i64,
    owed: i64,
}

/// Each debt is kept as the tick at which it will have been repaid.
pub(super) struct Lender {
    worker: u64,
    pairs: Box<[u64; PAIRS]>,
    /// The latest of `pairs`.
    deepest: u64,
    clock: u64,
    /// The nanoseconds to come that do not count.
    busy: u64,
}

impl Default for Lender {
    fn default() -> Self {
        Self { worker: 0, pairs: Box::new([0; PAIRS]), deepest: 0, clock: 0, busy: 0 }
    }
}

impl Lender {
    #[inline]
    pub fn pass(&mut self, nanoseconds: u64, bytes: u64) {
        let idle = nanoseconds.saturating_sub(self.busy);
        self.busy = self.busy.saturating_sub(nanoseconds).min(TERM);
        self.clock += (idle.min(4 * TERM) * TICKS_PER_MICROSECOND / 1000 + bytes * TICKS_PER_BYTE).min(TERM);
    }

    /// For a packet that has `earned` so much.
    #[inline]
    pub fn grant(&self, tuple: &Tuple, Balance(balance): Balance, earned: i64) -> Grant {
        let room = |repaid: u64| TERM - repaid.saturating_sub(self.clock);
        // While nobody owes much, the pair need not be looked up.
        let pair = if room(self.deepest) > TERM / 8 * 7 { self.deepest } else { self.pairs[pair_of(tuple)] };
        let loan = (room(pair) / PAIR_RATE).min(room(self.worker) / WORKER_RATE) as i64;
        // Time may have repaid it since.
        let owed = i64::from(-balance.min(0)).min((pair.saturating_sub(self.clock) / PAIR_RATE) as i64);
        Grant { units: i64::from(balance.max(0)) + earned + loan, loan, owed }
    }

    #[inline]
    pub fn settle(&mut self, tuple: &Tuple, grant: Grant, unspent: i64) -> Balance {
        let (own, surplus) = (grant.units - grant.loan, unspent - grant.loan);
        self.busy += (own - surplus.clamp(0, own)) as u64 * BUSY_NANOSECONDS;
        let borrowed = -surplus.min(grant.owed);
        if borrowed != 0 {
            self.enter(pair_of(tuple), borrowed);
        }
        Balance((surplus - grant.owed).clamp(-MAX_BALANCE, MAX_BALANCE) as i32)
    }

    /// What is paid back is negative.
    fn enter(&mut self, pair: usize, borrowed: i64) {
        let clock = self.clock;
        let later = |repaid: u64, rate: u64| {
            repaid.max(clock).saturating_add_signed(borrowed * rate as i64).min(clock + TERM)
        };
        (self.worker, self.pairs[pair]) =
            (later(self.worker, WORKER_RATE), later(self.pairs[pair], PAIR_RATE));
        self.deepest = self.deepest.max(self.pairs[pair]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn tuple(host: u8) -> Tuple {
        Tuple { src: std::net::IpAddr::from([10, 0, 0, host]).into(), ..Tuple::default() }
    }

    /// Spends all that a new flow is granted.
    fn drain(lender: &mut Lender, host: u8, earned: i64) -> i64 {
        let grant = lender.grant(&tuple(host), Balance::default(), earned);
        lender.settle(&tuple(host), grant, 0);
        grant.units
    }

    #[test]
    fn one_pair_cannot_take_what_others_need_and_time_repays() {
        let mut lender = Lender::default();
        let offer = |lender: &Lender, tuple| lender.grant(&tuple, Balance::default(), 0).units;
        let full = drain(&mut lender, 0, 0);
        assert_eq!(offer(&lender, tuple(0).reverse()), 0);
        assert!((1..4).any(|host| offer(&lender, tuple(host)) == full));
        (1..20).for_each(|host| _ = drain(&mut lender, host, 0));
        assert_eq!(offer(&lender, tuple(99)), 0);
        lender.pass(60 * SECOND, 0);
        assert_eq!(offer(&lender, tuple(0)), full);
    }

    #[test]
    fn a_trickle_buys_a_tenth_of_the_time_and_a_flood_only_what_its_bytes_do() {
        let mut lender = Lender::default();
        (0..20).for_each(|host| _ = drain(&mut lender, host, 0));
        let mut spend = |nanoseconds| {
            let packet = |host| {
                lender.pass(nanoseconds, 100);
                drain(&mut lender, host, 2400)
            };
            (100..200).map(packet).last().unwrap()
        };
        assert_eq!(spend(SECOND / 100), (SECOND as i64 / 100 - 4 * 2400) / 10 + 100 * (24 + 1));
        assert_eq!(spend(4 * 2400), 100 * (24 + 1));
        assert_eq!(drain(&mut lender, 200, 2400), 2400);
    }

    #[test]
    fn a_flow_pays_back_what_it_borrowed_before_it_saves() {
        const MILLION: i64 = 1_000_000;
        let (mut lender, mut balance) = (Lender::default(), Balance::default());
        let full = lender.grant(&tuple(0), balance, 0).units;
        let offers = [30, 12, 17, 19].map(|cost| {
            let grant = lender.grant(&tuple(0), balance, 20 * MILLION);
            balance = lender.settle(&tuple(0), grant, grant.units - cost * MILLION);
            lender.grant(&tuple(0), balance, 0).units - full
        });
        assert_eq!(offers, [-10, -2, 1, 2].map(|units| units * MILLION));
        assert_eq!(lender.grant(&tuple(0), Balance(-1000), 0).owed, 0);
    }
}
