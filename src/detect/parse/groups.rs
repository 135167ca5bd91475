//! Address and port lists, and their variables.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ahash::AHashMap;
use ipnet::IpNet;

use super::values::{Parsed, integer, negation, unknown};
use crate::detect::rule::{Group, Ranges};

/// How deep lists and variables may nest.
const MAX_NESTING: usize = 64;

const HOME_NET: &str = "192.168.0.0/16,10.0.0.0/8,172.16.0.0/12";
const HOME_SERVERS: &str = "HTTP_SERVERS SMTP_SERVERS SQL_SERVERS DNS_SERVERS TELNET_SERVERS DC_SERVERS \
    DNP3_SERVER DNP3_CLIENT MODBUS_CLIENT MODBUS_SERVER ENIP_CLIENT ENIP_SERVER";
const PORTS: [(&str, &str); 12] = [
    ("HTTP_PORTS", "80"),
    ("SHELLCODE_PORTS", "!80"),
    ("ORACLE_PORTS", "1521"),
    ("SSH_PORTS", "22"),
    ("DNP3_PORTS", "20000"),
    ("MODBUS_PORTS", "502"),
    ("FILE_DATA_PORTS", "[$HTTP_PORTS,110,143]"),
    ("FTP_PORTS", "21"),
    ("GENEVE_PORTS", "6081"),
    ("VXLAN_PORTS", "4789"),
    ("TEREDO_PORTS", "3544"),
    ("SIP_PORTS", "[5060,5061]"),
];

/// A family, and a range in it.
type Span = (usize, (u128, u128));

/// Reads either addresses or ports.
pub struct Groups {
    pub variables: BTreeMap<String, String>,
    everything: [Ranges; 2],
    span: fn(&str) -> Parsed<Span>,
    known: AHashMap<Box<str>, Arc<Group>>,
}

impl Groups {
    pub fn of_addresses(set: &BTreeMap<String, String>, extra_home_net: &[IpNet]) -> Self {
        let extra: String = extra_home_net.iter().map(|net| format!(",{}", net.trunc())).collect();
        let home = format!("[{HOME_NET}{extra}]");
        let stock = [("HOME_NET", &*home), ("EXTERNAL_NET", "!$HOME_NET"), ("AIM_SERVERS", "$EXTERNAL_NET")];
        let servers = HOME_SERVERS.split_whitespace().map(|name| (name, "$HOME_NET"));
        Self::new(stock.into_iter().chain(servers), set, [u32::MAX.into(), u128::MAX].map(Some), address_span)
    }

    pub fn of_ports(set: &BTreeMap<String, String>) -> Self {
        Self::new(PORTS.into_iter(), set, [Some(u16::MAX.into()), None], port_span)
    }

    fn new<'a>(
        stock: impl Iterator<Item = (&'a str, &'a str)>,
        set: &BTreeMap<String, String>,
        largest: [Option<u128>; 2],
        span: fn(&str) -> Parsed<Span>,
    ) -> Self {
        let variables = stock.map(|(name, value)| (name.into(), value.into())).chain(set.clone()).collect();
        let everything = largest.map(|last| Ranges::new(last.map(|last| (0, last)).into_iter().collect()));
        Self { variables, everything, span, known: AHashMap::new() }
    }

    pub fn parse(&mut self, text: &str) -> Parsed<Arc<Group>> {
        let group = self.remembered(text, 0)?;
        if group.families.iter().all(|ranges| ranges.spans().is_empty()) {
            return Err(format!("`{text}` leaves out everything, so nothing can match it"));
        }
        Ok(group)
    }

    fn remembered(&mut self, text: &str, depth: usize) -> Parsed<Arc<Group>> {
        if let Some(group) = self.known.get(text) {
            return Ok(group.clone());
        }
        let group = Arc::new(self.list(text, depth)?);
        self.known.insert(text.into(), group.clone());
        Ok(group)
    }

    /// All that the plain items hold, or everything if there are none, less what the negated ones hold.
    fn list(&mut self, text: &str, depth: usize) -> Parsed<Group> {
        if depth > MAX_NESTING {
            return Err(format!("lists nest more than {MAX_NESTING} deep, or a variable refers to itself"));
        }
        let (mut spans, mut has_plain, mut negates) = (<[[Vec<_>; 2]; 2]>::default(), false, false);
        for item in split(text)? {
            let (negated, item) = negation(item);
            let spans = &mut spans[usize::from(negated)];
            let mut add = |families: &[Ranges; 2]| {
                spans.iter_mut().zip(families).for_each(|(spans, ranges)| spans.extend(ranges.spans()));
            };
            let inner = if let Some(name) = item.strip_prefix('$') {
                let names = self.variables.keys().map(String::as_str);
                let value =
                    self.variables.get(name).cloned().ok_or_else(|| unknown("variable", name, names))?;
                Some(self.remembered(&value, depth + 1)?)
            } else if let Some(inside) = item.strip_circumfix('[', ']') {
                Some(Arc::new(self.list(inside, depth + 1)?))
            } else {
                None
            };
            match &inner {
                Some(group) => add(&group.families),
                None if item.eq_ignore_ascii_case("any") => add(&self.everything),
                None => (self.span)(item).map(|(family, span)| spans[family].push(span))?,
            }
            has_plain |= !negated;
            negates |= negated || inner.is_some_and(|group| group.negates);
        }
        let [plain, holes] = spans.map(|families| families.map(Ranges::new));
        let held = if has_plain { &plain } else { &self.everything };
        let families = [0, 1].map(|family| held[family].without(&holes[family]));
        Ok(Group { any: families == self.everything, families, negates })
    }
}

/// Splits at the commas that are outside brackets.
fn split(text: &str) -> Parsed<Vec<&str>> {
    let mut open = 0i32;
    let items = text.split(|c| {
        open += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && open == 0
    });
    let items: Vec<_> = items.filter(|item| !item.trim().is_empty()).collect();
    match open {
        0 if items.is_empty() => Err("a list is empty".into()),
        0 => Ok(items),
        _ => Err("the brackets of a list do not pair up".into()),
    }
}

fn port_span(text: &str) -> Parsed<Span> {
    let port = |text: &str, open_end| match text.trim() {
        "" => Ok(open_end),
        text => integer::<u16>(text).map_err(|_| format!("`{text}` is not a port from 0 to 65535")),
    };
    let (first, last) = text.split_once(':').unwrap_or((text, text));
    match (port(first, 0)?, port(last, u16::MAX)?) {
        (first, last) if first <= last && !text.is_empty() => Ok((0, (first.into(), last.into()))),
        _ => Err(format!("the port range `{text}` holds no port")),
    }
}

pub fn address_span(text: &str) -> Parsed<Span> {
    let number = |address| match address {
        IpAddr::V4(address) => (0, u32::from(address).into()),
        IpAddr::V6(address) => (1, u128::from(address)),
    };
    let address = |text: &str| text.trim().parse::<IpAddr>().ok();
    let ends = || match text.split_once('/') {
        Some((base, mask)) => {
            let dotted = || ipnet::ipv4_mask_to_prefix(mask.parse::<Ipv4Addr>().ok()?).ok();
            let net = IpNet::new(address(base)?, mask.parse().ok().or_else(dotted)?).ok()?;
            Some((net.network(), net.broadcast()))
        }
        None => text.split_once('-').or(Some((text, text))).and_then(|(a, b)| address(a).zip(address(b))),
    };
    match ends().map(|(first, last)| (number(first), number(last))) {
        Some(((family, first), (other, last))) if family == other && first <= last => {
            Ok((family, (first, last)))
        }
        _ => Err(format!("`{text}` is not an address, a network or a range of addresses")),
    }
}
