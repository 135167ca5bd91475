//! The host's addresses and its host-wide forwarding sysctls.

use std::io;

use ahash::HashMap;
use ipnet::IpNet;

use super::netlink::{Bytes, Request, Socket, family_header, optional};
use crate::route::{HostSettings, LinkAddress, SourceRank};

const HEADER_LEN: usize = 8;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const NETCONFA_RP_FILTER: u16 = 3;
const NETCONFA_IFINDEX_ALL: u32 = u32::MAX;

fn parse(body: Bytes) -> Option<(u32, LinkAddress)> {
    let attrs = body.skip(HEADER_LEN);
    // On a point-to-point link IFA_ADDRESS is the far end.
    let address = attrs.ip(libc::IFA_LOCAL).or(attrs.ip(libc::IFA_ADDRESS))?;
    let flags = u32::from(body.u8_at(2));
    let spare = if address.is_ipv4() { libc::IFA_F_SECONDARY } else { libc::IFA_F_DEPRECATED };
    let unchecked = flags & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) != 0;
    let rank = if unchecked || body.u8_at(3) >= libc::RT_SCOPE_LINK {
        SourceRank::Unfit
    } else if flags & spare != 0 {
        SourceRank::Spare
    } else {
        SourceRank::Preferred
    };
    Some((body.u32_at(4), LinkAddress { net: IpNet::new(address, body.u8_at(1)).ok()?, rank }))
}

pub fn dump(socket: &mut Socket) -> io::Result<HashMap<u32, Vec<LinkAddress>>> {
    let mut addresses = HashMap::<_, Vec<_>>::default();
    for (ifindex, address) in socket.ask(&Request::dump(libc::RTM_GETADDR, &[0; HEADER_LEN]), parse)? {
        addresses.entry(ifindex).or_default().push(address);
    }
    Ok(addresses)
}

pub fn settings(socket: &mut Socket) -> io::Result<HostSettings> {
    let mut read = |family, setting| {
        let request = Request::acked(libc::RTM_GETNETCONF, 0, &family_header::<4>(family))
            .u32(NETCONFA_IFINDEX, NETCONFA_IFINDEX_ALL);
        optional(socket.ask_one(&request, |body| body.skip(4).u32(setting))).map(Option::unwrap_or_default)
    };
    Ok(HostSettings {
        forward_ipv6: read(libc::AF_INET6, NETCONFA_FORWARDING)? != 0,
        rp_filter: read(libc::AF_INET, NETCONFA_RP_FILTER)?.min(2) as u8,
    })
}
