//! Hands items from any worker to any other without a lock, and wakes the receiver only if it sleeps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use nix::sys::eventfd::{EfdFlags, EventFd};
use rtrb::{Consumer, Producer, RingBuffer};

/// Room for what one worker is sent by all the others.
const INBOX: usize = 4096;
const LEAST_PER_SENDER: usize = 256;

/// Wakes one worker.
#[repr(align(64))]
pub struct Bell {
    asleep: AtomicBool,
    event: EventFd,
}

impl Bell {
    /// Call it after the work has been put where the worker looks.
    pub fn ring(&self) {
        fence(SeqCst);
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed) {
            // It fails only if the count is so high that the worker wakes anyway.
            let _ = self.event.write(1);
        }
    }
}

struct Peer<T> {
    outbox: Producer<T>,
    inbox: Consumer<T>,
    bell: Arc<Bell>,
    /// Sent since the last announcement. Putting them in the ring one by one would fight the receiver for its lines.
    pending: Vec<T>,
    /// How many the ring is known to take.
    room: usize,
}

/// One worker's end.
pub struct Exchange<T> {
    /// By worker. A worker can send to itself too.
    peers: Vec<Peer<T>>,
    bell: Arc<Bell>,
}

impl<T> Exchange<T> {
    pub fn between(workers: usize) -> io::Result<Vec<Self>> {
        let bell = |_| {
            let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            Ok(Arc::new(Bell { asleep: AtomicBool::new(false), event }))
        };
        let bells = (0..workers).map(bell).collect::<io::Result<Vec<_>>>()?;
        let capacity = (INBOX / workers).max(LEAST_PER_SENDER);
        let mut inboxes: Vec<Vec<_>> = (0..workers).map(|_| Vec::new()).collect();
        let mut connect = |receiver: usize| {
            let (outbox, inbox) = RingBuffer::new(capacity);
            inboxes[receiver].push(inbox);
            outbox
        };
        let outboxes: Vec<Vec<_>> = (0..workers).map(|_| (0..workers).map(&mut connect).collect()).collect();
        let end = |((outboxes, inboxes), own): ((Vec<_>, Vec<_>), &Arc<Bell>)| {
            let peers = outboxes.into_iter().zip(inboxes).zip(bells.iter().cloned());
            let peers = peers.map(|((outbox, inbox), bell)| Peer {
                outbox,
                inbox,
                bell,
                pending: Vec::new(),
                room: 0,
            });
            Self { peers: peers.collect(), bell: own.clone() }
        };
        Ok(outboxes.into_iter().zip(inboxes).zip(&bells).map(end).collect())
    }

    pub fn bell(&self) -> &Arc<Bell> {
        &self.bell
    }

    /// Gives the item back if there is no room.
    #[inline]
    pub fn send(&mut self, worker: usize, item: T) -> Result<(), T> {
        let peer = &mut self.peers[worker];
        if peer.pending.len() == peer.room {
            peer.room = peer.outbox.slots();
            if peer.pending.len() == peer.room {
                return Err(item);
            }
        }
        peer.pending.push(item);
        Ok(())
    }

    /// Delivers what was sent, and wakes its receivers.
    #[inline]
    pub fn announce(&mut self) {
        for peer in self.peers.iter_mut().filter(|peer| !peer.pending.is_empty()) {
            let chunk = peer.outbox.write_chunk_uninit(peer.pending.len()).expect("`send` saw to the room");
            peer.room -= chunk.fill_from_iter(peer.pending.drain(..));
            peer.bell.ring();
        }
    }

    pub fn senders(&self) -> usize {
        self.peers.len()
    }

    /// Appends at most `most` of the items that one worker sent.
    #[inline]
    pub fn receive(&mut self, sender: usize, most: usize, into: &mut Vec<T>) {
        let inbox = &mut self.peers[sender].inbox;
        into.extend(inbox.read_chunk(inbox.slots().min(most)).into_iter().flatten());
    }

    /// Calls `wait` unless something has come, here or where `is_idle` looks. `wait` is given a descriptor that
    /// the bell makes readable, and returns whether it was.
    pub fn sleep(&self, is_idle: impl FnOnce() -> bool, wait: impl FnOnce(BorrowedFd) -> bool) {
        self.bell.asleep.store(true, Relaxed);
        fence(SeqCst);
        if self.peers.iter().all(|peer| peer.inbox.is_empty()) && is_idle() && wait(self.bell.event.as_fd()) {
            // It fails only if the count is zero already.
            let _ = self.bell.event.read();
        }
        self.bell.asleep.store(false, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn nothing_is_lost_or_reordered_and_no_wake_up_is_missed() {
        const ITEMS: u32 = 50_000;
        let [mut sender, mut receiver] = Exchange::<u32>::between(2).unwrap().try_into().ok().unwrap();
        let sending = std::thread::spawn(move || {
            for item in 0..ITEMS {
                while sender.send(1, item).is_err() {
                    std::thread::yield_now();
                }
                sender.announce();
            }
        });
        let mut received = Vec::new();
        while received.len() < ITEMS as usize {
            receiver.sleep(
                || true,
                |bell| {
                    assert_eq!(poll(&mut [PollFd::new(bell, PollFlags::POLLIN)], 60_000u16), Ok(1));
                    true
                },
            );
            receiver.receive(0, 64, &mut received);
        }
        sending.join().unwrap();
        assert!(received.into_iter().eq(0..ITEMS));
    }
}
