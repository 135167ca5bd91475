//! Undoes a body's `Content-Encoding`.

use brotli_decompressor::{Allocator, BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use flate2::{Decompress, FlushDecompress, Status};

use crate::app::Side;
use crate::app::file::MAX_CONTENT;
use crate::app::head::{is, trim};
use crate::flow::effort;

const MAX_LAYERS: usize = 2;
/// The most bytes that one layer of one body is expanded to.
const MAX_EXPANDED: usize = 16 << 20;
/// What a decoder holds besides a brotli window.
const DECODER_COST: usize = 48 << 10;
/// The effort of setting one up.
const DECODER_EFFORT: usize = 3000;

type Brotli = BrotliState<PaidAlloc, StandardAlloc, StandardAlloc>;

/// A few bytes can have brotli clear and fill a window of 16 MiB, so that is paid for first.
struct PaidAlloc;

impl Allocator<u8> for PaidAlloc {
    type AllocatedMemory = <StandardAlloc as Allocator<u8>>::AllocatedMemory;

    fn alloc_cell(&mut self, len: usize) -> Self::AllocatedMemory {
        let is_paid = effort::require(len / 4) && effort::spend(len / 4);
        StandardAlloc::default().alloc_cell(if is_paid { len } else { 0 })
    }

    fn free_cell(&mut self, _: Self::AllocatedMemory) {}
}

enum Method {
    /// Servers mislabel these, so the first byte decides. `raw` is the guess if it says nothing.
    Undecided {
        raw: bool,
    },
    Inflate(Decompress),
    NextMember,
    Brotli(Box<Brotli>),
    Plain,
    Ended,
}

struct Layer {
    method: Method,
    is_gzip: bool,
    expanded: usize,
    has_ended: bool,
    /// It is corrupt, or something follows its first stream.
    is_odd: bool,
}

/// Why decoding has stopped early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Corrupt,
    Bomb,
}

/// Outermost layer first.
#[derive(Default)]
pub struct Decoder(Vec<Layer>);

impl Decoder {
    pub fn new(header: &[u8], side: &mut Side) -> Self {
        let mut layers = Vec::new();
        for name in header.rsplit(|&byte| byte == b',').map(trim) {
            let method = if is(name, "gzip") || is(name, "x-gzip") {
                Method::Undecided { raw: false }
            } else if is(name, "deflate") || is(name, "x-deflate") {
                Method::Undecided { raw: true }
            } else if is(name, "br") {
                let alloc = StandardAlloc::default;
                Method::Brotli(Box::new(Brotli::new_strict(PaidAlloc, alloc(), alloc())))
            } else {
                side.raise_if(
                    !["", "identity", "none", "inflate"].iter().any(|plain| is(name, plain)),
                    "abnormal_ce_header",
                );
                continue;
            };
            if layers.len() == MAX_LAYERS {
                side.exceed("too_many_encoding_layers");
                side.blind();
                break;
            }
            effort::spend(DECODER_EFFORT);
            layers.push(Layer {
                is_gzip: matches!(method, Method::Undecided { raw: false }),
                method,
                expanded: 0,
                has_ended: false,
                is_odd: false,
            });
        }
        Self(layers)
    }

    pub fn is_plain(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the input was one sound stream, as far as the rules read it.
    pub fn was_sound(&self) -> bool {
        self.0.first().is_some_and(|outer| !outer.is_odd && (outer.has_ended || outer.expanded > MAX_CONTENT))
    }

    /// Gives the decoded bytes to `sink` for as long as that returns true.
    pub fn decode(&mut self, bytes: &[u8], sink: &mut dyn FnMut(&[u8]) -> bool) -> Option<Fault> {
        let mut fault = None;
        decode(&mut self.0, bytes, sink, &mut fault);
        fault
    }

    pub fn held(&self) -> usize {
        let cost = |layer: &Layer| match &layer.method {
            Method::Inflate(_) => DECODER_COST,
            Method::Brotli(state) => DECODER_COST + state.ringbuffer_size.unsigned_abs() as usize,
            _ => 0,
        };
        self.0.iter().map(cost).sum()
    }
}

fn decode(
    layers: &mut [Layer],
    bytes: &[u8],
    sink: &mut dyn FnMut(&[u8]) -> bool,
    fault: &mut Option<Fault>,
) -> bool {
    let Some((layer, inner)) = layers.split_first_mut() else { return sink(bytes) };
    let (mut input, mut out) = (bytes, [0; 8192]);
    loop {
        layer.is_odd |= layer.has_ended && !input.is_empty();
        let Some((used, made, outcome)) = layer.method.step(input, &mut out) else {
            return matches!(layer.method, Method::Plain) && decode(inner, input, sink, fault);
        };
        input = &input[used..];
        layer.expanded += made;
        layer.has_ended |= outcome == Outcome::Done;
        layer.is_odd |= outcome == Outcome::Failed || layer.has_ended && !input.is_empty();
        if outcome == Outcome::Failed {
            *fault = Some(Fault::Corrupt);
            // What never was compressed is read as it is.
            if layer.expanded == 0 {
                layer.method = Method::Plain;
                return decode(inner, bytes, sink, fault);
            }
        }
        let wanted =
            effort::spend(made / 2 + used * 3) && (made == 0 || decode(inner, &out[..made], sink, fault));
        if layer.expanded > MAX_EXPANDED {
            *fault = Some(Fault::Bomb);
        }
        // A gzip body may have several members.
        if wanted && outcome == Outcome::Done && layer.is_gzip && layer.expanded <= MAX_EXPANDED {
            layer.method = Method::NextMember;
            continue;
        }
        if !wanted || outcome != Outcome::More || layer.expanded > MAX_EXPANDED {
            layer.method = Method::Ended;
            return false;
        }
        if made < out.len() && (input.is_empty() || used == 0) {
            return true;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    More,
    Done,
    Failed,
}

impl Method {
    /// Bytes used and bytes made. `None` if there is nothing to decode with.
    fn step(&mut self, input: &[u8], out: &mut [u8]) -> Option<(usize, usize, Outcome)> {
        match self {
            Self::Plain | Self::Ended => None,
            Self::NextMember if input.is_empty() => Some((0, 0, Outcome::More)),
            Self::NextMember => {
                let follows = input[0] == 0x1f && effort::spend(DECODER_EFFORT);
                *self = if follows { Self::Undecided { raw: false } } else { Self::Ended };
                self.step(input, out)
            }
            Self::Undecided { raw } => {
                *self = Self::Inflate(match input.first()? {
                    0x1f => Decompress::new_gzip(15),
                    first if *first == 0x78 || *raw && first & 0x8f == 8 => Decompress::new(true),
                    _ if *raw => Decompress::new(false),
                    _ => return Some((0, 0, Outcome::Failed)),
                });
                self.step(input, out)
            }
            Self::Inflate(state) => {
                let before = (state.total_in(), state.total_out());
                let outcome = match state.decompress(input, out, FlushDecompress::None) {
                    Ok(Status::StreamEnd) => Outcome::Done,
                    Ok(_) => Outcome::More,
                    Err(_) => Outcome::Failed,
                };
                Some((
                    (state.total_in() - before.0) as usize,
                    (state.total_out() - before.1) as usize,
                    outcome,
                ))
            }
            Self::Brotli(state) => {
                let (mut left, mut used, mut room, mut made) = (input.len(), 0, out.len(), 0);
                let result = BrotliDecompressStream(
                    &mut left, &mut used, input, &mut room, &mut made, out, &mut 0, state,
                );
                let outcome = match result {
                    BrotliResult::ResultSuccess => Outcome::Done,
                    BrotliResult::ResultFailure if effort::is_exhausted() => return None,
                    BrotliResult::ResultFailure => Outcome::Failed,
                    BrotliResult::NeedsMoreInput | BrotliResult::NeedsMoreOutput => Outcome::More,
                };
                Some((used, made, outcome))
            }
        }
    }
}
