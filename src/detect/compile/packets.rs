//! The index of the rules that read packets and streams in one direction.

use std::collections::BTreeMap;

use ahash::AHashMap;

use super::scanner::{HEAD, key_ends};
use super::{RuleId, Scanner};
use crate::app::{Detection, ProtocolId};
use crate::detect::eval::Packet;
use crate::detect::rule::{
    Bounds, Check, Condition, Group, Kind, Property, ProtocolSet, Rule, Source, Traits, UNBOUNDED,
    address_number,
};

/// A key with fewer distinct bytes than this turns up everywhere, so it is kept to its ports or protocol.
const STRONG_KEY: usize = 4;
pub(super) const MAX_NARROW_PORTS: u128 = 256;

/// A rule with no key, and what a packet must be for it to be worth trying.
#[derive(Clone, Copy, Debug)]
struct Keyless {
    rule: RuleId,
    requires: Traits,
    lengths: Bounds,
    protocols: ProtocolSet,
    /// The least and the greatest IPv4 destination.
    destinations: [u32; 2],
}

#[derive(Debug, Default)]
pub struct Part {
    pub scanner: Scanner,
    keyless: Vec<Keyless>,
    /// What all of `keyless` require.
    common: Traits,
}

impl Part {
    fn new(rules: &[(RuleId, &Rule)]) -> Self {
        let keyless = rules.iter().filter(|(_, rule)| !has_payload_key(rule)).map(|&(id, rule)| Keyless {
            rule: id,
            requires: rule.requires,
            lengths: Bounds::new(lengths(rule)),
            protocols: rule.protocols,
            destinations: destinations(rule),
        });
        let keyless: Vec<_> = keyless.collect();
        let keyed = rules.iter().filter(|(_, rule)| has_payload_key(rule));
        Self {
            scanner: Scanner::new(keyed.map(|&(id, rule)| (id, rule, lengths(rule)))),
            common: keyless.iter().fold(Traits::all(), |common, rule| common & rule.requires),
            keyless,
        }
    }

    /// The rules without a key that the packet, given these traits, may match.
    #[inline]
    pub fn keyless(&self, packet: &Packet, traits: Traits, found: &mut Vec<RuleId>) {
        if traits.contains(self.common) && !self.keyless.is_empty() {
            self.find_keyless(packet, traits, found);
        }
    }

    #[inline(never)]
    fn find_keyless(&self, packet: &Packet, traits: Traits, found: &mut Vec<RuleId>) {
        let (tuple, protocol) = (packet.tuple(), packet.protocol());
        let destination = address_number(&tuple.dst, false) as u32;
        let fits = |rule: &&Keyless| {
            traits.contains(rule.requires)
                && rule.protocols.meets(protocol)
                && rule.lengths.allow(packet.payload.len())
                && (tuple.ipv6 || (rule.destinations[0]..=rule.destinations[1]).contains(&destination))
        };
        found.extend(self.keyless.iter().filter(fits).map(|rule| rule.rule));
    }
}

#[derive(Debug, Default)]
pub struct PacketIndex {
    /// The first is for every packet. In the tables below, zero means no further part.
    parts: Vec<Part>,
    by_source_port: Vec<u32>,
    by_destination_port: Vec<u32>,
    by_protocol: Vec<u32>,
}

impl PacketIndex {
    pub fn new<'a>(rules: impl Iterator<Item = (RuleId, &'a Rule)>) -> Self {
        let mut general = Vec::new();
        let [mut sources, mut destinations, mut protocols] = [const { BTreeMap::<usize, Vec<_>>::new() }; 3];
        for entry @ (_, rule) in rules {
            let add = |table: &mut BTreeMap<usize, Vec<_>>, keys: &mut dyn Iterator<Item = usize>| {
                keys.for_each(|key| table.entry(key).or_default().push(entry));
            };
            let is_narrow =
                |ports: &Group| !rule.header.both_ways && ports.families[0].count() <= MAX_NARROW_PORTS;
            if rule.kind == Kind::Addresses || rule.kind == Kind::Transaction && !has_payload_key(rule) {
                continue;
            } else if has_strong_key(rule) || rule.transactional {
                general.push(entry);
            } else if is_narrow(&rule.header.destination_ports) {
                add(&mut destinations, &mut ports(&rule.header.destination_ports));
            } else if is_narrow(&rule.header.source_ports) {
                add(&mut sources, &mut ports(&rule.header.source_ports));
            } else if rule.protocols != ProtocolSet::ANY {
                add(&mut protocols, &mut rule.protocols.iter().map(ProtocolId::index));
            } else {
                general.push(entry);
            }
        }
        let (mut parts, mut known) = (vec![Part::new(&general)], AHashMap::new());
        let [by_source_port, by_destination_port, by_protocol] =
            [sources, destinations, protocols].map(|lists| {
                let mut table = vec![0; lists.last_key_value().map_or(0, |(key, _)| key + 1)];
                for (key, rules) in lists {
                    table[key] = *known
                        .entry(rules.iter().map(|&(id, _)| id).collect::<Vec<_>>())
                        .or_insert_with(|| {
                            parts.push(Part::new(&rules));
                            parts.len() as u32 - 1
                        });
                }
                table
            });
        Self { parts, by_source_port, by_destination_port, by_protocol }
    }

    /// The parts that hold rules for the packet are the first so many of these.
    #[inline]
    pub fn parts_for(&self, packet: &Packet) -> ([&Part; 4], usize) {
        let tuple = packet.tuple();
        let protocol =
            if let Detection::Known(id) = packet.protocols.current { id.index() } else { usize::MAX };
        let further = [
            self.by_destination_port.get(usize::from(tuple.dst_port)),
            self.by_source_port.get(usize::from(tuple.src_port)),
            self.by_protocol.get(protocol),
        ];
        let (mut parts, mut count) = ([&self.parts[0]; 4], 1);
        for part in further {
            if let Some(&part @ 1..) = part {
                (parts[count], count) = (&self.parts[part as usize], count + 1);
            }
        }
        (parts, count)
    }
}

fn ports(group: &Group) -> impl Iterator<Item = usize> {
    group.families[0].values().map(|port| port as usize)
}

fn destinations(rule: &Rule) -> [u32; 2] {
    let (group, is_one_way) = (&rule.header.destinations, !rule.header.both_ways && !rule.transactional);
    let spans = group.families[0].spans();
    let ends = spans.first().zip(spans.last()).filter(|_| is_one_way && !group.any);
    ends.map_or([0, u32::MAX], |(first, last)| [first.0 as u32, last.1 as u32])
}

fn has_payload_key(rule: &Rule) -> bool {
    rule.key_inspection().is_some_and(|inspection| inspection.source == Source::Payload)
}

fn has_strong_key(rule: &Rule) -> bool {
    let (Some(inspection), Some((_, index))) = (rule.key_inspection(), rule.key) else { return false };
    let Check::Content(content) = &inspection.checks()[usize::from(index)] else { return false };
    let mut bytes = content.needle.bytes().to_vec();
    bytes.sort_unstable();
    bytes.dedup();
    let anchored = key_ends(inspection, index.into()).1 <= HEAD as u64;
    has_payload_key(rule) && bytes.len() >= STRONG_KEY && (content.needle.bytes().len() >= 8 || !anchored)
}

/// Bounds on the length of the packet's payload.
fn lengths(rule: &Rule) -> (u64, u64) {
    let bounds = rule.conditions.iter().find_map(|condition| match condition {
        Condition::Number(Property::PayloadLen, test) => Some(test.bounds()),
        _ => None,
    });
    bounds.unwrap_or(UNBOUNDED)
}
