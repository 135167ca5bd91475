//! Makes room in a full table, so that a flood of openings cannot lock others out.

use super::track::is_nested;
use super::{Pipeline, Run, totals};
use crate::config::WhenFull;
use crate::flow::tcp::State;
use crate::flow::{Found, Refusal, Slot};
use crate::model::layout::{FLOW_IN_USE, FLOW_INTRODUCED, FLOW_REFUSED, FLOW_TUNNEL, FlowRecord};
use crate::model::{Direction, Path, Timestamp, Tuple};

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
    /// Opens a flow although no slot is free. One inside a tunnel must not end its carrier.
    #[cold]
    pub(super) fn squeeze_in(
        &mut self,
        hash: u64,
        tuple: Tuple,
        zone: u32,
        direction: Direction,
        now: Timestamp,
    ) -> Result<Found, Refusal> {
        let slot = self.make_room(is_nested(zone), now).ok_or(Refusal::Full)?;
        self.state.flows.open_in(slot, hash, &tuple, zone, direction, now)
    }

    fn make_room(&mut self, spares_tunnels: bool, now: Timestamp) -> Option<Slot> {
        if self.state.options.when_full == WhenFull::Drop {
            return None;
        }
        let (index, flows) = (self.index, &mut self.state.flows);
        let mut candidates = (0..SEARCH).map_while(|_| flows.next_to_evict());
        let can_go = |record: &FlowRecord| {
            !record.has(FLOW_IN_USE)
                || (is_expendable(record, now) && !(spares_tunnels && record.has(FLOW_TUNNEL)))
        };
        let Some(slot) = candidates.find(|&slot| can_go(index.record(slot))) else { return flows.overflow() };
        if index.record(slot).has(FLOW_IN_USE) {
            self.prefetch_end(slot);
            self.end(slot, now);
            self.state.flows_evicted += 1;
        }
        Some(slot)
    }
}
