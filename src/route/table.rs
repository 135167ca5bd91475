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
    sieve: Sieve,
}

/// Rules out most addresses that no route holds, which for the local table is nearly all.
#[derive(Clone, Debug, Default)]
struct Sieve {
    /// A bit for each first byte that a network has, for each family.
    networks: [[u64; 4]; 2],
    /// A bit for the hash of each single address.
    hosts: [u64; 32],
}

impl Sieve {
    /// Its bits in `networks` and in `hosts`.
    #[inline]
    fn bits(address: IpAddr) -> (usize, usize) {
        let (first, last) = match address {
            IpAddr::V4(ip) => (usize::from(ip.octets()[0]), ip.to_bits()),
            IpAddr::V6(ip) => (256 + usize::from(ip.octets()[0]), ip.to_bits() as u32),
        };
        (first, (last.wrapping_mul(0x9e37_79b1) >> 21) as usize)
    }

    fn add(&mut self, prefix: IpNet) {
        let ((first, host), (last, _)) = (Self::bits(prefix.network()), Self::bits(prefix.broadcast()));
        match prefix.prefix_len() == prefix.max_prefix_len() {
            true => self.hosts[host / 64] |= 1 << (host % 64),
            false => {
                (first..=last).for_each(|bit| self.networks.as_flattened_mut()[bit / 64] |= 1 << (bit % 64))
            }
        }
    }

    #[inline]
    fn may_hold(&self, address: IpAddr) -> bool {
        let (first, host) = Self::bits(address);
        (self.networks.as_flattened()[first / 64] >> (first % 64) | self.hosts[host / 64] >> (host % 64)) & 1
            != 0
    }
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Table {
    /// Adds a route behind those of the same metric.
    pub fn add(&mut self, prefix: IpNet, entry: Entry) {
        self.sieve.add(prefix);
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
    #[inline]
    pub(super) fn lookup(&self, address: IpAddr) -> &[Entry] {
        if self.sieve.may_hold(address) { self.search(address) } else { &[] }
    }

    fn search(&self, address: IpAddr) -> &[Entry] {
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
