//! Functions that a rule applies to a buffer before it reads it.

use std::io::Read;
use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig, general_purpose};
use md5::Digest;

use crate::detect::regex::{Regex, Scratch, TooCostly};
use crate::flow::effort;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transform {
    DotPrefix,
    Domain,
    TopLevelDomain,
    StripWhitespace,
    CompressWhitespace,
    Lowercase,
    Uppercase,
    Md5,
    Sha1,
    Sha256,
    Capture(Capture),
    UrlDecode,
    Xor(Box<[u8]>),
    HeaderLowercase,
    StripPseudoHeaders,
    /// Zero bytes means all.
    FromBase64 {
        bytes: usize,
        offset: usize,
        mode: Base64Mode,
    },
    Gunzip {
        most: u64,
    },
    Inflate {
        most: u64,
    },
    /// A file's type in words, from its first bytes.
    Magic,
}

/// Keeps what the first group matched.
#[derive(Clone, Debug)]
pub struct Capture(pub Arc<Regex>);

impl PartialEq for Capture {
    fn eq(&self, other: &Self) -> bool {
        self.0.pattern == other.0.pattern
    }
}

impl Eq for Capture {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base64Mode {
    /// Stops at the first byte outside the alphabet.
    Rfc4648,
    /// Skips bytes outside the alphabet.
    Rfc2045,
    /// Decodes all or nothing.
    Strict,
}

/// C's `isspace`, which unlike Rust's includes the vertical tab.
pub fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

impl Transform {
    /// Whether the result for the first part of a buffer is the first part of the result for all of it.
    pub fn keeps_prefixes(&self) -> bool {
        use Transform::*;
        !matches!(self, Domain | TopLevelDomain | Md5 | Sha1 | Sha256 | Capture(_) | Magic)
    }

    /// Appends the result to `out`. As in Suricata, input that cannot be transformed passes unchanged.
    pub fn apply(&self, input: &[u8], out: &mut Vec<u8>, scratch: &mut Scratch) -> Result<(), TooCostly> {
        match self {
            Self::DotPrefix if input.is_empty() => {}
            Self::DotPrefix => {
                out.push(b'.');
                out.extend_from_slice(input);
            }
            Self::Domain => {
                out.extend_from_slice(psl::domain(input).as_ref().map_or(input, |d| d.as_bytes()))
            }
            Self::TopLevelDomain => {
                out.extend_from_slice(psl::suffix(input).as_ref().map_or(input, |suffix| suffix.as_bytes()));
            }
            Self::StripWhitespace => out.extend(input.iter().filter(|&&byte| !is_space(byte))),
            Self::CompressWhitespace => {
                out.extend(input.chunk_by(|&a, &b| is_space(a) && is_space(b)).map(|run| run[0]));
            }
            Self::Lowercase => out.extend(input.iter().map(u8::to_ascii_lowercase)),
            Self::Uppercase => out.extend(input.iter().map(u8::to_ascii_uppercase)),
            Self::Md5 => out.extend_from_slice(&md5::Md5::digest(input)),
            Self::Sha1 => out.extend_from_slice(&sha1::Sha1::digest(input)),
            Self::Sha256 => out.extend_from_slice(&sha2::Sha256::digest(input)),
            Self::Capture(Capture(regex)) => {
                regex.find(input, 0, scratch)?;
                out.extend_from_slice(scratch.group(1).map_or(input, |group| &input[group]));
            }
            Self::UrlDecode => url_decode(input, out),
            Self::Xor(key) => out.extend(input.iter().zip(key.iter().cycle()).map(|(byte, key)| byte ^ key)),
            Self::HeaderLowercase => lines(input).for_each(|line| {
                let (name, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
                out.extend(name.iter().map(u8::to_ascii_lowercase).chain(value.iter().copied()));
            }),
            Self::StripPseudoHeaders => out.extend(lines(input).filter(|line| line[0] != b':').flatten()),
            Self::FromBase64 { bytes, offset, mode } => {
                decode_base64(part(input, *offset, *bytes), *mode, out);
                if out.is_empty() {
                    out.extend_from_slice(input);
                }
            }
            // What was decompressed before an error is still worth inspecting.
            Self::Gunzip { most } => _ = flate2::bufread::GzDecoder::new(input).take(*most).read_to_end(out),
            Self::Inflate { most } => {
                _ = flate2::bufread::ZlibDecoder::new(input).take(*most).read_to_end(out)
            }
            Self::Magic => super::magic::describe(input, out),
        }
        // The caller pays for the input, which says nothing of what a bomb makes.
        effort::spend(out.len().saturating_sub(input.len()));
        Ok(())
    }
}

/// At most `bytes` bytes from `offset`, or all of them if `bytes` is zero.
pub fn part(data: &[u8], offset: usize, bytes: usize) -> &[u8] {
    let rest = data.get(offset..).unwrap_or_default();
    if bytes == 0 { rest } else { &rest[..bytes.min(rest.len())] }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

fn url_decode(mut input: &[u8], out: &mut Vec<u8>) {
    while let [byte, rest @ ..] = input {
        let mut decoded = [if *byte == b'+' { b' ' } else { *byte }];
        input = match rest.split_at_checked(2) {
            Some((digits, after)) if *byte == b'%' && hex::decode_to_slice(digits, &mut decoded).is_ok() => {
                after
            }
            _ => rest,
        };
        out.push(decoded[0]);
    }
}

pub fn decode_base64(input: &[u8], mode: Base64Mode, out: &mut Vec<u8>) {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_allow_trailing_bits(true)
            .with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    let in_alphabet = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');
    // One digit alone holds no whole byte.
    let mut decode =
        |digits: &[u8]| LENIENT.decode_vec(&digits[..digits.len() - usize::from(digits.len() % 4 == 1)], out);
    let result = match mode {
        Base64Mode::Rfc4648 => decode(&input[..input.iter().take_while(|byte| in_alphabet(byte)).count()]),
        Base64Mode::Rfc2045 => decode(&input.iter().copied().filter(in_alphabet).collect::<Vec<_>>()),
        Base64Mode::Strict => general_purpose::STANDARD.decode_vec(input, out),
    };
    if result.is_err() {
        out.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_transform_gives_its_documented_result() {
        let base64 = |mode| Transform::FromBase64 { bytes: 0, offset: 1, mode };
        let cases = [
            (Transform::DotPrefix, "a.org", ".a.org"),
            (Transform::Domain, "www.shop.co.uk", "shop.co.uk"),
            (Transform::TopLevelDomain, "www.shop.co.uk", "co.uk"),
            (Transform::StripWhitespace, " a\x0b\r\nb ", "ab"),
            (Transform::CompressWhitespace, "a \t b  ", "a b "),
            (Transform::UrlDecode, "a+b%41%4%zz%", "a bA%4%zz%"),
            (Transform::Xor([0x20, 0].into()), "abc", "AbC"),
            (Transform::HeaderLowercase, "Host: A:B\r\nX-Y: Z\r\n", "host: A:B\r\nx-y: Z\r\n"),
            (Transform::StripPseudoHeaders, ":path: /\r\nA: b\r\n", "A: b\r\n"),
            (Transform::Capture(Capture(Regex::new(b"=(.)", 0).unwrap())), "a=bc", "b"),
            (base64(Base64Mode::Rfc4648), "=Zm9v YmFy", "foo"),
            (base64(Base64Mode::Rfc2045), "=Zm9v YmFy", "foobar"),
            (base64(Base64Mode::Strict), "=Zm9v YmFy", "=Zm9v YmFy"),
        ];
        for (transform, input, expected) in cases {
            let mut out = Vec::new();
            transform.apply(input.as_bytes(), &mut out, &mut Scratch::default()).unwrap();
            assert_eq!(String::from_utf8_lossy(&out), expected, "{transform:?}");
        }
    }

    #[test]
    fn decompression_is_paid_for_by_what_it_makes() {
        let mut bomb = Vec::new();
        flate2::bufread::GzEncoder::new(&[0; 100_000][..], Default::default())
            .read_to_end(&mut bomb)
            .unwrap();
        effort::allow(50_000);
        Transform::Gunzip { most: 1 << 20 }.apply(&bomb, &mut Vec::new(), &mut Scratch::default()).unwrap();
        assert!(effort::allow(effort::UNLIMITED) < 0);
    }
}
