//! What a rule set takes over from the one that it replaces.

use std::sync::Arc;

use ahash::AHashMap;

use super::RuleSet;
use crate::detect::rule::{Header, Rule};
use crate::model::Tuple;

/// The rules whose earlier drops of whole flows stand, by sid.
#[derive(Default)]
pub struct Upheld(AHashMap<u32, Arc<Header>>);

impl Upheld {
    pub fn drops(&self, sid: u32, tuple: &Tuple) -> bool {
        let fits =
            |header: &Header| [*tuple, tuple.reverse()].iter().any(|tuple| header.matches(tuple, true));
        self.0.get(&sid).is_some_and(|header| fits(header))
    }
}

impl RuleSet {
    /// Those that can drop a flow. One that was edited since `earlier` may have been wrong to.
    pub fn upheld(&self, earlier: Option<&Self>) -> Upheld {
        let earlier = earlier.map(Self::by_digest);
        let is_same =
            |rule: &&Rule| earlier.as_ref().is_none_or(|earlier| earlier.contains_key(&rule.digest));
        let dropping = self.rules.iter().filter(|rule| rule.may_block()).filter(is_same);
        Upheld(dropping.map(|rule| (rule.signature.sid, rule.header.clone())).collect())
    }

    fn by_digest(&self) -> AHashMap<u64, u32> {
        self.rules.iter().map(|rule| rule.digest).zip(0..).collect()
    }

    /// Copies the xbits whose names it knows, and the threshold counts of the rules that are unchanged.
    pub fn inherit(&self, earlier: &Self) {
        let names: AHashMap<_, _> = self.extras.names.iter().zip(0..).collect();
        self.shared.xbits.copy_from(&earlier.shared.xbits, |&(name, hosts)| {
            Some((*names.get(&earlier.extras.names[name as usize])?, hosts))
        });
        let ids = self.by_digest();
        self.shared.tallies.copy_from(&earlier.shared.tallies, |&(id, limit, hosts)| {
            Some((*ids.get(&earlier.rule(id).digest)?, limit, hosts))
        });
    }

    /// Whether it would do all that `other` does, so that inspection can go on with either.
    pub fn is_like(&self, other: &Self) -> bool {
        let written = |set: &Self| {
            let lists = set.extras.datasets.iter().filter(|list| list.save_to.is_some());
            let mut texts: Vec<_> = lists.map(|list| (list.save_to.clone(), list.to_text())).collect();
            texts.sort_unstable();
            texts
        };
        self.fingerprint() == other.fingerprint() && written(self) == written(other)
    }
}
