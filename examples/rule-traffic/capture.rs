//! Writes conversations as packets into a pcap file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::SocketAddrV4;
use std::path::Path;

use anyhow::Result;
use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, TcpHeader};
use xskfw::model::Direction::{self, ToClient, ToServer};

use crate::conversation::Message;
use crate::rule::Rule;

const START_SECONDS: u64 = 1_700_000_000;
/// Slow enough for finished flows to expire before they fill an engine's table.
const MICROS_PER_PACKET: u64 = 2000;

pub struct Capture {
    out: BufWriter<File>,
    ends: [SocketAddrV4; 2],
    sequences: [u32; 2],
    pub flows: u32,
    pub packets: u64,
}

impl Capture {
    pub fn create(path: &Path) -> Result<Self> {
        let mut out = BufWriter::new(File::create(path)?);
        out.write_all(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes).concat())?;
        let ends = [SocketAddrV4::new(0.into(), 0); 2];
        Ok(Self { out, ends, sequences: [0; 2], flows: 0, packets: 0 })
    }

    pub fn finish(mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    pub fn write_flow(
        &mut self,
        rule: &Rule,
        ends: [SocketAddrV4; 2],
        messages: &[Message],
        segment: usize,
    ) -> Result<()> {
        (self.ends, self.flows) = (ends, self.flows + 1);
        if !matches!(rule.protocol.as_str(), "udp" | "dns" | "icmp" | "ip") {
            return self.connection(messages, segment);
        }
        for (direction, bytes) in messages {
            let (ip, [from, to]) = self.ip(*direction);
            let mut frame = Vec::new();
            match rule.protocol.as_str() {
                "icmp" => ip.icmpv4_raw(rule.icmp[0], rule.icmp[1], [0; 4]).write(&mut frame, bytes)?,
                _ => ip.udp(from, to).write(&mut frame, bytes)?,
            }
            self.record(&frame)?;
        }
        Ok(())
    }

    fn connection(&mut self, messages: &[Message], segment: usize) -> Result<()> {
        self.sequences = [1000, 9000];
        self.segment(ToServer, b"", |tcp| (tcp.syn, tcp.ack, tcp.acknowledgment_number) = (true, false, 0))?;
        self.segment(ToClient, b"", |tcp| tcp.syn = true)?;
        self.segment(ToServer, b"", |_| {})?;
        for (direction, bytes) in messages {
            for part in bytes.chunks(segment) {
                self.segment(*direction, part, |tcp| tcp.psh = true)?;
            }
            self.segment(direction.reverse(), b"", |_| {})?;
        }
        self.segment(ToServer, b"", |tcp| tcp.fin = true)?;
        self.segment(ToClient, b"", |tcp| tcp.fin = true)?;
        self.segment(ToServer, b"", |_| {})
    }

    fn segment(&mut self, direction: Direction, bytes: &[u8], flag: impl Fn(&mut TcpHeader)) -> Result<()> {
        let (ip, [from, to]) = self.ip(direction);
        let mut tcp = TcpHeader::new(from, to, self.sequences[direction.index()], u16::MAX);
        (tcp.ack, tcp.acknowledgment_number) = (true, self.sequences[direction.reverse().index()]);
        flag(&mut tcp);
        self.sequences[direction.index()] += bytes.len() as u32 + u32::from(tcp.syn || tcp.fin);
        let mut frame = Vec::new();
        ip.tcp_header(tcp).write(&mut frame, bytes)?;
        self.record(&frame)
    }

    /// The headers below the transport, and the two ports.
    fn ip(&self, direction: Direction) -> (PacketBuilderStep<IpHeaders>, [u16; 2]) {
        let [from, to] = [direction, direction.reverse()].map(|end| self.ends[end.index()]);
        let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
        (link.ipv4(from.ip().octets(), to.ip().octets(), 64), [from.port(), to.port()])
    }

    fn record(&mut self, frame: &[u8]) -> Result<()> {
        let (micros, len) = (self.packets * MICROS_PER_PACKET, frame.len() as u64);
        self.packets += 1;
        for word in [START_SECONDS + micros / 1_000_000, micros % 1_000_000, len, len] {
            self.out.write_all(&(word as u32).to_le_bytes())?;
        }
        Ok(self.out.write_all(frame)?)
    }
}
