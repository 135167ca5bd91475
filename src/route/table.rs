//! One routing table.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use prefix_trie::PrefixMap;
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nexthop {
    pub ifindex: u32,
    /// None when the destination is on the link. It may be of the other family.
    pub gateway: Option<IpAddr>,
    pub weight: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// The host receives the packet.
    Local,
    /// Only the kernel knows what to do: a blackhole, an encapsulation, a match on TOS or source.
    Kernel,
    Via(Arc<[Nexthop]>),
    /// The nexthop object with this identifier.
    Object(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub metric: u32,
    pub mtu: Option<u32>,
    pub target: Target,
}

impl Entry {
    pub fn new(target: Target) -> Self {
        Self { metric: 0, mtu: None, target }
    }

    pub fn via(ifindex: u32, gateway: Option<IpAddr>) -> Self {
        Self::new(Target::Via([Nexthop { ifindex, gateway, weight: 1 }].into()))
    }
}

/// The routes to one prefix, lowest metric first.
type Entries = SmallVec<[Entry; 1]>;

#[derive(Clone, Debug, Default)]
pub struct Table {
    ipv4: PrefixMap<Ipv4Net, Entries>,
    ipv6: PrefixMap<Ipv6Net, Entries>,
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Table {
    /// Adds a route behind those of the same metric.
    pub fn add(&mut self, prefix: IpNet, entry: Entry) {
        let entries = match prefix {
            IpNet::V4(prefix) => self.ipv4.entry(prefix).or_default(),
            IpNet::V6(prefix) => self.ipv6.entry(prefix).or_default(),
        };
        entries.insert(entries.partition_point(|other| other.metric <= entry.metric), entry);
    }

    /// Removes the prefix's routes of one metric.
    pub fn remove(&mut self, prefix: IpNet, metric: u32) {
        let entries = match prefix {
            IpNet::V4(prefix) => self.ipv4.remove(&prefix),
            IpNet::V6(prefix) => self.ipv6.remove(&prefix),
        };
        for entry in entries.into_iter().flatten().filter(|entry| entry.metric != metric) {
            self.add(prefix, entry);
        }
    }

    pub fn get(&self, prefix: IpNet) -> &[Entry] {
        let entries = match prefix {
            IpNet::V4(prefix) => self.ipv4.get(&prefix),
            IpNet::V6(prefix) => self.ipv6.get(&prefix),
        };
        entries.map_or(&[], |entries| entries)
    }

    /// The routes of the longest prefix that holds the address.
    pub(super) fn lookup(&self, address: IpAddr) -> &[Entry] {
        let entries = match address {
            IpAddr::V4(address) => self.ipv4.get_lpm(&address.into()).map(|found| found.1),
            IpAddr::V6(address) => self.ipv6.get_lpm(&address.into()).map(|found| found.1),
        };
        entries.map_or(&[], |entries| entries)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (IpNet, &[Entry])> {
        let ipv4 = self.ipv4.iter().map(|(prefix, entries)| (prefix.into(), &entries[..]));
        ipv4.chain(self.ipv6.iter().map(|(prefix, entries)| (prefix.into(), &entries[..])))
    }
}
