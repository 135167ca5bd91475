//! The contenders, each set up for the same job in a lab of its own.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::eventfd::EventFd;
use xskfw::lab::{CLIENT, Daemon, Host, LAN, Lab, Layout, Process, SERVER, WAN, Wiring};
use xskfw::pipeline::BATCH;
use xskfw::ring::{self, Device, Rings};

use crate::probe::Probe;
use crate::threads::Threads;

pub const SURICATA_SETTINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/suricata.yaml");

/// Addresses behind the client, and the pool that they may be translated to.
pub const INSIDE: &str = "10.1.0.0/16";
const POOL: &str = "198.51.100.0/24";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Xskfw,
    /// The build of xskfw that `BASELINE` names.
    Baseline,
    /// xskfw with every kind of EVE record.
    FullEve,
    SuricataAfPacket,
    SuricataNfqueue,
    SuricataReplay,
    Nftables,
    BareAfXdp,
    BareXdp,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Xskfw => "xskfw",
            Self::Baseline => "xskfw, baseline",
            Self::FullEve => "xskfw, full EVE",
            Self::SuricataAfPacket => "Suricata, AF_PACKET",
            Self::SuricataNfqueue => "Suricata, NFQUEUE",
            Self::SuricataReplay => "Suricata",
            Self::Nftables => "nftables",
            Self::BareAfXdp => "bare AF_XDP",
            Self::BareXdp => "bare XDP",
        })
    }
}

impl Contender {
    /// xskfw, its baseline if there is one, and then `peers`.
    pub fn against(peers: &[Self]) -> Vec<Self> {
        let baseline = Self::Baseline.binary().map(|_| Self::Baseline);
        [Self::Xskfw].into_iter().chain(baseline).chain(peers.iter().copied()).collect()
    }

    /// Of the builds of xskfw.
    pub fn binary(self) -> Option<PathBuf> {
        match self {
            Self::Xskfw | Self::FullEve => Some(env!("CARGO_BIN_EXE_xskfw").into()),
            Self::Baseline => env::var_os("BASELINE").filter(|path| !path.is_empty()).map(PathBuf::from),
            _ => None,
        }
    }

    /// It only forwards, whatever the job.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::BareAfXdp | Self::BareXdp)
    }

    fn is_wire(self) -> bool {
        self.is_bare() || self == Self::SuricataAfPacket
    }

    /// The MAC address of the next hop, for the client and for the server.
    pub fn next_hops(self) -> [Mac; 2] {
        if self.is_wire() { [Mac::SERVER, Mac::CLIENT] } else { [Mac::LAN, Mac::WAN] }
    }

    pub fn lab(self) -> Result<Lab> {
        let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
        let Lab { client, firewall, server } = &lab;
        let [from_client, from_server] = self.next_hops();
        link(client, "eth0", Mac::CLIENT, (LAN.ipv4, from_client))?;
        link(firewall, "lan", Mac::LAN, (CLIENT.ipv4, Mac::CLIENT))?;
        link(firewall, "wan", Mac::WAN, (SERVER.ipv4, Mac::SERVER))?;
        link(server, "eth0", Mac::SERVER, (WAN.ipv4, from_server))?;
        firewall.run(&format!("ip route add {INSIDE} via {}", CLIENT.ipv4))?;
        firewall.sysctl("ipv4.ip_forward", u8::from(!self.is_wire()))?;
        Ok(lab)
    }
}

#[derive(Clone, Copy)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub const CLIENT: Self = Self([2, 0, 0, 0, 1, 2]);
    const LAN: Self = Self([2, 0, 0, 0, 1, 1]);
    const WAN: Self = Self([2, 0, 0, 0, 2, 1]);
    const SERVER: Self = Self([2, 0, 0, 0, 2, 2]);
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

fn link(host: &Host, device: &str, own: Mac, (neighbour, its): (IpAddr, Mac)) -> Result<()> {
    host.sysctl(&format!("ipv6.conf.{device}.disable_ipv6"), 1)?;
    host.run(&format!("ip link set {device} address {own}"))?;
    host.run(&format!("ip neighbour replace {neighbour} lladdr {its} dev {device} nud permanent")).map(drop)
}

#[derive(Clone, Copy)]
pub enum Job<'a> {
    /// Test every packet against these rules.
    Inspect(&'a str),
    /// Track connections and hide them behind the outside port's address.
    Masquerade,
    /// The same behind a pool of 256 addresses.
    Pool,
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
    Xskfw(Daemon<'a>),
    Suricata(Process),
    Nftables,
    Bare { _programs: Probe<'a>, forwarder: Option<Forwarder> },
}

impl<'a> Firewall<'a> {
    pub fn start(contender: Contender, host: &'a Host, job: Job) -> Result<Self> {
        let rules = if let Job::Inspect(rules) = job { rules } else { "" };
        if let Some(binary) = contender.binary() {
            return Self::xskfw(host, &binary, job, rules);
        }
        match contender {
            Contender::SuricataAfPacket => Self::suricata(host, "--af-packet", rules),
            Contender::SuricataNfqueue => {
                host.run("iptables-legacy -A FORWARD -j NFQUEUE")?;
                Self::suricata(host, "-q 0", rules)
            }
            Contender::Nftables => Self::nftables(host, job),
            _ => Self::bare(host, contender == Contender::BareAfXdp),
        }
    }

    fn xskfw(host: &'a Host, binary: &Path, job: Job, rules: &str) -> Result<Self> {
        let nat = match job {
            Job::Inspect(_) => "",
            Job::Masquerade => "--masquerade wan",
            Job::Pool => {
                host.write("/run/pool.toml", &format!("[[nat.source]]\nout = 'wan'\nto = '{POOL}'\n"))?;
                "-c /run/pool.toml"
            }
        };
        let daemon = Daemon::start(host, binary, &format!("--iface lan --iface wan {nat}"), rules)?;
        let forwarding = &daemon.status()?["forwarding"];
        ensure!(forwarding["kind"] == "direct", "xskfw is not forwarding directly: {forwarding}");
        Ok(Self::Xskfw(daemon))
    }

    fn suricata(host: &Host, capture: &str, rules: &str) -> Result<Self> {
        host.write("/run/rules", rules)?;
        let mut process =
            host.start(&format!("suricata -c '{SURICATA_SETTINGS}' -S /run/rules -l /run {capture}"))?;
        process.wait_for("started")?;
        Ok(Self::Suricata(process))
    }

    fn nftables(host: &Host, job: Job) -> Result<Self> {
        // Given the whole pool, the kernel puts several hosts on one address and then fails to find them ports.
        let one_each = format!("snat to ip saddr and 0.0.0.255 or {}", POOL.trim_end_matches("/24"));
        let translate = if let Job::Pool = job { &one_each } else { "masquerade" };
        let rules = format!(
            "table ip firewall {{
                chain forward {{
                    type filter hook forward priority filter; policy drop
                    ct state established,related accept
                    iif lan ct state new accept
                }}
                chain outbound {{
                    type nat hook postrouting priority srcnat
                    oif wan {translate}
                }}
            }}\n"
        );
        host.write("/run/rules", &rules)?;
        // GRO is on wherever a real port is; it is what makes the kernel fast at bulk transfers.
        host.run("nft -f /run/rules; ethtool -K lan gro on; ethtool -K wan gro on")?;
        // Flows wait while the other contenders are measured.
        host.sysctl("netfilter.nf_conntrack_udp_timeout", 300)?;
        Ok(Self::Nftables)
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
            Self::Xskfw(Daemon { process, .. }) | Self::Suricata(process) => {
                Threads::of_process(process.id())
            }
            Self::Bare { forwarder: Some(forwarder), .. } => Ok(forwarder.thread.clone()),
            _ => Ok(Threads::default()),
        }
    }

    /// Runs `traffic`, and checks that xskfw's packets took the way that the job implies.
    /// A peer has only the one way.
    pub fn checking_path<T>(&self, job: Job, traffic: impl FnOnce() -> Result<T>) -> Result<T> {
        let Self::Xskfw(daemon) = self else { return traffic() };
        let counts = || {
            let status = daemon.status()?;
            let count = |action| status["xdp"][action]["packets"].as_u64().context("no count in the status");
            anyhow::Ok([count("worker")?, count("offload")?, count("kernel")?])
        };
        let (before, outcome, after) = (counts()?, traffic()?, counts()?);
        let [worker, offloaded, kernel] = [0, 1, 2].map(|at| after[at] - before[at]);
        // A connection's first and last packets always go to a worker.
        let as_named = match job {
            Job::Inspect(_) => worker > 0 && offloaded + kernel == 0,
            Job::Masquerade | Job::Pool => offloaded > 20 * (worker + kernel),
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
