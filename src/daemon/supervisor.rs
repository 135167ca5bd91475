//! What systemd is told, if it started this process. A message that fails shows there as a timeout.

use std::time::{Duration, Instant};

use sd_notify::{NotifyState, notify, watchdog_enabled};

pub fn is_present() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

pub struct Supervisor {
    watchdog: Option<Duration>,
    reassured: Instant,
}

impl Supervisor {
    pub fn told_ready() -> Self {
        let _ = notify(&[NotifyState::Ready]);
        Self { watchdog: watchdog_enabled(), reassured: Instant::now() }
    }

    /// A port without carrier is no reason for a restart, so only the workers count.
    pub fn reassure(&mut self, workers_are_alive: bool) {
        if workers_are_alive && self.watchdog.is_some_and(|limit| self.reassured.elapsed() > limit / 4) {
            let _ = notify(&[NotifyState::Watchdog]);
            self.reassured = Instant::now();
        }
    }
}
