//! The index of the rules that read one direction of one protocol's transactions.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{RuleId, Scanner};
use crate::app::{FieldSet, Kind, Needs, ProtocolId};
use crate::detect::rule::{Absent, Inspection, ProtocolSet, Rule, Source, Transform, UNBOUNDED};
use crate::model::Direction;

/// A field as some rules' transforms leave it, and the rules that a new value of it brings up.
#[derive(Debug)]
pub struct View {
    pub transforms: Arc<[Transform]>,
    pub scanner: Scanner,
    /// Its keys are in [`TransactionIndex::bodies`] instead.
    pub is_plain_body: bool,
    pub keyless: Vec<RuleId>,
}

#[derive(Debug, Default)]
pub struct TransactionIndex {
    /// By field.
    pub views: Vec<Vec<View>>,
    pub bodies: Scanner,
    /// The fields of all the views.
    pub fields: FieldSet,
    /// Those with a view that is a plain body.
    pub plain_bodies: FieldSet,
    /// Rules that can match where no field has a value.
    pub unprompted: Vec<RuleId>,
}

impl TransactionIndex {
    pub fn new<'a>(
        rules: impl Iterator<Item = (RuleId, &'a Rule)>,
        protocol: ProtocolId,
        direction: Direction,
        needs: &mut Needs,
    ) -> Self {
        let mut index = Self::default();
        let (mut keyed, mut in_bodies) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (id, rule) in rules.filter(|(_, rule)| rule.applies_to(protocol, direction)) {
            let field = |inspection: &Inspection| inspection.keyword()?.field(protocol);
            for inspection in &rule.inspections {
                if let Some((field, _)) = field(inspection) {
                    needs.read(protocol, field, inspection.side.unwrap_or(direction));
                }
            }
            if rule.key_inspection().is_some_and(|inspection| inspection.source == Source::Payload) {
                continue;
            }
            let prompts = |inspection: &&Inspection| {
                inspection.keyword().is_some()
                    && inspection.absent == Absent::Fails
                    && inspection.side.is_none_or(|side| side == direction)
            };
            let prompt = rule.key_inspection().or_else(|| rule.inspections.iter().find(prompts));
            let Some((inspection, (field, description))) =
                prompt.and_then(|prompt| Some((prompt, field(prompt)?)))
            else {
                index.unprompted.push(id);
                continue;
            };
            let is_transformed = rule.key.is_some() && rule.undotted_key().is_none();
            let transforms = if is_transformed { inspection.transforms.clone() } else { Arc::default() };
            let is_plain_body = description.kind == Kind::Body && transforms.is_empty();
            index.views.resize_with(index.views.len().max(usize::from(field) + 1), Vec::new);
            let views = &mut index.views[usize::from(field)];
            let view = views.iter().position(|view| view.transforms == transforms).unwrap_or_else(|| {
                views.push(View {
                    transforms,
                    scanner: Scanner::default(),
                    is_plain_body,
                    keyless: Vec::new(),
                });
                views.len() - 1
            });
            index.fields |= 1 << field;
            index.plain_bodies |= FieldSet::from(is_plain_body) << field;
            let mut file = |lengths| keyed.entry((field, view)).or_default().push((id, rule, lengths));
            match (rule.key, description.kind) {
                (None, _) => views[view].keyless.push(id),
                _ if is_plain_body => in_bodies.push((id, rule, UNBOUNDED)),
                (_, Kind::Body | Kind::Frame) => file(UNBOUNDED),
                _ => file(inspection.lengths()),
            }
        }
        index.bodies = Scanner::new(in_bodies);
        for ((field, view), rules) in keyed {
            index.views[usize::from(field)][view].scanner = Scanner::new(rules);
        }
        index
    }
}

impl Rule {
    /// Whether the protocol has, in this direction, all the fields that the rule reads.
    pub fn applies_to(&self, protocol: ProtocolId, direction: Direction) -> bool {
        let exists = |inspection: &Inspection| {
            inspection
                .keyword()
                .is_none_or(|keyword| keyword.exists(protocol, inspection.side.unwrap_or(direction)))
        };
        self.protocols.meets(ProtocolSet::only(protocol))
            && self.runs(direction)
            && self.inspections.iter().all(exists)
    }
}
