//! Chooses the way of each direction of a flow, and writes it into the entry that the BPF programs follow.

use std::net::IpAddr;

use super::network::{Arrival, Way, mac_at, place};
use super::{Flow, Frame, Network, Request, Run, Sorted};
use crate::config::BypassPath;
use crate::flow::tcp::{Peer, State};
use crate::flow::{Found, Slot};
use crate::model::layout::*;
use crate::model::{Direction, Path, Tuple, protocol};
use crate::route::Switching;

impl Network {
    /// Whether the frame itself allows what its addresses do.
    #[inline(always)]
    pub(super) fn is_plain(&self, frame: &Frame, sorted: &Sorted) -> bool {
        sorted.zone != 0
            || (!sorted.wrapped
                && self.topology.is_ours(frame.origin.port, mac_at(frame.bytes, 0))
                && !sorted.headers.has_per_hop_options(frame.bytes))
    }
}

impl Flow<'_> {
    /// With the addresses that routing goes by.
    #[inline(always)]
    fn routed_tuple(&self) -> Tuple {
        let tuple = self.record.tuple(self.direction());
        let dst = self.record.new_destination(self.direction()).map_or(tuple.dst, |(address, _)| address);
        Tuple { dst, ..tuple }
    }

    pub(super) fn routed_addresses(&self) -> (IpAddr, IpAddr) {
        let tuple = self.routed_tuple();
        (tuple.src_ip(), tuple.dst_ip())
    }

    #[inline]
    pub(super) fn arrival(&self) -> Arrival {
        Arrival::recorded(self.record, self.direction())
    }

    /// Whether the BPF programs can follow this direction's packets.
    #[inline(always)]
    fn is_settled(&self) -> bool {
        let open = matches!(self.record.tcp_state(), State::Established | State::HalfClosed);
        self.record.protocol.get() != protocol::TCP || (open && self.own().tcp_flags.get() & Peer::SEEN != 0)
    }

    #[inline(always)]
    pub(super) fn is_released(&self) -> bool {
        !matches!(self.record.path(), Path::Inspect | Path::Drop) && !self.record.has(FLOW_TUNNEL)
    }
}

impl Run<'_> {
    #[inline(always)]
    pub(super) fn way_for(&mut self, network: &Network, frame: &Frame, sorted: &Sorted, flow: Flow) -> Way {
        let (entry, hop) = (flow.own().entry(), flow.own().hop());
        let is_planned =
            entry.place == place(&frame.origin) && entry.vlans == sorted.tags.0 && entry.mtu != 0;
        let way = match hop.exit {
            _ if sorted.zone != 0 => return self.switched_way(network, frame, sorted, flow, is_planned),
            0 if is_planned => Way::Stack,
            exit if is_planned && hop.mac != [0; 6] => {
                Way::Direct { exit, mac: Some(hop.mac), mtu: entry.mtu }
            }
            _ => self.plan(network, flow, &Arrival::of(frame, sorted)),
        };
        let way = if entry.action == ENTRY_WORKER { self.promote(network, flow, way) } else { way };
        if network.is_plain(frame, sorted) { way } else { Way::Stack }
    }

    fn switched_way(
        &mut self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        flow: Flow,
        is_planned: bool,
    ) -> Way {
        let (entry, hop, at) = (flow.own().entry(), flow.own().hop(), Arrival::of(frame, sorted));
        let on_wire = matches!(network.standing(frame.origin.port).switching, Switching::Wire(_));
        if !is_planned && network.must_learn(frame, &at) {
            flow.own().expect_from(at.place, at.tags.0, at.mac);
            return Way::Stack;
        }
        let way = match hop.exit {
            _ if !is_planned || !(on_wire || hop.mac == at.mac) => return self.plan(network, flow, &at),
            0 => Way::Stack,
            exit => Way::Direct { exit, mac: Some(hop.mac), mtu: entry.mtu },
        };
        if entry.action == ENTRY_WORKER { self.promote(network, flow, way) } else { way }
    }

    /// Tells XDP whether the packets that follow this one, which has `hash`, will all need a worker too.
    #[inline(always)]
    pub(super) fn foretell(&self, hash: u64, flow: Flow) {
        match flow.record.path() {
            Path::Inspect => self.index.detain(hash),
            Path::Local if self.state.options.bypass == BypassPath::Local => self.index.detain(hash),
            _ => self.index.release(hash),
        }
    }

    /// Plans both directions again, as far as it is known where they arrive.
    pub(super) fn replan(&mut self, network: &Network, slot: Slot) {
        let record = self.index.record(slot);
        for flow in Direction::BOTH.map(|direction| Flow { record, found: Found { slot, direction } }) {
            if flow.own().entry().place != 0 {
                self.plan(network, flow, &flow.arrival());
            }
        }
    }

    fn plan(&mut self, network: &Network, flow: Flow, at: &Arrival) -> Way {
        let tuple = flow.routed_tuple();
        let way = match self.routed_passage(network, at, &tuple) {
            Some((_, way)) => way,
            None => network.way(at, tuple.src_ip(), tuple.dst_ip()),
        };
        self.enter(network, flow, at, way)
    }

    /// Takes a direction whose way is planned out of the worker, if it is ready for that by now.
    #[inline(always)]
    pub(super) fn promote(&mut self, network: &Network, flow: Flow, way: Way) -> Way {
        if flow.is_released() && flow.is_settled() { self.enter_again(network, flow, way) } else { way }
    }

    fn enter_again(&mut self, network: &Network, flow: Flow, way: Way) -> Way {
        self.enter(network, flow, &flow.arrival(), way)
    }

    #[inline(always)]
    pub(super) fn enter(&mut self, network: &Network, flow: Flow, at: &Arrival, mut way: Way) -> Way {
        let record = flow.record;
        let bypass =
            if self.index.overflows(flow.found.slot) { BypassPath::Local } else { self.state.options.bypass };
        if record.has(FLOW_HOST_NAT) {
            way = Way::Stack;
        }
        let mut leaves_worker = flow.is_released() && flow.is_settled();
        leaves_worker &= !network.follows_ftp(record);
        if leaves_worker && bypass == BypassPath::Kernel && way != Way::Stack && !network.rulebook.wire {
            leaves_worker = self.kernel_can_take(network, flow, at);
            way = if leaves_worker { Way::Stack } else { way };
        }
        let mut entry = FlowEntry { action: ENTRY_WORKER, place: at.place, mtu: u16::MAX, vlans: at.tags.0 };
        let unless_local = |action| if bypass == BypassPath::Local { ENTRY_LOCAL } else { action };
        let mut hop = FlowHop { mac: at.mac, exit: 0 };
        match way {
            Way::Stack if leaves_worker => entry.action = unless_local(ENTRY_KERNEL),
            Way::Stack => {}
            Way::Direct { exit, mac, mtu } => {
                record.raise(FLOW_SKIPPED_STACK);
                (entry.mtu, hop) = (mtu, FlowHop { mac: mac.unwrap_or_default(), exit });
                let is_mapped = || {
                    network.exits.get(exit).is_some_and(|exit| !flow.needs_mapping(network, exit.outlet.port))
                };
                if leaves_worker && mac.is_some() && is_mapped() {
                    entry.action = unless_local(ENTRY_OFFLOAD);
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
        if entry.action != ENTRY_WORKER || record.path() == Path::Drop {
            self.index.hashes(record).for_each(|hash| self.foretell(hash, flow));
        }
        way
    }

    /// Whether a flow that could go direct would survive in the host's stack.
    fn kernel_can_take(&mut self, network: &Network, flow: Flow, at: &Arrival) -> bool {
        let record = flow.record;
        if network.host_filters && record.has(FLOW_SKIPPED_STACK) && !record.has(FLOW_INTRODUCED) {
            self.state.output.requests.push(Request::Introduce(flow.found.slot));
            return false;
        }
        let (src, dst) = flow.routed_addresses();
        at.zone != 0 || network.routing.kernel_would_forward(network.interface_at(at), src, dst)
    }
}
