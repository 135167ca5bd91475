//! Finds the ports, and says why one cannot be used.

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use nix::errno::Errno;

use crate::config::Config;
use crate::host::link::{self, XdpFeatures};
use crate::model::layout::{MAX_PORTS, MAX_QUEUES};
use crate::offload::{Attachment, Hook};
use crate::ring::Device;
use crate::route::{Link, Routing};

/// The helper pair must carry a port's largest frame and a trailer.
pub const HELPER_MTU: u32 = 16_384;
const MAX_MTU: u32 = 16_000;
/// What fits into one page beside XDP's own room, as every driver manages.
const SINGLE_BUFFER_MTU: u32 = 1500;

#[derive(Clone, Debug)]
pub struct Port {
    pub link: Link,
    pub driver: String,
    /// Every receive queue gets a socket, however few were asked for.
    pub queues: u32,
    pub xdp: Hook,
    pub zero_copy: bool,
}

pub fn is_group(link: &Link) -> bool {
    matches!(link.kind.as_str(), "bond" | "bridge")
}

/// A bond or a bridge stands for its members, and any other interface for itself.
pub fn members(name: &str, links: &[Link]) -> Result<Vec<Link>> {
    let (mut unseen, mut ports) = (vec![named(name, links)?], Vec::new());
    while let Some(link) = unseen.pop() {
        if !is_group(&link) {
            ports.push(link);
            continue;
        }
        let members: Vec<_> = links.iter().filter(|member| member.master == Some(link.ifindex)).collect();
        ensure!(
            !members.is_empty(),
            "{} has no members yet; add them first, or name the ports themselves",
            link.name
        );
        unseen.extend(members.into_iter().rev().cloned());
    }
    Ok(ports)
}

/// Makes ports of the links, unless they cannot be held together.
pub fn check(links: impl IntoIterator<Item = Link>, config: &Config) -> Result<Vec<Port>> {
    let mut ports = Vec::<Port>::new();
    for link in links {
        // The programs tell ports apart by these bits.
        if let Some(twin) = ports.iter().find(|other| other.link.ifindex as u16 == link.ifindex as u16) {
            bail!(
                "{} and {} have the same interface index; name only one of them",
                link.name,
                twin.link.name
            );
        }
        ports.push(Port::new(link, config)?);
    }
    ensure!(ports.len() <= MAX_PORTS, "these are {} ports, but xskfw holds at most {MAX_PORTS}", ports.len());
    ensure!(!config.wire || ports.len() == 2, "a wire joins two ports, not bonds or bridges of them");
    Ok(ports)
}

fn named(name: &str, links: &[Link]) -> Result<Link> {
    link::find(name)?.ok_or_else(|| {
        let names: Vec<_> =
            links.iter().filter(|link| link.mac.is_some()).map(|link| &*link.name).take(32).collect();
        anyhow!("there is no interface {name}; name one of this host's Ethernet ports: {}", names.join(", "))
    })
}

/// Refuses a wire that would cut the host off.
pub fn check_wire(ports: &[Port], routing: &Routing) -> Result<()> {
    for Port { link, .. } in ports {
        let name = &link.name;
        let is_in_use = |net: &IpNet| !matches!(net, IpNet::V6(net) if net.addr().is_unicast_link_local());
        if let Some(net) = routing.prefixes(link.ifindex).find(is_in_use) {
            bail!(
                "{name} has an address in {net}, but a wire carries nothing for the host; remove it: ip address flush dev {name}"
            );
        }
        ensure!(
            link.master.is_none(),
            "{name} belongs to a bond or a bridge; free it: ip link set {name} nomaster"
        );
    }
    Ok(())
}

pub fn queue_command(name: &str, driver: &str, count: u32) -> String {
    match driver {
        "veth" => format!("ethtool -L {name} rx {count} tx {count}"),
        _ => format!("ethtool -L {name} combined {count}"),
    }
}

impl Port {
    fn new(link: Link, config: &Config) -> Result<Self> {
        let name = &link.name;
        ensure!(link.mac.is_some(), "{name} is not an Ethernet port; name the port that carries its traffic");
        ensure!(
            link.mtu <= MAX_MTU,
            "{name} has MTU {}, and xskfw takes at most {MAX_MTU}; lower it: ip link set {name} mtu 9000",
            link.mtu
        );
        let queues =
            link::queues(link.ifindex).with_context(|| format!("cannot count the queues of {name}"))?;
        let (has, wanted) = (queues.current, config.queues.unwrap_or(1));
        let driver = link::driver(&link).unwrap_or_else(|_| link.kind.clone());
        let set_queues = |count| queue_command(name, &driver, count);
        if has < wanted {
            let fix = match wanted <= queues.max {
                true => format!("run `{}`, or use --queues {has}", set_queues(wanted)),
                false => format!("it can have at most {}, so use --queues {has}", queues.max),
            };
            bail!("{name} has {has} receive queue(s), and {wanted} were asked for; {fix}");
        }
        ensure!(
            has as usize <= MAX_QUEUES,
            "{name} has {has} queues, and xskfw serves at most {MAX_QUEUES}; run `{}`",
            set_queues(MAX_QUEUES as u32)
        );
        let features =
            link::xdp_features(link.ifindex).with_context(|| format!("cannot ask {name} about XDP"))?;
        let native = features.contains(XdpFeatures::NATIVE | XdpFeatures::REDIRECTS);
        Ok(Self {
            link,
            driver,
            queues: has,
            xdp: if native { Hook::Xdp } else { Hook::GenericXdp },
            zero_copy: native && features.contains(XdpFeatures::ZERO_COPY),
        })
    }

    /// For a port that cannot switch this offload off. A virtual device only says so, and has nothing to strip.
    pub fn check_stripping(&self, offload: &str) -> Result<()> {
        let (name, driver) = (&self.link.name, &self.driver);
        ensure!(
            !self.link.kind.is_empty(),
            "the {driver} driver of {name} strips VLAN tags ({offload}) and cannot stop, so xskfw could not tell VLANs apart; use another port"
        );
        Ok(())
    }

    pub fn device(&self) -> Device {
        let Link { name, mtu, .. } = self.link.clone();
        Device { name, mtu, queues: self.queues, offers_zero_copy: self.zero_copy }
    }

    /// Whether a sender's frames can reach it without having crossed a wire.
    pub fn is_virtual(&self) -> bool {
        !self.link.kind.is_empty() || self.driver == "virtio_net"
    }

    pub fn explain(&self, Attachment { hook, error, .. }: Attachment) -> anyhow::Error {
        let (Link { name, mtu, .. }, driver) = (&self.link, &self.driver);
        match (hook, Errno::from_raw(error.raw_os_error().unwrap_or(0))) {
            (Hook::Ingress | Hook::Egress, _) => {
                anyhow!("cannot attach a tc program to {name}: {error}; the kernel needs CONFIG_NET_XGRESS")
            }
            (_, Errno::EBUSY | Errno::EEXIST) => anyhow!(
                "{name} already has an XDP program; stop its owner, or remove it with `ip link set {name} xdp off` \
                 (or `xskfw detach`, if it is another instance's)"
            ),
            (_, Errno::ENOSPC) if driver == "veth" => anyhow!(
                "{name} has fewer receive queues than its peer has transmit queues; even them out with `ethtool -L`"
            ),
            (_, errno) if errno == Errno::ERANGE || *mtu > SINGLE_BUFFER_MTU => anyhow!(
                "the {driver} driver refuses XDP on {name} at this MTU; lower it, on both ends of the link: \
                 ip link set {name} mtu {SINGLE_BUFFER_MTU}"
            ),
            _ => anyhow!("the {driver} driver refuses XDP on {name}: {error}; `dmesg` may say why"),
        }
    }
}
