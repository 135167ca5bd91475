//! CPU time for each small packet.
//!
//! A few cores cannot saturate a firewall from outside, and a steady trickle mostly measures wake-ups.
//! So the source, the firewall and the sink share one CPU and take turns with a burst, and only the
//! firewall's threads are timed, the kernel's receive work on its ports included.

use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, bind, send, socket};
use xskfw::lab::{Host, Lab};

use crate::contender::{Contender, Mac};
use crate::firewall::{Firewall, Job};
use crate::probe::{Cell, Probe};
use crate::report::{Figure, Samples};
use crate::threads::Threads;

/// Just under what a veth's ring holds.
const BURST: usize = 240;
const FRAME: usize = 64;
const INSIDE_HOSTS: u32 = 16;
const LEAST_PACKETS: usize = 200_000;
const LOSS_WAIT: Duration = Duration::from_secs(5);

/// What the first rule drops. The sink knows it by its last byte.
const FORBIDDEN: &str = "forbidden!";

#[derive(Clone, Copy)]
pub enum Flows {
    Udp(u32),
    Tcp(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Opening,
    Ordinary,
    Forbidden,
}

impl Flows {
    /// One frame of each flow, in an order that no cache can predict.
    fn frames(self, next_hop: Mac, kind: Kind) -> Vec<[u8; FRAME]> {
        let (Self::Udp(count) | Self::Tcp(count)) = self;
        let ending = if kind == Kind::Forbidden { FORBIDDEN } else { "acceptable" };
        let frame = |flow: u32| {
            let (host, port) =
                ([10, 1, 0, 1 + (flow % INSIDE_HOSTS) as u8], 1024 + (flow / INSIDE_HOSTS) as u16);
            let ip = PacketBuilder::ethernet2(Mac::CLIENT.0, next_hop.0).ipv4(host, [203, 0, 113, 2], 64);
            let mut frame = [0; FRAME];
            let out = &mut frame.as_mut_slice();
            match (self, kind) {
                (Self::Udp(_), _) => {
                    ip.udp(port, 5001).write(out, format!("a datagram: {ending}").as_bytes())
                }
                (Self::Tcp(_), Kind::Opening) => ip.tcp(port, 5001, 1000, 65535).syn().write(out, &[]),
                (Self::Tcp(_), _) => ip.tcp(port, 5001, 1001, 65535).ack(1).write(out, ending.as_bytes()),
            }
            .expect("it fits");
            frame
        };
        let mut frames: Vec<_> = (0..count).map(frame).collect();
        fastrand::Rng::with_seed(kind as u64).shuffle(&mut frames);
        frames
    }
}

/// One contender between a source and a sink.
pub struct Rig<'a> {
    contender: Contender,
    firewall: Firewall<'a>,
    source: OwnedFd,
    client: Probe<'a>,
    server: Probe<'a>,
    timed: Threads,
    frames: Vec<[u8; FRAME]>,
}

fn packet_socket(host: &Host, device: &str) -> Result<OwnedFd> {
    host.enter(|| {
        let mut addresses = getifaddrs()?.filter(|found| found.interface_name == device);
        let address =
            addresses.find_map(|found| found.address?.as_link_addr().copied()).context("no device")?;
        let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::SndBufForce, &(1 << 20))?;
        bind(socket.as_raw_fd(), &address)?;
        anyhow::Ok(socket)
    })
}

impl<'a> Rig<'a> {
    pub fn new(contender: Contender, lab: &'a Lab, job: Job, flows: Flows) -> Result<Self> {
        // Without XDP, only GRO gives a veth the receive queue that a NIC has.
        lab.firewall.run("ethtool -K lan gro on; ethtool -K wan gro on")?;
        let firewall = Firewall::start(contender, &lab.firewall, job)?;

        // Frames cross one more veth, so that they reach the firewall raw, as from a NIC.
        lab.client.sysctl("ipv6.conf.default.disable_ipv6", 1)?;
        lab.client.run("ip link add source up type veth peer name raw; ip link set raw up")?;
        let (mut client, mut server) = (Probe::load(&lab.client)?, Probe::load(&lab.server)?);
        client.redirect("raw", "eth0")?;
        client.attach("sink", "eth0")?;
        server.attach("sink", "eth0")?;

        let mut timed = firewall.threads()?;
        for port in ["lan", "wan"] {
            timed.0.extend(Threads::receiving_on(&lab.firewall, port)?.0);
        }
        timed.confine(&lab.firewall)?;
        for (host, device) in [(&lab.client, "raw"), (&lab.client, "eth0"), (&lab.server, "eth0")] {
            Threads::receiving_on(host, device)?.confine(host)?;
        }
        let (source, frames) =
            (packet_socket(&lab.client, "source")?, flows.frames(contender.next_hops()[0], Kind::Ordinary));
        Ok(Self { contender, firewall, source, client, server, timed, frames })
    }

    fn send(&self, frames: &[[u8; FRAME]]) -> Result<()> {
        frames
            .iter()
            .try_for_each(|frame| Ok(send(self.source.as_raw_fd(), frame, MsgFlags::empty()).map(drop)?))
    }

    /// Sends each burst once all of the one before has reached `sink`.
    fn deliver(&self, frames: &[[u8; FRAME]], sink: &Probe) -> Result<()> {
        let mut due = sink.get(Cell::Arrived)?;
        for burst in frames.chunks(BURST) {
            self.send(burst)?;
            due += burst.len() as u64;
            let sent = Instant::now();
            while let missing @ 1.. = due.saturating_sub(sink.get(Cell::Arrived)?) {
                ensure!(sent.elapsed() < LOSS_WAIT, "{missing} packets of a burst were lost");
                thread::yield_now();
            }
        }
        Ok(())
    }

    pub fn establish(&self, flows: Flows) -> Result<()> {
        self.server.set(Cell::Answering, 1)?;
        self.deliver(&flows.frames(self.contender.next_hops()[0], Kind::Opening), &self.client)?;
        self.server.set(Cell::Answering, 0)?;
        // A firewall may wait for a few packets before it thinks a flow worth offloading.
        (0..(LEAST_PACKETS / self.frames.len()).max(3))
            .try_for_each(|_| self.deliver(&self.frames, &self.server))
    }

    /// Nanoseconds for each packet.
    pub fn measure(&self, job: Job) -> Result<f64> {
        let passes = LEAST_PACKETS.div_ceil(self.frames.len());
        let (packets, translated) = ((passes * self.frames.len()) as u64, self.server.get(Cell::Translated)?);
        let spent = self.firewall.checking_path(|| {
            let before = self.timed.run_time()?;
            (0..passes).try_for_each(|_| self.deliver(&self.frames, &self.server))?;
            Ok(self.timed.run_time()? - before)
        })?;
        let translates = !self.contender.is_bare() && matches!(job, Job::Masquerade | Job::Pool);
        let translated = self.server.get(Cell::Translated)? - translated;
        ensure!(translated == packets * u64::from(translates), "{translated} of {packets} were translated");
        Ok(spent.as_nanos() as f64 / packets as f64)
    }

    /// Shows that the flows that were measured are still being inspected.
    fn check_rules(&self, flows: Flows) -> Result<()> {
        let forbidden = flows.frames(self.contender.next_hops()[0], Kind::Forbidden);
        self.send(&forbidden[..BURST / 2])?;
        thread::sleep(Duration::from_millis(200));
        let passed = self.server.get(Cell::Forbidden)?;
        let expected = if self.contender.is_bare() { BURST / 2 } else { 0 };
        ensure!(passed == expected as u64, "{passed} forbidden packets arrived");
        Ok(())
    }
}

/// On a thread of its own, since that ends up confined to one CPU.
pub fn compare(peers: &[Contender], job: Job, flows: Flows) -> Result<Samples> {
    let outcome = thread::scope(|scope| scope.spawn(|| take_turns(peers, job, flows)).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn take_turns(peers: &[Contender], job: Job, flows: Flows) -> Result<Samples> {
    let contenders = Contender::against(peers);
    let labs = contenders.iter().map(|contender| contender.lab()).collect::<Result<Vec<_>>>()?;
    let mut rigs = Vec::new();
    for (&contender, lab) in contenders.iter().zip(&labs) {
        rigs.push(Rig::new(contender, lab, job, flows).context(contender)?);
    }
    // Only now, or the firewalls would inherit it.
    Threads::this().confine(&labs[0].client)?;
    rigs.iter().try_for_each(|rig| rig.establish(flows).context(rig.contender))?;
    let samples = Samples::take(Figure::cost("ns a packet"), &contenders, 7, |at| rigs[at].measure(job))?;
    let mut inspecting = rigs.iter().filter(|rig| matches!(job.of(rig.contender), Job::Inspect(_)));
    inspecting.try_for_each(|rig| rig.check_rules(flows).context(rig.contender))?;
    Ok(samples)
}
