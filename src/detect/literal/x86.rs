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
            return unsafe {
                match filter.longest {
                    ..=2 => bytewise_avx2::<2>(filter, bytes, candidate),
                    3 => bytewise_avx2::<3>(filter, bytes, candidate),
                    _ => bytewise_avx2::<WIDTH>(filter, bytes, candidate),
                }
            };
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
        unsafe {
            // Clearing the room for many blocks would be a large part of a short scan.
            match (GRAM, bytes.len() <= 64) {
                (2, true) => grams_avx2::<GRAM, 2, 2>(filter, bytes, candidate),
                (2, false) => grams_avx2::<GRAM, 2, 16>(filter, bytes, candidate),
                (_, true) => grams_avx2::<GRAM, 1, 2>(filter, bytes, candidate),
                (_, false) => grams_avx2::<GRAM, 1, 16>(filter, bytes, candidate),
            }
        }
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

#[inline]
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

/// Only the last `TESTED` bytes of each window are looked up.
#[target_feature(enable = "avx2,bmi2")]
fn bytewise_avx2<const TESTED: usize>(
    filter: &bytewise::Filter,
    bytes: &[u8],
    mut candidate: impl FnMut(usize, u8),
) {
    const BEFORE: usize = WIDTH - 1;
    // A vector needs the bytes before its first lane, so the first few go singly, or zeros are put in front.
    let mut padded = [0; 2 * BEFORE + 32];
    let (text, done) = match bytes.len() {
        ..=WIDTH => return filter.scan(bytes, 0..bytes.len(), candidate),
        len if len < BEFORE + 32 => {
            padded[BEFORE..][..len].copy_from_slice(bytes);
            (&padded[..BEFORE + len.max(32)], 0)
        }
        _ => (bytes, BEFORE),
    };
    filter.scan(bytes, 0..done, &mut candidate);
    let last_start = text.len() - BEFORE - 32;
    let tables = filter.by_nibble.map(|pair| pair.map(|table| _mm256_broadcastsi128_si256(cast(table))));
    let nibble = _mm256_set1_epi8(15);
    let mut next = 0;
    while next < last_start + 32 {
        // The last block overlaps the one before.
        let start = next.min(last_start);
        let block = &text[start..start + BEFORE + 32];
        let mut buckets = _mm256_set1_epi8(-1);
        for (back, &[low, high]) in tables[..TESTED].iter().enumerate() {
            let text: __m256i = pod_read_unaligned(&block[BEFORE - back..][..32]);
            let low = _mm256_shuffle_epi8(low, _mm256_and_si256(text, nibble));
            let high = _mm256_shuffle_epi8(high, _mm256_and_si256(_mm256_srli_epi16::<4>(text), nibble));
            buckets = _mm256_and_si256(buckets, _mm256_and_si256(low, high));
        }
        let lanes = nonzero_lanes(buckets) & u64::MAX << (next - start);
        if lanes != 0 {
            let lanes = _bzhi_u64(lanes, (bytes.len() - done - start).min(32) as u32);
            report(lanes, &cast::<_, [u8; 32]>(buckets), done + start + 1, &mut candidate);
        }
        next += 32;
    }
}

/// The table indices of the grams at the sixteen even places that start `bytes`.
#[inline]
#[target_feature(enable = "avx2")]
fn hash_grams<const GRAM: usize>(bytes: &[u8], shift: u32) -> __m256i {
    let mut sum = _mm256_setzero_si256();
    for at in 0..GRAM {
        let text: __m256i = pod_read_unaligned(&bytes[at..at + 32]);
        let case = _mm256_and_si256(_mm256_srli_epi16::<1>(text), _mm256_set1_epi16(0x20));
        let folded = _mm256_and_si256(_mm256_xor_si256(case, _mm256_set1_epi16(0xff)), text);
        sum = _mm256_add_epi16(sum, _mm256_mullo_epi16(folded, _mm256_set1_epi16(MULTIPLIERS[at] as i16)));
    }
    _mm256_srl_epi16(sum, _mm_cvtsi32_si128(shift as i32))
}

/// Loads from the table are the cost, so a window that holds two grams or more is tested at every other
/// place only. `PHASES` is then one, and otherwise two. It takes `BLOCKS` of 32 bytes at a time.
#[target_feature(enable = "avx2,bmi2")]
fn grams_avx2<const GRAM: usize, const PHASES: usize, const BLOCKS: usize>(
    filter: &grams::Filter<GRAM>,
    bytes: &[u8],
    mut candidate: impl FnMut(usize, u8),
) {
    let (table, shift) = filter.table();
    assert!(usize::from(u16::MAX >> shift) < table.len());
    let (grams, mut state) =
        (bytes.len().saturating_sub(GRAM - 1), _mm256_set1_epi64x(filter.initial as i64));
    let whole = bytes.len().saturating_sub(GRAM) / 32 * 32;
    let mut padded = [0; 64];
    padded[..bytes.len() - whole].copy_from_slice(&bytes[whole..]);
    // Three short loops, so that a mispredicted candidate does not hold up the loads of later blocks.
    let mut hashed = [[_mm256_setzero_si256(); PHASES]; BLOCKS];
    let mut passed = [_mm256_setzero_si256(); BLOCKS];
    for first in (0..grams).step_by(32 * BLOCKS) {
        let hashed = &mut hashed[..(grams - first).div_ceil(32).min(BLOCKS)];
        for (block, indices) in hashed.iter_mut().enumerate() {
            let start = first + 32 * block;
            let text = if start < whole { &bytes[start..start + 32 + GRAM] } else { &padded[..32 + GRAM] };
            for (phase, indices) in indices.iter_mut().enumerate() {
                *indices = hash_grams::<GRAM>(&text[phase..], shift);
            }
        }
        let mut busy = 0u32;
        for (block, (phases, buckets)) in hashed.iter().zip(&mut passed).enumerate() {
            // Each 64-bit lane gathers eight positions, and spills into the next what reaches beyond them.
            let (mut within, mut beyond) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for (phase, indices) in cast_slice::<_, [u16; 16]>(phases).iter().enumerate() {
                // SAFETY: an index is a `u16` shifted right by `shift`, as in the assertion.
                let entry = |at: usize| unsafe { *table.get_unchecked(usize::from(indices[at])) };
                for at in 0..4 {
                    let entries: __m256i = cast([entry(at), entry(4 + at), entry(8 + at), entry(12 + at)]);
                    let bits = 8 * (2 * at + phase) as i32;
                    within = _mm256_or_si256(within, _mm256_sll_epi64(entries, _mm_cvtsi32_si128(bits)));
                    beyond = _mm256_or_si256(beyond, _mm256_srl_epi64(entries, _mm_cvtsi32_si128(64 - bits)));
                }
            }
            let carried = _mm256_permute4x64_epi64::<0b10_01_00_11>(beyond);
            let excluded = _mm256_or_si256(within, _mm256_blend_epi32::<3>(carried, state));
            (*buckets, state) = (_mm256_xor_si256(excluded, _mm256_set1_epi8(-1)), carried);
            busy |= u32::from(_mm256_testz_si256(*buckets, *buckets) == 0) << block;
        }
        while busy != 0 {
            let block = busy.trailing_zeros() as usize;
            busy &= busy - 1;
            let start = first + 32 * block;
            let lanes = _bzhi_u64(nonzero_lanes(passed[block]), (grams - start).min(32) as u32);
            report(lanes, cast_slice(&passed[block..=block]), start + GRAM, &mut candidate);
        }
    }
}
