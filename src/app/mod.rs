//! Protocol detection, and one streaming parser per application protocol.
//!
//! A flow has one [`App`]. For each packet the engine calls [`App::feed`], reads the
//! [`App::transactions`] whose [`Side`] has changed, and calls [`App::settle`]. What it can read there
//! is listed in each protocol's [`Protocol`] table, and only what [`Needs`] asks for is built.

mod driver;
mod table;
mod transaction;

pub use driver::{App, Detection, Phase};
pub use table::{COMPLETE, Field, FieldId, FieldSet, Kind, Predicate, Progress, Protocol, Test};
use table::{Guess, Opening, Parser, Parsing, fields};
use transaction::Ledger;
pub use transaction::{Side, Transaction, Value};

use crate::model::Direction;

/// Every protocol, in the order in which detection tries them.
pub static PROTOCOLS: &[&Protocol] = &[];

/// An index into [`PROTOCOLS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProtocolId(u8);

impl ProtocolId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..PROTOCOLS.len() as u8).map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|id| id.get().names.iter().any(|known| known.eq_ignore_ascii_case(name)))
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    #[inline]
    pub fn get(self) -> &'static Protocol {
        PROTOCOLS[self.index()]
    }
}

/// What the loaded rules read.
#[derive(Clone, Debug)]
pub struct Needs(Vec<Option<[FieldSet; 2]>>);

impl Default for Needs {
    fn default() -> Self {
        Self(vec![None; PROTOCOLS.len()])
    }
}

impl Needs {
    /// Asks for a protocol's transactions, which is enough for their EVE fields.
    pub fn parse(&mut self, protocol: ProtocolId) {
        self.0[protocol.index()].get_or_insert_default();
    }

    pub fn read(&mut self, protocol: ProtocolId, field: FieldId, direction: Direction) {
        self.0[protocol.index()].get_or_insert_default()[direction.index()] |= 1 << field;
    }
}
