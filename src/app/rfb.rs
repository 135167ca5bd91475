//! The handshake of RFB, which VNC speaks. A connection is one transaction.

use super::*;

pub(super) static RFB: Protocol =
    Protocol::over_tcp(&["rfb"], |opening| opening.starts(opening.direction, &["RFB "])).parsed(
        FIELDS,
        Framed::<Rfb>::start,
        describe,
    );

const RESULTS: &[(&str, u64)] = &[("ok", 0), ("fail", 1), ("toomany", 2), ("unknown", 3)];
/// So many segments are searched for the rest of a handshake whose turns are lost.
const MAX_SEARCHED: u8 = 16;

fields! {
    events ["malformed_message" "unimplemented_security_type" "unknown_security_result" "confused_state"];
    VERSION = hidden(&["protocol version"]);
    SECURITY = number(&["rfb.sectype"]).request();
    RESULT = named(&["rfb.secresult"], RESULTS).response();
    NAME = buffer(&["rfb.name"]).response();
    PDU = frame(&["pdu"]);
}

/// The message that is due.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Due {
    #[default]
    ServerVersion,
    ClientVersion,
    /// Version 3.3 lets the server decide.
    Decision,
    Offer,
    Choice,
    Challenge,
    Response,
    Result,
    ClientInit,
    ServerInit,
    /// After a gap or a message out of turn, with the segments that have been searched since.
    Lost(u8),
}

#[derive(Default)]
struct Rfb {
    due: Due,
    transaction: Option<u64>,
    /// From version 3.8 on, there is a result even without authentication.
    always_answers: bool,
    /// The server may yet decide on the security, in a message that looks like a result.
    may_decide: bool,
}

impl Messages for Rfb {
    fn extent(&self, direction: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match (direction, self.due_for(direction, bytes)) {
            (_, Due::Lost(_)) => Extent::Whole(bytes.len()),
            (ToClient, Due::ServerVersion) | (ToServer, Due::ClientVersion) => Extent::Whole(12),
            (ToClient, Due::Decision | Due::Result) => Extent::Whole(4),
            (ToClient, Due::Offer) => Extent::counted(bytes, 1, 1),
            (ToServer, Due::Choice | Due::ClientInit) => Extent::Whole(1),
            (ToClient, Due::Challenge) | (ToServer, Due::Response) => Extent::Whole(16),
            (ToClient, Due::ServerInit) => Extent::counted(bytes, 24, 4),
            _ => Extent::Invalid,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let id = *self.transaction.get_or_insert_with(|| ledger.open().id);
        ledger.frame(direction, PDU, bytes);
        let due = self.due_for(direction, bytes);
        let side = ledger.side(id, if due == Due::Decision { ToServer } else { direction });
        match self.read(due, bytes, side) {
            Some(due) => self.due = due,
            None => ledger.phase = Phase::Finished,
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "confused_state");
        self.interrupt(direction, ledger);
    }

    fn interrupt(&mut self, _: Direction, _: &mut Ledger) {
        if !matches!(self.due, Due::Lost(_)) {
            self.may_decide = matches!(self.due, Due::ServerVersion | Due::ClientVersion | Due::Decision);
            self.due = Due::Lost(0);
        }
    }
}

impl Rfb {
    /// Once the turns are lost, a result and the server's description are known by their shapes.
    fn due_for(&self, direction: Direction, bytes: &[u8]) -> Due {
        let fills_segment = || Extent::counted(bytes, 24, 4) == Extent::Whole(bytes.len());
        match (self.due, direction, bytes) {
            (Due::Lost(_), ToClient, [0, 0, 0, 0..=2]) if !self.may_decide => Due::Result,
            (Due::Lost(_), ToClient, [_, _, _, _, 8 | 16 | 32, ..]) if fills_segment() => Due::ServerInit,
            (due, ..) => due,
        }
    }

    /// `None` once there is nothing more to read.
    fn read(&mut self, due: Due, bytes: &[u8], side: &mut Side) -> Option<Due> {
        let number = Reader(bytes).number(bytes.len().min(4))?;
        Some(match due {
            Due::ServerVersion | Due::ClientVersion => {
                side.raise_if(!bytes.starts_with(b"RFB "), "malformed_message");
                side.keep(VERSION, &bytes[4..11]);
                self.always_answers = bytes[8..11] >= b"008"[..];
                match due {
                    Due::ServerVersion => Due::ClientVersion,
                    _ if bytes[8..11] < b"007"[..] => Due::Decision,
                    _ => Due::Offer,
                }
            }
            Due::Offer => (bytes.len() > 1).then_some(Due::Choice)?,
            Due::Decision | Due::Choice => {
                side.keep_number(SECURITY, number);
                side.raise_if(number > 2, "unimplemented_security_type");
                match number {
                    1 if self.always_answers => Due::Result,
                    1 => Due::ClientInit,
                    2 => Due::Challenge,
                    _ => return None,
                }
            }
            Due::Challenge => Due::Response,
            Due::Response => Due::Result,
            Due::Result => {
                side.keep_number(RESULT, number.min(3));
                side.raise_if(number > 2, "unknown_security_result");
                (number == 0).then_some(Due::ClientInit)?
            }
            Due::Lost(searched) => (searched < MAX_SEARCHED).then_some(Due::Lost(searched + 1))?,
            Due::ClientInit => Due::ServerInit,
            Due::ServerInit => {
                side.keep(NAME, &bytes[24..]);
                return None;
            }
        })
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let (client, server) = (transaction.side(ToServer), transaction.side(ToClient));
    record.text("server_protocol_version", server.bytes(VERSION));
    record.text("client_protocol_version", client.bytes(VERSION));
    record.set("authentication", Record::of(|login| login.set("security_type", client.number(SECURITY))));
    record.set("framebuffer", Record::of(|screen| screen.text("name", server.bytes(NAME))));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{Flow, counted, tcp};

    #[test]
    fn follows_the_handshake() {
        let (version, screen) = (b"RFB 003.008\n", [vec![0; 20], counted(4, b"desk")].concat());
        let turns: [&[u8]; 9] =
            [version, version, b"\x01\x02", b"\x02", &[7; 16], &[8; 16], &[0; 4], b"\x01", &screen];
        let seen = tcp(5900, &[ToClient, ToServer].into_iter().cycle().zip(turns).collect::<Vec<_>>());
        assert_eq!(
            [seen.request("rfb.sectype"), seen.response("rfb.secresult"), seen.response("rfb.name")],
            [["2"], ["ok"], ["desk"]]
        );
        assert_eq!((seen.phase, seen.events()), (Phase::Finished, vec![]));
    }

    #[test]
    fn finds_the_result_and_the_name_after_a_gap() {
        let (version, screen) = (b"RFB 003.008\n", [vec![32; 20], counted(4, b"desk")].concat());
        // The challenge is lost, which shows only when the server speaks again.
        let start = || {
            let flow = Flow::tcp(5900).send(ToClient, version).send(ToServer, version);
            flow.send(ToClient, b"\x01\x02")
                .send(ToServer, b"\x02")
                .send(ToServer, &[8; 16])
                .lose(ToClient, 16)
        };
        assert_eq!(start().play(&[(ToClient, &[0, 0, 0, 1])]).response("rfb.secresult"), ["fail"]);
        let seen = start().lose(ToClient, 4).play(&[(ToServer, b"\x01"), (ToClient, &screen)]);
        assert_eq!((seen.response("rfb.name"), seen.phase), (vec!["desk".into()], Phase::Finished));
        assert_eq!(start().play(&[(ToServer, &b"pointer"[..]); 17]).phase, Phase::Finished);
    }
}
