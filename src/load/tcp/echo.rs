//! An echo server for clients that send one request at a time.
//!
//! It keeps nothing for a connection. Its sequence numbers run ahead of the client's by a keyed hash of the
//! client's address and port, so it can still tell when a NAT changes a live connection's mapping.

use std::net::SocketAddr;

use serde::Serialize;

use super::Segment;
use crate::wire::tcp::{ACK, FIN, PSH, RST, SYN};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Served {
    pub opened: u64,
    pub requests: u64,
    pub closed: u64,
    /// Segments from an address and port other than those that opened their connection.
    pub stray: u64,
}

pub struct Echo {
    address: SocketAddr,
    key: ahash::RandomState,
    pub served: Served,
}

impl Echo {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, key: ahash::RandomState::new(), served: Served::default() }
    }

    pub fn answer<'a>(&mut self, segment: &Segment<'a>) -> Option<Segment<'a>> {
        if segment.to != self.address || segment.has(RST) || segment.end() == segment.seq {
            return None;
        }
        let seq = segment.seq.wrapping_add(self.key.hash_one(segment.from) as u32);
        let (flags, count) = match segment.flags & (SYN | ACK | FIN) {
            SYN => (SYN | ACK, &mut self.served.opened),
            ACK if segment.ack == seq => (PSH | ACK, &mut self.served.requests),
            flags if flags == FIN | ACK && segment.ack == seq => (flags, &mut self.served.closed),
            _ => {
                self.served.stray += 1;
                return None;
            }
        };
        *count += 1;
        Some(Segment { from: segment.to, to: segment.from, seq, ack: segment.end(), flags, ..*segment })
    }
}
