//! Turns the link layers of captures into Ethernet.

use super::{Cause, Record};
use crate::model::Fault;
use crate::wire::{be16, tunnel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Ethernet,
    RawIp,
    Loopback,
    Cooked,
    CookedV2,
    Ppp,
    CiscoHdlc,
}

impl Link {
    pub(super) fn from_type(number: u32) -> Result<Self, Cause> {
        Ok(match number {
            1 => Self::Ethernet,
            12 | 14 | 101 | 228 | 229 => Self::RawIp,
            0 | 108 => Self::Loopback,
            113 => Self::Cooked,
            276 => Self::CookedV2,
            9 | 50 => Self::Ppp,
            104 => Self::CiscoHdlc,
            _ => return Err(Cause::Link(number)),
        })
    }

    /// The EtherType, and where its payload starts.
    fn payload(self, bytes: &[u8]) -> Option<(u16, usize)> {
        let stated = |at, start| (bytes.len() >= start).then(|| (be16(bytes, at), start));
        let by_version = |start: usize| Some((tunnel::ip_ether_type(*bytes.get(start)?)?, start));
        match self {
            Self::Ethernet => stated(12, 14),
            Self::RawIp => by_version(0),
            Self::Loopback => by_version(4),
            Self::Cooked => stated(14, 16),
            Self::CookedV2 => stated(0, 20),
            Self::Ppp => tunnel::ppp(bytes, 0),
            Self::CiscoHdlc => stated(2, 4),
        }
    }

    /// Why a packet of this length has no payload.
    fn fault(self, len: usize) -> Option<Fault> {
        Some(match self {
            Self::Ethernet | Self::Ppp => return None,
            Self::RawIp => Fault::RawVersion,
            Self::Loopback if len <= 4 => Fault::ShortLoopback,
            Self::Loopback => Fault::LoopbackFamily,
            Self::Cooked | Self::CookedV2 => Fault::ShortCooked,
            Self::CiscoHdlc => Fault::ShortHdlc,
        })
    }
}

impl Record<'_> {
    /// Shows the packet as an Ethernet frame, without a copy if it is one.
    #[inline]
    pub fn as_ethernet<T>(&self, look: impl FnOnce(&[u8]) -> T) -> T {
        let mut framed = Vec::new();
        if self.link != Link::Ethernet {
            self.append_ethernet(&mut framed);
        }
        look(if framed.is_empty() { self.bytes } else { &framed })
    }

    /// Appends the packet as an Ethernet frame. Other links get zero addresses, and EtherType zero
    /// where they carry nothing known.
    #[inline]
    pub fn append_ethernet(&self, out: &mut Vec<u8>) -> Option<Fault> {
        if self.link == Link::Ethernet {
            out.extend_from_slice(self.bytes);
            return None;
        }
        let payload = self.link.payload(self.bytes);
        let (kind, start) = payload.unwrap_or((0, 0));
        out.extend_from_slice(&[0; 12]);
        out.extend_from_slice(&kind.to_be_bytes());
        out.extend_from_slice(&self.bytes[start..]);
        self.link.fault(self.bytes.len()).filter(|_| payload.is_none())
    }
}
