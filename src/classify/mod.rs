//! Finds the first of many rules whose fields all hold for a connection. Policy and NAT share it.
//!
//! Every field is a number, and every condition a set of ranges of numbers: an interface's name, at most
//! fifteen bytes, is read as one too, so that `eth1.*` is a range.

mod index;
mod selector;
mod spans;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::net::IpAddr;

use strum::{EnumCount, EnumIter};

use crate::model::{Address, Tuple};
pub use index::{Classifier, Idleness};
pub use selector::{Condition, Selector};
pub use spans::Spans;
pub use vocabulary::{Vocabulary, Word, address_range, number_range};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumCount, EnumIter)]
pub enum Field {
    In,
    Out,
    Vlan,
    Source,
    Destination,
    Protocol,
    SourcePort,
    DestinationPort,
    IcmpType,
}

/// The value of a port or an ICMP type in a packet that has none.
const ABSENT: u128 = 1 << 16;
/// IPv4 addresses lie below this number, and IPv6 addresses from it up.
const FIRST_IPV6: u128 = 1 << 32;

/// An interface as rules see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interface(u128);

impl Interface {
    /// The zone `self`.
    pub const HOST: Self = Self(0);
    /// One that no name stands for, such as a VLAN without a device.
    pub const UNKNOWN: Self = Self(1);

    pub fn named(name: &str) -> Self {
        let mut bytes = [0; 16];
        bytes.iter_mut().zip(name.bytes()).for_each(|(byte, letter)| *byte = letter);
        Self(u128::from_be_bytes(bytes))
    }

    #[inline]
    pub fn number(self) -> u128 {
        self.0
    }
}

impl std::fmt::Display for Interface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::HOST => f.write_str("self"),
            Self::UNKNOWN => f.write_str("?"),
            Self(name) => f.write_str(String::from_utf8_lossy(&name.to_be_bytes()).trim_end_matches('\0')),
        }
    }
}

/// A new connection's way avoids `IpAddr`, whose bytes are not aligned: each copy of one stalls the processor.
impl Address {
    #[inline(always)]
    pub fn number(self, ipv6: bool) -> u128 {
        let [a, b, c, d, ..] = self.0;
        if ipv6 {
            u128::from_be_bytes(self.0).max(FIRST_IPV6)
        } else {
            u32::from_be_bytes([a, b, c, d]).into()
        }
    }

    #[inline(always)]
    pub fn numbered(number: u128) -> Self {
        Self((if number < FIRST_IPV6 { number << 96 } else { number }).to_be_bytes())
    }
}

pub fn address_number(address: IpAddr) -> u128 {
    Address::from(address).number(address.is_ipv6())
}

pub fn number_address(number: u128) -> IpAddr {
    Address::numbered(number).to_ip(number >= FIRST_IPV6)
}

/// The first packet of a connection, as rules see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crossing {
    pub from: Interface,
    pub to: Interface,
    /// The innermost tag's identifier, or zero.
    pub vlan: u16,
    pub tuple: Tuple,
    pub icmp_type: Option<u8>,
}

/// A value for each [`Field`].
pub type Point = [u128; Field::COUNT];

impl Crossing {
    #[inline(always)]
    pub fn point(&self) -> Point {
        let tuple = &self.tuple;
        let port = |port: u16| if tuple.has_ports() { port.into() } else { ABSENT };
        [
            self.from.0,
            self.to.0,
            self.vlan.into(),
            tuple.src.number(tuple.ipv6),
            tuple.dst.number(tuple.ipv6),
            tuple.protocol.into(),
            port(tuple.src_port),
            port(tuple.dst_port),
            self.icmp_type.map_or(ABSENT, |kind| u128::from(tuple.ipv6) << 8 | u128::from(kind)),
        ]
    }
}
