//! A TLS 1.2 handshake around a rule's buffers.

use xskfw::model::Direction::{self, ToClient, ToServer};

use crate::buffer::Buffers;
use crate::conversation::{Message, counted};
use crate::rule::PAYLOAD;

const SEQUENCE: u8 = 0x30;
const OID: u8 = 6;
const SHA256_WITH_RSA: &[u8] = b"\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0b\x05\0";
const ATTRIBUTES: &[(&str, &[u8])] = &[
    ("CN=", b"\x55\x04\x03"),
    ("C=", b"\x55\x04\x06"),
    ("L=", b"\x55\x04\x07"),
    ("ST=", b"\x55\x04\x08"),
    ("O=", b"\x55\x04\x0a"),
    ("OU=", b"\x55\x04\x0b"),
    ("Email=", b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x01"),
];

/// A pattern on the payload goes into an extension that `own` sends.
pub fn handshake(buffers: &Buffers, own: Direction) -> Vec<Message> {
    let payload = |direction| buffers.get(&[PAYLOAD]).filter(|_| direction == own);
    let host = buffers.get(&["tls.sni"]).unwrap_or(b"a.test");
    let server_name = counted(2, &counted(2, &[&[0], &counted(2, host)[..]].concat()));
    let extensions =
        [&[0, 0], &server_name[..], &[0xfd, 0], &counted(2, payload(ToServer).unwrap_or_default())];
    let start = [&[3, 3][..], &[7; 32], &[0]].concat();
    let client_hello = [&start[..], b"\0\x02\0\x2f\x01\0", &counted(2, &extensions.concat())].concat();
    let server_hello = [&start[..], b"\0\x2f\0\0\x05\xff\x01\0\x01\0"].concat();
    let extra = buffers.get(&["tls.certs"]).or(payload(ToClient)).unwrap_or_default();
    let chain = counted(3, &counted(3, &certificate(buffers, extra)));
    vec![
        (ToServer, record(1, &client_hello)),
        (ToClient, [record(2, &server_hello), record(11, &chain), record(14, b"")].concat()),
        (ToServer, record(16, &counted(2, &[9; 16]))),
    ]
}

fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[22, 3, 3], &counted(2, &[&[kind], &counted(3, body)[..]].concat())[..]].concat()
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    match content.len() {
        0..0x80 => [vec![tag], counted(1, &content)].concat(),
        0x80..0x100 => [vec![tag, 0x81], counted(1, &content)].concat(),
        _ => [vec![tag, 0x82], counted(2, &content)].concat(),
    }
}

/// Takes a text such as `C=US, CN=a`. What stands before the first attribute becomes a common name.
fn name(text: &[u8]) -> Vec<u8> {
    let attribute = |at: usize| ATTRIBUTES.iter().find(|(key, _)| text[at..].starts_with(key.as_bytes()));
    let mut starts: Vec<_> = (0..text.len()).filter(|&at| at == 0 || attribute(at).is_some()).collect();
    starts.push(text.len());
    let part = |bounds: &[usize]| {
        let (key, oid) = attribute(bounds[0]).copied().unwrap_or(("", ATTRIBUTES[0].1));
        let value = &text[bounds[0] + key.len()..bounds[1]];
        let value = value.trim_suffix(b", ");
        der(0x31, &[&der(SEQUENCE, &[&der(OID, &[oid]), &der(12, &[value])])])
    };
    der(SEQUENCE, &[&starts.windows(2).flat_map(part).collect::<Vec<_>>()])
}

fn certificate(buffers: &Buffers, extra: &[u8]) -> Vec<u8> {
    let digits = buffers.get(&["tls.cert_serial"]).unwrap_or_default().iter().filter(|&&byte| byte != b':');
    let serial = hex::decode(digits.copied().collect::<Vec<_>>()).ok().filter(|serial| !serial.is_empty());
    let [issuer, subject] = ["tls.cert_issuer", "tls.cert_subject"]
        .map(|buffer| name(buffers.get(&[buffer]).unwrap_or(b"CN=a.test")));
    let extension = der(SEQUENCE, &[&der(OID, &[b"\x88\x37\x01"]), &der(4, &[extra])]);
    let signed: [&[u8]; 8] = [
        b"\xa0\x03\x02\x01\x02",
        &der(2, &[&serial.unwrap_or(vec![1])]),
        SHA256_WITH_RSA,
        &issuer,
        &der(SEQUENCE, &[&der(23, &[b"200101000000Z"]), &der(23, &[b"400101000000Z"])]),
        &subject,
        &der(SEQUENCE, &[b"\x30\x05\x06\x03\x2b\x65\x70", &der(3, &[&[0; 33]])]),
        &der(0xa3, &[&der(SEQUENCE, &[&extension])]),
    ];
    der(SEQUENCE, &[&der(SEQUENCE, &signed), SHA256_WITH_RSA, &der(3, &[&[0; 17]])])
}
