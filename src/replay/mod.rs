//! A capture file as the packet source. The calling thread reads it and writes the logs, and workers inspect.

pub mod capture;
mod parcel;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender, bounded};
use nix::time::ClockId;

use crate::config::Config;
use crate::detect::{Mode, RuleSet};
use crate::model::Timestamp;
use crate::output::Logs;
use crate::pipeline::Pipeline;
use crate::wire::{DecodeError, Headers, tunnel};
use capture::{Capture, CaptureError, Link, Record};
use parcel::Parcel;

/// Each worker is dealt about this much in a round. A packet counts for more than its bytes, for its records.
const PARCEL_BYTES: usize = 256 << 10;
const PACKET_BYTES: usize = 128;
/// How many rounds the reader is ahead of the slowest worker, so that one costly parcel leaves no other idle.
const ROUNDS_AHEAD: usize = 8;

#[derive(Debug, Default)]
pub struct Totals {
    pub packets: u64,
    pub bytes: u64,
    pub alerts: u64,
    pub malformed: u64,
    /// Packets that no rule saw because the flow table was full.
    pub unseen: u64,
    /// The workers' CPU time, which leaves out reading and the writing of logs.
    pub inspecting: Duration,
    /// Why the capture ended early. Everything before that point was replayed.
    pub ended_by: Option<CaptureError>,
}

/// Runs a capture through the pipeline and writes the alerts into `folder`, with a worker on each of the
/// configured CPUs, or else with one. `progress` is told how many bytes of the file have been read.
pub fn replay(
    capture: Capture,
    folder: &Path,
    config: &Config,
    mode: Mode,
    rules: Arc<RuleSet>,
    progress: impl FnMut(u64),
) -> anyhow::Result<Totals> {
    let unwritable = || format!("cannot write the logs in {}", folder.display());
    let logs = Logs::open(folder, &config.eve, Vec::new()).with_context(unwritable)?;
    thread::scope(|scope| {
        let (mut lanes, mut workers) = (Vec::new(), Vec::new());
        for number in 0..config.cpus.len().max(1) {
            let pipeline =
                Pipeline::standalone(config, mode, rules.clone()).context("cannot make the flow table")?;
            let ((there, arriving), (leaving, back)) = (bounded(ROUNDS_AHEAD), bounded(ROUNDS_AHEAD));
            let cpu = config.cpus.get(number).copied();
            workers.push(scope.spawn(move || work(pipeline, cpu, arriving, leaving)));
            lanes.push(Lane { there, back });
        }
        let dealer = Dealer { capture, logs, lanes, totals: Totals::default(), now: Timestamp::default() };
        let mut totals = dealer.run(progress).with_context(unwritable)?;
        for worker in workers {
            totals.inspecting += worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(totals)
    })
}

/// Returns the thread's CPU time.
fn work(
    mut pipeline: Pipeline,
    cpu: Option<usize>,
    arriving: Receiver<Parcel>,
    leaving: Sender<Parcel>,
) -> nix::Result<Duration> {
    // The configuration may be that of a larger machine, and a replay is as right on any CPU.
    cpu.into_iter().for_each(|id| _ = core_affinity::set_for_current(core_affinity::CoreId { id }));
    for mut parcel in arriving {
        parcel.inspect(&mut pipeline);
        if leaving.send(parcel).is_err() {
            break;
        }
    }
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from)
}

struct Lane {
    there: Sender<Parcel>,
    back: Receiver<Parcel>,
}

struct Dealer {
    capture: Capture,
    logs: Logs,
    lanes: Vec<Lane>,
    totals: Totals,
    now: Timestamp,
}

impl Dealer {
    fn run(mut self, mut progress: impl FnMut(u64)) -> io::Result<Totals> {
        let (mut away, mut more) = (0, true);
        while more || away > 0 {
            let mut round: Vec<Parcel> = if more && away < ROUNDS_AHEAD {
                self.lanes.iter().map(|_| Parcel::default()).collect()
            } else {
                away -= 1;
                // A worker that has gone has panicked, which joining it shows.
                let Ok(round) = self.lanes.iter().map(|lane| lane.back.recv()).collect() else { break };
                round
            };
            self.write(&mut round)?;
            if more {
                more = self.deal(&mut round).unwrap_or_else(|error| {
                    self.totals.ended_by = Some(error);
                    false
                });
                progress(self.capture.bytes_read());
                for (lane, mut parcel) in self.lanes.iter().zip(round) {
                    parcel.ended = (!more).then_some(self.now);
                    let _ = lane.there.send(parcel);
                }
                away += 1;
            }
        }
        self.logs.flush().map(|()| self.totals)
    }

    /// Returns whether the capture has more.
    fn deal(&mut self, round: &mut [Parcel]) -> Result<bool, CaptureError> {
        let mut dealt = 0;
        while dealt < PARCEL_BYTES * round.len() {
            let Some(record) = self.capture.next_record()? else { return Ok(false) };
            let worker = if round.len() == 1 { 0 } else { spread(&record) % round.len() };
            self.totals.packets += 1;
            let len = round[worker].add(&record, self.totals.packets);
            self.totals.bytes += len as u64;
            (self.now, dealt) = (record.time, dealt + len + PACKET_BYTES);
        }
        Ok(true)
    }

    /// Empties the parcels into the logs, in the order of time.
    fn write(&mut self, round: &mut [Parcel]) -> io::Result<()> {
        for parcel in round.iter_mut() {
            self.totals.alerts += parcel.alerts.len() as u64;
            self.totals.malformed += mem::take(&mut parcel.malformed);
            self.totals.unseen += mem::take(&mut parcel.unseen);
        }
        let mut alerts: Vec<_> = round.iter().flat_map(|parcel| &parcel.alerts).collect();
        let mut events: Vec<_> = round.iter().flat_map(|parcel| &parcel.events).collect();
        if round.len() > 1 {
            alerts.sort_by_key(|alert| alert.time);
            events.sort_by_key(|event| event.time);
        }
        let mut events = events.into_iter().peekable();
        for alert in alerts {
            while let Some(event) = events.next_if(|event| event.time < alert.time) {
                self.logs.write_event(event)?;
            }
            self.logs.write_alert(alert)?;
        }
        events.try_for_each(|event| self.logs.write_event(event))?;
        for parcel in round {
            parcel.alerts.clear();
            parcel.events.clear();
        }
        Ok(())
    }
}

/// A number that is the same for all that passes between two addresses, and for ICMP errors about it.
fn spread(record: &Record) -> usize {
    let mut framed = Vec::new();
    let frame = match record.link {
        Link::Ethernet => record.bytes,
        _ => {
            record.append_ethernet(&mut framed);
            &framed
        }
    };
    let headers = Headers::decode_usual(frame).or_else(|| {
        let headers = match Headers::decode(frame) {
            Err(DecodeError::NotIp { ether_type, offset, vlans }) => {
                tunnel::unwrap(frame, ether_type, offset, vlans)?.ok()?
            }
            decoded => decoded.ok()?,
        };
        Some(headers.quoted(frame).unwrap_or(headers))
    });
    // The keys are fixed, so that each replay of a capture is dealt alike.
    const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);
    headers.map_or(0, |Headers { tuple, .. }| {
        (HASHER.hash_one(tuple.src).wrapping_add(HASHER.hash_one(tuple.dst)) >> 32) as usize
    })
}
