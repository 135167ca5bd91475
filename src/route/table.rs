//! One routing table.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use prefix_trie::PrefixMap;
use smallvec::SmallVec;

use crate::model::Address;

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
    /// The next routing rule is tried.
    Throw,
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
type Entries = SmallVec<Entry, 1>;

#[derive(Clone, Debug, Default)]
pub struct Table {
    ipv4: PrefixMap<Ipv4Net, Entries>,
    ipv6: PrefixMap<Ipv6Net, Entries>,
    /// Of all but the default routes.
    sieve: Sieve,
    has_default: bool,
    /// It has, or has had, several paths to choose from for one prefix.
    pub(super) has_multipath: bool,
}

/// Rules out most addresses that no route holds, which for the local table is nearly all.
#[derive(Clone, Debug, Default)]
struct Sieve {
    /// A bit for each first byte that a network has, for each family.
    networks: [[u64; 4]; 2],
    /// The same for single addresses too.
    all: [[u64; 4]; 2],
    /// A bit for the hash of each single address.
    hosts: [u64; 32],
}

impl Sieve {
    /// Its bits in `networks` and in `hosts`.
    #[inline(always)]
    fn bits(address: Address, ipv6: bool) -> (usize, usize) {
        let last = bytemuck::cast::<_, [u32; 4]>(address.0)[if ipv6 { 3 } else { 0 }];
        (
            256 * usize::from(ipv6) + usize::from(address.0[0]),
            (u32::from_be(last).wrapping_mul(0x9e37_79b1) >> 21) as usize,
        )
    }

    fn add(&mut self, prefix: IpNet) {
        let [(first, host), (last, _)] =
            [prefix.network(), prefix.broadcast()].map(|end| Self::bits(end.into(), end.is_ipv6()));
        (first..=last).for_each(|bit| self.all.as_flattened_mut()[bit / 64] |= 1 << (bit % 64));
        match prefix.prefix_len() == prefix.max_prefix_len() {
            true => self.hosts[host / 64] |= 1 << (host % 64),
            false => {
                (first..=last).for_each(|bit| self.networks.as_flattened_mut()[bit / 64] |= 1 << (bit % 64))
            }
        }
    }

    #[inline(always)]
    fn may_hold(&self, address: Address, ipv6: bool) -> bool {
        let (first, host) = Self::bits(address, ipv6);
        let has = |bits: &[u64], bit: usize| bits[bit / 64] >> (bit % 64) & 1 != 0;
        has(self.all.as_flattened(), first)
            && (has(self.networks.as_flattened(), first) || has(&self.hosts, host))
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
        match prefix.prefix_len() {
            0 => self.has_default = true,
            _ => self.sieve.add(prefix),
        }
        self.has_multipath |= matches!(&entry.target, Target::Via(paths) if paths.len() > 1);
        let entries = match prefix {
            IpNet::V4(prefix) => self.ipv4.entry(prefix).or_default(),
            IpNet::V6(prefix) => self.ipv6.entry(prefix).or_default(),
        };
        // Among such routes, as from two routers' advertisements, the kernel takes one that it finds reachable.
        self.has_multipath |= matches!(prefix, IpNet::V6(prefix) if !prefix.addr().is_unicast_link_local())
            && entries.iter().any(|other| other.metric == entry.metric);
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
        match self.may_hold(address.into(), address.is_ipv6()) {
            true => self.search(address).map_or(&[], |(_, entries)| entries),
            false => &[],
        }
    }

    #[inline(always)]
    pub(super) fn may_hold(&self, address: Address, ipv6: bool) -> bool {
        self.has_default || self.sieve.may_hold(address, ipv6)
    }

    pub(super) fn has_default(&self) -> bool {
        self.has_default
    }

    /// False if no route but a default one holds an address of this family that starts with this byte.
    pub(super) fn may_single_out(&self, first: u8, ipv6: bool) -> bool {
        self.sieve.all[usize::from(ipv6)][usize::from(first / 64)] >> (first % 64) & 1 != 0
    }

    /// The length of the longest prefix that holds the address, and its routes.
    pub(super) fn search(&self, address: IpAddr) -> Option<(u8, &[Entry])> {
        match address {
            IpAddr::V4(ip) => {
                self.ipv4.get_lpm(&ip.into()).map(|(net, entries)| (net.prefix_len(), &entries[..]))
            }
            IpAddr::V6(ip) => {
                self.ipv6.get_lpm(&ip.into()).map(|(net, entries)| (net.prefix_len(), &entries[..]))
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (IpNet, &[Entry])> {
        let ipv4 = self.ipv4.iter().map(|(prefix, entries)| (prefix.into(), &entries[..]));
        ipv4.chain(self.ipv6.iter().map(|(prefix, entries)| (prefix.into(), &entries[..])))
    }
}
