//! Inline TCP reassembly.
//!
//! Each segment goes through [`Reassembler::admit`], and [`Reassembler::next_chunk`] then gives the
//! bytes that it put in order. Bytes are stored once, until they are acknowledged and out of the
//! look-back, because a retransmission has to be compared with them. Chunks borrow from that store.

mod budget;
mod half;

use std::sync::Arc;

pub use budget::{Budget, Charge};
use half::Half;

use super::tcp::{State, Step};
use crate::config::Reassembly;
use crate::model::{Direction, Tuple};
use crate::wire::tcp::{ACK, FIN, RST, SYN};
use crate::wire::{Headers, checksum};

/// The usual [`Limits::look_back`].
pub const LOOK_BACK: usize = 4096;

/// Shared by all flows; clone it for each worker.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Bytes of each direction that are reassembled.
    pub depth: u64,
    /// Earlier bytes that a chunk shows in front of its new ones.
    pub look_back: usize,
    pub budget: Arc<Budget>,
    /// Half of it, for the bytes that one end alone can pile up: those out of order, or never answered.
    piles: Arc<Budget>,
}

impl Limits {
    pub fn new(settings: &Reassembly) -> Self {
        let cap = usize::try_from(settings.memcap).ok().filter(|&cap| cap > 0).unwrap_or(usize::MAX);
        Self {
            depth: if settings.depth == 0 { u64::MAX } else { settings.depth },
            look_back: LOOK_BACK,
            budget: Budget::new(cap),
            piles: Budget::new(cap / 2),
        }
    }
}

/// What became of a segment's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Empty,
    /// It continues the stream, so a chunk shows it.
    InOrder,
    /// It waits for earlier bytes; the segment that brings them yields the chunk.
    Held,
    /// All of it was seen before.
    Repeated,
    /// Some or all of it is in no chunk: it lies past the depth or before the pick-up, or the segment
    /// is a reset or does not fit its connection. Inspect the packet on its own.
    Unassembled,
    /// It overlaps a segment that was refused, and must be dropped too.
    Refused,
    /// It is a SYN that disowns the data of an earlier one, data of a stream whose start the server has
    /// disowned, or data before a start that the handshake has fixed. It must be dropped.
    Contrary,
    /// Storing it would pass a limit on memory. Nothing was stored, so a retransmission may succeed.
    OverLimit,
}

/// A run of the stream that ends in bytes not shown before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk<'a> {
    /// The look-back, which never reaches across a gap, and then the new bytes.
    pub bytes: &'a [u8],
    /// Where the new bytes start.
    pub fresh: usize,
    /// The position of `bytes[0]` in the stream.
    pub offset: u64,
    /// How many bytes were lost just before this chunk.
    pub gap: u64,
}

impl<'a> Chunk<'a> {
    pub fn new_bytes(&self) -> &'a [u8] {
        &self.bytes[self.fresh..]
    }
}

/// Both directions of one connection.
#[derive(Debug, Default)]
pub struct Reassembler {
    halves: [Half; 2],
    /// It began after the handshake, so a repeated answer to the SYN says nothing about where its streams start.
    is_late: bool,
    /// It saw the handshake, so no data can precede the start of a stream.
    saw_opening: bool,
}

impl Reassembler {
    /// Takes the tuple of either direction.
    #[inline]
    pub fn new(tuple: &Tuple, is_late: bool) -> Self {
        let charge = Charge::between(tuple);
        Self { halves: [charge.sibling(), charge].map(Half::new), is_late, saw_opening: false }
    }

    /// Takes in any segment of the connection, bare acknowledgements too. Where it contradicts
    /// earlier bytes, the frame is given those, and its checksum is mended.
    #[inline]
    pub fn admit(
        &mut self,
        direction: Direction,
        frame: &mut [u8],
        headers: &Headers,
        step: Step,
        limits: &Limits,
    ) -> Admission {
        let Some(segment) = headers.tcp(frame) else { return Admission::Empty };
        let len = segment.payload().len();
        if !step.fits || segment.has(RST) {
            if step.fits {
                self.halves.iter_mut().for_each(|half| half.trim(limits.look_back));
            }
            return if len == 0 { Admission::Empty } else { Admission::Unassembled };
        }
        let opening = step.before < State::Established;
        self.saw_opening |= opening && !self.is_late;
        if segment.has(ACK) {
            if segment.has(SYN) && direction == Direction::ToClient && !self.is_late {
                self.take_answer(segment.seq(), segment.ack());
            }
            self.halves[direction.reverse().index()].acknowledge(segment.ack(), opening, limits.look_back);
        }
        let half = &mut self.halves[direction.index()];
        let seq = segment.seq().wrapping_add(segment.has(SYN).into());
        let starts = segment.has(SYN) && opening;
        if starts && half.is_disowned_by(seq) {
            return Admission::Contrary;
        }
        if opening && !starts && !self.is_late && direction == Direction::ToServer {
            half.start_at(step.expected, None);
        }
        half.start_at(seq, starts.then_some(len));
        if segment.has(FIN) {
            half.end_at(seq.wrapping_add(len as u32));
        }
        if len == 0 {
            return Admission::Empty;
        }
        if half.is_disowned || self.saw_opening && half.precedes_start(seq, len) {
            return Admission::Contrary;
        }
        let (admission, former_sum) = half.store(seq, &mut frame[headers.payload..headers.end], limits);
        if let Some((old, field)) = former_sum.zip(checksum::transport_field(headers)) {
            let new = checksum::sum(headers.payload(frame));
            checksum::update(frame, field, old, new);
        }
        admission
    }

    /// The server's first answer says where both streams start, whatever the client has sent ahead of it.
    fn take_answer(&mut self, seq: u32, ack: u32) {
        let [client, server] = &mut self.halves;
        if !client.is_heard {
            client.confirm(ack);
            server.confirm(seq.wrapping_add(1));
        }
    }

    /// The next bytes in order. Call it until `None` after each segment, in that segment's direction;
    /// there is more than one chunk only where the receiver acknowledged bytes that were never seen.
    #[inline]
    pub fn next_chunk(&mut self, direction: Direction, limits: &Limits) -> Option<Chunk<'_>> {
        self.halves[direction.index()].next_chunk(limits)
    }

    /// Notes that the payload last admitted in this direction was dropped. Any segment that overlaps
    /// it is [`Admission::Refused`] from now on.
    pub fn refuse(&mut self, direction: Direction) {
        self.halves[direction.index()].refuse();
    }

    /// Gives up on missing bytes, so that `next_chunk` yields all that is held. For the end of a flow.
    pub fn flush(&mut self) {
        self.halves.iter_mut().for_each(Half::flush);
    }

    /// Whether everything up to the sender's FIN has been yielded.
    pub fn has_ended(&self, direction: Direction) -> bool {
        self.halves[direction.index()].has_ended()
    }

    /// Whether the sender goes on after its FIN. Rules have judged its data as ended, so no more may pass.
    #[inline]
    pub fn has_overrun(&self, direction: Direction) -> bool {
        self.halves[direction.index()].has_overrun()
    }

    pub fn reached_depth(&self, direction: Direction, limits: &Limits) -> bool {
        self.position(direction) >= self.halves[direction.index()].depth(limits)
    }

    /// From now on the depth does not apply.
    pub fn lift_depth(&mut self) {
        self.halves.iter_mut().for_each(|half| half.endless = true);
    }

    /// The stream position after the last chunk.
    pub fn position(&self, direction: Direction) -> u64 {
        self.halves[direction.index()].position()
    }
}
