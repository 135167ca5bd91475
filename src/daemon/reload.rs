//! Reads the configuration and the rules again, and puts them in force without binding a socket.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ahash::HashSet;
use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use ipnet::IpNet;

use super::{Firewall, forwarding, say};
use crate::config::Config;
use crate::detect::{self, LoadOptions, Mode, Problem, RuleSet};
use crate::pipeline::{Network, Rulebook};
use crate::route::{Routing, Topology};

/// Reads the same files and options as at the start.
pub type Reread = Arc<dyn Fn() -> Result<Config> + Send + Sync>;

/// All that a reload replaces.
pub struct InForce {
    pub config: Config,
    pub rules: Arc<RuleSet>,
    pub rulebook: Arc<Rulebook>,
    /// Tells this policy's counters from those of the one before.
    pub edition: u8,
    /// Why rules were skipped, without the lines, which an edit moves.
    faults: HashSet<String>,
}

impl InForce {
    /// `held` are the ports' indexes. Against an `earlier` one, any new error is refused.
    pub fn load(
        config: Config,
        edition: u8,
        held: &[u32],
        routing: &Routing,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let rulebook = Rulebook::compile(&config, edition.into())?;
        rulebook.idle_rules(&config).iter().for_each(|problem| say(format_args!("warning: {problem}")));
        let network = Network::new(routing.clone(), held, Arc::new(rulebook));
        forwarding::stray_nat(&network).map_or(Ok(()), |problem| bail!(problem))?;

        let options =
            LoadOptions { mode: mode(&config), extra_home_net: inside_networks(&network.topology, routing) };
        let loaded = detect::load(&config, &options)?;
        let is_new =
            |problem: &Problem| earlier.is_some_and(|earlier| !earlier.faults.contains(&problem.cause));
        let (refused, skipped): (Vec<_>, Vec<_>) =
            loaded.problems.iter().partition(|problem| problem.blocking || is_new(problem));
        if !refused.is_empty() {
            let listed = refused.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
            ensure!(earlier.is_none(), "{listed}");
            bail!(
                "{listed}\nSkipping a drop or reject rule would let its traffic through; mend it or remove it."
            );
        }
        skipped
            .iter()
            .filter(|_| earlier.is_none())
            .for_each(|problem| say(format_args!("skipped: {problem}")));
        let faults = skipped.into_iter().map(|problem| problem.cause.clone()).collect();
        Ok(Self { config, rules: loaded.rules, rulebook: network.rulebook, edition, faults })
    }

    /// Changes whenever a signature's verdict on a flow may.
    pub fn fingerprint(&self) -> u64 {
        self.rules.fingerprint() ^ u64::from(mode(&self.config).blocking)
    }
}

pub fn mode(config: &Config) -> Mode {
    Mode { blocking: !config.alert_only, live: true }
}

/// Editions go round, since only neighbours must differ.
pub fn next_edition(edition: u8) -> u8 {
    edition % 254 + 1
}

/// The IPv6 prefixes of the interfaces that have a private address.
fn inside_networks(topology: &Topology, routing: &Routing) -> Vec<IpNet> {
    let is_private = |net: IpNet| match net {
        IpNet::V4(net) => net.addr().is_private(),
        IpNet::V6(net) => net.addr().is_unique_local(),
    };
    let inside = topology
        .covered()
        .map(|(ifindex, _)| ifindex)
        .filter(|&ifindex| routing.prefixes(ifindex).any(is_private));
    let prefixes = inside.flat_map(|ifindex| routing.prefixes(ifindex));
    let mut networks: Vec<_> =
        prefixes.filter(|net| matches!(net, IpNet::V6(net) if !net.addr().is_unicast_link_local())).collect();
    networks.sort_unstable();
    networks
}

/// What the main thread is asked to do. It answers once every flow has been judged again.
pub enum Order {
    /// With how long it may stay unconfirmed.
    Apply(Arc<InForce>, Option<Duration>),
    Confirm,
}

pub type Orders = Receiver<(Order, Sender<Result<()>>)>;

pub struct Reloader {
    /// Its lock keeps two reloads apart.
    reread: Mutex<Reread>,
    orders: Sender<(Order, Sender<Result<()>>)>,
}

impl Reloader {
    pub fn new(reread: Reread) -> (Self, Orders) {
        let (orders, waiting) = unbounded();
        (Self { reread: Mutex::new(reread), orders }, waiting)
    }

    /// Returns how many rules are in force now.
    pub fn reload(&self, firewall: &Firewall, confirm_within: Option<Duration>) -> Result<usize> {
        let reread = self.reread.lock().unwrap_or_else(PoisonError::into_inner);
        let (earlier, network) = (firewall.in_force.load_full(), firewall.network.load_full());
        let held: Vec<_> = network.ports.iter().map(|port| port.ifindex).collect();
        let load = |config| {
            check_reloadable(&earlier.config, &config)?;
            InForce::load(
                config,
                next_edition(firewall.maps.settings().edition.get()),
                &held,
                &network.routing,
                Some(&earlier),
            )
        };
        let fresh = reread().and_then(load).context("nothing was changed")?;
        let count = fresh.rules.len();
        self.order(Order::Apply(Arc::new(fresh), confirm_within)).map(|()| count)
    }

    pub fn order(&self, order: Order) -> Result<()> {
        let (answer, outcome) = bounded(1);
        self.orders
            .send((order, answer))
            .ok()
            .and_then(|()| outcome.recv().ok())
            .context("xskfw is stopping")?
    }
}

fn check_reloadable(old: &Config, new: &Config) -> Result<()> {
    let changes = [
        ("interfaces", old.interfaces != new.interfaces),
        ("queues", old.queues != new.queues),
        ("cpus", old.cpus != new.cpus),
        ("wire", old.wire != new.wire),
        ("flows.max", old.flows.max != new.flows.max),
        ("bypass.conntrack", old.bypass.conntrack != new.bypass.conntrack),
        ("metrics", old.metrics != new.metrics),
        ("failover", old.failover != new.failover),
        ("[defrag]", old.defrag != new.defrag),
        ("[paths]", old.paths != new.paths),
        ("[eve]", old.eve != new.eve),
    ];
    match changes.into_iter().find(|(_, differs)| *differs) {
        Some((key, _)) => bail!("a change of {key} takes a restart, which keeps the open flows"),
        None => Ok(()),
    }
}
