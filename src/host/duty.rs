//! What the host was told to do to forwarded traffic, netfilter and routing rules apart.

use std::{fmt, io};

use super::kernel::Module;
use super::netlink::{Request, Socket, optional};
use crate::model::printable;
use crate::route::Routing;

/// Something that direct forwarding would skip.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Duty {
    /// Set when it touches only the traffic of one interface.
    pub ifindex: Option<u32>,
    pub reason: String,
}

impl Duty {
    pub(super) fn everywhere(reason: &str) -> Self {
        Self { ifindex: None, reason: reason.into() }
    }
}

impl fmt::Display for Duty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.reason))
    }
}

pub(super) fn traffic_control(socket: &mut Socket, routing: &Routing) -> io::Result<Vec<Duty>> {
    const HEADER_LEN: usize = 20;
    let qdiscs = socket.ask(&Request::dump(libc::RTM_GETQDISC, &[0; HEADER_LEN]), |body| {
        // The queues that the kernel attaches by itself have no handle.
        (body.u32_at(8) != 0).then(|| (body.u32_at(4), body.skip(HEADER_LEN).text(libc::TCA_KIND)))
    })?;
    let mut duties = Vec::new();
    for (ifindex, kind) in qdiscs {
        let what = match kind.as_str() {
            "mq" | "noqueue" | "pfifo_fast" => continue,
            "ingress" | "clsact" if !has_filters(socket, ifindex)? => continue,
            "ingress" | "clsact" => "tc filter".into(),
            _ => format!("{kind} qdisc"),
        };
        let name = routing.link(ifindex).map_or("a new interface", |link| &link.name);
        duties.push(Duty { ifindex: Some(ifindex), reason: format!("{what} on {name}") });
    }
    duties.dedup();
    Ok(duties)
}

fn has_filters(socket: &mut Socket, ifindex: u32) -> io::Result<bool> {
    const INGRESS: u32 = 0xffff_fff2;
    const EGRESS: u32 = 0xffff_fff3;
    let mut found = false;
    for parent in [INGRESS, EGRESS] {
        let header = [0, ifindex, 0, parent, 0].map(u32::to_ne_bytes).concat();
        found |= !socket.ask(&Request::dump(libc::RTM_GETTFILTER, &header), |_| Some(()))?.is_empty();
    }
    Ok(found)
}

pub(super) struct Ipsec {
    /// Policies are set through one of these, so there are none until it is loaded.
    modules: [Module; 2],
    socket: Option<Socket>,
}

impl Ipsec {
    pub fn new() -> Self {
        Self { modules: [Module::new("xfrm_user"), Module::new("af_key")], socket: None }
    }

    pub fn duty(&mut self) -> io::Result<Option<Duty>> {
        const XFRM_MSG_GETSPDINFO: u16 = 0x25;
        const XFRM_MSG_GETDEFAULT: u16 = 0x28;
        const XFRMA_SPD_INFO: u16 = 1;
        const XFRM_USERPOLICY_BLOCK: u8 = 1;
        if self.socket.is_none() && self.modules.iter().any(Module::is_in_use) {
            self.socket = optional(Socket::open(libc::NETLINK_XFRM))?;
        }
        let Some(socket) = &mut self.socket else { return Ok(None) };
        // Both replies go by direction: counts of in, out and forward; defaults of in, forward and out.
        let counts = Request::acked(XFRM_MSG_GETSPDINFO, 0, &[0; 4]);
        let defaults = Request::acked(XFRM_MSG_GETDEFAULT, 0, &[0; 3]);
        let found = socket
            .ask_one(&counts, |body| Some(body.skip(4).get(XFRMA_SPD_INFO)?.array(4) != [0; 8]))?
            || socket.ask_one(&defaults, |body| Some(body.array::<2>(1).contains(&XFRM_USERPOLICY_BLOCK)))?;
        Ok(found.then(|| Duty::everywhere("IPsec policies")))
    }
}

/// IPVS translates its servers' answers as the host forwards them.
pub(super) fn load_balancing() -> Option<Duty> {
    const HEADING_LINES: usize = 3;
    let services = io::BufReader::new(std::fs::File::open("/proc/thread-self/net/ip_vs").ok()?);
    io::BufRead::lines(services).nth(HEADING_LINES).map(|_| Duty::everywhere("IPVS services"))
}
