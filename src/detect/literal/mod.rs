//! Finds every occurrence of many literals in one pass, or with a [`Needle`] the first of one.
//!
//! An automaton takes a dependent, often uncached, load for each byte. Here each literal is instead
//! known by a short, rare *window* of its bytes and put in one of eight *buckets*. A filter that fits
//! the first-level cache says, for each position, which buckets may have a window that ends there, and
//! [`confirm`] looks those few up. Small sets use the [`bytewise`] filter, and large
//! ones the [`grams`] filter.
//!
//! A position costs at most one short chain of comparisons for each bucket, whatever the haystack.
//! Literals that would break that bound go to an [`automaton`].

mod automaton;
mod bytewise;
mod confirm;
mod grams;
mod needle;
mod pattern;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use automaton::Automaton;
use confirm::{Search, Stage};
pub use needle::Needle;
use pattern::Pattern;

const BUCKETS: usize = 8;

/// Up to here the bytewise filter's false candidates cost less than the gram filter's slower scan.
const SMALL_SET: usize = 80;
/// A literal under four bytes counts as this many, since it lets more through.
const SHORT_WEIGHT: usize = 4;
/// More short literals stay with the bytewise filter if they are so alike that it passes at most this share of places.
const MOST_PASSING: f64 = 0.02;

#[derive(Clone, Copy, Debug)]
pub struct Literal<'a> {
    /// Never empty.
    pub bytes: &'a [u8],
    /// ASCII letters match in either case.
    pub nocase: bool,
    /// Reported with each match. Literals may share bytes, an id, or both.
    pub id: u32,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    X86(x86::Vectors),
}

impl Instructions {
    /// The fastest comes last.
    fn available() -> impl Iterator<Item = Self> {
        let sets = std::iter::once(Self::Portable);
        #[cfg(target_arch = "x86_64")]
        let sets = sets.chain(x86::Vectors::available().map(Self::X86));
        sets
    }

    fn fastest() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }
}

#[derive(Debug)]
pub struct Matcher {
    instructions: Instructions,
    bytewise: Option<Stage<bytewise::Filter>>,
    pairs: Option<Stage<grams::Pairs>>,
    triples: Option<Stage<grams::Triples>>,
    automaton: Option<Box<Automaton>>,
}

impl Matcher {
    pub fn new<'a>(literals: impl IntoIterator<Item = Literal<'a>>) -> Self {
        let mut literals: Vec<_> = literals.into_iter().collect();
        let mut rest = Pattern::merge(&mut literals);
        let is_many = |patterns: &[Pattern]| {
            let weight = |pattern: &Pattern| if pattern.bytes.len() < 4 { SHORT_WEIGHT } else { 1 };
            patterns.iter().map(weight).sum::<usize>() > SMALL_SET
        };
        let wants_triples = is_many(&rest);
        let mut long: Vec<_> =
            rest.extract_if(.., |pattern| wants_triples && pattern.bytes.len() >= 4).collect();
        let wants_pairs = is_many(&rest) && bytewise::Filter::new(&mut rest).passing() > MOST_PASSING;
        let mut short: Vec<_> =
            rest.extract_if(.., |pattern| wants_pairs && pattern.bytes.len() >= 2).collect();

        let mut refused = Vec::new();
        Self {
            instructions: Instructions::fastest(),
            bytewise: Stage::new(&mut rest, bytewise::Filter::new, &mut refused),
            pairs: Stage::new(&mut short, grams::Pairs::new, &mut refused),
            triples: Stage::new(&mut long, grams::Triples::new, &mut refused),
            automaton: (!refused.is_empty()).then(|| Box::new(Automaton::new(&refused))),
        }
    }

    /// Calls `found(id, end)` for each occurrence whose last byte is at `from` or later, in no fixed
    /// order. `end` is the index after that byte. An occurrence may start before `from`.
    #[inline]
    pub fn scan(&self, haystack: &[u8], from: usize, mut found: impl FnMut(u32, usize)) {
        if from >= haystack.len() {
            return;
        }
        let search = &mut Search { haystack, from, found: &mut found };
        match self.instructions {
            Instructions::Portable => self.search_portably(search),
            #[cfg(target_arch = "x86_64")]
            Instructions::X86(vectors) => vectors.search(self, search),
        }
        if let Some(automaton) = &self.automaton {
            automaton.search(search);
        }
    }

    #[inline(never)]
    fn search_portably(&self, search: &mut Search) {
        if let Some((filter, bytes, sieve)) = Stage::begin(&self.bytewise, search) {
            filter.scan(bytes, sieve);
        }
        if let Some((filter, bytes, sieve)) = Stage::begin(&self.pairs, search) {
            filter.scan(bytes, sieve);
        }
        if let Some((filter, bytes, sieve)) = Stage::begin(&self.triples, search) {
            filter.scan(bytes, sieve);
        }
    }
}
