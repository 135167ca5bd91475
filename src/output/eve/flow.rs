//! The `flow` record.

use serde::Serialize;

use super::{Ends, Format};
use crate::model::{Ending, FlowSummary, Path};

#[derive(Serialize)]
pub(super) struct Totals {
    pkts_toserver: u64,
    pkts_toclient: u64,
    bytes_toserver: u64,
    bytes_toclient: u64,
}

impl Totals {
    pub fn new([pkts_toserver, pkts_toclient]: [u64; 2], [bytes_toserver, bytes_toclient]: [u64; 2]) -> Self {
        Self { pkts_toserver, pkts_toclient, bytes_toserver, bytes_toclient }
    }
}

#[derive(Serialize)]
pub(super) struct Body {
    #[serde(skip_serializing_if = "Option::is_none")]
    app_proto: Option<&'static str>,
    flow: Flow,
    #[serde(skip_serializing_if = "Option::is_none")]
    tcp: Option<Tcp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nat: Option<Ends>,
}

#[derive(Serialize)]
struct Flow {
    #[serde(flatten)]
    totals: Totals,
    #[serde(skip_serializing_if = "Option::is_none")]
    bypassed: Option<Totals>,
    start: String,
    end: String,
    age: u64,
    state: &'static str,
    reason: &'static str,
    alerted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    action: Option<&'static str>,
    path: Path,
}

#[derive(Serialize)]
struct Tcp {
    state: &'static str,
}

pub(super) fn body(summary: &FlowSummary, ending: &Ending, format: &Format) -> Body {
    let &Ending { state, reason, path, alerted, bypassed_packets, bypassed_bytes, .. } = ending;
    let end = ending.last_seen.max(summary.start);
    let flow = Flow {
        totals: Totals::new(summary.packets, summary.bytes),
        bypassed: (bypassed_packets != [0; 2]).then(|| Totals::new(bypassed_packets, bypassed_bytes)),
        start: format.time(summary.start),
        end: format.time(end),
        age: end.secs() - summary.start.secs(),
        state,
        reason,
        alerted,
        action: (path == Path::Drop).then_some("drop"),
        path,
    };
    let tcp = ending.tcp_state.map(|state| Tcp { state });
    Body { app_proto: ending.app_proto, flow, tcp, nat: ending.outside.as_ref().map(Ends::of) }
}
