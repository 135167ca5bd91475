use super::*;
use crate::app::testing::{Flow, counted, holds, tcp};

fn frame(kind: u8, flags: u8, stream: u32, body: &[u8]) -> Vec<u8> {
    [&counted(3, body)[..3], &[kind, flags], &stream.to_be_bytes(), body].concat()
}

/// A header that enters the table.
fn literal(name: &str, value: &str) -> Vec<u8> {
    [vec![0x40], counted(1, name.as_bytes()), counted(1, value.as_bytes())].concat()
}

/// `GET http://www.example.com/`, with the host in Huffman code.
const GET: &[u8] = b"\x82\x86\x84\x41\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";

#[test]
fn interleaved_streams_have_the_fields_of_http_1() {
    let post = [
        b"\x83\xbe",
        &literal(":path", "/a/../%62")[..],
        &literal("cookie", "a=1"),
        &literal("cookie", "b=2"),
    ]
    .concat();
    let client = [
        PREFACE.into(),
        frame(SETTINGS, 0, 0, b"\0\x02\0\0\0\x01"),
        frame(HEADERS, END_STREAM | END_HEADERS, 1, GET),
        frame(HEADERS, HAS_PRIORITY, 3, &[b"\0\0\0\0\xc8", &post[..9]].concat()),
        frame(CONTINUATION, END_HEADERS, 3, &post[9..]),
        frame(DATA, END_STREAM | PADDED, 3, b"\x02form\0\0"),
    ];
    let server = [
        frame(HEADERS, END_HEADERS, 1, b"\x88"),
        frame(DATA, 0, 1, b"one "),
        frame(RST_STREAM, 0, 3, &[0, 0, 0, 8]),
        frame(DATA, END_STREAM, 1, b"two"),
    ];
    let seen = tcp(80, &[(ToServer, &client.concat()), (ToClient, &server.concat())]);
    assert_eq!(seen.request("http.host"), ["www.example.com"; 2]);
    assert_eq!(seen.request("http.uri"), ["/", "/b"]);
    assert_eq!(seen.request("http.request_line")[0], "GET / HTTP/2\r\n");
    assert_eq!([seen.request("http.cookie"), seen.request("http2.priority")], [["a=1, b=2"], ["200"]]);
    assert_eq!([seen.request("http.request_body"), seen.response("file.data")], [["form"], ["one two"]]);
    assert_eq!([seen.response("filesize"), seen.response("http2.errorcode")], [["7"], ["CANCEL"]]);
    assert_eq!(seen.records[&1]["http"]["status"], 200);
    assert_eq!(seen.events(), [""; 0]);
}

#[test]
fn follows_an_upgrade_and_reports_what_is_irregular() {
    let block = [&literal(":authority", "me@a")[..], &literal("host", "b"), b"\xff\x01"].concat();
    let seen = tcp(
        80,
        &[
            (ToServer, b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\n\r\n"),
            (ToClient, b"HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n"),
            (ToServer, &[PREFACE.into(), frame(HEADERS, END_HEADERS, 3, &block)].concat()),
        ],
    );
    assert_eq!(seen.protocol, Some("http2"));
    assert_eq!(seen.events(), ["invalid_header", "userinfo_in_uri", "authority_host_mismatch"]);
}

#[test]
fn resumes_after_a_gap_and_limits_open_streams() {
    let flow =
        Flow::tcp(80).send(ToServer, PREFACE.as_bytes()).lose(ToServer, 9).send(ToServer, b"end of a frame");
    let requests: Vec<_> =
        (0..=MAX_OPEN as u32).map(|index| frame(HEADERS, END_HEADERS, 1 + 2 * index, GET)).collect();
    let seen = flow.play(&[(ToServer, &requests.concat())]);
    assert_eq!(seen.request("http.method").len(), MAX_OPEN + 1);
    assert_eq!((seen.events(), seen.limits_hit), (vec!["too_many_streams".into()], 1));
}

#[test]
fn settings_are_tested_by_name_and_value() {
    let test = |argument| holds(&HTTP2, "http2.settings", argument, b"", 1 << 32 | 8192);
    assert!(test("SETTINGS_HEADER_TABLE_SIZE>4096") && test("SETTINGS_HEADER_TABLE_SIZE"));
    assert!(!test("SETTINGS_HEADER_TABLE_SIZE=4096") && !test("SETTINGS_ENABLE_PUSH>0"));
}

#[test]
fn reports_bad_settings_an_unfinished_block_and_a_long_frame() {
    let client = [
        PREFACE.into(),
        frame(HEADERS, END_HEADERS, 3, b"\x82\x40\x05a"),
        frame(DATA, 0, 3, &[0; LONG_FRAME]),
    ];
    let seen = Flow::tcp(80).play(&[
        (ToServer, b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAA\r\n\r\n"),
        (ToClient, b"HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n"),
        (ToServer, &client.concat()),
    ]);
    assert_eq!(
        seen.events(),
        ["invalid_http1_settings", "invalid_header", "extra_header_data", "long_frame_data"]
    );
}

#[test]
fn reports_a_dns_message_that_cannot_be_one() {
    let head = frame(HEADERS, END_HEADERS, 1, &literal("content-type", "application/dns-message"));
    let long = [head, frame(DATA, 0, 1, &[0; 40_000]).repeat(2)].concat();
    let seen = Flow::tcp(80).play(&[(ToServer, PREFACE.as_bytes()), (ToServer, &long), (ToClient, &long)]);
    assert_eq!(seen.events(), ["dns_request_too_long", "dns_response_too_long"]);
}
