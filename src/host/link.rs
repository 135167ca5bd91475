//! Asks about ports, and makes veth pairs.

use std::io;

use bitflags::bitflags;
use libc::{IFLA_AF_SPEC, IFLA_IFNAME, IFLA_LINKINFO, IFLA_MTU, IFLA_NUM_RX_QUEUES, IFLA_NUM_TX_QUEUES};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};

use super::netlink::{Bytes, Request, Socket, optional};
use crate::route::{BridgePort, Link, LinkSettings, Member, Role};
use crate::wire::ether_type;
use crate::wire::vlan::Tags;

const HEADER_LEN: usize = 16;
const VETH_INFO_PEER: u16 = 1;
const IFLA_GRO_IPV4_MAX_SIZE: u16 = 64;
const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const ADDR_GEN_MODE_NONE: u8 = 1;

/// Places in the arrays of per-device sysctls.
mod conf {
    pub const IPV4_FORWARDING: usize = 0;
    pub const IPV4_RP_FILTER: usize = 7;
    pub const IPV6_MTU: usize = 2;
    pub const IPV6_DISABLED: usize = 26;
    pub const IPV6_FORCE_FORWARDING: usize = 59;
}

mod ethtool {
    pub const FEATURES_GET: u8 = 11;
    pub const FEATURES_SET: u8 = 12;
    pub const CHANNELS_GET: u8 = 17;
    pub const HEADER: u16 = 1;
    pub const HEADER_IFINDEX: u16 = 1;
    pub const FEATURES_CHANGEABLE: u16 = 2;
    pub const FEATURES_WANTED: u16 = 3;
    pub const FEATURES_ACTIVE: u16 = 4;
    pub const ONLY_SET_BITS: u16 = 1;
    pub const BITS: u16 = 3;
    pub const BIT: u16 = 1;
    pub const BIT_NAME: u16 = 2;
    pub const BIT_VALUE: u16 = 3;
    pub const RX_MAX: u16 = 2;
    pub const COMBINED_MAX: u16 = 5;
    pub const RX_COUNT: u16 = 6;
    pub const COMBINED_COUNT: u16 = 9;
}

/// A port's receive queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    pub current: u32,
    pub max: u32,
}

bitflags! {
    /// What a driver can do with XDP at this moment.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct XdpFeatures: u32 {
        const NATIVE = 0x1;
        const REDIRECTS = 0x2;
        const TAKES_REDIRECT = 0x4;
        const ZERO_COPY = 0x8;
        const MULTI_BUFFER = 0x20;
        const TAKES_MULTI_BUFFER_REDIRECT = 0x40;
    }
}

/// struct ifinfomsg, setting `flags`.
fn header(ifindex: u32, flags: i32) -> Vec<u8> {
    [0, ifindex, flags as u32, flags as u32].map(u32::to_ne_bytes).concat()
}

/// Attribute numbers from linux/if_link.h, without their `IFLA_`.
mod info {
    pub const VLAN_ID: u16 = 1;
    pub const VLAN_PROTOCOL: u16 = 5;
    pub const BOND_MODE: u16 = 1;
    pub const BOND_SLAVE_STATE: u16 = 1;
    pub const BOND_SLAVE_MII_STATUS: u16 = 2;
    pub const BR_VLAN_FILTERING: u16 = 7;
    pub const BR_VLAN_PROTOCOL: u16 = 8;
    pub const BR_MULTI_BOOLOPT: u16 = 46;
    pub const BRPORT_STATE: u16 = 1;
    pub const BRPORT_VLAN_TUNNEL: u16 = 29;
    pub const BRPORT_ISOLATED: u16 = 33;
    pub const BRPORT_LOCKED: u16 = 39;
}

fn role(link_info: Bytes) -> Role {
    /// Round robin, active-backup, XOR and LACP.
    const PLAIN_BONDS: [u8; 4] = [0, 1, 2, 4];
    /// Spanning tree has a state for each VLAN.
    const MST_ENABLED: u32 = 1 << 2;
    let data = link_info.nested(libc::IFLA_INFO_DATA);
    let is_service = |protocol| u16::from_be_bytes(data.nested(protocol).array(0)) == ether_type::QINQ;
    match link_info.text(libc::IFLA_INFO_KIND).as_str() {
        "vlan" => {
            Role::Vlan(Tags::tag(data.nested(info::VLAN_ID).u16_at(0), is_service(info::VLAN_PROTOCOL)))
        }
        "macvlan" => Role::Macvlan,
        "bond" => Role::Bond { rewrites: !PLAIN_BONDS.contains(&data.nested(info::BOND_MODE).u8_at(0)) },
        "bridge" if is_service(info::BR_VLAN_PROTOCOL) => Role::Other,
        "bridge" if data.nested(info::BR_MULTI_BOOLOPT).u32_at(0) & MST_ENABLED != 0 => Role::Other,
        "bridge" => Role::Bridge { filters: data.nested(info::BR_VLAN_FILTERING).u8_at(0) != 0 },
        _ => Role::Other,
    }
}

fn member(link_info: Bytes) -> Member {
    const FORWARDING: u8 = 3;
    let byte = |kind| link_info.nested(libc::IFLA_INFO_SLAVE_DATA).nested(kind).u8_at(0);
    match link_info.text(libc::IFLA_INFO_SLAVE_KIND).as_str() {
        "bond" => Member::OfBond {
            active: byte(info::BOND_SLAVE_STATE) == 0 && byte(info::BOND_SLAVE_MII_STATUS) == 0,
        },
        "bridge" => Member::OfBridge(BridgePort {
            forwards: byte(info::BRPORT_STATE) == FORWARDING
                && byte(info::BRPORT_LOCKED) | byte(info::BRPORT_VLAN_TUNNEL) == 0,
            isolated: byte(info::BRPORT_ISOLATED) != 0,
            ..BridgePort::default()
        }),
        _ => Member::Other,
    }
}

fn parse(body: Bytes) -> Link {
    let attrs = body.skip(HEADER_LEN);
    let ipv4 = attrs.nested(IFLA_AF_SPEC).nested(libc::AF_INET as u16).nested(IFLA_INET_CONF);
    let ipv6 = attrs.nested(IFLA_AF_SPEC).nested(libc::AF_INET6 as u16).nested(IFLA_INET6_CONF);
    let has_ipv6 = !ipv6.0.is_empty() && ipv6.u32_at(4 * conf::IPV6_DISABLED) == 0;
    let up = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
    let (role, is_local) = (role(attrs.nested(IFLA_LINKINFO)), attrs.get(libc::IFLA_LINK_NETNSID).is_none());
    Link {
        ifindex: body.u32_at(4),
        name: attrs.text(IFLA_IFNAME),
        mac: (body.u16_at(2) == libc::ARPHRD_ETHER).then(|| attrs.nested(libc::IFLA_ADDRESS).array(0)),
        mtu: attrs.u32(IFLA_MTU).unwrap_or(0),
        up: body.u32_at(8) & up == up,
        master: attrs.u32(libc::IFLA_MASTER),
        kind: attrs.nested(IFLA_LINKINFO).text(libc::IFLA_INFO_KIND),
        lower: attrs
            .u32(libc::IFLA_LINK)
            .filter(|_| is_local && matches!(role, Role::Vlan(_) | Role::Macvlan)),
        role,
        member: member(attrs.nested(IFLA_LINKINFO)),
        promiscuous: body.u32_at(8) & libc::IFF_PROMISC as u32 != 0,
        merges_past_64k: [libc::IFLA_GRO_MAX_SIZE, IFLA_GRO_IPV4_MAX_SIZE]
            .iter()
            .any(|&kind| attrs.u32(kind) > Some(64 << 10)),
        settings: LinkSettings {
            forward_ipv4: ipv4.u32_at(4 * conf::IPV4_FORWARDING) != 0,
            forward_ipv6: ipv6.u32_at(4 * conf::IPV6_FORCE_FORWARDING) != 0,
            rp_filter: ipv4.u32_at(4 * conf::IPV4_RP_FILTER).min(2) as u8,
            ipv6_mtu: has_ipv6.then(|| ipv6.u32_at(4 * conf::IPV6_MTU)),
        },
    }
}

pub(super) fn dump(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let request = Request::dump(libc::RTM_GETLINK, &header(0, 0))
        .u32(libc::IFLA_EXT_MASK, libc::RTEXT_FILTER_SKIP_STATS as u32);
    let mut links = socket.ask(&request, |body| Some(parse(body)))?;
    super::bridge::add_vlans(socket, &mut links).map(|()| links)
}

pub fn all() -> io::Result<Vec<Link>> {
    dump(&mut Socket::route()?)
}

/// Looks an interface up by its name or an alternative name.
pub fn find(name: &str) -> io::Result<Option<Link>> {
    const ALTIFNAMSIZ: usize = 128;
    if name.len() >= ALTIFNAMSIZ || name.contains('\0') {
        return Ok(None);
    }
    let request = Request::acked(libc::RTM_GETLINK, 0, &header(0, 0)).text(libc::IFLA_ALT_IFNAME, name);
    optional(Socket::route()?.ask_one(&request, |body| Some(parse(body))))
}

pub fn driver(link: &Link) -> io::Result<String> {
    super::sys::driver_name(&link.name)
}

pub fn queues(ifindex: u32) -> io::Result<Queues> {
    let channels = Generic::open("ethtool").and_then(|mut family| {
        let request = family.about(ethtool::CHANNELS_GET, ifindex);
        family.ask(&request, |attrs| {
            let sum = |rx, combined| attrs.u32(rx).unwrap_or(0) + attrs.u32(combined).unwrap_or(0);
            Queues {
                current: sum(ethtool::RX_COUNT, ethtool::COMBINED_COUNT),
                max: sum(ethtool::RX_MAX, ethtool::COMBINED_MAX),
            }
        })
    });
    if let Some(queues) = optional(channels)?.filter(|queues| queues.current > 0) {
        return Ok(queues);
    }
    // A driver without channels has the queues that it was made with.
    let request = Request::acked(libc::RTM_GETLINK, 0, &header(ifindex, 0));
    let count = Socket::route()?.ask_one(&request, |body| body.skip(HEADER_LEN).u32(IFLA_NUM_RX_QUEUES))?;
    Ok(Queues { current: count, max: count })
}

/// A veth takes redirects only while its peer has GRO or an XDP program, so the answer can change.
pub fn xdp_features(ifindex: u32) -> io::Result<XdpFeatures> {
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    let mut family = Generic::open("netdev")?;
    let request = family.request(DEV_GET).u32(IFINDEX, ifindex);
    family.ask(&request, |attrs| {
        XdpFeatures::from_bits_truncate(u64::from_ne_bytes(attrs.nested(XDP_FEATURES).array(0)) as u32)
    })
}

/// Makes a pair that is up and silent, and that delivers only finished frames of at most `mtu`.
pub fn create_veth(names: [&str; 2], queues: u32, mtu: u32) -> io::Result<[Link; 2]> {
    let end = |request: Request, name| {
        request
            .text(IFLA_IFNAME, name)
            .u32(IFLA_MTU, mtu)
            .u32(IFLA_NUM_RX_QUEUES, queues)
            .u32(IFLA_NUM_TX_QUEUES, queues)
    };
    let request = Request::acked(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &header(0, 0));
    let request = end(request, names[0]).nest(IFLA_LINKINFO, |info| {
        info.text(libc::IFLA_INFO_KIND, "veth").nest(libc::IFLA_INFO_DATA, |data| {
            data.nest(VETH_INFO_PEER, |peer| end(peer.raw(&header(0, 0)), names[1]))
        })
    });
    Socket::route()?.command(&request)?;
    let finish = || {
        names.into_iter().try_for_each(|name| bring_up_plain(&existing(name)?))?;
        Ok([existing(names[0])?, existing(names[1])?])
    };
    finish().or_else(|error| delete(names[0]).and(Err(error)))
}

/// Deletes an interface, and with a veth its peer. Returns whether there was one.
pub fn delete(name: &str) -> io::Result<bool> {
    let request = Request::acked(libc::RTM_DELLINK, 0, &header(0, 0)).text(IFLA_IFNAME, name);
    Ok(optional(Socket::route()?.command(&request))?.is_some())
}

fn existing(name: &str) -> io::Result<Link> {
    find(name)?.ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))
}

fn bring_up_plain(link: &Link) -> io::Result<()> {
    let changeable = features(link.ifindex)?.changeable;
    let offloads = changeable
        .iter()
        .map(String::as_str)
        .filter(|&name| name.starts_with("tx-") && name != "tx-scatter-gather");
    set_features(link.ifindex, &offloads.collect::<Vec<_>>(), false)?;
    let mut socket = Socket::route()?;
    let set = |flags| Request::acked(libc::RTM_SETLINK, 0, &header(link.ifindex, flags));
    optional(socket.command(&set(libc::IFF_NOARP).nest(IFLA_AF_SPEC, |families| {
        families.nest(libc::AF_INET6 as u16, |ipv6| ipv6.attr(IFLA_INET6_ADDR_GEN_MODE, [ADDR_GEN_MODE_NONE]))
    })))?;
    socket.command(&set(libc::IFF_UP | libc::IFF_NOARP))
}

pub fn set_flag(ifindex: u32, flag: i32, on: bool) -> io::Result<()> {
    let header = [0, ifindex, if on { flag as u32 } else { 0 }, flag as u32].map(u32::to_ne_bytes).concat();
    Socket::route()?.command(&Request::acked(libc::RTM_SETLINK, 0, &header))
}

/// A port's offloads, by the kernel's names.
pub struct Features {
    active: Vec<String>,
    changeable: Vec<String>,
}

impl Features {
    pub fn is_active(&self, name: &str) -> bool {
        self.active.iter().any(|active| active == name)
    }

    pub fn can_change(&self, name: &str) -> bool {
        self.changeable.iter().any(|changeable| changeable == name)
    }
}

pub fn features(ifindex: u32) -> io::Result<Features> {
    let mut family = Generic::open("ethtool")?;
    family.ask(&family.about(ethtool::FEATURES_GET, ifindex), |attrs| {
        let names = |set: Bytes| {
            let is_set =
                |bit: &Bytes| set.get(ethtool::ONLY_SET_BITS).or(bit.get(ethtool::BIT_VALUE)).is_some();
            set.nested(ethtool::BITS)
                .attrs()
                .map(|(_, bit)| bit)
                .filter(is_set)
                .map(|bit| bit.text(ethtool::BIT_NAME))
                .collect()
        };
        Features {
            active: names(attrs.nested(ethtool::FEATURES_ACTIVE)),
            changeable: names(attrs.nested(ethtool::FEATURES_CHANGEABLE)),
        }
    })
}

pub fn set_features(ifindex: u32, names: &[&str], on: bool) -> io::Result<()> {
    let mut family = Generic::open("ethtool")?;
    let add = |bits: Request, name: &&str| {
        bits.nest(ethtool::BIT, |bit| {
            if on { bit.attr(ethtool::BIT_VALUE, []) } else { bit }.text(ethtool::BIT_NAME, name)
        })
    };
    let request = family.about(ethtool::FEATURES_SET, ifindex).nest(ethtool::FEATURES_WANTED, |wanted| {
        wanted.nest(ethtool::BITS, |bits| names.iter().fold(bits, add))
    });
    family.socket.command(&request)
}

/// A family of generic netlink.
struct Generic {
    socket: Socket,
    id: u16,
}

impl Generic {
    fn open(name: &str) -> io::Result<Self> {
        let mut family = Self { socket: Socket::open(libc::NETLINK_GENERIC)?, id: libc::GENL_ID_CTRL as u16 };
        let request =
            family.request(libc::CTRL_CMD_GETFAMILY as u8).text(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
        family.id = family.ask(&request, |attrs| attrs.nested(libc::CTRL_ATTR_FAMILY_ID as u16).u16_at(0))?;
        Ok(family)
    }

    fn request(&self, command: u8) -> Request {
        Request::acked(self.id, 0, &[command, 1, 0, 0])
    }

    /// An ethtool request about one device.
    fn about(&self, command: u8, ifindex: u32) -> Request {
        self.request(command).nest(ethtool::HEADER, |header| header.u32(ethtool::HEADER_IFINDEX, ifindex))
    }

    fn ask<T>(&mut self, request: &Request, read: impl Fn(Bytes) -> T) -> io::Result<T> {
        self.socket.ask_one(request, |body| Some(read(body.skip(4))))
    }
}
