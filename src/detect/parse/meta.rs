//! The keywords that describe a rule and do not change what it matches.

use std::sync::Arc;

use super::draft::Draft;
use super::keywords;
use super::values::{Parsed, choice, comparison, integer, items, quoted, setting, unknown, unquoted};
use crate::detect::rule::{Comparison, End};

/// The version of Suricata whose rule language this is, for `requires`.
const LANGUAGE_VERSION: [u32; 3] = [8, 0, 6];
const FEATURES: [&str; 3] = ["ja3", "ja4", "output::eve"];

#[derive(Clone, Debug)]
pub struct Class {
    pub description: Arc<str>,
    pub priority: u8,
}

pub fn msg(draft: &mut Draft, value: &str) -> Parsed {
    let mut escaped = false;
    let is_kept = |c: &char| {
        escaped = !escaped && *c == '\\';
        !escaped
    };
    draft.signature.message = quoted(value)?.chars().filter(is_kept).collect::<String>().into();
    Ok(())
}

pub fn sid(draft: &mut Draft, value: &str) -> Parsed {
    match std::mem::replace(&mut draft.signature.sid, integer(unquoted(value))?) {
        0 if draft.signature.sid == 0 => Err("it is at least 1".into()),
        0 => Ok(()),
        _ => Err("the rule has one already".into()),
    }
}

/// As in Suricata, an unknown class is no error, and has the usual priority.
pub fn classtype(draft: &mut Draft, value: &str) -> Parsed {
    let class = draft.environment.classes.get(&unquoted(value).to_ascii_lowercase());
    draft.signature.category =
        Some(class.map_or_else(|| "Unknown Classtype".into(), |class| class.description.clone()));
    draft.signature.priority = class.map_or(3, |class| class.priority);
    Ok(())
}

pub fn metadata(draft: &mut Draft, value: &str) -> Parsed {
    let known = &mut draft.signature.metadata;
    *known = if known.is_empty() { value.into() } else { format!("{known},{value}").into() };
    Ok(())
}

pub fn reference(draft: &mut Draft, value: &str) -> Parsed {
    let kind = unquoted(value).split_once(',').ok_or("it is written KIND, VALUE")?.0.trim();
    match &draft.environment.references {
        Some(kinds) if !kinds.iter().any(|known| known.eq_ignore_ascii_case(kind)) => {
            Err(unknown("kind of reference", kind, kinds.iter().map(String::as_str)))
        }
        _ => Ok(()),
    }
}

pub fn target(draft: &mut Draft, value: &str) -> Parsed {
    choice(&[("src_ip", End::Source), ("dest_ip", End::Destination)], value)
        .map(|end| draft.victim = Some(end))
}

/// Whether this engine has all that a `requires` asks for.
pub fn is_met(value: &str) -> Parsed<bool> {
    items(value).try_fold(true, |met, item| {
        let holds = match (item.strip_prefix("version"), setting(item)) {
            (Some(ranges), _) => {
                ranges.split('|').try_fold(false, |any, range| Parsed::Ok(any | has_version(range)?))?
            }
            (_, ("feature", name)) => FEATURES.contains(&name),
            (_, ("keyword", name)) => keywords::exists(name),
            _ => false,
        };
        Ok(met && holds)
    })
}

/// Whether every bound of a range such as `>= 7.0.4 < 9` holds.
fn has_version(mut range: &str) -> Parsed<bool> {
    let mut holds = true;
    loop {
        let (operator, rest) = comparison(range);
        let (version, rest) = rest.split_at(rest.find(['<', '>', ' ']).unwrap_or(rest.len()));
        let mut wanted = [0; 3];
        for (part, text) in wanted.iter_mut().zip(version.split('.')) {
            *part = integer(text)?;
        }
        holds &= operator.unwrap_or(Comparison::Equal).holds(LANGUAGE_VERSION, wanted);
        range = rest.trim();
        if range.is_empty() {
            return Ok(holds);
        }
    }
}
