//! A capture file as the packet source.

pub mod capture;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use crate::config::Config;
use crate::detect::{Mode, RuleSet};
use crate::model::{DropReason, Fault, Timestamp};
use crate::output::Logs;
use crate::pipeline::{BATCH, Fate, Frame, Origin, Pipeline};
use capture::{Capture, CaptureError};

/// A batch stops growing here, so that its bytes are still in the cache when they are inspected.
const BATCH_BYTES: usize = 32 << 10;

#[derive(Debug, Default)]
pub struct Totals {
    pub packets: u64,
    pub bytes: u64,
    pub alerts: u64,
    pub malformed: u64,
    /// Packets that no rule saw because the flow table was full.
    pub unseen: u64,
    /// Why the capture ended early. Everything before that point was replayed.
    pub ended_by: Option<CaptureError>,
}

/// Frames laid end to end, with each one's time and length.
#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    frames: Vec<(Timestamp, usize, Option<Fault>)>,
}

impl Batch {
    /// Returns whether the capture has more.
    fn fill(&mut self, capture: &mut Capture) -> Result<bool, CaptureError> {
        self.bytes.clear();
        self.frames.clear();
        while self.frames.len() < BATCH && self.bytes.len() < BATCH_BYTES {
            let Some(record) = capture.next_record()? else { return Ok(false) };
            let start = self.bytes.len();
            let fault = record.append_ethernet(&mut self.bytes);
            self.frames.push((record.time, self.bytes.len() - start, fault));
        }
        Ok(true)
    }

    fn frames(&mut self, first_number: u64) -> Vec<Frame<'_>> {
        let mut rest = self.bytes.as_mut_slice();
        let frame = |(&(time, len, fault), number)| {
            let bytes = rest.split_off_mut(..len).expect("the lengths add up to the buffer");
            Frame::new(bytes, Origin { number, fault, ..Origin::default() }, time)
        };
        self.frames.iter().zip(first_number..).map(frame).collect()
    }
}

/// Runs a capture through the pipeline and writes the alerts into `folder`. `progress` is told how many
/// bytes of the file have been read.
pub fn replay(
    mut capture: Capture,
    folder: &Path,
    config: &Config,
    mode: Mode,
    rules: Arc<RuleSet>,
    mut progress: impl FnMut(u64),
) -> anyhow::Result<Totals> {
    let unwritable = || format!("cannot write the logs in {}", folder.display());
    let mut logs = Logs::open(folder, &config.eve, Vec::new()).with_context(unwritable)?;
    let mut pipeline = Pipeline::standalone(config, mode, rules).context("cannot make the flow table")?;
    let (mut totals, mut batch, mut now) = (Totals::default(), Batch::default(), Timestamp::default());
    let mut more = true;
    while more {
        more = batch.fill(&mut capture).unwrap_or_else(|error| {
            totals.ended_by = Some(error);
            false
        });
        progress(capture.bytes_read());
        totals.bytes += batch.bytes.len() as u64;
        let mut frames = batch.frames(totals.packets + 1);
        pipeline.process(&mut frames);
        for frame in &frames {
            now = frame.time;
            totals.packets += 1;
            totals.malformed += u64::from(frame.fate == Fate::Drop(DropReason::Malformed));
            totals.unseen += u64::from(frame.fate == Fate::Drop(DropReason::FlowTableFull));
        }
        pipeline.maintain(now);
        if !more {
            pipeline.finish(now);
        }
        for alert in pipeline.output().alerts.drain(..) {
            totals.alerts += 1;
            logs.write_alert(&alert).with_context(unwritable)?;
        }
        pipeline
            .output()
            .events
            .drain(..)
            .try_for_each(|event| logs.write_event(&event))
            .with_context(unwritable)?;
    }
    logs.flush().with_context(unwritable)?;
    Ok(totals)
}
