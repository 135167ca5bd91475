//! The thread that makes the system calls that the pipeline asks for.

use std::io;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Sender, bounded};

use super::say;
use crate::config::Timeouts;
use crate::flow::FlowIndex;
use crate::host::conntrack::{Change, Conntrack, Entry};
use crate::host::{bridge, neighbour};
use crate::model::Direction;
use crate::model::layout::{FLOW_INTRODUCED, FLOW_NAT_CLIENT, FLOW_NAT_SERVER, FlowRecord};
use crate::pipeline::Request;

const QUEUE: usize = 4096;

/// The thread ends with the last sender.
pub fn start(index: Arc<FlowIndex>, timeouts: Timeouts) -> io::Result<Sender<Request>> {
    let (sender, requests) = bounded(QUEUE);
    thread::Builder::new().name("clerk".into()).spawn(move || {
        for request in requests {
            match request {
                Request::Introduce(slot) if index.record(slot).has(FLOW_INTRODUCED) => {}
                Request::Introduce(slot) => introduce([index.record(slot)].into_iter(), &timeouts),
                // It fails only for a port that is down or gone, whose flows are being planned again.
                Request::KeepNeighbour { ifindex, address } => drop(neighbour::refresh(ifindex, address)),
                Request::KeepStation { ifindex, station } => drop(bridge::refresh(ifindex, station)),
            }
        }
    })?;
    Ok(sender)
}

/// Gives conntrack an entry for each flow, so that the host's rules do not call its packets invalid.
pub fn introduce<'a>(flows: impl Iterator<Item = &'a FlowRecord>, timeouts: &Timeouts) {
    let flows: Vec<_> = flows.collect();
    if flows.is_empty() {
        return;
    }
    let changes = |flow: &&FlowRecord| {
        let (tuples, answer) =
            (Direction::BOTH.map(|direction| flow.inside_tuple(direction)), flow.tuple(Direction::ToClient));
        // A mirrored entry has the outside tuples, which the stack will not see.
        let outside = flow.has(FLOW_NAT_CLIENT | FLOW_NAT_SERVER).then_some(Change::Delete { reply: answer });
        outside.into_iter().chain([Change::Put(Entry {
            is_answered: flow.is_established(),
            tuples,
            seconds: flow.timeout(timeouts),
            mark: None,
            labels: None,
        })])
    };
    if let Err(error) =
        Conntrack::open().and_then(|mut conntrack| conntrack.apply(flows.iter().flat_map(changes)))
    {
        say(format_args!("warning: conntrack refuses open flows, so the host's rules may cut them: {error}"));
    }
    flows.iter().for_each(|flow| flow.note_introduced());
}
