//! Typed settings and their errors.

mod check;
mod eve;
mod inspection;
mod load;
mod source;
mod traffic;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::Display;

pub use eve::{Eve, EveType};
pub use inspection::*;
pub use load::{ConfigError, load, load_paths};
pub use source::{Spot, nearest, read_text};
pub use traffic::*;

/// Everything that the configuration file and `--set` can say. docs/configuration.md explains each key.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub interfaces: Vec<String>,
    pub queues: Option<u32>,
    pub cpus: Vec<usize>,
    pub forwarding: Forwarding,
    pub masquerade: Vec<String>,
    pub wire: bool,
    pub alert_only: bool,
    pub fail_open: bool,
    pub mirror: bool,
    pub metrics: Option<std::net::SocketAddr>,
    /// Shares the flows with the other node of a pair, through conntrack.
    pub failover: bool,
    pub zones: BTreeMap<String, Words>,
    pub sets: BTreeMap<String, AddressSet>,
    pub policy: Option<PolicySettings>,
    pub nat: NatSettings,
    /// Where FTP is followed through the policy and NAT. Unset means port 21.
    pub ftp_ports: Option<Vec<u16>>,
    pub bypass: Bypass,
    pub eve: Eve,
    pub flows: Flows,
    pub defrag: Defrag,
    pub paths: Paths,
    pub rules: Rules,
    pub vars: Vars,
    pub stream: Stream,
    pub threshold_file: Option<PathBuf>,
    pub classification_file: Option<PathBuf>,
    pub reference_config_file: Option<PathBuf>,
    #[serde(skip)]
    pub source: Option<Arc<source::Source>>,
    pub packet_alert_max: Option<std::num::NonZeroU16>,
    pub reputation_categories_file: Option<PathBuf>,
    pub default_reputation_path: Option<PathBuf>,
    pub reputation_files: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Forwarding {
    #[default]
    Auto,
    Direct,
    Kernel,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Bypass {
    pub path: BypassPath,
    /// Keeps a flow in inspection even when no loaded rule can still match it.
    pub only_by_rule: bool,
    pub mark: u32,
    pub mask: Option<u32>,
    pub drop_mark: u32,
    pub extra_marks: Words,
    pub conntrack: bool,
}

/// Where a flow goes once it needs no more inspection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BypassPath {
    #[default]
    Auto,
    Local,
    Kernel,
    Offload,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Flows {
    pub max: u32,
    pub when_full: WhenFull,
    pub timeouts: Timeouts,
}

/// What a table that is full does about something new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenFull {
    /// It takes the place of something old that never came to anything, if there is any.
    #[default]
    Evict,
    Drop,
}

impl Default for Flows {
    fn default() -> Self {
        Self { max: 1 << 20, when_full: WhenFull::default(), timeouts: Timeouts::default() }
    }
}

/// Seconds without a packet after which a flow is forgotten.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Timeouts {
    pub tcp_opening: u32,
    pub tcp_established: u32,
    pub tcp_closing: u32,
    pub tcp_closed: u32,
    pub unanswered: u32,
    pub answered: u32,
    pub icmp: u32,
    pub nat_udp: u32,
    pub nat_transitory: u32,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            tcp_opening: 60,
            tcp_established: 7440,
            tcp_closing: 240,
            tcp_closed: 60,
            unanswered: 30,
            answered: 300,
            icmp: 60,
            nat_udp: 300,
            nat_transitory: 240,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// Live, /var/log/xskfw unless set; in a replay, the current folder.
    pub logs: Option<PathBuf>,
    pub run: PathBuf,
    pub pins: PathBuf,
    pub state: PathBuf,
}

impl Paths {
    pub fn live_logs(&self) -> &Path {
        self.logs.as_deref().unwrap_or(Path::new("/var/log/xskfw"))
    }
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            logs: None,
            run: "/run/xskfw".into(),
            pins: "/sys/fs/bpf/xskfw".into(),
            state: "/var/lib/xskfw".into(),
        }
    }
}
