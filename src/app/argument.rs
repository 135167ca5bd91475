//! The arguments of keywords that have a syntax of their own.

use super::Test;

/// Splits off a leading `!`, and removes spaces and quotes around the rest.
pub(super) fn negation(text: &str) -> (bool, &str) {
    let (negated, text) = text.trim().strip_prefix('!').map_or((false, text), |rest| (true, rest));
    let text = text.trim();
    (negated, text.strip_circumfix('"', '"').unwrap_or(text))
}

/// Decimal, or hexadecimal after `0x`.
pub(super) fn integer(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let parsed =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    parsed.map_err(|_| format!("`{text}` is not a number"))
}

/// One of a table's names, in any letter case.
pub(super) fn choice(table: &[(&str, u64)], text: &str) -> Result<u64, String> {
    let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|entry| entry.1).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|entry| entry.0).collect();
        format!("`{}` is not one of {}", text.trim(), names.join(", "))
    })
}

/// A list of names, each of which may be negated.
pub(super) fn choices(table: &[(&str, u64)], text: &str) -> Result<Vec<(bool, u64)>, String> {
    let items = text.trim().trim_matches('"').split([',', '|']).map(negation);
    items.map(|(negated, name)| Ok((negated, choice(table, name)?))).collect()
}

/// A test of a number such as `5`, `>=5`, `!5` or `2-9`, whose ends are left out.
pub(super) fn comparison(text: &str) -> Result<impl Fn(u64) -> bool + use<>, String> {
    let text = text.trim();
    let (operator, operand) = text.split_at(text.find(|letter| !"<>=!".contains(letter)).unwrap_or(0));
    let range = match operand.split_once("<>").or(operand.split_once('-')) {
        Some((low, high)) => integer(low)?.saturating_add(1)..integer(high)?,
        None => match (operator, integer(operand)?) {
            ("<", bound) => 0..bound,
            ("<=", bound) => 0..bound.saturating_add(1),
            (">", bound) => bound.saturating_add(1)..u64::MAX,
            (">=", bound) => bound..u64::MAX,
            ("" | "=" | "!" | "!=", value) => value..value.saturating_add(1),
            _ => return Err(format!("`{operator}` is not a comparison")),
        },
    };
    let negated = operator.starts_with('!');
    Ok(move |number| range.contains(&number) != negated)
}

/// `NAME=5` or `NAME>5`, for values that have a name's number above their own 32 bits.
pub(super) fn attribute(table: &[(&str, u64)], text: &str) -> Result<Test, String> {
    let text = negation(text).1;
    let (name, condition) = text.split_at(text.find(['<', '>', '=', '!']).unwrap_or(text.len()));
    let (key, holds) =
        (choice(table, name)?, comparison(if condition.is_empty() { ">=0" } else { condition })?);
    Ok(Box::new(move |value, _| value.number >> 32 == key && holds(value.number & 0xffff_ffff)))
}

/// A list of bits that must be set or, after a `!`, clear.
pub(super) fn flags(table: &[(&str, u64)], text: &str) -> Result<Test, String> {
    let list = choices(table, text)?;
    Ok(Box::new(move |value, _| list.iter().all(|&(clear, bit)| (value.number & bit == 0) == clear)))
}

#[rustfmt::skip]
pub(super) const BOOLEANS: &[(&str, u64)] = &[("yes", 1), ("no", 0), ("true", 1), ("false", 0), ("on", 1), ("off", 0)];
