//! Makes the UMEMs and binds a socket to every queue.

use std::io;
use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use xsk_rs::Umem;
use xsk_rs::config::{BindFlags, FrameSize, UmemConfig};

use super::Rings;
use super::merge::Merger;
use super::pool::{FOR_COPYING, FOR_ZERO_COPY, LOT, Pool};
use super::socket::{Slots, Socket, TRANSMIT_SLOTS, cause, ring_size};

/// The kernel frees the queues of a process that has ended only a little later.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
/// Ethernet and two tags.
const LINK_HEADERS: usize = 22;

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub queues: u32,
    pub mtu: u32,
    /// The driver says that it has zero-copy.
    pub offers_zero_copy: bool,
}

impl Device {
    /// Whether zero-copy sockets that were bound for it would drop packets of this size.
    pub fn outgrows_frames_at(&self, mtu: u32) -> bool {
        fits_one_frame(self.mtu) && !fits_one_frame(mtu)
    }
}

fn fits_one_frame(mtu: u32) -> bool {
    mtu as usize + LINK_HEADERS <= FOR_ZERO_COPY.capacity
}

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot set aside {mebibytes} MiB for frames: {cause}; raise the memory lock limit (ulimit -l)")]
    Memory { mebibytes: u64, cause: io::Error },
    #[error("queue {queue} of {name} already has an AF_XDP socket; stop the program that holds it")]
    Busy { name: String, queue: u32 },
    #[error("cannot bind an AF_XDP socket to queue {queue} of {name}: {cause}")]
    Refused { device: usize, name: String, queue: u32, cause: io::Error },
}

pub struct Bound {
    /// One for each worker.
    pub rings: Vec<Rings>,
    /// For each device, whether the kernel confirms zero-copy on all its queues.
    pub zero_copy: Vec<bool>,
}

/// Only a UMEM's first socket passes its flags to the kernel, so each kind needs a UMEM of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    ZeroCopy,
    ZeroCopyChained,
    Copy,
}

impl Kind {
    fn best_for(device: &Device) -> Self {
        match (device.offers_zero_copy, fits_one_frame(device.mtu)) {
            (true, true) => Self::ZeroCopy,
            (true, false) => Self::ZeroCopyChained,
            (false, _) => Self::Copy,
        }
    }

    fn flags(self) -> BindFlags {
        match self {
            Self::ZeroCopy => BindFlags::XDP_ZEROCOPY,
            Self::ZeroCopyChained => BindFlags::XDP_ZEROCOPY | BindFlags::XDP_USE_SG,
            Self::Copy => BindFlags::XDP_COPY | BindFlags::XDP_USE_SG,
        }
    }
}

/// Gives queue `q` of each device to worker `q % workers`.
pub fn bind(devices: &[Device], workers: usize) -> Result<Bound, BindError> {
    let mut kinds: Vec<_> = devices.iter().map(Kind::best_for).collect();
    let deadline = Instant::now() + BUSY_PATIENCE;
    loop {
        match attempt(devices, &kinds, workers) {
            Err(BindError::Refused { device, .. }) if kinds[device] != Kind::Copy => {
                kinds[device] = Kind::Copy
            }
            Err(BindError::Busy { .. }) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(10))
            }
            Err(error) => return Err(error),
            Ok(mut bound) => {
                // It only saves time, so a kernel may refuse it.
                let merger = Merger::open().ok();
                bound.rings.iter_mut().for_each(|rings| rings.merger.clone_from(&merger));
                return Ok(bound);
            }
        }
    }
}

fn attempt(devices: &[Device], kinds: &[Kind], workers: usize) -> Result<Bound, BindError> {
    let empty = |_| Rings {
        pools: Vec::new(),
        sockets: Vec::new(),
        outlets: vec![None; devices.len()],
        merger: None,
    };
    let mut bound = Bound { rings: (0..workers).map(empty).collect(), zero_copy: vec![true; devices.len()] };
    let fill_slots = if devices.iter().map(|device| device.queues).sum::<u32>() <= 16 { 2048 } else { 1024 };
    let mut distinct = kinds.to_vec();
    distinct.sort();
    distinct.dedup();
    for (pool, &kind) in distinct.iter().enumerate() {
        let members = || devices.iter().enumerate().filter(|&(index, _)| kinds[index] == kind);
        let sockets: u32 = members().map(|(_, device)| device.queues).sum();
        let slots = Slots::new(fill_slots, kind != Kind::Copy);
        let frames = sockets * (slots.fill + TRANSMIT_SLOTS / 2) + (workers * 4 * LOT) as u32;
        let geometry = if kind == Kind::Copy { FOR_COPYING } else { FOR_ZERO_COPY };
        let (umem, frames) = make_umem(frames, geometry.size, slots.fill)?;
        for (rings, share) in
            bound.rings.iter_mut().zip(Pool::share_out(pool, &umem, frames, geometry.capacity, workers))
        {
            rings.pools.push(share);
        }
        for (device, Device { name, queues, .. }) in members() {
            for queue in 0..*queues {
                let opened = Socket::open((device, name, queue), (pool, &umem), kind.flags(), slots);
                let socket = opened.map_err(|cause| match cause.kind() {
                    io::ErrorKind::ResourceBusy => BindError::Busy { name: name.clone(), queue },
                    _ => BindError::Refused { device, name: name.clone(), queue, cause },
                })?;
                bound.zero_copy[device] &= socket.zero_copy;
                let rings = &mut bound.rings[queue as usize % workers];
                rings.outlets[device].get_or_insert(rings.sockets.len());
                rings.sockets.push(socket);
            }
        }
    }
    bound.rings.iter_mut().for_each(Rings::flush);
    Ok(bound)
}

fn make_umem(frames: u32, size: u32, fill_slots: u32) -> Result<(Umem, Vec<xsk_rs::FrameDesc>), BindError> {
    let config = UmemConfig::builder()
        .frame_size(FrameSize::new(size).expect("the kernel allows both sizes"))
        .fill_queue_size(ring_size(fill_slots))
        .comp_queue_size(ring_size(TRANSMIT_SLOTS))
        .build()
        .expect("the headroom is XDP's own");
    // A whole number of huge pages, which are used if the machine has reserved any.
    let frames = NonZeroU32::new(frames.next_multiple_of(1024)).expect("there is at least one worker");
    Umem::new(config, frames, true).or_else(|_| Umem::new(config, frames, false)).map_err(|error| {
        BindError::Memory {
            mebibytes: (u64::from(frames.get()) * u64::from(size)) >> 20,
            cause: cause(error),
        }
    })
}
