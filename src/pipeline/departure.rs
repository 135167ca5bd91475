//! Holds a connection to the policy of the way out that the host's stack really chose, which routing rules and
//! multipath routes can make another than the one that was foreseen.

use super::admit::refuses;
use super::network::{Arrival, Way};
use super::track::Seen;
use super::{Flow, Frame, Network, Outcome, Run, Sorted};
use crate::classify::{Crossing, Interface};
use crate::config::Action;
use crate::detect::Reject;
use crate::model::layout::*;
use crate::model::{DropReason, Path, Tuple, protocol};
use crate::policy::{Marks, Policy, Trail};
use crate::wire::vlan::Tags;

impl Network {
    /// The interface that the stack last sent the flow's opening direction out of, if that is being watched.
    pub(super) fn departure_of(&self, record: &FlowRecord) -> Option<Interface> {
        let FlowEntry { place, vlans, .. } = bytemuck::cast(record.departure.get());
        let at = Arrival { place, tags: Tags(vlans), ..Arrival::default() };
        (self.checks_exits && place != 0).then(|| self.interface(self.interface_at(&at)))
    }

    /// The flow with its real way out, unless the foreseen one is refused: the stack may have moved there since.
    /// A flow that goes direct takes the foreseen way too, so one odd packet cannot end its inspection.
    pub(super) fn decisive_crossing(
        &self,
        policy: &Policy,
        record: &FlowRecord,
        admission: Option<Action>,
    ) -> Crossing {
        let foreseen = self.crossing_of(record);
        let Some(to) = self.departure_of(record).filter(|&to| to != foreseen.to) else { return foreseen };
        let real = Crossing { to, ..foreseen };
        let [foreseen_action, real_action] =
            [&foreseen, &real].map(|crossing| policy.decide(crossing, Marks::default(), admission).action);
        let goes_direct = record.side(record.opener()).hop().exit != 0;
        let is_stricter = refuses(foreseen_action) || goes_direct && real_action == Action::Accept;
        if is_stricter && foreseen.to != Interface::UNKNOWN { foreseen } else { real }
    }

    /// The stack sees no more of a flow that now goes direct, and so would never correct where it left.
    pub(super) fn forget_departure_if_direct(&self, flow: Flow) {
        if self.departure_of(flow.record).is_some() {
            let (src, dst) = flow.routed_addresses();
            if self.way(&flow.arrival(), src, dst) != Way::Stack {
                flow.record.departure.set(0);
            }
        }
    }

    /// Whether a packet that came in by `ingress` was judged for another way out than `out`.
    pub(super) fn goes_astray(&self, ingress: u32, out: u32, tuple: &Tuple) -> bool {
        self.checks_exits && self.crossing(ingress, &Arrival::default(), *tuple).to != self.interface(out)
    }
}

impl<'a> Run<'a> {
    /// Judges the flow of a packet that leaves the stack, unless it has been allowed to leave there.
    pub(super) fn check_departure(
        &mut self,
        network: &Network,
        frame: &mut Frame,
        sorted: &Sorted,
        flow: Flow<'a>,
    ) -> Outcome<()> {
        let (record, at) = (flow.record, Arrival::of(frame, sorted));
        let here = |action| bytemuck::cast(FlowEntry { action, place: at.place, mtu: 0, vlans: at.tags.0 });
        if !network.checks_exits
            || flow.direction() != record.opener()
            || record.departure.get() == here(ENTRY_KERNEL)
        {
            return Ok(());
        }
        // The tc program must let nothing out here before the verdict.
        record.departure.set(here(ENTRY_WORKER));
        record.lower(FLOW_EXEMPT);
        if let Some(policy) = &network.rulebook.policy {
            let was_accepted = record.has(FLOW_ACCEPTED);
            self.rule_on_departure(network, policy, frame, sorted, flow)?;
            if was_accepted && record.path() == Path::Inspect {
                self.inspect_late(frame, sorted, flow)?;
            }
        }
        record.departure.publish(here(ENTRY_KERNEL));
        Ok(())
    }

    fn rule_on_departure(
        &mut self,
        network: &Network,
        policy: &Policy,
        frame: &Frame,
        sorted: &Sorted,
        flow: Flow,
    ) -> Outcome<()> {
        let (record, slot) = (flow.record, flow.found.slot);
        let earlier = policy.decisive(Trail(record.trail.get()));
        self.rule_again(network, slot, frame.time);
        let trail = Trail(record.trail.get());
        let Some(rule) = policy.decisive(trail) else { return Ok(()) };
        if record.has(FLOW_DENIED) {
            self.state.drops.blame.trail = trail;
            // With its destination translated, the answer would come from an address that the client does not know.
            if rule.action == Some(Action::Reject) && !record.is_translated() && !sorted.wrapped {
                self.reject(network, frame, sorted, None, Reject::Source);
                self.end(slot, frame.time);
            }
            return Err(DropReason::Policy.into());
        }
        // Judging again has counted the connection as an open one, which no limit refuses.
        let is_new = !record.is_answered() && earlier.is_some_and(|earlier| !std::ptr::eq(earlier, rule));
        if let Some(limit) = rule.limit.as_ref().filter(|_| is_new) {
            self.release_limit(policy, record);
            if !limit.take(flow.own().source().0, frame.time) {
                self.end(slot, frame.time);
                self.state.drops.blame.trail = trail;
                return Err(DropReason::PolicyLimit.into());
            }
            record.raise(FLOW_HOLDS_LIMIT);
        }
        Ok(())
    }

    /// Shows the rules a packet that was accepted unseen when it arrived.
    fn inspect_late(&mut self, frame: &mut Frame, sorted: &Sorted, flow: Flow<'a>) -> Outcome<()> {
        // Tracking has moved past this segment, so the stream is taken up at the next one.
        if sorted.headers.tuple.protocol == protocol::TCP {
            return self.judge_alone(frame, sorted, None);
        }
        let checksum_ok =
            self.finish_checksum(frame, &sorted.headers) || self.checksums_hold(frame, &sorted.headers);
        self.judge(frame, sorted, flow, Seen { checksum_ok, tcp: None })
    }
}
