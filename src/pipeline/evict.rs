//! Makes room in a full table, so that a flood of openings cannot lock others out.

use super::{Pipeline, Run, totals};
use crate::config::WhenFull;
use crate::flow::tcp::State;
use crate::model::layout::{FLOW_IN_USE, FLOW_INTRODUCED, FLOW_REFUSED, FLOW_TUNNEL, FlowRecord};
use crate::model::{Path, Timestamp};

/// How many flows are looked at for one that is new.
const SEARCH: usize = 16;

/// What a worker holds and has given up, besides its flows.
#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    pub slots: usize,
    pub fragment_bytes: usize,
    pub flows_evicted: u64,
}

/// Whether the flow has come to nothing, so that ending it cuts no connection and lifts no verdict.
fn is_expendable(record: &FlowRecord, now: Timestamp) -> bool {
    let packets = totals(record).packets;
    match record.tcp_state() {
        _ if record.has(FLOW_REFUSED) => true,
        State::SynSent | State::SynReceived => true,
        _ if record.path() == Path::Drop || record.has(FLOW_INTRODUCED) => false,
        State::Closed => true,
        // A refused opening, perhaps repeated.
        State::Reset => packets <= 4,
        _ => packets == 1 && now.secs() > u64::from(record.last_seen.get()) + 1,
    }
}

impl Pipeline {
    pub fn holdings(&self) -> Holdings {
        let state = &self.state;
        Holdings {
            slots: state.flows.round_len(),
            fragment_bytes: state.defragmenter.held(),
            flows_evicted: state.flows_evicted,
        }
    }
}

impl Run<'_> {
    /// Returns whether the next flow to be opened has a slot now. One inside a tunnel must not end its carrier.
    #[cold]
    pub(super) fn make_room(&mut self, spares_tunnels: bool, now: Timestamp) -> bool {
        if self.state.options.when_full == WhenFull::Drop {
            return false;
        }
        let (index, flows) = (self.index, &mut self.state.flows);
        let mut candidates = (0..SEARCH).map_while(|_| flows.next_to_evict());
        let can_go = |record: &FlowRecord| {
            !record.has(FLOW_IN_USE)
                || (is_expendable(record, now) && !(spares_tunnels && record.has(FLOW_TUNNEL)))
        };
        let Some(slot) = candidates.find(|&slot| can_go(index.record(slot))) else { return flows.overflow() };
        if index.record(slot).has(FLOW_IN_USE) {
            self.end(slot, now);
            self.state.flows_evicted += 1;
        }
        self.state.flows.reuse(slot);
        true
    }
}
