//! The TLS keywords that have a syntax of their own.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::*;
use crate::app::argument::{choice, choices, integer, negation};
use crate::model::Timestamp;

pub static PREDICATES: &[Predicate] = &[
    Predicate { names: &["tls.version"], field: VERSION, compile: version },
    Predicate { names: &["ssl_version"], field: VERSION, compile: any_version },
    Predicate { names: &["ssl_state"], field: STATE, compile: state },
    Predicate { names: &["tls.subject"], field: SUBJECT, compile: substring },
    Predicate { names: &["tls.issuerdn"], field: ISSUER, compile: substring },
    Predicate {
        names: &["tls.fingerprint"],
        field: FINGERPRINT,
        compile: |text| substring(&text.to_ascii_lowercase()),
    },
    Predicate { names: &["tls_cert_notbefore"], field: NOT_BEFORE, compile: dates },
    Predicate { names: &["tls_cert_notafter"], field: NOT_AFTER, compile: dates },
    Predicate { names: &["tls_cert_valid"], field: VALIDITY, compile: |_| Ok(Box::new(is_valid)) },
    Predicate {
        names: &["tls_cert_expired"],
        field: VALIDITY,
        compile: |_| Ok(Box::new(|value, now| !is_valid(value, now))),
    },
];

/// Drafts count as the version that they led to.
fn released(version: u64) -> u64 {
    if matches!(version >> 8, 0x7f | 0xfb) { 0x0304 } else { version }
}

fn version(text: &str) -> Result<Test, String> {
    let (negated, text) = negation(text);
    if text.starts_with("0x") {
        let wanted = integer(text)?;
        return Ok(Box::new(move |value, _| (value.number == wanted) != negated));
    }
    let wanted = choice(&[("1.0", 0x0301), ("1.1", 0x0302), ("1.2", 0x0303), ("1.3", 0x0304)], text)?;
    Ok(Box::new(move |value, _| (released(value.number) == wanted) != negated))
}

fn any_version(text: &str) -> Result<Test, String> {
    let names = [
        ("sslv2", 2),
        ("sslv3", 0x0300),
        ("tls1.0", 0x0301),
        ("tls1.1", 0x0302),
        ("tls1.2", 0x0303),
        ("tls1.3", 0x0304),
    ];
    let list = choices(&names, text)?;
    let negated = list[0].0;
    if list.iter().any(|item| item.0 != negated) {
        return Err("either all versions are negated or none".into());
    }
    Ok(Box::new(move |value, _| list.iter().any(|item| item.1 == released(value.number)) != negated))
}

fn state(text: &str) -> Result<Test, String> {
    let names = [
        ("client_hello", CLIENT_HELLO.into()),
        ("server_hello", SERVER_HELLO.into()),
        ("client_keyx", CLIENT_KEY_EXCHANGE.into()),
        ("server_keyx", SERVER_KEY_EXCHANGE.into()),
        ("unknown", u64::MAX),
    ];
    let list = choices(&names, text)?;
    Ok(Box::new(move |value, _| list.iter().any(|&(negated, state)| (value.number == state) != negated)))
}

fn substring(text: &str) -> Result<Test, String> {
    let (negated, text) = negation(text);
    let finder = memchr::memmem::Finder::new(text).into_owned();
    Ok(Box::new(move |value, _| finder.find(value.bytes).is_some() != negated))
}

/// A year, a date or a time in UTC, or else seconds since 1970.
fn date(text: &str) -> Result<i64, String> {
    let text = text.trim();
    if let Some(seconds) = text.parse().ok().filter(|_| text.len() != 4) {
        return Ok(seconds);
    }
    let whole = format!("{text}{}", "0000-01-01".get(text.len()..).unwrap_or_default());
    let time = whole.parse::<DateTime>().and_then(|time| TimeZone::UTC.to_timestamp(time));
    time.map(|time| time.as_second()).map_err(|_| format!("`{text}` is not a date such as 2024-05-01"))
}

fn dates(text: &str) -> Result<Test, String> {
    let text = negation(text).1;
    let range = match (text.split_once("<>"), text.split_at_checked(1)) {
        (Some((first, last)), _) => date(first)?..=date(last)?,
        (_, Some(("<", last))) => i64::MIN..=date(last)?,
        (_, Some((">", first))) => date(first)?..=i64::MAX,
        _ => date(text)?..=date(text)?,
    };
    Ok(Box::new(move |value, _| range.contains(&(value.number as i64))))
}

fn is_valid(validity: &Value, now: Timestamp) -> bool {
    let mut reader = Reader(validity.bytes);
    let [from, until] = [(); 2].map(|()| reader.array().map_or(0, i64::from_be_bytes));
    (from..=until).contains(&((now.0 / 1_000_000_000) as i64))
}
