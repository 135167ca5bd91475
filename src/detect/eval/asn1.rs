//! Looks for the ASN.1 encodings that have overflowed decoders.

use crate::detect::rule::Asn1;

const BIT_STRING: u8 = 3;
const REAL: u8 = 9;
const CONSTRUCTED: u8 = 0x20;
/// Elements past this many are not looked at, as in Suricata.
const MAX_ELEMENTS: usize = 30;

pub fn is_faulty(test: &Asn1, data: &[u8], cursor: usize) -> bool {
    let start = if test.relative { cursor } else { 0 }.checked_add_signed(test.offset as isize);
    let mut rest = start.and_then(|start| data.get(start..)).unwrap_or_default();
    for _ in 0..MAX_ELEMENTS {
        let Some((tag, len, after)) = element(rest) else { break };
        let Some(contents) = usize::try_from(len).ok().and_then(|len| after.get(..len)) else { break };
        let first = contents.first().copied().unwrap_or(0);
        if test.oversize_length.is_some_and(|most| len > most)
            || test.bitstring_overflow && tag == BIT_STRING && len > 0 && u64::from(first) > (len - 1) * 8
            || test.double_overflow && tag == REAL && first & 0xc0 == 0 && len > 256
        {
            return true;
        }
        rest = if tag & CONSTRUCTED == 0 { &after[contents.len()..] } else { after };
    }
    false
}

/// The tag's first byte, the stated length, and what follows them.
fn element(bytes: &[u8]) -> Option<(u8, u64, &[u8])> {
    let (&tag, mut rest) = bytes.split_first()?;
    if tag & 0x1f == 0x1f {
        rest = &rest[rest.iter().position(|byte| byte & 0x80 == 0)? + 1..];
    }
    let (&len, rest) = rest.split_first()?;
    if len < 0x80 {
        return Some((tag, len.into(), rest));
    }
    let (digits, rest) = rest.split_at_checked(usize::from(len & 0x7f))?;
    let len = digits.iter().try_fold(0u64, |len, &digit| Some(len.checked_mul(256)? | u64::from(digit)))?;
    Some((tag, len, rest))
}
