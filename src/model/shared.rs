//! Memory that workers, the control thread and the BPF programs use at once.
//!
//! Invariant: every [`Shareable`] type consists of atomics only, so any bit pattern is a valid value and
//! another party may write at any time.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use memmap2::{Advice, MmapOptions, MmapRaw};

macro_rules! shared_integer {
    ($name:ident, $atomic:ty, $integer:ty) => {
        /// An integer whose loads and stores are atomic, and on x86 cost no more than plain ones.
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name($atomic);

        impl $name {
            #[inline]
            pub fn get(&self) -> $integer {
                self.0.load(Relaxed)
            }

            #[inline]
            pub fn set(&self, value: $integer) {
                self.0.store(value, Relaxed);
            }

            /// Also sees what was written before the matching `publish` or `replace`.
            #[inline]
            pub fn acquire(&self) -> $integer {
                self.0.load(Acquire)
            }

            #[inline]
            pub fn publish(&self, value: $integer) {
                self.0.store(value, Release);
            }

            #[inline]
            pub fn replace(&self, old: $integer, new: $integer) -> bool {
                self.0.compare_exchange(old, new, AcqRel, Relaxed).is_ok()
            }

            /// For a counter with a single writer.
            #[inline]
            pub fn add(&self, amount: $integer) {
                self.set(self.get().wrapping_add(amount));
            }

            #[inline]
            pub fn atomic(&self) -> &$atomic {
                &self.0
            }
        }
    };
}

shared_integer!(SharedU8, AtomicU8, u8);
shared_integer!(SharedU16, AtomicU16, u16);
shared_integer!(SharedU32, AtomicU32, u32);
shared_integer!(SharedU64, AtomicU64, u64);

/// # Safety
///
/// The type must be made of shared integers alone, and need no more than page alignment.
pub unsafe trait Shareable: Sync {}

/// A mapped array.
pub struct Region<T: Shareable> {
    map: MmapRaw,
    len: usize,
    items: PhantomData<T>,
}

impl<T: Shareable> Region<T> {
    /// Zeros that take memory only once they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(len * size_of::<T>()).map_anon()?);
        Ok(Self { map, len, items: PhantomData })
    }

    /// Maps a BPF array, which the kernel refuses if it is shorter.
    pub fn map(array: BorrowedFd, len: usize) -> io::Result<Self> {
        const { assert!(size_of::<T>().is_multiple_of(8), "the kernel would pad each item") };
        let map = MmapOptions::new().len(len * size_of::<T>()).map_raw(array.as_raw_fd())?;
        Ok(Self { map, len, items: PhantomData })
    }

    /// Trades memory for fewer TLB misses, where the kernel agrees.
    pub fn prefer_huge_pages(&self) {
        let _ = self.map.advise(Advice::HugePage);
    }
}

impl<T: Shareable> Deref for Region<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned, holds `len` items and lives as long as `self`; see `Shareable`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.len) }
    }
}

/// The address of something that will be needed soon. It may be gone by then, since it is never read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hint(usize);

impl Hint {
    #[inline(always)]
    pub fn of<T: ?Sized>(value: &T) -> Self {
        Self(std::ptr::from_ref(value).addr())
    }

    /// Starts loading the cache line that lies so many bytes further.
    #[inline(always)]
    pub fn prefetch(self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing that the program can observe, and never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch(std::ptr::without_provenance(self.0.wrapping_add(offset)), _MM_HINT_T0);
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (self.0, offset);
    }
}

/// Starts loading the first cache line of `value`.
#[inline(always)]
pub fn prefetch_line<T: ?Sized>(value: &T) {
    Hint::of(value).prefetch(0);
}

/// Starts loading every cache line of `value`.
#[inline(always)]
pub fn prefetch<T: ?Sized>(value: &T) {
    // A value that does not start a line may end in one more.
    let len = size_of_val(value);
    for line in 0..=len.div_ceil(64) {
        Hint::of(value).prefetch((64 * line).min(len.saturating_sub(1)));
    }
}

/// For what workers hold a fraction of a microsecond. Releasing it is a plain store, which unlike a mutex's does
/// not wait for the holder's writes to reach the cache.
pub type BriefLock<T> = spin::mutex::SpinMutex<T, spin::Yield>;
pub type BriefGuard<'a, T> = spin::mutex::SpinMutexGuard<'a, T, spin::Yield>;
