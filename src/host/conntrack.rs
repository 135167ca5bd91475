//! Tells the kernel's connection tracker about flows that it has not been shown, and learns of those that it has.

use std::io::{self, ErrorKind};

use netlink_packet_core::NLM_F_CREATE;

use super::netlink::{Bytes, Request, Socket, family_header, family_of, optional};
use crate::model::{Tuple, protocol};

/// Attribute numbers from linux/netfilter/nfnetlink_conntrack.h, without their `CTA_`.
mod attr {
    pub const TUPLE_ORIG: u16 = 1;
    pub const TUPLE_REPLY: u16 = 2;
    pub const STATUS: u16 = 3;
    pub const PROTOINFO: u16 = 4;
    pub const TIMEOUT: u16 = 7;
    pub const MARK: u16 = 8;
    pub const MARK_MASK: u16 = 21;
    pub const LABELS: u16 = 22;
    pub const TUPLE_IP: u16 = 1;
    pub const TUPLE_PROTO: u16 = 2;
    /// The destination follows each.
    pub const IP_V4_SRC: u16 = 1;
    pub const IP_V6_SRC: u16 = 3;
    pub const PROTO_NUM: u16 = 1;
    pub const PROTO_SRC_PORT: u16 = 2;
    pub const PROTO_DST_PORT: u16 = 3;
    /// The type and the code follow each.
    pub const PROTO_ICMP_ID: u16 = 4;
    pub const PROTO_ICMPV6_ID: u16 = 7;
    pub const PROTOINFO_TCP: u16 = 1;
    pub const TCP_STATE: u16 = 1;
    pub const TCP_FLAGS_ORIGINAL: u16 = 4;
    pub const TCP_FLAGS_REPLY: u16 = 5;
}

const NEW_ENTRY: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16;
const GET_ENTRY: u16 = NEW_ENTRY + 1;
const DELETE_ENTRY: u16 = NEW_ENTRY + 2;
const SEEN_REPLY: u32 = 0b10;
const SEEN_REPLY_ASSURED_CONFIRMED: u32 = 0b1110;
const TCP_ESTABLISHED: u8 = 3;
const TCP_CLOSE_WAIT: u8 = 5;
const TCP_BE_LIBERAL: u8 = 0x08;
/// Few enough that the socket has room for a refusal of each.
const BATCH_LEN: usize = 16 << 10;

/// An established connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The original and the reply.
    pub tuples: [Tuple; 2],
    pub seconds: u32,
    /// With its mask.
    pub mark: Option<(u32, u32)>,
    pub labels: Option<[u32; 4]>,
}

pub enum Change {
    /// Creates the entry, or updates the one that has its original tuple.
    Put(Entry),
    Delete {
        reply: Tuple,
    },
}

pub struct Conntrack {
    socket: Socket,
}

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Ok(Self { socket: Socket::open(libc::NETLINK_NETFILTER)? })
    }

    /// Only TCP, UDP and ping have entries. All changes are tried before the first refusal is returned.
    pub fn apply(&mut self, changes: impl Iterator<Item = Change>) -> io::Result<()> {
        let mut outcome = Ok(());
        let mut batch = Vec::new();
        let mut requests = changes.filter_map(|change| change.request()).peekable();
        while let Some(request) = requests.next() {
            batch.extend(request.bytes());
            if batch.len() >= BATCH_LEN || requests.peek().is_none() {
                outcome = outcome.and(self.submit(&batch));
                batch.clear();
            }
        }
        outcome
    }

    /// The original and the reply tuple of each TCP and UDP connection that has been answered and is not over.
    pub fn connections(&mut self) -> io::Result<Vec<[Tuple; 2]>> {
        let read = |body: Bytes| {
            let entry = body.skip(4);
            let state = entry.nested(attr::PROTOINFO).nested(attr::PROTOINFO_TCP).get(attr::TCP_STATE);
            let is_open =
                state.is_none_or(|state| (TCP_ESTABLISHED..=TCP_CLOSE_WAIT).contains(&state.u8_at(0)));
            let tuples = [tuple(entry.nested(attr::TUPLE_ORIG))?, tuple(entry.nested(attr::TUPLE_REPLY))?];
            (is_open && entry.be32(attr::STATUS)? & SEEN_REPLY != 0).then_some(tuples)
        };
        let request = Request::dump(GET_ENTRY, &family_header::<4>(libc::AF_UNSPEC));
        Ok(optional(self.socket.ask(&request, read))?.unwrap_or_default())
    }

    /// The kernel works through a batch during the send, and answers only what it refuses.
    fn submit(&mut self, batch: &[u8]) -> io::Result<()> {
        self.socket.send(batch)?;
        let mut outcome = Ok(());
        while let Some(refusals) = self.socket.pending()? {
            // A packet may have made or ended the entry first, and one of its making has no room for labels.
            let errors = refusals.filter_map(|refusal| refusal.outcome().err());
            outcome = errors
                .filter(|e| {
                    ![ErrorKind::AlreadyExists, ErrorKind::NotFound, ErrorKind::StorageFull]
                        .contains(&e.kind())
                })
                .fold(outcome, |first, e| first.and(Err(e)));
        }
        outcome
    }
}

fn tuple(attributes: Bytes) -> Option<Tuple> {
    let (ip, proto) = (attributes.nested(attr::TUPLE_IP), attributes.nested(attr::TUPLE_PROTO));
    let address = |end: u16| ip.ip(attr::IP_V4_SRC + end).or_else(|| ip.ip(attr::IP_V6_SRC + end));
    let port = |kind| Some(u16::from_be_bytes(proto.get(kind)?.array(0)));
    let tuple = Tuple {
        src: address(0)?.into(),
        dst: address(1)?.into(),
        src_port: port(attr::PROTO_SRC_PORT)?,
        dst_port: port(attr::PROTO_DST_PORT)?,
        protocol: proto.get(attr::PROTO_NUM)?.u8_at(0),
        ipv6: address(0)?.is_ipv6(),
    };
    tuple.has_ports().then_some(tuple)
}

/// The types of an echo request and its reply.
fn echo_types(ipv6: bool) -> [u8; 2] {
    if ipv6 { [128, 129] } else { [8, 0] }
}

impl Change {
    fn request(&self) -> Option<Request> {
        let (Self::Put(Entry { tuples: [_, reply], .. }) | Self::Delete { reply }) = self;
        let is_ping = reply.is_icmp() && reply.src_port == u16::from(echo_types(reply.ipv6)[0]);
        let start = |kind, flags| {
            Request::new(kind, flags, &family_header::<4>(family_of(reply.ipv6)))
                .nest(attr::TUPLE_REPLY, |request| direction(request, reply, true))
        };
        (is_ping || matches!(reply.protocol, protocol::TCP | protocol::UDP)).then(|| match self {
            Self::Put(entry) => describe(start(NEW_ENTRY, NLM_F_CREATE), entry),
            Self::Delete { .. } => start(DELETE_ENTRY, 0),
        })
    }
}

fn describe(request: Request, Entry { tuples: [tuple, _], seconds, mark, labels }: &Entry) -> Request {
    let mut request = request
        .nest(attr::TUPLE_ORIG, |request| direction(request, tuple, false))
        .attr(attr::STATUS, SEEN_REPLY_ASSURED_CONFIRMED.to_be_bytes())
        .attr(attr::TIMEOUT, seconds.max(&1).to_be_bytes());
    if let Some((mark, mask)) = mark {
        request = request.attr(attr::MARK, mark.to_be_bytes()).attr(attr::MARK_MASK, mask.to_be_bytes());
    }
    if let Some(labels) = labels {
        request = request.attr(attr::LABELS, bytemuck::bytes_of(labels));
    }
    if tuple.protocol != protocol::TCP {
        return request;
    }
    // Liberal, because the tracker has missed the window scale and some of the sequence numbers.
    request.nest(attr::PROTOINFO, |info| {
        info.nest(attr::PROTOINFO_TCP, |tcp| {
            tcp.attr(attr::TCP_STATE, [TCP_ESTABLISHED])
                .attr(attr::TCP_FLAGS_ORIGINAL, [TCP_BE_LIBERAL; 2])
                .attr(attr::TCP_FLAGS_REPLY, [TCP_BE_LIBERAL; 2])
        })
    })
}

fn direction(request: Request, tuple: &Tuple, is_reply: bool) -> Request {
    let (source, icmp_id) = if tuple.ipv6 {
        (attr::IP_V6_SRC, attr::PROTO_ICMPV6_ID)
    } else {
        (attr::IP_V4_SRC, attr::PROTO_ICMP_ID)
    };
    let request =
        request.nest(attr::TUPLE_IP, |ip| ip.ip(source, tuple.src_ip()).ip(source + 1, tuple.dst_ip()));
    request.nest(attr::TUPLE_PROTO, |proto| {
        let proto = proto.attr(attr::PROTO_NUM, [tuple.protocol]);
        if tuple.is_icmp() {
            let id = if is_reply { tuple.dst_port } else { tuple.src_port };
            let kind = echo_types(tuple.ipv6)[usize::from(is_reply)];
            proto.attr(icmp_id, id.to_be_bytes()).attr(icmp_id + 1, [kind]).attr(icmp_id + 2, [0])
        } else {
            proto
                .attr(attr::PROTO_SRC_PORT, tuple.src_port.to_be_bytes())
                .attr(attr::PROTO_DST_PORT, tuple.dst_port.to_be_bytes())
        }
    })
}
