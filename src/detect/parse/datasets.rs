//! The keywords that test a buffer against a list, and the files that hold the lists.

use std::path::{Component, Path};
use std::sync::Arc;

use serde_json::Value as Json;

use super::buffers::check_field;
use super::bytes::Settings;
use super::draft::Draft;
use super::values::{Parsed, choice, compared, comparison, integer, items, negation, unknown, unquoted};
use crate::config::parse_size;
use crate::detect::rule::{Check, Condition, DatasetUse, End, Number};
use crate::detect::shared::{Dataset, DatasetKind, Entries, Entry};

/// The memory that rules may add to a dataset, unless it has a `memcap`.
const MEMCAP: u64 = 100 << 20;

const KINDS: [(&str, DatasetKind); 6] = [
    ("string", DatasetKind::String),
    ("md5", DatasetKind::Digest(16)),
    ("sha256", DatasetKind::Digest(32)),
    ("ipv4", DatasetKind::Ipv4),
    ("ipv6", DatasetKind::Ip),
    ("ip", DatasetKind::Ip),
];

fn read(path: &Path) -> Parsed<String> {
    // A rule could name a device that never ends, or a pipe that never opens.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(format!("{} is not a regular file", path.display()));
    }
    let text =
        std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Gives `parse` each line that is neither empty nor a comment.
fn each_line<T, C: FromIterator<T>>(path: &Path, mut parse: impl FnMut(&str) -> Parsed<T>) -> Parsed<C> {
    let text = read(path)?;
    let lines =
        text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    lines
        .map(|(line, number)| parse(line).map_err(|cause| format!("{}:{number}: {cause}", path.display())))
        .collect()
}

pub fn plain_entries(path: &Path, kind: DatasetKind) -> Parsed<Entries> {
    each_line(path, |line| {
        let (value, reputation) = line.split_once(',').unwrap_or((line, "0"));
        let value = value.split_whitespace().next().unwrap_or_default();
        Ok((kind.decode(value)?.into(), Entry { reputation: integer(reputation)?, context: None }))
    })
}

fn json_entries(path: &Path, kind: DatasetKind, settings: &mut Settings) -> Parsed<Entries> {
    let pointer = |key: &str| format!("/{}", key.replace('.', "/"));
    let (value_key, array_key) =
        (pointer(settings.need("value_key")?), settings.take("array_key").map(pointer));
    let (removes_key, mut entries) = (settings.has("remove_key"), Entries::new());
    let wrong = |cause: String| format!("{}: {cause}", path.display());
    for document in serde_json::Deserializer::from_str(&read(path)?).into_iter::<Json>() {
        let mut document = document.map_err(|error| wrong(error.to_string()))?;
        let list = document.pointer_mut(array_key.as_deref().unwrap_or_default());
        let records = match list.ok_or_else(|| wrong("`array_key` leads nowhere".into()))?.take() {
            Json::Array(records) => records,
            record => vec![record],
        };
        if !records.is_empty()
            && records.iter().all(|record| record.pointer(&value_key).is_none())
            && entries.is_empty()
        {
            return Err(wrong("no record has the `value_key`".into()));
        }
        for mut record in records {
            let Some(text) = record.pointer(&value_key).and_then(Json::as_str) else { continue };
            let value =
                if kind == DatasetKind::String { text.into() } else { kind.decode(text).map_err(wrong)? };
            if let Some((parent, key)) = value_key.rsplit_once('/').filter(|_| removes_key) {
                record
                    .pointer_mut(parent)
                    .and_then(Json::as_object_mut)
                    .map(|parent| parent.shift_remove(key));
            }
            entries.insert(value.into(), Entry { reputation: 0, context: Some(record.to_string().into()) });
        }
    }
    Ok(entries)
}

fn open(draft: &mut Draft, name: &str, mut settings: Settings) -> Parsed<Arc<Dataset>> {
    let kind = settings.take("type").map(|kind| choice(&KINDS, kind)).transpose()?;
    if let Some(known) = draft.environment.datasets.get(name) {
        let agrees = kind.is_none_or(|kind| kind == known.kind);
        return agrees
            .then(|| known.clone())
            .ok_or_else(|| format!("an earlier rule gave `{name}` another type"));
    }
    let kind = kind.ok_or_else(|| format!("the first rule that uses `{name}` has to give its `type`"))?;
    let state = settings.take("state");
    let (load, save) = (settings.take("load"), settings.take("save").or(state));
    // Rules come from outside, and must not be able to overwrite any file that they like.
    if save.is_some_and(|name| !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))))
    {
        return Err(
            "a dataset is saved under the rule file's folder, so its path cannot be absolute or hold `..`"
                .into(),
        );
    }
    let path = |name| draft.environment.data_file(name);
    let source = load.map(path).or(state.map(path).filter(|path| path.exists()));
    let is_json = choice(
        &[("csv", false), ("json", true), ("ndjson", true)],
        settings.take("format").unwrap_or("csv"),
    )?;
    let entries = match &source {
        Some(source) if is_json => json_entries(source, kind, &mut settings)?,
        Some(source) => plain_entries(source, kind)?,
        None => Entries::new(),
    };
    // What is overwritten has to be a dataset already.
    if let Some(former) = save.map(path).filter(|path| path.exists() && Some(path) != source.as_ref()) {
        plain_entries(&former, kind)?;
    }
    let memcap = settings.take("memcap").map_or(Some(MEMCAP), parse_size).ok_or("`memcap` is not a size")?;
    let mut dataset = Dataset::new(kind, entries, memcap);
    (dataset.context_key, dataset.save_to) = (settings.take("context_key").map(Into::into), save.map(path));
    dataset.is_state = !is_json && load.or(state).is_some_and(|name| Some(name) == save);
    settings.take("hashsize");
    settings.finish()?;
    Ok(draft.environment.datasets.entry(name.into()).or_insert(Arc::new(dataset)).clone())
}

fn consult(draft: &mut Draft, name: &str, settings: Settings, usage: DatasetUse) -> Parsed {
    if !draft.is_sticky() {
        return Err("it needs a sticky buffer before it".into());
    }
    let dataset = open(draft, name, settings)?;
    draft.add(Check::Dataset(dataset, usage))
}

pub fn dataset(draft: &mut Draft, value: &str) -> Parsed {
    use DatasetUse::*;
    let mut items = items(value);
    let (verb, name) = items.next().zip(items.next()).ok_or("it is written COMMAND, NAME, OPTIONS")?;
    let usage = choice(&[("isset", IsSet), ("isnotset", IsNotSet), ("set", Set), ("unset", Unset)], verb)?;
    consult(draft, name, Settings::new(items), usage)
}

pub fn datarep(draft: &mut Draft, value: &str) -> Parsed {
    let mut items = items(value);
    let [name, operator, bound] = [(); 3].map(|()| items.next().unwrap_or_default());
    let test = compared(
        comparison(operator).0.ok_or("it is written NAME, OPERATOR, NUMBER, OPTIONS")?,
        integer(bound)?,
    )?;
    consult(draft, name, Settings::new(items), DatasetUse::Reputation(test))
}

pub fn iprep(draft: &mut Draft, value: &str) -> Parsed {
    use End::{Destination, Source};
    // Each list needs one host that passes.
    let sides: [(&str, &[&[End]]); 4] = [
        ("src", &[&[Source]]),
        ("dst", &[&[Destination]]),
        ("any", &[&[Source, Destination]]),
        ("both", &[&[Source], &[Destination]]),
    ];
    let mut items = items(value);
    let [side, category, operator, bound] = [(); 4].map(|()| items.next().unwrap_or_default());
    let known = &draft.environment.reputations;
    let missing = || {
        unknown("category", category, known.keys().map(String::as_str)) + "; see reputation-categories-file"
    };
    let scores = known.get(category).ok_or_else(missing)?;
    let test = match comparison(operator) {
        (Some(comparison), "") => Some(compared(comparison, integer(bound)?)?),
        _ => choice(&[("isset", Some(Number::between(0, u64::MAX))), ("isnotset", None)], operator)?,
    };
    draft.conditions.extend(choice(&sides, side)?.iter().map(|&ends| Condition::Reputation {
        scores: scores.clone(),
        ends,
        test,
    }));
    Ok(())
}

/// `filemd5` and its kin.
pub fn file_hashes(draft: &mut Draft, value: &str, field: &str, len: usize) -> Parsed {
    let (negated, name) = negation(value);
    let (path, kind) = (draft.environment.data_file(unquoted(name)), DatasetKind::Digest(len));
    let hashes = Arc::new(Dataset::new(kind, plain_entries(&path, kind)?, 0));
    let usage = if negated { DatasetUse::IsNotSet } else { DatasetUse::IsSet };
    check_field(draft, field, Vec::new(), Check::Dataset(hashes, usage))
}

#[test]
fn a_list_is_not_read_from_a_device() {
    assert_eq!(read(Path::new("/dev/null")), Err("/dev/null is not a regular file".into()));
}
