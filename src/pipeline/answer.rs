//! What the firewall says about a packet that it does not deliver: ICMP errors and resets.

use super::network::Way;
use super::{Fate, Flow, Frame, Made, Network, Origin, Outcome, Run, Sorted};
use crate::detect::Reject;
use crate::model::{Address, DropReason, Timestamp, protocol};
use crate::wire::Headers;
use crate::wire::build::{self, IcmpError};
use crate::wire::vlan::Tags;

/// How many answers a worker sends in a second, as Linux limits its own ICMP errors.
const ANSWERS_PER_SECOND: u32 = 1000;

#[derive(Default)]
pub(super) struct Budget {
    second: u64,
    spent: u32,
}

impl Budget {
    fn spend(&mut self, now: Timestamp) -> bool {
        if now.secs() != self.second {
            *self = Self { second: now.secs(), spent: 0 };
        }
        self.spent = self.spent.saturating_add(1);
        self.spent <= ANSWERS_PER_SECOND
    }
}

impl Run<'_> {
    /// Refuses what a router cannot send on.
    #[inline(always)]
    pub(super) fn check_forwardable(
        &mut self,
        network: &Network,
        frame: &Frame,
        headers: &Headers,
        way: Way,
    ) -> Outcome<()> {
        let Way::Direct { mtu, exit, .. } = way else { return Ok(()) };
        let len = frame.origin.fragmented.map_or(headers.ip_len(), |fragmented| fragmented.size.into());
        if headers.ttl(frame.bytes) > 1 && len <= mtu.into() {
            return Ok(());
        }
        if !network.exits.get(exit).is_some_and(|exit| exit.is_routed()) {
            return if len > mtu.into() { Err(DropReason::TooBig.into()) } else { Ok(()) };
        }
        let (error, reason) = if headers.ttl(frame.bytes) <= 1 {
            (IcmpError::TimeExceeded, DropReason::TtlExpired)
        } else if len > mtu.into() && headers.forbids_fragmenting(frame.bytes) {
            (IcmpError::TooBig { mtu }, DropReason::TooBig)
        } else {
            return Ok(());
        };
        self.send_error(network, frame, headers, error);
        Err(reason.into())
    }

    #[cold]
    fn send_error(&mut self, network: &Network, frame: &Frame, headers: &Headers, error: IcmpError) {
        let sender = headers.tuple.src_ip();
        // The port may have only a link-local address; the host would then use another's.
        let entrance = network.topology.entrance(frame.origin.port, Tags::of(frame.bytes));
        let mut interfaces =
            entrance.into_iter().chain(network.topology.covered().map(|(ifindex, _)| ifindex));
        let own = interfaces.find_map(|ifindex| network.routing.source_address(ifindex, sender));
        // The stack ignores an error that claims to come from the host itself.
        let from = own.filter(|_| frame.origin.egress.is_none()).map_or(headers.tuple.dst, Address::from);
        if self.state.error_budget.spend(frame.time) {
            self.answer(frame, build::icmp_error(frame.bytes, headers, from, error));
        }
    }

    /// Sends a frame back where `frame` came from.
    fn answer(&mut self, frame: &Frame, bytes: Option<Vec<u8>>) {
        let Origin { port, egress, .. } = frame.origin;
        let fate = if egress.is_some() { Fate::Stack { ticket: 0 } } else { Fate::Transmit(port) };
        let origin = Origin { port, ..Origin::default() };
        self.state.output.frames.extend(bytes.map(|bytes| Made { bytes, origin, fate }));
    }

    #[cold]
    pub(super) fn reject(
        &mut self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        flow: Option<Flow>,
        whom: Reject,
    ) {
        let headers = &sorted.headers;
        if headers.tuple.protocol != protocol::TCP {
            if whom != Reject::Destination {
                self.send_error(network, frame, headers, IcmpError::Prohibited);
            }
            return;
        }
        if whom != Reject::Destination {
            self.answer(frame, build::reset(frame.bytes, headers, true));
        }
        if whom != Reject::Source
            && let Some(flow) = flow
            && let Some(mut bytes) = build::reset(frame.bytes, headers, false)
            && let Ok(headers) = Headers::decode(&bytes)
        {
            let origin = Origin { fragmented: None, ..frame.origin };
            let way = self.way_for(network, frame, sorted, flow);
            let mut reset = Frame::new(&mut bytes, origin, frame.time);
            if let Ok(fate) = self.deliver(network, &mut reset, &headers, flow, way) {
                reset.retag.inspect(|retag| retag.apply(&mut bytes));
                self.state.output.frames.push(Made { bytes, origin, fate });
            }
        }
    }
}
