//! The files that protocols carry, and the fields that they all share for them.

use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{COMPLETE, Direction, Field, FieldId, Kind, Ledger, Record, Side};

pub(super) const DATA: FieldId = 1;
pub(super) const NAME: FieldId = 2;
pub(super) const SIZE: FieldId = 3;
pub(super) const MD5: FieldId = 4;
pub(super) const SHA1: FieldId = 5;
pub(super) const SHA256: FieldId = 6;
/// The bytes that are stored.
pub(super) const WHOLE: FieldId = 7;
pub(super) const ALL: [FieldId; 7] = [DATA, NAME, SIZE, MD5, SHA1, SHA256, WHOLE];

/// The bytes of a body or a file that content rules see, which is Suricata's default.
pub(super) const MAX_CONTENT: usize = 100 << 10;
const MAX_STORED: usize = 16 << 20;
/// The most files in one direction of a transaction.
const MAX_FILES: u16 = 1024;

pub(super) const fn field(id: FieldId, directions: [bool; 2]) -> Field {
    let (kind, names): (_, &[_]) = match id {
        DATA => (Kind::Body, &["file.data", "file_data"]),
        NAME => (Kind::Multi, &["file.name"]),
        SIZE => (Kind::Number(&[]), &["filesize"]),
        MD5 => (Kind::Hidden, &["file.md5", "filemd5"]),
        SHA1 => (Kind::Hidden, &["file.sha1", "filesha1"]),
        SHA256 => (Kind::Hidden, &["file.sha256", "filesha256"]),
        _ => (Kind::Hidden, &["file.whole"]),
    };
    let request = if directions[0] { Some(COMPLETE) } else { None };
    let response = if directions[1] { Some(COMPLETE) } else { None };
    Field { per_file: true, settled: [request, response], ..Field::new(kind, names) }
}

#[derive(Default)]
struct Digests(Option<Md5>, Option<Sha1>, Option<Sha256>);

/// A file on its way. Every call takes the side that it was opened on.
pub(super) struct File {
    index: u16,
    body: Option<u16>,
    whole: Option<u16>,
    size: u64,
    digests: Option<Box<Digests>>,
}

impl File {
    /// `twin` is a further field that shows the same bytes.
    pub fn open(side: &mut Side, name: &[u8], twin: Option<FieldId>) -> Option<Self> {
        if side.files == MAX_FILES {
            side.omit(&ALL);
            return None;
        }
        side.file = side.files;
        side.files += 1;
        side.keep(NAME, name);
        let body = match twin {
            Some(twin) => side.open_body(&[DATA, twin]),
            None => side.open_body(&[DATA]),
        };
        let digests = side.wants_any(&[MD5, SHA1, SHA256]).then(|| {
            let (md5, sha1) = (side.wants(MD5).then(Md5::new), side.wants(SHA1).then(Sha1::new));
            Box::new(Digests(md5, sha1, side.wants(SHA256).then(Sha256::new)))
        });
        Some(Self { index: side.file, body, whole: side.open_body(&[WHOLE]), size: 0, digests })
    }

    /// Adds other readings of the name that it was just opened with.
    pub fn also_named(self, names: &[Vec<u8>], side: &mut Side) -> Self {
        names.iter().for_each(|name| side.keep(NAME, name));
        self
    }

    /// Whether further bytes would only add to its size.
    pub fn is_sated(&self) -> bool {
        self.body.is_none() && self.whole.is_none() && self.digests.is_none()
    }

    pub fn write(&mut self, side: &mut Side, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        crate::flow::effort::spend(if self.digests.is_some() { 2 * bytes.len() } else { 0 });
        side.grow(&mut self.body, bytes, MAX_CONTENT);
        side.grow(&mut self.whole, bytes, MAX_STORED);
        if let Some(Digests(md5, sha1, sha256)) = self.digests.as_deref_mut() {
            md5.iter_mut().for_each(|digest| digest.update(bytes));
            sha1.iter_mut().for_each(|digest| digest.update(bytes));
            sha256.iter_mut().for_each(|digest| digest.update(bytes));
        }
    }

    /// Some of it is missing, so it has no digests.
    pub fn skip(&mut self, len: u64) {
        self.size += len;
        self.digests = None;
    }

    /// Ends it. A small file that was cut short has no size, since that could be anything.
    pub fn close(self, side: &mut Side, whole: bool) {
        side.file = self.index;
        if whole || self.size >= MAX_CONTENT as u64 {
            side.keep_number(SIZE, self.size);
        }
        if let Some(Digests(md5, sha1, sha256)) = self.digests.filter(|_| whole).map(|digests| *digests) {
            md5.into_iter().for_each(|digest| side.put(MD5, &digest.finalize()));
            sha1.into_iter().for_each(|digest| side.put(SHA1, &digest.finalize()));
            sha256.into_iter().for_each(|digest| side.put(SHA256, &digest.finalize()));
        }
    }
}

/// A file that is a transaction of its own, and whose pieces say where they belong.
pub(super) struct Transfer {
    transaction: u64,
    direction: Direction,
    file: File,
}

impl Transfer {
    pub fn open(direction: Direction, name: &[u8], ledger: &mut Ledger) -> Self {
        let transaction = ledger.open_one_way(direction);
        let file = File::open(transaction.side_mut(direction), name, None).expect("it is the first");
        Self { transaction: transaction.id, direction, file }
    }

    pub fn side<'a>(&self, ledger: &'a mut Ledger) -> &'a mut Side {
        ledger.side(self.transaction, self.direction)
    }

    pub fn position(&self) -> u64 {
        self.file.size
    }

    /// Rules see pieces in the order of their arrival, so one out of place leaves the file without
    /// digests. True if it lies before the end of an earlier one.
    pub fn write_at(&mut self, offset: u64, bytes: &[u8], ledger: &mut Ledger) -> bool {
        let (before, side) = (self.file.size, self.side(ledger));
        if offset != before {
            self.file.skip(0);
        }
        self.file.size = 0;
        self.file.write(side, bytes);
        self.file.size = before.max(offset.saturating_add(bytes.len() as u64));
        offset < before
    }

    pub fn skip(&mut self, len: u64) {
        self.file.skip(len);
    }

    pub fn close(self, whole: bool, ledger: &mut Ledger) {
        let side = self.side(ledger);
        self.file.close(side, whole);
        side.reach(COMPLETE);
    }
}

/// EVE's `files`.
pub(super) fn describe(side: &Side) -> Vec<Record> {
    let mut latest = None;
    let files = side.values(NAME).filter(|name| latest.replace(name.file) != Some(name.file)).map(|name| {
        let of_file = |field| side.values(field).find(|value| value.file == name.file);
        Record::of(|record| {
            record.text("filename", name.bytes);
            for (key, field) in [("md5", MD5), ("sha1", SHA1), ("sha256", SHA256)] {
                record.set(key, of_file(field).map(|digest| hex::encode(digest.bytes)));
            }
            let seen = of_file(DATA).map(|data| data.bytes.len() as u64);
            record.set("size", of_file(SIZE).map(|size| size.number).or(seen));
        })
    });
    files.filter(|_| side.files > 0).collect()
}
