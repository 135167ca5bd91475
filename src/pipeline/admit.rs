//! Asks the policy about a connection: when it opens, and again whenever the answer may have changed.

use serde_json::json;

use super::judge::summary;
use super::network::{Arrival, HOST, NOWHERE, Way};
use super::passage::Passage;
use super::translate::Diversion;
use super::{Flow, Frame, Network, Outcome, Run, Sorted};
use crate::classify::{Crossing, Interface};
use crate::config::Action;
use crate::detect::Reject;
use crate::flow::{Found, Slot};
use crate::model::layout::*;
use crate::model::{AlertSource, Direction, DropReason, Event, Happening, Path, Timestamp, Tuple};
use crate::policy::{Marks, Matched, Policy, Ruling, Totals, Trail};
use crate::wire::icmp;

/// What is to become of a new connection.
#[derive(Default)]
pub(super) struct Admission {
    ingress: u32,
    /// Where it is known already.
    pub way: Option<Way>,
    pub diversion: Option<Diversion>,
    /// An FTP control connection has announced it.
    announced: bool,
    /// The action that the announcement or the diversion gives it.
    given: Option<Action>,
    pub ruling: Option<(Crossing, Ruling)>,
}

impl Admission {
    fn refuses(&self) -> bool {
        self.ruling.as_ref().is_some_and(|(_, ruling)| refuses(ruling.action))
    }
}

pub(super) fn refuses(action: Action) -> bool {
    matches!(action, Action::Drop | Action::Reject)
}

pub fn totals(record: &FlowRecord) -> Totals {
    let sum = |count: fn(&FlowSide) -> u64| record.sides.iter().map(count).sum::<u64>() as i64;
    Totals { flows: 1, packets: sum(FlowSide::packets), bytes: sum(FlowSide::bytes) }
}

impl Network {
    /// A connection with `tuple` that came in by `ingress`.
    #[inline]
    pub(super) fn crossing(&self, ingress: u32, at: &Arrival, tuple: Tuple) -> Crossing {
        Crossing {
            from: self.interface(ingress),
            to: self.interface(self.exit(ingress, at, tuple.src_ip(), tuple.dst_ip())),
            vlan: at.vlan(),
            tuple,
            // A flow of ICMP is always a query.
            icmp_type: tuple.is_icmp().then_some(tuple.dst_port as u8),
        }
    }

    /// An open flow as the policy saw its first packet.
    pub fn crossing_of(&self, record: &FlowRecord) -> Crossing {
        let at = Arrival::recorded(record, record.opener());
        self.crossing(record.ingress.get(), &at, record.inside_tuple(record.opener()))
    }

    /// Whether one end of a routed flow speaks in the name of the other, which is known to be elsewhere.
    /// It could then acknowledge bytes that nobody has seen, and have the rules skip them.
    fn is_feigned(&self, flow: Flow, ingress: u32, at: &Arrival) -> bool {
        let (other, source) = (flow.other().entry(), flow.record.tuple(flow.direction()).src_ip());
        (other.place, other.vlans, at.zone) == (at.place, at.tags.0, 0)
            && at.place & PLACE_EGRESS == 0
            && flow.own().entry().place != 0
            && !self.routing.may_lead_back(source, |back| back == ingress)
    }

    /// Why the source of transit traffic cannot lie where it came from.
    pub(super) fn doubt_source(
        &self,
        policy: &Policy,
        ingress: u32,
        at: &Arrival,
        crossing: &Crossing,
    ) -> Option<DropReason> {
        if at.zone == 0 && at.tags.is_odd() {
            return Some(DropReason::Malformed);
        }
        if !policy.antispoof || at.zone != 0 || ingress == HOST || crossing.to == Interface::HOST {
            return None;
        }
        let source = crossing.tuple.src_ip();
        if !self.routing.is_remote_unicast(source) {
            return Some(DropReason::Martian);
        }
        let fits = |back| back == ingress || policy.are_alike(self.interface(back), crossing.from);
        let is_plausible = ingress == NOWHERE || self.routing.may_lead_back(source, fits);
        (!is_plausible).then_some(DropReason::Spoofed)
    }
}

impl<'a> Run<'a> {
    /// Decides on a packet that belongs to no flow, and acts on nothing. It fills in a blank `admission`, which
    /// is too large to be moved.
    #[inline(always)]
    pub(super) fn consider(
        &mut self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        admission: &mut Admission,
    ) -> Outcome<()> {
        let (headers, at) = (&sorted.headers, Arrival::of(frame, sorted));
        if network.rulebook.is_empty() {
            admission.ingress = network.entrance(&frame.origin, &at);
            return Ok(());
        }
        let (Passage { ingress, from, to, mut doubt }, way) =
            match self.routed_passage(network, &at, &headers.tuple) {
                Some((passage, way)) => (passage, (!sorted.wrapped).then_some(way)),
                None => (network.passage(network.entrance(&frame.origin, &at), &at, &headers.tuple), None),
            };
        let icmp_type = headers.icmp(frame.bytes).map(|(kind, _)| kind);
        let mut crossing = Crossing { from, to, vlan: at.vlan(), tuple: headers.tuple, icmp_type };
        let arrives = way.is_some();
        (admission.ingress, admission.way) = (ingress, way);
        if let Some(inside) = super::ftp::announced(&headers.tuple) {
            (admission.announced, admission.given) = (true, Some(Action::Inspect));
            admission.diversion = Diversion::announced(&headers.tuple, *inside).filter(|_| arrives);
        } else if arrives && network.may_divert(&crossing) {
            admission.diversion = network.divert(&crossing)?;
        }
        if let Some(diversion) = &admission.diversion {
            crossing.tuple = diversion.applied_to(headers.tuple);
            Passage { to: crossing.to, doubt, .. } = network.passage(ingress, &at, &crossing.tuple);
            (admission.way, admission.given) = (None, diversion.action);
        }
        let Some(policy) = &network.rulebook.policy else {
            return if admission.given.is_some_and(refuses) {
                Err(DropReason::Policy.into())
            } else {
                Ok(())
            };
        };
        doubt.map_or(Ok(()), Err)?;
        let marks = Marks { mark: frame.origin.egress.map_or(0, |egress| egress.mark), ..Marks::default() };
        admission.ruling = Some((crossing, policy.decide(&crossing, marks, admission.given)));
        Ok(())
    }

    /// Ends the way of a packet that the policy refuses, unless a record should make XDP drop the next ones.
    #[inline(always)]
    pub(super) fn turn_away(
        &mut self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        admission: &Admission,
    ) -> Outcome<()> {
        let rejects = || admission.ruling.as_ref().is_some_and(|(_, ruling)| ruling.action == Action::Reject);
        if admission.refuses() && (rejects() || self.state.flows.is_half_full()) {
            return self.settle_alone(network, frame, sorted, admission);
        }
        Ok(())
    }

    /// Applies the policy to a packet that has no flow and opens none.
    #[cold]
    pub(super) fn admit_alone(&mut self, network: &Network, frame: &Frame, sorted: &Sorted) -> Outcome<()> {
        let mut admission = Admission::default();
        self.consider(network, frame, sorted, &mut admission)?;
        if admission.diversion.is_some() {
            return Err(DropReason::NatUntranslatable.into());
        }
        self.settle_alone(network, frame, sorted, &admission)
    }

    fn settle_alone(
        &mut self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        admission: &Admission,
    ) -> Outcome<()> {
        let (Some(policy), Some((crossing, ruling))) = (&network.rulebook.policy, &admission.ruling) else {
            return Ok(());
        };
        let totals = Totals { flows: 1, packets: 1, bytes: frame.bytes.len() as i64 };
        let trail = policy.trail(&ruling.matched);
        self.state.ledger.add(trail, admission.ingress, totals);
        self.log(policy, crossing, ruling, &Matched::new(), (None, frame.origin.port), frame.time);
        if ruling.action == Action::Reject && !sorted.wrapped {
            self.reject(network, frame, sorted, None, Reject::Source);
        }
        if !admission.refuses() {
            return Ok(());
        }
        self.state.drops.blame.trail = trail;
        Err(DropReason::Policy.into())
    }

    /// Makes a flow that was just opened what `admission` says.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        flow: Flow,
        admission: &Admission,
    ) -> Outcome<()> {
        let record = flow.record;
        record.ingress.set(admission.ingress);
        record.generation.set(network.generation);
        let at = Arrival::of(frame, sorted);
        flow.own().expect_from(at.place, at.tags.0, at.mac);
        if flow.direction() == Direction::ToClient {
            record.raise(FLOW_OPENED_BY_SERVER);
        }
        if admission.announced {
            self.state.ftp.admit(flow.found.slot, &sorted.headers.tuple);
        }
        if let Some(diversion) = &admission.diversion
            && !admission.refuses()
        {
            self.redirect(network, flow, *diversion, frame.time)?;
        }
        let (Some(policy), Some((crossing, ruling))) = (&network.rulebook.policy, &admission.ruling) else {
            if admission.given == Some(Action::Accept) {
                accept(record, network);
            }
            return Ok(());
        };
        if let Some(limit) = ruling.decisive(policy).limit.as_ref() {
            if !limit.take(crossing.tuple.src, frame.time) {
                self.state.drops.blame.trail = policy.trail(&ruling.matched);
                return Err(DropReason::PolicyLimit.into());
            }
            record.raise(FLOW_HOLDS_LIMIT);
        }
        record.trail.set(policy.trail(&ruling.matched).0);
        record.mark.set(ruling.marks.mark);
        if policy.logs {
            self.log(
                policy,
                crossing,
                ruling,
                &Matched::new(),
                (Some(flow.found.slot), frame.origin.port),
                frame.time,
            );
        }
        match ruling.action {
            Action::Inspect => {}
            Action::Accept => {
                accept(record, network);
                self.follow_marks(network, flow.found.slot, frame.time);
            }
            Action::Drop | Action::Reject => {
                record.raise(FLOW_REFUSED);
                record.set_path(Path::Drop);
            }
        }
        Ok(())
    }

    /// Judges a packet of a known flow that arrives where the flow's packets so far did not.
    pub(super) fn check_new_place(
        &self,
        network: &Network,
        frame: &Frame,
        sorted: &Sorted,
        flow: Flow,
    ) -> Outcome<()> {
        let (record, at) = (flow.record, Arrival::of(frame, sorted));
        let ingress = network.entrance(&frame.origin, &at);
        let Some(policy) = &network.rulebook.policy else {
            return if network.is_feigned(flow, ingress, &at) {
                Err(DropReason::Spoofed.into())
            } else {
                Ok(())
            };
        };
        let mut crossing = network.crossing(ingress, &at, record.inside_tuple(flow.direction()));
        network.doubt_source(policy, ingress, &at, &crossing).map_or(Ok(()), Err)?;
        let is_opener = flow.direction() == record.opener();
        // On a bridge the sender picks the way out by its frame's address, and so can an answer.
        let egress = frame.origin.egress;
        let moved = at.zone != 0 || (is_opener && (ingress != record.ingress.get() || egress.is_some()));
        if at.zone != 0 && !is_opener {
            let floods = network
                .routing
                .link(ingress)
                .and_then(|link| link.master)
                .map(|bridge| network.interface(bridge));
            let from = if Some(crossing.to) == floods {
                network.interface(record.ingress.get())
            } else {
                crossing.to
            };
            crossing = Crossing { from, to: crossing.from, ..network.crossing_of(record) };
        }
        let admission = || network.admission_of(record).or(self.state.ftp.admission(flow.found.slot));
        let marks = Marks { mark: egress.map_or(0, |egress| egress.mark), ..Marks::default() };
        if moved && refuses(policy.decide(&crossing, marks, admission()).action) {
            return Err(DropReason::Policy.into());
        }
        Ok(())
    }

    /// Brings a flow up to date with the network and the rulebook. Returns whether it lives on.
    pub(super) fn review(&mut self, network: &Network, slot: Slot, now: Timestamp) -> bool {
        let record = self.index.record(slot);
        if let Some((since, upheld)) = &self.state.revocation
            && (record.generation.get().wrapping_sub(*since) as i16) < 0
        {
            super::revoke_verdict(record, upheld);
        }
        if self.state.flows.peek_state(slot).is_some() {
            self.state
                .inspector
                .renew(self.state.flows.state(slot), &record.inside_tuple(Direction::ToServer));
        }
        record.generation.set(network.generation);
        record.lower(FLOW_EXEMPT);
        let at = Arrival::recorded(record, record.opener());
        // An interface that is deleted and made again has another index.
        if network.interface(record.ingress.get()) == Interface::UNKNOWN
            && (1..PLACE_EGRESS).contains(&at.place)
        {
            record.ingress.set(network.interface_at(&at));
        }
        let is_diverted_data = record.has(FLOW_NAT_SERVER) && self.state.ftp.admission(slot).is_some();
        // Only a packet that crosses the stack can tell whether that still takes the way that was denied.
        let is_turned_back =
            record.has(FLOW_DENIED) && !record.is_answered() && network.departure_of(record).is_some();
        if record.has(FLOW_REFUSED)
            || is_turned_back
            || !is_diverted_data && !network.upholds_translation(record)
        {
            self.end(slot, now);
            return false;
        }
        network
            .forget_departure_if_direct(Flow { record, found: Found { slot, direction: record.opener() } });
        self.rule_again(network, slot, now);
        self.replan(network, slot);
        true
    }

    /// To be called when a flow's path has changed its marks.
    #[inline(always)]
    pub(super) fn follow_marks(&mut self, network: &Network, slot: Slot, now: Timestamp) {
        let (rulebook, record) = (&network.rulebook, self.index.record(slot));
        record.mark.set(record.mark.get() & !rulebook.marking.mask | rulebook.marking.on(record.path()).mark);
        if rulebook.policy.as_ref().is_some_and(|policy| policy.reads_marks) {
            self.rule_again(network, slot, now);
        }
    }

    pub(super) fn rule_again(&mut self, network: &Network, slot: Slot, now: Timestamp) {
        let (record, marking) = (self.index.record(slot), &network.rulebook.marking);
        let admission = network.admission_of(record).or(self.state.ftp.admission(slot));
        let Some(policy) = &network.rulebook.policy else {
            record.lower(FLOW_HOLDS_LIMIT);
            record.trail.set(0);
            self.enact(network, slot, admission.unwrap_or(Action::Inspect));
            return record.mark.set(marking.on(record.path()).mark);
        };
        let crossing = network.decisive_crossing(policy, record, admission);
        let earlier = policy.matched(Trail(record.trail.get()));
        // A route, an interface or a bridge's memory that is gone for a moment says nothing about the flow.
        if earlier.is_some()
            && ([crossing.from, crossing.to].contains(&Interface::UNKNOWN) || network.floods(record))
        {
            return;
        }
        let from_stack = record.side(record.opener()).entry().place & PLACE_EGRESS != 0;
        let given = if from_stack { record.mark.get() & !marking.mask } else { 0 };
        let mut ruling = policy.decide(&crossing, Marks { mark: given, ..Marks::default() }, admission);
        self.enact(network, slot, ruling.action);
        // Only now is it known which marks the flow carries.
        let carried = marking.on(record.path());
        if carried != Marks::default() && !record.has(FLOW_DENIED) {
            ruling = policy.decide(&crossing, Marks { mark: given | carried.mark, ..carried }, admission);
            if refuses(ruling.action) {
                self.enact(network, slot, ruling.action);
            }
        }
        record.mark.set(ruling.marks.mark);
        if earlier.as_ref() == Some(&ruling.matched) {
            return;
        }
        let (trail, ingress, so_far) = (policy.trail(&ruling.matched), record.ingress.get(), totals(record));
        self.release_limit(policy, record);
        self.state.ledger.add(Trail(record.trail.get()), ingress, so_far);
        self.state.ledger.add(trail, ingress, Totals { flows: 0, ..-so_far });
        if let Some(earlier) = &earlier {
            // Rules that both trails have counted the flow once already.
            let both: Matched =
                ruling.matched.iter().copied().filter(|rule| earlier.contains(rule)).collect();
            if !both.is_empty() {
                self.state.ledger.add(
                    policy.trail(&both),
                    ingress,
                    Totals { flows: -1, ..Totals::default() },
                );
            }
        }
        record.trail.set(trail.0);
        if let Some(limit) = ruling
            .decisive(policy)
            .limit
            .as_ref()
            .filter(|_| !record.is_closing() && record.path() != Path::Drop)
        {
            limit.hold(crossing.tuple.src);
            record.raise(FLOW_HOLDS_LIMIT);
        }
        if earlier.is_some() || refuses(ruling.action) {
            let port = record.side(record.opener()).port();
            self.log(policy, &crossing, &ruling, &earlier.unwrap_or_default(), (Some(slot), port), now);
        }
    }

    /// Moves an open flow to the path that `action` calls for. A signature's verdict stands.
    fn enact(&mut self, network: &Network, slot: Slot, action: Action) {
        let record = self.index.record(slot);
        let wanted = match action {
            Action::Inspect => 0,
            Action::Accept => FLOW_ACCEPTED,
            Action::Drop | Action::Reject => FLOW_DENIED,
        };
        let dropped_by_signature = record.path() == Path::Drop && !record.has(FLOW_DENIED);
        if record.flags.get() & (FLOW_ACCEPTED | FLOW_DENIED) == wanted || dropped_by_signature {
            return;
        }
        record.lower(FLOW_ACCEPTED | FLOW_DENIED);
        record.sides.iter().for_each(FlowSide::recall);
        record.sid.set(0);
        self.state.flows.forget_state(slot);
        match action {
            Action::Inspect => record.inspect_afresh(),
            Action::Accept => accept(record, network),
            Action::Drop | Action::Reject => {
                record.raise(FLOW_DENIED);
                record.set_path(Path::Drop);
            }
        }
    }

    #[inline]
    pub(super) fn release_limit(&self, policy: &Policy, record: &FlowRecord) {
        if record.has(FLOW_HOLDS_LIMIT) {
            record.lower(FLOW_HOLDS_LIMIT);
            if let Some(limit) =
                policy.decisive(Trail(record.trail.get())).and_then(|rule| rule.limit.as_ref())
            {
                limit.release(record.side(record.opener()).source().0);
            }
        }
    }

    /// Notes each rule that logs, but for those that have `logged` this flow before.
    fn log(
        &mut self,
        policy: &Policy,
        crossing: &Crossing,
        ruling: &Ruling,
        logged: &Matched,
        (slot, port): (Option<Slot>, u8),
        time: Timestamp,
    ) {
        let flow = slot.map(|slot| {
            let record = self.index.record(slot);
            summary(record, Found { slot, direction: record.opener() })
        });
        for rule in ruling.matched.iter().filter(|rule| !logged.contains(rule)).map(|&rule| policy.rule(rule))
        {
            let Some(prefix) = &rule.log else { continue };
            let fields = json!({
                "prefix": &**prefix,
                "rule": &*rule.name,
                "line": rule.line,
                "action": ruling.action,
                "in": crossing.from.to_string(),
                "out": crossing.to.to_string(),
                "mark": ruling.marks.mark,
                "extra_marks": ruling.marks.extra,
            });
            self.state.output.events.push(Event {
                time,
                tuple: crossing.tuple,
                vlans: [crossing.vlan, 0],
                flow,
                source: AlertSource::Port(port),
                what: Happening::Described("policy", [("policy", fields)].into_iter().collect()),
            });
        }
    }

    /// Whether the policy must judge this packet by itself: an ICMP message that neither asks nor answers.
    #[inline(always)]
    pub(super) fn is_stateless(&self, network: &Network, frame: &Frame, sorted: &Sorted) -> bool {
        let Sorted { headers, hash, zone, .. } = sorted;
        network.rulebook.policy.is_some()
            && headers.icmp(frame.bytes).is_some_and(|(kind, _)| {
                match icmp::query(kind, headers.tuple.ipv6) {
                    Some((_, asks)) => {
                        !asks && self.index.find_hashed(*hash, &headers.tuple, *zone).is_none()
                    }
                    None => true,
                }
            })
    }
}

fn accept(record: &FlowRecord, network: &Network) {
    record.raise(FLOW_ACCEPTED);
    record.lower(FLOW_TUNNEL);
    record.set_path(Path::Local);
    record.mark.set(record.mark.get() | network.rulebook.marking.on(Path::Local).mark);
}
