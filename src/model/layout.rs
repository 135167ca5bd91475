//! The types that the BPF programs share with the workers, generated from bpf/maps.h, which explains them.
//!
//! Invariant: a type that is named `shareable!` here has only shared integers in bpf/maps.h, and one that is named
//! `plain!` has only plain integers and no padding. Nothing checks that when a field is added.
#![allow(unsafe_code)]

use super::shared::{Shareable, SharedU8, SharedU16, SharedU32, SharedU64};

type U8 = u8;
type U16 = u16;
type U32 = u32;
type U64 = u64;

include!(concat!(env!("OUT_DIR"), "/layout.rs"));

macro_rules! shareable {
    ($($name:ident),*) => {$(
        // SAFETY: bpf/maps.h declares each of its fields as a shared integer, or an array or struct of them.
        unsafe impl Shareable for $name {}
    )*};
}

macro_rules! plain {
    ($($name:ident),*) => {$(
        impl Clone for $name {
            fn clone(&self) -> Self {
                *self
            }
        }
        impl Copy for $name {}
        // SAFETY: it consists of integers.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: it consists of integers, which bpf/maps.h lays out without padding.
        unsafe impl bytemuck::Pod for $name {}
    )*};
}

shareable!(Detained, FlowRecord, FlowBucket, Settings, EgressNote, MergedNote, Tap);
plain!(FlowEntry, FlowHop, ActionCount, LocalAddress, Handback, FrameCopy);

impl Port {
    pub fn set_mac(&self, [a, b, c, d, e, f]: [u8; 6]) {
        self.mac.set(u64::from_ne_bytes([a, b, c, d, e, f, 0, 0]));
    }
}

impl FlowBucket {
    /// A bit for each item whose bits in `mask` are `wanted`.
    #[inline(always)]
    pub fn matching(&self, mask: u32, wanted: u32) -> u32 {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE2, and the loads stay within the bucket. They are written out because
        // the items are atomics; the processor tears none of them.
        unsafe {
            use std::arch::x86_64::*;
            const { assert!(size_of::<Self>() == 64) };
            let (a, b, c, d): (__m128i, __m128i, __m128i, __m128i);
            std::arch::asm!(
                "movdqu {a}, [{at}]", "movdqu {b}, [{at} + 16]", "movdqu {c}, [{at} + 32]", "movdqu {d}, [{at} + 48]",
                at = in(reg) self, a = out(xmm_reg) a, b = out(xmm_reg) b, c = out(xmm_reg) c, d = out(xmm_reg) d,
                options(readonly, nostack, preserves_flags),
            );
            let (mask, wanted) = (_mm_set1_epi32(mask as i32), _mm_set1_epi32(wanted as i32));
            let test = |four| _mm_cmpeq_epi32(_mm_and_si128(four, mask), wanted);
            let hits = _mm_packs_epi16(_mm_packs_epi32(test(a), test(b)), _mm_packs_epi32(test(c), test(d)));
            _mm_movemask_epi8(hits) as u32 & ((1 << BUCKET_ITEMS) - 1)
        }
        #[cfg(not(target_arch = "x86_64"))]
        self.matching_one_by_one(mask, wanted)
    }

    #[cfg(any(test, not(target_arch = "x86_64")))]
    fn matching_one_by_one(&self, mask: u32, wanted: u32) -> u32 {
        self.items.iter().rev().fold(0, |hits, item| hits << 1 | u32::from(item.get() & mask == wanted))
    }
}

#[test]
fn a_bucket_is_searched_alike_with_and_without_vectors() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = || random.u32(..) & 0x8100_0001;
    for _ in 0..1000 {
        let bucket = FlowBucket { items: Default::default(), spilled: SharedU32::default() };
        bucket.items.iter().chain([&bucket.spilled]).for_each(|item| item.set(word()));
        let (mask, wanted) = (word(), word());
        assert_eq!(bucket.matching(mask, wanted & mask), bucket.matching_one_by_one(mask, wanted & mask));
    }
}

const _: () = assert!(FLOW_PATH_KERNEL == super::Path::Kernel as u8);
const _: () = assert!(FLOW_PATH_OFFLOAD == super::Path::Offload as u8);
const _: () = assert!(FLOW_PATH_DROP == super::Path::Drop as u8);
