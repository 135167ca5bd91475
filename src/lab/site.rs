//! Several firewalls side by side, as in examples/failover.
//!
//! ```text
//! client ---- lan switch ---- node 11, 12, ... ---- wan switch ---- server
//!                                   |
//!                              sync switch
//! ```

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};

use super::{Addresses, CLIENT, Daemon, Host, Process, SERVER, configure, wait_until};

const SWITCHES: [&str; 3] = ["lan", "wan", "sync"];
const CONNTRACKD: &str = include_str!("../../examples/failover/conntrackd.conf");
const KEEPALIVED: &str = include_str!("../../examples/failover/keepalived.conf");
pub const PAIRED: &str = include_str!("../../examples/failover/xskfw.toml");

pub struct Site {
    pub client: Host,
    pub server: Host,
    switches: Host,
    cables: AtomicU32,
}

/// A firewall that has only just been switched on.
pub struct Node {
    pub host: Host,
    /// What its addresses end in: 11 for the first.
    pub number: u8,
    cables: Vec<String>,
}

impl Site {
    /// The client has [`Self::clients`] too, and no default route yet.
    pub fn new() -> Result<Self> {
        let site =
            Self { client: Host::bare()?, server: Host::bare()?, switches: Host::bare()?, cables: 0.into() };
        for name in SWITCHES {
            site.switches.run(&format!("ip link add {name} up type bridge mcast_snooping 0"))?;
        }
        for (host, switch, addresses) in [(&site.client, "lan", CLIENT), (&site.server, "wan", SERVER)] {
            site.cable(host, "eth0", switch)?;
            configure(host, "eth0", addresses, 1500)?;
        }
        let more = Self::clients().map(|address| format!("ip address add {address}/24 dev eth0"));
        site.client.run(&more.join("; "))?;
        Ok(site)
    }

    pub fn clients() -> [IpAddr; 24] {
        std::array::from_fn(|number| Ipv4Addr::new(10, 0, 1, 100 + number as u8).into())
    }

    /// Returns the name of its end in the switch.
    fn cable(&self, host: &Host, port: &str, switch: &str) -> Result<String> {
        let number = 100 + 2 * self.cables.fetch_add(1, Ordering::Relaxed);
        let peer = format!("name {port} index {} netns {}", number + 1, host.network_path());
        self.switches.run(&format!(
            "ip link add cable{number} index {number} master {switch} up type veth peer {peer}
             ethtool -K cable{number} gro on tso off tx off"
        ))?;
        Ok(format!("cable{number}"))
    }

    pub fn node(&self, number: u8) -> Result<Node> {
        let host = Host::bare()?;
        host.forward()?;
        let cables = SWITCHES.iter().map(|name| self.cable(&host, name, name)).collect::<Result<_>>()?;
        configure(&host, "lan", Addresses::inside(number), 1500)?;
        configure(&host, "wan", Addresses::outside(number), 1500)?;
        host.run(&format!("ip address add 192.168.255.{number}/24 dev sync; ip link set sync up"))?;
        SWITCHES.iter().try_for_each(|name| host.wait_for_carrier(name))?;
        Ok(Node { host, number, cables })
    }

    /// Nothing that the node sends arrives any more, so it cannot say goodbye.
    pub fn unplug(&self, node: &Node) -> Result<()> {
        let commands: String =
            node.cables.iter().map(|cable| format!("link set {cable} nomaster\n")).collect();
        self.switches.run(&format!("printf '{commands}' | ip -batch -")).map(drop)
    }
}

impl Node {
    pub fn xskfw(&self, binary: &Path, settings: &str, arguments: &str, rules: &str) -> Result<Daemon<'_>> {
        self.host.write("/run/xskfw.toml", settings)?;
        Daemon::start(&self.host, binary, &format!("-c /run/xskfw.toml {arguments}"), rules)
    }

    /// Starts all three, in the order of a boot.
    pub fn boot(
        &self,
        binary: &Path,
        settings: &str,
        arguments: &str,
        rules: &str,
    ) -> Result<(Daemon<'_>, [Process; 2])> {
        Ok((self.xskfw(binary, settings, arguments, rules)?, [self.conntrackd()?, self.keepalived(binary)?]))
    }

    /// With the example's configuration, where conntrackd and xskfw look for it by themselves.
    pub fn conntrackd(&self) -> Result<Process> {
        let swap = |text: &str| match self.number {
            11 => text.into(),
            _ => text.replace("255.11", "255.x").replace("255.12", "255.11").replace("255.x", "255.12"),
        };
        self.host.run("mount -t tmpfs tmpfs /etc/conntrackd; rm -f /run/conntrackd.*")?;
        self.host.write("/etc/conntrackd/conntrackd.conf", &swap(CONNTRACKD))?;
        let process = self.host.start("conntrackd")?;
        let answers = || self.host.succeeds("conntrackd -s").unwrap_or(false);
        ensure!(wait_until(answers), "no answer from {}", process.transcript());
        Ok(process)
    }

    /// With the example's configuration.
    fn keepalived(&self, binary: &Path) -> Result<Process> {
        let text = KEEPALIVED
            .replace("/usr/bin/xskfw", &binary.to_string_lossy())
            .replace("priority 150", if self.number == 11 { "priority 150" } else { "priority 100" });
        self.host.write("/run/keepalived.conf", &text)?;
        // In a PID namespace, so that the processes that it forks end with it.
        self.host.start(
            "unshare --pid --kill-child keepalived --vrrp --dont-fork --log-console --no-syslog -f /run/keepalived.conf",
        )
    }

    pub fn virtual_addresses(&self) -> Result<usize> {
        Ok(self.host.run("ip -4 -oneline address show secondary")?.lines().count())
    }
}
