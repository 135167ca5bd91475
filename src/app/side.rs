//! The values of one direction of a transaction, which parsers write and rules read.

use std::cell::RefCell;
use std::mem;
use std::ops::Range;

use super::{COMPLETE, EVENT, FieldId, FieldSet, Progress, event_code};
use crate::flow::effort;

/// How many emptied stores a thread keeps for its next transactions, and how large they may be.
const MAX_SPARE: usize = 256;
const MAX_SPARE_BYTES: usize = 4096;
const VALUE_EFFORT: usize = 25;

thread_local! {
    static SPARE: RefCell<Vec<(Vec<Entry>, Vec<u8>)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value<'a> {
    /// Empty for a number.
    pub bytes: &'a [u8],
    pub number: u64,
    /// Where the bytes start that came since the last [`super::App::settle`]. `None` if the value is
    /// as it was then.
    pub fresh: Option<usize>,
    /// Which of the direction's files it belongs to, for a field that is `per_file`.
    pub file: u16,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Arena(u32, u32),
    Body(u16),
    Number(u64),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    field: FieldId,
    file: u16,
    place: Place,
}

#[derive(Debug, Default)]
struct Body {
    bytes: Vec<u8>,
    seen: usize,
    fields: FieldSet,
}

/// By field: how many entries come before its first, or at least so many if it is the most.
#[derive(Debug)]
struct Firsts([u8; FieldSet::BITS as usize]);

impl Default for Firsts {
    fn default() -> Self {
        Self([0; _])
    }
}

/// One direction of a transaction.
#[derive(Debug, Default)]
pub struct Side {
    progress: Progress,
    changed: bool,
    wanted: FieldSet,
    present: FieldSet,
    /// The fields that have several values.
    repeated: FieldSet,
    firsts: Firsts,
    /// The fields that gained a value or bytes since the last [`super::App::settle`].
    fresh: FieldSet,
    entries: Vec<Entry>,
    seen: usize,
    arena: Vec<u8>,
    bodies: Vec<Body>,
    /// The file that new values belong to.
    pub(super) file: u16,
    pub(super) files: u16,
    /// Bytes of content on the wire, for the log.
    pub(super) length: u64,
    pub(super) limits_hit: u32,
    pub(super) is_blinded: bool,
    /// The depth was reached before its end, so its last body may go on unseen.
    pub(super) met_depth: bool,
    /// It is a request whose body may be followed by more headers.
    pub(super) allows_trailer: bool,
}

#[derive(Clone)]
pub struct Values<'a> {
    side: &'a Side,
    field: FieldId,
    /// Of the entries. The first is the field's.
    places: Range<usize>,
}

impl Values<'_> {
    #[inline]
    pub fn is_over(&self) -> bool {
        self.places.is_empty()
    }

    #[inline]
    fn seek(&mut self) {
        while !self.is_over() && self.side.entries[self.places.start].field != self.field {
            self.places.start += 1;
        }
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = Value<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        let index = self.places.next()?;
        self.seek();
        Some(self.side.value(index, &self.side.entries[index]))
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        if self.entries.capacity() > 0 && self.held() <= MAX_SPARE_BYTES {
            self.entries.clear();
            self.arena.clear();
            let store = (mem::take(&mut self.entries), mem::take(&mut self.arena));
            // A thread that is ending has no use for it.
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < MAX_SPARE {
                    spare.push(store);
                }
            });
        }
    }
}

impl Side {
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Whether a value or the progress has changed since the last [`super::App::settle`].
    pub fn is_changed(&self) -> bool {
        self.changed
    }

    /// Whether the depth has kept from this body some of what rules would have read.
    #[inline]
    pub fn is_cut_off(&self, body: &Value) -> bool {
        self.met_depth && body.bytes.len() < super::file::MAX_CONTENT
    }

    #[inline]
    pub fn may_get_trailer(&self) -> bool {
        self.allows_trailer && self.progress < COMPLETE
    }

    /// The fields that have a value.
    pub fn present(&self) -> FieldSet {
        self.present
    }

    #[inline]
    pub fn values(&self, field: FieldId) -> Values<'_> {
        self.later_values(field, 0)
    }

    /// The field's values, but for the first so many.
    #[inline]
    pub fn later_values(&self, field: FieldId, skipped: usize) -> Values<'_> {
        let first = self.firsts.0[usize::from(field)];
        let (next, is_sole) = (usize::from(first), self.repeated >> field & 1 == 0 && first < u8::MAX);
        let end = if is_sole { next + (self.present >> field & 1) as usize } else { self.entries.len() };
        effort::spend((end - next) / 2);
        let mut values = Values { side: self, field, places: next..end };
        values.seek();
        (0..skipped).for_each(|_| _ = values.next());
        values
    }

    /// The values of these fields that are new or have grown, each with where its new bytes start.
    #[inline]
    pub fn news(&self, fields: FieldSet) -> impl Iterator<Item = (FieldId, &[u8], usize)> {
        let fields = fields & self.fresh;
        let entries = if fields == 0 { &[] } else { &self.entries[..] };
        effort::spend(entries.len());
        let wanted = entries.iter().enumerate().filter(move |(_, entry)| fields >> entry.field & 1 != 0);
        wanted.filter_map(|(index, entry)| {
            let value = self.value(index, entry);
            Some((entry.field, value.bytes, value.fresh?))
        })
    }

    /// The bytes of the field's first value.
    pub fn bytes(&self, field: FieldId) -> Option<&[u8]> {
        self.values(field).next().map(|value| value.bytes)
    }

    /// The field's first value as a number.
    pub fn number(&self, field: FieldId) -> Option<u64> {
        self.values(field).next().map(|value| value.number)
    }

    #[inline]
    fn value(&self, index: usize, entry: &Entry) -> Value<'_> {
        let value = Value { fresh: (index >= self.seen).then_some(0), file: entry.file, ..Value::default() };
        match entry.place {
            Place::Arena(start, end) => Value { bytes: &self.arena[start as usize..end as usize], ..value },
            Place::Number(number) => Value { number, ..value },
            Place::Body(body) => {
                let Body { bytes, seen, .. } = &self.bodies[usize::from(body)];
                Value { bytes, fresh: value.fresh.or((*seen < bytes.len()).then_some(*seen)), ..value }
            }
        }
    }

    #[inline]
    pub(super) fn wants(&self, field: FieldId) -> bool {
        self.wanted >> field & 1 != 0
    }

    pub(super) fn wants_any(&self, fields: &[FieldId]) -> bool {
        fields.iter().any(|&field| self.wants(field))
    }

    #[inline(always)]
    fn prepare(&mut self) {
        if self.entries.capacity() == 0 {
            self.take_store();
        }
    }

    #[inline(never)]
    fn take_store(&mut self) {
        let fresh = || (Vec::with_capacity(16), Vec::with_capacity(256));
        (self.entries, self.arena) = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(fresh);
    }

    #[inline(always)]
    fn add(&mut self, field: FieldId, place: Place) {
        self.prepare();
        effort::spend(VALUE_EFFORT);
        if self.present >> field & 1 == 0 {
            self.firsts.0[usize::from(field)] = self.entries.len().min(u8::MAX.into()) as u8;
        } else {
            self.repeated |= 1 << field;
        }
        self.entries.push(Entry { field, file: self.file, place });
        self.present |= 1 << field;
        self.fresh |= 1 << field;
        self.changed = true;
    }

    /// Adds a value if a rule reads the field.
    #[inline]
    pub(super) fn put(&mut self, field: FieldId, bytes: &[u8]) {
        self.build(field, |out| out.extend_from_slice(bytes));
    }

    /// If a rule reads the field, adds the value that `write` appends to its argument.
    #[inline]
    pub(super) fn build(&mut self, field: FieldId, write: impl FnOnce(&mut Vec<u8>)) {
        if self.wants(field) {
            self.keep_built(field, write);
        }
    }

    /// Like `build`, for a value that starts with the first value of `base`.
    pub(super) fn build_on(&mut self, field: FieldId, base: FieldId, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(Place::Arena(start, end)) =
            self.values(base).places.next().map(|at| self.entries[at].place)
        {
            self.build(field, |out| {
                out.extend_from_within(start as usize..end as usize);
                write(out);
            });
        }
    }

    /// Like `put`, for what the log needs whether or not a rule reads it.
    #[inline]
    pub(super) fn keep(&mut self, field: FieldId, bytes: &[u8]) {
        self.keep_built(field, |out| out.extend_from_slice(bytes));
    }

    #[inline]
    pub(super) fn keep_built(&mut self, field: FieldId, write: impl FnOnce(&mut Vec<u8>)) {
        self.prepare();
        let start = self.arena.len() as u32;
        write(&mut self.arena);
        effort::spend((self.arena.len() - start as usize) / 4);
        self.add(field, Place::Arena(start, self.arena.len() as u32));
    }

    #[inline]
    pub(super) fn put_number(&mut self, field: FieldId, number: impl Into<u64>) {
        if self.wants(field) {
            self.keep_number(field, number);
        }
    }

    #[inline]
    pub(super) fn keep_number(&mut self, field: FieldId, number: impl Into<u64>) {
        self.add(field, Place::Number(number.into()));
    }

    /// Adds one of the protocol's events, unless it is there already.
    #[cold]
    pub(super) fn raise(&mut self, event: &str) {
        if self.wants(EVENT)
            && let code = event_code(event)
            && self.values(EVENT).all(|value| value.number != code)
        {
            self.keep_number(EVENT, code);
        }
    }

    #[inline]
    pub(super) fn raise_if(&mut self, condition: bool, event: &str) {
        if condition {
            self.raise(event);
        }
    }

    /// Counts a limit as met, and raises its event.
    pub(super) fn exceed(&mut self, event: &str) {
        self.limits_hit += 1;
        self.raise(event);
    }

    /// See [`super::App::is_blinded`].
    pub(super) fn blind(&mut self) {
        self.is_blinded = self.wanted != 0;
    }

    /// Counts a limit as met that keeps a value of these fields from the rules.
    pub(super) fn omit(&mut self, fields: &[FieldId]) {
        self.limits_hit += 1;
        self.is_blinded |= self.wants_any(fields);
    }

    /// Whether there is room for the value with this number, counted from one. The first without it is omitted.
    pub(super) fn admits(&mut self, number: usize, limit: usize, fields: &[FieldId]) -> bool {
        if number == limit + 1 {
            self.omit(fields);
        }
        number <= limit
    }

    /// Starts a growing value that these fields share, if a rule reads any of them.
    pub(super) fn open_body(&mut self, fields: &[FieldId]) -> Option<u16> {
        let body = u16::try_from(self.bodies.len()).ok().filter(|_| self.wants_any(fields))?;
        let mut shared = 0;
        for &field in fields {
            if self.wants(field) {
                self.add(field, Place::Body(body));
                shared |= 1 << field;
            }
        }
        self.bodies.push(Body { fields: shared, ..Body::default() });
        Some(body)
    }

    /// Appends to a growing value. One that would pass the limit is cut, counted and set to `None`.
    pub(super) fn grow(&mut self, handle: &mut Option<u16>, more: &[u8], limit: usize) {
        let Some(body) = handle.and_then(|body| self.bodies.get_mut(usize::from(body))) else { return };
        let (len, room) = (body.bytes.len(), limit.saturating_sub(body.bytes.len()));
        let taken = &more[..more.len().min(room)];
        if len + taken.len() > body.bytes.capacity() {
            body.bytes.reserve_exact(taken.len().max(len * 3).min(room));
        }
        body.bytes.extend_from_slice(taken);
        if !taken.is_empty() {
            self.fresh |= body.fields;
            self.changed = true;
        }
        if taken.len() < more.len() {
            self.limits_hit += 1;
            *handle = None;
        }
    }

    /// `None` is for the side that a single message does not have.
    pub(super) fn begin(&mut self, wanted: Option<FieldSet>) {
        (self.wanted, self.progress) = wanted.map_or((0, COMPLETE), |wanted| (wanted, 0));
    }

    pub(super) fn reach(&mut self, progress: Progress) {
        self.changed |= progress > self.progress;
        self.progress = self.progress.max(progress);
    }

    pub(super) fn settle(&mut self) {
        if self.changed {
            (self.changed, self.fresh, self.seen) = (false, 0, self.entries.len());
            self.bodies.iter_mut().for_each(|body| body.seen = body.bytes.len());
        }
    }

    /// The bytes of its values, bodies aside.
    pub(super) fn extent(&self) -> usize {
        self.arena.len()
    }

    pub(super) fn held(&self) -> usize {
        effort::spend(2 * self.bodies.len());
        let bodies: usize = self.bodies.iter().map(|body| body.bytes.capacity()).sum();
        self.arena.capacity() + self.entries.capacity() * size_of::<Entry>() + bodies
    }
}
