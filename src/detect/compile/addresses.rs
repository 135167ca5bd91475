//! Finds the rules whose address lists hold a packet's addresses.

use super::RuleId;
use crate::detect::rule::{Group, Rule, address_number};
use crate::model::Tuple;

/// By family: a wider range is not indexed, since a look-up passes over every range that starts inside it.
const WIDEST: [u128; 2] = [1 << 22, 1 << 100];
/// The leading bits of an IPv4 address that say whether a search is worth it.
const PREFIX_BITS: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span<T> {
    first: T,
    last: T,
    /// The greatest `last` up to here.
    reach: T,
    rule: RuleId,
}

struct Spans<T>(Vec<Span<T>>);

impl<T: Copy + Ord + TryFrom<u128>> Spans<T> {
    fn new(groups: &[(RuleId, &Group)], family: usize) -> Self {
        let mut spans = Vec::new();
        for &(rule, group) in groups {
            let narrow = |&(first, last)| T::try_from(first).ok().zip(T::try_from(last).ok());
            let ranges = group.families[family].spans().iter().filter_map(narrow);
            spans.extend(ranges.map(|(first, last)| Span { first, last, reach: last, rule }));
        }
        spans.sort_unstable();
        for index in 1..spans.len() {
            spans[index].reach = spans[index].reach.max(spans[index - 1].reach);
        }
        spans.shrink_to_fit();
        Self(spans)
    }

    fn holding(&self, address: T, found: &mut impl FnMut(RuleId)) {
        let started = &self.0[..self.0.partition_point(|span| span.first <= address)];
        let open = started.iter().rev().take_while(|span| span.reach >= address);
        open.filter(|span| span.last >= address).for_each(|span| found(span.rule));
    }
}

pub struct AddressIndex {
    ipv4: Spans<u32>,
    ipv6: Spans<u128>,
    prefixes: Vec<u64>,
    unindexed: Vec<RuleId>,
}

impl AddressIndex {
    pub fn new<'a>(rules: impl Iterator<Item = (RuleId, &'a Rule)>) -> Self {
        let is_narrow = |group: &&Group| {
            let mut families = group.families.iter().zip(WIDEST);
            families.all(|(ranges, widest)| ranges.spans().iter().all(|(first, last)| last - first < widest))
        };
        let (mut groups, mut unindexed) = (Vec::new(), Vec::new());
        for (id, rule) in rules {
            let sides = [&*rule.header.sources, &*rule.header.destinations].into_iter();
            match sides.filter(is_narrow).min_by_key(|group| group.families[0].count()) {
                Some(group) => groups.push((id, group)),
                None => unindexed.push(id),
            }
        }
        let ipv4 = Spans::<u32>::new(&groups, 0);
        let mut prefixes = vec![0; if ipv4.0.is_empty() { 0 } else { 1 << PREFIX_BITS >> 6 }];
        for prefix in ipv4.0.iter().flat_map(|span| prefix(span.first)..=prefix(span.last)) {
            prefixes[prefix / 64] |= 1 << (prefix % 64);
        }
        Self { ipv4, ipv6: Spans::new(&groups, 1), prefixes, unindexed }
    }

    /// Reports every rule that may match either direction, some of them twice.
    #[inline]
    pub fn find(&self, tuple: &Tuple, mut found: impl FnMut(RuleId)) {
        self.unindexed.iter().copied().for_each(&mut found);
        for address in [&tuple.src, &tuple.dst] {
            let number = address_number(address, tuple.ipv6);
            let prefix = prefix(number as u32);
            if tuple.ipv6 {
                self.ipv6.holding(number, &mut found);
            } else if self.prefixes.get(prefix / 64).is_some_and(|word| word >> (prefix % 64) & 1 != 0) {
                self.ipv4.holding(number as u32, &mut found);
            }
        }
    }
}

fn prefix(address: u32) -> usize {
    (address >> (32 - PREFIX_BITS)) as usize
}
