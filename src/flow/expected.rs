//! Connections that other connections have announced. Any worker may get to see one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::model::Address;

/// The port that is listened on, then the caller's and the listener's address.
pub type Key = (u16, [Address; 2]);

/// A flow holds one announcement at most, so the flow table bounds this one.
pub struct Expected<T> {
    table: Mutex<BTreeMap<Key, Arc<T>>>,
    /// The entries by port, which spares other connections the lock.
    counts: [AtomicU32; 1 << 16],
}

/// Holds until it is dropped or claimed.
pub struct Announcement<T: 'static> {
    pub key: Key,
    value: Arc<T>,
    among: &'static Expected<T>,
}

impl<T> Drop for Announcement<T> {
    fn drop(&mut self) {
        self.among.remove(self.key, |value| Arc::ptr_eq(value, &self.value));
    }
}

impl<T> Expected<T> {
    pub const fn none() -> Self {
        Self { table: Mutex::new(BTreeMap::new()), counts: [const { AtomicU32::new(0) }; 1 << 16] }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Key, Arc<T>>> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn may_have(&self, key: Key) -> bool {
        self.counts[usize::from(key.0)].load(Ordering::Acquire) > 0
    }

    pub fn announce(&'static self, key: Key, value: T) -> Announcement<T> {
        let (value, mut table) = (Arc::new(value), self.lock());
        if table.insert(key, value.clone()).is_none() {
            self.counts[usize::from(key.0)].fetch_add(1, Ordering::Release);
        }
        Announcement { key, value, among: self }
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<Arc<T>> {
        self.may_have(key).then(|| self.lock().get(&key).cloned())?
    }

    pub fn claim(&self, key: Key) -> Option<Arc<T>> {
        self.remove(key, |_| true)
    }

    fn remove(&self, key: Key, is_meant: impl FnOnce(&Arc<T>) -> bool) -> Option<Arc<T>> {
        let mut table = self.may_have(key).then(|| self.lock())?;
        table.get(&key).filter(|value| is_meant(value))?;
        self.counts[usize::from(key.0)].fetch_sub(1, Ordering::Release);
        table.remove(&key)
    }
}
