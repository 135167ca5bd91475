//! Linear-time matching for the rare literals that are very long or have no window of their own.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input};

use super::confirm::Search;
use super::pattern::Pattern;

/// One automaton, with its ids, for the literals that ignore case and one for the others.
#[derive(Debug)]
pub(super) struct Automaton([(AhoCorasick, Vec<u32>); 2]);

impl Automaton {
    pub fn new(patterns: &[&Pattern]) -> Self {
        Self([false, true].map(|nocase| {
            let literals = || patterns.iter().filter(|p| p.nocase == nocase).flat_map(|p| p.literals);
            let automaton = AhoCorasick::builder()
                // A DFA takes quadratic time to build from a long, repetitive literal.
                .kind(Some(AhoCorasickKind::ContiguousNFA))
                .ascii_case_insensitive(nocase)
                .build(literals().map(|literal| literal.bytes))
                .expect("rule sets are far smaller than the automaton's limits");
            (automaton, literals().map(|literal| literal.id).collect())
        }))
    }

    pub fn search(&self, search: &mut Search) {
        for (automaton, ids) in self.0.iter().filter(|(_, ids)| !ids.is_empty()) {
            let start = search.from.saturating_sub(automaton.max_pattern_len());
            for hit in automaton.find_overlapping_iter(Input::new(search.haystack).range(start..)) {
                if hit.end() > search.from {
                    (search.found)(ids[hit.pattern()], hit.end());
                }
            }
        }
    }
}
