//! How one rule shares outside addresses and ports among its subscribers.

use std::ops::Range;

use crate::config::Filtering;

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// In rising order. None at all means the interface's own address.
    pub(super) pool: Vec<u128>,
    pub(super) ports: Range<u32>,
    pub(super) block: Option<u32>,
    /// The first inside address, if each has a block that follows from its distance to that one.
    pub(super) deterministic: Option<u128>,
    pub(super) filtering: Filtering,
    pub(super) max_ports: u32,
    pub(super) max_connections: u32,
    pub logs: bool,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            pool: Vec::new(),
            ports: 1024..1 << 16,
            block: None,
            deterministic: None,
            filtering: Filtering::default(),
            max_ports: u32::MAX,
            max_connections: u32::MAX,
            logs: false,
        }
    }
}

impl Plan {
    #[inline]
    pub fn masquerades(&self) -> bool {
        self.pool.is_empty()
    }

    /// Whether a log or a limit must know of each port that a subscriber has.
    pub fn keeps_account(&self) -> bool {
        self.logs || self.max_ports.min(self.max_connections) < u32::MAX
    }

    pub fn sole_address(&self) -> Option<u128> {
        if let [only] = self.pool[..] { Some(only) } else { None }
    }

    /// Where in the pool the address is.
    #[inline]
    pub fn position(&self, address: u128) -> Option<usize> {
        let inside = (self.pool.first()?..=self.pool.last()?).contains(&&address);
        inside.then(|| self.pool.binary_search(&address).ok())?
    }

    pub(super) fn blocks_per_address(&self) -> u32 {
        self.block.map_or(0, |size| self.ports.len() as u32 / size)
    }

    pub(super) fn block_ports(&self, block: u32) -> Range<u32> {
        let size = self.block.unwrap_or(0);
        self.ports.start + block * size..self.ports.start + (block + 1) * size
    }

    #[inline]
    pub(super) fn block_of(&self, port: u16) -> Option<u32> {
        let block = u32::from(port).checked_sub(self.ports.start)? / self.block?;
        (block < self.blocks_per_address()).then_some(block)
    }

    /// The outside address and the block of a subscriber, where the plan is deterministic.
    #[inline(always)]
    pub(super) fn seat(&self, inside: u128) -> Option<(u128, u32)> {
        let (number, blocks) =
            (inside.checked_sub(self.deterministic?)?, u128::from(self.blocks_per_address()));
        Some((*self.pool.get(usize::try_from(number / blocks).ok()?)?, (number % blocks) as u32))
    }
}
