//! The batch stages and the verdict. There are no sockets, clocks or threads here: workers, replay, tests and
//! benchmarks all hand in frames and the time.

mod admit;
mod answer;
mod batch;
mod deliver;
mod departure;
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

use crate::config::{BypassPath, Config, Defrag, EveType, Timeouts, WhenFull};
use crate::detect::{Inspector, Mode, RuleSet, Session, Upheld};
use crate::flow::defrag::Defragmenter;
use crate::flow::{FlowIndex, FlowTable, Found, Slot};
use crate::model::layout::{FlowRecord, FlowSide};
use crate::model::{Direction, DropReason, Path, Timestamp};
use crate::policy::Ledger;
use crate::route::Switching;
use crate::wire::vlan::Tags;
use crate::wire::{DecodeError, ETHERNET_LEN, Headers, checksum, tunnel};

/// The most frames that one call takes.
pub const BATCH: usize = 64;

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
    /// While flows are being judged again: the generation since which the new rules hold, and the drops that stand.
    revocation: Option<(u16, Arc<Upheld>)>,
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
            self.state.sweep.caught_up = self.state.flows.round_from_here();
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

    /// Ends flows that have timed out, and brings the others' entries up to date. Call it several times a
    /// second, and again at once while it returns true.
    pub fn maintain(&mut self, now: Timestamp) -> bool {
        self.run().maintain(now)
    }

    /// Ends flows, as at the end of a capture. Call it again while it returns true; their records can be written
    /// in between.
    #[must_use]
    pub fn finish(&mut self, now: Timestamp) -> bool {
        self.run().finish(now)
    }
}

impl Run<'_> {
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
