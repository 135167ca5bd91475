//! `content`, its modifiers, and `pcre`.

use super::bytes::operand;
use super::draft::Draft;
use super::values::{Parsed, choice, integer, items, negation, pattern, quoted, unquoted};
use crate::detect::regex::{self, MAX_GROUPS, Regex};
use crate::detect::rule::{
    AppKeyword, Check, Content, Needle, Operand, Pcre, Source, TextScope, TextVariable,
};

/// The letters after a regular expression that choose its buffer.
const BUFFER_LETTERS: [(char, &str); 13] = [
    ('U', "http.uri"),
    ('I', "http.uri.raw"),
    ('H', "http.header"),
    ('D', "http.header.raw"),
    ('M', "http.method"),
    ('C', "http.cookie"),
    ('P', "http.request_body"),
    ('Q', "http.response_body"),
    ('S', "http.stat_code"),
    ('Y', "http.stat_msg"),
    ('V', "http.user_agent"),
    ('W', "http.host"),
    ('Z', "http.host.raw"),
];

const SCOPES: [(&str, TextScope); 3] =
    [("flow", TextScope::Flow), ("pkt", TextScope::Packet), ("alert", TextScope::Alert)];

/// A quoted pattern, perhaps negated, that may be anywhere.
pub fn plain(draft: &Draft, value: &str) -> Parsed<Content> {
    let (negated, value) = negation(value);
    Ok(Content {
        needle: Needle::new(pattern(&draft.bytes(quoted(value)?))?.into()),
        negated,
        relative: false,
        skip: None,
        span: None,
        ends_buffer: false,
        fast_pattern: false,
        replacement: None,
    })
}

pub fn content(draft: &mut Draft, value: &str) -> Parsed {
    draft.add(Check::Content(plain(draft, value)?))
}

pub fn uricontent(draft: &mut Draft, value: &str) -> Parsed {
    content(draft, value)?;
    move_to(draft, AppKeyword::named("http_uri").ok_or("no protocol has `http_uri`")?)
}

/// An older modifier such as `http_uri`.
pub fn move_to(draft: &mut Draft, keyword: &'static AppKeyword) -> Parsed {
    let former = *draft.last_content()?.0;
    if draft.is_sticky() || draft.parts[former].source != Source::Payload {
        return Err(
            "the `content` before it is in another buffer already; `pkt_data` ends a sticky buffer".into()
        );
    }
    let part = draft.field(keyword)?;
    *draft.last_content()?.0 = draft.add_part(part);
    Ok(())
}

pub fn nocase(draft: &mut Draft, _: &str) -> Parsed {
    draft.last_content().map(|(_, content)| content.needle.ignore_case())
}

/// `offset` and `distance` give the start, and `depth` and `within` the length, of where a content may be.
pub fn place<const RELATIVE: bool, const SPAN: bool>(draft: &mut Draft, value: &str) -> Parsed {
    let bound = operand(draft, unquoted(value))?;
    let (_, content) = draft.last_content()?;
    let len = content.needle.bytes().len();
    if content.relative != RELATIVE && (content.skip.is_some() || content.span.is_some()) {
        return Err("`offset`, `depth` and `startswith` cannot be mixed with `distance` and `within`".into());
    }
    match bound.fixed() {
        Some(span) if SPAN && i64::from(span) < len as i64 => {
            return Err(format!("{span} bytes cannot hold the content, which has {len}"));
        }
        Some(..0) if !RELATIVE => return Err("the place cannot be negative".into()),
        _ => content.relative = RELATIVE,
    }
    let former: Option<Operand> = if SPAN { &mut content.span } else { &mut content.skip }.replace(bound);
    former.map_or(Ok(()), |_| Err("the `content` has this bound already".into()))
}

pub fn startswith(draft: &mut Draft, _: &str) -> Parsed {
    let len = draft.last_content()?.1.needle.bytes().len();
    place::<false, true>(draft, &len.to_string())
}

pub fn endswith(draft: &mut Draft, _: &str) -> Parsed {
    draft.last_content().map(|(_, content)| content.ends_buffer = true)
}

/// Its arguments only tune Suricata's own search.
pub fn fast_pattern(draft: &mut Draft, value: &str) -> Parsed {
    if !value.is_empty() && !value.eq_ignore_ascii_case("only") {
        items(value).try_for_each(|bound| integer::<u16>(bound).map(drop))?;
    }
    draft.last_content().map(|(_, content)| content.fast_pattern = true)
}

pub fn replace(draft: &mut Draft, value: &str) -> Parsed {
    let bytes = pattern(&draft.bytes(quoted(value)?))?;
    let part = *draft.last_content()?.0;
    let in_payload = draft.parts[part].source == Source::Payload && draft.parts[part].decoded_by.is_none();
    let (_, content) = draft.last_content()?;
    if !in_payload || content.negated || bytes.len() != content.needle.bytes().len() {
        return Err("it needs a `content` of the same length that is found in the payload".into());
    }
    content.replacement = Some(bytes.into());
    Ok(())
}

pub fn pcre(draft: &mut Draft, value: &str) -> Parsed {
    let (negated, value) = negation(value);
    let form = "a regular expression is written \"/PATTERN/FLAGS\"";
    let (source, tail) =
        value.trim_start_matches('"').strip_prefix('/').and_then(|rest| rest.rsplit_once('/')).ok_or(form)?;
    let mut tail = items(tail).map(|item| item.trim_end_matches('"').trim_end());
    let (mut flags, mut relative, mut buffer) = (0, false, None);
    for letter in tail.next().unwrap_or_default().chars() {
        match BUFFER_LETTERS.iter().find(|entry| entry.0 == letter) {
            Some(&(_, name)) => buffer = Some(name),
            None if letter == 'R' => relative = true,
            None if matches!(letter, 'B' | 'O') => {}
            None => {
                flags |= regex::flag(letter).ok_or_else(|| format!("`{letter}` is not a flag of `pcre`"))?
            }
        }
    }
    let regex = draft.environment.regex(&draft.bytes(source), flags)?;
    let captures = captures(draft, &regex, source, tail)?;
    let sees_end = ["$", "\\z", "\\Z", "\\b", "(?!"].iter().any(|mark| source.contains(mark));
    let looks_far =
        source.split("(?!").skip(1).any(|rest| rest.split(')').take(1).any(|test| test.contains(['*', '+'])));
    let check = Check::Pcre(Box::new(Pcre { regex, relative, negated, sees_end, looks_far, captures }));
    let Some(buffer) = buffer.filter(|_| !draft.is_sticky()) else { return draft.add(check) };
    let part = draft.field_named(buffer)?;
    let part = draft.add_part(part);
    draft.steps.push((part, check));
    Ok(())
}

/// Variables listed after the flags take the groups in order; a group named `flow_x` or `pkt_x` sets `x`.
fn captures<'a>(
    draft: &mut Draft,
    regex: &Regex,
    source: &'a str,
    listed: impl Iterator<Item = &'a str>,
) -> Parsed<Vec<(u32, TextVariable)>> {
    let mut wanted = Vec::new();
    for (item, group) in listed.zip(1..) {
        let (scope, name) = item.split_once(':').ok_or("a capture is written `flow:NAME` or `pkt:NAME`")?;
        wanted.push((group, choice(&SCOPES, scope)?, name));
    }
    for group in source.split("(?P<").skip(1).filter_map(|rest| Some(rest.split_once('>')?.0)) {
        let variable =
            group.split_once('_').and_then(|(scope, name)| Some((choice(&SCOPES, scope).ok()?, name)));
        wanted.extend(
            variable.zip(regex.group_named(group)).map(|((scope, name), group)| (group, scope, name)),
        );
    }
    let variable = |(group, scope, name)| {
        if group > regex.groups().min(MAX_GROUPS) {
            return Err(format!("there is no group {group} to capture `{name}`"));
        }
        Ok((group, TextVariable { name: draft.environment.name(name)?, scope }))
    };
    wanted.into_iter().map(variable).collect()
}
