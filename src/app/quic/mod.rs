//! QUIC, up to the hellos in its Initial packets. Each packet with a long header is a transaction.

mod google;
mod keys;
#[cfg(test)]
mod tests;

use keys::Keys;

use super::record::push_md5;
use super::tls::hello::Hello;
use super::*;
use crate::flow::effort;

pub(super) static QUIC: Protocol =
    Protocol::over_udp(&["quic"], probe).served_on(443).parsed(FIELDS, Framed::<Quic>::start, describe);

const VERSION_2: u32 = 0x6b33_43cf;
/// The longest hello that is put together.
const MAX_HELLO: usize = 64 << 10;
/// The most connections on one tuple whose keys are remembered.
const MAX_CONNECTIONS: usize = 8;
/// Of deriving keys and trying them on a packet.
const KEYS_EFFORT: usize = 2000;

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
    let Some(version) = version_of(opening.bytes) else { return Guess::No };
    let is_known = matches!(version, 1 | VERSION_2 | 0xff00_0000..=0xff00_00ff | 0xface_b000..=0xface_b0ff);
    let is_whole = || Packet::parse(&mut Reader(opening.bytes), version).is_some();
    Guess::when(google::is_google(version) || (is_known || opening.uses_port(&[80, 443])) && is_whole())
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
    /// The offset of `bytes`, which follow the hellos that have been read.
    start: usize,
    hellos: u8,
}

impl Crypto {
    /// False if the data lies past the limit.
    fn add(&mut self, offset: usize, data: &[u8]) -> bool {
        let data = Reader::at(data, self.start.saturating_sub(offset)).0;
        let offset = offset.saturating_sub(self.start);
        let end = offset + data.len();
        if end > MAX_HELLO {
            return false;
        }
        self.bytes.resize(end.max(self.bytes.len()), 0);
        self.arrived.resize(self.bytes.len(), false);
        for ((byte, arrived), new) in
            self.bytes[offset..].iter_mut().zip(&mut self.arrived[offset..]).zip(data)
        {
            (*byte, *arrived) = (if *arrived { *byte } else { *new }, true);
        }
        true
    }

    fn frames(&mut self, frames: &[u8], fits: &mut bool) -> Option<()> {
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
                6 => *fits &= self.add(variable(reader)?, counted(reader)?),
                0x1c => break,
                _ => return None,
            }
        }
        Some(())
    }

    /// Takes out the next handshake message, once it is whole.
    fn next_hello(&mut self) -> Option<Vec<u8>> {
        let len = 4 + Reader::at(&self.bytes, 1).counted(3)?.len();
        (!self.arrived[..len].contains(&false)).then(|| {
            (self.start, self.hellos, self.arrived) =
                (self.start + len, self.hellos + 1, self.arrived.split_off(len));
            let rest = self.bytes.split_off(len);
            std::mem::replace(&mut self.bytes, rest)
        })
    }
}

#[derive(Default)]
struct Connection {
    /// The connection id that the keys come from.
    id: Vec<u8>,
    crypto: [Crypto; 2],
    /// In the client's first hello.
    name: Vec<u8>,
}

impl Connection {
    fn is_greeted(&self) -> bool {
        self.crypto.iter().all(|crypto| crypto.hellos > 0)
    }

    fn read_first(&mut self, direction: Direction, frames: &[u8], side: &mut Side) {
        let (crypto, mut fits) = (&mut self.crypto[direction.index()], true);
        side.raise_if(crypto.frames(frames, &mut fits).is_none(), "error_on_data");
        if !fits {
            side.exceed("crypto_frag_too_long");
        }
        let Some(message) = crypto.next_hello() else { return };
        match Hello::parse(&message[4..], direction == ToServer) {
            Some(hello) => {
                hello.server_name().into_iter().for_each(|(_, name)| self.name = name.into());
                read_hello(direction, &hello, side)
            }
            None => side.raise("error_on_data"),
        }
    }

    /// A server may ask for a second hello. Returns its name, if that is another.
    fn read_second(&mut self, frames: &[u8]) -> Option<Vec<u8>> {
        let crypto = Some(&mut self.crypto[ToServer.index()]).filter(|crypto| crypto.hellos == 1)?;
        crypto.frames(frames, &mut true);
        let message = crypto.next_hello()?;
        let (_, name) = Hello::parse(&message[4..], true)?.server_name()?;
        (name != self.name).then(|| name.into())
    }
}

/// A client may open another connection on the same tuple at any time, so the parser never finishes.
#[derive(Default)]
struct Quic {
    /// Oldest first.
    connections: Vec<Connection>,
}

impl Messages for Quic {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let mut reader = Reader(bytes);
        while let Some(version) = version_of(reader.0).filter(|_| ledger.is_running()) {
            if google::is_google(version) {
                google::read_hello(version, bytes, open_transaction(direction, version, ledger));
                return;
            }
            let Some(packet) = Packet::parse(&mut reader, version) else {
                if !self.is_quiet() {
                    ledger.raise(direction, "error_on_header");
                }
                return;
            };
            if let Some(at) = packet.initial {
                self.initial(direction, version, &packet, at, ledger);
            }
        }
    }

    fn held(&self) -> usize {
        let held = |connection: &Connection| {
            let crypto: usize = connection.crypto.iter().map(|crypto| 2 * crypto.bytes.capacity()).sum();
            size_of::<Connection>() + connection.name.len() + crypto
        };
        self.connections.iter().map(held).sum()
    }
}

impl Quic {
    /// Once both ends have said hello, only a new hello is worth a transaction.
    fn is_quiet(&self) -> bool {
        self.connections.last().is_some_and(Connection::is_greeted)
    }

    fn initial(
        &mut self,
        direction: Direction,
        version: u32,
        packet: &Packet,
        at: usize,
        ledger: &mut Ledger,
    ) {
        if direction == ToClient {
            if self.is_quiet() {
                return;
            }
            if !ledger.wants(direction, &[EVENT, JA3S, JA3S_STRING]) {
                open_transaction(direction, version, ledger);
                return self
                    .connections
                    .iter_mut()
                    .for_each(|known| known.crypto[direction.index()].hellos = 1);
            }
        }
        let open = |id: &[u8]| Keys::new(version, id, direction).open(packet.bytes, at);
        let known = self.connections.iter().enumerate().rev().find_map(|(index, connection)| {
            effort::spend(KEYS_EFFORT);
            Some((index, open(&connection.id)?))
        });
        // A client also starts afresh, with other keys, after a retry.
        let opened = known.or_else(|| {
            let frames = (direction == ToServer).then(|| open(packet.destination))??;
            Some((self.add(packet.destination, ledger), frames))
        });
        let Some((index, frames)) = opened else {
            if !self.is_quiet() {
                open_transaction(direction, version, ledger).raise("failed_decrypt");
            }
            return;
        };
        let connection = &mut self.connections[index];
        if connection.crypto[direction.index()].hellos == 0 {
            return connection.read_first(direction, &frames, open_transaction(direction, version, ledger));
        }
        let name = (direction == ToServer).then(|| connection.read_second(&frames)).flatten();
        if name.is_some() || !connection.is_greeted() {
            let side = open_transaction(direction, version, ledger);
            name.into_iter().for_each(|name| side.keep(SNI, &name));
        }
    }

    /// Returns its index. A hello that is forgotten half read could be finished unseen.
    fn add(&mut self, id: &[u8], ledger: &mut Ledger) -> usize {
        if self.connections.len() == MAX_CONNECTIONS {
            let read = self.connections.iter().position(|known| known.crypto[ToServer.index()].hellos > 0);
            self.connections.remove(read.unwrap_or(0));
            if read.is_none() {
                ledger.limits_hit += 1;
                ledger.message(ToServer).blind();
            }
        }
        self.connections.reserve_exact(1);
        self.connections.push(Connection { id: id.into(), ..Connection::default() });
        self.connections.len() - 1
    }
}

fn open_transaction(direction: Direction, version: u32, ledger: &mut Ledger) -> &mut Side {
    let side = ledger.message(direction);
    side.keep(VERSION, &version.to_be_bytes());
    side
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
