//! The steps that a rule takes through one buffer.

use std::sync::Arc;

use super::{Comparison, Needle, Number};
use crate::detect::regex::Regex;
use crate::detect::shared::Dataset;

/// How many values `byte_extract` and `byte_math` may name in one rule.
pub const MAX_EXTRACTED: usize = 32;
/// How long a number in text may be.
pub const MAX_DIGITS: i32 = 23;
/// How many checks one rule may have.
pub const MAX_CHECKS: usize = 255;

#[derive(Clone, Debug)]
pub enum Check {
    Content(Content),
    Pcre(Box<Pcre>),
    ByteTest(Box<ByteTest>),
    ByteJump(Box<ByteJump>),
    /// `byte_extract` and `byte_math`.
    Extract(Box<Extract>),
    IsDataAt {
        at: Operand,
        relative: bool,
        negated: bool,
    },
    Size(Number),
    Base64(Box<Base64>),
    Entropy(Box<Entropy>),
    Dataset(Arc<Dataset>, DatasetUse),

    Asn1(Box<Asn1>),
}

impl Check {
    /// Whether it can add to a dataset, even if its rule then fails.
    pub fn may_store(&self) -> bool {
        match self {
            Self::Base64(base64) => base64.checks.iter().any(Self::may_store),
            check => matches!(check, Self::Dataset(..)),
        }
    }

    /// Whether it starts from where the previous check ended.
    pub fn is_relative(&self) -> bool {
        match self {
            Self::Content(content) => content.relative,
            Self::Pcre(pcre) => pcre.relative,
            Self::ByteTest(test) => test.read.relative,
            Self::ByteJump(jump) => jump.read.relative,
            Self::Extract(extract) => extract.read.relative,
            Self::IsDataAt { relative, .. } => *relative,
            Self::Base64(base64) => base64.relative,
            Self::Asn1(asn1) => asn1.relative,

            Self::Size(_) | Self::Entropy(_) | Self::Dataset(..) => false,
        }
    }

    /// Whether its answer depends on where the data starts.
    pub fn is_positional(&self) -> bool {
        !self.is_relative()
            && match self {
                Self::Content(content) => content.span.is_some() && !content.negated,
                Self::Pcre(pcre) => pcre.regex.is_anchored() && !pcre.negated,
                Self::ByteJump(jump) => jump.read.bytes != Operand::Fixed(0) || jump.from != JumpFrom::End,
                Self::IsDataAt { .. } | Self::Entropy(_) => false,
                _ => true,
            }
    }

    /// Whether a window that slides along a stream can pass it without gaining any awaited content.
    pub fn is_unsteady(&self) -> bool {
        match self {
            Self::Content(content) => content.negated || content.ends_buffer,
            Self::Pcre(_) | Self::IsDataAt { .. } | Self::ByteJump(_) | Self::Entropy(_) => {
                !self.is_relative()
            }
            _ => false,
        }
    }
}

/// A number in the rule, or one that an earlier check took from the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Fixed(i32),
    Extracted(u8),
}

impl Operand {
    pub fn fixed(self) -> Option<i32> {
        match self {
            Self::Fixed(value) => Some(value),
            Self::Extracted(_) => None,
        }
    }
}

/// Like an [`Operand`], for a value rather than a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    Fixed(u64),
    Extracted(u8),
}

#[derive(Clone, Debug)]
pub struct Content {
    pub needle: Needle,
    pub negated: bool,
    pub relative: bool,
    /// `offset`, or `distance` if relative.
    pub skip: Option<Operand>,
    /// `depth`, or `within` if relative. It counts from the end of `skip`.
    pub span: Option<Operand>,
    pub ends_buffer: bool,
    pub fast_pattern: bool,
    /// What `replace` writes over the match.
    pub replacement: Option<Arc<[u8]>>,
}

#[derive(Clone, Debug)]
pub struct Pcre {
    pub regex: Arc<Regex>,
    pub relative: bool,
    pub negated: bool,
    /// It has a `$` or another way to test what does not follow.
    pub sees_end: bool,
    /// That test may read any distance ahead.
    pub looks_far: bool,
    /// Group numbers, and the variables that keep what they matched.
    pub captures: Vec<(u32, super::TextVariable)>,
}

/// Where and how a number is read.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub bytes: Operand,
    pub offset: Operand,
    pub relative: bool,
    pub encoding: Encoding,
    /// All ones where the rule has none.
    pub mask: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    BigEndian,
    LittleEndian,
    /// Digits in this base; zero takes the base from their prefix, as C does.
    Text(u32),
}

#[derive(Clone, Debug)]
pub struct ByteTest {
    pub read: Read,
    /// `None` is `&`.
    pub comparison: Option<Comparison>,
    pub negated: bool,
    pub value: Quantity,
}

#[derive(Clone, Debug)]
pub struct ByteJump {
    pub read: Read,
    pub multiplier: u64,
    pub align: u64,
    pub from: JumpFrom,
    pub post_offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JumpFrom {
    Number,
    Beginning,
    End,
}

#[derive(Clone, Debug)]
pub struct Extract {
    pub read: Read,
    pub operator: Operator,
    pub operand: Quantity,
    pub align: u64,
    pub slot: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    ShiftLeft,
    ShiftRight,
}

/// `base64_decode`, with the checks that follow `base64_data`.
#[derive(Clone, Debug, Default)]
pub struct Base64 {
    /// Zero means all.
    pub bytes: usize,
    pub offset: usize,
    pub relative: bool,
    pub checks: Vec<Check>,
}

/// Holds if the ASN.1 element at `offset` has any of the listed faults.
#[derive(Clone, Debug, Default)]
pub struct Asn1 {
    pub offset: i32,
    pub relative: bool,
    pub bitstring_overflow: bool,
    pub double_overflow: bool,
    pub oversize_length: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Entropy {
    /// Zero means all.
    pub bytes: usize,
    pub offset: usize,
    /// All of them must hold, or if `negated` not all.
    pub bounds: Vec<(Comparison, f64)>,
    pub negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatasetUse {
    IsSet,
    IsNotSet,
    /// Holds if the value was new.
    Set,
    /// Holds if the value was there.
    Unset,
    Reputation(Number),
}
