//! How a protocol describes itself to the rule engine.

use serde_json::{Map, Value as Json};

use super::{Ledger, Transaction, Value};
use crate::model::{Direction, Timestamp};

/// An index into [`Protocol::fields`].
pub type FieldId = u8;
/// One bit for each [`FieldId`].
pub type FieldSet = u64;
/// How far one direction of a transaction has come. Each protocol numbers its own steps.
pub type Progress = u8;
/// The progress of a direction that will not change any more.
pub const COMPLETE: Progress = Progress::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// At most one value.
    Buffer,
    /// Any number of values; a rule needs one that matches.
    Multi,
    /// One value that grows, always shown from its first byte.
    Body,
    /// Any number of integers, which rules may also give by these names, in any letter case.
    Number(&'static [(&'static str, u64)]),
    /// Any number of protocol units as they were on the wire, for `frame:NAME`. The last may be growing.
    Frame,
    /// No keyword names it directly; a [`Predicate`] or the log reads it.
    Hidden,
}

/// Something in a transaction that rules can read.
#[derive(Debug)]
pub struct Field {
    /// The keyword, then its other spellings. Several protocols may have the same.
    pub names: &'static [&'static str],
    /// The older keyword that follows a `content`.
    pub modifier: Option<&'static str>,
    pub kind: Kind,
    /// By direction: the progress from which it is final, or known to be absent. `None` where the
    /// direction never has it. Values may appear earlier.
    pub settled: [Option<Progress>; 2],
    /// Its values belong to files; see [`Value::file`].
    pub per_file: bool,
}

impl Field {
    pub(super) const fn new(kind: Kind, names: &'static [&'static str]) -> Self {
        Self { names, modifier: None, kind, settled: [None; 2], per_file: false }
    }

    pub(super) const fn request(self, settled: Progress) -> Self {
        Self { settled: [Some(settled), self.settled[1]], ..self }
    }

    pub(super) const fn response(self, settled: Progress) -> Self {
        Self { settled: [self.settled[0], Some(settled)], ..self }
    }

    pub(super) const fn both(self, settled: Progress) -> Self {
        self.request(settled).response(settled)
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn exists(&self, direction: Direction) -> bool {
        self.settled[direction.index()].is_some()
    }
}

/// A compiled [`Predicate`], given a value and the packet's time. One passing value is enough.
pub type Test = Box<dyn Fn(&Value, Timestamp) -> bool + Send + Sync>;

/// A keyword with a syntax of its own, such as `tls.version:1.2` or `fileext:!"pdf"`.
#[derive(Debug)]
pub struct Predicate {
    pub names: &'static [&'static str],
    pub field: FieldId,
    /// Takes the text after the colon as written, with any `!` and quotes; empty if there is none.
    pub compile: fn(&str) -> Result<Test, String>,
}

/// The first bytes of one direction.
pub(super) struct Opening<'a> {
    pub bytes: &'a [u8],
    pub direction: Direction,
    pub tcp: bool,
    pub server_port: u16,
    pub client_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guess {
    No,
    NeedMore,
    Yes,
    /// It is this protocol, but what the flow calls its client is the server.
    Reversed,
}

pub(super) trait Parser: Send {
    /// Takes stream bytes, or one datagram. Returns how many it used, which is fewer than all only
    /// when it has handed the flow over.
    fn feed(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> usize;

    fn gap(&mut self, direction: Direction, len: u64, ledger: &mut Ledger);

    /// The sender will send no more.
    fn close(&mut self, _direction: Direction, _ledger: &mut Ledger) {}

    /// Bytes of memory held.
    fn held(&self) -> usize;
}

pub(super) struct Parsing {
    /// Told whether the flow is TCP.
    pub start: fn(bool) -> Box<dyn Parser>,
    /// It runs even if no rule reads it, since it finds where encryption or another protocol begins.
    pub steers: bool,
    /// Adds a transaction's EVE fields.
    pub describe: fn(&Transaction, Direction, &mut Map<String, Json>),
}

pub struct Protocol {
    /// The name in rules and logs, then other spellings in rules.
    pub names: &'static [&'static str],
    pub tcp: bool,
    pub udp: bool,
    pub fields: &'static [Field],
    pub predicates: &'static [Predicate],
    pub(super) probe: fn(&Opening) -> Guess,
    pub(super) parsing: Option<Parsing>,
}

impl Protocol {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// Whether it has transactions, rather than only being recognised.
    pub fn is_parsed(&self) -> bool {
        self.parsing.is_some()
    }

    /// The field with this keyword or other spelling.
    pub fn field(&self, name: &str) -> Option<FieldId> {
        self.fields.iter().position(|field| field.names.contains(&name)).map(|id| id as FieldId)
    }
}

/// Declares a protocol's `FIELDS`, and a [`FieldId`] constant for each.
macro_rules! fields {
    ($($id:ident = $field:expr;)*) => {
        pub(super) static FIELDS: &[$crate::app::Field] = &[$($field),*];
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Order { $($id),* }
        $(pub(super) const $id: $crate::app::FieldId = Order::$id as $crate::app::FieldId;)*
    };
}
pub(super) use fields;
