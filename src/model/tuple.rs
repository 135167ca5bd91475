//! Who talks to whom.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    ToServer = 0,
    ToClient = 1,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::ToServer, Self::ToClient];

    pub const fn reverse(self) -> Self {
        match self {
            Self::ToServer => Self::ToClient,
            Self::ToClient => Self::ToServer,
        }
    }

    pub const fn index(self) -> usize {
        self as usize
    }
}

/// An address as on the wire. IPv4 fills the first four bytes and leaves the rest zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(align(8))]
pub struct Address(pub [u8; 16]);

impl Address {
    #[inline]
    pub fn from_slice(bytes: &[u8]) -> Self {
        // Built in a register, since a wide load must wait for narrow stores.
        if let Ok(ipv4) = bytes.try_into() {
            return Self(u128::from(u32::from_le_bytes(ipv4)).to_le_bytes());
        }
        let mut address = [0; 16];
        address[..bytes.len()].copy_from_slice(bytes);
        Self(address)
    }

    #[inline]
    pub fn bytes(&self, ipv6: bool) -> &[u8] {
        if ipv6 { &self.0 } else { &self.0[..4] }
    }

    #[inline]
    pub fn to_ip(self, ipv6: bool) -> IpAddr {
        let [a, b, c, d, ..] = self.0;
        if ipv6 { Ipv6Addr::from(self.0).into() } else { Ipv4Addr::new(a, b, c, d).into() }
    }
}

impl From<IpAddr> for Address {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::from_slice(&ip.octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

/// Addresses, ports and protocol of one direction.
///
/// An ICMP query has its identifier as the asking side's port, and the request's type as
/// the other's. Any other packet without ports has zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub src: Address,
    pub dst: Address,
    pub src_port: u16,
    pub dst_port: u16,
    pub protocol: u8,
    pub ipv6: bool,
}

impl Tuple {
    #[inline]
    pub fn src_ip(&self) -> IpAddr {
        self.src.to_ip(self.ipv6)
    }

    #[inline]
    pub fn dst_ip(&self) -> IpAddr {
        self.dst.to_ip(self.ipv6)
    }

    #[inline]
    pub fn reverse(&self) -> Self {
        Self { src: self.dst, dst: self.src, src_port: self.dst_port, dst_port: self.src_port, ..*self }
    }

    #[inline]
    pub fn has_ports(&self) -> bool {
        matches!(self.protocol, protocol::TCP | protocol::UDP | protocol::SCTP)
    }

    #[inline]
    pub fn is_icmp(&self) -> bool {
        self.protocol == if self.ipv6 { protocol::ICMPV6 } else { protocol::ICMP }
    }
}

impl fmt::Display for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_ports() {
            let end = std::net::SocketAddr::new;
            write!(f, "{} -> {}", end(self.src_ip(), self.src_port), end(self.dst_ip(), self.dst_port))
        } else {
            write!(f, "{} -> {}", self.src_ip(), self.dst_ip())
        }
    }
}
