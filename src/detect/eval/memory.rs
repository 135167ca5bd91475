//! What rules remember about one flow.

use smallvec::SmallVec;

use crate::detect::rule::Name;
use crate::detect::shared::Tally;

/// The most bits that a flow's transactions hold together; the oldest then goes.
const MAX_TRANSACTION_BITS: usize = 1024;

/// Each list is short, and but for the last bounded by the rules.
#[derive(Debug, Default)]
pub struct Memory {
    pub bits: SmallVec<[Name; 4]>,
    pub counters: Vec<(Name, u32)>,
    pub texts: Vec<(Name, Box<[u8]>)>,
    /// By rule and the limit's place in it.
    pub tallies: Vec<((u32, u8), Tally)>,
    pub transaction_bits: Vec<(u64, Name)>,
}

impl Memory {
    pub fn set_bit(&mut self, name: Name, set: bool) {
        self.bits.retain(|bit| *bit != name);
        self.bits.extend(set.then_some(name));
    }

    pub fn set_transaction_bit(&mut self, bit: (u64, Name), set: bool) {
        self.transaction_bits.retain(|other| *other != bit);
        self.transaction_bits.extend(set.then_some(bit));
        if self.transaction_bits.len() > MAX_TRANSACTION_BITS {
            self.transaction_bits.remove(0);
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
