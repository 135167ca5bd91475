//! What a rule set takes over from the one that it replaces.

use std::cell::LazyCell;
use std::sync::Arc;

use ahash::AHashMap;

use super::RuleSet;
use crate::detect::rule::{Header, Limit, Name, Rule};
use crate::detect::shared::Dataset;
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
        let earlier = earlier.map(|set| LazyCell::new(|| set.by_digest()));
        let is_same =
            |rule: &&Rule| earlier.as_ref().is_none_or(|earlier| earlier.contains_key(&rule.digest));
        let dropping = self.rules.iter().filter(|rule| rule.may_block()).filter(is_same);
        Upheld(dropping.map(|rule| (rule.signature.sid, rule.header.clone())).collect())
    }

    fn by_digest(&self) -> AHashMap<u64, u32> {
        self.rules.iter().map(|rule| rule.digest).zip(0..).collect()
    }

    /// For each name of a bit or variable in `earlier`, the same one here.
    pub(in crate::detect) fn names_for(&self, earlier: &Self) -> Vec<Option<Name>> {
        let names: AHashMap<_, _> = self.extras.names.iter().zip(0..).collect();
        earlier.extras.names.iter().map(|name| names.get(name).copied()).collect()
    }

    /// Copies the xbits whose names it knows, and the threshold counts of the rules that are unchanged.
    pub fn inherit(&self, earlier: &Self) {
        let names = self.names_for(earlier);
        self.shared
            .xbits
            .copy_from(&earlier.shared.xbits, |&(name, hosts)| Some((names[name as usize]?, hosts)));
        let ids = LazyCell::new(|| self.by_digest());
        self.shared.tallies.copy_from(&earlier.shared.tallies, |&(id, place, hosts)| {
            let Rule { digest, limits, .. } = earlier.rule(id);
            let (id, Limit::Rate(rate)) = (*ids.get(digest)?, &limits[usize::from(place)]) else {
                return None;
            };
            let is_same = |limit: &Limit| matches!(limit, Limit::Rate(own) if own == rate);
            Some((id, self.rule(id).limits.iter().position(is_same)? as u8, hosts))
        });
    }

    /// Takes over what `earlier` has changed in its `state` datasets and not saved. Call it once that is out of use.
    pub fn inherit_changes(&self, earlier: &Self) {
        self.states_beside(earlier).for_each(|(own, earlier)| own.apply(&earlier.changes()));
    }

    /// Whether inspection can go on with this one, instead of the one that was just loaded.
    pub fn can_stay_for(&self, fresh: &Self) -> bool {
        self.fingerprint() == fresh.fingerprint()
            && self.states_beside(fresh).all(|(own, fresh)| own.stems_from(fresh))
    }

    /// The `state` datasets that both have.
    fn states_beside<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Dataset, &'a Dataset)> {
        let states =
            |set: &'a Self| set.extras.datasets.iter().map(|list| &**list).filter(|list| list.is_state);
        states(self).filter_map(move |own| {
            Some((own, states(other).find(|list| (&list.save_to, list.kind) == (&own.save_to, own.kind))?))
        })
    }
}
