//! Decides which ports may skip the host's stack, and what the operator should know about it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ports::Port;
use crate::classify::Interface;
use crate::config::Forwarding;
use crate::host::HostState;
use crate::nat;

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

/// For each port whether it may skip the stack, and the same in words.
pub fn choose(configured: Forwarding, ports: &[Port], host: &HostState) -> (Vec<bool>, Choice) {
    let all = |kind, reason: &str| {
        (vec![kind == Forwarding::Direct; ports.len()], Choice { kind, reason: reason.into() })
    };
    if configured != Forwarding::Auto {
        return all(configured, "the configuration says so");
    }
    if ports.len() == 1 {
        return all(Forwarding::Kernel, "xskfw holds only one port");
    }
    let mut obstacles: Vec<String> = Vec::new();
    let mut is_direct = |port: &Port| {
        let ifindex = port.link.ifindex;
        let duties = host.duties.iter().filter(|duty| duty.ifindex.is_none_or(|only| only == ifindex));
        let master = host.routing.link(ifindex).and_then(|link| host.routing.link(link.master?));
        let enslaved = master.map(|master| format!("{} as a member of {}", port.link.name, master.name));
        let own: Vec<_> = duties.map(ToString::to_string).chain(enslaved).collect();
        let direct = own.is_empty();
        for obstacle in own {
            if !obstacles.contains(&obstacle) {
                obstacles.push(obstacle);
            }
        }
        direct
    };
    let direct: Vec<bool> = ports.iter().map(&mut is_direct).collect();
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

pub fn warnings(configured: Forwarding, ports: &[Port], host: &HostState, nat: &nat::Rules) -> Vec<String> {
    let mut warnings = Vec::new();
    let forced = configured == Forwarding::Direct;
    for Port { link, .. } in ports {
        let (name, (hides, _)) = (&link.name, nat.hides_behind(Interface::named(&link.name)));
        for rule in host.source_nat.iter().filter(|rule| hides && !forced && rule.applies_to(link.ifindex)) {
            warnings.push(format!(
                "NAT conflict on {name}: both xskfw's source NAT and the host's {} would translate the same flows. \
                 The host's rule comes first, and those flows cannot be offloaded. Remove that rule, or leave out \
                 --masquerade {name} and any [[nat.source]] for it.",
                rule.description
            ));
        }
        let routes = host.routing.prefixes(link.ifindex).any(|prefix| prefix.addr().is_ipv4());
        let forwards = host.routing.link(link.ifindex).is_none_or(|link| link.settings.forward_ipv4);
        if ports.len() > 1 && routes && !forwards && !forced {
            warnings.push(format!(
                "The host does not forward IPv4 from {name}, so neither does xskfw. To route, run \
                 `sysctl -w net.ipv4.ip_forward=1`."
            ));
        }
    }
    warnings
}
