//! BitTorrent's distributed hash table. Each message is a transaction.

use super::*;

pub(super) static DHT: Protocol = Protocol::over_udp(&["bittorrent-dht"], |opening| {
    Guess::when(
        opening.bytes.starts_with(b"d")
            && entry(opening.bytes, b"y").is_some_and(|kind| matches!(kind, b"q" | b"r" | b"e")),
    )
})
.parsed(FIELDS, Framed::<Dht>::start, describe);

fields! {
    events ["malformed_packet"];
    PACKET = hidden(&["packet"]);
}

fn text<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    let (digits, rest) = head::split(reader.0, b':')?;
    *reader = Reader(rest);
    reader.take(head::leading_number(digits, 10)?.try_into().ok()?)
}

/// Takes one value, which is empty unless it is a text.
fn value<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    let mut depth = 0_usize;
    loop {
        match reader.0.first()? {
            b'd' | b'l' => (depth, _) = (depth + 1, reader.u8()),
            b'e' => (depth, _) = (depth.checked_sub(1)?, reader.u8()),
            b'i' => *reader = Reader(head::split(reader.0, b'e')?.1),
            _ if depth == 0 => return text(reader),
            _ => drop(text(reader)?),
        }
        if depth == 0 {
            return Some(b"");
        }
    }
}

/// The text under a key of the outermost dictionary.
fn entry<'a>(packet: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let mut reader = Reader(packet.strip_prefix(b"d")?);
    std::iter::from_fn(|| Some((text(&mut reader)?, value(&mut reader)?)))
        .find(|pair| pair.0 == key)
        .map(|pair| pair.1)
}

#[derive(Default)]
struct Dht;

impl Messages for Dht {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = ledger.message(direction);
        side.keep(PACKET, bytes);
        side.raise_if(side.wants(EVENT) && entry(bytes, b"y").is_none(), "malformed_packet");
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let packet = transaction.message().bytes(PACKET).unwrap_or_default();
    record.set("transaction_id", entry(packet, b"t").map(hex::encode));
    record.text("request_type", entry(packet, b"q"));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::udp;

    #[test]
    fn logs_requests() {
        let seen =
            udp(6881, &[(ToServer, b"d1:ad2:id2:me4:porti7ee1:q4:ping1:t2:aa1:y1:qe"), (ToClient, b"d1:r")]);
        assert_eq!(
            seen.records[&0]["bittorrent_dht"],
            serde_json::json!({"transaction_id": "6161", "request_type": "ping"})
        );
        assert_eq!(seen.events(), ["malformed_packet"]);
    }
}
