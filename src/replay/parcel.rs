//! The packets of a stretch of the capture that fall to one worker, and what came of them.

use super::capture::Record;
use crate::model::{Alert, DropReason, Event, Timestamp};
use crate::pipeline::{BATCH, Fate, Frame, Origin, Pipeline};

/// A batch stops growing here, so that its bytes are still in the cache when they are inspected.
const BATCH_BYTES: usize = 32 << 10;

struct Listed {
    time: Timestamp,
    len: usize,
    origin: Origin,
}

/// It goes from the reader to a worker and back, and is then filled again.
#[derive(Default)]
pub(super) struct Parcel {
    /// Frames laid end to end.
    bytes: Vec<u8>,
    frames: Vec<Listed>,
    /// When the capture ended, if it has.
    pub ended: Option<Timestamp>,
    pub alerts: Vec<Alert>,
    pub events: Vec<Event>,
    pub malformed: u64,
    /// Packets that no rule saw because the flow table was full.
    pub unseen: u64,
}

impl Parcel {
    /// Returns the length of the frame.
    pub fn add(&mut self, record: &Record, number: u64) -> usize {
        let start = self.bytes.len();
        let fault = record.append_ethernet(&mut self.bytes);
        let len = self.bytes.len() - start;
        self.frames.push(Listed {
            time: record.time,
            len,
            origin: Origin { number, fault, ..Origin::default() },
        });
        len
    }

    /// Uses up the frames.
    pub fn inspect(&mut self, pipeline: &mut Pipeline) {
        let (mut rest, mut batch, mut batch_bytes) = (&mut self.bytes[..], Vec::with_capacity(BATCH), 0);
        let count = self.frames.len();
        for (taken, Listed { time, len, origin }) in (1..).zip(self.frames.drain(..)) {
            batch.push(Frame::new(rest.split_off_mut(..len).expect("the lengths add up"), origin, time));
            batch_bytes += len;
            if batch.len() == BATCH || batch_bytes >= BATCH_BYTES || taken == count {
                pipeline.process(&mut batch);
                for frame in batch.drain(..) {
                    self.malformed += u64::from(frame.fate == Fate::Drop(DropReason::Malformed));
                    self.unseen += u64::from(frame.fate == Fate::Drop(DropReason::FlowTableFull));
                }
                pipeline.maintain(time);
                batch_bytes = 0;
            }
        }
        self.bytes.clear();
        self.ended.into_iter().for_each(|now| pipeline.finish(now));
        std::mem::swap(&mut self.alerts, &mut pipeline.output().alerts);
        std::mem::swap(&mut self.events, &mut pipeline.output().events);
    }
}
