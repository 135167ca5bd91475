//! Packets made to order, and an engine to show them to.

use std::time::Duration;

use etherparse::PacketBuilder;
use xskfw::config::{self, Config};
use xskfw::detect::{LoadOptions, Loaded, Mode, load_text};
use xskfw::model::{Alert, Timestamp};
use xskfw::pipeline::{Fate, Frame, Origin, Pipeline};

pub const CLIENT: [u8; 4] = [10, 0, 0, 1];
pub const SERVER: [u8; 4] = [192, 0, 2, 7];
pub const INLINE: Mode = Mode { blocking: true, live: false };

pub fn settings(overrides: &[&str]) -> Config {
    let overrides: Vec<_> = overrides.iter().chain(&["flows.max=1024"]).map(ToString::to_string).collect();
    config::load(None, &overrides).unwrap()
}

pub fn options(mode: Mode) -> LoadOptions {
    LoadOptions { mode, extra_home_net: Vec::new() }
}

/// From the client's port to the server's port 53000.
pub fn datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    datagram_to([port, 53000], payload)
}

/// Takes the client's port and the server's.
pub fn datagram_to(ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(CLIENT, SERVER, 64).udp(ports[0], ports[1]);
    builder.write(&mut frame, payload).unwrap();
    frame
}

/// The bytes after their big-endian length.
pub fn counted(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

/// A TLS record with one handshake message.
pub fn handshake(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[22, 3, 3], &counted(2, &[&[kind], &counted(3, body)[..]].concat())[..]].concat()
}

/// The frames of one TCP connection.
#[derive(Clone)]
pub struct Talk {
    pub frames: Vec<Vec<u8>>,
    /// The client's next sequence number, then the server's.
    pub next: [u32; 2],
    ends: [([u8; 4], u16); 2],
}

impl Talk {
    /// Before its SYN. The client's numbers wrap around soon.
    pub fn new(client: [u8; 4], client_port: u16, port: u16) -> Self {
        Self {
            frames: Vec::new(),
            next: [u32::MAX - 20, 5000],
            ends: [(client, client_port), (SERVER, port)],
        }
    }

    pub fn open() -> Self {
        Self::to(80)
    }

    pub fn to(port: u16) -> Self {
        Self::new(CLIENT, 40000, port).connect()
    }

    pub fn connect(self) -> Self {
        self.send(0, "S", b"").send(1, "SA", b"").send(0, "A", b"")
    }

    /// Sends a segment that the receiver ignores, this far from the sender's place in its stream.
    pub fn stray(mut self, side: usize, shift: i32, flags: &str, payload: &[u8]) -> Self {
        let next = self.next;
        self.next[side] = next[side].wrapping_add_signed(shift);
        Self { next, ..self.send(side, flags, payload) }
    }

    pub fn send(mut self, side: usize, flags: &str, payload: &[u8]) -> Self {
        let (from, to) = (self.ends[side], self.ends[1 - side]);
        let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(from.0, to.0, 64);
        let segment =
            flags.chars().fold(ip.tcp(from.1, to.1, self.next[side], 60000), |segment, flag| match flag {
                'S' => segment.syn(),
                'F' => segment.fin(),
                'R' => segment.rst(),
                'U' => segment.urg(1),
                _ => segment.ack(self.next[1 - side]),
            });
        let mut frame = Vec::new();
        segment.write(&mut frame, payload).unwrap();
        self.frames.push(frame);
        self.next[side] =
            self.next[side].wrapping_add((payload.len() + flags.matches(['S', 'F']).count()) as u32);
        self
    }

    pub fn ask(self, payload: impl AsRef<[u8]>) -> Self {
        self.send(0, "A", payload.as_ref())
    }

    pub fn answer(self, payload: impl AsRef<[u8]>) -> Self {
        self.send(1, "A", payload.as_ref())
    }
}

pub struct Engine {
    pub pipeline: Pipeline,
    pub now: Timestamp,
    pub dropped: Vec<bool>,
}

impl Engine {
    pub fn new(rules: &str) -> Self {
        Self::with(rules, &[], INLINE)
    }

    pub fn with(rules: &str, overrides: &[&str], mode: Mode) -> Self {
        let loaded = load_text(rules.as_bytes(), &settings(overrides), &options(mode)).unwrap();
        Self::of(&loaded, overrides, mode)
    }

    pub fn of(loaded: &Loaded, overrides: &[&str], mode: Mode) -> Self {
        assert!(loaded.problems.is_empty(), "{}", loaded.problems[0]);
        let pipeline = Pipeline::standalone(&settings(overrides), mode, loaded.rules.clone()).unwrap();
        Self { pipeline, now: Timestamp::from_secs(1000), dropped: Vec::new() }
    }

    pub fn alerts(&mut self, frames: &[Vec<u8>]) -> Vec<Alert> {
        for mut bytes in frames.iter().cloned() {
            self.now = self.now + Duration::from_millis(1);
            let mut batch = [Frame::new(&mut bytes, Origin::default(), self.now)];
            self.pipeline.process(&mut batch);
            self.dropped.push(matches!(batch[0].fate, Fate::Drop(_)));
        }
        std::mem::take(&mut self.pipeline.output().alerts)
    }

    pub fn sids(&mut self, frames: &[Vec<u8>]) -> Vec<u32> {
        self.alerts(frames).iter().map(|alert| alert.signature.sid).collect()
    }
}

/// Whether a rule with this protocol and these options alerts on the frames.
pub fn fires(protocol: &str, options: &str, frames: &[Vec<u8>]) -> bool {
    !Engine::new(&format!("alert {protocol} any any -> any any ({options} sid:1;)")).sids(frames).is_empty()
}
