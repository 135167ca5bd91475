//! Works out what the rules can still want from a flow, so that nothing else is done for it.

use std::cmp::Reverse;
use std::sync::Arc;

use ahash::AHashMap;
use strum::EnumCount;

use super::packets::MAX_NARROW_PORTS;
use super::{CLASSES, class_of, is_in_class};
use crate::detect::rule::{Condition, Header, Kind, ProtocolSet, Ranges, Rule, Traits, Transports};
use crate::model::Tuple;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount)]
pub enum Need {
    /// Every packet's headers.
    Packets,
    /// The same, once a flowbit is set.
    MarkedPackets,
    /// The packets before the flow is established.
    Opening,
    /// The packets up to where each direction's protocol is known.
    Detection,
    Payload,
    Transactions,
    /// Keeps no flow in inspection, but has TCP reassembled and the protocol found while it is there.
    Reassembly,
}

/// For each need, the protocols of the flows that it applies to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest([ProtocolSet; Need::COUNT]);

impl Interest {
    pub fn of(rule: &Rule) -> Self {
        let requires = |traits| rule.requires.intersects(traits);
        let need = match rule.kind {
            Kind::Addresses => return Self::default(),
            Kind::Transaction => Need::Transactions,
            Kind::Detection => Need::Detection,
            _ if requires(Traits::SYN | Traits::NOT_ESTABLISHED) => Need::Opening,
            _ if requires(Traits::PAYLOAD) => Need::Payload,
            _ if requires(Traits::MARKED) => Need::MarkedPackets,
            _ => Need::Packets,
        };
        let mut interest = Self::default();
        interest.0[need as usize] = rule.protocols;
        // Payload rules need the protocol too, to tell where encryption begins.
        let tcp_payload = requires(Traits::PAYLOAD) && rule.transports.has(crate::model::protocol::TCP);
        let asks = rule
            .conditions
            .iter()
            .any(|condition| matches!(condition, Condition::Protocol { .. } | Condition::Event(_)));
        if rule.protocols != ProtocolSet::ANY || asks {
            interest.0[Need::Reassembly as usize] = ProtocolSet::ANY;
        } else if tcp_payload {
            interest.0[Need::Reassembly as usize] = ProtocolSet::UNKNOWN;
        }
        interest
    }

    #[inline]
    pub fn has(&self, need: Need, protocols: ProtocolSet) -> bool {
        self.0[need as usize].meets(protocols)
    }

    /// Whether a flow of this transport needs its streams and its protocol.
    #[inline]
    pub fn goes_deep(&self, tcp: bool) -> bool {
        self.has(Need::Reassembly, if tcp { ProtocolSet::ANY } else { ProtocolSet::FAILED })
    }

    /// Whether it has all that `other` has.
    #[inline]
    fn covers(&self, other: &Self) -> bool {
        let lacking = self.0.iter().zip(other.0).map(|(&own, theirs)| theirs.without(own));
        lacking.fold(ProtocolSet::NONE, |all, more| all | more) == ProtocolSet::NONE
    }

    fn with(self, other: &Self) -> Self {
        Self(std::array::from_fn(|need| self.0[need] | other.0[need]))
    }
}

/// The rules that share a header and transports.
#[derive(Clone)]
struct Entry {
    interest: Interest,
    /// This entry's interest and that of all after it.
    remaining: Interest,
    header: Arc<Header>,
    transports: Transports,
    family: Traits,
}

/// Of one class.
#[derive(Default)]
struct Entries {
    general: Vec<Entry>,
    /// Those that are for a few ports, under each of them.
    by_port: AHashMap<u16, Vec<Entry>>,
}

/// Without those that add nothing to the ones that match every flow.
fn entries_of(rules: &[Rule], class: usize) -> Vec<Entry> {
    let (mut entries, mut places) = (Vec::<Entry>::new(), AHashMap::new());
    for rule in rules.iter().filter(|rule| rule.kind != Kind::Addresses && is_in_class(rule, class)) {
        let family = rule.requires & (Traits::IPV4 | Traits::IPV6);
        let place =
            *places.entry((Arc::as_ptr(&rule.header), rule.transports, family)).or_insert_with(|| {
                let ((interest, remaining), header) = (Default::default(), rule.header.clone());
                entries.push(Entry { interest, remaining, header, transports: rule.transports, family });
                entries.len() - 1
            });
        entries[place].interest = entries[place].interest.with(&Interest::of(rule));
    }
    // Broad headers go first, and the narrow ones then seldom have anything to add.
    entries.sort_by_cached_key(|Entry { header, .. }| {
        Reverse((fewest_ports(header).count(), header.sources.any, header.destinations.any))
    });
    let mut universal = Interest::default();
    entries.retain(|entry| {
        let adds = !universal.covers(&entry.interest);
        let Header { sources, source_ports, destinations, destination_ports, .. } = &*entry.header;
        let everyone = [sources, source_ports, destinations, destination_ports].iter().all(|group| group.any);
        if everyone && entry.family.is_empty() && (class < 2 || entry.transports == Transports::ANY) {
            universal = universal.with(&entry.interest);
        }
        adds
    });
    entries
}

fn fewest_ports(header: &Header) -> &Ranges {
    std::cmp::min_by_key(&header.source_ports.families[0], &header.destination_ports.families[0], |ports| {
        ports.count()
    })
}

impl Entries {
    fn new(entries: Vec<Entry>) -> Self {
        let mut filed = Self::default();
        for entry in entries {
            match fewest_ports(&entry.header) {
                ports if ports.count() <= MAX_NARROW_PORTS => ports
                    .values()
                    .for_each(|port| filed.by_port.entry(port as u16).or_default().push(entry.clone())),
                _ => filed.general.push(entry),
            }
        }
        for list in filed.by_port.values_mut().chain([&mut filed.general]) {
            list.iter_mut().rev().fold(Interest::default(), |later, entry| {
                entry.remaining = later.with(&entry.interest);
                entry.remaining
            });
        }
        filed
    }
}

/// The entries of each class, and what the logs want of every flow.
pub struct InterestIndex([Entries; CLASSES], Interest);

impl InterestIndex {
    pub fn new(rules: &[Rule], logged: ProtocolSet) -> Self {
        let mut of_logs = Interest::default();
        if logged != ProtocolSet::NONE {
            of_logs.0[Need::Transactions as usize] = logged;
            of_logs.0[Need::Reassembly as usize] = ProtocolSet::ANY;
        }
        Self(std::array::from_fn(|class| Entries::new(entries_of(rules, class))), of_logs)
    }

    /// Holds for both directions.
    pub fn of_flow(&self, tuple: &Tuple) -> Interest {
        let (reverse, has_ports) = (tuple.reverse(), tuple.has_ports());
        let family = if tuple.ipv6 { Traits::IPV6 } else { Traits::IPV4 };
        let mut interest = if has_ports { self.1 } else { Interest::default() };
        let Entries { general, by_port } = &self.0[class_of(tuple.protocol)];
        let of_ports = [tuple.src_port, tuple.dst_port].map(|port| by_port.get(&port));
        for entries in [general].into_iter().chain(of_ports.into_iter().flatten()) {
            for entry in entries {
                if interest.covers(&entry.remaining) {
                    break;
                }
                if !interest.covers(&entry.interest)
                    && entry.transports.has(tuple.protocol)
                    && family.contains(entry.family)
                    && (entry.header.matches(tuple, has_ports) || entry.header.matches(&reverse, has_ports))
                {
                    interest = interest.with(&entry.interest);
                }
            }
        }
        interest
    }
}
