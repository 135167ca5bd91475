//! SNMP 1 to 3. Each message is a transaction.

use super::ber::{INTEGER, OCTETS, SEQUENCE};
use super::record::name_of;
use super::*;

pub(super) static SNMP: Protocol =
    Protocol::over_udp(&["snmp"], probe).served_on(161).parsed(FIELDS, Framed::<Snmp>::start, describe);

#[rustfmt::skip]
const TYPES: &[(&str, u64)] = &[
    ("get_request", 0), ("get_next_request", 1), ("response", 2), ("set_request", 3), ("trap_v1", 4),
    ("get_bulk_request", 5), ("inform_request", 6), ("trap_v2", 7), ("report", 8),
];
#[rustfmt::skip]
const TRAPS: &[(&str, u64)] = &[
    ("coldstart", 0), ("warmstart", 1), ("linkdown", 2), ("linkup", 3), ("authenticationfailure", 4),
    ("egpneighborloss", 5), ("enterprisespecific", 6),
];

fields! {
    events ["malformed_data" "unknown_security_model" "version_mismatch"];
    VERSION = number(&["snmp.version"]);
    COMMUNITY = buffer(&["snmp.community"]);
    USER = buffer(&["snmp.usm"]);
    TYPE = named(&["snmp.pdu_type"], TYPES);
    TRAP = named(&["snmp.trap_type"], TRAPS);
    BINDINGS = hidden(&["variable bindings"]).logged();
}

/// The version as people count it, and what follows it.
fn open(bytes: &[u8]) -> Option<(u8, Reader<'_>)> {
    let mut message = Reader(bytes).tagged(SEQUENCE)?;
    // Agents accept leading zeros.
    let (version, zeros) = message.tagged(INTEGER)?.0.split_last()?;
    match (version, message.0.first()?) {
        _ if zeros.iter().any(|&digit| digit != 0) => None,
        (0 | 1, &OCTETS) => Some((version + 1, message)),
        (3, &SEQUENCE) => Some((3, message)),
        _ => None,
    }
}

fn probe(opening: &Opening) -> Guess {
    Guess::when(open(opening.bytes).is_some())
}

#[derive(Default)]
struct Snmp {
    version: Option<u8>,
}

impl Messages for Snmp {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = ledger.message(direction);
        if self.read(bytes, side).is_none() {
            side.raise("malformed_data");
        }
    }
}

impl Snmp {
    fn read(&mut self, bytes: &[u8], side: &mut Side) -> Option<()> {
        let (version, mut message) = open(bytes)?;
        side.keep_number(VERSION, version);
        side.raise_if(*self.version.get_or_insert(version) != version, "version_mismatch");
        if version < 3 {
            side.keep(COMMUNITY, message.content()?.0);
        } else {
            let (model, mut security) = (message.content()?.elements().nth(3)?.1, message.content()?);
            match model.0 {
                [3] => side.keep(USER, security.content()?.elements().nth(3)?.1.0),
                _ => side.raise("unknown_security_model"),
            }
            // Anything else is encrypted.
            let Some(mut scoped) = message.tagged(SEQUENCE) else { return Some(()) };
            scoped.content().and(scoped.content())?;
            message = scoped;
        }
        let (tag, body) = message.element()?;
        side.keep_number(TYPE, tag & 0x1f);
        if side.wants(BINDINGS) {
            body.elements().last().into_iter().for_each(|(_, list)| side.keep(BINDINGS, list.0));
        }
        if tag == 0xa4 {
            side.put_number(TRAP, body.elements().nth(2)?.1.u8()?);
        }
        Some(())
    }
}

/// An object identifier with dots.
fn dotted(encoded: &[u8]) -> String {
    let number = |digits: &[u8]| digits.iter().fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f));
    let mut arcs = encoded.split_inclusive(|&digit| digit < 0x80).map(number);
    let first = arcs.next().unwrap_or(0);
    let root = (first / 40).min(2);
    [root, first - 40 * root].into_iter().chain(arcs).map(|arc| arc.to_string()).collect::<Vec<_>>().join(".")
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    record.set("version", side.number(VERSION));
    record.set("pdu_type", side.number(TYPE).map_or(Some("encrypted"), |kind| name_of(TYPES, kind)));
    let bindings = Reader(side.bytes(BINDINGS).unwrap_or_default()).elements();
    record.set(
        "vars",
        bindings.filter_map(|(_, mut binding)| Some(dotted(binding.content()?.0))).collect::<Vec<_>>(),
    );
    record.texts(side, &[("community", COMMUNITY), ("usm", USER)]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{ber, udp};

    #[test]
    fn reads_communities_and_users() {
        let second = ber(SEQUENCE, &[b"\x02\x01\x01\x04\x06public\xa3\0"]);
        let header = ber(SEQUENCE, &[b"\x02\x01\0\x02\x01\0\x04\x01\x03\x02\x01\x03"]);
        let security = ber(OCTETS, &[&ber(SEQUENCE, &[b"\x04\0\x02\x01\0\x02\x01\0\x04\x03ann"])]);
        let third = ber(SEQUENCE, &[b"\x02\x01\x03", &header, &security, b"\x04\x01?"]);
        let seen = udp(161, &[(ToServer, &second), (ToServer, &third)]);
        assert_eq!(seen.request("snmp.version"), ["2", "3"]);
        let fields = ["snmp.community", "snmp.usm", "snmp.pdu_type", "app-layer-event"];
        assert_eq!(
            fields.map(|field| seen.request(field)),
            [["public"], ["ann"], ["set_request"], ["version_mismatch"]]
        );
    }
}
