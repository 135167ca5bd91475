//! The record of who was given which ports. docs/nat.md describes it as a file.

use std::net::IpAddr;

use crossbeam_channel::Sender;
use serde::{Deserialize, Serialize};

use super::Kind;
use crate::model::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Map,
    Unmap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub event: Event,
    pub grant: Grant,
}

/// One port of one protocol, or a block of every protocol's, and whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proto: Option<Kind>,
    pub inside_ip: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inside_port: Option<u16>,
    pub outside_ip: IpAddr,
    pub outside_ports: [u16; 2],
}

/// Numbers the entries, so that one that finds the queue full leaves a gap that shows.
pub struct Journal {
    pub entries: Sender<(u64, Timestamp, Entry)>,
    pub next: u64,
    /// Nothing is being forwarded yet, so there is time to wait for the disk.
    pub waits: bool,
    /// The workers read the clock apart, but times must rise with the numbers.
    pub latest: Timestamp,
}

impl Journal {
    pub(super) fn note(&mut self, now: Timestamp, entry: Entry) {
        self.latest = self.latest.max(now);
        let numbered = (self.next, self.latest, entry);
        self.next += 1;
        // The writer counts the gap.
        let _ =
            if self.waits { self.entries.send(numbered).ok() } else { self.entries.try_send(numbered).ok() };
    }
}
