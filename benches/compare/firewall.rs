//! Sets each contender up for the same job.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::eventfd::EventFd;
use xskfw::lab::{Daemon, Host, Process};
use xskfw::model::Path;
use xskfw::pipeline::BATCH;
use xskfw::ring::{self, Device, Rings};

use crate::contender::{Contender, Joint};
use crate::probe::Probe;
use crate::threads::Threads;

pub const SURICATA_SETTINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/suricata.yaml");

const POOL: &str = "198.51.100.0/24";

#[derive(Clone, Copy)]
pub enum Job<'a> {
    /// Test every packet against these rules.
    Inspect(&'a str),
    /// Only track connections.
    Track,
    /// Track connections and hide them behind the outside port's address.
    Masquerade,
    /// The same behind a pool of 256 addresses.
    Pool,
}

impl Job<'_> {
    /// To keep its flows on the `inspect` path, a contender needs rules.
    pub fn of(self, contender: Contender) -> Self {
        if let Contender::On(_, Path::Inspect) = contender { Self::Inspect(crate::TWO_RULES) } else { self }
    }
}

/// How many connections conntrack holds without evicting any. Only the machine's own namespace may raise it.
pub fn conntrack_room() -> Result<u32> {
    let host = Host::new()?;
    // The setting appears once something has used conntrack.
    host.run("nft 'table ip probe { chain probe { ct state new; }; }'")?;
    Ok(host.read("/proc/sys/net/netfilter/nf_conntrack_max")?.trim().parse::<u32>()? / 1000 * 1000)
}

/// A running contender.
pub enum Firewall<'a> {
    /// With the path that its flows should take.
    Xskfw(Daemon<'a>, Path),
    Suricata(Process),
    Nftables(&'a Host),
    Bare {
        _programs: Probe<'a>,
        forwarder: Option<Forwarder>,
    },
}

impl<'a> Firewall<'a> {
    pub fn start(contender: Contender, host: &'a Host, job: Job) -> Result<Self> {
        let job = job.of(contender);
        let rules = if let Job::Inspect(rules) = job { rules } else { "" };
        // GRO is on wherever a real port is. Suricata's manual has it switched off for real streams.
        if !matches!(contender, Contender::SuricataAfPacket | Contender::SuricataNfqueue) {
            host.run("ethtool -K lan gro on; ethtool -K wan gro on")?;
        }
        if let Some(binary) = contender.binary() {
            return Self::xskfw(host, &binary, contender, job, rules);
        }
        match contender {
            Contender::SuricataAfPacket => Self::suricata(host, "--af-packet", rules),
            Contender::SuricataNfqueue => {
                host.run("iptables-legacy -A FORWARD -j NFQUEUE")?;
                Self::suricata(host, "-q 0", rules)
            }
            Contender::Nftables => Self::nftables(host, job),
            Contender::LinuxBridge => {
                host.sysctl("bridge.bridge-nf-call-iptables", 1).context("run `modprobe br_netfilter`")?;
                Self::nftables(host, job)
            }
            _ => Self::bare(host, contender == Contender::BareAfXdp),
        }
    }

    fn xskfw(
        host: &'a Host,
        binary: &std::path::Path,
        contender: Contender,
        job: Job,
        rules: &str,
    ) -> Result<Self> {
        let mut arguments = String::from("--iface lan");
        if contender.joint() != Joint::OnePort {
            arguments += " --iface wan";
        }
        match job {
            Job::Inspect(_) | Job::Track => {}
            Job::Masquerade => arguments += " --masquerade wan",
            Job::Pool => {
                host.write("/run/pool.toml", &format!("[[nat.source]]\nout = 'wan'\nto = '{POOL}'\n"))?;
                arguments += " -c /run/pool.toml";
            }
        }
        if contender.joint() == Joint::Wire {
            arguments += " --wire";
        }
        let path = match (contender, job) {
            (Contender::On(_, path @ (Path::Local | Path::Kernel)), _) => {
                arguments += &format!(" --set bypass.path={path}");
                path
            }
            (_, Job::Inspect(_)) => Path::Inspect,
            _ => Path::Offload,
        };
        let daemon = Daemon::start(host, binary, &arguments, rules)?;
        let forwarding = &daemon.status()?["forwarding"];
        let kind = if contender.joint() == Joint::OnePort { "kernel" } else { "direct" };
        ensure!(forwarding["kind"] == kind, "xskfw's forwarding is not {kind}: {forwarding}");
        Ok(Self::Xskfw(daemon, path))
    }

    fn suricata(host: &Host, capture: &str, rules: &str) -> Result<Self> {
        host.write("/run/rules", rules)?;
        let mut process =
            host.start(&format!("suricata -c '{SURICATA_SETTINGS}' -S /run/rules -l /run {capture}"))?;
        process.wait_for("started")?;
        Ok(Self::Suricata(process))
    }

    fn nftables(host: &'a Host, job: Job) -> Result<Self> {
        // Given the whole pool, the kernel puts several hosts on one address and then fails to find them ports.
        let one_each = format!("snat ip to ip saddr and 0.0.0.255 or {}", POOL.trim_end_matches("/24"));
        let translate =
            |how| format!("chain outbound {{ type nat hook postrouting priority srcnat; oif wan {how}; }}");
        let nat = match job {
            Job::Inspect(_) | Job::Track => String::new(),
            Job::Masquerade => translate("masquerade"),
            Job::Pool => translate(&one_each),
        };
        let rules = format!(
            "table inet firewall {{
                chain forward {{
                    type filter hook forward priority filter; policy drop
                    ct state established,related accept
                    ip saddr 10.0.0.0/8 ct state new accept
                    ip6 saddr fd00::/8 ct state new accept
                }}
                {nat}
            }}\n"
        );
        host.write("/run/rules", &rules)?;
        host.run("nft -f /run/rules")?;
        // Flows wait while the other contenders are measured.
        host.sysctl("netfilter.nf_conntrack_udp_timeout", 300)?;
        Ok(Self::Nftables(host))
    }

    fn bare(host: &'a Host, through_sockets: bool) -> Result<Self> {
        const PORTS: [&str; 2] = ["lan", "wan"];
        let mut programs = Probe::load(host)?;
        if !through_sockets {
            programs.redirect("lan", "wan")?;
            programs.redirect("wan", "lan")?;
            return Ok(Self::Bare { _programs: programs, forwarder: None });
        }
        let devices =
            PORTS.map(|name| Device { name: name.into(), queues: 1, mtu: 1500, offers_zero_copy: false });
        let rings = host.enter(|| ring::bind(&devices, 1))?.rings.pop().context("no rings")?;
        for (device, _, socket) in rings.sockets() {
            programs.lead(PORTS[device], "to_socket", "sockets", socket.as_raw_fd() as u32)?;
        }
        Ok(Self::Bare { _programs: programs, forwarder: Some(Forwarder::start(rings)?) })
    }

    /// Those outside the kernel.
    pub fn threads(&self) -> Result<Threads> {
        match self {
            Self::Xskfw(Daemon { process, .. }, _) | Self::Suricata(process) => {
                Threads::of_process(process.id())
            }
            Self::Bare { forwarder: Some(forwarder), .. } => Ok(forwarder.thread.clone()),
            _ => Ok(Threads::default()),
        }
    }

    /// Runs `traffic`, and checks that its packets took the way that was meant.
    pub fn checking_path<T>(&self, traffic: impl FnOnce() -> Result<T>) -> Result<T> {
        let (daemon, path) = match self {
            Self::Xskfw(daemon, path) => (daemon, path),
            Self::Nftables(host) => {
                let outcome = traffic()?;
                let tracked = host.read("/proc/sys/net/netfilter/nf_conntrack_count")?;
                ensure!(tracked.trim() != "0", "conntrack saw nothing");
                return Ok(outcome);
            }
            _ => return traffic(),
        };
        let counts = || {
            let status = daemon.status()?;
            let count = |action| status["xdp"][action]["packets"].as_u64().context("no count in the status");
            anyhow::Ok([count("worker")?, count("offload")?, count("kernel")?])
        };
        let (before, outcome, after) = (counts()?, traffic()?, counts()?);
        let [worker, offloaded, kernel] = [0, 1, 2].map(|at| after[at] - before[at]);
        // A connection's first and last packets always go to a worker.
        let as_named = match path {
            Path::Offload => offloaded > 20 * (worker + kernel),
            Path::Kernel => kernel > 20 * (worker + offloaded),
            _ => worker > 0 && offloaded + kernel == 0,
        };
        ensure!(
            as_named,
            "{worker} packets went to the worker, {offloaded} were offloaded, {kernel} went to the kernel"
        );
        Ok(outcome)
    }
}

/// xskfw's rings with nothing between receiving and transmitting.
pub struct Forwarder {
    thread: Threads,
    stop: Arc<AtomicBool>,
}

impl Forwarder {
    fn start(mut rings: Rings) -> Result<Self> {
        let (stop, never) = (Arc::new(AtomicBool::new(false)), EventFd::new()?);
        let (stopped, (announce, announced)) = (stop.clone(), crossbeam_channel::bounded(1));
        thread::spawn(move || {
            let _ = announce.send(Threads::this());
            let mut batch = Vec::new();
            while !stopped.load(Relaxed) {
                for socket in 0..rings.socket_count() {
                    rings.receive::<BATCH>(socket, |device, packet| batch.push((1 - device, packet)));
                }
                if batch.is_empty() {
                    rings.wait(never.as_fd(), Duration::from_millis(250));
                }
                // What a full ring refuses shows as loss at the sink.
                batch.drain(..).for_each(|(device, packet)| drop(rings.transmit(device, packet, &[])));
                rings.flush();
            }
        });
        Ok(Self { thread: announced.recv()?, stop })
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}
