//! HTTP/1, and the fields and body handling that HTTP/2 shares.

mod coding;
pub(super) mod content;
mod literal;
pub(super) mod message;
mod parser;
#[cfg(test)]
mod tests;
mod uri;

use super::head::{self, leading_number};
use super::{
    Field, Guess, Kind, Opening, Progress, Protocol, Record, ToClient, ToServer, Transaction, buffer, fields,
    frame, hidden, multi,
};

pub(super) static HTTP: Protocol =
    Protocol::over_tcp(&["http", "http1"], probe).parsed(FIELDS, parser::start, describe).steering();

pub(super) const LINE: Progress = 1;
pub(super) const HEAD: Progress = 2;

const fn header(names: &'static [&'static str]) -> Field {
    buffer(names).at(HEAD)
}

fields! {
    events [
        "unknown_error" "gzip_decompression_failed" "request_field_missing_colon" "response_field_missing_colon"
        "invalid_request_chunk_len" "invalid_response_chunk_len" "invalid_transfer_encoding_value_in_request"
        "invalid_transfer_encoding_value_in_response" "invalid_content_length_field_in_request"
        "invalid_content_length_field_in_response" "duplicate_content_length_field_in_request"
        "duplicate_content_length_field_in_response" "100_continue_already_seen" | "continue_already_seen"
        "unable_to_match_response_to_request" "invalid_server_port_in_request" "invalid_authority_port"
        "request_header_invalid" "response_header_invalid" "missing_host_header" "host_header_ambiguous"
        "invalid_request_field_folding" "invalid_response_field_folding" "request_field_too_long"
        "response_field_too_long" "multipart_generic_error" "multipart_no_filedata" "multipart_invalid_header"
        "request_server_port_tcp_port_mismatch" "request_uri_host_invalid" "request_header_host_invalid"
        "uri_delim_non_compliant" "method_delim_non_compliant" "request_line_leading_whitespace"
        "too_many_encoding_layers" "abnormal_ce_header" "request_auth_unrecognized" "request_header_repetition"
        "response_header_repetition" "response_multipart_byteranges" "response_abnormal_transfer_encoding"
        "response_chunked_old_proto" "response_invalid_protocol" "response_invalid_status"
        "request_line_incomplete" "double_encoded_uri" "request_line_invalid" "request_body_unexpected"
        "response_body_unexpected" "lzma_memlimit_reached" "compression_bomb" "too_many_warnings" "range_invalid"
        "file_name_too_long" "failed_protocol_change" "request_chunk_extension" "response_chunk_extension"
        "request_line_missing_protocol" "request_too_many_headers" "response_too_many_headers"
    ];
    files [true, true];
    METHOD = buffer(&["http.method"]).request().at(LINE).or_after_content("http_method");
    URI = buffer(&["http.uri"]).request().at(LINE).or_after_content("http_uri");
    RAW_URI = buffer(&["http.uri.raw"]).request().at(LINE).or_after_content("http_raw_uri");
    VERSION = buffer(&["http.protocol", "http_protocol"]).at(LINE);
    REQUEST_LINE = buffer(&["http.request_line", "http_request_line"]).request().at(LINE);
    RESPONSE_LINE = buffer(&["http.response_line", "http_response_line"]).response().at(LINE);
    STATUS = buffer(&["http.stat_code"]).response().at(LINE).or_after_content("http_stat_code");
    REASON = buffer(&["http.stat_msg"]).response().at(LINE).or_after_content("http_stat_msg");
    HEADERS = header(&["http.header"]).or_after_content("http_header");
    RAW_HEADERS = header(&["http.header.raw"]).or_after_content("http_raw_header");
    HEADER_NAMES = header(&["http.header_names", "http_header_names"]);
    START = header(&["http.start", "http_start"]);
    REQUEST_HEADER = multi(&["http.request_header"]).request().at(HEAD);
    RESPONSE_HEADER = multi(&["http.response_header"]).response().at(HEAD);
    HOST = header(&["http.host"]).request().or_after_content("http_host");
    RAW_HOST = header(&["http.host.raw"]).request().or_after_content("http_raw_host");
    COOKIE = header(&["http.cookie"]).or_after_content("http_cookie");
    USER_AGENT = header(&["http.user_agent"]).request().or_after_content("http_user_agent");
    ACCEPT = header(&["http.accept", "http_accept"]).request();
    ACCEPT_ENCODING = header(&["http.accept_enc", "http_accept_enc"]).request();
    ACCEPT_LANGUAGE = header(&["http.accept_lang", "http_accept_lang"]).request();
    REFERER = header(&["http.referer", "http_referer"]).request();
    CONNECTION = header(&["http.connection", "http_connection"]);
    CONTENT_LENGTH = header(&["http.content_len", "http_content_len"]);
    CONTENT_TYPE = header(&["http.content_type", "http_content_type"]);
    SERVER = header(&["http.server"]).response();
    LOCATION = header(&["http.location"]).response();
    REQUEST_BODY = Field::new(Kind::Body, &["http.request_body"]).request().or_after_content("http_client_body");
    RESPONSE_BODY = Field::new(Kind::Body, &["http.response_body"]).response().or_after_content("http_server_body");
    CONTENT_RANGE = hidden(&["content range"]).response();
    FORWARDED_FOR = hidden(&["forwarded for"]).request();
    REQUEST_FRAME = frame(&["request"]).request();
    RESPONSE_FRAME = frame(&["response"]).response();
}

/// A request that starts with one of these is HTTP, whatever follows.
const METHODS: [&str; 28] = [
    "GET",
    "POST",
    "HEAD",
    "PUT",
    "OPTIONS",
    "CONNECT",
    "DELETE",
    "PATCH",
    "TRACE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "CHECKOUT",
    "UNCHECKOUT",
    "CHECKIN",
    "UPDATE",
    "LABEL",
    "REPORT",
    "MKWORKSPACE",
    "MKACTIVITY",
    "MERGE",
    "INVALID",
    "VERSION-CONTROL",
    "BASELINE-CONTROL",
];
/// So many bytes of empty lines are taken for HTTP.
const MAX_BLANK: usize = 1024;

fn is_method(word: &[u8]) -> bool {
    METHODS.iter().any(|method| head::is(word, method))
}

fn is_token(byte: &u8) -> bool {
    matches!(byte, b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'!' | b'#'..=b'\'' | b'*' | b'+' | b'-' | b'.' | b'^'..=b'`' | b'|' | b'~')
}

/// What may be a method, and the rest.
fn split_method(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().take_while(|byte| is_token(byte)).count())
}

/// Whether the bytes start a request; `None` if they look like one, but it is too early to say.
fn starts_request(bytes: &[u8]) -> Option<bool> {
    let (method, rest) = split_method(bytes);
    match rest.first() {
        None => METHODS.iter().all(|known| !known.as_bytes().starts_with(method)).then_some(false),
        // SIP has some of the methods too, so there the version decides.
        Some(b' ' | b'\t') if is_method(method) && !head::starts_with(rest, " sip") => Some(true),
        Some(b' ' | b'\t') if !method.is_empty() => match head::split(rest, b'\n') {
            Some((line, _)) => {
                let mut words = line.trim_ascii_end().rsplit(u8::is_ascii_whitespace);
                Some(words.next().is_some_and(|version| version.starts_with(b"HTTP/1.")))
            }
            None => (!rest.starts_with(b" /")).then_some(false),
        },
        Some(_) => Some(false),
    }
}

/// Whether the bytes are a line that is cut off, and that may be a request with any method.
pub(super) fn may_become_request(bytes: &[u8]) -> bool {
    // No target starts with a control character, but a binary message may have a letter and a space before one.
    matches!(split_method(bytes), ([_, ..], [] | [b' ' | b'\t'] | [b' ' | b'\t', b'\t'..=b'\r' | b' '.., ..]))
        && !bytes.contains(&b'\n')
}

fn probe(opening: &Opening) -> Guess {
    // Servers skip empty lines before a request, more of them than detection waits for.
    let blank = opening.bytes.iter().take_while(|byte| b"\r\n".contains(byte)).count();
    if blank > MAX_BLANK && opening.is_from_client() {
        return Guess::Yes;
    }
    let request = match starts_request(&opening.bytes[blank..]) {
        Some(true) => return opening.sent(ToServer),
        Some(false) => Guess::No,
        None => Guess::NeedMore,
    };
    request.or(opening.starts(ToClient, &["HTTP/1.", "HTTP/0.9"]))
}

pub(super) fn describe(transaction: &Transaction, record: &mut Record) {
    let (request, response) = (transaction.side(ToServer), transaction.side(ToClient));
    record.text("hostname", request.bytes(HOST));
    record
        .set("http_port", request.bytes(RAW_HOST).and_then(|host| uri::Authority::parse(host).port_number()));
    record.texts(request, &[("url", RAW_URI), ("http_user_agent", USER_AGENT), ("xff", FORWARDED_FOR)]);
    let content_type =
        response.bytes(CONTENT_TYPE).and_then(|value| value.split(|&byte| byte == b';').next());
    record.text("http_content_type", content_type);
    let range = response.bytes(CONTENT_RANGE).map(|raw| {
        Record::of(|range| {
            range.text("raw", raw);
            let numbers =
                head::word(raw).1.split(|byte| b"-/".contains(byte)).map(|text| leading_number(text, 10));
            let keys = if raw.contains(&b'-') { &["start", "end", "size"][..] } else { &["start", "size"] };
            keys.iter().zip(numbers).for_each(|(key, number)| range.set(key, number));
        })
    });
    record.set("content_range", range);
    record.texts(request, &[("http_refer", REFERER), ("http_method", METHOD), ("protocol", VERSION)]);
    record.set("status", response.bytes(STATUS).and_then(|status| leading_number(status, 10)));
    record.text("redirect", response.bytes(LOCATION));
    record.set("length", response.length);
}
