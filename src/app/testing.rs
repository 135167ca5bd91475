//! Runs conversations through [`App`] for the parsers' tests.

use std::collections::BTreeMap;

use super::*;
use crate::config::Reassembly;
use crate::flow::stream::Limits;
use crate::model::{Tuple, protocol};

pub type Conversation<'a> = [(Direction, &'a [u8])];

/// Everything that rules could have read in a flow.
#[derive(Debug, Default, PartialEq)]
pub struct Seen {
    /// By transaction, direction and field.
    values: BTreeMap<(u64, usize, &'static str), Vec<Vec<u8>>>,
    pub records: BTreeMap<u64, serde_json::Value>,
    pub protocol: Option<&'static str>,
    pub phase: Phase,
    pub limits_hit: u32,
}

impl Seen {
    pub fn raw(&self, direction: Direction, name: &str) -> Vec<&[u8]> {
        let fields =
            self.values.iter().filter(|((_, side, field), _)| *side == direction.index() && *field == name);
        fields.flat_map(|(_, values)| values).map(Vec::as_slice).collect()
    }

    /// A field's values in all transactions, as text; a number is its name or its digits.
    pub fn texts(&self, direction: Direction, name: &str) -> Vec<String> {
        self.raw(direction, name).into_iter().map(|value| String::from_utf8_lossy(value).into()).collect()
    }

    pub fn request(&self, name: &str) -> Vec<String> {
        self.texts(ToServer, name)
    }

    pub fn response(&self, name: &str) -> Vec<String> {
        self.texts(ToClient, name)
    }

    pub fn events(&self) -> Vec<String> {
        [self.request("app-layer-event"), self.response("app-layer-event")].concat()
    }

    fn read(&mut self, app: &mut App, limits: &Limits) {
        for transaction in app.transactions() {
            for direction in Direction::BOTH.into_iter().filter(|&side| transaction.side(side).is_changed()) {
                for (id, field) in transaction.protocol.get().fields.iter().enumerate() {
                    let values = transaction.side(direction).values(id as FieldId);
                    let values: Vec<_> = values.map(|value| show(field, &value)).collect();
                    if !values.is_empty() {
                        self.values.insert((transaction.id, direction.index(), field.name()), values);
                    }
                }
                self.records.insert(transaction.id, transaction.describe(direction).to_map().into());
            }
        }
        Direction::BOTH.into_iter().for_each(|direction| assert!(app.settle(direction, limits)));
        (self.protocol, self.phase) = (app.protocol().map(|id| id.get().name()), app.phase());
        self.limits_hit += app.take_limits_hit();
    }
}

fn show(field: &Field, value: &Value) -> Vec<u8> {
    match field.kind {
        Kind::Number(names) => {
            let name = record::name_of(names, value.number);
            assert!(
                name.is_some() || field.name() != "app-layer-event",
                "an event is missing from its table"
            );
            name.map_or_else(|| value.number.to_string(), String::from).into()
        }
        Kind::Hidden if value.bytes.is_empty() => value.number.to_string().into(),
        _ => value.bytes.into(),
    }
}

/// One flow, with every field wanted.
pub struct Flow {
    app: App,
    needs: Needs,
    limits: Limits,
    seen: Seen,
}

impl Flow {
    pub fn new(protocol: u8, port: u16, frames: bool) -> Self {
        let needs = Needs::everything(frames);
        let app =
            App::new(&Tuple { src_port: 40_000, dst_port: port, protocol, ..Tuple::default() }, ToServer);
        Self { app, needs, limits: Limits::new(&Reassembly::default()), seen: Seen::default() }
    }

    pub fn tcp(port: u16) -> Self {
        Self::new(protocol::TCP, port, false)
    }

    pub fn send(mut self, direction: Direction, bytes: &[u8]) -> Self {
        self.app.feed(direction, bytes, &self.needs);
        self.seen.read(&mut self.app, &self.limits);
        self
    }

    pub fn lose(mut self, direction: Direction, len: u64) -> Self {
        self.app.gap(direction, len);
        self
    }

    /// Its share of the memory cap.
    pub fn charged(&self) -> usize {
        self.limits.budget.used()
    }

    pub fn play(self, conversation: &Conversation) -> Seen {
        let mut flow =
            conversation.iter().fold(self, |flow, (direction, bytes)| flow.send(*direction, bytes));
        Direction::BOTH.into_iter().for_each(|direction| flow.app.close(direction));
        flow.seen.read(&mut flow.app, &flow.limits);
        flow.seen
    }
}

/// Plays a TCP conversation, and checks that neither other cuts nor damage upset the parser.
pub fn tcp(port: u16, conversation: &Conversation) -> Seen {
    let whole = Flow::tcp(port).play(conversation);
    let mut random = fastrand::Rng::with_seed(port.into());
    for longest in [1, 2, 7, 40, 300] {
        let mut pieces = Vec::new();
        for &(direction, bytes) in conversation {
            let mut reader = Reader(bytes);
            while !reader.is_empty() {
                pieces.push((direction, reader.take_up_to(random.usize(1..=longest))));
            }
        }
        let cut = Flow::tcp(port).play(&pieces);
        for (key, values) in &whole.values {
            assert_eq!(cut.values.get(key), Some(values), "{key:?} in pieces of up to {longest} bytes");
        }
        assert_eq!(cut, whole);
    }
    damage(protocol::TCP, port, conversation);
    whole
}

/// Plays datagrams, and checks that damage does not upset the parser.
pub fn udp(port: u16, conversation: &Conversation) -> Seen {
    damage(protocol::UDP, port, conversation);
    Flow::new(protocol::UDP, port, false).play(conversation)
}

/// Nothing may panic or hang, whatever is changed, cut off or lost.
fn damage(protocol: u8, port: u16, conversation: &Conversation) {
    let mut random = fastrand::Rng::with_seed(7);
    let rounds = std::env::var("XSKFW_DAMAGE_ROUNDS").map_or(200, |rounds| rounds.parse().expect("a number"));
    for _ in 0..rounds {
        let mut flow = Flow::new(protocol, port, random.bool());
        for &(direction, bytes) in conversation {
            let mut bytes = bytes.to_vec();
            for _ in 0..random.usize(..4) {
                let at = random.usize(..bytes.len());
                match random.u8(..12) {
                    0 => bytes.truncate(at + 1),
                    1 => bytes.insert(at, random.u8(..)),
                    2 if protocol == protocol::TCP => flow = flow.lose(direction, at as u64 + 1),
                    3..6 => bytes[at] = [0, 1, 0x7f, 0x80, 0xff, b'\n'][random.usize(..6)],
                    _ => bytes[at] = random.u8(..),
                }
            }
            let (first, second) = bytes.split_at(random.usize(..=bytes.len()) * random.usize(..2));
            flow = flow.send(direction, first).send(direction, second);
        }
        flow.play(&[]);
    }
}

/// The bytes after their big-endian length.
pub fn counted(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

/// An ASN.1 element.
pub fn ber(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[tag, 0x82], &counted(2, &parts.concat())[..]].concat()
}

/// Whether the keyword holds for a value.
pub fn holds(protocol: &Protocol, keyword: &str, argument: &str, bytes: &[u8], number: u64) -> bool {
    let predicate = protocol.predicates.iter().find(|predicate| predicate.names.contains(&keyword));
    let test = (predicate.expect("a keyword").compile)(argument).expect("a valid argument");
    test(&Value { bytes, number, ..Value::default() }, crate::model::Timestamp(1_700_000_000_000_000_000))
}

#[test]
fn the_tables_are_consistent() {
    for protocol in PROTOCOLS {
        assert!(protocol.fields.len() <= FieldSet::BITS as usize, "{}", protocol.name());
        assert!(
            protocol.predicates.iter().all(|predicate| usize::from(predicate.field) < protocol.fields.len())
        );
        for (id, field) in protocol.fields.iter().enumerate() {
            assert_eq!(protocol.field(field.name()), Some(id as FieldId), "{}", field.name());
        }
    }
}
