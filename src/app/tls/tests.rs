use super::TLS;
use crate::app::testing::{ber as der, counted, holds, tcp};
use crate::app::{Phase, ToClient, ToServer};

fn record(kind: u8, data: &[u8]) -> Vec<u8> {
    [&[kind, 3, 3], &counted(2, data)[..]].concat()
}

fn handshake(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &counted(3, body)[..]].concat()
}

pub fn client_hello() -> Vec<u8> {
    let extension = |kind: u16, data: &[u8]| [&kind.to_be_bytes(), &counted(2, data)[..]].concat();
    let extensions = [
        extension(0x1a1a, b""),
        extension(0, &counted(2, &[b"\0", &counted(2, b"www.example.test")[..]].concat())),
        extension(10, b"\0\x04\0\x1d\0\x17"),
        extension(11, b"\x01\0"),
        extension(16, b"\0\x03\x02h2"),
        extension(13, b"\0\x02\x04\x03"),
        extension(43, b"\x04\x03\x04\x03\x03"),
    ];
    let start = [&b"\x03\x03"[..], &[7; 32], b"\0\0\x06\x0a\x0a\xc0\x2f\x13\x01\x01\0"].concat();
    handshake(1, &[start, counted(2, &extensions.concat())].concat())
}

pub fn client_hello_record() -> Vec<u8> {
    record(22, &client_hello())
}

fn certificate() -> Vec<u8> {
    let name =
        |text: &[u8]| der(0x30, &[&der(0x31, &[&der(0x30, &[b"\x06\x03\x55\x04\x03", &der(12, &[text])])])]);
    let algorithm = der(0x30, &[b"\x06\x03\x2b\x65\x70"]);
    let validity = der(0x30, &[b"\x17\x0d200101000000Z\x17\x0d210101000000Z"]);
    let key = der(0x30, &[&algorithm, b"\x03\x02\0\x01"]);
    let names = der(0x30, &[b"\x06\x03\x55\x1d\x11", &der(4, &[&der(0x30, &[b"\x82\x06a.test"])])]);
    let extensions = der(0xa3, &[&der(0x30, &[&names])]);
    let start = b"\xa0\x03\x02\x01\x02\x02\x02\x0a\xbc";
    let signed =
        der(0x30, &[start, &algorithm, &name(b"Issuer"), &validity, &name(b"Subject"), &key, &extensions]);
    der(0x30, &[&signed, &algorithm, b"\x03\x02\0\x01"])
}

#[test]
fn reads_a_handshake_however_its_records_are_cut() {
    let hello = handshake(2, &[&b"\x03\x03"[..], &[9; 32], b"\0\xc0\x2f\0\0\x04\0\x17\0\0"].concat());
    let chain = handshake(11, &counted(3, &counted(3, &certificate()).repeat(2)));
    let flight = [hello, chain, handshake(14, b"")].concat();
    for size in [3, 50, 4000] {
        let records: Vec<_> = flight.chunks(size).flat_map(|part| record(22, part)).collect();
        let finish = [
            record(22, &handshake(16, b"key")),
            record(20, b"\x01"),
            record(22, b"\xffcipher"),
            record(23, b"x"),
        ];
        let seen = tcp(
            8443,
            &[(ToServer, &client_hello_record()), (ToClient, &records), (ToServer, &finish.concat())],
        );
        assert_eq!(seen.request("ja3.string"), ["771,49199-4865,0-10-11-16-13-43,29-23,0"]);
        assert_eq!(seen.request("ja3.hash"), ["7c1f0df7ec198172f06e3b5da5445fa1"]);
        assert_eq!(seen.request("ja4.hash"), ["t13d0206h2_c1929292aa6b_5e519ef2b8a0"]);
        assert_eq!([seen.request("tls.sni"), seen.request("tls.alpn")], [["www.example.test"], ["h2"]]);
        let fields =
            ["ja3s.string", "tls.cert_subject", "tls.cert_issuer", "tls.cert_serial", "tls.subjectaltname"];
        assert_eq!(
            fields.map(|name| seen.response(name).concat()),
            ["771,49199,23", "CN=Subject", "CN=Issuer", "0A:BC", "a.test"]
        );
        assert_eq!(seen.response("tls.cert_chain_len"), ["2"]);
        let record = &seen.records[&0]["tls"];
        assert_eq!([&record["version"], &record["notafter"]], ["TLS 1.2", "2021-01-01T00:00:00"]);
        assert_eq!((seen.phase, seen.events()), (Phase::Encrypted, vec![]));
    }
}

#[test]
fn reports_a_heartbeat_that_asks_for_more_than_it_brings() {
    let seen = tcp(443, &[(ToServer, &client_hello_record()), (ToServer, &record(24, b"\x01\x40\0"))]);
    assert_eq!(seen.events(), ["heartbeat_message", "overflow_heartbeat_message"]);
}

#[test]
fn keywords_test_versions_names_and_dates() {
    assert!(
        holds(&TLS, "tls.version", "1.3", b"", 0x7f1c) && !holds(&TLS, "tls.version", "1.2", b"", 0x0304)
    );
    assert!(
        holds(&TLS, "ssl_version", "sslv2,sslv3", b"", 2) && !holds(&TLS, "ssl_version", "!sslv2", b"", 2)
    );
    assert!(
        holds(&TLS, "tls.subject", "!\"CN=b\"", b"CN=a", 0)
            && holds(&TLS, "tls.subject", "\"=a\"", b"CN=a", 0)
    );
    assert!(holds(&TLS, "tls_cert_notafter", "2020<>2021-02", b"", 1_609_459_200));
    assert!(!holds(&TLS, "tls_cert_notafter", ">2021-01-01T00:00:01", b"", 1_609_459_200));
    assert!(holds(&TLS, "tls_cert_expired", "", &[0; 16], 0));
}

#[test]
fn reports_names_with_a_zero_byte_and_dates_in_the_wrong_order() {
    for (sound, event) in [("Subject", "subject"), ("Issuer", "issuer"), ("21010", "validity")] {
        let mut der = certificate();
        let at = memchr::memmem::find(&der, sound.as_bytes()).unwrap();
        der[at] = if event == "validity" { b'1' } else { 0 };
        let chain = record(22, &handshake(11, &counted(3, &counted(3, &der))));
        let seen = tcp(443, &[(ToServer, &client_hello_record()), (ToClient, &chain)]);
        assert_eq!(seen.events(), [format!("certificate_invalid_{event}")]);
    }
}
