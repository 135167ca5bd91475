//! The slow walk over a worker's flows that times them out and keeps their entries true.

use std::mem;
use std::time::Duration;

use ahash::HashSet;

use super::{Flow, Network, Request, Run, revoke_verdict};
use crate::flow::{Found, Milestone, Slot};
use crate::model::{Direction, Path, Timestamp};

/// Every flow is visited once in this time.
const ROUND: Duration = Duration::from_secs(8);
/// The most flows visited between two batches, so that forwarding never waits long.
const STRIDE: usize = 1024;
/// A small table is walked more often than once a round, since that costs nothing.
const LEAST_PER_SECOND: usize = 4096;

#[derive(Default)]
pub(super) struct Progress {
    last: Timestamp,
    /// Visits that are due.
    owed: usize,
    /// Where it will have caught up with the latest change, and with the latest reload. It hurries until then.
    pub caught_up: Milestone,
    pub reloaded: Milestone,
    /// The next hops that were reported in use, and since when.
    hops: HashSet<u64>,
    hops_since: Timestamp,
}

impl Run<'_> {
    pub(super) fn maintain(&mut self, now: Timestamp) -> bool {
        let (flows, progress) = (self.state.flows.round_len(), &mut self.state.sweep);
        let per_second = (flows / ROUND.as_secs() as usize).max(LEAST_PER_SECOND);
        // A capture's time may jump back.
        progress.last = progress.last.min(now);
        let due = (now.since(progress.last).as_secs_f32() * per_second as f32) as usize;
        if due > 0 {
            progress.last = now;
            progress.owed = progress.owed.saturating_add(due).min(flows);
            self.state.output.fragments_given_up += self.state.defragmenter.expire(now);
        }
        if now.since(progress.hops_since) > ROUND {
            progress.hops.clear();
            progress.hops_since = now;
        }
        let (visits, caught_up) = (progress.owed.min(STRIDE), progress.caught_up);
        progress.owed -= visits;
        for visit in 0..STRIDE {
            if visit >= visits && self.state.flows.has_reached(caught_up) {
                break;
            }
            let is_due = |&slot: &Slot| self.index.record(slot).is_expired(now, &self.state.options.timeouts);
            self.state.flows.soon_in_turn().filter(is_due).inspect(|&slot| self.prefetch_end(slot));
            if let Some(slot) = self.state.flows.next_in_turn() {
                self.visit(slot, now);
            }
        }
        self.state.revocation.take_if(|_| self.state.flows.has_reached(self.state.sweep.reloaded));
        self.state.sweep.owed > 0 || !self.state.flows.has_reached(caught_up)
    }

    pub(super) fn finish(&mut self, now: Timestamp) -> bool {
        if !mem::replace(&mut self.state.notes.shutting_down, true) {
            self.state.flows.restart_round();
        }
        for _ in 0..self.state.flows.round_len().min(STRIDE) {
            self.state.flows.soon_in_turn().inspect(|&slot| self.prefetch_end(slot));
            if let Some(slot) = self.state.flows.next_in_turn() {
                self.end(slot, now);
            }
        }
        !self.state.flows.is_empty()
    }

    /// Starts to load what ending the flow will touch.
    pub(super) fn prefetch_end(&self, slot: Slot) {
        self.index.hashes(self.index.record(slot)).for_each(|hash| self.index.prefetch_bucket(hash));
        self.state.flows.peek_state(slot).inspect(|session| session.prefetch());
    }

    fn visit(&mut self, slot: Slot, now: Timestamp) {
        let record = self.index.record(slot);
        if record.is_expired(now, &self.state.options.timeouts) {
            return self.end(slot, now);
        }
        let Some(network) = self.network_in(record.zone.get()) else {
            // A flow inside a tunnel has no generation.
            let revocation = self.state.revocation.iter().filter(|_| record.path() != Path::Inspect);
            return revocation.for_each(|(_, upheld)| revoke_verdict(record, upheld));
        };
        if record.generation.get() != network.generation && !self.review(network, slot, now) {
            return;
        }
        if now.secs() <= u64::from(record.last_seen.get()) + ROUND.as_secs() {
            for direction in Direction::BOTH {
                self.report_hop(network, Flow { record, found: Found { slot, direction } });
            }
        }
    }

    /// The kernel checks only the neighbours that it sends to itself.
    fn report_hop(&mut self, network: &Network, flow: Flow) {
        let (at, hop) = (flow.arrival(), flow.own().hop());
        let Some(exit) = network.exits.get(hop.exit).filter(|_| flow.own().entry().mtu != 0) else { return };
        if !self.state.sweep.hops.insert(flow.own().hop.get()) {
            return;
        }
        let (src, dst) = flow.routed_addresses();
        let request = if exit.is_routed() {
            network
                .direct_hop(&at, src, dst)
                .map(|hop| Request::KeepNeighbour { ifindex: hop.ifindex, address: hop.next })
        } else {
            let station = network.routing.station(exit.ifindex, at.switched_vlan(), hop.mac);
            station
                .filter(|_| flow.other().packets() > 0)
                .map(|station| Request::KeepStation { ifindex: exit.ifindex, station })
        };
        self.state.output.requests.extend(request);
    }
}
