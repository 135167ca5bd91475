//! The frames that the packet rows send.

use std::fmt;
use std::net::Ipv6Addr;

use etherparse::PacketBuilder;

use crate::contender::Mac;

const INSIDE_HOSTS: u32 = 16;
/// Few flows are repeated up to this many frames, so that bursts are full.
const LEAST_FRAMES: u32 = 2400;

/// What the first rule drops. The sink knows it by its last byte.
const FORBIDDEN: &str = "forbidden!";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    pub flows: u32,
    /// Of a frame.
    pub size: usize,
    pub tcp: bool,
    pub ipv6: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Opening,
    Ordinary,
    Forbidden,
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (protocol, family) = (if self.tcp { "TCP" } else { "UDP" }, if self.ipv6 { 6 } else { 4 });
        write!(f, "{}-byte {protocol} packets of {} IPv{family} flows", self.size, self.flows)
    }
}

impl Traffic {
    pub const USUAL: Self = Self { flows: 10_000, size: 64, tcp: false, ipv6: false };

    pub fn mtu(self) -> u32 {
        self.size.max(1500) as u32
    }

    /// A frame of each flow, in an order that no cache can predict.
    pub fn frames(self, next_hop: Mac, kind: Kind) -> Vec<Vec<u8>> {
        let ending = if kind == Kind::Forbidden { FORBIDDEN } else { "acceptable" };
        let len = self.size - 14 - if self.ipv6 { 40 } else { 20 } - if self.tcp { 20 } else { 8 };
        let text = "a datagram: ".repeat(len / 12 + 1) + ending;
        let payload = &text.as_bytes()[text.len() - len..];
        let frame = |flow: u32| {
            let (host, port) = (1 + (flow % INSIDE_HOSTS) as u8, 1024 + (flow / INSIDE_HOSTS) as u16);
            let ethernet = PacketBuilder::ethernet2(Mac::CLIENT.0, next_hop.0);
            let ip = if self.ipv6 {
                let from = Ipv6Addr::new(0xfd00, 1, 0, 1, 0, 0, 0, host.into());
                ethernet.ipv6(from.octets(), Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 2).octets(), 64)
            } else {
                ethernet.ipv4([10, 1, 0, host], [203, 0, 113, 2], 64)
            };
            let mut frame = Vec::with_capacity(self.size);
            match (self.tcp, kind) {
                (false, _) => ip.udp(port, 5001).write(&mut frame, payload),
                (true, Kind::Opening) => ip.tcp(port, 5001, 1000, 65535).syn().write(&mut frame, &[]),
                (true, _) => ip.tcp(port, 5001, 1001, 65535).ack(1).write(&mut frame, payload),
            }
            .expect("it fits a packet");
            frame.resize(self.size, 0);
            frame
        };
        let count = if kind == Kind::Opening { self.flows } else { self.flows.max(LEAST_FRAMES) };
        let mut frames: Vec<_> = (0..count).map(|number| frame(number % self.flows)).collect();
        fastrand::Rng::with_seed(kind as u64).shuffle(&mut frames);
        frames
    }
}
