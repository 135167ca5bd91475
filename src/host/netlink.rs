//! Requests, replies and attributes, for all the netlink families that this module speaks.
//!
//! Readers pick out the attributes that they need, so what a newer kernel adds cannot fail a dump.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLA_F_NESTED, NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer,
    NetlinkHeader, NlaBuffer, parse_ip,
};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockFilter, SockRef};

const NLMSG_ERROR: u16 = libc::NLMSG_ERROR as u16;
const NLMSG_DONE: u16 = libc::NLMSG_DONE as u16;
/// The kernel sizes a dump's datagrams by the reader's buffer, up to 32 KiB.
const DATAGRAM_LEN: usize = 64 << 10;
/// Holds some ten thousand notifications; more than that costs a full dump.
const EVENT_BUFFER_LEN: usize = 8 << 20;
const DUMP_ATTEMPTS: usize = 5;
const NLMSGERR_ATTR_MSG: u16 = 1;

pub struct Request(Vec<u8>);

impl Request {
    /// `header` is the family's fixed part.
    pub fn new(kind: u16, flags: u16, header: &[u8]) -> Self {
        let mut request = Self(vec![0; NetlinkHeader::LEN]);
        request.0[4..6].copy_from_slice(&kind.to_ne_bytes());
        request.0[6..8].copy_from_slice(&(NLM_F_REQUEST | flags).to_ne_bytes());
        request.raw(header)
    }

    pub fn dump(kind: u16, header: &[u8]) -> Self {
        Self::new(kind, NLM_F_DUMP, header)
    }

    /// A request that is answered even when it succeeds.
    pub fn acked(kind: u16, flags: u16, header: &[u8]) -> Self {
        Self::new(kind, flags | NLM_F_ACK, header)
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        let length = self.0.len() as u32;
        self.0[..4].copy_from_slice(&length.to_ne_bytes());
        self
    }

    pub fn attr(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        self.0.extend((value.as_ref().len() as u16 + 4).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.raw(value.as_ref())
    }

    pub fn u32(self, kind: u16, value: u32) -> Self {
        self.attr(kind, value.to_ne_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.attr(kind, [value.as_bytes(), &[0]].concat())
    }

    pub fn ip(self, kind: u16, value: IpAddr) -> Self {
        match value {
            IpAddr::V4(ip) => self.attr(kind, ip.octets()),
            IpAddr::V6(ip) => self.attr(kind, ip.octets()),
        }
    }

    pub fn nest(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        let mut request = fill(self.attr(kind | NLA_F_NESTED, []));
        let length = (request.0.len() - start) as u16;
        request.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        request
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A fixed header of `N` bytes that says only its address family.
pub fn family_header<const N: usize>(family: i32) -> [u8; N] {
    let mut header = [0; N];
    header[0] = family as u8;
    header
}

pub fn family_of(ipv6: bool) -> i32 {
    if ipv6 { libc::AF_INET6 } else { libc::AF_INET }
}

/// Part of a message or of a C structure. A field past its end reads as zero.
#[derive(Clone, Copy, Default)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn array<const N: usize>(self, offset: usize) -> [u8; N] {
        self.skip(offset).0.first_chunk().copied().unwrap_or([0; N])
    }

    pub fn u8_at(self, offset: usize) -> u8 {
        u8::from_ne_bytes(self.array(offset))
    }

    pub fn u16_at(self, offset: usize) -> u16 {
        u16::from_ne_bytes(self.array(offset))
    }

    pub fn u32_at(self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.array(offset))
    }

    pub fn skip(self, length: usize) -> Self {
        Self(self.0.get(length..).unwrap_or_default())
    }

    pub fn take(self, length: usize) -> Self {
        Self(&self.0[..length.min(self.0.len())])
    }

    /// The text up to the first zero byte.
    pub fn string(self) -> String {
        String::from_utf8_lossy(self.0.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
    }

    pub fn attrs(mut self) -> impl Iterator<Item = (u16, Bytes<'a>)> {
        std::iter::from_fn(move || {
            let attr = NlaBuffer::new(self.0).ok()?;
            self = self.skip(usize::from(attr.length()).next_multiple_of(4));
            Some((attr.kind_bare(), Bytes(attr.value())))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.attrs().find(|attr| attr.0 == kind).map(|attr| attr.1)
    }

    /// A missing attribute reads as an empty one.
    pub fn nested(self, kind: u16) -> Self {
        self.get(kind).unwrap_or_default()
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        self.get(kind).map(|value| value.u32_at(0))
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        self.u32(kind).map(u32::from_be)
    }

    pub fn text(self, kind: u16) -> String {
        self.nested(kind).string()
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        self.get(kind)?.to_ip()
    }

    pub fn to_ip(self) -> Option<IpAddr> {
        parse_ip(self.0).ok()
    }
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub body: Bytes<'a>,
}

impl Message<'_> {
    /// What an acknowledgement or the end of a dump reports, in the kernel's words where it has some.
    pub fn outcome(&self) -> io::Result<()> {
        let code = self.body.u32_at(0) as i32;
        if code >= 0 {
            return Ok(());
        }
        let error = io::Error::from_raw_os_error(-code);
        let details = self.body.skip(if self.kind == NLMSG_ERROR { 4 + NetlinkHeader::LEN } else { 4 });
        match details.get(NLMSGERR_ATTR_MSG).filter(|_| self.flags & NLM_F_ACK_TLVS != 0) {
            Some(words) if code != -libc::ENODEV => Err(io::Error::new(error.kind(), words.string())),
            _ => Err(error),
        }
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new(datagram).ok()?;
        let body = Bytes(datagram).skip(NetlinkHeader::LEN).take(message.payload_length());
        datagram = Bytes(datagram).skip((message.length() as usize).next_multiple_of(4)).0;
        Some(Message { kind: message.message_type(), flags: message.flags(), body })
    })
}

pub struct Socket {
    socket: netlink_sys::Socket,
    datagram: Vec<u8>,
}

impl Socket {
    pub fn open(protocol: i32) -> io::Result<Self> {
        let socket = netlink_sys::Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        socket.set_netlink_strict_chk(true)?;
        Ok(Self { socket, datagram: vec![0; DATAGRAM_LEN] })
    }

    pub fn route() -> io::Result<Self> {
        Self::open(libc::NETLINK_ROUTE)
    }

    pub fn subscribe(&self, groups: &[u32]) -> io::Result<()> {
        setsockopt(self, sockopt::RcvBufForce, &EVENT_BUFFER_LEN)?;
        groups.iter().try_for_each(|group| self.socket.add_membership(*group))
    }

    /// Has the kernel withhold the notifications that it caused itself, and those that `own` did.
    pub fn hear_only_others(&self, own: &Self) -> io::Result<()> {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
        const SENDER_AT: u32 = 12;
        let is = |sender: u32, skip| SockFilter::new((BPF_JMP | BPF_JEQ) as u16, skip, 0, sender.to_be());
        SockRef::from(self).attach_filter(&[
            SockFilter::new((BPF_LD | BPF_ABS) as u16, 0, 0, SENDER_AT),
            is(0, 2),
            is(own.socket.local_addr()?.port_number(), 1),
            SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
            SockFilter::new(BPF_RET as u16, 0, 0, 0),
        ])
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.socket.send(bytes, 0).map(drop)
    }

    /// The messages of the next datagram, or None if there is none waiting.
    pub fn pending(&mut self) -> io::Result<Option<impl Iterator<Item = Message<'_>>>> {
        match self.receive(libc::MSG_DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Sends a dump or an acknowledged request, and gathers what `read` makes of each reply.
    pub fn ask<T>(
        &mut self,
        request: &Request,
        mut read: impl FnMut(Bytes) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut items = Vec::new();
        // A table that keeps changing never dumps cleanly; its notifications make up for that.
        for _ in 0..DUMP_ATTEMPTS {
            items.clear();
            if self.exchange(request, |body| items.extend(read(body)))? {
                break;
            }
        }
        Ok(items)
    }

    pub fn ask_one<T>(&mut self, request: &Request, read: impl FnMut(Bytes) -> Option<T>) -> io::Result<T> {
        self.ask(request, read)?.pop().ok_or_else(|| io::Error::other("the kernel's reply is incomplete"))
    }

    pub fn command(&mut self, request: &Request) -> io::Result<()> {
        self.exchange(request, |_| ()).map(drop)
    }

    /// Returns whether the replies are consistent with one another.
    fn exchange(&mut self, request: &Request, mut read: impl FnMut(Bytes)) -> io::Result<bool> {
        self.send(request.bytes())?;
        let mut consistent = true;
        loop {
            for message in self.receive(0)? {
                consistent &= message.flags & NLM_F_DUMP_INTR == 0;
                if matches!(message.kind, NLMSG_DONE | NLMSG_ERROR) {
                    return message.outcome().map(|()| consistent);
                }
                read(message.body);
            }
        }
    }

    fn receive(&mut self, flags: i32) -> io::Result<impl Iterator<Item = Message<'_>>> {
        let len = self.socket.recv(&mut self.datagram, flags)?;
        Ok(messages(&self.datagram[..len]))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Turns the errors by which the kernel says "there is no such thing" into None.
pub fn optional<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    const ABSENT: [i32; 4] = [libc::ENODEV, libc::EPROTONOSUPPORT, libc::EAFNOSUPPORT, libc::ENOPROTOOPT];
    match outcome {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unsupported)
                || error.raw_os_error().is_some_and(|code| ABSENT.contains(&code)) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
