//! Takes one end of a wire down while the other has no link, so that the neighbours notice as on a cable.

use std::io;
use std::time::{Duration, Instant};

use super::adjust::HELD_DOWN;
use crate::host::link;
use crate::model::layout::Port;
use crate::route::Routing;

/// How long a port may take to find its link, after it was set up or got its program.
const NEGOTIATION: Duration = Duration::from_secs(10);

pub struct Propagation {
    /// For each end, until when a missing link is not held against it.
    excused_until: [Instant; 2],
}

impl Propagation {
    pub fn new() -> Self {
        Self { excused_until: [Instant::now() + NEGOTIATION; 2] }
    }

    pub fn follow(&mut self, ends: &[Port], routing: &Routing) -> io::Result<()> {
        let is_held = |end: usize| ends[end].adjusted.get() & HELD_DOWN != 0;
        let has_link = |end: usize| routing.link(ends[end].ifindex.get()).is_some_and(|link| link.up);
        for (end, other) in [(0, 1), (1, 0)] {
            if has_link(end) && !is_held(end) {
                self.excused_until[end] = Instant::now();
            }
            let has_failed =
                !has_link(other) && !is_held(other) && Instant::now() >= self.excused_until[other];
            let goes_down = has_failed && has_link(end) && !is_held(end);
            if goes_down || (is_held(end) && has_link(other)) {
                ends[end].adjusted.set(ends[end].adjusted.get() ^ HELD_DOWN);
                self.excused_until[end] = Instant::now() + NEGOTIATION;
                return link::set_flag(ends[end].ifindex.get(), libc::IFF_UP, !goes_down);
            }
        }
        Ok(())
    }
}
