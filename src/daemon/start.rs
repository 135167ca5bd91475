//! Brings the firewall up. Until the programs are pinned, each step is undone by dropping what it made.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;

use super::adjust::Adjustments;
use super::crew::{Crew, Outlets};
use super::follow::Follower;
use super::helper::Helper;
use super::journal::Scribe;
use super::ports::{self, HELPER_MTU, Port};
use super::reload::{self, InForce, Reloader, Reread};
use super::roster::Roster;
use super::running::Running;
use super::{Firewall, capture, clerk, control, logger, metrics, mirror, preflight, say, shutter};
use crate::config::Config;
use crate::flow::FlowTable;
use crate::host::Monitor;
use crate::host::conntrack::Conntrack;
use crate::model::layout::MAX_PORTS;
use crate::offload::{Maps, Pins, Programs};
use crate::output::Logs;
use crate::pipeline::{Options, Pipeline, revoke_verdict};
use crate::ring::{self, Device, Rings};
use crate::route::Topology;

/// `earlier` is what was in force, if only the ports have changed.
pub fn start(
    config: &Config,
    earlier: Option<Arc<InForce>>,
    reread: Reread,
    roster: &Roster,
) -> Result<Running> {
    preflight::check_kernel()?;
    let mut ports = roster.find(config)?;
    preflight::check_privilege()?;
    let cpus = preflight::choose_cpus(config, ports.iter().map(|port| port.queues).max().unwrap_or(1))?;
    let monitor = Monitor::open().context("cannot read the host's network state")?;
    let (routing, held) =
        (&monitor.state().routing, ports.iter().map(|port| port.link.ifindex).collect::<Vec<_>>());
    if config.wire {
        ports::check_wire(&ports, routing)?;
    }

    let pins = Pins::claim(&config.paths.pins)?;
    let edition = reload::next_edition(pins.settings().map_or(0, |settings| settings[0].edition.get()));
    let in_force = earlier
        .map_or_else(|| InForce::load(config.clone(), edition, &held, routing, None).map(Arc::new), Ok)?;
    let listener = control::Listener::bind(&config.paths.run)?;
    let metrics = config.metrics.map(metrics::Endpoint::bind).transpose()?;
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
    maps.set_ports(&held);
    shared.helper_ifindex.set(helper.kernel_end.ifindex);
    let (logger, log) = logger::Logger::start(logs, maps.clone())?;
    let (log_losses, latest_alerts) = (log.losses.clone(), log.latest.clone());
    let requests = clerk::start(maps.index.clone(), config.flows.timeouts)?;
    shared.edition.set(edition);
    shared.generation.add(1);
    let topology = Topology::new(routing, &held, config.wire);
    let mut follower = Follower::new(
        monitor,
        (roster.clone(), ports.clone()),
        in_force.rulebook.clone(),
        pins.outlive_this_process(),
    )?;
    follower.look_for_programs(config, &topology);
    let (view, network) = follower.survey(config, &maps)?;
    let mut pipelines = make_pipelines(&in_force, &maps, cpus.len() as u16);
    let scribe = Scribe::start_if_wanted(&in_force, &network.mappings, &maps)?;
    if maps.inherited {
        pipelines.iter_mut().for_each(|pipeline| pipeline.restore_mappings(&network, maps.now()));
    }
    if network.rulebook.policy.is_some() {
        let known = Conntrack::open().and_then(|mut conntrack| conntrack.connections());
        let known = known
            .inspect_err(|error| say(format_args!("warning: cannot read conntrack's connections: {error}")));
        let known = known.unwrap_or_default().into_iter().filter(|entry| entry.is_answered);
        let unshared = known.filter(|entry| !config.failover || !mirror::is_shared(entry));
        for (entry, worker) in unshared.zip((0..pipelines.len()).cycle()) {
            pipelines[worker].pick_up(&network, entry.tuples, maps.now());
        }
    }
    scribe.iter().for_each(Scribe::stop_waiting);
    follower.hand_out(config, &maps, &network, |network| {
        pipelines.iter_mut().for_each(|pipeline| pipeline.set_network(network.clone()));
    });
    let (captures, collector) = capture::Hub::start(programs.tapping()?, &ports, maps.clone())?;
    captures.set_mirror(config.mirror)?;
    let outlets = Outlets {
        maps: maps.clone(),
        log,
        requests,
        captures: captures.clone(),
        helper: ports.len(),
        helper_ifindex: helper.worker_end.ifindex,
    };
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
    let (reloader, orders) = Reloader::new(reread);
    let firewall = Arc::new(Firewall {
        in_force: ArcSwap::new(in_force),
        reloader,
        maps,
        crew,
        captures,
        log_losses,
        latest_alerts,
        pair: config.failover.then(mirror::Pair::default),
        network: ArcSwap::new(network),
        view: ArcSwap::from_pointee(view),
    });
    follower.follow(&firewall, Duration::ZERO);
    if config.bypass.conntrack || config.failover {
        mirror::start(&firewall).context("cannot reach conntrack; load the nf_conntrack_netlink module")?;
    }
    let control = listener.serve(firewall.clone())?;
    metrics.iter().try_for_each(|endpoint| endpoint.serve(&firewall))?;
    shutter::remember(&firewall);
    say(readiness(&firewall, &ports, cpus.len()));
    Ok(Running {
        _control: control,
        orders,
        threads,
        follower,
        firewall,
        scribe,
        fallback: None,
        home: Default::default(),
        _metrics: metrics,
        _collector: collector,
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
    let (rules, forwarding) = (&firewall.in_force.load().rules, &firewall.view.load().forwarding);
    format!(
        "ready on {} with {workers} worker(s) and {} rules ({} skipped); {forwarding}",
        ports.join(", "),
        rules.len(),
        rules.skipped(),
    )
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

fn make_pipelines(in_force: &InForce, maps: &Maps, workers: u16) -> Vec<Pipeline> {
    let (InForce { config, rules, .. }, fingerprint) = (in_force, in_force.rules.fingerprint());
    let mode = reload::mode(config);
    if maps.inherited && maps.settings().rules_fingerprint.get() != fingerprint {
        let upheld = in_force.upheld(None);
        maps.index.flows().for_each(|(_, record)| revoke_verdict(record, &upheld));
    }
    maps.settings().rules_fingerprint.set(fingerprint);
    let share_out = if maps.inherited { FlowTable::adopt } else { FlowTable::create };
    let pipeline = |(flows, worker)| {
        Pipeline::new(Options { worker, workers, ..Options::new(config, mode) }, flows, rules.clone())
    };
    share_out(&maps.index, workers).into_iter().zip(0..).map(pipeline).collect()
}
