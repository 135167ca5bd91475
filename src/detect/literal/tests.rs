//! Every instruction set that this processor has, against the aho-corasick crate.

use aho_corasick::AhoCorasick;
use fastrand::Rng;

use super::{Instructions, Literal, Matcher, SMALL_SET};

type Set = Vec<(Vec<u8>, bool)>;

fn matcher_of(set: &Set) -> Matcher {
    Matcher::new(set.iter().zip(0..).map(|((bytes, nocase), id)| Literal { bytes, nocase: *nocase, id }))
}

/// Compares all the matches in each haystack, from each start, and returns how many there were.
fn compare(set: &Set, haystacks: impl IntoIterator<Item = (Vec<u8>, usize)>) -> usize {
    let mut matcher = matcher_of(set);
    let literals = set.iter().map(|(bytes, _)| bytes);
    let reference = AhoCorasick::builder().ascii_case_insensitive(true).build(literals).unwrap();
    let mut total = 0;
    for (haystack, from) in haystacks {
        let mut expected: Vec<_> = (reference.find_overlapping_iter(&haystack))
            .filter(|hit| hit.end() > from)
            .filter(|hit| set[hit.pattern()].1 || set[hit.pattern()].0 == haystack[hit.range()])
            .map(|hit| (hit.pattern().as_u32(), hit.end()))
            .collect();
        expected.sort_unstable();
        expected.dedup();
        for instructions in Instructions::available() {
            matcher.instructions = instructions;
            let mut found = Vec::new();
            matcher.scan(&haystack, from, |id, end| found.push((id, end)));
            found.sort_unstable();
            assert_eq!(found, expected, "{instructions:?} from {from} in {}", haystack.escape_ascii());
        }
        total += expected.len();
    }
    total
}

fn text(rng: &mut Rng, alphabet: &[u8], len: usize) -> Vec<u8> {
    (0..len).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
}

/// Noise and literals, some of them cut short or with one bit changed.
fn haystack(rng: &mut Rng, alphabet: &[u8], set: &Set) -> (Vec<u8>, usize) {
    let mut bytes = Vec::new();
    for _ in 0..rng.usize(..8) {
        let mut piece = set[rng.usize(..set.len())].0.clone();
        let at = rng.usize(..piece.len());
        match rng.u8(..6) {
            0 => piece = text(rng, alphabet, 1 + 7 * at % 70),
            1 => piece.truncate(at),
            2 => piece[at] ^= 0x20,
            3 => piece[at] ^= 1 << rng.u8(..8),
            _ => {}
        }
        bytes.extend(piece);
    }
    let from = if rng.bool() { 0 } else { rng.usize(..bytes.len() + 2) };
    (bytes, from)
}

#[test]
fn random_sets_match_as_the_reference_does() {
    let every_byte: Vec<u8> = (0..=u8::MAX).collect();
    let mut rng = Rng::with_seed(1);
    for alphabet in [b"aA\0 ".as_slice(), b"etaoinETA@`[{./\x80\xe1\xc1", &every_byte] {
        for count in [1, 2, 9, SMALL_SET / 4, SMALL_SET, SMALL_SET + 1, 200, 3000] {
            for lengths in [1..4, 1..13, 4..9, 8..60] {
                let mut literal = |_| {
                    let len = rng.usize(lengths.clone());
                    (text(&mut rng, alphabet, len), rng.bool())
                };
                let set: Set = (0..count).map(&mut literal).collect();
                let haystacks = (0..40).map(|_| haystack(&mut rng, alphabet, &set));
                assert!(compare(&set, haystacks) > 0);
            }
        }
    }
}

#[test]
fn many_short_literals_keep_the_cheaper_filter_only_if_they_are_alike() {
    let mut rng = Rng::with_seed(2);
    for (firsts, seconds, has_pairs) in [(0x70..=0x7f, 0x90..=0x9f, false), (b'a'..=b'z', b'a'..=b'z', true)]
    {
        let set: Set =
            (0..100).map(|_| (vec![rng.u8(firsts.clone()), rng.u8(seconds.clone())], false)).collect();
        assert_eq!(matcher_of(&set).pairs.is_some(), has_pairs);
        assert!(compare(&set, (0..40).map(|_| haystack(&mut rng, b"az\x70\x9f", &set))) > 0);
    }
}

#[test]
fn a_literal_is_found_at_every_place_and_from_every_start() {
    let filler = (0..SMALL_SET).map(|n| (format!("filler {n}").into_bytes(), false));
    for len in [1, 3, 4, 9, 10, 45] {
        let literal = &b"\x01Qz#7eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee"[..len];
        let alone: Set = vec![(literal.to_vec(), true)];
        for set in [alone.iter().cloned().chain(filler.clone()).collect(), alone] {
            for before in 0..140 {
                let haystack = |after| [&vec![0; before], literal, &vec![0; after]].concat();
                let end = before + len;
                let cases = [(0, 0), (40, 0), (0, end - 1), (40, end - 1), (40, end)];
                assert_eq!(compare(&set, cases.map(|(after, from)| (haystack(after), from))), 4);
            }
        }
    }
}

#[test]
fn literals_without_a_window_of_their_own_go_to_the_automaton() {
    let crowd: Set = (0..400).map(|n| (format!("{n}{}", "ab".repeat(20)).into_bytes(), n % 2 == 0)).collect();
    let giant: Set = vec![(vec![b'a'; 1100], false), (b"17a".to_vec(), false)];
    for set in [crowd, giant] {
        assert!(matcher_of(&set).automaton.is_some());
        let haystacks = set.iter().map(|(bytes, _)| ([b"17", bytes.as_slice(), b"a"].concat(), 9));
        assert!(compare(&set, haystacks) >= set.len());
    }
}

#[test]
fn an_empty_set_finds_nothing() {
    assert_eq!(compare(&Set::new(), [(b"anything".to_vec(), 0)]), 0);
}
