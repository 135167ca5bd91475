//! The process's end of bpf/tap.h.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, RingBuffer, RingBufferBuilder, libbpf_sys as sys};

use super::link::{Hook, Link};
use super::programs::Programs;
use crate::model::layout::{FrameCopy, Tap};
use crate::model::shared::Region;

/// A quarter of a second of a 1 Gbit/s stream, as it arrives and as it leaves.
const RING_BYTES: u32 = 64 << 20;
const ONLY_KEY: [u8; 4] = [0; 4];

pub struct Tapping {
    tap: Region<Tap>,
    copies: MapHandle,
    mirror_ingress: OwnedFd,
}

/// The programs and the workers make copies until it is dropped.
pub struct CopyRing<'a> {
    tapping: &'a Tapping,
    reader: RingBuffer<'a>,
}

impl Programs {
    pub fn tapping(&self) -> Result<Tapping> {
        Ok(Tapping {
            tap: Region::map(self.map(".data.tap")?.as_fd(), 1)?,
            copies: self.map("copies")?,
            mirror_ingress: self.program("mirror_ingress").as_fd().try_clone_to_owned()?,
        })
    }
}

impl Tapping {
    #[inline]
    pub fn tap(&self) -> &Tap {
        &self.tap[0]
    }

    /// Has the programs make copies, which [`CopyRing::read`] passes to `each`.
    pub fn open<'a>(&'a self, mut each: impl FnMut(FrameCopy, &[u8]) + 'a) -> Result<CopyRing<'a>> {
        let options =
            sys::bpf_map_create_opts { sz: size_of::<sys::bpf_map_create_opts>() as _, ..Default::default() };
        let ring = MapHandle::create(MapType::RingBuf, Some("copy_ring"), 0, 0, RING_BYTES, &options)?;
        let mut builder = RingBufferBuilder::new();
        builder.add(&ring, move |record| {
            let (copy, bytes) = record.split_at(size_of::<FrameCopy>());
            each(bytemuck::pod_read_unaligned(copy), bytes);
            0
        })?;
        let reader = builder.build()?;
        self.copies.update(&ONLY_KEY, &ring.as_fd().as_raw_fd().to_ne_bytes(), MapFlags::ANY)?;
        self.tap().listening.set(1);
        Ok(CopyRing { tapping: self, reader })
    }

    /// Keeps all that arrives on a device from the host's stack, until the result is dropped.
    pub fn seal(&self, ifindex: u32) -> io::Result<Link> {
        Link::attach(self.mirror_ingress.as_fd(), ifindex, Hook::Ingress)
    }
}

impl CopyRing<'_> {
    /// Returns whether more may be waiting.
    pub fn read(&self, most: usize) -> bool {
        self.reader.consume_raw_n(most) == most as i32
    }
}

impl Drop for CopyRing<'_> {
    fn drop(&mut self) {
        self.tapping.tap().listening.set(0);
        // Should this fail, the next ring replaces it.
        let _ = self.tapping.copies.delete(&ONLY_KEY);
    }
}
