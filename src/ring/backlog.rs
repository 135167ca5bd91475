//! Lets a flow that has nothing waiting go ahead of those that fill a queue.
//!
//! A bulk transfer keeps a queue standing in front of a busy worker, and every other packet would wait behind it.

use std::collections::VecDeque;
use std::time::Duration;

use ahash::RandomState;

use crate::model::{Timestamp, protocol};
use crate::wire::Headers;

/// A burst is over sooner, and is not worth sorting.
const STANDING: Duration = Duration::from_micros(500);
/// Flows that share one wait for each other.
const LANES: usize = 1024;
/// The most that go ahead in one batch. A flood of new flows leaves the rest of it to the others.
const MOST_AHEAD: usize = 16;
/// Whatever arrives has to wait for the batch that is under way. Small ones cost the bulky flows a fifth of their
/// rate, so they last only for so many after a packet has overtaken others.
const SMALL_BATCHES: u32 = 64;
const SMALL_BATCH_BYTES: usize = 16 << 10;

pub(super) struct Backlog<T> {
    /// Each with its lane.
    ahead: VecDeque<(u16, T)>,
    behind: VecDeque<(u16, T)>,
    /// By lane, in both.
    counts: Box<[u16; LANES]>,
    hasher: RandomState,
    small_batches: u32,
    /// Since when every batch has left packets behind.
    full_since: Option<Timestamp>,
}

impl<T> Backlog<T> {
    pub fn new() -> Self {
        let (ahead, behind, hasher, small_batches, full_since) = Default::default();
        Self { ahead, behind, counts: Box::new([0; LANES]), hasher, small_batches, full_since }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.ahead.len() + self.behind.len()
    }

    /// Whether packets have to come through here.
    #[inline]
    pub fn is_standing(&self, now: Timestamp) -> bool {
        self.len() > 0 || self.full_since.is_some_and(|since| now.since(since) > STANDING)
    }

    #[inline]
    pub fn note_batch(&mut self, is_full: bool, now: Timestamp) {
        self.full_since = is_full.then(|| self.full_since.unwrap_or(now));
    }

    pub fn lane(&self, frame: &[u8]) -> u16 {
        let headers = Headers::decode_usual(frame).or_else(|| Headers::decode(frame).ok());
        headers.map_or(0, |Headers { tuple, .. }| {
            // Datagrams keep their order with their flow's fragments, which have no ports.
            let ports = (tuple.protocol == protocol::TCP).then_some((tuple.src_port, tuple.dst_port));
            (self.hasher.hash_one((tuple.src, tuple.dst, ports)) % LANES as u64) as u16
        })
    }

    pub fn push(&mut self, lane: u16, packet: T) {
        let count = &mut self.counts[usize::from(lane)];
        let goes_ahead = *count == 0 && self.ahead.len() < MOST_AHEAD;
        *count += 1;
        if goes_ahead && !self.behind.is_empty() {
            self.small_batches = SMALL_BATCHES;
        }
        if goes_ahead { &mut self.ahead } else { &mut self.behind }.push_back((lane, packet));
    }

    /// Passes on at most `most` packets, and is told the size of each.
    pub fn take_batch(&mut self, most: usize, mut each: impl FnMut(T) -> usize) {
        let (mut bytes, room) = (0, if self.small_batches > 0 { SMALL_BATCH_BYTES } else { usize::MAX });
        self.small_batches = self.small_batches.saturating_sub(1);
        for _ in 0..most {
            let is_ahead = !self.ahead.is_empty();
            let queue = if is_ahead { &mut self.ahead } else { &mut self.behind };
            let Some((lane, packet)) = queue.pop_front_if(|_| bytes < room) else { return };
            self.counts[usize::from(lane)] -= 1;
            bytes += each(packet) * usize::from(!is_ahead);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_flow_goes_first_and_no_flow_is_reordered_or_starved() {
        let (mut backlog, mut random) = (Backlog::new(), fastrand::Rng::with_seed(1));
        let batch = |backlog: &mut Backlog<_>, size| {
            let mut taken = Vec::new();
            backlog.take_batch(64, |packet| {
                taken.push(packet);
                size
            });
            taken
        };
        (1..=500).for_each(|serial| backlog.push(0, (0, serial)));
        assert_eq!(batch(&mut backlog, SMALL_BATCH_BYTES).len(), 64);
        backlog.push(1, (1, 501));
        assert_eq!(batch(&mut backlog, SMALL_BATCH_BYTES), [(1, 501), (0, 65)]);

        let mut latest = [0; LANES];
        for round in 0..200 {
            for serial in 0..64 {
                let lane = random.u16(1..LANES as u16);
                backlog.push(lane, (lane, 1000 + 64 * round + serial));
            }
            for (lane, serial) in batch(&mut backlog, 64) {
                assert!(std::mem::replace(&mut latest[usize::from(lane)], serial) < serial);
            }
            assert!(round < 500 / (64 - MOST_AHEAD) || latest[0] == 500);
        }
    }

    #[test]
    fn only_a_queue_that_lasts_is_sorted() {
        let (mut backlog, start) = (Backlog::<()>::new(), Timestamp::from_secs(1));
        backlog.note_batch(true, start);
        backlog.note_batch(true, start + STANDING);
        assert!(!backlog.is_standing(start + STANDING) && backlog.is_standing(start + 2 * STANDING));
        backlog.note_batch(false, start + 2 * STANDING);
        assert!(!backlog.is_standing(start + 9 * STANDING));
    }
}
