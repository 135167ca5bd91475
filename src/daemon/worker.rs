//! A worker's loop: take a batch, run the pipeline, have the fates carried out.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;
use smallvec::SmallVec;

use super::crew::{self, Job, Outlets, Tally};
use super::dispatch::{Dispatcher, Item};
use crate::model::{DropReason, Path, Timestamp};
use crate::pipeline::{BATCH, Fate, Frame, Made, Pipeline};
use crate::ring::{Exchange, Packet, Rings};
use crate::wire::vlan::Retag;

/// How often a worker beats and sweeps, and so the longest that it sleeps.
const TICK: Duration = Duration::from_millis(250);
/// While packets flow, sweeping more often keeps each pause short.
const BUSY_TICK: Duration = Duration::from_millis(20);

pub struct Worker {
    pipeline: Pipeline,
    jobs: Receiver<Job>,
    batch: Vec<Item>,
    io: Dispatcher,
    last_tick: Timestamp,
    sweeping: bool,
    /// The most in this second.
    ring_percent: u32,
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
        let io = Dispatcher { number, rings, exchange, tallies, outlets, copier, refusing: 0 };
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
            let fates = &self.decide(now)[..self.batch.len()];
            self.io.carry_out_all(&mut self.batch, fates);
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
            let (fate, item) = (self.decide(now)[0], self.batch.remove(0));
            let origin = item.origin;
            let dropped = self.io.carry_out_with_copy(item, fate, path);
            if dropped.is_some() || !matches!(fate, Fate::HandOver(_)) {
                self.io.copier.send_held(&origin, path, dropped);
            }
        }
    }

    /// Runs the pipeline on the batch. The first of the fates are those of its packets.
    #[inline]
    fn decide(&mut self, now: Timestamp) -> [Fate; BATCH] {
        let (mut fates, mut retags) = ([Fate::Consumed; BATCH], SmallVec::<(usize, Retag), BATCH>::new());
        {
            let mut frames = SmallVec::<Frame, BATCH>::new();
            let rings = &self.io.rings;
            frames.extend(
                self.batch.iter_mut().map(|item| Frame::new(rings.bytes(&mut item.packet), item.origin, now)),
            );
            self.pipeline.process(&mut frames);
            for (at, frame) in frames.iter().enumerate() {
                fates[at] = frame.fate;
                frame.retag.into_iter().for_each(|retag| retags.push((at, retag)));
            }
        }
        for (at, retag) in &retags {
            let (old, new) = retag.splice();
            self.io.rings.splice(&mut self.batch[*at].packet, old, new);
        }
        fates
    }

    fn tick(&mut self, now: Timestamp) {
        self.sweeping = self.pipeline.maintain(now);
        self.pass_on_output();
        self.ring_percent = self.ring_percent.max(self.io.rings.percent_full());
        self.io.refusing = 0;
        let Dispatcher { number, tallies, outlets, rings, .. } = &self.io;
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
