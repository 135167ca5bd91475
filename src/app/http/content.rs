//! A message's body, once its transfer framing is gone: decoded, and split into files.

use super::coding::{Decoder, Fault};
use super::uri::Target;
use super::{METHOD, RAW_URI, REQUEST_BODY, RESPONSE_BODY};
use crate::app::file::{self, File, MAX_CONTENT};
use crate::app::head::{Headers, parameter, starts_with};
use crate::app::mime::{Flaw, Mime, Piece};
use crate::app::{Direction, Side, ToClient, ToServer, Transaction};

/// A longer file name is cut.
const MAX_NAME: usize = 4096;

#[derive(Default)]
enum Sink {
    /// No byte has come. The file will have this name, or else that of the request's path.
    #[default]
    Unnamed,
    Named(Vec<u8>),
    File(File),
    Form(Box<Mime>, Option<u16>),
    /// The request's body without a file.
    Body(Option<u16>),
    Closed,
}

#[derive(Default)]
pub struct Content {
    decoder: Decoder,
    sink: Sink,
    started: bool,
}

impl Content {
    pub fn new(direction: Direction, headers: &Headers, side: &mut Side) -> Self {
        let decoder =
            headers.get("content-encoding").map(|header| Decoder::new(header, side)).unwrap_or_default();
        let sink = if direction == ToClient {
            let name = headers.get("content-disposition").and_then(|header| parameter(header, "filename"));
            name.map(|name| Sink::Named(name.to_vec()))
        } else {
            let form = headers.get("content-type").filter(|header| starts_with(header, "multipart/"));
            let boundary = form.and_then(|header| parameter(header, "boundary"));
            side.raise_if(form.is_some() && boundary.is_none(), "multipart_generic_error");
            boundary.map(|boundary| Sink::Form(Box::new(Mime::form(boundary)), None))
        };
        Self { decoder, sink: sink.unwrap_or_default(), started: false }
    }

    pub fn write(&mut self, direction: Direction, bytes: &[u8], transaction: &mut Transaction) {
        if bytes.is_empty() {
            return;
        }
        if !std::mem::replace(&mut self.started, true) {
            self.start(direction, transaction);
        }
        let side = transaction.side_mut(direction);
        side.length += bytes.len() as u64;
        if matches!(self.sink, Sink::Closed) {
            return;
        }
        if self.decoder.is_plain() {
            self.sink.write(bytes, side);
            return;
        }
        match self.decoder.decode(bytes, &mut |decoded| self.sink.write(decoded, side)) {
            Some(Fault::Corrupt) => side.raise("gzip_decompression_failed"),
            Some(Fault::Bomb) => side.exceed("compression_bomb"),
            None => {}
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
        let mut name = Vec::new();
        match &mut self.sink {
            Sink::Form(_, handle) => return *handle = transaction.side_mut(direction).open_body(&[body]),
            Sink::Named(given) => name = std::mem::take(given),
            _ => Target::parse(request.bytes(RAW_URI).unwrap_or_default(), false).write_path(&mut name),
        }
        let side = transaction.side_mut(direction);
        if name.len() > MAX_NAME {
            side.exceed("file_name_too_long");
            name.truncate(MAX_NAME);
        }
        self.sink = match is_file.then(|| File::open(side, &name, Some(body))).flatten() {
            Some(file) => Sink::File(file),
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
    }

    pub fn held(&self) -> usize {
        self.decoder.held() + if let Sink::Form(form, _) = &self.sink { form.held() } else { 0 }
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
