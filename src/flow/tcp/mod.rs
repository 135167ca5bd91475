//! Follows a TCP connection's state and the sequence numbers that each end may send.
//!
//! The BPF programs apply [`Tracker::vet`] and [`Tracker::advance`] to plain segments too, on the
//! same stored numbers.

use strum::{FromRepr, IntoStaticStr};

use crate::model::Direction;
use crate::model::layout::TCP_STATE_CLOSED;
use crate::wire::tcp::{ACK, FIN, RST, SYN, Segment, before, option};

/// The least distance behind the newest data at which a segment or acknowledgement still fits.
pub const MIN_SLACK: u32 = 66_000;
/// The largest shift that RFC 7323 allows, assumed where the handshake was not seen.
pub const MAX_SCALE: u8 = 14;

/// The numbers are stored in flow records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum State {
    #[default]
    None = 0,
    SynSent = 1,
    SynReceived = 2,
    Established = 3,
    /// One end has sent its FIN.
    HalfClosed = 4,
    /// Both ends have sent a FIN.
    Closed = TCP_STATE_CLOSED,
    Reset = 6,
}

/// What is known of one end as a sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// The sequence number after the newest that it sent.
    pub end: u32,
    /// The furthest that the other end's window ever let it send.
    pub limit: u32,
    /// The largest window that it advertised, before scaling.
    pub window: u16,
    pub scale: u8,
    pub flags: u8,
}

impl Peer {
    pub const SEEN: u8 = 1;
    pub const SENT_SYN: u8 = 2;
    pub const SENT_FIN: u8 = 4;
    pub const OFFERS_SCALE: u8 = 8;
    /// The other end has acknowledged something, so `limit` holds.
    pub const LIMITED: u8 = 16;
    /// It has sent a SYN into the established connection.
    const RESTARTS: u8 = 32;

    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    fn slack(&self) -> u32 {
        (u32::from(self.window) << self.scale).max(MIN_SLACK)
    }

    /// Whether the segment lies within the window that the receiver offered.
    #[inline(always)]
    pub(super) fn may_send(&self, receiver: &Self, segment: &Segment) -> bool {
        let limit =
            if self.has(Self::LIMITED) { self.limit } else { self.end.wrapping_add(receiver.slack()) };
        let oldest = self.end.wrapping_sub(receiver.slack());
        !receiver.has(Self::SEEN) | (!before(limit, segment.seq()) & !before(segment.end(), oldest))
    }

    /// Without the handshake it cannot be told.
    #[inline(always)]
    pub(super) fn may_acknowledge(&self, receiver: &Self, ack: u32) -> bool {
        let was_sent = !before(receiver.end, ack) & !before(ack, receiver.end.wrapping_sub(self.slack()));
        was_sent | (self.flags & receiver.flags & Self::SENT_SYN == 0)
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, receiver: &mut Self, segment: &Segment) {
        self.end = if before(self.end, segment.end()) { segment.end() } else { self.end };
        self.window = self.window.max(segment.window());
        // One more than the window, so that a probe of a closed window fits.
        let limit = segment.ack().wrapping_add(u32::from(segment.window()) << self.scale).wrapping_add(1);
        if segment.has(ACK) && (!receiver.has(Self::LIMITED) || before(receiver.limit, limit)) {
            receiver.limit = limit;
            receiver.flags |= Self::LIMITED;
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tracker {
    pub state: State,
    /// Indexed by the direction in which the peer sends.
    pub peers: [Peer; 2],
}

/// What one segment did to its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub before: State,
    pub after: State,
    /// False if the segment does not fit the connection, which then stays as it was.
    pub fits: bool,
    /// The connection was picked up without its opening SYN.
    pub midstream: bool,
    /// The sequence number that was due from the sender, if it had been seen.
    pub expected: u32,
}

/// What a firewall should do with a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// Track it.
    Sound,
    /// Only the receiver can tell: deliver it, but believe nothing that it says.
    Doubtful,
    Invalid,
}

impl Tracker {
    /// The checks that a firewall makes beyond those of [`Self::track`].
    #[inline(always)]
    pub fn vet(&self, direction: Direction, segment: &Segment) -> Fit {
        let (sender, receiver) = (&self.peers[direction.index()], &self.peers[direction.reverse().index()]);
        let flags = segment.flags() & (SYN | ACK | FIN | RST);
        if ![ACK, SYN, SYN | ACK, FIN | ACK, RST, RST | ACK].contains(&flags) {
            return Fit::Invalid;
        }
        if flags == ACK && self.state == State::SynSent && !sender.has(Peer::SEEN) {
            // The server still knows an earlier connection, and the client will reset that (RFC 5961).
            return if Self::acknowledges(receiver, segment.ack()) { Fit::Sound } else { Fit::Doubtful };
        }
        if flags & SYN != 0 || !sender.has(Peer::SEEN) {
            return Fit::Sound;
        }
        if flags & RST != 0 {
            let exact = sender.end.wrapping_sub(segment.seq()) <= 1 || self.state < State::Established;
            return if exact || !self.fits(direction, segment) { Fit::Sound } else { Fit::Doubtful };
        }
        if sender.may_acknowledge(receiver, segment.ack()) { Fit::Sound } else { Fit::Invalid }
    }

    /// Starts again if both ends have agreed on a new connection without closing this one. Returns whether so.
    pub fn follow_restart(&mut self, direction: Direction, segment: &Segment) -> bool {
        let (sender, receiver) = (direction.index(), direction.reverse().index());
        if !matches!(self.state, State::Established | State::HalfClosed) {
            return false;
        }
        if !segment.has(ACK) {
            self.peers[sender].flags |= Peer::RESTARTS;
            return false;
        }
        let is_repeat =
            self.fits(direction, segment) && Self::acknowledges(&self.peers[receiver], segment.ack());
        if is_repeat || !self.peers[receiver].has(Peer::RESTARTS) {
            return false;
        }
        *self = Self { state: State::SynSent, ..Self::default() };
        // The SYN's options are forgotten, but an answer offers a scale only if that did.
        let flags = Peer::SEEN | Peer::SENT_SYN | Peer::OFFERS_SCALE;
        self.peers[receiver] = Peer { end: segment.ack(), scale: MAX_SCALE, flags, ..Peer::default() };
        true
    }

    /// Whether this segment opens a new connection on the tuple of one that is over.
    pub fn is_reopened_by(&self, direction: Direction, segment: &Segment) -> bool {
        self.state >= State::Closed && segment.flags() & (SYN | ACK | RST) == SYN && {
            let sender = &self.peers[direction.index()];
            !sender.has(Peer::SEEN) || segment.end() != sender.end || self.state == State::Reset
        }
    }

    #[inline(always)]
    pub fn track(&mut self, direction: Direction, segment: &Segment) -> Step {
        let (state, expected) = (self.state, self.peers[direction.index()].end);
        let fits = if segment.has(SYN) {
            self.track_syn(direction, segment)
        } else {
            self.track_other(direction, segment)
        };
        Step {
            before: state,
            after: self.state,
            fits,
            expected,
            midstream: !self.peers[0].has(Peer::SENT_SYN),
        }
    }

    #[inline(always)]
    fn track_syn(&mut self, direction: Direction, segment: &Segment) -> bool {
        let (sender, receiver) = (self.peers[direction.index()], self.peers[direction.reverse().index()]);
        if segment.has(RST | FIN) {
            return false;
        }
        if self.state >= State::Established {
            // A repeat changes nothing. Any other is answered by the ends themselves (RFC 5961).
            return segment.payload().is_empty() || self.fits(direction, segment);
        }
        let answers = segment.has(ACK);
        if answers && receiver.has(Peer::SEEN) && !Self::acknowledges(&receiver, segment.ack()) {
            return false;
        }
        let scale = segment.option(option::WINDOW_SCALE).and_then(|value| value.first().copied());
        self.peers[direction.index()] = Peer {
            end: segment.end(),
            limit: sender.limit,
            window: segment.window(),
            scale: scale.unwrap_or(0).min(MAX_SCALE),
            flags: Peer::SEEN | Peer::SENT_SYN | if scale.is_some() { Peer::OFFERS_SCALE } else { 0 },
        };
        self.peers[direction.reverse().index()].flags &= !Peer::LIMITED;
        if receiver.has(Peer::SENT_SYN) && (scale.is_none() || !receiver.has(Peer::OFFERS_SCALE)) {
            self.peers.iter_mut().for_each(|peer| peer.scale = 0);
        }
        self.state = self.state.max(if answers { State::SynReceived } else { State::SynSent });
        true
    }

    #[inline(always)]
    fn track_other(&mut self, direction: Direction, segment: &Segment) -> bool {
        let other = self.peers[direction.reverse().index()];
        let sender = &mut self.peers[direction.index()];
        if !sender.has(Peer::SEEN) {
            let refuses_syn = self.state == State::SynSent;
            if refuses_syn && !(segment.has(ACK) && Self::acknowledges(&other, segment.ack())) {
                return false;
            }
            *sender =
                Peer { end: segment.seq(), scale: MAX_SCALE, flags: sender.flags | Peer::SEEN, ..*sender };
        } else if !self.fits(direction, segment) {
            return false;
        }
        self.advance(direction, segment);
        if segment.has(RST) {
            self.state = State::Reset;
        } else if segment.has(FIN) {
            self.peers[direction.index()].flags |= Peer::SENT_FIN;
            let closing = if other.has(Peer::SENT_FIN) { State::Closed } else { State::HalfClosed };
            self.state = self.state.max(closing);
        } else if segment.has(ACK) && (direction == Direction::ToServer || self.state != State::SynReceived) {
            self.state = self.state.max(State::Established);
        }
        true
    }

    /// Whether `ack` can refer to what `peer` has sent.
    #[inline]
    fn acknowledges(peer: &Peer, ack: u32) -> bool {
        !before(peer.end, ack) && !before(ack, peer.end.wrapping_sub(MIN_SLACK))
    }

    #[inline(always)]
    pub fn fits(&self, direction: Direction, segment: &Segment) -> bool {
        self.peers[direction.index()].may_send(&self.peers[direction.reverse().index()], segment)
    }

    #[inline(always)]
    fn advance(&mut self, direction: Direction, segment: &Segment) {
        let [client, server] = &mut self.peers;
        let (sender, receiver) =
            if direction == Direction::ToServer { (client, server) } else { (server, client) };
        sender.advance(receiver, segment);
    }
}

#[cfg(test)]
mod tests;
