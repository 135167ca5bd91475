//! The batch stages and the verdict. There are no sockets, clocks or threads here: workers, replay, tests and
//! benchmarks all hand in frames and the time.

mod admit;
mod answer;
mod deliver;
mod drops;
mod events;
mod evict;
mod exits;
mod explain;
mod express;
mod fragments;
mod frame;
mod ftp;
mod inherit;
mod judge;
mod kill;
mod network;
mod passage;
mod plan;
mod rulebook;
mod standby;
mod sweep;
mod trace;
mod track;
mod translate;

use std::sync::Arc;

pub use admit::totals;
pub use drops::{Blame, Dropped};
pub use evict::Holdings;
pub use exits::Exits;
pub use explain::Decision;
pub use frame::{Egress, Fate, Fragmented, Frame, Made, Origin, Output, Request};
pub use inherit::revoke_verdict;
pub use kill::KILLED;
pub use network::{Network, Port};
pub use rulebook::Rulebook;
pub use standby::{Connection, Verdict};

use crate::classify::Classifier;
use crate::config::{BypassPath, Config, Defrag, EveType, Timeouts, WhenFull};
use crate::detect::{Inspector, Mode, RuleSet, Session};
use crate::flow::defrag::Defragmenter;
use crate::flow::{FlowIndex, FlowTable, Found, Slot};
use crate::model::layout::{FlowRecord, FlowSide};
use crate::model::shared::{prefetch, prefetch_line};
use crate::model::{Direction, DropReason, Path, Timestamp};
use crate::policy::Ledger;
use crate::route::Switching;
use crate::wire::vlan::Tags;
use crate::wire::{DecodeError, ETHERNET_LEN, Headers, be32, checksum, tunnel};

/// The most frames that one call takes.
pub const BATCH: usize = 64;
/// How many packets ahead of its use each load is started.
const GROUP: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub mode: Mode,
    pub check_checksums: bool,
    pub bypass: BypassPath,
    pub timeouts: Timeouts,
    pub when_full: WhenFull,
    pub defrag: Defrag,
    pub logs_drops: bool,
    pub logs_flows: bool,
    pub worker: u16,
    pub workers: u16,
}

impl Options {
    /// For a single worker.
    pub fn new(config: &Config, mode: Mode) -> Self {
        Self {
            mode,
            check_checksums: config.stream.checksum_validation.unwrap_or(true),
            bypass: config.bypass.path,
            timeouts: config.flows.timeouts,
            when_full: config.flows.when_full,
            defrag: config.defrag,
            logs_drops: mode.blocking && config.eve.has(EveType::Drop),
            logs_flows: config.eve.has(EveType::Flow),
            worker: 0,
            workers: 1,
        }
    }
}

/// One worker's share of the firewall.
pub struct Pipeline {
    index: Arc<FlowIndex>,
    /// Absent in a replay, where nothing is forwarded.
    network: Option<Arc<Network>>,
    state: State,
    sorted: Box<[Sorted; BATCH]>,
}

/// All that handling a frame can change.
struct State {
    options: Options,
    flows: FlowTable<Session>,
    inspector: Inspector,
    defragmenter: Defragmenter,
    flows_evicted: u64,
    error_budget: answer::Budget,
    sweep: sweep::Progress,
    /// What the flows that have ended carried.
    ledger: Ledger,
    drops: drops::Recent,
    /// While flows are being judged again: the generation since which these rules hold.
    revocation: Option<(u16, Arc<RuleSet>)>,
    ftp: ftp::Connections,
    passages: passage::Passages,
    next_answers: translate::NextAnswers,
    notes: events::Notes,
    output: Output,
}

/// A borrow of the pipeline in which records can be held while the rest changes.
struct Run<'a> {
    index: &'a FlowIndex,
    network: Option<&'a Network>,
    state: &'a mut State,
}

/// What the first stages found out about a frame.
#[derive(Clone, Copy, Default)]
struct Sorted {
    headers: Headers,
    tags: Tags,
    zone: u32,
    hash: u64,
    /// The flow that the packet most likely belongs to.
    likely: Option<Slot>,
    /// The IP packet lies inside MPLS or PPPoE, which only the host's stack forwards.
    wrapped: bool,
    /// It is routed and [`Headers::decode_usual`] takes it, so only `hash` and `likely` are filled in.
    usual: bool,
    /// Its fate is settled already.
    done: bool,
}

/// A flow as one packet sees it.
#[derive(Clone, Copy)]
struct Flow<'a> {
    record: &'a FlowRecord,
    found: Found,
}

impl<'a> Flow<'a> {
    #[inline]
    fn direction(&self) -> Direction {
        self.found.direction
    }

    #[inline]
    fn own(&self) -> &'a FlowSide {
        self.record.side(self.direction())
    }

    #[inline]
    fn other(&self) -> &'a FlowSide {
        self.record.side(self.direction().reverse())
    }
}

/// `Err` carries a fate that ends the packet's way early.
type Outcome<T> = Result<T, Fate>;

impl From<DropReason> for Fate {
    fn from(reason: DropReason) -> Self {
        Self::Drop(reason)
    }
}

impl Pipeline {
    pub fn new(options: Options, flows: FlowTable<Session>, rules: Arc<RuleSet>) -> Self {
        Self {
            index: flows.index().clone(),
            network: None,
            state: State {
                options,
                notes: events::Notes::new(&options, flows.index().slot_count()),
                flows,
                inspector: Inspector::new(rules, options.mode),
                defragmenter: Defragmenter::new(options.defrag),
                flows_evicted: 0,
                error_budget: answer::Budget::default(),
                sweep: sweep::Progress::default(),
                ledger: Ledger::default(),
                drops: drops::Recent::default(),
                revocation: None,
                ftp: ftp::Connections::default(),
                passages: passage::Passages::default(),
                next_answers: translate::NextAnswers::default(),
                output: Output::default(),
            },
            sorted: Box::new([Sorted::default(); BATCH]),
        }
    }

    /// A single worker with a flow table of its own.
    pub fn standalone(config: &Config, mode: Mode, rules: Arc<RuleSet>) -> std::io::Result<Self> {
        let index = Arc::new(FlowIndex::private(config.flows.max)?);
        let flows = FlowTable::create(&index, 1).remove(0);
        Ok(Self::new(Options::new(config, mode), flows, rules))
    }

    pub fn set_network(&mut self, network: Arc<Network>) {
        if self.network.as_ref().is_none_or(|old| old.generation != network.generation) {
            self.state.sweep.hurry(self.state.flows.restart_round());
        }
        self.state.ledger.keep_only(network.rulebook.policy.as_ref());
        self.state.passages.follow(&network);
        self.network = Some(network);
    }

    pub fn ledger(&self) -> &Ledger {
        &self.state.ledger
    }

    pub fn index(&self) -> &Arc<FlowIndex> {
        &self.index
    }

    pub fn flow_count(&self) -> usize {
        self.state.flows.len()
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.state.output
    }

    /// Why one of this worker's flows is still being inspected.
    pub fn why_inspected(&mut self, slot: Slot) -> Option<String> {
        let record = self.index.record(slot);
        let State { flows, inspector, .. } = &mut self.state;
        flows
            .owns(record)
            .then(|| inspector.why_inspected(flows.state(slot), &record.inside_tuple(Direction::ToServer)))
    }

    fn run(&mut self) -> Run<'_> {
        Run { index: &self.index, network: self.network.as_deref(), state: &mut self.state }
    }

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
                run.settle(&mut frames[at], &sorted[at]);
            }
        }
    }

    /// Ends flows that have timed out, and brings the others' entries up to date. Call it several times a
    /// second, and again at once while it returns true.
    pub fn maintain(&mut self, now: Timestamp) -> bool {
        self.run().maintain(now)
    }

    /// Ends every flow, as at the end of a capture.
    pub fn finish(&mut self, now: Timestamp) {
        self.state.notes.shutting_down = true;
        self.run().finish(now);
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
                prefetch_line(self.index.detained_place(sorted.hash));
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

    #[inline(never)]
    fn sort(&self, frame: &mut Frame, sorted: &mut Sorted) {
        (sorted.usual, sorted.done, sorted.wrapped) = (false, false, false);
        match Headers::decode(frame.bytes) {
            Ok(headers) => {
                // While the tuple is still in registers.
                sorted.hash = self.index.hasher.hash(&headers.tuple, 0);
                sorted.headers = headers;
            }
            Err(error) => match self.unwrap(frame, error) {
                Ok(headers) => (sorted.headers, sorted.wrapped) = (headers, true),
                Err(fate) => return (frame.fate, sorted.done) = (fate, true),
            },
        }
        let is_untagged = sorted.headers.network == ETHERNET_LEN;
        sorted.tags = if is_untagged { Tags::NONE } else { Tags::of(frame.bytes) };
        sorted.zone = match self.network {
            Some(network) => network.zone(frame, sorted.tags),
            None => Tags(sorted.headers.vlans).zone(0, 0),
        };
        if sorted.zone != 0 || sorted.wrapped {
            sorted.hash = self.index.hasher.hash(&sorted.headers.tuple, sorted.zone);
        }
    }

    #[cold]
    fn unwrap(&self, frame: &Frame, error: DecodeError) -> Outcome<Headers> {
        let DecodeError::NotIp { ether_type, offset, vlans } = error else {
            return Err(DropReason::Malformed.into());
        };
        match tunnel::unwrap(frame.bytes, ether_type, offset, vlans) {
            Some(Ok(headers)) => Ok(headers),
            Some(Err(_)) => Err(DropReason::Malformed.into()),
            None => Err(self.untouched(&frame.origin)),
        }
    }

    /// The fate of a frame that goes on as if xskfw were not there.
    fn untouched(&self, origin: &Origin) -> Fate {
        match (self.network, origin.egress) {
            (None, _) => Fate::Consumed,
            (Some(_), Some(_)) => Fate::Resume,
            (Some(network), None) => match network.standing(origin.port).switching {
                Switching::Wire(other) => Fate::Transmit(other),
                _ => Fate::Stack { ticket: 0 },
            },
        }
    }

    #[inline(always)]
    fn settle(&mut self, frame: &mut Frame, sorted: &Sorted) {
        if !sorted.usual {
            return self.settle_unusual(frame, sorted);
        }
        let is_released = |&slot: &Slot| self.index.record(slot).path() != Path::Inspect;
        if let Some(network) = self.network
            && let Some(slot) = sorted.likely.filter(is_released)
            && let Some(headers) = Headers::decode_usual(frame.bytes)
            && let Some(fate) = self.express(network, frame, &headers, slot)
        {
            return frame.fate = fate;
        }
        self.settle_usual(frame, sorted);
    }

    /// The long way, compiled once more for what is known of a usual frame.
    #[inline(never)]
    fn settle_usual(&mut self, frame: &mut Frame, &Sorted { hash, likely, .. }: &Sorted) {
        let headers = Headers::decode_usual(frame.bytes).expect("sorting decoded it");
        let sorted = Sorted { headers, hash, likely, ..Sorted::default() };
        frame.fate = self.handle_inline(frame, &sorted);
        self.note_drop(frame, &sorted);
    }

    #[inline(never)]
    fn settle_unusual(&mut self, frame: &mut Frame, sorted: &Sorted) {
        if sorted.done {
            if let (Fate::Drop(reason), Some(_)) = (frame.fate, self.network) {
                self.remember_drop(frame, sorted, reason);
            }
            return self.judge_undecoded(frame);
        }
        let decided = self.network.zip(sorted.likely).filter(|_| sorted.zone == 0);
        let fate = decided.and_then(|(network, slot)| self.express(network, frame, &sorted.headers, slot));
        frame.fate = fate.unwrap_or_else(|| self.handle(frame, sorted));
        self.note_drop(frame, sorted);
    }

    #[inline(never)]
    fn handle(&mut self, frame: &mut Frame, sorted: &Sorted) -> Fate {
        self.handle_inline(frame, sorted)
    }

    #[inline(always)]
    fn handle_inline(&mut self, frame: &mut Frame, sorted: &Sorted) -> Fate {
        match self.pass(frame, sorted) {
            Ok(fate) if frame.origin.fragmented.is_some() => {
                self.cut(frame, &sorted.headers, usize::MAX, fate)
            }
            Ok(fate) | Err(fate) => fate,
        }
    }

    #[inline(always)]
    fn note_drop(&mut self, frame: &Frame, sorted: &Sorted) {
        let Fate::Drop(reason) = frame.fate else { return };
        if self.network.is_some() {
            self.remember_drop(frame, sorted, reason);
        }
        if self.state.options.logs_drops {
            self.log_drop(frame, sorted, reason);
        }
    }

    /// The way of one IP packet.
    #[inline(always)]
    fn pass(&mut self, frame: &mut Frame, sorted: &Sorted) -> Outcome<Fate> {
        let headers = &sorted.headers;
        if self.network.is_some() && !checksum::ip_is_valid(frame.bytes, headers) {
            return Err(DropReason::BadChecksum.into());
        }
        if headers.fragment.is_some() {
            return self.pass_fragment(frame, sorted);
        }
        if let (Some(network), Some(egress @ Egress { judged: true, .. })) =
            (self.network, frame.origin.egress)
            && let Some(fate) = self.pass_judged(network, frame, sorted, egress)?
        {
            return Ok(fate);
        }
        if let Some(quoted) = headers.quoted(frame.bytes) {
            return self.pass_alone(frame, sorted, Some(&quoted));
        }
        let Some(network) = self.network else {
            let flow = self.flow_for(frame, sorted)?;
            let seen = self.track(frame, headers, flow)?;
            self.judge(frame, sorted, flow, seen)?;
            return Ok(Fate::Consumed);
        };
        if self.is_stateless(network, frame, sorted) {
            return self.pass_alone(frame, sorted, None);
        }
        let flow = self.flow_for(frame, sorted)?;
        self.foretell(sorted.hash, flow);
        if let Some(fate) = self.express_first(network, frame, headers, flow) {
            return Ok(fate);
        }
        if flow.record.is_translated() && network.follows_ftp(flow.record) {
            self.unshift_ftp(frame, headers, flow);
        }
        let seen = self.track(frame, headers, flow)?;
        let way = self.way_for(network, frame, sorted, flow);
        self.check_forwardable(network, frame, headers, way)?;
        let earlier = self.state.output.alerts.len();
        let fate = match self.judge(frame, sorted, flow, seen) {
            Ok(()) => self.deliver(network, frame, headers, flow, way),
            Err(fate) => Err(fate),
        };
        for alert in &mut self.state.output.alerts[earlier..] {
            judge::add_context(alert, flow.record, network);
        }
        fate
    }
}
