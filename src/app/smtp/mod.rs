//! SMTP. A mail with its envelope is a transaction.

mod mail;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;

use mail::Mail;

use super::head::{Gather, chomp, is, leading_number, split, trim, word};
use super::ledger::OpenFrame;
use super::*;

pub(super) static SMTP: Protocol =
    Protocol::over_tcp(&["smtp"], probe).parsed(FIELDS, |_| Box::<Smtp>::default(), describe).steering();

/// The message's own headers have been read.
const HEADED: Progress = 1;
/// A longer line raises an event.
const MAX_LINE: usize = 4096;
const LINE_EFFORT: usize = 40;
/// The most commands that wait for their replies, and the most recipients of a mail that rules see.
const MAX_LISTED: usize = 4096;

const fn header(names: &'static [&'static str]) -> Field {
    buffer(names).request().at(HEADED)
}

fields! {
    events [
        "invalid_reply" "unable_to_match_reply_with_request" "max_command_line_len_exceeded"
        "max_reply_line_len_exceeded" "invalid_pipelined_sequence" "bdat_chunk_len_exceeded"
        "no_server_welcome_message" "tls_rejected" "data_command_rejected" "failed_protocol_change"
        "mime_parse_failed" "mime_malformed_msg" "mime_invalid_base64" "mime_invalid_qp" "mime_long_line"
        "mime_long_enc_line" "mime_long_header_name" "mime_long_header_value" "mime_long_boundary"
        "mime_long_filename" "duplicate_fields" "unparsable_content" "truncated_line"
    ];
    files [true, false];
    HELO = header(&["smtp.helo"]);
    SENDER = header(&["smtp.mail_from"]);
    RECIPIENT = multi(&["smtp.rcpt_to"]).request().at(HEADED);
    FROM = header(&["email.from"]);
    TO = header(&["email.to"]);
    CC = header(&["email.cc"]);
    SUBJECT = header(&["email.subject"]);
    DATE = header(&["email.date"]);
    MESSAGE_ID = header(&["email.message_id"]);
    MAILER = header(&["email.x_mailer"]);
    RECEIVED = multi(&["email.received"]).request().at(HEADED);
    URL = multi(&["email.url"]).request();
    COMMAND_LINE = frame(&["command_line"]).request();
    DATA = frame(&["data"]).request();
    RESPONSE_LINE = frame(&["response_line"]).response();
}

fn probe(opening: &Opening) -> Guess {
    let is_banner =
        opening.uses_port(&[25, 587]) && opening.starts(ToClient, &["220 ", "220-"]) == Guess::Yes;
    opening
        .starts(ToServer, &["EHLO", "HELO", "QUIT"])
        .or(Guess::when(is_banner && opening.bytes.ends_with(b"\n")))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Commands,
    Data,
    /// A BDAT's bytes, and whether it is the last.
    Chunk(u64, bool),
}

/// What a reply is due to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Asked {
    StartTls,
    Data,
    Other,
}

#[derive(Default)]
struct Smtp {
    state: State,
    lines: [Gather; 2],
    asked: VecDeque<Asked>,
    welcomed: bool,
    helo: Vec<u8>,
    transaction: Option<u64>,
    recipients: usize,
    mail: Option<Box<Mail>>,
    frame: Option<OpenFrame>,
}

impl Parser for Smtp {
    fn feed(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> usize {
        let mut input = Reader(bytes);
        while !input.is_empty() && ledger.is_running() {
            crate::flow::effort::spend(LINE_EFFORT);
            if direction == ToServer && self.state != State::Commands {
                self.content(&mut input, ledger);
            } else if let Some(line) = self.lines[direction.index()].line(&mut input) {
                ledger.frame(direction, [COMMAND_LINE, RESPONSE_LINE][direction.index()], &line);
                if line.len() > MAX_LINE {
                    let event =
                        ["max_command_line_len_exceeded", "max_reply_line_len_exceeded"][direction.index()];
                    [event, "truncated_line"].into_iter().for_each(|event| ledger.raise(direction, event));
                }
                match direction {
                    ToServer => self.command(chomp(&line), ledger),
                    ToClient => self.reply(chomp(&line), ledger),
                }
            }
        }
        bytes.len() - input.0.len()
    }

    fn gap(&mut self, direction: Direction, len: u64, ledger: &mut Ledger) {
        self.lines[direction.index()] = Gather::default();
        self.asked.clear();
        match (direction, &mut self.state) {
            (ToServer, State::Chunk(left, _)) if *left > len => *left -= len,
            (ToServer, State::Chunk(..)) => self.end(false, ledger),
            _ => {}
        }
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        if direction == ToServer {
            self.end(false, ledger);
        }
    }

    fn held(&self) -> usize {
        let lines: usize = self.lines.iter().map(|line| line.0.capacity()).sum();
        lines
            + self.asked.capacity()
            + self.helo.capacity()
            + self.mail.as_ref().map_or(0, |mail| mail.held())
    }
}

impl Smtp {
    fn side<'a>(&mut self, ledger: &'a mut Ledger) -> &'a mut Side {
        let id = *self.transaction.get_or_insert_with(|| {
            let transaction = ledger.open_one_way(ToServer);
            if !self.helo.is_empty() {
                transaction.side_mut(ToServer).keep(HELO, &self.helo);
            }
            transaction.id
        });
        ledger.side(id, ToServer)
    }

    fn expect(&mut self, asked: Asked) {
        self.asked.extend((self.asked.len() < MAX_LISTED).then_some(asked));
    }

    fn command(&mut self, line: &[u8], ledger: &mut Ledger) {
        let (verb, argument) = word(line.trim_ascii_start());
        let address = word(trim(split(argument, b':').unwrap_or_default().1)).0;
        let mut asked = Asked::Other;
        let side = self.side(ledger);
        // STARTTLS has to be the last command of a group.
        side.raise_if(self.asked.back() == Some(&Asked::StartTls), "invalid_pipelined_sequence");
        if is(verb, "HELO") || is(verb, "EHLO") {
            side.raise_if(side.bytes(SENDER).is_some(), "duplicate_fields");
            if side.bytes(HELO).is_none() {
                self.helo = word(argument).0.into();
                side.keep(HELO, &self.helo);
            }
        } else if is(verb, "MAIL") {
            if side.bytes(SENDER).is_some() {
                side.raise("duplicate_fields");
                self.end(false, ledger);
            }
            self.side(ledger).keep(SENDER, address);
        } else if is(verb, "RCPT") {
            self.recipients += 1;
            if side.admits(self.recipients, MAX_LISTED, &[RECIPIENT]) {
                side.keep(RECIPIENT, &address[..address.len().min(MAX_LINE)]);
            }
        } else if is(verb, "DATA") {
            (self.state, asked) = (State::Data, Asked::Data);
        } else if is(verb, "BDAT") {
            let size = leading_number(argument, 10);
            side.raise_if(size.is_none(), "unparsable_content");
            self.state = State::Chunk(size.unwrap_or(0), is(trim(word(argument).1), "LAST"));
            if size.unwrap_or(0) == 0 {
                self.content(&mut Reader::default(), ledger);
            }
        } else if is(verb, "STARTTLS") {
            asked = Asked::StartTls;
        } else if is(verb, "RSET") {
            self.end(false, ledger);
        }
        self.expect(asked);
    }

    fn content(&mut self, input: &mut Reader, ledger: &mut Ledger) {
        if self.mail.is_none() {
            self.frame = ledger.open_frame(ToServer, DATA);
        }
        let (before, side) = (input.0, self.side(ledger));
        let mail = self.mail.get_or_insert_default();
        let is_over = match self.state {
            State::Chunk(left, is_last) => {
                let part = input.take_up_to(usize::try_from(left).unwrap_or(usize::MAX));
                mail.write(part, side);
                let left = left - part.len() as u64;
                side.raise_if(
                    left == 0 && part.last().is_some_and(|&last| last != b'\n'),
                    "bdat_chunk_len_exceeded",
                );
                self.state = if left == 0 { State::Commands } else { State::Chunk(left, is_last) };
                left == 0 && is_last
            }
            _ => mail.write_dotted(input, side),
        };
        ledger.extend_frame(&mut self.frame, &before[..before.len() - input.0.len()]);
        if is_over {
            if self.state == State::Data {
                self.expect(Asked::Other);
            }
            self.end(true, ledger);
        }
    }

    fn end(&mut self, whole: bool, ledger: &mut Ledger) {
        (self.state, self.recipients) = Default::default();
        ledger.close_frame(&mut self.frame);
        if let Some(id) = self.transaction.take() {
            let side = ledger.side(id, ToServer);
            self.mail.take().into_iter().for_each(|mail| mail.finish(whole, side));
            side.reach(COMPLETE);
        }
    }

    /// What was read as a message is none to the server.
    fn leave_content(&mut self, ledger: &mut Ledger) {
        if self.mail.is_some() {
            self.end(false, ledger);
        }
        self.state = State::Commands;
    }

    fn reply(&mut self, line: &[u8], ledger: &mut Ledger) {
        let code = leading_number(line, 10).filter(|code| (100..600).contains(code));
        let Some(code) = code else { return ledger.raise(ToClient, "invalid_reply") };
        if line.get(3) == Some(&b'-') {
            return;
        }
        if !mem::replace(&mut self.welcomed, true) {
            if matches!(code, 220 | 421 | 554) {
                return;
            }
            ledger.raise(ToClient, "no_server_welcome_message");
        }
        match (self.asked.pop_front(), code) {
            (Some(Asked::StartTls), 220) => {
                if self.asked.contains(&Asked::StartTls) {
                    ledger.raise(ToClient, "failed_protocol_change");
                }
                ledger.handover = Some(Handover::Tls);
            }
            (Some(Asked::StartTls), _) => ledger.raise(ToClient, "tls_rejected"),
            (Some(Asked::Data), 400..) => {
                ledger.raise(ToClient, "data_command_rejected");
                self.leave_content(ledger);
            }
            (Some(Asked::Data), _) => {}
            // The server has taken a DATA where this parser saw something else.
            (_, 354) => {
                self.leave_content(ledger);
                self.asked.clear();
                self.state = State::Data;
            }
            (None, _) if self.mail.as_ref().is_some_and(|mail| mail.may_be_over()) => self.end(true, ledger),
            (None, ..400) => ledger.raise(ToClient, "unable_to_match_reply_with_request"),
            _ => {}
        }
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.side(ToServer);
    record.texts(side, &[("helo", HELO), ("mail_from", SENDER)]);
    record.list("rcpt_to", side, RECIPIENT);
    let email = Record::of(|email| {
        email.texts(side, &[("from", FROM), ("subject", SUBJECT), ("message_id", MESSAGE_ID)]);
        for (key, field) in [("to", TO), ("cc", CC), ("attachment", file::NAME), ("url", URL)] {
            email.list(key, side, field);
        }
    });
    record.beside("email", email);
}
