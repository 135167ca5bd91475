//! Settings of the rule engine, under Suricata's names where it has them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, de};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rules {
    /// Files, folders or globs. Unset means the built-in starter rules.
    pub files: Option<Vec<PathBuf>>,
    /// Loaded as well as `files` or the starter rules.
    pub extra_files: Vec<PathBuf>,
    pub work: Work,
}

/// The limit on the work that a flow may cause.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Work {
    /// About nanoseconds, for each byte on the wire; zero means no limit.
    pub per_byte: u16,
    pub policy: WorkPolicy,
}

impl Default for Work {
    fn default() -> Self {
        Self { per_byte: 24, policy: WorkPolicy::Drop }
    }
}

/// What becomes of a flow that passes the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkPolicy {
    Drop,
    Bypass,
}

/// Only what the user set; the rule loader adds Suricata's stock values.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Vars {
    #[serde(deserialize_with = "groups")]
    pub address_groups: BTreeMap<String, String>,
    #[serde(deserialize_with = "groups")]
    pub port_groups: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Stream {
    /// Whether a replay picks up connections without their handshake. Live, they always are.
    pub midstream: bool,
    /// Whether a flow leaves inspection at the reassembly depth.
    pub bypass: bool,
    /// Whether a packet with a wrong checksum is kept from the streams.
    pub checksum_validation: Option<bool>,
    pub reassembly: Reassembly,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reassembly {
    /// Bytes of each direction that are reassembled; zero means all.
    #[serde(deserialize_with = "size")]
    pub depth: u64,
    /// Bytes that all streams together may hold.
    #[serde(deserialize_with = "size")]
    pub memcap: u64,
}

impl Default for Reassembly {
    fn default() -> Self {
        Self { depth: 1 << 20, memcap: 256 << 20 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Defrag {
    /// Bytes of fragments that each worker may hold.
    #[serde(deserialize_with = "size")]
    pub memcap: u64,
    pub when_full: super::WhenFull,
}

impl Default for Defrag {
    fn default() -> Self {
        Self { memcap: 32 << 20, when_full: Default::default() }
    }
}

/// Takes a group as Suricata's text, a bare port number or a TOML list.
fn groups<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    fn text(value: &toml::Value) -> String {
        match value {
            toml::Value::String(text) => text.clone(),
            toml::Value::Array(items) => {
                format!("[{}]", items.iter().map(text).collect::<Vec<_>>().join(","))
            }
            other => other.to_string(),
        }
    }
    let groups = BTreeMap::<String, toml::Value>::deserialize(from)?;
    Ok(groups.into_iter().map(|(name, value)| (name, text(&value))).collect())
}

/// Takes a number of bytes, or text such as `512kb` or `1 MiB`.
fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    parse_size(&text)
        .ok_or_else(|| de::Error::custom(format!("`{text}` is not a size; write it like 4096 or \"1mb\"")))
}

/// Reads a size as Suricata does, where `kb`, `mb` and `gb` are powers of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim() {
        "" | "b" => 0,
        "kb" | "kib" => 10,
        "mb" | "mib" => 20,
        "gb" | "gib" => 30,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(1 << shift)
}
