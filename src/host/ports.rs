//! The local ports that masquerade must leave to the host.

use std::{fs, io};

use super::netlink::{Request, Socket, optional};
use crate::model::protocol;
use crate::nat::BusyPorts;

pub(super) fn busy(socket: &mut Socket) -> io::Result<BusyPorts> {
    let setting = |name| fs::read_to_string(format!("/proc/sys/net/ipv4/ip_local_{name}"));
    let ranges = format!("{},{}", setting("port_range")?, setting("reserved_ports")?);
    let mut busy = BusyPorts::default();
    for protocol in [protocol::TCP, protocol::UDP] {
        for range in ranges.split(',') {
            let mut ends = range.split(['-', '\t', '\n']).filter_map(|end| end.parse::<u16>().ok());
            let Some(first) = ends.next() else { continue };
            busy.insert(protocol, first..=ends.next().unwrap_or(first));
        }
        for family in [libc::AF_INET, libc::AF_INET6] {
            busy.insert(protocol, bound_ports(socket, family, protocol)?);
        }
    }
    Ok(busy)
}

fn bound_ports(socket: &mut Socket, family: i32, protocol: u8) -> io::Result<Vec<u16>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const ALL_STATES: [u8; 4] = [0xff; 4];
    // struct inet_diag_req_v2, and in the reply the source port of struct inet_diag_msg.
    let request =
        Request::dump(SOCK_DIAG_BY_FAMILY, &[family as u8, protocol, 0, 0]).raw(&ALL_STATES).raw(&[0; 48]);
    Ok(optional(socket.ask(&request, |body| Some(u16::from_be_bytes(body.array(4)))))?.unwrap_or_default())
}
