//! Takes a worker's packets from its sockets, and carries out their fates.

use std::sync::Arc;

use super::capture::Copier;
use super::crew::{Outlets, Tally};
use super::notes;
use crate::model::layout::*;
use crate::model::shared::SharedU64;
use crate::model::{DropReason, Path, Timestamp};
use crate::pipeline::{BATCH, Egress, Fate, Origin};
use crate::ring::{Exchange, Packet, Rings};
use crate::wire::segments::{self, LEAST_JOINED_LEN};

pub struct Item {
    pub packet: Packet,
    pub origin: Origin,
}

pub struct Dispatcher {
    pub number: usize,
    pub rings: Rings,
    pub exchange: Exchange<Item>,
    pub tallies: Arc<[Tally]>,
    pub outlets: Outlets,
    pub copier: Copier,
    /// A bit for each device that has lately refused a merged packet.
    pub refusing: u64,
}

/// How a packet leaves.
enum Way {
    Port(usize),
    Helper(Handback),
}

impl Dispatcher {
    #[inline]
    pub fn tally(&self) -> &Tally {
        &self.tallies[self.number]
    }

    #[inline]
    pub fn receive(&mut self, socket: usize, now: Timestamp, batch: &mut Vec<Item>) {
        self.rings.receive_fairly::<BATCH>(socket, now, |device, packet| {
            batch.push(Item { packet, origin: Origin { port: device as u8, ..Origin::default() } });
        });
        let Some(first) = batch.first() else { return };
        let caught = usize::from(first.origin.port) == self.outlets.helper;
        self.tally().packets.add(batch.len() as u64);
        self.tally().bytes.add(batch.iter().map(|item| item.packet.size() as u64).sum());
        if caught {
            let (rings, maps) = (&self.rings, &self.outlets.maps);
            let is_stale = |item: &mut Item| {
                notes::read(maps, rings.bytes(&mut item.packet)).map(|origin| item.origin = origin).is_none()
            };
            let stale: Vec<_> = batch.extract_if(.., is_stale).collect();
            for item in stale {
                self.discard(item.packet, DropReason::StaleEgress);
            }
        }
    }

    /// Empties the batch. `fates` are those of its packets.
    #[inline]
    pub fn carry_out_all(&mut self, batch: &mut Vec<Item>, fates: &[Fate]) {
        let mut items = batch.drain(..);
        while let rest @ [first, ..] = items.as_slice() {
            let fates = &fates[fates.len() - rest.len()..];
            match (first.packet.size() >= LEAST_JOINED_LEN).then(|| self.send_merged(rest, fates)).flatten() {
                Some(count) => items.by_ref().take(count).for_each(|item| self.rings.release(item.packet)),
                None => {
                    items.next().into_iter().for_each(|item| _ = self.carry_out(item, fates[0], Path::Local))
                }
            }
        }
    }

    /// Sends the first of the packets as one, if they are a run of one stream's segments. Returns how many.
    #[inline(never)]
    fn send_merged(&mut self, items: &[Item], fates: &[Fate]) -> Option<usize> {
        let (origin, fate) = (items[0].origin, fates[0]);
        let way = self.way(&origin, fate, Path::Local)?;
        let (device, ifindex) = (self.device(&way), self.takes_merged(&way)?);
        let alike = items.iter().zip(fates).take_while(|&(item, &own)| own == fate && item.origin == origin);
        let packets = alike.map(|(item, _)| &item.packet);
        let mut joined = segments::join(packets.clone().map(|packet| self.rings.peek(packet)))?;
        if let Way::Helper(handback) = &way {
            notes::write(&self.outlets.maps, &mut joined.head, handback);
        }
        if self.rings.transmit_merged((device, ifindex), &joined, packets).is_err() {
            self.refusing |= 1 << device;
            return None;
        }
        self.sent(&way).add(joined.count as u64);
        Some(joined.count)
    }

    /// The index of the interface that merged segments are sent on, if they may go this way.
    fn takes_merged(&self, way: &Way) -> Option<u32> {
        let Outlets { maps, helper_ifindex, .. } = &self.outlets;
        let flags = |port: usize| maps.settings().ports[port].flags.get();
        let (allowed, ifindex) = match *way {
            Way::Port(port) => (
                flags(port) & PORT_TAKES_MERGED != 0 && flags(port) & PORT_KEEPS_ORDER != 0,
                maps.settings().ports[port].ifindex.get(),
            ),
            // The host's rules see merged segments only where they would without xskfw.
            Way::Helper(Handback { target: HANDBACK_STACK, port, .. }) => {
                (flags(port.into()) & PORT_MERGES != 0, *helper_ifindex)
            }
            Way::Helper(Handback { target, port, .. }) => {
                (target == HANDBACK_PORT && flags(port.into()) & PORT_WIRE == 0, *helper_ifindex)
            }
        };
        let device = self.device(way);
        (allowed && self.refusing >> device & 1 == 0 && self.rings.can_merge_for(device)).then_some(ifindex)
    }

    /// What goes through the helper is copied by the programs, if it leaves.
    #[cold]
    pub fn carry_out_with_copy(&mut self, item: Item, fate: Fate, path: Path) -> Option<DropReason> {
        let port = match fate {
            Fate::Transmit(port) if self.copier.is_wanted() && self.rings.reaches(port.into()) => port,
            _ => return self.carry_out(item, fate, path),
        };
        self.copier.hold_departure(self.rings.peek(&item.packet));
        let dropped = self.carry_out(item, fate, path);
        if dropped.is_none() {
            self.copier.send_departure(port, path);
        }
        dropped
    }

    /// Returns why the packet was dropped, if it was. `path` only goes into copies.
    #[inline(always)]
    fn carry_out(&mut self, item: Item, fate: Fate, path: Path) -> Option<DropReason> {
        match (self.way(&item.origin, fate, path), fate) {
            (Some(way), _) => self.transmit(&way, item.packet),
            (None, Fate::HandOver(owner)) => self.hand_over(owner, item),
            (None, Fate::Drop(reason)) => self.discard(item.packet, reason),
            (None, _) => {
                self.rings.release(item.packet);
                None
            }
        }
    }

    /// Nothing if the fate is not to leave.
    #[inline(always)]
    fn way(&self, origin: &Origin, fate: Fate, path: Path) -> Option<Way> {
        let with_ticket = |ticket| Egress { ticket, ..Egress::default() };
        let (port, target, Egress { mark, priority, ticket, .. }) = match fate {
            Fate::Transmit(port) if self.rings.reaches(port.into()) => return Some(Way::Port(port.into())),
            Fate::Transmit(port) => (port, HANDBACK_PORT, Egress::default()),
            Fate::Resolve(ticket) => (0, HANDBACK_RESOLVE, with_ticket(ticket)),
            Fate::Stack { ticket } => {
                // The programs cannot read the mark of a flow in the overflow.
                let index = &self.outlets.maps.index;
                let mark = index.redeem(ticket).map_or(0, |found| index.record(found.slot).mark.get());
                (origin.port, HANDBACK_STACK, Egress { mark, ..with_ticket(ticket) })
            }
            Fate::Resume => (origin.port, HANDBACK_PORT, origin.egress.unwrap_or_default()),
            Fate::HandOver(_) | Fate::Drop(_) | Fate::Consumed => return None,
        };
        let stamp = self.outlets.maps.settings().stamp.get();
        Some(Way::Helper(Handback { mark, priority, ticket, port, target, stamp, path: path as u32 }))
    }

    #[inline(always)]
    fn device(&self, way: &Way) -> usize {
        if let Way::Port(port) = way { *port } else { self.outlets.helper }
    }

    #[inline(always)]
    fn sent(&self, way: &Way) -> &SharedU64 {
        if let Way::Port(_) = way { &self.tally().transmitted } else { &self.tally().to_kernel }
    }

    #[inline(always)]
    fn transmit(&mut self, way: &Way, packet: Packet) -> Option<DropReason> {
        let trailer = if let Way::Helper(handback) = way { bytemuck::bytes_of(handback) } else { &[] };
        if self.rings.transmit(self.device(way), packet, trailer).is_err() {
            return self.count_drop(DropReason::TransmitFull);
        }
        self.sent(way).add(1);
        None
    }

    #[inline]
    fn hand_over(&mut self, owner: u16, item: Item) -> Option<DropReason> {
        if let Err(item) = self.exchange.send(owner.into(), item) {
            return self.discard(item.packet, DropReason::HandOverFull);
        }
        self.tally().handed_over.add(1);
        None
    }

    fn discard(&mut self, packet: Packet, reason: DropReason) -> Option<DropReason> {
        self.rings.release(packet);
        self.count_drop(reason)
    }

    fn count_drop(&self, reason: DropReason) -> Option<DropReason> {
        self.tally().drops[reason].add(1);
        Some(reason)
    }
}
