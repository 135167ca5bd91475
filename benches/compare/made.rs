//! Captures of made-up traffic, for replay from disk.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use etherparse::{IpFragOffset, IpHeaders, IpNumber, Ipv4Header, PacketBuilder, PacketBuilderStep};
use xskfw::model::Direction::{self, ToClient, ToServer};
use xskfw::wire::ETHERNET_LEN;

/// Just under what the flow table holds.
const MOST_FLOWS: u32 = 1_000_000;
const MIN_FRAME: usize = 60;
pub const FULL_SEGMENT: usize = 1460;

pub const LINE_RATE: u64 = 10_000;

pub struct Capture {
    out: BufWriter<File>,
    megabits_per_second: u64,
    bytes: u64,
    flows: u32,
    port: u16,
    /// By direction: the next sequence number.
    pub next: [u32; 2],
}

/// Has `flow` write flows to a port, each between hosts of its own, until the capture is large enough.
pub fn write(
    path: &Path,
    (megabytes, megabits_per_second): (u64, u64),
    port: u16,
    mut flow: impl FnMut(&mut Capture) -> Result<()>,
) -> Result<()> {
    let out = BufWriter::new(File::create(path)?);
    let mut capture = Capture { out, megabits_per_second, bytes: 0, flows: 0, port, next: [0; 2] };
    capture.out.write_all(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes).concat())?;
    while capture.bytes < megabytes * 1_000_000 && capture.flows < MOST_FLOWS {
        capture.flows += 1;
        flow(&mut capture)?;
    }
    Ok(capture.out.flush()?)
}

impl Capture {
    fn record(&mut self, mut frame: Vec<u8>) -> Result<()> {
        frame.resize(frame.len().max(MIN_FRAME), 0);
        let (micros, len) = (self.bytes * 8 / self.megabits_per_second, frame.len() as u32);
        let time = [1_800_000_000 + micros / 1_000_000, micros % 1_000_000].map(|part| part as u32);
        self.bytes += u64::from(len);
        self.out.write_all(&[time[0], time[1], len, len].map(u32::to_le_bytes).concat())?;
        Ok(self.out.write_all(&frame)?)
    }

    /// With the source's port and the destination's.
    fn ip(
        &self,
        direction: Direction,
        change: impl FnOnce(&mut Ipv4Header),
    ) -> (PacketBuilderStep<IpHeaders>, [u16; 2]) {
        let mut ends =
            [(10, 40_000), (48, self.port)].map(|(net, port)| ((net << 24 | self.flows).to_be_bytes(), port));
        ends.rotate_left(direction.index());
        let mut header = Ipv4Header {
            source: ends[0].0,
            destination: ends[1].0,
            time_to_live: 64,
            ..Ipv4Header::default()
        };
        change(&mut header);
        (
            PacketBuilder::ethernet2([2; 6], [4; 6]).ip(IpHeaders::Ipv4(header, Default::default())),
            ends.map(|end| end.1),
        )
    }

    pub fn datagram(&mut self, direction: Direction, bytes: &[u8]) -> Result<()> {
        let ((ip, [from, to]), mut frame) = (self.ip(direction, |_| {}), Vec::new());
        ip.udp(from, to).write(&mut frame, bytes)?;
        self.record(frame)
    }

    /// One to the server, inside so many layers of IP.
    pub fn tunnelled(&mut self, layers: u8, bytes: &[u8]) -> Result<()> {
        let ((ip, [from, to]), mut frame) = (self.ip(ToServer, |_| {}), Vec::new());
        ip.udp(from, to).write(&mut frame, bytes)?;
        for layer in 1..=layers {
            let ((ip, _), inner) =
                (self.ip(ToServer, |ip| ip.destination[0] += layer), std::mem::take(&mut frame));
            ip.write(&mut frame, IpNumber::IPV4, &inner[ETHERNET_LEN..])?;
        }
        self.flows += u32::from(layers);
        self.record(frame)
    }

    /// `block` is its place in the datagram, in units of eight bytes.
    pub fn fragment(&mut self, block: u16, more: bool, bytes: &[u8]) -> Result<()> {
        let (offset, mut frame) = (IpFragOffset::try_new(block)?, Vec::new());
        let (ip, _) = self.ip(ToServer, |ip| {
            (ip.fragment_offset, ip.more_fragments, ip.dont_fragment) = (offset, more, false)
        });
        ip.write(&mut frame, IpNumber::UDP, bytes)?;
        self.record(frame)
    }

    fn segment(&mut self, direction: Direction, opens: bool, bytes: &[u8]) -> Result<()> {
        let ((ip, [from, to]), mut frame) = (self.ip(direction, |_| {}), Vec::new());
        let tcp = ip.tcp(from, to, self.next[direction.index()], u16::MAX);
        let tcp = if opens && direction == ToServer {
            tcp
        } else {
            tcp.ack(self.next[direction.reverse().index()])
        };
        if opens { tcp.syn() } else { tcp }.write(&mut frame, bytes)?;
        self.next[direction.index()] += bytes.len() as u32 + u32::from(opens);
        self.record(frame)
    }

    /// A SYN with this data.
    pub fn open(&mut self, bytes: &[u8]) -> Result<()> {
        self.next = [1000, 9000];
        self.segment(ToServer, true, bytes)
    }

    pub fn connect(&mut self) -> Result<&mut Self> {
        self.open(b"")?;
        self.segment(ToClient, true, b"")?;
        self.segment(ToServer, false, b"").map(|()| self)
    }

    /// In segments of this size.
    pub fn send(&mut self, direction: Direction, bytes: &[u8], size: usize) -> Result<&mut Self> {
        bytes.chunks(size).try_for_each(|part| self.segment(direction, false, part)).map(|()| self)
    }

    /// A connection whose ends take turns, the client first.
    pub fn converse(&mut self, turns: &[impl AsRef<[u8]>]) -> Result<()> {
        self.connect()?;
        let mut turns = turns.iter().zip(Direction::BOTH.into_iter().cycle());
        turns.try_for_each(|(bytes, direction)| self.send(direction, bytes.as_ref(), FULL_SEGMENT).map(drop))
    }
}
