//! Counts traffic per rule and interface, without any work per packet: a flow's own counters are added to the
//! ledger when it ends, and those of open flows when somebody asks.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Neg};

use ahash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Ending, Policy, Trail};
use crate::config::Action;

/// Signed, since a flow that comes under another rule takes nothing along that it carried before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub flows: i64,
    pub packets: i64,
    pub bytes: i64,
}

impl AddAssign for Totals {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.flows += other.flows;
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}

impl Neg for Totals {
    type Output = Self;

    fn neg(self) -> Self {
        Self { flows: -self.flows, packets: -self.packets, bytes: -self.bytes }
    }
}

/// By trail and by the index of the interface that the flow was opened from.
#[derive(Clone, Debug, Default)]
pub struct Ledger(HashMap<(Trail, u32), Totals>);

/// One rule's share of one interface's traffic.
#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    pub rule: String,
    pub line: Option<usize>,
    pub action: Option<Action>,
    /// Where the connections were opened from. Absent for a rule that nothing has reached.
    pub interface: Option<String>,
    pub evaluated: Totals,
    pub matched: Totals,
}

impl Ledger {
    #[inline]
    pub fn add(&mut self, trail: Trail, ifindex: u32, totals: Totals) {
        *self.0.entry((trail, ifindex)).or_default() += totals;
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&(trail, ifindex), &totals)| self.add(trail, ifindex, totals));
    }

    /// Drops what other policies counted.
    pub fn keep_only(&mut self, policy: Option<&Policy>) {
        self.0.retain(|&(trail, _), _| policy.is_some_and(|policy| policy.matched(trail).is_some()));
    }

    /// A rule has evaluated all that no earlier one decided.
    pub fn lines(&self, policy: &Policy, name: impl Fn(u32) -> String) -> Vec<Line> {
        let mut matched: HashMap<(u32, u32), Totals> = HashMap::default();
        let mut undecided: BTreeMap<u32, Totals> = BTreeMap::new();
        for (&(trail, ifindex), &totals) in &self.0 {
            let Some(rules) = policy.matched(trail) else { continue };
            rules.iter().for_each(|&rule| *matched.entry((rule, ifindex)).or_default() += totals);
            let evaluated = undecided.entry(ifindex).or_default();
            if rules[0] != policy.number(Ending::Skipped) {
                *evaluated += totals;
            }
        }
        let mut lines = Vec::new();
        for (number, rule) in (0..).zip(&policy.rules) {
            let is_ending = number >= policy.number(Ending::Default);
            let line = |interface, evaluated, matched| Line {
                rule: rule.name.to_string(),
                line: rule.line,
                action: rule.action,
                interface,
                evaluated,
                matched,
            };
            let earlier = lines.len();
            for (&ifindex, undecided) in &mut undecided {
                let matched = matched.get(&(number, ifindex)).copied().unwrap_or_default();
                let evaluated = if is_ending { matched } else { *undecided };
                if evaluated != Totals::default() {
                    lines.push(line(Some(name(ifindex)), evaluated, matched));
                }
                if rule.action.is_some() {
                    *undecided += -matched;
                }
            }
            if lines.len() == earlier && number <= policy.number(Ending::Default) {
                lines.push(line(None, Totals::default(), Totals::default()));
            }
        }
        lines
    }
}
