//! Splits a request target, and normalises it as Suricata's default HTTP personality does.

use crate::app::head::{hex_byte, leading_number, split, trim};

#[derive(Clone, Copy, Debug, Default)]
pub struct Authority<'a> {
    pub host: &'a [u8],
    pub port: Option<&'a [u8]>,
}

impl<'a> Authority<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        let bracket =
            if text.starts_with(b"[") { text.iter().position(|&byte| byte == b']') } else { Some(0) };
        match bracket.and_then(|from| split(&text[from..], b':')) {
            Some((_, port)) => {
                Self { host: trim(&text[..text.len() - port.len() - 1]), port: Some(trim(port)) }
            }
            None => Self { host: text, port: None },
        }
    }

    pub fn port_number(&self) -> Option<u16> {
        let digits = self.port.filter(|port| port.iter().all(u8::is_ascii_digit))?;
        u16::try_from(leading_number(digits, 10)?).ok().filter(|&port| port > 0)
    }

    pub fn has_bad_port(&self) -> bool {
        self.port.is_some() && self.port_number().is_none()
    }

    pub fn is_valid(&self) -> bool {
        let is_label = |label: &[u8]| {
            (1..64).contains(&label.len())
                && label
                    .iter()
                    .all(|byte| matches!(byte, b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_'))
        };
        let valid_host = match self.host {
            [b'[', address @ .., b']'] => {
                str::from_utf8(address).is_ok_and(|text| text.parse::<std::net::Ipv6Addr>().is_ok())
            }
            name => name.len() < 256 && name.trim_suffix(b".").split(|&byte| byte == b'.').all(is_label),
        };
        valid_host && !self.has_bad_port()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Target<'a> {
    pub authority: Option<Authority<'a>>,
    pub path: &'a [u8],
    /// The query and the fragment, with their marks.
    pub tail: &'a [u8],
}

impl<'a> Target<'a> {
    pub fn parse(mut text: &'a [u8], is_connect: bool) -> Self {
        if is_connect {
            return Self { authority: Some(Authority::parse(text)), ..Self::default() };
        }
        let mut authority = None;
        if let Some((_, rest)) =
            Some(text).filter(|text| !text.starts_with(b"/")).and_then(|text| split(text, b':'))
        {
            text = rest;
            if let Some(rest) = rest.strip_prefix(b"//").filter(|rest| !rest.starts_with(b"/")) {
                let server;
                (server, text) = rest.split_at(memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len()));
                authority = Some(Authority::parse(split(server, b'@').map_or(server, |(_, host)| host)));
            }
        }
        let (path, tail) = text.split_at(memchr::memchr2(b'?', b'#', text).unwrap_or(text.len()));
        Self { authority, path, tail }
    }

    pub fn write_normal(&self, out: &mut Vec<u8>) {
        self.write_path(out);
        let mut rest = self.tail;
        while let Some(at) = memchr::memchr(b'%', rest) {
            out.extend_from_slice(&rest[..at]);
            let decoded = hex_byte(&rest[at + 1..]);
            out.push(decoded.unwrap_or(b'%'));
            rest = &rest[at + if decoded.is_some() { 3 } else { 1 }..];
        }
        out.extend_from_slice(rest);
    }

    pub fn write_path(&self, out: &mut Vec<u8>) {
        let odd_byte = self
            .path
            .iter()
            .fold(false, |odd, &byte| odd | (byte == b'%') | (byte == b'\\') | (byte >= 0x80));
        let pairs = self.path.iter().zip(self.path.iter().skip(1));
        let odd_pair = pairs.fold(false, |odd, (&first, &next)| odd | (first == b'/') & (next | 1 == b'/'));
        if !odd_byte && !odd_pair && !self.path.starts_with(b".") {
            return out.extend_from_slice(self.path);
        }
        remove_dot_segments(&narrow(&unescape_path(self.path)), out);
    }
}

fn unescape_path(mut path: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(path.len());
    while let [first, rest @ ..] = path {
        let wide = || match rest {
            [b'u' | b'U', digits @ ..] => {
                Some(best_fit(u32::from(hex_byte(digits)?) << 8 | u32::from(hex_byte(&digits[2..])?)))
            }
            _ => None,
        };
        let escape =
            (*first == b'%').then(|| hex_byte(rest).map(|byte| (byte, 2)).or_else(|| Some((wide()?, 5))));
        let (byte, used) = escape.flatten().unwrap_or((*first, 0));
        path = &rest[used..];
        let byte = if byte == b'\\' { b'/' } else { byte };
        if byte != b'/' || out.last() != Some(&b'/') {
            out.push(byte);
        }
    }
    out
}

/// Turns each UTF-8 sequence, overlong ones too, into the one byte that a lenient server would take.
fn narrow(mut text: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(text.len());
    while let [first, rest @ ..] = text {
        let wanted = match first {
            0xc0..=0xf7 => first.leading_ones() as usize - 1,
            _ => 0,
        };
        let found = rest.iter().take(wanted).take_while(|&byte| byte >> 6 == 2).count();
        let code = rest[..found]
            .iter()
            .fold(u32::from(first & 0x3f >> wanted), |code, byte| code << 6 | u32::from(byte & 0x3f));
        out.push(match first {
            0..0x80 => *first,
            _ if wanted == 0 || found < wanted => b'?',
            _ => best_fit(code),
        });
        text = &rest[found..];
    }
    out
}

/// The base letters of U+0100 to U+017F.
const LATIN_EXTENDED: &[u8; 128] =
    b"AaAaAaCcCcCcCcDd?dEeEeEeEeEeGgGgGgGgHhHhIiIiIiIiIi??JjKk?LlLlLl??LlNnNnNn???OoOoOo\
    ??RrRrRrSsSsSs??TtTtTtUuUuUuUuUuUuWwYy?ZzZz???";

fn best_fit(code: u32) -> u8 {
    match code {
        0..0x100 => code as u8,
        0x100..0x180 => LATIN_EXTENDED[code as usize - 0x100],
        0x2044 | 0x2215 => b'/',
        0x2216 => b'\\',
        0xff01..=0xff5e => (code - 0xff00 + 0x20) as u8,
        _ => b'?',
    }
}

/// As RFC 3986 has it, except that a dot segment at the end leaves no slash behind.
fn remove_dot_segments(mut path: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    while let Some(rest) = path.strip_prefix(b"../").or_else(|| path.strip_prefix(b"./")) {
        path = rest;
    }
    let mut after_dots = false;
    while !(path.is_empty() || after_dots && path == b"/") {
        let segment;
        (segment, path) =
            path.split_at(split(&path[1..], b'/').map_or(path.len(), |(name, _)| name.len() + 1));
        after_dots = matches!(segment, b"/." | b"/.." | b"." | b"..");
        if segment == b"/.." {
            out.truncate(start + memchr::memrchr(b'/', &out[start..]).unwrap_or(0));
        } else if !after_dots {
            out.extend_from_slice(segment);
        }
    }
}
