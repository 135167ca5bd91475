//! Turns a filter's candidates into matches, by a hash table over the bytes before each one's end.

use super::BUCKETS;
use super::grams::WIDEST;
use super::pattern::{FOLD, Pattern};
use crate::flow::effort;
use crate::model::ascii::{same_but_for_case, short_word};

/// With [`LONGEST_LITERAL`], the bound on the work at one position.
const LONGEST_CHAIN: u32 = 32;
const LONGEST_LITERAL: usize = 1024;

pub(super) struct Search<'a> {
    pub haystack: &'a [u8],
    pub from: usize,
    pub found: &'a mut dyn FnMut(u32, usize),
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// The eight bytes up to the window's end, and those of their bits that count.
    word: u64,
    mask: u64,
    /// Where its bytes and its ids start.
    bytes: u32,
    ids: u32,
    id_count: u32,
    len: u16,
    /// How many bytes follow the window.
    tail: u8,
    bucket_and_case: u8,
}

const NOCASE: u8 = 0x80;

/// A filter and the table that confirms its candidates.
#[derive(Debug)]
pub(super) struct Stage<Filter> {
    filter: Filter,
    shortest: u32,
    /// How far before its last byte a literal's window can start.
    reach: u32,
    confirm: Box<Confirm>,
}

/// Takes a filter's candidates, whose ends count from `start`.
pub(super) struct Sieve<'a, 'b> {
    confirm: &'a Confirm,
    search: &'a mut Search<'b>,
    start: usize,
}

impl<Filter> Stage<Filter> {
    /// Patterns that would take too long to confirm are added to `refused` instead.
    pub fn new<'a, 'b>(
        patterns: &'a mut [Pattern<'b>],
        filter: fn(&mut [Pattern]) -> Filter,
        refused: &mut Vec<&'a Pattern<'b>>,
    ) -> Option<Self> {
        patterns.first()?;
        let (filter, confirm) = (filter(patterns), Box::new(Confirm::new(patterns, refused)));
        let reach = |entry: &Entry| u32::from(entry.len).min(u32::from(entry.tail) + WIDEST as u32) - 1;
        Some(Self {
            filter,
            shortest: confirm.entries.iter().map(|entry| entry.len.into()).min()?,
            reach: confirm.entries.iter().map(reach).max()?,
            confirm,
        })
    }

    /// The filter, the bytes that it must scan and where its candidates go, unless there is nothing to find.
    #[inline(always)]
    pub fn begin<'a, 'b>(
        stage: &'a Option<Self>,
        search: &'a mut Search<'b>,
    ) -> Option<(&'a Filter, &'b [u8], Sieve<'a, 'b>)> {
        let stage = stage.as_ref().filter(|stage| search.haystack.len() >= stage.shortest as usize)?;
        let start = search.from.saturating_sub(stage.reach as usize);
        Some((&stage.filter, &search.haystack[start..], Sieve { confirm: &stage.confirm, search, start }))
    }
}

impl Sieve<'_, '_> {
    /// Takes the `lanes` of a block, each with its buckets. The first one's window ends at `first_end`.
    #[inline(always)]
    pub fn take(&mut self, first_end: usize, lanes: u64, buckets: &[u8]) {
        if lanes != 0 {
            self.confirm.check_block(self.search, self.start + first_end, lanes, buckets);
        }
    }
}

#[derive(Debug)]
struct Confirm {
    /// The bits of a word that each bucket hashes.
    keys: [u64; BUCKETS],
    /// The buckets with a literal that can end in eight zeros. Long runs of zeros pass most filters.
    zero_buckets: u8,
    shift: u32,
    /// One bit for each eighth of a slot: set if an entry hashes there.
    occupied: Box<[u8]>,
    /// Slot `n` holds the entries from `starts[n]` to `starts[n + 1]`.
    starts: Box<[u32]>,
    entries: Box<[Entry]>,
    bytes: Box<[u8]>,
    ids: Box<[u32]>,
}

/// The last eight bytes, the last one highest, with zeros for any that are missing.
#[inline(always)]
fn last_word(bytes: &[u8]) -> u64 {
    match bytes.last_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => short_word(bytes).unbounded_shl(64 - 8 * bytes.len() as u32),
    }
}

/// A word with `bits(byte)` in place of each of the last eight bytes.
fn mask_of(bytes: &[u8], bits: impl Fn(u8) -> u8) -> u64 {
    bytes[bytes.len().saturating_sub(8)..]
        .iter()
        .fold(0, |mask, &byte| mask >> 8 | u64::from(bits(byte)) << 56)
}

/// A slot, and one of its eight bits in `occupied`.
fn locate(key: u64, bucket: u8, shift: u32) -> (usize, u8) {
    let hash = (key ^ key >> 32 ^ u64::from(bucket)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift;
    ((hash >> 3) as usize, 1 << (hash & 7))
}

impl Confirm {
    fn new<'a, 'b>(patterns: &'a [Pattern<'b>], refused: &mut Vec<&'a Pattern<'b>>) -> Self {
        let mut keys = [u64::MAX; BUCKETS];
        for pattern in patterns {
            keys[usize::from(pattern.bucket)] &= mask_of(pattern.head(), |_| FOLD);
        }
        let slots = (2 * patterns.len()).next_power_of_two().max(64);
        let shift = 64 - 3 - slots.ilog2();
        let (mut occupied, mut starts) = (vec![0; slots], vec![0; slots + 1]);
        let (mut bytes, mut ids, mut placed) = (Vec::new(), Vec::new(), Vec::new());
        for pattern in patterns {
            let word = last_word(pattern.head());
            let (slot, bit) = locate(word & keys[usize::from(pattern.bucket)], pattern.bucket, shift);
            if starts[slot] == LONGEST_CHAIN || pattern.bytes.len() > LONGEST_LITERAL {
                refused.push(pattern);
                continue;
            }
            occupied[slot] |= bit;
            starts[slot] += 1;
            let bits = |byte: u8| if pattern.nocase && byte.is_ascii_alphabetic() { FOLD } else { u8::MAX };
            let entry = Entry {
                word,
                mask: mask_of(pattern.head(), bits),
                bytes: bytes.len() as u32,
                ids: ids.len() as u32,
                id_count: pattern.literals.len() as u32,
                len: pattern.bytes.len() as u16,
                tail: (pattern.bytes.len() - pattern.window_end) as u8,
                bucket_and_case: pattern.bucket | if pattern.nocase { NOCASE } else { 0 },
            };
            placed.push((slot, entry));
            bytes.extend_from_slice(pattern.bytes);
            ids.extend(pattern.literals.iter().map(|literal| literal.id));
        }

        // A counting sort: each slot's count becomes its end, and then its start as it is filled.
        for slot in 1..=slots {
            starts[slot] += starts[slot - 1];
        }
        let mut entries = vec![Entry::default(); placed.len()];
        for (slot, entry) in placed {
            starts[slot] -= 1;
            entries[starts[slot] as usize] = entry;
        }
        let zeros = entries.iter().filter(|entry| entry.word == 0);
        Self {
            zero_buckets: zeros.fold(0, |buckets, entry| buckets | 1 << (entry.bucket_and_case & !NOCASE)),
            keys,
            shift,
            occupied: occupied.into(),
            starts: starts.into(),
            entries: entries.into(),
            bytes: bytes.into(),
            ids: ids.into(),
        }
    }

    #[inline(never)]
    fn check_block(&self, search: &mut Search, first_end: usize, mut lanes: u64, buckets: &[u8]) {
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize;
            lanes &= lanes - 1;
            self.check(search, first_end + lane, buckets[lane]);
        }
    }

    #[inline(always)]
    fn check(&self, search: &mut Search, window_end: usize, mut buckets: u8) {
        let word = last_word(&search.haystack[..window_end]);
        if word == 0 {
            buckets &= self.zero_buckets;
        }
        while buckets != 0 {
            let bucket = buckets.trailing_zeros() as u8;
            buckets &= buckets - 1;
            let (slot, bit) = locate(word & self.keys[usize::from(bucket)], bucket, self.shift);
            if self.occupied[slot] & bit != 0 {
                self.check_slot(search, window_end, word, slot, bucket);
            }
        }
    }

    #[inline(never)]
    fn check_slot(&self, search: &mut Search, window_end: usize, word: u64, slot: usize, bucket: u8) {
        let entries = &self.entries[self.starts[slot] as usize..self.starts[slot + 1] as usize];
        if !effort::spend(8 + entries.len()) {
            return;
        }
        let mut entries = entries.iter();
        while let Some(entry) = entries.find(|entry| (word ^ entry.word) & entry.mask == 0) {
            let (end, len) = (window_end + usize::from(entry.tail), usize::from(entry.len));
            let fits = end > search.from && end >= len && end <= search.haystack.len();
            if !fits || entry.bucket_and_case & !NOCASE != bucket {
                continue;
            }
            let is_all_in_word = len <= 8 && entry.tail == 0;
            let is_equal = || {
                effort::spend(4 + len / 8);
                let (text, literal) =
                    (&search.haystack[end - len..end], &self.bytes[entry.bytes as usize..][..len]);
                if entry.bucket_and_case & NOCASE == 0 {
                    text == literal
                } else {
                    same_but_for_case(text, literal)
                }
            };
            if is_all_in_word || is_equal() {
                for &id in &self.ids[entry.ids as usize..][..entry.id_count as usize] {
                    (search.found)(id, end);
                }
            }
        }
    }
}
