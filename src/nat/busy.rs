//! Sets of ports, such as those that NAT must leave to the host on its own addresses.

use std::fmt;
use std::sync::Arc;

use super::Kind;
use crate::model::protocol;

/// A bit for each port.
pub type Bitmap = [u64; 1024];

#[inline(always)]
pub(super) fn has(bitmap: &Bitmap, port: u16) -> bool {
    bitmap[usize::from(port / 64)] >> (port % 64) & 1 != 0
}

#[inline(always)]
pub(super) fn set(bitmap: &mut Bitmap, port: u16) {
    bitmap[usize::from(port / 64)] |= 1 << (port % 64);
}

pub static NONE_BUSY: Bitmap = [0; 1024];

/// Ports that are bound, reserved, or in the range that the host picks from. A clone is cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct BusyPorts(Arc<[Bitmap; 2]>);

impl Default for BusyPorts {
    fn default() -> Self {
        Self(Arc::new([NONE_BUSY; 2]))
    }
}

impl fmt::Debug for BusyPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [tcp, udp] = self.0.map(|bitmap| bitmap.iter().map(|word| word.count_ones()).sum::<u32>());
        write!(f, "{tcp} TCP and {udp} UDP ports")
    }
}

impl BusyPorts {
    #[inline]
    pub fn of(&self, kind: Option<Kind>) -> &Bitmap {
        kind.and_then(|kind| self.0.get(kind as usize)).unwrap_or(&NONE_BUSY)
    }

    /// `protocol` is TCP or UDP.
    pub fn contains(&self, protocol: u8, port: u16) -> bool {
        has(&self.0[usize::from(protocol == protocol::UDP)], port)
    }

    pub fn insert(&mut self, protocol: u8, ports: impl IntoIterator<Item = u16>) {
        let bitmap = &mut Arc::make_mut(&mut self.0)[usize::from(protocol == protocol::UDP)];
        ports.into_iter().for_each(|port| set(bitmap, port));
    }
}

pub struct PortSet(Box<Bitmap>);

impl PortSet {
    #[inline(always)]
    pub fn contains(&self, port: u16) -> bool {
        has(&self.0, port)
    }
}

impl FromIterator<u16> for PortSet {
    fn from_iter<I: IntoIterator<Item = u16>>(ports: I) -> Self {
        let mut bitmap = Box::new(NONE_BUSY);
        ports.into_iter().for_each(|port| set(&mut bitmap, port));
        Self(bitmap)
    }
}
