//! The host's firewall, reduced to where its chains hang and what they translate.

mod iptables;
mod nftables;

use std::io;
use std::path::Path;

use ahash::HashMap;

use super::Duty;
use crate::model::printable;
use crate::route::{Link, Routing};

/// One of the host's SNAT or masquerade rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostNat {
    /// Names the rule so that its owner can find it. It is safe to print.
    pub description: String,
    outputs: Vec<u32>,
}

impl HostNat {
    /// Whether packets that leave by this interface can reach the rule and match it.
    pub fn applies_to(&self, ifindex: u32) -> bool {
        self.outputs.contains(&ifindex)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Table {
    /// Such as `nftables table inet filter`.
    title: String,
    chains: Vec<Chain>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Chain {
    name: String,
    hook: Option<Hook>,
    drops_by_default: bool,
    rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hook {
    /// Only the host's own packets cross it.
    Local,
    Transit,
    /// What a bridge switches crosses it.
    Bridges,
    /// Ingress or egress of the named interfaces.
    Devices(Vec<String>),
}

impl Hook {
    fn from_inet(number: u32) -> Self {
        match number as i32 {
            libc::NF_INET_LOCAL_IN | libc::NF_INET_LOCAL_OUT => Self::Local,
            _ => Self::Transit,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Rule {
    /// How the firewall's own tool refers to it.
    label: String,
    outputs: Vec<OutputTest>,
    action: Action,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Action {
    #[default]
    Other,
    Jump(String),
    SourceNat,
    DestinationNat,
}

impl Action {
    /// The action of an xtables target, which iptables uses with either back end.
    fn from_target(name: &str) -> Self {
        match name {
            "MASQUERADE" | "SNAT" => Self::SourceNat,
            "DNAT" | "REDIRECT" | "NETMAP" => Self::DestinationNat,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
struct OutputTest {
    negated: bool,
    interface: Interface,
}

#[derive(Clone, Debug, PartialEq)]
enum Interface {
    Index(u32),
    /// The first bytes of the zero-padded name, so a whole name has its terminator.
    Name(Vec<u8>),
}

impl Rule {
    fn admits(&self, link: &Link) -> bool {
        self.outputs.iter().all(|test| {
            let padded = link.name.bytes().chain(std::iter::repeat(0));
            test.negated
                != match &test.interface {
                    Interface::Index(ifindex) => *ifindex == link.ifindex,
                    Interface::Name(start) => padded.take(start.len()).eq(start.iter().copied()),
                }
        })
    }

    fn jump(&self) -> Option<&str> {
        if let Action::Jump(chain) = &self.action { Some(chain) } else { None }
    }
}

fn bridges(routing: &Routing) -> impl Iterator<Item = u32> {
    routing.links.values().filter(|link| link.kind == "bridge").map(|link| link.ifindex)
}

/// The tables of ebtables-legacy are listed nowhere, so any whose module is loaded is taken to have rules.
fn has_ebtables() -> bool {
    ["filter", "nat", "broute"]
        .iter()
        .any(|table| Path::new(&format!("/sys/module/ebtable_{table}")).exists())
}

impl Table {
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.chains.iter().flat_map(|chain| &chain.rules)
    }

    fn duties(&self, routing: &Routing) -> Vec<Duty> {
        let mut duties = Vec::new();
        for chain in self.chains.iter().filter(|chain| chain.drops_by_default || !chain.rules.is_empty()) {
            let what = if chain.rules.is_empty() { "drop policy" } else { "rules" };
            let duty =
                |ifindex| Duty { ifindex, reason: format!("{what} in {}, chain {}", self.title, chain.name) };
            match &chain.hook {
                None | Some(Hook::Local) => {}
                Some(Hook::Transit) => duties.push(duty(None)),
                Some(Hook::Bridges) => duties.extend(bridges(routing).map(|ifindex| duty(Some(ifindex)))),
                Some(Hook::Devices(names)) => {
                    let named = routing.links.values().filter(|link| names.contains(&link.name));
                    duties.extend(named.map(|link| duty(Some(link.ifindex))));
                }
            }
        }
        duties
    }

    /// The chains that a packet leaving by `link` can enter.
    fn reachable<'a>(&'a self, link: &Link) -> Vec<&'a str> {
        let mut unvisited: HashMap<&str, &Chain> = self.chains.iter().map(|c| (c.name.as_str(), c)).collect();
        let jumped_to: ahash::HashSet<&str> = self.rules().filter_map(Rule::jump).collect();
        // A chain that no rule jumps to may still be named in a verdict map.
        let is_root = |chain: &&Chain| chain.hook != Some(Hook::Local) && !jumped_to.contains(&*chain.name);
        let mut waiting: Vec<&str> = self.chains.iter().filter(is_root).map(|chain| &*chain.name).collect();
        let mut reached = Vec::new();
        while let Some(name) = waiting.pop() {
            let Some(chain) = unvisited.remove(name) else { continue };
            reached.push(name);
            waiting.extend(chain.rules.iter().filter(|rule| rule.admits(link)).filter_map(Rule::jump));
        }
        reached.sort_unstable();
        reached
    }

    fn source_nat(&self, routing: &Routing) -> Vec<HostNat> {
        if !self.rules().any(|rule| rule.action == Action::SourceNat) {
            return Vec::new();
        }
        let mut reach: Vec<_> = routing.links.values().map(|link| (link, self.reachable(link))).collect();
        reach.sort_by_key(|(link, _)| link.ifindex);
        let mut found = Vec::new();
        for chain in &self.chains {
            for rule in chain.rules.iter().filter(|rule| rule.action == Action::SourceNat) {
                let outputs = reach.iter().filter(|(link, chains)| {
                    rule.admits(link) && chains.binary_search(&&*chain.name).is_ok()
                });
                let description = format!("{}, chain {}, {}", self.title, chain.name, rule.label);
                found.push(HostNat {
                    description: printable(&description).into_owned(),
                    outputs: outputs.map(|(link, _)| link.ifindex).collect(),
                });
            }
        }
        found
    }
}

pub(super) struct Netfilter {
    nftables: nftables::Reader,
    iptables: [iptables::Reader; 2],
    ebtables: bool,
}

impl Netfilter {
    pub fn new() -> Self {
        Self { nftables: nftables::Reader::new(), iptables: iptables::Reader::both(), ebtables: false }
    }

    /// Reads whatever has changed, and returns whether anything has.
    pub fn refresh(&mut self) -> io::Result<bool> {
        let [ipv4, ipv6] = &mut self.iptables;
        let changed = self.nftables.refresh()? | ipv4.refresh()? | ipv6.refresh()?;
        Ok(std::mem::replace(&mut self.ebtables, has_ebtables()) != self.ebtables || changed)
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.nftables.tables.iter().chain(self.iptables.iter().flat_map(iptables::Reader::tables))
    }

    pub fn duties(&self, routing: &Routing) -> Vec<Duty> {
        let unread = |ifindex| Duty { ifindex: Some(ifindex), reason: "ebtables-legacy loaded".into() };
        let legacy = bridges(routing).filter(|_| self.ebtables).map(unread);
        self.tables().flat_map(|table| table.duties(routing)).chain(legacy).collect()
    }

    pub fn source_nat(&self, routing: &Routing) -> Vec<HostNat> {
        self.tables().flat_map(|table| table.source_nat(routing)).collect()
    }

    pub fn translates(&self) -> bool {
        let mut rules = self.tables().flat_map(Table::rules);
        rules.any(|rule| matches!(rule.action, Action::SourceNat | Action::DestinationNat))
    }
}
