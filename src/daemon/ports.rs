//! Finds the ports, and says why one cannot be used.

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;

use crate::config::Config;
use crate::host::link::{self, XdpFeatures};
use crate::model::layout::MAX_QUEUES;
use crate::offload::{Attachment, Hook};
use crate::ring::Device;
use crate::route::Link;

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

pub fn find(config: &Config) -> Result<Vec<Port>> {
    let mut ports: Vec<Port> = Vec::new();
    for name in &config.interfaces {
        let port = Port::find(name, config)?;
        // The programs tell ports apart by these bits.
        if let Some(twin) = ports.iter().find(|other| other.link.ifindex as u16 == port.link.ifindex as u16) {
            bail!("{name} and {} have the same interface index; name only one of them", twin.link.name);
        }
        ports.push(port);
    }
    Ok(ports)
}

impl Port {
    fn find(name: &str, config: &Config) -> Result<Self> {
        let Some(link) = link::find(name)? else {
            let links = link::all()?.into_iter().filter(|link| link.mac.is_some());
            let names: Vec<_> = links.map(|link| link.name).take(32).collect();
            bail!(
                "there is no interface {name}; name one of this host's Ethernet ports: {}",
                names.join(", ")
            );
        };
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
        let set_queues = |count| match driver.as_str() {
            "veth" => format!("ethtool -L {name} rx {count} tx {count}"),
            _ => format!("ethtool -L {name} combined {count}"),
        };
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
