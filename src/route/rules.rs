//! The host's routing rules, as far as a packet's addresses and its interface tell where they lead.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Routing, Table, Target};

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub priority: u32,
    /// Both are of the rule's family, and hold every address where it names none.
    pub src: IpNet,
    pub dst: IpNet,
    /// The name of the interface that the packet came in by.
    pub from: Option<String>,
    /// It also tests something else, such as the mark or a port. That test is taken to fail.
    pub is_opaque: bool,
    pub is_inverted: bool,
    pub step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Routes with a prefix shorter than `shortest` do not count.
    Lookup {
        table: u32,
        shortest: u32,
    },
    /// On to the rule of this priority.
    Jump(u32),
    Refuse,
}

impl Rule {
    /// The rule that sends all of an address's family to the main table.
    pub fn to_main(like: IpAddr) -> Self {
        let (any, step) =
            (IpNet::new_assert(like, 0).trunc(), Step::Lookup { table: MAIN_TABLE, shortest: 0 });
        Self { priority: 32766, src: any, dst: any, from: None, is_opaque: false, is_inverted: false, step }
    }

    fn applies(&self, from: Option<&str>, src: IpAddr, dst: IpAddr) -> bool {
        let selects = self.src.contains(&src)
            && self.dst.contains(&dst)
            && self.from.as_deref().is_none_or(|name| Some(name) == from)
            && !self.is_opaque;
        self.dst.addr().is_ipv6() == dst.is_ipv6() && selects != self.is_inverted
    }

    pub fn table(&self) -> Option<u32> {
        if let Step::Lookup { table, .. } = self.step { Some(table) } else { None }
    }
}

impl Routing {
    fn table(&self, id: u32) -> Option<&Table> {
        if id == MAIN_TABLE { Some(&self.main) } else { self.other_tables.get(&id).map(|table| &**table) }
    }

    /// The interface that the rules most likely send a packet out of, which came in by `from`.
    pub fn ruled_exit(&self, from: u32, src: IpAddr, dst: IpAddr) -> Option<u32> {
        if self.rules.is_empty() {
            return self.exit(src, dst);
        }
        let (from, mut resume_at) = (self.link(from).map(|link| &*link.name), 0);
        for rule in self.rules.iter().filter(|rule| rule.applies(from, src, dst)) {
            match rule.step {
                _ if rule.priority < resume_at => {}
                Step::Jump(priority) => resume_at = priority,
                Step::Refuse => return None,
                Step::Lookup { table, shortest } => {
                    if let Some((len, entries)) = self.table(table).and_then(|table| table.search(dst))
                        && u32::from(len) >= shortest
                        && entries.first().is_some_and(|best| best.target != Target::Throw)
                    {
                        return self.exit_among(entries, src, dst);
                    }
                }
            }
        }
        None
    }

    /// Whether the stack may choose another interface than [`Self::ruled_exit`] does.
    pub fn leaves_a_choice(&self) -> bool {
        !self.rules.is_empty()
            || self.main.has_multipath
            || self.nexthops.values().any(|paths| paths.len() > 1)
    }

    /// The interfaces that packets may leave by under rules that [`Self::ruled_exit`] cannot follow.
    pub fn unforeseen_exits(&self) -> BTreeSet<u32> {
        let mut tables = BTreeSet::new();
        for rule in self.rules.iter().filter(|rule| rule.is_opaque) {
            match (rule.step, rule.is_inverted) {
                (Step::Refuse, false) => {}
                (Step::Lookup { table, .. }, false) => tables.extend([table]),
                _ => tables.extend(self.rules.iter().filter_map(Rule::table)),
            }
        }
        let routes = tables.into_iter().filter_map(|id| self.table(id)).flat_map(Table::iter);
        routes.flat_map(|(_, entries)| self.exits(entries)).collect()
    }
}
