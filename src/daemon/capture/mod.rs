//! Copies of frames, from the programs and the workers to whoever listens.
//!
//! One thread collects them, puts them in order of time and queues them for each listener. A full queue or ring
//! loses the copy, and nothing ever waits for room.

mod collector;
mod copier;
mod listener;
mod mirror;
mod session;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Sender, bounded, unbounded};
use serde::{Deserialize, Serialize};

pub(super) use copier::Copier;
use listener::{Listener, Listening};
use mirror::Mirror;
pub(super) use mirror::delete as delete_mirror;
pub(super) use session::serve;
pub use session::{Session, Summary};

use super::ports::Port;
use crate::offload::{Maps, Tapping};

/// Which copies a listener wants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wish {
    /// None means all.
    pub ports: Vec<String>,
    pub direction: Direction,
    /// In the language of pcap-filter(7).
    pub filter: String,
    pub snap_len: Option<u32>,
    pub count: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    In,
    Out,
    #[default]
    Inout,
}

/// Over all listeners since the start.
#[derive(Default)]
pub(super) struct Totals {
    pub copied: AtomicU64,
    pub lost: AtomicU64,
}

enum Order {
    /// The answer comes once copies are being made.
    Add(Listener, Sender<Result<()>>),
    Stop,
}

pub(super) struct Hub {
    tapping: Tapping,
    maps: Arc<Maps>,
    /// The name and the index of each.
    ports: Vec<(String, u32)>,
    orders: Sender<Order>,
    /// The collector's ends of the workers' rings.
    rings: Mutex<Vec<rtrb::Consumer<u8>>>,
    mirror: Mutex<Option<Mirror>>,
    pub totals: Arc<Totals>,
}

/// Ends every capture and removes the mirror when it is dropped.
pub(super) struct Collector(Arc<Hub>, Option<JoinHandle<()>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hub {
    pub fn start(tapping: Tapping, ports: &[Port], maps: Arc<Maps>) -> Result<(Arc<Self>, Collector)> {
        let (orders, waiting) = unbounded();
        let hub = Arc::new(Self {
            tapping,
            maps,
            ports: ports.iter().map(|port| (port.link.name.clone(), port.link.ifindex)).collect(),
            orders,
            rings: Mutex::default(),
            mirror: Mutex::default(),
            totals: Arc::default(),
        });
        let shared = hub.clone();
        let thread =
            thread::Builder::new().name("capture".into()).spawn(move || collector::run(&shared, &waiting))?;
        Ok((hub.clone(), Collector(hub, Some(thread))))
    }

    pub(super) fn listen(&self, wish: &Wish) -> Result<Listening> {
        let (listener, listening) = Listener::new(wish, self)?;
        let (answer, answered) = bounded(1);
        let stopping = || anyhow!("it is stopping");
        self.orders.send(Order::Add(listener, answer)).map_err(|_| stopping())?;
        answered.recv().map_err(|_| stopping())?.map(|()| listening)
    }

    pub fn set_mirror(&self, wanted: bool) -> Result<()> {
        let mut mirror = lock(&self.mirror);
        if wanted && mirror.is_none() {
            *mirror = Some(Mirror::start(self).context("cannot set up the mirror")?);
        } else if !wanted {
            *mirror = None;
            // A process that was killed may have left some.
            self.ports.iter().try_for_each(|&(_, ifindex)| delete_mirror(ifindex))?;
        }
        Ok(())
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        *lock(&self.0.mirror) = None;
        // It has ended already if it panicked, which printed its own message.
        let _ = self.0.orders.send(Order::Stop);
        let _ = self.1.take().map(JoinHandle::join);
    }
}
