//! Gives a flow the addresses that the NAT rules say, and takes them back.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::network::Arrival;
use super::passage::spread;
use super::{Flow, Frame, Network, Outcome, Run};
use crate::classify::{Crossing, Interface, address_number, number_address};
use crate::config::Action;
use crate::flow::{Found, Refusal, Slot};
use crate::model::layout::*;
use crate::model::{Address, Direction, DropReason, Timestamp, Tuple};
use crate::nat::{Binding, End, Kind, NONE_BUSY, Outlook, Plan, Source};
use crate::wire::tcp::SYN;
use crate::wire::{Headers, icmp, rewrite};

/// How many ports a new flow tries, should flows that have just closed still have their tuples.
const ATTEMPTS: usize = 8;

/// The inside end that a new connection is sent to instead.
#[derive(Clone, Copy)]
pub(super) struct Diversion {
    to: (IpAddr, u16),
    pub action: Option<Action>,
    /// The connection is addressed to a source mapping, not to a forward.
    to_mapping: bool,
    /// It comes from inside, and must seem to have left by this interface.
    turns_at: Option<u32>,
}

impl Diversion {
    /// To the end that a connection was announced for, unless it is addressed to that already.
    pub fn announced(tuple: &Tuple, inside: SocketAddr) -> Option<Self> {
        let (to, action) = ((inside.ip(), inside.port()), Some(Action::Inspect));
        (inside.ip() != tuple.dst_ip()).then_some(Self { to, action, to_mapping: false, turns_at: None })
    }

    pub fn applied_to(&self, tuple: Tuple) -> Tuple {
        Tuple { dst: self.to.0.into(), dst_port: self.to.1, ..tuple }
    }
}

/// The outside end that each of some subscribers will most likely be given next.
pub(super) struct NextAnswers(Box<[(Address, Outlook); 1 << Self::BITS]>);

impl Default for NextAnswers {
    fn default() -> Self {
        Self(vec![Default::default(); 1 << Self::BITS].try_into().expect("it has that length"))
    }
}

impl NextAnswers {
    const BITS: u32 = 12;

    #[inline(always)]
    fn of(&mut self, inside: Address) -> &mut (Address, Outlook) {
        &mut self.0[spread(u128::from_ne_bytes(inside.0), Self::BITS)]
    }
}

/// A flow's use of the mapping of its client, or of its server.
#[inline(always)]
fn binding(record: &FlowRecord, flag: u16) -> Binding {
    binding_of([record.tuple(Direction::ToServer), record.tuple(Direction::ToClient)], flag)
}

#[inline(always)]
fn binding_of([asking, answer]: [Tuple; 2], flag: u16) -> Binding {
    let (own, other) = if flag == FLOW_HOLDS_CLIENT { (asking, answer) } else { (answer, asking) };
    Binding {
        kind: Kind::of(&own),
        inside: (own.src.number(own.ipv6), own.src_port),
        outside: (other.dst.number(own.ipv6), other.dst_port),
        peer: (flag == FLOW_HOLDS_CLIENT).then_some(own.dst.number(own.ipv6)),
    }
}

impl Network {
    /// False if [`Self::divert`] would leave the connection alone.
    #[inline(always)]
    pub(super) fn may_divert(&self, crossing @ Crossing { to, tuple, .. }: &Crossing) -> bool {
        let rules = &self.rulebook.nat;
        *to == Interface::HOST || rules.is_pooled(tuple.dst.number(tuple.ipv6)) || rules.may_forward(crossing)
    }

    /// Where a connection that arrives is sent instead, if anywhere.
    pub(super) fn divert(&self, crossing: &Crossing) -> Outcome<Option<Diversion>> {
        let (rules, tuple) = (&self.rulebook.nat, &crossing.tuple);
        let (src, dst) = (tuple.src_ip(), tuple.dst_ip());
        let holder = || self.routing.holder_of(dst);
        if let Some(forward) = rules.destination(crossing, || Some(self.interface(holder()?))) {
            // A server on the client's own link would answer it directly.
            let exit =
                self.routing.exit(src, forward.address).filter(|_| !self.routing.is_local(forward.address));
            let turns_at = exit.filter(|&exit| self.interface(exit) == crossing.from);
            let (to, action) = ((forward.address, forward.port), forward.action);
            return Ok(Some(Diversion { to, action, to_mapping: false, turns_at }));
        }
        let pooled = rules.is_pooled(address_number(dst));
        if !pooled && (crossing.to != Interface::HOST || !rules.translates_sources()) {
            return Ok(None);
        }
        // A query's identifier belongs to the one who asks.
        let kind = Kind::of(tuple).filter(|&kind| kind != Kind::Icmp);
        let Some(mapping) = kind.and_then(|kind| self.mappings.inbound(kind, (dst, tuple.dst_port), src))
        else {
            return if crossing.to == Interface::HOST {
                Ok(None)
            } else {
                Err(DropReason::NatNoMapping.into())
            };
        };
        let diversion = Diversion { to: mapping.inside, action: None, to_mapping: true, turns_at: None };
        if !rules.hides_behind(crossing.from).0 {
            let turns_at = self.outside_for(crossing, holder()).ok_or(DropReason::NatFiltered)?;
            return Ok(Some(Diversion { turns_at: Some(turns_at), ..diversion }));
        }
        if !mapping.admitted {
            return Err(DropReason::NatFiltered.into());
        }
        Ok(Some(Diversion { action: Some(Action::Inspect), ..diversion }))
    }

    /// An interface behind which the connection's source would be hidden, `preferred` if that is one.
    fn outside_for(&self, crossing: &Crossing, preferred: Option<u32>) -> Option<u32> {
        let mut others: Vec<_> = self.routing.links.keys().copied().collect();
        others.sort_unstable();
        let hides = |&ifindex: &u32| self.hides(&Crossing { to: self.interface(ifindex), ..*crossing });
        preferred.into_iter().chain(others).find(hides)
    }

    #[inline(always)]
    fn source(&self, crossing: &Crossing) -> Source<'_> {
        match self.rulebook.nat.source(crossing).0 {
            Source::Shared(_) if self.routing.receives(crossing.tuple.src, crossing.tuple.ipv6) => {
                Source::Kept
            }
            source => source,
        }
    }

    fn hides(&self, crossing: &Crossing) -> bool {
        !matches!(self.source(crossing), Source::Kept)
    }

    /// Whether the packet must not leave by this interface with the source that it has.
    pub(super) fn must_hide(&self, out: u32, tuple: &Tuple) -> bool {
        self.hides(&leaving(self.interface(out), *tuple))
    }

    /// The action that a NAT rule gave an open flow.
    pub(super) fn admission_of(&self, record: &FlowRecord) -> Option<Action> {
        if !record.has(FLOW_NAT_SERVER) {
            return None;
        }
        match self.forward_of(record) {
            Some(forward) => forward.action,
            None => (!record.has(FLOW_NAT_CLIENT)).then_some(Action::Inspect),
        }
    }

    pub fn forward_of(&self, record: &FlowRecord) -> Option<crate::nat::Forward> {
        self.forward_from(self.interface(record.ingress.get()), record.tuple(Direction::ToServer))
    }

    fn forward_from(&self, from: Interface, tuple: Tuple) -> Option<crate::nat::Forward> {
        let crossing = Crossing { from, ..leaving(Interface::UNKNOWN, tuple) };
        self.rulebook
            .nat
            .destination(&crossing, || Some(self.interface(self.routing.holder_of(tuple.dst_ip())?)))
    }

    fn forwards_to(&self, inside: End, from: Interface, tuple: Tuple) -> bool {
        self.forward_from(from, tuple)
            .is_some_and(|forward| (address_number(forward.address), forward.port) == inside)
    }

    /// The outside end at which the sender of `answer` would call the flow's client, if a forward leads there.
    /// Both could not have a flow of their own, since the inside tuples would be the same.
    #[cold]
    fn forwarded_end(&self, plan: &Plan, wanted: &Binding, answer: &Tuple, out: u32) -> Option<End> {
        let address = if plan.masquerades() { wanted.outside.0 } else { plan.sole_address()? };
        let leads_back = |&dst_port: &u16| {
            let call = Tuple { dst: Address::numbered(address), dst_port, ..*answer };
            self.forwards_to(wanted.inside, self.interface(out), call)
        };
        let may_borrow = wanted.kind == Some(Kind::Udp) && !plan.keeps_account();
        let port =
            self.rulebook.nat.outside_ports(wanted.inside).take_while(|_| may_borrow).find(leads_back)?;
        Some((address, port))
    }

    /// Whether the rules and the host's addresses would still give the flow the translation that it has.
    pub(super) fn upholds_translation(&self, record: &FlowRecord) -> bool {
        if !record.has(FLOW_NAT_CLIENT | FLOW_NAT_SERVER) || record.is_closing() {
            return true;
        }
        let is_ours =
            |address| self.routing.is_local(number_address(address)) || self.rulebook.nat.is_pooled(address);
        let server = binding(record, FLOW_HOLDS_SERVER);
        let forwards =
            |forward: crate::nat::Forward| (address_number(forward.address), forward.port) == server.inside;
        let server_holds = match (record.has(FLOW_NAT_SERVER), record.has(FLOW_HOLDS_SERVER)) {
            (false, _) => true,
            (true, true) => is_ours(server.outside.0) && self.rulebook.nat.translates_sources(),
            (true, false) => self.forward_of(record).is_some_and(forwards),
        };
        if !server_holds || !record.has(FLOW_NAT_CLIENT) {
            return server_holds;
        }
        let (outside, crossing) = (binding(record, FLOW_HOLDS_CLIENT).outside.0, self.crossing_of(record));
        if !record.has(FLOW_HOLDS_CLIENT | FLOW_NAT_SERVER) && !self.rulebook.nat.is_static(outside) {
            let holder = self.routing.holder_of(number_address(outside));
            let out = holder.map_or(crossing.to, |holder| self.interface(holder));
            let inside = binding(record, FLOW_HOLDS_CLIENT).inside;
            if !is_ours(outside) || !self.forwards_to(inside, out, record.tuple(Direction::ToClient)) {
                return false;
            }
        }
        let is_spread = record.side(Direction::ToServer).hop().exit == 0
            && self.routing.is_multipath(crossing.tuple.dst_ip());
        let kernel_chooses = self.host_reroutes() || is_spread;
        if record.has(FLOW_NAT_SERVER) || crossing.to == Interface::UNKNOWN || kernel_chooses {
            return is_ours(outside) || !record.has(FLOW_HOLDS_CLIENT);
        }
        match self.source(&crossing) {
            Source::Kept => false,
            Source::Fixed(address) => address == outside,
            Source::Shared(plan) if plan.masquerades() => self
                .routing
                .holder_of(number_address(outside))
                .is_some_and(|holder| self.interface(holder) == crossing.to),
            Source::Shared(plan) => plan.position(outside).is_some(),
        }
    }

    /// Enters the mappings of a flow that an earlier process left. Returns whether they could all be.
    pub(super) fn restore(&self, record: &FlowRecord, now: Timestamp) -> bool {
        let mut restored = true;
        for flag in [FLOW_HOLDS_CLIENT, FLOW_HOLDS_SERVER].into_iter().filter(|&flag| record.has(flag)) {
            let binding = binding(record, flag);
            if !self.mappings.hold(&self.plan_of(binding.outside.0), &binding, now) {
                record.lower(flag);
                restored = false;
            }
        }
        restored
    }

    fn plan_of(&self, outside: u128) -> Arc<Plan> {
        let plans = || self.rulebook.nat.plans();
        let pool = plans().find(|plan| plan.position(outside).is_some());
        pool.or_else(|| plans().find(|plan| plan.masquerades())).cloned().unwrap_or_default()
    }

    #[inline]
    pub(super) fn release_mappings(&self, record: &FlowRecord, now: Timestamp) {
        for flag in [FLOW_HOLDS_CLIENT, FLOW_HOLDS_SERVER].into_iter().filter(|&flag| record.has(flag)) {
            record.lower(flag);
            self.mappings.release(&binding(record, flag), now);
        }
    }

    /// Lowers the segment size in a SYN to what both of the flow's interfaces allow.
    #[inline(always)]
    pub(super) fn clamp(&self, frame: &mut Frame, headers: &Headers, record: &FlowRecord) {
        if self.rulebook.nat.clamps_segments()
            && headers.tcp(frame.bytes).is_some_and(|segment| segment.has(SYN))
        {
            self.clamp_syn(frame, headers, record);
        }
    }

    #[cold]
    fn clamp_syn(&self, frame: &mut Frame, headers: &Headers, record: &FlowRecord) {
        let (tuple, at) = (record.inside_tuple(record.opener()), Arrival::recorded(record, record.opener()));
        let exit = self.exit(record.ingress.get(), &at, tuple.src_ip(), tuple.dst_ip());
        let limit = |ifindex| {
            let fitting = || self.routing.link(ifindex)?.mtu.checked_sub(if tuple.ipv6 { 60 } else { 40 });
            self.rulebook.nat.clamp(self.interface(ifindex))?.or_else(|| fitting()?.try_into().ok())
        };
        if let Some(most) = [record.ingress.get(), exit].into_iter().filter_map(limit).min() {
            rewrite::clamp_mss(frame.bytes, headers, most);
        }
    }
}

/// What the source rules look at.
#[inline]
fn leaving(to: Interface, tuple: Tuple) -> Crossing {
    Crossing { from: Interface::UNKNOWN, to, vlan: 0, tuple, icmp_type: None }
}

impl Flow<'_> {
    /// Whether the source rules have yet to be asked before this direction leaves by `port`.
    #[inline(always)]
    pub(super) fn needs_mapping(&self, network: &Network, port: u8) -> bool {
        network.port(port).hides
            && self.record.new_source(self.direction()).is_none()
            && !self.record.has(FLOW_EXEMPT)
            && self.record.zone.get() == 0
            && self.other().destination() == self.own().source()
            && (self.direction() == Direction::ToServer || self.other().packets() == 0)
    }
}

impl Run<'_> {
    /// Starts loading what a new connection's mapping will most likely touch.
    #[inline(always)]
    pub(super) fn foresee_answers(&mut self, tuple: &Tuple) {
        let (src, next) = *self.state.next_answers.of(tuple.src);
        if next.port != 0 {
            self.index
                .prefetch_bucket(self.index.hasher.hash(&Tuple { src, src_port: next.port, ..*tuple }, 0));
            next.prefetch(tuple.src_port);
        }
    }

    /// Sends a flow that was just opened to its inside server.
    pub(super) fn redirect(
        &mut self,
        network: &Network,
        flow: Flow,
        diversion: Diversion,
        now: Timestamp,
    ) -> Outcome<()> {
        let (record, slot) = (flow.record, flow.found.slot);
        if flow.direction() == Direction::ToClient {
            return Err(DropReason::NatUntranslatable.into());
        }
        let inside = diversion.applied_to(record.tuple(Direction::ToServer));
        match diversion.turns_at {
            None => self.expect_answers(slot, &inside.reverse(), now).map_err(|_| DropReason::NatNoPort)?,
            Some(ifindex) => {
                let as_sent = leaving(Interface::UNKNOWN, record.tuple(Direction::ToServer));
                let outside =
                    network.outside_for(&as_sent, network.routing.holder_of(as_sent.tuple.dst_ip()));
                let unnamed = Arc::default();
                let source = outside.map_or(Source::Shared(&unnamed), |outside| {
                    network.source(&Crossing { to: network.interface(outside), ..as_sent })
                });
                self.hide(
                    network,
                    flow,
                    [as_sent.tuple, inside.reverse()],
                    source,
                    outside.unwrap_or(ifindex),
                    now,
                )?;
            }
        }
        record.raise(FLOW_NAT_SERVER);
        if diversion.to_mapping {
            let binding = binding(record, FLOW_HOLDS_SERVER);
            if !network.mappings.hold(&network.plan_of(binding.outside.0), &binding, now) {
                return Err(DropReason::NatNoMapping.into());
            }
            record.raise(FLOW_HOLDS_SERVER);
        }
        Ok(())
    }

    /// Asks the source rules about a flow that is about to leave by `out` for the first time. If they
    /// refuse it, it ends.
    pub(super) fn map(
        &mut self,
        network: &Network,
        frame: &Frame,
        headers: &Headers,
        flow: Flow,
        out: u32,
    ) -> Outcome<()> {
        let inside = flow.record.inside_tuple(flow.direction());
        let asks = |(kind, _)| icmp::query(kind, headers.tuple.ipv6).is_some_and(|(_, request)| request);
        let may_hide = flow.direction() == Direction::ToServer && headers.icmp(frame.bytes).is_none_or(asks);
        if may_hide {
            return self.map_client(
                network,
                flow,
                [flow.record.tuple(Direction::ToServer), inside],
                out,
                frame.time,
            );
        }
        if network.must_hide(out, &inside) {
            self.abandon(flow.found.slot, frame.time);
            return Err(DropReason::NatUntranslatable.into());
        }
        if flow.direction() == Direction::ToServer {
            flow.record.raise(FLOW_EXEMPT);
        }
        Ok(())
    }

    /// The same where the packet is one that can be hidden. It arrived as `asking`, and is now as `inside`.
    #[inline(always)]
    pub(super) fn map_client(
        &mut self,
        network: &Network,
        flow: Flow,
        [asking, inside]: [Tuple; 2],
        out: u32,
        now: Timestamp,
    ) -> Outcome<()> {
        let source = network.source(&leaving(network.interface(out), inside));
        if let Source::Kept = source {
            flow.record.raise(FLOW_EXEMPT);
        } else if let Err(fate) = self.hide(network, flow, [asking, inside.reverse()], source, out, now) {
            self.abandon(flow.found.slot, now);
            return Err(fate);
        }
        Ok(())
    }

    /// Has the server answer to an outside address and port, where `answer` has the client's own.
    #[inline(always)]
    fn hide(
        &mut self,
        network: &Network,
        flow: Flow,
        [asking, answer]: [Tuple; 2],
        source: Source,
        out: u32,
        now: Timestamp,
    ) -> Outcome<()> {
        let (record, slot) = (flow.record, flow.found.slot);
        let answering =
            |(address, dst_port): End| Tuple { dst: Address::numbered(address), dst_port, ..answer };
        let plan = match source {
            Source::Kept => return Err(DropReason::NatUntranslatable.into()),
            Source::Fixed(address) => {
                self.expect_answers(slot, &answering((address, answer.dst_port)), now)
                    .map_err(|_| DropReason::NatNoPort)?;
                record.raise(FLOW_NAT_CLIENT);
                return Ok(());
            }
            Source::Shared(plan) => plan,
        };
        let mut wanted = binding_of([asking, answer], FLOW_HOLDS_CLIENT);
        if plan.masquerades() {
            let own = network.routing.source_address(out, answer.src_ip());
            wanted.outside.0 = address_number(own.ok_or(DropReason::NatNoAddress)?);
        }
        if network.rulebook.nat.is_server(wanted.inside.0)
            && let Some(outside) = network.forwarded_end(plan, &wanted, &answer, out)
            && self.expect_answers(slot, &answering(outside), now).is_ok()
        {
            record.raise(FLOW_NAT_CLIENT);
            return Ok(());
        }
        let busy = |address| match network.routing.receives(Address::numbered(address), answer.ipv6) {
            true => network.busy_ports.of(wanted.kind),
            false => &NONE_BUSY,
        };
        for _ in 0..ATTEMPTS {
            let (address, outlook) = self.state.next_answers.of(answer.dst);
            let outside = network.mappings.acquire(plan, &wanted, busy, outlook, now)?;
            *address = Address::numbered(outside.0);
            if self.expect_answers(slot, &answering(outside), now).is_ok() {
                record.raise(FLOW_NAT_CLIENT | FLOW_HOLDS_CLIENT);
                return Ok(());
            }
            network.mappings.release(&Binding { outside, ..wanted }, now);
        }
        Err(DropReason::NatNoPort.into())
    }

    #[inline(always)]
    pub(super) fn expect_answers(
        &mut self,
        slot: Slot,
        answer: &Tuple,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match self.index.expect_answers(slot, answer) {
            Err(Refusal::Taken(found)) if found.slot != slot => self.take_over(slot, answer, found, now),
            outcome => outcome,
        }
    }

    /// A flow that is over, or was never let in, gives up its tuple to a new one.
    #[cold]
    fn take_over(
        &mut self,
        slot: Slot,
        answer: &Tuple,
        refusal: Found,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let other = self.index.record(refusal.slot);
        if !self.state.flows.owns(other) || !(other.is_closing() || other.has(FLOW_REFUSED)) {
            return Err(Refusal::Taken(refusal));
        }
        self.end(refusal.slot, now);
        self.index.expect_answers(slot, answer)
    }
}
