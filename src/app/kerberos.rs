//! Kerberos 5. Each message is a transaction.

use super::argument::{choice, negation};
use super::ber::SEQUENCE;
use super::record::name_of;
use super::*;

pub(super) static KERBEROS: Protocol = Protocol::over_tcp(&["krb5"], probe)
    .and_udp()
    .served_on(88)
    .parsed(FIELDS, Framed::<Kerberos>::start, describe)
    .with(&[Predicate { names: &["krb5.ticket_encryption"], field: TICKET_CIPHER, compile: ciphers }]);

/// The most parts of a name that rules see.
const MAX_PARTS: usize = 64;

#[rustfmt::skip]
const TYPES: &[(&str, u64)] = &[
    ("AS_REQ", 10), ("AS_REP", 11), ("TGS_REQ", 12), ("TGS_REP", 13), ("AP_REQ", 14), ("AP_REP", 15), ("SAFE", 20),
    ("PRIV", 21), ("CRED", 22), ("ERROR", 30),
];
#[rustfmt::skip]
const CIPHERS: &[(&str, u64)] = &[
    ("des-cbc-crc", 1), ("des-cbc-md4", 2), ("des-cbc-md5", 3), ("des3-cbc-md5", 5), ("des3-cbc-sha1", 7),
    ("dsaWithSHA1-CmsOID", 9), ("md5WithRSAEncryption-CmsOID", 10), ("sha1WithRSAEncryption-CmsOID", 11),
    ("rc2CBC-EnvOID", 12), ("rsaEncryption-EnvOID", 13), ("rsaES-OAEP-ENV-OID", 14), ("des-ede3-cbc-Env-OID", 15),
    ("des3-cbc-sha1-kd", 16), ("aes128-cts-hmac-sha1-96", 17), ("aes256-cts-hmac-sha1-96", 18),
    ("aes128-cts-hmac-sha256-128", 19), ("aes256-cts-hmac-sha384-192", 20), ("rc4-hmac", 23), ("rc4-hmac-exp", 24),
    ("camellia128-cts-cmac", 25), ("camellia256-cts-cmac", 26), ("subkey-keymaterial", 65),
];

#[rustfmt::skip]
const ERRORS: &[(&str, u64)] = &[
    ("KDC_ERR_NAME_EXP", 1), ("KDC_ERR_SERVICE_EXP", 2), ("KDC_ERR_C_PRINCIPAL_UNKNOWN", 6),
    ("KDC_ERR_S_PRINCIPAL_UNKNOWN", 7), ("KDC_ERR_POLICY", 12), ("KDC_ERR_BADOPTION", 13), ("KDC_ERR_ETYPE_NOSUPP", 14),
    ("KDC_ERR_PADATA_TYPE_NOSUPP", 16), ("KDC_ERR_CLIENT_REVOKED", 18), ("KDC_ERR_KEY_EXPIRED", 23),
    ("KDC_ERR_PREAUTH_FAILED", 24), ("KDC_ERR_PREAUTH_REQUIRED", 25), ("KRB_AP_ERR_BAD_INTEGRITY", 31),
    ("KRB_AP_ERR_TKT_EXPIRED", 32), ("KRB_AP_ERR_REPEAT", 34), ("KRB_AP_ERR_SKEW", 37), ("KRB_AP_ERR_MODIFIED", 41),
    ("KRB_ERR_RESPONSE_TOO_BIG", 52), ("KRB_ERR_GENERIC", 60), ("KDC_ERR_WRONG_REALM", 68),
];

fields! {
    events ["malformed_data" "weak_encryption"];
    TYPE = named(&["krb5_msg_type", "krb5.msg_type"], TYPES);
    ERROR = number(&["krb5_err_code", "krb5.err_code"]).response();
    CLIENT = multi(&["krb5.cname", "krb5_cname"]).response();
    SERVICE = multi(&["krb5.sname", "krb5_sname"]).response();
    REALM = hidden(&["realm"]).logged();
    CIPHER = hidden(&["reply cipher"]).response();
    TICKET_CIPHER = hidden(&["ticket cipher"]).response();
}

fn is_weak(cipher: u64) -> bool {
    !matches!(cipher, 17..=20 | 25 | 26)
}

/// `weak`, `!weak`, or a list of names and numbers.
fn ciphers(text: &str) -> Result<Test, String> {
    if let (negated, "weak") = negation(text) {
        return Ok(Box::new(move |value, _| is_weak(value.number) != negated));
    }
    let items = text.split([',', ' ']).filter(|item| !item.is_empty());
    let number = |item: &str| {
        item.parse::<i32>().map(|number| number as u32 as u64).or_else(|_| choice(CIPHERS, item))
    };
    let list = items.map(number).collect::<Result<Vec<_>, _>>()?;
    Ok(Box::new(move |value, _| list.contains(&value.number)))
}

fn probe(opening: &Opening) -> Guess {
    let mut reader = Reader::at(opening.bytes, if opening.tcp { 4 } else { 0 });
    let mut start = || Some((reader.ber_header()?.0, reader.ber_header()?.0, reader.array::<5>()?));
    match start() {
        Some((0x6a | 0x6c | 0x6e, SEQUENCE, [0xa0 | 0xa1, 3, 2, 1, 5])) => opening.sent(ToServer),
        Some((0x6b | 0x6d | 0x7e, SEQUENCE, [0xa0, 3, 2, 1, 5])) => opening.sent(ToClient),
        None if opening.uses_port(&[88]) && opening.bytes.len() < 24 => Guess::NeedMore,
        _ => Guess::No,
    }
}

#[derive(Default)]
struct Kerberos;

impl Messages for Kerberos {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        if bytes[0] == 0 { Extent::counted(bytes, 4, 4) } else { Extent::Invalid }
    }

    fn resumes_at(&self, bytes: &[u8]) -> bool {
        matches!(bytes, [0, _, _, _, 0x6a..=0x7e, ..])
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        self.datagram(direction, &bytes[4..], ledger);
    }

    fn datagram(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = ledger.message(direction);
        if read(bytes, side).is_none() {
            side.raise("malformed_data");
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
    }
}

fn read(bytes: &[u8], side: &mut Side) -> Option<()> {
    let (tag, mut message) = Reader(bytes).element()?;
    let body = message.tagged(SEQUENCE)?;
    side.keep_number(TYPE, tag & 0x1f);
    let cipher = |mut sealed: Reader| sealed.content()?.member(0)?.integer();
    let (realm, names) = match tag & 0x1f {
        11 | 13 => {
            let ticket = body.member(5)?.content()?.content()?;
            side.keep_number(TICKET_CIPHER, cipher(ticket.member(3)?)?);
            let own = cipher(body.member(6)?)?;
            side.keep_number(CIPHER, own);
            side.raise_if(is_weak(own), "weak_encryption");
            (body.member(3), [body.member(4), ticket.member(2)])
        }
        10 | 12 if side.wants(REALM) => {
            let request = body.member(4)?.content()?;
            (request.member(2), [request.member(1), request.member(3)])
        }
        30 => {
            side.keep_number(ERROR, body.member(6)?.integer()?);
            (body.member(9), [body.member(8), body.member(10)])
        }
        _ => return Some(()),
    };
    side.keep(REALM, realm?.content()?.0);
    for (field, name) in [CLIENT, SERVICE].into_iter().zip(names) {
        let parts = name.and_then(|mut name| name.content()?.member(1)?.content()).unwrap_or_default();
        parts.elements().take(MAX_PARTS).for_each(|(_, part)| side.keep(field, part.0));
    }
    Some(())
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    record.set(
        "msg_type",
        side.number(TYPE).and_then(|kind| name_of(TYPES, kind)).map(|name| format!("KRB_{name}")),
    );
    record.set(
        "error_code",
        side.number(ERROR).map(|code| name_of(ERRORS, code).map_or_else(|| code.to_string(), String::from)),
    );
    for (key, field) in [("cname", CLIENT), ("realm", REALM), ("sname", SERVICE)] {
        let parts: Vec<_> = side.values(field).map(|part| part.bytes).collect();
        record.text(key, Some(&parts.join(&b'/')[..]).filter(|name| !name.is_empty()));
    }
    record.set(
        "encryption",
        side.number(CIPHER).and_then(|cipher| name_of(CIPHERS, cipher)).unwrap_or("<none>"),
    );
    record.set("weak_encryption", side.number(CIPHER).is_some_and(is_weak));
    record.set("ticket_encryption", side.number(TICKET_CIPHER).and_then(|cipher| name_of(CIPHERS, cipher)));
    record.set("ticket_weak_encryption", side.number(TICKET_CIPHER).map(is_weak));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{ber, counted, holds, tcp, udp};

    #[test]
    fn reads_a_ticket_over_udp_and_tcp() {
        let member = |number: u8, parts: &[&[u8]]| ber(0xa0 | number, &[&ber(SEQUENCE, parts)]);
        let name = |number, parts: &[u8]| member(number, &[&member(1, &[parts])]);
        let sealed = |number, cipher| member(number, &[&[0xa0, 3, 2, 1, cipher]]);
        let ticket = ber(0x61, &[&ber(SEQUENCE, &[&name(2, b"\x1b\x04cifs\x1b\x01a"), &sealed(3, 23)])]);
        let start = b"\xa0\x03\x02\x01\x05\xa3\x04\x1b\x02HQ";
        let body = ber(SEQUENCE, &[start, &name(4, b"\x1b\x03ann"), &ber(0xa5, &[&ticket]), &sealed(6, 3)]);
        let reply = ber(0x6d, &[&body]);
        let seen = udp(88, &[(ToClient, &reply)]);
        assert_eq!(tcp(88, &[(ToClient, &counted(4, &reply))]), seen);
        assert_eq!([seen.response("krb5_msg_type"), seen.response("krb5.cname")], [["TGS_REP"], ["ann"]]);
        assert_eq!(seen.records[&0]["krb5"]["sname"], "cifs/a");
        assert_eq!([seen.response("ticket cipher"), seen.events()], [["23"], ["weak_encryption"]]);
        let test = |argument| holds(&KERBEROS, "krb5.ticket_encryption", argument, b"", 23);
        assert!(test("weak") && test("3, rc4-hmac") && !test("!weak") && !test("18"));
    }
}
