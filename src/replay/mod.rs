//! A capture file as the packet source. Workers read and inspect it, and the calling thread writes the logs.

pub mod capture;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use anyhow::Context;
use core_affinity::CoreId;
use crossbeam_channel::{Receiver, bounded};

use crate::config::Config;
use crate::detect::{Mode, RuleSet};
use crate::output::Logs;
use crate::pipeline::Pipeline;
use capture::{Capture, CaptureError};
use worker::{Report, Worker};

/// How far a worker may be ahead of the logs and of the others, so that one costly stretch leaves none idle.
const REPORTS_AHEAD: usize = 8;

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

impl Totals {
    fn add(&mut self, share: Self) {
        self.packets += share.packets;
        self.bytes += share.bytes;
        self.alerts += share.alerts;
        self.malformed += share.malformed;
        self.unseen += share.unseen;
        self.ended_by = self.ended_by.take().or(share.ended_by);
    }
}

/// Runs a capture through the pipeline and writes the alerts into `folder`. A file gets a worker on each of the
/// configured CPUs, and a pipe one. `progress` is told how many bytes have been read.
pub fn replay(
    capture: Capture,
    folder: &Path,
    config: &Config,
    mode: Mode,
    rules: Arc<RuleSet>,
    progress: impl FnMut(u64),
) -> anyhow::Result<Totals> {
    let unwritable = || format!("cannot write the logs in {}", folder.display());
    let mut logs = Logs::open(folder, &config.eve, Vec::new()).with_context(unwritable)?;
    let mut captures =
        config.cpus.iter().skip(1).map_while(|_| capture.open_again()).collect::<Result<Vec<_>, _>>()?;
    captures.push(capture);
    thread::scope(|scope| {
        let (count, mut reports, mut workers) = (captures.len(), Vec::new(), Vec::new());
        for (number, capture) in captures.into_iter().enumerate() {
            let pipeline =
                Pipeline::standalone(config, mode, rules.clone()).context("cannot make the flow table")?;
            let (sender, receiver) = bounded(REPORTS_AHEAD);
            reports.push(receiver);
            workers.push(scope.spawn(move || {
                // The configuration may be that of a larger machine, and a replay is as right on any CPU.
                config.cpus.get(number).inspect(|&&id| _ = core_affinity::set_for_current(CoreId { id }));
                Worker::new(capture, pipeline, number, count).run(sender)
            }));
        }
        write_all(reports, &mut logs, progress).with_context(unwritable)?;
        let mut totals = Totals::default();
        for worker in workers {
            totals.add(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        Ok(totals)
    })
}

/// Takes a report of each worker at a time, and writes them in the order of time.
fn write_all(
    workers: Vec<Receiver<Report>>,
    logs: &mut Logs,
    mut progress: impl FnMut(u64),
) -> io::Result<()> {
    loop {
        let reports: Vec<_> = workers.iter().flat_map(Receiver::recv).collect();
        let Some(first) = reports.first() else { return Ok(()) };
        progress(first.bytes_read);
        let mut alerts: Vec<_> = reports.iter().flat_map(|report| &report.alerts).collect();
        let mut events: Vec<_> = reports.iter().flat_map(|report| &report.events).collect();
        if reports.len() > 1 {
            alerts.sort_by_key(|alert| alert.time);
            events.sort_by_key(|event| event.time);
        }
        let mut events = events.into_iter().peekable();
        for alert in alerts {
            while let Some(event) = events.next_if(|event| event.time < alert.time) {
                logs.write_event(event)?;
            }
            logs.write_alert(alert)?;
        }
        events.try_for_each(|event| logs.write_event(event))?;
        logs.flush()?;
    }
}
