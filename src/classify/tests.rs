use std::sync::Arc;

use strum::{EnumCount, IntoEnumIterator};

use super::*;

/// Few values, some of them wide, so that rules often meet.
fn value(random: &mut fastrand::Rng) -> u128 {
    [0, 1000, FIRST_IPV6 - 20, u128::MAX - 39][random.usize(..4)] + random.u128(..40)
}

fn spans(random: &mut fastrand::Rng) -> Arc<Spans> {
    let range = |random: &mut fastrand::Rng| {
        let (first, other) = (value(random), value(random));
        if random.u8(..4) == 0 { first.min(other)..=first.max(other) } else { first..=first }
    };
    Arc::new((0..random.usize(1..4)).map(|_| range(random)).collect())
}

fn rules(random: &mut fastrand::Rng, count: usize) -> Vec<Vec<Condition>> {
    let fields: Vec<_> = Field::iter().take(4).collect();
    let condition = |random: &mut fastrand::Rng| {
        let any_of = (0..[0, 1, 1, 1, 2][random.usize(..5)]).map(|_| spans(random)).collect();
        let none_of = (0..random.usize(..5) / 4).map(|_| spans(random)).collect();
        Condition::new(fields[random.usize(..fields.len())], Arc::new(Selector { any_of, none_of }))
    };
    (0..count).map(|_| (0..random.usize(1..4)).map(|_| condition(random)).collect()).collect()
}

/// Reads each range of each set in turn.
fn plainly_matches(rule: &[Condition], point: &Point) -> bool {
    rule.iter().all(|Condition { field, selector, .. }| {
        let within = |sets: &[Arc<Spans>]| {
            sets.iter().flat_map(|spans| spans.ranges()).any(|range| range.contains(&point[*field as usize]))
        };
        (selector.any_of.is_empty() || within(&selector.any_of)) && !within(&selector.none_of)
    })
}

#[test]
fn the_index_finds_what_a_plain_search_finds() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut matches = 0;
    for count in [0, 1, 5, 30, 400] {
        let rules = rules(&mut random, count);
        let classifier = Classifier::new(rules.clone());
        for _ in 0..300 {
            let point: Point = [(); Field::COUNT].map(|()| value(&mut random));
            let expected: Vec<_> = (0..count).filter(|&rule| plainly_matches(&rules[rule], &point)).collect();
            assert_eq!(classifier.all(&point).collect::<Vec<_>>(), expected);
            matches += expected.len();
        }
    }
    assert!(matches > 1000, "only {matches} matches were compared");
}

#[test]
fn a_rule_that_covers_another_matches_whatever_that_does() {
    let mut random = fastrand::Rng::with_seed(2);
    let rules = rules(&mut random, 120);
    let classifier = Classifier::new(rules.clone());
    let points: Vec<Point> = (0..300).map(|_| [(); Field::COUNT].map(|()| value(&mut random))).collect();
    let mut covered = 0;
    for narrow in 0..rules.len() {
        let example = classifier.example(narrow);
        let inside: Vec<_> = points.iter().filter(|point| plainly_matches(&rules[narrow], point)).collect();
        assert!(example.map_or(inside.is_empty(), |point| plainly_matches(&rules[narrow], &point)));
        for wide in (0..rules.len()).filter(|&wide| classifier.covers(wide, narrow)) {
            assert!(inside.iter().all(|point| plainly_matches(&rules[wide], point)));
            covered += usize::from(wide != narrow);
        }
    }
    assert!(covered > 100, "only {covered} pairs were compared");
}

#[test]
fn a_large_set_holds_exactly_its_members() {
    let mut random = fastrand::Rng::with_seed(3);
    let members: std::collections::BTreeSet<u128> = (0..20_000).map(|_| random.u32(..).into()).collect();
    let spans: Spans = members.iter().map(|&member| member..=member).collect();
    for value in members.iter().flat_map(|member| [member - 1, *member, member + 1]) {
        assert_eq!(spans.contains(value), members.contains(&value), "{value}");
    }
}
