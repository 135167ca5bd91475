//! Judges each packet of a flow: reassembles, parses, tries the rules and gives the verdict.

mod allowance;
mod details;
mod familiar;
mod fields;
mod flood;
mod log;
mod meter;
mod payload;
mod session;
mod streams;
mod transactions;
mod trial;
mod undecoded;
mod verdict;
mod wishes;

use std::sync::Arc;

use allowance::Lender;
pub use session::Session;
use session::{Interests, Known, Renaming, State};
use trial::{Trial, Work};

use super::compile::{Interest, Need};
use super::eval::Packet;
use super::events;
use super::rule::Traits;
use super::{FlowContext, FlowVerdict, Judgement, Mode, PacketVerdict, RuleSet, Subject};
use crate::app::Phase;
use crate::flow::{effort, tcp};
use crate::model::{Alert, Direction, DropReason, FlowSummary, Timestamp, Tuple, protocol};
use crate::wire::tcp::{ACK, FIN, RST, SYN};
use crate::wire::{Headers, tunnel};

const ESP: u8 = 50;

/// One worker's means to inspect.
pub struct Inspector {
    rules: Arc<RuleSet>,
    mode: Mode,
    work: Work,
    lender: Lender,
    /// The time of the latest packet that was metered.
    metered_at: Timestamp,
    interests: Interests,
    renaming: Renaming,
    /// Of transactions that have finished, for the caller to take.
    pub records: Vec<crate::model::Event>,
    /// The sid of the rule that blocked the latest packet, if one did.
    pub blocked_by: Option<u32>,
}

/// The packet as it is before anything is known of its flow.
#[inline]
fn bare_packet<'a>(frame: &'a [u8], headers: &'a Headers, time: Timestamp, rebuilt: bool) -> Packet<'a> {
    let tuple = &headers.tuple;
    let payload = match tuple.protocol {
        _ if headers.fragment.is_some() => &[],
        ESP => headers.payload(frame).get(8..).unwrap_or_default(),
        // What a tunnel carries is inspected as a packet of its own.
        protocol::UDP if tunnel::may_carry(tuple) && tunnel::inner(frame, headers).is_some() => &[],
        _ if tuple.has_ports() || tuple.is_icmp() => headers.payload(frame),
        _ => &[],
    };
    let mut traits = Traits::REAL | if tuple.ipv6 { Traits::IPV6 } else { Traits::IPV4 };
    traits |= if rebuilt { Traits::REBUILT } else { Traits::NOT_REBUILT };
    traits.set(Traits::PAYLOAD, !payload.is_empty());
    traits.set(Traits::SYN, headers.tcp(frame).is_some_and(|segment| segment.has(SYN)));
    Packet {
        frame,
        headers,
        payload,
        time,
        traits,
        direction: Direction::ToServer,
        flow: None,
        protocols: Default::default(),
        stream_sizes: None,
        is_stored: false,
    }
}

/// Adds what is known of the packet's flow. `phase` is the flow's before this packet.
#[inline]
fn in_flow<'a>(mut packet: Packet<'a>, flow: &'a FlowSummary, known: &Known, phase: Phase) -> Packet<'a> {
    packet.direction = known.orient(flow.direction);
    packet.traits |= Traits::FLOW | Traits::going(packet.direction);
    (packet.flow, packet.protocols) = (Some(flow), known.protocols);
    if known.reversed {
        packet.stream_sizes.iter_mut().for_each(|sizes| sizes.reverse());
    }
    if phase == Phase::Encrypted {
        packet.payload = &[];
        packet.traits -= Traits::PAYLOAD;
    }
    packet
}

impl Inspector {
    pub fn new(rules: Arc<RuleSet>, mode: Mode) -> Self {
        let (work, lender, metered_at, interests, records, blocked_by) = Default::default();
        Self {
            rules,
            mode,
            work,
            lender,
            metered_at,
            interests,
            renaming: Renaming::default(),
            records,
            blocked_by,
        }
    }

    /// One for other rules, which takes over what these have noted of each flow.
    pub fn successor(&self, rules: Arc<RuleSet>, mode: Mode) -> Self {
        let renaming = Renaming { generation: self.rules.generation, names: rules.names_for(&self.rules) };
        Self { renaming, ..Self::new(rules, mode) }
    }

    /// Lets go of what the rules before these held for a flow. `tuple` is its client's.
    pub fn renew(&mut self, session: &mut Session, tuple: &Tuple) {
        if session.0.as_ref().is_some_and(|state| state.generation != self.rules.generation) {
            self.begin(&mut session.0, tuple, Direction::ToServer);
        }
    }

    #[inline]
    fn begin<'a>(
        &mut self,
        place: &'a mut Option<Box<State>>,
        tuple: &Tuple,
        direction: Direction,
    ) -> &'a mut Box<State> {
        let mut state = State::new(&self.rules, &mut self.interests, tuple, direction);
        if let Some(earlier) = place.take() {
            state.inherit(*earlier, &self.renaming);
        }
        place.insert(state)
    }

    pub fn has_rules(&self, rules: &Arc<RuleSet>) -> bool {
        Arc::ptr_eq(&self.rules, rules)
    }

    /// Does `work`, or returns nothing if that panics. The session that it worked on must then be dropped.
    #[inline]
    pub fn contain<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(self)));
        if outcome.is_err() {
            self.work = Work::default();
            effort::allow(effort::UNLIMITED);
        }
        outcome.ok()
    }

    /// Appends the packet's alerts. A session from another rule set starts afresh, as after a gap.
    #[inline]
    pub fn inspect(
        &mut self,
        mut subject: Subject,
        session: &mut Session,
        alerts: &mut Vec<Alert>,
    ) -> Judgement {
        let tuple = &subject.headers.tuple;
        self.blocked_by = None;
        if self.rules.surveys_headers {
            events::survey_ip(&subject.frame[subject.headers.network..], tuple.ipv6, &mut self.work.events);
        }
        let has_flows = tuple.has_ports() || tuple.is_icmp() || tuple.protocol == ESP || self.mode.live;
        let grant = self.start_meter(session, tuple, subject.frame.len(), subject.time);
        let mut judgement = match subject.flow.filter(|_| has_flows) {
            Some(flow) if !flow.related => self.inspect_in_flow(&mut subject, &flow, session, alerts),
            flow => self.inspect_alone(&subject, flow.as_ref(), session, alerts),
        };
        #[cfg(debug_assertions)]
        fail_if_asked(subject.frame);
        if grant.is_some_and(|grant| !self.stop_meter(session, tuple, grant)) {
            judgement = self.give_up(judgement);
            // Whoever forges an ICMP error, or a packet that the ends would ignore, must not be able to end a flow.
            let is_stray = |flow: FlowContext| flow.related || flow.tcp.is_some_and(|step| !step.fits);
            if !subject.checksum_ok || subject.flow.is_some_and(is_stray) {
                judgement.flow = FlowVerdict::Inspect;
            }
        }
        if let Some(reason) = self.work.refusal.take()
            && self.mode.blocking
            && judgement.packet == PacketVerdict::Accept
        {
            judgement.packet = PacketVerdict::Drop(reason);
        }
        if self.rules.extras.logs_tagged {
            self.log_tagged(&subject, session, &mut judgement);
        }
        if !self.work.replacements.is_empty() {
            self.replace(&mut subject);
        }
        self.work.forget_packet();
        judgement
    }

    /// Judges a packet that has no flow, or is an ICMP error about one.
    fn inspect_alone(
        &mut self,
        subject: &Subject,
        related: Option<&FlowContext>,
        session: &mut Session,
        alerts: &mut Vec<Alert>,
    ) -> Judgement {
        let mut packet = bare_packet(subject.frame, subject.headers, subject.time, subject.rebuilt);
        let state = session.0.as_deref_mut().filter(|state| state.generation == self.rules.generation);
        let mut no_memory = None;
        let memory = match related.zip(state) {
            Some((flow, state)) => {
                packet = in_flow(packet, &flow.summary, &state.known, Phase::Open);
                packet.protocols = Default::default();
                packet.traits |= Traits::standing(state.established);
                &mut state.memory
            }
            None => {
                packet.traits |= Traits::TO_SERVER;
                &mut no_memory
            }
        };
        self.work.trial(&self.rules, &packet, memory).try_packet(None, true);
        let judgement = self.conclude(&packet, memory, alerts);
        if packet.flow.is_some() { judgement } else { Judgement { flow: FlowVerdict::Inspect, ..judgement } }
    }

    #[inline]
    fn inspect_in_flow(
        &mut self,
        subject: &mut Subject,
        flow: &FlowContext,
        session: &mut Session,
        alerts: &mut Vec<Alert>,
    ) -> Judgement {
        let (tuple, direction) = (&subject.headers.tuple, flow.summary.direction);
        let state = match &mut session.0 {
            Some(state) if state.generation == self.rules.generation => state,
            slot => self.begin(slot, tuple, direction),
        };
        let standing = match flow.tcp {
            Some(step) => match self.follow(subject, state, direction, step) {
                Some(standing) => standing,
                None => {
                    let packet = PacketVerdict::Drop(DropReason::InvalidSegment);
                    return Judgement { packet, flow: FlowVerdict::Drop { sid: 0 } };
                }
            },
            None => {
                state.established = flow.summary.packets.iter().all(|&count| count > 0);
                Traits::standing(state.established)
            }
        };

        let first = std::mem::take(&mut state.awaits_first[direction.index()]);
        let deep = match tuple.protocol {
            protocol::TCP => state.connected && state.interest.goes_deep(true),
            protocol::UDP => state.interest.goes_deep(false),
            _ => false,
        };
        let mut judgement = if deep && self.deepen(subject, flow, state) {
            self.inspect_deeply(subject, flow, state, standing, first, alerts)
        } else {
            let mut packet = bare_packet(subject.frame, subject.headers, subject.time, subject.rebuilt);
            packet.stream_sizes = state.stream_sizes();
            packet = in_flow(packet, &flow.summary, &state.known, state.known.phase);
            packet.traits |= standing;
            self.work.trial(&self.rules, &packet, &mut state.memory).try_packet(None, first);
            self.conclude(&packet, &mut state.memory, alerts)
        };
        if judgement.flow == FlowVerdict::Inspect
            && state.first_need().is_none()
            && state.awaits_first == [false; 2]
            && !self.rules.extras.bypasses_only_by_rule
        {
            judgement.flow = FlowVerdict::Exhausted;
        }
        if judgement.flow != FlowVerdict::Inspect {
            self.let_go(state, subject.headers, &flow.summary, subject.time);
        }
        judgement
    }

    /// Follows a TCP connection, and says whether the segment counts as established. `None` if the flow
    /// is refused, as Suricata inline does with one that it may not pick up.
    #[inline]
    fn follow(
        &mut self,
        subject: &Subject,
        state: &mut State,
        direction: Direction,
        step: tcp::Step,
    ) -> Option<Traits> {
        let Some(segment) = subject.headers.tcp(subject.frame) else { return Some(Traits::NOT_ESTABLISHED) };
        state.connected = !step.midstream || self.mode.live || self.rules.stream.midstream;
        if self.rules.watches_connections {
            let connection = state.connection.get_or_insert_default();
            connection.watch(direction, &segment, step, state.connected, &mut self.work.events);
        }
        if !state.connected {
            let refused =
                self.mode.blocking && segment.has(ACK | FIN) && !segment.has(RST) && subject.checksum_ok;
            return (!refused).then_some(Traits::NOT_ESTABLISHED);
        }
        if step.fits {
            let size = |state: &State| state.stream_sizes().map_or(0, |sizes| sizes[direction.index()]);
            // No stream knows of the bare SYNs so far, so this one's data has to start where they all do.
            let follows_bare_syn = step.before == tcp::State::SynSent
                && segment.flags() & (SYN | ACK) == SYN
                && !segment.payload().is_empty()
                && state.deep.is_none()
                && state.interest.goes_deep(true);
            let earlier = follows_bare_syn.then(|| size(state));
            state.count(direction, &segment);
            if earlier.is_some_and(|earlier| earlier > 1 || size(state) != 1 + segment.payload().len() as u32)
            {
                // Only this segment is kept from the streams; a client repeats its SYN without the data.
                (state.connected, self.work.refusal) = (false, Some(DropReason::InvalidSegment));
                return Some(Traits::NOT_ESTABLISHED);
            }
        }
        state.established = step.after >= tcp::State::Established;

        let carries_data =
            step.fits && !segment.payload().is_empty() && (state.established || segment.has(SYN));
        let mut standing = Traits::standing(step.before >= tcp::State::Established);
        standing.set(Traits::EARLY_DATA, carries_data);
        Some(standing)
    }

    /// Inspects what the flow still holds back. `tuple` is in the direction of the server.
    pub fn finish(
        &mut self,
        session: &mut Session,
        tuple: &Tuple,
        flow: &FlowSummary,
        now: Timestamp,
        alerts: &mut Vec<Alert>,
    ) {
        session.0.take_if(|state| state.deep.is_none());
        if session.0.is_none() {
            return;
        }
        let grant = self.start_meter(session, tuple, 0, now);
        if let Some(mut state) = session.0.take().filter(|state| state.generation == self.rules.generation) {
            self.drain(&mut state, tuple, flow, now, alerts);
        }
        grant.into_iter().for_each(|grant| _ = self.stop_meter(&mut Session::default(), tuple, grant));
        self.work.forget_packet();
    }

    /// In words, with a rule as an example.
    pub fn why_inspected(&self, session: &Session, tuple: &Tuple) -> String {
        let Some(state) = session.0.as_ref().filter(|state| state.generation == self.rules.generation) else {
            return "the rules have not seen a packet of it yet".into();
        };
        let Some(need) = state.first_need() else {
            return match state.awaits_first == [false; 2] {
                true if self.rules.extras.bypasses_only_by_rule => "bypass.only-by-rule is set".into(),
                true => "a rule's `tag` may log its packets".into(),
                false => "address rules wait for the first packet in the other direction".into(),
            };
        };
        let what = match need {
            Need::Payload | Need::Reassembly => "its payload",
            Need::Transactions => "its application protocol",
            Need::Packets => "every packet's headers",
            Need::MarkedPackets => "its packets' headers once a flowbit is set",
            Need::Opening => "its packets until it is established",
            Need::Detection => "which protocol it speaks",
        };
        let protocols = state.possible_protocols();
        let example = self.rules.rules.iter().find(|rule| {
            rule.transports.has(tuple.protocol)
                && Interest::of(rule).has(need, protocols)
                && [*tuple, tuple.reverse()].iter().any(|tuple| rule.header.matches(tuple, tuple.has_ports()))
        });
        match example {
            Some(rule) => format!("rules such as sid {} read {what}", rule.signature.sid),
            None => format!("the logs read {what}"),
        }
    }
}

/// No known packet makes inspection panic, so a test names the end of one that shall. Release builds lack this.
#[cfg(debug_assertions)]
fn fail_if_asked(frame: &[u8]) {
    static ENDING: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("XSKFW_PANIC_ON").ok());
    assert!(!ENDING.as_ref().is_some_and(|ending| frame.ends_with(ending.as_bytes())), "XSKFW_PANIC_ON");
}
