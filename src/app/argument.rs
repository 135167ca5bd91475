//! The arguments of keywords that have a syntax of their own.

/// Splits off a leading `!`, and removes spaces and quotes around the rest.
pub(super) fn negation(text: &str) -> (bool, &str) {
    let (negated, text) = text.trim().strip_prefix('!').map_or((false, text), |rest| (true, rest));
    let text = text.trim();
    (negated, text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text))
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
