//! What a rule asks of one buffer or field.

use std::fmt;
use std::sync::Arc;

use super::{Among, AppKeyword, Check, Number, Transform, UNBOUNDED};
use crate::app::Test;
use crate::model::Direction;

/// How many buffers and fields one rule may read.
pub const MAX_INSPECTIONS: usize = 32;

#[derive(Debug)]
pub struct Inspection {
    pub source: Source,
    pub transforms: Arc<[Transform]>,
    pub demand: Demand,
    pub absent: Absent,
    /// In a transactional rule, the side that it reads.
    pub side: Option<Direction>,
}

impl Inspection {
    /// Empty unless the demand is for checks.
    pub fn checks(&self) -> &[Check] {
        if let Demand::Checks(checks) = &self.demand { checks } else { &[] }
    }

    /// How long a value can be that passes, or that gets as far as a check that may store it.
    pub fn lengths(&self) -> (u64, u64) {
        let bounds = self.checks().iter().take_while(|check| !check.may_store()).map(|check| match check {
            Check::Size(size) => size.bounds(),
            Check::Content(content) if !content.negated => (content.needle.bytes().len() as u64, u64::MAX),
            _ => UNBOUNDED,
        });
        bounds.fold(UNBOUNDED, |all, next| (all.0.max(next.0), all.1.min(next.1)))
    }

    pub fn keyword(&self) -> Option<&'static AppKeyword> {
        if let Source::Field(keyword) = self.source { Some(keyword) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Payload,
    Packet(PacketPart),
    Field(&'static AppKeyword),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketPart {
    Ethernet,
    Ipv4,
    Ipv6,
    Tcp,
    Udp,
    Icmpv4,
    Icmpv6,
    SourceAddress,
    DestinationAddress,
}

pub enum Demand {
    Checks(Vec<Check>),
    Number(Number, Among),
    Predicate(Test),
}

impl fmt::Debug for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Checks(checks) => checks.fmt(f),
            Self::Number(number, among) => (number, among).fmt(f),
            Self::Predicate(_) => f.write_str("Predicate"),
        }
    }
}

/// What it means if the field never gets a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    Fails,
    Passes,
    Required,
}
