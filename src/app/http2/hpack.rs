//! Header compression (RFC 7541).

use std::collections::VecDeque;

use httlib_huffman::DecoderSpeed;

use crate::app::Reader;
use crate::app::head::{HEADER_EFFORT, Header, Headers, MAX_HEAD, MAX_HEADERS};
use crate::flow::effort;

/// The largest table that is followed.
const MAX_TABLE: usize = 64 << 10;
const ENTRY_OVERHEAD: usize = 32;

#[rustfmt::skip]
const STATIC: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"), (":path", "/index.html"),
    (":scheme", "http"), (":scheme", "https"), (":status", "200"), (":status", "204"), (":status", "206"),
    (":status", "304"), (":status", "400"), (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""), ("accept", ""),
    ("access-control-allow-origin", ""), ("age", ""), ("allow", ""), ("authorization", ""), ("cache-control", ""),
    ("content-disposition", ""), ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""), ("date", ""),
    ("etag", ""), ("expect", ""), ("expires", ""), ("from", ""), ("host", ""), ("if-match", ""),
    ("if-modified-since", ""), ("if-none-match", ""), ("if-range", ""), ("if-unmodified-since", ""),
    ("last-modified", ""), ("link", ""), ("location", ""), ("max-forwards", ""), ("proxy-authenticate", ""),
    ("proxy-authorization", ""), ("range", ""), ("referer", ""), ("refresh", ""), ("retry-after", ""),
    ("server", ""), ("set-cookie", ""), ("strict-transport-security", ""), ("transfer-encoding", ""),
    ("user-agent", ""), ("vary", ""), ("via", ""), ("www-authenticate", ""),
];

/// A decoded block of headers.
#[derive(Default)]
pub struct Block {
    text: Vec<u8>,
    /// Where each header starts, where its name ends, and where it ends.
    bounds: Vec<[usize; 3]>,
    pub size_updates: Vec<u64>,
    /// It has an index that the table does not, or is malformed.
    pub invalid: bool,
    /// It ends in bytes that are no whole instruction.
    pub unfinished: bool,
    pub overflowed: bool,
    /// The table has lost an entry that the sender still has.
    pub limited: bool,
    /// Headers past the limit are left out.
    pub truncated: bool,
}

impl Block {
    pub fn headers(&self) -> Headers<'_> {
        let header = |&[start, middle, end]: &[usize; 3]| Header {
            name: &self.text[start..middle],
            value: self.text[middle..end].into(),
        };
        self.bounds.iter().map(header).collect()
    }

    fn integer(&mut self, reader: &mut Reader, bits: u32) -> Option<usize> {
        let mask = (1 << bits) - 1;
        let mut value = usize::from(reader.u8()?) & mask;
        if value < mask {
            return Some(value);
        }
        for shift in (0..63).step_by(7) {
            let byte = reader.u8()?;
            value = value.saturating_add(usize::from(byte & 0x7f) << shift);
            if byte < 0x80 {
                return Some(value);
            }
        }
        self.overflowed = true;
        None
    }

    fn string(&mut self, reader: &mut Reader) -> Option<()> {
        let is_coded = *reader.0.first()? >= 0x80;
        let len = self.integer(reader, 7)?;
        let bytes = reader.take(len)?;
        if is_coded {
            self.invalid |= httlib_huffman::decode(bytes, &mut self.text, DecoderSpeed::FourBits).is_err();
        } else {
            self.text.extend_from_slice(bytes);
        }
        Some(())
    }
}

/// One direction's dynamic table.
pub struct Table {
    /// Newest first: a name and its value, and the name's length.
    entries: VecDeque<(Box<[u8]>, usize)>,
    size: usize,
    pub capacity: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self { entries: VecDeque::new(), size: 0, capacity: 4096 }
    }
}

impl Table {
    pub fn decode(&mut self, bytes: &[u8]) -> Block {
        let mut block =
            Block { text: Vec::with_capacity(512), bounds: Vec::with_capacity(16), ..Block::default() };
        let mut reader = Reader(bytes);
        let mut paid = 0;
        // One byte can stand for a header of any length.
        while !reader.is_empty()
            && effort::spend(
                HEADER_EFFORT + block.text.len() - std::mem::replace(&mut paid, block.text.len()),
            )
        {
            if self.instruction(&mut reader, &mut block).is_none() {
                (block.invalid, block.unfinished) = (true, !block.overflowed);
                break;
            }
        }
        block
    }

    fn instruction(&mut self, reader: &mut Reader, block: &mut Block) -> Option<()> {
        let (first, start) = (reader.0[0], block.text.len());
        let index = block.integer(reader, 7 - first.leading_zeros().min(3))?;
        if first >> 5 == 1 {
            self.capacity = index;
            block.size_updates.extend((block.size_updates.len() < MAX_HEADERS).then_some(index as u64));
            block.limited |= self.evict();
            return Some(());
        }
        let is_full = block.bounds.len() == MAX_HEADERS || start > MAX_HEAD;
        if is_full && first >= 0x80 {
            block.truncated = true;
            return Some(());
        }
        let known = self.get(index);
        block.invalid |= known.is_none() && (index > 0 || first >= 0x80);
        let (name, value) = known.unwrap_or_default();
        block.text.extend_from_slice(name);
        if index == 0 && first < 0x80 {
            block.string(reader)?;
        }
        let middle = block.text.len();
        match first {
            0x80.. => block.text.extend_from_slice(value),
            _ => block.string(reader)?,
        }
        if first >> 6 == 1 {
            self.size += block.text.len() - start + ENTRY_OVERHEAD;
            self.entries.push_front((block.text[start..].into(), middle - start));
            block.limited |= self.evict();
        }
        if is_full {
            block.truncated = true;
            block.text.truncate(start);
        } else if block.text.len() > start {
            block.bounds.push([start, middle, block.text.len()]);
        }
        Some(())
    }

    fn get(&self, index: usize) -> Option<(&[u8], &[u8])> {
        match STATIC.get(index.checked_sub(1)?) {
            Some((name, value)) => Some((name.as_bytes(), value.as_bytes())),
            None => self.entries.get(index - 1 - STATIC.len()).map(|(text, name)| text.split_at(*name)),
        }
    }

    /// True if an entry had to go that the sender still has.
    fn evict(&mut self) -> bool {
        let early = self.capacity > MAX_TABLE && self.size > MAX_TABLE;
        while self.size > self.capacity.min(MAX_TABLE) {
            self.size -= self.entries.pop_back().map_or(self.size, |(text, _)| text.len() + ENTRY_OVERHEAD);
        }
        early
    }

    /// After a gap, every index would lead to the wrong entry.
    pub fn forget(&mut self) {
        (self.entries, self.size) = Default::default();
    }

    pub fn held(&self) -> usize {
        self.size
    }
}
