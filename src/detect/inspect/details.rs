//! The EVE fields that come from a rule's own keywords.

use serde_json::{Map, Value};

use crate::detect::eval::{Findings, Memory, Packet};
use crate::detect::rule::{End, Name, Rule, TextScope};
use crate::model::json::{Members, Text};

/// `source`, `target` and `context`, for the `alert` object.
pub fn describe_match(rule: &Rule, packet: &Packet, findings: &Findings, names: &[Box<str>]) -> Members {
    let (tuple, mut alert) = (packet.tuple(), Members::default());
    if let Some(target) = rule.target {
        let mut ends = [(tuple.src_ip(), tuple.src_port), (tuple.dst_ip(), tuple.dst_port)];
        ends.rotate_left(usize::from(target == End::Source));
        for (name, (ip, port)) in ["source", "target"].into_iter().zip(ends) {
            alert.nest(name, |end| {
                end.put("ip", ip.to_string());
                end.put("port", tuple.has_ports().then_some(port));
            });
        }
    }
    if findings.texts.is_empty() && findings.contexts.is_empty() {
        return alert;
    }
    let captured = findings.texts.iter().filter(|(variable, _)| variable.scope == TextScope::Alert);
    let captured = captured.map(|(variable, bytes)| {
        (names[variable.name as usize].to_string(), String::from_utf8_lossy(bytes).into())
    });
    let listed = findings.contexts.iter();
    let listed =
        listed.filter_map(|(dataset, json)| dataset.context_key.clone().zip(serde_json::from_str(json).ok()));
    // A map, since a name can come twice.
    alert.put("context", Value::Object(Map::from_iter(captured.chain(listed))));
    alert
}

/// Adds `metadata`: the flow's bits, counters and variables, and the packet's variables.
pub fn describe_state(
    memory: Option<&Memory>,
    packet_texts: &[(Name, Box<[u8]>)],
    names: &[Box<str>],
    details: &mut Members,
) {
    let name = |name: Name| &*names[name as usize];
    let texts = |texts: &[(Name, Box<[u8]>)]| -> Vec<Members> {
        texts.iter().map(|(variable, bytes)| Members::from_iter([(name(*variable), Text(bytes))])).collect()
    };
    let mut metadata = Members::default();
    if let Some(Memory { bits, counters, texts: flow_texts, .. }) = memory {
        metadata.put("flowbits", Vec::from_iter(bits.iter().map(|&bit| name(bit))));
        metadata.put(
            "flowints",
            Members::from_iter(counters.iter().map(|&(counter, value)| (name(counter), value))),
        );
        metadata.put("flowvars", texts(flow_texts));
    }
    metadata.put("pktvars", texts(packet_texts));
    details.put("metadata", metadata);
}
