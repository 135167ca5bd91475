//! The files and certificates that rules can have stored.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::{Direction, FieldId, Needs, ProtocolId, Record, Transaction, file};
use crate::model::StoredFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keepsake {
    File,
    Certificates,
}

impl Keepsake {
    fn field(self, protocol: ProtocolId) -> Option<FieldId> {
        protocol.get().field(if self == Self::File { "file.whole" } else { "tls.certs" })
    }
}

impl Needs {
    /// Has the parser keep what may have to be stored.
    pub fn keep_for_store(&mut self, protocol: ProtocolId, kind: Keepsake) {
        for (field, direction) in
            kind.field(protocol).into_iter().flat_map(|field| Direction::BOTH.map(|side| (field, side)))
        {
            self.read(protocol, field, direction);
        }
    }
}

pub struct Kept<'a> {
    pub kind: Keepsake,
    pub side: Direction,
    pub file: u16,
    transaction: &'a Transaction,
    field: FieldId,
}

impl Transaction {
    pub fn keepsakes(&self) -> impl Iterator<Item = Kept<'_>> {
        let fields = [Keepsake::File, Keepsake::Certificates]
            .into_iter()
            .filter_map(|kind| Some((kind, kind.field(self.protocol)?)));
        fields.flat_map(move |(kind, field)| {
            Direction::BOTH.into_iter().flat_map(move |side| {
                // A chain is stored as one.
                let values =
                    self.side(side).values(field).take(if kind == Keepsake::File { usize::MAX } else { 1 });
                values.map(move |value| Kept { kind, side, file: value.file, transaction: self, field })
            })
        })
    }
}

fn pem(der: &[u8]) -> Vec<u8> {
    let text = BASE64_STANDARD.encode(der);
    let lines = text.as_bytes().chunks(64).collect::<Vec<_>>().join(&b'\n');
    [b"-----BEGIN CERTIFICATE-----\n", &lines[..], b"\n-----END CERTIFICATE-----\n"].concat()
}

impl Kept<'_> {
    /// It is named after its digest, so no text from the network gets into a path.
    pub fn into_file(self) -> StoredFile {
        let side = self.transaction.side(self.side);
        let own = |field| side.values(field).filter(|value| value.file == self.file);
        let bytes: Vec<u8> = match self.kind {
            Keepsake::File => own(self.field).flat_map(|value| value.bytes).copied().collect(),
            Keepsake::Certificates => own(self.field).flat_map(|value| pem(value.bytes)).collect(),
        };
        let digest = hex::encode(Sha256::digest(&bytes));
        let path = match self.kind {
            Keepsake::File => format!("filestore/{}/{digest}", &digest[..2]),
            Keepsake::Certificates => format!("certs/{digest}.pem"),
        };
        let facts = Record::of(|facts| {
            if self.kind == Keepsake::File {
                let is_whole = own(file::SIZE).any(|size| size.number == bytes.len() as u64);
                facts.text("filename", own(file::NAME).next().map(|name| name.bytes));
                facts.set("state", if is_whole { "CLOSED" } else { "TRUNCATED" });
            }
            facts.set("sha256", digest);
            facts.set("stored", true);
            facts.set("size", bytes.len());
            facts.set("tx_id", self.transaction.logged_id);
            facts.set("path", path.as_str());
        });
        StoredFile {
            path,
            bytes,
            facts: Record::of(|record| record.set("fileinfo", facts)).own,
            tickets: Vec::new(),
        }
    }
}
