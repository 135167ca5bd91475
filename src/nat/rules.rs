//! Which translation applies to a connection.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ahash::HashMap;

use super::{End, Plan};
use crate::classify::{Classifier, Crossing, Interface, Selector, Spans, address_number, number_address};
use crate::config::Action;
use crate::model::Tuple;

pub struct Rules {
    /// The static maps come first in this list, and last in `destinations`.
    pub(super) sources: Vec<SourceRule>,
    pub(super) source_index: Classifier,
    pub(super) destinations: Vec<DestinationRule>,
    pub(super) destination_index: Classifier,
    /// For each server, the ranges of its ports that forwards name, with the outside port of the first.
    pub(super) served: HashMap<u128, Vec<(RangeInclusive<u16>, u16)>>,
    pub(super) pooled: Spans,
    /// The outside addresses of static maps.
    pub(super) fixed: Spans,
    pub(super) clamps: Vec<(Arc<Selector>, Option<u16>)>,
}

pub(super) struct SourceRule {
    pub out: Arc<Selector>,
    pub target: Target,
    /// It may translate IPv6 sources other than unique local ones.
    pub takes_global: bool,
    pub line: Option<usize>,
}

impl SourceRule {
    pub fn plan(&self) -> Option<&Arc<Plan>> {
        if let Target::Shared(plan) = &self.target { Some(plan) } else { None }
    }
}

pub(super) enum Target {
    Exempt,
    Shifted(Shift),
    Shared(Arc<Plan>),
}

/// Moves one range of numbers onto another.
#[derive(Clone, Copy)]
pub(super) struct Shift {
    pub from: u128,
    pub to: u128,
}

impl Shift {
    fn of(self, number: u128) -> u128 {
        number - self.from + self.to
    }
}

pub(super) enum Change {
    Keep,
    Set(u128),
    Shift(Shift),
}

impl Change {
    pub fn of(&self, number: u128) -> u128 {
        match self {
            Self::Keep => number,
            Self::Set(new) => *new,
            Self::Shift(shift) => shift.of(number),
        }
    }
}

pub(super) struct DestinationRule {
    pub outside: Arc<Selector>,
    /// It names no destination, and so means the host's own addresses.
    pub for_host: bool,
    /// It names none or every destination, and must not catch inside clients on their way to the internet.
    pub turns_for_host: bool,
    pub hairpin: bool,
    pub address: Change,
    pub port: Change,
    pub action: Option<Action>,
    pub line: Option<usize>,
}

impl DestinationRule {
    /// In what its conditions do not say.
    pub fn is_as_wide_as(&self, other: &Self) -> bool {
        self.outside.covers(&other.outside)
            && self.for_host <= other.for_host
            && (!other.hairpin || self.hairpin && self.turns_for_host <= other.turns_for_host)
    }
}

/// What becomes of a connection's source.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Kept,
    /// This address, with the port unchanged.
    Fixed(u128),
    Shared(&'a Arc<Plan>),
}

/// Where a connection is sent instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forward {
    pub address: IpAddr,
    pub port: u16,
    pub action: Option<Action>,
    pub line: Option<usize>,
}

impl Rules {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty() && self.destinations.is_empty()
    }

    #[inline]
    pub fn translates_sources(&self) -> bool {
        !self.sources.is_empty()
    }

    /// Whether any source may be translated on its way out of this interface, and whether a global IPv6 one may.
    pub fn hides_behind(&self, out: Interface) -> (bool, bool) {
        let mut rules = self.sources.iter().filter(|rule| rule.out.contains(out.number())).peekable();
        (rules.peek().is_some(), rules.any(|rule| rule.takes_global))
    }

    /// With the line of the rule that says so. An exemption holds for static maps too.
    #[inline(always)]
    pub fn source(&self, crossing: &Crossing) -> (Source<'_>, Option<usize>) {
        let mut fixed = None;
        for rule in self.source_index.all(&crossing.point()).map(|number| &self.sources[number]) {
            match &rule.target {
                Target::Exempt => return (Source::Kept, rule.line),
                Target::Shared(plan) => return fixed.unwrap_or((Source::Shared(plan), rule.line)),
                Target::Shifted(shift) => {
                    let outside = shift.of(crossing.tuple.src.number(crossing.tuple.ipv6));
                    fixed.get_or_insert((Source::Fixed(outside), rule.line));
                }
            }
        }
        fixed.unwrap_or((Source::Kept, None))
    }

    /// False if [`Self::destination`] would find nothing.
    #[inline(always)]
    pub fn may_forward(&self, crossing: &Crossing) -> bool {
        !self.destinations.is_empty() && self.destination_index.first(&crossing.point(), 0).is_some()
    }

    /// `holder` names the interface that has the connection's destination as its own address, if one does.
    pub fn destination(
        &self,
        crossing: &Crossing,
        holder: impl Fn() -> Option<Interface>,
    ) -> Option<Forward> {
        let point = crossing.point();
        let matching = || self.destination_index.all(&point).map(|number| &self.destinations[number]);
        let from_outside = |rule: &&DestinationRule| {
            rule.outside.contains(crossing.from.number()) && (!rule.for_host || holder().is_some())
        };
        let turning = |rule: &&DestinationRule| {
            rule.hairpin
                && (!rule.turns_for_host
                    || holder().is_some_and(|holder| rule.outside.contains(holder.number())))
        };
        let rule = matching().find(from_outside).or_else(|| matching().find(turning))?;
        let Tuple { dst_port, .. } = crossing.tuple;
        Some(Forward {
            address: number_address(rule.address.of(address_number(crossing.tuple.dst_ip()))),
            port: rule.port.of(dst_port.into()) as u16,
            action: rule.action,
            line: rule.line,
        })
    }

    #[inline(always)]
    pub fn is_server(&self, address: u128) -> bool {
        !self.served.is_empty() && self.served.contains_key(&address)
    }

    /// The outside ports that some forward sends to this inside end.
    pub fn outside_ports(&self, (address, port): End) -> impl Iterator<Item = u16> {
        let ranges = self.served.get(&address).into_iter().flatten();
        ranges
            .filter(move |(inside, _)| inside.contains(&port))
            .map(move |(inside, first)| first + (port - inside.start()))
    }

    /// The outside interfaces of each rule, and its line.
    pub fn outsides(&self) -> impl Iterator<Item = (&Selector, Option<usize>)> {
        let sources = self.sources.iter().map(|rule| (&*rule.out, rule.line));
        sources.chain(self.destinations.iter().map(|rule| (&*rule.outside, rule.line)))
    }

    pub fn plans(&self) -> impl Iterator<Item = &Arc<Plan>> {
        self.sources.iter().filter_map(SourceRule::plan)
    }

    #[inline(always)]
    pub fn is_pooled(&self, address: u128) -> bool {
        self.pooled.contains(address)
    }

    pub fn is_static(&self, outside: u128) -> bool {
        self.fixed.contains(outside)
    }

    #[inline]
    pub fn clamps_segments(&self) -> bool {
        !self.clamps.is_empty()
    }

    /// The largest segment size for this interface, or `Some(None)` if its MTU sets it.
    pub fn clamp(&self, interface: Interface) -> Option<Option<u16>> {
        self.clamps.iter().find(|(selector, _)| selector.contains(interface.number())).map(|(_, mss)| *mss)
    }
}
