//! TFTP's requests, each a transaction. The transfer that follows is a flow of its own.

use super::*;

pub(super) static TFTP: Protocol = Protocol::over_udp(&["tftp"], |opening| {
    Guess::when(opening.server_port == 69 && matches!(opening.bytes, [0, 1 | 2, _, _, ..]))
})
.served_on(69)
.parsed(FIELDS, Framed::<Tftp>::start, describe);

fields! {
    events ["malformed_data"];
    REQUEST = hidden(&["request packet"]).request();
}

/// Whether it reads, the file and the mode.
fn parse(bytes: &[u8]) -> Option<(bool, &[u8], &[u8])> {
    let [0, opcode @ (1 | 2), rest @ ..] = bytes else { return None };
    let (name, rest) = head::split(rest, 0)?;
    Some((*opcode == 1, name, head::split(rest, 0)?.0))
}

#[derive(Default)]
struct Tftp;

impl Messages for Tftp {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if direction == ToServer && matches!(bytes, [0, 1 | 2, ..]) {
            let side = ledger.message(direction);
            side.keep(REQUEST, bytes);
            side.raise_if(parse(bytes).is_none(), "malformed_data");
        }
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let Some((reads, name, mode)) = transaction.message().bytes(REQUEST).and_then(parse) else { return };
    record.set("packet", if reads { "read" } else { "write" });
    record.text("file", name);
    record.text("mode", mode);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::udp;

    #[test]
    fn logs_requests() {
        let seen = udp(69, &[(ToServer, b"\0\x01boot\0octet\0"), (ToServer, b"\0\x02boot")]);
        assert_eq!(
            seen.records[&0]["tftp"],
            serde_json::json!({"packet": "read", "file": "boot", "mode": "octet"})
        );
        assert_eq!(seen.events(), ["malformed_data"]);
    }
}
