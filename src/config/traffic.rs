//! The settings of the policy and of NAT.

use std::fmt;
use std::path::PathBuf;

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use strum::Display;

/// One word or number, several separated by commas, or a list of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Words(Vec<String>);

impl Words {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<&str> for Words {
    fn from(text: &str) -> Self {
        Self(text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect())
    }
}

impl fmt::Display for Words {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(", "))
    }
}

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AnyWords;

        impl<'de> Visitor<'de> for AnyWords {
            type Value = Words;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string, a number or a list of them")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Words, E> {
                Ok(text.into())
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Words, E> {
                Ok(Words(vec![number.to_string()]))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Words, A::Error> {
                let mut words = Vec::new();
                while let Some(Words(more)) = items.next_element()? {
                    words.extend(more);
                }
                Ok(Words(words))
            }
        }
        deserializer.deserialize_any(AnyWords)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AddressSet {
    pub addresses: Words,
    pub files: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Inspect,
    Accept,
    Drop,
    Reject,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicySettings {
    pub default: Action,
    pub skip: Option<Words>,
    pub antispoof: bool,
    pub rule: Vec<PolicyRule>,
}

impl Default for PolicySettings {
    fn default() -> Self {
        Self { default: Action::Drop, skip: None, antispoof: true, rule: Vec::new() }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct PolicyRule {
    pub name: Option<String>,
    pub from: Option<Words>,
    pub to: Option<Words>,
    pub r#in: Option<Words>,
    pub out: Option<Words>,
    pub vlan: Option<Words>,
    pub src: Option<Words>,
    pub dst: Option<Words>,
    pub proto: Option<Words>,
    pub src_port: Option<Words>,
    pub port: Option<Words>,
    pub icmp_type: Option<Words>,
    pub mark: Option<Words>,
    pub extra_mark: Option<Words>,
    /// Without one, the rule does the rest and the next ones are tried.
    pub action: Option<Action>,
    pub set_mark: Option<Words>,
    /// The prefix of the log's lines.
    pub log: Option<String>,
    pub max_connections: Option<u32>,
    pub max_rate: Option<Words>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NatSettings {
    pub source: Vec<SourceRule>,
    pub destination: Vec<DestinationRule>,
    pub r#static: Vec<StaticRule>,
    pub clamp: Vec<ClampRule>,
}

/// Who may send to a mapping, in the words of RFC 4787.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Filtering {
    #[default]
    AddressAndPortDependent,
    AddressDependent,
    EndpointIndependent,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SourceRule {
    pub out: Option<Words>,
    pub src: Option<Words>,
    pub dst: Option<Words>,
    pub proto: Option<Words>,
    pub port: Option<Words>,
    pub to: Words,
    pub ports: Option<Words>,
    pub filtering: Filtering,
    pub block: Option<u16>,
    pub deterministic: bool,
    pub max_ports: Option<u32>,
    pub max_connections: Option<u32>,
    pub log: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DestinationRule {
    pub r#in: Option<Words>,
    pub src: Option<Words>,
    pub dst: Option<Words>,
    pub proto: Option<Words>,
    pub port: Option<Words>,
    pub to: String,
    pub action: Option<Action>,
    pub hairpin: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StaticRule {
    pub out: Option<Words>,
    pub inside: String,
    pub outside: String,
    pub action: Option<Action>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClampRule {
    pub interface: Words,
    /// Without it, what fits the interface's MTU.
    pub mss: Option<u16>,
}
