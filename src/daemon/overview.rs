//! What `xskfw top` shows: the firewall over a short time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ahash::HashMap;
use serde::{Deserialize, Serialize};

use super::Firewall;
use super::report::{FlowReport, Rate, Status};
use crate::model::{Alert, AlertAction, Timestamp};
use crate::pipeline::totals;

/// Of flows and of rules.
const LISTED: usize = 32;
const LONGEST: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub status: Status,
    /// By XDP's action.
    pub path_rates: BTreeMap<String, Rate>,
    pub worker_rates: Vec<Rate>,
    /// Packets a second that the workers drop.
    pub drop_rate: u64,
    pub busiest_flows: Vec<BusyFlow>,
    pub latest_alerts: Vec<AlertReport>,
    pub costliest_rules: Vec<RuleCost>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BusyFlow {
    #[serde(flatten)]
    pub flow: FlowReport,
    #[serde(flatten)]
    pub rate: Rate,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AlertReport {
    pub timestamp: jiff::Timestamp,
    pub sid: u32,
    pub signature: String,
    pub blocked: bool,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleCost {
    pub sid: u32,
    pub signature: String,
    /// Estimated, since the rules were loaded.
    pub seconds: f64,
}

impl AlertReport {
    fn of(Alert { time, signature, action, tuple, .. }: &Alert) -> Self {
        let port = |port| if tuple.has_ports() { port } else { 0 };
        Self {
            timestamp: jiff::Timestamp::from_nanosecond(time.0.into()).unwrap_or_default(),
            sid: signature.sid,
            signature: signature.message.to_string(),
            blocked: *action == AlertAction::Blocked,
            from: (tuple.src_ip(), port(tuple.src_port)).into(),
            to: (tuple.dst_ip(), port(tuple.dst_port)).into(),
        }
    }
}

impl Overview {
    /// Takes about as long as it measures.
    pub(super) fn of(firewall: &Firewall, time: Duration) -> Self {
        let (index, since) = (&firewall.maps.index, firewall.maps.now());
        let (started, before) = (Instant::now(), Status::of(firewall));
        let counts = |record| (totals(record).packets as u64, totals(record).bytes as u64);
        let earlier: HashMap<_, _> =
            index.flows().map(|(slot, record)| (slot.index(), counts(record))).collect();
        std::thread::sleep(time.min(LONGEST).saturating_sub(started.elapsed()));

        let (status, seconds) = (Status::of(firewall), started.elapsed().as_secs_f64());
        let per_second = |now: u64, then: u64| (now.saturating_sub(then) as f64 / seconds).round() as u64;
        let rate = |now: (u64, u64), then: (u64, u64)| Rate {
            pps: per_second(now.0, then.0),
            bps: 8 * per_second(now.1, then.1),
        };
        let rates = index.flows().map(|(slot, record)| {
            let then = earlier.get(&slot.index()).filter(|_| Timestamp(record.started.get()) < since);
            (record, rate(counts(record), then.copied().unwrap_or_default()))
        });
        let mut busy: Vec<_> = rates.filter(|(_, rate)| rate.bps > 0).collect();
        busy.sort_unstable_by_key(|(_, rate)| Reverse(rate.bps));
        let (network, now) = (firewall.network.load(), firewall.maps.now());
        let describe = |(record, rate)| BusyFlow {
            flow: FlowReport::of(record, None, network.rulebook.policy.as_ref(), now),
            rate,
        };

        let paths = status.xdp.iter().zip(before.xdp.values());
        let workers = status.workers.iter().zip(&before.workers);
        let rules = firewall.in_force.load().rules.clone();
        let costs = rules.costliest(LISTED).into_iter().map(|(rule, cost)| RuleCost {
            sid: rule.sid,
            signature: rule.message.to_string(),
            seconds: cost.as_secs_f64(),
        });
        Self {
            path_rates: paths
                .map(|((name, now), then)| {
                    (name.clone(), rate((now.packets, now.bytes), (then.packets, then.bytes)))
                })
                .collect(),
            worker_rates: workers
                .map(|(now, then)| rate((now.packets, now.bytes), (then.packets, then.bytes)))
                .collect(),
            drop_rate: per_second(status.drops.values().sum(), before.drops.values().sum()),
            busiest_flows: busy.into_iter().take(LISTED).map(describe).collect(),
            latest_alerts: firewall.latest_alerts.list(AlertReport::of),
            costliest_rules: costs.collect(),
            status,
        }
    }
}
