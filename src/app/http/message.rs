//! Turns start lines and headers into fields and events.

use smallvec::SmallVec;

use super::uri::{Authority, Target};
use super::*;
use crate::app::head::{Header, Headers, is, starts_with, word};
use crate::app::{Direction, EVENT, FieldId, Side};

/// The event's name for a request, or for a response.
pub fn either(direction: Direction, request: &'static str, response: &'static str) -> &'static str {
    if direction == ToServer { request } else { response }
}

/// Takes a line without its end. Returns the method and the version.
pub fn request_line<'a>(line: &'a [u8], side: &mut Side) -> (&'a [u8], &'a [u8]) {
    let (method, rest) = word(line.trim_ascii_start());
    // The target may hold spaces; the version is the last word.
    let (uri, version) = match rest.trim_ascii_end().iter().rposition(u8::is_ascii_whitespace) {
        Some(space) => (rest[..space].trim_ascii_end(), &rest[space + 1..]),
        None => (rest.trim_ascii_end(), &[][..]),
    };
    side.keep(REQUEST_LINE, line);
    side.keep(METHOD, method);
    if !uri.is_empty() {
        target(uri, method == b"CONNECT", side);
    }
    if !version.is_empty() {
        side.keep(VERSION, version);
    }
    if side.wants(EVENT) {
        let indent = line.len() - line.trim_ascii_start().len();
        let odd_space = |text: &[u8]| text.iter().any(|&byte| byte != b' ' && byte.is_ascii_whitespace());
        side.raise_if(indent > 0, "request_line_leading_whitespace");
        side.raise_if(odd_space(&line[indent..line.len() - rest.len()]), "method_delim_non_compliant");
        side.raise_if(odd_space(rest) || uri.contains(&b' '), "uri_delim_non_compliant");
        side.raise_if(!is_method(method) && !starts_with(version, "HTTP/"), "request_line_invalid");
    }
    (method, version)
}

pub fn target(uri: &[u8], is_connect: bool, side: &mut Side) {
    let target = Target::parse(uri, is_connect);
    side.keep(RAW_URI, uri);
    side.build(URI, |out| target.write_normal(out));
    if side.wants(EVENT) {
        let twice = |window: &[u8]| window.starts_with(b"%25") && head::hex_byte(&window[3..]).is_some();
        side.raise_if(uri.windows(5).any(twice), "double_encoded_uri");
    }
    if let Some(authority) = target.authority {
        side.raise_if(!authority.is_valid(), "request_uri_host_invalid");
        let bad_port = if is_connect { "invalid_authority_port" } else { "invalid_server_port_in_request" };
        side.raise_if(authority.has_bad_port(), bad_port);
        keep_host(authority.host, side);
        side.keep(RAW_HOST, authority.host);
    }
}

/// Takes a line without its end. Returns the status, or zero.
pub fn response_line(line: &[u8], side: &mut Side) -> u16 {
    let (version, rest) = word(line.trim_ascii_start());
    let (status, reason) = word(rest);
    side.keep(RESPONSE_LINE, line);
    for (field, value) in [(VERSION, version), (STATUS, status), (REASON, reason)] {
        if !value.is_empty() {
            side.keep(field, value);
        }
    }
    let number = leading_number(status, 10).filter(|number| status.len() == 3 && *number >= 100);
    side.raise_if(!matches!(version, b"HTTP/1.1" | b"HTTP/1.0" | b"HTTP/0.9"), "response_invalid_protocol");
    side.raise_if(number.is_none(), "response_invalid_status");
    number.unwrap_or(0) as u16
}

/// Joins the values of headers that have the same name, as a server would.
/// `notice` is given the events of a request and of a response.
pub fn merge(headers: &mut Headers, mut notice: impl FnMut(&'static str, &'static str)) {
    let key = |name: &[u8]| {
        name.iter().fold(0_u32, |key, byte| key.wrapping_mul(31).wrapping_add((byte | 0x20).into()))
    };
    if !headers.may_repeat() {
        return;
    }
    let keys: SmallVec<u32, 32> = headers.list.iter().map(|header| key(header.name)).collect();
    if (1..keys.len()).all(|index| !keys[..index].contains(&keys[index])) {
        return;
    }
    let mut merged: Vec<(u32, u32, Header)> = Vec::new();
    for (key, header) in keys.into_iter().zip(headers.list.drain(..)) {
        let same = |entry: &&mut (u32, u32, Header)| {
            entry.0 == key && entry.2.name.eq_ignore_ascii_case(header.name)
        };
        let Some((_, repeats, first)) = merged.iter_mut().find(same) else {
            merged.push((key, 0, header));
            continue;
        };
        *repeats += 1;
        if *repeats > 1 {
            notice("request_header_repetition", "response_header_repetition");
        }
        if !is(header.name, "content-length") {
            first.value.to_mut().extend(b", ".iter().chain(header.value.iter()));
        } else if first.value != header.value {
            notice("duplicate_content_length_field_in_request", "duplicate_content_length_field_in_response");
        }
    }
    headers.list.extend(merged.into_iter().map(|entry| entry.2));
}

/// The field that shows a header's value alone, and whether the log needs it.
#[inline]
fn own_field(direction: Direction, name: &[u8]) -> Option<(FieldId, bool)> {
    let (known, field, logged) = match (direction, name.len(), name.first()? | 0x20) {
        (ToServer, 6, b'c') => ("cookie", COOKIE, false),
        (ToServer, 6, b'a') => ("accept", ACCEPT, false),
        (ToServer, 7, b'r') => ("referer", REFERER, true),
        (ToServer, 10, b'u') => ("user-agent", USER_AGENT, true),
        (ToServer, 15, b'a') if name[7] | 0x20 == b'e' => ("accept-encoding", ACCEPT_ENCODING, false),
        (ToServer, 15, b'a') => ("accept-language", ACCEPT_LANGUAGE, false),
        (ToServer, 15, b'x') => ("x-forwarded-for", FORWARDED_FOR, true),
        (ToClient, 6, b's') => ("server", SERVER, false),
        (ToClient, 8, b'l') => ("location", LOCATION, true),
        (ToClient, 10, b's') => ("set-cookie", COOKIE, false),
        (ToClient, 13, b'c') => ("content-range", CONTENT_RANGE, true),
        (_, 10, b'c') => ("connection", CONNECTION, false),
        (_, 12, b'c') => ("content-type", CONTENT_TYPE, true),
        (_, 14, b'c') => ("content-length", CONTENT_LENGTH, false),
        _ => return None,
    };
    is(name, known).then_some((field, logged))
}

#[inline(always)]
pub fn write_header(out: &mut Vec<u8>, header: &Header, end: &[u8]) {
    out.extend_from_slice(header.name);
    out.extend_from_slice(b": ");
    out.extend_from_slice(&header.value);
    out.extend_from_slice(end);
}

/// Gives each header on its own to the rules that look for one.
pub fn each_header(direction: Direction, headers: &Headers, side: &mut Side) {
    let field = [REQUEST_HEADER, RESPONSE_HEADER][direction.index()];
    if side.wants(field) {
        headers.list.iter().for_each(|header| side.keep_built(field, |out| write_header(out, header, b"")));
    }
}

/// The fields that merged headers or trailers make.
pub fn header_fields(direction: Direction, headers: &Headers, side: &mut Side) {
    if headers.list.is_empty() {
        return;
    }
    let mut cookie = usize::MAX;
    for (index, header) in headers.list.iter().enumerate() {
        if let Some((field, logged)) = own_field(direction, header.name) {
            cookie = if field == COOKIE { index } else { cookie };
            if logged || side.wants(field) {
                side.keep(field, &header.value);
            }
        }
    }
    side.build(HEADERS, |out| {
        let others = headers.list.iter().enumerate().filter(|(index, _)| *index != cookie);
        others.for_each(|(_, header)| write_header(out, header, b"\r\n"));
    });
    side.build(HEADER_NAMES, |out| {
        for header in &headers.list {
            out.extend_from_slice(b"\r\n");
            out.extend_from_slice(header.name);
        }
        out.extend_from_slice(b"\r\n\r\n");
    });
}

pub fn start(direction: Direction, headers: &Headers, side: &mut Side) {
    side.build_on(START, [REQUEST_LINE, RESPONSE_LINE][direction.index()], |out| {
        out.extend_from_slice(b"\r\n");
        headers.list.iter().for_each(|header| write_header(out, header, b"\r\n"));
        out.extend_from_slice(if headers.list.is_empty() { b"" } else { b"\r\n" });
    });
}

/// A server takes the name for the same with dots at its end.
fn undotted(host: &[u8]) -> &[u8] {
    &host[..host.len() - host.iter().rev().take_while(|&&byte| byte == b'.').count()]
}

fn keep_host(host: &[u8], side: &mut Side) {
    side.keep_built(HOST, |out| out.extend(undotted(host).iter().map(u8::to_ascii_lowercase)));
}

/// Takes the `Host` header, without any user and as it was written. A host in the target comes first.
pub fn host(value: &[u8], raw: &[u8], side: &mut Side) {
    let authority = Authority::parse(value);
    match side.bytes(HOST) {
        Some(host) => {
            side.raise_if(!host.eq_ignore_ascii_case(undotted(authority.host)), "host_header_ambiguous")
        }
        None => {
            keep_host(authority.host, side);
            side.keep(RAW_HOST, raw);
        }
    }
}

/// The port that a CONNECT asks for.
pub fn tunnel_port(request: &Side) -> Option<u16> {
    Authority::parse(request.bytes(RAW_URI)?).port_number()
}

/// Raises the events that need no state.
pub fn check_headers(direction: Direction, headers: &Headers, server_port: u16, side: &mut Side) {
    let flaws = headers.flaws;
    if flaws.too_many {
        side.exceed(either(direction, "request_too_many_headers", "response_too_many_headers"));
        // Without a version, these are only the lines of some other data.
        if side.bytes(VERSION).is_some_and(|version| starts_with(version, "HTTP/")) {
            side.blind();
        }
    }
    if !side.wants(EVENT) {
        return;
    }
    let bad_name = flaws.bad_name || !headers.list.iter().all(|header| header.name.iter().all(is_token));
    side.raise_if(bad_name, either(direction, "request_header_invalid", "response_header_invalid"));
    side.raise_if(
        flaws.missing_colon,
        either(direction, "request_field_missing_colon", "response_field_missing_colon"),
    );
    side.raise_if(
        flaws.bad_folding,
        either(direction, "invalid_request_field_folding", "invalid_response_field_folding"),
    );
    if direction == ToClient {
        let ranges =
            headers.get("content-type").is_some_and(|value| starts_with(value, "multipart/byteranges"));
        side.raise_if(ranges, "response_multipart_byteranges");
        return side.raise_if(headers.get("content-range").is_some_and(is_bad_range), "range_invalid");
    }
    match headers.get("host").map(Authority::parse) {
        Some(host) => {
            side.raise_if(!host.is_valid(), "request_header_host_invalid");
            let elsewhere = host.port_number().is_some_and(|port| port != server_port);
            side.raise_if(
                elsewhere && side.bytes(METHOD) != Some(b"CONNECT"),
                "request_server_port_tcp_port_mismatch",
            );
        }
        None => side.raise_if(side.bytes(VERSION) == Some(b"HTTP/1.1"), "missing_host_header"),
    }
    let known = |value| ["basic", "digest", "bearer"].iter().any(|scheme| starts_with(value, scheme));
    side.raise_if(
        headers.get("authorization").is_some_and(|value| !known(value)),
        "request_auth_unrecognized",
    );
}

/// Whether a `Content-Range` is other than `UNIT FIRST-LAST/SIZE`, in rising order.
pub fn is_bad_range(value: &[u8]) -> bool {
    let Some((range, size)) = head::split(word(value).1, b'/') else { return true };
    let size = if size == b"*" { Some(u64::MAX) } else { leading_number(size, 10) };
    let bounds = head::split(range, b'-')
        .and_then(|(first, last)| leading_number(first, 10).zip(leading_number(last, 10)));
    range != b"*" && !bounds.zip(size).is_some_and(|((first, last), size)| first <= last && last < size)
}
