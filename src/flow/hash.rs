//! The keyed hashes of a tuple.

use std::hash::{BuildHasher, RandomState};
use std::num::Wrapping;
use std::sync::LazyLock;

use crate::model::layout::HASH_KEYS;
use crate::model::{Address, Tuple};

/// Each end is hashed alone, as a sum of its 32-bit words times secret keys (which is universal, and needs
/// none of the wide multiplications that BPF lacks), and scrambled. Adding the two makes both directions agree.
/// bpf/flow.h computes the same.
#[derive(Clone, Copy)]
pub struct TupleHasher {
    pub keys: [u64; HASH_KEYS],
}

impl TupleHasher {
    pub fn random() -> Self {
        let secret = RandomState::new();
        Self { keys: std::array::from_fn(|index| secret.hash_one(index) | 1) }
    }

    /// The lowest bits are poorly mixed.
    #[inline(always)]
    pub fn hash(&self, tuple: &Tuple, zone: u32) -> u64 {
        let end = |address, port| self.end(address, port, tuple.ipv6);
        let ends = end(tuple.src, tuple.src_port).wrapping_add(end(tuple.dst, tuple.dst_port));
        self.scramble(ends.wrapping_add(u64::from(tuple.protocol) | u64::from(zone) << 8))
    }

    #[inline(always)]
    fn end(&self, address: Address, port: u16, ipv6: bool) -> u64 {
        let [a, b, c, d] = bytemuck::cast::<_, [u32; 4]>(address.0);
        let term = |key: usize, word: u32| Wrapping(self.keys[key]) * Wrapping(u64::from(word));
        let rest = if ipv6 { term(1, b) + term(2, c) + term(3, d) } else { Wrapping(0) };
        self.scramble((term(0, a) + rest + term(4, port.into()) + term(5, 1)).0)
    }

    #[inline]
    fn scramble(&self, sum: u64) -> u64 {
        (sum ^ (sum >> 32)).wrapping_mul(self.keys[6])
    }
}

pub const PAIRS: usize = 4096;

/// A number below [`PAIRS`] for the tuple's two hosts, which nobody outside can foresee.
#[inline]
pub fn pair_of(tuple: &Tuple) -> usize {
    static HASHER: LazyLock<TupleHasher> = LazyLock::new(TupleHasher::random);
    let hosts = Tuple { src_port: 0, dst_port: 0, protocol: 0, ..*tuple };
    (HASHER.hash(&hosts, 0) >> (u64::BITS - PAIRS.ilog2())) as usize
}
