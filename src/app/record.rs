//! Builds the objects that protocols add to EVE records.

use serde_json::{Map, Value as Json};

use super::{FieldId, Side};

/// A protocol's object, and any others that go beside it.
#[derive(Debug, Default)]
pub(super) struct Record(pub Map<String, Json>, pub Map<String, Json>);

impl Record {
    pub fn of(fill: impl FnOnce(&mut Self)) -> Self {
        let mut record = Self::default();
        fill(&mut record);
        record
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Leaves out what is `None`, an empty list or an empty object.
    pub fn set(&mut self, key: &str, value: impl Into<Json>) {
        match value.into() {
            Json::Null => {}
            Json::Array(list) if list.is_empty() => {}
            Json::Object(object) if object.is_empty() => {}
            value => drop(self.0.insert(key.into(), value)),
        }
    }

    pub fn text<'a>(&mut self, key: &str, bytes: impl Into<Option<&'a [u8]>>) {
        self.set(key, bytes.into().map(String::from_utf8_lossy));
    }

    pub fn beside(&mut self, key: &str, object: Self) {
        self.1.extend((!object.is_empty()).then(|| (key.into(), object.into())));
    }

    /// All values of a field, as text.
    pub fn list(&mut self, key: &str, side: &Side, field: FieldId) {
        self.set(
            key,
            side.values(field).map(|value| String::from_utf8_lossy(value.bytes)).collect::<Vec<_>>(),
        );
    }

    /// The first value of each field, as text.
    pub fn texts(&mut self, side: &Side, fields: &[(&str, FieldId)]) {
        fields.iter().for_each(|&(key, field)| self.text(key, side.bytes(field)));
    }
}

impl From<Record> for Json {
    fn from(record: Record) -> Self {
        Self::Object(record.0)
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

/// Replaces what `write` appends by its MD5 digest in hexadecimal, as fingerprints are given.
pub(super) fn push_md5(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write(out);
    let digest = <md5::Md5 as md5::Digest>::digest(&out[start..]);
    out.truncate(start);
    push_hex(out, &digest, "");
}

/// The name of a number, from a table that rules use too.
pub(super) fn name_of(table: &[(&'static str, u64)], number: impl Into<u64>) -> Option<&'static str> {
    let number = number.into();
    table.iter().find(|entry| entry.1 == number).map(|entry| entry.0)
}
