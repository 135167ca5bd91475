//! The filters in AVX2 and AVX-512. Each has a portable twin beside its tables.
//!
//! Invariants: a [`Vectors`] exists only if the processor has its instructions, and no lane that [`load_past`] takes
//! from beyond a haystack counts for anything.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::Matcher;
use super::bytewise::{self, WIDTH};
use super::confirm::{Search, Sieve, Stage};
use super::grams::{self, MULTIPLIERS};
use super::needle::Probe;

/// Up to here a haystack's grams are taken one block at a time, which needs no setting up.
const SHORT: usize = 160;

#[derive(Clone, Copy, Debug)]
pub(super) struct Vectors {
    has_avx512: bool,
}

impl Vectors {
    pub fn available() -> impl Iterator<Item = Self> {
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2");
        let avx512 = avx2 && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vbmi");
        [avx2.then_some(Self { has_avx512: false }), avx512.then_some(Self { has_avx512: true })]
            .into_iter()
            .flatten()
    }

    #[inline]
    pub fn search(self, matcher: &Matcher, search: &mut Search) {
        // SAFETY: `available` found AVX2.
        unsafe { self.search_avx2(matcher, search) }
    }

    /// Most haystacks are short, so all that those need is in one function.
    #[target_feature(enable = "avx2,bmi2")]
    fn search_avx2(self, matcher: &Matcher, search: &mut Search) {
        if let Some((filter, bytes, mut sieve)) = Stage::begin(&matcher.bytewise, search) {
            first_bytes_avx2(filter, bytes, &mut sieve);
            match filter.longest {
                _ if bytes.len() <= 32 => {}
                _ if self.has_avx512 => self.scan_later_bytes_widely(filter, bytes, sieve),
                ..=2 => later_bytes_avx2::<2>(filter, bytes, sieve),
                3 => later_bytes_avx2::<3>(filter, bytes, sieve),
                _ => later_bytes_avx2::<WIDTH>(filter, bytes, sieve),
            }
        }
        // Loads are the limit of the gram filters, so wider vectors gain nothing.
        if let Some((filter, bytes, sieve)) = Stage::begin(&matcher.pairs, search) {
            grams_avx2::<2, 2>(filter, bytes, sieve);
        }
        if let Some((filter, bytes, sieve)) = Stage::begin(&matcher.triples, search) {
            grams_avx2::<3, 1>(filter, bytes, sieve);
        }
    }

    #[inline(never)]
    fn scan_later_bytes_widely(self, filter: &bytewise::Filter, bytes: &[u8], mut sieve: Sieve) {
        assert!(self.has_avx512);
        let (mut next, mut buckets) = (32, [0; 64]);
        while next < bytes.len() {
            // SAFETY: `available` found AVX-512.
            let (start, lanes) = unsafe { bytewise_avx512(filter, bytes, next, &mut buckets) };
            sieve.take(start + 1, lanes, &buckets);
            next = start + 64;
        }
    }

    /// The first of the `places` that has both probes' bytes and is accepted.
    #[inline]
    pub fn find_probed(
        self,
        probes: &[Probe; 2],
        haystack: &[u8],
        places: usize,
        accept: impl FnMut(usize) -> bool,
    ) -> Option<usize> {
        // SAFETY: `available` found AVX2.
        unsafe { probes_avx2(probes, haystack, places, accept) }
    }
}

/// The 32 bytes from `at` on, with anything in the lanes that lie past the end of `bytes`, which is not empty.
///
/// Most fields are shorter than a vector, and a load from a padded copy would wait for the copy to reach the cache.
#[inline]
#[target_feature(enable = "avx2")]
fn load_past(bytes: &[u8], at: usize) -> __m256i {
    const IN_PAGE: usize = 4095;
    #[cold]
    fn padded(rest: &[u8]) -> [u8; 32] {
        std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))
    }
    let (first, last) = (bytes.as_ptr().wrapping_add(at), std::ptr::from_ref(&bytes[bytes.len() - 1]));
    if first.addr() + 31 > last.addr() | IN_PAGE {
        return cast(padded(bytes.get(at..).unwrap_or_default()));
    }
    let vector;
    // SAFETY: the load stays in the pages that hold `bytes`. In assembly, it may read memory that is not theirs.
    unsafe {
        asm!("vmovdqu {}, [{}]", out(ymm_reg) vector, in(reg) first, options(pure, readonly, nostack, preserves_flags));
    }
    vector
}

/// Passes on those of the first `count` lanes that have buckets.
#[inline]
#[target_feature(enable = "avx2,bmi2")]
fn report(buckets: __m256i, count: usize, first_end: usize, sieve: &mut Sieve) {
    let lanes = !_mm256_movemask_epi8(_mm256_cmpeq_epi8(buckets, _mm256_setzero_si256())) as u32;
    let lanes = _bzhi_u32(lanes, count.min(32) as u32);
    if lanes != 0 {
        sieve.take(first_end, lanes.into(), &cast::<_, [u8; 32]>(buckets));
    }
}

/// The first block of 64 bytes, from `start` on, with a candidate: its start, its lanes and their buckets.
///
/// It calls nothing, so that the tables stay in registers.
#[inline(never)]
#[target_feature(enable = "avx512bw,avx512vbmi,bmi2")]
fn bytewise_avx512(
    filter: &bytewise::Filter,
    bytes: &[u8],
    mut start: usize,
    out: &mut [u8; 64],
) -> (usize, u64) {
    // SAFETY: any bytes are a vector, and the tables are the one field of an aligned `repr(C)` type.
    let tables = unsafe { transmute::<&[[u8; 256]; WIDTH], &[[__m512i; 4]; WIDTH]>(&filter.allowed.0) };
    while start < bytes.len() {
        let present = _bzhi_u64(u64::MAX, (bytes.len() - start).min(64) as u32);
        let mut buckets = _mm512_set1_epi8(-1);
        for (back, &[a, b, c, d]) in tables.iter().enumerate() {
            let readable = present & u64::MAX << back.saturating_sub(start);
            let first = bytes.as_ptr().wrapping_add(start).wrapping_sub(back);
            // SAFETY: the mask leaves out the lanes before and after `bytes`.
            let text = unsafe { _mm512_maskz_loadu_epi8(readable, first.cast()) };
            let (low, high) = (_mm512_permutex2var_epi8(a, text, b), _mm512_permutex2var_epi8(c, text, d));
            buckets = _mm512_and_si512(buckets, _mm512_mask_blend_epi8(_mm512_movepi8_mask(text), low, high));
        }
        let lanes = _mm512_mask_test_epi8_mask(present, buckets, buckets);
        if lanes != 0 {
            // SAFETY: `out` has room for a vector.
            unsafe { _mm512_storeu_si512(out.as_mut_ptr().cast(), buckets) };
            return (start, lanes);
        }
        start += 64;
    }
    (start, 0)
}

/// For each lane, the buckets that admit the last `TESTED` bytes of its window, of which `text(back)` has one.
#[inline]
#[target_feature(enable = "avx2")]
fn admitting<const TESTED: usize>(filter: &bytewise::Filter, text: impl Fn(usize) -> __m256i) -> __m256i {
    let (mut buckets, nibble) = (_mm256_set1_epi8(-1), _mm256_set1_epi8(15));
    for (back, &[low, high]) in filter.by_nibble[..TESTED].iter().enumerate() {
        let text = text(back);
        let (low, high) = (_mm256_broadcastsi128_si256(cast(low)), _mm256_broadcastsi128_si256(cast(high)));
        let low = _mm256_shuffle_epi8(low, _mm256_and_si256(text, nibble));
        let high = _mm256_shuffle_epi8(high, _mm256_and_si256(_mm256_srli_epi16::<4>(text), nibble));
        buckets = _mm256_and_si256(buckets, _mm256_and_si256(low, high));
    }
    buckets
}

#[inline]
#[target_feature(enable = "avx2,bmi2")]
fn first_bytes_avx2(filter: &bytewise::Filter, bytes: &[u8], sieve: &mut Sieve) {
    // Zeros stand in for the bytes before the first.
    let first = load_past(bytes, 0);
    let earlier = _mm256_permute2x128_si256::<0x08>(first, first);
    let texts = [
        first,
        _mm256_alignr_epi8::<15>(first, earlier),
        _mm256_alignr_epi8::<14>(first, earlier),
        _mm256_alignr_epi8::<13>(first, earlier),
    ];
    report(admitting::<WIDTH>(filter, |back| texts[back]), bytes.len(), 1, sieve);
}

#[inline(never)]
#[target_feature(enable = "avx2,bmi2")]
fn later_bytes_avx2<const TESTED: usize>(filter: &bytewise::Filter, bytes: &[u8], mut sieve: Sieve) {
    const BEFORE: usize = WIDTH - 1;
    let mut start = 32;
    while let Some(block) = bytes.get(start - BEFORE..start + 32) {
        let buckets = admitting::<TESTED>(filter, |back| pod_read_unaligned(&block[BEFORE - back..][..32]));
        report(buckets, 32, start + 1, &mut sieve);
        start += 32;
    }
    if start < bytes.len() {
        let buckets = admitting::<TESTED>(filter, |back| load_past(bytes, start - back));
        report(buckets, bytes.len() - start, start + 1, &mut sieve);
    }
}

/// The table indices of the grams at the sixteen even places of a block, whose bytes from `at` on are `text(at)`.
#[inline]
#[target_feature(enable = "avx2")]
fn hash_grams<const GRAM: usize>(shift: u32, text: impl Fn(usize) -> __m256i) -> __m256i {
    let mut sum = _mm256_setzero_si256();
    for (at, &multiplier) in MULTIPLIERS[..GRAM].iter().enumerate() {
        let text = text(at);
        let case = _mm256_and_si256(_mm256_srli_epi16::<1>(text), _mm256_set1_epi16(0x20));
        let folded = _mm256_and_si256(_mm256_xor_si256(case, _mm256_set1_epi16(0xff)), text);
        sum = _mm256_add_epi16(sum, _mm256_mullo_epi16(folded, _mm256_set1_epi16(multiplier as i16)));
    }
    _mm256_srl_epi16(sum, _mm_cvtsi32_si128(shift as i32))
}

/// A pass of the gram filter over a haystack, in blocks of 32 bytes.
///
/// Loads from the table are the cost, so a window that holds two grams or more is tested at every other place only.
/// `PHASES` is then one, and otherwise two.
struct GramPass<'a, const GRAM: usize, const PHASES: usize> {
    table: &'a [u64],
    shift: u32,
    /// Its lowest 64 bits are what earlier blocks exclude at the next eight places.
    carried: __m256i,
}

/// What [`GramPass::hash`] gives.
#[derive(Clone, Copy)]
struct Indices<const PHASES: usize>([__m256i; PHASES]);

impl<'a, const GRAM: usize, const PHASES: usize> GramPass<'a, GRAM, PHASES> {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(filter: &'a grams::Filter<GRAM>) -> Self {
        let (table, shift) = filter.table();
        assert!(usize::from(u16::MAX) >> shift < table.len());
        Self { table, shift, carried: _mm256_set1_epi64x(filter.initial as i64) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn hash(&self, bytes: &[u8], start: usize) -> Indices<PHASES> {
        let mut phases = [_mm256_setzero_si256(); PHASES];
        for (phase, indices) in phases.iter_mut().enumerate() {
            *indices = match bytes.get(start..start + 32 + GRAM) {
                Some(text) => {
                    hash_grams::<GRAM>(self.shift, |at| pod_read_unaligned(&text[phase + at..][..32]))
                }
                None => {
                    // Whatever follows the haystack would only pull more of the table into the cache.
                    let places = _mm256_setr_epi16(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
                    let present = _mm256_cmpgt_epi16(_mm256_set1_epi16((bytes.len() - start) as i16), places);
                    let all = hash_grams::<GRAM>(self.shift, |at| load_past(bytes, start + phase + at));
                    _mm256_and_si256(all, present)
                }
            };
        }
        Indices(phases)
    }

    /// The buckets that may have a window ending with each gram of the next block.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn look_up(&mut self, Indices(phases): &Indices<PHASES>) -> __m256i {
        // Each 64-bit lane gathers eight positions, and spills into the next what reaches beyond them.
        let (mut within, mut beyond) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        for (phase, indices) in cast_slice::<_, [u16; 16]>(phases).iter().enumerate() {
            // SAFETY: an index is zero or a `u16` shifted right by `shift`, as in the assertion in `new`.
            let entry = |at: usize| unsafe { *self.table.get_unchecked(usize::from(indices[at])) };
            for at in 0..4 {
                let entries: __m256i = cast([entry(at), entry(4 + at), entry(8 + at), entry(12 + at)]);
                let bits = 8 * (2 * at + phase) as i32;
                within = _mm256_or_si256(within, _mm256_sll_epi64(entries, _mm_cvtsi32_si128(bits)));
                beyond = _mm256_or_si256(beyond, _mm256_srl_epi64(entries, _mm_cvtsi32_si128(64 - bits)));
            }
        }
        let carried = _mm256_permute4x64_epi64::<0b10_01_00_11>(beyond);
        let earlier = _mm256_blend_epi32::<3>(carried, std::mem::replace(&mut self.carried, carried));
        _mm256_xor_si256(_mm256_or_si256(within, earlier), _mm256_set1_epi8(-1))
    }
}

#[inline]
#[target_feature(enable = "avx2,bmi2")]
fn grams_avx2<const GRAM: usize, const PHASES: usize>(
    filter: &grams::Filter<GRAM>,
    bytes: &[u8],
    mut sieve: Sieve,
) {
    if bytes.len() > SHORT {
        return many_grams_avx2::<GRAM, PHASES>(filter, bytes, sieve);
    }
    let (mut pass, grams) = (GramPass::<GRAM, PHASES>::new(filter), bytes.len().saturating_sub(GRAM - 1));
    let mut start = 0;
    while start < grams {
        let buckets = pass.look_up(&pass.hash(bytes, start));
        report(buckets, grams - start, start + GRAM, &mut sieve);
        start += 32;
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,bmi2")]
fn many_grams_avx2<const GRAM: usize, const PHASES: usize>(
    filter: &grams::Filter<GRAM>,
    bytes: &[u8],
    mut sieve: Sieve,
) {
    const BLOCKS: usize = 16;
    let (mut pass, grams) = (GramPass::<GRAM, PHASES>::new(filter), bytes.len().saturating_sub(GRAM - 1));
    // Three short loops, so that a mispredicted candidate does not hold up the loads of later blocks.
    let mut hashed = [Indices([_mm256_setzero_si256(); PHASES]); BLOCKS];
    let mut passed = [_mm256_setzero_si256(); BLOCKS];
    for first in (0..grams).step_by(32 * BLOCKS) {
        let hashed = &mut hashed[..(grams - first).div_ceil(32).min(BLOCKS)];
        for (block, indices) in hashed.iter_mut().enumerate() {
            *indices = pass.hash(bytes, first + 32 * block);
        }
        let mut busy = 0u32;
        for (block, (indices, buckets)) in hashed.iter().zip(&mut passed).enumerate() {
            *buckets = pass.look_up(indices);
            busy |= u32::from(_mm256_testz_si256(*buckets, *buckets) == 0) << block;
        }
        while busy != 0 {
            let block = busy.trailing_zeros() as usize;
            busy &= busy - 1;
            let start = first + 32 * block;
            report(passed[block], grams - start, start + GRAM, &mut sieve);
        }
    }
}

#[target_feature(enable = "avx2,bmi2")]
fn probes_avx2(
    [one, other]: &[Probe; 2],
    haystack: &[u8],
    places: usize,
    mut accept: impl FnMut(usize) -> bool,
) -> Option<usize> {
    let has = |probe: &Probe, text| {
        let folded = _mm256_or_si256(text, _mm256_set1_epi8(probe.fold as i8));
        _mm256_cmpeq_epi8(folded, _mm256_set1_epi8(probe.byte as i8))
    };
    let likely = |ones, others| {
        u64::from(_mm256_movemask_epi8(_mm256_and_si256(has(one, ones), has(other, others))) as u32)
    };
    let mut start = 0;
    while start < places {
        let (at_one, at_other) = (start + usize::from(one.at), start + usize::from(other.at));
        let (mut lanes, taken) =
            match (haystack.get(at_one..at_one + 64), haystack.get(at_other..at_other + 64)) {
                (Some(ones), Some(others)) if places - start >= 64 => {
                    let half = |at: usize| {
                        likely(
                            pod_read_unaligned(&ones[at..at + 32]),
                            pod_read_unaligned(&others[at..at + 32]),
                        )
                    };
                    (half(0) | half(32) << 32, 64)
                }
                _ => {
                    let lanes = likely(load_past(haystack, at_one), load_past(haystack, at_other));
                    (_bzhi_u64(lanes, (places - start).min(32) as u32), 32)
                }
            };
        while lanes != 0 {
            let place = start + lanes.trailing_zeros() as usize;
            if accept(place) {
                return Some(place);
            }
            lanes &= lanes - 1;
        }
        start += taken;
    }
    None
}

#[test]
fn no_search_reads_past_the_page_that_its_haystack_ends_in() {
    use super::{Literal, Needle};

    const PAGE: usize = 4096;
    let mut pages = memmap2::MmapMut::map_anon(2 * PAGE).unwrap();
    let (page, next) = pages.split_at_mut(PAGE);
    // SAFETY: the page is this test's, and nothing is to touch it again.
    assert_eq!(unsafe { libc::mprotect(next.as_mut_ptr().cast(), PAGE, libc::PROT_NONE) }, 0);
    page[PAGE - 5..].copy_from_slice(b"key07");
    let keys =
        Vec::from_iter((0..100).flat_map(|number| [format!("key{number:02}"), format!("{number:02}")]));
    let keys = keys.iter().map(String::as_bytes).chain([&b"7"[..]]);
    let matcher = Matcher::new(keys.map(|bytes| Literal { bytes, nocase: false, id: 0 }));
    for len in 5..250 {
        let (haystack, mut ends) = (&page[PAGE - len..], Vec::new());
        matcher.scan(haystack, 0, |_, end| ends.push(end));
        assert_eq!(ends, [len; 3]);
        assert_eq!(Needle::new(b"key07"[..].into()).find(haystack), Some(len - 5));
        // What follows a haystack in its page is loaded, and must not be found.
        matcher.scan(&haystack[..len - 1], 0, |_, end| panic!("a match ends at {end} of {len}"));
        assert_eq!(Needle::new(b"key07"[..].into()).find(&haystack[..len - 1]), None);
    }
}
