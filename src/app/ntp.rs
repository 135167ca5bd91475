//! NTP. Each message is a transaction.

use super::*;

pub(super) static NTP: Protocol = Protocol::over_udp(&["ntp"], |opening| {
    Guess::when(
        opening.uses_port(&[123]) && opening.bytes.len() >= LEN && matches!(opening.bytes[0] >> 3 & 7, 3 | 4),
    )
})
.served_on(123)
.parsed(FIELDS, Framed::<Ntp>::start, describe);

const LEN: usize = 48;
#[rustfmt::skip]
const MODES: &[(&str, u64)] = &[
    ("reserved", 0), ("symmetric_active", 1), ("symmetric_passive", 2), ("client", 3), ("server", 4), ("broadcast", 5),
    ("control", 6), ("private", 7),
];

fields! {
    events ["malformed_data"];
    VERSION = number(&["ntp.version"]);
    MODE = named(&["ntp.mode"], MODES);
    STRATUM = number(&["ntp.stratum"]);
    REFERENCE = buffer(&["ntp.reference_id"]);
}

#[derive(Default)]
struct Ntp;

impl Messages for Ntp {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = ledger.message(direction);
        if bytes.len() < LEN {
            return side.raise("malformed_data");
        }
        side.keep_number(VERSION, bytes[0] >> 3 & 7);
        side.keep_number(MODE, bytes[0] & 7);
        side.keep_number(STRATUM, bytes[1]);
        side.put(REFERENCE, &bytes[12..16]);
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    for (key, field) in [("version", VERSION), ("mode", MODE), ("stratum", STRATUM)] {
        record.set(key, transaction.message().number(field));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::udp;

    #[test]
    fn reads_the_header() {
        let reply = [&[0x24, 2][..], &[0; 10], b"RATE", &[0; 32]].concat();
        let seen = udp(123, &[(ToClient, &reply), (ToClient, b"short")]);
        let fields = ["ntp.version", "ntp.mode", "ntp.stratum", "ntp.reference_id", "app-layer-event"];
        assert_eq!(
            fields.map(|field| seen.response(field)),
            [["4"], ["server"], ["2"], ["RATE"], ["malformed_data"]]
        );
    }
}
