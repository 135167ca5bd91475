//! Holds flows ready that the other node of a pair is carrying.

use super::inherit::join_midway;
use super::network::HOST;
use super::{Network, Pipeline, Run};
use crate::flow::Slot;
use crate::model::layout::*;
use crate::model::{Direction, Path, Timestamp, Tuple};

/// What the signatures made of a flow. The policy is each node's own to ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Inspect,
    Released,
    Dropped { sid: u32 },
}

/// All that one node needs to carry on with another's flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// As the packets of each direction arrive.
    pub tuples: [Tuple; 2],
    /// Those of [`Self::FLAGS`] that it has.
    pub flags: u16,
    pub verdict: Verdict,
    /// How long it is to be kept if nothing more is heard of it.
    pub seconds: u32,
}

impl Connection {
    /// What the tuples do not tell.
    pub const FLAGS: [u16; 4] = [FLOW_HOST_NAT, FLOW_HOLDS_CLIENT, FLOW_HOLDS_SERVER, FLOW_OPENED_BY_SERVER];

    pub fn of(record: &FlowRecord, seconds: u32) -> Self {
        let verdict = match record.path() {
            _ if record.has(FLOW_ACCEPTED | FLOW_DENIED) => Verdict::Inspect,
            Path::Drop => Verdict::Dropped { sid: record.sid.get() },
            path if path == Path::Inspect || record.has(FLOW_TUNNEL) => Verdict::Inspect,
            _ => Verdict::Released,
        };
        let tuples = Direction::BOTH.map(|direction| record.tuple(direction));
        Self { tuples, flags: record.flags.get() & Self::FLAGS.iter().sum::<u16>(), verdict, seconds }
    }

    /// Whether the record is of this connection, translated in the same way.
    pub fn is_held_in(&self, record: &FlowRecord) -> bool {
        let held = Self::of(record, 0);
        (held.tuples, held.flags) == (self.tuples, self.flags)
            && !record.has(FLOW_REFUSED)
            && !record.is_closing()
    }
}

impl Pipeline {
    /// Opens a flow for the connection, or brings that up to date, if it falls to this worker. The inner
    /// nothing means that this node's routes, NAT rules or tables have no place for it.
    pub fn stand_by(&mut self, connection: &Connection, now: Timestamp) -> Option<Option<Slot>> {
        let mut run = self.run();
        let (network, asking) = (run.network?, &connection.tuples[0]);
        let slot = match run.index.find(asking, 0) {
            Some(found) => {
                let record = run.claim(found).ok()?.record;
                Some(found.slot).filter(|&slot| connection.is_held_in(record) && !run.index.overflows(slot))
            }
            None => {
                run.claim_by_addresses(asking).ok()?;
                run.open_for(network, connection, now)
            }
        };
        Some(slot.filter(|&slot| run.follow_other_node(network, slot, connection, now)))
    }

    /// Ends the flow if it is this worker's and had `started` then.
    pub fn stand_down(&mut self, slot: Slot, started: u64, now: Timestamp) {
        let mut run = self.run();
        let record = run.index.record(slot);
        if run.state.flows.owns(record) && record.started.get() == started {
            run.end(slot, now);
        }
    }
}

impl Run<'_> {
    fn open_for(&mut self, network: &Network, connection: &Connection, now: Timestamp) -> Option<Slot> {
        let [asking, answer] = connection.tuples;
        if connection.tuples.iter().any(|tuple| network.behind(tuple) == HOST) {
            return None;
        }
        let hash = self.index.hasher.hash(&asking, 0);
        let slot = self.state.flows.open(hash, &asking, 0, Direction::ToServer, now).ok()?.slot;
        let record = self.index.record(slot);
        record.generation.set(network.generation);
        let is_listed = self.index.expect_answers(slot, &answer).is_ok();
        if is_listed {
            record.raise(connection.flags);
            for (flag, direction) in [FLOW_NAT_CLIENT, FLOW_NAT_SERVER].into_iter().zip(Direction::BOTH) {
                let is_changed =
                    record.side(direction).source() != record.side(direction.reverse()).destination();
                record.raise(if is_changed && !record.has(FLOW_HOST_NAT) { flag } else { 0 });
            }
        }
        if !is_listed || !network.restore(record, now) {
            self.abandon(slot, now);
            return None;
        }
        record.ingress.set(network.behind(&record.tuple(record.opener())));
        record.inspect_afresh();
        Some(slot)
    }

    /// Forgets what this node has seen of the flow, which has gone on elsewhere. Returns whether it lives on.
    fn follow_other_node(
        &mut self,
        network: &Network,
        slot: Slot,
        connection: &Connection,
        now: Timestamp,
    ) -> bool {
        let record = self.index.record(slot);
        record.sides.iter().for_each(FlowSide::recall);
        self.state.flows.forget_state(slot);
        join_midway(record);
        // What this node's own rules have seen and dropped stays dropped.
        let stays_dropped = record.path() == Path::Drop && super::totals(record).packets > 0;
        if !stays_dropped && Connection::of(record, 0).verdict != connection.verdict {
            record.lower(FLOW_ACCEPTED | FLOW_DENIED | FLOW_TUNNEL);
            record.sid.set(0);
            match connection.verdict {
                Verdict::Inspect => record.inspect_afresh(),
                Verdict::Released => record.set_path(Path::Local),
                Verdict::Dropped { sid } => {
                    record.sid.set(sid);
                    record.set_path(Path::Drop);
                }
            }
        }
        let lasts_until = (now.secs() as u32).saturating_add(connection.seconds);
        record.last_seen.set(lasts_until.saturating_sub(record.timeout(&self.state.options.timeouts)));
        self.review(network, slot, now)
    }
}
