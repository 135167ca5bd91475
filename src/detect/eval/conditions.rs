//! Tests a rule's conditions, and applies its effects.

use std::time::Duration;

use smallvec::SmallVec;

use super::{Memory, Packet};
use crate::app::Detection;
use crate::detect::events::Events;
use crate::detect::rule::{
    Amount, Condition, CounterChange, Effect, End, Name, ProtocolSet, ProtocolView, TextScope, TextVariable,
};
use crate::detect::shared::{Hosts, Overrun, Shared};
use crate::wire::{be32, checksum};

/// The most bytes of a capture that a variable keeps.
const MAX_TEXT: usize = 4096;

/// All the state that conditions read and effects change.
pub struct Scene<'a> {
    pub packet: &'a Packet<'a>,
    pub memory: &'a mut Option<Box<Memory>>,
    pub packet_texts: &'a mut Vec<(Name, Box<[u8]>)>,
    pub shared: &'a Shared,
    pub events: &'a Events,
    pub transaction: Option<u64>,
}

impl Scene<'_> {
    #[inline]
    pub fn is_marked(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| !memory.bits.is_empty())
    }

    fn has_bit(&self, name: Name) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.bits.contains(&name))
    }

    fn has_transaction_bit(&self, name: Name) -> bool {
        let known = self.memory.as_ref().zip(self.transaction);
        known.is_some_and(|(memory, id)| memory.transaction_bits.contains(&(id, name)))
    }

    fn amount(&self, amount: Amount) -> Option<u32> {
        match amount {
            Amount::Fixed(value) => Some(value),
            Amount::Counter(name) => Memory::get(&self.memory.as_ref()?.counters, name).copied(),
        }
    }

    #[inline(never)]
    pub fn meets(&self, conditions: &[Condition]) -> bool {
        conditions.iter().all(|condition| self.holds(condition))
    }

    fn holds(&self, condition: &Condition) -> bool {
        let packet = self.packet;
        match *condition {
            Condition::Number(property, test) => {
                packet.number(property).is_some_and(|value| test.holds(value))
            }
            Condition::Either(properties, test) => properties
                .into_iter()
                .filter_map(|property| packet.number(property))
                .any(|value| test.holds(value)),
            Condition::Vlan(test, among) => among.holds(&packet.vlans().collect::<SmallVec<u64, 8>>(), &test),
            Condition::Event(ref event) => self.events.meets(event),
            Condition::Reputation { ref scores, ends, test } => ends.iter().any(|&end| {
                let score = scores.score(if end == End::Source {
                    packet.tuple().src_ip()
                } else {
                    packet.tuple().dst_ip()
                });
                test.map_or(score.is_none(), |test| score.is_some_and(|score| test.holds(score.into())))
            }),
            Condition::SameAddress => packet.tuple().src == packet.tuple().dst,
            Condition::IpOption(wanted) => {
                packet.ip_options().any(|kind| wanted.is_none_or(|wanted| wanted == kind))
            }
            Condition::Checksum { transport: false, valid } => {
                checksum::ip_is_valid(packet.frame, packet.headers) == valid
            }
            Condition::Checksum { transport: true, valid } => {
                packet.headers.fragment.is_none()
                    && checksum::transport_is_valid(packet.frame, packet.headers) == valid
            }
            Condition::Rpc(wanted) => self.is_rpc_call(wanted),
            Condition::Protocol { protocols, negated, view } => self.speaks(protocols, negated, view),
            Condition::Flowbits { ref any_of, set } => any_of.iter().any(|&name| self.has_bit(name) == set),
            Condition::CounterIsSet(name, set) => self.amount(Amount::Counter(name)).is_some() == set,
            Condition::Counter(name, comparison, amount) => self
                .amount(Amount::Counter(name))
                .is_some_and(|value| comparison.holds(value, self.amount(amount).unwrap_or(0))),
            Condition::Text(TextVariable { name, scope }, ref wanted) => {
                let flow_texts = self.memory.as_ref().map_or(&[][..], |memory| &memory.texts);
                Memory::get(if scope == TextScope::Flow { flow_texts } else { self.packet_texts }, name)
                    .is_some_and(|text| memchr::memmem::find(text, wanted).is_some())
            }
            Condition::Xbit { name, scope, set } => match Hosts::holding(scope, packet.tuple()) {
                Some(hosts) => self.shared.xbits.contains(&(name, hosts), packet.time) == set,
                None => self.has_transaction_bit(name) == set,
            },
        }
    }

    fn is_rpc_call(&self, wanted: [Option<u32>; 3]) -> bool {
        let record_mark = if self.packet.tuple().protocol == crate::model::protocol::TCP { 4 } else { 0 };
        self.packet.payload.get(record_mark..record_mark + 24).is_some_and(|call| {
            be32(call, 4) == 0
                && wanted
                    .iter()
                    .zip([12, 16, 20])
                    .all(|(wanted, at)| wanted.is_none_or(|value| value == be32(call, at)))
        })
    }

    fn speaks(&self, protocols: ProtocolSet, negated: bool, view: ProtocolView) -> bool {
        let known = self.packet.protocols;
        let seen = match view {
            ProtocolView::OwnDirection => [known.directions[self.packet.direction.index()]; 2],
            ProtocolView::Direction(direction) => [known.directions[direction.index()]; 2],
            ProtocolView::Either => known.directions,
            ProtocolView::Final => [known.current; 2],
            ProtocolView::Original => [known.original.map_or(known.current, Detection::Known); 2],
        };
        let found = seen.iter().any(|&detection| protocols.meets(ProtocolSet::of(detection)));
        if negated { !found && seen != [Detection::Pending; 2] } else { found }
    }

    /// The flow's memory, if there is a flow.
    pub fn remember(&mut self) -> Option<&mut Memory> {
        self.packet.flow.map(|_| &mut **self.memory.get_or_insert_default())
    }

    pub fn keep_text(&mut self, variable: TextVariable, text: &[u8]) {
        let texts = match variable.scope {
            TextScope::Flow => self.remember().map(|memory| &mut memory.texts),
            TextScope::Packet => Some(&mut *self.packet_texts),
            TextScope::Alert => None,
        };
        if let Some(texts) = texts {
            *Memory::entry(texts, variable.name) = text[..text.len().min(MAX_TEXT)].into();
        }
    }

    /// Applies any effect but those that are part of the verdict or concern the logs.
    pub fn apply(&mut self, effect: &Effect) -> Option<()> {
        match *effect {
            Effect::Flowbit(name, change) => {
                let set = change.applied_to(self.has_bit(name));
                self.remember()?.set_bit(name, set);
            }
            Effect::Counter(name, change, amount) => {
                let amount = self.amount(amount).unwrap_or(0);
                let value = Memory::entry(&mut self.remember()?.counters, name);
                *value = match change {
                    CounterChange::Assign => amount,
                    CounterChange::Add => value.wrapping_add(amount),
                    CounterChange::Subtract => value.wrapping_sub(amount),
                };
            }
            Effect::Xbit { name, scope, change, seconds } => {
                let Some(hosts) = Hosts::holding(scope, self.packet.tuple()) else {
                    let (id, set) = (self.transaction?, change.applied_to(self.has_transaction_bit(name)));
                    self.remember()?.set_transaction_bit((id, name), set);
                    return Some(());
                };
                let until = self.packet.time + Duration::from_secs(seconds.into());
                let change = |old: Option<()>| change.applied_to(old.is_some()).then_some(((), until));
                if self.shared.xbits.update((name, hosts), self.packet.time, change).is_err() {
                    self.shared.count(Overrun::Xbits, 1);
                }
            }
            Effect::Bypass | Effect::Tag(..) | Effect::Unlog(_) | Effect::Store(_) => {}
        }
        Some(())
    }
}
