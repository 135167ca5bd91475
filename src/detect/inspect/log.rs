//! The EVE records of finished transactions.

use serde_json::{Map, Value};

use crate::app::{App, Transaction};
use crate::detect::eval::Packet;
use crate::detect::rule::ProtocolSet;
use crate::model::{AlertSource, Direction, Event, Happening};

/// Call it just before `app` settles the packet's direction, which frees these transactions.
#[inline]
pub(super) fn finished(app: &App, packet: &Packet, logged: ProtocolSet, events: &mut Vec<Event>) {
    if logged != ProtocolSet::NONE {
        let spent = app.transactions().filter(|transaction| transaction.is_spent_after(packet.direction));
        spent.for_each(|transaction| record(transaction, packet, logged, events));
    }
}

pub(super) fn record(
    transaction: &Transaction,
    packet: &Packet,
    logged: ProtocolSet,
    events: &mut Vec<Event>,
) {
    if !logged.meets(ProtocolSet::only(transaction.protocol)) {
        return;
    }
    let kind = transaction.protocol.get().record_name();
    let Some(description) = transaction.description() else { return };
    let from_client =
        if packet.direction == Direction::ToServer { *packet.tuple() } else { packet.tuple().reverse() };
    let mut add = |id: Option<u64>, description| {
        let id = id.map(|id| ("tx_id".into(), id.into()));
        events.push(Event {
            time: packet.time,
            tuple: from_client,
            vlans: packet.headers.vlans,
            flow: packet.flow.copied(),
            source: AlertSource::FlowEnd,
            what: Happening::Described(
                kind,
                id.into_iter().chain([(kind.into(), description)]).chain(transaction.companions()).collect(),
            ),
        });
    };
    match kind {
        "dns" => dns_messages(description).for_each(|message| add(None, message)),
        "tls" => add(None, description.into()),
        _ => add(Some(transaction.logged_id), description.into()),
    }
}

/// An alert has all of a message's questions in a list, but each has a record of its own.
fn dns_messages(description: Map<String, Value>) -> impl Iterator<Item = Value> {
    let parts = description.into_values().flat_map(|part| match part {
        Value::Array(questions) => questions,
        answer => vec![answer],
    });
    parts.map(|mut message| {
        message["version"] = 2.into();
        message
    })
}
