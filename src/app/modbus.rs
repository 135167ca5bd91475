//! Modbus over TCP. Each message is a transaction.

use super::argument::{choice, comparison, integer, negation};
use super::*;

pub(super) static MODBUS: Protocol = Protocol::over_tcp(&["modbus"], probe)
    .parsed(FIELDS, Framed::<Modbus>::start, describe)
    .endless()
    .with(&[Predicate { names: &["modbus"], field: MESSAGE, compile }]);

const HEADER: usize = 6;
/// So many requests without an answer are a flood.
const MAX_WAITING: usize = 500;

const COILS: u64 = 0;
const DISCRETES: u64 = 1;
const HOLDING: u64 = 2;
const INPUT: u64 = 3;
const TABLES: &[(&str, u64)] =
    &[("coils", COILS), ("discretes", DISCRETES), ("holding", HOLDING), ("input", INPUT)];

const ASSIGNED: u64 = 1;
const UNASSIGNED: u64 = 2;
const USER: u64 = 4;
const RESERVED: u64 = 8;
#[rustfmt::skip]
const CATEGORIES: &[(&str, u64)] = &[
    ("assigned", ASSIGNED), ("unassigned", UNASSIGNED), ("public", ASSIGNED | UNASSIGNED), ("user", USER),
    ("reserved", RESERVED), ("all", 15),
];

fields! {
    events [
        "invalid_protocol_id" "unsolicited_response" "invalid_length" "invalid_function_code" "invalid_value"
        "invalid_exception_code" "value_mismatch" "flooded"
    ];
    MESSAGE = hidden(&["unit and function"]).request();
}

fn has_header(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, 0, 0, 0, 2..=0xff, ..])
}

fn probe(opening: &Opening) -> Guess {
    match opening.bytes {
        _ if !opening.uses_port(&[502]) => Guess::No,
        bytes if bytes.len() < HEADER => Guess::NeedMore,
        bytes => Guess::when(has_header(bytes)),
    }
}

fn category(function: u8) -> u64 {
    match function {
        1..=8 | 11 | 12 | 15..=17 | 20..=24 | 43 => ASSIGNED,
        9 | 10 | 13 | 14 | 41 | 42 | 90 | 91 | 125..=127 => RESERVED,
        65..=72 | 100..=110 => USER,
        _ => UNASSIGNED,
    }
}

/// The table that a request reads or writes, and each address in it, counted from one, with any new value.
fn access(request: &[u8], writes: bool) -> Option<(u64, Vec<(u64, u64)>)> {
    let (function, mut data) = (*request.get(1)?, Reader::at(request, 2));
    let first = u64::from(data.skip(if writes && function == 23 { 4 } else { 0 }).u16()?) + 1;
    let second = u64::from(data.u16()?);
    let values = data.skip(1).0;
    let each =
        |value: &dyn Fn(usize) -> Option<u64>| (first..first + second).zip((0..).map_while(value)).collect();
    Some(match (writes, function) {
        (false, 1..=4 | 23) => {
            (if function == 23 { HOLDING } else { u64::from(function) - 1 }, each(&|_| Some(0)))
        }
        (true, 5) => (COILS, vec![(first, (second != 0).into())]),
        (true, 6 | 22) => (HOLDING, vec![(first, second)]),
        (true, 15) => (COILS, each(&|index| Some((values.get(index / 8)? >> (index % 8) & 1).into()))),
        (true, 16 | 23) => (HOLDING, each(&|index| Reader::at(values, 2 * index).number(2))),
        _ => return None,
    })
}

/// Such as `unit 3, function 8, subfunction 4` or `access write holding, address 500, value >200`.
fn compile(text: &str) -> Result<Test, String> {
    let items: Vec<_> =
        negation(text).1.split(',').map(|item| item.trim().split_once(' ').unwrap_or((item, ""))).collect();
    let names = ["unit", "function", "subfunction", "access", "address", "value"];
    items.iter().try_for_each(|item| choice(&names.map(|name| (name, 0)), item.0).map(drop))?;
    let [unit, function, subfunction, wanted, address, value] = names
        .map(|name| items.iter().find(|item| item.0.eq_ignore_ascii_case(name)).map(|item| item.1.trim()));
    let test = |text: Option<&str>| comparison(text.unwrap_or(">=0"));
    let (unit, subfunction, address, value) = (test(unit)?, test(subfunction)?, test(address)?, test(value)?);
    let (negated, function) = negation(function.unwrap_or("all"));
    let code = integer(function).ok();
    let categories = if code.is_some() { 0 } else { choice(CATEGORIES, function)? };
    let wanted = wanted.map(|text| {
        let (kind, table) = text.split_once(' ').map_or((text, None), |(kind, table)| (kind, Some(table)));
        Ok::<_, String>((
            choice(&[("read", 0), ("write", 1)], kind)? == 1,
            table.map(|name| choice(TABLES, name)).transpose()?,
        ))
    });
    let wanted = wanted.transpose()?;
    Ok(Box::new(move |request, _| {
        let &[own_unit, function, ref data @ ..] = request.bytes else { return false };
        let accesses = |(writes, table): (bool, Option<u64>)| {
            access(request.bytes, writes).is_some_and(|(own, cells)| {
                // Twelve bytes can ask for 65,535 of them.
                crate::flow::effort::spend(cells.len());
                table.is_none_or(|table| table == own)
                    && cells.iter().any(|cell| address(cell.0) && value(cell.1))
            })
        };
        unit(own_unit.into())
            && (code == Some(function.into()) || category(function) & categories != 0) != negated
            && subfunction(Reader(data).number(2).unwrap_or(0))
            && wanted.is_none_or(accesses)
    }))
}

/// The requests without an answer: each one's number, and its first bytes.
#[derive(Default)]
struct Modbus(Vec<(u16, Option<[u8; 6]>)>);

impl Messages for Modbus {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        Extent::counted(bytes, HEADER, 2)
    }

    fn resumes_at(&self, bytes: &[u8]) -> bool {
        has_header(bytes)
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let (side, number, body) =
            (ledger.message(direction), u16::from_be_bytes([bytes[0], bytes[1]]), &bytes[HEADER..]);
        side.raise_if(bytes[2..4] != [0, 0], "invalid_protocol_id");
        side.raise_if(!(2..=254).contains(&body.len()), "invalid_length");
        let (Some(&function), start) = (body.get(1), Reader(body).array()) else { return };
        side.raise_if(function == 0, "invalid_function_code");
        if direction == ToServer {
            side.keep(MESSAGE, body);
            let count = Reader::at(body, 4).u16().unwrap_or(0);
            let most = [(1..=2, 2000), (3..=4, 125), (15..=15, 1968), (16..=16, 123)];
            side.raise_if(
                most.iter().any(|(codes, most)| codes.contains(&function) && !(1..=*most).contains(&count)),
                "invalid_value",
            );
            if self.0.len() == MAX_WAITING {
                side.exceed("flooded");
                self.0.clear();
            }
            return self.0.push((number, start));
        }
        match self.0.iter().position(|request| request.0 == number).map(|index| self.0.remove(index)) {
            Some((_, asked)) => {
                side.raise_if(matches!(function, 5 | 6 | 15 | 16) && asked != start, "value_mismatch")
            }
            None => side.raise("unsolicited_response"),
        }
        side.raise_if(
            function >= 0x80 && !matches!(body.get(2), Some(1..=6 | 8 | 10 | 11)),
            "invalid_exception_code",
        );
    }

    fn held(&self) -> usize {
        self.0.capacity() * 10
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let Some(&[unit, function, ..]) = transaction.message().bytes(MESSAGE) else { return };
    let request = Record::of(|request| {
        request.set("unit_id", unit);
        request.set("function_raw", function);
    });
    record.set("request", request);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{holds, tcp};

    #[test]
    fn tests_what_a_request_writes() {
        let request = b"\0\x01\0\0\0\x0b\x03\x10\x01\xf2\0\x02\x04\0\x07\x01\0";
        let seen = tcp(
            502,
            &[
                (ToServer, request),
                (ToClient, b"\0\x01\0\0\0\x06\x03\x10\x01\xf2\0\x03\0\x02\0\0\0\x03\x03\x83\x02"),
            ],
        );
        assert_eq!(seen.events(), ["value_mismatch", "unsolicited_response"]);
        let test =
            |argument| holds(&MODBUS, "modbus", argument, seen.raw(ToServer, "unit and function")[0], 0);
        assert!(
            ["function 16", "unit 3, function !user", "access write holding, address 500, value >200"]
                .into_iter()
                .all(test)
        );
        assert!(
            !["unit 4", "function reserved", "access read", "access write holding, address 499, value >200"]
                .into_iter()
                .any(test)
        );
    }
}
