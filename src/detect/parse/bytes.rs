//! The keywords that read numbers from a buffer, measure it or decode it.

use super::draft::{Draft, Part, Target};
use super::values::{
    Parsed, choice, comparison, integer, items, negation, number, setting, unknown, unquoted,
};
use crate::detect::rule::{
    Asn1, Base64, ByteJump, ByteTest, Check, Comparison, Encoding, Entropy, Extract, JumpFrom, MAX_DIGITS,
    MAX_EXTRACTED, Operand, Operator, Quantity, Read, Source,
};

fn slot(draft: &Draft, name: &str) -> Parsed<u8> {
    let known = draft.extracted.iter().rposition(|known| known == name.trim());
    known
        .map(|slot| slot as u8)
        .ok_or_else(|| format!("`{name}` is neither a number in range nor extracted earlier"))
}

pub fn operand(draft: &Draft, text: &str) -> Parsed<Operand> {
    integer(text).map(Operand::Fixed).or_else(|_| slot(draft, text).map(Operand::Extracted))
}

fn quantity(draft: &Draft, text: &str) -> Parsed<Quantity> {
    // As in C, a leading zero means octal.
    let octal = text.strip_prefix('0').and_then(|digits| u64::from_str_radix(digits, 8).ok());
    let fixed = octal.map_or_else(|| integer(text), Ok);
    fixed.map(Quantity::Fixed).or_else(|_| slot(draft, text).map(Quantity::Extracted))
}

/// Options of the form `name` or `name value`, each of which has to be taken.
pub struct Settings<'a> {
    given: Vec<(&'a str, &'a str)>,
    asked: Vec<&'static str>,
}

impl<'a> Settings<'a> {
    pub fn new(items: impl Iterator<Item = &'a str>) -> Self {
        Self { given: items.filter(|item| !item.is_empty()).map(setting).collect(), asked: Vec::new() }
    }

    pub fn take(&mut self, name: &'static str) -> Option<&'a str> {
        self.asked.push(name);
        let place = self.given.iter().position(|given| given.0.eq_ignore_ascii_case(name))?;
        Some(self.given.remove(place).1)
    }

    pub fn has(&mut self, name: &'static str) -> bool {
        self.take(name).is_some()
    }

    pub fn need(&mut self, name: &'static str) -> Parsed<&'a str> {
        self.take(name).ok_or_else(|| format!("`{name}` is missing"))
    }

    pub fn integer<T: TryFrom<i128>>(&mut self, name: &'static str, default: T) -> Parsed<T> {
        self.take(name).map_or(Ok(default), integer)
    }

    pub fn finish(self) -> Parsed {
        match self.given.first() {
            Some((name, _)) if self.asked.contains(name) => Err(format!("`{name}` is given twice")),
            Some((name, _)) => Err(unknown("option", name, self.asked)),
            None => Ok(()),
        }
    }
}

/// The first `N` items, and the rest as settings.
fn arguments<'a, const N: usize>(value: &'a str, form: &str) -> Parsed<([&'a str; N], Settings<'a>)> {
    let mut items = items(value);
    let first: Vec<_> = items.by_ref().take(N).collect();
    Ok((first.try_into().map_err(|_| format!("it is written {form}"))?, Settings::new(items)))
}

fn read(draft: &Draft, bytes: &str, offset: &str, settings: &mut Settings) -> Parsed<Read> {
    let bases = [("hex", 16), ("dec", 10), ("oct", 8)];
    let base = bases.into_iter().filter(|(name, _)| settings.has(name)).last().map(|(_, base)| base);
    let order = settings.take("endian").unwrap_or("big");
    // DCE/RPC senders say which byte order they use, and all known ones choose this.
    let little = choice(&[("big", false), ("little", true), ("dce", true)], order)?
        | settings.has("little")
        | settings.has("dce");
    settings.has("big");
    let (encoding, most) = match settings.take("string") {
        Some("") => (Encoding::Text(base.unwrap_or(0)), MAX_DIGITS),
        Some(base) => (Encoding::Text(choice(&bases, base)?), MAX_DIGITS),
        None if little => (Encoding::LittleEndian, 8),
        None => (Encoding::BigEndian, 8),
    };
    let bytes = operand(draft, bytes)?;
    if bytes.fixed().is_some_and(|bytes| !(0..=most).contains(&bytes)) {
        return Err(format!("a number of this kind has {most} bytes at most"));
    }
    let (relative, mask) = (settings.has("relative"), settings.integer("bitmask", u64::MAX)?);
    Ok(Read { bytes, offset: operand(draft, offset)?, relative, encoding, mask })
}

pub fn byte_test(draft: &mut Draft, value: &str) -> Parsed {
    let ([bytes, operator, wanted, offset], mut settings) =
        arguments(value, "BYTES, OPERATOR, VALUE, OFFSET")?;
    let (negated, operator) = negation(operator);
    let comparison = match comparison(operator) {
        (None, "&") => None,
        (None, "^") => Some(Comparison::Unequal),
        (comparison, "") => comparison.or(Some(Comparison::Equal)),
        _ => return Err(format!("`{operator}` is not one of <, <=, =, >=, >, & and ^")),
    };
    let test = ByteTest {
        read: read(draft, bytes, offset, &mut settings)?,
        comparison,
        negated,
        value: quantity(draft, wanted)?,
    };
    settings.finish()?;
    draft.add_following(Check::ByteTest(Box::new(test)))
}

pub fn byte_jump(draft: &mut Draft, value: &str) -> Parsed {
    let ([bytes, offset], mut settings) = arguments(value, "BYTES, OFFSET")?;
    let jump = ByteJump {
        read: read(draft, bytes, offset, &mut settings)?,
        multiplier: settings.integer("multiplier", 1)?,
        align: if settings.has("align") { 4 } else { 1 },
        from: match (settings.has("from_beginning"), settings.has("from_end")) {
            (true, true) => return Err("`from_beginning` and `from_end` exclude each other".into()),
            (true, _) => JumpFrom::Beginning,
            (_, true) => JumpFrom::End,
            _ => JumpFrom::Number,
        },
        post_offset: settings.integer::<i32>("post_offset", 0)?.into(),
    };
    settings.finish()?;
    draft.add_following(Check::ByteJump(Box::new(jump)))
}

fn extract(draft: &mut Draft, name: &str, mut extract: Extract, settings: Settings) -> Parsed {
    settings.finish()?;
    if draft.extracted.len() == MAX_EXTRACTED {
        return Err(format!("a rule may extract {MAX_EXTRACTED} numbers at most"));
    }
    extract.slot = draft.extracted.len() as u8;
    draft.extracted.push(name.into());
    draft.add_following(Check::Extract(Box::new(extract)))
}

pub fn byte_extract(draft: &mut Draft, value: &str) -> Parsed {
    let ([bytes, offset, name], mut settings) = arguments(value, "BYTES, OFFSET, NAME")?;
    let read = read(draft, bytes, offset, &mut settings)?;
    let operand = Quantity::Fixed(settings.integer("multiplier", 1)?);
    let align = settings.take("align").map_or(Ok(1), |align| choice(&[("2", 2), ("4", 4)], align))?;
    extract(draft, name, Extract { read, operator: Operator::Multiply, operand, align, slot: 0 }, settings)
}

pub fn byte_math(draft: &mut Draft, value: &str) -> Parsed {
    use Operator::*;
    let operators =
        [("+", Add), ("-", Subtract), ("*", Multiply), ("/", Divide), ("<<", ShiftLeft), (">>", ShiftRight)];
    let mut settings = Settings::new(items(value));
    let read = read(draft, settings.need("bytes")?, settings.need("offset")?, &mut settings)?;
    let (operator, operand) =
        (choice(&operators, settings.need("oper")?)?, quantity(draft, settings.need("rvalue")?)?);
    extract(draft, settings.need("result")?, Extract { read, operator, operand, align: 1, slot: 0 }, settings)
}

pub fn isdataat(draft: &mut Draft, value: &str) -> Parsed {
    let ([at], mut settings) = arguments(value, "PLACE")?;
    let (negated, at) = negation(at);
    let check = Check::IsDataAt { at: operand(draft, at)?, relative: settings.has("relative"), negated };
    settings.has("rawbytes");
    settings.finish()?;
    let ends_here = matches!(check, Check::IsDataAt { at: Operand::Fixed(1), relative: true, negated: true });
    let follows = |part| match draft.target {
        Target::Payload => true,
        Target::Part(current) => current == part,
        Target::Named(_) => false,
    };
    match draft.steps.last_mut() {
        // The older spelling of `endswith`, after a negated content too.
        Some((part, Check::Content(content))) if ends_here && follows(*part) => content.ends_buffer = true,
        _ => draft.add_following(check)?,
    }
    Ok(())
}

pub fn bsize(draft: &mut Draft, value: &str) -> Parsed {
    if !draft.is_sticky() {
        return Err("it needs a sticky buffer before it; `dsize` measures the payload".into());
    }
    draft.add(Check::Size(number(value, u64::MAX, &[])?))
}

pub fn base64_decode(draft: &mut Draft, value: &str) -> Parsed {
    let mut settings = Settings::new(items(value));
    let (bytes, offset) = (settings.integer("bytes", 0)?, settings.integer::<u32>("offset", 0)? as usize);
    let base64 = Base64 { bytes, offset, relative: settings.has("relative"), checks: Vec::new() };
    settings.finish()?;
    draft.add_following(Check::Base64(Box::new(base64)))
}

pub fn base64_data(draft: &mut Draft, _: &str) -> Parsed {
    let decoder = draft.steps.iter().rposition(|(_, check)| matches!(check, Check::Base64(_)));
    let decoded_by = Some(decoder.ok_or("it needs a `base64_decode` before it")?);
    let known = draft.parts.iter().position(|part| part.decoded_by == decoded_by);
    let part = known.unwrap_or_else(|| draft.add_part(Part { decoded_by, ..Part::new(Source::Payload) }));
    draft.aim(Target::Part(part))
}

pub fn entropy(draft: &mut Draft, value: &str) -> Parsed {
    let mut settings = Settings::new(items(value));
    let bits =
        |text: &str| text.trim().parse::<f64>().map_err(|_| format!("`{text}` is not a number of bits"));
    let (comparison, test) = comparison(settings.need("value")?);
    let (negated, test) = negation(test);
    let bounds = match test.split_once('-') {
        Some((low, high)) => vec![(Comparison::Greater, bits(low)?), (Comparison::Less, bits(high)?)],
        None => vec![(comparison.unwrap_or(Comparison::Equal), bits(test)?)],
    };
    let entropy = Entropy {
        bytes: settings.integer("bytes", 0)?,
        offset: settings.integer("offset", 0)?,
        bounds,
        negated,
    };
    settings.finish()?;
    draft.add(Check::Entropy(Box::new(entropy)))
}

pub fn asn1(draft: &mut Draft, value: &str) -> Parsed {
    let mut words = unquoted(value).split([',', ' ', '\t']).filter(|word| !word.is_empty());
    let mut test = Asn1::default();
    while let Some(word) = words.next() {
        let mut argument = || words.next().unwrap_or_default();
        match word {
            "bitstring_overflow" => test.bitstring_overflow = true,
            "double_overflow" => test.double_overflow = true,
            "oversize_length" => test.oversize_length = Some(integer(argument())?),
            "absolute_offset" | "relative_offset" => {
                (test.offset, test.relative) = (integer(argument())?, word == "relative_offset");
            }
            _ => return Err(format!("`{word}` is not a test of ASN.1")),
        }
    }
    draft.add(Check::Asn1(Box::new(test)))
}
