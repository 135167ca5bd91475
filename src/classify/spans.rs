//! Sets of numbers, kept as the sorted places where they start and stop.

use std::ops::RangeInclusive;

use crate::model::shared::{prefetch, prefetch_line};

/// Sorted numbers, with a quick answer to how many of them a value has reached.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Steps {
    /// Those that fit 32 bits, as IPv4 addresses do.
    narrow: Box<[u32]>,
    /// Where in `narrow` each of the equal stretches from its first number to its last begins.
    jumps: Box<[u32]>,
    shift: u32,
    lowest: u32,
    wide: Box<[u128]>,
}

/// About so many steps share a jump, and with it a cache line.
const STEPS_PER_JUMP: usize = 8;

impl Steps {
    pub fn new(sorted: &[u128]) -> Self {
        let narrow: Box<[u32]> = sorted.iter().map_while(|&step| step.try_into().ok()).collect();
        let wide = sorted[narrow.len()..].into();
        let (Some(&lowest), Some(&highest)) = (narrow.first(), narrow.last()) else {
            return Self { wide, ..Self::default() };
        };
        let (width, wanted) = (u64::from(highest - lowest), (narrow.len() / STEPS_PER_JUMP) as u64);
        let shift = (0..=32).find(|shift| width >> shift <= wanted).unwrap_or(32);
        let start =
            |jump: u64| narrow.partition_point(|&step| u64::from(step - lowest) < jump << shift) as u32;
        Self { jumps: (0..=(width >> shift) + 1).map(start).collect(), narrow, shift, lowest, wide }
    }

    #[inline(always)]
    fn jump(&self, value: u32) -> Option<usize> {
        Some((u64::from(value.checked_sub(self.lowest)?) >> self.shift) as usize)
    }

    /// How many steps are at most `value`.
    #[inline(always)]
    pub fn rank(&self, value: u128) -> usize {
        let Ok(value) = u32::try_from(value) else {
            return self.narrow.len() + self.wide.partition_point(|&step| step <= value);
        };
        let Some(jump) = self.jump(value) else { return 0 };
        let Some(&[start, end]) = self.jumps.get(jump..jump + 2) else { return self.narrow.len() };
        start as usize + self.narrow[start as usize..end as usize].partition_point(|&step| step <= value)
    }

    pub fn len(&self) -> usize {
        self.narrow.len() + self.wide.len()
    }

    fn get(&self, at: usize) -> Option<u128> {
        match self.narrow.get(at) {
            Some(&step) => Some(step.into()),
            None => self.wide.get(at - self.narrow.len()).copied(),
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Spans(Steps);

impl FromIterator<RangeInclusive<u128>> for Spans {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u128>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().map(RangeInclusive::into_inner).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            kept.1 = if joins { kept.1.max(next.1) } else { kept.1 };
            joins
        });
        let steps = ranges.into_iter().flat_map(|(first, last)| [Some(first), last.checked_add(1)]);
        Self(Steps::new(&steps.flatten().collect::<Vec<_>>()))
    }
}

impl Spans {
    #[inline(always)]
    pub fn contains(&self, value: u128) -> bool {
        self.0.rank(value) % 2 == 1
    }

    /// Starts the first of the two loads that looking up an IPv4 address takes, or once that is done the second.
    #[inline(always)]
    pub(super) fn prefetch(&self, value: u32, second: bool) -> Option<()> {
        let start = self.0.jumps.get(self.0.jump(value)?)?;
        if second {
            prefetch(self.0.narrow.get(*start as usize..)?.first_chunk::<{ 2 * STEPS_PER_JUMP }>()?);
        } else {
            prefetch_line(start);
        }
        Some(())
    }

    /// The number of separate ranges.
    pub fn count(&self) -> usize {
        self.0.len().div_ceil(2)
    }

    /// In rising order.
    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = RangeInclusive<u128>> {
        (0..self.count()).filter_map(|at| {
            Some(self.0.get(2 * at)?..=self.0.get(2 * at + 1).map_or(u128::MAX, |end| end - 1))
        })
    }

    /// The least number above `value` at which membership changes.
    pub(super) fn next_change(&self, value: u128) -> Option<u128> {
        self.0.get(self.0.rank(value))
    }
}
