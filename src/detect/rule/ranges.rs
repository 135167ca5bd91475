//! Sets of addresses and ports.

use crate::model::Address;

/// Inclusive ranges, in order, that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ranges(Vec<(u128, u128)>);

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
        Self(spans)
    }

    pub fn spans(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub fn values(&self) -> impl Iterator<Item = u128> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    #[inline]
    pub fn contains(&self, value: u128) -> bool {
        let holds = |&(first, last): &(u128, u128)| first <= value && value <= last;
        match &self.0[..] {
            [only] => holds(only),
            spans => spans.get(spans.partition_point(|span| span.1 < value)).is_some_and(holds),
        }
    }

    /// How many values it holds, at most `u128::MAX`.
    pub fn count(&self) -> u128 {
        self.0.iter().fold(0, |sum, (first, last)| sum.saturating_add(last - first).saturating_add(1))
    }

    pub fn without(&self, holes: &Self) -> Self {
        let mut kept = Vec::new();
        for &(first, last) in &self.0 {
            let mut next = Some(first);
            let nearby = &holes.0[holes.0.partition_point(|hole| hole.1 < first)..];
            for &(hole_first, hole_last) in nearby.iter().take_while(|hole| hole.0 <= last) {
                kept.extend(next.filter(|&next| next < hole_first).map(|next| (next, hole_first - 1)));
                next = hole_last.checked_add(1);
            }
            kept.extend(next.filter(|&next| next <= last).map(|next| (next, last)));
        }
        Self(kept)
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
    #[inline]
    pub fn has_address(&self, address: &Address, ipv6: bool) -> bool {
        self.any || self.families[usize::from(ipv6)].contains(address_number(address, ipv6))
    }

    #[inline]
    pub fn has_port(&self, port: u16) -> bool {
        self.any || self.families[0].contains(port.into())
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
            }
        }
    }

    #[test]
    fn the_largest_value_can_be_removed() {
        let all = Ranges::new(vec![(0, u128::MAX)]);
        assert_eq!(all.without(&Ranges::new(vec![(5, u128::MAX)])).spans(), [(0, 4)]);
    }
}
