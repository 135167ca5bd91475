//! The host's network as the pipeline needs to know it.

use std::net::IpAddr;
use std::sync::Arc;

use super::{Origin, Rulebook};
use crate::classify::Interface;
use crate::model::layout::PLACE_EGRESS;
use crate::nat::Mappings;
use crate::route::Routing;

/// In place of an interface's index: the host itself, and an interface that does not exist.
pub const HOST: u32 = 0;
pub const NOWHERE: u32 = u32::MAX;

/// A snapshot; a change makes a new one.
#[derive(Clone)]
pub struct Network {
    /// Changes whenever a verdict or a way chosen earlier may no longer hold.
    pub generation: u16,
    pub ports: Vec<Port>,
    pub routing: Routing,
    pub rulebook: Arc<Rulebook>,
    pub mappings: Arc<Mappings>,
    /// The user chose direct forwarding, so the forwarding sysctls and rp_filter do not count.
    pub forced_direct: bool,
    /// The host has rules that may ask conntrack about a flow.
    pub host_filters: bool,
    /// The host has routing rules, so its stack may choose another way than `routing` does.
    pub host_reroutes: bool,
    /// Whether the host may use this protocol's port itself.
    pub is_busy: Arc<dyn Fn(u8, u16) -> bool + Send + Sync>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Port {
    pub ifindex: u32,
    pub mac: [u8; 6],
    /// Traffic between two such ports may skip the host's stack.
    pub direct: bool,
    /// Some sources are translated as they leave by it.
    pub hides: bool,
    /// A virtual device, whose senders may leave checksums unfinished.
    pub unfinished_checksums: bool,
}

impl Network {
    /// A plain router between these interfaces of `routing`.
    pub fn new(routing: Routing, ports: &[u32], rulebook: Arc<Rulebook>) -> Self {
        let port = |&ifindex: &u32| {
            let link = routing.link(ifindex);
            let hides = link.is_some_and(|link| rulebook.nat.hides_behind(Interface::named(&link.name)).0);
            let mac = link.and_then(|link| link.mac).unwrap_or_default();
            Port { ifindex, mac, direct: true, hides, unfinished_checksums: false }
        };
        Self {
            generation: 0,
            ports: ports.iter().map(port).collect(),
            routing,
            rulebook,
            mappings: Arc::default(),
            forced_direct: false,
            host_filters: false,
            host_reroutes: false,
            is_busy: Arc::new(|_, _| false),
        }
    }

    #[inline]
    pub(super) fn port(&self, index: u8) -> &Port {
        &self.ports[usize::from(index)]
    }

    #[inline]
    pub fn interface(&self, ifindex: u32) -> Interface {
        match ifindex {
            HOST => Interface::HOST,
            _ => self.routing.link(ifindex).map_or(Interface::UNKNOWN, |link| Interface::named(&link.name)),
        }
    }

    /// The interface that frames with these tags belong to on this port.
    #[inline]
    pub(super) fn interface_on(&self, port: u8, vlans: [u16; 2]) -> u32 {
        if vlans == [0; 2] { self.port(port).ifindex } else { NOWHERE }
    }

    /// Whether this interface's traffic crosses a held port.
    pub(super) fn holds(&self, ifindex: u32) -> bool {
        self.ports.iter().any(|port| port.ifindex == ifindex)
    }

    /// The interface that a packet came into the host by.
    #[inline]
    pub(super) fn entrance(&self, origin: &Origin, vlans: [u16; 2]) -> u32 {
        origin.egress.map_or_else(|| self.interface_on(origin.port, vlans), |egress| egress.ingress)
    }

    /// The interface that a packet seen at `place` leaves the host by.
    #[inline]
    pub(super) fn exit(&self, place: u8, vlans: [u16; 2], src: IpAddr, dst: IpAddr) -> u32 {
        match place.checked_sub(PLACE_EGRESS + 1) {
            Some(port) => self.interface_on(port, vlans),
            None if self.routing.is_for_host(dst) => HOST,
            None => self.routing.exit(src, dst).unwrap_or(NOWHERE),
        }
    }
}
