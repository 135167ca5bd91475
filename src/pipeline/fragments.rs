//! Fragments are held back, judged as the packet that they make up, and cut again on the way out.

use super::track::nested_zone;
use super::{Fate, Fragmented, Frame, Made, Origin, Outcome, Run, Sorted};
use crate::flow::defrag::{self, Whole};
use crate::model::{DropReason, Fault, Path};
use crate::wire::{self, Headers};

impl Run<'_> {
    #[cold]
    pub(super) fn pass_fragment(&mut self, frame: &mut Frame, sorted: &Sorted) -> Outcome<Fate> {
        self.claim_by_addresses(&sorted.headers.tuple)?;
        let judged = frame.origin.egress.is_some_and(|egress| egress.judged);
        if self.network.is_none() {
            self.watch_fragment(frame, sorted, sorted.zone)?;
            return Err(Fate::Consumed);
        }
        if sorted.wrapped {
            if !judged {
                self.watch_fragment(
                    frame,
                    sorted,
                    nested_zone(0, sorted.headers.vlans, self.state.options.worker),
                )?;
            }
            return Err(self.untouched(&frame.origin));
        }
        if !judged {
            self.judge_alone(frame, sorted, None)?;
        }
        // Fragments from different places must not complete each other.
        let [outer, inner] = sorted.headers.vlans.map(u32::from);
        let place = u32::from(super::network::place(&frame.origin)) | u32::from(judged) << 6;
        let Some((mut bytes, fragmented)) = self.collect(frame, sorted, place << 24 | inner << 12 | outer)?
        else {
            return Err(Fate::Consumed);
        };
        let origin = Origin { fragmented: Some(fragmented), ..frame.origin };
        let mut whole = Frame::new(&mut bytes, origin, frame.time);
        let mut sorted = Sorted::default();
        self.sort(&mut whole, &mut sorted);
        let fate = match sorted {
            Sorted { done: false, headers: Headers { fragment: None, .. }, .. } => {
                self.handle(&mut whole, &sorted)
            }
            _ => DropReason::Malformed.into(),
        };
        if let Fate::HandOver(_) = fate {
            self.state.output.frames.push(Made { bytes, origin, fate });
            return Err(Fate::Consumed);
        }
        Err(fate)
    }

    /// For fragments that cannot be held back: the one that completes a packet takes its verdict.
    pub(super) fn watch_fragment(&mut self, frame: &mut Frame, sorted: &Sorted, zone: u32) -> Outcome<()> {
        self.judge_alone(frame, sorted, None)?;
        let Some((mut bytes, fragmented)) = self.collect(frame, sorted, zone)? else { return Ok(()) };
        let Headers { network, tuple, vlans, .. } = sorted.headers;
        let decoded = Headers::decode_ip(&bytes, network, tuple.ipv6).ok();
        let headers = decoded.filter(|headers| headers.fragment.is_none()).ok_or(DropReason::Malformed)?;
        let (headers, origin) =
            (Headers { vlans, ..headers }, Origin { fragmented: Some(fragmented), ..frame.origin });
        let mut whole = Frame::new(&mut bytes, origin, frame.time);
        let verdict = self
            .admit_wrapped(&mut whole, Sorted { headers, ..*sorted })
            .and_then(|()| self.judge_nested(&mut whole, headers, zone));
        // The receiver has all the others, so a copy of this one would complete the packet there.
        if let (Err(Fate::Drop(_)), Some(_)) = (verdict, self.network) {
            self.state.defragmenter.bar(&sorted.headers, fragmented.id, zone, frame.time);
        }
        verdict
    }

    /// Asks the policy about a packet that was put together inside PPPoE or the like.
    fn admit_wrapped(&mut self, frame: &mut Frame, sorted: Sorted) -> Outcome<()> {
        let Some(network) =
            self.network.filter(|network| sorted.wrapped && network.rulebook.policy.is_some())
        else {
            return Ok(());
        };
        let sorted = Sorted {
            hash: self.index.hasher.hash(&sorted.headers.tuple, sorted.zone),
            likely: None,
            ..sorted
        };
        if self.is_stateless(network, frame, &sorted) {
            return self.admit_alone(network, frame, &sorted);
        }
        match self.flow_for(frame, &sorted) {
            Ok(flow) => self.track(frame, &sorted.headers, flow).map(drop),
            // The packet cannot go to its flow's worker, since its fragments must leave from here.
            Err(Fate::HandOver(_)) => {
                let found = self.index.find_hashed(sorted.hash, &sorted.headers.tuple, sorted.zone);
                match found.map(|found| self.index.record(found.slot).path()) {
                    Some(Path::Drop) => Err(DropReason::DroppedFlow.into()),
                    Some(_) => Ok(()),
                    None => self.admit_alone(network, frame, &sorted),
                }
            }
            Err(fate) => Err(fate),
        }
    }

    fn collect(
        &mut self,
        frame: &Frame,
        sorted: &Sorted,
        zone: u32,
    ) -> Outcome<Option<(Vec<u8>, Fragmented)>> {
        let overlaps = self.state.defragmenter.counters().overlaps;
        let outcome = self.state.defragmenter.add(frame.bytes, &sorted.headers, zone, frame.time);
        if self.state.defragmenter.counters().overlaps > overlaps {
            self.judge_fault(frame, &sorted.headers, Fault::Overlap);
        }
        match outcome {
            defrag::Outcome::Held => Ok(None),
            defrag::Outcome::Refused(reason) => Err(reason.into()),
            defrag::Outcome::Complete(Whole { frame, largest, id, .. }) => {
                Ok(Some((frame, Fragmented { size: largest.min(u16::MAX.into()) as u16, id })))
            }
        }
    }

    /// Sends the packet as fragments no larger than `mtu`, nor than those that it came in.
    #[cold]
    pub(super) fn cut(&mut self, frame: &Frame, headers: &Headers, mtu: usize, fate: Fate) -> Fate {
        let Fragmented { size, id } = frame.origin.fragmented.unwrap_or(Fragmented { size: u16::MAX, id: 0 });
        let origin = Origin { fragmented: None, ..frame.origin };
        let mut pieces = wire::fragment::cut(frame.bytes, headers, mtu.min(size.into()), id);
        frame.retag.inspect(|retag| pieces.iter_mut().for_each(|piece| retag.apply(piece)));
        self.state.output.frames.extend(pieces.into_iter().map(|bytes| Made { bytes, origin, fate }));
        Fate::Consumed
    }
}
