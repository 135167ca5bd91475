//! Checked header views and checksums.
//!
//! [`Headers`] records where a frame's headers lie, with every bound checked once. The views that it
//! hands out read from the same bytes without further tests.

pub mod build;
pub mod checksum;
pub mod fragment;
mod headers;
pub mod icmp;
mod ip;
pub mod rewrite;
pub mod segments;
pub mod tcp;
pub mod tunnel;
pub mod vlan;

pub use headers::{DecodeError, Fragment, Headers, Malformed};

pub const ETHERNET_LEN: usize = 14;
pub const IPV4_LEN: usize = 20;
pub const IPV6_LEN: usize = 40;
pub const UDP_LEN: usize = 8;

pub mod ether_type {
    pub const IPV4: u16 = 0x0800;
    pub const IPV6: u16 = 0x86dd;
    pub const VLAN: u16 = 0x8100;
    pub const QINQ: u16 = 0x88a8;
    pub const QINQ_OLD: u16 = 0x9100;
}

#[inline]
pub fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
pub fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[inline]
pub fn put_be16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}
