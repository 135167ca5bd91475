//! MQTT 3 and 5. A message and those that acknowledge it are a transaction, all on its sender's side.

use std::collections::BTreeMap;

use super::argument::{BOOLEANS, flags};
use super::ledger::MAX_OPEN;
use super::record::name_of;
use super::*;

pub(super) static MQTT: Protocol =
    Protocol::over_tcp(&["mqtt"], probe).parsed(FIELDS, Framed::<Mqtt>::start, describe).with(&[
        Predicate {
            names: &["mqtt.flags"],
            field: FLAGS,
            compile: |text| flags(&[("dup", 8), ("retain", 1)], text),
        },
        Predicate {
            names: &["mqtt.connect.flags"],
            field: CONNECT_FLAGS,
            compile: |text| flags(CONNECT_BITS, text),
        },
    ]);

const CONNECT: u8 = 1;
const CONNACK: u8 = 2;
const PUBLISH: u8 = 3;
const PUBACK: u8 = 4;
const PUBCOMP: u8 = 7;
const SUBSCRIBE: u8 = 8;
const SUBACK: u8 = 9;
const UNSUBSCRIBE: u8 = 10;
const UNSUBACK: u8 = 11;
const DISCONNECT: u8 = 14;
const AUTH: u8 = 15;
/// The most topics or reasons of one message that rules see.
const MAX_TOPICS: usize = 4096;

#[rustfmt::skip]
const TYPES: &[(&str, u64)] = &[
    ("unassigned", 0), ("connect", 1), ("connack", 2), ("publish", 3), ("puback", 4), ("pubrec", 5), ("pubrel", 6),
    ("pubcomp", 7), ("subscribe", 8), ("suback", 9), ("unsubscribe", 10), ("unsuback", 11), ("pingreq", 12),
    ("pingresp", 13), ("disconnect", 14), ("auth", 15),
];
const CONNECT_BITS: &[(&str, u64)] =
    &[("username", 0x80), ("password", 0x40), ("will_retain", 0x20), ("will", 4), ("clean_session", 2)];

fields! {
    events [
        "missing_connect" "missing_publish" "missing_subscribe" "missing_unsubscribe" "double_connect"
        "unintroduced_message" "invalid_qos_level" "missing_msg_id" "unassigned_msg_type" "too_many_transactions"
        "malformed_traffic"
    ];
    TYPE = named(&["mqtt.type"], TYPES);
    FLAGS = hidden(&["header flags"]).logged();
    QOS = number(&["mqtt.qos"]);
    REASON = number(&["mqtt.reason_code", "mqtt.connack.return_code"]).logged();
    VERSION = number(&["mqtt.protocol_version"]).request().logged();
    NAME = buffer(&["mqtt.connect.protocol_string"]).request();
    CONNECT_FLAGS = hidden(&["connect flags"]).request().logged();
    CLIENT = buffer(&["mqtt.connect.clientid"]).request();
    WILL_TOPIC = buffer(&["mqtt.connect.willtopic"]).request().logged();
    WILL = buffer(&["mqtt.connect.willmessage"]).request();
    USER = buffer(&["mqtt.connect.username"]).request();
    PASSWORD = buffer(&["mqtt.connect.password"]).request();
    SESSION = named(&["mqtt.connack.session_present"], BOOLEANS).request().logged();
    TOPIC = buffer(&["mqtt.publish.topic"]);
    MESSAGE = buffer(&["mqtt.publish.message"]).logged();
    SUBSCRIBED = multi(&["mqtt.subscribe.topic"]).request().logged();
    UNSUBSCRIBED = multi(&["mqtt.unsubscribe.topic"]).request().logged();
    PDU = frame(&["pdu"]);
    HEADER = frame(&["header"]);
    DATA = frame(&["data"]);
}

fn variable(reader: &mut Reader) -> Option<usize> {
    let width = reader.0.iter().take(4).position(|&byte| byte < 0x80)? + 1;
    Some(reader.take(width)?.iter().rev().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f)))
}

fn probe(opening: &Opening) -> Guess {
    let mut reader = Reader::at(opening.bytes, 1);
    match (opening.bytes[0], variable(&mut reader), reader.counted(2)) {
        (0x10, _, Some(b"MQTT" | b"MQIsdp")) => opening.sent(ToServer),
        (0x10, ..) if opening.bytes.len() < 14 => Guess::NeedMore,
        (first @ 0x10.., Some(_), _) => Guess::when(opening.uses_port(&[1883]) && first & 6 != 6),
        _ => Guess::No,
    }
}

#[derive(Default)]
struct Mqtt {
    version: u8,
    connected: bool,
    /// By the sender's direction and the packet's number; a CONNECT has number zero.
    waiting: BTreeMap<(usize, u16), u64>,
}

impl Messages for Mqtt {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        let mut reader = Reader::at(bytes, 1);
        match variable(&mut reader) {
            Some(len) => Extent::Whole(bytes.len() - reader.0.len() + len),
            None if bytes.len() < 5 => Extent::NeedMore,
            None => Extent::Invalid,
        }
    }

    fn resumes_at(&self, bytes: &[u8]) -> bool {
        // Nothing marks a message, but a topic is text and every other type has fixed flags.
        let mut body = Reader::at(bytes, 1);
        let Some(len) = variable(&mut body) else { return false };
        match (bytes[0] >> 4, bytes[0] & 15) {
            (PUBLISH, _) => body.counted(2).is_some_and(|topic| {
                topic.len() + 2 <= len
                    && str::from_utf8(topic).is_ok_and(|text| !text.contains(char::is_control))
            }),
            (kind @ 1.., flags) => {
                flags == if matches!(kind, 6 | SUBSCRIBE | UNSUBSCRIBE) { 2 } else { 0 }
                    && len <= body.0.len()
            }
            _ => false,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let (kind, qos, mut body) = (bytes[0] >> 4, bytes[0] >> 1 & 3, Reader::at(bytes, 1));
        variable(&mut body);
        ledger.frames(direction, [PDU, HEADER, DATA], bytes, bytes.len() - body.0.len());
        let topic = if kind == PUBLISH { body.counted(2) } else { None };
        let number = match kind {
            CONNECT | CONNACK => Some(0),
            PUBLISH if qos == 0 => None,
            PUBLISH..=UNSUBACK => body.u16(),
            _ => None,
        };
        let side = self.side(direction, kind, number, ledger);
        side.keep_number(TYPE, kind);
        side.raise_if(kind == PUBLISH && qos > 0 && number.is_none(), "missing_msg_id");
        if self.connected {
            side.put_number(VERSION, self.version);
        }
        side.put_number(FLAGS, bytes[0]);
        side.put_number(QOS, qos);
        topic.into_iter().for_each(|topic| side.keep(TOPIC, topic));
        match kind {
            0 => side.raise("unassigned_msg_type"),
            CONNECT => side.raise_if(self.connected, "double_connect"),
            CONNACK => self.connected = true,
            _ if !self.connected => side.raise("unintroduced_message"),
            _ => side.raise_if(qos == 3, "invalid_qos_level"),
        }
        if self.read(kind, body, side).is_none() {
            side.raise("malformed_traffic");
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_traffic");
    }

    fn held(&self) -> usize {
        self.waiting.len() * 32
    }
}

impl Mqtt {
    fn side<'a>(
        &mut self,
        direction: Direction,
        kind: u8,
        number: Option<u16>,
        ledger: &'a mut Ledger,
    ) -> &'a mut Side {
        let Some(number) = number else { return ledger.message(direction) };
        let (missing, sender) = match kind {
            CONNACK => ("missing_connect", direction.reverse()),
            SUBACK => ("missing_subscribe", direction.reverse()),
            UNSUBACK => ("missing_unsubscribe", direction.reverse()),
            6 => ("missing_publish", direction),
            PUBACK..=PUBCOMP => ("missing_publish", direction.reverse()),
            _ => {
                let id = ledger.open_one_way(direction).id;
                let oldest = (self.waiting.len() == MAX_OPEN).then(|| self.waiting.pop_first()).flatten();
                let replaced =
                    self.waiting.insert((direction.index(), number), id).map(|id| (direction.index(), id));
                for (sender, id) in oldest.map(|(key, id)| (key.0, id)).into_iter().chain(replaced) {
                    ledger.side(id, Direction::BOTH[sender]).reach(COMPLETE);
                }
                let side = ledger.side(id, direction);
                side.raise_if(oldest.is_some(), "too_many_transactions");
                return side;
            }
        };
        // The third and fourth messages of an exactly-once delivery are still to come.
        let key = (sender.index(), number);
        let is_last = !matches!(kind, 5 | 6);
        let id = if is_last { self.waiting.remove(&key) } else { self.waiting.get(&key).copied() };
        let Some(id) = id else {
            let side = ledger.message(direction);
            side.raise(missing);
            return side;
        };
        let side = ledger.side(id, sender);
        side.reach(if is_last { COMPLETE } else { side.progress().saturating_add(1) });
        side
    }

    fn pass_properties(&self, body: &mut Reader) -> Option<()> {
        if self.version < 5 { Some(()) } else { variable(body).and_then(|len| body.take(len)).map(drop) }
    }

    fn read(&mut self, kind: u8, mut body: Reader, side: &mut Side) -> Option<()> {
        match kind {
            CONNECT => return self.read_connect(body, side),
            CONNACK => side.put_number(SESSION, body.u8()? & 1),
            PUBLISH | SUBSCRIBE..=UNSUBACK => self.pass_properties(&mut body)?,
            _ => {}
        }
        match kind {
            PUBLISH => side.put(MESSAGE, body.0),
            CONNACK | PUBACK..=PUBCOMP | DISCONNECT | AUTH => {
                // Version 5 may leave out a reason of zero.
                body.u8()
                    .or((self.version >= 5).then_some(0))
                    .into_iter()
                    .for_each(|code| side.put_number(REASON, code))
            }
            SUBACK | UNSUBACK => {
                body.0.iter().take(MAX_TOPICS).for_each(|&code| side.put_number(REASON, code))
            }
            SUBSCRIBE | UNSUBSCRIBE => {
                for _ in 0..MAX_TOPICS {
                    if body.is_empty() {
                        return Some(());
                    }
                    side.put(if kind == SUBSCRIBE { SUBSCRIBED } else { UNSUBSCRIBED }, body.counted(2)?);
                    body.skip((kind == SUBSCRIBE).into());
                }
                if !body.is_empty() {
                    side.omit(&[if kind == SUBSCRIBE { SUBSCRIBED } else { UNSUBSCRIBED }]);
                }
            }
            _ => {}
        }
        Some(())
    }

    fn read_connect(&mut self, mut body: Reader, side: &mut Side) -> Option<()> {
        side.keep(NAME, body.counted(2)?);
        let [version, flags, _, _] = body.array()?;
        // Bridges between brokers set the top bit.
        self.version = version & 0x7f;
        side.put_number(VERSION, version);
        side.put_number(CONNECT_FLAGS, flags);
        self.pass_properties(&mut body)?;
        side.keep(CLIENT, body.counted(2)?);
        if flags & 4 != 0 {
            self.pass_properties(&mut body)?;
        }
        for (field, bit) in [(WILL_TOPIC, 4), (WILL, 4), (USER, 0x80), (PASSWORD, 0x40)] {
            if flags & bit != 0 {
                side.put(field, body.counted(2)?);
            }
        }
        Some(())
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    let mut reasons = side.values(REASON).map(|reason| reason.number);
    let mut first_bytes = side.values(FLAGS).map(|first| first.number);
    for kind in side.values(TYPE).map(|kind| kind.number as u8) {
        let mut message = Record::default();
        if let Some(first) = first_bytes.next() {
            message.set("qos", first >> 1 & 3);
            message.set("retain", first & 1 != 0);
            message.set("dup", first & 8 != 0);
        }
        match kind {
            CONNECT => {
                message.texts(side, &[("protocol_string", NAME), ("client_id", CLIENT), ("username", USER)]);
                message.set("protocol_version", side.number(VERSION));
                let flags = |bits| {
                    Record::of(|flags| {
                        CONNECT_BITS.iter().for_each(|(name, bit)| flags.set(name, bits & bit != 0))
                    })
                };
                message.set("flags", side.number(CONNECT_FLAGS).map(flags));
                message.set("will", Record::of(|will| will.text("topic", side.bytes(WILL_TOPIC))));
            }
            CONNACK => {
                message.set("session_present", side.number(SESSION).map(|present| present != 0));
                message.set("return_code", reasons.next());
            }
            PUBLISH => message.texts(side, &[("topic", TOPIC), ("message", MESSAGE)]),
            SUBSCRIBE => {
                let topic = |topic: Value| Record::of(|one| one.text("topic", topic.bytes));
                message.set("topics", side.values(SUBSCRIBED).map(topic).collect::<Vec<_>>());
            }
            UNSUBSCRIBE => message.list("topics", side, UNSUBSCRIBED),
            SUBACK => message.set("qos_granted", reasons.by_ref().collect::<Vec<_>>()),
            UNSUBACK => message.set("reason_codes", reasons.by_ref().collect::<Vec<_>>()),
            _ => message.set("reason_code", reasons.next()),
        }
        record.set(name_of(TYPES, kind).unwrap_or_default(), message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{counted, holds, tcp};

    fn packet(first: u8, body: &[u8]) -> Vec<u8> {
        [&[first], &counted(1, body)[..]].concat()
    }

    #[test]
    fn joins_messages_with_their_acknowledgements() {
        let connect = packet(0x10, b"\0\x04MQTT\x05\x82\0\0\0\0\x02me\0\x03ann");
        let later =
            [packet(0x32, b"\0\x01t\0\x07\0hello"), packet(0x82, b"\0\x08\0\0\x01a\0\0\x01b\0")].concat();
        let answers =
            [packet(0x90, b"\0\x08\0\0\x87"), packet(0x40, b"\0\x07"), packet(0x40, b"\0\x09")].concat();
        let seen = tcp(
            8000,
            &[
                (ToServer, &connect),
                (ToClient, &packet(0x20, b"\0\0\0")),
                (ToServer, &later),
                (ToClient, &answers),
            ],
        );
        assert_eq!(
            seen.request("mqtt.type"),
            ["connect", "connack", "publish", "puback", "subscribe", "suback"]
        );
        assert_eq!(
            [seen.request("mqtt.connect.username"), seen.request("mqtt.publish.message")],
            [["ann"], ["hello"]]
        );
        assert_eq!(seen.request("mqtt.subscribe.topic"), ["a", "b"]);
        assert_eq!(seen.request("mqtt.reason_code"), ["0", "0", "0", "135"]);
        assert_eq!(seen.events(), ["missing_publish"]);
        let test = |argument| holds(&MQTT, "mqtt.connect.flags", argument, b"", 0x82);
        assert!(test("username,!password") && !test("username,will"));
    }

    #[test]
    fn reads_a_bridge() {
        let connect = packet(0x10, b"\0\x04MQTT\x84\x02\0\0\0\x02me");
        let seen = tcp(1883, &[(ToServer, &connect), (ToServer, &packet(0x30, b"\0\x01thello"))]);
        assert_eq!(
            [seen.request("mqtt.connect.clientid"), seen.request("mqtt.publish.message")],
            [["me"], ["hello"]]
        );
    }
}
