//! A view of a TCP segment.

use super::{be16, be32};

pub const MIN_LEN: usize = 20;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const URG: u8 = 0x20;

pub mod option {
    pub const MSS: u8 = 2;
    pub const WINDOW_SCALE: u8 = 3;
    pub const TIMESTAMP: u8 = 8;
}

/// The length of the header, if it fits the segment.
#[inline(always)]
pub(super) fn header_len(segment: &[u8]) -> Option<usize> {
    let len = usize::from(segment.get(12)? >> 4) * 4;
    (MIN_LEN..=segment.len()).contains(&len).then_some(len)
}

#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    fixed: &'a [u8; MIN_LEN],
    rest: &'a [u8],
}

impl<'a> Segment<'a> {
    #[inline(always)]
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        let (fixed, rest) = bytes.split_first_chunk().expect("decoding checked the header");
        Self { fixed, rest }
    }

    #[inline]
    pub fn seq(&self) -> u32 {
        be32(self.fixed, 4)
    }

    #[inline]
    pub fn ack(&self) -> u32 {
        be32(self.fixed, 8)
    }

    #[inline]
    pub fn flags(&self) -> u8 {
        self.fixed[13]
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.flags() & flags != 0
    }

    #[inline]
    pub fn window(&self) -> u16 {
        be16(self.fixed, 14)
    }

    #[inline(always)]
    fn options_len(&self) -> usize {
        usize::from(self.fixed[12] >> 4) * 4 - MIN_LEN
    }

    #[inline(always)]
    pub fn payload(&self) -> &'a [u8] {
        &self.rest[self.options_len()..]
    }

    /// The sequence number after this segment; SYN and FIN take one each.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        let len = self.payload().len() as u32 + u32::from(self.has(SYN)) + u32::from(self.has(FIN));
        self.seq().wrapping_add(len)
    }

    /// The value of the first option of this kind.
    pub fn option(&self, wanted: u8) -> Option<&'a [u8]> {
        self.placed_option(wanted).map(|(_, value)| value)
    }

    /// The same, after its distance from the start of the segment.
    pub(super) fn placed_option(&self, wanted: u8) -> Option<(usize, &'a [u8])> {
        let mut options = &self.rest[..self.options_len()];
        loop {
            options = match *options {
                [] | [0, ..] | [_] => return None,
                [1, ref rest @ ..] => rest,
                [kind, len, ..] => {
                    let value = options.get(2..usize::from(len))?;
                    if kind == wanted {
                        return Some((MIN_LEN + self.options_len() - options.len() + 2, value));
                    }
                    &options[usize::from(len)..]
                }
            };
        }
    }
}

/// Whether sequence number `a` comes before `b`, allowing for wrap-around.
#[inline]
pub fn before(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}
