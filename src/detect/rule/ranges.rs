//! Sets of addresses and ports.

use std::array::from_fn;

use crate::model::Address;

const FEW: usize = 4;

/// Inclusive ranges, in order, that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ranges {
    spans: Vec<(u128, u128)>,
    /// The firsts and the lasts again, if they are few and small enough to be tested all at once.
    few: Option<[[u32; FEW]; 2]>,
}

impl Ranges {
    pub fn new(mut spans: Vec<(u128, u128)>) -> Self {
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        spans.shrink_to_fit();
        let fits = spans.len() <= FEW && spans.last().is_some_and(|span| span.1 <= u32::MAX.into());
        let few = fits.then(|| {
            let span = |at: usize| spans[at % spans.len()];
            [from_fn(|at| span(at).0 as u32), from_fn(|at| span(at).1 as u32)]
        });
        Self { spans, few }
    }

    pub fn spans(&self) -> &[(u128, u128)] {
        &self.spans
    }

    pub fn values(&self) -> impl Iterator<Item = u128> {
        self.spans.iter().flat_map(|&(first, last)| first..=last)
    }

    #[inline(never)]
    pub fn contains(&self, value: u128) -> bool {
        let next = self.spans.get(self.spans.partition_point(|span| span.1 < value));
        next.is_some_and(|span| span.0 <= value)
    }

    #[inline]
    fn contains_small(&self, value: u32) -> bool {
        let Some([firsts, lasts]) = &self.few else { return self.contains(value.into()) };
        (0..FEW).fold(false, |found, at| found | (firsts[at] <= value) & (value <= lasts[at]))
    }

    /// How many values it holds, at most `u128::MAX`.
    pub fn count(&self) -> u128 {
        self.spans.iter().fold(0, |sum, (first, last)| sum.saturating_add(last - first).saturating_add(1))
    }

    pub fn without(&self, holes: &Self) -> Self {
        let mut kept = Vec::new();
        for &(first, last) in &self.spans {
            let mut next = Some(first);
            let nearby = &holes.spans[holes.spans.partition_point(|hole| hole.1 < first)..];
            for &(hole_first, hole_last) in nearby.iter().take_while(|hole| hole.0 <= last) {
                kept.extend(next.filter(|&next| next < hole_first).map(|next| (next, hole_first - 1)));
                next = hole_last.checked_add(1);
            }
            kept.extend(next.filter(|&next| next <= last).map(|next| (next, last)));
        }
        Self::new(kept)
    }
}

/// One side's addresses or ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Group {
    /// IPv4 addresses, then IPv6 ones. Ports use only the first.
    pub families: [Ranges; 2],
    /// Nothing is left out.
    pub any: bool,
    /// It was written with a `!`, which changes when Suricata evaluates a header-only rule.
    pub negates: bool,
}

impl Group {
    #[inline(always)]
    pub fn has_address(&self, address: &Address, ipv6: bool) -> bool {
        self.any
            || if ipv6 {
                self.families[1].contains(address_number(address, true))
            } else {
                self.families[0].contains_small(address_number(address, false) as u32)
            }
    }

    #[inline]
    pub fn has_port(&self, port: u16) -> bool {
        self.any || self.families[0].contains_small(port.into())
    }
}

#[inline]
pub fn address_number(address: &Address, ipv6: bool) -> u128 {
    let number = u128::from_be_bytes(address.0);
    if ipv6 { number } else { number >> 96 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtraction_agrees_with_membership() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = || {
            let spans = (0..random.usize(..5)).map(|_| (random.u128(..40), random.u128(..8)));
            Ranges::new(spans.map(|(first, len)| (first, first + len)).collect())
        };
        for _ in 0..500 {
            let (all, holes) = (draw(), draw());
            let rest = all.without(&holes);
            for value in 0..50 {
                assert_eq!(rest.contains(value), all.contains(value) && !holes.contains(value));
                assert_eq!(rest.contains_small(value as u32), rest.contains(value));
            }
        }
    }

    #[test]
    fn the_largest_value_can_be_removed() {
        let all = Ranges::new(vec![(0, u128::MAX)]);
        assert_eq!(all.without(&Ranges::new(vec![(5, u128::MAX)])).spans(), [(0, 4)]);
    }
}
