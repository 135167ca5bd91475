//! The host's network as the pipeline needs to know it.

use std::net::IpAddr;
use std::sync::Arc;

use ahash::HashMap;

use super::exits::{Exit, Exits};
use super::{Frame, Origin, Rulebook};
use crate::classify::Interface;
use crate::model::Direction;
use crate::model::layout::{EXIT_BRIDGED, EXIT_WIRE, FlowRecord, PLACE_EGRESS, TAG_ID};
use crate::nat::{BusyPorts, Mappings};
use crate::route::{Hop, Role, Route, Routing, Standing, Switching, Topology};
use crate::wire::vlan::Tags;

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
    pub topology: Topology,
    pub exits: Exits,
    pub rulebook: Arc<Rulebook>,
    pub mappings: Arc<Mappings>,
    /// The user chose direct forwarding, so the forwarding sysctls and rp_filter do not count.
    pub forced_direct: bool,
    /// The host has rules that may ask conntrack about a flow.
    pub host_filters: bool,
    /// The stack may choose another way out than was foreseen, and the policy or NAT must learn of it.
    pub checks_exits: bool,
    pub busy_ports: BusyPorts,
    names: HashMap<u32, Interface>,
    /// The same by position, for the indexes that most hosts stay within.
    low_names: Box<[Interface; 256]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Port {
    pub ifindex: u32,
    /// Traffic between two such ports may skip the host's stack.
    pub direct: bool,
    /// Some sources are translated as they leave by it, and among them global IPv6 ones.
    pub hides: bool,
    pub hides_global: bool,
    /// A virtual device, whose senders may leave checksums unfinished.
    pub unfinished_checksums: bool,
}

/// Where one direction of a flow is seen.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Arrival {
    /// As an entry names it; zero if it is not known.
    pub place: u8,
    pub tags: Tags,
    /// Zero unless it is switched.
    pub zone: u32,
    /// Whom its frames are addressed to, if it is switched.
    pub mac: [u8; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// Through the host's stack, or on out of it.
    Stack,
    /// Straight out by a numbered exit. Without a `mac`, the next hop is not resolved yet.
    Direct { exit: u16, mac: Option<[u8; 6]>, mtu: u16 },
}

/// Where a frame came from, as an entry names it.
#[inline(always)]
pub(super) fn place(origin: &Origin) -> u8 {
    (origin.port + 1) | if origin.egress.is_some() { PLACE_EGRESS } else { 0 }
}

#[inline(always)]
pub(super) fn mac_at(frame: &[u8], at: usize) -> [u8; 6] {
    *frame[at..].first_chunk().expect("the frame was decoded")
}

impl Arrival {
    #[inline(always)]
    pub fn of(frame: &Frame, sorted: &super::Sorted) -> Self {
        Self {
            place: place(&frame.origin),
            tags: sorted.tags,
            zone: sorted.zone,
            mac: mac_at(frame.bytes, 0),
        }
    }

    #[inline]
    pub fn recorded(record: &FlowRecord, direction: Direction) -> Self {
        let (entry, hop) = (record.side(direction).entry(), record.side(direction).hop());
        Self { place: entry.place, tags: Tags(entry.vlans), zone: record.zone.get(), mac: hop.mac }
    }

    /// The port, unless that is unknown or the host's stack is sending.
    #[inline]
    fn ingress_port(&self) -> Option<u8> {
        self.place.checked_sub(1).filter(|port| port & PLACE_EGRESS == 0)
    }

    /// The outer one, with a bridge port's own for an untagged frame.
    #[inline]
    pub fn switched_vlan(&self) -> u16 {
        self.zone as u16 & TAG_ID
    }

    /// As the policy sees it.
    #[inline]
    pub fn vlan(&self) -> u16 {
        if self.zone == 0 { self.tags } else { Tags([self.zone as u16, (self.zone >> 12) as u16]) }
            .innermost()
    }
}

impl Network {
    /// Holds these interfaces of `routing`, and forwards directly between them.
    pub fn new(routing: Routing, ports: &[u32], rulebook: Arc<Rulebook>) -> Self {
        Self::following(Exits::default(), routing, ports, rulebook)
    }

    /// The same, keeping the numbers that earlier `exits` have.
    pub fn following(mut exits: Exits, routing: Routing, ports: &[u32], rulebook: Arc<Rulebook>) -> Self {
        let topology = Topology::new(&routing, ports, rulebook.wire);
        exits.follow(&routing, &topology);
        // A macvlan is only one more address of the interface that it stands on.
        let name = |link: &crate::route::Link| {
            let is_alias = link.role == Role::Macvlan && !ports.contains(&link.ifindex);
            let lower = link.lower.filter(|_| is_alias).and_then(|lower| routing.link(lower));
            (link.ifindex, Interface::named(&lower.unwrap_or(link).name))
        };
        let names: HashMap<_, _> =
            routing.links.values().map(name).chain([(HOST, Interface::HOST)]).collect();
        let mut ports: Vec<_> =
            ports.iter().map(|&ifindex| Port { ifindex, direct: true, ..Port::default() }).collect();
        for (ifindex, beneath) in topology.covered() {
            let (hides, global) =
                names.get(&ifindex).map_or((false, false), |&name| rulebook.nat.hides_behind(name));
            for &port in beneath {
                ports[usize::from(port)].hides |= hides;
                ports[usize::from(port)].hides_global |= global;
            }
        }
        Self {
            generation: 0,
            ports,
            routing,
            topology,
            exits,
            rulebook,
            mappings: Arc::default(),
            forced_direct: false,
            host_filters: false,
            checks_exits: false,
            busy_ports: BusyPorts::default(),
            low_names: Box::new(std::array::from_fn(|index| {
                names.get(&(index as u32)).copied().unwrap_or(Interface::UNKNOWN)
            })),
            names,
        }
    }

    #[inline]
    pub(super) fn port(&self, index: u8) -> &Port {
        &self.ports[usize::from(index)]
    }

    #[inline]
    pub(super) fn standing(&self, index: u8) -> &Standing {
        &self.topology.ports[usize::from(index)]
    }

    #[inline(always)]
    pub fn interface(&self, ifindex: u32) -> Interface {
        match self.low_names.get(ifindex as usize) {
            Some(&name) => name,
            None => self.names.get(&ifindex).copied().unwrap_or(Interface::UNKNOWN),
        }
    }

    /// Whether the host has routing rules, and transit traffic meets them.
    #[inline]
    pub(super) fn host_reroutes(&self) -> bool {
        !self.routing.rules.is_empty()
    }

    /// Whether this interface's traffic crosses a held port.
    pub fn holds(&self, ifindex: u32) -> bool {
        !self.topology.ports_beneath(ifindex).is_empty()
    }

    /// The zone of a frame's flow. bpf/flow.h has the same in `find_zone`.
    #[inline(always)]
    pub(super) fn zone(&self, frame: &Frame, tags: Tags) -> u32 {
        let Standing { segment, pvid, .. } = *self.standing(frame.origin.port);
        let hosts_end = || mac_at(frame.bytes, if frame.origin.egress.is_some() { 6 } else { 0 });
        if segment == 0 || self.topology.is_ours(frame.origin.port, hosts_end()) {
            0
        } else {
            tags.zone(segment, pvid)
        }
    }

    /// The interface that the port stands for, for frames like these.
    #[inline]
    pub(super) fn interface_at(&self, at: &Arrival) -> u32 {
        match (at.place & !PLACE_EGRESS).checked_sub(1) {
            Some(port) if at.zone != 0 => self.standing(port).carrier,
            Some(port) => self.topology.entrance(port, at.tags).unwrap_or(NOWHERE),
            None => NOWHERE,
        }
    }

    /// The interface that a packet came into the host by.
    #[inline]
    pub(super) fn entrance(&self, origin: &Origin, at: &Arrival) -> u32 {
        origin.egress.map_or_else(|| self.interface_at(at), |egress| egress.ingress)
    }

    /// The interface that a packet leaves the host by.
    #[inline]
    pub(super) fn exit(&self, ingress: u32, at: &Arrival, src: IpAddr, dst: IpAddr) -> u32 {
        let exit = match at.ingress_port().filter(|_| at.zone != 0).map(|port| self.standing(port)) {
            _ if at.place & PLACE_EGRESS != 0 => return self.interface_at(at),
            Some(&Standing { switching: Switching::Wire(other), .. }) => Some(self.port(other).ifindex),
            Some(standing) => self.routing.bridge_exit(standing.carrier, at.switched_vlan(), at.mac),
            None if at.zone != 0 => None,
            None if self.routing.is_for_host(dst) => Some(HOST),
            None => self.routing.ruled_exit(ingress, src, dst),
        };
        exit.unwrap_or(NOWHERE)
    }

    /// The next hop of a routed packet that can skip the stack.
    #[inline]
    pub(super) fn direct_hop(&self, at: &Arrival, src: IpAddr, dst: IpAddr) -> Option<Hop> {
        let port = at.ingress_port().filter(|&port| self.port(port).direct && self.standing(port).active)?;
        let is_plain =
            self.standing(port).switching == Switching::Routed && at.tags == at.tags.without_priority();
        let from = self.topology.entrance(port, at.tags).filter(|_| is_plain)?;
        let Route::Forward(hop) = self.routing.route(from, src, dst) else { return None };
        // Such a neighbour may be an ipvlan on this very interface, which only the kernel reaches.
        let is_unknown_peer = hop.ifindex == from && hop.next == dst && hop.mac.is_none();
        (self.forced_direct || !is_unknown_peer && self.routing.kernel_would_forward(from, src, dst))
            .then_some(hop)
    }

    #[inline]
    pub(super) fn way(&self, at: &Arrival, src: IpAddr, dst: IpAddr) -> Way {
        let direct = if at.zone == 0 { self.routed(at, src, dst) } else { self.switched(at, src, dst) };
        let numbered = |(exit, mac, mtu): (Exit, _, u32)| {
            let exit = self.exits.number(&exit).filter(|_| self.port(exit.outlet.port).direct)?;
            Some(Way::Direct { exit, mac, mtu: mtu.clamp(1, u16::MAX.into()) as u16 })
        };
        direct.and_then(numbered).unwrap_or(Way::Stack)
    }

    #[inline]
    fn routed(&self, at: &Arrival, src: IpAddr, dst: IpAddr) -> Option<(Exit, Option<[u8; 6]>, u32)> {
        let Hop { ifindex, mac, mtu, .. } = self.direct_hop(at, src, dst)?;
        let outlet = *Routing::spread(self.topology.outlets(ifindex), src, dst)?;
        Some((Exit { outlet, ifindex, flags: 0 }, mac, mtu))
    }

    fn switched(&self, at: &Arrival, src: IpAddr, dst: IpAddr) -> Option<(Exit, Option<[u8; 6]>, u32)> {
        let port = at.ingress_port().filter(|&port| self.port(port).direct)?;
        let standing = self.standing(port);
        if let Switching::Wire(other) = standing.switching {
            let ifindex = self.port(other).ifindex;
            let mtu = self.routing.link(ifindex).map_or(0, |link| link.mtu);
            return Some((Exit::switched(other, ifindex, None, EXIT_WIRE), Some([0xff; 6]), mtu));
        }
        let to = self
            .routing
            .switch(standing.carrier, at.tags, at.switched_vlan(), at.mac)
            .filter(|_| standing.active)?;
        let carries = |&other: &u8| self.standing(other).carrier == to.ifindex && self.standing(other).active;
        let members: smallvec::SmallVec<u8, 8> = (0..self.ports.len() as u8).filter(carries).collect();
        let exit = Exit::switched(*Routing::spread(&members, src, dst)?, to.ifindex, to.tags, EXIT_BRIDGED);
        Some((exit, Some(at.mac), to.mtu))
    }

    /// Whether the flow's bridge does not know where its server is.
    pub(super) fn floods(&self, record: &FlowRecord) -> bool {
        let at = Arrival::recorded(record, record.opener());
        let station = self.routing.station(record.ingress.get(), at.switched_vlan(), at.mac);
        station.is_some_and(|station| {
            at.zone != 0 && at.mac[0] & 1 == 0 && !self.routing.stations.contains_key(&station)
        })
    }

    /// Whether a bridge has yet to learn that this frame's sender is behind its port.
    pub(super) fn must_learn(&self, frame: &Frame, at: &Arrival) -> bool {
        let carrier = self.standing(frame.origin.port).carrier;
        let sender = self.routing.station(carrier, at.switched_vlan(), mac_at(frame.bytes, 6));
        sender.is_some_and(|sender| self.routing.stations.get(&sender) != Some(&carrier))
    }
}
