//! Keeps text from users or the network from acting on a terminal or a line-based log.

use std::borrow::Cow;

/// Control characters, and the marks that reorder or break a line.
pub(super) fn acts(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes what acts.
pub fn printable(text: &str) -> Cow<'_, str> {
    // The first test has no branch for each byte.
    if text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~')) || !text.contains(acts) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if acts(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// The same for a message that has lines of its own.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_only_what_acts() {
        assert_eq!(super::printable("é \"ok\""), "é \"ok\"");
        assert_eq!(super::printable("a\n\x1b[2J\u{202e}"), "a\\n\\u{1b}[2J\\u{202e}");
    }
}
