//! Sends packets that no socket would, from one host of a lab to another.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::Host;
use crate::load::tcp::Segment;
use crate::model::{Tuple, protocol};
use crate::wire::{build, put_be16};

/// Few enough for any ring.
const BURST: usize = 64;

/// IPv4 only.
pub struct Forger {
    socket: Socket,
    to: SocketAddr,
}

impl Forger {
    pub fn new(from: &Host, to: IpAddr) -> Result<Self> {
        let socket = from.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(libc::IPPROTO_RAW.into())))?;
        crate::load::widen(&socket)?;
        Ok(Self { socket, to: (to, 0).into() })
    }

    fn send(&self, packets: impl Iterator<Item = Vec<u8>>) -> Result<()> {
        for (number, packet) in (1..).zip(packets) {
            self.socket.send_to(&packet, &self.to.into())?;
            if number % BURST == 0 {
                thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    pub fn segments<'a>(&self, segments: impl IntoIterator<Item = Segment<'a>>) -> Result<()> {
        self.send(segments.into_iter().map(|segment| {
            let mut packet = Vec::new();
            segment.write(&mut packet);
            packet
        }))
    }

    /// The first fragments of datagrams whose rest never comes, each with `data` after its UDP header.
    pub fn first_fragments(&self, from: IpAddr, ids: impl Iterator<Item = u16>, data: &[u8]) -> Result<()> {
        const MORE_FRAGMENTS: u16 = 0x2000;
        let tuple =
            Tuple { src: from.into(), dst: self.to.ip().into(), protocol: protocol::UDP, ..Tuple::default() };
        let ([high, low], mut whole) = ((8 + data.len() as u16).to_be_bytes(), Vec::new());
        build::append_ip(&mut whole, &tuple, &[&[0, 9, 0, 9, high, low, 0, 0], data]);
        // The kernel fills in the header's checksum.
        self.send(ids.map(|id| {
            let mut packet = whole.clone();
            put_be16(&mut packet, 4, id);
            put_be16(&mut packet, 6, MORE_FRAGMENTS);
            packet
        }))
    }
}
