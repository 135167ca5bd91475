//! The records of eve.json, under Suricata's field names. docs/logs.md lists them.

mod alert;
mod community;
mod drop;
mod flow;

use std::borrow::Cow;
use std::io;

use jiff::tz::TimeZone;
use serde::Serialize;

use super::{address_text, local, protocol_name};
use crate::model::{Alert, AlertSource, Event, FlowSummary, Happening, Timestamp, Tuple};
use crate::wire::icmp;

/// Flow ids are cut to what JavaScript's numbers hold exactly.
const ID_MASK: u64 = (1 << 53) - 1;

#[derive(Debug)]
pub(super) struct Format {
    pub zone: TimeZone,
    pub port_names: Vec<String>,
    /// Of the Community ID.
    pub seed: u16,
}

/// What every record is about.
struct Subject<'a> {
    time: Timestamp,
    tuple: &'a Tuple,
    icmp: Option<(u8, u8)>,
    vlans: &'a [u16; 2],
    flow: Option<FlowSummary>,
    /// A flow's record has none.
    source: Option<AlertSource>,
}

#[derive(Serialize)]
struct Record<'a, Body> {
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
    proto: Cow<'static, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    icmp_type: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    icmp_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pkt_src: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    community_id: Option<String>,
    #[serde(flatten)]
    body: Body,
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

impl Ends {
    fn of(tuple: &Tuple) -> Self {
        Self {
            src_ip: address_text(tuple.src_ip()),
            src_port: tuple.has_ports().then_some(tuple.src_port),
            dest_ip: address_text(tuple.dst_ip()),
            dest_port: tuple.has_ports().then_some(tuple.dst_port),
        }
    }
}

fn direction_name(flow: Option<FlowSummary>) -> Option<&'static str> {
    flow.map(|flow| ["to_server", "to_client"][flow.direction.index()])
}

impl Format {
    pub fn alert(&self, line: &mut Vec<u8>, alert: &Alert) -> io::Result<()> {
        let &Alert { time, ref tuple, icmp, ref vlans, flow, source, .. } = alert;
        let subject = Subject { time, tuple, icmp, vlans, flow, source: Some(source) };
        self.write(line, "alert", subject, alert::body(alert, self))
    }

    pub fn event(&self, line: &mut Vec<u8>, event: &Event) -> io::Result<()> {
        let &Event { time, ref tuple, ref vlans, flow, source, .. } = event;
        let subject = Subject { time, tuple, icmp: None, vlans, flow, source: Some(source) };
        match &event.what {
            Happening::Drop(reason, head) => {
                let icmp = head.transport.filter(|_| tuple.is_icmp()).map(|header| (header[0], header[1]));
                self.write(line, "drop", Subject { icmp, ..subject }, drop::body(event, *reason, head))
            }
            Happening::FlowEnd(ending) => {
                // The tuple of a query holds its type in place of the server's port.
                let icmp = (tuple.is_icmp() && tuple.dst_port != 0).then_some((tuple.dst_port as u8, 0));
                let body = flow.map(|summary| flow::body(&summary, ending, self));
                self.write(line, "flow", Subject { icmp, source: None, ..subject }, body)
            }
            Happening::Stored(file) => self.write(line, "fileinfo", subject, &file.facts),
            Happening::Described(kind, fields) => self.write(line, kind, subject, fields),
        }
    }

    fn write(
        &self,
        line: &mut Vec<u8>,
        event_type: &'static str,
        subject: Subject,
        body: impl Serialize,
    ) -> io::Result<()> {
        let Subject { time, tuple, icmp, vlans, flow, source } = subject;
        let (pcap_cnt, in_iface) = match source {
            Some(AlertSource::Capture(number)) => (Some(number), None),
            Some(AlertSource::Port(port)) => {
                (None, self.port_names.get(usize::from(port)).map(String::as_str))
            }
            _ => (None, None),
        };
        // An ICMP error counts towards a flow whose tuple it does not have.
        let is_of_flow = flow.is_some() && !icmp.is_some_and(|(kind, _)| icmp::is_error(kind, tuple.ipv6));
        let record = Record {
            timestamp: self.time(time),
            flow_id: flow.map(|flow| flow.id & ID_MASK),
            pcap_cnt,
            in_iface,
            event_type,
            vlan: &vlans[..vlans.iter().rposition(|&id| id != 0).map_or(0, |last| last + 1)],
            ends: Ends::of(tuple),
            proto: protocol_name(tuple.protocol, ""),
            icmp_type: icmp.map(|(kind, _)| kind),
            icmp_code: icmp.map(|(_, code)| code),
            pkt_src: source.map(|source| {
                if source == AlertSource::FlowEnd { "stream (flow timeout)" } else { "wire/pcap" }
            }),
            community_id: is_of_flow.then(|| community::id(tuple, icmp, self.seed)),
            body,
        };
        serde_json::to_writer(&mut *line, &record)?;
        line.push(b'\n');
        Ok(())
    }

    fn time(&self, time: Timestamp) -> String {
        local(time, &self.zone).strftime("%Y-%m-%dT%H:%M:%S.%6f%z").to_string()
    }
}
