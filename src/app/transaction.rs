//! What rules match as one.

use super::{COMPLETE, Field, Kind, ProtocolId, Record, Side, file};
use crate::model::Direction;
use crate::model::json::Members;

/// A request and its response, or whatever else the protocol's rules match as one.
#[derive(Debug, Default)]
pub struct Transaction {
    /// Rises in each flow, and goes on rising if the flow changes protocol.
    pub id: u64,
    /// Like `id`, but frames do not count.
    pub logged_id: u64,
    pub protocol: ProtocolId,
    /// Set where the transaction is a single message, whose other side is empty and complete.
    pub only: Option<Direction>,
    /// It holds one frame and nothing else, and only rules on frames read it.
    pub is_frame: bool,
    pub(super) sides: [Side; 2],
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
        let reached = |settled| self.side(direction).progress() >= settled;
        self.is_frame == (field.kind == Kind::Frame) && field.settled[direction.index()].is_none_or(reached)
    }

    /// The bytes of its values, bodies aside.
    pub fn extent(&self) -> usize {
        self.sides.iter().map(Side::extent).sum()
    }

    pub fn is_complete(&self) -> bool {
        self.sides.iter().all(|side| side.progress() == COMPLETE)
    }

    /// Whether nothing of it will be left to read once this direction has been.
    pub fn is_spent_after(&self, direction: Direction) -> bool {
        self.is_complete() && !self.side(direction.reverse()).is_changed()
    }

    fn record(&self, is_logged: bool) -> Record {
        let mut record = Record { is_logged, ..Record::default() };
        let parsing = self.protocol.get().parsing.iter().filter(|_| !self.is_frame);
        parsing.for_each(|parsing| (parsing.describe)(self, &mut record));
        record
    }

    /// For the protocol's own EVE records.
    pub fn description(&self) -> Record {
        self.record(true)
    }

    /// Its EVE fields, such as `tx_id` and `http`, for an alert on a packet in this direction.
    pub fn describe(&self, direction: Direction) -> Members {
        let (protocol, mut fields) = (self.protocol.get(), Members::default());
        if self.is_frame {
            return fields;
        }
        let Record { own, companions, .. } = self.record(false);
        fields.put("tx_id", self.logged_id);
        fields.put_named(&protocol.object_name(), own);
        fields.append(&companions);
        if protocol.fields.iter().any(|field| field.per_file) {
            fields.put("files", file::describe(self.side(direction)));
        }
        fields
    }

    /// The side of a single message, or else the request.
    pub(super) fn message(&self) -> &Side {
        self.side(self.only.unwrap_or(Direction::ToServer))
    }

    pub(super) fn complete(&mut self) {
        self.sides.iter_mut().for_each(|side| side.reach(COMPLETE));
    }
}
