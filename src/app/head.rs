//! Lines and blocks of `Name: value` headers, as HTTP, SIP and mail have them.

use std::borrow::Cow;
use std::mem;

use memchr::{memchr, memchr_iter};
use smallvec::SmallVec;

use super::Reader;
use crate::flow::effort;
use crate::model::ascii::same_but_for_case;

/// The most bytes of a line or a block of headers.
pub(super) const MAX_HEAD: usize = 1 << 20;
pub(super) const MAX_HEADERS: usize = 1024;
pub(super) const HEADER_EFFORT: usize = 90;

/// Collects text that arrives in pieces. What arrives in one is not copied.
#[derive(Debug, Default)]
pub(super) struct Gather(pub Vec<u8>);

impl Gather {
    /// A line with its end, or the first [`MAX_HEAD`] bytes of it.
    #[inline]
    pub fn line<'a>(&mut self, input: &mut Reader<'a>) -> Option<Cow<'a, [u8]>> {
        self.until(memchr(b'\n', input.0), input)
    }

    /// Lines up to and with an empty one, or the first [`MAX_HEAD`] bytes of them.
    #[inline]
    pub fn block<'a>(&mut self, input: &mut Reader<'a>) -> Option<Cow<'a, [u8]>> {
        self.until(blank_line(&self.0, input.0), input)
    }

    #[inline]
    fn until<'a>(&mut self, last: Option<usize>, input: &mut Reader<'a>) -> Option<Cow<'a, [u8]>> {
        let room = MAX_HEAD - self.0.len();
        let part = input.take_up_to(last.map_or(room, |last| room.min(last + 1)));
        if self.0.is_empty() && last.is_some() {
            return Some(Cow::Borrowed(part));
        }
        self.0.extend_from_slice(part);
        (last.is_some() || part.len() == room).then(|| Cow::Owned(mem::take(&mut self.0)))
    }
}

/// Where in `bytes` the first empty line ends, if they continue `earlier`.
#[inline]
pub(super) fn blank_line(earlier: &[u8], bytes: &[u8]) -> Option<usize> {
    let before = |at: usize, back: usize| match at.checked_sub(back) {
        Some(index) => bytes[index],
        None => earlier.len().checked_sub(back - at).map_or(b'\n', |index| earlier[index]),
    };
    memchr_iter(b'\n', bytes)
        .find(|&at| before(at, 1) == b'\n' || before(at, 1) == b'\r' && before(at, 2) == b'\n')
}

/// A line without its end.
#[inline]
pub(super) fn chomp(mut line: &[u8]) -> &[u8] {
    while let [rest @ .., b'\r' | b'\n'] = line {
        line = rest;
    }
    line
}

#[inline]
pub(super) fn trim(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = text {
        text = rest;
    }
    text
}

/// The text before and after the first `separator`.
#[inline]
pub(super) fn split(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    text.iter().position(|&byte| byte == separator).map(|at| (&text[..at], &text[at + 1..]))
}

/// The first word, and what follows the white space after it.
#[inline]
pub(super) fn word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

#[inline(always)]
pub(super) fn is(text: &[u8], name: &str) -> bool {
    same_but_for_case(text, name.as_bytes())
}

#[inline]
pub(super) fn starts_with(text: &[u8], prefix: &str) -> bool {
    text.get(..prefix.len()).is_some_and(|start| is(start, prefix))
}

pub(super) fn contains(text: &[u8], part: &str) -> bool {
    text.windows(part.len()).any(|window| is(window, part))
}

/// The number that the text starts with.
pub(super) fn leading_number(text: &[u8], radix: u32) -> Option<u64> {
    let mut digits = text.iter().map_while(|&byte| char::from(byte).to_digit(radix)).map(u64::from);
    let first = digits.next()?;
    digits.try_fold(first, |number, digit| number.checked_mul(radix.into())?.checked_add(digit))
}

/// The byte that two hexadecimal digits at the start stand for.
#[inline]
pub(super) fn hex_byte(text: &[u8]) -> Option<u8> {
    let digit = |at: usize| char::from(*text.get(at)?).to_digit(16);
    Some((digit(0)? << 4 | digit(1)?) as u8)
}

/// A parameter's first value in a header such as `form-data; filename="a;b"`.
pub(super) fn parameter<'a>(header: &'a [u8], name: &str) -> Option<&'a [u8]> {
    parameters(header).find(|(key, _)| is(key, name)).map(|(_, value)| value)
}

/// Each name and its value.
pub(super) fn parameters(mut header: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        loop {
            let end = header.iter().position(|byte| b";=".contains(byte))?;
            let (key, rest) = (trim(&header[..end]), &header[end + 1..]);
            if header[end] == b';' {
                header = rest;
                continue;
            }
            let value;
            (value, header) = match rest.trim_ascii_start() {
                [b'"', quoted @ ..] => {
                    let mut escaped = false;
                    let closes = |&byte: &u8| {
                        !mem::replace(&mut escaped, false) && {
                            escaped = byte == b'\\';
                            byte == b'"'
                        }
                    };
                    quoted.split_at(quoted.iter().position(closes).unwrap_or(quoted.len()))
                }
                bare => split(bare, b';').map_or((trim(bare), &[][..]), |(value, rest)| (trim(value), rest)),
            };
            return Some((key, value));
        }
    })
}

#[derive(Clone, Debug)]
pub(super) struct Header<'a> {
    pub name: &'a [u8],
    pub value: Cow<'a, [u8]>,
}

/// What was irregular about a block.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Flaws {
    pub missing_colon: bool,
    pub bad_name: bool,
    pub bad_folding: bool,
    pub too_many: bool,
}

#[derive(Debug, Default)]
pub(super) struct Headers<'a> {
    pub list: SmallVec<Header<'a>, 16>,
    pub flaws: Flaws,
    /// A bit for the length of each name.
    lengths: u64,
}

impl<'a> FromIterator<Header<'a>> for Headers<'a> {
    fn from_iter<I: IntoIterator<Item = Header<'a>>>(all: I) -> Self {
        let mut headers = Self::default();
        all.into_iter().for_each(|header| headers.push(header));
        headers
    }
}

impl<'a> Headers<'a> {
    /// A line without a colon is a value with an empty name.
    pub fn parse(block: &'a [u8]) -> Self {
        let mut headers = Self::default();
        let mut start = 0;
        for end in memchr_iter(b'\n', block).chain([block.len()]) {
            let line = chomp(block.get(start..end).unwrap_or_default());
            start = end + 1;
            if let [b' ' | b'\t', ..] = line {
                if let Some(last) = headers.list.last_mut() {
                    last.value.to_mut().extend_from_slice(line.trim_ascii_end());
                    continue;
                }
                headers.flaws.bad_folding = true;
            }
            if headers.list.len() == MAX_HEADERS || effort::is_exhausted() {
                headers.flaws.too_many = !line.is_empty();
                break;
            }
            if !line.is_empty() {
                headers.add(line);
            }
        }
        headers
    }

    #[inline]
    fn add(&mut self, line: &'a [u8]) {
        // Looking for repeated names compares each with all before it.
        effort::spend(HEADER_EFFORT + self.list.len() / 2);
        let parts = split(line, b':');
        let (written, value) = parts.unwrap_or((&[], line));
        let name = trim(written);
        self.flaws.missing_colon |= parts.is_none();
        self.flaws.bad_name |= parts.is_some() && (name.is_empty() || name.len() < written.len());
        self.push(Header { name, value: trim(value).into() });
    }

    #[inline]
    fn push(&mut self, header: Header<'a>) {
        self.lengths |= 1 << (header.name.len() % 64);
        self.list.push(header);
    }

    /// False if no two names are equally long.
    pub fn may_repeat(&self) -> bool {
        self.list.len() > self.lengths.count_ones() as usize
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.list.iter().filter(move |header| is(header.name, name)).map(|header| &*header.value)
    }

    /// Most names that are asked for are absent, and no other is as long.
    #[inline(always)]
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        if self.lengths >> (name.len() % 64) & 1 == 0 {
            return None;
        }
        self.list.iter().find(|header| is(header.name, name)).map(|header| &*header.value)
    }
}
