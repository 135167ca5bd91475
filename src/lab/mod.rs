//! A client, a firewall and a server in namespaces of their own, for the demo, tests and benchmarks.
//!
//! ```text
//! client eth0 ------- lan  firewall  wan ------- eth0 server
//!     10.0.1.2     10.0.1.1      203.0.113.1     203.0.113.2
//!    fd00:1::2    fd00:1::1    2001:db8:2::1   2001:db8:2::2
//! ```

mod crowd;
mod daemon;
mod forger;
mod host;
mod process;
mod reloads;
mod site;
mod trickle;
mod web;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use crowd::Crowd;
pub use daemon::Daemon;
pub use forger::Forger;
pub use host::Host;
pub use process::Process;
pub use reloads::{Reloads, early_and_late};
pub use site::{Node, PAIRED, Site};
pub use trickle::Trickle;
pub use web::WebServer;

/// Long enough for an emulated or overloaded machine; only a failure waits it out.
pub const PATIENCE: Duration = Duration::from_mins(1);

/// Returns whether the condition came true within [`PATIENCE`].
pub fn wait_until(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    true
}

/// One interface's two addresses.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub ipv4: IpAddr,
    pub ipv6: IpAddr,
}

impl Addresses {
    const fn inside(host: u8) -> Self {
        let ipv6 = Ipv6Addr::new(0xfd00, 1, 0, 0, 0, 0, 0, host as u16);
        Self { ipv4: IpAddr::V4(Ipv4Addr::new(10, 0, 1, host)), ipv6: IpAddr::V6(ipv6) }
    }

    const fn outside(host: u8) -> Self {
        let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, host as u16);
        Self { ipv4: IpAddr::V4(Ipv4Addr::new(203, 0, 113, host)), ipv6: IpAddr::V6(ipv6) }
    }

    pub const fn both(self) -> [IpAddr; 2] {
        [self.ipv4, self.ipv6]
    }

    /// The one of the same family as `other`.
    pub const fn like(self, other: IpAddr) -> IpAddr {
        if other.is_ipv6() { self.ipv6 } else { self.ipv4 }
    }
}

pub const CLIENT: Addresses = Addresses::inside(2);
pub const LAN: Addresses = Addresses::inside(1);
pub const WAN: Addresses = Addresses::outside(1);
pub const SERVER: Addresses = Addresses::outside(2);

/// How the firewall's ports are joined to the client and the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// Veth pairs as the kernel makes them: checksums arrive unfinished, and XDP cannot redirect to them.
    Untouched,
    /// Veth pairs whose far ends behave like a NIC's link partner.
    Tuned,
    /// The NICs of a test guest, cabled eth0 to eth1 and eth2 to eth3. They move into the lab.
    GuestNics,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub wiring: Wiring,
    pub queues: u32,
    pub mtu: u32,
}

impl Layout {
    pub const fn new(wiring: Wiring, queues: u32) -> Self {
        Self { wiring, queues, mtu: 1500 }
    }
}

pub struct Lab {
    pub client: Host,
    pub firewall: Host,
    pub server: Host,
}

impl Lab {
    /// Builds the three hosts, with the firewall as a plain Linux router.
    pub fn new(layout: Layout) -> Result<Self> {
        let lab = Self { client: Host::bare()?, firewall: Host::bare()?, server: Host::bare()? };
        lab.firewall.forward()?;
        let sides = [("lan", LAN, &lab.client, CLIENT), ("wan", WAN, &lab.server, SERVER)];
        for (side, (port, gateway, end, addresses)) in sides.into_iter().enumerate() {
            lab.cable(layout, side, port, end)?;
            configure(&lab.firewall, port, gateway, layout.mtu)?;
            configure(end, "eth0", addresses, layout.mtu)?;
            end.run(&format!(
                "ip route add default via {}; ip route add default via {}",
                gateway.ipv4, gateway.ipv6
            ))?;
        }
        lab.wait_for_carrier()?;
        Ok(lab)
    }

    pub fn wait_for_carrier(&self) -> Result<()> {
        let ends = [
            (&self.client, "eth0"),
            (&self.firewall, "lan"),
            (&self.firewall, "wan"),
            (&self.server, "eth0"),
        ];
        ends.into_iter().try_for_each(|(host, name)| host.wait_for_carrier(name))
    }

    fn cable(&self, layout: Layout, side: usize, port: &str, end: &Host) -> Result<()> {
        let Layout { wiring, queues, .. } = layout;
        if wiring == Wiring::GuestNics {
            ensure!(in_guest(), "only a test guest's NICs may be moved into a lab");
            for (nic, host, name) in [(2 * side, &self.firewall, port), (2 * side + 1, end, "eth0")] {
                let mut command = std::process::Command::new("ip");
                command.args([
                    "link",
                    "set",
                    &format!("eth{nic}"),
                    "netns",
                    &host.network_path(),
                    "name",
                    name,
                ]);
                Process::spawn(command)?.finish()?;
                host.run(&format!("ethtool -L {name} combined {queues}"))?;
            }
            return Ok(());
        }
        // The kernel reports the carrier late, by up to a second, if both ends have the same index.
        let (index, queues) = (10 + side, format!("numrxqueues {queues} numtxqueues {queues}"));
        let peer = format!("name eth0 index 2 {queues} netns {}", end.network_path());
        self.firewall.run(&format!("ip link add {port} index {index} {queues} type veth peer {peer}"))?;
        if wiring == Wiring::Tuned {
            end.run("ethtool -K eth0 gro on tso off tx off").context("the lab needs `ethtool`")?;
        }
        Ok(())
    }
}

/// Whether this is a guest that scripts/guest started.
pub fn in_guest() -> bool {
    std::fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains("xskfw.guest"))
}

fn configure(host: &Host, name: &str, Addresses { ipv4, ipv6 }: Addresses, mtu: u32) -> Result<()> {
    let addresses = format!("ip address add {ipv4}/24 dev {name}; ip address add {ipv6}/64 dev {name} nodad");
    host.run(&format!("ip link set {name} mtu {mtu} up; {addresses}")).map(drop)
}
