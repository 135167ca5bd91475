//! Brings the firewall up. Until the programs are pinned, each step is undone by dropping what it made.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use arc_swap::ArcSwap;
use ipnet::IpNet;

use super::adjust::Adjustments;
use super::crew::{Crew, Outlets, Threads};
use super::follow::Follower;
use super::journal::Scribe;
use super::ports::{self, HELPER_MTU, Port};
use super::{Firewall, clerk, control, forwarding, logger, preflight, say};
use crate::config::Config;
use crate::detect::{self, LoadOptions, Mode, RuleSet};
use crate::flow::FlowTable;
use crate::host::conntrack::Conntrack;
use crate::host::{Monitor, link};
use crate::model::Path as FlowPath;
use crate::model::layout::{FLOW_ACCEPTED, FLOW_DENIED, FLOW_REFUSED, MAX_PORTS, Settings};
use crate::offload::{Maps, Pins, Programs};
use crate::output::Logs;
use crate::pipeline::{Network, Options, Pipeline, Rulebook};
use crate::ring::{self, Device, Rings};
use crate::route::{Link, Routing, Topology};

/// The fields are in the order in which they must go.
pub struct Running {
    _control: control::Server,
    threads: Threads,
    follower: Follower,
    firewall: Arc<Firewall>,
    _scribe: Option<Scribe>,
    _logger: logger::Logger,
    _helper: Helper,
    _pins: Pins,
}

impl Running {
    pub fn take_turn(&mut self, length: Duration) -> Result<()> {
        ensure!(self.threads.all_run(), "a worker has failed");
        self.follower.follow(&self.firewall, length);
        Ok(())
    }

    pub fn rules(&self) -> Arc<RuleSet> {
        self.firewall.rules.clone()
    }

    /// Its rules, if it must be started again on other ports.
    pub fn outgrown(&self) -> Option<Arc<RuleSet>> {
        self.follower.ports_changed.then(|| self.rules())
    }

    pub fn workers_are_alive(&self) -> bool {
        self.firewall.maps.is_alive()
    }
}

/// The veth pair through which frames pass between the workers and the host's stack.
struct Helper {
    kernel_end: Link,
    worker_end: Link,
    _links: Option<Box<dyn std::any::Any>>,
}

impl Helper {
    fn create(pins: &Pins, programs: &Programs, queues: u32) -> Result<Self> {
        let [first, second] = &pins.helper_names();
        link::delete(first)?;
        let [kernel_end, worker_end] = link::create_veth([first, second], queues, HELPER_MTU)?;
        let mut helper = Self { kernel_end, worker_end, _links: None };
        let links = programs.attach_helper(helper.kernel_end.ifindex, helper.worker_end.ifindex)?;
        helper._links = Some(Box::new(links));
        Ok(helper)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Err(error) = link::delete(&self.kernel_end.name) {
            say(format_args!("cannot delete {}: {error}", self.kernel_end.name));
        }
    }
}

/// `rules` are those of the run before, if only the ports have changed.
pub fn start(config: Config, rules: Option<Arc<RuleSet>>) -> Result<Running> {
    preflight::check_kernel()?;
    let mut ports = ports::find(&config)?;
    preflight::check_privilege()?;
    let cpus = preflight::choose_cpus(&config, ports.iter().map(|port| port.queues).max().unwrap_or(1))?;
    let monitor = Monitor::open().context("cannot read the host's network state")?;
    let mode = Mode { blocking: !config.alert_only, live: true };
    let routing = &monitor.state().routing;
    if config.wire {
        ports::check_wire(&ports, routing)?;
    }
    let rules = rules.map_or_else(|| load_rules(&config, mode, &ports, routing), Ok)?;

    let pins = Pins::claim(&config.paths.pins)?;
    let edition = pins.settings().map_or(0, |settings| next_edition(&settings[0]));
    let rulebook = load_rulebook(&config, edition, &ports, routing)?;
    let listener = control::Listener::bind(&config.paths.run)?;
    let names = ports.iter().map(|port| port.link.name.clone()).collect();
    let logs = Logs::open(config.paths.live_logs(), &config.eve, names)?;
    let (programs, maps) = Programs::load(config.flows.max, Some(&pins))?;
    let maps = Arc::new(maps);
    let helper = Helper::create(&pins, &programs, cpus.len() as u32)
        .context("cannot make the helper veth pair; the kernel needs the veth module")?;
    let adjustments = Adjustments::make(&ports, config.wire)?;
    let rings = bind(&mut ports, &helper, cpus.len(), &maps)?;

    let (earlier_ports, shared) = (maps.ports(), maps.settings());
    let earlier_adjustments = Adjustments::noted(shared);
    maps.set_ports(&ports.iter().map(|port| port.link.ifindex).collect::<Vec<_>>());
    shared.helper_ifindex.set(helper.kernel_end.ifindex);
    let (logger, log) = logger::Logger::start(logs, maps.clone())?;
    let log_losses = log.losses.clone();
    let requests = clerk::start(maps.index.clone(), config.flows.timeouts)?;
    shared.edition.set(edition);
    shared.generation.add(1);
    let mut follower = Follower::new(monitor, ports.clone(), rulebook, pins.outlive_this_process())?;
    let (view, network) = follower.survey(&config, &maps)?;
    let mut pipelines = make_pipelines(&config, mode, &rules, &maps, cpus.len() as u16);
    let logs_mappings = network.rulebook.nat.plans().any(|plan| plan.logs);
    let scribe = logs_mappings
        .then(|| Scribe::start(config.paths.live_logs(), network.mappings.clone(), maps.clone()));
    let scribe = scribe.transpose()?;
    if maps.inherited {
        pipelines.iter_mut().for_each(|pipeline| pipeline.restore_mappings(&network, maps.now()));
    }
    if network.rulebook.policy.is_some() {
        let known = Conntrack::open().and_then(|mut conntrack| conntrack.connections());
        let known = known
            .inspect_err(|error| say(format_args!("warning: cannot read conntrack's connections: {error}")));
        for (tuples, worker) in known.unwrap_or_default().into_iter().zip((0..pipelines.len()).cycle()) {
            pipelines[worker].pick_up(&network, tuples, maps.now());
        }
    }
    scribe.iter().for_each(Scribe::stop_waiting);
    follower.hand_out(&config, &maps, &network, |network| {
        pipelines.iter_mut().for_each(|pipeline| pipeline.set_network(network.clone()));
    });
    let outlets = Outlets { maps: maps.clone(), log, requests, helper: ports.len() };
    let (crew, threads) = Crew::start(&cpus, rings.into_iter().zip(pipelines), outlets)?;

    let hooks: Vec<_> = ports.iter().map(|port| (port.link.ifindex, port.xdp)).collect();
    if let Err(refusal) = programs.attach(&hooks, &pins)? {
        drop(threads);
        maps.set_ports(&earlier_ports);
        let port =
            ports.iter().find(|port| port.link.ifindex == refusal.ifindex).expect("it was one of them");
        return Err(port.explain(refusal));
    }
    adjustments.keep(earlier_adjustments, shared);
    shared.fail_open.set(config.fail_open.into());

    view.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    let firewall = Arc::new(Firewall {
        config,
        maps,
        rules,
        crew,
        log_losses,
        network: ArcSwap::new(network),
        view: ArcSwap::from_pointee(view),
    });
    follower.follow(&firewall, Duration::ZERO);
    if firewall.config.bypass.conntrack {
        super::mirror::start(&firewall)
            .context("cannot reach conntrack; load the nf_conntrack_netlink module")?;
    }
    let control = listener.serve(firewall.clone())?;
    say(readiness(&firewall, &ports, cpus.len()));
    Ok(Running {
        _control: control,
        threads,
        follower,
        firewall,
        _scribe: scribe,
        _logger: logger,
        _helper: helper,
        _pins: pins,
    })
}

fn readiness(firewall: &Firewall, ports: &[Port], workers: usize) -> String {
    let describe = |port: &Port| {
        let mode = if port.zero_copy { "zero-copy" } else { "copy mode" };
        format!("{} ({} queue(s), {mode})", port.link.name, port.queues)
    };
    let ports: Vec<_> = ports.iter().map(describe).collect();
    let (rules, forwarding) = (&firewall.rules, &firewall.view.load().forwarding);
    format!(
        "ready on {} with {workers} worker(s) and {} rules ({} skipped); {forwarding}",
        ports.join(", "),
        rules.len(),
        rules.skipped(),
    )
}

fn next_edition(settings: &Settings) -> u8 {
    settings.edition.get() % 254 + 1
}

fn load_rulebook(config: &Config, edition: u8, ports: &[Port], routing: &Routing) -> Result<Arc<Rulebook>> {
    let rulebook = Rulebook::compile(config, edition.into())?;
    rulebook.idle_rules(config).iter().for_each(|problem| say(format_args!("warning: {problem}")));
    let held: Vec<_> = ports.iter().map(|port| port.link.ifindex).collect();
    let network = Network::new(routing.clone(), &held, Arc::new(rulebook));
    forwarding::stray_nat(&network).map_or(Ok(network.rulebook), |problem| bail!(problem))
}

fn load_rules(config: &Config, mode: Mode, ports: &[Port], routing: &Routing) -> Result<Arc<RuleSet>> {
    let is_private = |net: IpNet| match net {
        IpNet::V4(net) => net.addr().is_private(),
        IpNet::V6(net) => net.addr().is_unique_local(),
    };
    let held: Vec<_> = ports.iter().map(|port| port.link.ifindex).collect();
    let mut inside: Vec<_> =
        Topology::new(routing, &held, false).covered().map(|(ifindex, _)| ifindex).collect();
    inside.sort_unstable();
    let inside = inside.into_iter().filter(|&ifindex| routing.prefixes(ifindex).any(is_private));
    let extra_home_net = inside
        .flat_map(|ifindex| routing.prefixes(ifindex))
        .filter(|net| matches!(net, IpNet::V6(net) if !net.addr().is_unicast_link_local()))
        .collect();
    let loaded = detect::load(config, &LoadOptions { mode, extra_home_net })?;
    let (blocking, others): (Vec<_>, Vec<_>) = loaded.problems.iter().partition(|problem| problem.blocking);
    others.iter().for_each(|problem| say(format_args!("skipped: {problem}")));
    if !blocking.is_empty() {
        let listed: Vec<_> = blocking.iter().map(ToString::to_string).collect();
        bail!(
            "{}\nSkipping a drop or reject rule would let its traffic through; mend it or remove it.",
            listed.join("\n")
        );
    }
    Ok(loaded.rules)
}

/// Opens every socket, and notes in `ports` where the kernel granted zero-copy.
fn bind(ports: &mut [Port], helper: &Helper, workers: usize, maps: &Maps) -> Result<Vec<Rings>> {
    let name = helper.worker_end.name.clone();
    let helper = Device { name, queues: workers as u32, mtu: HELPER_MTU, offers_zero_copy: false };
    let devices: Vec<_> = ports.iter().map(Port::device).chain([helper]).collect();
    let bound = ring::bind(&devices, workers)?;
    ports.iter_mut().zip(bound.zero_copy).for_each(|(port, zero_copy)| port.zero_copy = zero_copy);
    for (device, queue, socket) in bound.rings.iter().flat_map(Rings::sockets) {
        maps.add_socket(if device < ports.len() { device } else { MAX_PORTS }, queue, socket)?;
    }
    Ok(bound.rings)
}

fn make_pipelines(
    config: &Config,
    mode: Mode,
    rules: &Arc<RuleSet>,
    maps: &Maps,
    workers: u16,
) -> Vec<Pipeline> {
    let fingerprint = rules.fingerprint() ^ u64::from(mode.blocking);
    if maps.inherited && maps.settings().rules_fingerprint.get() != fingerprint {
        for (_, record) in maps.index.flows() {
            let still_dropped =
                record.path() == FlowPath::Drop && mode.blocking && rules.drops(record.sid.get());
            if !still_dropped && !record.has(FLOW_ACCEPTED | FLOW_DENIED | FLOW_REFUSED) {
                record.inspect_afresh();
            }
        }
    }
    maps.settings().rules_fingerprint.set(fingerprint);
    let share_out = if maps.inherited { FlowTable::adopt } else { FlowTable::create };
    let pipeline = |(flows, worker)| {
        Pipeline::new(Options { worker, workers, ..Options::new(config, mode) }, flows, rules.clone())
    };
    share_out(&maps.index, workers).into_iter().zip(0..).map(pipeline).collect()
}
