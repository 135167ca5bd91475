//! The thread that writes the logs, so that a slow disk never holds up a worker.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::say;
use crate::model::Alert;
use crate::offload::Maps;
use crate::output::Logs;

/// More waiting alerts than this are lost, and counted.
const QUEUE: usize = 1 << 15;
/// Lines are written out at the latest after so many.
const BURST: usize = 4096;

/// When it is dropped, it waits until the workers have gone and all that they sent is written.
pub struct Logger(Option<JoinHandle<()>>);

impl Logger {
    pub fn start(logs: Logs, ports: Vec<String>, maps: Arc<Maps>) -> io::Result<(Self, Sender<Alert>)> {
        let (sender, alerts) = bounded(QUEUE);
        let thread = thread::Builder::new()
            .name("logger".into())
            .spawn(move || write(logs, &alerts, &ports, &maps))?;
        Ok((Self(Some(thread)), sender))
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        // A panic has printed its own message.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

fn write(mut logs: Logs, alerts: &Receiver<Alert>, ports: &[String], maps: &Maps) {
    let mut failing = false;
    for first in alerts {
        let mut outcome = Ok(());
        for mut alert in std::iter::once(first).chain(alerts.try_iter().take(BURST)) {
            alert.time = maps.to_wall(alert.time);
            alert.flow.iter_mut().for_each(|flow| flow.start = maps.to_wall(flow.start));
            outcome = outcome.and(logs.write_alert(&alert, ports));
        }
        let outcome = outcome.and(logs.flush());
        if let (Err(error), false) = (&outcome, failing) {
            say(format_args!("{error}; alerts are being lost"));
        }
        failing = outcome.is_err();
    }
}
