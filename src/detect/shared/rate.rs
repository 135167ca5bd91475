//! Counts a rule's matches against a threshold or filter.

use std::time::Duration;

use crate::detect::rule::{Action, Rate, RateKind};
use crate::model::Timestamp;

/// What becomes of one match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Stands,
    /// The action is taken, but nothing is logged.
    Silent,
    /// As if the rule had not matched.
    Void,
    Becomes(Action),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    count: u32,
    /// The end of the period in which matches add up.
    counts_until: Timestamp,
    /// The end of a rate filter's new action.
    filters_until: Timestamp,
}

impl Tally {
    /// The time after which it is as good as new.
    pub fn lasts_until(&self) -> Timestamp {
        self.counts_until.max(self.filters_until)
    }

    pub fn add(&mut self, rate: &Rate, now: Timestamp) -> Ruling {
        let after = |seconds: u32| now + Duration::from_secs(seconds.into());
        let fresh = self.counts_until == Timestamp::default();
        if let RateKind::Filter { action, .. } = rate.kind
            && !fresh
            && now <= self.filters_until
        {
            return Ruling::Becomes(action);
        }
        if fresh || now > self.counts_until && !matches!(rate.kind, RateKind::Backoff { .. }) {
            (self.count, self.counts_until) = (0, after(rate.seconds));
        }
        self.count = self.count.saturating_add(1);
        let over = self.count > rate.count;
        match rate.kind {
            RateKind::Limit | RateKind::Both if over => Ruling::Silent,
            RateKind::Both | RateKind::Threshold if self.count < rate.count => Ruling::Void,
            RateKind::Detection if !over => Ruling::Void,
            RateKind::Threshold => {
                self.count = 0;
                Ruling::Stands
            }
            RateKind::Backoff { multiplier } => {
                let mut steps = std::iter::successors(Some(rate.count), |step| step.checked_mul(multiplier));
                if steps.any(|step| step == self.count) { Ruling::Stands } else { Ruling::Silent }
            }
            RateKind::Filter { action, timeout } if over => {
                self.filters_until = after(timeout);
                Ruling::Becomes(action)
            }
            _ => Ruling::Stands,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::detect::rule::Track;

    #[test]
    fn each_kind_rules_as_documented() {
        let cases = [
            (RateKind::Limit, "AAssssAA"),
            (RateKind::Threshold, "-A-A-A-A"),
            (RateKind::Both, "-Assss-A"),
            (RateKind::Detection, "--AAAA--"),
            (RateKind::Backoff { multiplier: 2 }, "sAsAsssA"),
            (RateKind::Filter { action: Action::Drop, timeout: 4 }, "AADDDDDA"),
        ];
        for (kind, expected) in cases {
            let (rate, mut tally) =
                (Rate { kind, track: Track::Rule, count: 2, seconds: 5 }, Tally::default());
            let letter = |second| match tally.add(&rate, Timestamp::from_secs(second)) {
                Ruling::Stands => 'A',
                Ruling::Silent => 's',
                Ruling::Void => '-',
                Ruling::Becomes(_) => 'D',
            };
            assert_eq!((1..=8).map(letter).collect::<String>(), expected, "{kind:?}");
        }
    }
}
