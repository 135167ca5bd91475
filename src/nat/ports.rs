//! Tables by port number, and the choice of a free port.

use std::ops::Range;

use ahash::HashMap;
use rand::Rng;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumIter, EnumString};

use super::busy::{Bitmap, has, set};
use crate::model::shared::Hint;
use crate::model::{Tuple, protocol};

/// From so many items on, a plain array of all ports is smaller than it is slow to do without.
const DENSE_FROM: usize = 4096;
/// A table that has emptied to this share of its room gives the room back.
const SHRINK_BELOW: usize = 8;
/// So many ports are tried at random before the rest are searched.
const DRAWS: usize = 12;
const PORTS: usize = 1 << 16;

/// The protocols whose ports are translated. Those of ICMP are the identifiers of its queries.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumCount, EnumIter, EnumString, Serialize, Deserialize,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE", ascii_case_insensitive)]
pub enum Kind {
    Tcp,
    Udp,
    Icmp,
}

impl Kind {
    #[inline]
    pub fn of(tuple: &Tuple) -> Option<Self> {
        match tuple.protocol {
            protocol::TCP => Some(Self::Tcp),
            protocol::UDP => Some(Self::Udp),
            _ => tuple.is_icmp().then_some(Self::Icmp),
        }
    }
}

pub(super) enum ByPort<T> {
    Sparse(HashMap<u16, T>),
    Dense { items: Box<[T; PORTS]>, taken: Box<Bitmap>, len: usize },
}

impl<T> Default for ByPort<T> {
    fn default() -> Self {
        Self::Sparse(HashMap::default())
    }
}

/// With so few to choose from, no number is noticeably more likely than another.
#[inline(always)]
pub(super) fn draw(range: &Range<u32>, secret: &mut impl Rng) -> u32 {
    range.start + ((u64::from(secret.next_u32()) * u64::from(range.end - range.start)) >> 32) as u32
}

impl<T: Copy + Default> ByPort<T> {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Sparse(items) => items.len(),
            Self::Dense { len, .. } => *len,
        }
    }

    #[inline(always)]
    pub fn get(&self, port: u16) -> Option<&T> {
        match self {
            Self::Sparse(items) => items.get(&port),
            Self::Dense { items, taken, .. } => has(taken, port).then(|| &items[usize::from(port)]),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, port: u16) -> Option<&mut T> {
        match self {
            Self::Sparse(items) => items.get_mut(&port),
            Self::Dense { items, taken, .. } => has(taken, port).then(|| &mut items[usize::from(port)]),
        }
    }

    /// Where the array starts, if there is one.
    #[inline(always)]
    pub fn hint(&self) -> Hint {
        if let Self::Dense { items, .. } = self { Hint::of(&**items) } else { Hint::of(self) }
    }

    #[inline(always)]
    pub fn insert(&mut self, port: u16, item: T) {
        match self {
            Self::Sparse(_) => self.insert_sparse(port, item),
            Self::Dense { items, taken, len } => {
                *len += usize::from(!has(taken, port));
                set(taken, port);
                items[usize::from(port)] = item;
            }
        }
    }

    fn insert_sparse(&mut self, port: u16, item: T) {
        let Self::Sparse(few) = self else { return };
        few.insert(port, item);
        if few.len() >= DENSE_FROM {
            let (few, items) = (std::mem::take(few), vec![T::default(); PORTS].try_into().ok());
            *self = Self::Dense { items: items.expect("it has that length"), taken: [0; _].into(), len: 0 };
            few.into_iter().for_each(|(port, item)| self.insert(port, item));
        }
    }

    #[inline]
    pub fn remove(&mut self, port: u16) {
        match self {
            Self::Sparse(items) => {
                items.remove(&port);
                if items.len() < items.capacity() / SHRINK_BELOW {
                    items.shrink_to_fit();
                }
            }
            Self::Dense { taken, len, .. } => {
                *len -= usize::from(has(taken, port));
                taken[usize::from(port / 64)] &= !(1 << (port % 64));
                if *len < DENSE_FROM / SHRINK_BELOW {
                    *self = Self::Sparse(self.items().collect());
                }
            }
        }
    }

    /// In no order.
    pub fn items(&self) -> Box<dyn Iterator<Item = (u16, T)> + '_> {
        match self {
            Self::Sparse(items) => Box::new(items.iter().map(|(&port, &item)| (port, item))),
            Self::Dense { .. } => Box::new((0..=u16::MAX).filter_map(|port| Some((port, *self.get(port)?)))),
        }
    }

    #[inline(always)]
    pub fn is_free(&self, port: u16, busy: &Bitmap) -> bool {
        !has(busy, port) && self.get(port).is_none()
    }

    /// Any port of `range` that is neither taken nor busy.
    #[inline(always)]
    pub fn choose(&self, range: Range<u32>, secret: &mut impl Rng, busy: &Bitmap) -> Option<u16> {
        for _ in 0..DRAWS {
            let port = draw(&range, secret) as u16;
            if self.is_free(port, busy) {
                return Some(port);
            }
        }
        // Searching onwards favours the ports after a taken one, so it comes last.
        let start = draw(&range, secret);
        [start..range.end, range.start..start].into_iter().find_map(|part| self.first_free(part, busy))
    }

    fn first_free(&self, mut range: Range<u32>, busy: &Bitmap) -> Option<u16> {
        while !range.is_empty() {
            let word = range.start as usize / 64;
            let taken = if let Self::Dense { taken, .. } = self { taken[word] } else { 0 };
            range.start = match !(taken | busy[word]) >> (range.start % 64) {
                0 => (range.start | 63) + 1,
                free => match range.start + free.trailing_zeros() {
                    port if self.get(port as u16).is_some() => port + 1,
                    port => return range.contains(&port).then_some(port as u16),
                },
            };
        }
        None
    }
}
