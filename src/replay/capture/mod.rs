//! Reads pcap and pcapng files through one small buffer.

mod link;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

pub use link::Link;

use crate::model::{Timestamp, printable};

/// Small enough to stay in the second-level cache.
const BUFFER_LEN: usize = 128 << 10;
/// The largest packet or pcapng block.
const MAX_RECORD: usize = 16 << 20;

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", printable(&path.to_string_lossy()))]
pub struct CaptureError {
    pub path: PathBuf,
    pub cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the file is empty")]
    Empty,
    #[error("the file is compressed; unpack it first")]
    Compressed,
    #[error("not a pcap or pcapng file")]
    Foreign,
    #[error("link type {0} is not supported; Ethernet, raw IP, loopback, Linux cooked, PPP and HDLC are")]
    Link(u32),
    /// Every packet before it was read in full.
    #[error("the file is cut short after packet {0}")]
    Truncated(u64),
    #[error("the file is damaged after packet {0}: {1}")]
    Damaged(u64, &'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub time: Timestamp,
    pub link: Link,
    /// What was captured, which may be less than was sent.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
struct Interface {
    link: u32,
    ticks_per_second: u64,
    offset_seconds: i64,
}

impl Interface {
    fn time(&self, ticks: u64) -> Timestamp {
        let nanos = i128::from(ticks) * 1_000_000_000 / i128::from(self.ticks_per_second);
        Timestamp((nanos + i128::from(self.offset_seconds) * 1_000_000_000).clamp(0, u64::MAX.into()) as u64)
    }
}

#[derive(Clone, Copy, Debug)]
enum Format {
    Pcap { link: Link, nanos_per_tick: u64, header_len: usize },
    Pcapng,
}

/// A record whose bytes are a range of the buffer.
type Located = (Timestamp, Link, Range<usize>);

#[derive(Debug)]
pub struct Capture {
    path: PathBuf,
    file: File,
    is_pipe: bool,
    buffer: Vec<u8>,
    unread: Range<usize>,
    big_endian: bool,
    format: Format,
    interfaces: Vec<Interface>,
    packets: u64,
    bytes_read: u64,
    latest: Timestamp,
}

impl Capture {
    /// The file may be a pipe.
    pub fn open(path: &Path) -> Result<Self, CaptureError> {
        let failed = |cause| CaptureError { path: path.into(), cause };
        let file = File::open(path).map_err(|error| failed(error.into()))?;
        let mut capture = Self {
            path: path.into(),
            is_pipe: !file.metadata().is_ok_and(|file| file.is_file()),
            file,
            buffer: vec![0; BUFFER_LEN],
            unread: 0..0,
            big_endian: false,
            format: Format::Pcapng,
            interfaces: Vec::new(),
            packets: 0,
            bytes_read: 0,
            latest: Timestamp::default(),
        };
        capture.read_file_header().map_err(failed)?;
        Ok(capture)
    }

    /// Another reader from the start, unless it is a pipe.
    pub fn open_again(&self) -> Option<Result<Self, CaptureError>> {
        (!self.is_pipe).then(|| Self::open(&self.path))
    }

    /// Whether the next record may be long in coming.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.is_pipe && self.unread.is_empty()
    }

    /// `None` at the end of the file.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, CaptureError> {
        let located = match self.format {
            Format::Pcap { link, nanos_per_tick, header_len } => {
                self.next_pcap(link, nanos_per_tick, header_len)
            }
            Format::Pcapng => self.next_pcapng(),
        };
        let located = located.map_err(|cause| CaptureError { path: self.path.clone(), cause })?;
        let Some((time, link, range)) = located else { return Ok(None) };
        self.packets += 1;
        self.latest = time;
        Ok(Some(Record { time, link, bytes: &self.buffer[range] }))
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    fn read_file_header(&mut self) -> Result<(), Cause> {
        if !self.fill(4)? {
            return Err(if self.unread.is_empty() { Cause::Empty } else { Cause::Foreign });
        }
        self.big_endian = self.buffer[0] == 0xa1;
        let (nanos_per_tick, header_len) = match self.word(0) {
            SECTION => return Ok(()),
            0xa1b2_c3d4 => (1000, 16),
            0xa1b2_3c4d => (1, 16),
            0xa1b2_cd34 => (1000, 24),
            0xfd2f_b528 | 0x587a_37fd | 0x0403_4b50 => return Err(Cause::Compressed),
            magic if magic & 0xffff == 0x8b1f => return Err(Cause::Compressed),
            _ => return Err(Cause::Foreign),
        };
        let header = self.take(24)?;
        let link = Link::from_type(self.word(header.start + 20) & 0xffff)?;
        self.format = Format::Pcap { link, nanos_per_tick, header_len };
        Ok(())
    }

    #[inline]
    fn next_pcap(&mut self, link: Link, tick: u64, header_len: usize) -> Result<Option<Located>, Cause> {
        if !self.fill(1)? {
            return Ok(None);
        }
        let at = self.take(header_len)?.start;
        let time = u64::from(self.word(at)) * 1_000_000_000 + u64::from(self.word(at + 4)) * tick;
        Ok(Some((Timestamp(time), link, self.take(self.word(at + 8) as usize)?)))
    }

    fn next_pcapng(&mut self) -> Result<Option<Located>, Cause> {
        while self.fill(1)? {
            if !self.fill(12)? {
                return Err(Cause::Truncated(self.packets));
            }
            let at = self.unread.start;
            let kind = self.word(at);
            if kind == SECTION {
                self.big_endian = self.buffer[at + 8] == 0x1a;
                self.require(self.word(at + 8) == 0x1a2b_3c4d, "a section has no byte-order mark")?;
                self.interfaces.clear();
            }
            let len = self.word(at + 4) as usize;
            self.require(len >= 12 && len.is_multiple_of(4), "a block has an impossible length")?;
            let block = self.take(len)?;
            let body = block.start + 8..block.end - 4;
            match kind {
                INTERFACE => self.add_interface(body)?,
                OBSOLETE_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => {
                    return self.packet(kind, body).map(Some);
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn add_interface(&mut self, body: Range<usize>) -> Result<(), Cause> {
        self.require(body.len() >= 8, "an interface block is too short")?;
        let link = self.number(body.start, 2) as u32;
        let mut interface = Interface { link, ticks_per_second: 1_000_000, offset_seconds: 0 };
        let mut at = body.start + 8;
        while at + 4 <= body.end {
            let (code, len) = (self.number(at, 2), self.number(at + 2, 2) as usize);
            self.require(at + 4 + len <= body.end, "an option runs past its block")?;
            if (code, len) == (9, 1) {
                let resolution = self.buffer[at + 4];
                let base: u64 = if resolution & 0x80 == 0 { 10 } else { 2 };
                interface.ticks_per_second = base.saturating_pow((resolution & 0x7f).into());
            } else if (code, len) == (14, 8) {
                interface.offset_seconds = self.number(at + 4, 8) as i64;
            }
            at += 4 + len.next_multiple_of(4);
        }
        self.interfaces.push(interface);
        Ok(())
    }

    fn packet(&self, kind: u32, body: Range<usize>) -> Result<Located, Cause> {
        let at = body.start;
        let data = at + if kind == SIMPLE_PACKET { 4 } else { 20 };
        self.require(data <= body.end, "a packet block is too short")?;
        let (index, len) = match kind {
            SIMPLE_PACKET => (0, (self.word(at) as usize).min(body.end - data)),
            OBSOLETE_PACKET => (self.number(at, 2) as usize, self.word(at + 12) as usize),
            _ => (self.word(at) as usize, self.word(at + 12) as usize),
        };
        self.require(len <= body.end - data, "a packet is longer than its block")?;
        self.require(index < self.interfaces.len(), "a packet names an unknown interface")?;
        let interface = self.interfaces[index];
        let time = match kind {
            SIMPLE_PACKET => self.latest,
            _ => interface.time(u64::from(self.word(at + 4)) << 32 | u64::from(self.word(at + 8))),
        };
        Ok((time, Link::from_type(interface.link)?, data..data + len))
    }

    #[inline]
    fn require(&self, holds: bool, otherwise: &'static str) -> Result<(), Cause> {
        if holds { Ok(()) } else { Err(Cause::Damaged(self.packets, otherwise)) }
    }

    #[inline]
    fn word(&self, at: usize) -> u32 {
        let word = crate::wire::be32(&self.buffer, at);
        if self.big_endian { word } else { word.swap_bytes() }
    }

    fn number(&self, at: usize, len: usize) -> u64 {
        let bytes = self.buffer[at..at + len].iter();
        let shift_in = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        if self.big_endian { bytes.fold(0, shift_in) } else { bytes.rfold(0, shift_in) }
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<Range<usize>, Cause> {
        self.require(len <= MAX_RECORD, "a record claims more than the limit of 16 MiB")?;
        if !self.fill(len)? {
            return Err(Cause::Truncated(self.packets));
        }
        self.unread.start += len;
        Ok(self.unread.start - len..self.unread.start)
    }

    /// False if the file ends before `len` bytes are unread.
    #[inline]
    fn fill(&mut self, len: usize) -> io::Result<bool> {
        if self.unread.len() >= len { Ok(true) } else { self.refill(len) }
    }

    fn refill(&mut self, len: usize) -> io::Result<bool> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        self.buffer.resize(self.buffer.len().max(len), 0);
        while self.unread.end < len {
            match self.file.read(&mut self.buffer[self.unread.end..]) {
                Ok(0) => return Ok(false),
                Ok(read) => {
                    (self.unread.end, self.bytes_read) =
                        (self.unread.end + read, self.bytes_read + read as u64)
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}
