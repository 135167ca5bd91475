//! The generator's TCP segments, as bare IP packets.

use std::net::SocketAddr;

use crate::model::{Tuple, protocol};
use crate::wire::{Headers, build, checksum, tcp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Anything but TCP with sound checksums is ignored.
    pub fn read(packet: &'a [u8]) -> Option<Self> {
        let headers = Headers::decode_ip(packet, 0, packet.first()? >> 4 == 6).ok()?;
        let (segment, tuple) = (headers.tcp(packet)?, &headers.tuple);
        let is_sound =
            checksum::transport_is_valid(packet, &headers) || checksum::is_unfinished(packet, &headers);
        (is_sound && checksum::ip_is_valid(packet, &headers)).then(|| Self {
            from: (tuple.src_ip(), tuple.src_port).into(),
            to: (tuple.dst_ip(), tuple.dst_port).into(),
            seq: segment.seq(),
            ack: segment.ack(),
            flags: segment.flags(),
            payload: segment.payload(),
        })
    }

    /// Appends the IP packet.
    pub fn write(&self, packet: &mut Vec<u8>) {
        let (src, dst) = (self.from.ip().into(), self.to.ip().into());
        let tuple = Tuple { src, dst, protocol: protocol::TCP, ipv6: self.to.is_ipv6(), ..Tuple::default() };
        let parts: [&[u8]; 6] = [
            &self.from.port().to_be_bytes(),
            &self.to.port().to_be_bytes(),
            &self.seq.to_be_bytes(),
            &self.ack.to_be_bytes(),
            &[0x50, self.flags, 0xff, 0xff, 0, 0, 0, 0],
            self.payload,
        ];
        build::append_ip(packet, &tuple, &parts);
    }

    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// The sequence number after this segment.
    pub fn end(&self) -> u32 {
        self.seq.wrapping_add(self.payload.len() as u32 + u32::from(self.has(tcp::SYN | tcp::FIN)))
    }
}
