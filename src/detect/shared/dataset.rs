//! A named set of values that rules test and change.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use ahash::AHashMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// What an entry costs besides its bytes.
const ENTRY_COST: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatasetKind {
    String,
    /// A digest of this many bytes.
    Digest(usize),
    Ipv4,
    /// Either family.
    Ip,
}

impl DatasetKind {
    /// Reads a value as a file of plain text gives it; a string is in base64 there.
    pub fn decode(self, text: &str) -> Result<Vec<u8>, String> {
        let (value, expected) = match self {
            Self::String => (STANDARD.decode(text).ok(), "base64 text"),
            Self::Digest(len) => (
                hex::decode(text).ok().filter(|digest| digest.len() == len),
                "a hexadecimal hash of this type",
            ),
            Self::Ipv4 => (text.parse().ok().map(|ip: Ipv4Addr| ip.octets().into()), "an IPv4 address"),
            Self::Ip => {
                let octets = |ip: IpAddr| match ip.to_canonical() {
                    IpAddr::V4(ip) => ip.octets().into(),
                    IpAddr::V6(ip) => ip.octets().into(),
                };
                (text.parse().ok().map(octets), "an IP address")
            }
        };
        value.ok_or_else(|| format!("`{text}` is not {expected}"))
    }

    fn encode(self, value: &[u8]) -> String {
        match (self, <[u8; 4]>::try_from(value), <[u8; 16]>::try_from(value)) {
            (Self::String, ..) => STANDARD.encode(value),
            (Self::Ipv4 | Self::Ip, Ok(octets), _) => Ipv4Addr::from(octets).to_string(),
            (Self::Ip, _, Ok(octets)) => Ipv6Addr::from(octets).to_string(),
            _ => hex::encode(value),
        }
    }

    pub fn admits(self, value: &[u8]) -> bool {
        match self {
            Self::String => !value.is_empty(),
            Self::Digest(len) => value.len() == len,
            Self::Ipv4 => value.len() == 4,
            Self::Ip => matches!(value.len(), 4 | 16),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Entry {
    pub reputation: u16,
    /// JSON text that alerts show.
    pub context: Option<Box<str>>,
}

pub type Entries = AHashMap<Box<[u8]>, Entry>;
/// Whether each value was added or removed.
pub type Changes = AHashMap<Box<[u8]>, bool>;

#[derive(Debug, Default)]
struct Contents {
    entries: Entries,
    /// Memory taken by what rules added.
    added: u64,
    /// Since the `state` file was last read or written.
    changes: Changes,
}

impl Contents {
    /// Two opposite changes are none.
    fn note(&mut self, value: &[u8], is_added: bool) {
        if self.changes.remove(value) != Some(!is_added) {
            self.changes.insert(value.into(), is_added);
        }
    }
}

#[derive(Debug)]
pub struct Dataset {
    pub kind: DatasetKind,
    /// The name under which alerts show an entry's context.
    pub context_key: Option<String>,
    pub save_to: Option<PathBuf>,
    /// It is read from the file that it is saved to.
    pub is_state: bool,
    memcap: u64,
    contents: RwLock<Contents>,
}

impl Dataset {
    pub fn new(kind: DatasetKind, entries: Entries, memcap: u64) -> Self {
        let contents = RwLock::new(Contents { entries, ..Contents::default() });
        Self { kind, context_key: None, save_to: None, is_state: false, memcap, contents }
    }

    fn read(&self) -> RwLockReadGuard<'_, Contents> {
        self.contents.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Contents> {
        self.contents.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// A `state` set also keeps each new value among its changes.
    fn cost(&self, value: &[u8]) -> u64 {
        (value.len() as u64 + ENTRY_COST) << u8::from(self.is_state)
    }

    pub fn get(&self, value: &[u8]) -> Option<Entry> {
        self.read().entries.get(value).cloned()
    }

    /// Whether the value was new, or `None` if there is no room for it.
    pub fn insert(&self, value: &[u8]) -> Option<bool> {
        if self.read().entries.contains_key(value) {
            return Some(false);
        }
        let mut contents = self.write();
        contents.added = Some(contents.added + self.cost(value)).filter(|&sum| sum <= self.memcap)?;
        let is_new = contents.entries.insert(value.into(), Entry::default()).is_none();
        if is_new && self.is_state {
            contents.note(value, true);
        }
        Some(is_new)
    }

    /// Whether the value was there.
    pub fn remove(&self, value: &[u8]) -> bool {
        let mut contents = self.write();
        let removed = contents.entries.remove(value).is_some();
        if removed {
            contents.added = contents.added.saturating_sub(self.cost(value));
        }
        if removed && self.is_state {
            contents.note(value, false);
        }
        removed
    }

    pub fn changes(&self) -> Changes {
        self.read().changes.clone()
    }

    pub fn apply(&self, changes: &Changes) {
        for (value, &is_added) in changes {
            if is_added { _ = self.insert(value) } else { _ = self.remove(value) }
        }
    }

    /// Whether it differs from the other only by its changes.
    pub fn stems_from(&self, other: &Self) -> bool {
        let (own, other) = (self.read(), other.read());
        let mut values = own.entries.keys().chain(other.entries.keys());
        values.all(|value| {
            own.entries.get(value) == other.entries.get(value) || own.changes.contains_key(value)
        })
    }

    /// For those that have been saved. One that was undone meanwhile is then a change itself.
    pub fn forget_changes(&self, saved: &Changes) {
        saved.iter().for_each(|(value, is_added)| self.write().note(value, !is_added));
    }

    /// The contents as a file holds them.
    pub fn to_text(&self) -> String {
        self.text(&self.read().entries)
    }

    /// The same for other entries, once they have been changed.
    pub fn to_text_of(&self, mut entries: Entries, changes: &Changes) -> String {
        for (value, &is_added) in changes {
            if is_added {
                entries.entry(value.clone()).or_default();
            } else {
                entries.remove(value);
            }
        }
        self.text(&entries)
    }

    fn text(&self, entries: &Entries) -> String {
        let line = |value: &[u8], entry: &Entry| {
            let reputation: Cow<str> =
                if entry.reputation == 0 { "".into() } else { format!(",{}", entry.reputation).into() };
            format!("{}{reputation}\n", self.kind.encode(value))
        };
        let mut lines: Vec<_> = entries.iter().map(|(value, entry)| line(value, entry)).collect();
        lines.sort_unstable();
        lines.concat()
    }
}

impl Hash for Dataset {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let contents = self.read();
        let mut entries = Vec::from_iter(&contents.entries);
        entries.sort_unstable_by_key(|&(value, _)| value);
        entries.hash(state);
    }
}
