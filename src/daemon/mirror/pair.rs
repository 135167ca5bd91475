//! Whether this node of a pair could take over.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The other node's flows have arrived once their number has grown by no more than a hundredth in this time.
const LULL: Duration = Duration::from_secs(2);
/// Their number may also grow because the traffic does.
const LONGEST_RESYNC: Duration = Duration::from_mins(1);

/// What keepalived's scripts tell the running firewall.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Notice {
    /// conntrackd has asked the other node for all its entries.
    Resyncing,
    /// This node has the virtual addresses now.
    Elected,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Readiness {
    /// Nobody has asked for the other node's flows yet.
    #[default]
    Unsynced,
    Resyncing,
    Ready,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Standing {
    pub state: Readiness,
    /// Flows that this node forwards and keeps entries for.
    pub carried: u64,
    /// Flows of the other node that are held ready.
    pub standing_by: u64,
    /// How often one of those found no place here.
    pub refused: u64,
    /// Some entry has arrived since this process started.
    pub has_heard: bool,
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { state, carried, standing_by, refused, .. } = self;
        write!(
            f,
            "Failover: {state}, carrying {carried} flows and standing by for {standing_by}; {refused} refused."
        )
    }
}

#[derive(Default)]
pub struct Pair(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    standing: Standing,
    resync: Option<Resync>,
    wishes_to_read: bool,
}

struct Resync {
    began: Instant,
    /// When the number of flows last grew, and to what.
    grew: (Instant, u64),
}

impl Pair {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn standing(&self) -> Standing {
        self.progress().standing
    }

    pub fn heed(&self, notice: Notice) -> Standing {
        let (mut progress, now) = (self.progress(), Instant::now());
        match (notice, progress.standing.state) {
            (Notice::Resyncing, Readiness::Unsynced) => {
                progress.standing.state = Readiness::Resyncing;
                progress.resync = Some(Resync { began: now, grew: (now, progress.standing.standing_by) });
            }
            (Notice::Resyncing, _) => {}
            // Flows that were refused for want of a virtual address have their place now.
            (Notice::Elected, _) => progress.wishes_to_read |= progress.standing.refused > 0,
        }
        progress.standing
    }

    /// After a reload, the entries may mean something else here.
    pub(in crate::daemon) fn read_again(&self) {
        self.progress().wishes_to_read = true;
    }

    pub(super) fn take_wish_to_read(&self) -> bool {
        std::mem::take(&mut self.progress().wishes_to_read)
    }

    pub(super) fn note_news(&self) {
        self.progress().standing.has_heard = true;
    }

    pub(super) fn declare_ready(&self) {
        self.progress().standing.state = Readiness::Ready;
    }

    pub(super) fn count_refusal(&self) {
        self.progress().standing.refused += 1;
    }

    pub(super) fn count(&self, carried: u64, standing_by: u64) {
        let Progress { standing, resync, .. } = &mut *self.progress();
        (standing.carried, standing.standing_by) = (carried, standing_by);
        let is_over = |Resync { began, grew }: &mut Resync| {
            if standing_by > grew.1 + grew.1 / 100 {
                *grew = (Instant::now(), standing_by);
            }
            grew.0.elapsed() >= LULL || began.elapsed() >= LONGEST_RESYNC
        };
        if resync.take_if(is_over).is_some() {
            standing.state = Readiness::Ready;
        }
    }
}
