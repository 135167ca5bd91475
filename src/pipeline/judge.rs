//! Shows a packet to the rules, and the packets tunnelled inside it, and applies their verdict.

use serde_json::json;

use super::track::{Seen, nested_zone, nesting};
use super::{Fate, Flow, Frame, Network, Outcome, Run, Sorted, totals};
use crate::detect::{FlowContext, FlowVerdict, Judgement, PacketVerdict, Session, Subject};
use crate::flow::{Found, Slot};
use crate::model::layout::{FLOW_TUNNEL, FlowRecord, FlowSide};
use crate::model::{Alert, AlertSource, Direction, DropReason, Fault, FlowSummary, Path, Timestamp};
use crate::policy::Trail;
use crate::wire::{Headers, tunnel};

/// A packet inside more tunnels than this cannot be inspected.
const MAX_NESTING: u32 = 8;

#[inline]
pub(super) fn summary(record: &FlowRecord, Found { slot, direction }: Found) -> FlowSummary {
    let start = Timestamp(record.started.get());
    FlowSummary {
        // Short enough for a JSON number to hold exactly.
        id: (start.0 ^ (slot.index() as u64) << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 13,
        start,
        direction,
        packets: record.sides.each_ref().map(FlowSide::packets),
        bytes: record.sides.each_ref().map(FlowSide::bytes),
    }
}

/// Adds to an alert what the rules do not see: the flow's outside addresses, and its marks.
#[cold]
pub(super) fn add_context(alert: &mut Alert, record: &FlowRecord, network: &Network) {
    let (mark, extra) = (record.mark.get(), &network.rulebook.marking.on(record.path()).extra[..]);
    alert.details.put("nat", json!(record.translation()));
    alert.details.put("mark", (mark != 0).then_some(mark));
    alert.details.put("extra_marks", extra.iter().any(|&mark| mark != 0).then_some(extra));
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn judge(
        &mut self,
        frame: &mut Frame,
        sorted: &Sorted,
        flow: Flow<'a>,
        seen: Seen,
    ) -> Outcome<()> {
        if flow.record.has(FLOW_TUNNEL) {
            self.judge_tunnelled(frame, sorted)?;
        }
        if flow.record.path() != Path::Inspect {
            return Ok(());
        }
        let inside;
        let headers = if flow.record.is_translated() {
            inside = Headers { tuple: flow.record.inside_tuple(flow.direction()), ..sorted.headers };
            &inside
        } else {
            &sorted.headers
        };
        let judgement = self.inspect(frame, headers, seen, Some((flow, false)));
        if judgement.flow != FlowVerdict::Inspect {
            self.end_inspection(flow, judgement.flow, frame.time);
        }
        self.enforce(frame, sorted, Some(flow), judgement.packet)
    }

    /// Judges a packet that is not one of a flow's own: a fragment, or an ICMP error about `related`.
    pub(super) fn judge_alone(
        &mut self,
        frame: &mut Frame,
        sorted: &Sorted,
        related: Option<Flow>,
    ) -> Outcome<()> {
        let seen = Seen { checksum_ok: self.checksums_hold(frame, &sorted.headers), tcp: None };
        let mut headers = sorted.headers;
        if let Some(flow) = related.filter(|flow| flow.record.is_translated()) {
            headers.tuple.dst = flow.other().source().0;
        }
        let related = related.filter(|flow| flow.record.path() == Path::Inspect);
        let judgement = self.inspect(frame, &headers, seen, related.map(|flow| (flow, true)));
        if let Some(flow) = related.filter(|_| matches!(judgement.flow, FlowVerdict::Drop { .. })) {
            self.end_inspection(flow, judgement.flow, frame.time);
        }
        self.enforce(frame, sorted, None, judgement.packet)
    }

    #[inline]
    fn inspect(
        &mut self,
        frame: &mut Frame,
        headers: &Headers,
        seen: Seen,
        flow: Option<(Flow, bool)>,
    ) -> Judgement {
        let state = &mut *self.state;
        let mut unused = Session::default();
        let session = flow.map_or(&mut unused, |(flow, _)| state.flows.state(flow.found.slot));
        let subject = Subject {
            frame: frame.bytes,
            headers,
            time: frame.time,
            checksum_ok: seen.checksum_ok,
            rebuilt: frame.origin.fragmented.is_some(),
            flow: flow.map(|(flow, related)| FlowContext {
                summary: summary(flow.record, flow.found),
                tcp: seen.tcp,
                related,
            }),
        };
        let alerts = &mut state.output.alerts;
        let earlier = alerts.len();
        let Some(judgement) =
            state.inspector.contain(|inspector| inspector.inspect(subject, session, alerts))
        else {
            *session = Session::default();
            return match state.options.mode.blocking {
                true => Judgement {
                    packet: PacketVerdict::Drop(DropReason::InspectionFailed),
                    flow: FlowVerdict::Drop { sid: 0 },
                },
                false => Judgement { packet: PacketVerdict::Accept, flow: FlowVerdict::Bypass { sid: 0 } },
            };
        };
        if judgement.packet != PacketVerdict::Accept {
            state.drops.blame.sid = state.inspector.blocked_by.unwrap_or(0);
        }
        if let Some((flow, _)) = flow {
            state.notes.add(flow.found.slot, alerts.len() > earlier, || session.detection());
        }
        self.attribute_alerts(frame, earlier);
        self.log_transactions(self.source_of(frame));
        judgement
    }

    /// Shows the rules a frame that holds no sound IP packet. Its fate does not depend on them.
    #[cold]
    pub(super) fn judge_undecoded(&mut self, frame: &Frame) {
        if let Some(fault) = frame.origin.fault {
            return self.judge_fault(frame, &Headers::default(), fault);
        }
        let earlier = self.state.output.alerts.len();
        let alerts = &mut self.state.output.alerts;
        self.state
            .inspector
            .contain(|inspector| inspector.inspect_undecoded(frame.bytes, frame.time, alerts));
        self.attribute_alerts(frame, earlier);
    }

    /// The same for a fault that the frame alone does not show.
    #[cold]
    pub(super) fn judge_fault(&mut self, frame: &Frame, headers: &Headers, fault: Fault) {
        let earlier = self.state.output.alerts.len();
        let alerts = &mut self.state.output.alerts;
        self.state.inspector.contain(|inspector| inspector.inspect_fault(fault, headers, frame.time, alerts));
        self.attribute_alerts(frame, earlier);
    }

    #[inline]
    fn attribute_alerts(&mut self, frame: &Frame, earlier: usize) {
        let source = self.source_of(frame);
        self.state.output.alerts[earlier..].iter_mut().for_each(|alert| alert.source = source);
    }

    fn end_inspection(&mut self, flow: Flow, verdict: FlowVerdict, now: Timestamp) {
        let record = flow.record;
        self.state.flows.forget_state(flow.found.slot);
        if let FlowVerdict::Bypass { sid } | FlowVerdict::Drop { sid } = verdict {
            record.sid.set(sid);
            record.lower(FLOW_TUNNEL);
        } else if let FlowVerdict::Pass { sid } = verdict {
            record.sid.set(sid);
        }
        record.set_path(if matches!(verdict, FlowVerdict::Drop { .. }) { Path::Drop } else { Path::Local });
        if let Some(network) = self.network_in(record.zone.get()) {
            let dropped = network.rulebook.policy.iter().filter(|_| record.path() == Path::Drop);
            dropped.for_each(|policy| self.release_limit(policy, record));
            self.follow_marks(network, flow.found.slot, now);
            self.replan(network, flow.found.slot);
        }
    }

    #[inline]
    fn enforce(
        &mut self,
        frame: &Frame,
        sorted: &Sorted,
        flow: Option<Flow>,
        verdict: PacketVerdict,
    ) -> Outcome<()> {
        match verdict {
            PacketVerdict::Accept => Ok(()),
            PacketVerdict::Drop(reason) => Err(reason.into()),
            PacketVerdict::Reject(whom) => {
                if let Some(network) = self.network_in(sorted.zone).filter(|_| !sorted.wrapped) {
                    self.reject(network, frame, sorted, flow, whom);
                }
                Err(DropReason::Rule.into())
            }
        }
    }

    /// Starts to load what the packet inside needs, while the flow of this one is opened.
    #[cold]
    pub(super) fn prefetch_inner(&self, frame: &Frame, outer: &Sorted) {
        if let Some(Ok(headers)) = tunnel::inner(frame.bytes, &outer.headers) {
            let zone = nested_zone(outer.zone, headers.vlans, self.state.options.worker);
            self.index.prefetch_bucket(self.index.hasher.hash(&headers.tuple, zone));
        }
    }

    #[cold]
    fn judge_tunnelled(&mut self, frame: &mut Frame, outer: &Sorted) -> Outcome<()> {
        let headers = match tunnel::inner(frame.bytes, &outer.headers) {
            Some(Ok(headers)) => headers,
            // The far end drops a broken inner packet, and ports alone do not prove a tunnel.
            Some(Err(_)) | None => return Ok(()),
        };
        let verdict = if nesting(outer.zone) < MAX_NESTING {
            self.judge_nested(
                frame,
                headers,
                nested_zone(outer.zone, headers.vlans, self.state.options.worker),
            )
        } else {
            self.judge_fault(frame, &headers, Fault::Nesting);
            Err(DropReason::InspectionLimit.into())
        };
        verdict.or_else(|fate| if self.state.options.mode.blocking { Err(fate) } else { Ok(()) })
    }

    /// Judges a packet that is only looked at, never forwarded by itself.
    pub(super) fn judge_nested(&mut self, frame: &mut Frame, headers: Headers, zone: u32) -> Outcome<()> {
        let hash = self.index.hasher.hash(&headers.tuple, zone);
        let sorted = Sorted { headers, zone, hash, ..Sorted::default() };
        if headers.fragment.is_some() {
            return self.watch_fragment(frame, &sorted, zone);
        }
        if let Some(quoted) = headers.quoted(frame.bytes) {
            let related = self.related_flow(&quoted, zone)?;
            return self.judge_alone(frame, &sorted, related);
        }
        let flow = self.flow_for(frame, &sorted)?;
        let seen = self.track(frame, &headers, flow)?;
        self.judge(frame, &sorted, flow, seen)
    }

    /// The flow that an ICMP error is about, in the direction that the error goes.
    pub(super) fn related_flow(&self, quoted: &Headers, zone: u32) -> Outcome<Option<Flow<'a>>> {
        let Some(found) = self.index.find(&quoted.tuple.reverse(), zone) else { return Ok(None) };
        let flow = self.claim(found)?;
        if flow.record.path() == Path::Drop {
            return Err(Fate::Drop(DropReason::DroppedFlow));
        }
        Ok(Some(flow))
    }

    /// Ends one of this worker's flows.
    pub(super) fn end(&mut self, slot: Slot, now: Timestamp) {
        let record = self.index.record(slot);
        if let Some(network) = self.network {
            network.release_mappings(record, now);
            if let Some(policy) = &network.rulebook.policy {
                self.release_limit(policy, record);
                self.state.ledger.add(Trail(record.trail.get()), record.ingress.get(), totals(record));
            }
        }
        let inspected = record.path() == Path::Inspect;
        let tuple = record.inside_tuple(Direction::ToServer);
        let found = Found { slot, direction: Direction::ToServer };
        let (summary, state) = (summary(record, found), &mut *self.state);
        if inspected {
            let (mut session, earlier) = (state.flows.forget_state(slot), state.output.alerts.len());
            state.inspector.contain(|inspector| {
                inspector.finish(&mut session, &tuple, &summary, now, &mut state.output.alerts)
            });
            state.notes.add(slot, state.output.alerts.len() > earlier, || session.detection());
            self.log_transactions(AlertSource::FlowEnd);
        }
        if self.state.options.logs_flows {
            self.log_end(found, summary, now);
        }
        self.state.ftp.forget(slot);
        self.state.flows.close(slot);
    }
}
