//! The EVE fields that come from a rule's own keywords.

use serde_json::{Map, Value as Json, json};

use crate::detect::eval::{Findings, Memory, Packet};
use crate::detect::rule::{End, Name, Rule, TextScope};

fn text(bytes: &[u8]) -> Json {
    String::from_utf8_lossy(bytes).into()
}

/// Adds `alert.source`, `alert.target` and `alert.context`.
pub fn describe_match(
    rule: &Rule,
    packet: &Packet,
    findings: &Findings,
    names: &[Box<str>],
    details: &mut Map<String, Json>,
) {
    let (tuple, mut alert) = (packet.tuple(), Map::new());
    if let Some(target) = rule.target {
        let mut ends = [(tuple.src_ip(), tuple.src_port), (tuple.dst_ip(), tuple.dst_port)];
        ends.rotate_left(usize::from(target == End::Source));
        for (name, (ip, port)) in ["source", "target"].into_iter().zip(ends) {
            let end = if tuple.has_ports() { json!({"ip": ip, "port": port}) } else { json!({"ip": ip}) };
            alert.insert(name.into(), end);
        }
    }
    let captured = findings.texts.iter().filter(|(variable, _)| variable.scope == TextScope::Alert);
    let captured = captured.map(|(variable, bytes)| (names[variable.name as usize].to_string(), text(bytes)));
    let listed = findings.contexts.iter();
    let listed =
        listed.filter_map(|(dataset, json)| dataset.context_key.clone().zip(serde_json::from_str(json).ok()));
    let context: Map<_, _> = captured.chain(listed).collect();
    alert.extend((!context.is_empty()).then(|| ("context".into(), context.into())));
    details.extend((!alert.is_empty()).then(|| ("alert".into(), alert.into())));
}

/// Adds `metadata`: the flow's bits, counters and variables, and the packet's variables.
pub fn describe_state(
    memory: Option<&Memory>,
    packet_texts: &[(Name, Box<[u8]>)],
    names: &[Box<str>],
    details: &mut Map<String, Json>,
) {
    let name = |name: Name| &*names[name as usize];
    let texts = |texts: &[(Name, Box<[u8]>)]| -> Vec<_> {
        texts.iter().map(|(variable, bytes)| json!({name(*variable): text(bytes)})).collect()
    };
    let mut metadata = Map::new();
    let mut add =
        |key: &str, present: bool, value: Json| metadata.extend(present.then(|| (key.into(), value)));
    if let Some(Memory { bits, counters, texts: flow_texts, .. }) = memory {
        add("flowbits", !bits.is_empty(), bits.iter().map(|&bit| name(bit)).collect());
        add(
            "flowints",
            !counters.is_empty(),
            counters.iter().map(|&(counter, value)| (name(counter), value)).collect(),
        );
        add("flowvars", !flow_texts.is_empty(), texts(flow_texts).into());
    }
    add("pktvars", !packet_texts.is_empty(), texts(packet_texts).into());
    details.extend((!metadata.is_empty()).then(|| ("metadata".into(), metadata.into())));
}
