//! The `flow` record.

use super::{Clock, put_ends};
use crate::model::json::{Members, Word};
use crate::model::{Ending, FlowSummary, Path};

pub(super) fn put_totals(flow: &mut Members, packets: [u64; 2], bytes: [u64; 2]) {
    flow.put("pkts_toserver", packets[0]);
    flow.put("pkts_toclient", packets[1]);
    flow.put("bytes_toserver", bytes[0]);
    flow.put("bytes_toclient", bytes[1]);
}

pub(super) fn put(record: &mut Members, summary: &FlowSummary, ending: &Ending, clock: &mut Clock) {
    let end = ending.last_seen.max(summary.start);
    record.put("app_proto", ending.app_proto.map(Word));
    record.nest("flow", |flow| {
        put_totals(flow, summary.packets, summary.bytes);
        if ending.bypassed_packets != [0; 2] {
            flow.nest("bypassed", |part| put_totals(part, ending.bypassed_packets, ending.bypassed_bytes));
        }
        flow.put("start", clock.for_eve(summary.start));
        flow.put("end", clock.for_eve(end));
        flow.put("age", end.secs() - summary.start.secs());
        flow.put("state", Word(ending.state));
        flow.put("reason", Word(ending.reason));
        flow.put("alerted", ending.alerted);
        flow.put("action", (ending.path == Path::Drop).then_some("drop"));
        flow.put("path", Word(ending.path.into()));
    });
    if let Some(state) = ending.tcp_state {
        record.nest("tcp", |tcp| tcp.put("state", Word(state)));
    }
    if let Some(outside) = &ending.outside {
        record.nest("nat", |nat| put_ends(nat, outside));
    }
}
