//! The `alert` record.

use super::flow::put_totals;
use super::{Clock, put_direction, put_ends};
use crate::model::json::{Members, Word};
use crate::model::{Alert, AlertAction, Direction, Signature};

pub(super) fn put(record: &mut Members, alert: &Alert, of_rule: &Members, clock: &mut Clock) {
    record.nest("alert", |rule| {
        rule.put("action", Word(if alert.action == AlertAction::Blocked { "blocked" } else { "allowed" }));
        rule.append(of_rule);
        rule.append(&alert.findings);
    });
    record.append(&alert.details);
    record.put("app_proto", alert.app_proto.map(Word));
    put_direction(record, alert.flow);
    if let Some(summary) = alert.flow {
        let opening =
            if summary.direction == Direction::ToServer { alert.tuple } else { alert.tuple.reverse() };
        record.nest("flow", |flow| {
            put_totals(flow, summary.packets, summary.bytes);
            flow.put("start", clock.for_eve(summary.start));
            put_ends(flow, &opening);
        });
    }
}

pub(super) fn describe_rule(signature: &Signature) -> Members {
    let mut rule = Members::default();
    rule.put("gid", signature.gid);
    rule.put("signature_id", signature.sid);
    rule.put("rev", signature.rev);
    rule.put("signature", &*signature.message);
    rule.put("category", signature.category.as_deref().unwrap_or_default());
    rule.put("severity", signature.priority);
    let mut pairs: Vec<_> =
        signature.metadata.split(',').filter_map(|pair| pair.trim().split_once(' ')).collect();
    pairs.sort_by_key(|&(key, _)| key);
    if !pairs.is_empty() {
        let lists = pairs.chunk_by(|one, other| one.0 == other.0);
        let lists =
            lists.map(|pairs| (pairs[0].0, Vec::from_iter(pairs.iter().map(|(_, value)| value.trim()))));
        rule.nest("metadata", |metadata| metadata.extend(lists));
    }
    rule
}
