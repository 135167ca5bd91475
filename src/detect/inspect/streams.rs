//! Takes a packet through reassembly and its flow's parser, and tries the rules on what comes out.

use super::log::Log;
use super::payload::StreamView;
use super::session::{Deep, Known, State};
use super::{Inspector, bare_packet, in_flow};
use crate::app::{App, DETECTION_EVENTS, Detection, Phase};
use crate::detect::compile::Need;
use crate::detect::eval::Packet;
use crate::detect::events::{DETECTION, Events, STREAM};
use crate::detect::rule::Traits;
use crate::detect::shared::Overrun;
use crate::detect::{FlowContext, FlowVerdict, Judgement, PacketVerdict, Subject};
use crate::flow::stream::{Admission, Reassembler};
use crate::flow::{effort, tcp};
use crate::model::{Alert, Direction, DropReason, FlowSummary, Timestamp, Tuple};
use crate::wire::tcp::{ACK, SYN, URG};
use crate::wire::{Headers, checksum};

/// The effort of the streams of a connection that nobody has answered, which one forged packet can call for.
const OPENING_EFFORT: usize = 4000;
/// The effort of taking a packet this way at all, and of setting up a flow for that.
const PASSAGE_EFFORT: usize = 400;
const DEEPENING_EFFORT: usize = 350;

/// The stand-in for a packet, where data is judged without one.
pub(super) fn without_wire(packet: Packet) -> Packet {
    let traits = packet.traits - Traits::REAL - Traits::PAYLOAD - Traits::SYN;
    Packet { frame: &[], payload: &[], traits, ..packet }
}

/// A receiver takes an urgent byte out of the stream, and would then read other data than the rules did.
#[inline]
fn clear_urgency(Subject { frame, headers, .. }: &mut Subject) {
    if headers.tcp(frame).is_some_and(|segment| segment.has(URG)) {
        let header = headers.transport..headers.payload;
        let former = checksum::sum(&frame[header.clone()]);
        frame[header.start + 13] &= !URG;
        frame[header.start + 18..][..2].fill(0);
        let sum = checksum::sum(&frame[header]);
        checksum::transport_field(headers)
            .into_iter()
            .for_each(|at| checksum::update(frame, at, former, sum));
    }
}

impl Inspector {
    /// Makes sure that the flow has its deep state, unless this packet does not need it or cannot pay for it.
    #[inline]
    pub(super) fn deepen(&mut self, subject: &Subject, flow: &FlowContext, state: &mut State) -> bool {
        if state.deep.is_some() {
            return true;
        }
        // An unanswered SYN costs no memory. The answer tells where the stream starts.
        let segment = subject.headers.tcp(subject.frame);
        let bare_syn = segment.as_ref().is_some_and(|segment| {
            segment.flags() & (SYN | ACK) == SYN
                && segment.payload().is_empty()
                && flow.summary.packets[1] == 0
        });
        if bare_syn || state.known.phase != Phase::Open && state.dormant.is_none() {
            return false;
        }
        let has_missed_start = |step: tcp::Step| step.before >= tcp::State::Established && !state.was_put_off;
        let is_late = flow.tcp.is_some_and(|step| step.midstream || has_missed_start(step));
        if let Some(segment) = segment.filter(|_| flow.summary.packets.contains(&0)) {
            // The sender tries again, so this cuts no connection.
            if self.drops_at_limit() && effort::left() < 2 * OPENING_EFFORT as i64 {
                self.rules.shared.count(Overrun::FlowWork, 1);
                self.work.refusal = (!segment.payload().is_empty()).then_some(DropReason::InspectionLimit);
                state.was_put_off = !is_late;
                return false;
            }
            effort::spend(OPENING_EFFORT);
        }
        effort::spend(DEEPENING_EFFORT);
        let mut app = App::new(&subject.headers.tuple, flow.summary.direction);
        if is_late {
            app.picked_up();
        }
        state.dormant.take().into_iter().for_each(|dormant| app.wake(dormant, &self.rules.needs));
        let streams = flow.tcp.map(|_| Box::new(Reassembler::new(&subject.headers.tuple, is_late)));
        state.deep = Some(Box::new(Deep { streams, app, progress: Default::default(), closed: [false; 2] }));
        true
    }

    pub(super) fn inspect_deeply(
        &mut self,
        subject: &mut Subject,
        flow: &FlowContext,
        state: &mut State,
        standing: Traits,
        first: bool,
        alerts: &mut Vec<Alert>,
    ) -> Judgement {
        effort::spend(PASSAGE_EFFORT);
        let direction = flow.summary.direction;
        let watched =
            self.rules.watches_connections.then(|| checksum::sum(subject.headers.payload(subject.frame)));
        let admission = flow.tcp.zip(state.streams()).map(|(step, streams)| {
            streams.admit(direction, subject.frame, subject.headers, step, &self.rules.limits)
        });
        let rewritten =
            watched.is_some_and(|sum| sum != checksum::sum(subject.headers.payload(subject.frame)));
        self.work.events.raise_if(rewritten, STREAM, "reassembly_overlap_different_data");
        let mut packet = bare_packet(subject.frame, subject.headers, subject.time, subject.rebuilt);
        packet.traits |= standing;

        packet.stream_sizes = state.stream_sizes();
        packet.is_stored = matches!(admission, Some(Admission::Held | Admission::Repeated));
        self.work.refusal = match admission {
            Some(Admission::Refused) => Some(DropReason::Rule),
            Some(Admission::Contrary) => Some(DropReason::InvalidSegment),
            Some(Admission::OverLimit) => {
                self.rules.shared.count(Overrun::StreamMemory, 1);
                Some(DropReason::InspectionLimit)
            }
            Some(Admission::Unassembled) if !subject.checksum_ok => Some(DropReason::BadChecksum),
            Some(Admission::Unassembled) if flow.tcp.is_some_and(|step| !step.fits) => {
                Some(DropReason::InvalidSegment)
            }
            Some(Admission::InOrder)
                if state.streams().is_some_and(|streams| streams.has_overrun(direction)) =>
            {
                Some(DropReason::InvalidSegment)
            }
            _ => None,
        };
        let affordable = self.advance(packet, &flow.summary, state, admission, first, false);
        let packet = in_flow(packet, &flow.summary, &state.known, Phase::Open);
        let mut judgement = self.conclude(&packet, &mut state.memory, alerts);
        if admission.is_some() && self.mode.blocking {
            clear_urgency(subject);
        }
        let payload_blocked = self.work.payload_blocked || self.work.refusal.is_some();
        let Some(deep) = &mut state.deep else { return judgement };
        if !affordable && self.mode.blocking {
            let packet = PacketVerdict::Drop(DropReason::InspectionLimit);
            return Judgement { packet, flow: FlowVerdict::Drop { sid: 0 } };
        }
        // Its bytes count as seen, so a retransmission that is cut differently would get them through.
        if payload_blocked
            && self.mode.blocking
            && matches!(admission, Some(Admission::InOrder | Admission::Held))
        {
            deep.streams.iter_mut().for_each(|streams| streams.refuse(direction));
        }
        if self.rules.stream.bypass
            && judgement.flow == FlowVerdict::Inspect
            && deep
                .streams
                .as_ref()
                .is_some_and(|streams| streams.reached_depth(direction, &self.rules.limits))
        {
            judgement.flow = FlowVerdict::Exhausted;
        }
        let reads_stream = admission.is_some() && state.has(Need::Payload);
        if state.known.phase != Phase::Open
            && !reads_stream
            && !state.has_unread_transactions()
            && (state.known.phase == Phase::Encrypted
                || !state.known.protocols.directions.contains(&Detection::Pending))
        {
            self.let_go(state, subject.headers, &flow.summary, subject.time);
        }
        // Most flows of datagrams have one exchange, and then wait for their timeout.
        if admission.is_none() && flow.summary.packets.iter().sum::<u64>() <= 2 {
            state.dormant = state.deep.as_ref().and_then(|deep| deep.app.dormant());
            state.deep.take_if(|_| state.dormant.is_some());
        }
        judgement
    }

    /// Parses the direction's new data and tries the rules. False if the parser ran out of memory or was blinded.
    fn advance(
        &mut self,
        bare: Packet,
        flow: &FlowSummary,
        state: &mut State,
        admission: Option<Admission>,
        first: bool,
        ending: bool,
    ) -> bool {
        let (rules, work, direction) = (&*self.rules, &mut self.work, flow.direction);
        let State { deep: Some(deep), known, memory, .. } = state else { return true };
        let Deep { streams, app, progress, closed } = &mut **deep;
        let (mut bare, mut affordable, mut tried) = (bare, true, ending);
        loop {
            let chunk = streams.as_mut().and_then(|streams| streams.next_chunk(direction, &rules.limits));
            if tried && chunk.is_none() {
                break;
            }
            let (phase, detection) = (known.phase, app.detection_in(direction));
            if let Some(chunk) = chunk.filter(|chunk| chunk.gap > 0) {
                app.gap(direction, chunk.gap);
                work.events.raise_if(rules.watches_connections && !ending, STREAM, "reassembly_seq_gap");
            }
            let bytes =
                chunk.map_or(if admission.is_some() { &[] } else { bare.payload }, |chunk| chunk.new_bytes());
            if !bytes.is_empty() {
                app.feed(direction, bytes, &rules.needs);
                *known = Known::of(app);
            }
            if rules.needs.detection_events {
                let raised = app.take_events();
                (0..).zip(DETECTION_EVENTS).for_each(|(bit, name)| {
                    _ = work.events.raise_if(raised >> bit & 1 != 0, DETECTION, name)
                });
            }
            let at_depth = chunk
                .is_some_and(|chunk| chunk.offset + chunk.bytes.len() as u64 >= rules.limits.depth)
                && !app.is_endless();
            work.events.raise_if(at_depth && rules.watches_connections, STREAM, "reassembly_depth_reached");
            let mut packet = in_flow(bare, flow, known, phase);
            let detected = app.detection_in(direction);
            packet.traits.set(Traits::DETECTED, detected != detection && detected != Detection::Pending);
            let mut stream = chunk.filter(|_| phase != Phase::Encrypted).map(|chunk| StreamView {
                chunk,
                has_packet: admission == Some(Admission::InOrder),
                watches: &mut progress.watches[packet.direction.index()],
            });
            let mut trial = work.trial(rules, &packet, memory);
            trial.try_packet(stream.as_mut(), first && !tried);
            trial.try_transactions(app, stream.as_ref(), &mut progress.pending);
            Log { packet: &packet, rules, memory, events: &mut self.records }.finished(app);
            affordable &= app.settle(direction, &rules.limits);
            (bare, tried, work.events) = (without_wire(bare), true, Events::default());
        }
        let (at_depth, has_ended) = streams.as_mut().map_or((false, false), |streams| {
            if app.is_endless() {
                streams.lift_depth();
            }
            (streams.reached_depth(direction, &rules.limits), streams.has_ended(direction))
        });
        if ending || !closed[direction.index()] && (at_depth || has_ended) {
            if !std::mem::replace(&mut closed[direction.index()], true) {
                if at_depth {
                    app.cut_off(direction);
                    rules.shared.count(Overrun::StreamDepth, 1);
                } else {
                    app.close(direction);
                }
            }
            *known = Known::of(app);
            let packet = in_flow(bare, flow, known, known.phase);
            work.trial(rules, &packet, memory).try_transactions(app, None, &mut progress.pending);
            Log { packet: &packet, rules, memory, events: &mut self.records }.finished(app);
            affordable &= app.settle(direction, &rules.limits);
        }
        if !affordable {
            *known = Known::of(app);
        }
        match app.take_limits_hit() {
            0 => {}
            times => rules.shared.count(Overrun::Parser, times.into()),
        }
        affordable && !app.is_blinded()
    }

    /// Judges what a flow that has ended still holds.
    pub(super) fn drain(
        &mut self,
        state: &mut State,
        tuple: &Tuple,
        flow: &FlowSummary,
        now: Timestamp,
        alerts: &mut Vec<Alert>,
    ) {
        let Some(deep) = &mut state.deep else { return };
        crate::model::shared::prefetch(&**deep);
        match &mut deep.streams {
            Some(streams) => streams.flush(),
            None if deep.app.holds_nothing() => return,
            None => {}
        }
        let admission = state.connected.then_some(Admission::Empty);
        // Closing the server's direction can complete a request.
        for direction in [Direction::ToServer, Direction::ToClient, Direction::ToServer] {
            let tuple = if direction == Direction::ToServer { *tuple } else { tuple.reverse() };
            let (headers, flow) =
                (Headers { tuple, ..Headers::default() }, FlowSummary { direction, ..*flow });
            let mut packet = without_wire(bare_packet(&[], &headers, now, false));
            packet.traits |= Traits::standing(state.established);
            packet.stream_sizes = state.stream_sizes();
            self.advance(packet, &flow, state, admission, false, true);
            self.conclude(&in_flow(packet, &flow, &state.known, Phase::Open), &mut state.memory, alerts);
        }
        self.let_go(state, &Headers { tuple: *tuple, ..Headers::default() }, flow, now);
    }

    /// Ends the parsing of a flow, and logs the transactions that were never finished.
    pub(super) fn let_go(
        &mut self,
        state: &mut State,
        headers: &Headers,
        flow: &FlowSummary,
        now: Timestamp,
    ) {
        let Some(deep) = state.deep.take() else { return };
        let headers = Headers { tuple: headers.tuple, vlans: headers.vlans, ..Headers::default() };
        let packet = &in_flow(bare_packet(&[], &headers, now, false), flow, &state.known, Phase::Open);
        let mut log =
            Log { packet, rules: &self.rules, memory: &mut state.memory, events: &mut self.records };
        deep.app.transactions().for_each(|unfinished| log.record(unfinished));
    }
}
