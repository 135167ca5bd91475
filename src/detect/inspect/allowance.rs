//! How much work a packet may cause.
//!
//! A flow earns an allowance with each byte on the wire. Harmless flows sometimes need more, for a body that was
//! compressed, say, so there are loans. Time repays them, so that they never fill a worker. What goes beyond the
//! flow's credit must be repaid by traffic too, so that a trickle of bytes cannot buy much work.

use crate::flow::{PAIRS, pair_of};
use crate::model::Tuple;

/// The most that a flow can save, and the most credit that it can have.
const MAX_SAVINGS: i64 = 20_000_000;
/// The credit that comes with each unit that a flow earns.
const CREDIT: i64 = 2;
/// The longest that a loan takes to repay, in ticks of a ledger's clock.
const TERM: u64 = 500_000_000;
/// One unit of work is repaid in so many ticks. Two hosts can borrow only a part of what the worker lends, so that
/// one attacker leaves enough for the others.
const WORKER_RATE: u64 = 2;
const PAIR_RATE: u64 = 10;
/// The clock of traffic ticks for bytes, and slowly by itself, so that a quiet worker has something to lend too.
const TICKS_PER_BYTE: u64 = 4;
const NANOSECONDS_PER_TICK: u64 = 5;

/// What a flow has not used.
#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    savings: u32,
    credit: u32,
}

/// What one packet may spend.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub units: i64,
    /// The part of it that is lent.
    loan: i64,
    credit: i64,
}

/// Each debt is kept as the tick at which it will have been repaid.
struct Ledger {
    worker: u64,
    pairs: Box<[u64; PAIRS]>,
    /// The latest of `pairs`.
    deepest: u64,
    clock: u64,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { worker: 0, pairs: Box::new([0; PAIRS]), deepest: 0, clock: 0 }
    }
}

impl Ledger {
    #[inline]
    fn room(&self, tuple: &Tuple) -> i64 {
        let room = |repaid: u64| TERM - repaid.saturating_sub(self.clock);
        // While nobody owes much, the pair need not be looked up.
        let pair = if room(self.deepest) > TERM / 8 * 7 { self.deepest } else { self.pairs[pair_of(tuple)] };
        (room(pair) / PAIR_RATE).min(room(self.worker) / WORKER_RATE) as i64
    }

    /// Enters a balance that is negative.
    #[inline]
    fn enter(&mut self, tuple: &Tuple, balance: i64) {
        if balance < 0 {
            let (clock, pair) = (self.clock, pair_of(tuple));
            let later = |repaid: u64, rate: u64| {
                (repaid.max(clock) + balance.unsigned_abs() * rate).min(clock + TERM)
            };
            (self.worker, self.pairs[pair]) =
                (later(self.worker, WORKER_RATE), later(self.pairs[pair], PAIR_RATE));
            self.deepest = self.deepest.max(self.pairs[pair]);
        }
    }
}

#[derive(Default)]
pub(super) struct Lender {
    by_time: Ledger,
    by_traffic: Ledger,
}

impl Lender {
    #[inline]
    pub fn pass(&mut self, nanoseconds: u64, bytes: u64) {
        self.by_time.clock += nanoseconds.min(TERM);
        self.by_traffic.clock += (nanoseconds / NANOSECONDS_PER_TICK + bytes * TICKS_PER_BYTE).min(TERM);
    }

    /// For a packet that has `earned` so much.
    #[inline]
    pub fn grant(&self, tuple: &Tuple, account: Account, earned: i64) -> Grant {
        let credit = i64::from(account.credit) + CREDIT * earned;
        let loan = self.by_time.room(tuple).min(credit + self.by_traffic.room(tuple));
        Grant { units: i64::from(account.savings) + earned + loan, loan, credit }
    }

    #[inline]
    pub fn settle(&mut self, tuple: &Tuple, grant: Grant, unspent: i64) -> Account {
        let balance = unspent - grant.loan;
        let credit = grant.credit + balance.min(0);
        self.by_time.enter(tuple, balance);
        self.by_traffic.enter(tuple, credit);
        let [savings, credit] = [balance, credit].map(|units| units.clamp(0, MAX_SAVINGS) as u32);
        Account { savings, credit }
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
        let grant = lender.grant(&tuple(host), Account::default(), earned);
        lender.settle(&tuple(host), grant, 0);
        grant.units
    }

    #[test]
    fn one_pair_cannot_take_what_others_need_and_time_repays() {
        let mut lender = Lender::default();
        let offer = |lender: &Lender, tuple| lender.grant(&tuple, Account::default(), 0).units;
        let full = drain(&mut lender, 0, 0);
        assert_eq!(offer(&lender, tuple(0).reverse()), 0);
        assert!((1..4).any(|host| offer(&lender, tuple(host)) == full));
        (1..20).for_each(|host| _ = drain(&mut lender, host, 0));
        assert_eq!(offer(&lender, tuple(99)), 0);
        lender.pass(60 * SECOND, 0);
        assert_eq!(offer(&lender, tuple(0)), full);
    }

    #[test]
    fn a_trickle_buys_a_tenth_of_the_time_and_leaves_others_their_credit() {
        let mut lender = Lender::default();
        (0..20).for_each(|host| _ = drain(&mut lender, host, 0));
        let spend = |host| {
            lender.pass(SECOND / 100, 100);
            drain(&mut lender, host, 800)
        };
        assert_eq!((100..200).map(spend).sum::<i64>(), SECOND as i64 / 10 + 100 * 100 * (8 + 16 + 2));
        assert_eq!(drain(&mut lender, 200, 800), 3 * 800);
    }

    #[test]
    fn credit_is_not_honoured_faster_than_time_repays() {
        let mut lender = Lender::default();
        (0..200).for_each(|host| _ = drain(&mut lender, host, 800));
        lender.pass(100, 100);
        assert_eq!(drain(&mut lender, 200, 800), 800 + 50);
    }
}
