//! SIP, with the session descriptions that it carries. Each message is a transaction.

use super::head::{Headers, MAX_HEAD, blank_line, chomp, is, leading_number, split, word};
use super::*;

pub(super) static SIP: Protocol = Protocol::over_tcp(&["sip"], probe).and_udp().served_on(5060).parsed(
    FIELDS,
    Framed::<Sip>::start,
    describe,
);

#[rustfmt::skip]
const OPENINGS: &[&str] = &[
    "REGISTER sip", "INVITE sip", "ACK sip", "BYE sip", "CANCEL sip", "OPTIONS sip", "UPDATE sip", "REFER sip",
    "PRACK sip", "SUBSCRIBE sip", "NOTIFY sip", "PUBLISH sip", "MESSAGE sip", "INFO sip", "INVITE tel:",
];

fields! {
    events ["incomplete_data" "invalid_data"];
    METHOD = buffer(&["sip.method"]).request().logged();
    URI = buffer(&["sip.uri"]).request().logged();
    VERSION = buffer(&["sip.protocol"]).logged();
    STATUS = buffer(&["sip.stat_code"]).response().logged();
    REASON = buffer(&["sip.stat_msg"]).response().logged();
    REQUEST_LINE = buffer(&["sip.request_line"]).request().logged();
    RESPONSE_LINE = buffer(&["sip.response_line"]).response().logged();
    FROM = multi(&["sip.from"]);
    TO = multi(&["sip.to"]);
    VIA = multi(&["sip.via"]);
    USER_AGENT = multi(&["sip.user_agent"]);
    CONTENT_TYPE = multi(&["sip.content_type"]);
    CONTENT_LENGTH = multi(&["sip.content_length"]);
    ORIGIN = buffer(&["sdp.origin"]);
    SESSION_NAME = buffer(&["sdp.session_name"]);
    SESSION_INFO = buffer(&["sdp.session_info"]);
    SESSION_URI = buffer(&["sdp.uri"]);
    EMAIL = buffer(&["sdp.email"]);
    PHONE = buffer(&["sdp.phone_number"]);
    CONNECTION = buffer(&["sdp.connection_data"]);
    BANDWIDTH = multi(&["sdp.bandwidth"]);
    TIME = multi(&["sdp.time"]);
    REPEAT = multi(&["sdp.repeat_time"]);
    ZONE = buffer(&["sdp.timezone"]);
    KEY = buffer(&["sdp.encryption_key"]);
    ATTRIBUTE = multi(&["sdp.attribute"]);
    MEDIA = multi(&["sdp.media.media"]);
    MEDIA_INFO = multi(&["sdp.media.media_info"]);
    MEDIA_CONNECTION = multi(&["sdp.media.connection_data"]);
    MEDIA_KEY = multi(&["sdp.media.encryption_key"]);
    PDU = frame(&["pdu"]);
    REQUEST_START = frame(&["request.line", "request_line"]).request();
    REQUEST_HEADERS = frame(&["request.headers", "request_headers"]).request();
    REQUEST_BODY = frame(&["request.body", "request_body"]).request();
    RESPONSE_START = frame(&["response.line", "response_line"]).response();
    RESPONSE_HEADERS = frame(&["response.headers", "response_headers"]).response();
    RESPONSE_BODY = frame(&["response.body", "response_body"]).response();
}

const PARTS: [[FieldId; 3]; 2] =
    [[REQUEST_START, REQUEST_HEADERS, REQUEST_BODY], [RESPONSE_START, RESPONSE_HEADERS, RESPONSE_BODY]];
/// Each with its long and its compact name.
const HEADERS: [(FieldId, [&str; 2]); 6] = [
    (FROM, ["from", "f"]),
    (TO, ["to", "t"]),
    (VIA, ["via", "v"]),
    (USER_AGENT, ["user-agent", "user-agent"]),
    (CONTENT_TYPE, ["content-type", "c"]),
    (CONTENT_LENGTH, ["content-length", "l"]),
];
#[rustfmt::skip]
const SESSION_LINES: &[(u8, FieldId)] = &[
    (b'o', ORIGIN), (b's', SESSION_NAME), (b'i', SESSION_INFO), (b'u', SESSION_URI), (b'e', EMAIL), (b'p', PHONE),
    (b'c', CONNECTION), (b'b', BANDWIDTH), (b't', TIME), (b'r', REPEAT), (b'z', ZONE), (b'k', KEY), (b'a', ATTRIBUTE),
];
const MEDIA_LINES: &[(u8, FieldId)] =
    &[(b'm', MEDIA), (b'i', MEDIA_INFO), (b'c', MEDIA_CONNECTION), (b'k', MEDIA_KEY)];

fn probe(opening: &Opening) -> Guess {
    opening.starts(ToServer, OPENINGS).or(opening.starts(ToClient, &["SIP/2.0 "]))
}

#[derive(Default)]
struct Sip;

impl Messages for Sip {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        let Some(end) = blank_line(b"", bytes) else {
            return if bytes.len() < MAX_HEAD / 16 { Extent::NeedMore } else { Extent::Invalid };
        };
        let headers = Headers::parse(&bytes[..end]);
        let len =
            headers.get("content-length").or(headers.get("l")).and_then(|value| leading_number(value, 10));
        Extent::Whole(end + 1 + len.unwrap_or(0).min(u32::MAX.into()) as usize)
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        // Empty lines keep a connection alive.
        if bytes.trim_ascii().is_empty() {
            return;
        }
        let (line, rest) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1));
        let end = blank_line(b"", rest);
        let (block, body) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
        let block = &block[..block.len() - if block.ends_with(b"\r\n") { 2 } else { 0 }];
        ledger.frame(direction, PDU, bytes);
        let side = ledger.message(direction);
        side.raise_if(end.is_none(), "incomplete_data");
        if !read_line(direction, chomp(line), side) {
            return side.raise("invalid_data");
        }
        if side.wants_any(&HEADERS.map(|header| header.0)) {
            for header in &Headers::parse(block).list {
                let own = HEADERS.iter().find(|(_, names)| names.iter().any(|name| is(header.name, name)));
                own.into_iter().for_each(|(field, _)| side.put(*field, &header.value));
            }
        }
        if body.starts_with(b"v=") {
            read_session(body, side);
        }
        for (field, part) in PARTS[direction.index()].into_iter().zip([line, block, body]) {
            ledger.frame(direction, field, part);
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "invalid_data");
    }
}

/// False if it is not a line that this direction sends.
fn read_line(direction: Direction, line: &[u8], side: &mut Side) -> bool {
    let (first, rest) = word(line);
    let (second, third) = word(rest);
    let (version, fields) = match direction {
        ToServer => (third, [REQUEST_LINE, METHOD, URI, VERSION]),
        ToClient => (first, [RESPONSE_LINE, VERSION, STATUS, REASON]),
    };
    let is_valid = version.starts_with(b"SIP/");
    fields
        .into_iter()
        .zip([line, first, second, third])
        .filter(|_| is_valid)
        .for_each(|(field, value)| side.keep(field, value));
    is_valid
}

fn read_session(body: &[u8], side: &mut Side) {
    let mut table = SESSION_LINES;
    for (key, value) in body.split(|&byte| byte == b'\n').filter_map(|line| split(chomp(line), b'=')) {
        table = if key == b"m" { MEDIA_LINES } else { table };
        table.iter().filter(|line| key == [line.0]).for_each(|line| side.put(line.1, value));
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    record.texts(
        side,
        &[("method", METHOD), ("uri", URI), ("version", VERSION), ("code", STATUS), ("reason", REASON)],
    );
    record.texts(side, &[("request_line", REQUEST_LINE), ("response_line", RESPONSE_LINE)]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{tcp, udp};

    #[test]
    fn reads_headers_and_sessions_over_udp_and_tcp() {
        let invite = b"INVITE sip:b@a.test SIP/2.0\r\nv: one\r\nVia: two\r\nl: 33\r\n\r\nv=0\r\ni=all\r\nm=audio 9\r\ni=voice\r\n\n";
        let turns =
            [(ToServer, &invite[..]), (ToServer, b"\r\n"), (ToClient, b"SIP/2.0 180 Ringing now\r\n\r\n")];
        let seen = udp(5060, &turns);
        assert_eq!(tcp(5060, &turns), seen);
        assert_eq!(
            [seen.request("sip.uri"), seen.response("sip.stat_msg")],
            [["sip:b@a.test"], ["Ringing now"]]
        );
        assert_eq!(seen.request("sip.via"), ["one", "two"]);
        assert_eq!(
            [seen.request("sdp.session_info"), seen.request("sdp.media.media_info")],
            [["all"], ["voice"]]
        );
        assert_eq!(seen.events(), [""; 0]);
    }
}
