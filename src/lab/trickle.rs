//! A steady stream of datagrams in one direction, which counts what arrives.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Host, wait_until};

const PACE: Duration = Duration::from_millis(2);

/// Sends until it is stopped or dropped.
pub struct Trickle {
    shared: Arc<Shared>,
    sender: JoinHandle<u64>,
}

#[derive(Default)]
struct Shared {
    stopped: AtomicBool,
    arrived: AtomicU64,
}

impl Trickle {
    pub fn start(from: &Host, to: &Host, address: SocketAddr, words: &'static [u8]) -> Result<Self> {
        let receiver = to.enter(|| UdpSocket::bind(address))?;
        let sender = from.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)))?;
        crate::load::widen(&receiver)?;
        receiver.set_nonblocking(true)?;
        let shared = Arc::new(Shared::default());
        let (sending, receiving) = (Arc::downgrade(&shared), Arc::downgrade(&shared));
        let sender = thread::spawn(move || {
            let mut sent = 0;
            while sending.upgrade().is_some_and(|shared| !shared.stopped.load(Relaxed)) {
                sent += u64::from(sender.send_to(words, address).is_ok());
                thread::sleep(PACE);
            }
            sent
        });
        thread::spawn(move || {
            while let Some(shared) = receiving.upgrade() {
                let waiting = std::iter::from_fn(|| receiver.recv(&mut [0]).ok());
                shared.arrived.fetch_add(waiting.count() as u64, Relaxed);
                thread::sleep(5 * PACE);
            }
        });
        Ok(Self { shared, sender })
    }

    pub fn arrived(&self) -> u64 {
        self.shared.arrived.load(Relaxed)
    }

    /// Fails unless some were sent, and all of them arrive.
    pub fn lost_none(self) -> Result<u64> {
        let (sent, shared) = self.stop();
        let arrived = || shared.arrived.load(Relaxed);
        ensure!(sent > 0 && wait_until(|| arrived() == sent), "{} of {sent} datagrams arrived", arrived());
        Ok(sent)
    }

    /// Fails unless some were sent, and none has arrived.
    pub fn leaked_none(self) -> Result<()> {
        let (sent, shared) = self.stop();
        thread::sleep(50 * PACE);
        let arrived = shared.arrived.load(Relaxed);
        ensure!(sent > 0 && arrived == 0, "{arrived} of {sent} forbidden datagrams arrived");
        Ok(())
    }

    fn stop(self) -> (u64, Arc<Shared>) {
        self.shared.stopped.store(true, Relaxed);
        (self.sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), self.shared)
    }
}
