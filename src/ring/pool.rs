//! Frames, and who holds them.
//!
//! Invariant: each frame of a UMEM has one holder at a time: a free list, a ring of the kernel's, or a [`Frame`],
//! which cannot be cloned. Only that holder touches its bytes.
#![allow(unsafe_code)]

use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;
use xsk_rs::{FrameDesc, Umem};

/// The size of a UMEM's frames, and how much of a packet each holds.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub size: u32,
    pub capacity: usize,
}

/// XDP keeps 256 bytes of headroom.
pub(super) const FOR_COPYING: Geometry = Geometry { size: 2048, capacity: 1792 };
/// NICs count their buffers in whole KiB, so a smaller frame would not take 1,500 bytes.
pub(super) const FOR_ZERO_COPY: Geometry = Geometry { size: 4096, capacity: 3072 };
/// Frames move between a worker and the depot in lots of this many.
pub(super) const LOT: usize = 256;
/// The option that says that the next frame continues the packet.
const CONTINUED: u32 = 1;

#[derive(Debug)]
pub struct Frame {
    pool: usize,
    descriptor: FrameDesc,
}

impl Frame {
    /// # Safety
    ///
    /// The caller must hold the frame, which must be of that pool, and gives it up.
    #[inline]
    pub(super) unsafe fn new(pool: usize, descriptor: FrameDesc) -> Self {
        Self { pool, descriptor }
    }

    #[inline]
    pub(super) fn into_descriptor(self) -> FrameDesc {
        self.descriptor
    }
}

#[derive(Debug)]
pub enum Packet {
    Mapped(Frame),
    /// One that spans several frames, or that a worker made.
    Owned(Vec<u8>),
}

/// A worker's access to one UMEM.
pub(super) struct Pool {
    id: usize,
    umem: Umem,
    capacity: usize,
    free: Vec<FrameDesc>,
    /// How many more it has taken from the depot than put there.
    drawn: isize,
    /// Frames drift between workers as packets are handed over, and even out here.
    depot: Arc<Mutex<Vec<FrameDesc>>>,
}

impl Pool {
    /// One for each worker. `frames` are all those of `umem`.
    pub(super) fn share_out(
        id: usize,
        umem: &Umem,
        frames: Vec<FrameDesc>,
        capacity: usize,
        workers: usize,
    ) -> Vec<Self> {
        let depot = Arc::new(Mutex::new(frames));
        (0..workers)
            .map(|_| Self {
                id,
                umem: umem.clone(),
                capacity,
                free: Vec::new(),
                drawn: 0,
                depot: depot.clone(),
            })
            .collect()
    }

    fn depot(depot: &Mutex<Vec<FrameDesc>>) -> MutexGuard<'_, Vec<FrameDesc>> {
        depot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes up to `wanted` frames free, and returns how many are.
    #[inline]
    fn stock(&mut self, wanted: usize) -> usize {
        if self.free.len() < wanted {
            let mut depot = Self::depot(&self.depot);
            let keep = depot.len().saturating_sub(wanted.max(LOT));
            self.drawn += (depot.len() - keep) as isize;
            self.free.extend(depot.drain(keep..));
        }
        self.free.len().min(wanted)
    }

    /// Offers up to `wanted` frames to `take`, which returns how many it now holds: all or none.
    #[inline]
    pub(super) fn lend(&mut self, wanted: usize, take: impl FnOnce(&[FrameDesc]) -> usize) -> usize {
        let offered = self.stock(wanted);
        let taken = take(&self.free[self.free.len() - offered..]);
        self.free.truncate(self.free.len() - taken);
        taken
    }

    /// # Safety
    ///
    /// The caller must hold the frames, which must be of this pool, and gives them up.
    #[inline]
    pub(super) unsafe fn take_back(&mut self, frames: &[FrameDesc]) {
        self.free.extend_from_slice(frames);
    }

    pub(super) fn lent(&self) -> isize {
        self.drawn - self.free.len() as isize
    }

    pub(super) fn share_surplus(&mut self) {
        if self.free.len() >= 2 * LOT {
            self.drawn -= (self.free.len() - LOT) as isize;
            Self::depot(&self.depot).extend(self.free.drain(..self.free.len() - LOT));
        }
    }

    #[inline]
    pub(super) fn bytes<'a>(&'a self, frame: &'a mut Frame) -> &'a mut [u8] {
        assert_eq!(frame.pool, self.id);
        // SAFETY: the frame is of this UMEM, and the exclusive borrow of its holder covers the slice.
        unsafe { &mut *std::ptr::from_mut(self.umem.data_mut(&mut frame.descriptor).contents_mut()) }
    }

    #[inline]
    fn peek<'a>(&'a self, frame: &'a Frame) -> &'a [u8] {
        assert_eq!(frame.pool, self.id);
        // SAFETY: the frame is of this UMEM, and nobody can write to it while its holder is borrowed.
        unsafe { self.umem.data(&frame.descriptor) }.contents()
    }

    #[inline]
    pub(super) fn release(&mut self, frame: Frame) {
        assert_eq!(frame.pool, self.id);
        self.free.push(frame.descriptor);
    }

    /// Writes `bytes` at `at`, where the frame then ends, if they fit.
    #[inline]
    fn write(&self, frame: &mut Frame, at: usize, bytes: &[u8]) -> bool {
        assert_eq!(frame.pool, self.id);
        // SAFETY: the frame is of this UMEM, and its holder is borrowed exclusively.
        let mut data = unsafe { self.umem.data_mut(&mut frame.descriptor) };
        let mut cursor = data.cursor();
        at + bytes.len() <= cursor.buf_len() && {
            cursor.set_pos(at);
            cursor.write_all(bytes).is_ok()
        }
    }
}

impl Packet {
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Mapped(frame) => frame.descriptor.lengths().data(),
            Self::Owned(bytes) => bytes.len(),
        }
    }

    #[inline]
    pub(super) fn bytes<'a>(&'a mut self, pools: &'a [Pool]) -> &'a mut [u8] {
        match self {
            Self::Mapped(frame) => pools[frame.pool].bytes(frame),
            Self::Owned(bytes) => bytes,
        }
    }

    #[inline]
    pub(super) fn peek<'a>(&'a self, pools: &'a [Pool]) -> &'a [u8] {
        match self {
            Self::Mapped(frame) => pools[frame.pool].peek(frame),
            Self::Owned(bytes) => bytes,
        }
    }

    #[inline]
    pub(super) fn release(self, pools: &mut [Pool]) {
        if let Self::Mapped(frame) = self {
            pools[frame.pool].release(frame);
        }
    }

    pub(super) fn splice(&mut self, pools: &mut [Pool], old: Range<usize>, new: &[u8]) {
        let (len, rest) = (self.size(), old.start + new.len());
        if let Self::Mapped(frame) = self {
            let pool = &pools[frame.pool];
            if pool.write(frame, len, &new[..new.len().saturating_sub(old.len())]) {
                let bytes = pool.bytes(frame);
                bytes.copy_within(old.end..len, rest);
                bytes[old.start..rest].copy_from_slice(new);
                pool.write(frame, rest + len - old.end, &[]);
                return;
            }
        }
        let bytes = self.bytes(pools);
        let spliced = Self::Owned([&bytes[..old.start], new, &bytes[old.end..]].concat());
        std::mem::replace(self, spliced).release(pools);
    }

    /// The packet as one frame of `pool` that ends with `trailer`, if that takes no copy.
    #[inline]
    pub(super) fn extend_in_place(self, pool: &Pool, trailer: &[u8]) -> Result<Frame, Self> {
        match self {
            Self::Mapped(mut frame) if frame.pool == pool.id => {
                let len = frame.descriptor.lengths().data();
                let fits = trailer.is_empty() || pool.write(&mut frame, len, trailer);
                if fits { Ok(frame) } else { Err(Self::Mapped(frame)) }
            }
            other => Err(other),
        }
    }

    /// Copies the packet and `trailer` into a chain of frames of the pool `to`, if `has_room` for so many.
    pub(super) fn copy(
        &mut self,
        pools: &mut [Pool],
        to: usize,
        trailer: &[u8],
        has_room: impl FnOnce(usize) -> bool,
    ) -> Option<SmallVec<Frame, 10>> {
        let capacity = pools[to].capacity;
        let count = (self.bytes(pools).len() + trailer.len()).div_ceil(capacity);
        if !has_room(count) || pools[to].stock(count) < count {
            return None;
        }
        let free = &mut pools[to].free;
        let mut frames: SmallVec<Frame, 10> =
            free.drain(free.len() - count..).map(|descriptor| Frame { pool: to, descriptor }).collect();
        let (mut head, mut tail) = (&*self.bytes(pools), trailer);
        for (number, frame) in (1..).zip(&mut frames) {
            let first = head.split_off(..head.len().min(capacity)).unwrap_or_default();
            let second = tail.split_off(..tail.len().min(capacity - first.len())).unwrap_or_default();
            // An XDP program that moves a frame's start would leave it less room; none here does.
            assert!(pools[to].write(frame, 0, first) && pools[to].write(frame, first.len(), second));
            frame.descriptor.set_options(if number < count { CONTINUED } else { 0 });
        }
        Some(frames)
    }
}
