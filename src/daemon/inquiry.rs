//! What `drops`, `explain` and `kill` do in the running firewall.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Firewall;
use super::report::FlowReport;
use crate::model::layout::{FLOW_DENIED, FLOW_REFUSED, FlowRecord};
use crate::model::{Direction, DropReason, Path, Timestamp, Tuple, protocol};
use crate::output::protocol_name;
use crate::pipeline::{Blame, Decision, Dropped, KILLED};
use crate::policy::Trail;

/// How many flows the workers are given at once, so that forwarding never waits long.
const LOT: usize = 256;

/// Selects by either end's inside address and port.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub host: Option<IpNet>,
    pub peer: Option<IpNet>,
    pub port: Option<u16>,
    pub proto: Option<String>,
}

impl Selection {
    fn holds(&self, tuple: &Tuple) -> bool {
        let is_in = |net: Option<IpNet>, address: IpAddr| net.is_none_or(|net| net.contains(&address));
        let is_named = |name: &String| {
            protocol_name(tuple.protocol, "").eq_ignore_ascii_case(name)
                || (name == "icmp" && tuple.is_icmp())
        };
        [*tuple, tuple.reverse()]
            .iter()
            .any(|ends| is_in(self.host, ends.src_ip()) && is_in(self.peer, ends.dst_ip()))
            && self
                .port
                .is_none_or(|port| tuple.has_ports() && [tuple.src_port, tuple.dst_port].contains(&port))
            && self.proto.as_ref().is_none_or(is_named)
    }

    pub fn is_everything(&self) -> bool {
        self.host.is_none() && self.peer.is_none() && self.port.is_none() && self.proto.is_none()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DropReport {
    /// Of the latest of its packets.
    pub timestamp: jiff::Timestamp,
    pub packets: u64,
    pub stage: String,
    pub reason: String,
    pub in_iface: Option<String>,
    pub proto: Option<String>,
    pub src_ip: Option<IpAddr>,
    pub src_port: Option<u16>,
    pub dest_ip: Option<IpAddr>,
    pub dest_port: Option<u16>,
    /// The policy rule, with its line, or the signature.
    pub rule: Option<String>,
    pub line: Option<usize>,
    pub sid: Option<u32>,
}

/// What XDP has dropped of one direction of a flow that it still knows.
fn in_xdp(record: &FlowRecord, direction: Direction) -> Option<Dropped> {
    let (side, by_policy) = (record.side(direction), record.has(FLOW_REFUSED | FLOW_DENIED));
    (record.path() == Path::Drop && side.in_xdp().0 > 0).then(|| Dropped {
        time: Timestamp::from_secs(record.last_seen.get().into()),
        packets: side.in_xdp().0,
        reason: if by_policy { DropReason::Policy } else { DropReason::DroppedFlow },
        port: side.port(),
        tuple: Some(record.inside_tuple(direction)),
        blame: Blame { trail: Trail(record.trail.get()), sid: record.sid.get() },
    })
}

/// The oldest first.
pub(super) fn drops(firewall: &Firewall, selection: &Selection) -> impl Iterator<Item = DropReport> {
    let by_workers = firewall.crew.ask_all(|pipeline| pipeline.recent_drops()).into_iter().flatten();
    let by_xdp = firewall
        .maps
        .index
        .flows()
        .flat_map(|(_, record)| Direction::BOTH.map(|direction| in_xdp(record, direction)));
    let all =
        by_workers.map(|each| (each.reason.stage(), each)).chain(by_xdp.flatten().map(|each| ("xdp", each)));
    let is_wanted =
        |each: &Dropped| each.tuple.map_or(selection.is_everything(), |tuple| selection.holds(&tuple));
    let mut wanted: Vec<_> = all.filter(|(_, each)| is_wanted(each)).collect();
    wanted.sort_by_key(|(_, each)| each.time);
    let network = firewall.network.load_full();
    wanted.into_iter().map(move |(stage, Dropped { time, packets, reason, port, tuple, blame })| {
        let policy = network
            .rulebook
            .policy
            .as_ref()
            .filter(|_| matches!(reason, DropReason::Policy | DropReason::PolicyLimit));
        let (rule, ported) =
            (policy.and_then(|policy| policy.decisive(blame.trail)), tuple.filter(Tuple::has_ports));
        DropReport {
            timestamp: jiff::Timestamp::from_microsecond((firewall.maps.to_wall(time).0 / 1000) as i64)
                .unwrap_or_default(),
            packets,
            stage: stage.into(),
            reason: if blame.sid == KILLED { "killed" } else { reason.into() }.into(),
            in_iface: network
                .ports
                .get(usize::from(port))
                .map(|port| network.interface(port.ifindex).to_string()),
            proto: tuple.map(|tuple| protocol_name(tuple.protocol, "").into()),
            src_ip: tuple.map(|tuple| tuple.src_ip()),
            src_port: ported.map(|tuple| tuple.src_port),
            dest_ip: tuple.map(|tuple| tuple.dst_ip()),
            dest_port: ported.map(|tuple| tuple.dst_port),
            rule: rule.map(|rule| rule.name.to_string()),
            line: rule.and_then(|rule| rule.line),
            sid: Some(blame.sid).filter(|sid| {
                ![0, KILLED].contains(sid) && matches!(reason, DropReason::Rule | DropReason::DroppedFlow)
            }),
        }
    })
}

/// Returns the flows that were ended.
pub(super) fn kill(firewall: &Firewall, selection: &Selection, reset: bool) -> Result<Vec<FlowReport>> {
    let (maps, network) = (&firewall.maps, firewall.network.load_full());
    let selected =
        maps.index.flows().filter(|(_, record)| selection.holds(&record.inside_tuple(Direction::ToServer)));
    let (flows, mut killed): (Vec<_>, _) =
        (selected.map(|(slot, record)| (slot, record.started.get())).collect(), Vec::new());
    for lot in flows.chunks(LOT).map(Arc::<[_]>::from) {
        let now = maps.now();
        let ended = firewall.crew.ask_all(move |pipeline| {
            lot.iter()
                .filter(|&&(slot, started)| pipeline.kill(slot, started, reset, now))
                .map(|&(slot, _)| slot)
                .collect::<Vec<_>>()
        });
        ensure!(ended.len() == firewall.crew.cpus.len(), "a worker hangs, so some flows live on; try again");
        let report =
            |slot| FlowReport::of(maps.index.record(slot), None, network.rulebook.policy.as_ref(), now);
        killed.extend(ended.into_iter().flatten().map(report));
    }
    Ok(killed)
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Described {
    pub protocol: u8,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub interface: Option<String>,
}

pub(super) fn explain(
    firewall: &Firewall,
    Described { protocol, from, to, interface }: Described,
) -> Result<Vec<Decision>> {
    let network = firewall.network.load();
    let find = |name: String| {
        let link = network.routing.links.values().find(|link| link.name == name);
        link.map(|link| link.ifindex).with_context(|| format!("there is no interface {name}"))
    };
    let (ingress, now, ipv6) = (interface.map(find).transpose()?, firewall.maps.now(), from.is_ipv6());
    let tuple = Tuple {
        src: from.ip().into(),
        dst: to.ip().into(),
        src_port: from.port(),
        dst_port: to.port(),
        protocol,
        ipv6,
    };
    let is_known = [protocol::TCP, protocol::UDP].contains(&protocol) || tuple.is_icmp();
    ensure!(is_known && ipv6 == to.is_ipv6(), "only TCP, UDP and ping within one family can be explained");
    let answers = firewall.crew.ask_all(move |pipeline| pipeline.explain(ingress, &tuple, now));
    answers.into_iter().flatten().next().context("the flow's worker does not answer")
}
