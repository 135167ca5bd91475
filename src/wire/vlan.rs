//! VLAN tags, as far as forwarding tells them apart. bpf/packet.h reads them in the same way.

use super::{ETHERNET_LEN, be16, ether_type};
use crate::model::layout::{TAG_ID, TAG_ODD, TAG_PRIORITY, TAG_SERVICE};

const MACS_LEN: usize = 12;
const TAG_LEN: usize = 4;

/// The outer and the inner tag: each an identifier, with bits for what else sets it apart. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tags(pub [u16; 2]);

/// Gives a frame another number of tags, which its holder must make room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retag {
    old_len: u8,
    new_len: u8,
    new: [u8; 2 * TAG_LEN],
}

impl Tags {
    pub const NONE: Self = Self([0; 2]);

    /// An 802.1Q tag, or with `service` an 802.1ad one.
    pub const fn tag(id: u16, service: bool) -> u16 {
        id | if service { TAG_SERVICE } else { 0 } | if id == 0 { TAG_PRIORITY } else { 0 }
    }

    pub const fn single(id: u16) -> Self {
        Self([id, 0])
    }

    #[inline]
    pub fn of(frame: &[u8]) -> Self {
        let mut tags = [0; 2];
        for (depth, at) in
            (MACS_LEN..frame.len().saturating_sub(TAG_LEN)).step_by(TAG_LEN).take(3).enumerate()
        {
            match (be16(frame, at), tags.get_mut(depth)) {
                (kind @ (ether_type::VLAN | ether_type::QINQ), Some(tag)) => {
                    *tag = Self::tag(be16(frame, at + 2) & TAG_ID, kind == ether_type::QINQ);
                }
                (ether_type::QINQ_OLD, Some(tag)) => *tag = be16(frame, at + 2) & TAG_ID | TAG_ODD,
                (ether_type::VLAN | ether_type::QINQ | ether_type::QINQ_OLD, None) => tags[1] |= TAG_ODD,
                _ => break,
            }
        }
        Self(tags)
    }

    #[inline]
    pub fn ids(self) -> [u16; 2] {
        self.0.map(|tag| tag & TAG_ID)
    }

    /// The identifier nearest to the packet, or zero.
    #[inline]
    pub fn innermost(self) -> u16 {
        self.ids().into_iter().rfind(|&id| id != 0).unwrap_or(0)
    }

    /// Whether it cannot be told which interface the host would give the frame to.
    #[inline]
    pub fn is_odd(self) -> bool {
        (self.0[0] | self.0[1]) & TAG_ODD != 0
    }

    /// Nothing if there is no room.
    pub fn with_inner(self, tag: u16) -> Option<Self> {
        match self.0 {
            [0, _] => Some(Self([tag, 0])),
            [outer, 0] => Some(Self([outer, tag])),
            _ => None,
        }
    }

    /// As the host's stack sees them, which skips a tag that has only a priority.
    #[inline]
    pub fn without_priority(self) -> Self {
        let is_kept = |tag: u16| tag & (TAG_PRIORITY | TAG_ODD) != TAG_PRIORITY;
        match self.0.map(|tag| if is_kept(tag) { tag } else { 0 }) {
            [0, inner] => Self([inner, 0]),
            both => Self(both),
        }
    }

    /// The zone of a flow that is switched in `segment`. `pvid` stands in for an outer 802.1Q tag.
    #[inline]
    pub fn zone(self, segment: u32, pvid: u16) -> u32 {
        let Self([outer, inner]) = self;
        let [outer, inner] =
            if pvid != 0 && !(1..=TAG_ID).contains(&outer) { [pvid, outer] } else { [outer, inner] };
        segment | u32::from(outer & TAG_ID) | u32::from(inner & TAG_ID) << 12
    }

    /// As they stand in a frame, in the first so many bytes.
    pub fn bytes(self) -> ([u8; 2 * TAG_LEN], usize) {
        let on_wire = |tag: u16| {
            let kind = if tag & TAG_SERVICE != 0 { ether_type::QINQ } else { ether_type::VLAN };
            if tag == 0 { [0; 2] } else { [kind.to_be(), (tag & TAG_ID).to_be()] }
        };
        (bytemuck::cast(self.0.map(on_wire)), TAG_LEN * self.0.iter().filter(|&&tag| tag != 0).count())
    }

    /// Puts these in place of the tags of a frame whose packet starts at `network`, or says how to.
    pub fn replace(self, frame: &mut [u8], network: usize, keep_priority: bool) -> Option<Retag> {
        let ((mut new, new_len), old_len) = (self.bytes(), network - ETHERNET_LEN);
        if keep_priority && old_len > 0 {
            new[2] |= frame[MACS_LEN + 2] & 0xf0;
        }
        if old_len != new_len {
            return Some(Retag { old_len: old_len as u8, new_len: new_len as u8, new });
        }
        frame[MACS_LEN..][..new_len].copy_from_slice(&new[..new_len]);
        None
    }
}

impl Retag {
    /// The bytes to take out, and those to put in their place.
    pub fn splice(&self) -> (std::ops::Range<usize>, &[u8]) {
        (MACS_LEN..MACS_LEN + usize::from(self.old_len), &self.new[..self.new_len.into()])
    }

    pub fn apply(&self, frame: &mut Vec<u8>) {
        let (old, new) = self.splice();
        frame.splice(old, new.iter().copied());
    }
}
