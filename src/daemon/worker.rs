//! A worker's loop: take a batch, run the pipeline, carry out each frame's fate.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use smallvec::SmallVec;

use super::capture::Copier;
use super::crew::{self, Job, Outlets, Tally};
use crate::model::layout::*;
use crate::model::{DropReason, Path, Timestamp};
use crate::offload::Maps;
use crate::pipeline::{BATCH, Egress, Fate, Frame, Made, Origin, Pipeline};
use crate::ring::{Exchange, Packet, Rings};
use crate::wire::vlan::Retag;

/// How often a worker beats and sweeps, and so the longest that it sleeps.
const TICK: Duration = Duration::from_millis(250);
/// While packets flow, sweeping more often keeps each pause short.
const BUSY_TICK: Duration = Duration::from_millis(20);

pub struct Item {
    packet: Packet,
    origin: Origin,
}

pub struct Worker {
    pipeline: Pipeline,
    jobs: Receiver<Job>,
    batch: Vec<Item>,
    io: Io,
    last_tick: Timestamp,
    sweeping: bool,
    /// The most in this second.
    ring_percent: u32,
}

/// All that carrying out a fate touches.
struct Io {
    number: usize,
    rings: Rings,
    exchange: Exchange<Item>,
    tallies: Arc<[Tally]>,
    outlets: Outlets,
    copier: Copier,
}

impl Worker {
    pub fn new(
        number: usize,
        (rings, pipeline): (Rings, Pipeline),
        exchange: Exchange<Item>,
        jobs: Receiver<Job>,
        tallies: Arc<[Tally]>,
        outlets: Outlets,
    ) -> Self {
        let copier = outlets.captures.copier();
        let io = Io { number, rings, exchange, tallies, outlets, copier };
        Self {
            pipeline,
            jobs,
            batch: Vec::with_capacity(BATCH),
            io,
            last_tick: Timestamp(0),
            sweeping: false,
            ring_percent: 0,
        }
    }

    pub fn run(mut self) {
        loop {
            let now = self.io.outlets.maps.now();
            let busy = self.serve(now);
            while let Ok(job) = self.jobs.try_recv() {
                match job {
                    Job::Run(job) => job(&mut self.pipeline),
                    Job::Stop => return self.io.rings.flush(),
                }
                self.sweeping = true;
            }
            if self.sweeping || now.since(self.last_tick) >= BUSY_TICK {
                self.tick(now);
            }
            self.io.exchange.announce();
            self.io.rings.flush();
            if !busy && !self.sweeping {
                self.io.exchange.sleep(|| self.jobs.is_empty(), |bell| self.io.rings.wait(bell, TICK));
            }
        }
    }

    /// Takes one batch from each source, and returns whether any had packets.
    fn serve(&mut self, now: Timestamp) -> bool {
        let mut busy = false;
        // These are older than what the sockets hold.
        for sender in 0..self.io.exchange.senders() {
            self.io.exchange.receive(sender, BATCH, &mut self.batch);
            busy |= self.process(now);
        }
        for socket in 0..self.io.rings.socket_count() {
            self.io.receive(socket, now, &mut self.batch);
            busy |= self.process(now);
        }
        busy
    }

    #[inline]
    fn process(&mut self, now: Timestamp) -> bool {
        if self.batch.is_empty() {
            return false;
        }
        if self.io.copier.is_wanted() {
            self.process_with_copies(now);
        } else {
            self.decide(now, |io, item, fate| {
                io.carry_out(item, fate, Path::Local);
            });
        }
        self.pass_on_output();
        true
    }

    /// Takes the packets one by one, since each may change the path of the next.
    #[cold]
    fn process_with_copies(&mut self, now: Timestamp) {
        let batch = self.batch.drain(..).collect::<SmallVec<Item, BATCH>>();
        for mut item in batch {
            let mut frame = Frame::new(self.io.rings.bytes(&mut item.packet), item.origin, now);
            let path = self.pipeline.path_ahead(&mut frame);
            self.io.copier.hold(frame.bytes);
            self.batch.push(item);
            self.decide(now, |io, item, fate| {
                let origin = item.origin;
                let dropped = io.carry_out_with_copy(item, fate, path);
                if dropped.is_some() || !matches!(fate, Fate::HandOver(_)) {
                    io.copier.send_held(&origin, path, dropped);
                }
            });
        }
    }

    /// Runs the pipeline on the batch, and passes each packet on with its fate.
    #[inline]
    fn decide(&mut self, now: Timestamp, mut then: impl FnMut(&mut Io, Item, Fate)) {
        let mut fates = [(Fate::Consumed, None); BATCH];
        {
            let mut frames = SmallVec::<Frame, BATCH>::new();
            let rings = &self.io.rings;
            frames.extend(
                self.batch.iter_mut().map(|item| Frame::new(rings.bytes(&mut item.packet), item.origin, now)),
            );
            self.pipeline.process(&mut frames);
            fates.iter_mut().zip(&frames).for_each(|(fate, frame)| *fate = (frame.fate, frame.retag));
        }
        for (mut item, (fate, retag)) in self.batch.drain(..).zip(&fates) {
            if let Some((old, new)) = retag.as_ref().map(Retag::splice) {
                self.io.rings.splice(&mut item.packet, old, new);
            }
            then(&mut self.io, item, *fate);
        }
    }

    fn tick(&mut self, now: Timestamp) {
        self.sweeping = self.pipeline.maintain(now);
        self.pass_on_output();
        self.ring_percent = self.ring_percent.max(self.io.rings.percent_full());
        let Io { number, tallies, outlets, rings, .. } = &self.io;
        crew::beat(tallies, *number, now, &outlets.maps);
        self.io.tally().flows.set(self.pipeline.flow_count() as u64);
        if now.secs() != self.last_tick.secs() {
            self.io.tally().drops[DropReason::ReceiveFull].set(rings.overruns());
            self.io.tally().drops[DropReason::StrayFrame].set(rings.strays());
            self.io.tally().ring_percent.set(std::mem::take(&mut self.ring_percent).into());
        }
        self.io.tally().held.set(self.pipeline.holdings(), self.io.rings.frames_in_use());
        self.last_tick = now;
    }

    #[inline]
    fn pass_on_output(&mut self) {
        let (output, io) = (self.pipeline.output(), &mut self.io);
        for Made { bytes, origin, fate } in output.frames.drain(..) {
            io.carry_out_with_copy(Item { packet: Packet::Owned(bytes), origin }, fate, Path::Local);
        }
        io.tally().alerts.add(output.alerts.len() as u64);
        io.outlets.log.take(output);
        for request in output.requests.drain(..) {
            // Each is made again for as long as it is needed.
            let _ = io.outlets.requests.try_send(request);
        }
        io.tally().drops[DropReason::BadFragment].add(std::mem::take(&mut output.fragments_given_up));
    }
}

impl Io {
    #[inline]
    fn tally(&self) -> &Tally {
        &self.tallies[self.number]
    }

    #[inline]
    fn receive(&mut self, socket: usize, now: Timestamp, batch: &mut Vec<Item>) {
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
                read_note(maps, rings.bytes(&mut item.packet)).map(|origin| item.origin = origin).is_none()
            };
            let stale: Vec<_> = batch.extract_if(.., is_stale).collect();
            for item in stale {
                self.discard(item.packet, DropReason::StaleEgress);
            }
        }
    }

    /// What goes through the helper is copied by the programs, if it leaves.
    #[cold]
    fn carry_out_with_copy(&mut self, mut item: Item, fate: Fate, path: Path) -> Option<DropReason> {
        let port = match fate {
            Fate::Transmit(port) if self.copier.is_wanted() && self.rings.reaches(port.into()) => port,
            _ => return self.carry_out(item, fate, path),
        };
        self.copier.hold_departure(self.rings.bytes(&mut item.packet));
        let dropped = self.carry_out(item, fate, path);
        if dropped.is_none() {
            self.copier.send_departure(port, path);
        }
        dropped
    }

    /// Returns why the packet was dropped, if it was. `path` only goes into copies.
    #[inline]
    fn carry_out(&mut self, Item { packet, origin }: Item, fate: Fate, path: Path) -> Option<DropReason> {
        let with_ticket = |ticket| Egress { ticket, ..Egress::default() };
        let (port, target, Egress { mark, priority, ticket, .. }) = match fate {
            Fate::Transmit(port) if self.rings.reaches(port.into()) => {
                return self.transmit(port.into(), packet, &[], |tally| &tally.transmitted);
            }
            Fate::Transmit(port) => (port, HANDBACK_PORT, Egress::default()),
            Fate::Resolve(ticket) => (0, HANDBACK_RESOLVE, with_ticket(ticket)),
            Fate::Stack { ticket } => {
                // The programs cannot read the mark of a flow in the overflow.
                let index = &self.outlets.maps.index;
                let mark = index.redeem(ticket).map_or(0, |found| index.record(found.slot).mark.get());
                (origin.port, HANDBACK_STACK, Egress { mark, ..with_ticket(ticket) })
            }
            Fate::Resume => (origin.port, HANDBACK_PORT, origin.egress.unwrap_or_default()),
            Fate::HandOver(owner) => return self.hand_over(owner, Item { packet, origin }),
            Fate::Drop(reason) => return self.discard(packet, reason),
            Fate::Consumed => {
                self.rings.release(packet);
                return None;
            }
        };
        let stamp = self.outlets.maps.settings().stamp.get();
        let trailer = Handback { mark, priority, ticket, port, target, stamp, path: path as u32 };
        self.transmit(self.outlets.helper, packet, bytemuck::bytes_of(&trailer), |tally| &tally.to_kernel)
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

    #[inline]
    fn transmit(
        &mut self,
        device: usize,
        packet: Packet,
        trailer: &[u8],
        counter: impl Fn(&Tally) -> &crate::model::shared::SharedU64,
    ) -> Option<DropReason> {
        if self.rings.transmit(device, packet, trailer).is_err() {
            return self.count_drop(DropReason::TransmitFull);
        }
        counter(self.tally()).add(1);
        None
    }
}

/// Finds out where a caught frame was going, and gives it back the bytes that the note's serial replaced.
fn read_note(maps: &Maps, frame: &mut [u8]) -> Option<Origin> {
    let field = frame.get_mut(EGRESS_SERIAL_AT..)?.first_chunk_mut()?;
    let serial = u32::from_ne_bytes(*field);
    let note = maps.egress_note(serial);
    *field = note.replaced.get().to_ne_bytes();
    let egress = Egress {
        mark: note.mark.get(),
        priority: note.priority.get(),
        ticket: note.ticket.get(),
        judged: note.judged.get() != 0,
        ingress: note.ingress.get(),
    };
    let origin = Origin { port: note.port.acquire(), egress: Some(egress), ..Origin::default() };
    // Whoever reuses a note writes the serial first.
    (note.serial.get() == serial && maps.settings().ports.get(usize::from(origin.port))?.ifindex.get() != 0)
        .then_some(origin)
}
