//! RDP's first request and its answer, which decide whether TLS follows.

use super::*;

pub(super) static RDP: Protocol =
    Protocol::over_tcp(&["rdp"], probe).parsed(FIELDS, Framed::<Rdp>::start, describe).steering();

const REQUEST: u8 = 0xe0;
const CONFIRM: u8 = 0xd0;
/// TPKT's header and X.224's.
const HEADER: usize = 11;

fields! {
    events ["malformed_data"];
    COOKIE = buffer(&["rdp.cookie"]).request();
}

fn probe(opening: &Opening) -> Guess {
    match opening.bytes {
        // Industrial protocols share the transport, and have a port of their own.
        _ if opening.uses_port(&[102]) => Guess::No,
        [3, 0, _, _, _, REQUEST, ..] => opening.sent(ToServer),
        [3] | [3, 0, ..] if opening.bytes.len() < 6 => Guess::NeedMore,
        _ => Guess::No,
    }
}

#[derive(Default)]
struct Rdp;

impl Messages for Rdp {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match Reader::at(bytes, 2).u16().map(usize::from) {
            None => Extent::NeedMore,
            Some(len @ HEADER..) if bytes[0] == 3 => Extent::Whole(len),
            Some(_) => Extent::Invalid,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        match (bytes[5], &bytes[HEADER..]) {
            (REQUEST, data) => {
                let side = ledger.message(direction);
                let cookie =
                    data.strip_prefix(b"Cookie: mstshash=").and_then(|rest| head::split(rest, b'\r'));
                cookie.into_iter().for_each(|(user, _)| side.keep(COOKIE, user));
            }
            (CONFIRM, [2, _, _, _, 1..=0xff, ..]) => ledger.handover = Some(Handover::Tls),
            _ => ledger.phase = Phase::Finished,
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
        ledger.phase = Phase::Finished;
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    record.set("event_type", "initial_request");
    record.text("cookie", transaction.message().bytes(COOKIE));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::tcp;
    use crate::app::tls::tests::client_hello_record;

    #[test]
    fn reads_the_cookie_and_hands_over_to_tls() {
        let request = b"\x03\0\0\x21\x1c\xe0\0\0\0\0\0Cookie: mstshash=ann\r\n";
        let confirm = b"\x03\0\0\x13\x0e\xd0\0\0\0\0\0\x02\0\x08\0\x02\0\0\0";
        let seen = tcp(3389, &[(ToServer, request), (ToClient, confirm), (ToServer, &client_hello_record())]);
        assert_eq!([seen.request("rdp.cookie"), seen.request("tls.sni")], [["ann"], ["www.example.test"]]);
    }
}
