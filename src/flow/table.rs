//! The flows that one worker owns, with its private state for each.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::index::{FlowIndex, Found, Refusal, Slot};
use crate::model::layout::{FLOW_IN_USE, FlowRecord};
use crate::model::shared::prefetch;
use crate::model::{Direction, Timestamp, Tuple};

/// Slots move between the workers in lots of at most this many.
const LOT: usize = 256;
const PAGE: usize = 256;
/// How many steps ahead the walk starts to load a record.
const AHEAD: usize = 8;

/// The slots that no worker holds.
#[derive(Default)]
struct Spare {
    /// No slot from here on was ever used.
    untouched: u32,
    returned: Vec<Slot>,
    returned_overflow: Vec<Slot>,
}

pub struct FlowTable<State> {
    index: Arc<FlowIndex>,
    spare: Arc<Mutex<Spare>>,
    worker: u8,
    lot: usize,
    free: Vec<Slot>,
    /// May name a slot whose flow has ended; the sweep then frees it. The delay also lets a BPF program
    /// that found the old record finish with it.
    owned: Vec<Slot>,
    live: usize,
    cursor: usize,
    /// How often the cursor has come to the end.
    laps: u64,
    /// Where the search for a flow to evict goes on.
    hand: usize,
    /// Made page by page, since a flow that is never inspected needs none.
    states: Vec<Option<Box<[State; PAGE]>>>,
    workers: usize,
}

/// A place in the walk over a worker's flows.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Milestone(u64, usize);

impl<State: Default> FlowTable<State> {
    /// One table per worker, for an index that holds no flows.
    pub fn create(index: &Arc<FlowIndex>, workers: u16) -> Vec<Self> {
        index.used.store(0, Relaxed);
        Self::empty(index, workers)
    }

    fn empty(index: &Arc<FlowIndex>, workers: u16) -> Vec<Self> {
        let spare = Arc::new(Mutex::new(Spare::default()));
        let table = |worker: u16| Self {
            index: index.clone(),
            spare: spare.clone(),
            worker: worker as u8,
            workers: workers.into(),
            lot: (index.capacity() as usize / 64 / usize::from(workers)).clamp(1, LOT),
            free: Vec::new(),
            owned: Vec::new(),
            live: 0,
            cursor: 0,
            laps: 0,
            hand: 0,
            states: (0..index.slot_count().div_ceil(PAGE as u32)).map(|_| None).collect(),
        };
        (0..workers).map(table).collect()
    }

    /// One table per worker, which share out the flows that an earlier process left.
    pub fn adopt(index: &Arc<FlowIndex>, workers: u16) -> Vec<Self> {
        index.mend();
        let mut tables = Self::empty(index, workers);
        let mut spare = Spare::default();
        for (slot, record) in index.flows() {
            spare.returned.extend((spare.untouched..slot.0).map(Slot));
            spare.untouched = slot.0 + 1;
            record.owner.set((u16::from(record.owner.get()) % workers) as u8);
            tables[usize::from(record.owner.get())].own(slot);
        }
        index.used.store(spare.untouched, Relaxed);
        *tables[0].spare() = spare;
        tables
    }

    #[inline]
    pub fn index(&self) -> &Arc<FlowIndex> {
        &self.index
    }

    pub fn len(&self) -> usize {
        self.live
    }

    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    #[inline]
    pub fn state(&mut self, slot: Slot) -> &mut State {
        let blank = || Box::new(std::array::from_fn(|_| State::default()));
        &mut self.states[slot.index() / PAGE].get_or_insert_with(blank)[slot.index() % PAGE]
    }

    #[inline]
    pub fn forget_state(&mut self, slot: Slot) -> State {
        let page = self.states[slot.index() / PAGE].as_mut();
        page.map_or_default(|page| std::mem::take(&mut page[slot.index() % PAGE]))
    }

    /// Whether this worker has used half of its share of the slots.
    #[inline]
    pub fn is_half_full(&self) -> bool {
        self.owned.len() * self.workers * 2 >= self.index.capacity() as usize
    }

    #[inline]
    pub fn peek_state(&self, slot: Slot) -> Option<&State> {
        self.states[slot.index() / PAGE].as_ref().map(|page| &page[slot.index() % PAGE])
    }

    #[inline]
    pub fn owns(&self, record: &FlowRecord) -> bool {
        record.owner.get() == self.worker && record.has(FLOW_IN_USE)
    }

    /// Starts a flow with a packet that has `tuple` and goes in `direction`.
    #[inline(always)]
    pub fn open(
        &mut self,
        hash: u64,
        tuple: &Tuple,
        zone: u32,
        direction: Direction,
        now: Timestamp,
    ) -> Result<Found, Refusal> {
        let slot = self.take_slot().ok_or(Refusal::Full)?;
        let found = self.open_in(slot, hash, tuple, zone, direction, now);
        if found.is_ok() { &mut self.owned } else { &mut self.free }.push(slot);
        found
    }

    /// The same in the slot of a flow of this worker's that has ended, or one from [`Self::overflow`].
    #[inline(always)]
    pub fn open_in(
        &mut self,
        slot: Slot,
        hash: u64,
        tuple: &Tuple,
        zone: u32,
        direction: Direction,
        now: Timestamp,
    ) -> Result<Found, Refusal> {
        let record = self.index.record(slot);
        let to_server = if direction == Direction::ToServer { *tuple } else { tuple.reverse() };
        record.open(&to_server, zone, self.worker, now);
        let found = self.index.insert(hash, slot, tuple, zone, direction);
        match found {
            Ok(_) => self.live += 1,
            Err(_) => record.flags.publish(0),
        }
        found
    }

    /// Takes one step of another endless walk, which comes to a reused slot last.
    pub fn next_to_evict(&mut self) -> Option<Slot> {
        self.hand = (self.hand + 1).checked_rem(self.owned.len())?;
        Some(self.owned[self.hand])
    }

    /// Takes a slot of the overflow. The sweep frees it again unless a flow is opened in it.
    pub fn overflow(&mut self) -> Option<Slot> {
        let (mut spare, used) = (self.spare(), &self.index.overflow_used);
        let untouched = || {
            let slot = self.index.capacity() + used.load(Relaxed);
            (slot < self.index.slot_count()).then(|| used.fetch_add(1, Relaxed)).map(|_| Slot(slot))
        };
        let slot = spare.returned_overflow.pop().or_else(untouched);
        drop(spare);
        self.owned.extend(slot);
        slot
    }

    fn give_back(&mut self, slot: Slot) {
        if self.index.overflows(slot) {
            return self.spare().returned_overflow.push(slot);
        }
        self.free.push(slot);
        if self.free.len() >= 2 * self.lot {
            let surplus = self.free.split_off(self.lot);
            self.spare().returned.extend(surplus);
        }
    }

    fn own(&mut self, slot: Slot) {
        self.owned.push(slot);
        self.live += 1;
    }

    /// Ends a flow of this worker's and returns its state.
    pub fn close(&mut self, slot: Slot) -> State {
        self.index.remove(slot);
        self.live -= 1;
        self.forget_state(slot)
    }

    /// Frees at once the slot of the newest flow, which has ended before any program could follow it.
    pub fn take_back(&mut self, slot: Slot) {
        if self.owned.pop_if(|newest| *newest == slot).is_some() {
            self.give_back(slot);
        }
    }

    /// How many calls of [`Self::next_in_turn`] make a full round.
    pub fn round_len(&self) -> usize {
        self.owned.len()
    }

    /// Takes one step of an endless walk over this worker's flows. A step that frees a slot gives nothing.
    pub fn next_in_turn(&mut self) -> Option<Slot> {
        if self.cursor >= self.owned.len() {
            (self.laps, self.cursor) = (self.laps + 1, 0);
        }
        if let Some(&ahead) = self.owned.get(self.cursor + AHEAD) {
            prefetch(self.index.record(ahead));
        }
        let slot = *self.owned.get(self.cursor)?;
        if self.index.record(slot).has(FLOW_IN_USE) {
            self.cursor += 1;
            return Some(slot);
        }
        self.owned.swap_remove(self.cursor);
        self.give_back(slot);
        None
    }

    /// The place at which the walk will have visited all of today's flows, however many come and go meanwhile.
    pub fn round_from_here(&self) -> Milestone {
        Milestone(self.laps + 1, self.cursor)
    }

    pub fn has_reached(&self, milestone: Milestone) -> bool {
        Milestone(self.laps, self.cursor) >= milestone
    }

    /// A slot that the walk is about to reach, and whose record it has loaded.
    pub fn soon_in_turn(&self) -> Option<Slot> {
        self.owned.get(self.cursor + AHEAD / 2).copied()
    }

    /// Starts the walk again, and returns the number of steps that visit every flow.
    pub fn restart_round(&mut self) -> usize {
        self.cursor = 0;
        self.owned.len()
    }

    #[inline(always)]
    fn take_slot(&mut self) -> Option<Slot> {
        if self.free.is_empty() {
            self.restock();
        }
        let slot = self.free.pop()?;
        if let Some(&next) = self.free.last() {
            prefetch(self.index.record(next));
        }
        Some(slot)
    }

    #[cold]
    fn restock(&mut self) {
        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.returned.is_empty() {
            let end = self.index.capacity().min(spare.untouched + self.lot as u32);
            self.free.extend((spare.untouched..end).rev().map(Slot));
            spare.untouched = end;
            self.index.used.store(end, Relaxed);
        } else {
            let keep = spare.returned.len().saturating_sub(self.lot);
            self.free.extend(spare.returned.drain(keep..));
        }
    }

    fn spare(&self) -> MutexGuard<'_, Spare> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
