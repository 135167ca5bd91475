//! Interfaces and their addresses.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub ifindex: u32,
    pub name: String,
    /// Only an Ethernet device has one.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    /// Set up, and with a carrier.
    pub up: bool,
    /// The bridge, bond or VRF that it belongs to.
    pub master: Option<u32>,
    /// Such as `veth` or `bridge`; empty for hardware.
    pub kind: String,
    /// The interface that a VLAN or a macvlan stands on.
    pub lower: Option<u32>,
    pub role: Role,
    pub member: Member,
    /// Somebody has set it so.
    pub promiscuous: bool,
    /// GRO may make packets that are too long for an IP header to say (BIG TCP).
    pub merges_past_64k: bool,
    pub settings: LinkSettings,
}

/// The kinds of device whose work xskfw can do itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Other,
    /// With its tag.
    Vlan(u16),
    Macvlan,
    /// In a mode that rewrites addresses or copies frames, only the kernel can send for it.
    Bond {
        rewrites: bool,
    },
    Bridge {
        filters: bool,
    },
}

/// What a link is to its master.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Member {
    #[default]
    Other,
    OfBond {
        active: bool,
    },
    OfBridge(BridgePort),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BridgePort {
    /// Spanning tree lets it, and the bridge asks nothing of its frames that xskfw does not mirror.
    pub forwards: bool,
    pub isolated: bool,
    /// Zero if there is none.
    pub pvid: u16,
    /// In rising order, each with whether its frames leave tagged.
    pub vlans: Vec<(u16, bool)>,
}

impl BridgePort {
    /// Nothing if the port is not in that VLAN.
    pub fn tagging(&self, vlan: u16) -> Option<bool> {
        self.vlans.binary_search_by_key(&vlan, |&(id, _)| id).ok().map(|at| self.vlans[at].1)
    }
}

/// The sysctls under `net.ipv4.conf.NAME` and `net.ipv6.conf.NAME` that bear on forwarding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkSettings {
    pub forward_ipv4: bool,
    /// `force_forwarding`; the usual switch is the host-wide one.
    pub forward_ipv6: bool,
    pub rp_filter: u8,
    /// None where IPv6 is switched off.
    pub ipv6_mtu: Option<u32>,
}

impl Link {
    /// An Ethernet port that is up and forwards both families.
    pub fn ethernet(ifindex: u32, name: &str, mac: [u8; 6], mtu: u32) -> Self {
        let settings =
            LinkSettings { forward_ipv4: true, forward_ipv6: true, rp_filter: 0, ipv6_mtu: Some(mtu) };
        Self { ifindex, name: name.into(), mac: Some(mac), mtu, up: true, settings, ..Self::default() }
    }

    pub(super) fn mtu_for(&self, destination: IpAddr) -> Option<u32> {
        if destination.is_ipv6() { self.settings.ipv6_mtu } else { Some(self.mtu) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    /// The address itself, with its prefix length.
    pub net: IpNet,
    pub rank: SourceRank,
}

/// How fit an address is to be the source of a routed packet, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SourceRank {
    Preferred,
    /// Deprecated, or an IPv4 secondary.
    Spare,
    /// Of link or host scope, tentative or a duplicate.
    Unfit,
}

/// Picks as the kernel does: the next hop's subnet for IPv4, and RFC 6724's order for IPv6.
pub(super) fn choose_source(addresses: &[LinkAddress], towards: IpAddr, next: IpAddr) -> Option<IpAddr> {
    let distance = |net: IpNet| match (net.addr(), towards) {
        (IpAddr::V6(ours), IpAddr::V6(theirs)) => {
            let shared = (ours.to_bits() ^ theirs.to_bits()).leading_zeros().min(net.prefix_len().into());
            (ours.is_unique_local() != theirs.is_unique_local(), 128 - shared)
        }
        _ => (!net.contains(&next), 0),
    };
    addresses
        .iter()
        .filter(|address| address.rank != SourceRank::Unfit)
        .filter(|address| address.net.addr().is_ipv6() == towards.is_ipv6())
        .min_by_key(|address| (address.rank, distance(address.net)))
        .map(|address| address.net.addr())
}
