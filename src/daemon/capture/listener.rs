//! The two ends of one listener's queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, unbounded};
use pcap::{BpfProgram, Linktype};

use super::{Direction, Hub, Totals, Wish};
use crate::model::Timestamp;
use crate::offload::{Maps, monotonic};
use crate::output::pcapng::Captured;

/// How far a listener may fall behind.
const QUEUE_BYTES: usize = 64 << 20;

/// What both ends see.
pub struct Shared {
    /// The name and the number of each port that is listened to.
    pub ports: Vec<(String, u8)>,
    /// For each of those.
    pub lost: Vec<AtomicU64>,
    /// The copies ended while it still wanted some.
    pub is_cut_short: AtomicBool,
    pub maps: Arc<Maps>,
    totals: Arc<Totals>,
    queued_bytes: AtomicUsize,
    /// The time of the last frame that is wanted.
    until: AtomicU64,
}

/// The collector's end.
pub struct Listener {
    shared: Arc<Shared>,
    queue: Sender<Lot>,
    /// Whether it wants what arrives, and what leaves.
    directions: [bool; 2],
    filter: Option<BpfProgram>,
    still_wanted: u64,
    since: Timestamp,
    /// What the rings had lost for each port when they were last asked.
    lost_in_rings: Vec<u64>,
}

/// Frames, each with its port's position in [`Shared::ports`].
pub type Lot = Vec<(usize, Arc<Captured>)>;

/// The reader's end. The copies stop when it is dropped.
pub struct Listening {
    pub shared: Arc<Shared>,
    queue: Receiver<Lot>,
}

fn weight(frame: &Captured) -> usize {
    size_of::<Captured>() + frame.bytes.len()
}

fn compile(filter: &str) -> Result<BpfProgram> {
    pcap::Capture::dead(Linktype::ETHERNET)?.compile(filter, true).map_err(|error| match error {
        pcap::Error::PcapError(cause) => anyhow!("the filter {filter:?} is wrong: {cause}"),
        other => other.into(),
    })
}

impl Listener {
    pub(super) fn new(wish: &Wish, hub: &Hub) -> Result<(Self, Listening)> {
        let held: Vec<_> = hub.ports.iter().map(|(name, _)| name.as_str()).collect();
        for name in &wish.ports {
            held.iter()
                .find(|held| *held == name)
                .with_context(|| format!("it does not hold {name}; its ports are {}", held.join(", ")))?;
        }
        let ports = held.into_iter().map(String::from).zip(0..);
        let ports: Vec<_> =
            ports.filter(|(name, _)| wish.ports.is_empty() || wish.ports.contains(name)).collect();
        let shared = Arc::new(Shared {
            lost: ports.iter().map(|_| AtomicU64::default()).collect(),
            ports,
            is_cut_short: false.into(),
            maps: hub.maps.clone(),
            totals: hub.totals.clone(),
            queued_bytes: AtomicUsize::default(),
            until: u64::MAX.into(),
        });
        let (sender, queue) = unbounded();
        let listener = Self {
            shared: shared.clone(),
            queue: sender,
            directions: [wish.direction != Direction::Out, wish.direction != Direction::In],
            filter: Some(wish.filter.trim()).filter(|text| !text.is_empty()).map(compile).transpose()?,
            still_wanted: wish.count.unwrap_or(u64::MAX),
            since: Timestamp(0),
            lost_in_rings: Vec::new(),
        };
        Ok((listener, Listening { shared, queue }))
    }

    pub(super) fn begin(&mut self, hub: &Hub) {
        (self.since, self.lost_in_rings) = (Timestamp(monotonic()), self.ask_rings(hub));
    }

    pub(super) fn cut_short(self) {
        self.shared.is_cut_short.store(true, Relaxed);
    }

    fn ask_rings(&self, hub: &Hub) -> Vec<u64> {
        let of_port = |(_, port): &(String, u8)| {
            let counts = hub.tapping.tap().lost[usize::from(*port)].iter().zip(self.directions);
            counts.filter(|(_, wanted)| *wanted).map(|(lost, _)| lost.get()).sum()
        };
        self.shared.ports.iter().map(of_port).collect()
    }

    /// Queues those that it wants. No frame up to `horizon` is still to come. Returns whether it wants more.
    pub(super) fn take(&mut self, frames: &[Arc<Captured>], horizon: Timestamp, hub: &Hub) -> bool {
        let (shared, until) = (&self.shared, Timestamp(self.shared.until.load(Relaxed)));
        let matching = frames.iter().filter_map(|frame| {
            let position = shared.ports.iter().position(|(_, port)| *port == frame.port)?;
            let is_wanted = (self.since..=until).contains(&frame.time)
                && self.directions[usize::from(frame.outbound)]
                && self.filter.as_ref().is_none_or(|filter| filter.filter(&frame.bytes));
            is_wanted.then_some((position, frame))
        });
        let (mut lot, queued, mut added) = (Lot::new(), shared.queued_bytes.load(Relaxed), 0);
        for (position, frame) in matching {
            if self.still_wanted == 0 {
                break;
            } else if queued + added + weight(frame) > QUEUE_BYTES {
                shared.lose(position, 1);
            } else {
                (added, self.still_wanted) = (added + weight(frame), self.still_wanted - 1);
                lot.push((position, frame.clone()));
            }
        }
        shared.queued_bytes.fetch_add(added, Relaxed);
        shared.totals.copied.fetch_add(lot.len() as u64, Relaxed);
        let lost = self.ask_rings(hub);
        for (position, (now, before)) in lost.iter().zip(&self.lost_in_rings).enumerate() {
            shared.lose(position, now - before);
        }
        self.lost_in_rings = lost;
        (lot.is_empty() || self.queue.send(lot).is_ok()) && self.still_wanted > 0 && horizon < until
    }
}

impl Shared {
    /// Wants no later frames. Those up to now still come.
    pub fn finish(&self) {
        self.until.fetch_min(monotonic(), Relaxed);
    }

    pub fn lose(&self, position: usize, frames: u64) {
        self.lost[position].fetch_add(frames, Relaxed);
        self.totals.lost.fetch_add(frames, Relaxed);
    }
}

impl Listening {
    /// Waits for frames. Nothing once the capture is over.
    pub fn next_lot(&self) -> Option<Lot> {
        let lot = self.queue.recv().ok()?;
        self.shared.queued_bytes.fetch_sub(lot.iter().map(|(_, frame)| weight(frame)).sum(), Relaxed);
        Some(lot)
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.shared.finish();
    }
}
