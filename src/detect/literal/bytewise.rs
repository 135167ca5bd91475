//! The filter for few literals: each of a window's four bytes is looked up alone, which a vector
//! shuffle does for 32 or 64 positions at once.

use std::ops::RangeInclusive;

use super::BUCKETS;
use super::confirm::Sieve;
use super::pattern::{Pattern, choose_windows};

pub(super) const WIDTH: usize = 4;

/// At `[back][byte]` are the buckets that admit `byte` that far before a window's last.
#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct Allowed(pub [[u8; 256]; WIDTH]);

#[derive(Debug)]
pub(super) struct Filter {
    pub allowed: Box<Allowed>,
    /// The same for a byte's low and high nibble apart, for shuffles that reach only 16 entries.
    pub by_nibble: [[[u8; 16]; 2]; WIDTH],
    pub longest: usize,
}

/// The low and the high nibbles that a bucket admits at each place, as bit sets.
#[derive(Clone, Copy, Default)]
struct Nibbles([[u16; 2]; WIDTH]);

impl Nibbles {
    fn of(pattern: &Pattern) -> Self {
        let nibbles =
            |back| admitted(pattern, back).fold([0; 2], |[l, h], b| [l | 1 << (b & 15), h | 1 << (b >> 4)]);
        Self(std::array::from_fn(nibbles))
    }

    fn with(self, other: Self) -> Self {
        Self(std::array::from_fn(|back| [0, 1].map(|half| self.0[back][half] | other.0[back][half])))
    }

    /// How many of all possible windows pass.
    fn volume(self) -> u64 {
        self.0.as_flattened().iter().map(|set| u64::from(set.count_ones())).product()
    }
}

/// The bytes that may stand `back` places before the last of the pattern's window.
fn admitted(pattern: &Pattern, back: usize) -> impl Iterator<Item = u8> {
    let (first, last, step) = match pattern.head().iter().nth_back(back) {
        None => (0, u8::MAX, 1),
        Some(byte) if pattern.nocase => (byte.to_ascii_uppercase(), byte.to_ascii_lowercase(), 0x20),
        Some(&byte) => (byte, byte, 1),
    };
    (first..=last).step_by(step)
}

impl Filter {
    /// Puts each pattern in the bucket where it lets the fewest new windows through.
    pub fn new(patterns: &mut [Pattern]) -> Self {
        choose_windows(patterns, WIDTH);
        // The shortest choose first, since they spoil a bucket for the longer ones.
        patterns.sort_by_key(|pattern| pattern.bytes.len().min(WIDTH));
        let longest = patterns.last().map_or(0, |pattern| pattern.bytes.len());
        let mut filter =
            Self { longest, allowed: Box::new(Allowed([[0; 256]; WIDTH])), by_nibble: [[[0; 16]; 2]; WIDTH] };
        let mut buckets = [Nibbles::default(); BUCKETS];
        let lengths: Vec<_> = patterns.iter().map(|pattern| pattern.bytes.len().min(WIDTH)).collect();
        for (pattern, &length) in patterns.iter_mut().zip(&lengths) {
            let own = Nibbles::of(pattern);
            // Each greater length is left a bucket of its own.
            let reserved =
                (length + 1..=WIDTH).filter(|longer| lengths.binary_search(longer).is_ok()).count();
            let growth = |&bucket: &usize| buckets[bucket].with(own).volume() - buckets[bucket].volume();
            let bucket = (0..BUCKETS - reserved).min_by_key(growth).unwrap_or(0);
            buckets[bucket] = buckets[bucket].with(own);
            pattern.bucket = bucket as u8;
            for back in 0..WIDTH {
                for byte in admitted(pattern, back).map(usize::from) {
                    filter.allowed.0[back][byte] |= 1 << bucket;
                    filter.by_nibble[back][0][byte & 15] |= 1 << bucket;
                    filter.by_nibble[back][1][byte >> 4] |= 1 << bucket;
                }
            }
        }
        filter
    }

    /// The share of places that pass by their nibbles, in random bytes, in text or in padding, whichever is most.
    pub fn passing(&self) -> f64 {
        let of = |alphabet: RangeInclusive<u8>| {
            let admitted = |bucket: usize, [low, high]: &[[u8; 16]; 2]| {
                let admits = |&byte: &u8| {
                    (low[usize::from(byte & 15)] & high[usize::from(byte >> 4)]) >> bucket & 1 != 0
                };
                alphabet.clone().filter(admits).count() as f64 / alphabet.len() as f64
            };
            (0..BUCKETS)
                .map(|bucket| self.by_nibble.iter().map(|place| admitted(bucket, place)).product::<f64>())
                .sum()
        };
        [0..=u8::MAX, b' '..=b'~', b'a'..=b'z', 0..=0].map(of).into_iter().fold(0.0, f64::max)
    }

    pub fn scan(&self, bytes: &[u8], mut sieve: Sieve) {
        let mut recent = 0u32;
        for (&byte, end) in bytes.iter().zip(1..) {
            recent = recent << 8 | u32::from(byte);
            let places = self.allowed.0.iter().zip(recent.to_le_bytes());
            let buckets =
                places.fold(u8::MAX, |buckets, (allowed, byte)| buckets & allowed[usize::from(byte)]);
            sieve.take(end, (buckets != 0).into(), &[buckets]);
        }
    }
}
