//! Reads the configuration and the rules again, and puts them in force without binding a socket.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ahash::HashSet;
use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use ipnet::IpNet;

use super::report::Reloaded;
use super::{Firewall, home, names, say};
use crate::config::Config;
use crate::detect::{self, LoadOptions, Loaded, Mode, Problem, RuleSet, Upheld};
use crate::pipeline::{Network, Rulebook};
use crate::route::Routing;

/// Reads the same files and options as at the start.
pub type Reread = Arc<dyn Fn() -> Result<Config> + Send + Sync>;

/// All that a reload replaces.
pub struct InForce {
    pub config: Config,
    pub rules: Arc<RuleSet>,
    pub rulebook: Arc<Rulebook>,
    /// Tells this policy's counters from those of the one before.
    pub edition: u8,
    /// What the default `HOME_NET` was widened by.
    pub home: Vec<IpNet>,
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
        names::stray_nat(&network).map_or(Ok(()), |problem| bail!(problem))?;

        let home = home::networks(&config, &network);
        let loaded = load_rules(&config, &home)?;
        if let Some(file) = &loaded.empty_file
            && loaded.rules.is_empty()
            && earlier.is_some_and(|earlier| !earlier.rules.is_empty())
        {
            bail!(
                "{} is empty, as after a failed download, and no rule would be left; if that is meant, put a comment in it",
                file.display()
            );
        }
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
        // Then open connections are inspected without a gap.
        let unchanged =
            earlier.map(|earlier| &earlier.rules).filter(|rules| rules.can_stay_for(&loaded.rules));
        let rules = unchanged.cloned().unwrap_or(loaded.rules);
        Ok(Self { config, rules, rulebook: network.rulebook, edition, home, faults })
    }

    /// The same rules with another `HOME_NET`. Nobody asked for this, so it takes up no edit.
    fn with_home(&self, home: Vec<IpNet>) -> Result<Self> {
        let is_unedited =
            load_rules(&self.config, &self.home)?.rules.fingerprint() == self.rules.fingerprint();
        ensure!(is_unedited, "the rule files have changed since they were loaded");
        self.save_datasets();
        let (rules, config) = (load_rules(&self.config, &home)?.rules, self.config.clone());
        let (rulebook, faults) = (self.rulebook.clone(), self.faults.clone());
        Ok(Self { config, rules, rulebook, edition: self.edition, home, faults })
    }

    /// For the rules that are loaded next. A full disk must not keep those out.
    fn save_datasets(&self) {
        self.rules.save_datasets().unwrap_or_else(|error| say(format_args!("warning: {error:#}")));
    }

    /// Which of the drops stand that were decided under `earlier`, or by another process.
    pub fn upheld(&self, earlier: Option<&Self>) -> Upheld {
        let earlier = earlier.map(|earlier| &*earlier.rules);
        if self.config.alert_only { Upheld::default() } else { self.rules.upheld(earlier) }
    }
}

fn load_rules(config: &Config, home: &[IpNet]) -> Result<Loaded> {
    Ok(detect::load(config, &LoadOptions { mode: mode(config), extra_home_net: home.into() })?)
}

pub fn mode(config: &Config) -> Mode {
    Mode { blocking: !config.alert_only, live: true }
}

/// Editions go round, since only neighbours must differ.
pub fn next_edition(edition: u8) -> u8 {
    edition % 254 + 1
}

/// What the main thread is asked to do. It answers once every flow has been judged again.
pub enum Order {
    /// With how long it may stay unconfirmed.
    Apply(Arc<InForce>, Option<Duration>),
    Confirm,
    /// Confirms nothing, and is ignored unless `stale` is still in force.
    Renew {
        stale: Arc<InForce>,
        fresh: Arc<InForce>,
    },
}

/// How long is left to confirm a reload, if one waits for that.
type Answer = Result<Option<Duration>>;
pub type Orders = Receiver<(Order, Sender<Answer>)>;

pub struct Reloader {
    /// Its lock keeps two reloads apart.
    reread: Mutex<Reread>,
    orders: Sender<(Order, Sender<Answer>)>,
}

impl Reloader {
    pub fn new(reread: Reread) -> (Self, Orders) {
        let (orders, waiting) = unbounded();
        (Self { reread: Mutex::new(reread), orders }, waiting)
    }

    pub fn reload(&self, firewall: &Firewall, confirm_within: Option<Duration>) -> Result<Reloaded> {
        let reread = self.reread.lock().unwrap_or_else(PoisonError::into_inner);
        let (earlier, network) = (firewall.in_force.load_full(), firewall.network.load_full());
        let held: Vec<_> = network.ports.iter().map(|port| port.ifindex).collect();
        let load = |config| {
            check_reloadable(&earlier.config, &config)?;
            earlier.save_datasets();
            InForce::load(
                config,
                next_edition(firewall.maps.settings().edition.get()),
                &held,
                &network.routing,
                Some(&earlier),
            )
        };
        let fresh = reread().and_then(load).context("nothing was changed")?;
        let rules = fresh.rules.len();
        let left = self.order(Order::Apply(Arc::new(fresh), confirm_within))?;
        Ok(Reloaded { rules, confirm_within: left.map(|left| left.as_secs_f64().round() as u64) })
    }

    /// Loads the rules again until `HOME_NET` lacks no inside network.
    pub fn widen_home(&self, firewall: &Firewall) -> Result<()> {
        let _alone = self.reread.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let stale = firewall.in_force.load_full();
            let Some(home) = home::outgrown(&stale, &firewall.network.load()) else { return Ok(()) };
            self.order(Order::Renew { fresh: Arc::new(stale.with_home(home)?), stale })?;
        }
    }

    pub fn order(&self, order: Order) -> Answer {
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
