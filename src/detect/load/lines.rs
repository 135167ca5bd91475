//! Finds rule files, and cuts them into entries.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use crate::detect::parse::Text;

/// One rule or setting, with its continuation lines joined.
pub struct Entry<'a> {
    text: Cow<'a, str>,
    bytewise: bool,
    pub line: usize,
    /// Where each further line starts in the text, and its number.
    breaks: Vec<(usize, usize)>,
}

impl Entry<'_> {
    pub fn text(&self) -> Text<'_> {
        Text { text: &self.text, bytewise: self.bytewise }
    }

    /// The line and column of an offset in the text.
    pub fn place(&self, at: usize) -> (usize, usize) {
        let (start, line) =
            self.breaks.iter().copied().rfind(|&(start, _)| start <= at).unwrap_or((0, self.line));
        // A continuation can fall inside a character.
        (line, self.text.char_indices().filter(|(place, _)| (start..at).contains(place)).count() + 1)
    }
}

pub fn entries(file: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let line_end = if file.contains(&b'\n') { b'\n' } else { b'\r' };
    let ends = memchr::memchr_iter(line_end, file).chain([file.len()]);
    let lines = ends.scan(0, |start, end| Some(&file[std::mem::replace(start, end + 1)..end]));
    // Joined files have a byte order mark in the middle too.
    let lines = lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_end());
    let mut lines = lines.zip(1..).filter(|(line, _)| !line.trim_ascii_start().starts_with(b"#"));
    std::iter::from_fn(move || {
        let (first, line) = lines.find(|(line, _)| !line.is_empty())?;
        let (mut bytes, mut breaks) = (Cow::Borrowed(first), Vec::new());
        let mut latest = first;
        while latest.ends_with(b"\\") {
            bytes.to_mut().pop();
            let Some((more, number)) = lines.next() else { break };
            breaks.push((bytes.len(), number));
            bytes.to_mut().extend_from_slice(more);
            latest = more;
        }
        let widened = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
        let (text, bytewise) = match (&bytes, std::str::from_utf8(first)) {
            (Cow::Borrowed(_), Ok(text)) => (text.into(), false),
            _ => std::str::from_utf8(&bytes)
                .map_or_else(|_| (widened(&bytes).into(), true), |text| (text.to_owned().into(), false)),
        };
        breaks
            .iter_mut()
            .filter(|_| bytewise)
            .for_each(|(start, _)| *start = widened(&bytes[..*start]).len());
        Some(Entry { text, bytewise, line, breaks })
    })
}

/// The file itself, a folder's `.rules` files or a glob's matches, in the order of their names.
pub fn expand(path: &Path) -> Result<Vec<PathBuf>, String> {
    let text = path.to_string_lossy();
    let pattern = if path.is_dir() {
        format!("{}/*.rules", glob::Pattern::escape(&text))
    } else if !path.exists() && text.contains(['*', '?', '[']) {
        text.into()
    } else {
        return Ok(vec![path.into()]);
    };
    let matches =
        glob::glob(&pattern).map_err(|error| format!("`{pattern}` is not a valid glob: {error}"))?;
    let files: Vec<_> = matches.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    if files.is_empty() { Err(format!("no rule file matches {pattern}")) } else { Ok(files) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_that_ends_in_a_backslash_is_continued() {
        let texts: Vec<_> = entries(b"\xff\\\\\\\n\n\nnext").map(|entry| entry.text.into_owned()).collect();
        assert_eq!(texts, ["\u{ff}\\\\", "next"]);
        assert_eq!(entries(b"\xc3\\\n\xa9x").next().unwrap().place(2), (2, 1));
    }
}
