//! Reads from a rule what it takes to satisfy it.

use std::collections::BTreeMap;

/// The buffer of the keywords that follow no sticky buffer.
pub const PAYLOAD: &str = "pkt_data";
/// A rule that wants more matches than this before it alerts is given one.
const MAX_REPEATS: usize = 10;

const MODIFIERS: &[(&str, char, &str)] = &[
    ("http_uri", 'U', "http.uri"),
    ("http_raw_uri", 'I', "http.uri.raw"),
    ("http_header", 'H', "http.header"),
    ("http_raw_header", 'D', "http.header.raw"),
    ("http_method", 'M', "http.method"),
    ("http_cookie", 'C', "http.cookie"),
    ("http_user_agent", 'V', "http.user_agent"),
    ("http_host", 'W', "http.host"),
    ("http_stat_code", 'S', "http.stat_code"),
    ("http_client_body", 'P', "http.request_body"),
    ("http_server_body", 'Q', "http.response_body"),
];

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub bytes: Vec<u8>,
    /// Stands in for `bytes`: a pattern and its flags.
    pub regex: Option<(String, String)>,
    pub negated: bool,
    pub relative: bool,
    /// The `offset` or the `distance`.
    pub skip: isize,
    /// A `depth` or a `within` limits where it may be.
    pub bounded: bool,
    pub last: bool,
    /// It reads without moving the cursor.
    pub peeks: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Wishes {
    pub steps: Vec<Step>,
    pub min_len: usize,
    pub dotprefix: bool,
}

#[derive(Debug, Default)]
pub struct Rule {
    pub sid: u32,
    pub protocol: String,
    /// The source's address and port, then the destination's, as written.
    pub ends: [(String, String); 2],
    pub to_client: bool,
    pub buffers: BTreeMap<String, Wishes>,
    pub sets: Vec<String>,
    pub needs: Vec<String>,
    pub repeats: usize,
    pub icmp: [u8; 2],
}

impl Rule {
    pub fn parse(line: &str) -> Option<Self> {
        let (header, options) = line.trim().strip_suffix(')')?.split_once('(')?;
        let header = header.replace(", ", ",");
        let words: Vec<_> = header.split_whitespace().collect();
        let &["alert" | "drop" | "reject", protocol, from, from_port, _, to, to_port] = &words[..] else {
            return None;
        };
        let ends = [(from.into(), from_port.into()), (to.into(), to_port.into())];
        let mut rule = Self { protocol: protocol.into(), ends, repeats: 1, ..Self::default() };
        let mut buffer = PAYLOAD.to_owned();
        for option in options.replace("\\\\", "\\x5c").replace("\\;", "\\x3b").split(';') {
            let (keyword, argument) = option.split_once(':').unwrap_or((option, ""));
            rule.apply(&mut buffer, keyword.trim(), argument.trim());
        }
        rule.buffers.retain(|_, wishes| !wishes.steps.is_empty() || wishes.min_len > 0);
        Some(rule)
    }

    pub fn reads(&self, prefix: &str) -> bool {
        self.buffers.keys().any(|name| name.starts_with(prefix))
    }

    fn wishes(&mut self, buffer: &str) -> &mut Wishes {
        self.buffers.entry(buffer.into()).or_default()
    }

    /// `None` where the option could not be understood, which only makes a match less likely.
    fn apply(&mut self, buffer: &mut String, keyword: &str, argument: &str) -> Option<()> {
        let (negated, text) =
            argument.strip_prefix('!').map_or((false, argument), |text| (true, text.trim()));
        let text = text.strip_circumfix('"', '"').unwrap_or(text);
        let words: Vec<_> = text.split(',').map(str::trim).collect();
        let relative = words.contains(&"relative");
        match keyword {
            "sid" => self.sid = text.parse().ok()?,
            "flow" => self.to_client = words.contains(&"to_client") || words.contains(&"from_server"),
            "flowbits" if words[0] == "set" => self.sets.push((*words.get(1)?).into()),
            "flowbits" if words[0] == "isset" => self.needs.push((*words.get(1)?).into()),
            "threshold" | "detection_filter" if !text.contains("limit") => {
                let count = words.iter().find_map(|word| word.strip_prefix("count")?.trim().parse().ok());
                self.repeats = count.filter(|&count| count <= MAX_REPEATS)?;
            }
            "itype" => self.icmp[0] = text.parse().ok()?,
            "icode" => self.icmp[1] = text.parse().ok()?,
            "content" => {
                self.wishes(buffer).steps.push(Step { bytes: unescape(text), negated, ..Step::default() })
            }
            "pcre" => {
                let (pattern, flags) = text.strip_prefix('/')?.rsplit_once('/')?;
                let own = MODIFIERS.iter().find(|modifier| flags.contains(modifier.1));
                self.wishes(own.map_or(buffer, |modifier| modifier.2)).steps.push(Step {
                    regex: Some((pattern.into(), flags.into())),
                    negated,
                    relative: flags.contains('R'),
                    bounded: pattern.starts_with('^'),
                    last: pattern.ends_with('$') && !flags.contains('m'),
                    ..Step::default()
                });
            }
            "offset" | "distance" | "depth" | "within" | "startswith" | "endswith" => {
                let step = self.wishes(buffer).steps.iter_mut().rfind(|step| !step.peeks)?;
                step.relative |= matches!(keyword, "distance" | "within");
                match keyword {
                    "offset" | "distance" => step.skip = text.parse().ok()?,
                    "endswith" => step.last = true,
                    _ => step.bounded = true,
                }
            }
            "isdataat" if negated => {
                self.wishes(buffer).steps.last_mut()?.last |= relative && words[0] == "1"
            }
            "isdataat" => {
                let skip = words[0].parse().ok()?;
                let step = Step { bytes: b"a".into(), relative, skip, peeks: true, ..Step::default() };
                self.wishes(buffer).steps.push(step);
            }
            "byte_test" | "byte_jump" => {
                let (peeks, width) = (keyword == "byte_test", words[0].parse().ok()?);
                let (bytes, skip) = if peeks { (tested(width, &words)?, 3) } else { (vec![0; width], 1) };
                let skip = words.get(skip)?.parse().ok()?;
                let step = Step { bytes, relative, skip, bounded: true, peeks, ..Step::default() };
                self.wishes(buffer).steps.push(step);
            }
            "bsize" => self.wishes(buffer).min_len = least(words[0])?,
            "dsize" => self.wishes(PAYLOAD).min_len = least(words[0])?,
            "urilen" => self.wishes("http.uri").min_len = least(words[0])?,
            "dotprefix" => self.wishes(buffer).dotprefix = true,
            _ if argument.is_empty() => match MODIFIERS.iter().find(|modifier| modifier.0 == keyword) {
                Some(modifier) => {
                    let step = self.wishes(buffer).steps.pop()?;
                    self.wishes(modifier.2).steps.push(step);
                }
                None => *buffer = sticky(keyword)?,
            },
            _ => {}
        }
        Some(())
    }
}

/// The dotted spelling of a sticky buffer.
fn sticky(keyword: &str) -> Option<String> {
    let older =
        ["http_", "tls_", "dns_", "file_", "ja3_", "ssh_"].iter().any(|start| keyword.starts_with(start));
    if older && !keyword.contains('.') {
        return Some(keyword.replacen('_', ".", 1));
    }
    (keyword.contains('.') || [PAYLOAD, "base64_data"].contains(&keyword)).then(|| keyword.into())
}

/// The least number that a comparison such as `>4` or `2<>9` allows.
fn least(text: &str) -> Option<usize> {
    match text.split_once("<>").map(|(low, _)| low).or(text.strip_prefix('>')) {
        Some(low) => low.trim_start_matches('=').trim().parse().ok().map(|low: usize| low + 1),
        None => text.parse().ok(),
    }
}

/// Bytes that pass a `byte_test`.
fn tested(width: usize, words: &[&str]) -> Option<Vec<u8>> {
    let text = words.get(2)?;
    let value =
        text.strip_prefix("0x").map_or(text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()?;
    let value = match words[1] {
        ">" | "!=" | "!" => value.wrapping_add(1),
        "<" => value.saturating_sub(1),
        "!&" => 0,
        _ => value,
    };
    Some(match (words.contains(&"string"), words.contains(&"little")) {
        (true, _) if words.contains(&"hex") => format!("{value:0width$x}").into(),
        (true, _) => format!("{value:0width$}").into(),
        (false, true) => value.to_le_bytes().get(..width)?.into(),
        (false, false) => value.to_be_bytes()[8_usize.checked_sub(width)?..].into(),
    })
}

fn unescape(text: &str) -> Vec<u8> {
    let text = text.replace("\\x3b", "|3b|").replace("\\x5c", "|5c|").replace('\\', "");
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.as_bytes().to_vec(),
        _ => hex::decode(part.replace([' ', ','], "")).unwrap_or_default(),
    };
    text.split('|').enumerate().flat_map(part).collect()
}
