//! The short ways through a worker, for plain packets whose flow needs no inspection and goes straight out.
//!
//! Neither changes anything unless it returns a fate, and the long way gives any packet the same one.

use super::exits::Exit;
use super::network::{Way, mac_at};
use super::{Fate, Flow, Frame, Network, Run};
use crate::flow::Slot;
use crate::flow::tcp::{State, Tracker};
use crate::model::layout::{ENTRY_LOCAL, FLOW_NAT_CLIENT, FLOW_NAT_SERVER};
use crate::model::{Direction, protocol};
use crate::wire::tcp::{ACK, FIN, RST, SYN};
use crate::wire::vlan::Tags;
use crate::wire::{ETHERNET_LEN, Headers, checksum, rewrite};

impl Network {
    /// The exit that is planned for the flow, if nothing about the packet or that exit needs more than new addresses.
    #[inline(always)]
    fn plain_exit(&self, frame: &Frame, headers: &Headers, flow: Flow) -> Option<&Exit> {
        let (entry, origin) = (flow.own().entry(), &frame.origin);
        let exit = self.exits.get(flow.own().hop().exit)?;
        let is_planned = entry.place == origin.port + 1
            && entry.vlans == [0; 2]
            && flow.record.generation.get() == self.generation
            && exit.is_routed()
            && exit.outlet.tags == Tags::NONE;
        let is_plain = origin.egress.is_none()
            && origin.fragmented.is_none()
            && headers.network == ETHERNET_LEN
            && !headers.has_ip_options()
            && headers.fragment.is_none()
            && matches!(headers.tuple.protocol, protocol::TCP | protocol::UDP)
            && headers.ip_len() <= entry.mtu.into()
            && headers.ttl(frame.bytes) > 1
            && self.standing(origin.port).mac == Some(mac_at(frame.bytes, 0));
        (is_planned && is_plain).then_some(exit)
    }
}

#[inline(always)]
fn count(frame: &Frame, flow: Flow) {
    flow.own().count_in_worker(frame.bytes.len());
    flow.record.refresh(frame.time);
}

#[inline(always)]
fn send(frame: &mut Frame, headers: &Headers, flow: Flow, exit: &Exit) -> Fate {
    if flow.record.has(FLOW_NAT_CLIENT | FLOW_NAT_SERVER) {
        rewrite::translate_both(frame.bytes, headers, flow.other().destination(), flow.other().source());
    }
    rewrite::route(frame.bytes, headers, exit.outlet.mac, flow.own().hop().mac);
    Fate::Transmit(exit.outlet.port)
}

impl Run<'_> {
    /// For a packet that the XDP program could have forwarded: only the window, the counters and the bytes are
    /// left to see to.
    #[inline(always)]
    pub(super) fn express(
        &self,
        network: &Network,
        frame: &mut Frame,
        headers: &Headers,
        likely: Slot,
    ) -> Option<Fate> {
        let flow = self.claim(self.index.confirm(likely, &headers.tuple, 0)?).ok()?;
        if flow.own().entry().action < ENTRY_LOCAL {
            return None;
        }
        let exit = network.plain_exit(frame, headers, flow)?;
        if !checksum::ip_is_valid(frame.bytes, headers) {
            return None;
        }
        match headers.tcp(frame.bytes) {
            Some(segment) => {
                let is_ordinary = segment.flags() & (SYN | ACK | FIN | RST) == ACK
                    && flow.record.tcp_state() == State::Established;
                (is_ordinary && flow.own().follow(flow.other(), &segment)).then_some(())?;
            }
            None if flow.record.is_expired(frame.time, &self.state.options.timeouts) => return None,
            None => {}
        }
        count(frame, flow);
        self.finish_checksum(frame, headers);
        Some(send(frame, headers, flow, exit))
    }

    /// For the first packet of a flow that the policy has accepted: only its source is left to decide.
    #[inline(always)]
    pub(super) fn express_first(
        &mut self,
        network: &Network,
        frame: &mut Frame,
        headers: &Headers,
        flow: Flow,
    ) -> Option<Fate> {
        let (record, hop) = (flow.record, flow.own().hop());
        let is_first = flow.is_released()
            && record.tcp_state() == State::None
            && flow.direction() == Direction::ToServer
            && !record.is_translated();
        if !is_first || hop.mac == [0; 6] || network.follows_ftp(record) {
            return None;
        }
        let exit = network.plain_exit(frame, headers, flow)?;
        let is_sound = self.finish_checksum(frame, headers);
        if let Some(segment) = headers.tcp(frame.bytes) {
            if segment.flags() & (SYN | ACK | FIN | RST) != SYN
                || !(is_sound || self.checksums_hold(frame, headers))
            {
                return None;
            }
            let mut tracker = Tracker::default();
            tracker.track(Direction::ToServer, &segment);
            record.set_tracker(&tracker);
        }
        count(frame, flow);
        if flow.needs_mapping(network, exit.outlet.port)
            && let Err(fate) = self.map_client(network, flow, [headers.tuple; 2], exit.ifindex, frame.time)
        {
            return Some(fate);
        }
        self.promote(
            network,
            flow,
            Way::Direct { exit: hop.exit, mac: Some(hop.mac), mtu: flow.own().entry().mtu },
        );
        network.clamp(frame, headers, record);
        Some(send(frame, headers, flow, exit))
    }
}
