//! Remembers which rules a field's short values brought up, since most of them come again and again.

use crate::app::{FieldId, ProtocolId};
use crate::detect::compile::RuleId;
use crate::model::Direction;
use crate::model::ascii::short_word;

const PLACES: usize = 512;
/// With these, an entry fills two cache lines.
const MAX_BYTES: usize = 72;
const MAX_RULES: usize = 12;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Entry {
    /// Zero is no value's.
    label: u32,
    count: u32,
    bytes: [u8; MAX_BYTES],
    rules: [RuleId; MAX_RULES],
}

pub(super) struct Familiar(Box<[Entry]>);

impl Default for Familiar {
    fn default() -> Self {
        Self(vec![Entry { label: 0, count: 0, bytes: [0; _], rules: [0; _] }; PLACES].into())
    }
}

/// A value that is short enough to be remembered.
pub(super) struct Key<'a> {
    /// Its field and its length.
    label: u32,
    bytes: &'a [u8],
    place: usize,
}

impl<'a> Key<'a> {
    #[inline]
    pub fn new(protocol: ProtocolId, direction: Direction, field: FieldId, bytes: &'a [u8]) -> Option<Self> {
        let len = Some(bytes.len()).filter(|&len| len <= MAX_BYTES)?;
        let label =
            u32::from_le_bytes([len as u8, field, protocol.index() as u8, 1 + direction.index() as u8]);
        // It has no secret, so that a replay is metered alike each time. A collision only costs a scan.
        let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let last = bytes.last_chunk().map_or_else(|| short_word(bytes), |&word| u64::from_le_bytes(word));
        let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let hash = words.fold(mix(label.into(), last), mix);
        Some(Self { label, bytes, place: (hash >> (u64::BITS - PLACES.ilog2())) as usize })
    }
}

impl Familiar {
    #[inline]
    pub fn recall(&self, key: &Key) -> Option<&[RuleId]> {
        let entry = &self.0[key.place];
        (entry.label == key.label && entry.bytes.starts_with(key.bytes))
            .then(|| &entry.rules[..entry.count as usize])
    }

    #[inline]
    pub fn remember(&mut self, key: &Key, rules: &[RuleId]) {
        if rules.len() <= MAX_RULES {
            let entry = &mut self.0[key.place];
            (entry.label, entry.count) = (key.label, rules.len() as u32);
            entry.bytes[..key.bytes.len()].copy_from_slice(key.bytes);
            entry.rules[..rules.len()].copy_from_slice(rules);
        }
    }
}

#[test]
fn only_the_same_bytes_of_the_same_field_are_recalled() {
    let (mut familiar, mut random) = (Familiar::default(), fastrand::Rng::with_seed(1));
    let (protocols, mut known) =
        (Vec::from_iter(ProtocolId::all().take(2)), std::collections::HashMap::new());
    let mut recalled = 0;
    for number in 0..20_000 {
        let (protocol, direction, field) = (random.usize(..2), random.usize(..2), random.u8(..2));
        let mut bytes = vec![0; random.usize(..=MAX_BYTES + 1)];
        let changed = random.usize(..bytes.len() + 1);
        bytes.get_mut(changed).into_iter().for_each(|byte| *byte = 1);
        let Some(key) = Key::new(protocols[protocol], Direction::BOTH[direction], field, &bytes) else {
            continue;
        };
        let rules =
            known
                .entry((protocol, direction, field, bytes.clone()))
                .or_insert(vec![number; random.usize(..15)]);
        recalled += familiar.recall(&key).inspect(|found| assert_eq!(found, rules)).map_or(0, |_| 1);
        familiar.remember(&key, rules);
    }
    assert!(recalled > 500, "{recalled}");
}
