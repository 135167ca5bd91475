//! Alerts on what is not a packet of any flow: broken frames, and faults that the pipeline finds.

use super::streams::without_wire;
use super::{Inspector, bare_packet};
use crate::detect::eval::Packet;
use crate::detect::events;
use crate::detect::rule::Traits;
use crate::model::{Alert, Fault, Timestamp};
use crate::wire::Headers;

impl Inspector {
    /// Header rules see it if its IP header is sound; otherwise only rules on events do.
    pub fn inspect_undecoded(&mut self, frame: &[u8], time: Timestamp, alerts: &mut Vec<Alert>) {
        let network = events::survey_frame(frame, &mut self.work.events);
        match network.and_then(|(start, ipv6)| Headers::decode_network(frame, start, ipv6)) {
            Some(headers) => self.alert_on(bare_packet(frame, &headers, time, false), alerts),
            None => self.alert_on(without_wire(bare_packet(&[], &Headers::default(), time, false)), alerts),
        }
    }

    pub fn inspect_fault(
        &mut self,
        fault: Fault,
        headers: &Headers,
        time: Timestamp,
        alerts: &mut Vec<Alert>,
    ) {
        let (layer, name) = match fault {
            Fault::ShortCooked => ("sll", "pkt_too_small"),
            Fault::ShortHdlc => ("chdlc", "pkt_too_small"),
            Fault::ShortLoopback => ("ltnull", "pkt_too_small"),
            Fault::LoopbackFamily => ("ltnull", "unsupported_type"),
            Fault::RawVersion => ("ipraw", "invalid_ip_version"),
            Fault::Overlap => (if headers.tuple.ipv6 { "ipv6" } else { "ipv4" }, "frag_overlap"),
            Fault::Nesting => (events::WHOLE_PACKET, "too_many_layers"),
        };
        self.work.events.raise(layer, name);
        self.alert_on(without_wire(bare_packet(&[], headers, time, false)), alerts);
    }

    fn alert_on(&mut self, mut packet: Packet, alerts: &mut Vec<Alert>) {
        packet.traits |= Traits::TO_SERVER;
        self.work
            .trial(&self.rules, &packet, &mut None)
            .try_packet(None, packet.traits.contains(Traits::REAL));
        self.conclude(&packet, &mut None, alerts);
        self.work.forget_packet();
    }
}
