//! Builds the objects that protocols add to EVE records.

use super::{FieldId, Side};
use crate::model::json::{Json, Members, Text};

/// A protocol's object.
#[derive(Debug, Default)]
pub struct Record {
    pub own: Members,
    /// What EVE has beside it, such as `email` beside `smtp`.
    pub companions: Members,
    /// It is for the protocol's own records, not for an alert.
    pub(super) is_logged: bool,
    /// Objects that are logged in its place, each in a record of its own.
    pub parts: Vec<Record>,
    /// The number by which an answer names its question.
    pub question: Option<u64>,
}

impl Record {
    pub(super) fn of(fill: impl FnOnce(&mut Self)) -> Self {
        let mut record = Self::default();
        fill(&mut record);
        record
    }

    pub fn is_empty(&self) -> bool {
        self.own.is_empty()
    }

    /// Leaves out what is `None`, an empty list or an empty object. Each key is for one call only.
    #[inline(always)]
    pub(super) fn set(&mut self, key: &'static str, value: impl Json) {
        self.own.put(key, value);
    }

    #[inline]
    pub(super) fn text<'a>(&mut self, key: &'static str, bytes: impl Into<Option<&'a [u8]>>) {
        self.set(key, bytes.into().map(Text));
    }

    pub(super) fn beside(&mut self, key: &str, object: Self) {
        self.companions.put_named(key, object);
    }

    /// All values of a field, as text.
    pub(super) fn list(&mut self, key: &'static str, side: &Side, field: FieldId) {
        self.set(key, side.values(field).map(|value| Text(value.bytes)).collect::<Vec<_>>());
    }

    /// The first value of each field, as text.
    pub(super) fn texts(&mut self, side: &Side, fields: &[(&'static str, FieldId)]) {
        fields.iter().for_each(|&(key, field)| self.text(key, side.bytes(field)));
    }
}

impl Json for Record {
    fn write(&self, out: &mut Vec<u8>) {
        self.own.write(out);
    }

    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

/// Appends bytes in lower-case hexadecimal, with `between` between them.
pub(super) fn push_hex(out: &mut Vec<u8>, bytes: &[u8], between: &str) {
    for (index, byte) in bytes.iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(between.as_bytes());
        }
        out.extend([byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]));
    }
}

/// Appends the MD5 digest of `text` in hexadecimal, as fingerprints are given.
pub(super) fn push_md5(out: &mut Vec<u8>, text: &[u8]) {
    push_hex(out, &<md5::Md5 as md5::Digest>::digest(text), "");
}

/// The name of a number, from a table that rules use too.
pub(super) fn name_of(table: &[(&'static str, u64)], number: impl Into<u64>) -> Option<&'static str> {
    let number = number.into();
    table.iter().find(|entry| entry.1 == number).map(|entry| entry.0)
}
