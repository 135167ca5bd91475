//! What the machine and its ports offer, and what would get in the way. It changes nothing.

use serde::Serialize;
use strum::Display;

use super::adjust::{FEATURES, STRIPPING};
use super::ports::{self, Port};
use super::{forwarding, preflight};
use crate::config::{Config, Forwarding};
use crate::host::link::{self, XdpFeatures};
use crate::host::{HostState, KernelVersion, Monitor};
use crate::offload::Hook;
use crate::pipeline::{Network, Rulebook};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    Ok,
    /// It works, but could be faster or is not what one would expect.
    Note,
    /// xskfw would not start.
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub subject: String,
    pub level: Level,
    /// With the command that puts it right, where one does.
    pub finding: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, subject: &str, level: Level, finding: impl ToString) {
        self.0.push(Finding { subject: subject.into(), level, finding: finding.to_string() });
    }

    fn check<T>(&mut self, subject: &str, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.add(subject, Level::Problem, format!("{error:#}"))).ok()
    }
}

/// Without configured ports, it looks at each Ethernet port by itself.
pub fn examine(config: &Config) -> anyhow::Result<Vec<Finding>> {
    let mut findings = Findings::default();
    if findings.check("kernel", preflight::check_kernel()).is_none() {
        return Ok(findings.0);
    }
    findings.add("kernel", Level::Ok, format_args!("Linux {}", KernelVersion::running()?));
    if findings.check("privilege", preflight::check_privilege()).is_none() {
        return Ok(findings.0);
    }
    findings.check("cpus", preflight::choose_cpus(config, 1));
    let monitor = Monitor::open()?;
    let links = link::all()?;
    let ethernet =
        links.iter().filter(|link| link.mac.is_some() && matches!(link.kind.as_str(), "" | "veth"));
    let all: Vec<_> =
        ethernet.map(|link| link.name.clone()).filter(|name| !name.starts_with("xskfw")).collect();
    let mut held = Vec::new();
    for name in if config.interfaces.is_empty() { &all } else { &config.interfaces } {
        let alone = Config { queues: config.queues, ..Config::default() };
        let found = ports::members(name, &links).and_then(|members| ports::check(members, &alone));
        for port in findings.check(name, found).into_iter().flatten() {
            examine_port(&mut findings, &port)?;
            held.push(port);
        }
    }
    if !config.interfaces.is_empty() && !held.is_empty() {
        examine_host(&mut findings, config, &held, monitor.state());
    }
    Ok(findings.0)
}

fn examine_port(findings: &mut Findings, port: &Port) -> anyhow::Result<()> {
    let (name, ifindex, driver) = (&port.link.name, port.link.ifindex, &port.driver);
    let mut add = |is_fine: bool, fine: String, otherwise: String| match is_fine {
        true => findings.add(name, Level::Ok, fine),
        false => findings.add(name, Level::Note, otherwise),
    };
    add(
        port.link.up,
        "the link is up".into(),
        format!("the link is down; check the cable, and run `ip link set {name} up`"),
    );
    add(
        port.xdp == Hook::Xdp,
        format!("the {driver} driver has native XDP"),
        format!(
            "the {driver} driver has no XDP, so the slower generic kind is used; name a physical port instead"
        ),
    );
    add(
        port.zero_copy,
        "the driver offers zero-copy; `xskfw status` says whether it was granted".into(),
        "the driver has no zero-copy on this kernel, so frames are copied; ice, i40e, ixgbe, igc and mlx5 have it".into(),
    );
    let wanted = link::queues(ifindex)?.max.min(std::thread::available_parallelism()?.get() as u32);
    add(
        port.queues >= wanted,
        format!("{} receive queue(s)", port.queues),
        format!(
            "{} receive queue(s), so fewer workers than CPUs; run `{}`",
            port.queues,
            ports::queue_command(name, driver, wanted)
        ),
    );
    let features = link::features(ifindex)?;
    if driver == "veth" {
        add(
            link::xdp_features(ifindex)?.contains(XdpFeatures::TAKES_REDIRECT),
            "XDP can redirect to it".into(),
            "XDP cannot redirect to it, so tc forwards instead; run `ethtool -K PEER gro on` on its peer"
                .into(),
        );
        add(
            false,
            String::new(),
            "a VLAN tag that its peer offloads is lost; with VLANs, run `ethtool -K PEER txvlan off`".into(),
        );
    }
    add(
        !features.is_active("rx-lro"),
        "LRO is off".into(),
        format!("LRO merges frames that must be forwarded; run `ethtool -K {name} lro off`"),
    );
    for (feature, short) in
        FEATURES.into_iter().take(STRIPPING).filter(|(feature, _)| features.is_active(feature))
    {
        match features.can_change(feature) {
            true => findings.add(
                name,
                Level::Ok,
                format_args!("xskfw will run `ethtool -K {name} {short} off`, and `detach` undoes it"),
            ),
            false => drop(findings.check(name, port.check_stripping(short))),
        }
    }
    Ok(())
}

fn examine_host(findings: &mut Findings, config: &Config, held: &[Port], host: &HostState) {
    if config.wire {
        findings.check("wire", ports::check_wire(held, &host.routing));
    }
    let Some(rulebook) = findings.check("configuration", Rulebook::compile(config, 0).map_err(Into::into))
    else {
        return;
    };
    let ifindexes: Vec<_> = held.iter().map(|port| port.link.ifindex).collect();
    let network = Network::new(host.routing.clone(), &ifindexes, rulebook.into());
    let (_, choice) = forwarding::choose(config, host, &network.topology);
    match choice.kind == Forwarding::Kernel && config.forwarding == Forwarding::Auto {
        true if host.duties.is_empty() => {
            findings.add("host", Level::Note, format_args!("{choice}; add the other with --iface"))
        }
        true => findings.add(
            "host",
            Level::Note,
            format_args!("{choice}; to skip those, add `--set forwarding=direct`"),
        ),
        false => findings.add("host", Level::Ok, choice),
    }
    let stray = super::names::stray_nat(&network);
    for warning in forwarding::warnings(config, host, &network) {
        findings.add(
            "host",
            if stray.as_ref() == Some(&warning) { Level::Problem } else { Level::Note },
            warning,
        );
    }
}
