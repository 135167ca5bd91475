use super::*;
use crate::app::testing::{Flow, tcp};
use crate::app::tls::tests::client_hello_record;

#[test]
fn pairs_commands_with_replies_until_tls() {
    let seen = tcp(
        21,
        &[
            (ToClient, b"220-Hello\r\n220 ready\r\n"),
            (ToServer, b"USER ann\r\nport 192,0,2,1,4,1\r\nEPSV\r\nAUTH TLS\r\n"),
            (ToClient, b"230 in\r\n200 ok\r\n229 Passive (|||1030|)\r\n234 go on\r\n"),
            (ToServer, &client_hello_record()),
        ],
    );
    assert_eq!(seen.request("ftp.command"), ["USER", "PORT", "EPSV", "AUTH"]);
    assert_eq!([seen.request("ftp.dynamic_port"), seen.response("ftp.dynamic_port")], [["1025"], ["1030"]]);
    assert_eq!([seen.request("bounce"), seen.response("ftp.mode")], [["1"], ["passive"]]);
    assert_eq!(seen.records[&1]["ftp"]["reply"][0], "in");
    assert_eq!(seen.request("tls.sni"), ["www.example.test"]);
}

#[test]
fn an_announced_connection_is_a_file_once_and_while_its_control_connection_lasts() {
    let download = |port| Flow::tcp(port).play(&[(ToClient, b"HTTP/1.1 is its content")]);
    let announce = |reply: &str| {
        Flow::tcp(21)
            .send(ToServer, b"USER a\r\nPASV\r\n")
            .send(ToClient, reply.as_bytes())
            .send(ToServer, b"RETR a.exe\r\n")
    };
    let control = announce("230 in\r\n227 Passive (0,0,0,0,200,1)\r\n");
    let seen = download(51_201);
    assert_eq!(
        [seen.response("file.name"), seen.response("ftpdata_command"), seen.response("filesize")],
        [["a.exe"], ["RETR"], ["23"]]
    );
    assert_eq!(download(51_201).protocol, Some("http"));
    drop((control, announce("230 in\r\n227 Passive (0,0,0,0,200,2)\r\n")));
    assert_eq!(download(51_202).protocol, Some("http"));
    let _control = announce("230 in\r\n227 Passive (0,0,0,0,0,80)\r\n");
    assert_eq!(download(80).protocol, Some("http"));
}

#[test]
fn cuts_long_lines_and_notes_missing_replies() {
    let seen = tcp(21, &[(ToServer, format!("USER {}\r\nQUIT\r\n", "a".repeat(9000)).as_bytes())]);
    assert_eq!(seen.request("ftp.command"), ["USER", "QUIT"]);
    assert_eq!((seen.events(), seen.limits_hit), (vec!["request_command_too_long".into()], 1));
    assert_eq!(seen.response("ftp.reply_received"), ["no", "no"]);
}
