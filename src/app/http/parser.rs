//! The HTTP/1 state machine.

use std::mem;

use smallvec::SmallVec;

use super::content::Content;
use super::literal::Literal;
use super::message::{self, either};
use super::*;
use crate::app::head::{Gather, Headers, MAX_HEAD, chomp, contains, is, starts_with};
use crate::app::ledger::{MAX_OPEN, OpenFrame};
use crate::app::{
    COMPLETE, Direction, EVENT, Handover, Ledger, Parser, Phase, Reader, Side, http2, websocket,
};

/// So many events in one direction of a connection raise another.
const MAX_WARNINGS: usize = 512;
/// Browsers pass over junk to find a status line that starts so, though none over more than this much.
const STATUS_MARK: &str = "HTTP/1.";
const MAX_JUNK: u16 = 16 << 10;
/// The effort of a request or a response, however short.
const MESSAGE_EFFORT: usize = 250;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// Between messages.
    #[default]
    Idle,
    Line,
    Head,
    /// The headers of a 100 response, which the real one follows.
    Interim,
    Sized(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailer,
    UntilClose,
    /// A response that has no status line yet, with its length and how much of [`STATUS_MARK`] it ends in.
    Junk(u16, u8),
    /// A body without framing, until a segment starts a message.
    Stray,
    /// The message is over, unless this segment goes on with something that starts no other.
    Ending,
    /// After a gap, until a segment starts a message.
    Lost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Method {
    Head,
    Connect,
    #[default]
    Other,
}

#[derive(Default)]
struct Half {
    state: State,
    transaction: u64,
    gather: Gather,
    content: Content,
    literal: Option<Box<Literal>>,
    frame: Option<OpenFrame>,
    /// The events of its finished messages.
    warnings: usize,
}

#[derive(Default)]
struct Http {
    halves: [Half; 2],
    /// Requests that have no response yet, oldest first.
    waiting: SmallVec<(u64, Method), 2>,
    /// Of the response being read.
    answered: Method,
    status: u16,
    continued: bool,
    /// The latest request for HTTP/2 had settings that cannot be decoded.
    bad_settings: bool,
}

pub fn start(_tcp: bool) -> Box<dyn Parser> {
    Box::<Http>::default()
}

/// Whether a message may start here.
fn starts_message(direction: Direction, bytes: &[u8]) -> bool {
    let bytes = bytes.trim_ascii_start();
    match direction {
        ToServer => starts_request(bytes) != Some(false),
        ToClient => bytes.iter().zip(b"http").all(|(byte, letter)| byte | 0x20 == *letter),
    }
}

/// Whether the client has begun TLS without waiting for the proxy's answer.
fn starts_tunnel(waiting: &[(u64, Method)], bytes: &[u8]) -> bool {
    bytes[0] == 0x16 && matches!(waiting.last(), Some((_, Method::Connect)))
}

impl Parser for Http {
    fn feed(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> usize {
        let mut input = Reader(bytes);
        let half = &mut self.halves[direction.index()];
        if matches!(half.state, State::Lost | State::Stray)
            && bytes.len() > 4
            && starts_message(direction, bytes)
        {
            half.finish(direction, half.state == State::Stray, ledger);
        }
        while !input.is_empty() && ledger.is_running() {
            let (before, state) = (input.0, self.halves[direction.index()].state);
            self.step(direction, &mut input, ledger);
            let (half, used) = (&mut self.halves[direction.index()], &before[..before.len() - input.0.len()]);
            ledger.extend_frame(&mut half.frame, used);
            if half.literal.is_some() {
                half.write_literal(state, used, ledger);
            }
        }
        let half = &mut self.halves[direction.index()];
        if half.state == State::Ending {
            half.finish(direction, true, ledger);
        }
        bytes.len() - input.0.len()
    }

    fn gap(&mut self, direction: Direction, len: u64, ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        half.content.skip(len);
        match &mut half.state {
            State::Sized(left) | State::Chunk(left) if *left > len => *left -= len,
            State::Chunk(left) if *left == len => half.state = State::ChunkEnd,
            State::UntilClose | State::Stray => {}
            State::Junk(..) => half.state = State::Stray,
            state => {
                let aligned = *state == State::Sized(len);
                half.finish(direction, false, ledger);
                half.state = if aligned { State::Idle } else { State::Lost };
            }
        }
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        let rest = mem::take(&mut half.gather.0);
        if half.state == State::Line {
            ledger
                .side(half.transaction, direction)
                .raise_if(direction == ToServer, "request_line_incomplete");
            self.line(direction, &rest, ledger);
        } else if half.state == State::Head {
            self.head(direction, &rest, ledger);
        }
        let half = &mut self.halves[direction.index()];
        half.finish(
            direction,
            matches!(half.state, State::UntilClose | State::Junk(..) | State::Stray),
            ledger,
        );
        if direction == ToClient {
            self.waiting.drain(..).for_each(|(id, _)| ledger.side(id, ToClient).reach(COMPLETE));
        }
    }

    fn held(&self) -> usize {
        let literal = self.halves[ToClient.index()].literal.as_ref().map_or(0, |literal| literal.held());
        self.halves.iter().map(|half| half.gather.0.capacity() + half.content.held()).sum::<usize>() + literal
    }
}

impl Half {
    fn finish(&mut self, direction: Direction, whole: bool, ledger: &mut Ledger) {
        if !matches!(mem::take(&mut self.state), State::Idle | State::Lost) {
            let side = ledger.side(self.transaction, direction);
            mem::take(&mut self.content).finish(whole, side);
            if let Some(mut literal) = self.literal.take() {
                literal.show(side);
            }
            let had_room = self.warnings < MAX_WARNINGS;
            self.warnings += side.values(EVENT).count();
            side.raise_if(had_room && self.warnings >= MAX_WARNINGS, "too_many_warnings");
            side.reach(COMPLETE);
            ledger.close_frame(&mut self.frame);
            self.gather = Gather::default();
        }
    }

    fn write(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if let Some(transaction) = ledger.get(self.transaction) {
            self.content.write(direction, bytes, transaction);
        }
    }

    /// Takes bytes that were read in `state`.
    #[cold]
    fn write_literal(&mut self, state: State, bytes: &[u8], ledger: &mut Ledger) {
        let (Some(literal), Some(transaction)) = (&mut self.literal, ledger.get(self.transaction)) else {
            return;
        };
        let is_text = |byte: &u8| !byte.is_ascii_whitespace();
        let hides_text = match state {
            State::Head => return,
            State::ChunkSize => bytes.iter().any(|byte| is_text(byte) && !byte.is_ascii_hexdigit()),
            State::ChunkEnd | State::Trailer => bytes.iter().any(is_text),
            _ => false,
        };
        if hides_text {
            self.content.open(ToClient, transaction);
        }
        literal.write(bytes, hides_text, transaction.side_mut(ToClient));
        if state == State::Trailer {
            literal.show(transaction.side_mut(ToClient));
        }
    }

    /// Passes on junk as a body, until it turns into a status line.
    #[cold]
    fn junk(&mut self, len: u16, mut matched: u8, input: &mut Reader, ledger: &mut Ledger) {
        let mark = STATUS_MARK.as_bytes();
        let near = &input.0[..input.0.len().min((MAX_JUNK - len).into())];
        let last = near.iter().map(u8::to_ascii_uppercase).position(|byte| {
            matched = if byte == mark[usize::from(matched)] { matched + 1 } else { (byte == mark[0]).into() };
            usize::from(matched) == mark.len()
        });
        let junk = input.take_up_to(last.map_or(near.len(), |last| last + 1));
        self.write(ToClient, junk, ledger);
        let len = len + junk.len() as u16;
        self.state = match last {
            Some(_) => {
                mem::take(&mut self.content).finish(false, ledger.side(self.transaction, ToClient));
                self.gather = Gather(mark.into());
                State::Line
            }
            None if len == MAX_JUNK => State::Stray,
            None => State::Junk(len, matched),
        };
    }

    /// Passes on up to `left` bytes of the body, and returns how many are then left.
    fn write_counted(
        &mut self,
        direction: Direction,
        left: u64,
        input: &mut Reader,
        ledger: &mut Ledger,
    ) -> u64 {
        let part = input.take_up_to(usize::try_from(left).unwrap_or(usize::MAX));
        self.write(direction, part, ledger);
        left - part.len() as u64
    }

    fn chunk_size(&mut self, direction: Direction, line: &[u8], ledger: &mut Ledger) {
        let (side, text) = (ledger.side(self.transaction, direction), line.trim_ascii());
        // As Suricata logs it: with this line, and the line's end that follows the data.
        side.length += leading_number(text, 16).map_or(0, |size| line.len() as u64 + 2 * size.min(1));
        side.raise_if(
            text.contains(&b';'),
            either(direction, "request_chunk_extension", "response_chunk_extension"),
        );
        self.state = match leading_number(text, 16) {
            Some(0) => State::Trailer,
            Some(size) => State::Chunk(size),
            None if text.is_empty() => State::ChunkSize,
            None => {
                side.raise(either(direction, "invalid_request_chunk_len", "invalid_response_chunk_len"));
                self.write(direction, line, ledger);
                State::Stray
            }
        };
    }

    /// Takes what follows a message in the same segment.
    fn excess(&mut self, direction: Direction, input: &mut Reader, ledger: &mut Ledger) {
        if starts_message(direction, input.0) || direction == ToServer && may_become_request(input.0) {
            return self.finish(direction, true, ledger);
        }
        ledger.side(self.transaction, direction).raise(either(
            direction,
            "request_body_unexpected",
            "response_body_unexpected",
        ));
        let line = &input.0[..memchr::memchr(b'\n', input.0).map_or(input.0.len(), |end| end + 1)];
        let status =
            (1..line.len()).find(|&at| direction == ToClient && starts_with(&line[at..], STATUS_MARK));
        self.write(direction, input.take_up_to(status.unwrap_or(line.len())), ledger);
    }
}

impl Http {
    /// Uses some input or changes the state.
    fn step(&mut self, direction: Direction, input: &mut Reader, ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        match half.state {
            State::Idle if matches!(input.0[0], b'\r' | b'\n') => drop(input.u8()),
            State::Idle => self.begin(direction, input.0, ledger),
            State::Line => {
                if let Some(line) = half.gather.line(input) {
                    self.line(direction, &line, ledger);
                }
            }
            State::Head | State::Interim | State::Trailer => {
                if let Some(block) = half.gather.block(input) {
                    self.head(direction, &block, ledger);
                }
            }
            State::Sized(left) => {
                let left = half.write_counted(direction, left, input, ledger);
                half.state = if left == 0 { State::Ending } else { State::Sized(left) };
            }
            State::ChunkSize => {
                if let Some(line) = half.gather.line(input) {
                    half.chunk_size(direction, &line, ledger);
                }
            }
            State::Chunk(left) => {
                let left = half.write_counted(direction, left, input, ledger);
                half.state = if left == 0 { State::ChunkEnd } else { State::Chunk(left) };
            }
            State::ChunkEnd => {
                half.state = if input.u8() == Some(b'\n') { State::ChunkSize } else { State::ChunkEnd }
            }
            State::UntilClose | State::Stray => half.write(direction, mem::take(input).0, ledger),
            State::Junk(len, matched) => half.junk(len, matched, input, ledger),
            State::Ending if direction == ToServer && starts_tunnel(&self.waiting, input.0) => {
                half.finish(direction, true, ledger)
            }
            State::Ending => half.excess(direction, input, ledger),
            State::Lost => *input = Reader::default(),
        }
    }

    fn begin(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        crate::flow::effort::spend(MESSAGE_EFFORT);
        let starts = direction == ToServer || starts_message(direction, bytes);
        let transaction = if direction == ToClient {
            self.match_response(ledger)
        } else if starts_tunnel(&self.waiting, bytes) {
            return ledger.handover = Some(Handover::Tunnel(None));
        } else {
            if self.waiting.len() == MAX_OPEN {
                self.waiting.remove(0);
            }
            let id = ledger.open().id;
            self.waiting.push((id, Method::Other));
            id
        };
        let half = &mut self.halves[direction.index()];
        (half.transaction, half.state) = (transaction, if starts { State::Line } else { State::Junk(0, 0) });
        half.frame = ledger.open_frame(direction, [REQUEST_FRAME, RESPONSE_FRAME][direction.index()]);
    }

    fn match_response(&mut self, ledger: &mut Ledger) -> u64 {
        let asked = (!self.waiting.is_empty()).then(|| self.waiting.remove(0));
        (self.answered, self.continued) = (asked.unwrap_or_default().1, false);
        asked.map(|(id, _)| id).filter(|&id| ledger.side(id, ToClient).progress() < COMPLETE).unwrap_or_else(
            || {
                let transaction = ledger.open_one_way(ToClient);
                transaction.side_mut(ToClient).raise("unable_to_match_response_to_request");
                transaction.id
            },
        )
    }

    fn line(&mut self, direction: Direction, line: &[u8], ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        let side = ledger.side(half.transaction, direction);
        if line.len() == MAX_HEAD {
            side.exceed(either(direction, "request_field_too_long", "response_field_too_long"));
        }
        let line = chomp(line);
        half.state = State::Head;
        if direction == ToServer {
            let (method, version) = message::request_line(line, side);
            if let Some((_, asked)) = self.waiting.last_mut().filter(|(id, _)| *id == half.transaction) {
                *asked = match method {
                    b"HEAD" => Method::Head,
                    b"CONNECT" => Method::Connect,
                    _ => Method::Other,
                };
            }
            side.raise_if(version.is_empty() && is_method(method), "request_line_missing_protocol");
            if version.is_empty() && !is_method(method) {
                half.state = State::Ending;
            }
        } else if line.is_empty() {
            return half.state = State::Line;
        } else if matches!(leading_number(head::word(line).1, 10), Some(100 | 102 | 103)) {
            side.raise_if(
                mem::replace(&mut self.continued, true) && contains(line, " 100"),
                "100_continue_already_seen",
            );
            return half.state = State::Interim;
        } else {
            self.status = message::response_line(line, side);
        }
        side.reach(LINE);
    }

    fn head(&mut self, direction: Direction, block: &[u8], ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        if half.state == State::Interim {
            return half.state = State::Line;
        }
        let server_port = ledger.server_port;
        let side = ledger.side(half.transaction, direction);
        if block.len() == MAX_HEAD {
            side.exceed(either(direction, "request_field_too_long", "response_field_too_long"));
        }
        let mut headers = Headers::parse(block);
        message::merge(&mut headers, |request, response| side.raise(either(direction, request, response)));
        message::header_fields(direction, &headers, side);
        message::each_header(direction, &headers, side);
        if half.state == State::Head || !headers.list.is_empty() {
            side.put(RAW_HEADERS, block);
        }
        if half.state == State::Trailer {
            return half.state = State::Ending;
        }
        message::start(direction, &headers, side);
        message::check_headers(direction, &headers, server_port, side);
        if let Some(host) = headers.get("host").filter(|_| direction == ToServer) {
            message::host(host, host, side);
        }
        if let Some(settings) = headers.get("http2-settings").filter(|_| direction == ToServer) {
            self.bad_settings = !http2::are_settings(settings);
        }
        side.reach(HEAD);
        half.content = Content::new(direction, &headers, side);
        half.state = body_state(direction, &headers, side);
        side.allows_trailer = direction == ToServer && half.state == State::ChunkSize;
        if direction == ToClient {
            if half.state == State::ChunkSize && side.bytes(VERSION) != Some(b"HTTP/1.1") {
                half.literal = Some(Box::new(Literal::Kept { bytes: Vec::new(), hides_text: false }));
            }
            self.follow_status(&headers, ledger);
        }
    }

    fn follow_status(&mut self, headers: &Headers, ledger: &mut Ledger) {
        let half = &mut self.halves[ToClient.index()];
        match (self.answered, self.status) {
            (Method::Connect, 200..300) => {
                let is_contested = self.waiting.iter().any(|(_, method)| *method == Method::Connect);
                ledger.side(half.transaction, ToClient).raise_if(is_contested, "failed_protocol_change");
                ledger.handover =
                    Some(Handover::Tunnel(message::tunnel_port(ledger.side(half.transaction, ToServer))));
            }
            (_, 101) if half.state == State::UntilClose || half.state == State::Ending => {
                match headers.get("upgrade").unwrap_or_default() {
                    upgrade if starts_with(upgrade, "TLS/") => ledger.handover = Some(Handover::Tls),
                    upgrade if is(upgrade, "h2c") => {
                        ledger.bequeathed = self.bad_settings.then_some("invalid_http1_settings");
                        ledger.handover = Some(Handover::To(&http2::HTTP2));
                    }
                    upgrade if is(upgrade, "websocket") => {
                        ledger.handover = Some(Handover::To(&websocket::WEBSOCKET))
                    }
                    _ => ledger.phase = Phase::Finished,
                }
            }
            (Method::Head, _) | (_, 100..200 | 204 | 304) => {}
            _ => return,
        }
        half.state = State::Ending;
    }
}

fn body_state(direction: Direction, headers: &Headers, side: &mut Side) -> State {
    if let Some(coding) = headers.get("transfer-encoding") {
        if contains(coding, "chunked") {
            let is_response = direction == ToClient;
            side.raise_if(is_response && !is(coding, "chunked"), "response_abnormal_transfer_encoding");
            side.raise_if(
                is_response && side.bytes(VERSION) != Some(b"HTTP/1.1"),
                "response_chunked_old_proto",
            );
            return State::ChunkSize;
        }
        side.raise(either(
            direction,
            "invalid_transfer_encoding_value_in_request",
            "invalid_transfer_encoding_value_in_response",
        ));
    }
    let length = headers.get("content-length").and_then(|value| {
        let length = leading_number(&value[value.iter().position(u8::is_ascii_digit).unwrap_or(0)..], 10);
        let event = either(
            direction,
            "invalid_content_length_field_in_request",
            "invalid_content_length_field_in_response",
        );
        side.raise_if(length.is_none(), event);
        length
    });
    match (length, direction) {
        (Some(0), _) | (None, ToServer) => State::Ending,
        (Some(length), _) => State::Sized(length),
        (None, ToClient) => State::UntilClose,
    }
}
