//! All that the configuration says about connections, compiled.

use crate::classify::Vocabulary;
use crate::config::{Config, ConfigError};
use crate::nat::{self, PortSet};
use crate::policy::{Marking, Policy};

pub struct Rulebook {
    /// Without one, everything is inspected.
    pub policy: Option<Policy>,
    pub nat: nat::Rules,
    pub marking: Marking,
    pub ftp_ports: PortSet,
    /// The two ports are joined, instead of being the host's.
    pub wire: bool,
}

impl Rulebook {
    /// `edition` must differ from that of the one before.
    pub fn compile(config: &Config, edition: u32) -> Result<Self, ConfigError> {
        let mut vocabulary = Vocabulary::new(config)?;
        let policy =
            config.policy.as_ref().map(|settings| Policy::compile(settings, &mut vocabulary, edition));
        Ok(Self {
            policy: policy.transpose()?,
            nat: nat::Rules::compile(&mut vocabulary)?,
            marking: Marking::new(config)?,
            ftp_ports: config.ftp_ports.as_deref().unwrap_or(&[21]).iter().copied().collect(),
            wire: config.wire,
        })
    }

    /// A complaint about each rule that can never match.
    pub fn idle_rules(&self, config: &Config) -> Vec<ConfigError> {
        self.policy
            .iter()
            .flat_map(|policy| policy.idle_rules(config))
            .chain(self.nat.idle_rules(config))
            .collect()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.policy.is_none() && self.nat.is_empty()
    }
}
