//! The records of eve.json, under Suricata's field names. docs/logs.md lists them.

mod alert;
mod community;
mod drop;
mod flow;

use std::sync::Arc;

use super::clock::Clock;
use super::{protocol_name, write_address};
use crate::model::json::{Members, Plain, Word};
use crate::model::memo::Memo;
use crate::model::{
    Alert, AlertSource, Direction, Event, FlowSummary, Happening, Signature, Timestamp, Tuple,
};
use crate::wire::icmp;

/// Flow ids are cut to what JavaScript's numbers hold exactly.
const ID_MASK: u64 = (1 << 53) - 1;

#[derive(Debug)]
pub(super) struct Format {
    head: Head,
    rules: Memo<Arc<Signature>, Members>,
}

/// Writes the fields that all records have.
#[derive(Debug)]
struct Head {
    port_names: Vec<String>,
    /// Of the Community ID.
    seed: u16,
    ids: Memo<(Tuple, Option<(u8, u8)>), community::Id>,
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

fn put_ends(record: &mut Members, tuple: &Tuple) {
    let address = |address| Plain(move |out: &mut Vec<u8>| write_address(out, address, tuple.ipv6));
    record.put("src_ip", address(&tuple.src));
    record.put("src_port", tuple.has_ports().then_some(tuple.src_port));
    record.put("dest_ip", address(&tuple.dst));
    record.put("dest_port", tuple.has_ports().then_some(tuple.dst_port));
}

fn put_direction(record: &mut Members, flow: Option<FlowSummary>) {
    record.put("direction", flow.map(|flow| Word(["to_server", "to_client"][flow.direction.index()])));
}

impl Format {
    pub fn new(port_names: Vec<String>, seed: u16) -> Self {
        Self { head: Head { port_names, seed, ids: Memo::default() }, rules: Memo::default() }
    }

    pub fn alert(&mut self, line: &mut Vec<u8>, alert: &Alert, clock: &mut Clock) {
        let &Alert { time, ref tuple, icmp, ref vlans, flow, source, ref signature, .. } = alert;
        let subject = Subject { time, tuple, icmp, vlans, flow, source: Some(source) };
        let rule = self.rules.get(signature.sid as usize, signature, || alert::describe_rule(signature));
        self.head
            .write(line, "alert", subject, clock, &|record, clock| alert::put(record, alert, rule, clock));
    }

    pub fn event(&mut self, line: &mut Vec<u8>, event: &Event, clock: &mut Clock) {
        let &Event { time, ref tuple, ref vlans, flow, source, .. } = event;
        // The tuple of a query holds its type in place of the server's port.
        let is_query = tuple.is_icmp()
            && tuple.dst_port != 0
            && flow.is_some_and(|flow| flow.direction == Direction::ToServer);
        let icmp = is_query.then_some((tuple.dst_port as u8, 0));
        let subject = Subject { time, tuple, icmp, vlans, flow, source: Some(source) };
        match &event.what {
            Happening::Drop(reason, head) => {
                let icmp = head.transport.filter(|_| tuple.is_icmp()).map(|header| (header[0], header[1]));
                self.head.write(line, "drop", Subject { icmp, ..subject }, clock, &|record, _| {
                    drop::put(record, event, *reason, head)
                })
            }
            Happening::FlowEnd(ending) => {
                self.head.write(line, "flow", Subject { source: None, ..subject }, clock, &|record, clock| {
                    let answer = icmp.and_then(|(kind, _)| community::counterpart(kind, tuple.ipv6));
                    if let Some(kind) = answer.filter(|_| flow.is_some_and(|flow| flow.packets[1] > 0)) {
                        record.put("response_icmp_type", kind);
                        record.put("response_icmp_code", 0);
                    }
                    flow.iter().for_each(|summary| flow::put(record, summary, ending, clock));
                })
            }
            Happening::Stored(file) => {
                self.head.write(line, "fileinfo", subject, clock, &|record, _| record.append(&file.facts))
            }
            Happening::Described(kind, fields) => {
                self.head.write(line, kind, subject, clock, &|record, _| record.append(fields))
            }
        }
    }
}

impl Head {
    fn write(
        &mut self,
        line: &mut Vec<u8>,
        event_type: &'static str,
        subject: Subject,
        clock: &mut Clock,
        body: &dyn Fn(&mut Members, &mut Clock),
    ) {
        let Subject { time, tuple, icmp, vlans, flow, source } = subject;
        // An ICMP error counts towards a flow whose tuple it does not have.
        let is_of_flow = flow.is_some() && !icmp.is_some_and(|(kind, _)| icmp::is_error(kind, tuple.ipv6));
        Members::write_object(line, |record| {
            record.put("timestamp", clock.for_eve(time));
            record.put("flow_id", flow.map(|flow| flow.id & ID_MASK));
            match source {
                Some(AlertSource::Capture(number)) => record.put("pcap_cnt", number),
                Some(AlertSource::Port(port)) => {
                    record.put("in_iface", self.port_names.get(usize::from(port)))
                }
                _ => {}
            }
            record.put("event_type", Word(event_type));
            record.put("vlan", &vlans[..vlans.iter().rposition(|&id| id != 0).map_or(0, |last| last + 1)]);
            put_ends(record, tuple);
            record.put("proto", protocol_name(tuple.protocol, ""));
            record.put("icmp_type", icmp.map(|(kind, _)| kind));
            record.put("icmp_code", icmp.map(|(_, code)| code));
            let is_wire = source.map(|source| source != AlertSource::FlowEnd);
            record.put(
                "pkt_src",
                is_wire.map(|is_wire| Word(if is_wire { "wire/pcap" } else { "stream (flow timeout)" })),
            );
            if is_of_flow {
                let place = usize::from(tuple.src_port) + 3 * usize::from(tuple.dst_port);
                let id = self.ids.get(place, &(*tuple, icmp), || community::id(tuple, icmp, self.seed));
                record.put("community_id", Plain(|out: &mut Vec<u8>| out.extend_from_slice(id)));
            }
            body(record, clock);
        });
        line.push(b'\n');
    }
}
