//! The local ports that masquerade must leave to the host.

use std::sync::Arc;
use std::{fmt, fs, io};

use super::netlink::{Request, Socket, optional};
use crate::model::protocol;

type Bitmap = [u64; 1024];

/// Ports that are bound, reserved, or in the range that the host picks from. A clone is cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct BusyPorts(Arc<[Bitmap; 2]>);

impl Default for BusyPorts {
    fn default() -> Self {
        Self(Arc::new([[0; 1024]; 2]))
    }
}

impl fmt::Debug for BusyPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [tcp, udp] = self.0.map(|bitmap| bitmap.iter().map(|word| word.count_ones()).sum::<u32>());
        write!(f, "{tcp} TCP and {udp} UDP ports")
    }
}

fn bitmap_of(protocol: u8) -> Option<usize> {
    [protocol::TCP, protocol::UDP].iter().position(|known| *known == protocol)
}

impl BusyPorts {
    /// False for any protocol but TCP and UDP.
    #[inline]
    pub fn contains(&self, protocol: u8, port: u16) -> bool {
        bitmap_of(protocol).is_some_and(|map| self.0[map][usize::from(port / 64)] >> (port % 64) & 1 != 0)
    }

    pub fn insert(&mut self, protocol: u8, ports: impl IntoIterator<Item = u16>) {
        let Some(map) = bitmap_of(protocol) else { return };
        let bitmap = &mut Arc::make_mut(&mut self.0)[map];
        ports.into_iter().for_each(|port| bitmap[usize::from(port / 64)] |= 1 << (port % 64));
    }

    pub(super) fn read(socket: &mut Socket) -> io::Result<Self> {
        let setting = |name| fs::read_to_string(format!("/proc/sys/net/ipv4/ip_local_{name}"));
        let ranges = format!("{},{}", setting("port_range")?, setting("reserved_ports")?);
        let mut busy = Self::default();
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
}

fn bound_ports(socket: &mut Socket, family: i32, protocol: u8) -> io::Result<Vec<u16>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const ALL_STATES: [u8; 4] = [0xff; 4];
    // struct inet_diag_req_v2, and in the reply the source port of struct inet_diag_msg.
    let request =
        Request::dump(SOCK_DIAG_BY_FAMILY, &[family as u8, protocol, 0, 0]).raw(&ALL_STATES).raw(&[0; 48]);
    Ok(optional(socket.ask(&request, |body| Some(u16::from_be_bytes(body.array(4)))))?.unwrap_or_default())
}
