//! Reads the configuration file and applies `--set` overrides.

use std::io::Read;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::Config;
use crate::model::printable;

/// A larger file is refused.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read the configuration {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{} is larger than the 16 MiB that a configuration may have", .0.display())]
    TooLarge(PathBuf),
    #[error("{}:{line}: {problem}\n{line:5} | {text}", path.display())]
    InFile { path: PathBuf, line: usize, text: String, problem: String },
    #[error("--set {setting}: {problem}")]
    InOverride { setting: String, problem: String },
    #[error("{0}")]
    Contradiction(String),
}

/// Relative paths in the file count from its folder, and those in overrides from the current one.
pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Config, ConfigError> {
    let (mut table, mut config) = file.map(read).transpose()?.unwrap_or_default();
    for setting in overrides {
        config = apply(&mut table, setting)
            .map_err(|problem| ConfigError::InOverride { setting: setting.clone(), problem })?;
    }
    Ok(config)
}

fn read(path: &Path) -> Result<(Table, Config), ConfigError> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| ConfigError::Unreadable { path: path.into(), cause })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(ConfigError::TooLarge(path.into()));
    }
    let text = String::from_utf8_lossy(&bytes);
    let locate = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start).min(text.len());
        let line = text.as_bytes()[..offset].iter().filter(|&&byte| byte == b'\n').count();
        let shown: String = text.lines().nth(line).unwrap_or_default().trim().chars().take(200).collect();
        ConfigError::InFile {
            path: path.into(),
            line: line + 1,
            text: printable(&shown).into(),
            problem: explain(error.message()),
        }
    };
    toml::from_str::<Config>(&text).map_err(locate)?;
    let mut table: Table = toml::from_str(&text).map_err(locate)?;
    anchor_paths(&mut table, path.parent().unwrap_or(Path::new("")));
    let config = table.clone().try_into().map_err(locate)?;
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
    for (key, value) in table.iter_mut() {
        if key == "paths" || key.ends_with("files") || key.ends_with("-file") || key.ends_with("-path") {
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
    let list = Value::Array(text.split(',').map(|item| word(item.trim())).collect());
    let mut first_problem = None;
    for value in [Some(word(text)), Some(text.into()), switch, Some(list)].into_iter().flatten() {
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

/// Turns serde's list of every known name into the nearest one.
fn explain(message: &str) -> String {
    let mut names = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field")
        && let Some(unknown) = names.next()
        && let Some(nearest) = names.min_by_key(|known| strsim::damerau_levenshtein(unknown, known))
    {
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
