//! The filters in AVX2 and AVX-512. Each has a portable twin beside its tables.
//!
//! A [`Vectors`] exists only if the processor has its instructions.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::bytewise::{self, WIDTH};
use super::grams::{self, MULTIPLIERS};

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

    pub fn scan_bytewise(
        self,
        filter: &bytewise::Filter,
        bytes: &[u8],
        mut candidate: impl FnMut(usize, u8),
    ) {
        if !self.has_avx512 {
            // SAFETY: `available` found AVX2.
            return unsafe { bytewise_avx2(filter, bytes, candidate) };
        }
        let (mut next, mut buckets) = (0, [0; 64]);
        while next < bytes.len() {
            // SAFETY: `available` found AVX-512.
            let (start, lanes) = unsafe { bytewise_avx512(filter, bytes, next, &mut buckets) };
            report(lanes, &buckets, start + 1, &mut candidate);
            next = start + 64;
        }
    }

    /// Loads are the limit here, so wider vectors gain nothing.
    pub fn scan_grams<const GRAM: usize>(
        self,
        filter: &grams::Filter<GRAM>,
        bytes: &[u8],
        candidate: impl FnMut(usize, u8),
    ) {
        // SAFETY: `available` found AVX2.
        unsafe { grams_avx2(filter, bytes, candidate) }
    }
}

/// Passes on the lanes that are set in `lanes`; the first one's window ends at `first_end`.
#[inline(always)]
fn report(mut lanes: u64, buckets: &[u8], first_end: usize, candidate: &mut impl FnMut(usize, u8)) {
    while lanes != 0 {
        let lane = lanes.trailing_zeros() as usize;
        lanes &= lanes - 1;
        candidate(first_end + lane, buckets[lane]);
    }
}

#[target_feature(enable = "avx2")]
fn nonzero_lanes(bytes: __m256i) -> u64 {
    u64::from(!_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_setzero_si256())) as u32)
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
    // SAFETY: any bytes are a vector, and the tables are the first field of an aligned `repr(C)` type.
    let tables = unsafe { transmute::<&[[u8; 256]; WIDTH], &[[__m512i; 4]; WIDTH]>(&filter.allowed) };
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

#[target_feature(enable = "avx2,bmi2")]
fn bytewise_avx2(filter: &bytewise::Filter, bytes: &[u8], mut candidate: impl FnMut(usize, u8)) {
    const BEFORE: usize = WIDTH - 1;
    let Some(last_start) = bytes.len().checked_sub(BEFORE + 32) else {
        return filter.scan(bytes, 0..bytes.len(), candidate);
    };
    filter.scan(bytes, 0..BEFORE, &mut candidate);
    let tables = filter.by_nibble.map(|pair| pair.map(|table| _mm256_broadcastsi128_si256(cast(table))));
    let nibble = _mm256_set1_epi8(15);
    let mut next = 0;
    while next < last_start + 32 {
        // The last block overlaps the one before.
        let start = next.min(last_start);
        let block = &bytes[start..start + BEFORE + 32];
        let mut buckets = _mm256_set1_epi8(-1);
        for (back, &[low, high]) in tables.iter().enumerate() {
            let text: __m256i = pod_read_unaligned(&block[BEFORE - back..][..32]);
            let low = _mm256_shuffle_epi8(low, _mm256_and_si256(text, nibble));
            let high = _mm256_shuffle_epi8(high, _mm256_and_si256(_mm256_srli_epi16::<4>(text), nibble));
            buckets = _mm256_and_si256(buckets, _mm256_and_si256(low, high));
        }
        let lanes = nonzero_lanes(buckets) & u64::MAX << (next - start);
        if lanes != 0 {
            report(lanes, &cast::<_, [u8; 32]>(buckets), start + WIDTH, &mut candidate);
        }
        next += 32;
    }
}

/// The table indices of the 32 grams that start `bytes`: bytes 0-7 and 16-23, then 8-15 and 24-31.
#[target_feature(enable = "avx2")]
fn hash_grams<const GRAM: usize>(bytes: &[u8], shift: u32) -> [__m256i; 2] {
    let zero = _mm256_setzero_si256();
    let mut sums = [zero; 2];
    for at in 0..GRAM {
        let text: __m256i = pod_read_unaligned(&bytes[at..at + 32]);
        let case = _mm256_and_si256(_mm256_srli_epi16::<1>(text), _mm256_set1_epi8(0x20));
        let folded = _mm256_andnot_si256(case, text);
        let multiplier = _mm256_set1_epi16(MULTIPLIERS[at] as i16);
        for (sum, half) in
            sums.iter_mut().zip([_mm256_unpacklo_epi8(folded, zero), _mm256_unpackhi_epi8(folded, zero)])
        {
            *sum = _mm256_add_epi16(*sum, _mm256_mullo_epi16(half, multiplier));
        }
    }
    let shift = _mm_cvtsi32_si128(shift as i32);
    [_mm256_srl_epi16(sums[0], shift), _mm256_srl_epi16(sums[1], shift)]
}

#[target_feature(enable = "avx2,bmi2")]
fn grams_avx2<const GRAM: usize>(
    filter: &grams::Filter<GRAM>,
    bytes: &[u8],
    mut candidate: impl FnMut(usize, u8),
) {
    let (table, shift) = filter.table();
    assert!(usize::from(u16::MAX >> shift) < table.len());
    let (mut start, mut state) = (0, filter.initial);
    let grams = bytes.len().saturating_sub(GRAM - 1);
    let (rest, mut padded) = (&bytes[grams / 32 * 32..], [0; 64]);
    padded[..rest.len()].copy_from_slice(rest);
    // Indices are stored well before they are loaded, which is quicker than taking them from registers.
    let mut hashed = [[_mm256_setzero_si256(); 2]; 8];
    while start < grams {
        let hashed = &mut hashed[..(grams - start).div_ceil(32).min(8)];
        for (indices, start) in hashed.iter_mut().zip((start..).step_by(32)) {
            *indices = hash_grams::<GRAM>(bytes.get(start..start + 32 + GRAM - 1).unwrap_or(&padded), shift);
        }
        for indices in cast_slice::<_, [u16; 32]>(hashed) {
            // SAFETY: an index is a `u16` shifted right by `shift`, as in the assertion.
            let entry = |at: usize| unsafe { *table.get_unchecked(usize::from(indices[at])) };

            // Each 64-bit lane gathers eight positions, and spills into the next what reaches beyond them.
            let (mut within, mut beyond) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for at in 0..8 {
                let entries: __m256i = cast([entry(at), entry(16 + at), entry(8 + at), entry(24 + at)]);
                let bits = 8 * at as i32;
                within = _mm256_or_si256(within, _mm256_sll_epi64(entries, _mm_cvtsi32_si128(bits)));
                beyond = _mm256_or_si256(beyond, _mm256_srl_epi64(entries, _mm_cvtsi32_si128(64 - bits)));
            }
            let [a, b, c, last]: [u64; 4] = cast(beyond);
            let excluded = _mm256_or_si256(within, cast([state, a, b, c]));
            let buckets = _mm256_xor_si256(excluded, _mm256_set1_epi8(-1));
            let lanes = _bzhi_u64(nonzero_lanes(buckets), (grams - start).min(32) as u32);
            report(lanes, &cast::<_, [u8; 32]>(buckets), start + GRAM, &mut candidate);
            (start, state) = (start + 32, last);
        }
    }
}
