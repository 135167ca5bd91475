use super::*;
use crate::app::testing::tcp;
use crate::app::tls::tests::client_hello_record;

const MAIL: &[u8] = b"From: Ann <ann@a.test>\r\nSubject: two\r\n lines\r\nReceived: one\r\nReceived: two\r\n\
    Content-Type: multipart/mixed; boundary=\"b\"\r\n\r\n--b\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n\
    See (HTTP://A.test/lo=\r\nng?a=3Db now\r\n--b\r\nContent-Type: text/plain; name=a.txt\r\n\r\none\r\n..two\r\n\
    --b\r\nContent-Disposition: attachment; filename=\"a.exe\"\r\nContent-Transfer-Encoding: base64\r\n\r\n\
    TVpw\r\ncm9n\r\n--b--\r\n";

#[test]
fn reads_envelopes_headers_links_and_attachments() {
    let seen = tcp(
        2525,
        &[
            (ToClient, b"220 mail.test\r\n"),
            (ToServer, b"EHLO a.test\r\nMAIL FROM: <ann@a.test> SIZE=9\r\nrcpt to:<b@b.test>\r\nDATA\r\n"),
            (ToClient, b"250-mail.test\r\n250 PIPELINING\r\n250 ok\r\n250 ok\r\n354 go on\r\n"),
            (ToServer, &[MAIL, b".\r\nMAIL FROM:<>\r\n"].concat()),
            (ToClient, b"250 ok\r\n250 ok\r\n"),
        ],
    );
    assert_eq!(
        [seen.request("smtp.helo"), seen.request("smtp.mail_from")],
        [["a.test"; 2], ["<ann@a.test>", "<>"]]
    );
    assert_eq!(
        [seen.request("email.subject"), seen.request("email.url")],
        [["two lines"], ["a.test/long?a=b"]]
    );
    assert_eq!(
        [seen.request("file.name"), seen.request("file.data")],
        [["a.txt", "a.exe"], ["one\r\n.two", "MZprog"]]
    );
    assert_eq!(seen.request("email.received"), ["one", "two"]);
    assert_eq!(seen.records[&0]["smtp"]["rcpt_to"][0], "<b@b.test>");
    assert_eq!(seen.records[&0]["email"]["attachment"][1], "a.exe");
    assert_eq!(seen.events(), [""; 0]);
}

#[test]
fn reads_a_mail_in_chunks() {
    let (first, second) = MAIL.split_at(MAIL.len() - 12);
    let chunks =
        [format!("HELO a\r\nBDAT {}\r\n", first.len()).as_bytes(), first, b"BDAT 12 LAST\r\n", second]
            .concat();
    assert_eq!(tcp(25, &[(ToServer, &chunks)]).request("file.data")[1], "MZprog");
}

#[test]
fn hands_over_to_tls_only_if_the_server_agrees() {
    let seen = tcp(
        25,
        &[
            (ToClient, b"220 mail.test\r\n"),
            (ToServer, b"EHLO a\r\nSTARTTLS\r\nDATA\r\n"),
            (ToClient, b"250 ok\r\n454 not now\r\n503 no\r\n"),
            (ToServer, b"STARTTLS\r\n"),
            (ToClient, b"220 go on\r\n"),
            (ToServer, &client_hello_record()),
        ],
    );
    assert_eq!(seen.events(), ["invalid_pipelined_sequence", "tls_rejected", "data_command_rejected"]);
    assert_eq!(seen.request("tls.sni"), ["www.example.test"]);
}

#[test]
fn reports_what_is_irregular_in_a_mail() {
    let nested: String =
        (0..40).map(|n| format!("Content-Type: multipart/x; boundary={n}.\n\n--{n}.\n")).collect();
    for (mail, event) in [
        (format!("\r\n{}", "a".repeat(998)), None),
        (format!("\r\n{}", "a".repeat(999)), Some("mime_long_line")),
        (format!("Content-Transfer-Encoding: base64\r\n\r\n{}", "a".repeat(80)), Some("mime_long_enc_line")),
        (format!("Content-Type: multipart/x; boundary={}\r\n", "a".repeat(255)), Some("mime_long_boundary")),
        ("Content-Type: multipart/mixed\r\n".into(), Some("mime_malformed_msg")),
        (nested, Some("mime_parse_failed")),
    ] {
        let seen = tcp(25, &[(ToServer, format!("HELO a\r\nDATA\r\n{mail}\r\n.\r\n").as_bytes())]);
        assert_eq!(seen.events(), event.as_slice());
    }
}

#[test]
fn reports_a_chunk_that_ends_inside_a_line_and_a_second_change_of_protocol() {
    assert_eq!(tcp(25, &[(ToServer, b"HELO a\r\nBDAT 2\r\nlong\r\n")]).events(), ["bdat_chunk_len_exceeded"]);
    let twice =
        [(ToServer, &b"HELO a\r\nSTARTTLS\r\nSTARTTLS\r\n"[..]), (ToClient, b"220 a\r\n250 b\r\n220 c\r\n")];
    assert_eq!(tcp(25, &twice).events(), ["invalid_pipelined_sequence", "failed_protocol_change"]);
}

#[test]
fn the_server_decides_whether_a_dot_between_bare_line_feeds_ends_a_mail() {
    let start = b"HELO a\nDATA\nContent-Type: a/b; name=c\n\none\n.\n";
    let begun = [(ToServer, &start[..]), (ToClient, b"220 a\r\n250 b\r\n354 c\r\n")];
    let ended = tcp(25, &[&begun[..], &[(ToClient, b"250 d\r\n"), (ToServer, b"MAIL FROM:<e>\n")]].concat());
    assert_eq!([ended.request("file.data"), ended.request("smtp.mail_from")], [["one"], ["<e>"]]);
    let longer = tcp(25, &[&begun[..], &[(ToServer, b"two\n.\r\nthree\r\n.\r\n")]].concat());
    assert_eq!(
        [longer.request("file.data"), longer.request("filesize")],
        [["one\n\ntwo\n\r\nthree"], ["16"]]
    );
}
