//! Finds every occurrence of many literals in one pass.

use aho_corasick::AhoCorasick;

#[derive(Clone, Copy, Debug)]
pub struct Literal<'a> {
    /// Never empty.
    pub bytes: &'a [u8],
    /// ASCII letters match in either case.
    pub nocase: bool,
    /// Reported with each match. Literals may share bytes, an id, or both.
    pub id: u32,
}

#[derive(Debug)]
pub struct Matcher {
    automaton: AhoCorasick,
    literals: Vec<(Option<Box<[u8]>>, u32)>,
}

impl Matcher {
    pub fn new<'a>(literals: impl IntoIterator<Item = Literal<'a>>) -> Self {
        let literals: Vec<_> = literals.into_iter().collect();
        let automaton = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .build(literals.iter().map(|literal| literal.bytes))
            .expect("rule sets are far smaller than the automaton's limits");
        let exact = |literal: &Literal| (!literal.nocase).then(|| literal.bytes.into());
        Self { automaton, literals: literals.iter().map(|literal| (exact(literal), literal.id)).collect() }
    }

    /// Calls `found(id, end)` for each occurrence whose last byte is at `from` or later, in no fixed
    /// order. `end` is the index after that byte. An occurrence may start before `from`.
    pub fn scan(&self, haystack: &[u8], from: usize, mut found: impl FnMut(u32, usize)) {
        let start = from.saturating_sub(self.automaton.max_pattern_len());
        for hit in self.automaton.find_overlapping_iter(aho_corasick::Input::new(haystack).range(start..)) {
            let (exact, id) = &self.literals[hit.pattern()];
            if hit.end() > from && exact.as_deref().is_none_or(|exact| *exact == haystack[hit.range()]) {
                found(*id, hit.end());
            }
        }
    }
}
