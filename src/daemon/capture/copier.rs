//! A worker's copies, in the form that the programs give theirs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Hub, lock};
use crate::model::layout::{COPY_WORKER_REASONS, FrameCopy};
use crate::model::{DropReason, Path};
use crate::offload::monotonic;
use crate::pipeline::Origin;

/// Untouched, and so without cost, until somebody listens.
const RING_BYTES: usize = 16 << 20;

pub struct Copier {
    hub: Arc<Hub>,
    ring: rtrb::Producer<u8>,
    given: Draft,
    departing: Draft,
}

/// A frame behind room for its [`FrameCopy`].
#[derive(Default)]
struct Draft {
    time: u64,
    record: Vec<u8>,
}

impl Draft {
    fn fill(&mut self, frame: &[u8]) {
        self.time = monotonic();
        self.record.resize(size_of::<FrameCopy>(), 0);
        self.record.extend_from_slice(frame);
    }

    fn send(&mut self, copy: FrameCopy, ring: &mut rtrb::Producer<u8>, hub: &Hub) {
        let (head, frame) = self.record.split_at_mut(size_of::<FrameCopy>());
        head.copy_from_slice(bytemuck::bytes_of(&FrameCopy {
            time: self.time,
            len: frame.len() as u32,
            ..copy
        }));
        if ring.push_entire_slice(&self.record).is_err() {
            hub.tapping.tap().lost[usize::from(copy.port)][usize::from(copy.outbound)]
                .atomic()
                .fetch_add(1, Relaxed);
        }
    }
}

impl Hub {
    pub fn copier(self: &Arc<Self>) -> Copier {
        let (ring, other_end) = rtrb::RingBuffer::new(RING_BYTES);
        lock(&self.rings).push(other_end);
        Copier { hub: self.clone(), ring, given: Draft::default(), departing: Draft::default() }
    }
}

fn labelled(port: u8, outbound: bool, path: Path) -> FrameCopy {
    FrameCopy { port, outbound: outbound.into(), path: path as u8, ..bytemuck::Zeroable::zeroed() }
}

impl Copier {
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.hub.tapping.tap().listening.get() != 0
    }

    /// Keeps a frame as the worker was given it, until its fate is known.
    pub fn hold(&mut self, frame: &[u8]) {
        self.given.fill(frame);
    }

    pub fn send_held(&mut self, origin: &Origin, path: Path, dropped: Option<DropReason>) {
        // What the stack sends is copied once it leaves, and fragments were as they came.
        if origin.fragmented.is_some() || (origin.egress.is_some() && dropped.is_none()) {
            return;
        }
        let copy = FrameCopy {
            dropped: dropped.map_or(0, |reason| COPY_WORKER_REASONS + reason as u8),
            ..labelled(origin.port, origin.egress.is_some(), dropped.map_or(path, |_| Path::Drop))
        };
        self.given.send(copy, &mut self.ring, &self.hub);
    }

    /// Keeps a frame until it is known whether the port takes it.
    pub fn hold_departure(&mut self, frame: &[u8]) {
        self.departing.fill(frame);
    }

    pub fn send_departure(&mut self, port: u8, path: Path) {
        self.departing.send(labelled(port, true, path), &mut self.ring, &self.hub);
    }
}
