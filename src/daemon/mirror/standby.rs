//! Follows the entries that conntrackd brings from the other node.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ahash::{HashMap, HashSet};

use super::entry::{Terms, Turn};
use super::{Keeper, Mirror, Told};
use crate::daemon::Firewall;
use crate::flow::Slot;
use crate::host::conntrack::{Entry, Event, Events};
use crate::model::layout::{FLOW_INTRODUCED, FLOW_REFUSED, FlowRecord};
use crate::model::{Direction, Timestamp, Tuple};
use crate::pipeline::{Connection, totals};

/// How many flows the workers are given at once, so that forwarding never waits long.
const LOT: usize = 256;
const EVENTS_AT_ONCE: usize = 8192;
/// Events that follow one another are left to gather for so long, so that each does not wake every worker.
const GATHERING: Duration = Duration::from_millis(2);
/// A flow without a packet may be so young because a worker is about to count the first.
const OPENING: Duration = Duration::from_millis(100);
/// A node that forwarded a shared flow so few seconds before it started again lacks nothing.
const STILL_ACTIVE: u32 = 5;

pub struct Standby {
    events: Events,
    has_missed_some: bool,
}

impl Standby {
    pub fn new(events: Events) -> Self {
        Self { events, has_missed_some: true }
    }

    /// Acts on what is heard within `time`, and reads the whole table if that is called for.
    pub fn listen(
        &mut self,
        mirror: &mut Mirror,
        firewall: &Weak<Firewall>,
        time: Duration,
    ) -> io::Result<()> {
        let start = Instant::now();
        loop {
            let heard = self.events.wait(time.saturating_sub(start.elapsed()), EVENTS_AT_ONCE);
            let Some(firewall) = firewall.upgrade() else { return Ok(()) };
            let Some(pair) = &firewall.pair else { return Ok(()) };
            self.has_missed_some |= pair.take_wish_to_read();
            if !heard.as_ref().is_ok_and(Vec::is_empty) {
                pair.note_news();
            }
            match heard {
                Ok(events) if !self.has_missed_some => {
                    let are_few = (1..LOT).contains(&events.len());
                    self.has_missed_some = !mirror.follow(&firewall, events);
                    std::thread::sleep(if are_few { GATHERING } else { Duration::ZERO });
                }
                _ => {
                    self.has_missed_some = true;
                    self.events.discard();
                    self.has_missed_some = !mirror.read_table(&firewall)?;
                }
            }
            if start.elapsed() >= time {
                return Ok(());
            }
        }
    }
}

impl Mirror {
    /// Returns whether every worker has done its part, as do the others here.
    fn read_table(&mut self, firewall: &Firewall) -> io::Result<bool> {
        let (index, now) = (&firewall.maps.index, firewall.maps.now().secs() as u32);
        let entries = self.conntrack.connections()?;
        let terms = Terms::of(firewall);
        let outside =
            |entry: &Entry| terms.connection(entry).map_or(entry.tuples, |connection| connection.tuples);
        let listed: HashSet<_> =
            entries.iter().filter_map(|entry| slot_of(firewall, &outside(entry))).collect();
        let was_active = |entry: &Entry| {
            let record = slot_of(firewall, &entry.tuples).map(|slot| index.record(slot));
            let is_recent = |seen: u32| seen.abs_diff(now) <= STILL_ACTIVE;
            super::is_shared(entry)
                && record
                    .is_some_and(|record| totals(record).packets > 0 && is_recent(record.last_seen.get()))
        };
        if self.told.is_empty() && entries.iter().any(was_active) {
            firewall.pair.iter().for_each(super::Pair::declare_ready);
        }
        let unlisted = index.flows().map(|(slot, _)| slot).filter(|slot| !listed.contains(slot));
        let (gone, own): (Vec<_>, Vec<_>) = unlisted.partition(|&slot| self.is_theirs(firewall, slot));
        own.into_iter().for_each(|slot| self.tell_again(firewall, slot));
        let ended = end(firewall, gone);
        Ok(self.follow(firewall, entries.into_iter().map(Event::Put).collect()) && ended)
    }

    fn follow(&mut self, firewall: &Firewall, events: Vec<Event>) -> bool {
        let (index, terms) = (&firewall.maps.index, Terms::of(firewall));
        let original = |event: &Event| match event {
            Event::Put(Entry { tuples, .. }) | Event::Deleted(tuples) => tuples[0],
        };
        let latest: HashMap<_, _> = events.into_iter().map(|event| (original(&event), event)).collect();
        let (mut over, mut wanted) = (Vec::new(), Vec::new());
        for event in latest.into_values() {
            let entry = match event {
                Event::Put(entry) => entry,
                Event::Deleted(tuples) => {
                    match slot_of(firewall, &tuples) {
                        Some(slot) if self.is_theirs(firewall, slot) => over.push(slot),
                        slot => slot.into_iter().for_each(|slot| self.tell_again(firewall, slot)),
                    }
                    continue;
                }
            };
            let Some(connection) = terms.connection(&entry) else { continue };
            let mut is_news = true;
            for found in connection.tuples.iter().filter_map(|tuple| index.find(tuple, 0)) {
                let (slot, record) = (found.slot, index.record(found.slot));
                let is_theirs = self.is_theirs(firewall, slot);
                if connection.is_held_in(record) {
                    let is_handed_on = |told: &Told| Turn::of(&entry) == Turn::of(&told.entry).next();
                    is_news &= is_theirs || self.told_of(firewall, slot).is_none_or(is_handed_on);
                } else if is_theirs
                    || record.is_closing()
                    || record.has(FLOW_REFUSED)
                    || is_only_picked_up(record)
                {
                    over.push(slot);
                }
            }
            if is_news {
                wanted.push((entry, connection));
            }
        }
        let ended = end(firewall, over);
        wanted.chunks(LOT).all(|lot| self.stand_by(firewall, lot)) && ended
    }

    fn stand_by(&mut self, firewall: &Firewall, lot: &[(Entry, Connection)]) -> bool {
        let connections: Arc<[_]> = lot.iter().map(|&(_, connection)| connection).collect();
        let now = firewall.maps.now();
        let answers = firewall.crew.ask_all(move |pipeline| {
            let take = |(number, connection)| {
                let held = pipeline.stand_by(connection, now)?.map(|slot| {
                    let record = pipeline.index().record(slot);
                    (slot, record.started.get(), totals(record).packets)
                });
                Some((number, held))
            };
            connections.iter().enumerate().filter_map(take).collect::<Vec<_>>()
        });
        self.told.resize_with(firewall.maps.index.used_records().len().max(self.told.len()), || None);
        for &(number, held) in answers.iter().flatten() {
            match held {
                Some((slot, started, packets)) => {
                    let told = Told { entry: lot[number].0, started, keeper: Keeper::There { packets } };
                    self.told[slot.index()] = Some(Box::new(told));
                }
                None => firewall.pair.iter().for_each(super::Pair::count_refusal),
            }
        }
        answers.len() == firewall.crew.cpus.len()
    }

    fn told_of(&self, firewall: &Firewall, slot: Slot) -> Option<&Told> {
        let started = firewall.maps.index.record(slot).started.get();
        self.told.get(slot.index())?.as_deref().filter(|told| told.started == started)
    }

    /// Whether the flow is only held ready here.
    fn is_theirs(&self, firewall: &Firewall, slot: Slot) -> bool {
        let seen = totals(firewall.maps.index.record(slot)).packets;
        match self.told_of(firewall, slot) {
            Some(told) => matches!(told.keeper, Keeper::There { packets } if packets == seen),
            None => {
                let started = Timestamp(firewall.maps.index.record(slot).started.get());
                seen == 0 && firewall.maps.now().since(started) > OPENING
            }
        }
    }

    fn tell_again(&mut self, firewall: &Firewall, slot: Slot) {
        if let Some(Some(told)) = self.told.get_mut(slot.index())
            && let Keeper::Here { renew_at, .. } = &mut told.keeper
        {
            *renew_at = firewall.maps.now().secs();
        }
    }
}

/// An entry that arrives while no process holds room for labels has none, so the next start takes it for the host's.
fn is_only_picked_up(record: &FlowRecord) -> bool {
    record.has(FLOW_INTRODUCED) && totals(record).packets == 0
}

/// Either tuple of an entry may be an inside one, which no packet arrives with.
fn slot_of(firewall: &Firewall, tuples: &[Tuple; 2]) -> Option<Slot> {
    let index = &firewall.maps.index;
    tuples.iter().filter_map(|tuple| index.find(tuple, 0)).map(|found| found.slot).find(|&slot| {
        let [original, reply] = tuples;
        let record = index.record(slot);
        let own = Direction::BOTH.map(|direction| record.tuple(direction));
        own == *tuples
            || (*reply == original.reverse() && record.inside_tuple(Direction::ToServer) == *original)
    })
}

fn end(firewall: &Firewall, slots: Vec<Slot>) -> bool {
    let (index, now) = (&firewall.maps.index, firewall.maps.now());
    slots.chunks(LOT).all(|lot| {
        let flows: Arc<[_]> = lot.iter().map(|&slot| (slot, index.record(slot).started.get())).collect();
        let answers = firewall.crew.ask_all(move |pipeline| {
            flows.iter().for_each(|&(slot, started)| pipeline.stand_down(slot, started, now));
        });
        answers.len() == firewall.crew.cpus.len()
    })
}
