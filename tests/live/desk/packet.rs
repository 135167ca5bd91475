//! Builds the packets, with a library that shares no code with the firewall.

use std::net::{IpAddr, SocketAddr};

use etherparse::{Icmpv4Type, Icmpv6Type, PacketBuilder, TcpHeader, TcpOptionElement, icmpv4, icmpv6};
use xskfw::pipeline::Fate;
use xskfw::wire::tcp::{ACK, FIN, RST, SYN};

use super::{Desk, Outcome, PORTS, mac, number_of};

#[derive(Clone)]
pub enum Body {
    Udp,
    Tcp(TcpHeader),
    /// Its identifier is the asking side's port.
    Echo {
        reply: bool,
    },
    /// Its payload is the quoted packet.
    Unreachable,
    Gre,
}

#[derive(Clone)]
pub struct Packet {
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub ttl: u8,
    pub body: Body,
    pub payload: Vec<u8>,
}

pub fn end(text: impl ToString) -> SocketAddr {
    let text = text.to_string();
    text.parse().unwrap_or_else(|_| SocketAddr::new(text.parse().unwrap(), 0))
}

impl Packet {
    pub fn new(body: Body, src: impl ToString, dst: impl ToString) -> Self {
        Self { src: end(src), dst: end(dst), ttl: 64, body, payload: b"some bytes".into() }
    }

    pub fn udp(src: impl ToString, dst: impl ToString) -> Self {
        Self::new(Body::Udp, src, dst)
    }

    pub fn ping(src: impl ToString, dst: impl ToString) -> Self {
        Self::new(Body::Echo { reply: false }, src, dst)
    }

    /// What `reporter` sends back about a packet that has reached it.
    pub fn error(reporter: &str, about: &Outcome) -> Self {
        Self { payload: about.bytes[14..].into(), ..Self::new(Body::Unreachable, reporter, about.src()) }
    }

    pub fn frame(&self, port: &str) -> Vec<u8> {
        let (link, ipv6) =
            (PacketBuilder::ethernet2([2, 9, 9, 9, 9, 9], mac(number_of(port))), self.src.is_ipv6());
        let ip = match (self.src.ip(), self.dst.ip()) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => link.ipv4(src.octets(), dst.octets(), self.ttl),
            (IpAddr::V6(src), IpAddr::V6(dst)) => link.ipv6(src.octets(), dst.octets(), self.ttl),
            _ => panic!("{} and {} are of different families", self.src, self.dst),
        };
        let (mut frame, payload) = (Vec::new(), &self.payload);
        let (out, (asker, asked)) = (&mut frame, (self.src.port(), self.dst.port()));
        match (&self.body, ipv6) {
            (Body::Udp, _) => ip.udp(asker, asked).write(out, payload),
            (Body::Tcp(header), _) => ip
                .tcp_header(TcpHeader { source_port: asker, destination_port: asked, ..header.clone() })
                .write(out, payload),
            (Body::Echo { reply: false }, false) => ip.icmpv4_echo_request(asker, 1).write(out, payload),
            (Body::Echo { reply: true }, false) => ip.icmpv4_echo_reply(asked, 1).write(out, payload),
            (Body::Echo { reply: false }, true) => ip.icmpv6_echo_request(asker, 1).write(out, payload),
            (Body::Echo { reply: true }, true) => ip.icmpv6_echo_reply(asked, 1).write(out, payload),
            (Body::Unreachable, false) => ip
                .icmpv4(Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port))
                .write(out, payload),
            (Body::Unreachable, true) => ip
                .icmpv6(Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port))
                .write(out, payload),
            (Body::Gre, _) => ip.write(out, etherparse::IpNumber::GRE, payload),
        }
        .unwrap();
        frame
    }
}

/// One end of a connection, with the addresses that it knows.
#[derive(Clone)]
pub struct Peer {
    pub port: &'static str,
    pub own: SocketAddr,
    pub other: SocketAddr,
    pub next: u32,
    pub window: u16,
    pub scale: u8,
}

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;

#[derive(Clone)]
pub struct Connection(pub [Peer; 2]);

impl Connection {
    pub fn new(port: &'static str, src: impl ToString, dst: impl ToString) -> Self {
        let client = Peer { port, own: end(src), other: end(dst), next: 1_000_000, window: 1000, scale: 7 };
        Self([
            client.clone(),
            Peer { port: "wan", own: client.other, other: client.own, next: 2_000_000_000, ..client },
        ])
    }

    pub fn open(&mut self, desk: &mut Desk) -> Result<(), Outcome> {
        let syn = self.send(desk, CLIENT, SYN, 0);
        let Fate::Transmit(port) = syn.fate else { return Err(syn) };
        let (tuple, server) = (syn.headers().tuple, &mut self.0[SERVER]);
        (server.port, server.own, server.other) =
            (PORTS[usize::from(port)], (tuple.dst_ip(), tuple.dst_port).into(), syn.src());
        assert_eq!(self.send(desk, SERVER, SYN | ACK, 0).src(), self.0[CLIENT].other);
        self.chat(desk);
        Ok(())
    }

    /// The segment that `side` would send now, were its two numbers off by these.
    pub fn segment(&self, side: usize, flags: u8, len: usize, [seq, ack]: [i32; 2]) -> Packet {
        let (own, other) = (&self.0[side], &self.0[1 - side]);
        let mut header = TcpHeader::new(0, 0, own.next.wrapping_add_signed(seq), own.window);
        [header.syn, header.ack, header.fin, header.rst] = [SYN, ACK, FIN, RST].map(|flag| flags & flag != 0);
        header.acknowledgment_number = if header.ack { other.next.wrapping_add_signed(ack) } else { 0 };
        if header.syn {
            let size = TcpOptionElement::MaximumSegmentSize(1460);
            header.set_options(&[TcpOptionElement::WindowScale(own.scale), size]).unwrap();
        }
        Packet { payload: vec![b'x'; len], ..Packet::new(Body::Tcp(header), own.own, own.other) }
    }

    /// Sends a segment that the ends take no notice of.
    pub fn stray(&self, desk: &mut Desk, side: usize, flags: u8, len: usize, off_by: [i32; 2]) -> Outcome {
        desk.send(self.0[side].port, &self.segment(side, flags, len, off_by))
    }

    pub fn send(&mut self, desk: &mut Desk, side: usize, flags: u8, len: usize) -> Outcome {
        let outcome = self.stray(desk, side, flags, len, [0, 0]);
        self.0[side].next = self.0[side].next.wrapping_add(len as u32 + u32::from(flags & (SYN | FIN) != 0));
        outcome
    }

    /// Data must reach each end from whom it expects, and where there is offload skip the worker in the end.
    pub fn chat(&mut self, desk: &mut Desk) {
        for round in 0..3 {
            for side in [CLIENT, SERVER] {
                let (outcome, to) = (self.send(desk, side, ACK, 100), &self.0[1 - side]);
                assert_eq!(outcome.to_string(), format!("{} {} -> {}", to.port, to.other, to.own));
                assert!(round < 2 || outcome.by_xdp == desk.offload, "offloaded: {}", outcome.by_xdp);
            }
        }
    }

    pub fn close(&mut self, desk: &mut Desk) {
        for (side, flags) in [(CLIENT, FIN | ACK), (SERVER, FIN | ACK), (CLIENT, ACK)] {
            assert!(self.send(desk, side, flags, 0).passed());
        }
    }
}
