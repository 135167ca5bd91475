//! DNS over UDP and TCP, and multicast DNS. Each message is a transaction.

mod message;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::net::IpAddr;

use message::{Entry, HEADER, Message, Section};

use super::record::name_of;
use super::*;
use crate::model::json::{Members, Text, Word};

pub(super) static DNS: Protocol = Protocol::over_tcp(&["dns"], probe).and_udp().served_on(53).parsed(
    FIELDS,
    Framed::<Dns>::start,
    describe,
);

pub(super) static MDNS: Protocol = Protocol::over_udp(&["mdns"], |opening| {
    Guess::when(
        opening.server_port == MDNS_PORT && is_plausible(opening.bytes, opening.bytes.len()).is_some(),
    )
})
.parsed(multicast::FIELDS, Framed::<Multicast>::start, describe);

const MDNS_PORT: u16 = 5353;
/// NetBIOS names, multicast DNS and LLMNR borrow the format.
const LOOKALIKE_PORTS: [u16; 3] = [137, MDNS_PORT, 5355];
/// The most entries of one message that rules see. Only one that is stuffed with questions can hold more.
const MAX_ENTRIES: usize = 6000;
/// The most of one section that are logged.
const MAX_LOGGED: usize = 1024;

#[rustfmt::skip]
const TYPES: &[(&str, u64)] = &[
    ("A", 1), ("NS", 2), ("MD", 3), ("MF", 4), ("CNAME", 5), ("SOA", 6), ("MB", 7), ("MG", 8), ("MR", 9),
    ("NULL", 10), ("WKS", 11), ("PTR", 12), ("HINFO", 13), ("MINFO", 14), ("MX", 15), ("TXT", 16), ("RP", 17),
    ("AFSDB", 18), ("X25", 19), ("ISDN", 20), ("RT", 21), ("NSAP", 22), ("NSAPPTR", 23), ("SIG", 24),
    ("KEY", 25), ("PX", 26), ("GPOS", 27), ("AAAA", 28), ("LOC", 29), ("NXT", 30), ("SRV", 33), ("ATMA", 34),
    ("NAPTR", 35), ("KX", 36), ("CERT", 37), ("A6", 38), ("DNAME", 39), ("OPT", 41), ("APL", 42), ("DS", 43),
    ("SSHFP", 44), ("IPSECKEY", 45), ("RRSIG", 46), ("NSEC", 47), ("DNSKEY", 48), ("DHCID", 49), ("NSEC3", 50),
    ("NSEC3PARAM", 51), ("TLSA", 52), ("HIP", 55), ("CDS", 59), ("CDNSKEY", 60), ("SVCB", 64), ("HTTPS", 65),
    ("SPF", 99), ("TKEY", 249), ("TSIG", 250), ("IXFR", 251), ("AXFR", 252), ("MAILA", 254), ("ANY", 255),
    ("URI", 256), ("CAA", 257),
];
#[rustfmt::skip]
const RCODES: &[(&str, u64)] = &[
    ("NOERROR", 0), ("FORMERR", 1), ("SERVFAIL", 2), ("NXDOMAIN", 3), ("NOTIMP", 4), ("REFUSED", 5),
    ("YXDOMAIN", 6), ("YXRRSET", 7), ("NXRRSET", 8), ("NOTAUTH", 9), ("NOTZONE", 10),
];

fields! {
    events [
        "malformed_data" "not_request" | "not_a_request" "not_response" | "not_a_response" "z_flag_set"
        "invalid_opcode" "name_too_long" "infinite_loop" "too_many_labels" "invalid_additionals"
        "invalid_authorities"
    ];
    WIRE = hidden(&["message"]);
    QUESTIONS = multi(&["dns.queries.rrname", "dns.query.name"]);
    ANSWERS = multi(&["dns.answers.rrname", "dns.answer.name"]);
    AUTHORITIES = multi(&["dns.authorities.rrname"]);
    ADDITIONALS = multi(&["dns.additionals.rrname"]);
    ANY_NAME = multi(&["dns.response.rrname"]).response();
    QUERY = multi(&["dns.query", "dns_query"]).request();
    OPCODE = number(&["dns.opcode"]);
    RCODE = named(&["dns.rcode"], RCODES);
    TYPE = named(&["dns.rrtype"], TYPES);
    PDU = frame(&["pdu"]);
}

mod multicast {
    use super::{Field, buffer, multi};

    /// In the order of DNS's own.
    pub static FIELDS: &[Field] = &[
        Field { ..super::FIELDS[0] },
        Field { kind: super::Kind::Hidden, ..buffer(&["message"]) },
        multi(&["mdns.queries.rrname"]),
        multi(&["mdns.answers.rrname"]),
        multi(&["mdns.authorities.rrname"]),
        multi(&["mdns.additionals.rrname"]),
        multi(&["mdns.response.rrname"]),
    ];
}

/// Takes the start of a message of `len` bytes.
fn is_plausible(bytes: &[u8], len: usize) -> Option<Message<'_>> {
    let message = Message::parse(bytes)?;
    let count = message.entry_count();
    (HEADER + 2 * count <= len && (count > 0 || len == HEADER)).then_some(message)
}

fn probe(opening: &Opening) -> Guess {
    let mut reader = Reader(opening.bytes);
    let len = if opening.tcp { reader.u16().map_or(usize::MAX, usize::from) } else { opening.bytes.len() };
    let (bytes, usual_port) = (reader.take_up_to(len), opening.uses_port(&[53]));
    // Elsewhere it takes an ordinary question, whole, and nothing left over.
    let ordinary =
        |message: &Message| message.opcode() == 0 && message.counts[0] == 1 && message.counts[3] <= 2;
    let exact = |message: &Message| {
        let mut entries = message.entries();
        let question = entries.next().filter(|question| question.class == 1);
        question.is_some_and(|question| entries.last().unwrap_or(question).end == len)
    };
    match is_plausible(bytes, len) {
        None if bytes.len() < HEADER.min(len) && (usual_port || opening.bytes[0] == 0) => Guess::NeedMore,
        Some(message) if usual_port || ordinary(&message) && !opening.uses_port(&LOOKALIKE_PORTS) => {
            if usual_port || exact(&message) {
                // An answer sent to the service must not turn the flow round, and so hide the questions after it.
                let is_to_service = opening.server_port == 53 && opening.client_port != 53;
                let is_answer = message.is_response() && !(is_to_service && opening.is_from_client());
                opening.sent(if is_answer { ToClient } else { ToServer })
            } else if bytes.len() < len {
                Guess::NeedMore
            } else {
                Guess::No
            }
        }
        _ => Guess::No,
    }
}

#[derive(Default)]
pub(super) struct Dns;

impl Messages for Dns {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match Extent::counted(bytes, 2, 2) {
            Extent::Whole(len) if len > 2 && bytes.len() >= len.min(2 + HEADER) => {
                let fits = |message: Message| HEADER + 2 * message.entry_count() <= len;
                if Message::parse(&bytes[2..]).is_some_and(fits) {
                    Extent::Whole(len)
                } else {
                    Extent::Unreadable(len)
                }
            }
            extent => extent,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if bytes.len() > 2 {
            self.datagram(direction, &bytes[2..], ledger);
        }
    }

    fn datagram(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        ledger.frame(direction, PDU, bytes);
        let side = ledger.message(direction);
        if let Some(message) = read(bytes, direction == ToClient, side) {
            side.raise_if(direction == ToServer && message.is_response(), "not_request");
            side.raise_if(direction == ToClient && !message.is_response(), "not_response");
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
    }
}

/// Answers go to the group just as questions do.
#[derive(Default)]
struct Multicast;

impl Messages for Multicast {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        read(
            bytes,
            Message::parse(bytes).is_some_and(|message| message.is_response()),
            ledger.message(direction),
        );
    }
}

fn read<'a>(bytes: &'a [u8], is_response: bool, side: &mut Side) -> Option<Message<'a>> {
    side.raise_if(bytes.len() < HEADER, "malformed_data");
    let message = Message::parse(bytes)?;
    side.keep(WIRE, bytes);
    side.put_number(OPCODE, message.opcode());
    side.put_number(RCODE, message.rcode());
    side.raise_if(message.flags & 0x40 != 0, "z_flag_set");
    side.raise_if(message.opcode() >= 7, "invalid_opcode");
    if !side.wants_any(&[EVENT, QUESTIONS, ANSWERS, AUTHORITIES, ADDITIONALS, ANY_NAME, QUERY, TYPE]) {
        return Some(message);
    }
    let put_name = |side: &mut Side, field, at| {
        let mut outcome = Ok(());
        side.build(field, |out| outcome = message.write_name(at, out));
        outcome.unwrap_or_else(|event| side.exceed(event));
    };
    let mut count = 0;
    for entry in message.entries().take(MAX_ENTRIES) {
        count += 1;
        put_name(side, QUESTIONS + entry.section as FieldId, entry.name);
        if entry.section == Section::Question && !is_response {
            put_name(side, QUERY, entry.name);
        }
        if entry.section == if is_response { Section::Answer } else { Section::Question } {
            side.put_number(TYPE, entry.kind);
        }
        if is_response && side.wants(ANY_NAME) {
            [entry.name]
                .into_iter()
                .chain(message.names_in(&entry))
                .for_each(|at| put_name(side, ANY_NAME, at));
        }
        if side.wants(EVENT) {
            message.write_name(entry.name, &mut Vec::new()).unwrap_or_else(|event| side.raise(event));
        }
    }
    let [questions, answers, authorities, _] = message.counts.map(usize::from);
    match count {
        _ if count == message.entry_count() => {}
        MAX_ENTRIES => side.omit(&[QUESTIONS, ANSWERS, AUTHORITIES, ADDITIONALS, ANY_NAME, QUERY, TYPE]),
        _ if count < questions + answers => side.raise("malformed_data"),
        _ if count < questions + answers + authorities => side.raise("invalid_authorities"),
        _ => side.raise("invalid_additionals"),
    }
    Some(message)
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let Some(message) = transaction.message().bytes(WIRE).and_then(Message::parse) else { return };
    let is_logged = record.is_logged;
    let describe_query = |query: &mut Members, entry| {
        query.put("type", Word("query"));
        query.put("id", message.id);
        describe_entry(&message, &entry, query);
        query.put("tx_id", transaction.logged_id);
        query.put("opcode", message.opcode());
        query.put("version", is_logged.then_some(2));
    };
    record.question = Some(message.id.into());
    record.set("version", (!is_logged).then_some(2));
    // An alert has all of a message's questions in a list, but each has a record of its own.
    let questions = entries_in(&message, Section::Question);
    match (message.is_response(), is_logged) {
        (false, false) => record.own.list("query", questions, describe_query),
        (false, true) => record
            .parts
            .extend(questions.map(|entry| Record::of(|part| describe_query(&mut part.own, entry)))),
        (true, false) => record.own.nest("answer", |answer| describe_answer(&message, answer)),
        (true, true) => record.parts.push(Record::of(|part| describe_answer(&message, &mut part.own))),
    }
}

fn entries_in<'a>(message: &Message<'a>, section: Section) -> impl Iterator<Item = Entry<'a>> + use<'a> {
    let earlier = message.counts[..section as usize].iter().copied().map(usize::from).sum();
    message.entries().skip(earlier).take(MAX_LOGGED.min(message.counts[section as usize].into()))
}

fn describe_answer(message: &Message, answer: &mut Members) {
    answer.put("version", 2);
    answer.put("type", Word("answer"));
    answer.put("id", message.id);
    answer.put("flags", format!("{:x}", message.flags));
    for (key, bit) in [("qr", 15), ("aa", 10), ("tc", 9), ("rd", 8), ("ra", 7), ("z", 6)] {
        answer.put(key, (message.flags >> bit & 1 != 0).then_some(true));
    }
    answer.put("opcode", message.opcode());
    if let Some(question) = entries_in(message, Section::Question).next() {
        describe_entry(message, &question, answer);
    }
    answer.put("rcode", name_of(RCODES, message.rcode()));
    let mut groups = Vec::<(u16, Vec<String>)>::new();
    answer.list("answers", entries_in(message, Section::Answer), |one, entry| {
        let Some(data) = describe_entry(message, &entry, one) else { return };
        match groups.iter_mut().find(|(kind, _)| *kind == entry.kind) {
            Some((_, group)) => group.push(data),
            None => groups.push((entry.kind, vec![data])),
        }
    });
    answer.put("grouped", Members::from_iter(groups.iter().map(|(kind, group)| (type_name(*kind), group))));
    answer.list("authorities", entries_in(message, Section::Authority), |one, entry| {
        describe_entry(message, &entry, one);
    });
}

fn type_name(kind: u16) -> Cow<'static, str> {
    name_of(TYPES, kind).map_or_else(|| kind.to_string().into(), Cow::Borrowed)
}

/// Returns the entry's data, if that is text.
fn describe_entry(message: &Message, entry: &Entry, record: &mut Members) -> Option<String> {
    let name = |at| {
        let mut name = Vec::with_capacity(64);
        // A broken name is logged as far as it goes.
        let _ = message.write_name(at, &mut name);
        name
    };
    record.put("rrname", Text(&name(entry.name)));
    record.put("rrtype", type_name(entry.kind));
    record.put("ttl", (entry.section != Section::Question).then_some(entry.ttl));
    let mut data = Reader(entry.data);
    if data.0.is_empty() {
        return None;
    }
    if entry.kind == 6 {
        let mut numbers = Reader::at(entry.data, entry.data.len().saturating_sub(20));
        record.nest("soa", |zone| {
            for (key, at) in ["mname", "rname"].into_iter().zip(message.names_in(entry)) {
                zone.put(key, Text(&name(at)));
            }
            for key in ["serial", "refresh", "retry", "expire", "minimum"] {
                zone.put(key, numbers.u32());
            }
        });
        return None;
    }
    let text = match entry.kind {
        1 => data.array::<4>().map(|address| IpAddr::from(address).to_string()),
        28 => data.array::<16>().map(|address| IpAddr::from(address).to_string()),
        16 => data.counted(1).map(|text| String::from_utf8_lossy(text).into_owned()),
        _ => message.names_in(entry).next().map(name).map(String::from_utf8_lossy_owned),
    };
    record.put("rdata", &text);
    text
}
