//! A chunked response of HTTP/1.0, as browsers read it: they take its framing for part of the body.

use std::mem;

use super::RESPONSE_BODY;
use crate::app::Side;
use crate::app::file::{self, MAX_CONTENT};

pub enum Literal {
    /// While the framing is bare sizes and line ends, the chunks show all that there is.
    Kept {
        bytes: Vec<u8>,
        hides_text: bool,
    },
    Shown(Option<u16>),
}

impl Literal {
    pub fn write(&mut self, more: &[u8], is_hidden_text: bool, side: &mut Side) {
        match self {
            Self::Kept { bytes, hides_text } => {
                bytes.extend_from_slice(&more[..more.len().min(MAX_CONTENT - bytes.len())]);
                *hides_text |= is_hidden_text;
            }
            Self::Shown(body) => side.grow(body, more, MAX_CONTENT),
        }
    }

    /// Makes it a second reading of the body, if it needs one. Rules follow one growing body at a time, so
    /// the chunks must be over.
    pub fn show(&mut self, side: &mut Side) {
        if let Self::Kept { bytes, hides_text: true } = self {
            let bytes = mem::take(bytes);
            *self = Self::Shown(side.open_body(&[file::DATA, RESPONSE_BODY]));
            self.write(&bytes, true, side);
        }
    }

    pub fn held(&self) -> usize {
        if let Self::Kept { bytes, .. } = self { bytes.capacity() } else { 0 }
    }
}
