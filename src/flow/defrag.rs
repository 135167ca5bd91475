//! Puts IPv4 and IPv6 fragments back together. Where they overlap, the first bytes win.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::time::Duration;

use ahash::AHashMap;

use crate::config::{Defrag, WhenFull};
use crate::model::{DropReason, Timestamp, Tuple};
use crate::wire::{Fragment, Headers, IPV6_LEN, checksum, put_be16};

/// How long a packet's fragments wait for the rest.
pub const TIMEOUT: Duration = Duration::from_mins(1);
/// As many as the largest packet has when cut as finely as possible.
const MAX_FRAGMENTS: usize = 8192;
/// After so many other fragments, IPv4's identifier may have come round to another packet.
const MAX_DISTANCE: u64 = 1 << 15;
/// What a packet and a fragment cost besides their bytes.
const PACKET_COST: usize = 512;
const FRAGMENT_COST: usize = 64;
const FRAGMENT_HEADER_LEN: usize = 8;

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Held,
    /// Only this fragment is refused.
    Refused(DropReason),
    Complete(Whole),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Whole {
    /// With the link and IP headers of the fragment at offset zero. IPv6 loses its fragment header.
    pub frame: Vec<u8>,
    /// The IP length of the largest fragment.
    pub largest: usize,
    pub id: u32,
    /// How many fragments it took, the last included.
    pub fragments: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub fragments: u64,
    pub reassembled: u64,
    /// Fragments that repeated bytes.
    pub overlaps: u64,
    pub refused: u64,
    /// Fragments that were held and then given up.
    pub expired: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    tuple: Tuple,
    id: u32,
    zone: u32,
}

impl Key {
    fn of(headers: &Headers, id: u32, zone: u32) -> Self {
        // In IPv6 only the first fragment's next header counts (RFC 8200).
        let protocol = if headers.tuple.ipv6 { 0 } else { headers.tuple.protocol };
        Self { tuple: Tuple { protocol, ..headers.tuple }, id, zone }
    }
}

#[derive(Debug, Default)]
struct Partial {
    /// It takes no fragments.
    is_barred: bool,
    /// Its key in `by_age`.
    serial: u64,
    /// How many fragments had come in all with its latest.
    latest: u64,
    /// The fragment at offset zero, up to its data.
    head: Option<(Vec<u8>, Headers)>,
    /// Offset and data, in order of arrival.
    pieces: Vec<(usize, Box<[u8]>)>,
    /// Sorted, and never touching.
    covered: Vec<Range<usize>>,
    len: Option<usize>,
    largest: usize,
    cost: usize,
}

#[derive(Debug)]
pub struct Defragmenter {
    partials: AHashMap<Key, Partial>,
    by_age: BTreeMap<u64, (Timestamp, Key)>,
    /// The latest packet's.
    serial: u64,
    free: usize,
    settings: Defrag,
    counters: Counters,
    unreported: u64,
}

impl Defragmenter {
    pub fn new(settings: Defrag) -> Self {
        let (partials, by_age, counters) = Default::default();
        Self {
            partials,
            by_age,
            serial: 0,
            free: settings.memcap as usize,
            settings,
            counters,
            unreported: 0,
        }
    }

    /// In bytes.
    pub fn held(&self) -> usize {
        self.settings.memcap as usize - self.free
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Takes a packet whose `headers.fragment` is set. Fragments meet only within one `zone`.
    pub fn add(&mut self, frame: &[u8], headers: &Headers, zone: u32, now: Timestamp) -> Outcome {
        let needs = headers.end + FRAGMENT_COST + PACKET_COST;
        self.discard_old(now, if self.settings.when_full == WhenFull::Evict { needs } else { 0 });
        self.counters.fragments += 1;
        self.hold(frame, headers, zone, now).unwrap_or_else(|reason| {
            self.counters.refused += 1;
            Outcome::Refused(reason)
        })
    }

    /// Refuses any more fragments of the packet that this one has just completed, which leaves the room for that.
    pub fn bar(&mut self, headers: &Headers, id: u32, zone: u32, now: Timestamp) {
        if let Some(free) = self.free.checked_sub(PACKET_COST) {
            self.free = free;
            let partial = self.partial(Key::of(headers, id, zone), now);
            (partial.is_barred, partial.cost) = (true, partial.cost + PACKET_COST);
        }
    }

    fn partial(&mut self, key: Key, now: Timestamp) -> &mut Partial {
        self.partials.entry(key).or_insert_with(|| {
            self.serial += 1;
            self.by_age.insert(self.serial, (now, key));
            Partial { serial: self.serial, ..Partial::default() }
        })
    }

    /// Gives up on packets that have waited too long. Returns how many held fragments were discarded
    /// since the last call.
    pub fn expire(&mut self, now: Timestamp) -> u64 {
        self.discard_old(now, 0);
        mem::take(&mut self.unreported)
    }

    /// And the oldest of the others, until `room` is free.
    fn discard_old(&mut self, now: Timestamp, room: usize) {
        while let Some((_, &(started, key))) = self.by_age.first_key_value()
            && (now.since(started) >= TIMEOUT || self.free < room)
        {
            self.give_up(&key);
        }
    }

    fn give_up(&mut self, key: &Key) {
        let lost = self.remove(key).pieces.len();
        self.count_lost(lost);
    }

    fn count_lost(&mut self, fragments: usize) {
        self.counters.expired += fragments as u64;
        self.unreported += fragments as u64;
    }

    fn remove(&mut self, key: &Key) -> Partial {
        let partial = self.partials.remove(key).expect("both tables hold the same packets");
        self.by_age.remove(&partial.serial);
        self.free += partial.cost;
        partial
    }

    fn hold(
        &mut self,
        frame: &[u8],
        headers: &Headers,
        zone: u32,
        now: Timestamp,
    ) -> Result<Outcome, DropReason> {
        let fragment = headers.fragment.ok_or(DropReason::BadFragment)?;
        let key = Key::of(headers, fragment.id, zone);
        let (span, count) = (data_span(headers, fragment), self.counters.fragments);
        let is_stale = |partial: &Partial| !partial.is_barred && count - partial.latest > MAX_DISTANCE;
        if !key.tuple.ipv6 && self.partials.get(&key).is_some_and(is_stale) {
            self.give_up(&key);
        }
        let known = self.partials.get(&key);
        if span.end > 0xffff || known.is_some_and(|partial| partial.contradicts(&span, fragment.more)) {
            return Err(DropReason::BadFragment);
        }
        let cost = headers.end + FRAGMENT_COST + if known.is_none() { PACKET_COST } else { 0 };
        if cost > self.free || known.is_some_and(|partial| partial.pieces.len() >= MAX_FRAGMENTS) {
            return Err(DropReason::FragmentLimit);
        }
        self.free -= cost;
        let partial = self.partial(key, now);
        (partial.cost, partial.latest) = (partial.cost + cost, count);
        let (overlaps, is_complete) =
            (partial.add(frame, headers, span, fragment.more), partial.is_complete());
        self.counters.overlaps += u64::from(overlaps);
        if !is_complete {
            return Ok(Outcome::Held);
        }
        let partial = self.remove(&key);
        let fragments = partial.pieces.len();
        let Some(frame) = partial.assemble() else {
            self.count_lost(fragments - 1);
            return Err(DropReason::BadFragment);
        };
        self.counters.reassembled += 1;
        Ok(Outcome::Complete(Whole { frame, largest: partial.largest, id: fragment.id, fragments }))
    }
}

fn data_span(headers: &Headers, fragment: Fragment) -> Range<usize> {
    usize::from(fragment.offset)..usize::from(fragment.offset) + headers.end - headers.transport
}

impl Partial {
    fn contradicts(&self, span: &Range<usize>, more: bool) -> bool {
        match self.len {
            _ if self.is_barred => true,
            Some(len) => span.end > len || (!more && span.end != len),
            None => !more && self.covered.last().is_some_and(|last| last.end > span.end),
        }
    }

    /// True if it overlaps earlier data.
    fn add(&mut self, frame: &[u8], headers: &Headers, span: Range<usize>, more: bool) -> bool {
        if span.start == 0 && self.head.is_none() {
            self.head = Some((frame[..headers.transport].to_vec(), *headers));
        }
        if !more {
            self.len = Some(span.end);
        }
        self.largest = self.largest.max(headers.ip_len());
        self.pieces.push((span.start, frame[headers.transport..headers.end].into()));
        let first = self.covered.partition_point(|range| range.end < span.start);
        let last = self.covered.partition_point(|range| range.start <= span.end);
        let touched = &self.covered[first..last];
        let overlaps = touched.iter().any(|range| range.start < span.end && span.start < range.end);
        let joined =
            touched.iter().fold(span, |all, range| all.start.min(range.start)..all.end.max(range.end));
        self.covered.splice(first..last, [joined]);
        overlaps
    }

    fn is_complete(&self) -> bool {
        self.len.is_some_and(|len| self.covered[0] == (0..len))
    }

    /// `None` if the packet would be too long for its length field.
    fn assemble(&self) -> Option<Vec<u8>> {
        let (head, headers) = self.head.as_ref()?;
        let (network, ipv6) = (headers.network, headers.tuple.ipv6);
        let start = if ipv6 { head.len() - FRAGMENT_HEADER_LEN } else { head.len() };
        let mut frame = head[..start].to_vec();
        frame.resize(start + self.len?, 0);
        for (offset, data) in self.pieces.iter().rev() {
            frame[start + offset..][..data.len()].copy_from_slice(data);
        }
        let stated = u16::try_from(frame.len() - network - if ipv6 { IPV6_LEN } else { 0 }).ok()?;
        if ipv6 {
            frame[headers.fragment?.named_at as usize] = head[start];
            put_be16(&mut frame, network + 4, stated);
        } else {
            put_be16(&mut frame, network + 2, stated);
            put_be16(&mut frame, network + 6, u16::from(head[network + 6] & 0xc0) << 8);
            checksum::fill_ipv4(&mut frame, network);
        }
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    fn whole(ipv6: bool, payload: &[u8]) -> Vec<u8> {
        let link = PacketBuilder::ethernet2([1; 6], [2; 6]);
        let ip = if ipv6 { link.ipv6([1; 16], [2; 16], 9) } else { link.ipv4([1; 4], [2; 4], 9) };
        let mut frame = Vec::new();
        ip.udp(7, 8).write(&mut frame, payload).unwrap();
        frame
    }

    fn cut(whole: &[u8], span: Range<usize>) -> Vec<u8> {
        let headers = Headers::decode(whole).unwrap();
        let data = &whole[headers.transport..];
        let more = u16::from(span.end < data.len());
        let mut frame = whole[..headers.transport].to_vec();
        if headers.tuple.ipv6 {
            frame[20] = 44;
            frame.extend([17, 0, 0, 0, 0, 0, 0, 0]);
            put_be16(&mut frame, 56, span.start as u16 | more);
            put_be16(&mut frame, 18, 8 + span.len() as u16);
        } else {
            put_be16(&mut frame, 20, 0x4000 | more << 13 | span.start as u16 >> 3);
            put_be16(&mut frame, 16, 20 + span.len() as u16);
        }
        [&frame, &data[span]].concat()
    }

    fn add(defragmenter: &mut Defragmenter, frame: &[u8], second: u64) -> Outcome {
        defragmenter.add(frame, &Headers::decode(frame).unwrap(), 0, Timestamp::from_secs(second))
    }

    #[test]
    fn any_order_and_overlap_gives_the_packet_back() {
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..200 {
            let original = whole(round % 2 == 0, &Vec::from_iter((0..395).map(|_| random.u8(..))));
            let mut defragmenter = Defragmenter::new(Defrag::default());
            let result = loop {
                let start = random.usize(..=50) * 8;
                let span = start..(start + random.usize(1..20) * 8).min(403);
                if let Outcome::Complete(result) = add(&mut defragmenter, &cut(&original, span), 0) {
                    break result;
                }
            };
            assert_eq!(result.frame, original);
            assert_eq!(defragmenter.held(), 0);
        }
    }

    #[test]
    fn the_first_bytes_win() {
        let (first, second) = (whole(false, &[b'a'; 24]), whole(false, &[b'b'; 24]));
        let mut defragmenter = Defragmenter::new(Defrag::default());
        assert_eq!(add(&mut defragmenter, &cut(&first, 16..32), 0), Outcome::Held);
        let Outcome::Complete(result) = add(&mut defragmenter, &cut(&second, 0..24), 0) else { panic!() };
        assert_eq!(&result.frame[42..], b"bbbbbbbbaaaaaaaaaaaaaaaa");
        assert_eq!((result.largest, result.fragments, defragmenter.counters().overlaps), (44, 2, 1));
    }

    #[test]
    fn what_is_left_of_a_packet_does_not_join_the_next_with_its_identifier() {
        let (old, new) = (whole(false, &[b'a'; 24]), whole(false, &[b'b'; 24]));
        let (mut defragmenter, other) = (Defragmenter::new(Defrag::default()), whole(true, &[0; 24]));
        add(&mut defragmenter, &cut(&old, 16..32), 0);
        for span in [0..16, 16..32].into_iter().cycle().take(2 << 16) {
            add(&mut defragmenter, &cut(&other, span), 0);
        }
        assert_eq!(add(&mut defragmenter, &cut(&new, 0..16), 0), Outcome::Held);
        let Outcome::Complete(result) = add(&mut defragmenter, &cut(&new, 16..32), 0) else { panic!() };
        assert_eq!((result.frame, defragmenter.expire(Timestamp(0))), (new, 1));
    }

    #[test]
    fn time_memory_and_length_are_bounded() {
        let (short, long) = (whole(false, &[0; 24]), whole(false, &[0; 900]));
        let mut defragmenter = Defragmenter::new(Defrag { memcap: 1000, when_full: WhenFull::Drop });
        assert_eq!(
            add(&mut defragmenter, &cut(&long, 0..800), 0),
            Outcome::Refused(DropReason::FragmentLimit)
        );
        assert_eq!(add(&mut defragmenter, &cut(&short, 16..32), 0), Outcome::Held);
        assert_eq!(add(&mut defragmenter, &cut(&long, 24..40), 0), Outcome::Refused(DropReason::BadFragment));
        assert_eq!(add(&mut defragmenter, &cut(&short, 0..16), 60), Outcome::Held);
        assert_eq!(defragmenter.expire(Timestamp::from_secs(120)), 2);
    }
}
