//! Remembers what the host's tables say about a pair of addresses, since that takes a dozen lookups and is the
//! same for most new connections.

use super::network::{Arrival, Way};
use super::{Network, Run};
use crate::classify::{Crossing, Interface};
use crate::model::layout::PLACE_EGRESS;
use crate::model::{Address, DropReason, Tuple};

const REMEMBERED_BITS: u32 = 12;
const REMEMBERED: usize = 1 << REMEMBERED_BITS;

/// How a packet crosses the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Passage {
    pub ingress: u32,
    pub from: Interface,
    pub to: Interface,
    /// Why the policy does not believe its source.
    pub doubt: Option<DropReason>,
}

/// A far address stands as zero, with its bit in `rest`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    addresses: [u128; 2],
    rest: u64,
}

#[derive(Clone, Copy)]
struct Remembered {
    key: Key,
    edition: u64,
    passage: Passage,
    way: Way,
}

pub(super) struct Passages {
    /// A newer one takes the place of any other.
    remembered: Box<[Option<Remembered>; REMEMBERED]>,
    edition: u64,
    far: [[bool; 256]; 2],
}

impl Default for Passages {
    fn default() -> Self {
        let remembered = vec![None; REMEMBERED].try_into().ok().expect("it has that length");
        Self { remembered, edition: 0, far: [[false; _]; _] }
    }
}

impl Passages {
    pub(super) fn follow(&mut self, network: &Network) {
        self.edition += 1;
        self.far = network.routing.far_addresses();
    }
}

/// A place for an address among `1 << bits`. Whoever makes two collide only costs a lookup.
#[inline(always)]
pub(super) fn spread(number: u128, bits: u32) -> usize {
    ((number as u64 ^ (number >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}

impl Network {
    pub(super) fn passage(&self, ingress: u32, at: &Arrival, tuple: &Tuple) -> Passage {
        let crossing @ Crossing { from, to, .. } = self.crossing(ingress, at, *tuple);
        let policy = self.rulebook.policy.as_ref();
        let doubt = policy.and_then(|policy| self.doubt_source(policy, ingress, at, &crossing));
        Passage { ingress, from, to, doubt }
    }

    fn passage_and_way(&self, at: &Arrival, tuple: &Tuple) -> (Passage, Way) {
        (self.passage(self.interface_at(at), at, tuple), self.way(at, tuple.src_ip(), tuple.dst_ip()))
    }

    /// Whether the passage would be the same if a far address were another one.
    fn is_typical(&self, passage: &Passage, tuple: &Tuple, goes_far: bool) -> bool {
        let dst = tuple.dst_ip();
        let has_one_path = match goes_far {
            true => self.routing.has_one_gateway(dst),
            false => passage.to == Interface::HOST || !self.routing.is_multipath(dst),
        };
        let exit = self.routing.exit(tuple.src_ip(), dst);
        has_one_path && exit.is_none_or(|exit| self.topology.outlets(exit).len() <= 1)
    }
}

impl Run<'_> {
    /// Nothing unless the packet arrived at a port to be routed.
    #[inline(always)]
    pub(super) fn routed_passage(
        &mut self,
        network: &Network,
        at: &Arrival,
        tuple: &Tuple,
    ) -> Option<(Passage, Way)> {
        if at.zone != 0 || at.place & PLACE_EGRESS != 0 {
            return None;
        }
        let Passages { remembered, edition, far } = &mut self.state.passages;
        let far = &far[usize::from(tuple.ipv6)];
        let far = [far[usize::from(tuple.src.0[0])], far[usize::from(tuple.dst.0[0])]];
        let named = |address: Address, far: bool| if far { 0 } else { u128::from_ne_bytes(address.0) };
        let key = Key {
            addresses: [named(tuple.src, far[0]), named(tuple.dst, far[1])],
            rest: u64::from(bytemuck::cast::<_, u32>(at.tags.0)) << 32
                | u64::from(u32::from_ne_bytes([at.place, tuple.ipv6.into(), far[0].into(), far[1].into()])),
        };
        let mixed = key.addresses[0] ^ key.addresses[1].rotate_left(29) ^ u128::from(key.rest);
        let place = &mut remembered[spread(mixed, REMEMBERED_BITS)];
        if let Some(known) = place.as_ref().filter(|known| known.key == key && known.edition == *edition) {
            debug_assert_eq!((known.passage, known.way), network.passage_and_way(at, tuple));
            return Some((known.passage, known.way));
        }
        let (passage, way) = network.passage_and_way(at, tuple);
        if far == [false; 2] || network.is_typical(&passage, tuple, far[1]) {
            *place = Some(Remembered { key, edition: *edition, passage, way });
        }
        Some((passage, way))
    }
}
