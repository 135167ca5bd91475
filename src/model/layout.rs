//! The types that the BPF programs share with the workers, generated from bpf/maps.h, which explains them.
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

shareable!(FlowRecord, FlowBucket, Settings, EgressNote, Tap);
plain!(FlowEntry, FlowHop, ActionCount, LocalAddress, Handback, FrameCopy);

impl Port {
    pub fn set_mac(&self, [a, b, c, d, e, f]: [u8; 6]) {
        self.mac.set(u64::from_ne_bytes([a, b, c, d, e, f, 0, 0]));
    }
}

const _: () = assert!(FLOW_PATH_KERNEL == super::Path::Kernel as u8);
const _: () = assert!(FLOW_PATH_OFFLOAD == super::Path::Offload as u8);
const _: () = assert!(FLOW_PATH_DROP == super::Path::Drop as u8);
