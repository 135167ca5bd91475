//! What is left of the tags on a flow or a host.

use std::time::Duration;

use crate::detect::rule::Extent;
use crate::model::Timestamp;

/// A host that sends nothing for so long loses its counted tags.
const IDLE: Duration = Duration::from_mins(10);

/// A packet is logged once however many tags cover it, so the longest of each kind stands for them all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tag {
    packets: u32,
    bytes: u32,
    until: Timestamp,
}

impl Tag {
    pub fn extended(self, extent: Extent, now: Timestamp) -> Self {
        match extent {
            Extent::Packets(count) => Self { packets: self.packets.max(count), ..self },
            Extent::Bytes(count) => Self { bytes: self.bytes.max(count), ..self },
            Extent::Seconds(count) => {
                Self { until: self.until.max(now + Duration::from_secs(count.into())), ..self }
            }
        }
    }

    pub fn is_live(&self, now: Timestamp) -> bool {
        self.packets > 0 || self.bytes > 0 || now < self.until
    }

    /// Counts a packet, and says whether it is covered.
    pub fn covers(&mut self, len: usize, now: Timestamp) -> bool {
        let was_live = self.is_live(now);
        (self.packets, self.bytes) = (self.packets.saturating_sub(1), self.bytes.saturating_sub(len as u32));
        was_live
    }

    /// As a host's entry.
    pub fn kept(self, now: Timestamp) -> Option<(Self, Timestamp)> {
        self.is_live(now).then(|| (self, self.until.max(now + IDLE)))
    }
}
