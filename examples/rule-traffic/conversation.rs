//! Chooses the protocol that carries a rule's buffers.

use fastrand::Rng;
use xskfw::model::Direction::{self, ToClient, ToServer};

use crate::buffer::{Buffers, Twist};
use crate::rule::{PAYLOAD, Rule};
use crate::{http, tls};

pub type Message = (Direction, Vec<u8>);

pub fn build(rule: &Rule, twist: Twist, random: &mut Rng) -> Vec<Message> {
    let buffers = Buffers::new(rule, twist, random);
    let payload = buffers.get(&[PAYLOAD]).unwrap_or(b"hello").to_vec();
    let own = if rule.to_client { ToClient } else { ToServer };
    let after = |opening: &[(Direction, &str)]| {
        opening
            .iter()
            .map(|&(direction, text)| (direction, text.into()))
            .chain([(own, payload.clone())])
            .collect()
    };
    match rule.protocol.as_str() {
        "smtp" => mail(buffers.get(&["file.data"]), &payload),
        "ftp" => after(&[(ToClient, "220 (server)\r\n"), (ToServer, "USER a\r\n"), (ToClient, "230 ok\r\n")]),
        "ssh" => after(&[(ToClient, "SSH-2.0-server\r\n"), (ToServer, "SSH-2.0-client\r\n")]),
        _ if rule.reads("dns.") => vec![(ToServer, query(buffers.get(&["dns.query"]).unwrap_or(b"a.test")))],
        name if name == "tls" || rule.reads("tls.") => tls::handshake(&buffers, own),
        name if name.starts_with("http") || rule.reads("http.") || rule.reads("file.") => {
            http::exchange(&buffers, rule.to_client || http::reads_response(rule))
        }
        _ if rule.to_client => after(&[(ToServer, "hello")]),
        _ => after(&[]),
    }
}

/// The bytes after their big-endian length.
pub fn counted(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

fn query(name: &[u8]) -> Vec<u8> {
    let name = if name.ends_with(b".") { [name, b"test"].concat() } else { name.into() };
    let labels = name.split(|&byte| byte == b'.').flat_map(|label| label.chunks(63));
    let name: Vec<_> = labels.flat_map(|label| counted(1, label)).collect();
    [b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0", &name[..], b"\0\0\x01\0\x01"].concat()
}

fn mail(attachment: Option<&[u8]>, text: &[u8]) -> Vec<Message> {
    let head = b"Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\n\
        Content-Disposition: attachment; filename=\"a\"\r\n\r\n";
    let body = attachment.map_or(text.into(), |file| [head, file, b"\r\n--b--"].concat());
    let turns = [
        b"220 mail.test\r\n".into(),
        b"EHLO a.test\r\n".into(),
        b"250 ok\r\n".into(),
        b"MAIL FROM:<a@a.test>\r\n".into(),
        b"250 ok\r\n".into(),
        b"RCPT TO:<b@mail.test>\r\n".into(),
        b"250 ok\r\n".into(),
        b"DATA\r\n".into(),
        b"354 go on\r\n".into(),
        [&body[..], b"\r\n.\r\n"].concat(),
        b"250 ok\r\n".into(),
    ];
    [ToClient, ToServer].into_iter().cycle().zip(turns).collect()
}
