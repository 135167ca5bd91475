//! Tries the rules that read packets and streams.
//!
//! Each stream byte is scanned for keys once. A rule whose key has been seen is then watched for as long
//! as the key is in the look-back, and tried again only when something that it waits for arrives.

use std::sync::Arc;

use super::trial::{RULE_EFFORT, Trial, crowd_effort, line_up};
use crate::detect::compile::RuleId;
use crate::detect::eval::{Awaited, Packet, Resume};
use crate::detect::rule::{Check, Inspection, Kind, PayloadUse, ProtocolSet, Rule, Source, Traits};
use crate::flow::effort;
use crate::flow::stream::Chunk;
use crate::wire::tcp::RST;

/// Suricata inline shows rules the last this many bytes, or a little more than a larger packet, and
/// alerts again for as long as a match stays in that window.
const REPEAT_WINDOW: usize = 2560;

pub struct StreamView<'a> {
    pub chunk: Chunk<'a>,
    /// All of the packet's payload is in the stream.
    pub has_packet: bool,
    /// Sorted by rule.
    pub watches: &'a mut Vec<Watch>,
}

impl StreamView<'_> {
    fn end(&self) -> u64 {
        self.chunk.offset + self.chunk.bytes.len() as u64
    }

    fn watch(&mut self, rule: RuleId) -> &mut Watch {
        let place = self.watches.binary_search_by_key(&rule, |watch| watch.rule).unwrap_or_else(|place| {
            self.watches.insert(
                place,
                Watch { rule, awaited: Awaited::NOTHING, key_before: self.end(), matched_before: 0 },
            );
            place
        });
        &mut self.watches[place]
    }

    fn forget(&mut self, rule: RuleId) {
        if let Ok(place) = self.watches.binary_search_by_key(&rule, |watch| watch.rule) {
            self.watches.remove(place);
        }
    }

    fn has_matched(&self, rule: RuleId) -> bool {
        let place = self.watches.binary_search_by_key(&rule, |watch| watch.rule);
        place.is_ok_and(|place| self.watches[place].matched_before > self.chunk.offset)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Watch {
    rule: RuleId,
    awaited: Awaited,
    /// The ends of the last chunks in which the key was seen, and in which the rule matched.
    key_before: u64,
    matched_before: u64,
}

/// Where a rule's payload checks passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    InPacket,
    InStream,
}

impl Trial<'_> {
    /// `first` is whether the address rules are due.
    #[inline]
    pub(super) fn try_packet(&mut self, mut stream: Option<&mut StreamView>, first: bool) {
        self.prompted.clear();
        self.gather(stream.as_deref_mut(), first);
        if !self.candidates.rules.is_empty() {
            self.try_candidates(stream);
        }
    }

    fn try_candidates(&mut self, mut stream: Option<&mut StreamView>) {
        line_up(&mut self.candidates.rules, self.rules);
        for index in (0..self.candidates.rules.len()).take_while(|_| !effort::is_exhausted()) {
            let (id, started) = (self.candidates.rules[index], self.evaluator.sampler.start());
            self.try_rule(id, stream.as_deref_mut());
            self.rules.costs.charge(id, started);
        }
        self.candidates.rules.clear();
    }

    #[inline]
    fn gather(&mut self, stream: Option<&mut StreamView>, first: bool) {
        let (packet, marked) = (self.scene.packet, self.scene.is_marked());
        let (payload, candidates) = (packet.payload, &mut *self.candidates);
        let index = self.rules.for_packets(packet.tuple().protocol, packet.direction);
        let (parts, count) = index.parts_for(packet);
        let parts = &parts[..count];
        let mut traits = packet.traits.for_payload();
        traits.set(Traits::EVENT, !self.scene.events.is_empty());
        if let Some(StreamView { chunk, has_packet, .. }) = stream.as_deref() {
            // Rules of the protocol that was just found have not seen the bytes before.
            let from = if traits.contains(Traits::DETECTED) { 0 } else { chunk.fresh };
            let same = *has_packet && payload.len() == chunk.new_bytes().len();
            for part in parts {
                part.scanner.scan_floating(chunk.bytes, from, payload.len(), candidates);
                if chunk.offset == 0 {
                    part.scanner.scan_anchored(chunk.bytes, from, payload.len(), candidates);
                }
                if !same {
                    part.scanner.scan(payload, 0, candidates);
                } else if chunk.offset > 0 || chunk.fresh > 0 {
                    part.scanner.scan_anchored(payload, 0, payload.len(), candidates);
                }
            }
            traits |= Traits::PAYLOAD;
        } else if !payload.is_empty() {
            parts.iter().for_each(|part| part.scanner.scan(payload, 0, candidates));
        }
        if let Some(stream) = stream.filter(|stream| !stream.watches.is_empty()) {
            self.gather_watched(stream);
        }
        let found = &mut self.candidates.rules;
        // The rules below come up whatever the payload, so it is not the sender who chooses their cost.
        effort::spend(found.len() * RULE_EFFORT + crowd_effort(found.len()));
        if first {
            self.rules.addresses.find(packet.tuple(), |rule| found.push(rule));
        }
        traits.set(Traits::MARKED, marked || !found.is_empty());
        parts.iter().for_each(|part| part.keyless(packet, traits, found));
        // One of the candidates may set the flow's first bit.
        if !found.is_empty() && !traits.contains(Traits::MARKED) {
            parts.iter().for_each(|part| part.keyless(packet, traits | Traits::MARKED, found));
        }
    }

    fn gather_watched(&mut self, stream: &mut StreamView) {
        let (chunk, end, found) = (stream.chunk, stream.end(), &mut self.candidates.rules);
        for rule in found.iter() {
            if let Ok(place) = stream.watches.binary_search_by_key(rule, |watch| watch.rule) {
                stream.watches[place].key_before = end;
            }
        }
        if !effort::spend(stream.watches.len() * (RULE_EFFORT + chunk.new_bytes().len() / 8)) {
            return;
        }
        stream.watches.retain(|watch| watch.key_before.max(watch.matched_before) > chunk.offset);
        let is_due = |watch: &&Watch| {
            let checks = self.rules.rule(watch.rule).payload().map_or(&[][..], Inspection::checks);
            watch.awaited.has_come(checks, chunk.bytes, chunk.fresh, false)
        };
        found.extend(stream.watches.iter().filter(is_due).map(|watch| watch.rule));
    }

    /// Whether the rule is for this flow and direction at all.
    #[inline]
    pub(super) fn concerns(&mut self, rule: &Rule) -> bool {
        let packet = self.scene.packet;
        let (tuple, header) = (packet.tuple(), Arc::as_ptr(&rule.header));
        if !rule.transports.has(tuple.protocol) {
            return false;
        } else if rule.transactional {
            return rule.header.matches(&tuple.reverse(), packet.has_ports());
        } else if self.last_header.0 != header {
            self.last_header = (header, rule.header.matches(tuple, packet.has_ports()));
        }
        self.last_header.1
    }

    /// Whether the conditions hold, for a packet with these further traits.
    #[inline]
    pub(super) fn admits(&self, rule: &Rule, further: Traits) -> bool {
        let traits = self.scene.packet.traits;
        let traits = if rule.requires.contains(Traits::PAYLOAD) { traits.for_payload() } else { traits };
        (traits | further | Traits::MARKED | Traits::EVENT).contains(rule.requires)
            && (rule.conditions.is_empty() || self.scene.meets(&rule.conditions))
    }

    fn try_rule(&mut self, id: RuleId, stream: Option<&mut StreamView>) {
        let (rule, packet) = (self.rules.rule(id), self.scene.packet);
        let speaks = rule.protocols.meets(packet.protocol());
        if !speaks && packet.protocol() != ProtocolSet::UNKNOWN || !self.concerns(rule) {
            return;
        }
        let mut stream = stream.filter(|_| rule.reads != PayloadUse::Packet);
        let further = if stream.is_some() { Traits::PAYLOAD } else { Traits::empty() };
        if rule.kind == Kind::Transaction || !speaks || !self.admits(rule, further) {
            self.prompted.extend((rule.kind == Kind::Transaction).then_some(id));
            if let Some(stream) = stream.filter(|_| rule.key.is_some()) {
                stream.watch(id).awaited = Awaited::ANYTHING;
            }
            return;
        }
        self.evaluator.reset();
        let mut found = Found::InPacket;
        let passes = rule.inspections.iter().all(|inspection| match inspection.source {
            Source::Payload => {
                let place = self.search_and_watch(id, inspection, stream.as_deref_mut());
                place.inspect(|&place| found = place).is_some()
            }
            _ => self.passes_packet_part(inspection),
        });
        self.settle_rule(id, passes.then_some(found), None);
    }

    pub(super) fn passes_packet_part(&mut self, inspection: &Inspection) -> bool {
        let Source::Packet(part) = inspection.source else { return false };
        self.scene
            .packet
            .part(part)
            .is_some_and(|bytes| self.passes(inspection, bytes, &mut Resume::default()))
    }

    fn passes(&mut self, inspection: &Inspection, data: &[u8], resume: &mut Resume) -> bool {
        self.evaluator.transformed(&inspection.transforms, data, |evaluator, data| {
            evaluator.run(inspection.checks(), data, false, resume)
        })
    }

    fn search_and_watch(
        &mut self,
        id: RuleId,
        inspection: &Inspection,
        stream: Option<&mut StreamView>,
    ) -> Option<Found> {
        let rule = self.rules.rule(id);
        let repeats = stream.as_ref().is_some_and(|stream| stream.has_matched(id));
        let mut resume = Resume::default();
        let found = self.search(rule, inspection, stream.as_deref(), repeats, &mut resume);
        let Some(stream) = stream else { return found };
        let steady = inspection.transforms.is_empty() && !inspection.checks().iter().any(Check::is_unsteady);
        let end = stream.end();
        match rule.key {
            _ if found == Some(Found::InStream) => {
                let watch = stream.watch(id);
                (watch.awaited, watch.matched_before) = (Awaited::ANYTHING, end);
            }
            _ if repeats => {}
            Some(_) if rule.positional && stream.chunk.offset > 0 => stream.forget(id),
            Some(_) if !steady => stream.watch(id).awaited = Awaited::ANYTHING,
            // Where only the key is awaited, the scan will bring the rule up again.
            Some((_, key)) if !resume.awaited.is_only(key) => stream.watch(id).awaited = resume.awaited,
            _ => stream.forget(id),
        }
        found
    }

    /// Tries the payload checks on the stream and on the packet, as the rule asks. `resume` is the stream's.
    pub(super) fn search(
        &mut self,
        rule: &Rule,
        inspection: &Inspection,
        stream: Option<&StreamView>,
        repeats: bool,
        resume: &mut Resume,
    ) -> Option<Found> {
        let payload = self.scene.packet.payload;
        let Packet { headers, frame, .. } = self.scene.packet;
        let is_reset = || headers.tcp(frame).is_some_and(|segment| segment.has(RST));
        let mut in_packet = !(payload.is_empty() || rule.reads == PayloadUse::StreamOnly && is_reset());
        // What a piece of a stream lacks, or ends in, says nothing about the stream.
        if self.scene.packet.is_stored
            && !rule.positional
            && matches!(rule.reads, PayloadUse::Stream | PayloadUse::StreamOnly)
        {
            in_packet &= !inspection.checks().iter().any(Check::is_unsteady);
        }
        if let Some(StreamView { chunk, has_packet, .. }) =
            stream.filter(|_| rule.reads != PayloadUse::Packet)
        {
            let window = match chunk.new_bytes().len() {
                _ if !repeats => usize::MAX,
                ..REPEAT_WINDOW => REPEAT_WINDOW,
                len => len + REPEAT_WINDOW / 3,
            };
            let skipped = chunk.bytes.len().saturating_sub(window);
            // Places count from the start of the stream or of a packet, never from that of a window.
            if !rule.positional || chunk.offset + skipped as u64 == 0 {
                if self.passes(inspection, &chunk.bytes[skipped..], resume) {
                    return Some(Found::InStream);
                }
                in_packet &=
                    !has_packet || rule.reads == PayloadUse::Both && payload.len() != chunk.bytes.len();
            }
        }
        (in_packet && self.passes(inspection, payload, &mut Resume::default())).then_some(Found::InPacket)
    }
}
