//! NFS 2 to 4 over TCP and UDP. A file that is read or written is a transaction, and before
//! version 4 so is every other call.

mod four;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::argument::{choice, comparison, integer, negation};
use super::file::Transfer;
use super::ledger::MAX_OPEN;
use super::record::name_of;
use super::*;

pub(super) static NFS: Protocol =
    Protocol::over_tcp(&["nfs"], probe).and_udp().parsed(FIELDS, Framed::<Nfs>::start, describe).with(&[
        Predicate { names: &["nfs.version", "nfs_version"], field: VERSION, compile: inclusive },
        Predicate { names: &["nfs_procedure", "nfs.procedure"], field: PROCEDURE, compile: inclusive },
    ]);

const PROGRAM: u32 = 100_003;
const READ: u32 = 6;
const WRITE: u32 = 7;
const COMMIT: u32 = 21;
/// The most file names that are remembered.
const MAX_NAMES: usize = 4096;
/// The longest name or handle.
const MAX_NAME: usize = 1024;

#[rustfmt::skip]
const PROCEDURES: &[(&str, u64)] = &[
    ("NULL", 0), ("GETATTR", 1), ("SETATTR", 2), ("LOOKUP", 3), ("ACCESS", 4), ("READLINK", 5), ("READ", 6), ("WRITE", 7),
    ("CREATE", 8), ("MKDIR", 9), ("SYMLINK", 10), ("MKNOD", 11), ("REMOVE", 12), ("RMDIR", 13), ("RENAME", 14),
    ("LINK", 15), ("READDIR", 16), ("READDIRPLUS", 17), ("FSSTAT", 18), ("FSINFO", 19), ("PATHCONF", 20), ("COMMIT", 21),
];

fields! {
    events ["malformed_data" "non_existing_version" "unsupported_version" "too_many_transactions"];
    files [true, true];
    VERSION = hidden(&["nfs version"]);
    PROCEDURE = hidden(&["procedure"]);
    PATH = hidden(&["path"]);
    RPC_PDU = frame(&["rpc.pdu"]);
    RPC_HEADER = frame(&["rpc.hdr"]);
    RPC_DATA = frame(&["rpc.data"]);
    PDU = frame(&["nfs.pdu"]);
    CREDENTIALS = frame(&["rpc.creds"]).request();
    STATUS = frame(&["nfs.status"]).response();
    STATUS_4 = frame(&["nfs4.status"]).response();
    HEADER_4 = frame(&["nfs4.hdr"]);
    OPERATIONS_4 = frame(&["nfs4.ops"]);
    PDU_4 = frame(&["nfs4.pdu"]);
}

/// Unlike other ranges, these keywords' include their ends.
fn inclusive(text: &str) -> Result<Test, String> {
    if let Some((low, high)) = text.split_once("<>").or(text.split_once('-')) {
        let range = integer(low)?..=integer(high)?;
        return Ok(Box::new(move |value, _| range.contains(&value.number)));
    }
    let (negated, name) = negation(text);
    if let Ok(number) = choice(PROCEDURES, name) {
        return Ok(Box::new(move |value, _| (value.number == number) != negated));
    }
    let holds = comparison(text)?;
    Ok(Box::new(move |value, _| holds(value.number)))
}

fn probe(opening: &Opening) -> Guess {
    let mut reader = Reader::at(opening.bytes, if opening.tcp { 8 } else { 4 });
    match [(); 4].map(|()| reader.u32()) {
        [Some(0), Some(2), Some(PROGRAM), Some(2..=4)] => opening.sent(ToServer),
        [.., None] if opening.uses_port(&[2049]) => Guess::NeedMore,
        _ => Guess::No,
    }
}

/// Bytes after their length, padded to a multiple of four.
fn opaque<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    let len = reader.u32()? as usize;
    let bytes = reader.take_up_to(len);
    reader.skip(len.wrapping_neg() % 4);
    Some(bytes)
}

fn name(reader: &mut Reader) -> Option<Vec<u8>> {
    opaque(reader).map(|bytes| Reader(bytes).take_up_to(MAX_NAME).into())
}

/// Passes over a value of `len` bytes that a flag says is there.
fn optional(reader: &mut Reader, len: usize) -> Option<()> {
    reader.u32().and_then(|flag| reader.take(if flag == 0 { 0 } else { len })).map(drop)
}

fn note_frames(direction: Direction, version: u32, body: &[u8], ledger: &mut Ledger) {
    if version == 4 {
        ledger.frames(direction, [PDU_4, HEADER_4, OPERATIONS_4], body, 8);
    } else {
        ledger.frame(direction, PDU, body);
    }
    ledger.frame(direction, if version == 4 { STATUS_4 } else { STATUS }, Reader(body).take_up_to(4));
}

/// What the reply to a call needs to know.
#[derive(Default)]
struct Call {
    version: u32,
    procedure: u32,
    handle: Vec<u8>,
    name: Vec<u8>,
    offset: u64,
}

#[derive(Default)]
struct Nfs {
    calls: BTreeMap<u32, Call>,
    names: BTreeMap<Vec<u8>, Vec<u8>>,
    files: [BTreeMap<Vec<u8>, Transfer>; 2],
    /// The fragments of a record so far.
    fragments: [Vec<u8>; 2],
}

impl Messages for Nfs {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match Reader(bytes).u32() {
            None => Extent::NeedMore,
            Some(mark) if mark << 1 >> 26 != 0 => Extent::Invalid,
            Some(mark) => Extent::Whole(4 + (mark << 1 >> 1) as usize),
        }
    }

    fn resumes_at(&self, bytes: &[u8]) -> bool {
        // A call of RPC 2, or a reply that is accepted or denied.
        matches!(Reader::at(bytes, 8).number(8), Some(2 | 0x1_0000_0000 | 0x1_0000_0001))
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        ledger.frames(direction, [RPC_PDU, RPC_HEADER, RPC_DATA], bytes, 28);
        let (earlier, is_last) = (&mut self.fragments[direction.index()], bytes[0] >= 0x80);
        if is_last && earlier.is_empty() {
            return self.record(direction, &bytes[4..], ledger);
        }
        earlier.extend_from_slice(Reader::at(bytes, 4).take_up_to(framing::MAX_MESSAGE - earlier.len()));
        if is_last {
            ledger.limits_hit += u32::from(earlier.len() == framing::MAX_MESSAGE);
            let record = std::mem::take(earlier);
            self.record(direction, &record, ledger);
        }
    }

    fn datagram(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        ledger.frames(direction, [RPC_PDU, RPC_HEADER, RPC_DATA], bytes, 24);
        self.record(direction, bytes, ledger);
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
    }

    fn interrupt(&mut self, direction: Direction, _: &mut Ledger) {
        self.fragments[direction.index()] = Vec::new();
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        std::mem::take(&mut self.files[direction.index()])
            .into_values()
            .for_each(|file| file.close(false, ledger));
    }

    fn held(&self) -> usize {
        let entries =
            self.calls.len() + self.names.len() + self.files.iter().map(BTreeMap::len).sum::<usize>();
        entries * 256 + self.fragments.iter().map(Vec::capacity).sum::<usize>()
    }
}

impl Nfs {
    fn record(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let mut reader = Reader(bytes);
        let outcome = match (direction, reader.u32(), reader.u32()) {
            (ToServer, Some(number), Some(0)) => self.call(number, reader, ledger),
            (ToClient, Some(number), Some(1)) => self.reply(number, reader, ledger),
            // Version 4 lets the server call its client.
            (_, _, kind) => kind.filter(|&kind| kind < 2).map(drop),
        };
        if outcome.is_none() {
            self.invalid(direction, ledger);
        }
    }

    fn call(&mut self, number: u32, mut body: Reader, ledger: &mut Ledger) -> Option<()> {
        let (program, version, procedure) = (body.skip(4).u32()?, body.u32()?, body.u32()?);
        let (flavour, credentials, _) = (body.u32()?, opaque(&mut body)?, opaque(body.skip(4))?);
        ledger.frame(ToServer, CREDENTIALS, credentials);
        // Kerberos may have encrypted the arguments or wrapped them in a checksum.
        let service = Reader::at(credentials, 12).u32().filter(|_| flavour == 6).unwrap_or(1);
        if program != PROGRAM || procedure == 0 || service > 2 {
            return Some(());
        }
        body.skip(if service == 2 { 8 } else { 0 });
        note_frames(ToServer, version, body.0, ledger);
        let mut call = Call { version, procedure, ..Call::default() };
        match version {
            2 | 3 => self.arguments(&mut call, body, ledger)?,
            4 => self.compound(ToServer, &mut call, body, ledger)?,
            1 => ledger.raise(ToServer, "unsupported_version"),
            _ => ledger.raise(ToServer, "non_existing_version"),
        }
        if self.calls.len() == 8 * MAX_OPEN && self.calls.pop_first().is_some() {
            ledger.message(ToServer).exceed("too_many_transactions");
        }
        self.calls.insert(number, call);
        Some(())
    }

    fn arguments(&mut self, call: &mut Call, mut body: Reader, ledger: &mut Ledger) -> Option<()> {
        call.handle = if call.version == 2 { body.take(32)?.into() } else { name(&mut body)? };
        match (call.version, call.procedure) {
            (2, READ) => call.offset = body.u32()?.into(),
            (3, READ) => call.offset = body.number(8)?,
            (3, WRITE) => {
                (call.offset, _) = (body.number(8)?, body.skip(4));
                self.write(call, body.u32()?, opaque(&mut body)?, ledger);
            }
            (3, COMMIT) => self.finish(ToServer, &call.handle, ledger),
            (version, procedure) => {
                if matches!((version, procedure), (2, 4 | 9..=11 | 13..=15) | (3, 3 | 8..=14)) {
                    call.name = name(&mut body)?;
                }
                let side = ledger.message(ToServer);
                side.keep_number(VERSION, version);
                side.keep_number(PROCEDURE, procedure);
                side.keep(PATH, &call.name);
            }
        }
        Some(())
    }

    fn reply(&mut self, number: u32, mut body: Reader, ledger: &mut Ledger) -> Option<()> {
        let Some(mut call) = self.calls.remove(&number).filter(|_| body.u32() == Some(0)) else {
            return Some(());
        };
        let (flavour, _, accepted) = (body.u32()?, opaque(&mut body)?, body.u32()? == 0);
        let is_wrapped = flavour == 6
            && Reader(body.0).u32().is_some_and(|len| len > 4 && len as usize + 8 < body.0.len());
        body.skip(if is_wrapped { 8 } else { 0 });
        note_frames(ToClient, call.version, body.0, ledger);
        if !accepted || body.u32()? != 0 && call.version < 4 {
            return Some(());
        }
        match (call.version, call.procedure) {
            (2, 4 | 9) => self.learn(body.take(32)?.into(), call.name, ledger),
            (3, 3) => self.learn(name(&mut body)?, call.name, ledger),
            (3, 8) if body.u32()? == 1 => self.learn(name(&mut body)?, call.name, ledger),
            (2, READ) => {
                let (size, data) = (body.skip(20).u32()?, opaque(body.skip(44))?);
                self.transfer(ToClient, &call, data, call.offset + data.len() as u64 >= size.into(), ledger);
            }
            (3, READ) => {
                optional(&mut body, 84)?;
                let is_last = body.skip(4).u32()? != 0;
                self.transfer(ToClient, &call, opaque(&mut body)?, is_last, ledger);
            }
            (3, 17) => self.learn_listing(body, ledger)?,
            (4, _) => self.compound(ToClient, &mut call, body, ledger)?,
            _ => {}
        }
        Some(())
    }

    fn learn_listing(&mut self, mut body: Reader, ledger: &mut Ledger) -> Option<()> {
        optional(&mut body, 84)?;
        body.skip(8);
        while body.u32()? == 1 {
            let entry = name(body.skip(8))?;
            optional(body.skip(8), 84)?;
            if body.u32()? == 1 {
                self.learn(name(&mut body)?, entry, ledger);
            }
        }
        Some(())
    }

    fn learn(&mut self, handle: Vec<u8>, name: Vec<u8>, ledger: &mut Ledger) {
        ledger.limits_hit += u32::from(self.names.len() == MAX_NAMES && self.names.pop_first().is_some());
        self.names.insert(handle, name);
    }

    /// No commit follows a write that goes straight to disk, so a short one is taken for the last.
    fn write(&mut self, call: &Call, stability: u32, data: &[u8], ledger: &mut Ledger) {
        self.transfer(ToServer, call, data, stability == 2 && !data.len().is_multiple_of(4096), ledger);
    }

    fn transfer(
        &mut self,
        direction: Direction,
        call: &Call,
        data: &[u8],
        is_last: bool,
        ledger: &mut Ledger,
    ) {
        let files = &mut self.files[direction.index()];
        if let Some((_, oldest)) = (files.len() == MAX_OPEN).then(|| files.pop_first()).flatten() {
            oldest.side(ledger).exceed("too_many_transactions");
            oldest.close(false, ledger);
        }
        let file = files.entry(call.handle.clone()).or_insert_with(|| {
            let file = Transfer::open(direction, self.names.get(&call.handle).unwrap_or(&call.name), ledger);
            file.side(ledger).keep_number(VERSION, call.version);
            file.side(ledger).keep_number(PROCEDURE, [WRITE, READ][direction.index()]);
            file
        });
        file.write_at(call.offset, data, ledger);
        if is_last {
            self.finish(direction, &call.handle, ledger);
        }
    }

    fn finish(&mut self, direction: Direction, handle: &[u8], ledger: &mut Ledger) {
        self.files[direction.index()].remove(handle).into_iter().for_each(|file| file.close(true, ledger));
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    record.set("version", side.number(VERSION));
    let is_numbered_like_3 =
        |&procedure: &u64| side.number(VERSION) != Some(2) || procedure == u64::from(READ);
    record.set(
        "procedure",
        side.number(PROCEDURE).filter(is_numbered_like_3).and_then(|number| name_of(PROCEDURES, number)),
    );
    record.texts(side, &[("filename", PATH), ("filename", file::NAME)]);
    record.set("file_tx", side.files > 0);
}
