//! The thread that writes nat.log.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError, bounded};

use super::reload::InForce;
use super::say;
use crate::model::Timestamp;
use crate::nat::{Entry, Journal, Mappings};
use crate::offload::Maps;
use crate::output::mappings::MappingLog;

/// More waiting entries than this are lost, and leave a gap in the numbers.
const QUEUE: usize = 1 << 17;
const NAP: Duration = Duration::from_millis(20);
/// The file is opened again this often, so that it can be rotated without a signal.
const REOPEN: Duration = Duration::from_secs(1);

/// When it is dropped, it waits until all is written.
pub struct Scribe {
    mappings: Arc<Mappings>,
    thread: Option<JoinHandle<()>>,
}

impl Scribe {
    /// Entries wait for the disk until [`Self::stop_waiting`].
    pub fn start_if_wanted(
        in_force: &InForce,
        mappings: &Arc<Mappings>,
        maps: &Arc<Maps>,
    ) -> io::Result<Option<Self>> {
        let is_wanted = in_force.rulebook.nat.plans().any(|plan| plan.logs);
        is_wanted
            .then(|| Self::start(in_force.config.paths.live_logs(), mappings.clone(), maps.clone()))
            .transpose()
    }

    fn start(folder: &Path, mappings: Arc<Mappings>, maps: Arc<Maps>) -> io::Result<Self> {
        let ((mut log, first), now) = (MappingLog::open(folder)?, maps.now());
        log.write(first, maps.to_wall(now), None)?;
        let (entries, waiting) = bounded(QUEUE);
        mappings.set_journal(Some(Journal { entries, next: first + 1, waits: true, latest: now }));
        let thread = thread::Builder::new()
            .name("nat-log".into())
            .spawn(move || write(log, first + 1, &waiting, &maps))?;
        Ok(Self { mappings, thread: Some(thread) })
    }

    pub fn stop_waiting(&self) {
        self.mappings.hurry_journal();
    }
}

impl Drop for Scribe {
    fn drop(&mut self) {
        self.mappings.set_journal(None);
        // A panic has printed its own message.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn write(mut log: MappingLog, mut next: u64, waiting: &Receiver<(u64, Timestamp, Entry)>, maps: &Maps) {
    let (mut opened, mut failing) = (Instant::now(), false);
    loop {
        let first = match waiting.try_recv() {
            Err(TryRecvError::Disconnected) => return,
            first => first.ok(),
        };
        let mut outcome = Ok(());
        if opened.elapsed() >= REOPEN {
            (opened, outcome) = (Instant::now(), log.0.reopen());
        }
        let offset = maps.to_wall(Timestamp(0)).0;
        for (seq, time, entry) in first.into_iter().chain(waiting.try_iter().take(QUEUE)) {
            if std::mem::replace(&mut next, seq + 1) != seq {
                outcome = Err(io::Error::other("nat.log is not written as fast as mappings are made"));
            }
            outcome = outcome.and(log.write(seq, Timestamp(time.0.wrapping_add(offset)), Some(entry)));
        }
        match outcome.and(log.0.flush()) {
            Err(error) if !std::mem::replace(&mut failing, true) => {
                say(format_args!("{error}; entries are being lost"))
            }
            Ok(()) if first.is_some() => failing = false,
            _ => {}
        }
        if waiting.is_empty() {
            thread::sleep(NAP);
        }
    }
}
