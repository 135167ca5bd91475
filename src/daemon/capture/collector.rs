//! The thread that merges the copies of the programs and the workers.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use strum::IntoEnumIterator;

use super::listener::Listener;
use super::{Hub, Order, lock};
use crate::model::layout::{
    COPY_CLOSED, COPY_DENIED_FLOW, COPY_DROPPED_FLOW, COPY_WORKER_REASONS, FrameCopy,
};
use crate::model::{DropReason, Path, Timestamp};
use crate::offload::{CopyRing, monotonic};
use crate::output::pcapng::Captured;
use crate::wire::segments;

/// How often the rings are read. Nobody wakes the thread, since that would cost each packet more than its copy.
const NAP: Duration = Duration::from_millis(4);
/// How long a copy waits for earlier ones that are still on their way from another CPU.
const SETTLING: Duration = Duration::from_millis(8);
/// The most copies that one round takes from the programs.
const ROUND: usize = 1 << 14;
const TAG_AT: usize = 12;

pub(super) fn run(hub: &Hub, orders: &Receiver<Order>) {
    let waiting = RefCell::new(Vec::new());
    let (mut listeners, mut ring, mut is_behind) = (Vec::<Listener>::new(), None::<CopyRing>, false);
    loop {
        let order = match (&ring, is_behind) {
            (None, _) => orders.recv().map_err(RecvTimeoutError::from),
            (Some(_), true) => orders.recv_timeout(Duration::ZERO),
            (Some(_), false) => orders.recv_timeout(NAP),
        };
        let is_last = matches!(order, Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected));
        if let Ok(Order::Add(mut listener, answer)) = order {
            let open =
                || hub.tapping.open(|copy, bytes| unpack(copy, bytes.into(), &mut waiting.borrow_mut()));
            let opened: Result<_> =
                ring.take().map_or_else(open, Ok).context("cannot make the ring for copies");
            listener.begin(hub);
            // Whoever asked is waiting.
            let _ = answer.send(opened.map(|opened| {
                ring = Some(opened);
                listeners.push(listener);
            }));
        }

        let mut horizon = monotonic() - SETTLING.as_nanos() as u64;
        is_behind =
            ring.as_ref().is_some_and(|ring| ring.read(if is_last { usize::MAX >> 1 } else { ROUND }));
        let mut waiting = waiting.borrow_mut();
        if is_behind {
            horizon = waiting.last().map_or(horizon, |latest: &Captured| latest.time.0.min(horizon));
        }
        lock(&hub.rings).iter_mut().for_each(|ring| read_worker(ring, &mut waiting));
        waiting.sort_by_key(|frame| frame.time);
        let settled = waiting.partition_point(|frame| is_last || frame.time.0 <= horizon);
        let frames: Vec<_> = waiting.drain(..settled).map(Arc::new).collect();
        listeners.retain_mut(|listener| listener.take(&frames, Timestamp(horizon), hub));
        if is_last {
            return listeners.into_iter().for_each(Listener::cut_short);
        }
        if listeners.is_empty() {
            (ring, *waiting) = (None, Vec::new());
        }
    }
}

fn read_worker(ring: &mut rtrb::Consumer<u8>, frames: &mut Vec<Captured>) {
    let mut left = ring.slots();
    while left > 0 {
        let mut copy: FrameCopy = bytemuck::Zeroable::zeroed();
        ring.pop_entire_slice(bytemuck::bytes_of_mut(&mut copy)).expect("records are written whole");
        let mut bytes = vec![0; copy.len as usize];
        ring.pop_entire_slice(&mut bytes).expect("records are written whole");
        left -= size_of_val(&copy) + bytes.len();
        unpack(copy, bytes, frames);
    }
}

/// Adds the frames that the copy stands for on the wire.
fn unpack(copy: FrameCopy, mut bytes: Vec<u8>, frames: &mut Vec<Captured>) {
    let uncopied = copy.len - bytes.len() as u32;
    if copy.tag != [0; 2] && bytes.len() >= TAG_AT {
        bytes.splice(TAG_AT..TAG_AT, bytemuck::bytes_of(&copy.tag).iter().copied());
    }
    let dropped = match copy.dropped {
        0 => None,
        COPY_DROPPED_FLOW => Some(DropReason::DroppedFlow.into()),
        COPY_DENIED_FLOW => Some(DropReason::Policy.into()),
        COPY_CLOSED => Some("closed"),
        code => DropReason::iter().nth((code - COPY_WORKER_REASONS).into()).map(Into::into),
    };
    let frame = |bytes: Vec<u8>| Captured {
        time: Timestamp(copy.time),
        port: copy.port,
        outbound: copy.outbound != 0,
        path: Path::from_repr(copy.path).expect("the programs name paths as Rust does"),
        dropped,
        len: bytes.len() as u32 + uncopied,
        bytes,
    };
    match (copy.segment_len > 0).then(|| segments::cut(&bytes, copy.segment_len as usize)).flatten() {
        Some(pieces) => frames.extend(pieces.into_iter().map(frame)),
        None => frames.push(frame(bytes)),
    }
}
