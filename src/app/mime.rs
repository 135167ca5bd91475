//! Streaming MIME: nested multiparts, transfer encodings, and the files in them.

use std::mem;

use super::file::File;
use super::head::{self, Gather, Headers, MAX_HEAD};
use super::{EVENT, Reader, Side, filename};
use crate::flow::effort;

/// The deepest nesting of multiparts and attached mails; one below that is read as a single part.
const MAX_DEPTH: usize = 32;
/// The most bytes of an attached mail that are taken apart.
const MAX_ATTACHED: usize = 1 << 20;
/// How much may follow a boundary on its line.
const MAX_PADDING: usize = 256;
const LINE_EFFORT: usize = 40;
/// Longer ones are flaws: the first two by RFC 5322 and RFC 2045, the last as in Suricata.
const MAX_LINE: usize = 998;
const MAX_ENCODED_LINE: usize = 76;
const MAX_BOUNDARY: usize = 254;

/// What a protocol may want to know besides the files.
pub(super) enum Piece<'a, 'b> {
    /// A part's headers, and the name of its file.
    Head(&'a Headers<'b>, Option<&'a [u8]>),
    /// Decoded content that is no file.
    Text(&'a [u8]),
    End,
    Flaw(Flaw),
}

pub(super) enum Flaw {
    Base64,
    Quoting,
    /// A boundary follows a file's headers at once.
    NoFileData,
    /// A multipart names no boundary, or one that is too long.
    NoBoundary,
    LongBoundary,
    LongLine,
    LongEncodedLine,
    /// A limit keeps a part from being taken apart.
    Unparsed,
}

#[derive(Default)]
pub(super) enum Encoding {
    #[default]
    Plain,
    /// The bits that do not fill a byte yet, and their number.
    Base64(u32, u8),
    /// The start of an escape.
    Quoted(Vec<u8>),
}

impl Encoding {
    fn named(name: &[u8]) -> Self {
        match name {
            _ if head::starts_with(name, "base64") => Self::Base64(0, 0),
            _ if head::starts_with(name, "quoted-printable") => Self::Quoted(Vec::new()),
            _ => Self::Plain,
        }
    }

    /// Also tells whether the input was valid.
    pub fn decode<'a>(&mut self, input: &'a [u8], out: &'a mut Vec<u8>) -> (&'a [u8], bool) {
        out.clear();
        let mut valid = true;
        match self {
            Self::Plain => return (input, true),
            Self::Base64(bits, count) => {
                out.reserve(input.len());
                for &byte in input {
                    match SEXTETS[usize::from(byte)] {
                        sextet @ 0..64 => {
                            (*bits, *count) = (*bits << 6 | u32::from(sextet), *count + 6);
                            if *count >= 8 {
                                *count -= 8;
                                out.push((*bits >> *count) as u8);
                            }
                        }
                        _ if byte == b'=' => *count = 0,
                        _ => valid &= byte.is_ascii_whitespace(),
                    }
                }
            }
            Self::Quoted(escape) => {
                for &byte in input {
                    if escape.is_empty() && byte != b'=' {
                        out.push(byte);
                        continue;
                    }
                    escape.push(byte);
                    match (&escape[1..], head::hex_byte(&escape[1..])) {
                        (_, Some(decoded)) => out.push(decoded),
                        ([.., b'\n'], _) => {}
                        ([] | [_], _) => continue,
                        _ => {
                            valid = false;
                            out.extend_from_slice(escape);
                        }
                    }
                    escape.clear();
                }
            }
        }
        (out, valid)
    }
}

/// Each base64 character's value; 64 for any other byte.
const SEXTETS: [u8; 256] = {
    let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let (mut table, mut value) = ([64; 256], 0);
    while value < 64 {
        table[alphabet[value] as usize] = value as u8;
        value += 1;
    }
    table
};

#[derive(Default)]
pub(super) struct Mime {
    /// With their leading dashes, outermost first.
    boundaries: Vec<Vec<u8>>,
    /// Forms carry their parts as they are, whatever their headers say.
    is_form: bool,
    in_body: bool,
    /// The bytes are before, between or after the parts.
    outside: bool,
    head: Gather,
    /// The latest line's end, which belongs to a boundary if one follows.
    line_end: &'static [u8],
    /// The line so far, while it may be a boundary.
    candidate: Option<Vec<u8>>,
    /// The bytes of content since a line began.
    column: usize,
    encoding: Encoding,
    decoded: Vec<u8>,
    file: Option<File>,
    /// The part is a mail that is also a file, or is encoded. It is taken apart once it has ended, since
    /// rules follow one growing file at a time.
    attached: Option<Vec<u8>>,
    /// How deep this mail is nested in others.
    depth: usize,
}

/// The lines of the headers that describe a part's content.
fn content_headers(block: &[u8]) -> Vec<u8> {
    let mut is_kept = false;
    let lines = block.split_inclusive(|&byte| byte == b'\n').filter(|line| {
        is_kept = if let [b' ' | b'\t', ..] = line { is_kept } else { head::starts_with(line, "content-") };
        is_kept
    });
    lines.flatten().copied().collect()
}

fn give_up(side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
    side.limits_hit += 1;
    notice(Piece::Flaw(Flaw::Unparsed), side);
}

impl Mime {
    /// For the body of an HTTP request. `Mime::default()` reads a mail from its headers on.
    pub fn form(boundary: &[u8]) -> Self {
        let mut mime = Self { is_form: true, ..Self::default() };
        mime.boundaries.push([b"--", boundary].concat());
        mime.start_body(true);
        mime
    }

    pub fn feed(&mut self, bytes: &[u8], side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        let mut input = Reader(bytes);
        while !input.is_empty() && effort::spend(LINE_EFFORT + 4 * self.boundaries.len()) {
            if !self.in_body {
                if let Some(block) = self.head.block(&mut input) {
                    if block.len() == MAX_HEAD {
                        give_up(side, notice);
                    }
                    self.start_part(&block, side, notice);
                }
            } else if let Some(candidate) = self.candidate.take() {
                self.line_start(candidate, &mut input, side, notice);
            } else {
                self.lines(&mut input, side, notice);
            }
        }
    }

    fn start_body(&mut self, outside: bool) {
        (self.in_body, self.outside, self.line_end, self.candidate) = (true, outside, b"", Some(Vec::new()));
        self.column = 0;
    }

    /// False, and the rules are blind, if the limit on nesting is reached.
    fn may_nest(&self, side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) -> bool {
        let has_room = self.depth + self.boundaries.len() < MAX_DEPTH;
        if !has_room {
            give_up(side, notice);
            side.blind();
        }
        has_room
    }

    fn start_part(&mut self, block: &[u8], side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        let lines;
        let all = Headers::parse(block);
        // The limit on headers must not hide those that say what the part is.
        let headers = if all.flaws.too_many {
            give_up(side, notice);
            lines = content_headers(block);
            &Headers::parse(&lines)
        } else {
            &all
        };
        if headers.flaws.too_many {
            side.blind();
        }
        let content_type = headers.get("content-type").unwrap_or_default();
        let disposition = headers.get("content-disposition").unwrap_or_default();
        let mut names = filename::readings(disposition, "filename");
        if names.is_empty() && !self.is_form {
            names = filename::readings(content_type, "name");
        }
        let name = names.first().map(Vec::as_slice);
        notice(Piece::Head(&all, name), side);
        let boundary = head::parameter(content_type, "boundary");
        match boundary {
            _ if !head::starts_with(content_type, "multipart/") => {}
            // A server stores an upload whatever type the client claims for it.
            _ if self.is_form && name.is_some() => {}
            None => notice(Piece::Flaw(Flaw::NoBoundary), side),
            Some(_) if !self.may_nest(side, notice) => {}
            Some(boundary) => {
                if boundary.len() > MAX_BOUNDARY {
                    notice(Piece::Flaw(Flaw::LongBoundary), side);
                }
                self.boundaries.push([b"--", boundary].concat());
                return self.start_body(true);
            }
        }
        let encoding = headers.get("content-transfer-encoding").filter(|_| !self.is_form);
        self.encoding = Encoding::named(encoding.unwrap_or_default());
        if !self.is_form
            && ["message/rfc822", "message/global"].iter().any(|kind| head::starts_with(content_type, kind))
        {
            if name.is_none() && matches!(self.encoding, Encoding::Plain) {
                return;
            }
            self.attached = self.may_nest(side, notice).then(Vec::new);
        }
        self.file =
            name.and_then(|name| File::open(side, name, None)).map(|file| file.also_named(&names[1..], side));
        self.start_body(false);
    }

    /// Passes on everything up to a line that may be a boundary.
    fn lines(&mut self, input: &mut Reader, side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        if self.line_end == b"\r" && input.0[0] == b'\n' {
            input.take(1);
            (self.line_end, self.candidate) = (b"\r\n", Some(Vec::new()));
            return;
        }
        let bytes = input.0;
        let end = memchr::memchr_iter(b'\n', bytes).find(|at| matches!(bytes.get(at + 1), None | Some(b'-')));
        let text = input.take_up_to(end.map_or(bytes.len(), |at| at + 1));
        let ends = [&b"\r\n"[..], b"\n", b"\r"];
        let line_end = ends.into_iter().find(|end| text.ends_with(end)).unwrap_or_default();
        let earlier_end = mem::replace(&mut self.line_end, line_end);
        self.content(earlier_end, side, notice);
        self.content(&text[..text.len() - line_end.len()], side, notice);
        self.candidate = end.map(|_| Vec::new());
    }

    fn line_start(
        &mut self,
        mut line: Vec<u8>,
        input: &mut Reader,
        side: &mut Side,
        notice: &mut impl FnMut(Piece, &mut Side),
    ) {
        let longest = self.boundaries.iter().map(Vec::len).max().unwrap_or(0) + MAX_PADDING;
        let near = &input.0[..input.0.len().min(longest.saturating_sub(line.len()))];
        let (more, ended) = head::split(near, b'\n').map_or((near, false), |(more, _)| (more, true));
        let earlier = line.len();
        line.extend_from_slice(more);
        let agrees = |boundary: &Vec<u8>| boundary.starts_with(&line) || line.starts_with(boundary);
        if !ended && line.len() < longest && self.boundaries.iter().any(agrees) {
            input.take(more.len());
            self.candidate = Some(line);
        } else if ended && self.cross_boundary(line.trim_ascii_end(), side, notice) {
            input.take(more.len() + 1);
        } else {
            let held = line[..earlier].trim_suffix(b"\r");
            let line_end = mem::replace(&mut self.line_end, if held.len() < earlier { b"\r" } else { b"" });
            self.content(line_end, side, notice);
            self.content(held, side, notice);
        }
    }

    /// False if the line is no boundary.
    fn cross_boundary(
        &mut self,
        line: &[u8],
        side: &mut Side,
        notice: &mut impl FnMut(Piece, &mut Side),
    ) -> bool {
        let matches = |boundary: &Vec<u8>| matches!(line.strip_prefix(&boundary[..]), Some(b"" | b"--"));
        let Some(depth) = self.boundaries.iter().rposition(matches) else { return false };
        let last = line.len() > self.boundaries[depth].len();
        if self.file.is_some() && self.line_end.is_empty() {
            notice(Piece::Flaw(Flaw::NoFileData), side);
        }
        self.end_part(true, side, notice);
        self.boundaries.truncate(depth + usize::from(!last));
        self.start_body(true);
        self.in_body = last;
        true
    }

    fn content(&mut self, bytes: &[u8], side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        if self.outside || bytes.is_empty() {
            return;
        }
        if !self.is_form && side.wants(EVENT) {
            self.measure_lines(bytes, side, notice);
        }
        let (decoded, valid) = self.encoding.decode(bytes, &mut self.decoded);
        match &mut self.file {
            Some(file) => file.write(side, decoded),
            None if self.attached.is_some() => {}
            None => notice(Piece::Text(decoded), side),
        }
        if let Some(mail) = &mut self.attached {
            mail.extend_from_slice(Reader(decoded).take_up_to(MAX_ATTACHED - mail.len()));
        }
        if !valid {
            let is_base64 = matches!(self.encoding, Encoding::Base64(..));
            notice(Piece::Flaw(if is_base64 { Flaw::Base64 } else { Flaw::Quoting }), side);
        }
    }

    fn measure_lines(&mut self, bytes: &[u8], side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        let (mut start, mut longest) = (0, 0);
        for end in memchr::memchr2_iter(b'\r', b'\n', bytes) {
            longest = longest.max(mem::take(&mut self.column) + end - start);
            start = end + 1;
        }
        self.column += bytes.len() - start;
        longest = longest.max(self.column);
        if longest > MAX_ENCODED_LINE && !matches!(self.encoding, Encoding::Plain) {
            notice(Piece::Flaw(Flaw::LongEncodedLine), side);
        }
        if longest > MAX_LINE {
            notice(Piece::Flaw(Flaw::LongLine), side);
        }
    }

    fn end_part(&mut self, whole: bool, side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        if let Some(file) = self.file.take() {
            file.close(side, whole);
        }
        if let Some(bytes) = self.attached.take().filter(|bytes| effort::spend(bytes.len())) {
            let is_cut = bytes.len() == MAX_ATTACHED;
            if is_cut {
                give_up(side, notice);
            }
            let mut mail = Self { depth: self.depth + self.boundaries.len() + 1, ..Self::default() };
            mail.feed(&bytes, side, notice);
            mail.finish(whole && !is_cut, side, notice);
        }
        notice(Piece::End, side);
    }

    /// No more will come. A part that no boundary has ended is `whole` only if the message is.
    pub fn finish(&mut self, whole: bool, side: &mut Side, notice: &mut impl FnMut(Piece, &mut Side)) {
        if !self.in_body && !self.head.0.is_empty() {
            let block = mem::take(&mut self.head.0);
            self.start_part(&block, side, notice);
        }
        let line = self.candidate.take().unwrap_or_default();
        if !self.cross_boundary(line.trim_ascii_end(), side, notice) {
            if !line.is_empty() {
                self.content(self.line_end, side, notice);
                self.content(&line, side, notice);
            }
            self.end_part(whole, side, notice);
        }
    }

    pub fn held(&self) -> usize {
        let boundaries: usize = self.boundaries.iter().map(Vec::len).sum();
        let attached = self.attached.as_ref().map_or(0, Vec::capacity);
        self.head.0.capacity() + self.decoded.capacity() + boundaries * 2 + attached
    }
}
