//! The checks that have only one way to pass.

use super::checks::{Awaited, Resume, Walk};
use crate::detect::rule::{
    Base64, Base64Mode, ByteJump, ByteTest, Check, Content, DatasetUse, Encoding, Entropy, Extract, JumpFrom,
    MAX_DIGITS, Operand, Operator, Pcre, Quantity, Read, decode_base64, is_space, part,
};
use crate::detect::shared::{Dataset, Overrun};

/// The most bytes that `base64_decode` reads.
const MAX_BASE64: usize = 65_535;

impl Walk<'_> {
    /// The cursor after the check, if it passes.
    pub(super) fn step(&mut self, check: &Check, cursor: usize) -> Option<usize> {
        self.charge(0).then_some(())?;
        let holds = match check {
            Check::ByteJump(jump) => return self.jump(jump, cursor),
            Check::Extract(extract) => return self.extract(extract, cursor),
            Check::Content(content) => self.lacks_content(content, cursor),
            Check::Pcre(pcre) => self.lacks_pattern(pcre, cursor),
            Check::ByteTest(test) => self.test(test, cursor)?,
            &Check::IsDataAt { at, relative, negated } => {
                // Suricata counts a relative place from one and an absolute place from zero.
                let needed = self.position(at) + if relative { cursor as i64 } else { 1 };
                match (needed <= self.data.len() as i64, negated) {
                    (true, _) => !negated,
                    (false, true) => self.has_ended(),
                    (false, false) => self.is_short(),
                }
            }
            Check::Size(size) => {
                let (len, (least, most)) = (self.data.len() as u64, size.bounds());
                if len < least {
                    self.is_short()
                } else {
                    let unbounded = !size.negated && size.mask == u64::MAX && most == u64::MAX;
                    len <= most && (unbounded || self.has_ended() && size.holds(len))
                }
            }
            Check::Base64(base64) => self.decoded(base64, cursor),
            Check::Entropy(entropy) => self.has_entropy(entropy),
            Check::Dataset(dataset, usage) => self.has_ended() && self.consult(dataset, *usage),

            Check::Asn1(asn1) => super::asn1::is_faulty(asn1, self.data, cursor) || self.is_short(),
        };
        holds.then_some(cursor)
    }

    /// Fails for want of data.
    fn is_short(&mut self) -> bool {
        self.wait_for(Awaited::ANYTHING);
        false
    }

    fn has_ended(&mut self) -> bool {
        if self.growing {
            self.wait_for(Awaited::END);
        }
        !self.growing
    }

    fn lacks_content(&mut self, content: &Content, cursor: usize) -> bool {
        if content.ends_buffer && !self.has_ended() {
            return false;
        }
        let window = self.window(content, cursor);
        let searched = self.data.get(window.start..window.end.min(self.data.len())).unwrap_or_default();
        let found = content.needle.find(searched);
        self.charge(found.unwrap_or(searched.len()))
            && found.is_none()
            && (window.end <= self.data.len()
                || !self.growing
                || if content.span.is_some() { self.is_short() } else { self.has_ended() })
    }

    fn lacks_pattern(&mut self, pcre: &Pcre, cursor: usize) -> bool {
        self.has_ended() && self.search(pcre, if pcre.relative { cursor } else { 0 }, 0) == Ok(None)
    }

    fn quantity(&self, quantity: Quantity) -> u64 {
        match quantity {
            Quantity::Fixed(value) => value,
            Quantity::Extracted(slot) => self.evaluator.extracted[usize::from(slot)],
        }
    }

    fn start_of(&self, read: &Read, cursor: usize) -> i64 {
        self.position(read.offset) + if read.relative { cursor as i64 } else { 0 }
    }

    /// The number, and the place after it.
    fn read(&mut self, read: &Read, cursor: usize) -> Option<(u64, usize)> {
        let start = usize::try_from(self.start_of(read, cursor)).ok()?;
        let len = usize::try_from(self.position(read.bytes)).ok()?;
        let Some(bytes) = self.data.get(start..start + len) else {
            self.is_short();
            return None;
        };
        let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        let (number, used) = match read.encoding {
            Encoding::Text(_) if len == 0 => (0, 0),
            Encoding::Text(base) => read_digits(bytes, base)?,
            _ if len > 8 => return None,
            Encoding::BigEndian => (bytes.iter().fold(0, append), len),
            Encoding::LittleEndian => (bytes.iter().rev().fold(0, append), len),
        };
        Some((number, start + used))
    }

    fn test(&mut self, test: &ByteTest, cursor: usize) -> Option<bool> {
        let mut read = test.read;
        if read.bytes == Operand::Fixed(0) && matches!(read.encoding, Encoding::Text(_)) {
            // No length means as many digits as there are.
            let rest = (self.data.len() as i64 - self.start_of(&read, cursor)).clamp(1, MAX_DIGITS.into());
            read.bytes = Operand::Fixed(rest as i32);
        }
        let (number, value) = (masked(self.read(&read, cursor)?.0, &read), self.quantity(test.value));
        Some(
            test.comparison.map_or(number & value != 0, |comparison| comparison.holds(number, value))
                != test.negated,
        )
    }

    fn jump(&mut self, jump: &ByteJump, cursor: usize) -> Option<usize> {
        let (number, after) = self.read(&jump.read, cursor)?;
        let distance =
            masked(number, &jump.read).checked_mul(jump.multiplier)?.checked_next_multiple_of(jump.align)?;
        let base = match jump.from {
            JumpFrom::Number => after,
            JumpFrom::Beginning => 0,
            JumpFrom::End => self.has_ended().then_some(self.data.len())?,
        };
        let target =
            i64::try_from(distance).ok()?.checked_add(base as i64 + jump.post_offset)?.max(0) as usize;
        (target <= self.data.len() || self.is_short()).then_some(target)
    }

    fn extract(&mut self, extract: &Extract, cursor: usize) -> Option<usize> {
        self.note_extraction();
        let ((number, after), operand) = (self.read(&extract.read, cursor)?, self.quantity(extract.operand));
        let shift = u32::try_from(operand).unwrap_or(u32::MAX);
        let result = match extract.operator {
            Operator::Add => number.wrapping_add(operand),
            Operator::Subtract => number.wrapping_sub(operand),
            Operator::Multiply => number.wrapping_mul(operand),
            Operator::Divide => number.checked_div(operand)?,
            Operator::ShiftLeft => number.unbounded_shl(shift),
            Operator::ShiftRight => number.unbounded_shr(shift),
        };
        self.evaluator.extracted[usize::from(extract.slot)] =
            masked(result, &extract.read).checked_next_multiple_of(extract.align)?;
        Some(after)
    }

    fn decoded(&mut self, base64: &Base64, cursor: usize) -> bool {
        let start = base64.offset + if base64.relative { cursor } else { 0 };
        let most = if base64.bytes == 0 { MAX_BASE64 } else { base64.bytes };
        let text = part(self.data, start, most);
        let mut decoded = self.evaluator.spare.pop().unwrap_or_default();
        decoded.clear();
        decode_base64(text, Base64Mode::Rfc4648, &mut decoded);
        let cut_short = text.len() < most && (decoded.len() + 1) * 4 / 3 >= text.len();
        let matched = self.charge(decoded.len() * 4)
            && !decoded.is_empty()
            && self.evaluator.walk(
                &base64.checks,
                &decoded,
                self.growing && cut_short,
                &mut Resume::default(),
            );
        self.evaluator.spare.push(decoded);
        matched || cut_short && self.is_short()
    }

    fn has_entropy(&mut self, entropy: &Entropy) -> bool {
        let sample = part(self.data, entropy.offset, entropy.bytes);
        if sample.is_empty() || sample.len() < entropy.bytes && self.growing {
            return self.is_short();
        }
        if entropy.bytes == 0 && !self.has_ended() || !self.charge(sample.len() * 4) {
            return false;
        }
        let mut counts = [0u32; 256];
        sample.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        let shares =
            counts.iter().filter(|&&count| count > 0).map(|&count| f64::from(count) / sample.len() as f64);
        let bits: f64 = shares.map(|share| -share * share.log2()).sum();
        entropy.bounds.iter().all(|&(comparison, bound)| comparison.holds(bits, bound)) != entropy.negated
    }

    fn consult(&mut self, dataset: &std::sync::Arc<Dataset>, usage: DatasetUse) -> bool {
        let value = self.data;
        if !dataset.kind.admits(value) {
            return usage == DatasetUse::IsNotSet && !value.is_empty();
        }
        match usage {
            DatasetUse::IsSet => dataset.get(value).is_some_and(|entry| {
                self.evaluator
                    .findings
                    .contexts
                    .extend(entry.context.map(|context| (dataset.clone(), context)));
                true
            }),
            DatasetUse::IsNotSet => dataset.get(value).is_none(),
            DatasetUse::Unset => dataset.remove(value),
            DatasetUse::Reputation(test) => {
                dataset.get(value).is_some_and(|entry| test.holds(entry.reputation.into()))
            }
            DatasetUse::Set => dataset.insert(value).unwrap_or_else(|| {
                self.evaluator.overrun = Some(Overrun::Dataset);
                false
            }),
        }
    }
}

fn masked(number: u64, read: &Read) -> u64 {
    (number & read.mask).unbounded_shr(read.mask.trailing_zeros())
}

/// Reads a number as C's `strtoull` does, and says how many bytes that took.
fn read_digits(text: &[u8], base: u32) -> Option<(u64, usize)> {
    let mut at = text.iter().take_while(|&&byte| is_space(byte)).count();
    let negative = text.get(at) == Some(&b'-');
    at += usize::from(matches!(text.get(at), Some(b'-' | b'+')));
    let base = match (base, &text[at..]) {
        (0 | 16, [b'0', b'x' | b'X', digit, ..]) if digit.is_ascii_hexdigit() => {
            at += 2;
            16
        }
        (0, [b'0', ..]) => 8,
        (0, _) => 10,
        _ => base,
    };
    let digits = text[at..].iter().map_while(|&byte| char::from(byte).to_digit(base));
    let count = digits.clone().count();
    let number =
        { digits }.try_fold(0u64, |sum, digit| sum.checked_mul(base.into())?.checked_add(digit.into()))?;
    (count > 0).then_some((if negative { number.wrapping_neg() } else { number }, at + count))
}

#[cfg(test)]
mod tests {
    #[test]
    fn digits_are_read_as_in_c() {
        let cases = [
            (" 12x", 10, Some((12, 3))),
            ("0x1f", 0, Some((31, 4))),
            ("017", 0, Some((15, 3))),
            ("0xg", 16, Some((0, 1))),
            ("-1", 10, Some((u64::MAX, 2))),
            ("x1", 10, None),
            ("99999999999999999999", 10, None),
        ];
        for (text, base, expected) in cases {
            assert_eq!(super::read_digits(text.as_bytes(), base), expected, "{text}");
        }
    }
}
