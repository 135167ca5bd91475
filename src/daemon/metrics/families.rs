//! The metrics. Their numbers are those of `xskfw status` and `xskfw nat`.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::daemon::Firewall;
use crate::daemon::report::{Status, WorkerStatus};
use crate::model::printable;

type Labels = Vec<(&'static str, String)>;

struct Families(Registry);

impl Families {
    fn counter(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn gauge(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, printable(&value.to_string()).into())]
}

fn alone<T>(value: T) -> [(Labels, T); 1] {
    [(Labels::new(), value)]
}

fn by_worker<T>(status: &Status, value: impl Fn(&WorkerStatus) -> T) -> impl Iterator<Item = (Labels, T)> {
    status.workers.iter().enumerate().map(move |(number, worker)| (label("worker", number), value(worker)))
}

pub fn text(firewall: &Firewall) -> String {
    let (status, mut all) = (Status::of(firewall), Families(Registry::with_prefix("xskfw")));
    add_health(&mut all, &status);
    add_traffic(&mut all, &status);
    add_inspection(&mut all, &status);
    add_failover(&mut all, &status);

    // A worker that hangs may hold the mappings' lock.
    let usage = status.held.nat_ports.map_or_default(|_| firewall.network.load().mappings.usage());
    let used = usage.iter().flat_map(|of| {
        [("tcp", of.tcp), ("udp", of.udp), ("icmp", of.icmp)].map(|(proto, used)| {
            ([label("address", of.outside_ip), label("proto", proto)].concat(), used as f64)
        })
    });
    all.gauge("nat_ports_used", "Ports of an outside address that are mapped", used);
    let ports = usage.iter().map(|of| (label("address", of.outside_ip), of.ports as f64));
    all.gauge("nat_ports_max", "Ports that an outside address has for each protocol", ports);

    let mut text = String::new();
    prometheus_text::encode(&mut text, &all.0).expect("a string takes any text");
    text
}

fn add_health(all: &mut Families, status: &Status) {
    all.gauge("build_info", "The version", [(label("version", env!("CARGO_PKG_VERSION")), 1.0)]);
    all.gauge("healthy", "Whether every queue of every port is forwarding", alone(status.healthy.into()));
    all.gauge("warnings", "Warnings that `xskfw status` shows", alone(status.warnings.len() as f64));
    all.gauge(
        "forwarding_info",
        "How transit traffic is forwarded",
        [(label("kind", status.forwarding.kind), 1.0)],
    );
    let ports = status.ports.iter().map(|port| (label("port", &port.name), port.problem.is_none().into()));
    all.gauge("port_forwarding", "Whether the port is forwarding", ports);
    all.gauge(
        "worker_alive",
        "Whether the worker's heartbeat is current",
        by_worker(status, |it| it.alive.into()),
    );
    let fill = by_worker(status, |it| it.ring_percent as f64 / 100.0);
    all.gauge("worker_ring_fill_ratio", "The most that a receive ring held in the last second", fill);
    all.counter(
        "log_records_lost",
        "Log records lost to a slow or full disk",
        alone(status.log_records_lost),
    );
    all.counter("copies", "Frames copied for captures and the mirror", alone(status.copies.made));
    all.counter("copies_lost", "Copies that a capture or the mirror lost", alone(status.copies.lost));
}

fn add_traffic(all: &mut Families, status: &Status) {
    let actions = || status.xdp.iter().map(|(action, traffic)| (label("action", action), traffic));
    let packets = actions().map(|(labels, traffic)| (labels, traffic.packets));
    all.counter("packets", "Packets, each under the one thing that the BPF programs did with it", packets);
    all.counter(
        "bytes",
        "The bytes of those packets",
        actions().map(|(labels, traffic)| (labels, traffic.bytes)),
    );
    all.counter("worker_packets", "Packets that the worker received", by_worker(status, |it| it.packets));
    all.counter("worker_bytes", "Bytes that the worker received", by_worker(status, |it| it.bytes));
    all.counter(
        "worker_handed_over",
        "Packets passed on to their flow's owner",
        by_worker(status, |it| it.handed_over),
    );
    let drops = status.drops.iter().map(|(reason, &packets)| (label("reason", reason), packets));
    all.counter("worker_drops", "Packets that the workers dropped", drops);
    all.gauge("flows", "Flows in the table", alone(status.flows.active as f64));
    all.gauge("flows_max", "Flows that the table can hold", alone(status.flows.max.into()));
}

fn add_inspection(all: &mut Families, status: &Status) {
    all.gauge("rules_loaded", "Rules in force", alone(status.rules.loaded as f64));
    all.gauge("rules_skipped", "Rules that could not be loaded", alone(status.rules.skipped as f64));
    let held =
        [("streams", status.held.stream_bytes as f64), ("fragments", status.held.fragment_bytes as f64)];
    all.gauge(
        "reassembly_bytes",
        "Memory that reassembly holds",
        held.map(|(of, bytes)| (label("of", of), bytes)),
    );
    all.counter("alerts", "Alerts raised", alone(status.alerts.raised));
    all.counter("alerts_lost", "Alerts that found the log's queue full", alone(status.alerts.lost));
    let limits = status.limits.iter().map(|(limit, &times)| (label("limit", limit), times));
    all.counter(
        "limits_reached",
        "Times that inspection reached a limit, since the rules were loaded",
        limits,
    );
}

fn add_failover(all: &mut Families, status: &Status) {
    let Some(standing) = status.failover else { return };
    all.gauge(
        "failover_info",
        "Whether the other node's flows are known",
        [(label("state", standing.state), 1.0)],
    );
    let flows = [("carried", standing.carried), ("standing_by", standing.standing_by)];
    let flows = flows.map(|(role, flows)| (label("role", role), flows as f64));
    all.gauge("failover_flows", "Flows that this node forwards, and those that it holds ready", flows);
    all.counter("failover_refused", "Flows of the other node that found no place", alone(standing.refused));
}
