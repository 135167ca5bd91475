//! Decides what becomes of a connection from its first packet.

mod compile;
mod ledger;
mod limits;
mod marks;
mod trail;

use std::sync::Arc;

use smallvec::SmallVec;

use crate::classify::{Classifier, Crossing, Interface, Selector, Spans};
use crate::config::Action;
pub use ledger::{Ledger, Line, Totals};
pub use limits::Limit;
use marks::{MarkTest, Masked};
pub use marks::{Marking, Marks};
pub use trail::Trail;
use trail::Trails;

pub struct Policy {
    /// The configured rules, followed by the [`Ending`]s.
    rules: Vec<Rule>,
    pub classifier: Classifier,
    names_host: bool,
    skip: Option<Arc<Selector>>,
    zones: Vec<Arc<Spans>>,
    trails: Trails,
    pub antispoof: bool,
    pub reads_marks: bool,
    pub logs: bool,
}

#[derive(Default)]
pub struct Rule {
    pub action: Option<Action>,
    set_mark: Option<Masked>,
    /// Few rules have these, and the others stay small without them.
    mark_tests: Box<[MarkTest]>,
    pub limit: Option<Box<Limit>>,
    pub log: Option<Arc<str>>,
    pub name: Arc<str>,
    pub line: Option<usize>,
}

/// How a connection is decided that no rule decides.
#[derive(Clone, Copy)]
enum Ending {
    Default,
    /// It is the host's own, and no rule names the host.
    Host,
    /// A NAT rule gave it an action.
    Nat,
    Skipped,
}

const ENDINGS: usize = 4;

/// Numbers of rules, in order. Only the last decides.
pub type Matched = SmallVec<u32, 4>;

pub struct Ruling {
    pub action: Action,
    pub marks: Marks,
    pub matched: Matched,
}

impl Ruling {
    #[inline(always)]
    pub fn decisive<'a>(&self, policy: &'a Policy) -> &'a Rule {
        policy.rule(self.matched[self.matched.len() - 1])
    }
}

impl Policy {
    /// `admission` is the action of a NAT rule, which takes the default's place.
    #[inline(always)]
    pub fn decide(&self, crossing: &Crossing, mut marks: Marks, admission: Option<Action>) -> Ruling {
        let mut matched = Matched::new();
        let ending = if self.skips(crossing) {
            Ending::Skipped
        } else {
            for number in self.classifier.all(&crossing.point()) {
                let rule = &self.rules[number];
                if !rule.mark_tests.iter().all(|test| test.holds(&marks)) {
                    continue;
                }
                matched.push(number as u32);
                marks.mark = rule.set_mark.map_or(marks.mark, |new| new.applied_to(marks.mark));
                if let Some(action) = rule.action {
                    return Ruling { action, marks, matched };
                }
            }
            match admission {
                Some(_) => Ending::Nat,
                None if !self.names_host && [crossing.from, crossing.to].contains(&Interface::HOST) => {
                    Ending::Host
                }
                None => Ending::Default,
            }
        };
        matched.push(self.number(ending));
        let action = self.rule(self.number(ending)).action.or(admission).unwrap_or(Action::Drop);
        Ruling { action, marks, matched }
    }

    /// Traffic is skipped only if every interface that it crosses is, so that skipping one never opens another.
    #[inline]
    fn skips(&self, crossing: &Crossing) -> bool {
        self.skip.as_ref().is_some_and(|skip| {
            [crossing.from, crossing.to]
                .into_iter()
                .all(|end| end == Interface::HOST || skip.contains(end.number()))
        })
    }

    #[inline]
    fn number(&self, ending: Ending) -> u32 {
        (self.rules.len() - ENDINGS) as u32 + ending as u32
    }

    #[inline]
    pub fn rule(&self, number: u32) -> &Rule {
        &self.rules[number as usize]
    }

    #[inline(always)]
    pub fn trail(&self, matched: &Matched) -> Trail {
        self.trails.number(matched)
    }

    /// Nothing if the trail is another policy's.
    #[inline]
    pub fn matched(&self, trail: Trail) -> Option<Matched> {
        self.trails.rules(trail)
    }

    pub fn decisive(&self, trail: Trail) -> Option<&Rule> {
        Some(self.rule(*self.matched(trail)?.last()?))
    }

    /// For a policy that comes into force a second time, and so counts the open connections again.
    pub fn forget_sources(&self) {
        self.rules.iter().filter_map(|rule| rule.limit.as_ref()).for_each(|limit| limit.forget());
    }

    /// Whether segments that do not fit this connection are dropped.
    #[inline]
    pub fn is_strict(&self, trail: Trail) -> bool {
        self.skip.is_none() || trail != self.trails.single(self.number(Ending::Skipped))
    }

    /// Whether a source that is reached through one interface may arrive on the other.
    pub fn are_alike(&self, one: Interface, other: Interface) -> bool {
        let holds = |zone: &Arc<Spans>| [one, other].map(|interface| zone.contains(interface.number()));
        one == other
            || self.skip.as_ref().is_some_and(|skip| skip.contains(other.number()))
            || (self.zones.iter().map(holds).all(|[a, b]| a == b)
                && self.zones.iter().any(|zone| holds(zone)[0]))
    }
}
