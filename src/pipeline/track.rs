//! Finds a packet's flow, or opens one, and records the packet in it.

use super::admit::Admission;
use super::network::{Arrival, mac_at, place};
use super::{Fate, Flow, Frame, Network, Outcome, Run, Sorted};
use crate::flow::tcp::{Fit, State, Step};
use crate::flow::{Found, Refusal, Slot};
use crate::model::layout::{
    FLOW_ACCEPTED, FLOW_DENIED, FLOW_REFUSED, FLOW_TUNNEL, ZONE_NESTING_SHIFT, ZONE_SEGMENT_SHIFT,
};
use crate::model::{Direction, DropReason, Path, Timestamp, Tuple};
use crate::policy::Trail;
use crate::wire::tcp::{ACK, FIN, RST, SYN, Segment};
use crate::wire::{Headers, checksum, tunnel};

/// Linux takes a client's port from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// What tracking learned about a packet.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub checksum_ok: bool,
    pub tcp: Option<Step>,
}

impl<'a> Run<'a> {
    /// The flow, if it is this worker's.
    #[inline(always)]
    pub(super) fn claim(&self, found: Found) -> Outcome<Flow<'a>> {
        let record = self.index.record(found.slot);
        match u16::from(record.owner.get()) {
            owner if owner == self.state.options.worker => Ok(Flow { record, found }),
            owner => Err(Fate::HandOver(owner)),
        }
    }

    /// Sends the packet to the worker that both directions between its two addresses lead to.
    pub(super) fn claim_by_addresses(&self, tuple: &Tuple) -> Outcome<()> {
        let addresses = Tuple { src_port: 0, dst_port: 0, protocol: 0, ..*tuple };
        match (self.index.hasher.hash(&addresses, 0) >> 48) as u16 % self.state.options.workers {
            owner if owner == self.state.options.worker => Ok(()),
            owner => Err(Fate::HandOver(owner)),
        }
    }

    #[inline(always)]
    pub(super) fn flow_for(&mut self, frame: &Frame, sorted: &Sorted) -> Outcome<Flow<'a>> {
        let Sorted { headers, zone, hash, likely, .. } = sorted;
        let found = likely.and_then(|slot| self.index.confirm(slot, &headers.tuple, *zone));
        if let Some(found) = found.or_else(|| self.index.find_hashed(*hash, &headers.tuple, *zone)) {
            let flow = self.claim(found)?;
            if self.lives_on(frame, sorted, flow)? {
                return Ok(flow);
            }
        }
        self.open(frame, sorted)
    }

    /// The network, unless the packet is only looked at.
    #[inline]
    pub(super) fn network_in(&self, zone: u32) -> Option<&'a Network> {
        self.network.filter(|_| !is_nested(zone))
    }

    /// Ends the flow if the packet should open a new one in its place.
    #[inline(always)]
    fn lives_on(&mut self, frame: &Frame, sorted: &Sorted, flow: Flow) -> Outcome<bool> {
        let (record, slot) = (flow.record, flow.found.slot);
        let reopened = sorted.headers.tcp(frame.bytes).is_some_and(|segment| {
            segment.has(SYN) && record.tracker().is_reopened_by(flow.direction(), &segment)
        });
        let mut is_over = reopened || record.is_expired(frame.time, &self.state.options.timeouts);
        if let Some(network) = self.network_in(sorted.zone) {
            if record.generation.get() != network.generation && !self.review(network, slot, frame.time) {
                return Ok(false);
            }
            let entry = flow.own().entry();
            let is_bridged = sorted.zone != 0 && !network.rulebook.wire;
            let is_readdressed = is_bridged && flow.own().hop().mac != mac_at(frame.bytes, 0);
            if entry.place != place(&frame.origin) || entry.vlans != sorted.tags.0 || is_readdressed {
                is_over |= record.has(FLOW_REFUSED);
                if !is_over {
                    self.check_new_place(network, frame, sorted, flow)?;
                }
            }
        }
        if is_over {
            self.end(slot, frame.time);
        }
        Ok(!is_over)
    }

    #[inline(always)]
    fn open(&mut self, frame: &Frame, sorted: &Sorted) -> Outcome<Flow<'a>> {
        let Sorted { headers, zone, hash, .. } = sorted;
        // The directions of a tunnel may use different ports, but the flows inside must meet in one worker.
        let carries = tunnel::may_carry(&headers.tuple);
        if carries && !is_nested(*zone) {
            self.claim_by_addresses(&headers.tuple)?;
        }
        if carries {
            self.prefetch_inner(frame, sorted);
        }
        let (network, mut admission) = (self.network_in(*zone), Admission::default());
        if let Some(network) = network {
            self.foresee_answers(&headers.tuple);
            self.consider(network, frame, sorted, &mut admission)?;
            self.turn_away(network, frame, sorted, &admission)?;
        }
        let direction = self.guess_direction(frame, headers);
        let opened = match self.state.flows.open(*hash, &headers.tuple, *zone, direction, frame.time) {
            Err(Refusal::Full) => self.squeeze_in(*hash, headers.tuple, *zone, direction, frame.time),
            opened => opened,
        };
        let found = match opened {
            Ok(found) => found,
            Err(Refusal::Taken(found)) => return self.claim(found),
            Err(Refusal::Full) => return Err(DropReason::FlowTableFull.into()),
        };
        let flow = Flow { record: self.index.record(found.slot), found };
        if carries {
            flow.record.raise(FLOW_TUNNEL);
        }
        let Some(network) = network else { return Ok(flow) };
        if let Err(fate) = self.admit(network, frame, sorted, flow, &admission) {
            self.abandon(found.slot, frame.time);
            return Err(fate);
        }
        if let Some(way) = admission.way.filter(|_| flow.record.path() != Path::Drop) {
            self.enter(network, flow, &Arrival::of(frame, sorted), way);
        }
        Ok(flow)
    }

    /// Ends a flow that was refused after all.
    #[cold]
    pub(super) fn abandon(&mut self, slot: Slot, now: Timestamp) {
        self.end(slot, now);
        self.state.flows.take_back(slot);
    }

    /// Which way the first packet of a flow goes.
    #[inline(always)]
    fn guess_direction(&self, frame: &Frame, headers: &Headers) -> Direction {
        let Some(segment) = headers.tcp(frame.bytes) else { return Direction::ToServer };
        let Tuple { src_port, dst_port, .. } = headers.tuple;
        // NAT translates only a flow that counts as opened by its first packet.
        let by_ports = self.network.is_some_and(|network| network.rulebook.nat.is_empty());
        let answers = if segment.has(SYN) {
            segment.has(ACK)
        } else {
            by_ports && src_port < FIRST_EPHEMERAL_PORT && dst_port >= FIRST_EPHEMERAL_PORT
        };
        if answers { Direction::ToClient } else { Direction::ToServer }
    }

    #[inline(always)]
    pub(super) fn track(&mut self, frame: &mut Frame, headers: &Headers, flow: Flow) -> Outcome<Seen> {
        let record = flow.record;
        flow.own().count_in_worker(frame.bytes.len());
        if record.path() == Path::Drop {
            record.refresh(frame.time);
            let by_policy = record.has(FLOW_REFUSED | FLOW_DENIED);
            return Err(if by_policy { DropReason::Policy } else { DropReason::DroppedFlow }.into());
        }
        let changes_state = headers.tcp(frame.bytes).is_some_and(|segment| segment.has(SYN | FIN | RST));
        let checksum_ok = self.finish_checksum(frame, headers)
            || !(record.path() == Path::Inspect || changes_state)
            || self.checksums_hold(frame, headers);
        let tcp = match headers.tcp(frame.bytes) {
            Some(segment) => Some(self.track_segment(flow, &segment, checksum_ok, frame.time)?),
            None => None,
        };
        record.refresh(frame.time);
        Ok(Seen { checksum_ok, tcp })
    }

    #[inline(always)]
    fn track_segment(
        &mut self,
        flow: Flow,
        segment: &Segment,
        checksum_ok: bool,
        now: Timestamp,
    ) -> Outcome<Step> {
        let (record, direction) = (flow.record, flow.direction());
        let network = self.network_in(record.zone.get());
        let old = record.tracker();
        let mut tracker = old;
        let restarts = segment.has(SYN) && tracker.follow_restart(direction, segment);
        let fit = if network.is_some() { tracker.vet(direction, segment) } else { Fit::Sound };
        let step = tracker.track(direction, segment);
        let policy = network.and_then(|network| network.rulebook.policy.as_ref());
        if fit != Fit::Sound || !checksum_ok || !step.fits {
            let passes = fit == Fit::Doubtful && checksum_ok;
            if !passes && policy.is_some_and(|policy| policy.is_strict(Trail(record.trail.get()))) {
                return Err(
                    if checksum_ok { DropReason::InvalidSegment } else { DropReason::BadChecksum }.into()
                );
            }
            // Without a policy, the rules say what becomes of a segment that is only odd.
            let fits = checksum_ok && if passes { segment.payload().is_empty() } else { step.fits };
            return Ok(Step { after: step.before, fits, ..step });
        }
        record.update_tracker(&old, &tracker);
        if restarts && (record.path() == Path::Inspect || record.sid.get() == 0) && !record.has(FLOW_ACCEPTED)
        {
            self.state.flows.forget_state(flow.found.slot);
            record.inspect_afresh();
        }
        // One end alone can feign a reset, so that frees nothing before the flow's end.
        if let Some(network) = network.filter(|_| step.after == State::Closed && step.after != step.before) {
            policy.inspect(|policy| self.release_limit(policy, record));
            // A log must name the holder until the last packet.
            if !network.rulebook.nat.plans().any(|plan| plan.logs) {
                network.release_mappings(record, now);
            }
        }
        Ok(step)
    }

    /// Does what the sender left to a device that was never there. Returns whether that was needed.
    #[inline(always)]
    pub(super) fn finish_checksum(&self, frame: &mut Frame, headers: &Headers) -> bool {
        let unfinished =
            self.network.is_some_and(|network| network.port(frame.origin.port).unfinished_checksums)
                && checksum::is_unfinished(frame.bytes, headers);
        if unfinished {
            checksum::fill_transport(frame.bytes, headers);
        }
        unfinished
    }

    #[inline(always)]
    pub(super) fn checksums_hold(&self, frame: &Frame, headers: &Headers) -> bool {
        !self.state.options.check_checksums
            || ((self.network.is_some() || checksum::ip_is_valid(frame.bytes, headers))
                && checksum::transport_is_valid(frame.bytes, headers))
    }
}

/// The zone of the flows inside a tunnel. Live, it names the worker, so that they never belong to another.
pub(super) fn nested_zone(outer: u32, vlans: [u16; 2], worker: u16) -> u32 {
    let scope =
        if worker > 0 { worker.into() } else { outer ^ u32::from(vlans[0]) << 12 ^ u32::from(vlans[1]) };
    let segment = if worker > 0 { 0xf } else { outer >> ZONE_SEGMENT_SHIFT & 0xf };
    (nesting(outer) + 1) << ZONE_NESTING_SHIFT | segment << ZONE_SEGMENT_SHIFT | scope & 0xff_ffff
}

pub(super) fn nesting(zone: u32) -> u32 {
    zone >> ZONE_NESTING_SHIFT
}

pub(super) fn is_nested(zone: u32) -> bool {
    nesting(zone) > 0
}
