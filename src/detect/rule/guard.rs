//! A test of one field's length, which spares most transactions the rest of a rule whose key they have.

use super::{Absent, AppKeyword, Check, Inspection, ProtocolSet};
use crate::app::{Kind, Transaction};
use crate::model::Direction;

#[derive(Debug)]
pub struct Guard {
    keyword: &'static AppKeyword,
    /// The least and the most; the largest number stands for any greater one too.
    lengths: [u16; 2],
}

impl Guard {
    /// The key's inspection is left out, since the scan tests its length.
    pub fn choose(inspections: &[Inspection], key: Option<(u8, u8)>, protocols: ProtocolSet) -> Option<Self> {
        // A rule that then fails can add to a dataset, also from decoded data.
        let may_store = |check: &Check| matches!(check, Check::Dataset(..) | Check::Base64(_));
        if inspections.iter().flat_map(Inspection::checks).any(may_store) {
            return None;
        }
        let others = inspections.iter().zip(0..).filter(|&(_, place)| key.is_none_or(|key| key.0 != place));
        let guards = others.filter_map(|(inspection, _)| {
            let keyword = inspection.keyword()?;
            let is_plain = inspection.transforms.is_empty()
                && inspection.absent == Absent::Fails
                && inspection.side.is_none();
            let bounds = inspection.checks().iter().filter(|_| is_plain).filter_map(|check| match check {
                Check::Size(size) => Some(size.bounds()),
                Check::Content(content) if !content.negated => {
                    Some((content.needle.bytes().len() as u64, u64::MAX))
                }
                _ => None,
            });
            let (least, most) = bounds.reduce(|all, next| (all.0.max(next.0), all.1.min(next.1)))?;
            let field = keyword.field_among(protocols);
            // Most requests are for `GET`.
            let usual = if field.name() == "http.method" { 3 } else { 24 };
            let lengths = [least, most].map(|bound| bound.min(u16::MAX.into()) as u16);
            (field.kind == Kind::Buffer && (least > usual || most < u64::MAX))
                .then_some(Self { keyword, lengths })
        });
        guards.min_by_key(|guard| guard.lengths[1] - guard.lengths[0].min(guard.lengths[1]))
    }

    /// Whether the field is final, and the rule cannot match it.
    #[inline]
    pub fn bars(&self, transaction: &Transaction, direction: Direction) -> bool {
        let Some((id, field)) = self.keyword.field(transaction.protocol) else { return false };
        let fits =
            |len: usize| (self.lengths[0]..=self.lengths[1]).contains(&(len.min(u16::MAX.into()) as u16));
        transaction.is_settled(field, direction)
            && transaction.side(direction).values(id).all(|value| !fits(value.bytes.len()))
    }
}
