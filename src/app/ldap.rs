//! LDAP over TCP and UDP. A request and its responses are a transaction.

use std::collections::BTreeMap;

use super::ber::{INTEGER, SEQUENCE};
use super::ledger::MAX_OPEN;
use super::record::name_of;
use super::*;

pub(super) static LDAP: Protocol = Protocol::over_tcp(&["ldap"], probe)
    .and_udp()
    .served_on(389)
    .parsed(FIELDS, Framed::<Ldap>::start, describe)
    .steering();

const START_TLS: &[u8] = b"1.3.6.1.4.1.1466.20037";
/// What one request's responses may hold before further ones start a transaction of their own.
const MAX_HELD: usize = 256 << 10;
/// TLS is asked for within this many requests or not at all.
const MAX_OPENING: u8 = 8;

#[rustfmt::skip]
const OPERATIONS: &[(&str, u64)] = &[
    ("bind_request", 0), ("bind_response", 1), ("unbind_request", 2), ("search_request", 3), ("search_result_entry", 4),
    ("search_result_done", 5), ("modify_request", 6), ("modify_response", 7), ("add_request", 8), ("add_response", 9),
    ("del_request", 10), ("del_response", 11), ("mod_dn_request", 12), ("mod_dn_response", 13), ("compare_request", 14),
    ("compare_response", 15), ("abandon_request", 16), ("search_result_reference", 19), ("extended_request", 23),
    ("extended_response", 24), ("intermediate_response", 25),
];
#[rustfmt::skip]
const RESULTS: &[(&str, u64)] = &[
    ("success", 0), ("operations_error", 1), ("protocol_error", 2), ("time_limit_exceeded", 3),
    ("size_limit_exceeded", 4), ("compare_false", 5), ("compare_true", 6), ("auth_method_not_supported", 7),
    ("stronger_auth_required", 8), ("referral", 10), ("admin_limit_exceeded", 11),
    ("unavailable_critical_extension", 12), ("confidentiality_required", 13), ("sasl_bind_in_progress", 14),
    ("no_such_attribute", 16), ("undefined_attribute_type", 17), ("inappropriate_matching", 18),
    ("constraint_violation", 19), ("attribute_or_value_exists", 20), ("invalid_attribute_syntax", 21),
    ("no_such_object", 32), ("alias_problem", 33), ("invalid_dns_syntax", 34), ("is_leaf", 35),
    ("alias_dereferencing_problem", 36), ("inappropriate_authentication", 48), ("invalid_credentials", 49),
    ("insufficient_access_rights", 50), ("busy", 51), ("unavailable", 52), ("unwilling_to_perform", 53),
    ("loop_detect", 54), ("sort_control_missing", 60), ("offset_range_error", 61), ("naming_violation", 64),
    ("object_class_violation", 65), ("not_allowed_on_non_leaf", 66), ("not_allowed_on_rdn", 67),
    ("entry_already_exists", 68), ("object_class_mods_prohibited", 69), ("results_too_large", 70),
    ("affects_multiple_dsas", 71), ("control_error", 76), ("other", 80), ("canceled", 118), ("no_such_operation", 119),
    ("too_late", 120), ("cannot_cancel", 121), ("assertion_failed", 122), ("authorization_denied", 123),
    ("e_sync_refresh_required", 4096), ("no_operation", 16654),
];

fields! {
    events ["too_many_transactions" "invalid_data" "request_not_found" "incomplete_data"];
    REQUEST = named(&["ldap.request.operation"], OPERATIONS).request();
    REQUEST_NAME = buffer(&["ldap.request.dn"]).request();
    REQUEST_ATTRIBUTE = multi(&["ldap.request.attribute_type"]).request();
    RESPONSE = named(&["ldap.responses.operation"], OPERATIONS).response();
    COUNT = number(&["ldap.responses.count"]).response();
    RESPONSE_NAME = multi(&["ldap.responses.dn"]).response();
    RESULT = named(&["ldap.responses.result_code"], RESULTS).response();
    MESSAGE = multi(&["ldap.responses.message"]).response();
    RESPONSE_ATTRIBUTE = multi(&["ldap.responses.attribute_type"]).response();
    PDU = frame(&["pdu"]);
}

fn is_request(operation: u8) -> bool {
    matches!(operation, 0 | 2 | 3 | 6 | 8 | 10 | 12 | 14 | 16 | 23)
}

/// The operation, if the bytes start a message. The outer `None` means that they are too few to tell.
fn operation_of(bytes: &[u8]) -> Option<Option<u8>> {
    let mut reader = Reader(bytes);
    Some(match (reader.ber_header()?.0, reader.element()?, reader.u8()?) {
        (SEQUENCE, (INTEGER, Reader([_, ..])), tag @ (0x42 | 0x4a | 0x50 | 0x60..=0x79)) => Some(tag & 0x1f),
        _ => None,
    })
}

fn probe(opening: &Opening) -> Guess {
    match operation_of(opening.bytes) {
        Some(Some(operation)) => opening.sent(if is_request(operation) { ToServer } else { ToClient }),
        None if opening.bytes[0] == SEQUENCE && opening.bytes.len() < 14 => Guess::NeedMore,
        _ => Guess::No,
    }
}

#[derive(Default)]
struct Ldap {
    /// Transactions by message number.
    waiting: BTreeMap<u64, u64>,
    asked_for_tls: Option<u64>,
    requests: u8,
}

impl Messages for Ldap {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        let mut reader = Reader(bytes);
        match (bytes[0], reader.ber_header()) {
            (SEQUENCE, Some((_, len))) => Extent::Whole(bytes.len() - reader.0.len() + len),
            (SEQUENCE, None) => Extent::NeedMore,
            _ => Extent::Invalid,
        }
    }

    fn resumes_at(&self, bytes: &[u8]) -> bool {
        operation_of(bytes).flatten().is_some()
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        ledger.frame(direction, PDU, bytes);
        if self.read(direction, bytes, ledger).is_none() {
            ledger.raise(direction, "invalid_data");
        }
        if self.requests > MAX_OPENING && ledger.wanted == [0; 2] {
            ledger.phase = Phase::Finished;
        }
    }

    fn datagram(&mut self, direction: Direction, mut bytes: &[u8], ledger: &mut Ledger) {
        while !bytes.is_empty() {
            let len =
                if let Extent::Whole(len) = self.extent(direction, bytes, ledger) { len } else { usize::MAX };
            let Some(message) = bytes.split_off(..len) else {
                return ledger.raise(direction, "incomplete_data");
            };
            self.message(direction, message, ledger);
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "invalid_data");
        if ledger.wanted == [0; 2] {
            ledger.phase = Phase::Finished;
        }
    }

    fn held(&self) -> usize {
        self.waiting.len() * 32
    }
}

impl Ldap {
    fn read(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> Option<()> {
        let mut message = Reader(bytes).content()?;
        let (number, (tag, body)) = (message.integer()?, message.element()?);
        match (direction, tag & 0x1f) {
            (ToServer, operation) if is_request(operation) => self.request(number, operation, body, ledger),
            (ToClient, operation) if !is_request(operation) => self.response(number, operation, body, ledger),
            _ => None,
        }
    }

    fn request(&mut self, number: u64, operation: u8, mut body: Reader, ledger: &mut Ledger) -> Option<()> {
        self.requests = self.requests.saturating_add(1);
        let id =
            if matches!(operation, 2 | 16) { ledger.open_one_way(ToServer).id } else { ledger.open().id };
        let side = ledger.side(id, ToServer);
        side.raise_if(
            self.waiting.len() == MAX_OPEN && self.waiting.pop_first().is_some(),
            "too_many_transactions",
        );
        side.keep_number(REQUEST, operation);
        side.reach(COMPLETE);
        if matches!(operation, 2 | 16) {
            return Some(());
        }
        self.waiting.insert(number, id);
        if operation == 0 {
            body.integer()?;
        }
        let name = if operation == 10 { body.0 } else { body.content()?.0 };
        if operation == 23 {
            self.asked_for_tls = (name == START_TLS).then_some(number);
            return Some(());
        }
        side.keep(REQUEST_NAME, name);
        // Servers ignore any elements after the list.
        let list = body.elements().find(|element| element.0 == SEQUENCE).unwrap_or_default().1;
        for (_, mut item) in list.elements().take(if operation == 14 { 1 } else { usize::MAX }) {
            match operation {
                3 | 14 => side.put(REQUEST_ATTRIBUTE, item.0),
                6 => side.put(REQUEST_ATTRIBUTE, item.elements().last()?.1.content()?.0),
                8 => side.put(REQUEST_ATTRIBUTE, item.content()?.0),
                _ => break,
            }
        }
        Some(())
    }

    fn response(&mut self, number: u64, operation: u8, mut body: Reader, ledger: &mut Ledger) -> Option<()> {
        let known = self.waiting.remove(&number);
        let id = known.unwrap_or_else(|| ledger.open_one_way(ToClient).id);
        let side = ledger.side(id, ToClient);
        side.raise_if(known.is_none() && number != 0, "request_not_found");
        side.keep_number(RESPONSE, operation);
        side.length += 1;
        let is_last = !matches!(operation, 4 | 19 | 25);
        if is_last || side.held() > MAX_HELD || self.waiting.len() >= MAX_OPEN {
            side.put_number(COUNT, side.length);
            side.reach(COMPLETE);
        } else {
            self.waiting.insert(number, id);
        }
        if operation == 4 {
            side.put(RESPONSE_NAME, body.content()?.0);
            for (_, mut attribute) in body.content()?.elements() {
                side.put(RESPONSE_ATTRIBUTE, attribute.content()?.0);
            }
        } else if is_last {
            let result = body.integer()?;
            side.keep_number(RESULT, result);
            side.put(RESPONSE_NAME, body.content()?.0);
            side.put(MESSAGE, body.content()?.0);
            if self.asked_for_tls == Some(number) && result == 0 {
                ledger.handover = Some(Handover::Tls);
            }
        }
        Some(())
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let (request, response) = (transaction.side(ToServer), transaction.side(ToClient));
    let operation = |number| Record::of(|message| message.set("operation", name_of(OPERATIONS, number)));
    let mut asked = request.number(REQUEST).map_or_default(operation);
    asked.text("dn", request.bytes(REQUEST_NAME));
    record.set("request", asked);
    record
        .set("responses", response.values(RESPONSE).map(|value| operation(value.number)).collect::<Vec<_>>());
    record.set("result_code", response.number(RESULT).and_then(|result| name_of(RESULTS, result)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{ber, tcp, udp};
    use crate::app::tls::tests::client_hello_record;

    fn message(tag: u8, body: &[u8]) -> Vec<u8> {
        ber(SEQUENCE, &[b"\x02\x01\x01", &ber(tag, &[body])])
    }

    #[test]
    fn reads_a_search_over_tcp_and_udp() {
        let search = message(0x63, b"\x04\x04dc=a\x0a\x01\0\x87\x02cn\x30\x06\x04\x04mail");
        let results = [
            message(0x64, b"\x04\x04cn=b\x30\x08\x30\x06\x04\x02sn\x31\0"),
            message(0x65, b"\x0a\x01\x04\x04\0\x04\x04full"),
        ];
        let turns = [(ToServer, &search[..]), (ToClient, &results.concat())];
        let seen = tcp(389, &turns);
        assert_eq!(udp(389, &turns), seen);
        assert_eq!(
            [seen.request("ldap.request.dn"), seen.request("ldap.request.attribute_type")],
            [["dc=a"], ["mail"]]
        );
        let fields = ["count", "attribute_type", "result_code", "message"]
            .map(|name| seen.response(&format!("ldap.responses.{name}")));
        assert_eq!(fields, [["2"], ["sn"], ["size_limit_exceeded"], ["full"]]);
    }

    #[test]
    fn hands_over_to_tls() {
        let (request, consent) =
            (message(0x77, &ber(0x80, &[START_TLS])), message(0x78, b"\x0a\x01\0\x04\0\x04\0"));
        let seen =
            tcp(389, &[(ToServer, &request), (ToClient, &consent), (ToServer, &client_hello_record())]);
        assert_eq!(seen.request("tls.sni"), ["www.example.test"]);
    }

    #[test]
    fn reads_long_lengths_and_ignores_trailing_elements() {
        let bind = message(0x60, b"\x02\x81\x01\x03\x04\x04cn=a\x80\0");
        let search = message(0x63, b"\x04\x04dc=a\x87\x02cn\x30\x06\x04\x04mail\x30\0");
        let seen = tcp(389, &[(ToServer, &bind), (ToServer, &search)]);
        assert_eq!(seen.request("ldap.request.dn"), ["cn=a", "dc=a"]);
        assert_eq!(seen.request("ldap.request.attribute_type"), ["mail"]);
    }

    #[test]
    fn is_known_at_once_where_its_length_is_a_space() {
        let bind = [&b"0 \x02\x01\x01\x60\x1b\x02\x01\x03\x04\x14"[..], &[b'a'; 20], b"\x80\0"].concat();
        assert_eq!(tcp(389, &[(ToServer, &bind)]).request("ldap.request.dn"), ["a".repeat(20)]);
    }
}
