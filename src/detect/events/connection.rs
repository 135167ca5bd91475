//! What is wrong with a TCP segment, given those before it.

use super::{Events, STREAM};
use crate::flow::tcp::{MAX_SCALE, State, Step};
use crate::model::Direction::{self, ToClient, ToServer};
use crate::wire::be32;
use crate::wire::tcp::{ACK, FIN, RST, SYN, Segment, URG, before, option};

/// More different openings than this are a flood.
const MAX_SYNS: u8 = 10;
const MAX_SYN_ACKS: u8 = 5;
/// So many urgent bytes of one sender are the most that Suricata takes out of a stream.
const MAX_URGENT: u32 = 1 << 16;

/// What one end has sent.
#[derive(Clone, Copy, Debug, Default)]
struct Sender {
    /// The sequence number of its SYN.
    first: Option<u32>,
    next: Option<u32>,
    /// How much of it the other end has acknowledged.
    acknowledged: Option<u32>,
    window: u16,
    scale: Option<u8>,
    /// How far the other end has let it send.
    limit: Option<u32>,
    timestamp: Option<u32>,
    openings: u8,
    urgent_bytes: u32,
    finished: bool,
    reset: bool,
}

impl Sender {
    fn is_all_acknowledged(&self) -> bool {
        self.next == self.acknowledged
    }
}

#[derive(Debug, Default)]
pub struct Connection([Sender; 2]);

impl Connection {
    /// `followed` is false for a connection that was not picked up.
    pub fn watch(
        &mut self,
        direction: Direction,
        segment: &Segment,
        step: Step,
        followed: bool,
        events: &mut Events,
    ) {
        let mut raise = |name: &str| events.raise(STREAM, name);
        let ends = [direction, direction.reverse()].map(|end| self.0[end.index()]);
        if segment.has(SYN) && segment.has(FIN) {
            return raise("fin_syn");
        } else if !followed || step.before == State::None && !segment.has(SYN) {
            let orphan = [(RST, "rst_but_no_session"), (FIN, "fin_but_no_session")];
            orphan.iter().filter(|(flag, _)| segment.has(*flag)).take(1).for_each(|(_, name)| raise(name));
        } else if segment.has(SYN) {
            opening(direction, segment, step.before, ends).into_iter().for_each(&mut raise);
        } else if step.before < State::Established && !segment.has(RST | FIN) {
            handshake(direction, segment, step.before, ends).into_iter().for_each(&mut raise);
        } else {
            exchange(segment, step, ends, &mut raise);
        }
        if followed && step.fits {
            self.note(direction, segment, &mut raise);
        }
    }

    fn note(&mut self, direction: Direction, segment: &Segment, raise: &mut impl FnMut(&str)) {
        let later = |known: Option<u32>, new| known.filter(|&known| before(new, known)).or(Some(new));
        let sender = &mut self.0[direction.index()];
        if segment.has(SYN) && sender.first.replace(segment.seq()) != Some(segment.seq()) {
            *sender = Sender {
                first: sender.first,
                openings: sender.openings.saturating_add(1),
                ..Sender::default()
            };
            sender.scale = Some(
                segment.option(option::WINDOW_SCALE).and_then(|value| value.first().copied()).unwrap_or(0),
            );
            match direction {
                ToServer if sender.openings > MAX_SYNS => raise("3whs_syn_flood"),
                ToClient if sender.openings > MAX_SYN_ACKS => raise("3whs_synack_flood"),
                _ => {}
            }
        }
        (sender.next, sender.window) = (later(sender.next, segment.end()), segment.window());
        sender.timestamp =
            timestamp(segment).and_then(|new| later(sender.timestamp, new)).or(sender.timestamp);
        if segment.has(URG) && !segment.payload().is_empty() {
            sender.urgent_bytes = sender.urgent_bytes.saturating_add(1);
            if sender.urgent_bytes == MAX_URGENT {
                raise("reassembly_urgent_oob_limit_reached");
            }
        }
        sender.finished |= segment.has(FIN);
        sender.reset = segment.has(RST);
        let room = u32::from(sender.window) << sender.scale.unwrap_or(MAX_SCALE).min(MAX_SCALE);
        let receiver = &mut self.0[direction.reverse().index()];
        if segment.has(ACK) {
            receiver.limit = later(receiver.limit, segment.ack().wrapping_add(room));
            receiver.acknowledged = later(receiver.acknowledged, segment.ack());
        }
    }
}

fn timestamp(segment: &Segment) -> Option<u32> {
    segment.option(option::TIMESTAMP).filter(|value| value.len() == 8).map(|value| be32(value, 0))
}

/// For a segment with SYN.
fn opening(
    direction: Direction,
    segment: &Segment,
    state: State,
    [sender, receiver]: [Sender; 2],
) -> Option<&'static str> {
    let repeats = sender.first == Some(segment.seq());
    let answers_syn = receiver.first.map(|first| first.wrapping_add(1)) == Some(segment.ack());
    let answers = answers_syn || receiver.next == Some(segment.ack()) || receiver.next.is_none();
    Some(match (state, direction, segment.has(ACK)) {
        (State::SynSent, ToServer, true) if receiver.first.is_none() => "3whs_synack_in_wrong_direction",
        (State::SynSent, ToServer, true) if !answers => "4whs_synack_with_wrong_ack",
        (State::SynSent, ToServer, true) if !repeats => "4whs_synack_with_wrong_syn",
        (State::SynSent, ToClient, true) if !answers => "3whs_synack_with_wrong_ack",
        (State::SynSent, ToClient, true) if answers_syn && receiver.next != Some(segment.ack()) => {
            "3whs_synack_tfo_data_ignored"
        }
        (State::SynReceived, ToServer, true) if !repeats => "3whs_synack_toserver_on_syn_recv",
        (State::SynReceived, ToClient, true) if !answers => "3whs_synack_resend_with_different_ack",
        (State::SynReceived, ToClient, true) if !repeats => "3whs_synack_resend_with_diff_seq",
        (State::SynReceived, ToClient, false) => "3whs_syn_toclient_on_syn_recv",
        (State::SynReceived, ToServer, false) if !repeats => "3whs_syn_resend_diff_seq_on_syn_recv",
        (State::Established, ToServer, true) => "est_synack_toserver",
        (State::Established, ToClient, true) if !answers => "est_synack_resend_with_different_ack",
        (State::Established, ToClient, true) if !repeats => "est_synack_resend_with_diff_seq",
        (State::Established, ToClient, true) if sender.next != Some(segment.end()) => "est_synack_resend",
        (State::Established, ToClient, false) => "est_syn_toclient",
        (State::Established, ToServer, false) if !repeats => "est_syn_resend_diff_seq",
        (State::Established, ToServer, false) => "est_syn_resend",
        (State::HalfClosed, _, false) => "shutdown_syn_resend",
        _ => return None,
    })
}

/// For a plain segment before the handshake is complete.
fn handshake(
    direction: Direction,
    segment: &Segment,
    state: State,
    [sender, receiver]: [Sender; 2],
) -> Option<&'static str> {
    let (continues, answers) = (sender.next? == segment.seq(), receiver.next? == segment.ack());
    Some(match direction {
        _ if state != State::SynReceived || !segment.has(ACK) => return None,
        // The server answered with a bare SYN, so the last step is its own.
        ToClient if receiver.acknowledged.is_none() && !answers => "4whs_invalid_ack",
        ToClient if receiver.acknowledged.is_none() && !continues => "4whs_wrong_seq",
        ToClient if segment.payload().is_empty() && !answers => "3whs_ack_in_wrong_dir",
        ToClient => return None,
        ToServer if answers => return None,
        ToServer if continues && !segment.payload().is_empty() => "3whs_ack_data_inject",
        ToServer if continues => "3whs_right_seq_wrong_ack_evasion",
        ToServer => "3whs_wrong_seq_wrong_ack",
    })
}

fn exchange(segment: &Segment, step: Step, [sender, receiver]: [Sender; 2], raise: &mut impl FnMut(&str)) {
    let has_data = !segment.payload().is_empty();
    // Segments that were merely not seen may be acknowledged, up to the window.
    let is_passed = |bound: Option<u32>| bound.is_some_and(|bound| before(bound, segment.ack()));
    let overreaches = segment.has(ACK) && is_passed(receiver.next) && is_passed(receiver.limit);
    let is_known = |limit: Option<u32>| has_data && limit.is_some_and(|limit| !before(limit, segment.end()));
    // The names of a wrong acknowledgement, of a wrong segment and of a wrong FIN, by the sender's state.
    let [bad_ack, bad_segment, bad_fin] = match (sender.finished, receiver.finished) {
        _ if segment.has(RST) => ["rst_invalid_ack", "", ""],
        _ if step.before == State::Reset => [""; 3],
        (false, false) if segment.has(FIN) => ["fin_invalid_ack", "", "fin_out_of_window"],
        (false, false) => ["est_invalid_ack", "est_packet_out_of_window", ""],
        (false, true) if receiver.is_all_acknowledged() => {
            ["fin2_invalid_ack", "fin2_ack_wrong_seq", "fin2_fin_wrong_seq"]
        }
        (false, true) => ["fin1_invalid_ack", "fin1_ack_wrong_seq", "fin1_fin_wrong_seq"],
        (true, false) => {
            ["closewait_invalid_ack", "closewait_ack_out_of_window", "closewait_fin_out_of_window"]
        }
        (true, true) if sender.is_all_acknowledged() => ["lastack_invalid_ack", "lastack_ack_wrong_seq", ""],
        (true, true) if !receiver.is_all_acknowledged() => {
            ["closing_invalid_ack", "closing_ack_wrong_seq", ""]
        }
        (true, true) => ["timewait_invalid_ack", "timewait_ack_wrong_seq", ""],
    };
    let is_old = sender.acknowledged.is_some_and(|acknowledged| before(segment.seq(), acknowledged));
    let is_stale =
        timestamp(segment).zip(sender.timestamp).is_some_and(|(new, last)| before(new.wrapping_add(1), last));
    let jumps = sender.next.is_some_and(|next| before(next, segment.seq()));
    let findings = [
        (overreaches, "pkt_invalid_ack"),
        (overreaches, bad_ack),
        (!step.fits, if segment.has(FIN) { bad_fin } else { bad_segment }),
        (!segment.has(ACK) && segment.ack() != 0, "pkt_broken_ack"),
        (segment.has(RST) && has_data, "rst_with_data"),
        (sender.reset && !segment.has(RST) && has_data && !is_known(sender.next), "suspected_rst_inject"),
        (is_known(sender.acknowledged), "pkt_spurious_retransmission"),
        (is_known(sender.next) && !is_known(sender.acknowledged) && sender.finished, "pkt_retransmission"),
        (
            !step.fits && is_old && has_data,
            if sender.finished { "closewait_pkt_before_last_ack" } else { "est_pkt_before_last_ack" },
        ),
        (
            has_data
                && sender.first.is_some_and(|first| sender.next == Some(first.wrapping_add(1)))
                && is_old,
            "reassembly_segment_before_base_seq",
        ),
        (is_stale && !is_known(sender.next) && has_data && jumps, "pkt_invalid_timestamp"),
        (
            !has_data && !segment.has(RST | FIN) && overreaches && jumps && segment.window() < sender.window,
            "pkt_bad_window_update",
        ),
    ];
    findings.into_iter().filter(|&(found, name)| found && !name.is_empty()).for_each(|(_, name)| raise(name));
}
