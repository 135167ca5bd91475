use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};
use serde_json::json;

use crate::app::file::MAX_CONTENT;
use crate::app::testing::{Flow, Seen, tcp};
use crate::app::{Phase, ToClient, ToServer, tls};
use crate::flow::effort;

const GET: &[u8] = b"GET /dir/a.bin HTTP/1.1\r\nHost: example.test\r\n\r\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn encoded(coding: &str, body: &[u8]) -> Vec<u8> {
    let head =
        format!("HTTP/1.1 200 OK\r\nContent-Encoding: {coding}\r\nContent-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

#[test]
fn shows_a_request_and_its_response() {
    let request = b"POST /a/../b%20c?q=%41 HTTP/1.1\r\nHost: Example.test:8080\r\nX-A:1 \r\nCookie: k=v\r\n\
        x-a: 2\r\nUser-Agent: one\r\n two\r\nContent-Length: 3\r\n\r\nabc";
    let response = b"HTTP/1.1 302 Found it\r\nLocation: /c\r\nSet-Cookie: s\r\n\r\nuntil the end";
    let seen = tcp(8080, &[(ToServer, request), (ToClient, response)]);
    assert_eq!(seen.request("http.uri"), ["/b c?q=A"]);
    assert_eq!(seen.request("http.host"), ["example.test"]);
    assert_eq!(seen.request("http.host.raw"), ["Example.test:8080"]);
    let headers = "Host: Example.test:8080\r\nX-A: 1, 2\r\nUser-Agent: one two\r\nContent-Length: 3\r\n";
    assert_eq!(seen.request("http.header"), [headers]);
    assert_eq!(
        seen.request("http.header_names"),
        ["\r\nHost\r\nX-A\r\nCookie\r\nUser-Agent\r\nContent-Length\r\n\r\n"]
    );
    assert_eq!([seen.request("http.request_body"), seen.request("http.cookie")], [["abc"], ["k=v"]]);
    assert_eq!(
        seen.response("http.start"),
        ["HTTP/1.1 302 Found it\r\nLocation: /c\r\nSet-Cookie: s\r\n\r\n"]
    );
    assert_eq!([seen.response("file.data"), seen.response("file.name")], [["until the end"], ["/b c"]]);
    assert_eq!(hex::encode(seen.raw(ToServer, "file.md5")[0]), "900150983cd24fb0d6963f7d28e17f72");
    let record = json!({
        "hostname": "example.test", "http_port": 8080, "url": "/a/../b%20c?q=%41", "http_user_agent": "one two",
        "http_method": "POST", "protocol": "HTTP/1.1", "status": 302, "redirect": "/c", "length": 13,
    });
    assert_eq!(seen.records[&0]["http"], record);
    assert!(seen.events().is_empty());
}

#[test]
fn a_refused_body_is_no_decoy_for_the_next_request() {
    let decoy = "POST /x HTTP/1.1\r\nContent-Length: 999\r\n\r\n";
    let asking =
        format!("PUT /first HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", decoy.len());
    let refusal = b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n";
    let seen = tcp(
        80,
        &[(ToServer, asking.as_bytes()), (ToClient, refusal), (ToServer, decoy.as_bytes()), (ToServer, GET)],
    );
    assert_eq!(seen.request("http.uri"), ["/first", "/dir/a.bin"]);
}

#[test]
fn normalises_targets() {
    let cases: [(&str, &[u8]); 9] = [
        ("/A/b/../c/./d//e\\f", b"/A/c/d/e/f"),
        ("/a%2fb%5cc%u0041%zz%4", b"/a/b/cA%zz%4"),
        ("/a?x=%41+%u0041%2f..//%00#%41", b"/a?x=A+%u0041/..//\0#A"),
        ("/%2e%2e/../a/.", b"/a"),
        ("/x/%c0%ae%c0%ae%c0%af%c3%a9%ff%uff41%u0100", b"/\xe9?aA"),
        ("/a%2520b", b"/a%20b"),
        ("http://user@Host.test:81/p?q", b"/p?q"),
        ("/a/..;/.../", b"/a/..;/.../"),
        ("/a b", b"/a b"),
    ];
    for (target, normal) in cases {
        let seen = Flow::tcp(80).play(&[(ToServer, format!("GET {target} HTTP/1.0\r\n\r\n").as_bytes())]);
        assert_eq!(seen.raw(ToServer, "http.uri"), [normal], "{target}");
    }
}

#[test]
fn pairs_pipelined_requests_with_their_responses() {
    let requests = b"HEAD /1 HTTP/1.1\r\nHost: h\r\n\r\nBREW /2 HTTP/1.1\r\nHost: h\r\n\r\n\r\nGET /3 HTTP/1.1\r\nHost: h\r\n\r\n";
    let responses = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n\
        HTTP/1.1 201 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\ntw\r\n1\r\no\r\n0\r\nLate: yes\r\n\r\n\
        HTTP/1.1 202 OK\r\nContent-Length: 5\r\n\r\nthree";
    let seen = tcp(81, &[(ToServer, requests), (ToClient, responses)]);
    assert_eq!(seen.response("http.stat_code"), ["200", "201", "202"]);
    assert_eq!([seen.response("file.name"), seen.response("file.data")], [["/2", "/3"], ["two", "three"]]);
    assert!(seen.response("http.response_header").contains(&"Late: yes".into()));
}

#[test]
fn decodes_content() {
    let text = b"hello hello hello";
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::best());
    let mut raw = DeflateEncoder::new(Vec::new(), Compression::best());
    zlib.write_all(text).and(raw.write_all(text)).unwrap();
    // One uncompressed meta-block, and an empty last one.
    let brotli = [&[0, 1, 0x10][..], text, &[3]].concat();
    let cases = [
        ("gzip", gzip(text)),
        ("deflate", zlib.finish().unwrap()),
        ("deflate", raw.finish().unwrap()),
        ("deflate", gzip(text)),
        ("br", brotli.clone()),
        ("br, GZIP", gzip(&brotli)),
        ("gzip", text.into()),
    ];
    for (coding, body) in cases {
        let seen = tcp(80, &[(ToServer, GET), (ToClient, &encoded(coding, &body))]);
        assert_eq!(seen.raw(ToClient, "http.response_body"), [text], "{coding}");
    }
}

#[test]
fn a_bomb_is_cut_and_counted() {
    let response = encoded("gzip, gzip", &gzip(&gzip(&vec![0; 20 << 20])));
    let seen = Flow::tcp(80).play(&[(ToServer, GET), (ToClient, &response)]);
    assert_eq!(seen.raw(ToClient, "file.data")[0].len(), MAX_CONTENT);
    assert_eq!((seen.events(), seen.limits_hit), (vec!["compression_bomb".into()], 3));
}

#[test]
fn finds_the_files_of_a_form() {
    let body = "--xy\r\nContent-Disposition: form-data; name=\"filename\"\r\n\r\nno file\r\n\
        --xy\r\nContent-Disposition: form-data; name=f; filename=\"a;b.txt\"\r\n\r\n--x\r\n--xyz\r\n\r\n\r\n\
        --xy\r\nContent-Disposition: form-data; filename=c\r\n\r\nlast\r\n--xy--\r\n";
    let head = "POST / HTTP/1.1\r\nHost: h\r\nContent-Type: multipart/form-data; boundary=xy";
    let seen =
        tcp(80, &[(ToServer, format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())]);
    assert_eq!(seen.request("file.name"), ["a;b.txt", "c"]);
    assert_eq!(seen.request("file.data"), ["--x\r\n--xyz\r\n\r\n", "last"]);
    assert_eq!(
        [seen.request("filesize").join(","), seen.request("http.request_body").concat()],
        ["14,4", body]
    );
}

#[test]
fn follows_a_tunnel() {
    let connect = b"CONNECT example.test:443 HTTP/1.1\r\nHost: example.test:443\r\n\r\n";
    let hello = tls::tests::client_hello_record();
    let seen = tcp(3128, &[(ToServer, connect), (ToClient, b"HTTP/1.1 200 OK\r\n\r\n"), (ToServer, &hello)]);
    assert_eq!((seen.protocol, seen.phase), (Some("tls"), Phase::Open));
    assert_eq!(
        [seen.request("http.host"), seen.request("tls.sni")],
        [["example.test"], ["www.example.test"]]
    );
}

#[test]
fn resumes_after_gaps() {
    let flow = Flow::tcp(80).send(ToServer, &GET.repeat(3));
    let flow = flow.send(ToClient, b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nab").lose(ToClient, 2);
    let flow = flow.send(ToClient, b"efHTTP/1.1 201 OK\r\nA:").lose(ToClient, 50).send(ToClient, b"the tail");
    let seen = flow.play(&[(ToClient, b"HTTP/1.1 202 OK\r\n\r\n")]);
    assert_eq!(seen.response("http.stat_code"), ["200", "201", "202"]);
    assert_eq!((seen.response("file.data"), seen.response("file.md5")), (vec!["abef".into()], vec![]));
}

#[test]
fn reports_what_is_irregular() {
    let events = |request: &str| Flow::tcp(80).play(&[(ToServer, request.as_bytes())]).events();
    assert_eq!(events("GET / HTTP/1.1\r\n\r\n"), ["missing_host_header"]);
    assert_eq!(events("GET http://a/ HTTP/1.1\r\nHost: b\r\n\r\n"), ["host_header_ambiguous"]);
    assert_eq!(events("GET / HTTP/1.0\r\nno colon\r\n\r\n"), ["request_field_missing_colon"]);
    assert_eq!(events("POST / HTTP/1.0\r\n\r\na=b\r\n"), ["request_body_unexpected"]);
    assert_eq!(
        events("PUT / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"),
        ["invalid_request_chunk_len"]
    );
}

#[test]
fn each_message_is_a_frame() {
    let seen: Seen = Flow::new(6, 80, true).play(&[(ToServer, &GET.repeat(2))]);
    assert_eq!(seen.raw(ToServer, "request"), [GET, GET]);
}

#[test]
fn empty_lines_do_not_hide_a_request() {
    assert_eq!(tcp(80, &[(ToServer, &[b"\r\n\r\n", GET].concat())]).request("http.uri"), ["/dir/a.bin"]);
}

#[test]
fn reports_a_file_without_data_a_contested_tunnel_and_a_flood_of_events() {
    let form = "--b\r\nContent-Disposition: form-data; filename=a\r\n\r\n--b--\r\n";
    let head =
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length";
    let post =
        |form: &str| tcp(80, &[(ToServer, format!("{head}: {}\r\n\r\n{form}", form.len()).as_bytes())]);
    assert_eq!(post(form).events(), ["multipart_no_filedata"]);
    assert_eq!(post(&form.replace("\n--b--", "\n\r\n--b--")).events(), [""; 0]);

    let connects = b"CONNECT a:80 HTTP/1.1\r\nHost: a:80\r\n\r\n".repeat(2);
    let seen = tcp(80, &[(ToServer, &connects), (ToClient, b"HTTP/1.1 200 OK\r\n\r\n")]);
    assert_eq!(seen.events(), ["failed_protocol_change"]);

    let floods = |count| {
        let seen = Flow::tcp(80).play(&[(ToServer, &b"GET / HTTP/1.1\r\n\r\n".repeat(count))]);
        seen.events().contains(&"too_many_warnings".into())
    };
    assert_eq!([floods(511), floods(512)], [false, true]);
}

#[test]
fn reads_every_member_of_a_gzip_body() {
    let body = [gzip(b"harmless, "), gzip(b"then not"), b"junk".into()].concat();
    let seen = tcp(80, &[(ToServer, GET), (ToClient, &encoded("gzip", &body))]);
    assert_eq!((seen.response("file.data"), seen.events()), (vec!["harmless, then not".into()], vec![]));
}

#[test]
fn brotli_needs_work_for_the_window_that_it_uses_and_a_refused_one_costs_nothing() {
    const ALLOWED: i64 = 1_000_000;
    let run = |start: &[u8]| {
        effort::allow(ALLOWED);
        let seen = Flow::tcp(80)
            .play(&[(ToServer, GET), (ToClient, &encoded("br", &[start, b"hello\x03"].concat()))]);
        let left = effort::allow(effort::UNLIMITED);
        assert!(effort::unspent(left) > ALLOWED / 10 * 9);
        (seen.response("file.data").concat(), left < 0)
    };
    // A short uncompressed meta-block, after a window of 64 KiB and after one of 16 MiB. Then one that would fill that.
    assert_eq!(run(b"\x40\0\x10"), ("hello".into(), false));
    assert_eq!(run(b"\x0f\x02\x80"), ("hello".into(), false));
    assert_eq!(run(b"\xcf\xff\xff\xff"), ("".into(), true));
}

#[test]
fn an_idle_connection_is_not_charged_for_its_last_body() {
    let response = encoded("identity", &[b'a'; 50_000]);
    let (start, end) = response.split_at(40_000);
    let flow = Flow::tcp(80).send(ToServer, GET).send(ToClient, start);
    assert!(flow.charged() > 39_000);
    assert!(flow.send(ToClient, end).charged() <= 2048);
}
