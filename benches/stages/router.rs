//! A forwarding pipeline with no sockets, and TCP connections through it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use xskfw::config::Config;
use xskfw::detect::{self, LoadOptions, Mode};
use xskfw::load::tcp::Segment;
use xskfw::model::Timestamp;
use xskfw::pipeline::{BATCH, Fate, Frame, Network, Origin, Pipeline, Rulebook};
use xskfw::route::{Entry, Link, Routing};
use xskfw::wire::tcp::{ACK, SYN};
use xskfw::wire::{ETHERNET_LEN, ether_type};

const MODE: Mode = Mode { blocking: true, live: true };
const LAN: u8 = 0;
const WAN: u8 = 1;
/// A worker sweeps this often.
const TICK: Duration = Duration::from_millis(20);

/// A frame of at most 64 bytes on its way in.
#[derive(Clone, Copy)]
pub struct Packet {
    pub bytes: [u8; 64],
    port: u8,
}

fn mac(port: u8) -> [u8; 6] {
    [2, 0, 0, 0, port, 1]
}

impl Packet {
    fn new(port: u8, segment: Segment) -> Self {
        let mut frame = [&mac(port)[..], &mac(9), &ether_type::IPV4.to_be_bytes()].concat();
        segment.write(&mut frame);
        frame.resize(64, 0);
        Self { bytes: frame.try_into().expect("it has that length"), port }
    }

    pub fn opening(client: SocketAddr, server: SocketAddr) -> Self {
        Self::new(LAN, Segment { from: client, to: server, seq: 1000, ack: 0, flags: SYN, payload: &[] })
    }

    fn segment(&self) -> Segment<'_> {
        Segment::read(&self.bytes[ETHERNET_LEN..]).expect("the pipeline keeps checksums sound")
    }

    /// The far end's answer to a packet as it left the router.
    pub fn answer(&self, flags: u8, payload: &[u8]) -> Self {
        let seen = self.segment();
        Self::new(
            1 - self.port,
            Segment { from: seen.to, to: seen.from, seq: seen.ack, ack: seen.end(), flags, payload },
        )
    }
}

pub struct Router {
    pipeline: Pipeline,
    /// Without it, time stands still.
    pub started: Option<Instant>,
    last_tick: Timestamp,
}

impl Router {
    /// `lan` leads to 10.0.0.0/8, and `wan` to the rest.
    pub fn new(settings: &str, rules: &str) -> Self {
        let config: Config = settings.parse().expect("the settings are sound");
        let mut routing = Routing::default();
        let sides = [
            (LAN, "lan", "10.0.1.1/24", "10.0.0.0/8", [10, 0, 1, 2]),
            (WAN, "wan", "203.0.113.1/24", "0.0.0.0/0", [203, 0, 113, 2]),
        ];
        for (port, name, address, beyond, gateway) in sides {
            let ifindex = u32::from(port) + 2;
            routing.add_link(Link::ethernet(ifindex, name, mac(port), 1500));
            routing.add_address(ifindex, address.parse().expect("a prefix"));
            routing.add_route(beyond.parse().expect("a prefix"), Entry::via(ifindex, Some(gateway.into())));
            routing.add_neighbour(ifindex, gateway.into(), mac(9));
        }
        let options = LoadOptions { mode: MODE, extra_home_net: Vec::new() };
        let rules =
            detect::load_text(rules.as_bytes(), &config, &options).expect("the rules are sound").rules;
        let mut pipeline = Pipeline::standalone(&config, MODE, rules).expect("there is memory for the flows");
        let rulebook = Rulebook::compile(&config, 1).expect("the policy is sound");
        pipeline.set_network(Arc::new(Network::new(routing, &[2, 3], Arc::new(rulebook))));
        Self { pipeline, started: Some(Instant::now()), last_tick: Timestamp(0) }
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_secs(1 << 30) + self.started.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// Works as a worker does, sweeping included, and shows each batch as it leaves. None may be dropped.
    /// Returns the time spent in the pipeline, which leaves out making the frames and checking them.
    pub fn forward(&mut self, packets: &[Packet], mut left: impl FnMut(&[Packet])) -> Duration {
        let mut spent = Duration::ZERO;
        for arriving in packets.chunks(BATCH) {
            let (now, mut batch) = (self.now(), SmallVec::<Packet, BATCH>::from(arriving));
            let origin = |port| Origin { port, ..Origin::default() };
            let mut frames: SmallVec<Frame, BATCH> = batch
                .iter_mut()
                .map(|packet| Frame::new(&mut packet.bytes, origin(packet.port), now))
                .collect();
            let start = Instant::now();
            self.pipeline.process(&mut frames);
            if now.since(self.last_tick) >= TICK && !self.pipeline.maintain(now) {
                self.last_tick = now;
            }
            spent += start.elapsed();
            for frame in &frames {
                assert_eq!(frame.fate, Fate::Transmit(1 - frame.origin.port));
            }
            drop(frames);
            left(&batch);
            self.pipeline.output().requests.clear();
        }
        spent
    }

    /// Completes each handshake. Returns a data segment for each connection, in a random order and direction.
    pub fn connect(&mut self, openings: &[Packet]) -> Vec<Packet> {
        let mut step = |packets: &[Packet], next: &dyn Fn(&Packet) -> Packet| {
            let mut answers = Vec::with_capacity(packets.len());
            self.forward(packets, |left| answers.extend(left.iter().map(next)));
            answers
        };
        let (mut data, mut random) = (Vec::with_capacity(openings.len()), fastrand::Rng::with_seed(1));
        for openings in openings.chunks(1024) {
            let answers = step(openings, &|syn| syn.answer(SYN | ACK, &[]));
            let requests = step(&answers, &|answer| answer.answer(ACK, b"ten bytes?"));
            let replies = step(&requests, &|request| request.answer(ACK, b"ten bytes!"));
            step(&replies, &|reply| *reply);
            data.extend(
                requests
                    .iter()
                    .zip(&replies)
                    .map(|(request, reply)| if random.bool() { *request } else { *reply }),
            );
        }
        random.shuffle(&mut data);
        data
    }

    pub fn end_all(&mut self) {
        // The round of the sweep after a flow's end frees its slot.
        while self.pipeline.finish(self.now()) || self.pipeline.holdings().slots > 0 {}
        assert_eq!(self.pipeline.flow_count(), 0);
    }
}
