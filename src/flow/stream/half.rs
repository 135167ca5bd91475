//! The bytes of one direction. Positions count from its first byte, so they never wrap.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use super::{Admission, Charge, Chunk, Limits};
use crate::flow::effort;
use crate::wire::checksum;

/// The most unacknowledged bytes that are kept. An older retransmission cannot be checked.
const MAX_UNACKNOWLEDGED: usize = 16 << 20;
/// The most room that is kept once all has been acknowledged, since the sender may then be silent for hours.
const MAX_IDLE: usize = 32 << 10;
/// The most pieces that may wait for earlier bytes.
const MAX_PIECES: usize = 16_384;
/// A sender that nobody answers may hold about one segment before that counts as a pile.
const MAX_UNHEARD: usize = 2048;
/// What a waiting piece costs besides its bytes.
const PIECE_COST: usize = 64;
const PIECE_EFFORT: usize = 20;

#[derive(Debug, Default)]
pub(super) struct Half {
    /// The sequence number of position zero.
    origin: Option<u32>,
    /// Bytes in order, from position `base`.
    run: Vec<u8>,
    base: u64,
    /// Chunks have shown everything before this.
    shown: u64,
    acknowledged: u64,
    /// How far the sender has got past the depth, where the run no longer follows it.
    beyond: u64,
    /// The receiver has acknowledged something, so the sender is not talking to nobody.
    pub(super) is_heard: bool,
    /// The sender's SYNs disagree on where it starts.
    is_contested: bool,
    /// Chunks have shown bytes that are not the start of what the receiver reads.
    pub(super) is_disowned: bool,
    /// The most data that a SYN has carried.
    early: u32,
    fin: Option<u64>,
    /// Disjoint pieces past the end of the run, by position.
    waiting: BTreeMap<u64, Box<[u8]>>,
    waiting_cost: usize,
    latest: Range<u64>,
    refused: Range<u64>,
    charge: Charge,
    /// The part of that which counts towards [`Limits::piles`] too.
    pile: Charge,
    pub(super) endless: bool,
}

impl Half {
    #[inline]
    pub(super) fn new(charge: Charge) -> Self {
        Self { pile: charge.sibling(), charge, ..Self::default() }
    }

    #[inline]
    pub(super) fn depth(&self, limits: &Limits) -> u64 {
        if self.endless { u64::MAX } else { limits.depth }
    }

    #[inline]
    fn end(&self) -> u64 {
        self.base + self.run.len() as u64
    }

    /// The position nearest to the sender's own that has this sequence number.
    #[inline]
    fn locate(&self, seq: u32) -> i64 {
        let near = self.end().max(self.beyond);
        let expected = self.origin.unwrap_or(seq).wrapping_add(near as u32);
        near as i64 + i64::from(seq.wrapping_sub(expected) as i32)
    }

    /// Whether these bytes are more than a keep-alive's one before position zero.
    #[inline]
    pub(super) fn precedes_start(&self, seq: u32, len: usize) -> bool {
        self.locate(seq) < -i64::from(len == 1)
    }

    /// Fixes position zero. A later SYN moves it only if the receiver has not answered an earlier one.
    /// `syn` is the length of an opening SYN's data.
    #[inline]
    pub(super) fn start_at(&mut self, seq: u32, syn: Option<usize>) {
        if self.origin.is_none() {
            self.origin = Some(seq);
        } else if syn.is_some() && self.origin != Some(seq) {
            if !self.is_heard {
                self.restart(seq);
            }
            self.is_contested = true;
        }
        if let Some(len) = syn {
            self.early = self.early.max(len as u32);
        }
    }

    /// The handshake has got as far as `seq`, which only the data of a SYN can precede.
    pub(super) fn confirm(&mut self, seq: u32) {
        if self.origin.is_some_and(|origin| seq.wrapping_sub(origin) > self.early) {
            if self.shown > 0 { self.is_disowned = true } else { self.restart(seq) }
        }
    }

    /// Whether a SYN would disown data that has been yielded. No parser can take that back.
    #[inline]
    pub(super) fn is_disowned_by(&self, seq: u32) -> bool {
        self.shown > 0 && self.origin != Some(seq)
    }

    #[cold]
    fn restart(&mut self, seq: u32) {
        *self = Self { origin: Some(seq), is_contested: true, ..Self::new(self.charge.sibling()) };
    }

    pub(super) fn end_at(&mut self, seq: u32) {
        if !self.has_ended() {
            self.fin = u64::try_from(self.locate(seq)).ok().filter(|&at| at >= self.end()).or(self.fin);
        }
    }

    /// While `opening`, it tells which SYN the receiver has taken.
    #[inline]
    pub(super) fn acknowledge(&mut self, ack: u32, opening: bool, look_back: usize) {
        if opening && self.is_contested && !(0..=self.end() as i64).contains(&self.locate(ack)) {
            self.restart(ack);
        }
        self.origin.get_or_insert(ack);
        if !mem::replace(&mut self.is_heard, true) {
            self.settle_pile();
        }
        self.acknowledged = self.acknowledged.max(self.locate(ack).max(0) as u64);
        if self.fin == Some(self.shown) && self.acknowledged > self.end() && self.waiting.is_empty() {
            self.trim(0);
        } else if self.run.capacity() > MAX_IDLE.max(4 * look_back) && self.acknowledged >= self.end() {
            self.trim(look_back);
        }
    }

    /// Gives back the memory of a sender that seems to be done, but for what a surprise would need.
    #[cold]
    pub(super) fn trim(&mut self, look_back: usize) {
        self.forget(look_back);
        self.run.shrink_to_fit();
        self.charge.lower(self.run.capacity() + self.waiting_cost);
        self.settle_pile();
    }

    fn forget(&mut self, look_back: usize) {
        let unchecked = self.acknowledged.max(self.end().saturating_sub(MAX_UNACKNOWLEDGED as u64));
        let keep_from = unchecked.min(self.shown.saturating_sub(look_back as u64)).max(self.base);
        // What is kept is about to be moved.
        effort::spend(self.run.len() / 32);
        self.run.drain(..(keep_from - self.base) as usize);
        self.base = keep_from;
    }

    /// Also gives the payload's former checksum, if it had to be changed.
    #[inline]
    pub(super) fn store(
        &mut self,
        seq: u32,
        payload: &mut [u8],
        limits: &Limits,
    ) -> (Admission, Option<u16>) {
        let start = self.locate(seq);
        let stop = start + payload.len() as i64;
        self.latest = start.max(0) as u64..stop.max(0) as u64;
        if self.latest.start < self.refused.end && self.refused.start < self.latest.end {
            return (Admission::Refused, None);
        }
        if start == self.end() as i64 && stop as u64 <= self.depth(limits) && self.waiting.is_empty() {
            let stored = self.reserve(payload.len(), limits);
            if stored {
                self.run.extend_from_slice(payload);
            }
            return (if stored { Admission::InOrder } else { Admission::OverLimit }, None);
        }
        // Until then, a sender could lead the positions away from what its receiver reads.
        if self.end().max(self.acknowledged) >= self.depth(limits) {
            self.beyond = self.beyond.max(self.latest.end);
        }
        let kept = self.latest.start.max(self.base)..self.latest.end.min(self.depth(limits));
        if kept.is_empty() {
            let repeated = start >= 0 && self.latest.end <= self.base;
            return (if repeated { Admission::Repeated } else { Admission::Unassembled }, None);
        }
        let former_sum = checksum::sum(payload);
        let part = &mut payload[(kept.start as i64 - start) as usize..(kept.end as i64 - start) as usize];
        let rewritten = self.impose(kept.start, part).then_some(former_sum);
        match self.merge(kept.start, part, limits) {
            Admission::OverLimit => (Admission::OverLimit, rewritten),
            _ if start < 0 || kept.end < self.latest.end => (Admission::Unassembled, rewritten),
            admission => (admission, rewritten),
        }
    }

    /// The waiting pieces that may overlap a range.
    fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &[u8])> {
        let first = self.waiting.range(..=range.start).next_back().map_or(range.start, |(&at, _)| at);
        self.waiting.range(first..range.end).map(|(&at, piece)| (at, &**piece))
    }

    /// Overwrites `part` with the bytes that came first. True if any differed.
    fn impose(&self, start: u64, part: &mut [u8]) -> bool {
        let stop = start + part.len() as u64;
        let mut changed = false;
        for (at, known) in self.pieces(start..stop).chain([(self.base, &self.run[..])]) {
            effort::spend(PIECE_EFFORT);
            let (from, to) = (at.max(start), stop.min(at + known.len() as u64));
            if from < to {
                let first = &known[(from - at) as usize..(to - at) as usize];
                let second = &mut part[(from - start) as usize..(to - start) as usize];
                changed |= first != second;
                second.copy_from_slice(first);
            }
        }
        changed
    }

    fn merge(&mut self, start: u64, part: &[u8], limits: &Limits) -> Admission {
        let stop = start + part.len() as u64;
        if stop <= self.end() {
            return Admission::Repeated;
        }
        if start > self.end() {
            return self.hold(start, part, limits);
        }
        let new = &part[(self.end() - start) as usize..];
        if !self.reserve(new.len(), limits) {
            return Admission::OverLimit;
        }
        self.run.extend_from_slice(new);
        self.join_waiting();
        Admission::InOrder
    }

    fn hold(&mut self, start: u64, part: &[u8], limits: &Limits) -> Admission {
        let stop = start + part.len() as u64;
        let mut holes = Vec::new();
        let mut covered = start;
        for (at, piece) in self.pieces(start..stop).chain([(stop, &[][..])]) {
            if at > covered {
                holes.push(covered..at);
            }
            covered = covered.max(at + piece.len() as u64);
        }
        if holes.is_empty() {
            return Admission::Repeated;
        }
        let cost: usize = holes.iter().map(|hole| (hole.end - hole.start) as usize + PIECE_COST).sum();
        // Missing bytes that were acknowledged are about to be skipped, which frees the pieces.
        let is_skipping =
            self.waiting.keys().next().map_or(start, |&first| first.min(start)) <= self.acknowledged;
        let is_crowded = self.waiting.len() + holes.len() > MAX_PIECES;
        let capacity = self.run.capacity();
        if !is_skipping && (is_crowded || !self.pile_up(capacity, cost, limits))
            || !self.pay(capacity, cost, limits)
        {
            return Admission::OverLimit;
        }
        self.waiting_cost += cost;
        for hole in holes {
            let piece = &part[(hole.start - start) as usize..(hole.end - start) as usize];
            self.waiting.insert(hole.start, piece.into());
        }
        Admission::Held
    }

    /// What counts as a pile, with a run of this capacity.
    fn piled(&self, run: usize) -> usize {
        self.waiting_cost + if self.is_heard || run <= MAX_UNHEARD { 0 } else { run }
    }

    /// Whether the pile may be that of a run of this capacity and of `more` that waits. [`Self::pay`] must follow.
    fn pile_up(&mut self, run: usize, more: usize, limits: &Limits) -> bool {
        let piled = self.piled(run) + more;
        piled <= self.piled(self.run.capacity())
            || !limits.budget.is_short() && self.pile.set(&limits.piles, piled)
    }

    fn pay(&mut self, run: usize, more: usize, limits: &Limits) -> bool {
        let paid = self.charge.set(&limits.budget, run + self.waiting_cost + more);
        if !paid {
            self.settle_pile();
        }
        paid
    }

    fn settle_pile(&mut self) {
        self.pile.lower(self.piled(self.run.capacity()));
    }

    /// Moves the pieces that the run has reached into it. They are paid for already.
    fn join_waiting(&mut self) {
        let mut reach = self.end();
        for (&at, piece) in &self.waiting {
            if at > reach {
                break;
            }
            reach = reach.max(at + piece.len() as u64);
        }
        self.run.reserve_exact((reach - self.end()) as usize);
        while let Some(entry) = self.waiting.first_entry().filter(|entry| *entry.key() <= reach) {
            let (at, piece) = entry.remove_entry();
            self.waiting_cost -= piece.len() + PIECE_COST;
            self.run.extend_from_slice(piece.get((self.end() - at) as usize..).unwrap_or_default());
        }
        self.settle_pile();
    }

    #[inline]
    fn reserve(&mut self, more: usize, limits: &Limits) -> bool {
        self.run.capacity() - self.run.len() >= more || self.make_room(more, limits)
    }

    /// Forgets what is no longer needed, and leaves enough room that this is done seldom.
    fn make_room(&mut self, more: usize, limits: &Limits) -> bool {
        self.forget(limits.look_back);
        let needed = self.run.len() + more;
        let roomy = if self.run.is_empty() { needed } else { needed * 2 };
        if (roomy * 3 / 4..=roomy * 4).contains(&self.run.capacity()) && needed <= self.run.capacity() {
            return true;
        }
        let affordable = |&size: &usize| self.pile_up(size, 0, limits) && self.pay(size, 0, limits);
        let Some(size) = [roomy, needed].into_iter().find(affordable) else { return false };
        self.run.shrink_to(size);
        self.run.reserve_exact(size - self.run.len());
        true
    }

    #[inline]
    pub(super) fn next_chunk(&mut self, limits: &Limits) -> Option<Chunk<'_>> {
        let gap = if self.shown == self.end() { self.skip_gap()? } else { 0 };
        let offset = self.shown.saturating_sub(limits.look_back as u64).max(self.base);
        let fresh = (self.shown - offset) as usize;
        // Data that runs across an early FIN shows that the sender did not send it.
        self.fin = self.fin.filter(|&fin| fin <= self.shown || fin >= self.end());
        self.shown = self.end();
        Some(Chunk { bytes: &self.run[(offset - self.base) as usize..], fresh, offset, gap })
    }

    /// Moves on to the first waiting piece if the receiver has everything before it.
    #[inline]
    fn skip_gap(&mut self) -> Option<u64> {
        let (&at, _) = self.waiting.first_key_value().filter(|(at, _)| **at <= self.acknowledged)?;
        let gap = at - self.end();
        self.run.clear();
        (self.base, self.shown) = (at, at);
        self.join_waiting();
        Some(gap)
    }

    pub(super) fn refuse(&mut self) {
        let (new, old) = (self.latest.clone(), &self.refused);
        self.refused = if old.is_empty() { new } else { old.start.min(new.start)..old.end.max(new.end) };
    }

    pub(super) fn flush(&mut self) {
        self.acknowledged = u64::MAX;
    }

    pub(super) fn has_ended(&self) -> bool {
        self.fin.is_some_and(|fin| self.shown >= fin)
    }

    #[inline]
    pub(super) fn has_overrun(&self) -> bool {
        // A keep-alive may carry one byte in the FIN's place.
        self.fin.is_some_and(|fin| self.shown >= fin && self.end() > fin + 1)
    }

    pub(super) fn position(&self) -> u64 {
        self.shown
    }
}
