//! Takes over connections that were open before this process started, or before these rules were loaded.

use std::sync::Arc;

use super::network::{Arrival, HOST, NOWHERE};
use super::{Network, Options, Pipeline, Run};
use crate::detect::{RuleSet, Upheld};
use crate::flow::tcp::{State, Tracker};
use crate::model::layout::{
    FLOW_ACCEPTED, FLOW_DENIED, FLOW_HOST_NAT, FLOW_INTRODUCED, FLOW_REFUSED, FlowRecord,
};
use crate::model::{Direction, Path, Timestamp, Tuple, protocol};

/// Undoes what other signatures decided about a flow, unless the one that dropped it is upheld.
pub fn revoke_verdict(record: &FlowRecord, upheld: &Upheld) {
    let still_dropped = record.path() == Path::Drop
        && upheld.drops(record.sid.get(), &record.inside_tuple(Direction::ToServer));
    if !still_dropped
        && record.sid.get() != super::KILLED
        && !record.has(FLOW_ACCEPTED | FLOW_DENIED | FLOW_REFUSED)
    {
        record.sid.set(0);
        record.inspect_afresh();
    }
}

impl Pipeline {
    /// Call it after the network of the same reload was set. With `revocation`, the signatures' verdicts are taken
    /// back. With other rules, inspection resumes as after a gap. Returns what is no longer needed.
    pub fn set_rules(
        &mut self,
        options: Options,
        rules: Arc<RuleSet>,
        revocation: Option<Arc<Upheld>>,
    ) -> impl Send + use<> {
        let state = &mut self.state;
        state.options = Options { worker: state.options.worker, workers: state.options.workers, ..options };
        state.sweep.reloaded = state.sweep.caught_up;
        if let Some(upheld) = revocation {
            state.revocation = self.network.as_ref().map(|network| (network.generation, upheld));
        }
        (!state.inspector.has_rules(&rules)).then(|| {
            let successor = state.inspector.successor(rules, options.mode);
            std::mem::replace(&mut state.inspector, successor)
        })
    }

    /// Whether some flows have yet to be judged by what the latest reload brought.
    pub fn is_reviewing(&self) -> bool {
        !self.state.flows.has_reached(self.state.sweep.reloaded)
    }

    /// Enters the mappings of the flows that an earlier process left, and ends those that clash.
    pub fn restore_mappings(&mut self, network: &Network, now: Timestamp) {
        let mut run = Run { index: &self.index, network: Some(network), state: &mut self.state };
        for _ in 0..run.state.flows.restart_round() {
            match run.state.flows.next_in_turn() {
                Some(slot) if !network.restore(run.index.record(slot), now) => run.end(slot, now),
                _ => {}
            }
        }
    }

    /// Opens a flow for a connection that conntrack knows by these tuples, so that the policy judges it in the
    /// direction in which it was opened, whichever end speaks next.
    pub fn pick_up(&mut self, network: &Network, [asking, answer]: [Tuple; 2], now: Timestamp) {
        let is_held = |tuple| network.behind(tuple) != HOST && network.holds(network.behind(tuple));
        let (first, second) = match (is_held(&asking), is_held(&answer)) {
            (true, true) => (asking, answer),
            (true, false) => (asking, asking.reverse()),
            (false, true) => (answer.reverse(), answer),
            (false, false) => return,
        };
        let hash = self.index.hasher.hash(&first, 0);
        let Ok(found) = self.state.flows.open(hash, &first, 0, Direction::ToServer, now) else { return };
        let record = self.index.record(found.slot);
        if second != first.reverse() && self.index.expect_answers(found.slot, &second).is_ok() {
            record.raise(FLOW_HOST_NAT);
        }
        join_midway(record);
        record.inspect_afresh();
        record.ingress.set(network.behind(&asking));
        record.generation.set(network.generation.wrapping_sub(1));
    }
}

impl Network {
    /// The interface that packets with this tuple should come in by.
    pub(super) fn behind(&self, tuple: &Tuple) -> u32 {
        self.exit(NOWHERE, &Arrival::default(), tuple.dst_ip(), tuple.src_ip())
    }
}

/// For a connection that conntrack knows, and whose sequence numbers the next packets must tell.
pub(super) fn join_midway(record: &FlowRecord) {
    if record.protocol.get() == protocol::TCP {
        record.set_tracker(&Tracker { state: State::Established, ..Tracker::default() });
    }
    record.raise(FLOW_INTRODUCED);
}
