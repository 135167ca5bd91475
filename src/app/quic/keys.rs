//! The protection of Initial packets, whose keys anyone can derive (RFC 9001, RFC 9369).

use aes::Aes128;
use aes::cipher::{BlockCipherEncrypt, KeyInit};
use aes_gcm::{AeadInOut, Aes128Gcm};
use hkdf::Hkdf;
use sha2::Sha256;

use super::VERSION_2;
use crate::app::{Direction, Reader};

pub const TAG: usize = 16;

pub struct Keys {
    pub payload: Aes128Gcm,
    iv: [u8; 12],
    header: Aes128,
}

fn salt(version: u32) -> &'static [u8; 20] {
    match version {
        VERSION_2 => b"\x0d\xed\xe3\xde\xf7\x00\xa6\xdb\x81\x93\x81\xbe\x6e\x26\x9d\xcb\xf9\xbd\x2e\xd9",
        0xff00_001d..=0xff00_0020 => {
            b"\xaf\xbf\xec\x28\x99\x93\xd2\x4c\x9e\x97\x86\xf1\x9c\x61\x11\xe0\x43\x90\xa8\x99"
        }
        0xff00_0017..=0xff00_001c | 0xface_b002 => {
            b"\xc3\xee\xf7\x12\xc7\x2e\xbb\x5a\x11\xa7\xd2\x43\x2b\xb4\x63\x65\xbe\xf9\xf5\x02"
        }
        _ => b"\x38\x76\x2c\xf7\xf5\x59\x34\xb3\x4d\x17\x9a\xe6\xa4\xc8\x0c\xad\xcc\xbb\x7f\x0a",
    }
}

fn expand<const N: usize>(secret: &Hkdf<Sha256>, label: [&str; 2]) -> [u8; N] {
    let (mut out, [first, second]) = ([0; N], label.map(str::as_bytes));
    let start = [0, N as u8, (6 + first.len() + second.len()) as u8];
    secret.expand_multi_info(&[&start, b"tls13 ", first, second, &[0]], &mut out).expect("it is short");
    out
}

impl Keys {
    /// Takes the connection id that the client first sent to.
    pub fn new(version: u32, connection: &[u8], direction: Direction) -> Self {
        let initial = Hkdf::<Sha256>::new(Some(salt(version)), connection);
        let secret: [u8; 32] = expand(&initial, [["client", "server"][direction.index()], " in"]);
        let secret = Hkdf::<Sha256>::from_prk(&secret).expect("it is as long as a digest");
        let prefix = if version == VERSION_2 { "quicv2" } else { "quic" };
        Self {
            payload: Aes128Gcm::new(&expand::<16>(&secret, [prefix, " key"]).into()),
            iv: expand(&secret, [prefix, " iv"]),
            header: Aes128::new(&expand::<16>(&secret, [prefix, " hp"]).into()),
        }
    }

    /// What hides a packet's first byte and its number, which starts at `at`.
    pub fn mask(&self, packet: &[u8], at: usize) -> Option<[u8; 16]> {
        let mut block = Reader::at(packet, at + 4).array::<16>()?.into();
        self.header.encrypt_block(&mut block);
        Some(block.into())
    }

    pub fn nonce(&self, number: &[u8]) -> [u8; 12] {
        let mut nonce = self.iv;
        nonce.iter_mut().rev().zip(number.iter().rev()).for_each(|(byte, digit)| *byte ^= digit);
        nonce
    }

    /// The frames of a packet whose number starts at `at`.
    pub fn open(&self, packet: &[u8], at: usize) -> Option<Vec<u8>> {
        let mask = self.mask(packet, at)?;
        let first = packet[0] ^ mask[0] & 0x0f;
        let (header, sealed) = packet.split_at(at + 1 + usize::from(first & 3));
        let (mut header, (frames, tag)) = (header.to_vec(), sealed.split_last_chunk::<TAG>()?);
        header[0] = first;
        header[at..].iter_mut().zip(&mask[1..]).for_each(|(byte, mask)| *byte ^= mask);
        let (mut frames, nonce) = (frames.to_vec(), self.nonce(&header[at..]).into());
        self.payload
            .decrypt_inout_detached(&nonce, &header, frames.as_mut_slice().into(), &(*tag).into())
            .ok()?;
        Some(frames)
    }
}
