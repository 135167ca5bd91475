//! The handshake of RFB, which VNC speaks. A connection is one transaction.

use super::*;

pub(super) static RFB: Protocol =
    Protocol::over_tcp(&["rfb"], |opening| opening.starts(opening.direction, &["RFB "])).parsed(
        FIELDS,
        Framed::<Rfb>::start,
        describe,
    );

const RESULTS: &[(&str, u64)] = &[("ok", 0), ("fail", 1), ("toomany", 2), ("unknown", 3)];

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
}

#[derive(Default)]
struct Rfb {
    due: Due,
    transaction: Option<u64>,
    /// From version 3.8 on, there is a result even without authentication.
    always_answers: bool,
}

impl Messages for Rfb {
    fn extent(&self, direction: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match (direction, self.due) {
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
        let side = ledger.side(id, if self.due == Due::Decision { ToServer } else { direction });
        match self.read(bytes, side) {
            Some(due) => self.due = due,
            None => ledger.phase = Phase::Finished,
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "confused_state");
        ledger.phase = Phase::Finished;
    }

    fn interrupt(&mut self, _: Direction, ledger: &mut Ledger) {
        ledger.phase = Phase::Finished;
    }
}

impl Rfb {
    /// `None` once there is nothing more to read.
    fn read(&mut self, bytes: &[u8], side: &mut Side) -> Option<Due> {
        let number = Reader(bytes).number(bytes.len().min(4))?;
        Some(match self.due {
            Due::ServerVersion | Due::ClientVersion => {
                side.raise_if(!bytes.starts_with(b"RFB "), "malformed_message");
                side.keep(VERSION, &bytes[4..11]);
                self.always_answers = bytes[8..11] >= b"008"[..];
                match self.due {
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
    use crate::app::testing::{counted, tcp};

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
}
