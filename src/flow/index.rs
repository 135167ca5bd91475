//! The index from tuples to records, which all workers and the BPF programs read without a lock.
//!
//! The hash is the same in both directions, so an untranslated flow needs one item and a translated one two.
//! Whoever adds a tuple holds the lock of its home bucket, so that no tuple is added twice. The locks are in
//! the process, where they cannot outlive it.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::TupleHasher;
use crate::model::layout::*;
use crate::model::shared::{BriefGuard, BriefLock, Region, SharedU32, prefetch, prefetch_line};
use crate::model::{Direction, Tuple};

/// The most flows that an item can name.
pub const MAX_FLOWS: u32 = SLOT_MASK;
const SLOT_MASK: u32 = (1 << ITEM_SLOT_BITS) - 1;
/// With buckets at most two thirds full, so many full ones in a row do not occur.
const SEARCHED_BUCKETS: usize = 16;
const LOCKS: usize = 1024;
/// The overflow has one record for so many. The buckets have room for no more.
const PER_OVERFLOW: u32 = 4;

/// A record's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub(super) u32);

impl Slot {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A flow and one of its directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub slot: Slot,
    pub direction: Direction,
}

impl Found {
    /// The number under which a packet's flow crosses the host's stack.
    #[inline]
    pub fn ticket(self) -> u32 {
        self.slot.0 * 2 + self.direction as u32 + 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Taken(Found),
    Full,
}

#[repr(align(64))]
#[derive(Default)]
struct Lock(BriefLock<()>);

pub struct FlowIndex {
    records: Region<FlowRecord>,
    /// The slots after those: records that only this process has, for when the others are all in use.
    overflow: Region<FlowRecord>,
    buckets: Region<FlowBucket>,
    detained: Region<Detained>,
    pub hasher: TupleHasher,
    locks: Box<[Lock]>,
    /// No record from here on has been used.
    pub(super) used: AtomicU32,
    pub(super) overflow_used: AtomicU32,
}

impl FlowIndex {
    /// Enough that a table full of translated flows fills about two thirds of each. The last few are nobody's
    /// home, and take only what spills.
    pub fn buckets_for(flows: u32) -> u32 {
        flows.div_ceil(5) + SEARCHED_BUCKETS as u32
    }

    #[inline]
    pub fn home_count(buckets: usize) -> u32 {
        (buckets - SEARCHED_BUCKETS) as u32
    }

    pub fn new(
        records: Region<FlowRecord>,
        buckets: Region<FlowBucket>,
        detained: Region<Detained>,
        hasher: TupleHasher,
    ) -> io::Result<Self> {
        assert!(buckets.len() > SEARCHED_BUCKETS && records.len() <= MAX_FLOWS as usize);
        let used = AtomicU32::new(records.len() as u32);
        let overflow = (records.len() as u32 / PER_OVERFLOW).min(MAX_FLOWS - records.len() as u32);
        let (overflow, locks) =
            (Region::anonymous(overflow as usize)?, (0..LOCKS).map(|_| Lock::default()).collect());
        Ok(Self {
            records,
            overflow,
            buckets,
            detained,
            hasher,
            used,
            overflow_used: AtomicU32::new(0),
            locks,
        })
    }

    /// An index that no BPF program shares.
    pub fn private(flows: u32) -> io::Result<Self> {
        let records = Region::anonymous(flows as usize)?;
        let buckets = Region::anonymous(Self::buckets_for(flows) as usize)?;
        records.prefer_huge_pages();
        buckets.prefer_huge_pages();
        Self::new(records, buckets, Region::anonymous(1)?, TupleHasher::random())
    }

    pub fn capacity(&self) -> u32 {
        self.records.len() as u32
    }

    /// With the overflow.
    pub fn slot_count(&self) -> u32 {
        self.capacity() + self.overflow.len() as u32
    }

    /// Whether the BPF programs cannot see the record, which also ends with the process.
    #[inline(always)]
    pub fn overflows(&self, slot: Slot) -> bool {
        slot.index() >= self.records.len()
    }

    #[inline(always)]
    pub fn record(&self, slot: Slot) -> &FlowRecord {
        self.records.get(slot.index()).unwrap_or_else(|| self.overflow_record(slot))
    }

    #[cold]
    fn overflow_record(&self, slot: Slot) -> &FlowRecord {
        &self.overflow[slot.index() - self.records.len()]
    }

    /// The records that hold a flow or have held one, by slot, without the overflow.
    pub fn used_records(&self) -> &[FlowRecord] {
        &self.records[..self.used.load(Relaxed) as usize]
    }

    /// Every flow. They may change while they are being read.
    pub fn flows(&self) -> impl Iterator<Item = (Slot, &FlowRecord)> {
        let overflow =
            (self.capacity()..).map(Slot).zip(&self.overflow[..self.overflow_used.load(Relaxed) as usize]);
        (0..).map(Slot).zip(self.used_records()).chain(overflow).filter(|(_, record)| record.has(FLOW_IN_USE))
    }

    /// How many items lead to records. It reads the whole index.
    pub fn item_count(&self) -> usize {
        self.buckets.iter().flat_map(|bucket| &bucket.items).filter(|item| item.get() != 0).count()
    }

    pub fn redeem(&self, ticket: u32) -> Option<Found> {
        let number = (ticket & !TICKET_RETURNS).checked_sub(1)?;
        let found = Found { slot: Slot(number / 2), direction: Direction::BOTH[number as usize % 2] };
        (found.slot.0 < self.slot_count() && self.record(found.slot).has(FLOW_IN_USE)).then_some(found)
    }

    #[inline]
    fn bucket(&self, hash: u64, step: usize) -> &FlowBucket {
        &self.buckets
            [(((hash >> 32) * u64::from(Self::home_count(self.buckets.len()))) >> 32) as usize + step]
    }

    #[inline]
    fn tag(hash: u64) -> u32 {
        hash as u32 & !SLOT_MASK
    }

    /// The items of a bucket whose bits in `mask` are `wanted`.
    #[inline(always)]
    fn items(bucket: &FlowBucket, mask: u32, wanted: u32) -> impl Iterator<Item = &SharedU32> {
        let mut hits = bucket.matching(mask, wanted);
        std::iter::from_fn(move || {
            let item = bucket.items.get(hits.trailing_zeros() as usize)?;
            hits &= hits - 1;
            Some(item)
        })
    }

    /// The slots in a bucket whose items have this hash's tag.
    #[inline(always)]
    fn candidates(bucket: &FlowBucket, hash: u64) -> impl Iterator<Item = Slot> {
        let tag = Self::tag(hash);
        Self::items(bucket, !SLOT_MASK, tag)
            .map(move |item| (item.acquire() ^ tag).wrapping_sub(1))
            .filter(|&slot| slot < SLOT_MASK)
            .map(Slot)
    }

    #[inline]
    pub fn prefetch_bucket(&self, hash: u64) {
        prefetch_line(self.bucket(hash, 0));
    }

    /// The record that a lookup will most likely end at. Any that is less likely starts loading.
    #[inline(always)]
    pub fn likely(&self, hash: u64) -> Option<Slot> {
        let mut candidates = Self::candidates(self.bucket(hash, 0), hash);
        let first = candidates.next();
        candidates.for_each(|other| prefetch(self.record(other)));
        first
    }

    #[inline(always)]
    pub fn detained_set(&self, hash: u64) -> &[SharedU32; DETAINED_WAYS] {
        &self.detained[0].sets[(hash >> 32) as usize % DETAINED_SETS]
    }

    /// Has XDP send packets with this hash to the workers without a lookup.
    #[inline(always)]
    pub fn detain(&self, hash: u64) {
        let (set, stored) = (self.detained_set(hash), hash as u32 | 1);
        // Other processors keep their copy of what is not written.
        if !set.iter().fold(false, |found, way| found | (way.get() == stored)) {
            let free = set.iter().find(|way| way.get() == 0);
            free.unwrap_or(&set[(stored >> 30) as usize % DETAINED_WAYS]).set(stored);
        }
    }

    #[inline(always)]
    pub fn release(&self, hash: u64) {
        self.detained_set(hash).iter().filter(|way| way.get() == hash as u32 | 1).for_each(|way| way.set(0));
    }

    /// Whether the flow in `slot` has this tuple.
    #[inline(always)]
    pub fn confirm(&self, slot: Slot, tuple: &Tuple, zone: u32) -> Option<Found> {
        Some(Found { slot, direction: self.record(slot).direction_of(tuple, zone)? })
    }

    pub fn find(&self, tuple: &Tuple, zone: u32) -> Option<Found> {
        self.find_hashed(self.hasher.hash(tuple, zone), tuple, zone)
    }

    /// Whether it is certain, at a glance, that no flow has a tuple with this hash.
    #[inline(always)]
    fn lacks(&self, hash: u64) -> bool {
        let home = self.bucket(hash, 0);
        home.matching(!SLOT_MASK, Self::tag(hash)) | home.spilled.get() == 0
    }

    #[inline(always)]
    pub fn find_hashed(&self, hash: u64, tuple: &Tuple, zone: u32) -> Option<Found> {
        if self.lacks(hash) { None } else { self.search(hash, tuple, zone) }
    }

    fn search(&self, hash: u64, tuple: &Tuple, zone: u32) -> Option<Found> {
        for bucket in (0..SEARCHED_BUCKETS).map(|step| self.bucket(hash, step)) {
            let found = Self::candidates(bucket, hash).find_map(|slot| self.confirm(slot, tuple, zone));
            if found.is_some() || bucket.spilled.get() == 0 {
                return found;
            }
        }
        None
    }

    #[inline(always)]
    fn lock(&self, hash: u64) -> BriefGuard<'_, ()> {
        self.locks[(hash >> 32) as usize % LOCKS].0.lock()
    }

    /// Lists a record that a packet with `tuple` has just opened.
    #[inline(always)]
    pub(super) fn insert(
        &self,
        hash: u64,
        slot: Slot,
        tuple: &Tuple,
        zone: u32,
        direction: Direction,
    ) -> Result<Found, Refusal> {
        let mut found = Found { slot, direction };
        let _adding = self.lock(hash);
        if !self.lacks(hash) {
            if let Some(found) = self.search(hash, tuple, zone) {
                return Err(Refusal::Taken(found));
            }
            // Packets with the reverse tuple belong to a translated flow, and must go on doing so.
            if self.search(hash, &tuple.reverse(), zone).is_some() {
                self.record(slot).sides[0].set_tuple(tuple);
                self.record(slot).sides[1].set_tuple(&Tuple::default());
                found.direction = Direction::ToServer;
            }
        }
        self.place(hash, slot).map(|()| found)
    }

    /// Makes the flow's answers arrive with `answer`, unless another flow's packets do.
    #[inline(always)]
    pub fn expect_answers(&self, slot: Slot, answer: &Tuple) -> Result<(), Refusal> {
        let record = self.record(slot);
        let (zone, replaced) = (record.zone.get(), self.second_hash(record));
        let hash = self.hasher.hash(answer, zone);
        let _adding = self.lock(hash);
        match self.find_hashed(hash, answer, zone) {
            Some(found) if found.slot == slot && found.direction == Direction::ToClient => return Ok(()),
            Some(found) => return Err(Refusal::Taken(found)),
            None => {}
        }
        if *answer != record.tuple(Direction::ToServer).reverse() {
            self.place(hash, slot)?;
        }
        record.sides[1].recall();
        record.sides[1].set_tuple(answer);
        if let Some(hash) = replaced {
            self.unplace(hash, slot);
        }
        Ok(())
    }

    /// Those under which the flow is listed.
    pub fn hashes(&self, record: &FlowRecord) -> impl Iterator<Item = u64> {
        let directions = Direction::BOTH.into_iter().take(1 + usize::from(record.is_translated()));
        directions.map(|direction| self.hasher.hash(&record.tuple(direction), record.zone.get()))
    }

    pub(super) fn remove(&self, slot: Slot) {
        let record = self.record(slot);
        record.sides.iter().for_each(FlowSide::clear_entry);
        if let Some(hash) = self.second_hash(record) {
            self.unplace(hash, slot);
        }
        self.unplace(self.hasher.hash(&record.tuple(Direction::ToServer), record.zone.get()), slot);
        record.flags.publish(0);
    }

    /// The hash of the flow's second item, if it has one.
    #[inline(always)]
    fn second_hash(&self, record: &FlowRecord) -> Option<u64> {
        let answer = record.tuple(Direction::ToClient);
        let blank = Tuple { protocol: answer.protocol, ipv6: answer.ipv6, ..Tuple::default() };
        (answer != record.tuple(Direction::ToServer).reverse() && answer != blank)
            .then(|| self.hasher.hash(&answer, record.zone.get()))
    }

    #[inline(always)]
    fn place(&self, hash: u64, slot: Slot) -> Result<(), Refusal> {
        let step = self.swap_item(hash, 0, Self::tag(hash) | (slot.0 + 1)).ok_or(Refusal::Full)?;
        for passed in 0..step {
            self.bucket(hash, passed).spilled.atomic().fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn unplace(&self, hash: u64, slot: Slot) {
        for passed in 0..self.swap_item(hash, Self::tag(hash) | (slot.0 + 1), 0).unwrap_or(0) {
            self.bucket(hash, passed).spilled.atomic().fetch_sub(1, Relaxed);
        }
    }

    /// Returns how many buckets from home the item was.
    #[inline(always)]
    fn swap_item(&self, hash: u64, old: u32, new: u32) -> Option<usize> {
        let mut step = 0;
        while step < SEARCHED_BUCKETS {
            for item in Self::items(self.bucket(hash, step), !0, old) {
                if item.replace(old, new) {
                    return Some(step);
                }
            }
            step += 1;
        }
        None
    }

    /// Fills an empty index with the flows of another.
    pub fn copy_from(&self, other: &Self) -> Result<(), Refusal> {
        other.mend();
        for ((_, theirs), slot) in other.flows().zip((0..).map(Slot)) {
            self.records.get(slot.index()).ok_or(Refusal::Full)?.copy_from(theirs);
            self.place(self.hasher.hash(&theirs.tuple(Direction::ToServer), theirs.zone.get()), slot)?;
            self.record(slot).sides[1].set_tuple(&theirs.tuple(Direction::ToClient));
            self.second_hash(self.record(slot)).map_or(Ok(()), |hash| self.place(hash, slot))?;
        }
        Ok(())
    }

    /// Drops what a process that died half-way through a change left behind: a record that cannot be found.
    /// The items of its overflow go too.
    pub(super) fn mend(&self) {
        let items = self.buckets.iter().flat_map(|bucket| &bucket.items);
        items.filter(|item| item.get() & SLOT_MASK > self.capacity()).for_each(|item| item.set(0));
        for (slot, record) in self.flows() {
            let zone = record.zone.get();
            let listed =
                |direction| self.find(&record.tuple(direction), zone) == Some(Found { slot, direction });
            if !listed(Direction::ToServer) || (record.is_translated() && !listed(Direction::ToClient)) {
                self.remove(slot);
            }
        }
    }
}
