//! Turns the text of one rule into a [`Rule`].

mod buffers;
mod bytes;
mod content;
mod datasets;
mod draft;
mod finish;
mod groups;
mod header;
mod keywords;
mod limits;
mod meta;
mod outputs;
mod packet;
mod state;
mod values;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ahash::{AHashMap, RandomState};
pub use datasets::plain_entries;
use draft::Draft;
pub use groups::Groups;
pub use limits::{Selector, threshold_line};
pub use meta::Class;
pub use outputs::logged_protocols;
use values::Parsed;

use super::regex::Regex;
use super::rule::{Header, Name, Rule};
use super::shared::{Dataset, Reputations};

/// The keywords that do not change what a rule matches.
const DESCRIPTIVE: [&str; 6] = ["msg", "rev", "classtype", "priority", "metadata", "reference"];

/// What the rules of one set share while they are read.
pub struct Environment {
    pub addresses: Groups,
    pub ports: Groups,
    pub classes: AHashMap<String, Class>,
    /// The kinds of `reference`, if a file lists them.
    pub references: Option<Vec<String>>,
    /// The folder of the file that is being read, where its data files are looked for.
    pub folder: PathBuf,
    pub names: Vec<Box<str>>,
    pub reputations: AHashMap<String, Arc<Reputations>>,
    pub datasets: AHashMap<String, Arc<Dataset>>,
    name_numbers: AHashMap<Box<str>, Name>,
    headers: AHashMap<Box<str>, Arc<Header>>,
    regexes: AHashMap<(Box<[u8]>, u32), Arc<Regex>>,
}

impl Environment {
    pub fn new(addresses: Groups, ports: Groups) -> Self {
        Self {
            addresses,
            ports,
            classes: AHashMap::new(),
            references: None,
            folder: PathBuf::new(),
            names: Vec::new(),
            reputations: AHashMap::new(),
            datasets: AHashMap::new(),
            name_numbers: AHashMap::new(),
            headers: AHashMap::new(),
            regexes: AHashMap::new(),
        }
    }

    fn name(&mut self, text: &str) -> Parsed<Name> {
        let text = text.trim();
        if text.is_empty() || text.contains(char::is_whitespace) {
            return Err(format!("`{text}` is not a name: one word is needed"));
        }
        Ok(*self.name_numbers.entry(text.into()).or_insert_with(|| {
            self.names.push(text.into());
            self.names.len() as Name - 1
        }))
    }

    fn regex(&mut self, pattern: &[u8], flags: u32) -> Parsed<Arc<Regex>> {
        use std::collections::hash_map::Entry;
        Ok(match self.regexes.entry((pattern.into(), flags)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Regex::new(pattern, flags)?).clone(),
        })
    }

    fn data_file(&self, name: &str) -> PathBuf {
        self.folder.join(Path::new(name))
    }
}

/// Why a rule cannot be honoured.
#[derive(Debug)]
pub struct Fault {
    /// The offset in the rule's text.
    pub at: usize,
    pub cause: String,
}

/// A rule as text. One that is not UTF-8 has a character for each byte, so that its contents keep them.
pub struct Text<'a> {
    pub text: &'a str,
    pub bytewise: bool,
}

impl Text<'_> {
    fn fault(&self, part: &str, cause: impl Into<String>) -> Fault {
        Fault { at: part.as_ptr() as usize - self.text.as_ptr() as usize, cause: cause.into() }
    }

    /// Each option's keyword and value.
    fn options(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let body = self.text.split_once('(').map_or("", |(_, body)| body.trim_end());
        let mut rest = body.strip_suffix(')').unwrap_or(body);
        let next = move || {
            let ends = |&at: &usize| !rest[..at].ends_with('\\');
            let end = memchr::memchr_iter(b';', rest.as_bytes()).find(ends).unwrap_or(rest.len());
            let option = (!rest.is_empty()).then(|| rest[..end].trim());
            rest = rest.get(end + 1..).unwrap_or_default();
            option
        };
        std::iter::from_fn(next).filter(|option| !option.is_empty()).map(|option| {
            match option.split_once(':') {
                Some((keyword, value)) => (keyword.trim_end(), Some(value.trim_start())),
                None => (option, None),
            }
        })
    }

    /// Whether the rule means to drop or reject, however broken it is.
    pub fn blocks(&self) -> bool {
        let action = self.text.trim_start().get(..4).unwrap_or_default();
        action.eq_ignore_ascii_case("drop") || action.eq_ignore_ascii_case("reje")
    }

    /// The flowbits that the rule means to set, however broken it is.
    pub fn flowbits_set(&self, environment: &mut Environment) -> Vec<Name> {
        let uses = self.options().filter(|(keyword, _)| keyword.eq_ignore_ascii_case("flowbits"));
        let sets = uses.filter_map(|(_, value)| value?.split_once(','));
        let sets = sets
            .filter(|(verb, _)| ["set", "toggle"].iter().any(|set| set.eq_ignore_ascii_case(verb.trim())));
        sets.filter_map(|(_, name)| environment.name(name).ok()).collect()
    }

    /// `None` if the rule's `requires` asks for it to be left out.
    pub fn parse(&self, environment: &mut Environment) -> Result<Option<Rule>, Fault> {
        let text = self.text.trim();
        let end = &text[text.len()..];
        let (head, _) =
            text.split_once('(').ok_or_else(|| self.fault(end, "the options in `(...)` are missing"))?;
        if !text.ends_with(')') {
            return Err(self.fault(end, "the rule does not end with `)`; a line that goes on ends with `\\`"));
        }
        let options: Vec<_> = self.options().collect();
        for &(keyword, value) in
            options.iter().filter(|(keyword, _)| keyword.eq_ignore_ascii_case("requires"))
        {
            if !meta::is_met(value.unwrap_or_default()).map_err(|cause| self.fault(keyword, cause))? {
                return Ok(None);
            }
        }
        let acts =
            |(keyword, _): &&(&str, _)| !DESCRIPTIVE.iter().any(|word| word.eq_ignore_ascii_case(keyword));
        let digest =
            RandomState::with_seeds(1, 2, 3, 4).hash_one((head, Vec::from_iter(options.iter().filter(acts))));
        let head = header::parse(head, environment).map_err(|(part, cause)| self.fault(part, cause))?;
        let mut draft = Draft::new(head, environment, self.bytewise);
        for (keyword, value) in options {
            keywords::apply(&mut draft, keyword, value).map_err(|cause| self.fault(keyword, cause))?;
        }
        draft.finish(digest).map(Some).map_err(|cause| self.fault(text, cause))
    }
}
