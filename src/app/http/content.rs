//! A message's body, once its transfer framing is gone: decoded, and split into files.

use super::coding::{Decoder, Fault};
use super::uri::Target;
use super::{METHOD, RAW_URI, REQUEST_BODY, RESPONSE_BODY};
use crate::app::file::{self, File, MAX_CONTENT};
use crate::app::filename;
use crate::app::head::{Headers, parameter, starts_with};
use crate::app::mime::{Flaw, Mime, Piece};
use crate::app::{Direction, Side, ToClient, ToServer, Transaction};

/// A longer file name is cut.
const MAX_NAME: usize = 4096;
/// So many printable bytes in a row come by chance about once in 10 MB of compressed data.
const MIN_TEXT: usize = 16;

#[derive(Default)]
enum Sink {
    /// No byte has come. The file will have these names, or else that of the request's path.
    #[default]
    Unnamed,
    Named(Vec<Vec<u8>>),
    File(File),
    Form(Box<Mime>, Option<u16>),
    /// The request's body without a file.
    Body(Option<u16>),
    Closed,
}

/// An encoded request as it was sent, which is how most servers read it.
struct Verbatim {
    bytes: Vec<u8>,
    form: Option<Mime>,
}

impl Verbatim {
    /// Whether it is more than compressed data, in which rules would only match by accident.
    fn is_worth_reading(&self, decoder: &Decoder) -> bool {
        // These two headers have no room for a name or a comment.
        let is_bare = matches!(self.bytes[..], [0x1f, 0x8b, 8, 0, ..] | [0x78, ..]);
        let mut texts = self.bytes.split(|byte| !matches!(byte, b' '..=b'~'));
        !self.bytes.is_empty()
            && (!is_bare || !decoder.was_sound() || texts.any(|text| text.len() >= MIN_TEXT))
    }
}

#[derive(Default)]
pub struct Content {
    decoder: Decoder,
    verbatim: Option<Box<Verbatim>>,
    sink: Sink,
    started: bool,
}

impl Content {
    pub fn new(direction: Direction, headers: &Headers, side: &mut Side) -> Self {
        let decoder = headers.get("content-encoding").map_or_default(|header| Decoder::new(header, side));
        let mut verbatim = None;
        let sink = if direction == ToClient {
            let names =
                headers.get("content-disposition").map(|header| filename::readings(header, "filename"));
            names.filter(|names| !names.is_empty()).map(Sink::Named)
        } else {
            let form = headers.get("content-type").filter(|header| starts_with(header, "multipart/"));
            let boundary = form.and_then(|header| parameter(header, "boundary"));
            side.raise_if(form.is_some() && boundary.is_none(), "multipart_generic_error");
            if !decoder.is_plain() {
                verbatim = Some(Box::new(Verbatim { bytes: Vec::new(), form: boundary.map(Mime::form) }));
            }
            boundary.map(|boundary| Sink::Form(Box::new(Mime::form(boundary)), None))
        };
        Self { decoder, verbatim, sink: sink.unwrap_or_default(), started: false }
    }

    pub fn write(&mut self, direction: Direction, bytes: &[u8], transaction: &mut Transaction) {
        if bytes.is_empty() {
            return;
        }
        self.open(direction, transaction);
        let side = transaction.side_mut(direction);
        side.length += bytes.len() as u64;
        if matches!(self.sink, Sink::Closed) {
            return;
        }
        if self.decoder.is_plain() {
            self.sink.write(bytes, side);
            return;
        }
        if let Some(Verbatim { bytes: kept, .. }) = self.verbatim.as_deref_mut() {
            kept.extend_from_slice(&bytes[..bytes.len().min(MAX_CONTENT - kept.len())]);
        }
        match self.decoder.decode(bytes, &mut |decoded| self.sink.write(decoded, side)) {
            Some(Fault::Corrupt) => side.raise("gzip_decompression_failed"),
            Some(Fault::Bomb) => side.exceed("compression_bomb"),
            None => {}
        }
    }

    /// Opens its file, unless that has been done.
    #[inline]
    pub fn open(&mut self, direction: Direction, transaction: &mut Transaction) {
        if !std::mem::replace(&mut self.started, true) {
            self.start(direction, transaction);
        }
    }

    fn start(&mut self, direction: Direction, transaction: &mut Transaction) {
        let body = [REQUEST_BODY, RESPONSE_BODY][direction.index()];
        let side = transaction.side(direction);
        if !side.wants(body) && !side.wants_any(&file::ALL) && !side.wants(crate::app::EVENT) {
            self.sink = Sink::Closed;
            return;
        }
        let request = transaction.side(ToServer);
        let is_file = direction == ToClient || matches!(request.bytes(METHOD), Some(b"POST" | b"PUT"));
        let (mut name, mut others) = (Vec::new(), Vec::new());
        match &mut self.sink {
            Sink::Form(_, handle) => return *handle = transaction.side_mut(direction).open_body(&[body]),
            Sink::Named(given) => (name, others) = (given.remove(0), std::mem::take(given)),
            _ => Target::parse(request.bytes(RAW_URI).unwrap_or_default(), false).write_path(&mut name),
        }
        let side = transaction.side_mut(direction);
        if name.len() > MAX_NAME {
            side.exceed("file_name_too_long");
            name.truncate(MAX_NAME);
        }
        self.sink = match is_file.then(|| File::open(side, &name, Some(body))).flatten() {
            Some(file) => Sink::File(file.also_named(&others, side)),
            None => Sink::Body(side.open_body(&[body])),
        };
    }

    /// Bytes of the body were lost.
    pub fn skip(&mut self, len: u64) {
        if let Sink::File(file) = &mut self.sink {
            file.skip(len);
        }
    }

    pub fn finish(self, whole: bool, side: &mut Side) {
        match self.sink {
            Sink::File(file) => file.close(side, whole),
            Sink::Form(mut form, _) => form.finish(false, side, &mut check_part),
            _ => {}
        }
        if let Some(Verbatim { bytes, form }) =
            self.verbatim.map(|kept| *kept).filter(|kept| kept.is_worth_reading(&self.decoder))
        {
            side.put(REQUEST_BODY, &bytes);
            if let Some(mut form) = form {
                form.feed(&bytes, side, &mut check_part);
                form.finish(false, side, &mut check_part);
            }
        }
    }

    pub fn held(&self) -> usize {
        let verbatim = self.verbatim.as_ref().map_or(0, |verbatim| verbatim.bytes.capacity());
        self.decoder.held() + verbatim + if let Sink::Form(form, _) = &self.sink { form.held() } else { 0 }
    }
}

impl Sink {
    /// False once no rule reads further bytes.
    fn write(&mut self, bytes: &[u8], side: &mut Side) -> bool {
        match self {
            Self::File(file) => {
                file.write(side, bytes);
                !file.is_sated()
            }
            Self::Form(form, body) => {
                side.grow(body, bytes, MAX_CONTENT);
                form.feed(bytes, side, &mut check_part);
                true
            }
            Self::Body(body) => {
                side.grow(body, bytes, MAX_CONTENT);
                body.is_some()
            }
            Self::Unnamed | Self::Named(_) | Self::Closed => false,
        }
    }
}

fn check_part(piece: Piece, side: &mut Side) {
    match piece {
        Piece::Head(headers, _) => {
            side.raise_if(headers.flaws.missing_colon || headers.flaws.bad_name, "multipart_invalid_header");
        }
        Piece::Flaw(Flaw::NoFileData) => side.raise("multipart_no_filedata"),
        _ => {}
    }
}
