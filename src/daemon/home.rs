//! Keeps the inside IPv6 networks in the default `HOME_NET`. At boot, the ports get them only after xskfw has started.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::reload::InForce;
use super::{Firewall, say};
use crate::config::Config;
use crate::pipeline::Network;

/// A load resets inspection, and a neighbour's router advertisements can call for one at will. So the pause after
/// each is twice the last, until all has been quiet for twice the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// The IPv6 prefixes of the interfaces that have a private address. None if the user has set `HOME_NET`.
pub fn networks(config: &Config, Network { topology, routing, .. }: &Network) -> Vec<IpNet> {
    if config.vars.address_groups.contains_key("HOME_NET") {
        return Vec::new();
    }
    let is_private = |net: IpNet| match net {
        IpNet::V4(net) => net.addr().is_private(),
        IpNet::V6(net) => net.addr().is_unique_local(),
    };
    let inside = topology.covered().filter(|&(ifindex, _)| routing.prefixes(ifindex).any(is_private));
    let prefixes = inside.flat_map(|(ifindex, _)| routing.prefixes(ifindex));
    let is_routable = |net: &IpNet| matches!(net, IpNet::V6(net) if !net.addr().is_unicast_link_local());
    IpNet::aggregate(&prefixes.filter(is_routable).collect())
}

/// The networks as they are now, if the rules lack one. One that goes, as with a port's link, is worth no reload.
pub fn outgrown(in_force: &InForce, network: &Network) -> Option<Vec<IpNet>> {
    let is_known = |net: &IpNet| in_force.home.iter().any(|known| known.contains(net));
    Some(networks(&in_force.config, network)).filter(|now| !now.iter().all(is_known))
}

#[derive(Default)]
pub struct Watch {
    seen: Weak<Network>,
    /// So that an attempt that fails is not repeated for the same networks.
    wanted: Option<Vec<IpNet>>,
    /// When the rules were last loaded, and the pause that follows.
    loaded: Option<(Instant, Duration)>,
}

impl Watch {
    /// The rules are loaded on a thread of their own, since the caller must go on following the host.
    pub fn follow(&mut self, firewall: &Arc<Firewall>) {
        if self.loaded.is_some_and(|(time, pause)| time.elapsed() < pause) {
            return;
        }
        let network = firewall.network.load_full();
        if std::mem::replace(&mut self.seen, Arc::downgrade(&network)).ptr_eq(&self.seen) {
            return;
        }
        let wanted = outgrown(&firewall.in_force.load(), &network);
        if std::mem::replace(&mut self.wanted, wanted) != self.wanted && self.wanted.is_some() {
            let recent = self.loaded.filter(|(time, _)| time.elapsed() < 2 * LONGEST_PAUSE);
            self.loaded =
                Some((Instant::now(), recent.map_or(FIRST_PAUSE, |(_, pause)| LONGEST_PAUSE.min(2 * pause))));
            let firewall = firewall.clone();
            std::thread::spawn(move || {
                if let Err(error) = firewall.reloader.widen_home(&firewall) {
                    say(format_args!(
                        "warning: HOME_NET lacks a new IPv6 network until `xskfw reload`: {error:#}"
                    ));
                }
            });
        }
    }
}
