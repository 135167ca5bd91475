//! A steady stream of datagrams in one direction, which counts what arrives.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use crossbeam_channel::{Sender, bounded};

use super::{Host, wait_until};

const PACE: Duration = Duration::from_millis(2);

/// Sends until it is checked or dropped.
pub struct Trickle {
    receiver: Arc<Receiver>,
    running: Sender<()>,
    sender: JoinHandle<u64>,
}

struct Receiver {
    socket: UdpSocket,
    count: AtomicU64,
}

impl Receiver {
    fn arrived(&self) -> u64 {
        let fresh = std::iter::from_fn(|| self.socket.recv(&mut [0]).ok()).count() as u64;
        self.count.fetch_add(fresh, Relaxed) + fresh
    }
}

impl Trickle {
    pub fn start(from: &Host, to: &Host, address: SocketAddr, words: &'static [u8]) -> Result<Self> {
        let socket = to.enter(|| UdpSocket::bind(address))?;
        crate::load::widen(&socket)?;
        socket.set_nonblocking(true)?;
        let receiver = Arc::new(Receiver { socket, count: 0.into() });
        let (socket, reader) =
            (from.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)))?, receiver.clone());
        let (running, stopped) = bounded(0);
        let sender = thread::spawn(move || {
            let mut sent = 0;
            loop {
                sent += u64::from(socket.send_to(words, address).is_ok());
                reader.arrived();
                if !stopped.recv_timeout(PACE).is_err_and(|error| error.is_timeout()) {
                    return sent;
                }
            }
        });
        Ok(Self { receiver, running, sender })
    }

    pub fn arrived(&self) -> u64 {
        self.receiver.arrived()
    }

    /// Fails unless some were sent, and all of them arrive.
    pub fn lost_none(self) -> Result<u64> {
        self.lost_at_most(|| Ok(0))
    }

    /// The same, but for as many as `excused` gives once the last is sent.
    pub fn lost_at_most(self, excused: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let (sent, receiver) = self.stop();
        let least = sent.saturating_sub(excused()?);
        let all_arrive = least > 0 && wait_until(|| (least..=sent).contains(&receiver.arrived()));
        ensure!(all_arrive, "{} of {sent} datagrams arrived", receiver.arrived());
        Ok(sent)
    }

    /// Fails unless some were sent, and none has arrived.
    pub fn leaked_none(self) -> Result<()> {
        let (sent, receiver) = self.stop();
        let arrived = receiver.arrived();
        ensure!(sent > 0 && arrived == 0, "{arrived} of {sent} forbidden datagrams arrived");
        Ok(())
    }

    fn stop(self) -> (u64, Arc<Receiver>) {
        drop(self.running);
        (self.sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), self.receiver)
    }
}
