//! The records of dropped packets, finished transactions and ended flows, where the logs want them.

use super::judge::summary;
use super::track::nesting;
use super::{Frame, Options, Run, Sorted};
use crate::app::{Detection, ProtocolId};
use crate::flow::tcp::State;
use crate::flow::{Found, Slot};
use crate::model::layout::FlowRecord;
use crate::model::{
    AlertSource, Direction, DropReason, Ending, Event, FlowSummary, Happening, PacketHead, Timestamp, Tuple,
    protocol,
};
use crate::wire::vlan::Tags;

/// What a flow's record needs from its inspection, which may have ended long before.
///
/// It is a byte a slot, in pages that stay untouched unless flows are logged.
pub(super) struct Notes {
    bytes: Vec<u8>,
    pub shutting_down: bool,
}

const ALERTED: u8 = 0x80;
/// Otherwise the low bits are the protocol's index plus one, or zero.
const NO_PROTOCOL: u8 = 0x7f;

impl Notes {
    pub fn new(options: &Options, slots: u32) -> Self {
        Self { bytes: vec![0; if options.logs_flows { slots as usize } else { 0 }], shutting_down: false }
    }

    #[inline]
    pub fn add(&mut self, slot: Slot, alerted: bool, detection: impl FnOnce() -> Detection) {
        let Some(note) = self.bytes.get_mut(slot.index()) else { return };
        let protocol = match detection() {
            Detection::Pending => *note,
            Detection::Failed => NO_PROTOCOL,
            Detection::Known(protocol) => protocol.index() as u8 + 1,
        };
        *note = protocol | if alerted { ALERTED } else { *note & ALERTED };
    }

    fn take(&mut self, slot: Slot) -> (bool, Option<&'static str>) {
        let note = std::mem::take(&mut self.bytes[slot.index()]);
        let known = ProtocolId::all().find(|id| id.index() + 1 == usize::from(note & !ALERTED));
        let failed = (note & !ALERTED == NO_PROTOCOL).then_some("failed");
        (note & ALERTED != 0, known.map(|id| id.get().record_name()).or(failed))
    }
}

/// Zeros stand in for what the frame lacks.
fn start_of(bytes: &[u8]) -> [u8; 20] {
    bytes
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
}

/// The flow's state and its connection's, in Suricata's words.
fn states(record: &FlowRecord) -> (&'static str, Option<&'static str>) {
    match (record.protocol.get(), record.tcp_state()) {
        (protocol::TCP, State::None) => ("new", None),
        (protocol::TCP, State::SynSent) => ("new", Some("syn_sent")),
        (protocol::TCP, State::SynReceived) => ("new", Some("syn_recv")),
        (protocol::TCP, State::Established) => ("established", Some("established")),
        (protocol::TCP, State::HalfClosed) => ("established", Some("fin_wait2")),
        (protocol::TCP, State::Closed | State::Reset) => ("closed", Some("closed")),
        _ => (if record.is_answered() { "established" } else { "new" }, None),
    }
}

impl Run<'_> {
    #[inline]
    pub(super) fn source_of(&self, frame: &Frame) -> AlertSource {
        match self.network {
            Some(_) => AlertSource::Port(frame.origin.port),
            None => AlertSource::Capture(frame.origin.number),
        }
    }

    #[inline]
    pub(super) fn log_transactions(&mut self, source: AlertSource) {
        let state = &mut *self.state;
        if !state.inspector.records.is_empty() {
            state
                .output
                .events
                .extend(state.inspector.records.drain(..).map(|record| Event { source, ..record }));
        }
    }

    #[cold]
    pub(super) fn log_drop(&mut self, frame: &Frame, sorted: &Sorted, reason: DropReason) {
        let headers = &sorted.headers;
        let flow =
            self.index.find(&headers.tuple, sorted.zone).map(|found| (self.index.record(found.slot), found));
        let transport =
            headers.fragment.is_none().then(|| start_of(&frame.bytes[headers.transport..headers.end]));
        let event = Event {
            time: frame.time,
            tuple: flow.map_or(headers.tuple, |(record, found)| record.inside_tuple(found.direction)),
            vlans: headers.vlans,
            flow: flow.map(|(record, found)| summary(record, found)),
            source: self.source_of(frame),
            what: Happening::Drop(
                reason,
                PacketHead { ip: start_of(&frame.bytes[headers.network..]), transport },
            ),
        };
        self.state.output.events.push(event);
    }

    pub(super) fn log_end(&mut self, Found { slot, direction }: Found, flow: FlowSummary, now: Timestamp) {
        let (record, (alerted, app_proto)) = (self.index.record(slot), self.state.notes.take(slot));
        // It was refused before it carried anything.
        if flow.packets == [0; 2] {
            return;
        }
        let ((state, tcp_state), bypassed) =
            (states(record), record.sides.each_ref().map(|side| side.in_xdp()));
        let ending = Ending {
            last_seen: Timestamp::from_secs(record.last_seen.get().into()),
            state,
            tcp_state,
            reason: match record.is_expired(now, &self.state.options.timeouts) {
                true => "timeout",
                false if self.state.notes.shutting_down => "shutdown",
                false => "forced",
            },
            path: record.path(),
            app_proto,
            alerted,
            bypassed_packets: bypassed.map(|(packets, _)| packets),
            bypassed_bytes: bypassed.map(|(_, bytes)| bytes),
            outside: record.is_translated().then(|| outside_tuple(record)),
        };
        let vlans = match (self.network, record.zone.get()) {
            (None, zone) if nesting(zone) == 0 => [zone as u16 & 0xfff, (zone >> 12) as u16],
            _ => Tags(record.side(direction).entry().vlans).ids(),
        };
        let (tuple, what) = (record.inside_tuple(direction), Happening::FlowEnd(ending));
        self.state.output.events.push(Event {
            time: now,
            tuple,
            vlans,
            flow: Some(flow),
            source: AlertSource::FlowEnd,
            what,
        });
    }
}

/// The client as the server sees it, and the server as the client does.
fn outside_tuple(record: &FlowRecord) -> Tuple {
    let [asked, answered] = Direction::BOTH.map(|direction| record.tuple(direction));
    Tuple { src: answered.dst, src_port: answered.dst_port, ..asked }
}
