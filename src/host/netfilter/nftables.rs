//! Reads the nftables rule set, which also holds the rules of iptables-nft.

use std::io::{self, ErrorKind};

use ahash::HashMap;

use super::{Action, Chain, Hook, Interface, OutputTest, Rule, Table};
use crate::host::kernel::Module;
use crate::host::netlink::{Bytes, Request, Socket, optional};

/// Attribute numbers from linux/netfilter/nf_tables.h, without their `NFTA_`.
mod attr {
    pub const GEN_ID: u16 = 1;
    /// In a table, a chain or a rule.
    pub const TABLE_NAME: u16 = 1;
    pub const TABLE_FLAGS: u16 = 2;
    pub const CHAIN_NAME: u16 = 3;
    pub const CHAIN_HOOK: u16 = 4;
    pub const CHAIN_POLICY: u16 = 5;
    pub const HOOK_NUMBER: u16 = 1;
    pub const HOOK_DEVICES: u16 = 4;
    pub const DEVICE_NAME: u16 = 1;
    pub const RULE_CHAIN: u16 = 2;
    pub const RULE_HANDLE: u16 = 3;
    pub const RULE_EXPRESSIONS: u16 = 4;
    pub const EXPR_NAME: u16 = 1;
    pub const EXPR_DATA: u16 = 2;
    pub const META_KEY: u16 = 2;
    pub const CMP_OP: u16 = 2;
    pub const CMP_DATA: u16 = 3;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
    pub const IMMEDIATE_DATA: u16 = 2;
    pub const VERDICT_CHAIN: u16 = 2;
    pub const NAT_TYPE: u16 = 1;
    pub const TARGET_NAME: u16 = 1;
}

const TABLE_DORMANT: u32 = 1;
/// struct nfgenmsg for every family.
const HEADER: [u8; 4] = [0; 4];

pub struct Reader {
    module: Module,
    socket: Option<Socket>,
    generation: Option<u32>,
    pub tables: Vec<Table>,
}

fn message(command: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16
}

impl Reader {
    pub fn new() -> Self {
        Self { module: Module::new("nf_tables"), socket: None, generation: None, tables: Vec::new() }
    }

    pub fn refresh(&mut self) -> io::Result<bool> {
        if self.socket.is_none() && self.module.is_in_use() {
            self.socket = optional(Socket::open(libc::NETLINK_NETFILTER))?;
        }
        let Some(socket) = &mut self.socket else { return Ok(false) };
        let request = Request::acked(message(libc::NFT_MSG_GETGEN), 0, &HEADER);
        let generation = match socket.ask_one(&request, |body| body.skip(HEADER.len()).be32(attr::GEN_ID)) {
            // This is how a kernel without nftables answers.
            Err(error) if error.kind() == ErrorKind::InvalidInput => None,
            outcome => Some(outcome?),
        };
        if generation == self.generation {
            return Ok(false);
        }
        // A commit during the dumps moves the generation on, so the next refresh reads again.
        self.tables = if generation.is_some() { read_tables(socket)? } else { Vec::new() };
        self.generation = generation;
        Ok(true)
    }
}

/// Dumps one kind of object, each with the title of its table.
fn dump<T>(
    socket: &mut Socket,
    command: i32,
    read: impl Fn(i32, Bytes) -> T,
) -> io::Result<Vec<(String, T)>> {
    socket.ask(&Request::dump(message(command), &HEADER), |body| {
        let (family, attrs) = (body.u8_at(0).into(), body.skip(HEADER.len()));
        // ARP is always left to the kernel.
        let family_name = match family {
            libc::NFPROTO_INET => "inet",
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            libc::NFPROTO_NETDEV => "netdev",
            libc::NFPROTO_BRIDGE => "bridge",
            _ => return None,
        };
        Some((format!("nftables table {family_name} {}", attrs.text(attr::TABLE_NAME)), read(family, attrs)))
    })
}

fn read_tables(socket: &mut Socket) -> io::Result<Vec<Table>> {
    let mut rules = HashMap::<_, Vec<_>>::default();
    let named_rule = |_, attrs: Bytes| (attrs.text(attr::RULE_CHAIN), parse_rule(attrs));
    for (table, (chain, rule)) in dump(socket, libc::NFT_MSG_GETRULE, named_rule)? {
        rules.entry((table, chain)).or_default().push(rule);
    }
    let mut chains = HashMap::<_, Vec<_>>::default();
    for (table, mut chain) in dump(socket, libc::NFT_MSG_GETCHAIN, parse_chain)? {
        chain.rules = rules.remove(&(table.clone(), chain.name.clone())).unwrap_or_default();
        chains.entry(table).or_default().push(chain);
    }
    let flags = dump(socket, libc::NFT_MSG_GETTABLE, |_, attrs| attrs.be32(attr::TABLE_FLAGS).unwrap_or(0))?;
    let awake = flags.into_iter().filter(|(_, flags)| flags & TABLE_DORMANT == 0);
    Ok(awake.map(|(title, _)| Table { chains: chains.remove(&title).unwrap_or_default(), title }).collect())
}

fn parse_chain(family: i32, attrs: Bytes) -> Chain {
    Chain {
        name: attrs.text(attr::CHAIN_NAME),
        hook: attrs.get(attr::CHAIN_HOOK).map(|hook| parse_hook(family, hook)),
        drops_by_default: attrs.be32(attr::CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        rules: Vec::new(),
    }
}

fn parse_hook(family: i32, hook: Bytes) -> Hook {
    let number = hook.be32(attr::HOOK_NUMBER).unwrap_or(0);
    if family != libc::NFPROTO_NETDEV && number != libc::NF_INET_INGRESS as u32 {
        // A bridge numbers its hooks as IP does.
        return match Hook::from_inet(number) {
            Hook::Transit if family == libc::NFPROTO_BRIDGE => Hook::Bridges,
            hook => hook,
        };
    }
    // Anything but a plain name is a wildcard, which is taken to match every interface.
    let names = hook.nested(attr::HOOK_DEVICES).attrs();
    let names = names.map(|(kind, name)| (kind == attr::DEVICE_NAME).then(|| name.string()));
    names.collect::<Option<_>>().map_or(Hook::Transit, Hook::Devices)
}

/// What the last expression left for a comparison.
#[derive(Clone, Copy)]
enum Loaded {
    Other,
    OutputIndex,
    OutputName,
}

fn parse_rule(attrs: Bytes) -> Rule {
    let handle = u64::from_be_bytes(attrs.nested(attr::RULE_HANDLE).array(0));
    let mut rule = Rule { label: format!("handle {handle}"), ..Rule::default() };
    let mut loaded = Loaded::Other;
    for (_, expression) in attrs.nested(attr::RULE_EXPRESSIONS).attrs() {
        let (name, data) = (expression.text(attr::EXPR_NAME), expression.nested(attr::EXPR_DATA));
        if name == "cmp" {
            note_comparison(&mut rule, loaded, data);
        } else if let Some(action) = parse_action(&name, data) {
            rule.action = action;
        }
        loaded = parse_load(&name, data);
    }
    rule
}

fn parse_load(name: &str, data: Bytes) -> Loaded {
    match (name, data.be32(attr::META_KEY).map(|key| key as i32)) {
        ("meta", Some(libc::NFT_META_OIF)) => Loaded::OutputIndex,
        ("meta", Some(libc::NFT_META_OIFNAME)) => Loaded::OutputName,
        _ => Loaded::Other,
    }
}

fn note_comparison(rule: &mut Rule, loaded: Loaded, data: Bytes) {
    let negated = match data.be32(attr::CMP_OP).map(|op| op as i32) {
        Some(libc::NFT_CMP_EQ) => false,
        Some(libc::NFT_CMP_NEQ) => true,
        _ => return,
    };
    let value = data.nested(attr::CMP_DATA).nested(attr::DATA_VALUE);
    let interface = match loaded {
        Loaded::OutputIndex => Interface::Index(value.u32_at(0)),
        Loaded::OutputName => Interface::Name(value.0.to_vec()),
        Loaded::Other => return,
    };
    rule.outputs.push(OutputTest { negated, interface });
}

fn parse_action(name: &str, data: Bytes) -> Option<Action> {
    Some(match name {
        "masq" => Action::SourceNat,
        "nat" if data.be32(attr::NAT_TYPE) == Some(libc::NFT_NAT_SNAT as u32) => Action::SourceNat,
        "nat" | "redir" => Action::DestinationNat,
        "target" => Action::from_target(&data.text(attr::TARGET_NAME)),
        "immediate" => {
            let verdict = data.nested(attr::IMMEDIATE_DATA).nested(attr::DATA_VERDICT);
            Action::Jump(verdict.get(attr::VERDICT_CHAIN)?.string())
        }
        _ => return None,
    })
}
