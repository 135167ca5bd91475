//! Client and server hellos, and their JA3 and JA4 fingerprints.

use std::sync::LazyLock;

use core::fmt::NumBuffer;

use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::app::record::{push_hex, push_md5};
use crate::app::{FieldId, Reader, Side};

pub const SERVER_NAME: u16 = 0;
const GROUPS: u16 = 10;
const POINT_FORMATS: u16 = 11;
const SIGNATURE_ALGORITHMS: u16 = 13;
const ALPN: u16 = 16;
pub const EARLY_DATA: u16 = 42;
const SUPPORTED_VERSIONS: u16 = 43;

#[derive(Clone, Copy, Debug)]
pub struct Hello<'a> {
    is_client: bool,
    legacy_version: u16,
    pub random: &'a [u8],
    pub session: &'a [u8],
    ciphers: &'a [u8],
    extensions: &'a [u8],
}

/// Clients send these reserved values at random, so fingerprints leave them out.
fn is_grease(value: u16) -> bool {
    value & 0x0f0f == 0x0a0a && value >> 8 == value & 0xff
}

fn values(list: &[u8]) -> impl Iterator<Item = u16> + Clone {
    list.as_chunks().0.iter().map(|&pair| u16::from_be_bytes(pair)).filter(|&value| !is_grease(value))
}

fn push_decimals(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u16>) {
    for (index, number) in numbers.into_iter().enumerate() {
        out.extend((index > 0).then_some(b'-'));
        out.extend(number.format_into(&mut NumBuffer::new()).bytes());
    }
}

fn push_hex_list(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u16>) {
    for (index, number) in numbers.into_iter().enumerate() {
        out.extend_from_slice(if index > 0 { b"," } else { b"" });
        push_hex(out, &number.to_be_bytes(), "");
    }
}

impl<'a> Hello<'a> {
    /// Takes the handshake message without its type and length.
    pub fn parse(body: &'a [u8], is_client: bool) -> Option<Self> {
        let mut reader = Reader(body);
        let (legacy_version, random) = (reader.u16()?, reader.take(32)?);
        // The drafts of TLS 1.3 before the 22nd had no session or compression in a server's hello.
        let early_draft = !is_client && (0x7f00..0x7f16).contains(&legacy_version);
        let session = if early_draft { &[] } else { reader.counted(1)? };
        let ciphers = if is_client { reader.counted(2)? } else { reader.take(2)? };
        if is_client {
            reader.counted(1)?;
        } else if !early_draft {
            reader.u8()?;
        }
        let len = reader.u16().unwrap_or(0);
        Some(Self {
            is_client,
            legacy_version,
            random,
            session,
            ciphers,
            extensions: reader.take_up_to(len.into()),
        })
    }

    pub fn extensions(&self) -> impl Iterator<Item = (u16, &'a [u8])> + use<'a> {
        let mut reader = Reader(self.extensions);
        std::iter::from_fn(move || Some((reader.u16()?, reader.counted(2)?)))
            .filter(|(kind, _)| !is_grease(*kind))
    }

    pub fn extension(&self, wanted: u16) -> Option<Reader<'a>> {
        self.extensions().find(|(kind, _)| *kind == wanted).map(|(_, data)| Reader(data))
    }

    /// The list that fills an extension, after a length of `width` bytes.
    fn list(&self, kind: u16, width: usize) -> &'a [u8] {
        self.extension(kind).and_then(|mut data| data.counted(width)).unwrap_or_default()
    }

    /// Whether a server asks for another hello (RFC 8446).
    pub fn is_retry_request(&self) -> bool {
        static MARK: LazyLock<[u8; 32]> = LazyLock::new(|| Sha256::digest("HelloRetryRequest").into());
        !self.is_client && self.random == *MARK
    }

    /// The version that a server chose, or the best that a client offers.
    pub fn version(&self) -> u16 {
        let supported = match self.extension(SUPPORTED_VERSIONS) {
            Some(_) if self.is_client => values(self.list(SUPPORTED_VERSIONS, 1)).max(),
            chosen => chosen.and_then(|mut data| data.u16()),
        };
        supported.unwrap_or(self.legacy_version)
    }

    /// The kind of name, which is zero for a host, and the name.
    pub fn server_name(&self) -> Option<(u8, &'a [u8])> {
        let mut entry = Reader::at(self.extension(SERVER_NAME)?.0, 2);
        Some((entry.u8()?, entry.counted(2)?))
    }

    pub fn protocols(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut list = Reader(self.list(ALPN, 2));
        std::iter::from_fn(move || list.counted(1))
    }

    /// JA3 for a client, JA3S for a server.
    pub fn put_ja3(&self, [hash, text]: [FieldId; 2], side: &mut Side) {
        if side.wants_any(&[hash, text]) {
            let mut written = Vec::with_capacity(512);
            self.write_ja3(&mut written);
            side.put(text, &written);
            side.build(hash, |out| push_md5(out, &written));
        }
    }

    fn write_ja3(&self, out: &mut Vec<u8>) {
        push_decimals(out, [self.legacy_version]);
        out.push(b',');
        push_decimals(out, values(self.ciphers));
        out.push(b',');
        push_decimals(out, self.extensions().map(|(kind, _)| kind));
        if self.is_client {
            out.push(b',');
            push_decimals(out, values(self.list(GROUPS, 2)));
            out.push(b',');
            push_decimals(out, self.list(POINT_FORMATS, 1).iter().map(|&format| format.into()));
        }
    }

    /// `transport` is `t` for TCP and `q` for QUIC.
    pub fn write_ja4(&self, transport: char, out: &mut Vec<u8>) {
        let mut ciphers: SmallVec<u16, 64> = values(self.ciphers).collect();
        let mut kinds: SmallVec<u16, 64> = self.extensions().map(|(kind, _)| kind).collect();
        let version = match self.version() {
            0x0304 => "13",
            0x0303 => "12",
            0x0302 => "11",
            0x0301 => "10",
            0x0300 => "s3",
            0x0002 => "s2",
            _ => "00",
        };
        let target = if kinds.contains(&SERVER_NAME) { 'd' } else { 'i' };
        out.extend(
            format!("{transport}{version}{target}{:02}{:02}", ciphers.len().min(99), kinds.len().min(99))
                .bytes(),
        );
        match self.protocols().next().and_then(|name| name.first().zip(name.last())) {
            Some((&first, &last)) if first.is_ascii_alphanumeric() && last.is_ascii_alphanumeric() => {
                out.extend([first, last])
            }
            Some((first, last)) => push_hex(out, &[first & 0xf0 | last & 0x0f], ""),
            None => out.extend(b"00"),
        }
        ciphers.sort_unstable();
        kinds.retain(|kind| ![SERVER_NAME, ALPN].contains(kind));
        kinds.sort_unstable();
        for (list, algorithms) in [(ciphers, &[][..]), (kinds, self.list(SIGNATURE_ALGORITHMS, 2))] {
            out.push(b'_');
            let start = out.len();
            push_hex_list(out, list);
            out.extend_from_slice(if algorithms.is_empty() { b"" } else { b"_" });
            push_hex_list(out, values(algorithms));
            let digest = if out.len() > start { Sha256::digest(&out[start..]) } else { Default::default() };
            out.truncate(start);
            push_hex(out, &digest[..6], "");
        }
    }
}
