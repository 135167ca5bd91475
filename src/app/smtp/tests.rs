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
    assert_eq!(seen.events(), ["tls_rejected", "data_command_rejected"]);
    assert_eq!(seen.request("tls.sni"), ["www.example.test"]);
}
