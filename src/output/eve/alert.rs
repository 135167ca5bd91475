//! The `alert` record.

use serde::Serialize;
use serde_json::{Map, Value};

use super::flow::Totals;
use super::{Ends, Format, direction_name};
use crate::model::{Alert, AlertAction, Direction};

#[derive(Serialize)]
pub(super) struct Body<'a> {
    alert: Rule<'a>,
    #[serde(flatten)]
    details: Details<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    app_proto: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    direction: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    flow: Option<Flow>,
}

#[derive(Serialize)]
struct Rule<'a> {
    action: &'static str,
    gid: u32,
    signature_id: u32,
    rev: u32,
    signature: &'a str,
    category: &'a str,
    severity: u8,
    #[serde(skip_serializing_if = "Map::is_empty")]
    metadata: Map<String, Value>,
    #[serde(flatten)]
    findings: Option<&'a Value>,
}

/// An alert's further fields, but for those that go inside `alert`.
struct Details<'a>(&'a Map<String, Value>);

impl Serialize for Details<'_> {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().filter(|(name, _)| *name != "alert"))
    }
}

#[derive(Serialize)]
struct Flow {
    #[serde(flatten)]
    totals: Totals,
    start: String,
    #[serde(flatten)]
    ends: Ends,
}

pub(super) fn body<'a>(alert: &'a Alert, format: &Format) -> Body<'a> {
    let flow = alert.flow.map(|summary| {
        let opening =
            if summary.direction == Direction::ToServer { alert.tuple } else { alert.tuple.reverse() };
        let totals = Totals::new(summary.packets, summary.bytes);
        Flow { totals, start: format.time(summary.start), ends: Ends::of(&opening) }
    });
    let (details, app_proto) = (Details(&alert.details), alert.app_proto);
    Body { alert: rule(alert), details, app_proto, direction: direction_name(alert.flow), flow }
}

fn rule(alert: &Alert) -> Rule<'_> {
    let signature = &*alert.signature;
    let mut metadata = Map::new();
    for (key, value) in signature.metadata.split(',').filter_map(|pair| pair.trim().split_once(' ')) {
        if let Value::Array(values) = metadata.entry(key).or_insert(Value::Array(Vec::new())) {
            values.push(value.trim().into());
        }
    }
    metadata.sort_keys();
    Rule {
        action: if alert.action == AlertAction::Blocked { "blocked" } else { "allowed" },
        gid: signature.gid,
        signature_id: signature.sid,
        rev: signature.rev,
        signature: &signature.message,
        category: signature.category.as_deref().unwrap_or_default(),
        severity: signature.priority,
        metadata,
        findings: alert.details.get("alert"),
    }
}
