//! The open files and pipes of a connection, and the data that is read from and written to them.

use super::*;
use crate::app::dcerpc::{Rpc, starts_packet};
use crate::app::file::Transfer;
use crate::app::framing::Cutter;

/// The most handles that are followed; the lowest is then closed.
const MAX_HANDLES: usize = 4096;
/// The most files whose content is kept; the oldest is then ended, and its next piece starts another.
const MAX_FILES: usize = 64;
/// A longer read or write raises an event, as in Suricata's default configuration.
pub const MAX_TRANSFER: usize = 16 << 20;

/// So many pieces or bytes that wait for an earlier one raise an event, as there.
const MAX_EARLY: (u32, u64) = (64, 64 << 20);

/// How far out of order a file's pieces are.
#[derive(Clone, Copy, Default)]
struct Disorder {
    received: u64,
    /// The pieces and bytes that have come since the file last had no hole.
    early: (u32, u64),
}

impl Disorder {
    /// Takes a whole piece. `end` is the file's before it.
    fn note(&mut self, direction: Direction, span: Span, end: u64, ledger: &mut Ledger) {
        let (earlier, len) = (self.early, span.len as u64);
        self.received += len;
        let has_hole = self.received < end.max(span.offset.saturating_add(len));
        self.early = if has_hole { (earlier.0.saturating_add(1), earlier.1 + len) } else { (0, 0) };
        if earlier.0 == MAX_EARLY.0 && has_hole {
            ledger
                .raise(direction, ["write_queue_cnt_exceeded", "read_queue_cnt_exceeded"][direction.index()]);
        }
        if earlier.1 <= MAX_EARLY.1 && self.early.1 > MAX_EARLY.1 {
            ledger.raise(
                direction,
                ["write_queue_size_exceeded", "read_queue_size_exceeded"][direction.index()],
            );
        }
    }
}

#[derive(Default)]
struct Pipe {
    cutters: [Cutter; 2],
    calls: Rpc<INTERFACE>,
}

#[derive(Default)]
struct Handle {
    name: Vec<u8>,
    /// The file's size when it was opened.
    size: Option<u64>,
    files: [Option<Transfer>; 2],
    disorder: [Disorder; 2],
    pipe: Option<Box<Pipe>>,
}

/// Where a message has its data.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub handle: u128,
    /// In the file.
    pub offset: u64,
    /// In the message.
    pub start: usize,
    pub len: usize,
    pub version: u8,
}

#[derive(Default)]
pub struct Transfers {
    handles: BTreeMap<u128, Handle>,
    /// The handles that have had data, oldest first. Some may be done with it.
    busy: Vec<u128>,
    current: [Span; 2],
    /// The bytes that names and pipes hold.
    held: usize,
}

impl Handle {
    fn is_busy(&self) -> bool {
        self.files.iter().any(Option::is_some)
    }

    fn held(&self) -> usize {
        let pipe = |pipe: &Pipe| pipe.cutters.iter().map(Cutter::held).sum::<usize>() + pipe.calls.held();
        self.name.len() + self.pipe.as_deref().map_or(0, pipe)
    }

    fn write(&mut self, direction: Direction, span: Span, bytes: &[u8], ledger: &mut Ledger) {
        let file = &mut self.files[direction.index()];
        // Pipes have no size and their names no extension, which keeps a file from posing as one.
        let may_be_pipe = self.size.is_none_or(|size| size == 0) && !self.name.contains(&b'.');
        if self.pipe.is_none()
            && file.is_none()
            && may_be_pipe
            && (starts_packet(bytes) || bytes.len() < 6 && bytes[0] == 5)
        {
            self.pipe = Some(Box::default());
        }
        if let Some(Pipe { cutters, calls }) = self.pipe.as_deref_mut() {
            cutters[direction.index()].feed(calls, direction, bytes, ledger);
            return;
        }
        let transfer = file.get_or_insert_with(|| {
            let name = if self.name.is_empty() { b"<unknown>" } else { &self.name[..] };
            let transfer = Transfer::open(direction, name, ledger);
            transfer.side(ledger).keep_number(VERSION, span.version);
            transfer
        });
        if transfer.write_at(span.offset, bytes, ledger) {
            transfer.side(ledger).raise("file_overlap");
        }
        if direction == ToClient && self.size == Some(transfer.position()) {
            file.take().into_iter().for_each(|transfer| transfer.close(true, ledger));
        }
    }
}

impl Transfers {
    fn handle(&mut self, key: u128, ledger: &mut Ledger) -> &mut Handle {
        if self.handles.len() >= MAX_HANDLES && !self.handles.contains_key(&key) {
            ledger.limits_hit += 1;
            self.handles
                .keys()
                .next()
                .copied()
                .into_iter()
                .for_each(|lowest| self.close(lowest, false, ledger));
        }
        self.handles.entry(key).or_default()
    }

    pub fn open(&mut self, key: u128, name: Vec<u8>, size: Option<u64>, ledger: &mut Ledger) {
        self.close(key, false, ledger);
        self.held += name.len();
        *self.handle(key, ledger) = Handle { name, size, ..Handle::default() };
    }

    /// Takes as much of the message as has arrived.
    pub fn begin(&mut self, direction: Direction, span: Span, message: &[u8], ledger: &mut Ledger) {
        if span.len > MAX_TRANSFER {
            ledger
                .raise(direction, ["write_request_too_large", "read_response_too_large"][direction.index()]);
        }
        if let Some(Handle { files, disorder, pipe: None, .. }) = self.handles.get_mut(&span.handle) {
            let end = files[direction.index()].as_ref().map_or(0, Transfer::position);
            disorder[direction.index()].note(direction, span, end, ledger);
        }
        self.current[direction.index()] = span;
        self.data(direction, message, ledger);
    }

    pub fn data(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let (span, mut reader) = (self.current[direction.index()], Reader(bytes));
        let (passed, data) = (reader.take_up_to(span.start).len(), reader.take_up_to(span.len));
        let offset = span.offset.wrapping_add(data.len() as u64);
        self.current[direction.index()] =
            Span { start: span.start - passed, len: span.len - data.len(), offset, ..span };
        if !data.is_empty() {
            let handle = self.handle(span.handle, ledger);
            let (before, was_busy) = (handle.held(), handle.is_busy());
            handle.write(direction, span, data, ledger);
            let (after, has_begun) = (handle.held(), handle.is_busy() && !was_busy);
            self.held = after + self.held - before;
            if has_begun {
                self.make_room_for(span.handle, ledger);
            }
        }
    }

    fn make_room_for(&mut self, key: u128, ledger: &mut Ledger) {
        crate::flow::effort::spend(10 * self.busy.len());
        self.busy.retain(|other| *other != key && self.handles.get(other).is_some_and(Handle::is_busy));
        if self.busy.len() == MAX_FILES
            && let Some(oldest) = self.handles.get_mut(&self.busy.remove(0))
        {
            ledger.limits_hit += 1;
            std::mem::take(&mut oldest.files)
                .into_iter()
                .flatten()
                .for_each(|transfer| transfer.close(false, ledger));
        }
        self.busy.push(key);
    }

    pub fn end_message(&mut self, direction: Direction) {
        self.current[direction.index()] = Span::default();
    }

    pub fn close(&mut self, key: u128, whole: bool, ledger: &mut Ledger) {
        if let Some(handle) = self.handles.remove(&key) {
            self.held -= handle.held();
            handle.files.into_iter().flatten().for_each(|transfer| transfer.close(whole, ledger));
        }
    }

    pub fn close_all(&mut self, direction: Direction, ledger: &mut Ledger) {
        let files = self.handles.values_mut().filter_map(|handle| handle.files[direction.index()].take());
        files.for_each(|transfer| transfer.close(false, ledger));
    }

    pub fn held(&self) -> usize {
        self.held + self.handles.len() * size_of::<Handle>()
    }
}
