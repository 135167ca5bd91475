//! Follows the host, and keeps the workers' and the programs' picture of it true.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use strum::IntoEnumIterator;

use super::adjust::HELD_DOWN;
use super::forwarding::{self, Choice};
use super::ports::{Port, is_group};
use super::report::{PortStatus, Rate};
use super::roster::Roster;
use super::wire::Propagation;
use super::{Firewall, clerk, say};
use crate::config::{Config, Forwarding};
use crate::host::Monitor;
use crate::host::link::{self, XdpFeatures};
use crate::model::Path;
use crate::model::layout::*;
use crate::nat::Mappings;
use crate::offload::{Action, Hook, Maps};
use crate::pipeline::{Exits, Network, Rulebook};
use crate::route::{Switching, Topology};

/// How often rates are taken, and the ports asked about what they do not announce.
const SAMPLE: Duration = Duration::from_millis(500);
/// The longest that a new rule of the host's waits for conntrack to learn of the open flows.
const INTRODUCTION_LIMIT: Duration = Duration::from_millis(400);
const INTRODUCTION_LOT: usize = 4096;
/// A local network is entered into the programs' table address by address, up to this many.
const LOCAL_ADDRESSES_PER_ROUTE: usize = 256;

/// What `status` reports of the host.
#[derive(Clone, Default)]
pub struct View {
    pub forwarding: Choice,
    pub ports: Vec<PortStatus>,
    pub warnings: Vec<String>,
    /// In the order of [`Action`].
    pub rates: Vec<Rate>,
}

pub struct Follower {
    monitor: Monitor,
    roster: Roster,
    ports: Vec<Port>,
    pub pins_last: bool,
    rulebook: Arc<Rulebook>,
    pub mappings: Arc<Mappings>,
    /// The latest that was made.
    network: Option<Arc<Network>>,
    wire: Propagation,
    /// A port has been made again, or has more queues, longer frames or other members, so the sockets must be made again too.
    pub ports_changed: bool,
    direct: Vec<bool>,
    host_filters: bool,
    sampled: Option<(Instant, Vec<ActionCount>)>,
    failing: bool,
}

impl Follower {
    pub fn new(
        monitor: Monitor,
        (roster, ports): (Roster, Vec<Port>),
        rulebook: Arc<Rulebook>,
        pins_last: bool,
    ) -> Result<Self> {
        let direct = vec![true; ports.len()];
        let mut follower = Self {
            monitor,
            roster,
            ports,
            pins_last,
            rulebook: rulebook.clone(),
            mappings: Arc::default(),
            network: None,
            wire: Propagation::new(),
            ports_changed: false,
            direct,
            host_filters: false,
            sampled: None,
            failing: false,
        };
        follower.set_rulebook(rulebook).map(|()| follower)
    }

    pub fn set_rulebook(&mut self, rulebook: Arc<Rulebook>) -> Result<()> {
        if !rulebook.nat.is_empty() {
            self.monitor.watch_ports().context("cannot list the host's sockets")?;
        }
        self.rulebook = rulebook;
        Ok(())
    }

    /// Waits for a change, at most for `patience`, and acts on it.
    pub fn follow(&mut self, firewall: &Firewall, patience: Duration) {
        let outcome = self.try_follow(firewall, patience);
        if let Err(error) = &outcome {
            if !self.failing {
                say(format_args!("warning: cannot follow the host's network state: {error:#}"));
            }
            std::thread::sleep(patience);
        }
        self.failing = outcome.is_err();
    }

    fn try_follow(&mut self, firewall: &Firewall, patience: Duration) -> Result<()> {
        let (Firewall { maps, crew, .. }, in_force) = (firewall, firewall.in_force.load_full());
        let config = &in_force.config;
        let is_due = self.sampled.as_ref().is_none_or(|(time, _)| time.elapsed() >= SAMPLE);
        if is_due {
            self.look_for_programs(config, &firewall.network.load().topology);
        }
        let changes = self.monitor.wait(patience)?;
        let old = firewall.view.load_full();
        if config.wire {
            self.wire
                .follow(&maps.settings().ports, &self.monitor.state().routing)
                .context("cannot pass on the wire's link state")?;
        }
        if !Arc::ptr_eq(&self.monitor.state().routing.links, &firewall.network.load().routing.links) {
            let ifindexes = |ports: &[Port]| ports.iter().map(|port| port.link.ifindex).collect::<Vec<_>>();
            self.ports_changed |=
                self.roster.find(config).is_ok_and(|found| ifindexes(&found) != ifindexes(&self.ports));
        }
        if changes.any || self.failing {
            maps.settings().generation.add((changes.stale || self.failing).into());
            let (view, network) = self.survey(config, maps)?;
            if view.forwarding != old.forwarding {
                say(format_args!("now {}", view.forwarding));
            }
            let fresh = view.warnings.iter().filter(|warning| !old.warnings.contains(warning));
            fresh.for_each(|warning| say(format_args!("warning: {warning}")));
            self.hand_out(config, maps, &network, |network| {
                crew.ask_all(move |pipeline| pipeline.set_network(network.clone()));
            });
            firewall.network.store(network);
            firewall.view.store(Arc::new(View { rates: old.rates.clone(), ..view }));
        }
        if is_due {
            self.tell_ports(maps, &firewall.network.load());
            let (ports, rates) = (self.port_statuses(maps), self.take_rates(maps));
            let has_grown = |port: &Port| {
                let mtu = self.monitor.state().routing.link(port.link.ifindex).map_or(0, |link| link.mtu);
                port.zero_copy && port.device().outgrows_frames_at(mtu)
                    || link::queues(port.link.ifindex).is_ok_and(|now| now.current > port.queues)
            };
            self.ports_changed |= self.ports.iter().any(has_grown);
            firewall.view.store(Arc::new(View { ports, rates, ..View::clone(&firewall.view.load()) }));
        }
        Ok(())
    }

    /// Nothing announces a tcx program.
    pub fn look_for_programs(&mut self, config: &Config, topology: &Topology) {
        let duties = forwarding::other_programs(config, &self.monitor.state().routing, topology);
        self.monitor.tell_duties(duties);
    }

    /// Tells the programs about the host as it is now, and returns what to tell the operator and the workers.
    pub fn survey(&mut self, config: &Config, maps: &Maps) -> Result<(View, Arc<Network>)> {
        let host = self.monitor.state();
        let (shared, rulebook) = (maps.settings(), &self.rulebook);
        let ifindexes: Vec<_> = self.ports.iter().map(|port| port.link.ifindex).collect();
        let exits =
            self.network.as_ref().map_or_else(|| Exits::read(&shared.exits), |earlier| earlier.exits.clone());
        let mut network = Network::following(exits, host.routing.clone(), &ifindexes, rulebook.clone());
        network.exits.write(&shared.exits);
        let local =
            host.routing.local_addresses().flat_map(|net| net.hosts().take(LOCAL_ADDRESSES_PER_ROUTE));
        maps.set_local_addresses(
            local,
            network.topology.own_macs(),
            network.topology.covered().map(|(ifindex, _)| ifindex),
        )
        .context("cannot list the host's addresses for the programs")?;
        shared.translates.set((host.translates || !rulebook.nat.is_empty()).into());
        shared.mark_mask.set(rulebook.marking.mask);
        shared.has_policy.set(rulebook.policy.is_some().into());

        let (direct, choice) = forwarding::choose(config, host, &network.topology);
        if !direct.contains(&false) {
            network.routing.rules = Arc::default();
        }
        let mut warnings = forwarding::warnings(config, host, &network);
        if !self.pins_last {
            warnings.push(format!(
                "{} goes with this process, so the ports will forward unfiltered once it ends. Mount the BPF file \
                 system in a mount namespace that outlives xskfw, and enter that with nsenter.",
                config.paths.pins.display()
            ));
        }
        network.generation = shared.generation.get();
        network.mappings = self.mappings.clone();
        network.forced_direct = config.forwarding == Forwarding::Direct;
        network.host_filters = !host.duties.is_empty();
        network.checks_exits =
            host.routing.leaves_a_choice() && (rulebook.policy.is_some() || !rulebook.nat.is_empty());
        shared.checks_exits.set(network.checks_exits.into());
        network.busy_ports = host.busy_ports.clone();
        for ((seen, port), direct) in network.ports.iter_mut().zip(&self.ports).zip(direct) {
            (seen.direct, seen.unfinished_checksums) = (direct, port.is_virtual());
        }
        self.tell_ports(maps, &network);
        let view = View { forwarding: choice, ports: self.port_statuses(maps), warnings, rates: Vec::new() };
        Ok((view, self.network.insert(Arc::new(network)).clone()))
    }

    /// Calls `publish`. Flows that the new network sends into the host's stack get conntrack entries first.
    pub fn hand_out(
        &mut self,
        config: &Config,
        maps: &Maps,
        network: &Arc<Network>,
        publish: impl FnOnce(Arc<Network>),
    ) {
        let direct: Vec<_> = network.ports.iter().map(|port| port.direct).collect();
        let narrows = self.direct.iter().zip(&direct).any(|(was, is)| *was && !is);
        let needs_entries =
            network.host_filters && (narrows || !self.host_filters) && direct.contains(&false);
        (self.direct, self.host_filters) = (direct, network.host_filters);
        if !needs_entries {
            return publish(network.clone());
        }
        let unseen = || {
            let records = maps.index.flows().map(|(_, record)| record);
            records.filter(|record| record.has(FLOW_SKIPPED_STACK) && record.path() != Path::Drop)
        };
        let (deadline, mut flows) = (Instant::now() + INTRODUCTION_LIMIT, unseen().peekable());
        while flows.peek().is_some() && Instant::now() < deadline {
            clerk::introduce(flows.by_ref().take(INTRODUCTION_LOT), &config.flows.timeouts);
        }
        publish(network.clone());
        clerk::introduce(flows, &config.flows.timeouts);
        clerk::introduce(unseen().filter(|record| !record.has(FLOW_INTRODUCED)), &config.flows.timeouts);
    }

    /// Writes what the programs need to know of each port.
    fn tell_ports(&self, maps: &Maps, network: &Network) {
        for ((number, port), shared) in self.ports.iter().enumerate().zip(&maps.settings().ports) {
            let (seen, standing) = (network.ports[number], network.topology.ports[number]);
            let ifindex = port.link.ifindex;
            let link = self.monitor.state().routing.link(ifindex);
            let features = link::xdp_features(ifindex).unwrap_or_default();
            let is_wire = matches!(standing.switching, Switching::Wire(_));
            let offloads = (!is_wire).then(|| link::features(ifindex).ok()).flatten();
            let is_on = |name| offloads.as_ref().is_some_and(|offloads| offloads.is_active(name));
            let flags = [
                (PORT_HIDES, seen.hides),
                (PORT_HIDES_GLOBAL, seen.hides_global),
                (PORT_MORE_MACS, standing.more_macs),
                (PORT_WIRE, is_wire),
                (PORT_MERGES, is_on("rx-gro") && link.is_some_and(|link| !link.merges_past_64k)),
                (PORT_TAKES_MERGED, port.is_virtual() && is_on("tx-tcp-segmentation")),
                (PORT_KEEPS_ORDER, port.driver == "veth" || port.queues == 1),
                (
                    PORT_TAKES_REDIRECT,
                    port.xdp == Hook::Xdp && features.contains(XdpFeatures::TAKES_REDIRECT),
                ),
                (PORT_TAKES_MULTI_BUFFER, features.contains(XdpFeatures::TAKES_MULTI_BUFFER_REDIRECT)),
                (PORT_VIRTUAL, port.is_virtual()),
                (PORT_GENERIC_XDP, port.xdp == Hook::GenericXdp),
            ];
            shared.flags.set(flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).sum());
            shared.set_mac(standing.mac.unwrap_or_default());
            shared.segment.set(standing.segment);
            shared.pvid.set(standing.pvid.into());
        }
    }

    /// As the programs were last told.
    fn port_statuses(&self, maps: &Maps) -> Vec<PortStatus> {
        let describe = |(port, shared): (&Port, &crate::model::layout::Port)| {
            let routing = &self.monitor.state().routing;
            let link = routing.link(port.link.ifindex);
            let master = link.and_then(|link| routing.master_of(link));
            let problem = match link {
                None => Some("it is gone".into()),
                Some(_) if shared.adjusted.get() & HELD_DOWN != 0 => {
                    Some("it is down, since the wire's other end is".into())
                }
                Some(link) => (!link.up).then(|| "its link is down".into()),
            };
            PortStatus {
                name: port.link.name.clone(),
                driver: port.driver.clone(),
                queues: port.queues,
                native_xdp: port.xdp == Hook::Xdp,
                zero_copy: port.zero_copy,
                offload: if shared.flags.get() & PORT_TAKES_REDIRECT != 0 { "xdp" } else { "tc" }.into(),
                problem,
                group_is_up: master.is_some_and(|master| is_group(master) && master.up),
            }
        };
        self.ports.iter().zip(&maps.settings().ports).map(describe).collect()
    }

    fn take_rates(&mut self, maps: &Maps) -> Vec<Rate> {
        let counts: Vec<_> = Action::iter().map(|action| maps.count(action)).collect();
        let Some((then, earlier)) = self.sampled.replace((Instant::now(), counts.clone())) else {
            return Vec::new();
        };
        let per_second =
            |now: u64, before: u64| (now.saturating_sub(before) as f64 / then.elapsed().as_secs_f64()) as u64;
        let rate = |(now, before): (&ActionCount, &ActionCount)| Rate {
            pps: per_second(now.packets, before.packets),
            bps: 8 * per_second(now.bytes, before.bytes),
        };
        counts.iter().zip(&earlier).map(rate).collect()
    }
}
