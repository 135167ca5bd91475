//! Telnet, as frames: commands, and the lines of text between them.

use super::ledger::OpenFrame;
use super::*;

pub(super) static TELNET: Protocol = Protocol::over_tcp(&["telnet"], |opening| match opening.bytes {
    [IAC, WILL..=DONT, ..] => Guess::when(opening.uses_port(&[23, 2323])),
    [IAC] => Guess::NeedMore,
    _ => Guess::No,
})
.parsed(FIELDS, Framed::<Telnet>::start, |_, _| {});

const IAC: u8 = 255;
const DONT: u8 = 254;
const WILL: u8 = 251;
const SUBNEGOTIATION: u8 = 250;
const END: u8 = 240;
const MAX_COMMAND: usize = 4096;

fields! {
    events ["malformed_data"];
    PDU = frame(&["pdu"]);
    CONTROL = frame(&["ctl"]);
    DATA = frame(&["data"]);
}

/// By direction, the frames of the line that is being typed.
#[derive(Default)]
struct Telnet([Option<[Option<OpenFrame>; 2]>; 2]);

impl Messages for Telnet {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match bytes {
            [IAC] => Extent::NeedMore,
            [IAC, WILL..=DONT, ..] => Extent::Whole(3),
            [IAC, SUBNEGOTIATION, ..] => match memchr::memmem::find(bytes, &[IAC, END]) {
                Some(end) => Extent::Whole(end + 2),
                None if bytes.len() < MAX_COMMAND => Extent::NeedMore,
                None => Extent::Invalid,
            },
            [IAC, ..] => Extent::Whole(2),
            _ => Extent::Whole(
                memchr::memchr2(IAC, b'\n', bytes)
                    .map_or(bytes.len(), |at| at + usize::from(bytes[at] != IAC)),
            ),
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if bytes[0] == IAC {
            return [PDU, CONTROL].into_iter().for_each(|field| ledger.frame(direction, field, bytes));
        }
        let line = self.0[direction.index()]
            .get_or_insert_with(|| [PDU, DATA].map(|field| ledger.open_frame(direction, field)));
        line.iter_mut().for_each(|frame| ledger.extend_frame(frame, bytes));
        if bytes.ends_with(b"\n") || bytes.ends_with(b"\r\0") {
            self.close(direction, ledger);
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
    }

    fn interrupt(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.close(direction, ledger);
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.0[direction.index()].take().iter_mut().flatten().for_each(|frame| ledger.close_frame(frame));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{Flow, tcp};

    #[test]
    fn joins_typed_letters_into_lines() {
        let typed = [&b"\xff\xfd\x01l"[..], b"\xff\xfa\x18\0vt\xff\xf0s\r", b"\nid\r\n"]
            .map(|bytes| (ToServer, bytes));
        assert_eq!(tcp(23, &typed).protocol, Some("telnet"));
        let seen = Flow::new(crate::model::protocol::TCP, 23, true).play(&typed);
        assert_eq!(seen.request("data"), ["ls\r\n", "id\r\n"]);
        assert_eq!(seen.raw(ToServer, "ctl"), [&b"\xff\xfd\x01"[..], b"\xff\xfa\x18\0vt\xff\xf0"]);
    }
}
