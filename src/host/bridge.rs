//! Bridges' VLANs and forwarding databases.

use std::io;

use ahash::HashMap;
use libc::{NDA_LLADDR, NDA_MASTER, NDA_VLAN};

use super::netlink::{Bytes, Request, Socket, family_header, optional};
use crate::route::{Link, Member, Station};

const NEIGHBOUR_HEADER_LEN: usize = 12;
const LINK_HEADER_LEN: usize = 16;

/// A station, and the port that it is behind. The host's own are behind the bridge itself.
pub(super) fn parse(body: Bytes) -> Option<(Station, u32)> {
    let attrs = body.skip(NEIGHBOUR_HEADER_LEN);
    let bridge = attrs.u32(NDA_MASTER).filter(|_| i32::from(body.u8_at(0)) == libc::AF_BRIDGE)?;
    let port = if body.u16_at(8) & libc::NUD_PERMANENT != 0 { bridge } else { body.u32_at(4) };
    Some(((bridge, attrs.nested(NDA_VLAN).u16_at(0), attrs.get(NDA_LLADDR)?.0.try_into().ok()?), port))
}

pub(super) fn stations(socket: &mut Socket) -> io::Result<HashMap<Station, u32>> {
    let request = Request::dump(libc::RTM_GETNEIGH, &family_header::<NEIGHBOUR_HEADER_LEN>(libc::AF_BRIDGE));
    Ok(optional(socket.ask(&request, parse))?.into_iter().flatten().collect())
}

/// Fills in the VLANs of the ports of bridges that filter.
pub(super) fn add_vlans(socket: &mut Socket, links: &mut [Link]) -> io::Result<()> {
    const VLAN_INFO: u16 = 2;
    const PVID: u16 = 2;
    const UNTAGGED: u16 = 4;
    let filters = |link: &&Link| link.role == crate::route::Role::Bridge { filters: true };
    let filtering: Vec<_> = links.iter().filter(filters).map(|link| Some(link.ifindex)).collect();
    if filtering.is_empty() {
        return Ok(());
    }
    let request = Request::dump(libc::RTM_GETLINK, &family_header::<LINK_HEADER_LEN>(libc::AF_BRIDGE))
        .u32(libc::IFLA_EXT_MASK, libc::RTEXT_FILTER_BRVLAN as u32);
    let read = |body: Bytes| {
        let infos = body
            .skip(LINK_HEADER_LEN)
            .nested(libc::IFLA_AF_SPEC)
            .attrs()
            .filter(|(kind, _)| *kind == VLAN_INFO);
        Some((body.u32_at(4), infos.map(|(_, info)| (info.u16_at(2), info.u16_at(0))).collect::<Vec<_>>()))
    };
    let vlans: HashMap<_, _> = socket.ask(&request, read)?.into_iter().collect();
    for link in links.iter_mut().filter(|link| filtering.contains(&link.master)) {
        if let (Member::OfBridge(port), Some(vlans)) = (&mut link.member, vlans.get(&link.ifindex)) {
            port.pvid = vlans.iter().find(|(_, flags)| flags & PVID != 0).map_or(0, |&(id, _)| id);
            port.vlans = vlans.iter().map(|&(id, flags)| (id, flags & UNTAGGED == 0)).collect();
        }
    }
    Ok(())
}

/// Tells the bridge that the station behind this port is still sending, as a frame of its own would.
pub fn refresh(port: u32, (_, vlan, mac): Station) -> io::Result<()> {
    let mut header = family_header::<NEIGHBOUR_HEADER_LEN>(libc::AF_BRIDGE);
    header[4..8].copy_from_slice(&port.to_ne_bytes());
    header[8..10].copy_from_slice(&libc::NUD_REACHABLE.to_ne_bytes());
    header[10] = libc::NTF_MASTER | libc::NTF_USE;
    let request = Request::acked(libc::RTM_NEWNEIGH, 0, &header).attr(NDA_LLADDR, mac);
    Socket::route()?.command(&if vlan == 0 { request } else { request.attr(NDA_VLAN, vlan.to_ne_bytes()) })
}
