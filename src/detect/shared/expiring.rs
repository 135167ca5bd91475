//! A bounded map whose entries lapse.

use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ahash::{AHashMap, RandomState};

use crate::model::Timestamp;

/// Enough that workers seldom meet, and that sweeping one is quick.
const SHARDS: usize = 256;
const MAX_ENTRIES: usize = 1 << 20;

struct Shard<K, V> {
    entries: AHashMap<K, (V, Timestamp)>,
    /// The second of the last sweep.
    swept: u64,
}

pub struct Expiring<K, V> {
    shards: Box<[Mutex<Shard<K, V>>]>,
    hasher: RandomState,
}

/// The map has no room for another entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

impl<K, V> Default for Expiring<K, V> {
    fn default() -> Self {
        let shard = |_| Mutex::new(Shard { entries: AHashMap::new(), swept: 0 });
        Self { shards: (0..SHARDS).map(shard).collect(), hasher: RandomState::new() }
    }
}

fn lock<T>(shard: &Mutex<T>) -> MutexGuard<'_, T> {
    shard.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<K: Hash + Eq, V: Copy> Expiring<K, V> {
    fn shard(&self, key: &K) -> MutexGuard<'_, Shard<K, V>> {
        lock(&self.shards[self.hasher.hash_one(key) as usize % SHARDS])
    }

    pub fn contains(&self, key: &K, now: Timestamp) -> bool {
        self.shard(key).entries.get(key).is_some_and(|&(_, until)| now <= until)
    }

    /// Adds those of another map's entries for which `rename` gives a key, as far as there is room.
    pub fn copy_from(&self, other: &Self, rename: impl Fn(&K) -> Option<K>) {
        for shard in &other.shards {
            let renamed = |(key, &entry)| Some((rename(key)?, entry));
            let entries = Vec::from_iter(lock(shard).entries.iter().filter_map(renamed));
            for (key, entry) in entries {
                let mut shard = self.shard(&key);
                if shard.entries.len() < MAX_ENTRIES / SHARDS {
                    shard.entries.insert(key, entry);
                }
            }
        }
    }

    /// Ends a few of the entries that stand in the way of this key, at random, so that a flood favours none.
    pub fn make_room(&self, key: &K) {
        self.shard(key).entries.retain(|_, _| fastrand::u8(..16) > 0);
    }

    /// Replaces the value with what `change` gives: a value and the time until which it lasts, or none.
    pub fn update(
        &self,
        key: K,
        now: Timestamp,
        change: impl FnOnce(Option<V>) -> Option<(V, Timestamp)>,
    ) -> Result<(), Full> {
        let shard = &mut *self.shard(&key);
        let current = shard.entries.remove(&key).filter(|&(_, until)| now <= until);
        let Some(entry) = change(current.map(|(value, _)| value)) else { return Ok(()) };
        let room = shard.entries.capacity().min(MAX_ENTRIES / SHARDS);
        if shard.entries.len() >= room && shard.swept != now.secs() {
            shard.swept = now.secs();
            shard.entries.retain(|_, &mut (_, until)| now <= until);
        }
        if shard.entries.len() >= MAX_ENTRIES / SHARDS {
            return Err(Full);
        }
        shard.entries.insert(key, entry);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_refuses_until_entries_lapse() {
        let map = Expiring::<u32, ()>::default();
        let add = |key, second| {
            map.update(key, Timestamp::from_secs(second), |_| Some(((), Timestamp::from_secs(second + 5))))
        };
        let refused = (0..).find(|&key| add(key, 1).is_err()).unwrap();
        assert!((MAX_ENTRIES * 9 / 10..=MAX_ENTRIES).contains(&(refused as usize)));
        assert!(map.contains(&0, Timestamp::from_secs(6)) && !map.contains(&0, Timestamp::from_secs(7)));
        map.make_room(&refused);
        assert_eq!(add(refused, 1), Ok(()));
        let refused = (refused + 1..).find(|&key| add(key, 1).is_err()).unwrap();
        assert_eq!(add(refused, 7), Ok(()));
    }
}
