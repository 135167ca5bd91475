//! Turns a packet's matches into alerts and a verdict.

use std::mem;

use super::payload::Found;
use super::{Inspector, Trial, details};
use crate::app::{Detection, Transaction};
use crate::detect::compile::RuleId;
use crate::detect::eval::{Memory, Packet};
use crate::detect::rule::{Action, Effect, Kind, Limit, PayloadUse, Rate, Rule, Track, Traits};
use crate::detect::shared::{Hosts, Overrun, Ruling};
use crate::detect::{FlowVerdict, Judgement, PacketVerdict, Subject};
use crate::flow::effort;
use crate::model::json::Members;
use crate::model::{Alert, AlertAction, AlertSource, DropReason};
use crate::wire::checksum;

/// The effort of describing a transaction, of which one packet can hold many.
const ALERT_EFFORT: usize = 2000;
/// The effort of noting and weighing a match, logged or not.
const MATCH_EFFORT: usize = 200;

pub struct Match {
    rule: RuleId,
    transaction: Option<u64>,
    found: Found,
    /// As in [`Alert`].
    details: Members,
    findings: Members,
}

impl Trial<'_> {
    /// Ends the trial of one rule, with where it matched if it did.
    #[inline]
    pub(super) fn settle_rule(
        &mut self,
        id: RuleId,
        found: Option<Found>,
        transaction: Option<&Transaction>,
    ) {
        if let Some(overrun) = self.evaluator.overrun.take().filter(|_| !effort::is_exhausted()) {
            self.rules.shared.count(overrun, 1);
            // Padding that exhausts a rule must not get a packet past it.
            if found.is_none() && overrun == Overrun::RuleWork && self.rules.rule(id).action.blocks() {
                *self.refusal = Some(DropReason::InspectionLimit);
            }
        }
        // A search that was cut short can make a negated check pass.
        if let Some(found) = found.filter(|_| !effort::is_exhausted()) {
            self.record(id, found, transaction);
        }
    }

    fn record(&mut self, id: RuleId, found: Found, transaction: Option<&Transaction>) {
        let (rule, packet, findings) = (self.rules.rule(id), self.scene.packet, &mut self.evaluator.findings);
        findings.texts.iter().for_each(|(variable, text)| self.scene.keep_text(*variable, text));
        rule.effects.iter().for_each(|effect| _ = self.scene.apply(effect));
        // The data of a SYN may never become part of the stream.
        let found = if packet.traits.contains(Traits::SYN) { Found::InPacket } else { found };
        if rule.reads == PayloadUse::Packet {
            let in_frame = |(at, bytes)| (packet.headers.end - packet.payload.len() + at, bytes);
            self.replacements.extend(findings.replacements.drain(..).map(in_frame));
        }
        let (details, findings) = if rule.alerts && self.floodgate.is_open(id) {
            let describe = |transaction: &Transaction| {
                effort::pay_for(ALERT_EFFORT + transaction.extent(), || {
                    transaction.describe(packet.direction)
                })
            };
            (
                transaction.map_or_default(describe),
                details::describe_match(rule, packet, findings, &self.rules.extras.names),
            )
        } else {
            Default::default()
        };
        effort::spend(MATCH_EFFORT);
        let transaction = transaction.map(|transaction| transaction.id);
        self.matches.push(Match { rule: id, transaction, found, details, findings });
        rule.effects.iter().for_each(|effect| _ = self.wish(effect));
    }
}

impl Inspector {
    #[inline]
    pub(super) fn conclude(
        &mut self,
        packet: &Packet,
        memory: &mut Option<Box<Memory>>,
        alerts: &mut Vec<Alert>,
    ) -> Judgement {
        if self.work.matches.is_empty() { Judgement::default() } else { self.weigh(packet, memory, alerts) }
    }

    fn weigh(
        &mut self,
        packet: &Packet,
        memory: &mut Option<Box<Memory>>,
        alerts: &mut Vec<Alert>,
    ) -> Judgement {
        let mut matches = mem::take(&mut self.work.matches);
        matches.sort_by_key(|matched| (matched.rule, matched.transaction));
        matches.dedup_by_key(|matched| (matched.rule, matched.transaction));
        let (mut judgement, earlier) = (Judgement::default(), alerts.len());
        let bypasses = |rule: &&Rule| rule.effects.iter().any(|effect| matches!(effect, Effect::Bypass));
        if let Some(rule) = matches.iter().map(|matched| self.rules.rule(matched.rule)).find(bypasses) {
            judgement.flow = FlowVerdict::Bypass { sid: rule.signature.sid };
        }
        for Match { rule: id, found, mut details, findings, .. } in matches.drain(..) {
            let rule = self.rules.rule(id);
            let (action, silent) = match self.limit(id, packet, memory) {
                Ruling::Void => continue,
                Ruling::Stands => (rule.action, false),
                Ruling::Silent => (rule.action, true),
                Ruling::Becomes(action) => (action, action == Action::Pass),
            };
            self.act(rule, action, found, &mut judgement);
            self.blocked_by = self.blocked_by.or(action.blocks().then_some(rule.signature.sid));
            self.work.payload_blocked |= action.blocks() && rule.requires.contains(Traits::PAYLOAD);
            let is_logged = rule.alerts && !silent;
            if is_logged && alerts.len() - earlier == self.rules.extras.max_alerts {
                self.rules.shared.count(Overrun::AlertsPerPacket, 1);
            } else if is_logged && !self.work.floodgate.is_open(id) {
                self.rules.shared.count(Overrun::AlertRate, 1);
            } else if is_logged {
                if self.is_metered() {
                    self.work.floodgate.count(id);
                }
                details::describe_state(
                    memory.as_deref(),
                    &self.work.packet_texts,
                    &self.rules.extras.names,
                    &mut details,
                );
                alerts.push(self.alert(rule, action, packet, details, findings));
            }
            if action == Action::Pass {
                break;
            }
        }
        self.work.matches = matches;
        judgement
    }

    fn act(&self, rule: &Rule, action: Action, found: Found, judgement: &mut Judgement) {
        let sid = rule.signature.sid;
        let on_flow = rule.kind != Kind::Packet || found == Found::InStream;
        if action == Action::Pass
            && on_flow
            && judgement.packet == PacketVerdict::Accept
            && judgement.flow == FlowVerdict::Inspect
        {
            judgement.flow = FlowVerdict::Pass { sid };
        }
        if !action.blocks() || !self.mode.blocking {
            return;
        }
        judgement.packet = match (action, judgement.packet) {
            (_, PacketVerdict::Reject(whom)) | (Action::Reject(whom), _) => PacketVerdict::Reject(whom),
            _ => PacketVerdict::Drop(DropReason::Rule),
        };
        if !matches!(judgement.flow, FlowVerdict::Drop { .. })
            && (on_flow || self.mode.live && rule.tests_only_header())
        {
            judgement.flow = FlowVerdict::Drop { sid };
        }
    }

    fn limit(&self, id: RuleId, packet: &Packet, memory: &mut Option<Box<Memory>>) -> Ruling {
        let (tuple, mut ruling) = (packet.tuple(), Ruling::Stands);
        for (limit, place) in self.rules.rule(id).limits.iter().zip(0..) {
            match limit {
                Limit::Suppress { sources, destinations } => {
                    let ends = [(sources, &tuple.src), (destinations, &tuple.dst)];
                    if ends.iter().any(|(group, end)| {
                        group.as_ref().is_some_and(|group| group.has_address(end, tuple.ipv6))
                    }) {
                        return Ruling::Silent;
                    }
                }
                Limit::Rate(rate) => match self.tally((id, place), rate, packet, memory) {
                    Ruling::Stands => {}
                    changed @ Ruling::Becomes(_) => ruling = changed,
                    held_back => return held_back,
                },
            }
        }
        ruling
    }

    fn tally(
        &self,
        limit: (RuleId, u8),
        rate: &Rate,
        packet: &Packet,
        memory: &mut Option<Box<Memory>>,
    ) -> Ruling {
        if rate.track == Track::Flow {
            let tallies = packet.flow.map(|_| &mut memory.get_or_insert_default().tallies);
            return tallies
                .map_or(Ruling::Void, |tallies| Memory::entry(tallies, limit).add(rate, packet.time));
        }
        let (key, mut ruling) =
            ((limit.0, limit.1, Hosts::tracked(rate.track, packet.tuple())), Ruling::Stands);
        let tallies = &self.rules.shared.tallies;
        let mut store = || {
            tallies.update(key, packet.time, |tally| {
                let mut tally = tally.unwrap_or_default();
                ruling = tally.add(rate, packet.time);
                Some((tally, tally.lasts_until()))
            })
        };
        // Otherwise whoever filled the table could never be counted up to a rate.
        while store().is_err() {
            self.rules.shared.count(Overrun::Thresholds, 1);
            tallies.make_room(&key);
        }
        ruling
    }

    fn alert(
        &self,
        rule: &Rule,
        action: Action,
        packet: &Packet,
        details: Members,
        findings: Members,
    ) -> Alert {
        // Suricata rejects even where it is not inline, and logs so.
        let rejects = matches!(action, Action::Reject(_)) && !self.mode.live;
        Alert {
            time: packet.time,
            signature: rule.signature.clone(),
            action: match action.blocks() {
                true if self.mode.blocking || rejects => AlertAction::Blocked,
                true => AlertAction::WouldBlock,
                false => AlertAction::Allowed,
            },
            tuple: *packet.tuple(),
            icmp: packet.headers.icmp(packet.frame),
            vlans: packet.headers.vlans,
            flow: packet.flow.map(|flow| {
                let mut flow = *flow;
                if mem::replace(&mut flow.direction, packet.direction) != packet.direction {
                    flow.packets.reverse();
                    flow.bytes.reverse();
                }
                flow
            }),
            app_proto: match packet.protocols.current {
                Detection::Known(protocol) => Some(protocol.get().name()),
                Detection::Failed => Some("failed"),
                Detection::Pending => None,
            },
            details,
            findings,
            source: AlertSource::default(),
        }
    }

    /// Writes what the `replace` keywords of the matching rules ask for.
    #[cold]
    pub(super) fn replace(&mut self, subject: &mut Subject) {
        for (at, bytes) in self.work.replacements.drain(..).filter(|_| self.mode.blocking) {
            let former = checksum::sum(subject.headers.payload(subject.frame));
            subject.frame[at..at + bytes.len()].copy_from_slice(&bytes);
            if let Some(field) = checksum::transport_field(subject.headers) {
                let sum = checksum::sum(subject.headers.payload(subject.frame));
                checksum::update(subject.frame, field, former, sum);
            }
        }
    }
}
