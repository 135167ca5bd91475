//! What goes into eve.json.

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Eve {
    pub types: Vec<EveType>,
    pub community_id_seed: u16,
}

impl Default for Eve {
    /// The others cost time, and a protocol's records keep its flows from being offloaded.
    fn default() -> Self {
        Self { types: vec![EveType::Alert], community_id_seed: 0 }
    }
}

impl Eve {
    pub fn has(&self, kind: EveType) -> bool {
        self.types.contains(&kind)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EveType {
    Alert,
    Drop,
    Flow,
    /// The packets that a rule's `tag` asks for.
    Packet,
    /// The files and certificates that `filestore` and `tls.store` ask for.
    Stored,
    /// An application protocol. The rule loader checks the name.
    #[serde(untagged)]
    Protocol(String),
}
