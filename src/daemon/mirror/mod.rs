//! The thread that keeps conntrack entries for flows, and on a node of a pair flows for the other node's
//! entries. It reads the flow records by itself, so the workers do nothing for the entries.

mod entry;
mod pair;
mod standby;

use std::io;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

pub use entry::is_shared;
pub use pair::{Notice, Pair, Readiness, Standing};

use super::{Firewall, say};
use crate::host::conntrack::{Change, Conntrack, Entry};
use crate::host::labels::Labels;
use crate::model::Path;
use crate::model::layout::{FLOW_HOST_NAT, FLOW_IN_USE, FLOW_SKIPPED_STACK, FlowRecord};
use crate::pipeline::totals;
use entry::{Terms, Turn};
use standby::Standby;

/// The least pause between two walks over the flows. After a long walk it is four times that walk.
const PAUSE: Duration = Duration::from_millis(100);
const LOT: usize = 4096;

/// What conntrack holds for a slot's flow.
struct Told {
    entry: Entry,
    started: u64,
    keeper: Keeper,
}

#[derive(Clone, Copy)]
enum Keeper {
    Here {
        /// In seconds on the flows' clock.
        renew_at: u64,
        /// The stack does not see its packets, and so would not notice its end.
        is_unseen: bool,
    },
    /// The other node keeps the entry, until the flow has more packets here than these.
    There { packets: i64 },
}

struct Mirror {
    conntrack: Conntrack,
    /// By slot.
    told: Vec<Option<Box<Told>>>,
}

/// The thread ends with the firewall.
pub(super) fn start(firewall: &Arc<Firewall>) -> io::Result<()> {
    let mirror = Mirror { conntrack: Conntrack::open()?, told: Vec::new() };
    let standby = firewall.pair.as_ref().map(|_| mirror.conntrack.events().map(Standby::new)).transpose()?;
    let labels = match Labels::switch_on() {
        Err(error) if standby.is_some() => {
            return Err(io::Error::other(format!("it has no labels: {error}")));
        }
        labels => {
            labels.inspect_err(|error| say(format_args!("warning: conntrack will hold no labels: {error}")))
        }
    };
    let firewall = Arc::downgrade(firewall);
    thread::Builder::new().name("mirror".into()).spawn(move || {
        let _labels = labels;
        mirror.run(standby, &firewall);
    })?;
    Ok(())
}

impl Mirror {
    fn run(mut self, mut standby: Option<Standby>, firewall: &Weak<Firewall>) {
        let (mut failing, mut pause) = (false, Duration::ZERO);
        loop {
            let heard = match &mut standby {
                Some(standby) => standby.listen(&mut self, firewall, pause),
                None => {
                    thread::sleep(pause);
                    Ok(())
                }
            };
            let (Some(firewall), started) = (firewall.upgrade(), Instant::now()) else { return };
            let outcome = heard.and(self.walk(&firewall));
            if let (Err(error), false) = (&outcome, failing) {
                say(format_args!("warning: conntrack refuses flows: {error}"));
            }
            failing = outcome.is_err();
            pause = (4 * started.elapsed()).clamp(PAUSE, 10 * PAUSE);
        }
    }

    fn walk(&mut self, firewall: &Firewall) -> io::Result<()> {
        let (index, now, terms) = (&firewall.maps.index, firewall.maps.now().secs(), Terms::of(firewall));
        let records = index.used_records();
        self.told.resize_with(records.len().max(self.told.len()), || None);
        let (mut changes, mut outcome, mut here, mut there) = (Vec::new(), Ok(()), 0, 0);
        for (record, told) in records.iter().zip(&mut self.told) {
            let (started, packets) = (record.started.get(), totals(record).packets);
            let same = told.as_deref().filter(|old| old.started == started && record.has(FLOW_IN_USE));
            let turn = match same.map(|old| (old.keeper, Turn::of(&old.entry))) {
                Some((Keeper::There { packets: earlier }, _)) if packets == earlier => None,
                Some((Keeper::There { .. }, turn)) => Some(turn.next()),
                Some((Keeper::Here { .. }, turn)) => Some(turn),
                None => Some(Turn::default()),
            };
            let entry = turn.filter(|_| packets > 0).and_then(|turn| terms.entry(record, turn));
            let is_theirs = same.is_some_and(|old| matches!(old.keeper, Keeper::There { .. }));
            if is_theirs && entry.is_none() && !record.is_closing() {
                there += 1;
                continue;
            }
            let is_known = same.zip(entry).is_some_and(|(old, entry)| old.entry.tuples == entry.tuples);
            if let Some(old) = told.take_if(|_| !is_known) {
                let reply = old.entry.tuples[1];
                let is_reused = || {
                    let heir = index.find(&reply, 0).map(|found| index.record(found.slot));
                    let entry = heir.and_then(|heir| terms.entry(heir, Turn::default()));
                    entry.is_some_and(|entry| entry.tuples[1] == reply)
                };
                if (is_theirs || matches!(old.keeper, Keeper::Here { is_unseen: true, .. })) && !is_reused() {
                    changes.push(Change::Delete { reply });
                }
            }
            if let Some(entry) = entry {
                here += u64::from(is_shared(&entry));
                tell(record, entry, told, now, &mut changes);
            }
            if changes.len() >= LOT {
                outcome = outcome.and(self.conntrack.apply(changes.drain(..)));
            }
        }
        outcome = outcome.and(self.conntrack.apply(changes.into_iter()));
        firewall.pair.iter().for_each(|pair| pair.count(here, there));
        outcome
    }
}

/// Puts the entry, unless conntrack has it and it is fresh.
fn tell(
    record: &FlowRecord,
    entry: Entry,
    told: &mut Option<Box<Told>>,
    now: u64,
    changes: &mut Vec<Change>,
) {
    let is_fresh = |old: &Told| {
        old.entry == entry && matches!(old.keeper, Keeper::Here { renew_at, .. } if now < renew_at)
    };
    if told.as_deref().is_some_and(is_fresh) {
        return;
    }
    let [original, reply] = entry.tuples;
    if is_shared(&entry) && reply != original.reverse() && !record.has(FLOW_HOST_NAT) {
        changes.extend(told.is_none().then_some(Change::DeleteOriginal(original)));
        changes.push(Change::PutTranslated(entry));
    } else {
        changes.push(Change::Put(entry));
    }
    let is_unseen = record.has(FLOW_SKIPPED_STACK) || record.path() == Path::Drop || is_shared(&entry);
    let keeper = Keeper::Here { renew_at: now + u64::from(entry.seconds / 2), is_unseen };
    *told = Some(Box::new(Told { entry, started: record.started.get(), keeper }));
}
