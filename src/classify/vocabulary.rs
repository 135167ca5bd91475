//! Reads the words of a rule: zones, interfaces, addresses, sets, protocols, ports and ICMP types.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use ahash::HashMap;
use ipnet::IpNet;

use super::{Condition, Field, Interface, Selector, Spans, address_number};
use crate::config::{AddressSet, Config, ConfigError, Spot, Words, nearest, read_text};

/// A larger file of addresses is refused.
const MAX_SET_MIB: u64 = 512;
const MAX_INTERFACE_NAME: usize = 15;

const PROTOCOLS: [(&str, &[u8]); 12] = [
    ("icmp", &[1, 58]),
    ("igmp", &[2]),
    ("ipip", &[4]),
    ("tcp", &[6]),
    ("udp", &[17]),
    ("gre", &[47]),
    ("esp", &[50]),
    ("ah", &[51]),
    ("icmpv6", &[58]),
    ("ospf", &[89]),
    ("vrrp", &[112]),
    ("sctp", &[132]),
];

/// Types of ICMPv6 count from 256.
const ICMP_TYPES: [(&str, &[u16]); 11] = [
    ("echo-request", &[8, 256 + 128]),
    ("echo-reply", &[0, 256 + 129]),
    ("destination-unreachable", &[3, 256 + 1]),
    ("packet-too-big", &[256 + 2]),
    ("time-exceeded", &[11, 256 + 3]),
    ("parameter-problem", &[12, 256 + 4]),
    ("redirect", &[5, 256 + 137]),
    ("router-advertisement", &[9, 256 + 134]),
    ("router-solicitation", &[10, 256 + 133]),
    ("timestamp-request", &[13]),
    ("timestamp-reply", &[14]),
];

/// What kind of word a key takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    Zone,
    Interface,
    Vlan,
    Address,
    Protocol,
    Port,
    IcmpType,
}

type Ranges = Vec<RangeInclusive<u128>>;

pub struct Vocabulary<'a> {
    config: &'a Config,
    zones: BTreeMap<&'a str, Arc<Spans>>,
    sets: BTreeMap<&'a str, Arc<Spans>>,
    known: HashMap<(Word, &'a Words), Arc<Selector>>,
}

impl<'a> Vocabulary<'a> {
    /// Reads the zones and the sets, with their files.
    pub fn new(config: &'a Config) -> Result<Self, ConfigError> {
        let host = Arc::new(Spans::from_iter([only(Interface::HOST.0)]));
        let (mut zones, mut sets) = (BTreeMap::from([("self", host)]), BTreeMap::new());
        for (name, members) in &config.zones {
            let complain = |problem| config.complain(&Spot::section("zones").key(name), problem);
            if matches!(name.as_str(), "self" | "any") {
                return Err(complain(format!("`{name}` is built in; give the zone another name")));
            }
            if matches!(name.as_str(), "interfaces" | "masquerade" | "forwarding") {
                return Err(complain(format!("`{name}` is no zone; write it above the first section")));
            }
            let members: Result<Spans, _> = members.iter().map(interface_range).collect();
            zones.insert(name, Arc::new(members.map_err(complain)?));
        }
        for (name, AddressSet { addresses, files }) in &config.sets {
            let complain = |problem| config.complain(&Spot::section("sets").key(name), problem);
            let mut ranges: Ranges =
                addresses.iter().map(address_range).collect::<Result<_, _>>().map_err(complain)?;
            files.iter().try_for_each(|file| read_set(file, &mut ranges))?;
            sets.insert(name.as_str(), Arc::new(ranges.into_iter().collect()));
        }
        Ok(Self { config, zones, sets, known: HashMap::default() })
    }

    pub fn config(&self) -> &'a Config {
        self.config
    }

    pub fn zones(&self) -> impl Iterator<Item = &Arc<Spans>> {
        self.zones.values()
    }

    /// The conditions of the rule at `spot`, one for each of its keys that is given.
    pub fn conditions(
        &mut self,
        spot: &Spot,
        keys: &[(&str, Field, Word, &'a Option<Words>)],
    ) -> Result<Vec<Condition>, ConfigError> {
        let given =
            keys.iter().filter_map(|&(key, field, word, words)| Some((key, field, word, words.as_ref()?)));
        given
            .map(|(key, field, word, words)| {
                Ok(Condition::new(field, self.selector(spot, key, word, words)?))
            })
            .collect()
    }

    pub fn selector(
        &mut self,
        spot: &Spot,
        key: &str,
        word: Word,
        words: &'a Words,
    ) -> Result<Arc<Selector>, ConfigError> {
        if let Some(selector) = self.known.get(&(word, words)) {
            return Ok(selector.clone());
        }
        let read = self.read(word, words).map_err(|problem| self.config.complain(&spot.key(key), problem))?;
        Ok(self.known.entry((word, words)).or_insert(Arc::new(read)).clone())
    }

    fn read(&self, word: Word, words: &Words) -> Result<Selector, String> {
        if words.is_empty() {
            return Err("an empty list selects nothing; leave the key out to select everything".into());
        }
        let (mut named, mut literal): ([Vec<Arc<Spans>>; 2], [Ranges; 2]) = Default::default();
        for text in words.iter() {
            let (negated, text) = text.strip_prefix('!').map_or((0, text), |rest| (1, rest.trim_start()));
            let literal = &mut literal[negated];
            match word {
                // Not what has no port, or is no ICMP.
                Word::Port if text.eq_ignore_ascii_case("any") => literal.push(0..=u16::MAX.into()),
                Word::IcmpType if text.eq_ignore_ascii_case("any") => literal.push(0..=511),
                _ if text.eq_ignore_ascii_case("any") => literal.push(0..=u128::MAX),
                Word::Zone => named[negated].push(look_up(&self.zones, "zone", text)?),
                Word::Address => match text.strip_prefix('@') {
                    Some(name) => named[negated].push(look_up(&self.sets, "set", name)?),
                    None => literal.push(address_range(text)?),
                },
                Word::Interface => literal.push(interface_range(text)?),
                Word::Vlan => literal.push(number_range(text, "VLAN", 4094)?),
                Word::Port => literal.push(number_range(text, "port", u16::MAX)?),
                Word::Protocol => literal.extend(name_or_number(&PROTOCOLS, "protocol", text, &[0])?),
                Word::IcmpType => literal.extend(name_or_number(&ICMP_TYPES, "ICMP type", text, &[0, 256])?),
            }
        }
        for (sets, ranges) in named.iter_mut().zip(literal).filter(|(_, ranges)| !ranges.is_empty()) {
            sets.insert(0, Arc::new(ranges.into_iter().collect()));
        }
        let [any_of, none_of] = named;
        Ok(Selector { any_of, none_of })
    }
}

fn only(value: u128) -> RangeInclusive<u128> {
    value..=value
}

fn look_up(known: &BTreeMap<&str, Arc<Spans>>, what: &str, name: &str) -> Result<Arc<Spans>, String> {
    known.get(name).cloned().ok_or_else(|| match nearest(name, known.keys().copied()) {
        Some(near) => format!("unknown {what} `{name}`; the nearest in [{what}s] is `{near}`"),
        None => format!("unknown {what} `{name}`; define it in [{what}s]"),
    })
}

/// A number stands for itself plus each of `offsets`.
fn name_or_number<T: Copy + Into<u128>>(
    names: &[(&str, &[T])],
    what: &str,
    text: &str,
    offsets: &[u128],
) -> Result<Ranges, String> {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        let range = number_range(text, what, u8::MAX.into())?;
        return Ok(offsets.iter().map(|offset| range.start() + offset..=range.end() + offset).collect());
    }
    match names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        Some((_, numbers)) => Ok(numbers.iter().map(|&number| only(number.into())).collect()),
        None => {
            let near = nearest(text, names.iter().map(|(name, _)| *name)).unwrap_or_default();
            Err(format!("unknown {what} `{text}`; write its number, or a known name such as `{near}`"))
        }
    }
}

/// `N` or `N-M`.
pub fn number_range(text: &str, what: &str, most: u16) -> Result<RangeInclusive<u128>, String> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
        (Ok(first), Ok(last)) if first <= last && last <= most => Ok(first.into()..=last.into()),
        _ => Err(format!("`{text}` is no {what}; write a number up to {most}, or a range such as 20-29")),
    }
}

/// An address, a prefix, or two addresses joined by a dash.
pub fn address_range(text: &str) -> Result<RangeInclusive<u128>, String> {
    let ends = match text.split_once('-') {
        _ if text.contains('/') => text.parse::<IpNet>().ok().map(|net| (net.network(), net.broadcast())),
        Some((first, last)) => first.trim().parse::<IpAddr>().ok().zip(last.trim().parse().ok()),
        None => text.parse().ok().map(|address| (address, address)),
    };
    match ends {
        Some((first, last)) if first <= last && first.is_ipv6() == last.is_ipv6() => {
            Ok(address_number(first)..=address_number(last))
        }
        _ => Err(format!(
            "`{text:.60}` is no address; write one such as 192.0.2.1, 2001:db8::/32 or 192.0.2.1-192.0.2.9"
        )),
    }
}

/// A name, or with a star at its end every name that starts so.
fn interface_range(text: &str) -> Result<RangeInclusive<u128>, String> {
    let stem = text.trim_suffix('*');
    if text.is_empty() || stem.len() > MAX_INTERFACE_NAME || stem.contains(['*', '/', ' ', '!', '\0']) {
        return Err(format!("`{text}` cannot be the name of an interface"));
    }
    let first = Interface::named(stem).0;
    Ok(if stem == text {
        only(first)
    } else {
        first.max(Interface::UNKNOWN.0)..=first | u128::MAX >> (8 * stem.len())
    })
}

/// Entries are separated by commas or line ends, and `#` or `;` starts a comment.
fn read_set(path: &Path, ranges: &mut Ranges) -> Result<(), ConfigError> {
    let text = read_text(path, MAX_SET_MIB)?;
    for (number, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        for entry in line.split(['#', ';']).take(1).flat_map(|entries| entries.split(',')) {
            let entry = entry.trim().trim_matches('"');
            if !entry.is_empty() {
                ranges.push(
                    address_range(entry)
                        .map_err(|problem| ConfigError::in_file(path, number + 1, line, &problem))?,
                );
            }
        }
    }
    Ok(())
}
