//! One worker of a replay. Each reads the whole capture and keeps its own share, which is cheaper than having the
//! bytes cross from another processor's cache.

use std::mem;

use crossbeam_channel::Sender;

use super::Totals;
use super::capture::{Capture, CaptureError};
use crate::model::{Alert, DropReason, Event, Timestamp};
use crate::pipeline::{BATCH, Fate, Frame, Origin, Pipeline};
use crate::wire::{DecodeError, Headers, tunnel};

/// A batch stops growing here, so that its bytes are still in the cache when they are inspected.
const BATCH_BYTES: usize = 32 << 10;
/// Each worker reports after the same so many packets of the capture, whoever's they are.
const STRETCH: u64 = 1024;

/// What came of one stretch of the capture.
pub(super) struct Report {
    pub alerts: Vec<Alert>,
    pub events: Vec<Event>,
    pub bytes_read: u64,
}

pub(super) struct Worker {
    capture: Capture,
    pipeline: Pipeline,
    number: usize,
    workers: usize,
    /// The batch: frames laid end to end, and each one's time, length and origin.
    bytes: Vec<u8>,
    frames: Vec<(Timestamp, usize, Origin)>,
    /// The number and time of the capture's latest packet.
    latest: (u64, Timestamp),
    totals: Totals,
}

impl Worker {
    pub fn new(capture: Capture, pipeline: Pipeline, number: usize, workers: usize) -> Self {
        let (bytes, frames, latest, totals) = Default::default();
        Self { capture, pipeline, number, workers, bytes, frames, latest, totals }
    }

    /// Returns what its share came to. It stops early if nobody takes its reports.
    pub fn run(mut self, reports: Sender<Report>) -> Totals {
        let (mut is_reading, mut has_flows) = (true, true);
        while has_flows {
            if is_reading {
                is_reading = self.read_stretch().unwrap_or_else(|error| {
                    self.totals.ended_by = Some(error);
                    false
                });
                self.inspect();
            } else {
                has_flows = self.pipeline.finish(self.latest.1);
            }
            if reports.send(self.report()).is_err() {
                break;
            }
        }
        self.totals
    }

    /// Returns whether the capture has more.
    fn read_stretch(&mut self) -> Result<bool, CaptureError> {
        for _ in 0..STRETCH {
            let Some(record) = self.capture.next_record()? else { return Ok(false) };
            self.latest = (self.latest.0 + 1, record.time);
            let (start, is_own) =
                (self.bytes.len(), |frame: &[u8]| spread(frame) % self.workers == self.number);
            if self.workers > 1 && !record.as_ethernet(is_own) {
                continue;
            }
            let fault = record.append_ethernet(&mut self.bytes);
            let origin = Origin { number: self.latest.0, fault, ..Origin::default() };
            self.frames.push((record.time, self.bytes.len() - start, origin));
            if self.frames.len() == BATCH || self.bytes.len() >= BATCH_BYTES {
                self.inspect();
            }
            if self.capture.is_drained() {
                break;
            }
        }
        Ok(true)
    }

    fn inspect(&mut self) {
        self.totals.bytes += self.bytes.len() as u64;
        let mut rest = self.bytes.as_mut_slice();
        let frame = |(time, len, origin)| {
            Frame::new(rest.split_off_mut(..len).expect("the lengths add up to the buffer"), origin, time)
        };
        let mut frames: Vec<_> = self.frames.drain(..).map(frame).collect();
        self.pipeline.process(&mut frames);
        for frame in frames {
            self.totals.packets += 1;
            self.totals.malformed += u64::from(frame.fate == Fate::Drop(DropReason::Malformed));
            self.totals.unseen += u64::from(frame.fate == Fate::Drop(DropReason::FlowTableFull));
        }
        self.bytes.clear();
        self.pipeline.maintain(self.latest.1);
    }

    fn report(&mut self) -> Report {
        let output = self.pipeline.output();
        let (mut alerts, mut events) = (mem::take(&mut output.alerts), mem::take(&mut output.events));
        // The next stretch is most likely much the same.
        output.alerts.reserve(alerts.len());
        output.events.reserve(events.len());
        self.totals.alerts += alerts.len() as u64;
        // An id is made of a time and a slot, and every worker's table has the same slots.
        let flows = alerts.iter_mut().map(|it| &mut it.flow).chain(events.iter_mut().map(|it| &mut it.flow));
        flows.flatten().for_each(|flow| flow.id ^= self.number as u64);
        Report { alerts, events, bytes_read: self.capture.bytes_read() }
    }
}

/// A number that is the same for all that passes between two addresses, and for ICMP errors about it.
fn spread(frame: &[u8]) -> usize {
    // The keys are fixed, so that each replay of a capture is shared out alike.
    const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);
    let headers = Headers::decode_usual(frame).or_else(|| {
        let headers = match Headers::decode(frame) {
            Err(DecodeError::NotIp { ether_type, offset, vlans }) => {
                tunnel::unwrap(frame, ether_type, offset, vlans)?.ok()?
            }
            decoded => decoded.ok()?,
        };
        Some(headers.quoted(frame).unwrap_or(headers))
    });
    headers.map_or(0, |Headers { tuple, .. }| {
        (HASHER.hash_one(tuple.src).wrapping_add(HASHER.hash_one(tuple.dst)) >> 32) as usize
    })
}
