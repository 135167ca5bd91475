//! The thread that keeps conntrack entries for bypassed, offloaded and dropped flows. It reads the flow records by
//! itself, so the workers do nothing for it.

use std::io;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::{Firewall, say};
use crate::flow::tcp::State;
use crate::host::conntrack::{Change, Conntrack, Entry};
use crate::host::labels::Labels;
use crate::model::layout::{FLOW_HOST_NAT, FLOW_IN_USE, FLOW_REFUSED, FLOW_SKIPPED_STACK, FlowRecord};
use crate::model::{Direction, Path, Tuple, protocol};

/// The least pause between two walks over the flows. After a long walk it is four times that walk.
const PAUSE: Duration = Duration::from_millis(100);
const LOT: usize = 4096;
/// Netlink cannot set conntrack's own `[OFFLOAD]`, so label 127 stands for it.
const OFFLOAD_LABEL: u32 = 1 << 31;

/// What conntrack was last told of a slot's flow.
struct Told {
    entry: Entry,
    started: u64,
    /// In seconds on the flows' clock.
    renew_at: u64,
    /// The stack does not see its packets, and so would not notice its end.
    is_unseen: bool,
}

/// The thread ends with the firewall.
pub fn start(firewall: &Arc<Firewall>) -> io::Result<()> {
    let (conntrack, firewall) = (Conntrack::open()?, Arc::downgrade(firewall));
    let labels = Labels::switch_on()
        .inspect_err(|error| say(format_args!("warning: conntrack will hold no labels: {error}")));
    thread::Builder::new().name("mirror".into()).spawn(move || {
        let _labels = labels;
        run(conntrack, &firewall);
    })?;
    Ok(())
}

fn run(mut conntrack: Conntrack, firewall: &Weak<Firewall>) {
    let (mut told, mut failing) = (Vec::new(), false);
    while let Some(firewall) = firewall.upgrade() {
        let started = Instant::now();
        let outcome = walk(&mut conntrack, &firewall, &mut told);
        if let (Err(error), false) = (&outcome, failing) {
            say(format_args!("warning: conntrack refuses flows: {error}"));
        }
        failing = outcome.is_err();
        drop(firewall);
        thread::sleep(PAUSE.max(4 * started.elapsed()).min(10 * PAUSE));
    }
}

fn walk(conntrack: &mut Conntrack, firewall: &Firewall, told: &mut Vec<Option<Box<Told>>>) -> io::Result<()> {
    let (records, now) = (firewall.maps.index.used_records(), firewall.maps.now().secs());
    told.resize_with(records.len(), || None);
    let (mut changes, mut outcome) = (Vec::new(), Ok(()));
    for (record, told) in records.iter().zip(told) {
        let (entry, started) = (entry_of(record, firewall), record.started.get());
        let is_same = |old: &Told| {
            old.started == started && entry.is_some_and(|entry| entry.tuples == old.entry.tuples)
        };
        if let Some(old) = told.take_if(|old| !is_same(old)).filter(|old| old.is_unseen) {
            changes.push(Change::Delete { reply: old.entry.tuples[1] });
        }
        if let Some(entry) =
            entry.filter(|entry| told.as_ref().is_none_or(|old| old.entry != *entry || now >= old.renew_at))
        {
            let is_unseen = record.has(FLOW_SKIPPED_STACK) || record.path() == Path::Drop;
            *told = Some(Box::new(Told {
                entry,
                started,
                renew_at: now + u64::from(entry.seconds / 2),
                is_unseen,
            }));
            changes.push(Change::Put(entry));
        }
        if changes.len() >= LOT {
            outcome = outcome.and(conntrack.apply(changes.drain(..)));
        }
    }
    outcome.and(conntrack.apply(changes.into_iter()))
}

fn entry_of(record: &FlowRecord, firewall: &Firewall) -> Option<Entry> {
    let is_open = record.protocol.get() != protocol::TCP
        || matches!(record.tcp_state(), State::Established | State::HalfClosed);
    let is_wanted = record.path() == Path::Drop || (record.path() != Path::Inspect && is_open);
    if !record.has(FLOW_IN_USE) || record.has(FLOW_REFUSED) || !is_wanted || record.is_nested() {
        return None;
    }
    let marking = firewall.network.load().rulebook.marking;
    let [first, second, third] = marking.on(record.path()).extra;
    Some(Entry {
        tuples: tuples(record),
        // Twice as long as it may go without being renewed.
        seconds: 2 * record.timeout(&firewall.in_force.load().config.flows.timeouts).max(10),
        mark: Some((record.mark.get(), marking.mask | record.mark.get())),
        labels: Some([first, second, third, if record.path() == Path::Offload { OFFLOAD_LABEL } else { 0 }]),
    })
}

/// The stack sees xskfw's translations undone, so a flow that goes through it needs the inside tuples.
fn tuples(record: &FlowRecord) -> [Tuple; 2] {
    if record.has(FLOW_HOST_NAT) || record.side(record.opener()).hop().exit != 0 {
        return Direction::BOTH.map(|direction| record.tuple(direction));
    }
    Direction::BOTH.map(|direction| record.inside_tuple(direction))
}
