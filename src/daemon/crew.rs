//! The workers as other threads see them: their counters, their heartbeats, and a way to give them a job.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use core_affinity::CoreId;
use crossbeam_channel::{Sender, bounded, unbounded};
use strum::EnumCount;

use super::worker::Worker;
use crate::model::shared::SharedU64;
use crate::model::{DropReason, Timestamp};
use crate::offload::Maps;
use crate::pipeline::{Pipeline, Request};
use crate::ring::{Bell, Exchange, Rings};

/// A worker that has not been heard from for so long counts as hung.
const HEARTBEAT_LASTS: Duration = Duration::from_secs(2);

pub enum Job {
    Run(Box<dyn FnOnce(&mut Pipeline) + Send>),
    Stop,
}

/// Where the workers send what is not a frame.
#[derive(Clone)]
pub struct Outlets {
    pub maps: Arc<Maps>,
    pub log: super::logger::Inlet,
    pub requests: Sender<Request>,
    pub captures: Arc<super::capture::Hub>,
    /// The helper's number among the devices.
    pub helper: usize,
    /// Of the workers' end of it.
    pub helper_ifindex: u32,
}

/// Only its worker writes to it.
#[derive(Default)]
#[repr(align(128))]
pub struct Tally {
    pub heartbeat: SharedU64,
    pub packets: SharedU64,
    pub bytes: SharedU64,
    pub transmitted: SharedU64,
    pub to_kernel: SharedU64,
    pub handed_over: SharedU64,
    pub flows: SharedU64,
    pub alerts: SharedU64,
    /// The most that a receive ring was seen to hold in the last second.
    pub ring_percent: SharedU64,
    pub held: super::held::Gauges,
    pub drops: Drops,
}

pub struct Drops([SharedU64; DropReason::COUNT]);

impl Default for Drops {
    fn default() -> Self {
        Self(std::array::from_fn(|_| SharedU64::default()))
    }
}

impl std::ops::Index<DropReason> for Drops {
    type Output = SharedU64;

    #[inline]
    fn index(&self, reason: DropReason) -> &SharedU64 {
        &self.0[reason as usize]
    }
}

/// Records one worker's heartbeat. The programs count on the workers only as long as the slowest allows.
pub fn beat(tallies: &[Tally], worker: usize, now: Timestamp, maps: &Maps) {
    tallies[worker].heartbeat.set((now + HEARTBEAT_LASTS).0);
    maps.stay_alive_until(Timestamp(tallies.iter().map(|tally| tally.heartbeat.get()).min().unwrap_or(0)));
}

#[derive(Clone)]
struct Member {
    jobs: Sender<Job>,
    bell: Arc<Bell>,
}

impl Member {
    fn give(&self, job: Job) {
        // A worker that is gone is noticed by the main thread.
        let _ = self.jobs.send(job);
        self.bell.ring();
    }
}

pub struct Crew {
    pub cpus: Vec<usize>,
    pub tallies: Arc<[Tally]>,
    members: Vec<Member>,
}

/// Stops the workers when it is dropped.
pub struct Threads {
    running: Vec<(Member, JoinHandle<()>)>,
    maps: Arc<Maps>,
}

impl Crew {
    pub fn start(
        cpus: &[usize],
        parts: impl Iterator<Item = (Rings, Pipeline)>,
        outlets: Outlets,
    ) -> Result<(Self, Threads)> {
        let tallies: Arc<[Tally]> = cpus.iter().map(|_| Tally::default()).collect();
        (0..cpus.len()).for_each(|worker| beat(&tallies, worker, outlets.maps.now(), &outlets.maps));
        let mut threads = Threads { running: Vec::new(), maps: outlets.maps.clone() };
        for (number, (parts, exchange)) in parts.zip(Exchange::between(cpus.len())?).enumerate() {
            let (sender, jobs) = unbounded();
            let member = Member { jobs: sender, bell: exchange.bell().clone() };
            let worker = Worker::new(number, parts, exchange, jobs, tallies.clone(), outlets.clone());
            let id = cpus[number];
            let thread = thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                assert!(core_affinity::set_for_current(CoreId { id }), "cannot pin a worker to CPU {id}");
                worker.run();
            });
            threads.running.push((member, thread.context("cannot start a worker")?));
        }
        let members = threads.running.iter().map(|(member, _)| member.clone()).collect();
        Ok((Self { cpus: cpus.to_vec(), tallies, members }, threads))
    }

    /// Has each worker do this between two batches.
    pub fn tell_all(&self, job: impl Fn(&mut Pipeline) + Clone + Send + 'static) {
        self.members.iter().for_each(|member| member.give(Job::Run(Box::new(job.clone()))));
    }

    /// The answer of each worker that is not hung.
    pub fn ask_all<T: Send + 'static>(
        &self,
        question: impl Fn(&mut Pipeline) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        let (sender, answers) = bounded(self.members.len());
        self.tell_all(move |pipeline| drop(sender.send(question(pipeline))));
        self.members.iter().map_while(|_| answers.recv_timeout(HEARTBEAT_LASTS).ok()).collect()
    }

    pub fn total(&self, counter: impl Fn(&Tally) -> &SharedU64) -> u64 {
        self.tallies.iter().map(|tally| counter(tally).get()).sum()
    }
}

impl Threads {
    pub fn all_run(&self) -> bool {
        self.running.iter().all(|(_, thread)| !thread.is_finished())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.running.iter().for_each(|(member, _)| member.give(Job::Stop));
        for (_, thread) in self.running.drain(..) {
            // A panic has printed its own message.
            let _ = thread.join();
        }
        self.maps.settings().alive_until.set(0);
    }
}
