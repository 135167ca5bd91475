//! Checks a draft as a whole, and works out how its rule is run.

use std::sync::{Arc, LazyLock};

use super::draft::{Draft, Target};
use super::values::Parsed;
use crate::detect::rule::{
    Absent, Check, Condition, Content, Demand, Effect, Guard, Inspection, Kind, MAX_CHECKS, MAX_INSPECTIONS,
    PayloadUse, Property, ProtocolSet, ProtocolView, Reach, Rule, Source, Traits, Transform,
};
use crate::model::Direction;

/// Fields whose digits rules may write in either case.
const HEXADECIMAL: [&str; 6] =
    ["tls.cert_serial", "tls.cert_fingerprint", "ja3.hash", "ja3s.hash", "ssh.hassh", "ssh.hassh.server"];
/// Fields with so few values that nearly every one is common.
const PREDICTABLE: [&str; 4] = ["http.method", "http.stat_code", "http.stat_msg", "http.protocol"];

static NO_TRANSFORMS: LazyLock<Arc<[Transform]>> = LazyLock::new(Arc::default);

impl Draft<'_> {
    pub fn finish(mut self, digest: u64) -> Parsed<Rule> {
        self.aim(Target::Payload)?;
        if self.signature.sid == 0 {
            return Err("the rule has no `sid`".into());
        }
        self.keep_transports(self.head.protocols.transports())?;
        let extracts = !self.extracted.is_empty();
        let mut inspections = self.inspections()?;
        if self.head.transactional {
            self.assign_sides(&mut inspections)?;
        }
        let protocols = self.head.protocols;
        inspections.sort_by_key(|inspection| {
            (inspection.side.map(Direction::index), arrival(inspection, protocols))
        });
        // Without its key to vouch for it, the payload is searched only once all the fields have passed.
        if inspections.first().is_some_and(|first| first.source == Source::Payload)
            && !extracts
            && key(&inspections, protocols).is_some_and(|(place, _)| place > 0)
        {
            inspections.rotate_left(1);
        }
        let payload = inspections.iter().find(|inspection| inspection.source == Source::Payload);
        let positional = payload.map(Inspection::checks).is_some_and(|checks| {
            // With nothing before it, `within` counts from the start, as `depth` does.
            let leads =
                matches!(checks, [Check::Content(first), ..] if first.span.is_some() && !first.negated);
            leads || checks.iter().any(Check::is_positional)
        });
        let (kind, reads) = (self.kind(&inspections), self.reads(payload, positional));
        if let Some(protocols) = self.head.carrier {
            if kind != Kind::Transaction {
                return Err("a `doh2` rule has to read a DNS field".into());
            }
            self.conditions.push(Condition::Protocol {
                protocols,
                negated: false,
                view: ProtocolView::Final,
            });
        }
        let unlogs_one = |effect: &Effect| matches!(effect, Effect::Unlog(Reach::Transaction));
        if kind == Kind::Packet && self.effects.iter().any(unlogs_one) {
            return Err(
                "`config` with `scope tx` needs a rule that reads a protocol's fields, not packets".into()
            );
        }
        let mut requires = self.head.requires;
        if kind == Kind::Transaction {
            requires -= Traits::PAYLOAD;
        } else if payload.is_some() {
            requires |= Traits::PAYLOAD;
        } else if !requires.contains(Traits::EVENT) {
            requires |= if kind == Kind::Detection { Traits::DETECTED } else { Traits::REAL };
        }
        self.signature.priority = self.priority.unwrap_or(self.signature.priority);
        let mut rule = Rule {
            key: key(&inspections, protocols),
            guard: None,
            digest,
            signature: Arc::new(self.signature),
            action: self.head.action,
            alerts: self.head.alerts,
            kind,
            header: self.head.header,
            transports: self.head.transports,
            protocols,
            requires,
            transactional: self.head.transactional,
            reads,
            positional,
            extracts,
            conditions: self.conditions.into(),
            inspections: inspections.into(),
            effects: self.effects.into(),
            limits: self.limits,
            target: self.victim,
        };
        rule.guard = Guard::choose(&rule);
        let applies =
            |protocol| Direction::BOTH.iter().any(|&direction| rule.applies_to(protocol, direction));
        if kind == Kind::Transaction && !protocols.iter().any(applies) {
            return Err(
                "no direction has all the buffers that the rule reads; check `flow`, or use `=>`".into()
            );
        }
        Ok(rule)
    }

    fn inspections(&mut self) -> Parsed<Vec<Inspection>> {
        let protocols = self.head.protocols;
        let reads_file =
            |source| matches!(source, Source::Field(keyword) if keyword.field_among(protocols).per_file);
        if self.stores_files && !self.parts.iter().any(|part| reads_file(part.source)) {
            let mut any_file = self.field_named("file.name")?;
            any_file.demand = Some(Demand::Checks(Vec::new()));
            self.add_part(any_file);
        }
        if self.steps.len() > MAX_CHECKS || self.parts.len() > MAX_INSPECTIONS {
            return Err(format!(
                "a rule may have {MAX_CHECKS} payload keywords on {MAX_INSPECTIONS} buffers at most"
            ));
        }
        let mut lists: Vec<Vec<Check>> = self.parts.iter().map(|_| Vec::new()).collect();
        // From the end, so that the checks on decoded data are complete when their decoder is reached.
        for (index, (part, mut check)) in self.steps.drain(..).enumerate().rev() {
            if let Check::Base64(base64) = &mut check {
                let decoded = self.parts.iter().position(|part| part.decoded_by == Some(index));
                base64.checks = decoded.map_or_default(|part| std::mem::take(&mut lists[part]));
            }
            lists[part].insert(0, check);
        }
        let mut inspections = Vec::with_capacity(lists.len());
        for (part, mut checks) in self.parts.drain(..).zip(lists) {
            match (part.absent, checks.is_empty()) {
                (Absent::Fails, true) if part.demand.is_none() => continue,
                (Absent::Required, false) => {
                    return Err("a buffer that is `absent` cannot be matched; add `or_else`".into());
                }
                (Absent::Passes, true) => {
                    return Err("`absent:or_else` needs another test of the buffer".into());
                }
                _ => checks.shrink_to_fit(),
            }
            if matches!(part.source, Source::Field(keyword) if HEXADECIMAL.contains(&keyword.field_among(protocols).name()))
                && part.transforms.is_empty()
            {
                for check in &mut checks {
                    if let Check::Content(content) = check {
                        content.needle.ignore_case();
                    }
                }
            }
            inspections.push(Inspection {
                source: part.source,
                transforms: if part.transforms.is_empty() {
                    NO_TRANSFORMS.clone()
                } else {
                    part.transforms.into()
                },
                demand: part.demand.unwrap_or(Demand::Checks(checks)),
                absent: part.absent,
                side: part.side,
            });
        }
        Ok(inspections)
    }

    fn assign_sides(&mut self, inspections: &mut [Inspection]) -> Parsed {
        if self.head.requires.intersects(Traits::TO_SERVER | Traits::TO_CLIENT) {
            return Err("a rule with `=>` reads both directions, so `flow` cannot name one".into());
        }
        for inspection in inspections.iter_mut().filter(|inspection| inspection.side.is_none()) {
            let keyword = inspection.keyword().ok_or("a rule with `=>` cannot read packets")?;
            inspection.side = match keyword.field_among(self.head.protocols).settled {
                [Some(_), Some(_)] => {
                    return Err(format!("with `=>`, `{}` needs `to_server` or `to_client`", keyword.name));
                }
                [Some(_), None] => Some(Direction::ToServer),
                _ => Some(Direction::ToClient),
            };
        }
        if !Direction::BOTH
            .iter()
            .all(|&side| inspections.iter().any(|inspection| inspection.side == Some(side)))
        {
            return Err("a rule with `=>` has to read both the request and the response".into());
        }
        self.require(Traits::TO_CLIENT)
    }

    fn kind(&self, inspections: &[Inspection]) -> Kind {
        let asks = |condition: &Condition| matches!(condition, Condition::Protocol { .. });
        let has_protocol = self.head.protocols != ProtocolSet::ANY;
        let header = &self.head.header;
        if inspections.iter().any(|inspection| inspection.keyword().is_some()) {
            Kind::Transaction
        } else if !inspections.is_empty() {
            Kind::Packet
        } else if !has_protocol
            && self.conditions.iter().any(asks)
            && self
                .conditions
                .iter()
                .all(|condition| asks(condition) || matches!(condition, Condition::Flowbits { .. }))
        {
            Kind::Detection
        } else if self.per_packet
            || self
                .conditions
                .iter()
                .any(|condition| !matches!(condition, Condition::Xbit { .. } | Condition::Reputation { .. }))
        {
            Kind::Packet
        } else if has_protocol {
            Kind::Flow
        } else if self.head.requires.intersects(Traits::TO_SERVER | Traits::TO_CLIENT)
            || self.effects.iter().any(|effect| matches!(effect, Effect::Counter(..)))
        {
            Kind::Packet
        } else if header.sources.negates || header.destinations.negates {
            Kind::Flow
        } else {
            Kind::Addresses
        }
    }

    fn reads(&self, payload: Option<&Inspection>, positional: bool) -> PayloadUse {
        let replaces = |check: &Check| matches!(check, Check::Content(Content { replacement: Some(_), .. }));
        let measures = |condition: &Condition| {
            matches!(condition, Condition::Either(..) | Condition::Number(Property::StreamSize(_), _))
        };
        match self.head.reads {
            _ if payload.is_none_or(|payload| payload.checks().iter().any(replaces)) => PayloadUse::Packet,
            Some(reads) => reads,
            None if self.head.requires.contains(Traits::REAL) => PayloadUse::Packet,
            None if positional || self.conditions.iter().any(measures) => PayloadUse::Both,
            None => PayloadUse::Stream,
        }
    }
}

/// Orders inspections by how early their data is final.
fn arrival(inspection: &Inspection, protocols: ProtocolSet) -> u8 {
    let settled = inspection.keyword().map(|keyword| keyword.field_among(protocols).settled);
    settled.and_then(|settled| settled.into_iter().flatten().min()).unwrap_or(0)
}

/// Picks the content that is least likely to be in harmless traffic.
fn key(inspections: &[Inspection], protocols: ProtocolSet) -> Option<(u8, u8)> {
    let mut best = None;
    for (inspection, place) in inspections.iter().zip(0..) {
        let usable = match inspection.source {
            Source::Payload => inspection.transforms.is_empty(),
            Source::Packet(_) => false,
            Source::Field(_) => {
                inspection.absent == Absent::Fails && inspection.side != Some(Direction::ToServer)
            }
        };
        let field = inspection.keyword().map(|keyword| keyword.field_among(protocols));

        for (check, index) in inspection.checks().iter().zip(0..=u8::MAX).filter(|_| usable) {
            let Check::Content(content @ Content { negated: false, .. }) = check else { continue };
            // Padding is full of short runs of zeros, and finding them all costs more than trying the rule.
            if matches!(content.needle.bytes(), bytes if bytes.len() < 8 && bytes.iter().all(|&byte| byte == 0))
            {
                continue;
            }
            let telling = field.is_none_or(|field| !PREDICTABLE.contains(&field.name()));
            let rank = (telling, content.fast_pattern, content.needle.strength());
            if best.is_none_or(|(known, _)| rank > known) {
                best = Some((rank, (place, index)));
            }
        }
    }
    best.map(|(_, key)| key)
}
