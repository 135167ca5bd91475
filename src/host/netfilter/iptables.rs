//! Reads the tables of iptables-legacy, which announces no changes.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use ahash::HashMap;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use super::{Action, Chain, Hook, Interface, OutputTest, Rule, Table};
use crate::host::netlink::{Bytes, optional};
use crate::host::sys::query_option;

const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
const VERDICT_ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const INVERT_OUTPUT: u8 = 0x02;
/// Copying a table of this size on every refresh would show in an idle daemon's CPU time.
const LARGE_TABLE: usize = 64 << 10;

/// How one family differs from the other. The offsets are those of struct ipt_entry or ip6t_entry.
struct Family {
    tool: &'static str,
    names: &'static str,
    domain: AddressFamily,
    level: i32,
    address_len: usize,
    inversions_at: usize,
    target_offset_at: usize,
}

const IPV4: Family = Family {
    tool: "iptables-legacy",
    names: "/proc/thread-self/net/ip_tables_names",
    domain: AddressFamily::Inet,
    level: libc::IPPROTO_IP,
    address_len: 4,
    inversions_at: 83,
    target_offset_at: 88,
};

const IPV6: Family = Family {
    tool: "ip6tables-legacy",
    names: "/proc/thread-self/net/ip6_tables_names",
    domain: AddressFamily::Inet6,
    level: libc::IPPROTO_IPV6,
    address_len: 16,
    inversions_at: 132,
    target_offset_at: 140,
};

/// struct ipt_getinfo: a table's name, where its built-in chains start, and its size.
#[derive(Clone, PartialEq)]
struct Outline([u8; 84]);

impl Outline {
    fn size(&self) -> usize {
        Bytes(&self.0).u32_at(80) as usize
    }

    fn hook_at(&self, offset: usize) -> Option<usize> {
        let info = Bytes(&self.0);
        (0..HOOKS.len()).find(|hook| {
            info.u32_at(NAME_LEN) >> hook & 1 != 0 && info.u32_at(36 + 4 * hook) as usize == offset
        })
    }
}

pub struct Reader {
    family: &'static Family,
    socket: Option<OwnedFd>,
    tables: Vec<(Outline, Table)>,
}

impl Reader {
    pub fn both() -> [Self; 2] {
        [&IPV4, &IPV6].map(|family| Self { family, socket: None, tables: Vec::new() })
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().map(|(_, table)| table)
    }

    pub fn refresh(&mut self) -> io::Result<bool> {
        // Asking for a table creates it, so only those that are listed are asked for.
        let names = optional(fs::read_to_string(self.family.names))?.unwrap_or_default();
        let mut changed = names.lines().count() != self.tables.len();
        self.tables.truncate(names.lines().count());
        for (place, name) in names.lines().enumerate() {
            let table = match self.read(place, name) {
                // It was replaced between the two questions; the next refresh reads the new one.
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                outcome => outcome?,
            };
            match (table, self.tables.get_mut(place)) {
                (Some(table), Some(known)) => changed |= std::mem::replace(known, table) != *known,
                (table, _) => self.tables.extend(table),
            }
        }
        Ok(changed)
    }

    /// Returns None where the copy at `place` still serves.
    fn read(&mut self, place: usize, name: &str) -> io::Result<Option<(Outline, Table)>> {
        let mut outline = Outline([0; 84]);
        outline.0[..NAME_LEN - 1].iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        self.query(SO_GET_INFO, &mut outline.0)?;
        // While a large table keeps its outline it keeps its transit rules, which is the answer that counts.
        let has_transit_rules = |chain: &Chain| chain.hook == Some(Hook::Transit) && !chain.rules.is_empty();
        let serves =
            |(known, table): &(_, Table)| *known == outline && table.chains.iter().any(has_transit_rules);
        if outline.size() > LARGE_TABLE && self.tables.get(place).is_some_and(serves) {
            return Ok(None);
        }
        // struct ipt_get_entries: the name, the size, padding, then the entries.
        let mut entries = [&outline.0[..NAME_LEN], &outline.0[80..], &vec![0; 4 + outline.size()]].concat();
        self.query(SO_GET_ENTRIES, &mut entries)?;
        let chains = self.family.parse_chains(&outline, Bytes(&entries).skip(NAME_LEN + 8));
        Ok(Some((outline, Table { title: format!("{} table {name}", self.family.tool), chains })))
    }

    fn query(&mut self, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            // Unlike a raw socket, a datagram socket that is never bound receives nothing.
            none => none.insert(socket(
                self.family.domain,
                SockType::Datagram,
                SockFlag::SOCK_CLOEXEC,
                SockProtocol::Udp,
            )?),
        };
        query_option(socket.as_fd(), self.family.level, option, buffer)
    }
}

/// struct xt_entry_target: a name, which is empty for a plain verdict or a jump, then data.
struct Target<'a> {
    name: String,
    data: Bytes<'a>,
}

impl Target<'_> {
    /// Negative for a verdict; otherwise the offset to jump to.
    fn verdict(&self) -> Option<i32> {
        self.name.is_empty().then(|| self.data.u32_at(0) as i32)
    }

    /// An ERROR entry heads each of the user's chains, and ends the table.
    fn heads_chain(&self) -> Option<String> {
        (self.name == "ERROR").then(|| self.data.string())
    }
}

impl Family {
    /// Each entry with its offset and its target.
    fn entries<'a>(&self, table: Bytes<'a>) -> impl Iterator<Item = (usize, Bytes<'a>, Target<'a>)> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            let rest = table.skip(offset);
            let entry = rest.take(rest.u16_at(self.target_offset_at + 2).into());
            let target = entry.skip(entry.u16_at(self.target_offset_at).into());
            let start = offset;
            offset += entry.0.len();
            let target = Target { name: target.skip(2).take(29).string(), data: target.skip(32) };
            (!entry.0.is_empty()).then_some((start, entry, target))
        })
    }

    fn parse_chains(&self, outline: &Outline, table: Bytes) -> Vec<Chain> {
        let starts: HashMap<usize, String> = self
            .entries(table)
            .filter_map(|(offset, entry, target)| Some((offset + entry.0.len(), target.heads_chain()?)))
            .collect();
        let mut chains: Vec<Chain> = Vec::new();
        for (offset, entry, target) in
            self.entries(table).filter(|(.., target)| target.heads_chain().is_none())
        {
            if let Some(hook) = outline.hook_at(offset) {
                let name = HOOKS[hook].into();
                chains.push(Chain { name, hook: Some(Hook::from_inet(hook as u32)), ..Chain::default() });
            } else if let Some(name) = starts.get(&offset) {
                chains.push(Chain { name: name.clone(), ..Chain::default() });
            }
            let Some(chain) = chains.last_mut() else { continue };
            let action = match target.verdict().and_then(|to| starts.get(&usize::try_from(to).ok()?)) {
                Some(name) => Action::Jump(name.clone()),
                None => Action::from_target(&target.name),
            };
            chain.drops_by_default = chain.hook.is_some() && target.verdict() != Some(VERDICT_ACCEPT);
            chain.rules.push(Rule {
                label: format!("rule {}", chain.rules.len() + 1),
                action,
                ..self.parse_tests(entry)
            });
        }
        // A chain's last entry is its policy.
        chains.iter_mut().for_each(|chain| drop(chain.rules.pop()));
        chains
    }

    fn parse_tests(&self, entry: Bytes) -> Rule {
        let inversions = entry.u8_at(self.inversions_at);
        // After four addresses come the input and output names, then their masks.
        let name = |place| entry.skip(4 * self.address_len + place * libc::IFNAMSIZ).take(libc::IFNAMSIZ);
        let compared = name(3).0.iter().take_while(|mask| **mask != 0).count();
        let interface = Interface::Name(name(1).take(compared).0.to_vec());
        Rule {
            outputs: vec![OutputTest { negated: inversions & INVERT_OUTPUT != 0, interface }],
            ..Rule::default()
        }
    }
}
