//! The name that a header gives a file. Receivers differ in how they read one, so rules see each reading.

use memchr::memmem;

use super::head::{hex_byte, is, leading_number, parameters, split};
use super::mime::Encoding;
use crate::flow::effort;

const BYTE_EFFORT: usize = 4;

/// The different values that a receiver may take for the parameter. The first as it is written comes first.
pub fn readings(header: &[u8], name: &str) -> Vec<Vec<u8>> {
    effort::spend(header.len() * BYTE_EFFORT);
    let (mut first, mut last, mut pieces) = (None, None, Vec::new());
    for (key, value) in parameters(header) {
        match split(key, b'*') {
            None if is(key, name) => (first, last) = (first.or(Some(value)), Some(value)),
            Some((stem, number)) if is(stem, name) => {
                pieces.push((leading_number(number, 10).unwrap_or(0), key.ends_with(b"*"), value))
            }
            _ => {}
        }
    }
    let written = [first, last].map(|value| value.map(<[u8]>::to_vec));
    let mut readings = Vec::new();
    for reading in written.into_iter().chain([first.and_then(decode_words), join(pieces)]).flatten() {
        if !readings.contains(&reading) {
            readings.push(reading);
        }
    }
    readings
}

/// RFC 2231. Each piece has its number, and whether it has escapes.
fn join(mut pieces: Vec<(u64, bool, &[u8])>) -> Option<Vec<u8>> {
    pieces.sort_by_key(|piece| piece.0);
    let (_, is_escaped, start) = pieces.first_mut()?;
    let mut charset = &[][..];
    if *is_escaped
        && let Some((label, rest)) = split(start, b'\'')
        && let Some((_language, rest)) = split(rest, b'\'')
    {
        (charset, *start) = (label, rest);
    }
    let mut name = Vec::new();
    for (_, is_escaped, mut text) in pieces {
        while let [byte, rest @ ..] = text {
            let escaped = hex_byte(rest).filter(|_| is_escaped && *byte == b'%');
            name.push(escaped.unwrap_or(*byte));
            text = if escaped.is_some() { &rest[2..] } else { rest };
        }
    }
    Some(to_utf8(charset, &name))
}

/// RFC 2047, which mail programs use in parameters too. `None` if the text has no such word.
fn decode_words(mut text: &[u8]) -> Option<Vec<u8>> {
    let (mut name, mut has_word) = (Vec::new(), false);
    while let Some(start) = memmem::find(text, b"=?")
        && let Some((charset, [letter, b'?', rest @ ..])) = split(&text[start + 2..], b'?')
        && let Some(end) = memmem::find(rest, b"?=")
    {
        // The space between two words only separates them.
        if !(has_word && text[..start].trim_ascii().is_empty()) {
            name.extend_from_slice(&text[..start]);
        }
        let mut encoding =
            if letter | 0x20 == b'b' { Encoding::Base64(0, 0) } else { Encoding::Quoted(Vec::new()) };
        let coded: Vec<_> = rest[..end].iter().map(|&byte| if byte == b'_' { b' ' } else { byte }).collect();
        name.extend(to_utf8(charset, encoding.decode(&coded, &mut Vec::new()).0));
        (text, has_word) = (&rest[end + 2..], true);
    }
    has_word.then(|| [&name, text].concat())
}

fn to_utf8(charset: &[u8], text: &[u8]) -> Vec<u8> {
    match encoding_rs::Encoding::for_label_no_replacement(charset) {
        // UTF-8 stays as it is, since a word may end inside a letter.
        Some(encoding) if encoding != encoding_rs::UTF_8 => encoding.decode(text).0.as_bytes().into(),
        _ => text.into(),
    }
}

#[test]
fn each_way_to_write_a_name_is_read() {
    let cases: [(&str, &[&str]); 8] = [
        ("inline; name=a", &[]),
        ("a; FileName=\"a;b\"", &["a;b"]),
        ("a; filename=a.txt; filename=b; filename=a.php", &["a.txt", "a.php"]),
        ("a; filename*=UTF-8'en'%c3%a9%2Eexe%; filename=e", &["e", "\u{e9}.exe%"]),
        ("a; filename*2=e%41; filename*0*=latin1''%e9; filename*1*=%2eex", &["\u{e9}.exe%41"]),
        (
            "a; filename=\"=?utf-8?B?YS4=?= =?latin1?q?=E9_x?=e\"",
            &["=?utf-8?B?YS4=?= =?latin1?q?=E9_x?=e", "a.\u{e9} xe"],
        ),
        ("a; filename=\"=?utf-16be?b?AGE=?=\"", &["=?utf-16be?b?AGE=?=", "a"]),
        ("a; filename=\"=?a?b\"", &["=?a?b"]),
    ];
    for (header, expected) in cases {
        let found = readings(header.as_bytes(), "filename");
        assert_eq!(Vec::from_iter(found.iter().map(|name| String::from_utf8_lossy(name))), expected);
    }
}
