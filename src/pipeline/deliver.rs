//! Translates an accepted packet and sends it on its way.
//!
//! A destination is translated when the packet arrives, before the host's stack could see it, and a source
//! when it leaves, after the stack has routed it.

use super::network::{Arrival, NOWHERE, Way};
use super::{Egress, Fate, Flow, Frame, Network, Origin, Outcome, Run, Sorted};
use crate::flow::Found;
use crate::model::layout::{EXIT_KEEPS_TAGS, FLOW_DENIED, FLOW_HOST_NAT, FLOW_TUNNEL, TICKET_RETURNS};
use crate::model::{Direction, DropReason, Timestamp, Tuple};
use crate::wire::rewrite::{self, End};
use crate::wire::vlan::Tags;
use crate::wire::{ETHERNET_LEN, Headers, checksum, tunnel};

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        network: &Network,
        frame: &mut Frame,
        headers: &Headers,
        flow: Flow,
        way: Way,
    ) -> Outcome<Fate> {
        let leaves_by = leaves_by(network, frame, way);
        if let Some((_, out)) = leaves_by.filter(|&(port, _)| flow.needs_mapping(network, port)) {
            self.map(network, frame, headers, flow, out)?;
            self.promote(network, flow, way);
        }
        network.clamp(frame, headers, flow.record);
        if flow.record.is_translated() {
            if let Some(to) = flow.record.new_destination(flow.direction()) {
                rewrite::translate(frame.bytes, headers, End::Destination, to);
            }
            if let Some(to) = leaves_by.and(flow.record.new_source(flow.direction())) {
                rewrite::translate(frame.bytes, headers, End::Source, to);
            }
        }
        let ticket = flow.found.ticket();
        if !network.follows_ftp(flow.record) {
            return self.send(network, frame, headers, way, ticket);
        }
        if leaves_by.is_none() && flow.record.new_source(flow.direction()).is_some() {
            return self.send(network, frame, headers, way, ticket | TICKET_RETURNS);
        }
        let fate = self.send(network, frame, headers, way, ticket)?;
        Ok(self.follow_ftp(network, frame, headers, flow, fate))
    }

    #[inline(always)]
    fn send(
        &mut self,
        network: &Network,
        frame: &mut Frame,
        headers: &Headers,
        way: Way,
        ticket: u32,
    ) -> Outcome<Fate> {
        let Way::Direct { exit, mac, mtu } = way else {
            return Ok(if frame.origin.egress.is_some() { Fate::Resume } else { Fate::Stack { ticket } });
        };
        let exit = network.exits.get(exit).expect("the way was planned on this network");
        if exit.is_routed() {
            rewrite::route(frame.bytes, headers, exit.outlet.mac, mac.unwrap_or_default());
        }
        // The kernel adds the tags to what it resolves.
        let (fate, tags) = match mac {
            Some(_) => (Fate::Transmit(exit.outlet.port), exit.outlet.tags),
            None => (Fate::Resolve(exit.ifindex), Tags::NONE),
        };
        if exit.flags & EXIT_KEEPS_TAGS == 0 && (tags != Tags::NONE || headers.vlans != [0; 2]) {
            let tags_end = ETHERNET_LEN + Tags::of(frame.bytes).bytes().1;
            frame.retag = tags.replace(frame.bytes, tags_end, !exit.is_routed());
        }
        if headers.ip_len() > mtu.into() {
            return Err(self.cut(frame, headers, mtu.into(), fate));
        }
        Ok(fate)
    }

    /// The way of a packet that has no flow of its own. An ICMP error follows the flow that it is about.
    #[cold]
    pub(super) fn pass_alone(
        &mut self,
        frame: &mut Frame,
        sorted: &Sorted,
        quoted: Option<&Headers>,
    ) -> Outcome<Fate> {
        let headers = &sorted.headers;
        let flow = quoted.map(|quoted| self.related_flow(quoted, sorted.zone)).transpose()?.flatten();
        // A sender can only be told about its own packets.
        let flow = flow.filter(|_| quoted.is_some_and(|quoted| headers.tuple.dst == quoted.tuple.src));
        let hosts_error = quoted.is_some() && frame.origin.egress.is_some_and(|egress| egress.ingress == 0);
        if let Some(network) = self.network.filter(|_| flow.is_none() && !hosts_error) {
            self.admit_alone(network, frame, sorted)?;
        }
        let is_sound =
            |quoted| self.checksums_hold(frame, headers) && checksum::ip_is_valid(frame.bytes, quoted);
        if flow.is_some_and(|flow| flow.record.is_translated()) && !quoted.is_some_and(is_sound) {
            return Err(DropReason::BadChecksum.into());
        }
        self.judge_alone(frame, sorted, flow)?;
        let Some(network) = self.network else { return Ok(Fate::Consumed) };

        let new_destination = flow.and_then(|flow| flow.record.new_destination(flow.direction()));
        let dst = new_destination.map_or(headers.tuple.dst, |(address, _)| address).to_ip(headers.tuple.ipv6);
        let way = match network.is_plain(frame, sorted) {
            true => network.way(&Arrival::of(frame, sorted), headers.tuple.src_ip(), dst),
            false => Way::Stack,
        };
        self.check_forwardable(network, frame, headers, way)?;
        if let Some((to, quoted)) = new_destination.zip(quoted) {
            rewrite::translate_error(frame.bytes, headers, quoted, End::Destination, to);
        }
        if let Some((_, out)) = leaves_by(network, frame, way).filter(|_| sorted.zone == 0) {
            translate_error_source(network, frame, headers, quoted, flow, out)?;
        }
        self.send(network, frame, headers, way, flow.map_or(0, |flow| flow.found.ticket()))
    }

    /// The way out of a packet that was judged when it arrived, and has since crossed the host's stack.
    /// Returns nothing if it needs a flow of its own.
    #[cold]
    pub(super) fn pass_judged(
        &mut self,
        network: &Network,
        frame: &mut Frame,
        sorted: &Sorted,
        egress: Egress,
    ) -> Outcome<Option<Fate>> {
        if sorted.zone != 0 {
            return Ok(Some(Fate::Resume));
        }
        let (headers, out) = (&sorted.headers, network.interface_at(&Arrival::of(frame, sorted)));
        // What the host has taken out of a tunnel still bears the tunnel's ticket.
        let is_own = |found: &Found| {
            let record = self.index.record(found.slot);
            let is_alike = tunnel::may_carry(&headers.tuple)
                || record.side(found.direction).source().0 == headers.tuple.src;
            !record.has(FLOW_TUNNEL) || network.holds(egress.ingress) && is_alike
        };
        let flow =
            self.index.redeem(egress.ticket).filter(is_own).map(|found| self.claim(found)).transpose()?;
        let goes_astray = || network.goes_astray(egress.ingress, out, &headers.tuple);
        if let Some(quoted) = headers.quoted(frame.bytes) {
            if flow.is_none() && goes_astray() {
                return Ok(None);
            }
            let flow = flow.filter(|flow| flow.own().source().0 == quoted.tuple.dst);
            translate_error_source(network, frame, headers, Some(&quoted), flow, out)?;
            return Ok(Some(Fate::Resume));
        }
        let is_unchanged = |flow: &Flow| flow.record.tuple(flow.direction()) == headers.tuple;
        // The host has stopped translating it, so it starts again under xskfw's own rules.
        let stale = flow.filter(|flow| flow.record.has(FLOW_HOST_NAT)).filter(is_unchanged);
        stale.inspect(|flow| self.end(flow.found.slot, frame.time));
        // The slot may have gone to another flow meanwhile, which must not vouch for this packet's source.
        let is_foreign = |flow: &Flow| {
            flow.own().source().0 != headers.tuple.src && network.must_hide(out, &headers.tuple)
        };
        let flow = flow.filter(|flow| flow.record.is_translated() || !is_foreign(flow));
        let flow = flow.filter(|_| stale.is_none());
        let is_new = flow.is_some_and(is_unanswered_and_untranslated);
        let Some(flow) = flow.filter(|&flow| self.recognise(flow, &headers.tuple, frame.time)) else {
            // The host's NAT has sent it where the policy has not seen it go.
            let is_diverted = is_new && network.rulebook.policy.is_some();
            let needs_flow = is_diverted || network.must_hide(out, &headers.tuple) || goes_astray();
            return Ok((sorted.wrapped || !needs_flow).then_some(Fate::Resume));
        };
        // The policy has seen only where the connection was going before the host's NAT.
        if flow.record.has(FLOW_HOST_NAT) && !flow.record.is_answered() {
            self.rule_again(network, flow.found.slot, frame.time);
            if flow.record.has(FLOW_DENIED) {
                return Err(DropReason::Policy.into());
            }
        }
        self.check_departure(network, frame, sorted, flow)?;
        if !sorted.wrapped && flow.needs_mapping(network, frame.origin.port) {
            self.map(network, frame, headers, flow, out)?;
        }
        if let Some(to) = flow.record.new_source(flow.direction()) {
            rewrite::translate(frame.bytes, headers, End::Source, to);
            if network.follows_ftp(flow.record) {
                return Ok(Some(self.follow_ftp(network, frame, headers, flow, Fate::Resume)));
            }
        }
        Ok(Some(Fate::Resume))
    }

    /// Whether a packet that leaves the stack with `tuple` is of this flow. If the host's own NAT changed the
    /// flow's first packets, the answers are expected accordingly, so that both directions stay one flow.
    fn recognise(&mut self, flow: Flow, tuple: &Tuple, now: Timestamp) -> bool {
        let record = flow.record;
        let answer = record.tuple(flow.direction().reverse());
        if (answer.protocol, answer.ipv6, record.zone.get()) != (tuple.protocol, tuple.ipv6, 0) {
            return false;
        }
        let expected_source = match record.new_source(flow.direction()) {
            Some(_) => flow.own().source(),
            None => flow.other().destination(),
        };
        if (tuple.src, tuple.src_port) == expected_source
            && (tuple.dst, tuple.dst_port) == flow.other().source()
        {
            return true;
        }
        let linked = is_unanswered_and_untranslated(flow)
            && self.expect_answers(flow.found.slot, &tuple.reverse(), now).is_ok();
        if linked {
            record.raise(FLOW_HOST_NAT);
        }
        linked
    }
}

fn is_unanswered_and_untranslated(flow: Flow) -> bool {
    flow.direction() == Direction::ToServer && !flow.record.is_translated() && !flow.record.is_answered()
}

/// The port and the interface that the packet is about to leave by, unless the stack has yet to choose them.
#[inline(always)]
fn leaves_by(network: &Network, frame: &Frame, way: Way) -> Option<(u8, u32)> {
    let Origin { port, egress, .. } = frame.origin;
    match way {
        Way::Direct { exit, .. } => network.exits.get(exit).map(|exit| (exit.outlet.port, exit.ifindex)),
        Way::Stack => {
            egress.map(|_| (port, network.topology.entrance(port, Tags::of(frame.bytes)).unwrap_or(NOWHERE)))
        }
    }
}

fn translate_error_source(
    network: &Network,
    frame: &mut Frame,
    headers: &Headers,
    quoted: Option<&Headers>,
    flow: Option<Flow>,
    out: u32,
) -> Outcome<()> {
    match flow
        .zip(quoted)
        .map(|(flow, quoted)| (flow.record.new_source(flow.direction()), flow.direction(), quoted))
    {
        Some((Some(to), _, quoted)) => {
            rewrite::translate_error(frame.bytes, headers, quoted, End::Source, to)
        }
        Some((None, Direction::ToClient, _)) => {}
        _ if network.must_hide(out, &headers.tuple) => {
            return Err(DropReason::NatUntranslatable.into());
        }
        _ => {}
    }
    Ok(())
}
