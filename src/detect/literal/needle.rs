//! Searches for one literal, with or without regard to case.

use super::Instructions;
use crate::flow::effort;
use crate::model::ascii::same_but_for_case;

#[derive(Clone, Debug)]
pub struct Needle {
    /// In lower case if `nocase`.
    bytes: Box<[u8]>,
    nocase: bool,
    /// Its two rarest bytes. Only places that have both are compared in full.
    probes: [Probe; 2],
    instructions: Instructions,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Probe {
    pub at: u8,
    pub byte: u8,
    /// The bit that is set in the haystack's byte first, so that both cases match.
    pub fold: u8,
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
        Self::probed(bytes, false)
    }

    pub fn ignore_case(&mut self) {
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.make_ascii_lowercase();
        *self = Self::probed(bytes, true);
    }

    fn probed(bytes: Box<[u8]>, nocase: bool) -> Self {
        let places = || bytes.iter().copied().zip(0..=u8::MAX);
        let first @ (rarest, place) =
            places().max_by_key(|&(byte, _)| rarity(byte)).expect("it is not empty");
        let second = places().max_by_key(|&(byte, at)| (byte != rarest, rarity(byte), at.abs_diff(place)));
        let probe = |(byte, at): (u8, u8)| Probe {
            at,
            byte,
            fold: u8::from(nocase && byte.is_ascii_lowercase()) << 5,
        };
        let probes = [first, second.unwrap_or(first)].map(probe);
        Self { bytes, nocase, probes, instructions: Instructions::fastest() }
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
        effort::spend(8 + there.len() / 8);
        if self.nocase { same_but_for_case(there, &self.bytes) } else { *there == *self.bytes }
    }

    /// Where it first occurs.
    #[inline]
    pub fn find(&self, haystack: &[u8]) -> Option<usize> {
        let places = haystack.len().checked_sub(self.bytes.len())? + 1;
        match self.instructions {
            Instructions::Portable => self.find_portably(haystack, places),
            #[cfg(target_arch = "x86_64")]
            Instructions::X86(vectors) => {
                vectors.find_probed(&self.probes, haystack, places, |at| self.is_at(haystack, at))
            }
        }
    }

    #[inline(never)]
    fn find_portably(&self, haystack: &[u8], places: usize) -> Option<usize> {
        const STOP_EFFORT: usize = 4;
        let [one, other] = self.probes;
        let mut stops =
            memchr::memchr2_iter(one.byte, one.byte ^ one.fold, &haystack[one.at.into()..][..places]);
        stops.find(|&at| {
            effort::spend(STOP_EFFORT);
            haystack[at + usize::from(other.at)] | other.fold == other.byte && self.is_at(haystack, at)
        })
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
            for instructions in Instructions::available() {
                needle.instructions = instructions;
                assert_eq!(needle.find(&haystack), haystack.windows(bytes.len()).position(same));
            }
        }
    }
}
