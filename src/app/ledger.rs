//! A flow's live transactions, and what else its parser has to say.

use std::collections::VecDeque;
use std::mem;

use super::{COMPLETE, Direction, FieldId, FieldSet, Phase, Protocol, ProtocolId, Side, Transaction};
use crate::flow::effort;
use crate::model::Address;

/// The most transactions of a flow that wait for their other half; the oldest is then closed.
pub(super) const MAX_OPEN: usize = 512;
/// The most bytes of a frame that rules see.
const MAX_FRAME: usize = 1 << 20;
const TRANSACTION_EFFORT: usize = 200;

/// What follows a protocol that has ended in mid-flow.
#[derive(Clone, Copy)]
pub(super) enum Handover {
    Tls,
    /// Anything, on its way to this port.
    Tunnel(Option<u16>),
    To(&'static Protocol),
}

/// A frame whose end has not arrived.
#[derive(Clone, Copy, Debug)]
pub(super) struct OpenFrame {
    id: u64,
    direction: Direction,
    body: Option<u16>,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub transactions: VecDeque<Transaction>,
    pub protocol: ProtocolId,
    pub wanted: [FieldSet; 2],
    /// The same two for the protocol that this one carries, if anything reads that.
    pub carried: Option<(ProtocolId, [FieldSet; 2])>,
    pub server_port: u16,
    /// The client's, then the server's.
    pub addresses: [Address; 2],
    pub phase: Phase,
    pub handover: Option<Handover>,
    /// An event that the protocol before a handover leaves for the next to raise.
    pub bequeathed: Option<&'static str>,
    pub limits_hit: u32,
    pub is_blinded: bool,
    /// By direction: its stream has reached the depth, so nothing more of it will be read.
    pub is_unread: [bool; 2],
    pub next_id: u64,
    pub frames: u64,
    /// Takes what is written to a transaction that is gone.
    nowhere: Option<Box<Side>>,
}

impl Ledger {
    /// Whether the parser should go on.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.phase == Phase::Open && self.handover.is_none() && !effort::is_exhausted()
    }

    #[inline]
    pub fn wants(&self, direction: Direction, fields: &[FieldId]) -> bool {
        fields.iter().any(|field| self.wanted[direction.index()] >> field & 1 != 0)
    }

    pub fn open(&mut self) -> &mut Transaction {
        self.open_with(None)
    }

    fn open_with(&mut self, only: Option<Direction>) -> &mut Transaction {
        effort::spend(TRANSACTION_EFFORT);
        if self.transactions.len() >= MAX_OPEN {
            self.close_oldest();
        }
        if self.transactions.capacity() == 0 {
            self.transactions.reserve_exact(1);
        }
        let id = self.next_id;
        self.next_id += 1;
        let transaction = self.transactions.push_back_mut(Transaction {
            id,
            logged_id: id - self.frames,
            protocol: self.protocol,
            only,
            ..Transaction::default()
        });
        for direction in Direction::BOTH {
            let is_there = only.map_or(!self.is_unread[direction.index()], |only| only == direction);
            transaction.side_mut(direction).begin(is_there.then_some(self.wanted[direction.index()]));
        }
        transaction
    }

    /// A burst of finished messages is freed when it has been read, and closes nothing.
    #[cold]
    fn close_oldest(&mut self) {
        let oldest = self.transactions.len() - MAX_OPEN;
        if !self.transactions[oldest].is_complete() && !self.transactions[oldest + MAX_OPEN / 2].is_complete()
        {
            self.transactions[oldest].complete();
            // A side that has been silent may stay so, and only its next packet would settle it.
            let silent = self.transactions[oldest].sides.iter_mut().filter(|side| side.present() == 0);
            silent.for_each(Side::settle);
            self.limits_hit += 1;
        }
    }

    /// Opens a transaction that has one direction only.
    pub fn open_one_way(&mut self, direction: Direction) -> &mut Transaction {
        self.open_with(Some(direction))
    }

    /// Opens a transaction that is one whole message.
    pub fn message(&mut self, direction: Direction) -> &mut Side {
        let side = self.open_one_way(direction).side_mut(direction);
        side.reach(COMPLETE);
        side
    }

    /// Has `parse` write transactions of the carried protocol.
    pub fn as_carried(&mut self, parse: impl FnOnce(&mut Self)) {
        if let Some(carried) = self.carried {
            let own = (self.protocol, self.wanted);
            (self.protocol, self.wanted) = carried;
            parse(self);
            (self.protocol, self.wanted) = own;
        }
    }

    /// Reports an event that belongs to no transaction.
    pub fn raise(&mut self, direction: Direction, event: &str) {
        if self.wants(direction, &[super::EVENT]) {
            self.message(direction).raise(event);
        }
    }

    #[inline]
    fn position(&self, id: u64) -> Option<usize> {
        match self.transactions.back() {
            Some(last) if last.id == id => Some(self.transactions.len() - 1),
            _ => self.transactions.binary_search_by_key(&id, |transaction| transaction.id).ok(),
        }
    }

    pub fn get(&mut self, id: u64) -> Option<&mut Transaction> {
        self.position(id).map(|index| &mut self.transactions[index])
    }

    /// One side of a transaction. If that is gone, a side that nothing reads.
    #[inline]
    pub fn side(&mut self, id: u64, direction: Direction) -> &mut Side {
        match self.position(id) {
            Some(index) => self.transactions[index].side_mut(direction),
            None => {
                let nowhere = self.nowhere.get_or_insert_default();
                **nowhere = Side::default();
                nowhere.begin(None);
                nowhere
            }
        }
    }

    /// Adds a whole frame, if a rule reads its kind.
    #[inline]
    pub fn frame(&mut self, direction: Direction, field: FieldId, bytes: &[u8]) {
        if !bytes.is_empty() && self.wants(direction, &[field]) {
            let mut frame = self.open_frame(direction, field);
            self.extend_frame(&mut frame, bytes);
            self.close_frame(&mut frame);
        }
    }

    /// Adds the frames of a whole message, its header and its data.
    #[inline]
    pub fn frames(&mut self, direction: Direction, fields: [FieldId; 3], bytes: &[u8], header: usize) {
        let (header, data) = bytes.split_at(header.min(bytes.len()));
        fields
            .into_iter()
            .zip([bytes, header, data])
            .for_each(|(field, part)| self.frame(direction, field, part));
    }

    #[inline]
    pub fn open_frame(&mut self, direction: Direction, field: FieldId) -> Option<OpenFrame> {
        self.wants(direction, &[field]).then(|| {
            let transaction = self.open_one_way(direction);
            transaction.is_frame = true;
            let body = transaction.side_mut(direction).open_body(&[field]);
            let frame = OpenFrame { id: transaction.id, direction, body };
            self.frames += 1;
            frame
        })
    }

    #[inline]
    pub fn extend_frame(&mut self, frame: &mut Option<OpenFrame>, bytes: &[u8]) {
        if let Some(OpenFrame { id, direction, body }) = frame {
            self.side(*id, *direction).grow(body, bytes, MAX_FRAME);
        }
    }

    #[inline]
    pub fn close_frame(&mut self, frame: &mut Option<OpenFrame>) {
        if let Some(OpenFrame { id, direction, .. }) = frame.take() {
            self.side(id, direction).reach(COMPLETE);
        }
    }

    pub fn complete_all(&mut self) {
        self.transactions.iter_mut().for_each(Transaction::complete);
    }

    pub fn settle(&mut self, direction: Direction) {
        self.transactions.retain_mut(|transaction| {
            let side = transaction.side_mut(direction);
            side.settle();
            self.limits_hit += mem::take(&mut side.limits_hit);
            self.is_blinded |= side.is_blinded;
            !transaction.is_spent_after(direction)
        });
    }

    pub fn held(&self) -> usize {
        let sides = self.transactions.iter().flat_map(|transaction| &transaction.sides);
        sides.map(Side::held).sum::<usize>() + self.transactions.capacity() * size_of::<Transaction>()
    }
}
