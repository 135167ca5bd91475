//! The text of the configuration, kept so that any later complaint can show its line.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use ahash::HashMap;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Config, ConfigError};
use crate::model::printable;

/// A place in the configuration, such as `policy.rule.3.from`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spot(String);

impl Spot {
    pub fn section(name: &str) -> Self {
        Self(name.into())
    }

    pub fn key(&self, key: impl fmt::Display) -> Self {
        Self(format!("{}.{key}", self.0))
    }

    /// Items are numbered from one.
    pub fn item(&self, index: usize) -> Self {
        self.key(index + 1)
    }
}

#[derive(Debug)]
pub struct Source {
    path: PathBuf,
    text: String,
    line_starts: Vec<usize>,
    offsets: HashMap<Spot, usize>,
}

impl Source {
    pub(super) fn new(path: &Path, text: String) -> Self {
        let breaks = memchr::memchr_iter(b'\n', text.as_bytes()).map(|at| at + 1);
        let (line_starts, mut offsets) = (std::iter::once(0).chain(breaks).collect(), HashMap::default());
        for (key, value) in DeTable::parse_recoverable(&text).0.get_ref() {
            note_offsets(Spot::section(key.get_ref()), value, &mut offsets);
        }
        Self { path: path.into(), text, line_starts, offsets }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    fn line_at(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    pub(super) fn complain_at(&self, offset: usize, problem: &str) -> ConfigError {
        let line = self.line_at(offset);
        let text = self.text[self.line_starts[line - 1]..].lines().next().unwrap_or_default();
        ConfigError::in_file(&self.path, line, text, problem)
    }

    /// A key that the file leaves out is found where its section is.
    fn offset(&self, spot: &Spot) -> Option<usize> {
        let section = || self.offsets.get(&Spot::section(spot.0.rsplit_once('.')?.0));
        self.offsets.get(spot).or_else(section).copied()
    }
}

fn note_offsets(spot: Spot, value: &Spanned<DeValue>, offsets: &mut HashMap<Spot, usize>) {
    match value.get_ref() {
        DeValue::Table(table) => {
            table.iter().for_each(|(key, value)| note_offsets(spot.key(key.get_ref()), value, offsets));
        }
        DeValue::Array(items) => {
            let tables = items.iter().enumerate().filter(|(_, item)| item.get_ref().is_table());
            tables.for_each(|(index, item)| note_offsets(spot.item(index), item, offsets));
        }
        _ => {}
    }
    offsets.insert(spot, value.span().start);
}

impl Config {
    pub fn line(&self, spot: &Spot) -> Option<usize> {
        let source = self.source.as_ref()?;
        source.offset(spot).map(|offset| source.line_at(offset))
    }

    /// Nothing for a key that the file leaves out.
    pub fn own_line(&self, spot: &Spot) -> Option<usize> {
        let source = self.source.as_ref()?;
        source.offsets.get(spot).map(|&offset| source.line_at(offset))
    }

    /// Says where `spot` is, to follow a noun: "on line 12".
    pub fn whereabouts(&self, spot: &Spot) -> String {
        self.line(spot).map_or_else(|| format!("at {}", spot.0), |line| format!("on line {line}"))
    }

    pub fn complain(&self, spot: &Spot, problem: String) -> ConfigError {
        match self.source.as_ref().and_then(|source| Some((source, source.offset(spot)?))) {
            Some((source, offset)) => source.complain_at(offset, &problem),
            None => ConfigError::Contradiction(format!("{}: {}", spot.0, printable(&problem))),
        }
    }
}

/// The text of a file of at most `limit` MiB.
pub fn read_text(path: &Path, limit: u64) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take((limit << 20) + 1).read_to_end(&mut bytes))
        .map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })?;
    if bytes.len() as u64 > limit << 20 {
        return Err(ConfigError::TooLarge { path: path.into(), limit });
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn nearest<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let unknown = format!("{unknown:.64}");
    known.min_by_key(|known| strsim::damerau_levenshtein(&unknown, known))
}
