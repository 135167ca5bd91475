//! IKE 1 and 2, as far as they are in the clear. Each message is a transaction.

use smallvec::SmallVec;

use super::argument::attribute;
use super::record::push_hex;
use super::*;

pub(super) static IKE: Protocol = Protocol::over_udp(&["ike", "ikev2"], probe)
    .served_on(500)
    .parsed(FIELDS, Framed::<Ike>::start, describe)
    .with(&[Predicate {
        names: &["ike.chosen_sa_attribute"],
        field: CHOSEN,
        compile: |text| attribute(ATTRIBUTES, text),
    }]);

const HEADER: usize = 28;
/// The most payloads of a message, and the most parts of each, that are read.
const MAX_PARTS: usize = 255;

/// With their numbers in version 1.
#[rustfmt::skip]
const ATTRIBUTES: &[(&str, u64)] = &[
    ("alg_enc", 1), ("alg_hash", 2), ("alg_auth", 3), ("alg_dh", 4), ("sa_group_type", 5), ("sa_life_type", 11),
    ("sa_life_duration", 12), ("alg_prf", 13), ("sa_key_length", 14), ("sa_field_size", 15),
];

fields! {
    events [
        "malformed_data" "no_encryption" "weak_crypto_enc" "weak_crypto_prf" "weak_crypto_dh" "weak_crypto_auth"
        "weak_crypto_no_dh" | "weak_crypto_nodh" "weak_crypto_no_auth" | "weak_crypto_noauth" "invalid_proposal"
        "unknown_proposal" "payload_extra_data" "multiple_server_proposal"
    ];
    INITIATOR = buffer(&["ike.init_spi"]).request();
    RESPONDER = buffer(&["ike.resp_spi"]).response();
    EXCHANGE = number(&["ike.exchtype"]);
    VENDOR = multi(&["ike.vendor"]).request().logged();
    KEY = buffer(&["ike.key_exchange_payload"]);
    KEY_LENGTH = number(&["ike.key_exchange_payload_length"]);
    NONCE = buffer(&["ike.nonce_payload"]);
    NONCE_LENGTH = number(&["ike.nonce_payload_length"]);
    CHOSEN = hidden(&["chosen attribute"]).response().logged();
    HEAD = hidden(&["message header"]);
}

/// The message, without the marker that tells it from ESP behind a NAT.
fn unmarked(bytes: &[u8]) -> Option<&[u8]> {
    // Without a marker, the initiator's index may start with as many zeros.
    bytes.strip_prefix(&[0; 4]).into_iter().chain([bytes]).find(|bytes| {
        Reader::at(bytes, 24).number(4) == Some(bytes.len() as u64) && matches!(bytes[17] >> 4, 1 | 2)
    })
}

fn probe(opening: &Opening) -> Guess {
    Guess::when(opening.uses_port(&[500, 4500]) && unmarked(opening.bytes).is_some())
}

/// Payloads, proposals and transforms all start with the next one's type and their own length.
fn chain(mut kind: u8, mut reader: Reader<'_>) -> impl Iterator<Item = Option<(u8, Reader<'_>)>> {
    let mut next = move || {
        let own = std::mem::take(&mut kind);
        let (following, len) = (reader.u8()?, reader.skip(1).u16()?);
        let body = reader.take(usize::from(len).checked_sub(4)?)?;
        // What follows an encrypted payload lies inside it.
        kind = if matches!(own, 46 | 53) { 0 } else { following };
        Some((own, Reader(body), kind == 0))
    };
    let mut ended = false;
    let parts = std::iter::from_fn(move || {
        let part = (!ended).then(&mut next)?;
        ended = part.is_none_or(|part| part.2);
        Some(part.map(|part| (part.0, part.1)))
    });
    parts.take(MAX_PARTS)
}

#[derive(Default)]
struct Ike;

impl Messages for Ike {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        match unmarked(bytes) {
            Some(message) => {
                let side = ledger.message(direction);
                if read(direction, message, side).is_none() {
                    side.raise("malformed_data");
                }
            }
            None if ledger.server_port == 500 => ledger.raise(direction, "malformed_data"),
            None => {}
        }
    }
}

fn read(direction: Direction, message: &[u8], side: &mut Side) -> Option<()> {
    side.keep(HEAD, &message[..HEADER]);
    side.build(INITIATOR, |out| push_hex(out, &message[..8], ""));
    side.build(RESPONDER, |out| push_hex(out, &message[8..16], ""));
    side.put_number(EXCHANGE, message[18]);
    let is_first = message[17] >> 4 == 1;
    if message[16] == 0 || is_first && message[19] & 1 != 0 {
        return Some(());
    }
    let mut end = HEADER;
    for payload in chain(message[16], Reader::at(message, HEADER)) {
        let (kind, mut body) = payload?;
        end += 4 + body.0.len();
        let mut sized = |fields: [FieldId; 2], bytes: &[u8]| {
            side.put(fields[0], bytes);
            side.put_number(fields[1], bytes.len() as u64);
        };
        match kind {
            4 | 34 => sized([KEY, KEY_LENGTH], body.skip(if is_first { 0 } else { 4 }).0),
            10 | 40 => sized([NONCE, NONCE_LENGTH], body.0),
            13 | 43 => side.build(VENDOR, |out| push_hex(out, body.0, "")),
            1 | 33 => read_proposals(direction, is_first, *body.skip(if is_first { 8 } else { 0 }), side)?,
            _ => {}
        }
    }
    side.raise_if(end < message.len(), "payload_extra_data");
    Some(())
}

fn read_proposals(direction: Direction, is_first: bool, proposals: Reader, side: &mut Side) -> Option<()> {
    let mut offers = 0;
    for proposal in chain(2, proposals) {
        let mut proposal = proposal?.1;
        let [_, protocol, spi, _] = proposal.array()?;
        let mut algorithms = SmallVec::<(u64, u64), 16>::new();
        for transform in chain(3, *proposal.skip(spi.into())) {
            let mut transform = transform?.1;
            let (kind, id) = (transform.u8()?, transform.skip(1).u16()?);
            if !is_first {
                algorithms.push((
                    [1, 13, 3, 4].get(usize::from(kind).wrapping_sub(1)).copied().unwrap_or(0),
                    id.into(),
                ));
                side.raise_if(!(1..=12).contains(&kind), "unknown_proposal");
            }
            offers += usize::from(is_first);
            while let Some(key) = transform.u16().filter(|_| offers <= 1) {
                let value = if key >= 0x8000 { transform.take(2) } else { transform.counted(2) }?;
                algorithms.push(((key & 0x7fff).into(), Reader(value).number(value.len())? & 0xffff_ffff));
            }
        }
        if !is_first {
            judge(protocol, &algorithms, side);
        }
        algorithms.iter().for_each(|(key, value)| side.put_number(CHOSEN, key << 32 | value));
        offers += usize::from(!is_first);
    }
    side.raise_if(direction == ToClient && offers > 1, "multiple_server_proposal");
    Some(())
}

/// Takes a proposal of version 2.
fn judge(protocol: u8, algorithms: &[(u64, u64)], side: &mut Side) {
    for algorithm in algorithms {
        match algorithm {
            (1, 1..=9 | 11) => side.raise("weak_crypto_enc"),
            (13, 1 | 2) => side.raise("weak_crypto_prf"),
            (3, 1..=7) => side.raise("weak_crypto_auth"),
            (4, 1 | 2 | 5 | 22) => side.raise("weak_crypto_dh"),
            (4 | 13, 0) => side.raise("invalid_proposal"),
            _ => {}
        }
    }
    let is_authenticated =
        algorithms.iter().any(|algorithm| matches!(algorithm, (3, 1..) | (1, 14..=16 | 18..=21 | 25..=28)));
    side.raise_if(!is_authenticated, "weak_crypto_no_auth");
    side.raise_if(algorithms.iter().all(|algorithm| algorithm.0 != 4), "weak_crypto_no_dh");
    side.raise_if(protocol == 2, "no_encryption");
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let Some(header) = transaction.message().bytes(HEAD) else { return };
    record.set("version_major", header[17] >> 4);
    record.set("version_minor", header[17] & 15);
    record.set("init_spi", hex::encode(&header[..8]));
    record.set("resp_spi", hex::encode(&header[8..16]));
    record.set("message_id", Reader::at(header, 20).u32());
    record.set("exchange_type", header[18]);
    let (side, is_first) = (transaction.message(), header[17] >> 4 == 1);
    for chosen in side.values(CHOSEN).filter(|_| transaction.only == Some(ToClient)) {
        if let Some(name) = record::name_of(ATTRIBUTES, chosen.number >> 32) {
            record.own.put_named(&format!("{name}_raw"), chosen.number as u32);
        }
    }
    let details = Record::of(|details| {
        details.set("encrypted_payloads", is_first.then_some(header[19] & 1 != 0));
        details.list("vendor_ids", side, VENDOR);
    });
    record.set(if is_first { "ikev1" } else { "ikev2" }, details);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{holds, udp};

    fn part(next: u8, body: &[&[u8]]) -> Vec<u8> {
        [&[next, 0, 0, 4 + body.concat().len() as u8], &body.concat()[..]].concat()
    }

    fn message(version: u8, first: u8, payloads: &[Vec<u8>]) -> Vec<u8> {
        let len = HEADER + payloads.concat().len();
        [&[0xab; 16][..], &[first, version << 4, 2, 0, 0, 0, 0, 0, 0, 0, 0, len as u8], &payloads.concat()]
            .concat()
    }

    #[test]
    fn reads_what_the_responder_chose() {
        let transform = part(0, &[&[1, 1, 0, 0], b"\x80\x01\0\x07\0\x0c\0\x04\0\x01\x51\x80"]);
        let association = part(10, &[&[0; 8], &part(0, &[&[1, 1, 0, 1], &transform])]);
        let seen = udp(500, &[(ToClient, &message(1, 1, &[association, part(0, &[b"nonce"])]))]);
        assert_eq!(
            [seen.response("ike.resp_spi"), seen.response("ike.nonce_payload")],
            [["abababababababab"], ["nonce"]]
        );
        let duration = seen.response("chosen attribute")[1].parse().unwrap();
        assert!(holds(&IKE, "ike.chosen_sa_attribute", "sa_life_duration=86400", b"", duration));
    }

    #[test]
    fn reports_weak_proposals() {
        let proposal = part(0, &[&[1, 1, 0, 2], &part(3, &[&[1, 0, 0, 3]]), &part(0, &[&[4, 0, 0, 2]])]);
        let seen = udp(4500, &[(ToServer, &[vec![0; 4], message(2, 33, &[part(0, &[&proposal])])].concat())]);
        assert_eq!(seen.events(), ["weak_crypto_enc", "weak_crypto_dh", "weak_crypto_no_auth"]);
    }

    #[test]
    fn reports_bytes_after_the_last_payload() {
        let padded = message(1, 10, &[part(0, &[b"nonce"]), b"more".into()]);
        assert_eq!(udp(500, &[(ToServer, &padded)]).events(), ["payload_extra_data"]);
    }

    #[test]
    fn tells_an_index_with_zeros_from_a_marker() {
        let mut message = message(1, 10, &[part(0, &[b"nonce"])]);
        message[..4].fill(0);
        assert_eq!(udp(500, &[(ToServer, &message)]).request("ike.init_spi"), ["00000000abababab"]);
    }
}
