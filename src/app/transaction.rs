//! What parsers write and rules read.

use std::collections::VecDeque;

use super::{COMPLETE, Field, FieldId, FieldSet, Phase, Progress, ProtocolId};
use crate::model::Direction;

/// The most transactions of a flow that wait for their other half; the oldest is then closed.
const MAX_OPEN: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value<'a> {
    /// Empty for a number.
    pub bytes: &'a [u8],
    pub number: u64,
    /// Where the bytes start that came since the last [`super::App::settle`]. `None` if the value is
    /// as it was then.
    pub fresh: Option<usize>,
    /// Which of the direction's files it belongs to, for a field that is `per_file`.
    pub file: u16,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Arena(u32, u32),
    Body(u16),
    Number(u64),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    field: FieldId,
    file: u16,
    place: Place,
}

#[derive(Debug, Default)]
struct Body {
    bytes: Vec<u8>,
    seen: usize,
    fields: FieldSet,
}

/// One direction of a transaction.
#[derive(Debug, Default)]
pub struct Side {
    progress: Progress,
    changed: bool,
    wanted: FieldSet,
    present: FieldSet,
    fresh: FieldSet,
    entries: Vec<Entry>,
    seen: usize,
    arena: Vec<u8>,
    bodies: Vec<Body>,
    /// The file that new values belong to.
    pub(super) file: u16,
}

impl Side {
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Whether a value or the progress has changed since the last [`super::App::settle`].
    pub fn is_changed(&self) -> bool {
        self.changed
    }

    /// The fields that have a value.
    pub fn present(&self) -> FieldSet {
        self.present
    }

    /// The fields that gained a value or bytes since the last [`super::App::settle`].
    pub fn fresh(&self) -> FieldSet {
        self.fresh
    }

    #[inline]
    pub fn values(&self, field: FieldId) -> impl Iterator<Item = Value<'_>> + Clone {
        let entries = if self.present >> field & 1 == 0 { &[] } else { &self.entries[..] };
        let of_field = entries.iter().enumerate().filter(move |(_, entry)| entry.field == field);
        of_field.map(|(index, entry)| self.value(index, entry))
    }

    /// The bytes of the field's first value.
    pub fn bytes(&self, field: FieldId) -> Option<&[u8]> {
        self.values(field).next().map(|value| value.bytes)
    }

    #[inline]
    fn value(&self, index: usize, entry: &Entry) -> Value<'_> {
        let value = Value { fresh: (index >= self.seen).then_some(0), file: entry.file, ..Value::default() };
        match entry.place {
            Place::Arena(start, end) => Value { bytes: &self.arena[start as usize..end as usize], ..value },
            Place::Number(number) => Value { number, ..value },
            Place::Body(body) => {
                let Body { bytes, seen, .. } = &self.bodies[usize::from(body)];
                Value { bytes, fresh: value.fresh.or((*seen < bytes.len()).then_some(*seen)), ..value }
            }
        }
    }

    #[inline]
    pub(super) fn wants(&self, field: FieldId) -> bool {
        self.wanted >> field & 1 != 0
    }

    pub(super) fn wants_any(&self, fields: &[FieldId]) -> bool {
        fields.iter().any(|&field| self.wants(field))
    }

    #[inline]
    fn add(&mut self, field: FieldId, place: Place) {
        self.entries.push(Entry { field, file: self.file, place });
        self.present |= 1 << field;
        self.fresh |= 1 << field;
        self.changed = true;
    }

    /// Adds a value if a rule reads the field.
    #[inline]
    pub(super) fn put(&mut self, field: FieldId, bytes: &[u8]) {
        self.build(field, |out| out.extend_from_slice(bytes));
    }

    /// If a rule reads the field, adds the value that `write` appends to its argument.
    #[inline]
    pub(super) fn build(&mut self, field: FieldId, write: impl FnOnce(&mut Vec<u8>)) {
        if self.wants(field) {
            self.keep(field, write);
        }
    }

    /// Like `build`, for what the log needs whether or not a rule reads it.
    #[inline]
    pub(super) fn keep(&mut self, field: FieldId, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.arena.len() as u32;
        write(&mut self.arena);
        self.add(field, Place::Arena(start, self.arena.len() as u32));
    }

    #[inline]
    pub(super) fn put_number(&mut self, field: FieldId, number: u64) {
        if self.wants(field) {
            self.add(field, Place::Number(number));
        }
    }

    /// Starts a growing value that these fields share.
    pub(super) fn open_body(&mut self, fields: &[FieldId]) -> u16 {
        let body = self.bodies.len() as u16;
        let mut shared = 0;
        for &field in fields {
            if self.wants(field) {
                self.add(field, Place::Body(body));
                shared |= 1 << field;
            }
        }
        self.bodies.push(Body { fields: shared, ..Body::default() });
        body
    }

    pub(super) fn body(&self, body: u16) -> &[u8] {
        &self.bodies[usize::from(body)].bytes
    }

    /// The bytes of a growing value, to append to.
    pub(super) fn grow(&mut self, body: u16) -> &mut Vec<u8> {
        let body = &mut self.bodies[usize::from(body)];
        self.fresh |= body.fields;
        self.changed = true;
        &mut body.bytes
    }

    pub(super) fn reach(&mut self, progress: Progress) {
        self.changed |= progress > self.progress;
        self.progress = self.progress.max(progress);
    }

    fn settle(&mut self) {
        if self.changed {
            (self.changed, self.fresh, self.seen) = (false, 0, self.entries.len());
            self.bodies.iter_mut().for_each(|body| body.seen = body.bytes.len());
        }
    }

    fn held(&self) -> usize {
        let bodies: usize = self.bodies.iter().map(|body| body.bytes.capacity()).sum();
        self.arena.capacity() + self.entries.capacity() * size_of::<Entry>() + bodies
    }
}

/// A request and its response, or whatever else the protocol's rules match as one.
#[derive(Debug, Default)]
pub struct Transaction {
    /// Counts from zero in each flow, and goes on counting if the flow changes protocol.
    pub id: u64,
    pub protocol: ProtocolId,
    /// Set where the transaction is a single message, whose other side is empty and complete.
    pub only: Option<Direction>,
    sides: [Side; 2],
}

impl Transaction {
    #[inline]
    pub fn side(&self, direction: Direction) -> &Side {
        &self.sides[direction.index()]
    }

    #[inline]
    pub(super) fn side_mut(&mut self, direction: Direction) -> &mut Side {
        &mut self.sides[direction.index()]
    }

    /// Whether the field's values, or its absence, are final.
    pub fn is_settled(&self, field: &Field, direction: Direction) -> bool {
        field.settled[direction.index()].is_none_or(|settled| self.side(direction).progress >= settled)
    }

    pub fn is_complete(&self) -> bool {
        self.sides.iter().all(|side| side.progress == COMPLETE)
    }

    /// Its EVE fields, such as `tx_id` and `http`, for an alert on a packet in this direction.
    pub fn describe(&self, direction: Direction, details: &mut serde_json::Map<String, serde_json::Value>) {
        details.insert("tx_id".into(), self.id.into());
        if let Some(parsing) = &self.protocol.get().parsing {
            (parsing.describe)(self, direction, details);
        }
    }

    fn complete(&mut self) {
        self.sides.iter_mut().for_each(|side| side.reach(COMPLETE));
    }
}

/// A flow's live transactions, and what else its parser has to say.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub transactions: VecDeque<Transaction>,
    pub protocol: ProtocolId,
    pub wanted: [FieldSet; 2],
    pub phase: Phase,
    /// The rest of the flow is another protocol, to be detected afresh.
    pub handed_over: bool,
    pub limits_hit: u32,
    next_id: u64,
}

impl Ledger {
    pub fn open(&mut self) -> &mut Transaction {
        if let Some(oldest) = self.transactions.len().checked_sub(MAX_OPEN)
            && !self.transactions[oldest].is_complete()
        {
            self.transactions[oldest].complete();
            self.limits_hit += 1;
        }
        let sides = self.wanted.map(|wanted| Side { wanted, ..Side::default() });
        if self.transactions.capacity() == 0 {
            self.transactions.reserve_exact(1);
        }
        self.transactions.push_back(Transaction {
            id: self.next_id,
            protocol: self.protocol,
            only: None,
            sides,
        });
        self.next_id += 1;
        self.transactions.back_mut().expect("one was just added")
    }

    /// Opens a transaction that is one whole message.
    pub fn message(&mut self, direction: Direction) -> &mut Side {
        let transaction = self.open();
        transaction.only = Some(direction);
        transaction.side_mut(direction.reverse()).progress = COMPLETE;
        transaction.side_mut(direction).reach(COMPLETE);
        transaction.side_mut(direction)
    }

    pub fn get(&mut self, id: u64) -> Option<&mut Transaction> {
        let index = self.transactions.binary_search_by_key(&id, |transaction| transaction.id).ok()?;
        self.transactions.get_mut(index)
    }

    pub fn complete_all(&mut self) {
        self.transactions.iter_mut().for_each(Transaction::complete);
    }

    pub fn settle(&mut self, direction: Direction) {
        self.transactions.retain_mut(|transaction| {
            transaction.side_mut(direction).settle();
            !transaction.is_complete() || transaction.side(direction.reverse()).changed
        });
    }

    pub fn held(&self) -> usize {
        let sides = self.transactions.iter().flat_map(|transaction| &transaction.sides);
        sides.map(Side::held).sum::<usize>() + self.transactions.capacity() * size_of::<Transaction>()
    }
}
