//! One alert record of eve.json.

use jiff::tz::TimeZone;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{address_text, local, protocol_name};
use crate::model::{Alert, AlertAction, AlertSource, Direction, FlowSummary, Timestamp, Tuple};

/// Flow ids are cut to what JavaScript's numbers hold exactly.
const ID_MASK: u64 = (1 << 53) - 1;

#[derive(Serialize)]
pub(super) struct Record<'a> {
    timestamp: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    flow_id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pcap_cnt: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    in_iface: Option<&'a str>,
    event_type: &'static str,
    #[serde(skip_serializing_if = "<[u16]>::is_empty")]
    vlan: &'a [u16],
    #[serde(flatten)]
    ends: Ends,
    proto: std::borrow::Cow<'static, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    icmp_type: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    icmp_code: Option<u8>,
    pkt_src: &'static str,
    alert: Rule<'a>,
    #[serde(flatten)]
    details: &'a Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    app_proto: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    direction: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    flow: Option<Flow>,
}

#[derive(Serialize)]
struct Ends {
    src_ip: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    src_port: Option<u16>,
    dest_ip: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    dest_port: Option<u16>,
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
}

#[derive(Serialize)]
struct Flow {
    pkts_toserver: u64,
    pkts_toclient: u64,
    bytes_toserver: u64,
    bytes_toclient: u64,
    start: String,
    #[serde(flatten)]
    ends: Ends,
}

pub(super) fn record<'a>(alert: &'a Alert, port_names: &'a [String], zone: &TimeZone) -> Record<'a> {
    let (pcap_cnt, in_iface, pkt_src) = match alert.source {
        AlertSource::Capture(number) => (Some(number), None, "wire/pcap"),
        AlertSource::Port(port) => (None, port_names.get(usize::from(port)).map(String::as_str), "wire/pcap"),
        AlertSource::FlowEnd => (None, None, "stream (flow timeout)"),
    };
    Record {
        timestamp: time_text(alert.time, zone),
        flow_id: alert.flow.map(|flow| flow.id & ID_MASK),
        pcap_cnt,
        in_iface,
        event_type: "alert",
        vlan: &alert.vlans[..alert.vlans.iter().rposition(|&id| id != 0).map_or(0, |last| last + 1)],
        ends: ends(&alert.tuple),
        proto: protocol_name(alert.tuple.protocol, ""),
        icmp_type: alert.icmp.map(|(kind, _)| kind),
        icmp_code: alert.icmp.map(|(_, code)| code),
        pkt_src,
        alert: rule(alert),
        details: &alert.details,
        app_proto: alert.app_proto,
        direction: alert.flow.map(|flow| ["to_server", "to_client"][flow.direction.index()]),
        flow: alert.flow.map(|summary| flow(&summary, &alert.tuple, zone)),
    }
}

fn time_text(time: Timestamp, zone: &TimeZone) -> String {
    local(time, zone).strftime("%Y-%m-%dT%H:%M:%S.%6f%z").to_string()
}

fn ends(tuple: &Tuple) -> Ends {
    Ends {
        src_ip: address_text(tuple.src_ip()),
        src_port: tuple.has_ports().then_some(tuple.src_port),
        dest_ip: address_text(tuple.dst_ip()),
        dest_port: tuple.has_ports().then_some(tuple.dst_port),
    }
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
    }
}

fn flow(summary: &FlowSummary, tuple: &Tuple, zone: &TimeZone) -> Flow {
    let ([pkts_toserver, pkts_toclient], [bytes_toserver, bytes_toclient]) = (summary.packets, summary.bytes);
    let opening = if summary.direction == Direction::ToServer { *tuple } else { tuple.reverse() };
    let start = time_text(summary.start, zone);
    Flow { pkts_toserver, pkts_toclient, bytes_toserver, bytes_toclient, start, ends: ends(&opening) }
}
