//! CPU time for each small packet.
//!
//! A few cores cannot saturate a firewall from outside, and a steady trickle mostly measures wake-ups.
//! So the source, the firewall and the sink share one CPU and take turns with a burst, and only the
//! firewall's threads are timed, the kernel's receive work on its ports included.

use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, bind, send, socket};
use xskfw::lab::{Host, Lab};

use crate::contender::Contender;
use crate::firewall::{Firewall, Job};
use crate::probe::{Cell, Probe};
use crate::report::{Figure, Samples};
use crate::threads::Threads;
use crate::traffic::{Kind, Traffic};

/// Just under what a veth's ring holds.
const BURST: usize = 240;
/// The same for the sockets' rings, where a jumbo frame takes several places.
const JUMBO_BURST: usize = 40;
const LEAST_PACKETS: usize = 200_000;
const LOSS_WAIT: Duration = Duration::from_secs(5);

/// One contender between a source and a sink.
pub struct Rig<'a> {
    contender: Contender,
    firewall: Firewall<'a>,
    source: OwnedFd,
    client: Probe<'a>,
    server: Probe<'a>,
    timed: Threads,
    traffic: Traffic,
    frames: Vec<Vec<u8>>,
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
    pub fn new(contender: Contender, lab: &'a Lab, job: Job, traffic: Traffic) -> Result<Self> {
        // Without XDP, only GRO gives a veth the receive queue that a NIC has, so Suricata needs it here too.
        lab.firewall.run("ethtool -K lan gro on; ethtool -K wan gro on")?;
        let firewall = Firewall::start(contender, &lab.firewall, job)?;

        // Frames cross one more veth, so that they reach the firewall raw, as from a NIC.
        lab.client.sysctl("ipv6.conf.default.disable_ipv6", 1)?;
        let mtu = traffic.mtu();
        lab.client.run(&format!(
            "ip link add source up mtu {mtu} type veth peer name raw mtu {mtu}; ip link set raw up"
        ))?;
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
            (packet_socket(&lab.client, "source")?, traffic.frames(contender.next_hops()[0], Kind::Ordinary));
        Ok(Self { contender, firewall, source, client, server, timed, traffic, frames })
    }

    fn send(&self, frames: &[Vec<u8>]) -> Result<()> {
        frames
            .iter()
            .try_for_each(|frame| Ok(send(self.source.as_raw_fd(), frame, MsgFlags::empty()).map(drop)?))
    }

    /// Sends each burst once all of the one before has reached `sink`.
    fn deliver(&self, frames: &[Vec<u8>], sink: &Probe) -> Result<()> {
        let mut due = sink.get(Cell::Arrived)?;
        for burst in frames.chunks(if self.traffic.mtu() > 1500 { JUMBO_BURST } else { BURST }) {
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

    /// Confines the calling thread to the CPU that is measured.
    pub fn establish(&self) -> Result<()> {
        Threads::this().confine(self.client.host)?;
        self.server.set(Cell::Answering, 1)?;
        self.deliver(&self.traffic.frames(self.contender.next_hops()[0], Kind::Opening), &self.client)?;
        self.server.set(Cell::Answering, 0)?;
        // A firewall may wait for a few packets before it thinks a flow worth offloading.
        (0..(LEAST_PACKETS / self.frames.len()).max(3))
            .try_for_each(|_| self.deliver(&self.frames, &self.server))
    }

    /// Nanoseconds for each packet, over so many passes.
    fn time(&self, passes: usize) -> Result<f64> {
        let before = self.timed.run_time()?;
        (0..passes).try_for_each(|_| self.deliver(&self.frames, &self.server))?;
        Ok((self.timed.run_time()? - before).as_nanos() as f64 / (passes * self.frames.len()) as f64)
    }

    /// One pass, after another that warms the caches, and without the checks of [`Self::measure`].
    pub fn measure_briefly(&self) -> Result<f64> {
        self.time(1).and_then(|_| self.time(1))
    }

    /// Nanoseconds for each packet.
    pub fn measure(&self, job: Job) -> Result<f64> {
        let passes = LEAST_PACKETS.div_ceil(self.frames.len());
        let (packets, translated) = ((passes * self.frames.len()) as u64, self.server.get(Cell::Translated)?);
        let each = self.firewall.checking_path(|| self.time(passes))?;
        let translates = !self.contender.is_bare() && matches!(job, Job::Masquerade | Job::Pool);
        let translated = self.server.get(Cell::Translated)? - translated;
        ensure!(translated == packets * u64::from(translates), "{translated} of {packets} were translated");
        Ok(each)
    }

    /// Shows that the flows that were measured are still being inspected.
    fn check_rules(&self) -> Result<()> {
        let forbidden = self.traffic.frames(self.contender.next_hops()[0], Kind::Forbidden);
        self.send(&forbidden[..BURST / 2])?;
        thread::sleep(Duration::from_millis(200));
        let passed = self.server.get(Cell::Forbidden)?;
        let expected = if self.contender.is_bare() { BURST / 2 } else { 0 };
        ensure!(passed == expected as u64, "{passed} forbidden packets arrived");
        Ok(())
    }
}

/// Does `work` on a thread of its own, since that ends up confined to one CPU.
pub fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn compare(peers: &[Contender], job: Job, traffic: Traffic) -> Result<Samples> {
    apart(|| take_turns(peers, job, traffic))
}

fn take_turns(peers: &[Contender], job: Job, traffic: Traffic) -> Result<Samples> {
    let contenders = Contender::against(peers);
    let labs = contenders.iter().map(|contender| contender.lab_for(traffic)).collect::<Result<Vec<_>>>()?;
    let mut rigs = Vec::new();
    for (&contender, lab) in contenders.iter().zip(&labs) {
        rigs.push(Rig::new(contender, lab, job, traffic).context(contender)?);
    }
    // Only now, or the firewalls would inherit the one CPU.
    rigs.iter().try_for_each(|rig| rig.establish().context(rig.contender))?;
    let samples = Samples::take(Figure::cost("ns a packet"), &contenders, 7, |at| rigs[at].measure(job))?;
    // The sink looks for the forbidden text only at the end of the usual frame.
    let is_checked =
        |rig: &&Rig| matches!(job.of(rig.contender), Job::Inspect(_)) && traffic == Traffic::USUAL;
    rigs.iter().filter(is_checked).try_for_each(|rig| rig.check_rules().context(rig.contender))?;
    Ok(samples)
}
