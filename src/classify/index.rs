//! The index that keeps a lookup short however many rules there are.
//!
//! Each rule is filed under the one field in which it has the least company, in every stretch of values that
//! it selects. A stretch that is still crowded is divided again by another field. A lookup follows one stretch
//! per field, and checks only the rules that it finds there.

use std::sync::Arc;

use ahash::HashMap;
use strum::{EnumCount, IntoEnumIterator};

use super::spans::Steps;
use super::{Condition, Field, Point, Selector, Spans};

/// So few rules are quicker to check than to look up.
const FEW: usize = 4;
/// A rule is not filed by a condition that has more ranges, or would put it in more stretches.
const MOST_PLACES: usize = 64;
/// The index holds each rule at most about this often.
const PLACES_PER_RULE: usize = 256;

/// In ranges. No field but an address can have so many.
const LARGE_SET: usize = 40_000;
const MOST_PREFETCHED: usize = 8;

pub struct Classifier {
    rules: Vec<Box<[Condition]>>,
    /// The first has no rules, and the last is the root.
    nodes: Vec<Node>,
    /// The sets of addresses that are too large to stay in the cache.
    large_sets: Vec<(Field, Arc<Spans>)>,
}

#[derive(Default)]
struct Node {
    /// In rising order.
    rules: smallvec::SmallVec<u32, FEW>,
    branches: Box<[Branch]>,
}

struct Branch {
    field: Field,
    first_rule: u32,
    steps: Steps,
    /// A node for each stretch.
    nodes: Box<[u32]>,
}

impl Classifier {
    pub fn new(mut rules: Vec<Vec<Condition>>) -> Self {
        rules.iter_mut().for_each(|conditions| conditions.sort_by_key(Condition::size));
        let rules: Vec<Box<[Condition]>> = rules.into_iter().map(Into::into).collect();
        let mut builder = Builder {
            rules: &rules,
            nodes: vec![Node::default()],
            known: HashMap::default(),
            room: rules.len() * PLACES_PER_RULE,
        };
        builder.node((0..rules.len() as u32).collect(), 0);
        let mut large_sets = Vec::new();
        for Condition { field, selector, .. } in rules.iter().flatten() {
            for set in selector.any_of.iter().chain(&selector.none_of).filter(|set| set.count() >= LARGE_SET)
            {
                if !large_sets.iter().any(|(known, other)| known == field && Arc::ptr_eq(set, other)) {
                    large_sets.push((*field, set.clone()));
                }
            }
        }
        large_sets.truncate(MOST_PREFETCHED);
        Self { nodes: builder.nodes, rules, large_sets }
    }

    #[inline(always)]
    pub fn has_large_sets(&self) -> bool {
        !self.large_sets.is_empty()
    }

    /// Starts loading what lookups will need of large sets, given the numbers of their source and destination.
    /// Call it twice, some time apart.
    pub fn prefetch(&self, ends: &[[u32; 2]], second: bool) {
        for (field, set) in &self.large_sets {
            for ends in ends {
                set.prefetch(ends[usize::from(*field != Field::Source)], second);
            }
        }
    }

    /// The first rule, from the one numbered `from` on, whose conditions all hold.
    #[inline(always)]
    pub fn first(&self, point: &Point, from: usize) -> Option<usize> {
        let mut best = u32::MAX;
        self.search(&self.nodes[self.nodes.len() - 1], point, from as u32, &mut best);
        (best != u32::MAX).then_some(best as usize)
    }

    /// Every rule whose conditions all hold, in order.
    #[inline(always)]
    pub fn all(&self, point: &Point) -> impl Iterator<Item = usize> {
        let mut from = 0;
        std::iter::from_fn(move || self.first(point, from).inspect(|rule| from = rule + 1))
    }

    #[inline(never)]
    fn search_below(&self, node: u32, point: &Point, from: u32, best: &mut u32) {
        self.search(&self.nodes[node as usize], point, from, best);
    }

    #[inline(always)]
    fn search(&self, node: &Node, point: &Point, from: u32, best: &mut u32) {
        'rules: for &rule in &node.rules {
            if rule >= *best {
                break;
            }
            if rule >= from {
                for condition in &self.rules[rule as usize] {
                    if !condition.holds(point) {
                        continue 'rules;
                    }
                }
                *best = rule;
            }
        }
        for branch in &node.branches {
            if branch.first_rule < *best {
                let next = branch.nodes[branch.steps.rank(point[branch.field as usize])];
                if next != 0 {
                    self.search_below(next, point, from, best);
                }
            }
        }
    }

    /// Why the rule can never match, if so. `decides` tells whether an earlier one leaves it nothing of what both match.
    pub fn idleness(&self, rule: usize, decides: impl Fn(usize) -> bool) -> Option<Idleness> {
        let Some(example) = self.example(rule) else { return Some(Idleness::Contradicts) };
        let mut earlier = self.all(&example).take_while(|&earlier| earlier < rule);
        earlier.find(|&earlier| decides(earlier) && self.covers(earlier, rule)).map(Idleness::ShadowedBy)
    }

    /// A point that the rule matches, unless its conditions contradict each other.
    pub(super) fn example(&self, rule: usize) -> Option<Point> {
        let mut point = [0; Field::COUNT];
        for field in Field::iter() {
            point[field as usize] = Selector::least_in_all(&self.selectors(rule, field).collect::<Vec<_>>())?;
        }
        Some(point)
    }

    /// Whether the rule `wide` matches all that `narrow` does.
    pub(super) fn covers(&self, wide: usize, narrow: usize) -> bool {
        let everything = Selector::default();
        self.rules[wide].iter().all(|Condition { field, selector, .. }| {
            self.selectors(narrow, *field).chain([&everything]).any(|theirs| selector.covers(theirs))
        })
    }

    fn selectors(&self, rule: usize, field: Field) -> impl Iterator<Item = &Selector> {
        self.rules[rule].iter().filter(move |each| each.field == field).map(|each| &*each.selector)
    }
}

pub enum Idleness {
    Contradicts,
    ShadowedBy(usize),
}

impl Idleness {
    /// `name` tells of another rule.
    pub fn explain(self, name: impl Fn(usize) -> String) -> String {
        match self {
            Self::Contradicts => {
                "this rule can never match, since its conditions exclude each other or a set is empty".into()
            }
            Self::ShadowedBy(rule) => format!(
                "this rule is shadowed: {} decides all that it could match; move it above that one, or remove it",
                name(rule)
            ),
        }
    }
}

struct Builder<'a> {
    rules: &'a [Box<[Condition]>],
    nodes: Vec<Node>,
    known: HashMap<Vec<u32>, u32>,
    /// How many more places rules may be given.
    room: usize,
}

/// Some rules, laid out along one field.
struct Layout {
    steps: Steps,
    /// For each rule, the stretches that it selects. None if it cannot be filed by this field.
    places: Vec<Option<Vec<std::ops::RangeInclusive<usize>>>>,
}

impl Layout {
    /// For each rule, how many rules share its stretches on average.
    fn company(&self) -> Vec<Option<usize>> {
        let mut change = vec![0isize; self.steps.len() + 2];
        for stretches in self.places.iter().flatten().flatten() {
            change[*stretches.start()] += 1;
            change[stretches.end() + 1] -= 1;
        }
        let (mut crowd, mut sums) = (0, vec![0]);
        for step in change {
            crowd += step;
            sums.push(sums[sums.len() - 1] + crowd as usize);
        }
        let company = |places: &Vec<std::ops::RangeInclusive<usize>>| {
            let count: usize = places.iter().map(|run| run.end() + 1 - run.start()).sum();
            let total: usize = places.iter().map(|run| sums[run.end() + 1] - sums[*run.start()]).sum();
            (count <= MOST_PLACES).then(|| total / count.max(1))
        };
        self.places.iter().map(|places| places.as_ref().and_then(company)).collect()
    }
}

impl Builder<'_> {
    /// `used` has a bit for each field that the way here has divided by.
    fn node(&mut self, rules: Vec<u32>, used: u32) -> u32 {
        if rules.is_empty() {
            return 0;
        }
        if let Some(&node) = self.known.get(&rules) {
            return node;
        }
        let (mut rest, mut branches) = (rules.clone(), Vec::new());
        // Rules that are too wide beside the narrow ones get their turn once those are gone.
        while rest.len() > FEW && self.room > 0 {
            let fields = self.choose_fields(&rest, used);
            if fields.iter().all(Option::is_none) {
                break;
            }
            let filed_under = |field: Option<Field>| -> Vec<u32> {
                rest.iter()
                    .zip(&fields)
                    .filter(|(_, chosen)| **chosen == field)
                    .map(|(rule, _)| *rule)
                    .collect()
            };
            branches.extend(
                Field::iter().filter_map(|field| self.branch(&filed_under(Some(field)), field, used)),
            );
            rest = filed_under(None);
        }
        branches.sort_by_key(|branch| branch.first_rule);
        self.nodes.push(Node { rules: rest.into(), branches: branches.into() });
        let number = self.nodes.len() as u32 - 1;
        self.known.insert(rules, number);
        number
    }

    fn choose_fields(&self, rules: &[u32], used: u32) -> Vec<Option<Field>> {
        let mut best = vec![(rules.len(), None); rules.len()];
        for field in Field::iter().filter(|&field| used >> field as u32 & 1 == 0) {
            for (best, company) in best.iter_mut().zip(self.lay_out(rules, field).company()) {
                if let Some(company) = company.filter(|&company| company < best.0) {
                    *best = (company, Some(field));
                }
            }
        }
        best.into_iter().map(|(_, field)| field).collect()
    }

    fn branch(&mut self, rules: &[u32], field: Field, used: u32) -> Option<Branch> {
        let first_rule = *rules.first()?;
        let Layout { steps, places } = self.lay_out(rules, field);
        let mut stretches = vec![Vec::new(); steps.len() + 1];
        for (&rule, places) in rules.iter().zip(places) {
            for stretch in places.into_iter().flatten().flatten() {
                stretches[stretch].push(rule);
                self.room = self.room.saturating_sub(1);
            }
        }
        let nodes = stretches.into_iter().map(|rules| self.node(rules, used | 1 << field as u32)).collect();
        Some(Branch { field, first_rule, steps, nodes })
    }

    fn lay_out(&self, rules: &[u32], field: Field) -> Layout {
        let selected = |rule: &u32| {
            let sets: &[Arc<Spans>] = self.rules[*rule as usize]
                .iter()
                .filter(|condition| condition.field == field)
                .map(|condition| &condition.selector.any_of)
                .find(|sets| (1..=MOST_PLACES).contains(&sets.iter().map(|spans| spans.count()).sum()))?;
            Some(sets.iter().flat_map(|spans| spans.ranges()).collect::<Spans>())
        };
        let selected: Vec<Option<Spans>> = rules.iter().map(selected).collect();
        let ranges = selected.iter().flatten().flat_map(Spans::ranges);
        let mut steps: Vec<_> =
            ranges.flat_map(|range| [Some(*range.start()), range.end().checked_add(1)]).flatten().collect();
        steps.sort_unstable();
        steps.dedup();
        let steps = Steps::new(&steps);
        let stretches = |spans: Spans| {
            spans.ranges().map(|range| steps.rank(*range.start())..=steps.rank(*range.end())).collect()
        };
        Layout { places: selected.into_iter().map(|spans| spans.map(stretches)).collect(), steps }
    }
}
