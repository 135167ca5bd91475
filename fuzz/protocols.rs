//! Feeds every parser any bytes, in any pieces and with gaps. Nothing may panic or hang.
//!
//! An input is a protocol's number, a byte of options, and then pieces: each a byte for the direction and
//! any gap, a length of two bytes, and the data. A number past the last protocol leaves it to detection.
//! `PROTOCOL=smb` confines a run to one parser.
#![no_main]

use std::sync::LazyLock;

use xskfw::app::{App, Needs, ProtocolId};
use xskfw::config::Reassembly;
use xskfw::flow::stream::Limits;
use xskfw::model::{Direction, Tuple, protocol};

const PORTS: [u16; 16] = [21, 23, 25, 53, 69, 88, 123, 443, 445, 500, 502, 1883, 2049, 4500, 5353, 7000];

static NEEDS: LazyLock<[Needs; 2]> = LazyLock::new(|| [false, true].map(Needs::everything));
static CHOSEN: LazyLock<Option<ProtocolId>> = LazyLock::new(|| {
    std::env::var("PROTOCOL").ok().map(|name| ProtocolId::named(&name).expect("PROTOCOL names no protocol"))
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[number, options], mut pieces)) = input.split_first_chunk() else { return };
    let chosen = CHOSEN.or(ProtocolId::all().nth(usize::from(number % 64)));
    let is_tcp = chosen.map_or(options & 1 == 0, |id| id.get().tcp && (options & 1 == 0 || !id.get().udp));
    let protocol = if is_tcp { protocol::TCP } else { protocol::UDP };
    let tuple = Tuple { protocol, dst_port: PORTS[usize::from(options >> 4)], ..Tuple::default() };
    let (needs, limits) = (&NEEDS[usize::from(options >> 1 & 1)], Limits::new(&Reassembly::default()));
    let mut app = App::new(&tuple, Direction::ToServer);
    chosen.into_iter().for_each(|id| app.adopt(id, needs));
    while let Some((&[kind, high, low], rest)) = pieces.split_first_chunk() {
        let direction = Direction::BOTH[usize::from(kind & 1)];
        let data;
        (data, pieces) = rest.split_at(rest.len().min(u16::from_be_bytes([high, low]).into()));
        if is_tcp && kind >= 0xe0 {
            app.gap(direction, u64::from(kind >> 1 & 15) + 1);
        }
        app.feed(direction, data, needs);
        for transaction in app.transactions().rev().take(4) {
            transaction.describe(direction).to_map();
        }
        let _affordable = app.settle(direction, &limits);
    }
    Direction::BOTH.into_iter().for_each(|direction| app.close(direction));
});
