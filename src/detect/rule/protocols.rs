//! Sets of protocols, and the keywords that the application parsers offer.

use std::collections::BTreeMap;
use std::ops::{BitAnd, BitOr};
use std::sync::LazyLock;

use crate::app::{Detection, Field, FieldId, Predicate, ProtocolId};
use crate::model::{Direction, protocol};

/// Application protocols, and the two states of a flow that has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ProtocolSet(u64);

impl ProtocolSet {
    pub const NONE: Self = Self(0);
    pub const ANY: Self = Self(u64::MAX);
    pub const UNKNOWN: Self = Self(1 << 63);
    pub const FAILED: Self = Self(1 << 62);

    #[inline]
    pub fn only(protocol: ProtocolId) -> Self {
        Self(1 << protocol.index())
    }

    #[inline]
    pub fn of(detection: Detection) -> Self {
        match detection {
            Detection::Pending => Self::UNKNOWN,
            Detection::Failed => Self::FAILED,
            Detection::Known(protocol) => Self::only(protocol),
        }
    }

    /// Empty if no protocol has the name.
    pub fn named(name: &str) -> Self {
        let has_name = |id: &ProtocolId| id.get().names.iter().any(|known| known.eq_ignore_ascii_case(name));
        ProtocolId::all().filter(has_name).collect()
    }

    #[inline]
    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn iter(self) -> impl Iterator<Item = ProtocolId> {
        ProtocolId::all().filter(move |&id| self.meets(Self::only(id)))
    }

    pub fn transports(self) -> Transports {
        if self == Self::ANY {
            return Transports::ANY;
        }
        Transports::matching(|number| match number {
            protocol::TCP => self.iter().any(|id| id.get().tcp),
            protocol::UDP => self.iter().any(|id| id.get().udp),
            _ => false,
        })
    }
}

impl FromIterator<ProtocolId> for ProtocolSet {
    fn from_iter<I: IntoIterator<Item = ProtocolId>>(ids: I) -> Self {
        ids.into_iter().fold(Self::NONE, |set, id| set | Self::only(id))
    }
}

impl BitOr for ProtocolSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for ProtocolSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// IP protocol numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Transports([u64; 4]);

impl Transports {
    pub const ANY: Self = Self([u64::MAX; 4]);

    pub fn of(numbers: &[u8]) -> Self {
        numbers.iter().copied().collect()
    }

    pub fn matching(test: impl Fn(u8) -> bool) -> Self {
        (0..=u8::MAX).filter(|&number| test(number)).collect()
    }

    #[inline]
    pub fn has(&self, number: u8) -> bool {
        self.0[usize::from(number / 64)] >> (number % 64) & 1 != 0
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    pub fn keep(&mut self, others: Self) {
        self.0.iter_mut().zip(others.0).for_each(|(word, other)| *word &= other);
    }
}

impl FromIterator<u8> for Transports {
    fn from_iter<I: IntoIterator<Item = u8>>(numbers: I) -> Self {
        let mut words = [0; 4];
        numbers.into_iter().for_each(|number| words[usize::from(number / 64)] |= 1 << (number % 64));
        Self(words)
    }
}

/// A name under which one or more protocols offer a field.
#[derive(Debug)]
pub struct AppKeyword {
    pub name: &'static str,
    pub protocols: ProtocolSet,
    /// By protocol.
    fields: Vec<Option<FieldId>>,
    pub predicate: Option<&'static Predicate>,
    /// It follows the `content` that it applies to.
    pub is_modifier: bool,
}

/// By name, and by whether it names a frame.
static KEYWORDS: LazyLock<[BTreeMap<&str, AppKeyword>; 2]> = LazyLock::new(|| {
    let mut tables = [BTreeMap::new(), BTreeMap::new()];
    for protocol in ProtocolId::all() {
        let mut add = |name, field: FieldId, predicate, is_modifier| {
            let is_frame = protocol.get().fields[usize::from(field)].kind == crate::app::Kind::Frame;
            let keyword = tables[usize::from(is_frame)].entry(name).or_insert_with(|| AppKeyword {
                name,
                protocols: ProtocolSet::NONE,
                fields: vec![None; ProtocolId::all().count()],
                predicate,
                is_modifier,
            });
            keyword.protocols = keyword.protocols | ProtocolSet::only(protocol);
            keyword.fields[protocol.index()] = Some(field);
        };
        for predicate in protocol.get().predicates {
            predicate.names.iter().for_each(|&name| add(name, predicate.field, Some(predicate), false));
        }
        for (field, id) in protocol.get().fields.iter().zip(0..) {
            field.names.iter().for_each(|&name| add(name, id, None, false));
            field.modifier.into_iter().for_each(|name| add(name, id, None, true));
        }
    }
    tables
});

impl AppKeyword {
    pub fn named(name: &str) -> Option<&'static Self> {
        KEYWORDS[0].get(name)
    }

    pub fn frame(name: &str) -> Option<&'static Self> {
        KEYWORDS[1].get(name)
    }

    /// All but frames, in the order of their names.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        KEYWORDS[0].values()
    }

    #[inline]
    pub fn field(&self, protocol: ProtocolId) -> Option<(FieldId, &'static Field)> {
        self.fields[protocol.index()].map(|id| (id, &protocol.get().fields[usize::from(id)]))
    }

    /// The field as the first of these protocols that has it describes it.
    pub fn field_among(&self, protocols: ProtocolSet) -> &'static Field {
        let mut fields = protocols.iter().chain(self.protocols.iter()).filter_map(|id| self.field(id));
        fields.next().expect("a keyword comes from a protocol").1
    }

    pub fn exists(&self, protocol: ProtocolId, direction: Direction) -> bool {
        self.field(protocol).is_some_and(|(_, field)| field.exists(direction))
    }
}

/// Spellings of one field are equal.
impl PartialEq for AppKeyword {
    fn eq(&self, other: &Self) -> bool {
        self.fields == other.fields
    }
}
