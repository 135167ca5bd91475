//! What `status` and `flows` say. The names of the fields are those of their JSON.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::Firewall;
pub use super::forwarding::Choice;
use crate::flow::Translation;
use crate::model::layout::{FlowRecord, FlowSide};
use crate::model::{Direction, DropReason, Path, Timestamp, protocol};
use crate::offload::Action;
use crate::output::protocol_name;
use crate::policy::{Ledger, Line, Policy, Trail};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Every queue of every port is forwarding.
    pub healthy: bool,
    pub forwarding: Choice,
    pub ports: Vec<PortStatus>,
    pub workers: Vec<WorkerStatus>,
    /// By the name of the action.
    pub xdp: BTreeMap<String, Traffic>,
    /// What the workers dropped, by reason.
    pub drops: BTreeMap<String, u64>,
    pub rules: RuleCounts,
    pub alerts: AlertCounts,
    /// Records other than alerts that found the queue full, and any line that the disk refused.
    pub log_records_lost: u64,
    pub flows: FlowCounts,
    pub copies: CopyCounts,
    pub held: super::held::Held,
    pub failover: Option<super::mirror::Standing>,
    /// How often each limit of the inspection was reached.
    pub limits: BTreeMap<String, u64>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub name: String,
    pub driver: String,
    pub queues: u32,
    pub native_xdp: bool,
    pub zero_copy: bool,
    /// Which program sends offloaded packets out of it: `xdp` or `tc`.
    pub offload: String,
    /// Why it does not forward.
    pub problem: Option<String>,
    /// Some member of its bond or bridge is up.
    pub group_is_up: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub cpu: usize,
    pub alive: bool,
    pub packets: u64,
    pub bytes: u64,
    pub transmitted: u64,
    pub to_kernel: u64,
    pub handed_over: u64,
    pub flows: u64,
    /// The most that one of its receive rings held in the last second.
    pub ring_percent: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rate {
    pub pps: u64,
    pub bps: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
    #[serde(flatten)]
    pub rate: Rate,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleCounts {
    pub loaded: usize,
    pub skipped: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AlertCounts {
    pub raised: u64,
    pub lost: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FlowCounts {
    pub active: u64,
    pub max: u32,
}

/// Frames copied for captures and the mirror.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopyCounts {
    pub made: u64,
    pub lost: u64,
}

impl Status {
    /// Like `healthy`, but a bond or a bridge may have lost some of its members.
    pub fn forwards(&self) -> bool {
        self.workers.iter().all(|worker| worker.alive)
            && self.ports.iter().all(|port| port.problem.is_none() || port.group_is_up)
    }

    pub(super) fn of(firewall: &Firewall) -> Self {
        let Firewall { maps, crew, log_losses, captures, .. } = firewall;
        let rules = firewall.in_force.load().rules.clone();
        let (view, now) = (firewall.view.load(), maps.now());
        let worker = |(&cpu, tally): (&usize, &super::crew::Tally)| WorkerStatus {
            cpu,
            alive: now.0 < tally.heartbeat.get(),
            packets: tally.packets.get(),
            bytes: tally.bytes.get(),
            transmitted: tally.transmitted.get(),
            to_kernel: tally.to_kernel.get(),
            handed_over: tally.handed_over.get(),
            flows: tally.flows.get(),
            ring_percent: tally.ring_percent.get(),
        };
        let traffic = |action: Action| {
            let (count, rate) =
                (maps.count(action), view.rates.get(action as usize).copied().unwrap_or_default());
            (<&str>::from(action).into(), Traffic { packets: count.packets, bytes: count.bytes, rate })
        };
        let dropped =
            |reason: DropReason| (<&str>::from(reason).into(), crew.total(|tally| &tally.drops[reason]));
        Self {
            healthy: maps.is_alive() && view.ports.iter().all(|port| port.problem.is_none()),
            forwarding: view.forwarding.clone(),
            ports: view.ports.clone(),
            workers: crew.cpus.iter().zip(&*crew.tallies).map(worker).collect(),
            xdp: Action::iter().map(traffic).collect(),
            drops: DropReason::iter().map(dropped).collect(),
            rules: RuleCounts { loaded: rules.len(), skipped: rules.skipped() },
            alerts: AlertCounts {
                raised: crew.total(|tally| &tally.alerts),
                lost: log_losses.alerts.load(Relaxed),
            },
            log_records_lost: log_losses.events.load(Relaxed) + log_losses.unwritten.load(Relaxed),
            flows: FlowCounts { active: crew.total(|tally| &tally.flows), max: maps.index.capacity() },
            copies: CopyCounts {
                made: captures.totals.copied.load(Relaxed),
                lost: captures.totals.lost.load(Relaxed),
            },
            failover: firewall.pair.as_ref().map(super::mirror::Pair::standing),
            held: super::held::Held::of(firewall),
            limits: rules
                .counters()
                .into_iter()
                .chain([("flows_evicted", crew.total(|tally| &tally.held.flows_evicted))])
                .map(|(limit, times)| (limit.into(), times))
                .collect(),
            warnings: view.warnings.clone(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub rules: usize,
    /// The seconds after which it is undone, unless it is confirmed.
    pub confirm_within: Option<u64>,
}

/// The addresses are those of the real ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct FlowReport {
    pub proto: String,
    pub src_ip: IpAddr,
    pub src_port: u16,
    pub dest_ip: IpAddr,
    pub dest_port: u16,
    pub path: Path,
    pub state: String,
    /// Seconds since the first packet, and since the last.
    pub age: u64,
    pub idle: u64,
    pub nat: Option<Translation>,
    /// The policy rule that decided on it.
    pub rule: Option<String>,
    pub mark: u32,
    /// The signature that dropped or bypassed it.
    pub sid: Option<u32>,
    /// Why it is still inspected.
    pub why: Option<String>,
    pub to_server: Counts,
    pub to_client: Counts,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Counts {
    pub worker_packets: u64,
    pub worker_bytes: u64,
    pub xdp_packets: u64,
    pub xdp_bytes: u64,
}

impl From<&FlowSide> for Counts {
    fn from(side: &FlowSide) -> Self {
        let ((worker_packets, worker_bytes), (xdp_packets, xdp_bytes)) = (side.in_worker(), side.in_xdp());
        Self { worker_packets, worker_bytes, xdp_packets, xdp_bytes }
    }
}

impl FlowReport {
    /// Otherwise the ports hold a query's identifier and type, or nothing.
    pub fn has_ports(&self) -> bool {
        matches!(self.proto.as_str(), "TCP" | "UDP" | "SCTP")
    }

    pub(super) fn of(
        record: &FlowRecord,
        why: Option<String>,
        policy: Option<&Policy>,
        now: Timestamp,
    ) -> Self {
        let inside = record.inside_tuple(Direction::ToServer);
        let state = match inside.protocol {
            protocol::TCP => record.tcp_state().into(),
            _ if record.is_answered() => "established",
            _ => "new",
        };
        Self {
            proto: protocol_name(inside.protocol, "").into(),
            src_ip: inside.src_ip(),
            src_port: inside.src_port,
            dest_ip: inside.dst_ip(),
            dest_port: inside.dst_port,
            path: record.path(),
            state: state.into(),
            age: now.since(Timestamp(record.started.get())).as_secs(),
            idle: now.secs().saturating_sub(record.last_seen.get().into()),
            nat: record.translation(),
            rule: policy
                .and_then(|policy| Some(policy.decisive(Trail(record.trail.get()))?.name.to_string())),
            mark: record.mark.get(),
            sid: Some(record.sid.get()).filter(|sid| ![0, crate::pipeline::KILLED].contains(sid)),
            why,
            to_server: record.side(Direction::ToServer).into(),
            to_client: record.side(Direction::ToClient).into(),
        }
    }
}

/// Nothing if there is no policy.
pub(super) fn policy_lines(firewall: &Firewall) -> Option<Vec<Line>> {
    let network = firewall.network.load_full();
    let (policy, mut ledger) = (network.rulebook.policy.as_ref()?, Ledger::default());
    firewall.crew.ask_all(|pipeline| pipeline.ledger().clone()).iter().for_each(|part| ledger.merge(part));
    for (_, record) in firewall.maps.index.flows() {
        ledger.add(Trail(record.trail.get()), record.ingress.get(), crate::pipeline::totals(record));
    }
    Some(ledger.lines(policy, |ifindex| network.interface(ifindex).to_string()))
}
