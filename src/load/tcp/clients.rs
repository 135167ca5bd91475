//! Many TCP clients in a few bytes each. There are no sockets or clocks here.
//!
//! All connections open, then each in turn sends a request and checks its echo, round after round, and then all
//! close. A connection has one segment in flight at most.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Serialize;

use super::{Plan, Segment};
use crate::wire::tcp::{ACK, FIN, PSH, RST, SYN};

const REQUEST: usize = 64;
const RESEND_AFTER: Duration = Duration::from_secs(1);
const TRIES: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub established: u64,
    /// Refused, or never answered.
    pub failed: u64,
    /// Established, and then reset or no longer answered.
    pub lost: u64,
    /// Requests whose echo came back.
    pub exchanges: u64,
    /// Segments that carried another connection's numbers or data.
    pub crossed: u64,
    pub resent: u64,
    pub closed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unopened,
    Opening,
    Idle,
    Asking,
    Closing,
    Ended,
}

#[derive(Clone, Copy, Default)]
struct Connection {
    /// The first sequence number that the server has not answered.
    seq: u32,
    ack: u32,
    state: State,
    tries: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pass {
    Open,
    Round(u32),
    Close,
    Done,
}

pub struct Clients {
    plan: Plan,
    connections: Vec<Connection>,
    pass: Pass,
    /// The connection whose turn is next in this pass.
    next: usize,
    in_flight: usize,
    /// When each segment is due, with its connection and sequence number; the earliest first.
    due: VecDeque<(Duration, usize, u32)>,
    pub counts: Counts,
}

/// It names its connection and its place in it.
fn request(number: usize, seq: u32) -> [u8; REQUEST] {
    let mut request = [b'.'; REQUEST];
    request[..8].copy_from_slice(&((number as u64) << 32 | u64::from(seq)).to_be_bytes());
    request
}

impl Clients {
    /// The plan must have passed its check.
    pub fn new(plan: Plan) -> Self {
        let unopened = |_| Connection { seq: fastrand::u32(..), ..Connection::default() };
        let connections = (0..plan.connections).map(unopened).collect();
        Self {
            plan,
            connections,
            pass: Pass::Open,
            next: 0,
            in_flight: 0,
            due: VecDeque::new(),
            counts: Counts::default(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.pass == Pass::Done
    }

    /// Starts no more connections or requests.
    pub fn wind_down(&mut self) {
        if matches!(self.pass, Pass::Open | Pass::Round(_)) {
            (self.pass, self.next) = (Pass::Close, 0);
        }
    }

    /// Sends again what is overdue, and then at most `allowed` new segments. Returns how many those were.
    pub fn advance(&mut self, now: Duration, allowed: u64, send: &mut impl FnMut(&Segment)) -> u64 {
        self.resend(now, send);
        let mut started = 0;
        while started < allowed && self.in_flight < self.plan.window && !self.is_done() {
            let Some(connection) = self.connections.get_mut(self.next) else {
                if self.in_flight > 0 {
                    break;
                }
                (self.pass, self.next) = (self.following_pass(), 0);
                continue;
            };
            connection.state = match (self.pass, connection.state) {
                (Pass::Open, _) => State::Opening,
                (Pass::Round(_), State::Idle) => State::Asking,
                (Pass::Close, State::Idle) => State::Closing,
                (_, State::Opening | State::Asking) => break,
                _ => {
                    self.next += 1;
                    continue;
                }
            };
            connection.tries = 0;
            self.transmit(self.next, now, send);
            (self.next, self.in_flight, started) = (self.next + 1, self.in_flight + 1, started + 1);
        }
        started
    }

    fn following_pass(&self) -> Pass {
        let round = match self.pass {
            Pass::Open => 0,
            Pass::Round(round) => round + 1,
            Pass::Close | Pass::Done => return Pass::Done,
        };
        let any_alive = self.counts.established > self.counts.lost;
        if any_alive && round < self.plan.rounds { Pass::Round(round) } else { Pass::Close }
    }

    fn resend(&mut self, now: Duration, send: &mut impl FnMut(&Segment)) {
        while let Some(&(due, number, seq)) = self.due.front() {
            let connection = self.connections[number];
            let is_awaited = connection.seq == seq && connection.state != State::Ended;
            if is_awaited && now < due {
                return;
            }
            self.due.pop_front();
            if is_awaited && connection.tries == TRIES {
                self.give_up(number);
            } else if is_awaited {
                self.counts.resent += 1;
                self.transmit(number, now, send);
            }
        }
    }

    fn give_up(&mut self, number: usize) {
        let state = std::mem::replace(&mut self.connections[number].state, State::Ended);
        self.in_flight -= usize::from(state != State::Idle);
        *if state == State::Opening { &mut self.counts.failed } else { &mut self.counts.lost } += 1;
    }

    fn segment<'a>(&self, number: usize, flags: u8, payload: &'a [u8]) -> Segment<'a> {
        let Connection { seq, ack, .. } = self.connections[number];
        Segment { from: self.plan.source(number), to: self.plan.server, seq, ack, flags, payload }
    }

    fn transmit(&mut self, number: usize, now: Duration, send: &mut impl FnMut(&Segment)) {
        self.connections[number].tries += 1;
        let Connection { seq, state, .. } = self.connections[number];
        self.due.push_back((now + RESEND_AFTER, number, seq));
        match state {
            State::Opening => send(&self.segment(number, SYN, &[])),
            State::Asking => send(&self.segment(number, PSH | ACK, &request(number, seq))),
            _ => send(&self.segment(number, FIN | ACK, &[])),
        }
    }

    fn number_of(&self, from: SocketAddr, to: SocketAddr) -> Option<usize> {
        self.plan.number_of(to).filter(|_| from == self.plan.server)
    }

    pub fn receive(&mut self, segment: &Segment, send: &mut impl FnMut(&Segment)) {
        let Some(number) = self.number_of(segment.from, segment.to) else { return };
        let Connection { seq, ack, state, .. } = self.connections[number];
        let (length, after) = match state {
            State::Unopened | State::Ended => return,
            State::Opening => (1, State::Idle),
            State::Idle => (0, State::Idle),
            State::Asking => (REQUEST as u32, State::Idle),
            State::Closing => (1, State::Ended),
        };
        let sent = seq.wrapping_add(length);
        if segment.has(RST) {
            let fits = if state == State::Opening { segment.ack == sent } else { segment.seq == ack };
            return if fits {
                self.give_up(number)
            };
        }
        // A segment that was sent twice may be answered twice, and late.
        if sent.wrapping_sub(segment.ack) > u32::from(TRIES) * REQUEST as u32 {
            return self.counts.crossed += 1;
        }
        if segment.ack != sent || segment.end() == segment.seq {
            return;
        }
        *match state {
            State::Opening if segment.has(SYN) => &mut self.counts.established,
            State::Asking if segment.seq == ack && segment.payload == request(number, seq) => {
                &mut self.counts.exchanges
            }
            State::Asking => return self.counts.crossed += 1,
            State::Closing if segment.has(FIN) => &mut self.counts.closed,
            _ => return,
        } += 1;
        self.in_flight -= 1;
        self.connections[number] = Connection { seq: sent, ack: segment.end(), state: after, tries: 0 };
        // The next request may be long in coming, too long to carry the acknowledgement.
        send(&self.segment(number, ACK, &[]));
    }
}
