//! Distinct literals while a matcher is being built, and the choice of each one's window.

use super::Literal;

/// A window ends this far at most, padding aside, before its literal does, which bounds the bytes that a scan of the
/// next piece of a stream reads again.
const LONGEST_TAIL: usize = 24;

/// With the byte before the run, enough for a window of any filter.
const KEPT_OF_RUN: usize = 3;

/// Clears the bit in which the cases of a letter differ.
pub(super) const FOLD: u8 = !0x20;

pub(super) struct Pattern<'a> {
    pub bytes: &'a [u8],
    pub nocase: bool,
    /// The literals that differ from this in their id alone.
    pub literals: &'a [Literal<'a>],
    pub window_end: usize,
    pub bucket: u8,
}

impl<'a> Pattern<'a> {
    /// The patterns come sorted by their bytes.
    pub fn merge<'b: 'a>(literals: &'a mut [Literal<'b>]) -> Vec<Self> {
        literals.sort_unstable_by_key(|literal| (literal.bytes, literal.nocase));
        let pattern = |literals: &'a [Literal<'b>]| {
            let Literal { bytes, nocase, .. } = literals[0];
            Self { bytes, nocase, literals, window_end: bytes.len(), bucket: 0 }
        };
        literals.chunk_by(|a, b| (a.bytes, a.nocase) == (b.bytes, b.nocase)).map(pattern).collect()
    }

    /// Moves a window that ends in a run of one byte back to where the run starts, even if that narrows it.
    /// Otherwise every place in a packet's padding would have to be confirmed.
    fn avoid_padding(&mut self) {
        let run = self.head().chunk_by(|a, b| a == b).next_back().map_or(0, <[u8]>::len);
        let end = self.window_end - run + KEPT_OF_RUN;
        if run > KEPT_OF_RUN + 1 && run < self.window_end && self.bytes.len() - end <= u8::MAX.into() {
            self.window_end = end;
        }
    }

    /// From the literal's start to its window's end.
    pub fn head(&self) -> &'a [u8] {
        &self.bytes[..self.window_end]
    }
}

/// A guess, in bits, at how much likelier than a random byte this one is in traffic.
fn commonness(previous: u8, byte: u8) -> u32 {
    let alone = match byte {
        0 => 4,
        b' ' | b'e' | b't' | b'a' | b'o' | b'i' | b'n' | b's' | b'r' | b'c' => 3,
        b'a'..=b'z' | b'0'..=b'2' | b'\r' | b'\n' | b'.' | b'/' | b'"' | b':' | b'-' | 1 | 0xff => 2,
        b'!'..=b'~' => 1,
        _ => 0,
    };
    alone + 3 * u32::from(previous == byte)
}

/// Gives each pattern its rarest window of `width` bytes. What many literals share, such as `.com` or
/// `User-Agent`, is taken to be common in traffic too.
pub(super) fn choose_windows(patterns: &mut [Pattern], width: usize) {
    let bits = (patterns.len() * 64).ilog2().min(18);
    let slots = |bytes: &[u8]| {
        let mut recent = 0u32;
        let slot = |&byte| {
            recent = recent << 8 | u32::from(byte & FOLD);
            (recent.wrapping_mul(0x9e37_79b1) >> (32 - bits)) as usize
        };
        bytes.iter().map(slot).collect::<smallvec::SmallVec<usize, 64>>()
    };
    let skipped = |pattern: &Pattern| pattern.bytes.len().saturating_sub(LONGEST_TAIL + width);

    let mut counts = vec![0u16; 1 << bits];
    for slot in patterns.iter().flat_map(|pattern| slots(&pattern.bytes[skipped(pattern)..])) {
        counts[slot] = counts[slot].saturating_add(1);
    }
    let mut costs = Vec::new();
    for pattern in patterns.iter_mut().filter(|pattern| pattern.bytes.len() > width) {
        let bytes = &pattern.bytes[skipped(pattern)..];
        let cost = |(at, slot): (usize, usize)| {
            let previous = at.checked_sub(1).map_or(!bytes[at], |before| bytes[before]);
            commonness(previous, bytes[at]) + counts[slot].ilog2()
        };
        costs.clear();
        costs.extend(slots(bytes).into_iter().enumerate().map(cost));
        let tails = costs.windows(width).rev().enumerate();
        let tail = tails.min_by_key(|(_, costs)| costs.iter().sum::<u32>()).map_or(0, |(tail, _)| tail);
        pattern.window_end = pattern.bytes.len() - tail;
    }
    patterns.iter_mut().for_each(Pattern::avoid_padding);
}
