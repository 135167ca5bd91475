//! Ends a flow because the operator says so.

use super::{Flow, Frame, Made, Network, Origin, Pipeline, Run, Sorted};
use crate::flow::tcp::State;
use crate::flow::{Found, Slot};
use crate::model::layout::{FLOW_ACCEPTED, FLOW_DENIED, FLOW_TUNNEL, FlowSide, PLACE_EGRESS};
use crate::model::{Direction, Path, Timestamp, protocol};
use crate::wire::build;
use crate::wire::tcp::{ACK, RST};

/// In place of a signature's number. No reload gives such a flow back.
pub const KILLED: u32 = u32::MAX;

impl Pipeline {
    /// The record stays, on the drop path, so that no later packet opens the flow again. Returns whether it was
    /// this worker's, had `started` then, and was not being dropped already.
    pub fn kill(&mut self, slot: Slot, started: u64, reset: bool, now: Timestamp) -> bool {
        let mut run = self.run();
        let record = run.index.record(slot);
        let Some(network) = run.network_in(record.zone.get()) else { return false };
        if !run.state.flows.owns(record) || record.started.get() != started || record.path() == Path::Drop {
            return false;
        }
        if reset && record.protocol.get() == protocol::TCP {
            for direction in Direction::BOTH {
                run.reset(network, Flow { record, found: Found { slot, direction } }, now);
            }
            // Both ends have been told, so a new connection may have the tuple.
            record.tcp_state.set(State::Reset as u8);
        }
        record.sides.iter().for_each(FlowSide::recall);
        record.lower(FLOW_ACCEPTED | FLOW_DENIED | FLOW_TUNNEL);
        record.sid.set(KILLED);
        record.set_path(Path::Drop);
        run.state.flows.forget_state(slot);
        run.follow_marks(network, slot, now);
        true
    }
}

impl Run<'_> {
    /// Sends on a reset as if this direction's sender had sent it.
    fn reset(&mut self, network: &Network, flow: Flow, now: Timestamp) -> Option<()> {
        let (at, tuple) = (flow.arrival(), flow.record.tuple(flow.direction()));
        let port = (at.place & !PLACE_EGRESS).checked_sub(1)?;
        let (own, peer) = (network.standing(port).mac.unwrap_or_default(), flow.other().hop().mac);
        let is_leaving = at.place & PLACE_EGRESS != 0;
        let macs = match (at.zone, is_leaving) {
            (0, false) => [own, own],
            (0, true) => [at.mac, own],
            _ => [at.mac, peer],
        };
        let ports = [tuple.src_port, tuple.dst_port].map(u16::to_be_bytes);
        let numbers = [flow.own(), flow.other()].map(|side| side.tcp_end.get().to_be_bytes());
        let mut bytes = build::frame(
            macs,
            at.tags,
            &tuple,
            &[ports.as_flattened(), numbers.as_flattened(), &[0x50, RST | ACK, 0, 0, 0, 0, 0, 0]],
        );

        let origin = Origin { port, egress: is_leaving.then(Default::default), ..Origin::default() };
        let (mut frame, mut sorted) = (Frame::new(&mut bytes, origin, now), Sorted::default());
        self.sort(&mut frame, &mut sorted);
        let way = self.way_for(network, &frame, &sorted, flow);
        let fate = self.deliver(network, &mut frame, &sorted.headers, flow, way).ok()?;
        frame.retag.inspect(|retag| retag.apply(&mut bytes));
        self.state.output.frames.push(Made { bytes, origin, fate });
        Some(())
    }
}
