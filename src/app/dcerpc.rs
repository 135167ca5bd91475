//! DCE/RPC over TCP, UDP and SMB's pipes. A call and its answer are a transaction.

use super::argument::{comparison, integer};
use super::file::MAX_CONTENT;
use super::ledger::MAX_OPEN;
use super::record::name_of;
use super::*;

pub(super) static DCERPC: Protocol = Protocol::over_tcp(&["dcerpc"], probe)
    .and_udp()
    .parsed(FIELDS, Framed::<Rpc<INTERFACE>>::start, describe::<INTERFACE>)
    .with(&predicates(INTERFACE));

const HEADER: usize = 16;
const DATAGRAM_HEADER: usize = 80;
const REQUEST: u8 = 0;
const RESPONSE: u8 = 2;
const BIND: u8 = 11;
const BIND_ACK: u8 = 12;
const ALTER_CONTEXT: u8 = 14;
const ALTER_CONTEXT_RESPONSE: u8 = 15;
/// The most presentation contexts of a connection; the oldest is then forgotten.
const MAX_CONTEXTS: usize = 1024;
/// The first packet of a direction has shown what the call is.
const BEGUN: Progress = 1;

#[rustfmt::skip]
const TYPES: &[(&str, u64)] = &[
    ("REQUEST", 0), ("PING", 1), ("RESPONSE", 2), ("FAULT", 3), ("WORKING", 4), ("NOCALL", 5), ("REJECT", 6), ("ACK", 7),
    ("CL_CANCEL", 8), ("FACK", 9), ("CANCEL_ACK", 10), ("BIND", 11), ("BINDACK", 12), ("BINDNAK", 13),
    ("ALTER_CONTEXT", 14), ("ALTER_CONTEXT_RESP", 15), ("AUTH3", 16), ("SHUTDOWN", 17), ("CO_CANCEL", 18),
    ("ORPHANED", 19), ("RTS", 20),
];

/// The fields that SMB has too, in this order.
pub(super) const SHARED: [Field; 5] = [
    hidden(&["interface"]).at(BEGUN),
    hidden(&["operation"]).at(BEGUN),
    Field::new(Kind::Body, &["dcerpc.stub_data", "dce_stub_data", "dcerpc.stub-data"]),
    hidden(&["packet type"]),
    hidden(&["call number"]).logged(),
];

fields! {
    events ["malformed_data" "too_many_transactions"];
    INTERFACE = SHARED[0];
    OPERATION = SHARED[1];
    STUB = SHARED[2];
    TYPE = SHARED[3];
    CALL = SHARED[4];
    FRAME_HEADER = frame(&["hdr"]);
    FRAME_DATA = frame(&["data"]);
    PDU = frame(&["pdu"]);
}

pub(super) const fn predicates(first: FieldId) -> [Predicate; 2] {
    [
        Predicate { names: &["dcerpc.iface", "dce_iface"], field: first, compile: interface },
        Predicate { names: &["dcerpc.opnum", "dce_opnum"], field: first + 1, compile: operations },
    ]
}

/// `UUID[,VERSION][,any_frag]`. Fragments are put together, so `any_frag` changes nothing.
fn interface(text: &str) -> Result<Test, String> {
    let mut parts = text.split(',').map(str::trim).filter(|part| *part != "any_frag");
    let given = parts.next().unwrap_or_default();
    let uuid = hex::decode(given.replace('-', "")).ok().filter(|uuid| uuid.len() == 16);
    let uuid = uuid.ok_or_else(|| format!("`{given}` is not a UUID"))?;
    let holds = comparison(parts.next().unwrap_or(">=0"))?;
    Ok(Box::new(move |value, _| {
        value.bytes.strip_prefix(&uuid[..]).and_then(|rest| Reader(rest).number(2)).is_some_and(&holds)
    }))
}

/// A list of numbers and ranges.
fn operations(text: &str) -> Result<Test, String> {
    let range = |item: &str| {
        let (low, high) = item.split_once('-').unwrap_or((item, item));
        Ok(integer(low)?..=integer(high)?)
    };
    let ranges = text.trim().trim_matches('"').split(',').map(range).collect::<Result<Vec<_>, String>>()?;
    Ok(Box::new(move |value, _| ranges.iter().any(|range| range.contains(&value.number))))
}

fn answers(kind: u8) -> bool {
    matches!(kind, 2..=6 | 9 | 10 | 12 | 13 | 15 | 17)
}

pub(super) fn starts_packet(bytes: &[u8]) -> bool {
    matches!(bytes, [5, 0 | 1, 0..=20, _, 0 | 0x10, 0..=3, ..])
}

fn probe(opening: &Opening) -> Guess {
    match (opening.tcp, opening.bytes) {
        (true, &[_, _, kind, ..]) if starts_packet(opening.bytes) => {
            opening.sent(if answers(kind) { ToClient } else { ToServer })
        }
        (true, [5] | [5, 0 | 1, ..]) if opening.bytes.len() < 6 => Guess::NeedMore,
        (false, [4, 0..=10, _, 0..=3, 0 | 0x10, 0..=3, ..]) => {
            Guess::when(opening.bytes.len() >= DATAGRAM_HEADER)
        }
        _ => Guess::No,
    }
}

/// Reads numbers in the sender's byte order.
#[derive(Clone, Copy)]
struct Data<'a> {
    bytes: &'a [u8],
    little: bool,
}

impl<'a> Data<'a> {
    fn of(bytes: &'a [u8]) -> Self {
        Self { bytes, little: bytes.get(4).is_some_and(|format| format & 0x10 != 0) }
    }

    fn big_endian<const N: usize>(self, at: usize) -> Option<[u8; N]> {
        let mut bytes = Reader::at(self.bytes, at).array::<N>()?;
        bytes[..if self.little { N } else { 0 }].reverse();
        Some(bytes)
    }

    fn u16(self, at: usize) -> Option<u16> {
        self.big_endian(at).map(u16::from_be_bytes)
    }

    /// A UUID as it is written, and a major version.
    fn interface(self, at: usize, version: usize) -> Option<[u8; 18]> {
        let mut interface = [0; 18];
        interface[..4].copy_from_slice(&self.big_endian::<4>(at)?);
        interface[4..6].copy_from_slice(&self.big_endian::<2>(at + 4)?);
        interface[6..8].copy_from_slice(&self.big_endian::<2>(at + 6)?);
        interface[8..16].copy_from_slice(self.bytes.get(at + 8..at + 16)?);
        interface[16..].copy_from_slice(&self.big_endian::<4>(version)?[2..]);
        Some(interface)
    }
}

#[derive(Clone, Copy, Default)]
struct Packet<'a> {
    kind: u8,
    call: u32,
    is_last: bool,
    interface: Option<[u8; 18]>,
    operation: Option<u16>,
    stub: &'a [u8],
}

struct Call {
    number: u32,
    transaction: u64,
    stubs: [Option<u16>; 2],
}

/// `FIRST` is the number that the first of the [`SHARED`] fields has.
#[derive(Default)]
pub(super) struct Rpc<const FIRST: FieldId> {
    contexts: Vec<(u16, [u8; 18])>,
    /// How many contexts, at the end, wait for the server's consent.
    proposed: usize,
    calls: Vec<Call>,
}

impl<const FIRST: FieldId> Messages for Rpc<FIRST> {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match Data::of(bytes).u16(8).map(usize::from) {
            None => Extent::NeedMore,
            Some(len @ HEADER..) if starts_packet(bytes) => Extent::Whole(len),
            Some(_) => Extent::Invalid,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if FIRST == INTERFACE {
            ledger.frames(direction, [PDU, FRAME_HEADER, FRAME_DATA], bytes, HEADER);
        }
        match self.connected(Data::of(bytes), ledger) {
            Some(packet) => self.packet(direction, packet, ledger),
            None => self.invalid(direction, ledger),
        }
    }

    fn datagram(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let data = Data::of(bytes);
        let parse = || {
            let stub = Reader::at(bytes, DATAGRAM_HEADER).take_up_to(data.u16(74)?.into());
            let call = u32::from_be_bytes(data.big_endian(64)?) ^ Reader::at(bytes, 40).u32()?;
            let (kind, is_last) = (bytes[1], bytes[2] & 6 != 4);
            Some(Packet {
                kind,
                call,
                is_last,
                interface: data.interface(24, 60),
                operation: data.u16(68),
                stub,
            })
        };
        match parse() {
            Some(packet) if matches!(packet.kind, REQUEST | RESPONSE) => {
                self.packet(direction, packet, ledger)
            }
            Some(_) => {}
            None => self.invalid(direction, ledger),
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
    }

    fn held(&self) -> usize {
        self.contexts.capacity() * 20 + self.calls.capacity() * size_of::<Call>()
    }
}

impl<const FIRST: FieldId> Rpc<FIRST> {
    fn connected<'a>(&mut self, data: Data<'a>, ledger: &mut Ledger) -> Option<Packet<'a>> {
        let (kind, call) = (data.bytes[2], u32::from_be_bytes(data.big_endian(12)?));
        let mut packet = Packet { kind, call, is_last: data.bytes[3] & 2 != 0, ..Packet::default() };
        match kind {
            BIND | ALTER_CONTEXT => self.propose(data, ledger)?,
            BIND_ACK | ALTER_CONTEXT_RESPONSE => {
                let results = (26 + usize::from(data.u16(24)?)).next_multiple_of(4) + 4;
                let proposed =
                    self.contexts.split_off(self.contexts.len() - std::mem::take(&mut self.proposed));
                let is_accepted = |index: &usize| data.u16(results + 24 * index) == Some(0);
                self.contexts.extend((0..proposed.len()).filter(is_accepted).map(|index| proposed[index]));
            }
            REQUEST => {
                let context = data.u16(20)?;
                packet.interface =
                    self.contexts.iter().rfind(|known| known.0 == context).map(|known| known.1);
                (packet.operation, packet.stub) = (data.u16(22), data.bytes.get(24..)?);
            }
            RESPONSE => packet.stub = data.bytes.get(24..)?,
            _ => {}
        }
        Some(packet)
    }

    fn propose(&mut self, data: Data, ledger: &mut Ledger) -> Option<()> {
        let (count, mut at) = (*data.bytes.get(24)?, 28);
        self.proposed = 0;
        for _ in 0..count {
            if self.contexts.len() == MAX_CONTEXTS {
                self.contexts.remove(0);
                ledger.limits_hit += 1;
            }
            self.contexts.push((data.u16(at)?, data.interface(at + 4, at + 20)?));
            self.proposed += 1;
            at += 24 + 20 * usize::from(data.bytes[at + 2]);
        }
        Some(())
    }

    fn packet(&mut self, direction: Direction, packet: Packet, ledger: &mut Ledger) {
        let [interface, operation, stub, kind, number] =
            [INTERFACE, OPERATION, STUB, TYPE, CALL].map(|field| field - INTERFACE + FIRST);
        let mut takes = |call: &Call| {
            call.number == packet.call && ledger.side(call.transaction, direction).progress() < COMPLETE
        };
        let index = self.calls.iter().position(&mut takes).unwrap_or_else(|| {
            if self.calls.len() == MAX_OPEN {
                ledger.side(self.calls.remove(0).transaction, direction).exceed("too_many_transactions");
            }
            let is_answered = direction == ToServer && matches!(packet.kind, REQUEST | BIND | ALTER_CONTEXT);
            let transaction = if is_answered { ledger.open().id } else { ledger.open_one_way(direction).id };
            for side in Direction::BOTH.into_iter().filter(|&side| is_answered || side == direction) {
                let side = ledger.side(transaction, side);
                packet.interface.iter().for_each(|bytes| side.keep(interface, bytes));
                packet.operation.iter().for_each(|&number| side.keep_number(operation, number));
            }
            self.calls.push(Call { number: packet.call, transaction, stubs: [None; 2] });
            self.calls.len() - 1
        });
        let call = &mut self.calls[index];
        let side = ledger.side(call.transaction, direction);
        if side.progress() < BEGUN {
            side.keep_number(kind, packet.kind);
            side.put_number(number, packet.call);
            call.stubs[direction.index()] =
                matches!(packet.kind, REQUEST | RESPONSE).then(|| side.open_body(&[stub])).flatten();
        }
        side.length += packet.stub.len() as u64;
        side.grow(&mut call.stubs[direction.index()], packet.stub, 10 * MAX_CONTENT);
        side.reach(if packet.is_last { COMPLETE } else { BEGUN });
        if ledger.get(call.transaction).is_none_or(|transaction| transaction.is_complete()) {
            self.calls.remove(index);
        }
    }
}

pub(super) fn describe<const FIRST: FieldId>(transaction: &Transaction, record: &mut Record) {
    let number = |direction, field| transaction.side(direction).number(field - INTERFACE + FIRST);
    for (key, short, direction) in [("request", "req", ToServer), ("response", "res", ToClient)] {
        record.set(key, number(direction, TYPE).and_then(|kind| name_of(TYPES, kind)));
        let call = Record::of(|call| {
            call.set("opnum", number(direction, OPERATION).filter(|_| direction == ToServer));
            call.set("stub_data_size", Some(transaction.side(direction).length).filter(|&size| size > 0));
        });
        record.set(short, call);
    }
    record.set("call_id", number(ToServer, CALL).or(number(ToClient, CALL)));
    let uuid = transaction
        .side(ToServer)
        .bytes(FIRST)
        .map(|bytes| [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-"));
    record.set("interfaces", uuid.map(|uuid| vec![Record::of(|one| one.set("uuid", uuid))]));
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::app::testing::{holds, tcp, udp};

    const UUID: &str = "03020100-0504-0706-0809-0a0b0c0d0e0f";

    pub fn packet(kind: u8, flags: u8, body: &[u8]) -> Vec<u8> {
        [&[5, 0, kind, flags, 0x10, 0, 0, 0, 16 + body.len() as u8, 0, 0, 0, 1, 0, 0, 0], body].concat()
    }

    #[test]
    fn a_call_has_the_interface_that_the_server_accepted() {
        let context = |id: u8| [&[id, 0, 1, 0][..], &Vec::from_iter(0..16), &[2, 0, 0, 0], &[0; 20]].concat();
        let bind = packet(BIND, 3, &[&[0; 8][..], &[2, 0, 0, 0], &context(0), &context(1)].concat());
        let ack = packet(BIND_ACK, 3, &[&[0; 12][..], &[2, 0, 0, 0], &[2; 24], &[0; 24]].concat());
        let call = |flags, context, stub: &[u8]| {
            packet(REQUEST, flags, &[&[0, 0, 0, 0, context, 0, 9, 0], stub].concat())
        };
        let calls = [call(1, 1, b"one "), call(2, 1, b"two"), call(3, 0, b"refused")].concat();
        let seen = tcp(135, &[(ToServer, &bind), (ToClient, &ack), (ToServer, &calls)]);
        assert_eq!(seen.request("dcerpc.stub_data"), ["one two", "refused"]);
        assert_eq!(seen.records[&1]["dcerpc"]["interfaces"][0]["uuid"], UUID);
        let [interface] = seen.raw(ToServer, "interface")[..] else { panic!("one context was accepted") };
        let test = |rest| holds(&DCERPC, "dcerpc.iface", &format!("{UUID}{rest}"), interface, 0);
        assert!(test("") && test(",>1,any_frag") && !test(",=1"));
        assert!(
            holds(&DCERPC, "dcerpc.opnum", "1, 7-9", b"", 9)
                && !holds(&DCERPC, "dcerpc.opnum", "1-8", b"", 9)
        );
    }

    #[test]
    fn reads_datagrams() {
        let mut datagram = [&[4, 0, 0, 0, 0x10][..], &[0; 75], b"stub"].concat();
        (datagram[68], datagram[74]) = (7, 4);
        let seen = udp(135, &[(ToServer, &datagram)]);
        assert_eq!([seen.request("operation"), seen.request("dcerpc.stub_data")], [["7"], ["stub"]]);
    }
}
