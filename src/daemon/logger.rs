//! The thread that writes the logs, so that a slow disk never holds up a worker.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::say;
use crate::model::json::Members;
use crate::model::{Alert, Event, FlowSummary, Happening, Timestamp};
use crate::offload::Maps;
use crate::output::Logs;
use crate::pipeline::Output;

/// Of each kind, more waiting records than this are lost, and counted.
const QUEUE: usize = 1 << 15;
/// Waiting records hold so many bytes of details beyond what is usual for one. Further ones lose theirs.
const UNUSUAL_BYTES: usize = 64 << 20;
const USUAL_DETAILS: usize = 2 << 10;
/// The thread looks this often. Nobody wakes it, since that would cost a worker a system call.
const NAP: Duration = Duration::from_millis(50);

const LATEST_ALERTS: usize = 32;

#[derive(Default)]
pub struct LatestAlerts(Mutex<VecDeque<Alert>>);

impl LatestAlerts {
    fn add(&self, alert: Alert) {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        latest.truncate(LATEST_ALERTS - 1);
        latest.push_front(alert);
    }

    /// The newest first.
    pub fn list<T>(&self, describe: impl Fn(&Alert) -> T) -> Vec<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().map(describe).collect()
    }
}

#[derive(Default)]
pub struct Losses {
    /// These found their queue full.
    pub alerts: AtomicU64,
    pub events: AtomicU64,
    /// Lines that the disk refused.
    pub unwritten: AtomicU64,
}

trait Record {
    fn details(&mut self) -> Option<&mut Members>;

    #[inline]
    fn unusual_bytes(&mut self) -> usize {
        self.details().map_or(0, |details| details.len().saturating_sub(USUAL_DETAILS))
    }
}

impl Record for Alert {
    fn details(&mut self) -> Option<&mut Members> {
        Some(&mut self.details)
    }
}

impl Record for Event {
    fn details(&mut self) -> Option<&mut Members> {
        if let Happening::Described(_, details) = &mut self.what { Some(details) } else { None }
    }
}

/// The workers' end. Alerts have a queue of their own, so that no flood of other records crowds them out.
#[derive(Clone)]
pub struct Inlet {
    alerts: Sender<Alert>,
    events: Sender<Event>,
    unusual_bytes: Arc<AtomicUsize>,
    pub losses: Arc<Losses>,
    pub latest: Arc<LatestAlerts>,
}

impl Inlet {
    fn new(alerts: Sender<Alert>, events: Sender<Event>) -> Self {
        let (unusual_bytes, losses, latest) = Default::default();
        Self { alerts, events, unusual_bytes, losses, latest }
    }

    #[inline]
    pub fn take(&self, output: &mut Output) {
        output.alerts.drain(..).for_each(|alert| self.offer(alert, &self.alerts, &self.losses.alerts));
        output.events.drain(..).for_each(|event| self.offer(event, &self.events, &self.losses.events));
    }

    fn offer<T: Record>(&self, mut record: T, queue: &Sender<T>, lost: &AtomicU64) {
        let bytes = record.unusual_bytes();
        let add = |waiting| Some(waiting + bytes).filter(|&sum| sum <= UNUSUAL_BYTES);
        if bytes > 0 && self.unusual_bytes.try_update(Relaxed, Relaxed, add).is_err() {
            record.details().map(std::mem::take);
            self.losses.events.fetch_add(1, Relaxed);
        }
        if let Err(refusal) = queue.try_send(record) {
            self.unusual_bytes.fetch_sub(refusal.into_inner().unusual_bytes(), Relaxed);
            lost.fetch_add(1, Relaxed);
        }
    }
}

/// Keeps SIGHUP for the logger, which reopens its files on it. Call it before there is a second thread.
pub fn hold_hangups() -> nix::Result<()> {
    SigSet::from(Signal::SIGHUP).thread_block()
}

/// When it is dropped, it waits until the workers have gone and all that they sent is written.
pub struct Logger(Option<JoinHandle<()>>);

impl Logger {
    pub fn start(logs: Logs, maps: Arc<Maps>) -> io::Result<(Self, Inlet)> {
        let ((alerts, waiting_alerts), (events, waiting_events)) = (bounded(QUEUE), bounded(QUEUE));
        let inlet = Inlet::new(alerts, events);
        let hangups =
            SignalFd::with_flags(&Signal::SIGHUP.into(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let writer = Writer {
            logs,
            maps,
            alerts: waiting_alerts,
            events: waiting_events,
            hangups,
            unusual_bytes: inlet.unusual_bytes.clone(),
            losses: inlet.losses.clone(),
            latest: inlet.latest.clone(),
        };
        let thread = thread::Builder::new().name("logger".into()).spawn(move || writer.run())?;
        Ok((Self(Some(thread)), inlet))
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        // A panic has printed its own message.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

struct Writer {
    logs: Logs,
    maps: Arc<Maps>,
    alerts: Receiver<Alert>,
    events: Receiver<Event>,
    hangups: SignalFd,
    unusual_bytes: Arc<AtomicUsize>,
    losses: Arc<Losses>,
    latest: Arc<LatestAlerts>,
}

impl Writer {
    fn run(mut self) {
        let mut failing = false;
        loop {
            if matches!(self.hangups.read_signal(), Ok(Some(_))) {
                self.logs.reopen().unwrap_or_else(|error| say(format_args!("warning: {error}")));
            }
            let (alert, event) = (self.alerts.try_recv(), self.events.try_recv());
            match (&alert, &event) {
                (Err(TryRecvError::Disconnected), Err(TryRecvError::Disconnected)) => return,
                (Err(_), Err(_)) => {}
                _ => {
                    let outcome = self.write(alert.ok(), event.ok());
                    if let (Err(error), false) = (&outcome, failing) {
                        say(format_args!("{error}; log records are being lost"));
                    }
                    failing = outcome.is_err();
                    self.losses.unwritten.store(self.logs.lost(), Relaxed);
                }
            }
            if self.alerts.len() + self.events.len() < QUEUE / 16 {
                thread::sleep(NAP);
            }
        }
    }

    /// Writes these and what waits behind them.
    fn write(&mut self, alert: Option<Alert>, event: Option<Event>) -> io::Result<()> {
        let offset = self.maps.to_wall(Timestamp(0)).0;
        let shift = |time: &mut Timestamp| time.0 = time.0.wrapping_add(offset);
        let to_wall = |time: &mut Timestamp, flow: &mut Option<FlowSummary>| {
            shift(time);
            flow.iter_mut().for_each(|flow| shift(&mut flow.start));
        };
        let mut outcome = Ok(());
        for mut alert in alert.into_iter().chain(self.alerts.try_iter().take(QUEUE)) {
            to_wall(&mut alert.time, &mut alert.flow);
            outcome = outcome.and(self.logs.write_alert(&alert));
            self.unusual_bytes.fetch_sub(alert.unusual_bytes(), Relaxed);
            self.latest.add(alert);
        }
        for mut event in event.into_iter().chain(self.events.try_iter().take(QUEUE)) {
            to_wall(&mut event.time, &mut event.flow);
            if let Happening::FlowEnd(ending) = &mut event.what {
                shift(&mut ending.last_seen);
            }
            outcome = outcome.and(self.logs.write_event(&event));
            self.unusual_bytes.fetch_sub(event.unusual_bytes(), Relaxed);
        }
        outcome.and(self.logs.flush())
    }
}

#[test]
fn long_details_wait_only_up_to_their_limit() {
    let ((alerts, _), (events, waiting)) = (bounded(0), bounded(100));
    let inlet = Inlet::new(alerts, events);
    let what = Happening::Described("http", Members::from_iter([("url", "a".repeat(1 << 20))]));
    let (tuple, vlans, flow, source) = Default::default();
    let event = Event { time: Timestamp(0), tuple, vlans, flow, source, what };
    (0..100).for_each(|_| inlet.offer(event.clone(), &inlet.events, &inlet.losses.events));
    let whole = Vec::from_iter(waiting.try_iter().map(|each| each == event));
    assert_eq!(whole, Vec::from_iter((0..100).map(|number| number < 64)));
    assert_eq!(inlet.losses.events.load(Relaxed), 36);
}
