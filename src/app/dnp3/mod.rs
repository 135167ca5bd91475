//! DNP3 over TCP. Each application fragment is a transaction.

mod objects;

use super::argument::{choices, integer};
use super::*;

pub(super) static DNP3: Protocol = Protocol::over_tcp(&["dnp3"], |opening| match opening.bytes {
    [5] | [5, 0x64, ..] if opening.bytes.len() < HEADER => Guess::NeedMore,
    [5, 0x64, ..] => Guess::when(checked(&opening.bytes[..HEADER]).is_some()),
    _ => Guess::No,
})
.parsed(FIELDS, Framed::<Dnp3>::start, describe)
.with(&[
    Predicate { names: &["dnp3_ind"], field: INDICATIONS, compile: any_indication },
    Predicate { names: &["dnp3_obj"], field: OBJECT, compile: object },
]);

const HEADER: usize = 10;
const BLOCK: usize = 16;
const MAX_FRAGMENT: usize = 64 << 10;
/// So many requests in a row without an answer are a flood.
const MAX_WAITING: u16 = 500;

#[rustfmt::skip]
const FUNCTIONS: &[(&str, u64)] = &[
    ("confirm", 0), ("read", 1), ("write", 2), ("select", 3), ("operate", 4), ("direct_operate", 5),
    ("direct_operate_nr", 6), ("immed_freeze", 7), ("immed_freeze_nr", 8), ("freeze_clear", 9), ("freeze_clear_nr", 10),
    ("freeze_at_time", 11), ("freeze_at_time_nr", 12), ("cold_restart", 13), ("warm_restart", 14),
    ("initialize_data", 15), ("initialize_appl", 16), ("start_appl", 17), ("stop_appl", 18), ("save_config", 19),
    ("enable_unsolicited", 20), ("disable_unsolicited", 21), ("assign_class", 22), ("delay_measure", 23),
    ("record_current_time", 24), ("open_file", 25), ("close_file", 26), ("delete_file", 27), ("get_file_info", 28),
    ("authenticate_file", 29), ("abort_file", 30), ("activate_config", 31), ("authenticate_req", 32),
    ("authenticate_err", 33), ("response", 129), ("unsolicited_response", 130), ("authenticate_resp", 131),
];
#[rustfmt::skip]
const BITS: &[(&str, u64)] = &[
    ("all_stations", 0x100), ("class_1_events", 0x200), ("class_2_events", 0x400), ("class_3_events", 0x800),
    ("need_time", 0x1000), ("local_control", 0x2000), ("device_trouble", 0x4000), ("device_restart", 0x8000),
    ("no_func_code_support", 1), ("object_unknown", 2), ("parameter_error", 4), ("event_buffer_overflow", 8),
    ("already_executing", 0x10), ("config_corrupt", 0x20), ("reserved_2", 0x40), ("reserved_1", 0x80),
];

fields! {
    events ["flooded" "len_too_small" "bad_link_crc" "bad_transport_crc" "malformed" "unknown_object"];
    FUNCTION = named(&["dnp3_func", "dnp3.func"], FUNCTIONS);
    INDICATIONS = hidden(&["indications"]).response();
    OBJECT = hidden(&["object"]);
    DATA = buffer(&["dnp3.data", "dnp3_data"]);
}

fn any_indication(text: &str) -> Result<Test, String> {
    let list = choices(BITS, text)?;
    Ok(Box::new(move |value, _| list.iter().any(|&(clear, bit)| (value.number & bit == 0) == clear)))
}

fn object(text: &str) -> Result<Test, String> {
    let (group, variation) = text.split_once(',').ok_or("it is written GROUP,VARIATION")?;
    let wanted = integer(group.trim())? << 8 | integer(variation.trim())?;
    Ok(Box::new(move |value, _| value.number == wanted))
}

fn crc(bytes: &[u8]) -> [u8; 2] {
    let bit = |crc: u16, _| crc >> 1 ^ if crc & 1 == 1 { 0xa6bc } else { 0 };
    (!bytes.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), bit))).to_le_bytes()
}

/// A block without its checksum, if that is right.
fn checked(block: &[u8]) -> Option<&[u8]> {
    block.split_last_chunk().filter(|(data, sum)| crc(data) == **sum).map(|(data, _)| data)
}

#[derive(Default)]
struct Dnp3 {
    fragments: [Vec<u8>; 2],
    waiting: u16,
}

impl Messages for Dnp3 {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match *bytes {
            [5] | [5, 0x64] => Extent::NeedMore,
            [5, 0x64, len, ..] => {
                let data = usize::from(len.saturating_sub(5));
                Extent::Whole(HEADER + data + 2 * data.div_ceil(BLOCK))
            }
            // A station searches for the next start.
            _ => Extent::Unreadable(memchr::memchr(5, &bytes[1..]).map_or(bytes.len(), |at| at + 1)),
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        self.frame(direction, bytes, ledger).unwrap_or_else(|event| ledger.raise(direction, event));
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed");
    }

    fn held(&self) -> usize {
        self.fragments.iter().map(Vec::capacity).sum()
    }
}

impl Dnp3 {
    fn frame(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> Result<(), &'static str> {
        if checked(&bytes[..HEADER]).ok_or("bad_link_crc")?[2] < 5 {
            return Err("len_too_small");
        }
        let blocks = bytes[HEADER..].chunks(BLOCK + 2).map(checked).collect::<Option<Vec<_>>>();
        let segment = blocks.ok_or("bad_transport_crc")?.concat();
        let (Some((transport, data)), fragment) =
            (segment.split_first(), &mut self.fragments[direction.index()])
        else {
            return Ok(());
        };
        if transport & 0x40 != 0 {
            fragment.clear();
        }
        ledger.limits_hit += u32::from(fragment.len() + data.len() > MAX_FRAGMENT);
        fragment.extend_from_slice(Reader(data).take_up_to(MAX_FRAGMENT - fragment.len()));
        if transport & 0x80 == 0 {
            return Ok(());
        }
        let (fragment, side) = (std::mem::take(fragment), ledger.message(direction));
        self.waiting = if direction == ToServer { self.waiting.saturating_add(1) } else { 0 };
        side.raise_if(self.waiting == MAX_WAITING, "flooded");
        let function = *fragment.get(1).ok_or("malformed")?;
        side.keep_number(FUNCTION, function);
        if side.wants_any(&[EVENT, OBJECT]) {
            let objects = Reader::at(&fragment, if function < 129 { 2 } else { 4 });
            objects::read(function, objects, side).unwrap_or_else(|| side.raise("malformed"));
        }
        Reader::at(&fragment, 2).u16().into_iter().for_each(|bits| side.put_number(INDICATIONS, bits));
        side.put(DATA, &fragment);
        Ok(())
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    record.set("type", if transaction.only == Some(ToServer) { "request" } else { "response" });
    record.set(
        "application",
        Record::of(|layer| layer.set("function_code", transaction.message().number(FUNCTION))),
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{holds, tcp};

    fn frame(segment: &[u8]) -> Vec<u8> {
        let header = [5, 0x64, 5 + segment.len() as u8, 0xc4, 1, 0, 2, 0];
        [&header[..]]
            .into_iter()
            .chain(segment.chunks(BLOCK))
            .flat_map(|block| [block, &crc(block)].concat())
            .collect()
    }

    #[test]
    fn joins_segments_and_checks_their_sums() {
        assert_eq!(crc(b"123456789"), 0xea82_u16.to_le_bytes());
        let mut broken = frame(b"\xc0 \x01");
        broken[HEADER] ^= 1;
        let frames = [frame(b"\x40 \x0dmore than one block, "), frame(b"\x81and the end"), broken].concat();
        let seen = tcp(20_000, &[(ToServer, &frames)]);
        assert_eq!(
            [seen.request("dnp3_func"), seen.events()],
            [&["cold_restart"][..], &["unknown_object", "bad_transport_crc"]]
        );
        assert_eq!(seen.request("dnp3.data"), [" \rmore than one block, and the end"]);
    }

    #[test]
    fn walks_the_objects_of_a_response() {
        let response =
            frame(b"\xc0\xc0\x81\0\0\x01\x01\0\0\x08ab\x1e\x02\x17\x01\x05abc\x32\x01\x07\x01moment");
        let seen = tcp(20_000, &[(ToClient, &response)]);
        assert_eq!(seen.response("object"), ["257", "7682", "12801"]);
        assert!(seen.events().is_empty() && holds(&DNP3, "dnp3_obj", "30,2", b"", 7682));
    }

    #[test]
    fn finds_a_frame_after_junk() {
        let frames = [frame(b"\xc0\xc0\x01"), b"a\x05b".into(), frame(b"\xc1\xc1\x0d")].concat();
        let seen = testing::Flow::tcp(20_000).play(&[(ToServer, &frames)]);
        assert_eq!(seen.request("dnp3_func"), ["read", "cold_restart"]);
    }
}
