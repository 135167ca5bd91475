//! Reads the configuration file and applies `--set` overrides.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml::{Table, Value};

use super::Config;
use super::source::{Source, nearest, read_text};
use crate::model::printable;

/// A larger file is refused.
const MAX_FILE_MIB: u64 = 16;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{} is larger than the {limit} MiB that such a file may have", path.display())]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{}:{line}: {problem}\n{line:5} | {text}", path.display())]
    InFile { path: PathBuf, line: usize, text: String, problem: String },
    #[error("--set {setting}: {problem}")]
    InOverride { setting: String, problem: String },
    #[error("{0}")]
    Contradiction(String),
}

impl ConfigError {
    pub fn in_file(path: &Path, line: usize, text: &str, problem: &str) -> Self {
        let text = printable(&format!("{:.200}", text.trim())).into();
        Self::InFile { path: path.into(), line, text, problem: printable(problem).into() }
    }
}

/// Relative paths in the file count from its folder, and those in overrides from the current one.
pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Config, ConfigError> {
    let source = file.map(|path| Ok(Source::new(path, read_text(path, MAX_FILE_MIB)?))).transpose()?;
    parse(source, file.and_then(Path::parent).unwrap_or(Path::new("")), overrides)
}

/// Only `[paths]`, so that a mistake elsewhere in the file does not cut a command off from the running firewall.
pub fn load_paths(file: Option<&Path>, overrides: &[String]) -> Result<Config, ConfigError> {
    load(file, overrides).or_else(|error| {
        let only_paths = || {
            let mut table: Table = toml::from_str(&read_text(file?, MAX_FILE_MIB).ok()?).ok()?;
            table.retain(|key, _| key == "paths");
            anchor_paths(&mut table, file?.parent()?);
            let whole = table.clone().try_into().ok();
            overrides.iter().try_fold(whole?, |_, setting| apply(&mut table, setting).ok())
        };
        only_paths().ok_or(error)
    })
}

impl std::str::FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        parse(Some(Source::new(Path::new("configuration"), text.into())), Path::new(""), &[])
    }
}

fn parse(source: Option<Source>, folder: &Path, overrides: &[String]) -> Result<Config, ConfigError> {
    let (mut table, mut config) =
        source.as_ref().map(|source| read(source, folder)).transpose()?.unwrap_or_default();
    for setting in overrides {
        config = apply(&mut table, setting)
            .map_err(|problem| ConfigError::InOverride { setting: setting.clone(), problem })?;
    }
    Ok(Config { source: source.map(Arc::new), ..config })
}

fn read(source: &Source, folder: &Path) -> Result<(Table, Config), ConfigError> {
    let locate = |error: toml::de::Error| {
        source.complain_at(error.span().map_or(0, |span| span.start), &explain(error.message()))
    };
    let mut table: Table = toml::from_str(source.text()).map_err(locate)?;
    anchor_paths(&mut table, folder);
    // Only an error from the text itself knows its line.
    let config = table.clone().try_into().or_else(|_| toml::from_str(source.text())).map_err(locate)?;
    Ok((table, config))
}

/// Joins `folder` to the value of each key that names files.
fn anchor_paths(table: &mut Table, folder: &Path) {
    fn anchor(value: &mut Value, folder: &Path) {
        match value {
            Value::String(path) => *path = folder.join(&*path).to_string_lossy().into(),
            Value::Array(items) => items.iter_mut().for_each(|item| anchor(item, folder)),
            Value::Table(table) => table.iter_mut().for_each(|(_, item)| anchor(item, folder)),
            _ => {}
        }
    }
    let has_lists_folder = table.contains_key("default-reputation-path");
    for (key, value) in table.iter_mut() {
        if key == "zones" || key == "reputation-files" && has_lists_folder {
            continue;
        }
        let names_files = key.ends_with("files") || key.ends_with("-file") || key.ends_with("-path");
        if key == "paths" || (names_files && !value.is_table()) {
            anchor(value, folder);
        } else if let Value::Table(inner) = value {
            anchor_paths(inner, folder);
        }
    }
}

/// A value needs no quotes, so each reading of it is tried until the key's type accepts one.
fn apply(table: &mut Table, setting: &str) -> Result<Config, String> {
    let (key, text) = setting.split_once('=').ok_or("write it as KEY=VALUE")?;
    let (key, text) = (key.trim(), text.trim());
    let switch = match text.to_ascii_lowercase().as_str() {
        "yes" | "on" | "true" => Some(Value::Boolean(true)),
        "no" | "off" | "false" => Some(Value::Boolean(false)),
        _ => None,
    };
    let word = |text: &str| text.parse::<Value>().unwrap_or_else(|_| text.into());
    let items = |text: &str| Value::Array(text.split(',').map(|item| word(item.trim())).collect());
    // A variable's brackets are part of its value.
    let bracketed =
        text.strip_circumfix('[', ']').filter(|_| !key.starts_with("vars.") && word(text).is_str());
    let mut first_problem = None;
    for value in [bracketed.map(items), Some(word(text)), Some(text.into()), switch, Some(items(text))]
        .into_iter()
        .flatten()
    {
        insert(table, key, value)?;
        match table.clone().try_into() {
            Ok(config) => return Ok(config),
            Err(error) => first_problem.get_or_insert_with(|| explain(error.message())),
        };
    }
    Err(first_problem.unwrap_or_default())
}

fn insert(table: &mut Table, key: &str, value: Value) -> Result<(), String> {
    let Some((section, rest)) = key.split_once('.') else {
        table.insert(key.into(), value);
        return Ok(());
    };
    match table.entry(section).or_insert_with(|| Table::new().into()) {
        Value::Table(inner) => insert(inner, rest, value),
        _ => Err(format!("`{section}` is a value, not a section")),
    }
}

fn is_top_level(key: &str) -> bool {
    let alone = Table::from_iter([(key.into(), Value::Boolean(true))]);
    !alone.try_into::<Config>().is_err_and(|error| error.message().starts_with("unknown field"))
}

/// Turns serde's list of every known name into the nearest one.
fn explain(message: &str) -> String {
    let mut names = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field")
        && let Some(unknown) = names.next()
        && let Some(nearest) = nearest(unknown, names)
    {
        if strsim::levenshtein(unknown, nearest) > 2 && is_top_level(unknown) {
            return format!("`{unknown}` belongs to no section; write it above the first");
        }
        return format!("unknown key `{}`; the nearest known key is `{nearest}`", printable(unknown));
    }
    printable(message.trim()).replace("unknown variant", "unknown value")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BypassPath;

    fn from_text(text: &[u8], overrides: &[&str]) -> (PathBuf, Result<Config, String>) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("x.toml");
        std::fs::write(&path, text).unwrap();
        let overrides: Vec<String> = overrides.iter().map(|&setting| setting.into()).collect();
        (folder.path().into(), load(Some(&path), &overrides).map_err(|error| error.to_string()))
    }

    #[test]
    fn an_unknown_key_shows_its_line_and_the_nearest_known_one() {
        let error = from_text(b"queues = 2\n[bypass]\npaht = \"local\"\n", &[]).1.unwrap_err();
        assert!(error.contains("x.toml:3: unknown key `paht`; the nearest known key is `path`"), "{error}");
        assert!(error.ends_with("3 | paht = \"local\""), "{error}");
    }

    #[test]
    fn a_key_below_the_wrong_heading_is_sent_up() {
        let error = from_text(b"[flows]\nforwarding = 'kernel'\n", &[]).1.unwrap_err();
        assert!(error.contains("x.toml:2: `forwarding` belongs to no section"), "{error}");
        let error = from_text(b"[[policy.rules]]\n", &[]).1.unwrap_err();
        assert!(error.contains("the nearest known key is `rule`"), "{error}");
    }

    #[test]
    fn reputation_lists_lie_in_their_folder() {
        let (folder, config) = from_text(b"default-reputation-path = 'lists'\nreputation-files = ['a']", &[]);
        let Config { default_reputation_path, reputation_files, .. } = config.unwrap();
        assert_eq!(default_reputation_path.unwrap().join(&reputation_files[0]), folder.join("lists/a"));
    }

    #[test]
    fn a_file_saved_on_windows_loads() {
        let config = from_text(b"\xef\xbb\xbf# caf\xe9\r\ninterfaces = [\"eth0\"]\r\n", &[]).1.unwrap();
        assert_eq!(config.interfaces, ["eth0"]);
    }

    #[test]
    fn overrides_need_no_quotes() {
        let overrides = [
            "bypass.path=kernel",
            "stream.midstream=yes",
            "stream.reassembly.depth=2mb",
            "vars.port-groups.HTTP_PORTS=[80,8080]",
            "vars.address-groups.HOME_NET=[10.0.0.0/8,!10.1.0.0/16]",
            "interfaces=eth0,eth1",
        ];
        let config = from_text(b"[bypass]\npath = \"local\"", &overrides).1.unwrap();
        assert_eq!(config.bypass.path, BypassPath::Kernel);
        assert!(config.stream.midstream);
        assert_eq!(config.stream.reassembly.depth, 2 << 20);
        assert_eq!(config.vars.port_groups["HTTP_PORTS"], "[80,8080]");
        assert_eq!(config.vars.address_groups["HOME_NET"], "[10.0.0.0/8,!10.1.0.0/16]");
        assert_eq!(config.interfaces, ["eth0", "eth1"]);
    }

    #[test]
    fn a_bad_override_is_named() {
        let error = from_text(b"", &["stream.midstrem=true"]).1.unwrap_err();
        assert_eq!(
            error,
            "--set stream.midstrem=true: unknown key `midstrem`; the nearest known key is `midstream`"
        );
    }

    #[test]
    fn paths_count_from_where_they_were_written() {
        let (folder, config) = from_text(b"[rules]\nfiles = [\"a.rules\", \"/b\"]", &["threshold-file=t"]);
        let config = config.unwrap();
        assert_eq!(config.rules.files.unwrap(), [folder.join("a.rules"), "/b".into()]);
        assert_eq!(config.threshold_file.unwrap(), Path::new("t"));
    }
}
