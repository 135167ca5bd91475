//! Orders the rules and builds the indexes that find the few worth trying.

mod addresses;
mod interest;
mod order;
mod packets;
mod scanner;
mod succession;
mod transactions;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use addresses::AddressIndex;
use interest::InterestIndex;
pub use interest::{Interest, Need};
use packets::PacketIndex;
pub use scanner::{Candidates, Scanner};
pub use succession::Upheld;
use transactions::TransactionIndex;
pub use transactions::View;

use super::events::{DETECTION, Events, STREAM};
use super::rule::{Condition, Effect, Kind, Rule};
use super::shared::{Dataset, Shared};
use crate::app::{Needs, ProtocolId};
use crate::config::Stream;
use crate::flow::stream::Limits;
use crate::model::shared::prefetch;
use crate::model::{Direction, protocol};

/// A rule's place in the order of evaluation.
pub type RuleId = u32;

/// Rules are indexed apart for TCP, for UDP, and for all other IP protocols.
const CLASSES: usize = 3;

#[inline]
fn class_of(transport: u8) -> usize {
    match transport {
        protocol::TCP => 0,
        protocol::UDP => 1,
        _ => 2,
    }
}

fn is_in_class(rule: &Rule, class: usize) -> bool {
    let [tcp, udp] = [protocol::TCP, protocol::UDP].map(|number| rule.transports.has(number));
    [tcp, udp, rule.transports.len() > u32::from(tcp) + u32::from(udp)][class]
}

/// What loading found besides the rules.
#[derive(Default)]
pub struct Extras {
    /// Of flowbits, xbits and variables.
    pub names: Vec<Box<str>>,
    pub datasets: Vec<Arc<Dataset>>,
    pub skipped: usize,
    /// The most alerts that one packet logs. Further matches still act.
    pub max_alerts: usize,
    pub fingerprint: u64,
    /// The protocols whose every transaction goes into EVE.
    pub logged: super::rule::ProtocolSet,
    /// Whether the outputs are on that `tag`, and that `filestore` and `tls.store`, write to.
    pub logs_tagged: bool,
    pub stores: bool,
    pub work: crate::config::Work,
    pub bypasses_only_by_rule: bool,
}

/// Loaded rules, shared by all workers.
pub struct RuleSet {
    pub(super) rules: Vec<Rule>,
    pub(super) addresses: AddressIndex,
    pub(super) interests: InterestIndex,
    /// By class and direction.
    packets: [[PacketIndex; 2]; CLASSES],
    /// By protocol and direction.
    transactions: Vec<[TransactionIndex; 2]>,
    pub(super) needs: Needs,
    /// Whether a rule asks for events of headers, and of connections.
    pub(super) surveys_headers: bool,
    pub(super) watches_connections: bool,
    /// A rule can tag a host, so any flow may have packets to log.
    pub(super) tags_hosts: bool,
    pub(super) stream: Stream,
    pub(super) limits: Limits,
    pub(super) shared: Shared,
    pub(super) costs: super::shared::Costs,
    pub(super) extras: Extras,
    /// Tells this set's sessions from those of the sets before it.
    pub(super) generation: u32,
}

impl RuleSet {
    pub(super) fn new(mut rules: Vec<Rule>, stream: &Stream, extras: Extras) -> Self {
        static GENERATIONS: AtomicU32 = AtomicU32::new(0);
        order::sort(&mut rules);
        rules.shrink_to_fit();
        let numbered = || (0..).zip(&rules);
        let packets = |class, direction| {
            let wanted = |(_, rule): &(_, &Rule)| is_in_class(rule, class) && rule.runs(direction);
            PacketIndex::new(numbered().filter(wanted))
        };
        let mut needs = Needs::default();
        extras.logged.iter().for_each(|protocol| needs.parse(protocol));
        let asks_for = |layers: fn(&str) -> bool| {
            let wanted = Events::of_layers(layers);
            let mut conditions = rules.iter().flat_map(|rule| &rule.conditions);
            conditions.any(|condition| matches!(condition, Condition::Event(event) if event.meets(&wanted)))
        };
        needs.detection_events = asks_for(|layer| layer == DETECTION);
        let effects = || rules.iter().flat_map(|rule| &rule.effects);
        for rule in rules.iter().filter(|_| extras.stores) {
            for store in rule.effects.iter().filter_map(Effect::store) {
                rule.protocols.iter().for_each(|protocol| needs.keep_for_store(protocol, store.kind));
            }
        }
        let transactions = ProtocolId::all().map(|protocol| {
            let rules = || numbered().filter(|(_, rule)| rule.kind == Kind::Transaction);
            Direction::BOTH.map(|direction| TransactionIndex::new(rules(), protocol, direction, &mut needs))
        });
        let transactions = transactions.collect();
        Self {
            addresses: AddressIndex::new(numbered().filter(|(_, rule)| rule.kind == Kind::Addresses)),
            interests: InterestIndex::new(&rules, extras.logged),
            packets: std::array::from_fn(|class| Direction::BOTH.map(|direction| packets(class, direction))),
            transactions,
            needs,
            surveys_headers: asks_for(|layer| layer != STREAM && layer != DETECTION),
            watches_connections: asks_for(|layer| layer == STREAM),
            tags_hosts: extras.logs_tagged
                && effects().any(|effect| matches!(effect, Effect::Tag(Some(_), _))),
            stream: stream.clone(),
            limits: Limits::new(&stream.reassembly),
            shared: Shared::default(),
            costs: super::shared::Costs::new(rules.len()),
            extras,
            generation: GENERATIONS.fetch_add(1, Relaxed),
            rules,
        }
    }

    #[inline]
    pub(super) fn rule(&self, id: RuleId) -> &Rule {
        &self.rules[id as usize]
    }

    /// Each step needs the one before, so all the rules take it together.
    #[inline(never)]
    pub(super) fn prefetch(&self, ids: &[RuleId]) {
        let rules = || ids.iter().map(|&id| self.rule(id));
        rules().for_each(prefetch);
        let firsts = || rules().filter_map(|rule| rule.inspections.first());
        firsts().for_each(prefetch);
        firsts().filter_map(|inspection| inspection.checks().first()).for_each(prefetch);
    }

    #[inline]
    pub(super) fn for_packets(&self, transport: u8, direction: Direction) -> &PacketIndex {
        &self.packets[class_of(transport)][direction.index()]
    }

    #[inline]
    pub(super) fn for_transactions(&self, protocol: ProtocolId, direction: Direction) -> &TransactionIndex {
        &self.transactions[protocol.index()][direction.index()]
    }

    pub fn len(&self) -> usize {
        self.rules.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// How many rules could not be honoured.
    pub fn skipped(&self) -> usize {
        self.extras.skipped
    }

    /// Equal for sets loaded from the same rules, lists, variables and settings, in any process.
    pub fn fingerprint(&self) -> u64 {
        self.extras.fingerprint
    }

    /// How often each of the limits on inspection was reached.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        self.shared.overruns().collect()
    }

    /// The bytes that all streams and parsers hold.
    pub fn stream_memory(&self) -> usize {
        self.limits.budget.used()
    }

    /// An estimate of the time that each rule has taken after the prefilter, the costliest first.
    pub fn costliest(&self, most: usize) -> Vec<(&crate::model::Signature, std::time::Duration)> {
        let all = self.rules.iter().map(|rule| &*rule.signature).zip(self.costs.estimates());
        let mut costly: Vec<_> = all.filter(|(_, cost)| !cost.is_zero()).collect();
        costly.sort_unstable_by_key(|&(_, cost)| std::cmp::Reverse(cost));
        costly.truncate(most);
        costly
    }
}
