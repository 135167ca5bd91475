//! Searches for one literal, with or without regard to case.

use wide::u8x16;

const LANES: usize = 16;
/// So many places share one branch, where the haystack has them.
const STRIDE: usize = 4 * LANES;

#[derive(Clone, Debug)]
pub struct Needle {
    /// In lower case if `nocase`.
    bytes: Box<[u8]>,
    nocase: bool,
    /// Where its two rarest bytes are. Only places that have both are compared in full.
    probes: [u8; 2],
}

/// Roughly how rare a byte is in traffic.
fn rarity(byte: u8) -> u8 {
    match byte {
        0 | b' ' => 0,
        b'e' | b't' | b'a' | b'o' | b'i' | b'n' | b's' | b'r' | 0xff => 1,
        b'j' | b'k' | b'q' | b'v' | b'w' | b'x' | b'y' | b'z' => 3,
        b'a'..=b'z' | b'0'..=b'2' | b'\r' | b'\n' | b'/' | b'.' | b'"' | b'=' | b'<' | b'>' | b'-' | 1 => 2,
        b'3'..=b'9' | b',' | b':' | b';' | b'(' | b')' | b'\t' | b'_' => 3,
        _ => 4,
    }
}

impl Needle {
    /// `bytes` is not empty.
    pub fn new(bytes: Box<[u8]>) -> Self {
        Self { bytes, nocase: false, probes: [0; 2] }.with_probes()
    }

    pub fn ignore_case(&mut self) {
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.make_ascii_lowercase();
        *self = Self { bytes, nocase: true, probes: [0; 2] }.with_probes();
    }

    fn with_probes(mut self) -> Self {
        let places = || self.bytes.iter().zip(0..=u8::MAX);
        let (&rarest, first) = places().max_by_key(|&(&byte, _)| rarity(byte)).expect("it is not empty");
        let second = places().max_by_key(|&(&byte, at)| (byte != rarest, rarity(byte), at.abs_diff(first)));
        self.probes = [first, second.map_or(first, |(_, at)| at)];
        self
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A guess at how seldom it occurs. A repeated byte adds little.
    pub fn strength(&self) -> u32 {
        let mut seen = [false; 256];
        let worth = |&byte: &u8| {
            if std::mem::replace(&mut seen[usize::from(byte)], true) { 1 } else { 2 + rarity(byte) }
        };
        self.bytes.iter().map(worth).map(u32::from).sum()
    }

    pub fn nocase(&self) -> bool {
        self.nocase
    }

    #[inline]
    fn is_at(&self, haystack: &[u8], at: usize) -> bool {
        let there = &haystack[at..at + self.bytes.len()];
        crate::flow::effort::spend(8 + there.len() / 8);
        if self.nocase { there.eq_ignore_ascii_case(&self.bytes) } else { *there == *self.bytes }
    }

    /// Where it first occurs.
    #[inline]
    pub fn find(&self, haystack: &[u8]) -> Option<usize> {
        let places = (haystack.len() + 1).saturating_sub(self.bytes.len());
        if places == 0 {
            return None;
        }
        let [first, second] = self.probes.map(|at| {
            let (at, byte) = (usize::from(at), self.bytes[usize::from(at)]);
            let fold = if self.nocase && byte.is_ascii_lowercase() { 0x20 } else { 0 };
            (&haystack[at..at + places], fold, byte)
        });
        if places < LANES {
            return (0..places).find(|&at| first.0[at] | first.1 == first.2 && self.is_at(haystack, at));
        }
        let lanes = |block: &[u8; LANES], (_, fold, wanted): (&[u8], u8, u8)| {
            (u8x16::from_array(*block) | u8x16::splat(fold)).simd_eq(u8x16::splat(wanted))
        };
        let likely = |one: &[u8], other: &[u8]| {
            let blocks = one.as_chunks().0.iter().zip(other.as_chunks().0).rev();
            blocks.fold(0, |later, (one, other)| {
                later << LANES | u64::from((lanes(one, first) & lanes(other, second)).to_bitmask())
            })
        };
        let strides = first.0.as_chunks::<STRIDE>().0.iter().zip(second.0.as_chunks::<STRIDE>().0);
        for (number, (one, other)) in strides.enumerate() {
            if let Some(at) = self.first_among(likely(one, other), haystack, number * STRIDE) {
                return Some(at);
            }
        }
        (places / STRIDE * STRIDE..places).step_by(LANES).find_map(|start| {
            // The last block overlaps the one before.
            let start = start.min(places - LANES);
            self.first_among(likely(&first.0[start..][..LANES], &second.0[start..][..LANES]), haystack, start)
        })
    }

    /// `places` has a bit for each place from `start` on.
    #[inline(always)]
    fn first_among(&self, mut places: u64, haystack: &[u8], start: usize) -> Option<usize> {
        while places != 0 {
            let at = start + places.trailing_zeros() as usize;
            if self.is_at(haystack, at) {
                return Some(at);
            }
            places &= places - 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_search() {
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..20_000 {
            let mut text = |lengths: std::ops::Range<usize>| -> Vec<u8> {
                (0..random.usize(lengths)).map(|_| b"aAb@`"[random.usize(..5)]).collect()
            };
            let (bytes, haystack, nocase) = (text(1..6), text(0..220), round % 2 == 0);
            let mut needle = Needle::new(bytes.clone().into());
            if nocase {
                needle.ignore_case();
            }
            let same = |there: &[u8]| there == bytes || nocase && there.eq_ignore_ascii_case(&bytes);
            assert_eq!(needle.find(&haystack), haystack.windows(bytes.len()).position(same));
        }
    }
}
