//! What inspection keeps for one flow.

use std::sync::Arc;

use super::payload::Watch;
use super::transactions::Pending;
use crate::app::{App, Detection, Dormant, Phase};
use crate::detect::RuleSet;
use crate::detect::compile::{Interest, Need};
use crate::detect::eval::{Memory, Protocols};
use crate::detect::events::Connection;
use crate::detect::rule::{Name, ProtocolSet};
use crate::flow::stream::Reassembler;
use crate::model::{Direction, Tuple};
use crate::wire::tcp::{SYN, Segment};

/// One flow's state. It is as wide as a pointer, and empty until the flow's first packet.
#[derive(Default)]
pub struct Session(pub(super) Option<Box<State>>);

impl Session {
    #[inline]
    pub fn prefetch(&self) {
        self.0.as_deref().into_iter().for_each(crate::model::shared::prefetch);
    }

    pub fn detection(&self) -> Detection {
        self.0.as_ref().map_or(Detection::Pending, |state| state.known.protocols.current)
    }
}

pub(super) struct State {
    pub generation: u32,
    pub interest: Arc<Interest>,
    /// By the flow's direction: address rules have yet to see a packet.
    pub awaits_first: [bool; 2],
    pub established: bool,
    pub balance: super::allowance::Balance,
    /// The flow is TCP, and its handshake was seen or it was picked up.
    pub connected: bool,
    /// It could not pay for streams during its handshake, so the server's answer still says where they start.
    pub was_put_off: bool,
    /// The sequence numbers before the first and after the newest, by the flow's direction. Past 4 GiB, both move.
    sequences: [Option<(u32, u32)>; 2],
    /// What outlives `deep`.
    pub known: Known,
    pub memory: Option<Box<Memory>>,
    pub deep: Option<Box<Deep>>,
    /// Stands in for `deep` while that would hold nothing more.
    pub dormant: Option<Dormant>,
    pub connection: Option<Box<Connection>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Known {
    pub protocols: Protocols,
    pub phase: Phase,
    pub reversed: bool,
}

impl Known {
    #[inline]
    pub fn of(app: &App) -> Self {
        let reversed = app.orient(Direction::ToServer) != Direction::ToServer;
        Self { protocols: Protocols::of(app), phase: app.phase(), reversed }
    }

    #[inline]
    pub fn orient(&self, direction: Direction) -> Direction {
        if self.reversed { direction.reverse() } else { direction }
    }
}

/// The state of a flow whose streams or protocol are needed.
pub(super) struct Deep {
    /// Only TCP has any.
    pub streams: Option<Box<Reassembler>>,
    pub app: App,
    pub progress: Progress,
    /// By the flow's direction: the parser has been told that no more will come.
    pub closed: [bool; 2],
}

/// Rules that have matched in part.
#[derive(Default)]
pub(super) struct Progress {
    /// By true direction.
    pub watches: [Vec<Watch>; 2],
    pub pending: Vec<Pending>,
}

/// The interests of a worker's flows. Few differ, and a copy in each flow would be half of its state.
#[derive(Default)]
pub(super) struct Interests(Vec<Arc<Interest>>);

impl Interests {
    const MOST: usize = 64;

    fn share(&mut self, interest: Interest) -> Arc<Interest> {
        if let Some(known) = self.0.iter().find(|known| ***known == interest) {
            return known.clone();
        }
        self.0.truncate(Self::MOST - 1);
        self.0.push_mut(Arc::new(interest)).clone()
    }
}

/// What the names of an earlier rule set are in this one.
#[derive(Default)]
pub(super) struct Renaming {
    pub generation: u32,
    pub names: Vec<Option<Name>>,
}

impl State {
    pub fn new(rules: &RuleSet, interests: &mut Interests, tuple: &Tuple, direction: Direction) -> Box<Self> {
        let mut awaits_first = [false; 2];
        rules.addresses.find(tuple, |id| {
            let rule = rules.rule(id);
            for (direction, tuple) in [(direction, *tuple), (direction.reverse(), tuple.reverse())] {
                awaits_first[direction.index()] |=
                    rule.transports.has(tuple.protocol) && rule.header.matches(&tuple, tuple.has_ports());
            }
        });
        Box::new(Self {
            generation: rules.generation,
            interest: interests.share(rules.interests.of_flow(tuple)),
            awaits_first,
            established: false,
            balance: Default::default(),
            connected: false,
            was_put_off: false,
            sequences: [None; 2],
            known: Known::default(),
            memory: None,
            deep: None,
            dormant: None,
            connection: None,
        })
    }

    /// Takes over the sizes, bits and counters of the flow's state under other rules.
    #[cold]
    pub fn inherit(&mut self, earlier: Self, renaming: &Renaming) {
        self.sequences = earlier.sequences;
        let rename = |name: Name| *renaming.names.get(name as usize)?;
        let Some(memory) = earlier.memory.filter(|_| earlier.generation == renaming.generation) else {
            return;
        };
        let bits = memory.bits.into_iter().filter_map(rename).collect();
        let counters =
            memory.counters.into_iter().filter_map(|(name, count)| Some((rename(name)?, count))).collect();
        self.memory = Some(Box::new(Memory { bits, counters, ..Memory::default() }));
    }

    #[inline]
    pub fn streams(&mut self) -> Option<&mut Reassembler> {
        self.deep.as_mut()?.streams.as_deref_mut()
    }

    #[inline]
    pub fn count(&mut self, direction: Direction, segment: &Segment) {
        let before_first = segment.seq().wrapping_sub((!segment.has(SYN)).into());
        let (first, newest) = self.sequences[direction.index()].get_or_insert((before_first, segment.end()));
        if crate::wire::tcp::before(*newest, segment.end()) {
            let size = newest.wrapping_sub(*first).saturating_add(segment.end().wrapping_sub(*newest));
            (*first, *newest) = (segment.end().wrapping_sub(size), segment.end());
        }
    }

    /// By the flow's direction.
    #[inline]
    pub fn stream_sizes(&self) -> Option<[u32; 2]> {
        let size = |span: Option<(u32, u32)>| span.map_or(0, |(first, newest)| newest.wrapping_sub(first));
        self.connected.then(|| self.sequences.map(size))
    }

    /// The protocols that the flow has or may yet turn out to have.
    #[inline]
    pub fn possible_protocols(&self) -> ProtocolSet {
        match self.known.protocols.current {
            Detection::Known(protocol) if self.known.phase != Phase::Open || !protocol.get().tcp => {
                ProtocolSet::only(protocol)
            }
            Detection::Failed => ProtocolSet::FAILED,
            _ => ProtocolSet::ANY,
        }
    }

    /// Whether a rule has this need, and the flow can still meet it.
    #[inline]
    pub fn has(&self, need: Need) -> bool {
        self.interest.has(need, self.possible_protocols())
            && match need {
                Need::Packets => true,
                Need::Reassembly => false,
                Need::MarkedPackets => self.memory.as_ref().is_some_and(|memory| !memory.bits.is_empty()),
                Need::Opening => !self.established,
                Need::Payload => self.known.phase != Phase::Encrypted,
                Need::Detection => {
                    self.is_parsing() || self.known.protocols.directions.contains(&Detection::Pending)
                }
                Need::Transactions => self.is_parsing() || self.has_unread_transactions(),
            }
    }

    fn is_parsing(&self) -> bool {
        self.known.phase == Phase::Open && self.deep.as_ref().is_none_or(|deep| deep.closed != [true; 2])
    }

    pub fn has_unread_transactions(&self) -> bool {
        self.deep.as_ref().is_some_and(|deep| {
            let mut transactions = deep.app.transactions();
            transactions
                .any(|transaction| Direction::BOTH.iter().any(|&side| transaction.side(side).is_changed()))
        })
    }

    /// The first thing that keeps the flow in inspection, besides the address rules.
    #[inline]
    pub fn first_need(&self) -> Option<Need> {
        [
            Need::Payload,
            Need::Transactions,
            Need::Packets,
            Need::MarkedPackets,
            Need::Opening,
            Need::Detection,
        ]
        .into_iter()
        .find(|&need| self.has(need))
    }
}
