//! One message: its headers, links and attachments.

use super::*;
use crate::app::head::{Headers, starts_with};
use crate::app::mime::{Flaw, Mime, Piece};

const HEADERS: [(&str, FieldId); 7] = [
    ("from", FROM),
    ("to", TO),
    ("cc", CC),
    ("subject", SUBJECT),
    ("date", DATE),
    ("message-id", MESSAGE_ID),
    ("x-mailer", MAILER),
];
const MAX_URLS: usize = 1024;
/// A longer link is cut.
const MAX_URL: usize = 4096;

/// How much of the line that ends a message has just been seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Ending {
    #[default]
    LineStart,
    Dot,
    DotReturn,
    /// All of it, but with a bare line feed. Only the server can say whether that ends the message.
    Doubtful,
    Nothing,
}

#[derive(Default)]
pub struct Mail {
    mime: Mime,
    text: Text,
    ending: Ending,
    /// The last byte that was written is a carriage return.
    after_return: bool,
    /// The latest line ended without one.
    is_bare: bool,
}

#[derive(Default)]
struct Text {
    has_headers: bool,
    /// The run of bytes that may end in a link.
    word: Vec<u8>,
    urls: usize,
}

impl Mail {
    pub fn write(&mut self, bytes: &[u8], side: &mut Side) {
        self.mime.feed(bytes, side, &mut |piece, side| self.text.notice(piece, side));
    }

    /// Undoes the doubling of leading dots. True once it has taken the line that ends the message.
    pub fn write_dotted(&mut self, input: &mut Reader, side: &mut Side) -> bool {
        while let Some(&byte) = input.0.first() {
            self.ending = match (self.ending, byte) {
                (Ending::DotReturn, b'\n') if !self.is_bare => return input.u8().is_some(),
                (Ending::Dot | Ending::DotReturn, b'\n') => {
                    self.is_bare = self.ending == Ending::Dot;
                    Ending::Doubtful
                }
                (Ending::Doubtful, _) => {
                    self.write(if self.is_bare { b"\n" } else { b"\r\n" }, side);
                    self.ending = Ending::LineStart;
                    continue;
                }
                (Ending::LineStart, b'.') => Ending::Dot,
                (Ending::Dot, b'\r') => Ending::DotReturn,
                (ending, _) => {
                    let text = input
                        .take_up_to(memchr::memmem::find(input.0, b"\n.").map_or(usize::MAX, |at| at + 1));
                    self.write(if ending == Ending::DotReturn { b"\r" } else { b"" }, side);
                    self.write(text, side);
                    self.is_bare = !(text.ends_with(b"\r\n") || self.after_return && text == b"\n");
                    self.after_return = text.ends_with(b"\r");
                    self.ending = if text.ends_with(b"\n") { Ending::LineStart } else { Ending::Nothing };
                    continue;
                }
            };
            input.u8();
        }
        false
    }

    pub fn may_be_over(&self) -> bool {
        self.ending == Ending::Doubtful
    }

    pub fn finish(mut self, whole: bool, side: &mut Side) {
        self.mime.finish(whole, side, &mut |piece, side| self.text.notice(piece, side));
    }

    pub fn held(&self) -> usize {
        self.mime.held() + self.text.word.capacity()
    }
}

impl Text {
    fn notice(&mut self, piece: Piece, side: &mut Side) {
        match piece {
            Piece::Head(headers, name) => {
                side.raise_if(name.is_some_and(|name| name.len() > MAX_LINE), "mime_long_filename");
                side.raise_if(
                    headers.list.iter().any(|header| header.name.len() > 75),
                    "mime_long_header_name",
                );
                side.raise_if(
                    headers.list.iter().any(|header| header.value.len() > 2000),
                    "mime_long_header_value",
                );
                if !mem::replace(&mut self.has_headers, true) {
                    read_headers(headers, side);
                }
            }
            Piece::Text(text) if side.wants(URL) => text.iter().for_each(|&byte| self.letter(byte, side)),
            Piece::Text(_) => {}
            Piece::End => self.letter(b' ', side),
            Piece::Flaw(Flaw::Base64) => side.raise("mime_invalid_base64"),
            Piece::Flaw(Flaw::Quoting) => side.raise("mime_invalid_qp"),
            Piece::Flaw(Flaw::NoBoundary) => side.raise("mime_malformed_msg"),
            Piece::Flaw(Flaw::LongBoundary) => side.raise("mime_long_boundary"),
            Piece::Flaw(Flaw::LongLine) => side.raise("mime_long_line"),
            Piece::Flaw(Flaw::LongEncodedLine) => side.raise("mime_long_enc_line"),
            Piece::Flaw(Flaw::Unparsed) => side.raise("mime_parse_failed"),
            Piece::Flaw(Flaw::NoFileData) => {}
        }
    }

    fn letter(&mut self, byte: u8, side: &mut Side) {
        let is_link = starts_with(&self.word, "http://") || starts_with(&self.word, "https://");
        if byte.is_ascii_whitespace() || b"\"'<>]".contains(&byte) {
            let url =
                self.word.splitn(3, |&byte| byte == b'/').nth(2).filter(|url| is_link && !url.is_empty());
            self.urls += usize::from(url.is_some());
            if let Some(url) = url
                && side.admits(self.urls, MAX_URLS, &[URL])
            {
                side.put(URL, url);
            }
            self.word.clear();
        } else if !is_link && byte | 0x20 == b'h' {
            self.word.splice(.., *b"h");
        } else if self.word.len() < MAX_URL {
            self.word.push(byte.to_ascii_lowercase());
        }
    }
}

fn read_headers(headers: &Headers, side: &mut Side) {
    for (name, field) in HEADERS {
        headers.get(name).into_iter().for_each(|value| side.keep(field, value));
    }
    headers.all("received").for_each(|value| side.put(RECEIVED, value));
    side.reach(HEADED);
}
