//! Says what would become of a packet, decision by decision, and changes nothing.

use serde::{Deserialize, Serialize};

use super::admit::Admission;
use super::network::{Arrival, HOST, Way};
use super::{Fate, Frame, Network, Origin, Pipeline, Run, Sorted};
use crate::classify::{Crossing, number_address};
use crate::config::Action;
use crate::model::layout::{FLOW_DENIED, FLOW_REFUSED, FlowRecord};
use crate::model::{Direction, Path, Timestamp, Tuple, protocol};
use crate::nat::Source;
use crate::policy::{Policy, Trail};
use crate::route::Route;
use crate::wire::build;
use crate::wire::tcp::SYN;

#[derive(Debug, Serialize, Deserialize)]
pub struct Decision {
    pub stage: String,
    pub finding: String,
    /// Of the rule in the configuration.
    pub line: Option<usize>,
}

#[derive(Default)]
struct Account(Vec<Decision>);

impl Account {
    fn say(&mut self, stage: &str, finding: impl ToString, line: Option<usize>) {
        self.0.push(Decision { stage: stage.into(), finding: finding.to_string(), line });
    }

    fn cite(&mut self, policy: &Policy, matched: &[u32], crossing: &Crossing) {
        for rule in matched.iter().map(|&number| policy.rule(number)) {
            let action = rule.action.map_or("matches".into(), |action| format!("says {action}"));
            self.say(
                "policy",
                format_args!("from {} to {}: {} {action}", crossing.from, crossing.to, rule.name),
                rule.line,
            );
        }
    }

    fn route(&mut self, network: &Network, at: &Arrival, ingress: u32, tuple: &Tuple) {
        let (src, dst) = (tuple.src_ip(), tuple.dst_ip());
        match (network.exit(ingress, at, src, dst), network.routing.route(ingress, src, dst)) {
            (HOST, _) => self.say("route", "it is for the host itself", None),
            (exit, _) if at.zone == 0 && network.host_reroutes() => self.say(
                "route",
                format_args!("the host's routing rules decide, most likely for {}", network.interface(exit)),
                None,
            ),
            (exit, Route::Forward(hop)) if at.zone == 0 => {
                self.say(
                    "route",
                    format_args!("out of {} to {}, MTU {}", network.interface(exit), hop.next, hop.mtu),
                    None,
                );
                let mac = hop.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
                self.say("neighbour", mac.unwrap_or("not resolved; the kernel will ask for it".into()), None);
            }
            (exit, _) if at.zone != 0 => {
                self.say("route", format_args!("switched to {}", network.interface(exit)), None)
            }
            _ => self.say("route", "there is no route that xskfw can follow, so the kernel decides", None),
        }
        let way = match network.way(at, src, dst) {
            Way::Stack => "through the host's stack, on the path kernel once it is no longer inspected",
            Way::Direct { .. } => {
                "straight out of the port, on the path offload once it is no longer inspected"
            }
        };
        self.say("way", way, None);
    }
}

impl Pipeline {
    /// For the first packet of a connection from the interface `ingress`, or for the flow that has this tuple.
    /// Nothing if that flow is another worker's.
    pub fn explain(&mut self, ingress: Option<u32>, tuple: &Tuple, now: Timestamp) -> Option<Vec<Decision>> {
        let (network, index, mut account) = (self.network.clone()?, self.index.clone(), Account::default());
        // Flows are listed by their inside addresses, whichever tuple they arrive with.
        let is_named =
            |record: &FlowRecord| Direction::BOTH.iter().any(|&each| record.inside_tuple(each) == *tuple);
        let found = index.find(tuple, 0).map(|found| found.slot);
        match found.or_else(|| {
            index
                .find(&tuple.reverse(), 0)
                .map(|found| found.slot)
                .filter(|&slot| is_named(index.record(slot)))
        }) {
            Some(slot) => explain_flow(&mut account, &network, index.record(slot), self.why_inspected(slot)?),
            None => self.run().explain_packet(&mut account, &network, ingress, tuple, now),
        }
        Some(account.0)
    }
}

fn explain_flow(account: &mut Account, network: &Network, record: &FlowRecord, why: String) {
    let (mut crossing, at) = (network.crossing_of(record), Arrival::recorded(record, record.opener()));
    crossing.to = network.departure_of(record).unwrap_or(crossing.to);
    account.say("flow", format_args!("it belongs to the open flow {}", crossing.tuple), None);
    if let Some(forward) = network.forward_of(record).filter(|_| record.is_translated()) {
        account.say(
            "nat",
            format_args!("forwarded to {} port {}", forward.address, forward.port),
            forward.line,
        );
    }
    if let Some(policy) = &network.rulebook.policy {
        account.cite(policy, &policy.matched(Trail(record.trail.get())).unwrap_or_default(), &crossing);
    }
    let verdict = match (record.path(), record.sid.get()) {
        _ if record.has(FLOW_REFUSED | FLOW_DENIED) => {
            return account.say("path", "drop, as the policy says", None);
        }
        (_, super::KILLED) => return account.say("path", "drop, since it was killed", None),
        (Path::Drop, sid) => return account.say("path", format_args!("drop, by sid {sid}"), None),
        (Path::Inspect, _) => why,
        (_, 0) => "none has to see more of it".into(),
        (_, sid) => format!("sid {sid} has bypassed it"),
    };
    account.say("signatures", verdict, None);
    if let Some((address, port)) = record.new_source(Direction::ToServer) {
        let line = network.rulebook.nat.source(&crossing).1;
        account.say(
            "nat",
            format_args!("it leaves as {} port {port}", address.to_ip(crossing.tuple.ipv6)),
            line,
        );
    }
    account.route(network, &at, record.ingress.get(), &crossing.tuple);
    account.say("path", record.path(), None);
}

/// The first packet of a connection, with the link header that a router's neighbour would give it.
fn opening(network: &Network, ingress: u32, tuple: &Tuple) -> Option<(u8, Vec<u8>)> {
    let port = *network.topology.ports_beneath(ingress).first()?;
    let tags = network.topology.outlets(ingress).first().map_or_default(|outlet| outlet.tags);
    let is_switched = network.standing(port).segment != 0 && network.standing(port).carrier == ingress;
    let to = network.standing(port).mac.filter(|_| !is_switched).unwrap_or([2; 6]);
    let [src, dst] = [tuple.src_port, tuple.dst_port].map(u16::to_be_bytes);
    let transport: [&[u8]; 3] = match tuple.protocol {
        protocol::TCP => [&src, &dst, &[0, 0, 0, 0, 0, 0, 0, 0, 0x50, SYN, 0, 0, 0, 0, 0, 0]],
        protocol::UDP => [&src, &dst, &[0, 8, 0, 0]],
        _ => [&[dst[1], 0, 0, 0], &src, &[0, 0]],
    };
    Some((port, build::frame([to, [2; 6]], tags, tuple, &transport)))
}

impl Run<'_> {
    fn explain_packet(
        &mut self,
        account: &mut Account,
        network: &Network,
        ingress: Option<u32>,
        tuple: &Tuple,
        now: Timestamp,
    ) {
        let ingress = ingress.unwrap_or_else(|| network.behind(tuple));
        let Some((port, mut bytes)) = opening(network, ingress, tuple) else {
            let name = network.interface(ingress);
            return account.say(
                "flow",
                format_args!(
                    "there is no such flow, and it would come from {name}, which xskfw does not hold"
                ),
                None,
            );
        };
        account.say(
            "flow",
            format_args!("it would open a new one, arriving on {}", network.interface(ingress)),
            None,
        );
        let (mut frame, mut sorted) =
            (Frame::new(&mut bytes, Origin { port, ..Origin::default() }, now), Sorted::default());
        self.sort(&mut frame, &mut sorted);
        let mut admission = Admission::default();
        match self.consider(network, &frame, &sorted, &mut admission) {
            Ok(()) => {}
            Err(Fate::Drop(reason)) => {
                return account.say(
                    reason.stage(),
                    format_args!("dropped as {}", <&str>::from(reason)),
                    None,
                );
            }
            Err(_) => return,
        }
        let at = Arrival::of(&frame, &sorted);
        let inside = admission.diversion.map_or(*tuple, |diversion| diversion.applied_to(*tuple));
        if inside != *tuple {
            let holder = || Some(network.interface(network.routing.holder_of(tuple.dst_ip())?));
            let forward = network.rulebook.nat.destination(&network.crossing(ingress, &at, *tuple), holder);
            account.say(
                "nat",
                format_args!("forwarded to {} port {}", inside.dst_ip(), inside.dst_port),
                forward.and_then(|forward| forward.line),
            );
        }
        let crossing = network.crossing(ingress, &at, inside);
        let action = match network.rulebook.policy.as_ref().zip(admission.ruling.as_ref()) {
            Some((policy, (_, ruling))) => {
                account.cite(policy, &ruling.matched, &crossing);
                ruling.action
            }
            None => admission.diversion.and_then(|diversion| diversion.action).unwrap_or(Action::Inspect),
        };
        match action {
            Action::Drop | Action::Reject => {
                return account.say("path", format_args!("drop, since the action is {action}"), None);
            }
            Action::Accept => account.say("signatures", "none, since it is accepted", None),
            Action::Inspect => {
                account.say("signatures", "it is inspected until no rule can still match it", None)
            }
        }
        match network.rulebook.nat.source(&crossing) {
            _ if at.zone != 0 => {}
            (Source::Kept, None) => {}
            (Source::Kept, line) => account.say("nat", "its source is exempt", line),
            (Source::Fixed(address), line) => {
                account.say("nat", format_args!("it leaves as {}", number_address(address)), line)
            }
            (Source::Shared(plan), line) if plan.masquerades() => {
                account.say("nat", format_args!("it leaves with {}'s address", crossing.to), line)
            }
            (Source::Shared(_), line) => account.say("nat", "it leaves with an address of the pool", line),
        }
        account.route(network, &at, ingress, &inside);
    }
}
