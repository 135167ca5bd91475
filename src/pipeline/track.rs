//! Finds a packet's flow, or opens one, and records the packet in it.

use super::{Fate, Flow, Frame, Outcome, Run, Sorted};
use crate::flow::tcp::Step;
use crate::flow::{Found, Refusal};
use crate::model::layout::FLOW_TUNNEL;
use crate::model::{Direction, DropReason, Path, Tuple};
use crate::wire::tcp::{ACK, FIN, RST, SYN};
use crate::wire::{Headers, checksum, tunnel};

/// Linux takes a client's port from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// What tracking learned about a packet.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub checksum_ok: bool,
    pub tcp: Option<Step>,
}

impl<'a> Run<'a> {
    /// The flow, if it is this worker's.
    #[inline]
    pub(super) fn claim(&self, found: Found) -> Outcome<Flow<'a>> {
        let record = self.index.record(found.slot);
        match record.owner.get() {
            owner if owner == self.state.options.worker => Ok(Flow { record, found }),
            owner => Err(Fate::HandOver(owner)),
        }
    }

    /// Sends the packet to the worker that both directions between its two addresses lead to.
    pub(super) fn claim_by_addresses(&self, tuple: &Tuple) -> Outcome<()> {
        let addresses = Tuple { src_port: 0, dst_port: 0, protocol: 0, ..*tuple };
        match (self.index.hasher.hash(&addresses, 0) >> 48) as u16 % self.state.options.workers {
            owner if owner == self.state.options.worker => Ok(()),
            owner => Err(Fate::HandOver(owner)),
        }
    }

    #[inline]
    pub(super) fn flow_for(&mut self, frame: &Frame, sorted: &Sorted) -> Outcome<Flow<'a>> {
        let Sorted { headers, zone, hash, likely, .. } = sorted;
        let found = likely.and_then(|slot| self.index.confirm(slot, &headers.tuple, *zone));
        if let Some(found) = found.or_else(|| self.index.find_hashed(*hash, &headers.tuple, *zone)) {
            let flow = self.claim(found)?;
            let reopened = headers.tcp(frame.bytes).is_some_and(|segment| {
                segment.has(SYN) && flow.record.tracker().is_reopened_by(found.direction, &segment)
            });
            if !reopened && !flow.record.is_expired(frame.time, &self.state.options.timeouts) {
                return Ok(flow);
            }
            self.end(found.slot, frame.time);
        }
        self.open(frame, sorted)
    }

    fn open(&mut self, frame: &Frame, sorted: &Sorted) -> Outcome<Flow<'a>> {
        let Sorted { headers, zone, hash, .. } = sorted;
        // The directions of a tunnel may use different ports, but the flows inside must meet in one worker.
        let carries = tunnel::may_carry(&headers.tuple);
        if carries && !is_nested(*zone) {
            self.claim_by_addresses(&headers.tuple)?;
        }
        let direction = self.guess_direction(frame, headers);
        match self.state.flows.open(*hash, &headers.tuple, *zone, direction, frame.time) {
            Ok(found) => {
                let record = self.index.record(found.slot);
                if carries {
                    record.raise(FLOW_TUNNEL);
                }
                Ok(Flow { record, found })
            }
            Err(Refusal::Taken(found)) => self.claim(found),
            Err(Refusal::Full) => Err(DropReason::FlowTableFull.into()),
        }
    }

    /// Which way the first packet of a flow goes.
    fn guess_direction(&self, frame: &Frame, headers: &Headers) -> Direction {
        let Some(segment) = headers.tcp(frame.bytes) else { return Direction::ToServer };
        let Tuple { src_port, dst_port, .. } = headers.tuple;
        // Under masquerade, only a flow that counts as opened from inside can be given a mapping.
        let by_ports = self.network.is_some_and(|network| network.ports.iter().all(|port| !port.masquerades));
        let answers = if segment.has(SYN) {
            segment.has(ACK)
        } else {
            by_ports && src_port < FIRST_EPHEMERAL_PORT && dst_port >= FIRST_EPHEMERAL_PORT
        };
        if answers { Direction::ToClient } else { Direction::ToServer }
    }

    #[inline]
    pub(super) fn track(&mut self, frame: &mut Frame, headers: &Headers, flow: Flow) -> Outcome<Seen> {
        let record = flow.record;
        flow.own().worker_packets.add(1);
        flow.own().worker_bytes.add(frame.bytes.len() as u64);
        record.last_seen.set(record.last_seen.get().max(frame.time.secs() as u32));
        if record.path() == Path::Drop {
            return Err(DropReason::DroppedFlow.into());
        }
        let changes_state = headers.tcp(frame.bytes).is_some_and(|segment| segment.has(SYN | FIN | RST));
        let checksum_ok = self.finish_checksum(frame, headers)
            || !(record.path() == Path::Inspect || changes_state)
            || self.checksums_hold(frame, headers);
        let tcp = headers.tcp(frame.bytes).map(|segment| {
            let mut tracker = record.tracker();
            let step = tracker.track(flow.direction(), &segment);
            if !checksum_ok {
                return Step { after: step.before, fits: false, ..step };
            }
            record.set_tracker(&tracker);
            step
        });
        Ok(Seen { checksum_ok, tcp })
    }

    /// Does what the sender left to a device that was never there. Returns whether that was needed.
    #[inline]
    fn finish_checksum(&self, frame: &mut Frame, headers: &Headers) -> bool {
        let unfinished =
            self.network.is_some_and(|network| network.port(frame.origin.port).unfinished_checksums)
                && checksum::is_unfinished(frame.bytes, headers);
        if unfinished {
            checksum::fill_transport(frame.bytes, headers);
        }
        unfinished
    }

    #[inline]
    pub(super) fn checksums_hold(&self, frame: &Frame, headers: &Headers) -> bool {
        !self.state.options.check_checksums
            || ((self.network.is_some() || checksum::ip_is_valid(frame.bytes, headers))
                && checksum::transport_is_valid(frame.bytes, headers))
    }
}

/// The zone of the flows inside a tunnel. Live, it names the worker, so that they never belong to another.
pub(super) fn nested_zone(outer: u32, vlans: [u16; 2], worker: u16) -> u32 {
    let scope =
        if worker > 0 { worker.into() } else { outer ^ u32::from(vlans[0]) << 12 ^ u32::from(vlans[1]) };
    (nesting(outer) + 1) << 25 | u32::from(worker > 0) << 24 | scope & 0xff_ffff
}

pub(super) fn nesting(zone: u32) -> u32 {
    zone >> 25
}

fn is_nested(zone: u32) -> bool {
    nesting(zone) > 0
}
