//! One AF_XDP socket and its four rings.
//!
//! Invariant: the socket is bound to the UMEM of the pool that it names, and is only ever given that pool.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{MsgFlags, recv, send, setsockopt, sockopt};
use smallvec::SmallVec;
use xsk_rs::config::{BindFlags, Interface, LibxdpFlags, QueueSize, SocketConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, TxQueue, Umem};

use super::backlog::Backlog;
use super::lent::Lent;
use super::pool::{FOR_COPYING, Frame, Packet, Pool};
use crate::model::shared::prefetch_line;

pub(super) const TRANSMIT_SLOTS: u32 = 1024;
/// From Linux 6.17: how many frames one system call may send in copy mode, instead of 32.
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;

pub(super) struct Socket {
    pub device: usize,
    pub queue: u32,
    pub pool: usize,
    pub zero_copy: bool,
    /// Each packet in it keeps a place of the fill ring empty, so that no more can wait than the ring holds.
    pub backlog: Backlog<Packet>,
    pub strays: u64,
    /// Empty in copy mode.
    lent: Lent,
    receiver: RxQueue,
    transmitter: TxQueue,
    fill: FillQueue,
    completions: CompQueue,
    queued: Vec<FrameDesc>,
    /// Frames that were queued, and have not come back.
    outstanding: usize,
    /// The device refused the last frames for the moment.
    stalled: bool,
    /// How many frames the fill ring lacks.
    unfilled: usize,
    slots: Slots,
    /// The start of a packet whose other frames are still to be read.
    partial: Vec<u8>,
    scratch: Box<[FrameDesc; 256]>,
}

/// How many frames a socket's queues hold.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub fill: u32,
    receive: u32,
    backlog: u32,
}

impl Slots {
    /// Under zero-copy, every packet needs a frame, so some must remain that cannot be waiting for the worker.
    /// Without them a hung worker would stop the whole queue, and igb would deliver its last frames again.
    pub fn new(fill: u32, zero_copy: bool) -> Self {
        let [receive, backlog] = if zero_copy { [fill / 2, fill / 4] } else { [fill; 2] };
        Self { fill, receive, backlog }
    }
}

pub(super) fn ring_size(slots: u32) -> QueueSize {
    QueueSize::new(slots).expect("ring sizes are powers of two")
}

/// The system's error behind one of xsk-rs's.
pub(super) fn cause(error: impl Error) -> io::Error {
    let code = error.source().and_then(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
}

/// For the options that nix does not name.
pub(super) fn set_option(socket: &impl AsFd, level: i32, name: i32, value: u32) -> io::Result<()> {
    // SAFETY: the kernel reads the four bytes of `value`.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), 4)
    })?;
    Ok(())
}

impl Socket {
    pub(super) fn open(
        (device, name, queue): (usize, &str, u32),
        (pool, umem): (usize, &Umem),
        flags: BindFlags,
        slots: Slots,
    ) -> io::Result<Self> {
        let config = SocketConfig::builder()
            .rx_queue_size(ring_size(slots.receive))
            .tx_queue_size(ring_size(TRANSMIT_SLOTS))
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags | BindFlags::XDP_USE_NEED_WAKEUP)
            .build();
        // SAFETY: libxdp loads no program, which is what could go wrong with a shared UMEM.
        let made = unsafe { xsk_rs::Socket::new(config, umem, &Interface::new(CString::new(name)?), queue) };
        let (transmitter, receiver, rings) = made.map_err(cause)?;
        let (fill, completions) = rings.ok_or(Errno::EBUSY)?;
        let mut socket = Self {
            device,
            queue,
            pool,
            zero_copy: false,
            backlog: Backlog::new(),
            strays: 0,
            lent: Lent::default(),
            receiver,
            transmitter,
            fill,
            completions,
            queued: Vec::with_capacity(TRANSMIT_SLOTS as usize),
            outstanding: 0,
            stalled: false,
            unfilled: slots.fill as usize,
            slots,
            partial: Vec::new(),
            scratch: Box::new([FrameDesc::default(); 256]),
        };
        socket.zero_copy = socket.options()? & libc::XDP_OPTIONS_ZEROCOPY != 0;
        fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        socket.widen_transmit();
        Ok(socket)
    }

    fn options(&self) -> io::Result<u32> {
        let (mut flags, mut len) = (0u32, size_of::<u32>() as libc::socklen_t);
        let (fd, value) = (self.as_fd().as_raw_fd(), (&raw mut flags).cast());
        // SAFETY: the kernel writes at most `len` bytes, and `flags` has so many.
        Errno::result(unsafe { libc::getsockopt(fd, libc::SOL_XDP, libc::XDP_OPTIONS, value, &mut len) })?;
        Ok(flags)
    }

    /// Both only save system calls, so a kernel may refuse them.
    fn widen_transmit(&self) {
        let _ = setsockopt(self, sockopt::SndBufForce, &((TRANSMIT_SLOTS * FOR_COPYING.size) as usize));
        let _ = set_option(self, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, TRANSMIT_SLOTS);
    }

    /// Returns how many frames it took.
    #[inline]
    pub(super) fn receive<const N: usize>(&mut self, pool: &mut Pool, mut each: impl FnMut(Packet)) -> usize {
        // SAFETY: the ring hands over frames of the socket's UMEM, and overwrites the descriptors with them.
        let count = unsafe { self.receiver.consume(&mut self.scratch[..N]) };
        for &descriptor in &self.scratch[..count] {
            if self.zero_copy && !self.lent.remove(descriptor.addr()) {
                self.strays += 1;
                self.partial.clear();
                continue;
            }
            self.unfilled += 1;
            // SAFETY: the kernel has just given this frame up.
            let mut frame = unsafe { Frame::new(self.pool, descriptor) };
            if !descriptor.has_more_frames() && self.partial.is_empty() {
                each(Packet::Mapped(frame));
                continue;
            }
            if self.partial.is_empty() {
                self.partial.reserve(9 << 10);
            }
            self.partial.extend_from_slice(pool.bytes(&mut frame));
            pool.release(frame);
            if !descriptor.has_more_frames() {
                each(Packet::Owned(std::mem::take(&mut self.partial)));
            }
        }
        count
    }

    /// Moves what has arrived into the backlog.
    pub(super) fn sort_arrivals(&mut self, pools: &mut [Pool]) {
        const LOT: usize = 32;
        while self.receiver.nb_avail_exact() > 0 && self.backlog.len() < self.slots.backlog as usize {
            let mut packets = SmallVec::<Packet, LOT>::new();
            self.receive::<LOT>(&mut pools[self.pool], |packet| packets.push(packet));
            packets.iter_mut().for_each(|packet| prefetch_line(packet.bytes(pools)));
            for mut packet in packets {
                self.backlog.push(self.backlog.lane(packet.bytes(pools)), packet);
            }
        }
    }

    #[inline]
    pub(super) fn has_room(&self, frames: usize) -> bool {
        self.outstanding + frames <= TRANSMIT_SLOTS as usize
    }

    /// The frame must be of this socket's pool, and there must be room.
    #[inline]
    pub(super) fn queue(&mut self, frame: Frame) {
        self.queued.push(frame.into_descriptor());
        self.outstanding += 1;
    }

    pub(super) fn send(&mut self, pool: &mut Pool) {
        if self.outstanding == 0 {
            return;
        }
        // SAFETY: `queue` took these frames from their holders, and they are forgotten here once taken.
        if unsafe { self.transmitter.produce(&self.queued) } > 0 {
            self.queued.clear();
        }
        self.stalled = !self.kick();
        loop {
            // SAFETY: the ring gives back frames of the socket's UMEM, which the kernel has finished with.
            let count = unsafe {
                let count = self.completions.consume(&mut self.scratch[..]);
                pool.take_back(&self.scratch[..count]);
                count
            };
            self.outstanding -= count;
            if count < self.scratch.len() {
                return;
            }
        }
    }

    /// Has the kernel work through the transmit ring. Returns false if it stopped short.
    fn kick(&mut self) -> bool {
        let mut free = self.transmitter.nb_free_exact();
        while free < TRANSMIT_SLOTS {
            // What became of each frame shows in the rings.
            if self.transmitter.needs_wakeup() {
                let _ = send(self.as_fd().as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT);
            }
            let before = std::mem::replace(&mut free, self.transmitter.nb_free_exact());
            if free == before {
                return false;
            }
            if self.zero_copy {
                return free == TRANSMIT_SLOTS;
            }
        }
        true
    }

    /// How many frames the fill ring is due.
    fn wanted(&self) -> usize {
        self.unfilled.saturating_sub(self.backlog.len())
    }

    pub(super) fn refill(&mut self, pool: &mut Pool) {
        let wanted = self.wanted();
        if wanted == 0 {
            return;
        }
        self.unfilled -= pool.lend(wanted, |frames| {
            // SAFETY: the frames are of the socket's UMEM, and the pool forgets those that the ring takes.
            let taken = unsafe { self.fill.produce(frames) };
            if self.zero_copy {
                frames[..taken].iter().for_each(|frame| self.lent.add(frame.addr()));
            }
            taken
        });
        if self.zero_copy && self.fill.needs_wakeup() {
            // This call only wakes the driver, as the next sleep will too.
            let _ = recv(self.as_fd().as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
        }
    }

    /// How many frames the kernel has to receive into.
    pub(super) fn filled(&self) -> usize {
        self.slots.fill as usize - self.unfilled
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.stalled && self.outstanding > 0
    }

    pub(super) fn is_behind(&self) -> bool {
        self.wanted() > 0 || self.is_stalled()
    }

    pub(super) fn percent_full(&mut self) -> u32 {
        (100 * (self.receiver.nb_avail_exact() + self.backlog.len() as u32) / self.slots.receive).min(100)
    }

    pub(super) fn overruns(&self) -> u64 {
        self.receiver.fd().xdp_statistics().map_or(0, |counts| counts.rx_dropped() + counts.rx_ring_full())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the rings keep the descriptor open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw(self.receiver.fd().as_raw_fd()) }
    }
}
