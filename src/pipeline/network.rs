//! The host's network as the pipeline needs to know it.

use std::sync::Arc;

use crate::route::Routing;

/// A snapshot; a change makes a new one.
#[derive(Clone)]
pub struct Network {
    /// Changes whenever a way chosen earlier may no longer hold.
    pub generation: u32,
    pub ports: Vec<Port>,
    pub routing: Routing,
    /// The user chose direct forwarding, so the forwarding sysctls and rp_filter do not count.
    pub forced_direct: bool,
    /// The host has rules that may ask conntrack about a flow.
    pub host_filters: bool,
    /// Whether the host may use this protocol's port itself.
    pub is_busy: Arc<dyn Fn(u8, u16) -> bool + Send + Sync>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Port {
    pub ifindex: u32,
    pub mac: [u8; 6],
    /// Traffic between two such ports may skip the host's stack.
    pub direct: bool,
    pub masquerades: bool,
    /// A virtual device, whose senders may leave checksums unfinished.
    pub unfinished_checksums: bool,
}

impl Network {
    #[inline]
    pub(super) fn port(&self, index: u8) -> &Port {
        &self.ports[usize::from(index)]
    }
}
