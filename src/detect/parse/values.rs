//! The small pieces of syntax that many keywords share.

use crate::detect::rule::{Among, Comparison, Number};

pub type Parsed<T = ()> = Result<T, String>;

/// Splits off a leading `!`.
pub fn negation(text: &str) -> (bool, &str) {
    text.trim().strip_prefix('!').map_or((false, text.trim()), |rest| (true, rest.trim_start()))
}

pub fn unquoted(text: &str) -> &str {
    quoted(text).unwrap_or(text.trim())
}

pub fn quoted(text: &str) -> Parsed<&str> {
    let inside = text.trim().strip_circumfix('"', '"');
    inside
        .ok_or_else(|| "the value needs double quotes around it, and a `;` inside it is written `\\;`".into())
}

/// The trimmed items of a comma-separated list.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim)
}

/// Splits `name value` at the first space.
pub fn setting(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_once(char::is_whitespace).map_or((text, ""), |(name, value)| (name, value.trim_start()))
}

/// Decimal, or hexadecimal after `0x`.
pub fn integer<T: TryFrom<i128>>(text: &str) -> Parsed<T> {
    let text = text.trim();
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let hexadecimal = digits.strip_prefix("0x").or_else(|| digits.strip_prefix("0X"));
    let number = hexadecimal.map_or_else(|| digits.parse(), |digits| u64::from_str_radix(digits, 16));
    let number = number.map_err(|_| format!("`{text}` is not a number"))?;
    T::try_from(sign * i128::from(number)).map_err(|_| format!("{text} is out of range"))
}

/// The value for one of a table's names, in any letter case.
pub fn choice<T: Copy>(table: &[(&str, T)], text: &str) -> Parsed<T> {
    let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|entry| entry.1).ok_or_else(|| unknown("value", text.trim(), table.iter().map(|entry| entry.0)))
}

/// Says that a name is not known, and which known one is most like it.
pub fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let shown: String = name.chars().take(64).collect();
    let lower = shown.to_ascii_lowercase();
    let nearest =
        known.into_iter().min_by_key(|known| strsim::osa_distance(&known.to_ascii_lowercase(), &lower));
    let hint = nearest.map(|nearest| format!("; the nearest known one is `{nearest}`"));
    format!("unknown {what} `{shown}`{}", hint.unwrap_or_default())
}

/// Splits off a leading operator.
pub fn comparison(text: &str) -> (Option<Comparison>, &str) {
    use Comparison::*;
    let operators = [
        ("<=", AtMost),
        (">=", AtLeast),
        ("!=", Unequal),
        ("==", Equal),
        ("<", Less),
        (">", Greater),
        ("=", Equal),
    ];
    let split = |&(sign, comparison)| Some((Some(comparison), text.trim().strip_prefix(sign)?.trim_start()));
    operators.iter().find_map(split).unwrap_or((None, text.trim()))
}

pub fn compared(comparison: Comparison, value: u64) -> Parsed<Number> {
    let never = || format!("no value passes this comparison with {value}");
    Ok(match comparison {
        Comparison::Less => Number::between(0, value.checked_sub(1).ok_or_else(never)?),
        Comparison::AtMost => Number::between(0, value),
        Comparison::Equal => Number::exactly(value),
        Comparison::Unequal => Number::exactly(value).negated_if(true),
        Comparison::AtLeast => Number::between(value, u64::MAX),
        Comparison::Greater => Number::between(value.checked_add(1).ok_or_else(never)?, u64::MAX),
    })
}

/// An integer test such as `5`, `>=5`, `!5`, `1<>9` or `&0xf0=0x40`. Ranges leave out both ends.
pub fn number(text: &str, most: u64, names: &[(&str, u64)]) -> Parsed<Number> {
    let value = |text: &str| match integer(text).or_else(|error| crate::config::parse_size(text).ok_or(error))
    {
        Ok(value) if value > most => Err(format!("{value} is more than the largest possible value, {most}")),
        Err(_) if !names.is_empty() => choice(names, text),
        other => other,
    };
    let text = unquoted(text);
    if let Some((mask, wanted)) = text.strip_prefix('&').and_then(|rest| rest.split_once('=')) {
        let test = Number::masked(value(mask.trim().trim_end_matches('!'))?, value(wanted)?);
        return Ok(test.negated_if(mask.ends_with('!')));
    }
    if let (Some(comparison), rest) = comparison(text) {
        return compared(comparison, value(rest)?);
    }
    let (negated, text) = negation(text);
    let range = text.split_once("<>").or_else(|| text.split_once('-').filter(|_| value(text).is_err()));
    let Some((low, high)) = range else { return Ok(Number::exactly(value(text)?).negated_if(negated)) };
    match (value(low)?.saturating_add(1), value(high)?) {
        (least, high) if least < high => Ok(Number::between(least, high - 1).negated_if(negated)),
        _ => Err(format!("the range `{text}` leaves out both ends, so it holds no value")),
    }
}

/// An integer test, and which of several values must pass it.
pub fn number_among(text: &str, most: u64, names: &[(&str, u64)]) -> Parsed<(Number, Among)> {
    let (test, among) = text.split_once(',').unwrap_or((text, "any"));
    let among = choice(&[("any", Among::Any), ("all", Among::All)], among);
    let index = || text.rsplit(',').next().map_or(Ok(0), integer).map(Among::Index);
    Ok((number(test, most, names)?, among.or_else(|_| index())?))
}

/// The bytes of a `content`: text with `\` escapes, and hexadecimal between bars.
pub fn pattern(text: &[u8]) -> Parsed<Vec<u8>> {
    let (mut bytes, mut rest) = (Vec::with_capacity(text.len()), text.iter().copied());
    while let Some(byte) = rest.next() {
        match byte {
            b'\\' => bytes.push(
                rest.next()
                    .filter(|escaped| b"\\\";:|".contains(escaped))
                    .ok_or("a backslash can only escape `\\`, `\"`, `;`, `:` or `|`; write it as `\\\\`")?,
            ),
            b'"' => return Err("a `\"` inside the value is written `\\\"`; is a `;` missing?".into()),
            b'|' => {
                let mut high = None;
                loop {
                    match rest.next().ok_or("the `|` that ends the hexadecimal bytes is missing")? {
                        b'|' if high.is_none() => break,
                        b'|' => return Err("the hexadecimal bytes have an odd number of digits".into()),
                        b' ' | b'\t' | b',' => {}
                        digit => {
                            let wrong = || format!("`{}` is not a hexadecimal digit", digit.escape_ascii());
                            let digit = char::from(digit).to_digit(16).ok_or_else(wrong)? as u8;
                            match high.take() {
                                Some(high) => bytes.push(high << 4 | digit),
                                None => high = Some(digit),
                            }
                        }
                    }
                }
            }
            _ => bytes.push(byte),
        }
    }
    if bytes.is_empty() { Err("the value is empty".into()) } else { Ok(bytes) }
}
