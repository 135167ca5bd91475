//! Gives a subscriber its ports and blocks, and takes them back with their last flow.

use ahash::HashMap;

use super::subscribers::PORTS_PER_SUBSCRIBER;
use super::{Binding, Book, Holder, Outlook, Subscriber};
use crate::classify::number_address;
use crate::config::Filtering;
use crate::model::{DropReason, Timestamp};
use crate::nat::busy::Bitmap;
use crate::nat::ports::draw;
use crate::nat::{Entry, Event, Grant};

impl Book {
    /// The outside port, and whether it is still to be given.
    #[inline(always)]
    pub(super) fn port_for(
        &mut self,
        number: usize,
        wanted: &Binding,
        busy: &Bitmap,
    ) -> Result<(u16, bool), DropReason> {
        let (subscriber, secret) = (&mut self.subscribers[number], &mut self.secret.0);
        let (plan, public) = (&subscriber.plan, &mut self.publics[subscriber.public]);
        if subscriber.flows >= plan.max_connections {
            return Err(DropReason::NatLimit);
        }
        let Some(kind) = wanted.kind else { return Ok((wanted.inside.1, false)) };
        if let Some(&port) = subscriber.outside[kind as usize].get(wanted.inside.1) {
            return Ok((port, false));
        }
        if subscriber.ports >= plan.max_ports {
            return Err(DropReason::NatLimit);
        }
        let ports = &public.ports[kind as usize];
        let port = match (plan.block, plan.seat(subscriber.address)) {
            (None, _) => {
                let port = match subscriber.next.port {
                    drawn @ 1.. if ports.is_free(drawn, busy) => drawn,
                    _ => ports.choose(plan.ports.clone(), secret, busy).ok_or(DropReason::NatNoPort)?,
                };
                subscriber.next = Outlook {
                    port: ports.choose(plan.ports.clone(), secret, busy).unwrap_or(0),
                    subscriber: number,
                    holders: ports.hint(),
                    outside_ports: subscriber.outside[kind as usize].hint(),
                };
                Some(port)
            }
            (_, Some((_, block))) => ports.choose(plan.block_ports(block), secret, busy),
            (_, None) => {
                let count = plan.blocks_per_address();
                let start = draw(&(0..count), secret);
                let vacant = (0..count).map(|step| (start + step) % count);
                let own = subscriber.blocks.iter().map(|&(block, _)| block);
                own.chain(vacant.filter(|block| !public.blocks.contains_key(block)))
                    .find_map(|block| ports.choose(plan.block_ports(block), secret, busy))
            }
        };
        Ok((port.ok_or(DropReason::NatNoPort)?, true))
    }

    #[inline(always)]
    pub(super) fn bind(&mut self, number: usize, binding: &Binding, is_new: bool, now: Timestamp) {
        let subscriber = &mut self.subscribers[number];
        let mut moves_load = subscriber.flows == 0;
        subscriber.flows += 1;
        subscriber.portless += u32::from(binding.kind.is_none());
        if let Some(kind) = binding.kind {
            let (ports, port) = (self.publics[subscriber.public].ports(kind), binding.outside.1);
            if let (Filtering::AddressDependent, Some(peer)) = (subscriber.plan.filtering, binding.peer) {
                *subscriber.peers.entry((kind, port, peer)).or_default() += 1;
            }
            if is_new {
                ports.insert(port, Holder::new(number, binding.inside.1));
                subscriber.outside[kind as usize].insert(binding.inside.1, port);
                subscriber.ports += 1;
                moves_load |= ports.len().is_multiple_of(PORTS_PER_SUBSCRIBER);
                self.note(number, binding, Event::Map, now);
            } else if let Some(holder) = ports.get_mut(port) {
                holder.0 += 1;
            }
        }
        if moves_load {
            self.settle(number);
        }
    }

    #[inline]
    pub(super) fn unbind(&mut self, binding: &Binding, now: Timestamp) -> Option<()> {
        let at = *self.public_of.get(&binding.outside.0)?;
        let public = &mut self.publics[at];
        let number = match binding.kind {
            Some(kind) => public.ports(kind).get(binding.outside.1)?.subscriber(),
            None => {
                let keys = [public.scope(), public.address].map(|scope| (scope, binding.inside.0));
                let mut known = keys.iter().filter_map(|key| self.subscriber_of.get(key).copied());
                known.find(|&number| {
                    self.subscribers[number].public == at && self.subscribers[number].portless > 0
                })?
            }
        };
        let (subscriber, port) = (&mut self.subscribers[number], binding.outside.1);
        subscriber.flows -= 1;
        subscriber.portless -= u32::from(binding.kind.is_none());
        if let Some(kind) = binding.kind {
            if let Some(key) = binding.peer.map(|peer| (kind, port, peer)) {
                count_down(&mut subscriber.peers, key);
            }
            let holder = public.ports(kind).get_mut(port)?;
            holder.0 -= 1;
            if holder.flows() == 0 {
                let (own, own_port) = (&mut subscriber.outside[kind as usize], holder.port());
                if own.get(own_port) == Some(&port) {
                    own.remove(own_port);
                }
                public.ports(kind).remove(port);
                subscriber.ports -= 1;
                self.note(number, binding, Event::Unmap, now);
            }
        }
        self.settle(number);
        Some(())
    }

    /// Keeps the blocks and the journal in step with a mapping that was just made or ended.
    #[inline(always)]
    fn note(&mut self, number: usize, binding: &Binding, event: Event, now: Timestamp) {
        let plan = &self.subscribers[number].plan;
        if plan.logs || plan.block.is_some() {
            self.note_fully(number, binding, event, now);
        }
    }

    fn note_fully(&mut self, number: usize, binding: &Binding, event: Event, now: Timestamp) {
        let Subscriber { plan, blocks, public, .. } = &mut self.subscribers[number];
        let ((inside_ip, inside_port), (outside_ip, port)) = (binding.inside, binding.outside);
        let mut grant = Grant {
            proto: binding.kind,
            inside_ip: number_address(inside_ip),
            inside_port: Some(inside_port),
            outside_ip: number_address(outside_ip),
            outside_ports: [port; 2],
        };
        if let Some(block) = plan.block_of(port) {
            let holders = &mut self.publics[*public].blocks;
            match (event, blocks.iter().position(|&(held, _)| held == block)) {
                (Event::Map, Some(at)) => return blocks[at].1 += 1,
                (Event::Unmap, Some(at)) if blocks[at].1 > 1 => return blocks[at].1 -= 1,
                (Event::Map, None) => {
                    blocks.push((block, 1));
                    *holders.entry(block).or_default() += 1;
                }
                (Event::Unmap, _) => {
                    blocks.retain(|(held, _)| *held != block);
                    count_down(holders, block);
                }
            }
            let ports = plan.block_ports(block);
            let outside_ports = [ports.start as u16, (ports.end - 1) as u16];
            grant = Grant { proto: None, inside_port: None, outside_ports, ..grant };
        }
        if let Some(journal) = self.journal.as_mut().filter(|_| plan.logs) {
            journal.note(now, Entry { event, grant });
        }
    }
}

fn count_down<K: std::hash::Hash + Eq>(counts: &mut HashMap<K, u32>, key: K) {
    match counts.get_mut(&key) {
        Some(count @ 2..) => *count -= 1,
        Some(_) => drop(counts.remove(&key)),
        None => {}
    }
}
