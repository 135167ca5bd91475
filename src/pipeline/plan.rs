//! Chooses the way of each direction of a flow, and writes it into the entry that the BPF programs follow.

use std::net::IpAddr;

use super::{Flow, Frame, Network, Origin, Request, Run, Sorted};
use crate::config::BypassPath;
use crate::flow::tcp::{Peer, State};
use crate::flow::{Found, Slot};
use crate::model::layout::*;
use crate::model::{Direction, Path, protocol};
use crate::route::{Hop, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// Through the host's stack, or on out of it.
    Stack,
    /// Straight out of a port. Without a `mac`, the next hop is not resolved yet.
    Direct { port: u8, mac: Option<[u8; 6]>, mtu: u16 },
}

/// Where a frame came from, as an entry names it.
#[inline]
pub(super) fn place(origin: &Origin) -> u8 {
    (origin.port + 1) | if origin.egress.is_some() { PLACE_EGRESS } else { 0 }
}

impl Network {
    /// The held port and next hop of a packet that can skip the stack.
    pub(super) fn direct_hop(
        &self,
        place: u8,
        vlans: [u16; 2],
        src: IpAddr,
        dst: IpAddr,
    ) -> Option<(u8, Hop)> {
        let from = self.ports.get(usize::from(place) - 1).filter(|port| port.direct && vlans == [0; 2])?;
        let Route::Forward(hop) = self.routing.route(from.ifindex, src, dst) else { return None };
        let to = self.ports.iter().position(|port| port.direct && port.ifindex == hop.ifindex)?;
        (self.forced_direct || self.routing.kernel_would_forward(from.ifindex, src, dst))
            .then_some((to as u8, hop))
    }

    pub(super) fn way(&self, place: u8, vlans: [u16; 2], src: IpAddr, dst: IpAddr) -> Way {
        self.direct_hop(place, vlans, src, dst).map_or(Way::Stack, |(port, hop)| Way::Direct {
            port,
            mac: hop.mac,
            mtu: hop.mtu.min(u16::MAX.into()) as u16,
        })
    }

    /// Whether the frame itself allows what its addresses do.
    #[inline]
    pub(super) fn is_plain(&self, frame: &Frame, sorted: &Sorted) -> bool {
        !sorted.wrapped
            && frame.bytes[..6] == self.port(frame.origin.port).mac
            && !sorted.headers.has_per_hop_options(frame.bytes)
    }
}

impl Flow<'_> {
    /// The addresses that routing goes by.
    pub(super) fn routed_addresses(&self) -> (IpAddr, IpAddr) {
        let tuple = self.record.tuple(self.direction());
        let dst = self.record.new_destination(self.direction()).map_or(tuple.dst, |(address, _)| address);
        (tuple.src_ip(), dst.to_ip(tuple.ipv6))
    }

    /// Whether the BPF programs can follow this direction's packets.
    fn is_settled(&self) -> bool {
        let open = matches!(self.record.tcp_state(), State::Established | State::HalfClosed);
        self.record.protocol.get() != protocol::TCP || (open && self.own().tcp_flags.get() & Peer::SEEN != 0)
    }

    #[inline]
    pub(super) fn is_released(&self) -> bool {
        !matches!(self.record.path(), Path::Inspect | Path::Drop) && !self.record.has(FLOW_TUNNEL)
    }
}

impl Run<'_> {
    #[inline]
    pub(super) fn way_for(&mut self, network: &Network, frame: &Frame, sorted: &Sorted, flow: Flow) -> Way {
        let (entry, hop) = (flow.own().entry(), flow.own().hop());
        let (place, vlans) = (place(&frame.origin), sorted.headers.vlans);
        let waits = entry.action == ENTRY_WORKER
            && flow.is_released()
            && flow.is_settled()
            && self.state.options.bypass != BypassPath::Local;
        let way = if entry.place != place || entry.vlans != vlans || entry.mtu == 0 || waits {
            self.plan(network, flow, place, vlans)
        } else if hop.port == 0 {
            Way::Stack
        } else if hop.mac == [0; 6] {
            self.plan(network, flow, place, vlans)
        } else {
            Way::Direct { port: hop.port as u8 - 1, mac: Some(hop.mac), mtu: entry.mtu }
        };
        if network.is_plain(frame, sorted) { way } else { Way::Stack }
    }

    /// Plans both directions again, as far as it is known where they arrive.
    pub(super) fn replan(&mut self, network: &Network, slot: Slot) {
        let record = self.index.record(slot);
        for direction in Direction::BOTH {
            let entry = record.side(direction).entry();
            if entry.place != 0 {
                self.plan(
                    network,
                    Flow { record, found: Found { slot, direction } },
                    entry.place,
                    entry.vlans,
                );
            }
        }
    }

    /// Offloads a direction that waited only for the source rules.
    #[inline]
    pub(super) fn plan_after_mapping(&mut self, network: &Network, flow: Flow) {
        let FlowEntry { place, vlans, .. } = flow.own().entry();
        if place != 0 && flow.is_released() && flow.is_settled() {
            self.plan(network, flow, place, vlans);
        }
    }

    fn plan(&mut self, network: &Network, flow: Flow, place: u8, vlans: [u16; 2]) -> Way {
        let (record, bypass) = (flow.record, self.state.options.bypass);
        let (src, dst) = flow.routed_addresses();
        let mut way = network.way(place, vlans, src, dst);
        let mut leaves_worker = flow.is_released() && flow.is_settled() && bypass != BypassPath::Local;
        leaves_worker &= !network.follows_ftp(record);
        if leaves_worker && bypass == BypassPath::Kernel && way != Way::Stack {
            leaves_worker = self.kernel_can_take(network, flow, place);
            way = if leaves_worker { Way::Stack } else { way };
        }
        let (mut entry, mut hop) = (
            FlowEntry { action: ENTRY_WORKER, place, mtu: u16::MAX, vlans },
            FlowHop { mac: [0; 6], port: 0 },
        );
        match way {
            Way::Stack if leaves_worker => entry.action = ENTRY_KERNEL,
            Way::Stack => {}
            Way::Direct { port, mac, mtu } => {
                record.raise(FLOW_SKIPPED_STACK);
                (entry.mtu, hop) = (mtu, FlowHop { mac: mac.unwrap_or_default(), port: u16::from(port) + 1 });
                if leaves_worker && mac.is_some() && !flow.needs_mapping(network, port) {
                    entry.action = ENTRY_OFFLOAD;
                }
            }
        }
        flow.own().set_entry(entry, hop);
        if flow.is_released() {
            record.set_path(match entry.action.max(flow.other().entry().action) {
                ENTRY_OFFLOAD => Path::Offload,
                ENTRY_KERNEL => Path::Kernel,
                _ => Path::Local,
            });
        }
        way
    }

    /// Whether a flow that could go direct would survive in the host's stack.
    fn kernel_can_take(&mut self, network: &Network, flow: Flow, place: u8) -> bool {
        let record = flow.record;
        if network.host_filters && record.has(FLOW_SKIPPED_STACK) && !record.has(FLOW_INTRODUCED) {
            self.state.output.requests.push(Request::Introduce(flow.found.slot));
            return false;
        }
        let (src, dst) = flow.routed_addresses();
        network.routing.kernel_would_forward(network.port(place - 1).ifindex, src, dst)
    }
}
