//! What rules remember about one flow.

use smallvec::SmallVec;

use crate::app::Keepsake;
use crate::detect::rule::Name;
use crate::detect::shared::{Tag, Tally};
use crate::model::Direction;

/// The most entries of a list about a flow's transactions.
const MAX_NOTED: usize = 1024;

/// Each list is short, and bounded by the rules or by [`MAX_NOTED`].
#[derive(Debug, Default)]
pub struct Memory {
    pub bits: SmallVec<Name, 4>,
    pub counters: Vec<(Name, u32)>,
    pub texts: Vec<(Name, Box<[u8]>)>,
    /// By rule and the limit's place in it.
    pub tallies: Vec<((u32, u8), Tally)>,
    pub transaction_bits: Vec<(u64, Name)>,
    pub wishes: Option<Box<Wishes>>,
}

/// What rules have asked of the logs for one flow.
#[derive(Debug, Default)]
pub struct Wishes {
    pub tag: Tag,
    pub is_unlogged: bool,
    /// Transactions that are kept out of EVE, until they finish.
    pub unlogged: Vec<u64>,
    /// The numbers of unlogged DNS questions that have no answer yet.
    pub unlogged_questions: Vec<u64>,
    pub stores: Vec<Stored>,
}

/// What is to be stored when a transaction finishes. `None` stands for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub kind: Keepsake,
    pub transaction: Option<u64>,
    pub side: Option<Direction>,
    pub file: Option<u16>,
}

/// Adds to a list that forgets its oldest entry when it is full.
pub fn note<T: PartialEq>(list: &mut Vec<T>, entry: T) {
    list.retain(|other| *other != entry);
    list.push(entry);
    if list.len() > MAX_NOTED {
        list.remove(0);
    }
}

impl Memory {
    pub fn set_bit(&mut self, name: Name, set: bool) {
        self.bits.retain(|bit| *bit != name);
        self.bits.extend(set.then_some(name));
    }

    pub fn set_transaction_bit(&mut self, bit: (u64, Name), set: bool) {
        if set {
            note(&mut self.transaction_bits, bit)
        } else {
            self.transaction_bits.retain(|other| *other != bit)
        }
    }

    pub fn get<K: PartialEq, V>(list: &[(K, V)], key: K) -> Option<&V> {
        list.iter().find(|entry| entry.0 == key).map(|entry| &entry.1)
    }

    pub fn entry<K: PartialEq, V: Default>(list: &mut Vec<(K, V)>, key: K) -> &mut V {
        let index = list.iter().position(|entry| entry.0 == key).unwrap_or_else(|| {
            list.push((key, V::default()));
            list.len() - 1
        });
        &mut list[index].1
    }
}
