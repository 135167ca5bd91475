//! The ARP and neighbour discovery caches.

use std::io;
use std::net::IpAddr;

use ahash::HashMap;
use libc::{NDA_DST, NUD_DELAY, NUD_NOARP, NUD_PERMANENT, NUD_PROBE, NUD_REACHABLE, NUD_STALE};
use netlink_packet_core::NLM_F_CREATE;

use super::netlink::{Bytes, Request, Socket, family_header, family_of, optional};

const HEADER_LEN: usize = 12;
const NDA_FLAGS_EXT: u16 = 15;
const NTF_EXT_LEARNED: u8 = 0x10;
const FIXED: u16 = NUD_PERMANENT | NUD_NOARP;
const USABLE: u16 = FIXED | NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE;

pub(super) type Key = (u32, IpAddr);

/// A neighbour, with its MAC address if the kernel would send to that.
pub(super) fn parse(body: Bytes) -> Option<(Key, Option<[u8; 6]>)> {
    let attrs = body.skip(HEADER_LEN);
    let is_ip = matches!(body.u8_at(0).into(), libc::AF_INET | libc::AF_INET6);
    let is_proxy = body.u8_at(10) & libc::NTF_PROXY != 0;
    let address = attrs.ip(NDA_DST).filter(|address| is_ip && !is_proxy && !address.is_multicast())?;
    let mac = attrs.nested(libc::NDA_LLADDR).0.try_into().ok().filter(|_| body.u16_at(8) & USABLE != 0);
    Some(((body.u32_at(4), address), mac))
}

pub(super) fn dump(socket: &mut Socket) -> io::Result<HashMap<Key, [u8; 6]>> {
    let request = Request::dump(libc::RTM_GETNEIGH, &[0; HEADER_LEN]);
    let resolved = socket.ask(&request, |body| parse(body).and_then(|(key, mac)| Some((key, mac?))))?;
    Ok(resolved.into_iter().collect())
}

/// Has the kernel resolve or revalidate a neighbour, as a packet of its own to it would.
pub fn refresh(ifindex: u32, address: IpAddr) -> io::Result<()> {
    let mut header = family_header::<HEADER_LEN>(family_of(address.is_ipv6()));
    header[4..8].copy_from_slice(&ifindex.to_ne_bytes());
    let mut socket = Socket::route()?;
    // NTF_USE would strip these marks from an entry that someone else looks after.
    let is_kept = |body: Bytes| {
        let extended = body.skip(HEADER_LEN).u32(NDA_FLAGS_EXT).unwrap_or(0);
        Some(body.u16_at(8) & FIXED != 0 || body.u8_at(10) & NTF_EXT_LEARNED != 0 || extended != 0)
    };
    let lookup = Request::acked(libc::RTM_GETNEIGH, 0, &header).ip(NDA_DST, address);
    if optional(socket.ask_one(&lookup, is_kept))? == Some(true) {
        return Ok(());
    }
    header[10] = libc::NTF_USE;
    socket.command(&Request::acked(libc::RTM_NEWNEIGH, NLM_F_CREATE, &header).ip(NDA_DST, address))
}
