//! Where the host would send a packet, decided over copies of its tables.

mod bridge;
mod link;
mod rules;
mod table;
#[cfg(test)]
mod tests;
mod topology;

use std::net::IpAddr;
use std::sync::Arc;

use ahash::{HashMap, RandomState};
use ipnet::IpNet;

use crate::model::Address;
pub use bridge::Station;
pub use link::{BridgePort, Link, LinkAddress, LinkSettings, Member, Role, SourceRank};
pub use rules::{MAIN_TABLE, Rule, Step};
pub use table::{Entry, Nexthop, Table, Target};
pub use topology::{Outlet, Standing, Switching, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The stack's business: it receives the packet, refuses it, or does what is not mirrored here.
    Host,
    Forward(Hop),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    pub ifindex: u32,
    /// The gateway, or the destination itself.
    pub next: IpAddr,
    /// None until the neighbour is resolved.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
}

/// The sysctls under `conf.all`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostSettings {
    pub forward_ipv6: bool,
    pub rp_filter: u8,
}

/// A clone shares each table until that table changes.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    pub links: Arc<HashMap<u32, Link>>,
    pub addresses: Arc<HashMap<u32, Vec<LinkAddress>>>,
    pub local: Arc<Table>,
    pub main: Arc<Table>,
    /// In order; empty while they are those that every host has. Only [`Self::ruled_exit`] follows them.
    pub rules: Arc<Vec<Rule>>,
    /// Those that the rules name, by number.
    pub other_tables: HashMap<u32, Arc<Table>>,
    /// Nexthop objects with their groups flattened. One that is not mirrored is left out.
    pub nexthops: Arc<HashMap<u32, Vec<Nexthop>>>,
    pub neighbours: Arc<HashMap<(u32, IpAddr), [u8; 6]>>,
    /// The port that each is behind.
    pub stations: Arc<HashMap<Station, u32>>,
    pub settings: HostSettings,
}

/// Every worker must choose the same path for a pair of addresses.
const PATH_HASH: RandomState = RandomState::with_seeds(1, 2, 3, 4);
const STRICT_RP_FILTER: u8 = 1;

impl Routing {
    pub fn route(&self, from_ifindex: u32, src: IpAddr, dst: IpAddr) -> Route {
        let enslaved = self.link(from_ifindex).is_some_and(|link| link.master.is_some());
        if enslaved || !self.is_remote_unicast(src) || !self.is_remote_unicast(dst) {
            return Route::Host;
        }
        self.hop(src, dst).map_or(Route::Host, Route::Forward)
    }

    /// Whether the forwarding sysctls and the reverse-path filter let the packet through.
    pub fn kernel_would_forward(&self, from_ifindex: u32, src: IpAddr, dst: IpAddr) -> bool {
        let Some(Link { settings, .. }) = self.link(from_ifindex) else { return false };
        if dst.is_ipv6() {
            return settings.ipv6_mtu.is_some() && (self.settings.forward_ipv6 || settings.forward_ipv6);
        }
        let way_back = || self.paths(src).map_or(&[][..], |(_, paths)| paths).iter();
        settings.forward_ipv4
            && match settings.rp_filter.max(self.settings.rp_filter) {
                0 => true,
                // The kernel makes the loose check strict on an interface without an address.
                mode if mode == STRICT_RP_FILTER || !self.has_ipv4(from_ifindex) => {
                    way_back().any(|path| path.ifindex == from_ifindex)
                }
                _ => way_back().next().is_some(),
            }
    }

    /// Whether the host receives what is sent to this unicast, anycast or subnet broadcast address.
    pub fn is_local(&self, address: IpAddr) -> bool {
        receives(self.local.lookup(address))
    }

    /// The same for an address as it is on the wire.
    #[inline(always)]
    pub fn receives(&self, address: Address, ipv6: bool) -> bool {
        self.local.may_hold(address, ipv6) && self.is_local(address.to_ip(ipv6))
    }

    /// Whether a packet to this address is not routed on, since it is for the host or for a group on its link.
    pub fn is_for_host(&self, address: IpAddr) -> bool {
        let stays = match address {
            IpAddr::V4(ip) => ip.is_broadcast(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        stays || address.is_multicast() || address.is_unspecified() || !self.local.lookup(address).is_empty()
    }

    /// Whether the best route has several paths, among which the kernel chooses in its own way.
    pub fn is_multipath(&self, address: IpAddr) -> bool {
        self.paths(address).is_none_or(|(_, paths)| paths.len() > 1)
    }

    /// The interface that the main table sends a packet out of, even while that is down.
    pub fn exit(&self, src: IpAddr, dst: IpAddr) -> Option<u32> {
        self.exit_among(self.main.lookup(dst), src, dst)
    }

    fn exit_among(&self, entries: &[Entry], src: IpAddr, dst: IpAddr) -> Option<u32> {
        match self.paths_among(entries, dst) {
            Some((_, [only])) => Some(only.ifindex),
            Some((_, paths)) => Some(self.choose_path(paths, PATH_HASH.hash_one((src, dst)))?.ifindex),
            None => self.exits(entries).next(),
        }
    }

    /// Whether an interface by which the host may reach `address` fits. It does where the route is not mirrored.
    pub fn may_lead_back(&self, address: IpAddr, mut fits: impl FnMut(u32) -> bool) -> bool {
        let entries = self.main.lookup(address);
        // A VRF's rule names table zero, and its routes are not known.
        let mut ruled = self.rules.iter().filter_map(Rule::table);
        self.exits(entries).any(&mut fits)
            || entries.first().is_some_and(|best| matches!(best.target, Target::Kernel | Target::Throw))
            || ruled.any(|id| {
                let entries = self.other_tables.get(&id).map_or(&[][..], |table| table.lookup(address));
                id == 0
                    || self.exits(entries).any(&mut fits)
                    || entries.iter().any(|entry| entry.target == Target::Kernel)
            })
    }

    /// The interfaces of all these routes.
    fn exits<'a>(&'a self, entries: &'a [Entry]) -> impl Iterator<Item = u32> {
        let paths = entries.iter().flat_map(|entry| match &entry.target {
            Target::Via(paths) => &paths[..],
            Target::Object(id) => self.nexthops.get(id).map_or(&[][..], Vec::as_slice),
            Target::Local | Target::Kernel | Target::Throw => &[],
        });
        paths.map(|path| path.ifindex)
    }

    /// The interface that has this address as its own.
    pub fn holder_of(&self, address: IpAddr) -> Option<u32> {
        let holds = |addresses: &[LinkAddress]| addresses.iter().any(|own| own.net.addr() == address);
        self.addresses.iter().filter(|(_, addresses)| holds(addresses)).map(|(&ifindex, _)| ifindex).min()
    }

    /// All that [`Self::is_local`] holds true: single addresses, but for the likes of 127.0.0.0/8.
    pub fn local_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.local.iter().filter(|(_, entries)| receives(entries)).map(|(prefix, _)| prefix)
    }

    /// The interface's own address that masquerade or an ICMP error would use.
    pub fn source_address(&self, ifindex: u32, towards: IpAddr) -> Option<IpAddr> {
        let path = self.paths(towards).and_then(|(_, paths)| paths.iter().find(|p| p.ifindex == ifindex));
        let next = path.and_then(|path| path.gateway).unwrap_or(towards);
        link::choose_source(self.addresses.get(&ifindex)?, towards, next)
    }

    /// The networks of the interface's addresses, link-local ones included.
    pub fn prefixes(&self, ifindex: u32) -> impl Iterator<Item = IpNet> {
        self.addresses.get(&ifindex).into_iter().flatten().map(|address| address.net.trunc())
    }

    pub fn link(&self, ifindex: u32) -> Option<&Link> {
        self.links.get(&ifindex)
    }

    /// The bridge, bond or VRF that it belongs to.
    pub fn master_of(&self, link: &Link) -> Option<&Link> {
        self.link(link.master?)
    }

    fn has_ipv4(&self, ifindex: u32) -> bool {
        self.prefixes(ifindex).any(|prefix| prefix.addr().is_ipv4())
    }

    pub fn is_remote_unicast(&self, address: IpAddr) -> bool {
        let special = match address {
            IpAddr::V4(ip) => ip.octets()[0] == 0 || ip.is_broadcast() || ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.to_ipv4().is_some(),
        };
        !special && !address.is_multicast() && !address.is_loopback() && self.local.lookup(address).is_empty()
    }

    /// For each family, the first bytes of addresses that nothing here tells apart: only default routes hold them.
    pub fn far_addresses(&self) -> [[bool; 256]; 2] {
        let is_far = |first: u8, ipv6: bool| {
            let may_be_special =
                if ipv6 { matches!(first, 0 | 0xfe..) } else { matches!(first, 0 | 127 | 169 | 224..) };
            let is_routed = [&self.main, &self.local].iter().any(|table| table.may_single_out(first, ipv6));
            !may_be_special && !is_routed && !self.local.has_default() && self.rules.is_empty()
        };
        [false, true].map(|ipv6| std::array::from_fn(|first| is_far(first as u8, ipv6)))
    }

    /// Whether all that goes to this address takes one gateway.
    pub fn has_one_gateway(&self, address: IpAddr) -> bool {
        matches!(self.paths(address), Some((_, [only])) if only.gateway.is_some())
    }

    /// The best route to an address and its nexthops, if it is mirrored exactly.
    fn paths(&self, address: IpAddr) -> Option<(&Entry, &[Nexthop])> {
        self.paths_among(self.main.lookup(address), address)
    }

    fn paths_among<'a>(
        &'a self,
        entries: &'a [Entry],
        address: IpAddr,
    ) -> Option<(&'a Entry, &'a [Nexthop])> {
        let (best, others) = entries.split_first()?;
        // IPv6 chooses among equal routers by preference and reachability.
        if address.is_ipv6() && others.first().is_some_and(|second| second.metric == best.metric) {
            return None;
        }
        match &best.target {
            Target::Via(paths) => Some((best, paths)),
            Target::Object(id) => Some((best, self.nexthops.get(id)?)),
            Target::Local | Target::Kernel | Target::Throw => None,
        }
    }

    fn hop(&self, src: IpAddr, dst: IpAddr) -> Option<Hop> {
        let (entry, paths) = self.paths(dst)?;
        let path = match paths {
            [only] => only,
            _ => self.choose_path(paths, PATH_HASH.hash_one((src, dst)))?,
        };
        let link_mtu = self.link(path.ifindex).filter(|link| link.up)?.mtu_for(dst)?;
        let next = path.gateway.unwrap_or(dst);
        Some(Hop {
            ifindex: path.ifindex,
            next,
            mac: self.neighbours.get(&(path.ifindex, next)).copied(),
            mtu: entry.mtu.map_or(link_mtu, |mtu| mtu.min(link_mtu)),
        })
    }

    /// The same one of a bond's members for all that goes between two addresses.
    #[inline]
    pub fn spread<T>(members: &[T], src: IpAddr, dst: IpAddr) -> Option<&T> {
        match members {
            [] | [_] => members.first(),
            _ => members.get((PATH_HASH.hash_one((src, dst)) >> 32) as usize % members.len()),
        }
    }

    fn choose_path<'a>(&self, paths: &'a [Nexthop], hash: u64) -> Option<&'a Nexthop> {
        let live = || paths.iter().filter(|path| self.link(path.ifindex).is_some_and(|link| link.up));
        let point = hash.checked_rem(live().map(|path| u64::from(path.weight)).sum())?;
        let mut reach = 0;
        live().find(|path| {
            reach += u64::from(path.weight);
            point < reach
        })
    }
}

fn receives(entries: &[Entry]) -> bool {
    entries.first().is_some_and(|entry| entry.target == Target::Local)
}

/// Building the tables by hand, as `ip` would.
impl Routing {
    pub fn add_link(&mut self, link: Link) {
        Arc::make_mut(&mut self.links).insert(link.ifindex, link);
    }

    /// Adds the address with its local, broadcast and on-link routes.
    pub fn add_address(&mut self, ifindex: u32, net: IpNet) {
        let address = LinkAddress { net, rank: SourceRank::Preferred };
        Arc::make_mut(&mut self.addresses).entry(ifindex).or_default().push(address);
        let local = Arc::make_mut(&mut self.local);
        local.add(net.addr().into(), Entry::new(Target::Local));
        if net.addr().is_ipv4() && net.prefix_len() < 31 {
            local.add(net.broadcast().into(), Entry::new(Target::Local));
        }
        if self.main.get(net.trunc()).is_empty() {
            self.add_route(net.trunc(), Entry::via(ifindex, None));
        }
    }

    pub fn add_route(&mut self, prefix: IpNet, entry: Entry) {
        Arc::make_mut(&mut self.main).add(prefix, entry);
    }

    pub fn add_neighbour(&mut self, ifindex: u32, address: IpAddr, mac: [u8; 6]) {
        Arc::make_mut(&mut self.neighbours).insert((ifindex, address), mac);
    }
}
