//! AF_XDP sockets, the memory that their frames lie in, and the hand-over between workers.

mod backlog;
mod bind;
mod exchange;
mod lent;
mod merge;
mod pool;
mod socket;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use smallvec::SmallVec;

pub use bind::{BindError, Bound, Device, bind};
pub use exchange::{Bell, Exchange};
use merge::Merger;
pub use pool::Packet;
use pool::Pool;
use socket::Socket;

use crate::model::Timestamp;
use crate::wire::segments::Joined;

/// How soon a worker looks again at a socket that lacks frames, or has some that the device would not take.
const RETRY: Duration = Duration::from_millis(2);

/// One worker's sockets.
pub struct Rings {
    pools: Vec<Pool>,
    sockets: Vec<Socket>,
    /// For each device, the socket that transmits on it, if this worker has one there.
    outlets: Vec<Option<usize>>,
    merger: Option<Merger>,
}

/// The device or its ring takes no more, or there is no frame to copy into.
#[derive(Debug)]
pub struct Full;

impl Rings {
    pub fn socket_count(&self) -> usize {
        self.sockets.len()
    }

    /// Each socket, with its device and queue.
    pub fn sockets(&self) -> impl Iterator<Item = (usize, u32, BorrowedFd<'_>)> {
        self.sockets.iter().map(|socket| (socket.device, socket.queue, socket.as_fd()))
    }

    /// Passes on at most `N` packets, each with the device that it came from.
    #[inline]
    pub fn receive<const N: usize>(&mut self, socket: usize, mut each: impl FnMut(usize, Packet)) {
        let socket = &mut self.sockets[socket];
        let device = socket.device;
        socket.receive::<N>(&mut self.pools[socket.pool], |packet| each(device, packet));
    }

    /// The same, but while a queue stands, flows that have nothing in it go first.
    #[inline]
    pub fn receive_fairly<const N: usize>(
        &mut self,
        socket: usize,
        now: Timestamp,
        mut each: impl FnMut(usize, Packet),
    ) {
        let socket = &mut self.sockets[socket];
        let device = socket.device;
        let is_full = if socket.backlog.is_standing(now) {
            socket.sort_arrivals(&mut self.pools);
            socket.backlog.take_batch(N, |packet| {
                let size = packet.size();
                each(device, packet);
                size
            });
            socket.backlog.len() > 0
        } else {
            socket.receive::<N>(&mut self.pools[socket.pool], |packet| each(device, packet)) == N
        };
        socket.backlog.note_batch(is_full, now);
    }

    #[inline]
    pub fn bytes<'a>(&'a self, packet: &'a mut Packet) -> &'a mut [u8] {
        packet.bytes(&self.pools)
    }

    #[inline]
    pub fn peek<'a>(&'a self, packet: &'a Packet) -> &'a [u8] {
        packet.peek(&self.pools)
    }

    /// Puts `new` in place of the packet's bytes in `old`.
    pub fn splice(&mut self, packet: &mut Packet, old: Range<usize>, new: &[u8]) {
        packet.splice(&mut self.pools, old, new);
    }

    #[inline]
    pub fn release(&mut self, packet: Packet) {
        packet.release(&mut self.pools);
    }

    #[inline]
    pub fn reaches(&self, device: usize) -> bool {
        self.outlets[device].is_some()
    }

    /// Queues the packet, with `trailer` after it, until the next [`Self::flush`].
    #[inline]
    pub fn transmit(&mut self, device: usize, mut packet: Packet, trailer: &[u8]) -> Result<(), Full> {
        let socket = &mut self.sockets[self.outlets[device].expect("the caller asked `reaches`")];
        if socket.has_room(1) {
            match packet.extend_in_place(&self.pools[socket.pool], trailer) {
                Ok(frame) => {
                    socket.queue(frame);
                    return Ok(());
                }
                Err(unchanged) => packet = unchanged,
            }
        }
        let copied = packet.copy(&mut self.pools, socket.pool, trailer, |frames| socket.has_room(frames));
        packet.release(&mut self.pools);
        copied.ok_or(Full).map(|frames| frames.into_iter().for_each(|frame| socket.queue(frame)))
    }

    /// Under zero-copy, a merged packet could overtake frames that the device has yet to read.
    pub fn can_merge_for(&self, device: usize) -> bool {
        self.merger.is_some() && self.outlets[device].is_some_and(|socket| !self.sockets[socket].zero_copy)
    }

    /// Sends what is queued for a device, and then copies of the packets that were joined, as one. `packets` start
    /// with those. After an error, none of them has left.
    pub fn transmit_merged<'a>(
        &mut self,
        (device, ifindex): (usize, u32),
        joined: &Joined,
        packets: impl Iterator<Item = &'a Packet>,
    ) -> Result<(), Full> {
        let socket = &mut self.sockets[self.outlets[device].expect("the caller asked `reaches`")];
        let merger = self.merger.as_ref().ok_or(Full)?;
        socket.send(&mut self.pools[socket.pool]);
        if socket.is_stalled() {
            return Err(Full);
        }
        merger.send(ifindex, joined, packets.map(|packet| packet.peek(&self.pools))).map_err(|_| Full)
    }

    /// Sends what was queued, and gives the devices new frames to receive into.
    pub fn flush(&mut self) {
        for socket in &mut self.sockets {
            socket.send(&mut self.pools[socket.pool]);
        }
        for socket in &mut self.sockets {
            socket.refill(&mut self.pools[socket.pool]);
        }
        self.pools.iter_mut().for_each(Pool::share_surplus);
    }

    /// Sleeps until a packet arrives or `other` can be read, and returns whether it can.
    pub fn wait(&self, other: BorrowedFd, longest: Duration) -> bool {
        // No descriptor shows what waits in a backlog.
        if self.sockets.iter().any(|socket| socket.backlog.len() > 0) {
            return false;
        }
        let timeout = if self.sockets.iter().any(Socket::is_behind) { longest.min(RETRY) } else { longest };
        let sockets = self.sockets.iter().map(Socket::as_fd);
        let mut watched: SmallVec<PollFd, 16> =
            std::iter::once(other).chain(sockets).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interrupted wait is only a short one.
        let _ = ppoll(&mut watched, Some(timeout.into()), None);
        watched[0].any().unwrap_or(true)
    }

    /// Of the receive ring in which the most is waiting.
    pub fn percent_full(&mut self) -> u32 {
        self.sockets.iter_mut().map(Socket::percent_full).max().unwrap_or(0)
    }

    /// Summed over all workers, the frames that are neither free nor waiting for a packet.
    pub fn frames_in_use(&self) -> isize {
        self.pools.iter().map(Pool::lent).sum::<isize>()
            - self.sockets.iter().map(Socket::filled).sum::<usize>() as isize
    }

    /// Packets that XDP steered to these sockets, and the kernel dropped for want of room.
    pub fn overruns(&self) -> u64 {
        self.sockets.iter().map(Socket::overruns).sum()
    }

    /// Frames that a driver delivered without having been given them.
    pub fn strays(&self) -> u64 {
        self.sockets.iter().map(|socket| socket.strays).sum()
    }
}
