//! A request and its response around a rule's buffers.

use xskfw::model::Direction::{ToClient, ToServer};

use crate::buffer::Buffers;
use crate::conversation::Message;
use crate::rule::{PAYLOAD, Rule};

const HEADER_BUFFERS: &[(&str, &str)] = &[
    ("http.host", "Host"),
    ("http.host.raw", "Host"),
    ("http.user_agent", "User-Agent"),
    ("http.accept", "Accept"),
    ("http.accept_enc", "Accept-Encoding"),
    ("http.accept_lang", "Accept-Language"),
    ("http.referer", "Referer"),
    ("http.connection", "Connection"),
    ("http.content_type", "Content-Type"),
    ("http.content_len", "Content-Length"),
    ("http.server", "Server"),
    ("http.location", "Location"),
];

type Headers = Vec<(Vec<u8>, Vec<u8>)>;

pub fn reads_response(rule: &Rule) -> bool {
    ["http.stat_", "http.response_", "http.server", "http.location"].iter().any(|prefix| rule.reads(prefix))
}

pub fn exchange(buffers: &Buffers, in_response: bool) -> Vec<Message> {
    let or = |names: &[&str], default: &'static str| buffers.get(names).unwrap_or(default.as_bytes());
    let body = or(&["http.request_body", "http.response_body", "file.data", "file.magic", PAYLOAD], "");
    let version = or(&["http.protocol"], "HTTP/1.1");
    if in_response {
        let line = [version, or(&["http.stat_code"], "200"), or(&["http.stat_msg"], "OK")].join(&b' ');
        let line = buffers.get(&["http.response_line"]).unwrap_or(&line);
        let request = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n";
        return vec![(ToServer, request.into()), (ToClient, message(line, buffers, body, true))];
    }
    let method = or(&["http.method"], if body.is_empty() { "GET" } else { "POST" });
    let uri = buffers.get(&["http.uri.raw"]).map_or_else(|| escape(or(&["http.uri"], "/")), Vec::from);
    let mut line = [method, &uri, version].join(&b' ');
    if let Some(given) = buffers.get(&["http.request_line", "http.start"]).and_then(|text| lines(text).next())
    {
        let has_method = given.first().is_some_and(u8::is_ascii_uppercase) && given.contains(&b' ');
        let has_version = given.windows(7).any(|window| window == b" HTTP/1");
        let start = if has_method { Vec::new() } else { [method, b" "].concat() };
        line = [&start[..], given, if has_version { b"" } else { b" HTTP/1.1" }].concat();
    }
    let response = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
    vec![(ToServer, message(&line, buffers, body, false)), (ToClient, response.into())]
}

fn escape(uri: &[u8]) -> Vec<u8> {
    let one = |&byte: &u8| match byte {
        b'!'..=b'~' if byte != b'%' => vec![byte],
        _ => format!("%{byte:02x}").into(),
    };
    uri.iter().flat_map(one).collect()
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty())
}

/// Gives the header a value if it has none, and adds it if it is missing.
fn supply(headers: &mut Headers, name: &[u8], value: &[u8]) {
    match headers.iter_mut().find(|header| header.0.eq_ignore_ascii_case(name)) {
        Some(header) if header.1.is_empty() => header.1 = value.into(),
        Some(_) => {}
        None => headers.push((name.into(), value.into())),
    }
}

fn message(line: &[u8], buffers: &Buffers, body: &[u8], is_response: bool) -> Vec<u8> {
    let text = |names| buffers.get(names).unwrap_or_default();
    let mut headers = Headers::new();
    lines(text(&["http.header_names"])).for_each(|name| supply(&mut headers, name, b""));
    let written =
        lines(text(&["http.start"])).skip(1).chain(lines(text(&["http.header", "http.header.raw"])));
    for (index, header) in written.enumerate() {
        match header.iter().position(|&byte| byte == b':').filter(|&colon| !header[..colon].contains(&b' ')) {
            Some(colon @ 1..) => {
                supply(&mut headers, &header[..colon], header[colon + 1..].trim_ascii_start())
            }
            _ => supply(&mut headers, format!("X-{index}").as_bytes(), header),
        }
    }
    let cookie = ("http.cookie", if is_response { "Set-Cookie" } else { "Cookie" });
    for (buffer, name) in HEADER_BUFFERS.iter().chain([&cookie]) {
        buffers.get(&[buffer]).into_iter().for_each(|value| supply(&mut headers, name.as_bytes(), value));
    }
    let mut body = body.to_vec();
    let length = headers.iter().find(|header| header.0.eq_ignore_ascii_case(b"content-length"));
    let asked = length.and_then(|header| str::from_utf8(&header.1).ok()?.parse::<u16>().ok());
    if length.is_some() || is_response || !body.is_empty() {
        body.resize(asked.map_or(body.len(), usize::from), b'a');
        supply(&mut headers, b"Content-Length", body.len().to_string().as_bytes());
    }
    if !is_response && !text(&["http.header_names"]).ends_with(b"\r\n\r\n") {
        supply(&mut headers, b"Host", b"a.test");
    }
    let mut out = [line, b"\r\n"].concat();
    for (name, value) in &headers {
        let value = if value.is_empty() { b"a" } else { value.as_slice() };
        out.extend([name.as_slice(), b": ", value, b"\r\n"].concat());
    }
    [&out, &b"\r\n"[..], &body].concat()
}
