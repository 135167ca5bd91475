//! The EVE records of finished transactions.

use std::sync::Arc;

use crate::app::{App, Transaction};
use crate::detect::RuleSet;
use crate::detect::eval::{Memory, Packet, Stored, Wishes, note};
use crate::detect::rule::ProtocolSet;
use crate::detect::shared::Overrun;
use crate::model::json::Members;
use crate::model::{AlertSource, Direction, Event, Happening};

/// The most bytes that wait to be stored, and how many a ticket stands for.
const MAX_WAITING: usize = 256 << 20;
const TICKET: usize = 16 << 10;
/// Enough for `tx_id` and the name of a protocol's object.
const NAMES_LEN: usize = 64;

/// Where a flow's finished transactions go.
pub(super) struct Log<'a> {
    pub packet: &'a Packet<'a>,
    pub rules: &'a RuleSet,
    pub memory: &'a mut Option<Box<Memory>>,
    pub events: &'a mut Vec<Event>,
}

impl Log<'_> {
    /// Call it just before `app` settles the packet's direction, which frees these transactions.
    #[inline]
    pub fn finished(&mut self, app: &App) {
        if self.rules.extras.logged != ProtocolSet::NONE || self.rules.extras.stores {
            let direction = self.packet.direction;
            let spent = app.transactions().filter(|transaction| transaction.is_spent_after(direction));
            spent.for_each(|transaction| self.record(transaction));
        }
    }

    fn wishes(&mut self) -> Option<&mut Wishes> {
        self.memory.as_mut()?.wishes.as_deref_mut()
    }

    fn add(&mut self, what: Happening) {
        let Packet { time, headers, direction, flow, .. } = *self.packet;
        let tuple = if direction == Direction::ToServer { headers.tuple } else { headers.tuple.reverse() };
        let source = AlertSource::FlowEnd;
        self.events.push(Event { time, tuple, vlans: headers.vlans, flow: flow.copied(), source, what });
    }

    pub fn record(&mut self, transaction: &Transaction) {
        self.store(transaction);
        if !self.rules.extras.logged.meets(ProtocolSet::only(transaction.protocol)) {
            return;
        }
        let (kind, description) = (transaction.protocol.get().record_name(), transaction.description());
        let parts =
            if description.is_empty() { &description.parts[..] } else { std::slice::from_ref(&description) };
        for part in parts {
            if self.wishes().is_some_and(|wishes| is_unlogged(wishes, transaction, description.question)) {
                continue;
            }
            let mut fields = Members::default();
            fields.reserve(part.own.len() + description.companions.len() + NAMES_LEN);
            fields.put("tx_id", (!["dns", "tls"].contains(&kind)).then_some(transaction.logged_id));
            fields.put_named(&transaction.protocol.get().object_name(), part);
            fields.append(&description.companions);
            self.add(Happening::Described(kind, fields));
        }
    }

    fn store(&mut self, transaction: &Transaction) {
        let Some(wishes) = self.wishes() else { return };
        let is_of_it = |stored: &&Stored| stored.transaction.is_none_or(|id| id == transaction.id);
        let stores: Vec<_> = wishes.stores.iter().filter(is_of_it).copied().collect();
        for kept in transaction.keepsakes().filter(|_| !stores.is_empty()) {
            let is_wanted = |stored: &Stored| {
                stored.kind == kept.kind
                    && stored.side.is_none_or(|side| side == kept.side)
                    && stored.file.is_none_or(|file| file == kept.file)
            };
            if stores.iter().any(is_wanted) {
                let mut file = kept.into_file();
                let (shared, tickets) = (&self.rules.shared, file.bytes.len() / TICKET + 1);
                if Arc::strong_count(&shared.store_ticket) + tickets > MAX_WAITING / TICKET {
                    shared.count(Overrun::Store, 1);
                    continue;
                }
                file.tickets = vec![shared.store_ticket.clone(); tickets];
                self.add(Happening::Stored(file.into()));
            }
        }
    }
}

/// The answer to an unlogged DNS question is a transaction of its own, and is known by the question's number.
fn is_unlogged(wishes: &mut Wishes, transaction: &Transaction, question: Option<u64>) -> bool {
    let is_named = wishes.is_unlogged || wishes.unlogged.contains(&transaction.id);
    let questions = &mut wishes.unlogged_questions;
    match (question, transaction.only) {
        (Some(number), Some(Direction::ToServer)) if is_named => note(questions, number),
        (Some(number), Some(Direction::ToClient)) if questions.contains(&number) => {
            questions.retain(|other| *other != number);
            return true;
        }
        _ => {}
    }
    is_named
}
