//! JSON that is written as text straight away. Logs have too many records to build a tree for each.

use core::fmt::NumBuffer;
use std::borrow::Cow;
use std::io::{self, Write};

use serde_json::ser::Formatter;
use serde_json::{Map, Serializer, Value};

use super::text::acts;

/// Most objects fit in this, and so are allocated once.
const USUAL_LEN: usize = 512;
/// Of those that the code spells out.
const MAX_NAME: usize = 61;

pub trait Json {
    fn write(&self, out: &mut Vec<u8>);

    /// Whether an object is better off without it: it is `None`, or an empty list or object.
    fn is_absent(&self) -> bool {
        false
    }
}

/// The members of an object, each followed by a comma.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members(Vec<u8>);

/// Bytes that may not be UTF-8.
pub struct Text<'a>(pub &'a [u8]);

/// A string that the code spells out, and that needs no escapes.
pub struct Word(pub &'static str);

/// A string that `.0` writes, and that needs no escapes.
pub struct Plain<F>(pub F);

#[inline]
fn close(out: &mut Vec<u8>, bracket: u8) {
    out.pop_if(|last| *last == b',');
    out.push(bracket);
}

impl Members {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In bytes of text.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn reserve(&mut self, len: usize) {
        self.0.reserve(len);
    }

    /// Appends an object to `out`.
    #[inline]
    pub fn write_object(out: &mut Vec<u8>, fill: impl FnOnce(&mut Self)) {
        let mut members = Self(std::mem::take(out));
        members.0.push(b'{');
        fill(&mut members);
        *out = members.0;
        close(out, b'}');
    }

    /// For a name that the code spells out. Leaves out what is absent.
    #[inline(always)]
    pub fn put(&mut self, name: &'static str, value: impl Json) {
        if !value.is_absent() {
            self.name(name);
            value.write(&mut self.0);
            self.0.push(b',');
        }
    }

    /// The same for any name.
    pub fn put_named(&mut self, name: &str, value: impl Json) {
        if !value.is_absent() {
            if self.0.capacity() == 0 {
                self.make_room();
            }
            name.write(&mut self.0);
            self.0.push(b':');
            value.write(&mut self.0);
            self.0.push(b',');
        }
    }

    #[inline(always)]
    pub fn nest(&mut self, name: &'static str, fill: impl FnOnce(&mut Self)) {
        self.name(name);
        self.0.push(b'{');
        fill(self);
        close(&mut self.0, b'}');
        self.0.push(b',');
    }

    /// A list of objects, unless there are no items.
    #[inline]
    pub fn list<T>(
        &mut self,
        name: &'static str,
        items: impl Iterator<Item = T>,
        mut fill: impl FnMut(&mut Self, T),
    ) {
        let mut items = items.peekable();
        if items.peek().is_some() {
            self.name(name);
            self.0.push(b'[');
            for item in items {
                Self::write_object(&mut self.0, |members| fill(members, item));
                self.0.push(b',');
            }
            close(&mut self.0, b']');
            self.0.push(b',');
        }
    }

    #[inline(always)]
    fn name(&mut self, name: &'static str) {
        // One test for room, and stores of constants.
        let (start, len) = (self.0.len(), name.len() + 3);
        if self.0.capacity() - start < len {
            self.make_room();
        }
        self.0.extend_from_slice(&[b'"'; MAX_NAME + 3][..len]);
        let text = &mut self.0[start..start + len];
        text[1..len - 2].copy_from_slice(name.as_bytes());
        text[len - 1] = b':';
    }

    #[cold]
    fn make_room(&mut self) {
        self.0.reserve(USUAL_LEN);
    }

    pub fn append(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn to_map(&self) -> Map<String, Value> {
        let mut text = Vec::with_capacity(self.0.len() + 2);
        self.write(&mut text);
        // Only nesting deeper than the parser allows can fail.
        serde_json::from_slice(&text).unwrap_or_default()
    }
}

impl<Name: AsRef<str>, T: Json> Extend<(Name, T)> for Members {
    fn extend<I: IntoIterator<Item = (Name, T)>>(&mut self, members: I) {
        members.into_iter().for_each(|(name, value)| self.put_named(name.as_ref(), value));
    }
}

impl<Name: AsRef<str>, T: Json> FromIterator<(Name, T)> for Members {
    fn from_iter<I: IntoIterator<Item = (Name, T)>>(members: I) -> Self {
        let mut all = Self::default();
        all.extend(members);
        all
    }
}

impl Json for Members {
    fn write(&self, out: &mut Vec<u8>) {
        Self::write_object(out, |members| members.append(self));
    }

    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

pub fn write_with_serde(value: &(impl serde::Serialize + ?Sized), out: &mut Vec<u8>) {
    value.serialize(&mut Serializer::with_formatter(out, Inert)).expect("a vector takes any bytes");
}

/// Also escapes what JSON allows, but a terminal or a reader of lines would act on.
struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, mut text: &str) -> io::Result<()> {
        while let Some((at, acting)) = text.char_indices().find(|&(_, c)| acts(c)) {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(acting))?;
            text = &text[at + acting.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}

impl<F: Fn(&mut Vec<u8>)> Json for Plain<F> {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        out.push(b'"');
        self.0(out);
        out.push(b'"');
    }
}

impl Json for Word {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        debug_assert!(!needs_escapes(self.0.as_bytes()));
        Plain(|out: &mut Vec<u8>| out.extend_from_slice(self.0.as_bytes())).write(out);
    }
}

/// Pieces of a fixed length, the last overlapping the others, compile to vector instructions without a tail.
fn needs_escapes(text: &[u8]) -> bool {
    fn any_in(bytes: &[u8]) -> bool {
        let is_special = |byte: u8| !(b' '..=b'~').contains(&byte) | (byte == b'"') | (byte == b'\\');
        bytes.iter().fold(false, |any, &byte| any | is_special(byte))
    }
    fn by<const LEN: usize>(text: &[u8]) -> Option<bool> {
        let last = text.last_chunk::<LEN>()?;
        Some(any_in(last) || text.as_chunks::<LEN>().0.iter().any(|piece| any_in(piece)))
    }
    by::<16>(text).or_else(|| by::<8>(text)).unwrap_or_else(|| any_in(text))
}

impl Json for Text<'_> {
    fn write(&self, out: &mut Vec<u8>) {
        if needs_escapes(self.0) {
            write_with_serde(&String::from_utf8_lossy(self.0), out);
        } else {
            Plain(|out: &mut Vec<u8>| out.extend_from_slice(self.0)).write(out);
        }
    }
}

macro_rules! written_as {
    ($($kind:ty),*: |$value:ident, $out:ident| $write:expr) => {$(
        impl Json for $kind {
            #[inline]
            fn write(&self, $out: &mut Vec<u8>) {
                let $value = self;
                $write
            }
        }
    )*};
}

written_as!(str, String, Cow<'_, str>: |text, out| Text(text.as_bytes()).write(out));
written_as!(u8, u16, u32, u64, usize, i8, i16, i32, i64: |number, out| {
    match *number {
        0..10 => out.push(b'0' + number.to_le_bytes()[0]),
        _ => out.extend_from_slice(number.format_into(&mut NumBuffer::new()).as_bytes()),
    }
});
written_as!(bool: |truth, out| if *truth { out.extend_from_slice(b"true") } else { out.extend_from_slice(b"false") });

impl Json for Value {
    fn write(&self, out: &mut Vec<u8>) {
        write_with_serde(self, out);
    }

    fn is_absent(&self) -> bool {
        self.is_null()
            || self.as_array().is_some_and(Vec::is_empty)
            || self.as_object().is_some_and(Map::is_empty)
    }
}

impl<T: Json + ?Sized> Json for &T {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        T::write(self, out);
    }

    #[inline]
    fn is_absent(&self) -> bool {
        T::is_absent(self)
    }
}

impl<T: Json> Json for Option<T> {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.write(out),
            None => out.extend_from_slice(b"null"),
        }
    }

    #[inline]
    fn is_absent(&self) -> bool {
        self.as_ref().is_none_or(T::is_absent)
    }
}

impl<T: Json> Json for [T] {
    fn write(&self, out: &mut Vec<u8>) {
        out.push(b'[');
        for item in self {
            item.write(out);
            out.push(b',');
        }
        close(out, b']');
    }

    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

impl<T: Json> Json for Vec<T> {
    fn write(&self, out: &mut Vec<u8>) {
        self[..].write(out);
    }

    fn is_absent(&self) -> bool {
        self.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_bytes_come_back_as_the_same_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..20_000 {
            let byte = |_| if random.u8(..8) == 0 { random.u8(..) } else { random.u8(b' '..=b'~') };
            let bytes: Vec<_> = (0..round % 40).map(byte).collect();
            let (text, mut members) = (String::from_utf8_lossy(&bytes), Members::default());
            members.put_named(&text, vec![Text(&bytes)]);
            assert_eq!(Value::from(members.to_map()), json!({ &*text: [text] }));
        }
    }

    #[test]
    fn what_is_absent_is_left_out() {
        let mut members = Members::default();
        members.put("none", None::<u8>);
        members.put("list", Vec::<u8>::new());
        members.put("object", Members::default());
        members.nest("kept", |inner| inner.put("list", vec![Some(-1), None]));
        members.put("text", "");
        members.list("nothing", 0..0, |inner, number| inner.put("number", number));
        members.list("two", 9..11, |inner, number| inner.put("number", number));
        assert_eq!(
            Value::from(members.to_map()),
            json!({ "kept": { "list": [-1, null] }, "text": "", "two": [{ "number": 9 }, { "number": 10 }] })
        );
    }
}

#[test]
fn what_would_act_on_a_terminal_is_escaped() {
    let mut out = Vec::new();
    "é\u{9b}2J\u{2028}\x7f\n.".write(&mut out);
    assert_eq!(String::from_utf8_lossy(&out), r#""é\u009b2J\u2028\u007f\n.""#);
}
