//! Sends a run of TCP segments as one packet, which AF_XDP cannot do.
//!
//! The host's stack, and whatever lies behind a virtual port, receives on the worker's time and pays by the packet.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::sync::Arc;

use nix::sys::socket::{setsockopt, sockopt};
use smallvec::SmallVec;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use super::socket::set_option;
use crate::wire::checksum;
use crate::wire::segments::Joined;

const SEND_BUFFER: usize = 4 << 20;
/// Of `struct virtio_net_hdr`.
const NEEDS_CHECKSUM: u8 = 1;
const TCP_IN_IPV4: u8 = 1;
const TCP_IN_IPV6: u8 = 4;

/// A packet socket that hears nothing. All workers share one, since closing each takes the kernel milliseconds.
#[derive(Clone)]
pub(super) struct Merger(Arc<Socket>);

impl Merger {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        setsockopt(&socket, sockopt::SndBufForce, &SEND_BUFFER)?;
        // Like AF_XDP's frames, these go straight to the driver, unseen by the egress program.
        for option in [libc::PACKET_VNET_HDR, libc::PACKET_QDISC_BYPASS] {
            set_option(&socket, libc::SOL_PACKET, option, 1)?;
        }
        Ok(Self(Arc::new(socket)))
    }

    /// `frames` start with those that were joined. After an error, none of them has left.
    pub fn send<'a>(
        &self,
        ifindex: u32,
        joined: &Joined,
        frames: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<()> {
        let Joined { head, headers, segment_len, count } = joined;
        let checksum_at = checksum::transport_field(headers).expect("it is TCP") - headers.transport;
        let kind = if headers.tuple.ipv6 { TCP_IN_IPV6 } else { TCP_IN_IPV4 };
        let offloads = [head.len(), *segment_len, headers.transport, checksum_at].map(|word| word as u16);
        let start = [&[NEEDS_CHECKSUM, kind], bytemuck::bytes_of(&offloads), head];
        let mut parts = SmallVec::<IoSlice, 64>::from_iter(start.map(IoSlice::new));
        parts.extend(frames.take(*count).map(|frame| IoSlice::new(&frame[head.len()..])));
        self.0.send_to_vectored(&parts, &address(ifindex)).map(drop)
    }
}

fn address(ifindex: u32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage has room for any address, and zeros are valid in all the other fields of this one.
    unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        (link.sll_family, link.sll_ifindex) = (libc::AF_PACKET as u16, ifindex as i32);
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t)
    }
}
