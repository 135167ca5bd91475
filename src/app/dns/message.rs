//! The DNS wire format.

use crate::app::Reader;
use crate::flow::effort;

pub const HEADER: usize = 12;
/// A longer name is cut.
const MAX_NAME: usize = 1025;
/// The most labels and pointers that one name follows.
const MAX_STEPS: usize = 255;
const LABEL_EFFORT: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Question,
    Answer,
    Authority,
    Additional,
}

#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    bytes: &'a [u8],
    pub id: u16,
    pub flags: u16,
    pub counts: [u16; 4],
}

/// A question or a resource record. Names are given by their offsets.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub section: Section,
    pub name: usize,
    pub kind: u16,
    pub class: u16,
    pub ttl: u32,
    pub data: &'a [u8],
    pub end: usize,
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let mut next = || reader.u16();
        Some(Self { bytes, id: next()?, flags: next()?, counts: [next()?, next()?, next()?, next()?] })
    }

    pub fn is_response(&self) -> bool {
        self.flags & 0x8000 != 0
    }

    pub fn opcode(&self) -> u16 {
        self.flags >> 11 & 15
    }

    pub fn rcode(&self) -> u16 {
        self.flags & 15
    }

    pub fn entry_count(&self) -> usize {
        self.counts.iter().copied().map(usize::from).sum()
    }

    /// Ends early at one that is malformed.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let sections = [Section::Question, Section::Answer, Section::Authority, Section::Additional];
        let (bytes, mut at, mut left) = (self.bytes, HEADER, self.counts);
        std::iter::from_fn(move || {
            let place = left.iter().position(|&count| count > 0)?;
            let section = sections[place];
            let mut reader = Reader::at(bytes, name_end(bytes, at)?);
            let (kind, class) = (reader.u16()?, reader.u16()?);
            let (ttl, data) =
                if section == Section::Question { (0, &[][..]) } else { (reader.u32()?, reader.counted(2)?) };
            let end = bytes.len() - reader.0.len();
            left[place] -= 1;
            Some(Entry { section, name: std::mem::replace(&mut at, end), kind, class, ttl, data, end })
        })
    }

    /// The offsets of the names in a record's data.
    pub fn names_in(&self, entry: &Entry) -> impl Iterator<Item = usize> + use<> {
        let start = entry.end - entry.data.len();
        let (first, second) = match entry.kind {
            _ if entry.data.is_empty() => (None, None),
            2 | 5 | 12 => (Some(start), None),
            6 => (Some(start), name_end(self.bytes, start)),
            15 => (Some(start + 2), None),
            33 => (Some(start + 6), None),
            _ => (None, None),
        };
        first.into_iter().chain(second)
    }

    /// Appends the labels with dots between them. Gives an event's name if it could not do so in full.
    pub fn write_name(&self, mut at: usize, out: &mut Vec<u8>) -> Result<(), &'static str> {
        let start = out.len();
        // Pointers let two bytes stand for a name of any length.
        for _ in (0..MAX_STEPS).take_while(|_| effort::spend(LABEL_EFFORT)) {
            match *self.bytes.get(at..).unwrap_or_default() {
                [0, ..] => return Ok(()),
                [high @ 0xc0..=0xff, low, ..] => {
                    let target = usize::from(high & 0x3f) << 8 | usize::from(low);
                    if std::mem::replace(&mut at, target) == target {
                        return Err("infinite_loop");
                    }
                }
                [len @ 1..0x40, ref rest @ ..] if rest.len() >= len.into() => {
                    if out.len() > start {
                        out.push(b'.');
                    }
                    out.extend_from_slice(&rest[..len.into()]);
                    at += 1 + usize::from(len);
                    if out.len() - start > MAX_NAME {
                        out.truncate(start + MAX_NAME);
                        return Err("name_too_long");
                    }
                }
                _ => return Err("malformed_data"),
            }
        }
        Err("too_many_labels")
    }
}

fn name_end(bytes: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *bytes.get(at)? {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            len @ 1..0x40 => at += 1 + usize::from(len),
            _ => return None,
        }
    }
}
