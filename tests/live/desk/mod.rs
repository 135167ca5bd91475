//! Packets made by hand, through the real pipeline and the real programs, on a network that is only a table.
//!
//! ```text
//! lan  10.0.1.1/24     fd00:1::1/64      the rest of 10/8, 100.64/10 and fd00::/16 lies behind .254
//! dmz  192.168.0.1/24  2001:db8:d::1/64
//! wan  203.0.113.1/24  2001:db8:2::1/64  everything else lies behind .254
//! ```

mod nat;
mod packet;
mod policy;
mod same_bytes;
mod slots;
mod tracking;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use xskfw::config::Config;
use xskfw::detect::{self, LoadOptions, Mode};
use xskfw::flow::FlowTable;
use xskfw::lab::Host;
use xskfw::model::layout::{MAX_PORTS, PORT_TAKES_REDIRECT};
use xskfw::model::{DropReason, Timestamp};
use xskfw::offload::{Action, Hook, Maps, Programs};
use xskfw::pipeline::{Fate, Frame, Network, Options, Origin, Pipeline, Rulebook};
use xskfw::ring::{self, Device};
use xskfw::route::{Entry, Link, Routing};
use xskfw::wire::{Headers, checksum};

use packet::{Connection, Packet};

const PORTS: [&str; 3] = ["lan", "wan", "dmz"];
const IFINDEXES: [u32; 3] = [10, 11, 12];

fn mac(port: usize) -> [u8; 6] {
    [2, 0, 0, 0, 0, port as u8]
}

fn number_of(port: &str) -> usize {
    PORTS.iter().position(|&name| name == port).unwrap()
}

fn routing() -> Routing {
    let mut routing = Routing::default();
    let own = [
        ["10.0.1.1/24", "fd00:1::1/64"],
        ["203.0.113.1/24", "2001:db8:2::1/64"],
        ["192.168.0.1/24", "2001:db8:d::1/64"],
    ];
    for (port, nets) in own.into_iter().enumerate() {
        routing.add_link(Link::ethernet(IFINDEXES[port], PORTS[port], mac(port), 1500));
        for net in nets.map(|net| net.parse::<IpNet>().unwrap()) {
            routing.add_address(IFINDEXES[port], net);
            net.hosts()
                .take(600)
                .for_each(|host| routing.add_neighbour(IFINDEXES[port], host, [2, 9, 9, 9, 9, 9]));
        }
    }
    let behind = [
        ("10.0.0.0/8", 10, "10.0.1.254"),
        ("100.64.0.0/10", 10, "10.0.1.254"),
        ("fd00::/16", 10, "fd00:1::254"),
        ("0.0.0.0/0", 11, "203.0.113.254"),
        ("::/0", 11, "2001:db8:2::254"),
    ];
    for (prefix, ifindex, gateway) in behind {
        routing.add_route(prefix.parse().unwrap(), Entry::via(ifindex, gateway.parse().ok()));
    }
    routing
}

/// What became of a frame.
#[derive(Debug)]
pub struct Outcome {
    pub fate: Fate,
    pub bytes: Vec<u8>,
    pub by_xdp: bool,
}

impl Outcome {
    pub fn headers(&self) -> Headers {
        assert!(matches!(self.fate, Fate::Transmit(_) | Fate::Stack { .. }), "it was not delivered: {self}");
        Headers::decode(&self.bytes).unwrap()
    }

    pub fn src(&self) -> SocketAddr {
        SocketAddr::new(self.headers().tuple.src_ip(), self.headers().tuple.src_port)
    }

    pub fn passed(&self) -> bool {
        !matches!(self.fate, Fate::Drop(_))
    }
}

/// Such as `wan 10.0.1.2:1 -> 192.0.2.1:80`, `host ...` or `drop policy`.
impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.fate {
            Fate::Transmit(port) => write!(f, "{} {}", PORTS[usize::from(port)], self.headers().tuple),
            Fate::Stack { .. } => write!(f, "host {}", self.headers().tuple),
            Fate::Drop(reason) => write!(f, "drop {}", <&str>::from(reason)),
            other => write!(f, "{other:?}"),
        }
    }
}

impl PartialEq<&str> for Outcome {
    fn eq(&self, expected: &&str) -> bool {
        let shown = self.to_string();
        shown == *expected
    }
}

pub struct Desk<'a> {
    pub pipeline: Pipeline,
    pub network: Network,
    pub offload: bool,
    programs: &'a Programs,
    maps: &'a Maps,
}

/// Runs `test` with every packet in the worker, and again with XDP seeing each first.
pub fn with_and_without_offload(settings: &str, test: impl Fn(&mut Desk) + Sync) -> Result<()> {
    [false, true].into_iter().try_for_each(|offload| at_desk(settings, offload, &test))
}

pub fn at_desk(settings: &str, offload: bool, test: impl Fn(&mut Desk) + Sync) -> Result<()> {
    let (host, config): (_, Config) = (Host::new()?, settings.parse()?);
    for (name, ifindex) in PORTS.into_iter().zip(IFINDEXES) {
        host.run(&format!(
            "ip link add {name} index {ifindex} up type veth peer name {name}-end index 1{ifindex}"
        ))?;
    }
    host.enter(|| {
        let (programs, maps) = Programs::load(config.flows.max.min(1 << 17), None)?;
        let device = |name: &str| Device { name: name.into(), queues: 1, mtu: 1500, offers_zero_copy: false };
        let bound = ring::bind(&PORTS.map(device), 1)?;
        for (port, queue, socket) in bound.rings[0].sockets() {
            maps.add_socket(port, queue, socket)?;
            maps.add_socket(MAX_PORTS, queue, socket)?;
            maps.settings().ports[port].set_mac(mac(port));
            maps.settings().ports[port].flags.set(PORT_TAKES_REDIRECT);
        }
        maps.set_ports(&IFINDEXES);
        maps.settings().alive_until.set(u64::MAX);
        let mode = Mode { blocking: true, live: true };
        let rules = detect::load_text(b"", &config, &LoadOptions { mode, extra_home_net: Vec::new() })?.rules;
        let flows = FlowTable::create(&maps.index, 1).remove(0);
        let network = Network::new(routing(), &IFINDEXES, Arc::new(Rulebook::compile(&config, 0)?));
        let pipeline = Pipeline::new(Options::new(&config, mode), flows, rules);
        let mut desk = Desk { pipeline, network, offload, programs: &programs, maps: &maps };
        desk.change(|_| {});
        test(&mut desk);
        anyhow::Ok(())
    })
}

impl Desk<'_> {
    pub fn now(&self) -> Timestamp {
        self.maps.now()
    }

    /// Changes the network, and lets the worker catch up.
    pub fn change(&mut self, change: impl FnOnce(&mut Network)) {
        change(&mut self.network);
        self.network.generation += 1;
        self.network.exits.write(&self.maps.settings().exits);
        self.maps.settings().mark_mask.set(self.network.rulebook.marking.mask);
        self.pipeline.set_network(Arc::new(self.network.clone()));
        while self.pipeline.maintain(self.now()) {}
    }

    pub fn reconfigure(&mut self, settings: &str) {
        let rulebook = Rulebook::compile(&settings.parse().unwrap(), self.network.generation.into()).unwrap();
        self.change(|network| {
            let mut fresh = Network::following(
                network.exits.clone(),
                network.routing.clone(),
                &IFINDEXES,
                Arc::new(rulebook),
            );
            (fresh.generation, fresh.mappings) = (network.generation, network.mappings.clone());
            *network = fresh;
        });
    }

    pub fn wait(&mut self, seconds: u64) {
        self.maps.settings().clock_offset.add(Duration::from_secs(seconds).as_nanos() as u64);
        // The second walk frees the slots of the flows that the first has ended.
        (0..2).for_each(|_| self.change(|_| {}));
    }

    pub fn send(&mut self, port: &str, packet: &Packet) -> Outcome {
        let result = self.send_frame(port, packet.frame(port));
        if matches!(result.fate, Fate::Transmit(_) | Fate::Stack { .. }) {
            let (bytes, headers) = (&result.bytes, &result.headers());
            assert!(
                checksum::ip_is_valid(bytes, headers) && checksum::transport_is_valid(bytes, headers),
                "{result}"
            );
        }
        result
    }

    pub fn udp(&mut self, port: &str, src: impl ToString, dst: impl ToString) -> Outcome {
        self.send(port, &Packet::udp(src, dst))
    }

    pub fn send_frame(&mut self, port: &str, frame: Vec<u8>) -> Outcome {
        let in_xdp = self.offload.then(|| self.in_xdp(port, &frame)).flatten();
        in_xdp.unwrap_or_else(|| self.in_worker(port, frame))
    }

    pub fn in_worker(&mut self, port: &str, mut bytes: Vec<u8>) -> Outcome {
        let origin = Origin { port: number_of(port) as u8, ..Origin::default() };
        let mut frames = [Frame::new(&mut bytes, origin, self.maps.now())];
        self.pipeline.process(&mut frames);
        Outcome { fate: frames[0].fate, bytes, by_xdp: false }
    }

    /// Nothing if XDP leaves the frame to the worker.
    pub fn in_xdp(&self, port: &str, frame: &[u8]) -> Option<Outcome> {
        let counts =
            || [Action::Offload, Action::Drop, Action::Kernel].map(|action| self.maps.count(action).packets);
        let (before, mut context) = (counts(), [0, frame.len() as u32, 0, IFINDEXES[number_of(port)], 0, 0]);
        let (_, mut bytes) =
            self.programs.try_out(Hook::Xdp, frame, bytemuck::cast_slice_mut(&mut context)).unwrap();
        let fate = match before.iter().zip(counts()).position(|(before, after)| after > *before)? {
            0 => Fate::Transmit(bytes[11]),
            1 => Fate::Drop(DropReason::Policy),
            _ => {
                bytes = self.in_tc(port, &bytes, 0);
                Fate::Stack { ticket: 0 }
            }
        };
        Some(Outcome { fate, bytes, by_xdp: true })
    }

    pub fn in_tc(&self, port: &str, frame: &[u8], segment_len: u32) -> Vec<u8> {
        const IFINDEX_WORD: usize = 10;
        const GSO_SIZE_WORD: usize = 44;
        let mut context = [0u32; GSO_SIZE_WORD + 1];
        (context[IFINDEX_WORD], context[GSO_SIZE_WORD]) = (IFINDEXES[number_of(port)], segment_len);
        self.programs.try_out(Hook::Ingress, frame, bytemuck::cast_slice_mut(&mut context)).unwrap().1
    }

    /// The frames that the worker has made itself since the last call.
    pub fn made(&mut self) -> Vec<Outcome> {
        let frames = self.pipeline.output().frames.drain(..);
        frames.map(|made| Outcome { fate: made.fate, bytes: made.bytes, by_xdp: false }).collect()
    }

    /// A TCP connection after its handshake, or what became of its SYN.
    pub fn connect(
        &mut self,
        port: &'static str,
        src: impl ToString,
        dst: impl ToString,
    ) -> Result<Connection, Outcome> {
        let mut connection = Connection::new(port, src, dst);
        connection.open(self).map(|()| connection)
    }
}
