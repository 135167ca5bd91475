//! A test of one field's length, which spares most transactions the rest of a rule whose key they have.

use super::{Absent, AppKeyword, Bounds, Check, Inspection, Rule};
use crate::app::{Kind, Transaction};
use crate::model::Direction;

#[derive(Debug)]
pub struct Guard {
    keyword: &'static AppKeyword,
    lengths: Bounds,
}

impl Guard {
    pub fn choose(rule: &Rule) -> Option<Self> {
        // While a rule waits for a flowbit, a trailer can still bring the field.
        if !rule.conditions.is_empty()
            || rule.inspections.iter().flat_map(Inspection::checks).any(Check::may_store)
        {
            return None;
        }
        // The scan tests the length of the key's field.
        let places = rule.inspections.iter().zip(0..);
        let others = places.filter(|&(_, place)| rule.key.is_none_or(|key| key.0 != place));
        let guards = others.filter_map(|(inspection, _)| {
            let (keyword, lengths) = (inspection.keyword()?, Bounds::new(inspection.lengths()));
            let field = keyword.field_among(rule.protocols);
            let is_plain = field.kind == Kind::Buffer
                && inspection.transforms.is_empty()
                && inspection.absent == Absent::Fails
                && inspection.side.is_none();
            // Most requests are for `GET`.
            let usual = if field.name() == "http.method" { 3 } else { 24 };
            (is_plain && (lengths.least > usual || lengths.most < u16::MAX))
                .then_some(Self { keyword, lengths })
        });
        guards.min_by_key(|guard| guard.lengths.most.saturating_sub(guard.lengths.least))
    }

    /// Whether the field is final, and the rule cannot match it.
    #[inline]
    pub fn bars(&self, transaction: &Transaction, direction: Direction) -> bool {
        let Some((id, field)) = self.keyword.field(transaction.protocol) else { return false };
        transaction.is_settled(field, direction)
            && transaction.side(direction).values(id).all(|value| !self.lengths.allow(value.bytes.len()))
    }
}
