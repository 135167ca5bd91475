//! The data connections that control connections have announced. Any worker may get to see one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::model::Address;

/// The port that is listened on, then the caller's and the listener's address.
pub type Key = (u16, [Address; 2]);

/// What a data connection is for.
#[derive(Clone, Debug, Default)]
pub struct Purpose {
    pub command: u64,
    pub name: Vec<u8>,
}

/// A control connection has one entry at most, so the flow table bounds this one.
static ANNOUNCED: Mutex<BTreeMap<Key, Arc<Purpose>>> = Mutex::new(BTreeMap::new());
/// The entries by port, which spares other connections the lock.
static COUNTS: [AtomicU32; 1 << 16] = [const { AtomicU32::new(0) }; 1 << 16];

fn announced() -> MutexGuard<'static, BTreeMap<Key, Arc<Purpose>>> {
    ANNOUNCED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds until it is dropped or claimed.
pub struct Announcement(pub Key, Arc<Purpose>);

impl Announcement {
    pub fn new(key: Key, purpose: Purpose) -> Self {
        let (purpose, mut table) = (Arc::new(purpose), announced());
        if table.insert(key, purpose.clone()).is_none() {
            COUNTS[usize::from(key.0)].fetch_add(1, Ordering::Release);
        }
        Self(key, purpose)
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        remove(self.0, |purpose| Arc::ptr_eq(purpose, &self.1));
    }
}

fn remove(key: Key, is_meant: impl FnOnce(&Arc<Purpose>) -> bool) -> Option<Arc<Purpose>> {
    if COUNTS[usize::from(key.0)].load(Ordering::Acquire) == 0 {
        return None;
    }
    let mut table = announced();
    table.get(&key).filter(|purpose| is_meant(purpose))?;
    COUNTS[usize::from(key.0)].fetch_sub(1, Ordering::Release);
    table.remove(&key)
}

pub fn is_announced(key: Key) -> bool {
    COUNTS[usize::from(key.0)].load(Ordering::Acquire) > 0 && announced().contains_key(&key)
}

pub fn claim(key: Key) -> Option<Arc<Purpose>> {
    remove(key, |_| true)
}
