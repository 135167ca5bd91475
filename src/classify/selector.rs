//! What a rule asks of one field.

use std::sync::Arc;

use super::{Field, Point, Spans};

/// Named sets are shared, not merged, so that many rules can use a large one.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    /// None at all means everything.
    pub any_of: Vec<Arc<Spans>>,
    pub none_of: Vec<Arc<Spans>>,
}

impl From<Spans> for Selector {
    fn from(spans: Spans) -> Self {
        Self { any_of: vec![Arc::new(spans)], none_of: Vec::new() }
    }
}

impl Selector {
    #[inline(never)]
    pub fn contains(&self, value: u128) -> bool {
        let any = |sets: &[Arc<Spans>]| !sets.is_empty() && sets.iter().any(|spans| spans.contains(value));
        (self.any_of.is_empty() || any(&self.any_of)) && !any(&self.none_of)
    }

    /// The least number above `value` at which membership may change.
    fn next_change(&self, value: u128) -> Option<u128> {
        self.any_of.iter().chain(&self.none_of).filter_map(|spans| spans.next_change(value)).min()
    }

    /// The least number that is in all of `selectors`.
    pub(super) fn least_in_all(selectors: &[&Self]) -> Option<u128> {
        let mut value = 0;
        while let Some(lacking) = selectors.iter().find(|selector| !selector.contains(value)) {
            value = lacking.next_change(value)?;
        }
        Some(value)
    }

    pub fn covers(&self, other: &Self) -> bool {
        let same = |ours: &[Arc<Spans>], theirs: &[Arc<Spans>]| {
            ours.iter().map(Arc::as_ptr).eq(theirs.iter().map(Arc::as_ptr))
        };
        if same(&self.any_of, &other.any_of) && same(&self.none_of, &other.none_of) {
            return true;
        }
        let mut next = Some(0);
        while let Some(value) = next {
            next = match (other.contains(value), self.contains(value)) {
                (true, false) => return false,
                (true, true) => self.next_change(value),
                (false, _) => other.next_change(value),
            };
        }
        true
    }
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub field: Field,
    /// Nothing outside these is selected.
    bounds: [u128; 2],
    /// All within the bounds and below this is.
    first_gap: u128,
    pub selector: Arc<Selector>,
}

impl Condition {
    pub fn new(field: Field, selector: Arc<Selector>) -> Self {
        let sets = || selector.any_of.iter();
        let lowest = sets().filter_map(|spans| spans.ranges().next()).map(|range| *range.start()).min();
        let highest = sets().filter_map(|spans| spans.ranges().next_back()).map(|range| *range.end()).max();
        let bounds = [lowest.unwrap_or(0), highest.unwrap_or(u128::MAX)];
        let first_gap = if selector.contains(bounds[0]) {
            selector.next_change(bounds[0]).unwrap_or(u128::MAX)
        } else {
            0
        };
        Self { field, bounds, first_gap, selector }
    }

    #[inline(always)]
    pub fn holds(&self, point: &Point) -> bool {
        let value = point[self.field as usize];
        self.bounds[0] <= value
            && value <= self.bounds[1]
            && (value < self.first_gap || self.selector.contains(value))
    }

    /// How many ranges a lookup may have to search.
    pub(super) fn size(&self) -> usize {
        self.selector.any_of.iter().chain(&self.selector.none_of).map(|spans| spans.count()).sum()
    }
}
