//! WebSocket, after an HTTP upgrade. A message is a transaction, and so is each control frame.

use flate2::{Decompress, FlushDecompress};

use super::argument::flags;
use super::record::name_of;
use super::*;

pub(super) static WEBSOCKET: Protocol = Protocol::over_tcp(&["websocket"], |_| Guess::No)
    .parsed(FIELDS, Framed::<WebSocket>::start, describe)
    .with(&[Predicate {
        names: &["websocket.flags"],
        field: FLAGS,
        compile: |text| flags(&[("fin", 0x80), ("comp", 0x40)], text),
    }]);

/// The bytes of a message that rules see, which is Suricata's default.
const MAX_PAYLOAD: usize = 64 << 10;
/// The most bytes that one segment is expanded to.
const MAX_EXPANDED: usize = 16 << 20;
const FIN: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const OPCODES: &[(&str, u64)] =
    &[("continuation", 0), ("text", 1), ("binary", 2), ("close", 8), ("ping", 9), ("pong", 10)];

const INFLATION_EFFORT: usize = 100;

fields! {
    events ["skip_end_of_payload" "reassembly_limit_reached"];
    FLAGS = hidden(&["frame flags"]).logged();
    OPCODE = named(&["websocket.opcode"], OPCODES).logged();
    MASK = number(&["websocket.mask"]).logged();
    PAYLOAD = Field::new(Kind::Body, &["websocket.payload"]);
    PDU = frame(&["pdu"]);
    HEADER = frame(&["header"]);
    DATA = frame(&["data"]);
}

/// The lengths of a frame's header and of its data.
fn lengths(bytes: &[u8]) -> Option<(usize, u64)> {
    let mut reader = Reader::at(bytes, 1);
    let second = reader.u8()?;
    let len = match second & 0x7f {
        126 => reader.number(2)?,
        127 => reader.number(8)?,
        len => len.into(),
    };
    reader.take(if second >= 0x80 { 4 } else { 0 })?;
    Some((bytes.len() - reader.0.len(), len))
}

struct Message {
    transaction: u64,
    body: Option<u16>,
    is_compressed: bool,
}

#[derive(Default)]
struct Half {
    /// The first byte of the frame under way.
    first: u8,
    mask: [u8; 4],
    /// A data message, and a control frame that has come between its fragments.
    messages: [Option<Message>; 2],
    inflater: Option<Box<Decompress>>,
    unmasked: Vec<u8>,
    lost: bool,
}

#[derive(Default)]
struct WebSocket([Half; 2]);

impl Messages for WebSocket {
    fn extent(&self, direction: Direction, bytes: &[u8], ledger: &Ledger) -> Extent {
        match lengths(bytes) {
            _ if self.0[direction.index()].lost && !matches!(bytes[0] & 0x3f, 0..=2 | 8..=10) => {
                Extent::Invalid
            }
            None => Extent::NeedMore,
            Some((head, rest @ ..0x10_0000)) if ledger.wants(direction, &[PDU, DATA]) => {
                Extent::Whole(head + rest as usize)
            }
            Some((head, rest)) => Extent::Streamed { head, rest: rest & u64::MAX >> 1 },
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let Some((header, len)) = lengths(bytes) else { return };
        ledger.frames(direction, [PDU, HEADER, DATA], bytes, header);
        let (half, first) = (&mut self.0[direction.index()], bytes[0]);
        let mask = Reader::at(bytes, header.saturating_sub(4)).array().filter(|_| bytes[1] >= 0x80);
        (half.first, half.mask, half.lost) = (first, mask.unwrap_or_default(), false);
        if first & 0x0f != 0 {
            half.end(direction, ledger);
        }
        half.messages[half.slot()].get_or_insert_with(|| {
            let transaction = ledger.open_one_way(direction);
            let side = transaction.side_mut(direction);
            side.keep_number(OPCODE, first & 0x0f);
            side.keep_number(FLAGS, first);
            mask.into_iter().for_each(|mask| side.keep_number(MASK, u32::from_be_bytes(mask)));
            Message {
                body: side.open_body(&[PAYLOAD]),
                transaction: transaction.id,
                is_compressed: first & COMPRESSED != 0,
            }
        });
        self.rest(direction, &bytes[header..], len.saturating_sub((bytes.len() - header) as u64), ledger);
    }

    fn rest(&mut self, direction: Direction, bytes: &[u8], left: u64, ledger: &mut Ledger) {
        let half = &mut self.0[direction.index()];
        let is_last = left == 0 && half.first & FIN != 0;
        if ledger.wants(direction, &[PAYLOAD]) {
            half.write(direction, bytes, is_last, ledger);
        }
        if is_last {
            half.end(direction, ledger);
        }
    }

    fn interrupt(&mut self, direction: Direction, ledger: &mut Ledger) {
        let half = &mut self.0[direction.index()];
        half.end(direction, ledger);
        (half.lost, half.inflater) = (true, None);
    }

    fn held(&self) -> usize {
        self.0
            .iter()
            .map(|half| half.unmasked.capacity() + half.inflater.as_ref().map_or(0, |_| 48 << 10))
            .sum()
    }
}

impl Half {
    fn slot(&self) -> usize {
        usize::from(self.first >> 3 & 1)
    }

    fn end(&mut self, direction: Direction, ledger: &mut Ledger) {
        if let Some(message) = self.messages[self.slot()].take() {
            ledger.side(message.transaction, direction).reach(COMPLETE);
        }
    }

    fn write(&mut self, direction: Direction, bytes: &[u8], is_last: bool, ledger: &mut Ledger) {
        let Some(message) = &mut self.messages[self.slot()] else { return };
        self.unmasked.clear();
        self.unmasked.extend_from_slice(bytes);
        let (words, tail) = self.unmasked.as_chunks_mut();
        let mask = u32::from_ne_bytes(self.mask);
        words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ mask).to_ne_bytes());
        tail.iter_mut().zip(self.mask).for_each(|(byte, mask)| *byte ^= mask);
        self.mask.rotate_left(bytes.len() % 4);
        let side = ledger.side(message.transaction, direction);
        let mut keep = |bytes: &[u8]| {
            side.grow(&mut message.body, bytes, MAX_PAYLOAD);
            side.raise_if(message.body.is_none(), "reassembly_limit_reached");
        };
        if !message.is_compressed {
            return keep(&self.unmasked);
        }
        // The sender leaves out the end of each flush. Later messages may refer to this one, so all is inflated.
        self.unmasked.extend_from_slice(if is_last { b"\0\0\xff\xff" } else { b"" });
        let inflater = self.inflater.get_or_insert_with(|| Box::new(Decompress::new(false)));
        let (mut input, mut out) = (Reader(&self.unmasked), [0; 8192]);
        for _ in 0..MAX_EXPANDED / out.len() {
            let before = (inflater.total_in(), inflater.total_out());
            let status = inflater.decompress(input.0, &mut out, FlushDecompress::None);
            let made = (inflater.total_out() - before.1) as usize;
            input.skip((inflater.total_in() - before.0) as usize);
            keep(&out[..made]);
            if !crate::flow::effort::spend(made / 2 + INFLATION_EFFORT) {
                return;
            }
            match status {
                Ok(flate2::Status::StreamEnd) | Err(_) => return self.inflater = None,
                _ if made < out.len() => return,
                _ => {}
            }
        }
        side.exceed("skip_end_of_payload");
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    record.set("fin", side.number(FLAGS).map(|first| first as u8 & FIN != 0));
    record.set("mask", side.number(MASK));
    record.set("opcode", side.number(OPCODE).and_then(|opcode| name_of(OPCODES, opcode)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::tcp;

    #[test]
    fn unmasks_joins_and_inflates_messages() {
        let seen = tcp(
            80,
            &[
                (ToServer, b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\n\r\n"),
                (
                    ToClient,
                    b"HTTP/1.1 101 Switching\r\nUpgrade: WebSocket\r\n\r\n\x01\x03Hel\x89\x01!\x80\x02lo",
                ),
                (ToServer, b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58"),
                (ToClient, b"\xc1\x07\xf2\x48\xcd\xc9\xc9\x07\0\xc1\x05\xf2\0\x11\0\0"),
            ],
        );
        assert_eq!(
            [seen.request("websocket.payload"), seen.request("websocket.mask")],
            [["Hello"], ["939139389"]]
        );
        assert_eq!(seen.response("websocket.payload"), ["Hello", "!", "Hello", "Hello"]);
        assert_eq!(seen.response("websocket.opcode"), ["text", "ping", "text", "text"]);
    }
}
