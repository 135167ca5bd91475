//! QUIC, up to the hellos in its Initial packets. Each packet with a long header is a transaction.

mod google;
mod keys;
#[cfg(test)]
mod tests;

use keys::Keys;

use super::record::push_md5;
use super::tls::hello::Hello;
use super::*;

pub(super) static QUIC: Protocol =
    Protocol::over_udp(&["quic"], probe).parsed(FIELDS, Framed::<Quic>::start, describe);

const VERSION_2: u32 = 0x6b33_43cf;
/// The longest hello that is put together.
const MAX_HELLO: usize = 64 << 10;

fields! {
    events ["failed_decrypt" "error_on_data" "error_on_header" "crypto_frag_too_long"];
    VERSION = buffer(&["quic.version"]).logged();
    SNI = buffer(&["quic.sni"]).request().logged();
    USER_AGENT = buffer(&["quic.ua"]).request().logged();
    CYU = multi(&["quic.cyu.hash"]).request().logged();
    CYU_STRING = multi(&["quic.cyu.string"]).request().logged();
    JA3 = buffer(&["ja3.hash", "ja3_hash"]).request().logged();
    JA3_STRING = buffer(&["ja3.string", "ja3_string"]).request().logged();
    JA3S = buffer(&["ja3s.hash"]).response().logged();
    JA3S_STRING = buffer(&["ja3s.string"]).response().logged();
    JA4 = buffer(&["ja4.hash", "ja4_hash"]).request();
}

/// The version in a long header, or in the public header of Google's versions up to 43.
fn version_of(packet: &[u8]) -> Option<u32> {
    match packet.first()? {
        0x80.. => Reader::at(packet, 1).u32(),
        first => {
            Reader::at(packet, 9).u32().filter(|&version| first & 0x49 == 9 && google::is_google(version))
        }
    }
}

fn probe(opening: &Opening) -> Guess {
    let Some(version) = version_of(opening.bytes) else { return opening.unknown_unless_to(443) };
    let is_known = matches!(version, 1 | VERSION_2 | 0xff00_0000..=0xff00_00ff | 0xface_b000..=0xface_b0ff);
    let is_whole = || Packet::parse(&mut Reader(opening.bytes), version).is_some();
    Guess::when(google::is_google(version) || (is_known || opening.uses_port(&[80, 443])) && is_whole())
        .or(opening.unknown_unless_to(443))
}

fn variable(reader: &mut Reader) -> Option<usize> {
    let width = 1 << (reader.0.first()? >> 6);
    Some((reader.number(width)? & !(3 << (width * 8 - 2))) as usize)
}

fn counted<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    variable(reader).and_then(|len| reader.take(len))
}

struct Packet<'a> {
    bytes: &'a [u8],
    destination: &'a [u8],
    /// Where the number starts, if it is an Initial packet.
    initial: Option<usize>,
}

impl<'a> Packet<'a> {
    fn parse(reader: &mut Reader<'a>, version: u32) -> Option<Self> {
        let all = reader.0;
        let kind = (reader.u8()? >> 4).wrapping_sub((version == VERSION_2).into()) & 3;
        let (destination, source) = (reader.skip(4).counted(1)?, reader.counted(1)?);
        if destination.len().max(source.len()) > 20 {
            return None;
        }
        // Version negotiations and retries fill their datagram.
        if version == 0 || kind == 3 {
            *reader = Reader::default();
            return Some(Self { bytes: all, destination, initial: None });
        }
        if kind == 0 {
            counted(reader)?;
        }
        let protected = counted(reader)?.len();
        let bytes = &all[..all.len() - reader.0.len()];
        Some(Self { bytes, destination, initial: (kind == 0).then_some(bytes.len() - protected) })
    }
}

/// One direction's CRYPTO frames, which clients shuffle on purpose.
#[derive(Default)]
struct Crypto {
    bytes: Vec<u8>,
    arrived: Vec<bool>,
    read: bool,
}

impl Crypto {
    fn add(&mut self, offset: usize, data: &[u8], side: &mut Side) {
        let end = offset + data.len();
        if end > MAX_HELLO {
            return side.exceed("crypto_frag_too_long");
        }
        self.bytes.resize(end.max(self.bytes.len()), 0);
        self.arrived.resize(self.bytes.len(), false);
        for ((byte, arrived), new) in
            self.bytes[offset..].iter_mut().zip(&mut self.arrived[offset..]).zip(data)
        {
            (*byte, *arrived) = (if *arrived { *byte } else { *new }, true);
        }
    }

    fn frames(&mut self, frames: &[u8], side: &mut Side) -> Option<()> {
        let reader = &mut Reader(frames);
        let pass =
            |reader: &mut Reader, count: usize| (0..count).try_for_each(|_| variable(reader).map(drop));
        while let Some(kind) = reader.u8() {
            match kind {
                0 => drop(reader.take(reader.0.iter().take_while(|&&byte| byte == 0).count())),
                1 => {}
                2 | 3 => {
                    pass(reader, 2)?;
                    let ranges = variable(reader)?;
                    pass(reader, 1 + 2 * ranges + 3 * usize::from(kind - 2))?;
                }
                6 => self.add(variable(reader)?, counted(reader)?, side),
                0x1c => break,
                _ => return None,
            }
        }
        Some(())
    }

    /// The first handshake message's body, once it is whole.
    fn hello(&self) -> Option<&[u8]> {
        let body = Reader::at(&self.bytes, 1).counted(3)?;
        (!self.arrived[..4 + body.len()].contains(&false)).then_some(body)
    }
}

#[derive(Default)]
struct Quic {
    /// The connection id that the keys come from.
    connection: Vec<u8>,
    crypto: [Crypto; 2],
}

impl Messages for Quic {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let mut reader = Reader(bytes);
        while let Some(version) = version_of(reader.0) {
            if google::is_google(version) {
                let side = ledger.message(direction);
                side.keep(VERSION, &version.to_be_bytes());
                google::read_hello(version, bytes, side);
                return;
            }
            let Some(packet) = Packet::parse(&mut reader, version) else {
                return ledger.raise(direction, "error_on_header");
            };
            if let Some(at) = packet.initial {
                self.initial(direction, version, &packet, at, ledger);
            }
            if self.crypto.iter().all(|crypto| crypto.read) {
                return ledger.phase = Phase::Finished;
            }
        }
    }

    fn held(&self) -> usize {
        self.crypto.iter().map(|crypto| 2 * crypto.bytes.capacity()).sum()
    }
}

impl Quic {
    fn initial(
        &mut self,
        direction: Direction,
        version: u32,
        packet: &Packet,
        at: usize,
        ledger: &mut Ledger,
    ) {
        let is_read = ledger.wants(direction, &[EVENT, SNI, JA3, JA3_STRING, JA3S, JA3S_STRING, JA4]);
        let side = ledger.message(direction);
        side.keep(VERSION, &version.to_be_bytes());
        if direction == ToClient && !is_read {
            return self.crypto[direction.index()].read = true;
        }
        let open = |connection: &[u8]| Keys::new(version, connection, direction).open(packet.bytes, at);
        let mut frames =
            Some(&self.connection).filter(|known| !known.is_empty()).and_then(|known| open(known));
        // A client starts afresh, with other keys, after a retry.
        if frames.is_none() && direction == ToServer {
            frames = open(packet.destination);
            if frames.is_some() {
                (self.connection, self.crypto) = (packet.destination.into(), Default::default());
            }
        }
        let Some(frames) = frames else { return side.raise("failed_decrypt") };
        let crypto = &mut self.crypto[direction.index()];
        if crypto.read {
            return;
        }
        if crypto.frames(&frames, side).is_none() {
            side.raise("error_on_data");
        }
        if let Some(body) = crypto.hello() {
            match Hello::parse(body, direction == ToServer) {
                Some(hello) => read_hello(direction, &hello, side),
                None => side.raise("error_on_data"),
            }
            *crypto = Crypto { read: true, ..Crypto::default() };
        }
    }
}

fn read_hello(direction: Direction, hello: &Hello, side: &mut Side) {
    hello.server_name().into_iter().for_each(|(_, name)| side.keep(SNI, name));
    hello.put_ja3([[JA3, JA3_STRING], [JA3S, JA3S_STRING]][direction.index()], side);
    side.build(JA4, |out| hello.write_ja4('q', out));
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    match side.bytes(VERSION).and_then(|bytes| Reader(bytes).u32()) {
        Some(version) if google::is_google(version) => record.text("version", side.bytes(VERSION)),
        version => record.set("version", version.map(|version| format!("{version:x}"))),
    }
    record.texts(side, &[("sni", SNI), ("ua", USER_AGENT), ("ja4", JA4)]);
    for (key, hash, text) in [("ja3", JA3, JA3_STRING), ("ja3s", JA3S, JA3S_STRING), ("cyu", CYU, CYU_STRING)]
    {
        record.set(key, Record::of(|print| print.texts(side, &[("hash", hash), ("string", text)])));
    }
}
