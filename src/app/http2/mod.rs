//! HTTP/2. A stream is a transaction, and so is each frame that concerns the whole connection.

mod doh;
mod hpack;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem;

use super::argument::attribute;
use super::head::{Headers, MAX_HEAD, split};
use super::http::content::Content;
use super::http::{self, message};
use super::ledger::MAX_OPEN;
use super::record::name_of;
use super::*;

pub(super) static HTTP2: Protocol =
    Protocol::over_tcp(&["http2", "http"], |opening| opening.starts(ToServer, &[&PREFACE[..16]]))
        .parsed(FIELDS, Framed::<Http2>::start, describe)
        .carrying(&dns::DNS)
        .with(&[Predicate {
            names: &["http2.settings"],
            field: SETTING,
            compile: |text| attribute(SETTING_NAMES, text),
        }]);

const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEADER: usize = 9;
const LONG_FRAME: usize = 1 << 16;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const PRIORITY: u8 = 2;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const HAS_PRIORITY: u8 = 0x20;

/// The most frames other than DATA that are noted in one direction of a stream.
const MAX_FRAMES: u16 = 1024;
/// The most streams that are kept for frames which crossed a reset. Their other side never ends.
const MAX_LEFTOVERS: usize = 64;
/// The effort of a block of headers, however few.
const BLOCK_EFFORT: usize = 500;

#[rustfmt::skip]
const FRAME_TYPES: &[(&str, u64)] = &[
    ("DATA", 0), ("HEADERS", 1), ("PRIORITY", 2), ("RSTSTREAM", 3), ("SETTINGS", 4), ("PUSHPROMISE", 5), ("PING", 6),
    ("GOAWAY", 7), ("WINDOWUPDATE", 8), ("CONTINUATION", 9), ("RST_STREAM", 3), ("PUSH_PROMISE", 5),
    ("WINDOW_UPDATE", 8),
];
#[rustfmt::skip]
const ERRORS: &[(&str, u64)] = &[
    ("NO_ERROR", 0), ("PROTOCOL_ERROR", 1), ("INTERNAL_ERROR", 2), ("FLOW_CONTROL_ERROR", 3), ("SETTINGS_TIMEOUT", 4),
    ("STREAM_CLOSED", 5), ("FRAME_SIZE_ERROR", 6), ("REFUSED_STREAM", 7), ("CANCEL", 8), ("COMPRESSION_ERROR", 9),
    ("CONNECT_ERROR", 10), ("ENHANCE_YOUR_CALM", 11), ("INADEQUATE_SECURITY", 12), ("HTTP_1_1_REQUIRED", 13),
];
#[rustfmt::skip]
const SETTING_NAMES: &[(&str, u64)] = &[
    ("SETTINGS_HEADER_TABLE_SIZE", 1), ("SETTINGS_ENABLE_PUSH", 2), ("SETTINGS_MAX_CONCURRENT_STREAMS", 3),
    ("SETTINGS_INITIAL_WINDOW_SIZE", 4), ("SETTINGS_MAX_FRAME_SIZE", 5), ("SETTINGS_MAX_HEADER_LIST_SIZE", 6),
    ("SETTINGS_ENABLE_CONNECT_PROTOCOL", 8), ("SETTINGS_NO_RFC7540_PRIORITIES", 9),
];

fields! {
    events [
        "invalid_frame_header" "invalid_client_magic" "invalid_frame_data" "invalid_header" "invalid_frame_length"
        "extra_header_data" "long_frame_data" "stream_id_reuse" "invalid_http1_settings" "invalid_range"
        "gzip_decompression_failed" | "failed_decompression" "header_integer_overflow" "too_many_streams"
        "authority_host_mismatch" "userinfo_in_uri" "reassembly_limit_reached" "data_stream_zero" "too_many_frames"
        "compression_bomb" "too_many_encoding_layers" "abnormal_ce_header" "file_name_too_long" "double_encoded_uri"
        "multipart_generic_error" "multipart_invalid_header" "request_uri_host_invalid" "invalid_authority_port"
        "invalid_server_port_in_request" "dns_request_too_long" "dns_response_too_long"
    ];
    shares http::FIELDS, http::FORWARDED_FOR;
    STREAM = hidden(&["stream number"]);
    FRAME_TYPE = named(&["http2.frametype"], FRAME_TYPES);
    ERROR = named(&["http2.errorcode"], ERRORS);
    WEIGHT = number(&["http2.priority"]);
    WINDOW = number(&["http2.window"]);
    SIZE_UPDATE = number(&["http2.size_update"]);
    SETTING = hidden(&["settings"]).logged();
    HEADER_NAME = multi(&["http2.header_name"]);
    FRAME_HEADER = frame(&["hdr"]);
    FRAME_DATA = frame(&["data"]);
    PDU = frame(&["pdu"]);
}

#[derive(Clone, Copy, Debug, Default)]
struct Frame {
    len: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

impl Frame {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let len = reader.number(3)? as usize;
        Some(Self { len, kind: reader.u8()?, flags: reader.u8()?, stream: reader.u32()? & !(1 << 31) })
    }

    fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn is_padded(self) -> bool {
        self.has(PADDED) && self.len > 0 && matches!(self.kind, DATA | HEADERS | PUSH_PROMISE)
    }
}

#[derive(Default)]
struct Stream {
    transaction: u64,
    contents: [Content; 2],
    carried: [doh::Carried; 2],
    ended: [bool; 2],
    has_data: [bool; 2],
    frames: [u16; 2],
}

#[derive(Default)]
struct Half {
    table: hpack::Table,
    /// The frame whose data or headers are under way.
    frame: Frame,
    padding: u64,
    fragments: Vec<u8>,
    lost: bool,
}

#[derive(Default)]
struct Http2 {
    greeted: bool,
    halves: [Half; 2],
    streams: BTreeMap<u32, Stream>,
    /// The highest even and odd streams so far.
    highest: [u32; 2],
    /// Streams that were opened again, oldest first.
    leftovers: Vec<u32>,
}

impl Messages for Http2 {
    fn extent(&self, direction: Direction, bytes: &[u8], ledger: &Ledger) -> Extent {
        if direction == ToServer && !self.greeted && bytes[0] == b'P' {
            return Extent::Whole(PREFACE.len());
        }
        let Some(frame) = Frame::parse(bytes) else { return Extent::NeedMore };
        let is_unlikely = frame.kind > CONTINUATION || frame.len > LONG_FRAME || frame.stream > 1 << 24;
        if self.halves[direction.index()].lost && is_unlikely {
            Extent::Invalid
        } else if frame.kind == DATA && !ledger.wants(direction, &[FRAME_DATA, PDU]) {
            let padded = usize::from(frame.is_padded());
            Extent::Streamed { head: HEADER + padded, rest: (frame.len - padded) as u64 }
        } else {
            Extent::Whole(HEADER + frame.len)
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if direction == ToServer && !mem::replace(&mut self.greeted, true) {
            if bytes != PREFACE.as_bytes() {
                ledger.raise(direction, "invalid_client_magic");
            }
            if bytes[0] == b'P' {
                return;
            }
        }
        let Some(frame) = Frame::parse(bytes) else { return };
        self.halves[direction.index()].lost = false;
        let irregular = ledger
            .bequeathed
            .take()
            .into_iter()
            .chain((frame.len >= LONG_FRAME).then_some("long_frame_data"));
        irregular.for_each(|event| ledger.raise(direction, event));
        ledger.frames(direction, [PDU, FRAME_HEADER, FRAME_DATA], bytes, HEADER);
        if self.frame(direction, frame, Reader::at(bytes, HEADER), ledger).is_none() {
            ledger.raise(direction, "invalid_frame_data");
        }
    }

    fn rest(&mut self, direction: Direction, bytes: &[u8], left: u64, ledger: &mut Ledger) {
        let Half { frame, padding, .. } = self.halves[direction.index()];
        let data = &bytes[..bytes.len().saturating_sub(padding.saturating_sub(left) as usize)];
        if let Some(stream) = self.streams.get_mut(&frame.stream)
            && let Some(transaction) = ledger.get(stream.transaction)
        {
            stream.contents[direction.index()].write(direction, data, transaction);
            stream.carried[direction.index()].write(direction, data, transaction.side_mut(direction));
        }
        if left == 0 && frame.has(END_STREAM) {
            self.end(frame.stream, direction, true, ledger);
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "invalid_frame_header");
    }

    fn interrupt(&mut self, direction: Direction, _: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        (half.lost, half.fragments) = (true, Vec::new());
        half.table.forget();
        self.streams.values_mut().for_each(|stream| stream.contents[direction.index()].skip(0));
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        for number in self.streams.keys().copied().collect::<Vec<_>>() {
            self.end(number, direction, false, ledger);
        }
    }

    fn held(&self) -> usize {
        crate::flow::effort::spend(self.streams.len() * 15);
        let contents = self.streams.values().flat_map(|stream| &stream.contents).map(Content::held);
        let halves = self.halves.iter().map(|half| half.table.held() + half.fragments.capacity());
        let carried = self.streams.values().flat_map(|stream| &stream.carried).map(doh::Carried::held);
        contents.chain(carried).chain(halves).sum::<usize>() + self.streams.len() * size_of::<Stream>()
    }
}

impl Http2 {
    /// `None` if the frame is too short for what it announces.
    fn frame(
        &mut self,
        direction: Direction,
        mut frame: Frame,
        mut body: Reader,
        ledger: &mut Ledger,
    ) -> Option<()> {
        let padding = if frame.is_padded() { body.u8()? } else { 0 };
        if frame.kind == PUSH_PROMISE {
            frame.stream = body.u32()? & !(1 << 31);
        } else if frame.kind == CONTINUATION {
            frame.stream = self.halves[direction.index()].frame.stream;
        }
        let side = self.side(direction, frame, ledger);
        if let Some(side) = side {
            let announced = read_control(frame, &mut Reader(body.0), side);
            side.raise_if(announced.is_none(), "invalid_frame_length");
        }
        let half = &mut self.halves[direction.index()];
        match frame.kind {
            DATA => {
                (half.frame, half.padding) = (frame, padding.into());
                let left = frame.len - usize::from(frame.is_padded()) - body.0.len();
                self.rest(direction, body.0, left as u64, ledger);
            }
            HEADERS | PUSH_PROMISE | CONTINUATION => {
                body.take(if frame.kind == HEADERS && frame.has(HAS_PRIORITY) { 5 } else { 0 })?;
                if frame.kind != CONTINUATION {
                    (half.frame, half.fragments) = (frame, Vec::new());
                }
                let fragment = body.take(body.0.len().checked_sub(padding.into())?)?;
                self.fragment(direction, fragment, frame.has(END_HEADERS), ledger);
            }
            RST_STREAM => {
                Direction::BOTH.into_iter().for_each(|side| self.end(frame.stream, side, false, ledger))
            }
            SETTINGS => {
                let sizes = body.0.as_chunks().0.iter().filter_map(|setting| match *setting {
                    [0, 1, a, b, c, d] => Some(u32::from_be_bytes([a, b, c, d]) as usize),
                    _ => None,
                });
                // Some encoders use a larger table without saying so in a header block.
                let table = &mut self.halves[direction.reverse().index()].table;
                table.capacity = sizes.fold(table.capacity, usize::max);
            }
            _ => {}
        }
        Some(())
    }

    /// Where a frame's type and values go; `None` if they are not to be noted.
    fn side<'a>(
        &mut self,
        direction: Direction,
        frame: Frame,
        ledger: &'a mut Ledger,
    ) -> Option<&'a mut Side> {
        let highest = &mut self.highest[frame.stream as usize % 2];
        let opens = matches!(frame.kind, HEADERS | PUSH_PROMISE | DATA) && frame.stream != 0;
        if opens && !self.streams.contains_key(&frame.stream) {
            let reused = frame.stream <= mem::replace(highest, frame.stream.max(*highest));
            self.leftovers.extend(reused.then_some(frame.stream));
            let leftover = (self.leftovers.len() > MAX_LEFTOVERS).then(|| self.leftovers.remove(0));
            let oldest = self.streams.keys().next().copied().filter(|_| self.streams.len() == MAX_OPEN);
            for (number, side) in oldest
                .into_iter()
                .chain(leftover)
                .flat_map(|number| Direction::BOTH.map(|side| (number, side)))
            {
                self.end(number, side, false, ledger);
            }
            let transaction = ledger.open();
            self.streams.insert(frame.stream, Stream { transaction: transaction.id, ..Stream::default() });
            transaction.side_mut(ToServer).keep_number(STREAM, frame.stream);
            let side = transaction.side_mut(direction);
            side.raise_if(reused && direction == ToServer && frame.kind == HEADERS, "stream_id_reuse");
            oldest.into_iter().for_each(|_| side.exceed("too_many_streams"));
        }
        let Some(stream) =
            self.streams.get_mut(&frame.stream).filter(|stream| !stream.ended[direction.index()])
        else {
            let readers = [EVENT, FRAME_TYPE, ERROR, WEIGHT, WINDOW, SETTING];
            return ledger.wants(direction, &readers).then(|| ledger.message(direction));
        };
        let side = ledger.side(stream.transaction, direction);
        if frame.kind == DATA {
            return (!mem::replace(&mut stream.has_data[direction.index()], true)).then_some(side);
        }
        let count = &mut stream.frames[direction.index()];
        *count = count.saturating_add(1);
        if *count == MAX_FRAMES {
            side.exceed("too_many_frames");
        }
        (*count < MAX_FRAMES).then_some(side)
    }

    fn fragment(&mut self, direction: Direction, fragment: &[u8], is_last: bool, ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        let room = MAX_HEAD - half.fragments.len();
        let is_whole = is_last && half.fragments.is_empty();
        if !is_whole {
            half.fragments.extend_from_slice(&fragment[..fragment.len().min(room)]);
        }
        if !is_last {
            return;
        }
        let (frame, gathered) = (half.frame, mem::take(&mut half.fragments));
        crate::flow::effort::spend(BLOCK_EFFORT);
        let block = half.table.decode(if is_whole { fragment } else { &gathered });
        let Some(stream) = self.streams.get_mut(&frame.stream) else { return };
        let side = ledger.side(stream.transaction, direction);
        let is_cut = block.truncated || gathered.len() == MAX_HEAD;
        if is_cut {
            side.blind();
        }
        if is_cut || block.limited {
            side.exceed("reassembly_limit_reached");
        }
        side.raise_if(block.invalid, "invalid_header");
        side.raise_if(block.unfinished, "extra_header_data");
        side.raise_if(block.overflowed, "header_integer_overflow");
        if side.held() > 4 * MAX_HEAD {
            side.exceed("too_many_frames");
        } else if frame.kind == PUSH_PROMISE {
            let headers = block.headers();
            read_headers(direction, &headers, side);
            let request = ledger.side(stream.transaction, ToServer);
            headers.get(":path").into_iter().for_each(|path| request.keep(http::RAW_URI, path));
            return self.end(frame.stream, ToServer, true, ledger);
        } else {
            block.size_updates.iter().for_each(|&size| side.put_number(SIZE_UPDATE, size));
            let headers = block.headers();
            read_headers(direction, &headers, side);
            let is_interim = headers.get(":status").is_some_and(|status| status.starts_with(b"1"));
            if side.progress() < http::HEAD && !is_interim {
                read_start(direction, &headers, side);
                stream.contents[direction.index()] = Content::new(direction, &headers, side);
                stream.carried[direction.index()] = doh::Carried::new(&headers);
                side.reach(http::HEAD);
            }
        }
        if frame.has(END_STREAM) {
            self.end(frame.stream, direction, true, ledger);
        }
    }

    fn end(&mut self, number: u32, direction: Direction, whole: bool, ledger: &mut Ledger) {
        let Some(stream) = self.streams.get_mut(&number) else { return };
        let side = ledger.side(stream.transaction, direction);
        mem::take(&mut stream.contents[direction.index()]).finish(whole, side);
        side.reach(COMPLETE);
        mem::take(&mut stream.carried[direction.index()]).finish(direction, ledger);
        stream.ended[direction.index()] = true;
        if stream.ended == [true; 2] {
            self.streams.remove(&number);
        }
    }
}

/// Whether an `HTTP2-Settings` header holds whole settings: six bytes each, so eight letters of base64.
pub(super) fn are_settings(text: &[u8]) -> bool {
    text.len().is_multiple_of(8)
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_+/".contains(byte))
}

fn read_control(frame: Frame, body: &mut Reader, side: &mut Side) -> Option<()> {
    side.put_number(FRAME_TYPE, frame.kind);
    side.raise_if(frame.kind == DATA && frame.stream == 0, "data_stream_zero");
    match frame.kind {
        HEADERS if frame.has(HAS_PRIORITY) => side.put_number(WEIGHT, body.skip(4).u8()?),
        PRIORITY => side.put_number(WEIGHT, body.skip(4).u8()?),
        RST_STREAM => side.keep_number(ERROR, body.u32()?),
        GOAWAY => side.keep_number(ERROR, body.skip(4).u32()?),
        WINDOW_UPDATE => side.put_number(WINDOW, body.u32()? & !(1 << 31)),
        SETTINGS => {
            while !body.is_empty() {
                side.put_number(SETTING, body.number(6)?);
            }
        }
        _ => {}
    }
    (body.is_empty() || !matches!(frame.kind, PRIORITY | RST_STREAM | WINDOW_UPDATE)).then_some(())
}

/// The fields that every block of headers adds to.
fn read_headers(direction: Direction, headers: &Headers, side: &mut Side) {
    message::each_header(direction, headers, side);
    if side.wants(HEADER_NAME) {
        headers.list.iter().for_each(|header| side.put(HEADER_NAME, header.name));
    }
    side.build(http::RAW_HEADERS, |out| {
        headers.list.iter().for_each(|header| message::write_header(out, header, b"\r\n"))
    });
    if headers.may_repeat() {
        let mut merged = Headers::from_iter(headers.list.iter().cloned());
        message::merge(&mut merged, |_, _| {});
        message::header_fields(direction, &merged, side);
    } else {
        message::header_fields(direction, headers, side);
    }
    side.raise_if(headers.get("content-range").is_some_and(message::is_bad_range), "invalid_range");
}

/// The fields that HTTP/1 has from its first line.
fn read_start(direction: Direction, headers: &Headers, side: &mut Side) {
    side.keep(http::VERSION, b"HTTP/2");
    if direction == ToClient {
        let Some(status) = headers.get(":status") else { return };
        side.keep(http::STATUS, status);
        side.put(http::REASON, b"");
        return side.build(http::RESPONSE_LINE, |out| out.extend([b"HTTP/2 ", status, b" \r\n"].concat()));
    }
    let [method, path, authority, host] =
        [":method", ":path", ":authority", "host"].map(|name| headers.get(name));
    method.into_iter().for_each(|method| side.keep(http::METHOD, method));
    if let Some(raw) = authority.or(host) {
        let server = split(raw, b'@').map_or(raw, |(_, server)| server);
        side.raise_if(server.len() < raw.len(), "userinfo_in_uri");
        side.raise_if(host.is_some_and(|host| !host.eq_ignore_ascii_case(raw)), "authority_host_mismatch");
        message::host(server, raw, side);
    }
    path.into_iter().for_each(|path| message::target(path, false, side));
    if let Some((method, path)) = method.zip(path) {
        side.build(http::REQUEST_LINE, |out| out.extend([method, b" ", path, b" HTTP/2\r\n"].concat()));
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    record.set("version", "2");
    http::describe(transaction, record);
    let own = Record::of(|own| {
        own.set("stream_id", transaction.side(ToServer).number(STREAM).unwrap_or(0));
        for (key, direction) in [("request", ToServer), ("response", ToClient)] {
            let error = transaction.side(direction).number(ERROR).and_then(|code| name_of(ERRORS, code));
            let setting = |value: Value| {
                Record::of(|setting| {
                    setting.set(
                        "settings_id",
                        name_of(SETTING_NAMES, value.number >> 32).map(|name| name.replace('_', "")),
                    );
                    setting.set("settings_value", value.number as u32);
                })
            };
            let settings: Vec<_> = transaction.side(direction).values(SETTING).map(setting).collect();
            let side = Record::of(|side| {
                side.set("error_code", error);
                side.set("settings", settings);
            });
            own.set(key, side);
        }
    });
    record.set("http2", own);
}
