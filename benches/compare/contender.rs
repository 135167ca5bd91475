//! Who is measured, and the lab that each is given.

use std::net::IpAddr;
use std::path::PathBuf;
use std::{env, fmt};

use anyhow::Result;
use strum::Display;
use xskfw::lab::{CLIENT, Host, LAN, Lab, Layout, SERVER, WAN, Wiring};
use xskfw::model::Path;

use crate::traffic::Traffic;

/// Addresses behind the client.
const INSIDE: &str = "10.1.0.0/16";
const INSIDE_IPV6: &str = "fd00:1:0:1::/64";

/// How the firewall joins its two ports.
#[derive(Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Joint {
    Routed,
    /// Routed, with only the inside port held.
    #[strum(to_string = "one port")]
    OnePort,
    Wire,
    Bridged,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Xskfw,
    /// The build of xskfw that `BASELINE` names.
    Baseline,
    /// xskfw with every kind of EVE record.
    FullEve,
    /// xskfw with no automatic offload.
    KeepingAll,
    /// xskfw replaying on two CPUs.
    TwoWorkers,
    /// xskfw with capture compiled out of its programs.
    Untapped,
    /// xskfw while every frame is captured.
    Capturing,
    /// xskfw with its flows kept on one path.
    On(Joint, Path),
    SuricataAfPacket,
    SuricataNfqueue,
    SuricataReplay,
    Nftables,
    /// With the same rules, through br_netfilter.
    LinuxBridge,
    BareAfXdp,
    BareXdp,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Xskfw => "xskfw",
            Self::Baseline => "xskfw, baseline",
            Self::FullEve => "xskfw, full EVE",
            Self::KeepingAll => "xskfw, only-by-rule",
            Self::TwoWorkers => "xskfw, two workers",
            Self::Untapped => "without capture",
            Self::Capturing => "xskfw, capturing",
            Self::On(joint, path) => return f.pad(&format!("{joint}, {path}")),
            Self::LinuxBridge => "Linux bridge",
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
            Self::Xskfw | Self::FullEve | Self::KeepingAll | Self::TwoWorkers | Self::On(..) => {
                Some(env!("CARGO_BIN_EXE_xskfw").into())
            }
            Self::Baseline => env::var_os("BASELINE").filter(|path| !path.is_empty()).map(PathBuf::from),
            _ => None,
        }
    }

    /// It only forwards, whatever the job.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::BareAfXdp | Self::BareXdp)
    }

    pub fn joint(self) -> Joint {
        match self {
            Self::On(joint, _) => joint,
            Self::BareAfXdp | Self::BareXdp | Self::SuricataAfPacket => Joint::Wire,
            Self::LinuxBridge => Joint::Bridged,
            _ => Joint::Routed,
        }
    }

    fn routes(self) -> bool {
        matches!(self.joint(), Joint::Routed | Joint::OnePort)
    }

    /// The MAC address of the next hop, for the client and for the server.
    pub fn next_hops(self) -> [Mac; 2] {
        if self.routes() { [Mac::LAN, Mac::WAN] } else { [Mac::SERVER, Mac::CLIENT] }
    }

    pub fn lab(self) -> Result<Lab> {
        self.lab_for(Traffic::USUAL)
    }

    pub fn lab_for(self, traffic: Traffic) -> Result<Lab> {
        let lab = Lab::new(Layout { mtu: traffic.mtu(), ..Layout::new(Wiring::Tuned, 1) })?;
        let Lab { client, firewall, server } = &lab;
        let [from_client, from_server] = self.next_hops();
        link(client, "eth0", Mac::CLIENT, (LAN.ipv4, from_client))?;
        link(firewall, "lan", Mac::LAN, (CLIENT.ipv4, Mac::CLIENT))?;
        link(firewall, "wan", Mac::WAN, (SERVER.ipv4, Mac::SERVER))?;
        link(server, "eth0", Mac::SERVER, (WAN.ipv4, from_server))?;
        firewall.sysctl("ipv4.ip_forward", u8::from(self.routes()))?;
        firewall.sysctl("ipv6.conf.default.disable_ipv6", 1)?;
        let unaddressed = "ip address flush lan; ip address flush wan";
        firewall.run(&match self.joint() {
            Joint::Routed | Joint::OnePort => format!("ip route add {INSIDE} via {}", CLIENT.ipv4),
            Joint::Wire => unaddressed.into(),
            Joint::Bridged => format!(
                "{unaddressed}; ip link add br0 up type bridge mcast_snooping 0
                ip link set lan master br0; bridge fdb add {} dev lan master static
                ip link set wan master br0; bridge fdb add {} dev wan master static",
                Mac::CLIENT,
                Mac::SERVER
            ),
        })?;
        if traffic.ipv6 {
            for (port, own, (end, its)) in
                [("lan", LAN, (CLIENT, Mac::CLIENT)), ("wan", WAN, (SERVER, Mac::SERVER))]
            {
                firewall.sysctl(&format!("ipv6.conf.{port}.disable_ipv6"), 0)?;
                firewall.run(&format!("ip address add {}/64 dev {port} nodad", own.ipv6))?;
                firewall.run(&format!(
                    "ip neighbour replace {} lladdr {its} dev {port} nud permanent",
                    end.ipv6
                ))?;
            }
            firewall.run(&format!("ip route add {INSIDE_IPV6} via {}", CLIENT.ipv6))?;
        }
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
