//! Takes a batch through the pipeline, so that what each packet needs is loaded while earlier ones are handled.

use super::{BATCH, Frame, Pipeline, Run, Sorted};
use crate::classify::Classifier;
use crate::model::shared::{prefetch, prefetch_line};
use crate::wire::vlan::Tags;
use crate::wire::{ETHERNET_LEN, Headers, be32};

/// How many packets ahead of its use each load is started.
const GROUP: usize = 8;
/// The processor loads so much of a frame by itself, once its headers are asked for.
const SMALL: usize = 128;

impl Pipeline {
    /// Sets the fate of at most [`BATCH`] frames. Each stage starts the loads that the next one needs.
    pub fn process(&mut self, frames: &mut [Frame]) {
        let sorted = &mut self.sorted[..frames.len()];
        let mut run = Run { index: &self.index, network: self.network.as_deref(), state: &mut self.state };
        for frame in frames.iter() {
            prefetch_line(frame.bytes);
        }
        // A prefetch waits until its page is looked up, and only those that follow closely wait together. So
        // each new page is first touched in a burst. Memory serves only so many loads at once, so the rest of
        // each record is asked for between the packets' work.
        let len = frames.len();
        let groups =
            |first: usize, count: usize| (first * GROUP).min(len)..((first + count) * GROUP).min(len);
        let group = |number| groups(number, 1);
        // Decoding the later packets covers the wait for the first ones' buckets, and then for their records.
        run.glance_at(&mut frames[groups(0, 2)], &mut sorted[groups(0, 2)]);
        run.prefetch_buckets(&sorted[groups(0, 2)]);
        run.glance_at(&mut frames[groups(2, 3)], &mut sorted[groups(2, 3)]);
        run.guess_flows(&mut sorted[group(0)]);
        sorted[group(0)].iter().for_each(|sorted| run.prefetch_flow(sorted));
        let policy = run.network.and_then(|network| network.rulebook.policy.as_ref());
        let large_sets = policy.map(|policy| &policy.classifier).filter(|rules| rules.has_large_sets());
        let prefetch_sets = |frames: &[Frame], sorted: &[Sorted], number, second| {
            if let Some(classifier) = large_sets {
                prefetch_policy(classifier, &frames[group(number)], &sorted[group(number)], second);
            }
        };
        prefetch_sets(frames, sorted, 0, false);
        run.glance_at(&mut frames[groups(5, BATCH)], &mut sorted[groups(5, BATCH)]);
        prefetch_sets(frames, sorted, 0, true);
        for number in 0..len.div_ceil(GROUP) {
            run.guess_flows(&mut sorted[group(number + 1)]);
            prefetch_sets(frames, sorted, number + 1, false);
            for at in group(number) {
                if at % GROUP == GROUP / 4 {
                    run.prefetch_buckets(&sorted[group(number + 2)]);
                } else if at % GROUP == GROUP - 2 {
                    prefetch_sets(frames, sorted, number + 1, true);
                }
                sorted.get(at + GROUP).into_iter().for_each(|sorted| run.prefetch_flow(sorted));
                // A live packet's payload is in memory or in another processor's cache.
                if let Some(next) =
                    frames.get(at + 1).filter(|next| next.bytes.len() > SMALL && run.network.is_some())
                {
                    prefetch(next.bytes);
                }
                run.settle(&mut frames[at], &sorted[at]);
            }
        }
    }
}

/// For those of a group of packets that seem to open a flow.
#[inline(never)]
fn prefetch_policy(classifier: &Classifier, frames: &[Frame], sorted: &[Sorted], second: bool) {
    let (mut ends, mut count) = ([[0; 2]; GROUP], 0);
    for (frame, _) in frames.iter().zip(sorted).filter(|(_, sorted)| sorted.usual && sorted.likely.is_none())
    {
        ends[count] = [12, 16].map(|field| be32(frame.bytes, ETHERNET_LEN + field));
        count += 1;
    }
    classifier.prefetch(&ends[..count], second);
}

impl Run<'_> {
    #[inline(never)]
    fn glance_at(&self, frames: &mut [Frame], sorted: &mut [Sorted]) {
        for (frame, sorted) in frames.iter_mut().zip(sorted) {
            self.glance(frame, sorted);
        }
    }

    #[inline(always)]
    fn prefetch_buckets(&self, group: &[Sorted]) {
        group.iter().for_each(|sorted| self.index.prefetch_bucket(sorted.hash));
    }

    #[inline(always)]
    fn guess_flows(&self, group: &mut [Sorted]) {
        group.iter_mut().for_each(|sorted| sorted.likely = self.index.likely(sorted.hash));
        for slot in group.iter().filter_map(|sorted| sorted.likely) {
            prefetch_line(self.index.record(slot));
            self.state.flows.peek_state(slot).into_iter().for_each(prefetch_line);
        }
    }

    #[inline(always)]
    fn prefetch_flow(&self, sorted: &Sorted) {
        if let Some(slot) = sorted.likely {
            prefetch(self.index.record(slot));
            if let Some(session) = self.state.flows.peek_state(slot) {
                session.prefetch();
                prefetch_line(self.index.detained_set(sorted.hash));
            }
        }
    }

    #[inline(always)]
    fn glance(&self, frame: &mut Frame, sorted: &mut Sorted) {
        match (Headers::decode_usual(frame.bytes), self.network) {
            (Some(_), Some(network)) if network.zone(frame, Tags::NONE) != 0 => self.sort(frame, sorted),
            (Some(headers), _) => {
                (sorted.usual, sorted.hash) = (true, self.index.hasher.hash(&headers.tuple, 0))
            }
            (None, _) => self.sort(frame, sorted),
        }
    }
}
