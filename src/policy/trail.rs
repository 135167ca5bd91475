//! Names the rules that a flow matched by one number, which fits its record.

use std::sync::{PoisonError, RwLock};

use ahash::HashMap;

use super::Matched;

const NUMBER_BITS: u32 = 24;
/// Further combinations of rules are counted under their deciding rule alone.
const MAX_COMBINATIONS: usize = 1 << 20;

/// The high byte tells one policy from the next, and is zero where none has judged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Trail(pub u32);

/// A single rule's trail is its own number. Combinations are numbered after those, as they turn up.
pub(super) struct Trails {
    edition: u32,
    rules: u32,
    combinations: RwLock<(Vec<Matched>, HashMap<Matched, u32>)>,
}

impl Trails {
    pub fn new(edition: u32, rules: usize) -> Self {
        Self { edition: edition % 255 + 1, rules: rules as u32, combinations: RwLock::default() }
    }

    #[inline]
    pub fn single(&self, number: u32) -> Trail {
        Trail(self.edition << NUMBER_BITS | number)
    }

    #[inline(always)]
    pub fn number(&self, matched: &Matched) -> Trail {
        self.single(if let [only] = matched[..] { only } else { self.combination(matched) })
    }

    fn combination(&self, matched: &Matched) -> u32 {
        if let Some(&number) = self.combinations.read().unwrap_or_else(PoisonError::into_inner).1.get(matched)
        {
            return number;
        }
        let (list, numbers) = &mut *self.combinations.write().unwrap_or_else(PoisonError::into_inner);
        if list.len() == MAX_COMBINATIONS {
            return matched[matched.len() - 1];
        }
        *numbers.entry(matched.clone()).or_insert_with(|| {
            list.push(matched.clone());
            self.rules + list.len() as u32 - 1
        })
    }

    #[inline]
    pub fn rules(&self, Trail(trail): Trail) -> Option<Matched> {
        if trail >> NUMBER_BITS != self.edition {
            return None;
        }
        let number = trail & ((1 << NUMBER_BITS) - 1);
        match number.checked_sub(self.rules) {
            None => Some(Matched::from(&[number])),
            Some(at) => {
                self.combinations.read().unwrap_or_else(PoisonError::into_inner).0.get(at as usize).cloned()
            }
        }
    }
}
