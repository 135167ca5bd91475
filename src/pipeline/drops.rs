//! The latest packets that a worker dropped, kept so that anybody can ask about them afterwards.

use std::collections::VecDeque;

use super::{Frame, Pipeline, Run, Sorted};
use crate::model::{DropReason, Timestamp, Tuple};
use crate::policy::Trail;

/// How many a worker remembers. Those of one flow that follow each other closely count as one.
const KEPT: usize = 4096;
/// How far back a flow's earlier drop is looked for.
const MERGED: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Dropped {
    /// Of the latest packet.
    pub time: Timestamp,
    pub packets: u64,
    pub reason: DropReason,
    pub port: u8,
    /// With inside addresses. None if the frame could not be read.
    pub tuple: Option<Tuple>,
    pub blame: Blame,
}

/// The rules that had a say in the latest packet's fate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Blame {
    pub trail: Trail,
    pub sid: u32,
}

#[derive(Default)]
pub(super) struct Recent {
    list: VecDeque<Dropped>,
    pub blame: Blame,
}

impl Pipeline {
    pub fn recent_drops(&self) -> Vec<Dropped> {
        self.state.drops.list.iter().copied().collect()
    }
}

impl Run<'_> {
    #[cold]
    pub(super) fn remember_drop(&mut self, frame: &Frame, sorted: &Sorted, reason: DropReason) {
        let found = (!sorted.done).then(|| self.index.find(&sorted.headers.tuple, sorted.zone)).flatten();
        let flow = found.map(|found| (self.index.record(found.slot), found.direction));
        let tuple = flow.map(|(record, direction)| record.inside_tuple(direction));
        let (Recent { list, blame }, tuple) =
            (&mut self.state.drops, tuple.or((!sorted.done).then_some(sorted.headers.tuple)));
        let mut blame = std::mem::take(blame);
        if let Some((record, _)) = flow {
            blame = Blame {
                trail: Trail(record.trail.get()),
                sid: if blame.sid == 0 { record.sid.get() } else { blame.sid },
            };
        }
        let dropped = Dropped { time: frame.time, packets: 1, reason, port: frame.origin.port, tuple, blame };
        let is_like = |old: &&mut Dropped| {
            (old.reason, old.port, old.tuple, old.blame) == (reason, dropped.port, tuple, blame)
        };
        if let Some(old) = list.iter_mut().rev().take(MERGED).find(is_like) {
            return *old = Dropped { packets: old.packets + 1, ..dropped };
        }
        if list.len() == KEPT {
            list.pop_front();
        }
        list.push_back(dropped);
    }
}
