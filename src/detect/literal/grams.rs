//! The filter for many literals: shift-or over hashed *grams*, which are runs of two or three bytes.
//!
//! One load for each position yields 64 bits: for each of the next eight positions, the buckets that
//! cannot have a window ending there. A ten-byte window is thus tested eight times, and no load waits
//! for another.

use std::array::from_fn;

use super::BUCKETS;
use super::confirm::Sieve;
use super::pattern::{Pattern, choose_windows};

pub(super) const WIDEST: usize = 10;

/// The widths of windows. A bucket holds only one, since it is as weak as its narrowest.
const WIDTHS: [usize; 8] = [2, 3, 4, 5, 6, 7, 8, WIDEST];

pub(super) const MULTIPLIERS: [u16; 3] = [0x9e37, 0x6a4d, 0x2c6b];

/// For literals of two or three bytes.
pub(super) type Pairs = Filter<2>;
/// For literals of four bytes or more, each of which is tested at least twice.
pub(super) type Triples = Filter<3>;

#[derive(Debug)]
pub(super) struct Filter<const GRAM: usize> {
    /// Has `1 << (16 - shift)` entries.
    excluded: Box<[u64]>,
    shift: u32,
    /// Excludes the windows that would start before the haystack.
    pub initial: u64,
}

/// Makes the cases of a letter equal, but not a space and a zero, since long runs of both are common.
fn fold(byte: u8) -> u16 {
    u16::from(byte & !(byte >> 1 & 0x20))
}

fn class_of(pattern: &Pattern) -> usize {
    WIDTHS.partition_point(|&width| width <= pattern.head().len()) - 1
}

/// How many buckets each width gets: one if it is used, and the spare ones where most would pass.
fn share_buckets(counts: [usize; WIDTHS.len()], gram: usize) -> [usize; WIDTHS.len()] {
    // Text draws on about this many grams, however large the table is.
    const USUAL_GRAMS: f64 = 1000.0;
    let passing = |class: usize, buckets: usize| {
        let density = 1.0 - (-(counts[class] as f64) / buckets as f64 / USUAL_GRAMS).exp();
        buckets as f64 * density.powi((WIDTHS[class] + 1 - gram) as i32) / (1.0 - density).max(1e-9)
    };
    let mut shares = counts.map(|count| count.min(1));
    for _ in shares.iter().sum()..BUCKETS {
        let gain = |class: usize| passing(class, shares[class]) - passing(class, shares[class] + 1);
        let used = (0..WIDTHS.len()).filter(|&class| counts[class] > 0);
        if let Some(class) = used.max_by(|&a, &b| gain(a).total_cmp(&gain(b))) {
            shares[class] += 1;
        }
    }
    shares
}

impl<const GRAM: usize> Filter<GRAM> {
    pub fn new(patterns: &mut [Pattern]) -> Self {
        choose_windows(patterns, WIDEST);
        let mut counts = [0; WIDTHS.len()];
        patterns.iter().for_each(|pattern| counts[class_of(pattern)] += 1);
        let shares = share_buckets(counts, GRAM);

        // From 4 to 64 KiB: a larger one is pushed out of the cache by the flows.
        // The narrowest windows are tested least often, so they need the most room.
        let room = patterns.len() + 64 * counts[0] + 24 * counts[1] + 400 * counts[2] + 100 * counts[3];
        let bits = room.next_power_of_two().ilog2().clamp(9, 13);
        let mut filter = Self { excluded: Box::default(), shift: 16 - bits, initial: 0 };
        let (mut excluded, mut untested) = (vec![u64::MAX; 1 << bits], 0);
        let mut placed = [0; WIDTHS.len()];
        for pattern in patterns {
            let class = class_of(pattern);
            // Neighbours in sorted order share grams, so they share a bucket.
            let bucket =
                shares[..class].iter().sum::<usize>() + placed[class] * shares[class] / counts[class];
            placed[class] += 1;
            pattern.bucket = bucket as u8;
            let grams = WIDTHS[class] + 1 - GRAM;
            let bit = |back: usize| 1u64 << (8 * back + bucket);
            for (back, gram) in pattern.head().windows(GRAM).rev().take(grams).enumerate() {
                excluded[filter.index(from_fn(|at| fold(gram[at])))] &= !bit(back);
            }
            untested |= (grams..8).map(bit).sum::<u64>();
            filter.initial |= (0..grams - 1).map(bit).sum::<u64>();
        }
        filter.excluded = excluded.into_iter().map(|entry| entry & !untested).collect();
        filter
    }

    /// The table, and how far to shift a 16-bit hash right to index it.
    #[cfg(target_arch = "x86_64")]
    pub fn table(&self) -> (&[u64], u32) {
        (&self.excluded, self.shift)
    }

    fn index(&self, folded: [u16; GRAM]) -> usize {
        let terms = folded.into_iter().zip(MULTIPLIERS).map(|(byte, by)| byte.wrapping_mul(by));
        usize::from(terms.fold(0, u16::wrapping_add) >> self.shift)
    }

    pub fn scan(&self, bytes: &[u8], mut sieve: Sieve) {
        let Some((first, rest)) = bytes.split_at_checked(GRAM - 1) else { return };
        let push = |recent: u64, &byte: &u8| recent << 16 | u64::from(fold(byte));
        let (mut recent, mut state) = (first.iter().fold(0, push), self.initial);
        for (byte, end) in rest.iter().zip(GRAM..) {
            recent = push(recent, byte);
            state |= self.excluded[self.index(from_fn(|at| (recent >> (16 * (GRAM - 1 - at))) as u16))];
            sieve.take(end, (state as u8 != u8::MAX).into(), &[!state as u8]);
            state >>= 8;
        }
    }
}
