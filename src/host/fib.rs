//! Routes and nexthop objects.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ahash::HashMap;
use ipnet::IpNet;
use netlink_packet_core::NLM_F_REPLACE;

use super::netlink::{Bytes, Message, Request, Socket, family_header, optional};
use crate::route::{Entry, Nexthop, Table, Target};

pub const RTM_NEWNEXTHOP: u16 = 104;
pub const RTM_DELNEXTHOP: u16 = 105;
pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
const RTM_GETNEXTHOP: u16 = 106;
const HEADER_LEN: usize = 12;
const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTA_NH_ID: u16 = 30;
const RTAX_MTU: u16 = 2;
const RTNH_F_DEAD: u8 = 1;
const NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN: u16 = 6;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_ENCAP: u16 = 8;

pub fn table_of(route: Bytes) -> u32 {
    route.skip(HEADER_LEN).u32(libc::RTA_TABLE).unwrap_or(route.u8_at(4).into())
}

/// Whether a notification of sysctls names the one that makes routes depend on their link's carrier.
pub fn turns_on_carrier(settings: Bytes) -> bool {
    settings.skip(4).get(NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN).is_some()
}

/// The kernel passes over such a route, as if it were not there.
fn is_dead(route: Bytes) -> bool {
    route.u32_at(8) & u32::from(RTNH_F_DEAD) != 0
}

fn parse(body: Bytes) -> Option<(IpNet, Entry)> {
    let any: IpAddr = match body.u8_at(0).into() {
        libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
        libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    if body.u32_at(8) & libc::RTM_F_CLONED != 0 {
        return None;
    }
    let attrs = body.skip(HEADER_LEN);
    let prefix = IpNet::new(attrs.ip(libc::RTA_DST).unwrap_or(any), body.u8_at(1)).ok()?;
    // A route for some sources or one TOS outranks the prefix's others, whatever their metric.
    if body.u8_at(2) != 0 || body.u8_at(3) != 0 {
        return Some((prefix, Entry::new(Target::Kernel)));
    }
    let target = match body.u8_at(7) {
        libc::RTN_LOCAL | libc::RTN_BROADCAST | libc::RTN_ANYCAST => Target::Local,
        libc::RTN_UNICAST => unicast_target(attrs).unwrap_or(Target::Kernel),
        libc::RTN_THROW => Target::Throw,
        _ => Target::Kernel,
    };
    if is_dead(body) || matches!(&target, Target::Via(paths) if paths.is_empty()) {
        return None;
    }
    let metric = attrs.u32(libc::RTA_PRIORITY).unwrap_or(0);
    Some((prefix, Entry { metric, mtu: attrs.nested(libc::RTA_METRICS).u32(RTAX_MTU), target }))
}

fn unicast_target(attrs: Bytes) -> Option<Target> {
    if let Some(id) = attrs.u32(RTA_NH_ID) {
        return Some(Target::Object(id));
    }
    let Some(mut list) = attrs.get(libc::RTA_MULTIPATH) else {
        return Some(Target::Via([nexthop(attrs.u32(libc::RTA_OIF)?, 1, attrs)?].into()));
    };
    let mut paths = Vec::new();
    // Each is a struct rtnexthop and its attributes.
    while let length @ 8.. = usize::from(list.u16_at(0)) {
        if list.u8_at(2) & RTNH_F_DEAD == 0 {
            paths.push(nexthop(list.u32_at(4), u32::from(list.u8_at(3)) + 1, list.take(length).skip(8))?);
        }
        list = list.skip(length.next_multiple_of(4));
    }
    Some(Target::Via(paths.into()))
}

fn nexthop(ifindex: u32, weight: u32, attrs: Bytes) -> Option<Nexthop> {
    let gateway = attrs.ip(libc::RTA_GATEWAY).or_else(|| attrs.get(RTA_VIA)?.skip(2).to_ip());
    attrs.get(RTA_ENCAP).is_none().then_some(Nexthop { ifindex, gateway, weight })
}

pub fn dump(socket: &mut Socket, id: u32) -> io::Result<Table> {
    let mut table = Table::default();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let header = family_header::<HEADER_LEN>(family);
        let request = Request::dump(libc::RTM_GETROUTE, &header).u32(libc::RTA_TABLE, id);
        // Without IPv6 in the kernel, a dump of it is answered with every other family's routes.
        let read = |body: Bytes| parse(body).filter(|_| body.u8_at(0) == header[0] && table_of(body) == id);
        let routes = optional(socket.ask(&request, read))?;
        for (prefix, entry) in routes.into_iter().flatten() {
            table.add(prefix, entry);
        }
    }
    Ok(table)
}

/// What became of a route notification.
pub enum Applied {
    Unchanged,
    Changed,
    /// It does not say which of several like routes it means, or where a new one ranks.
    Ambiguous,
}

pub fn apply(table: &mut Arc<Table>, message: Message) -> Applied {
    let replaces = message.flags & NLM_F_REPLACE != 0;
    let Some((prefix, entry)) = parse(message.body) else {
        return if replaces || is_dead(message.body) { Applied::Ambiguous } else { Applied::Unchanged };
    };
    let mut peers = table.get(prefix).iter().filter(|other| other.metric == entry.metric);
    let is_same = peers.next().map(|peer| *peer == entry);
    if peers.next().is_some() {
        return Applied::Ambiguous;
    }
    match (message.kind, is_same) {
        (libc::RTM_DELROUTE, None) => return Applied::Unchanged,
        (libc::RTM_DELROUTE, Some(true)) => Arc::make_mut(table).remove(prefix, entry.metric),
        (libc::RTM_NEWROUTE, None) => Arc::make_mut(table).add(prefix, entry),
        (libc::RTM_NEWROUTE, Some(true)) if replaces => return Applied::Unchanged,
        (libc::RTM_NEWROUTE, Some(false)) if replaces => {
            Arc::make_mut(table).remove(prefix, entry.metric);
            Arc::make_mut(table).add(prefix, entry);
        }
        _ => return Applied::Ambiguous,
    }
    Applied::Changed
}

enum Object {
    Single(Nexthop),
    /// Identifiers and weights.
    Group(Vec<(u32, u32)>),
}

fn parse_object(body: Bytes) -> Option<(u32, Object)> {
    let attrs = body.skip(8);
    let object = if let Some(group) = attrs.get(NHA_GROUP) {
        let member = |m: Bytes| (m.u32_at(0), u32::from(u16::from_le_bytes(m.array(4))) + 1);
        Object::Group(group.0.chunks(8).map(Bytes).map(member).collect())
    } else {
        let ifindex = attrs.u32(NHA_OIF).filter(|_| attrs.get(NHA_ENCAP).is_none())?;
        Object::Single(Nexthop { ifindex, gateway: attrs.ip(NHA_GATEWAY), weight: 1 })
    };
    Some((attrs.u32(NHA_ID)?, object))
}

pub fn dump_nexthops(socket: &mut Socket) -> io::Result<HashMap<u32, Vec<Nexthop>>> {
    let objects: HashMap<_, _> =
        socket.ask(&Request::dump(RTM_GETNEXTHOP, &[0; 8]), parse_object)?.into_iter().collect();
    let member = |&(id, weight): &(u32, u32)| match objects.get(&id)? {
        Object::Single(nexthop) => Some(Nexthop { weight, ..*nexthop }),
        Object::Group(_) => None,
    };
    let flatten = |object: &Object| match object {
        Object::Single(nexthop) => Some(vec![*nexthop]),
        Object::Group(members) => members.iter().map(member).collect(),
    };
    Ok(objects.iter().filter_map(|(id, object)| Some((*id, flatten(object)?))).collect())
}
