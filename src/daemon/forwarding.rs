//! Decides which ports may skip the host's stack, and what the operator should know about it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::names;
use crate::classify::Interface;
use crate::config::{Config, Forwarding};
use crate::host::{Duty, HostState};
use crate::offload::Pins;
use crate::pipeline::Network;
use crate::route::{Link, Routing, Topology};

/// How transit traffic is forwarded, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// Direct if it is between any two ports.
    pub kind: Forwarding,
    pub reason: String,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} forwarding, because {}", self.kind, self.reason)
    }
}

/// The tcx programs of others on the ports, and on the interfaces that stand on them.
pub fn other_programs(config: &Config, routing: &Routing, topology: &Topology) -> Vec<Duty> {
    let mut duties = Vec::new();
    for Link { ifindex, name, .. } in topology.covered().filter_map(|(ifindex, _)| routing.link(ifindex)) {
        let reason = match Pins::share_device(&config.paths.pins, *ifindex) {
            Ok(false) => continue,
            Ok(true) => format!("tcx program on {name}"),
            Err(error) => format!("tcx hook on {name} that cannot be read ({error})"),
        };
        duties.push(Duty { ifindex: Some(*ifindex), reason });
    }
    duties.sort_by_key(|duty| duty.ifindex);
    duties
}

/// For each port whether it may skip the stack, and the same in words.
pub fn choose(config: &Config, host: &HostState, topology: &Topology) -> (Vec<bool>, Choice) {
    let ports = &topology.ports;
    let all = |kind, reason: &str| {
        (vec![kind == Forwarding::Direct; ports.len()], Choice { kind, reason: reason.into() })
    };
    if config.wire {
        return all(Forwarding::Direct, "the ports are a wire");
    }
    if config.forwarding != Forwarding::Auto {
        return all(config.forwarding, "the configuration says so");
    }
    if topology.routed_count() == 1
        && topology.ports.iter().all(|port| port.carrier == topology.ports[0].carrier)
    {
        return all(Forwarding::Kernel, "xskfw holds only one port");
    }
    let mut obstacles: Vec<String> = Vec::new();
    let mut is_direct = |number: u8| {
        let touches =
            |duty: &&Duty| duty.ifindex.is_none_or(|only| topology.ports_beneath(only).contains(&number));
        let enslaved = topology.ports[usize::from(number)].enslaved.and_then(|ifindex| {
            let member = host.routing.link(ifindex)?;
            Some(format!("{} as a member of {}", member.name, host.routing.master_of(member)?.name))
        });
        let own: Vec<_> =
            host.duties.iter().filter(touches).map(ToString::to_string).chain(enslaved).collect();
        let direct = own.is_empty();
        for obstacle in own {
            if !obstacles.contains(&obstacle) {
                obstacles.push(obstacle);
            }
        }
        direct
    };
    let direct: Vec<bool> = (0..ports.len() as u8).map(&mut is_direct).collect();
    let obstacles = obstacles.join(", ");
    let choice = match direct.iter().filter(|&&direct| direct).count() {
        count if count == ports.len() => Choice {
            kind: Forwarding::Direct,
            reason: "the host has no firewall or NAT rules, policy routing, IPsec or shaper to skip".into(),
        },
        0 | 1 => Choice { kind: Forwarding::Kernel, reason: format!("the host has {obstacles}") },
        _ => Choice {
            kind: Forwarding::Direct,
            reason: format!("the kernel is needed only where the host has {obstacles}"),
        },
    };
    (direct, choice)
}

pub fn warnings(config: &Config, host: &HostState, network: &Network) -> Vec<String> {
    let mut warnings = Vec::new();
    let (forced, routes_between) =
        (config.forwarding == Forwarding::Direct, network.topology.routed_count() > 1);
    let mut links: Vec<_> =
        network.topology.covered().filter_map(|(ifindex, _)| host.routing.link(ifindex)).collect();
    links.sort_by_key(|link| link.ifindex);
    for link in links {
        let (name, (hides, _)) =
            (&link.name, network.rulebook.nat.hides_behind(Interface::named(&link.name)));
        for rule in host.source_nat.iter().filter(|rule| hides && !forced && rule.applies_to(link.ifindex)) {
            warnings.push(format!(
                "NAT conflict on {name}: both xskfw's source NAT and the host's {} would translate the same flows. \
                 The host's rule comes first, and those flows cannot be offloaded. Remove that rule, or leave out \
                 --masquerade {name} and any [[nat.source]] for it.",
                rule.description
            ));
        }
        let routes = host.routing.prefixes(link.ifindex).any(|prefix| prefix.addr().is_ipv4());
        if routes_between && routes && !link.settings.forward_ipv4 && !forced {
            warnings.push(format!(
                "The host does not forward IPv4 from {name}, so neither does xskfw. To route, run \
                 `sysctl -w net.ipv4.ip_forward=1`."
            ));
        }
    }
    warnings.extend(names::warnings(config, network));
    warnings.extend(unjudged_exits(network));
    warnings
}

/// Names the ways out that the policy can neither foresee nor watch.
fn unjudged_exits(network: &Network) -> Option<String> {
    network.rulebook.policy.as_ref()?;
    let unheld = network.routing.unforeseen_exits().into_iter().filter(|&exit| !network.holds(exit));
    let names: Vec<_> = unheld.filter_map(|exit| Some(&*network.routing.link(exit)?.name)).collect();
    (!names.is_empty()).then(|| {
        format!(
            "A routing rule that tests more than `from`, `to` and `iif` may send traffic out of {}, which xskfw does \
             not hold, so the policy may judge it by another way out. Add that to `interfaces`, or filter it with nftables.",
            names.join(", ")
        )
    })
}
