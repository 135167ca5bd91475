//! Tells the kernel's connection tracker about flows that it has not been shown, and learns of those that it has.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::netlink::{Bytes, Request, Socket, family_header, family_of, optional};
use crate::model::{Tuple, protocol};

/// Attribute numbers from linux/netfilter/nfnetlink_conntrack.h, without their `CTA_`.
mod attr {
    pub const TUPLE_ORIG: u16 = 1;
    pub const TUPLE_REPLY: u16 = 2;
    pub const STATUS: u16 = 3;
    pub const PROTOINFO: u16 = 4;
    pub const NAT_SRC: u16 = 6;
    pub const TIMEOUT: u16 = 7;
    pub const MARK: u16 = 8;
    pub const NAT_DST: u16 = 13;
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
    /// The greatest follows each.
    pub const NAT_V4_MINIP: u16 = 1;
    pub const NAT_V6_MINIP: u16 = 4;
    pub const PROTONAT_PORT_MIN: u16 = 1;
    pub const NAT_PROTO: u16 = 3;
    pub const PROTOINFO_TCP: u16 = 1;
    pub const TCP_STATE: u16 = 1;
    pub const TCP_FLAGS_ORIGINAL: u16 = 4;
    pub const TCP_FLAGS_REPLY: u16 = 5;
}

const NEW_ENTRY: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16;
const GET_ENTRY: u16 = NEW_ENTRY + 1;
const DELETE_ENTRY: u16 = NEW_ENTRY + 2;
const SEEN_REPLY: u32 = 0b10;
const ASSURED: u32 = 0b100;
const CONFIRMED: u32 = 0b1000;
const TCP_SYN_SENT: u8 = 1;
const TCP_ESTABLISHED: u8 = 3;
const TCP_CLOSE_WAIT: u8 = 5;
const TCP_BE_LIBERAL: u8 = 0x08;
/// Few enough that the socket has room for a refusal of each.
const BATCH_LEN: usize = 16 << 10;

/// An open connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The original and the reply.
    pub tuples: [Tuple; 2],
    pub seconds: u32,
    /// Until it is, the host's rules do not take it for established.
    pub is_answered: bool,
    /// With its mask.
    pub mark: Option<(u32, u32)>,
    pub labels: Option<[u32; 4]>,
}

pub enum Change {
    /// Creates the entry, or updates the one that has its original tuple.
    Put(Entry),
    /// The same, but a new entry gets its reply tuple from the kernel's NAT. conntrackd copies no other.
    PutTranslated(Entry),
    /// Makes way for a new entry.
    DeleteOriginal(Tuple),
    Delete {
        reply: Tuple,
    },
}

/// What another program has done to the table.
pub enum Event {
    Put(Entry),
    Deleted([Tuple; 2]),
}

pub struct Events {
    socket: Socket,
}

impl Events {
    /// Gathers at most about `most`, waiting only for the first. An error means that some were lost.
    pub fn wait(&mut self, patience: Duration, most: usize) -> io::Result<Vec<Event>> {
        // An interrupted wait is only a short one.
        let _ =
            ppoll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], Some(patience.into()), None);
        let mut events = Vec::new();
        while events.len() < most
            && let Some(messages) = self.socket.pending()?
        {
            events.extend(messages.filter_map(|message| match open_entry(message.body) {
                Some(entry) if message.kind == NEW_ENTRY => Some(Event::Put(entry)),
                _ => tuples(message.body).map(Event::Deleted),
            }));
        }
        Ok(events)
    }

    /// Forgets those that wait, before the whole table is read.
    pub fn discard(&mut self) {
        let is_overrun = |error: io::Error| error.raw_os_error() == Some(libc::ENOBUFS);
        // More than the socket holds, but an end even if new ones come as fast as they are read.
        for _ in 0..1 << 15 {
            if !self.socket.pending().map_or_else(is_overrun, |messages| messages.is_some()) {
                return;
            }
        }
    }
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
        let mut requests = changes.flat_map(|change| change.requests()).flatten().peekable();
        while let Some(request) = requests.next() {
            batch.extend(request.bytes());
            if batch.len() >= BATCH_LEN || requests.peek().is_none() {
                outcome = outcome.and(self.submit(&batch));
                batch.clear();
            }
        }
        outcome
    }

    /// Each TCP and UDP connection that is open.
    pub fn connections(&mut self) -> io::Result<Vec<Entry>> {
        let request = Request::dump(GET_ENTRY, &family_header::<4>(libc::AF_UNSPEC));
        Ok(optional(self.socket.ask(&request, open_entry))?.unwrap_or_default())
    }

    /// Starts to hear of the changes that neither packets nor this handle make.
    pub fn events(&self) -> io::Result<Events> {
        use libc::{NFNLGRP_CONNTRACK_DESTROY, NFNLGRP_CONNTRACK_NEW, NFNLGRP_CONNTRACK_UPDATE};
        let socket = Socket::open(libc::NETLINK_NETFILTER)?;
        socket.hear_only_others(&self.socket)?;
        let groups = [NFNLGRP_CONNTRACK_NEW, NFNLGRP_CONNTRACK_UPDATE, NFNLGRP_CONNTRACK_DESTROY];
        socket.subscribe(&groups.map(|group| group as u32))?;
        Ok(Events { socket })
    }

    /// The kernel works through a batch during the send, and answers only what it refuses.
    fn submit(&mut self, batch: &[u8]) -> io::Result<()> {
        self.socket.send(batch)?;
        let mut outcome = Ok(());
        while let Some(refusals) = self.socket.pending()? {
            // A packet may have made, marked or ended the entry first, and one of its making has no room for labels.
            let errors = refusals.filter_map(|refusal| refusal.outcome().err());
            outcome = errors
                .filter(|e| {
                    ![
                        ErrorKind::AlreadyExists,
                        ErrorKind::ResourceBusy,
                        ErrorKind::NotFound,
                        ErrorKind::StorageFull,
                    ]
                    .contains(&e.kind())
                })
                .fold(outcome, |first, e| first.and(Err(e)));
        }
        outcome
    }
}

fn open_entry(body: Bytes) -> Option<Entry> {
    let entry = body.skip(4);
    let state = entry.nested(attr::PROTOINFO).nested(attr::PROTOINFO_TCP).get(attr::TCP_STATE);
    let is_open = state.is_none_or(|state| (TCP_ESTABLISHED..=TCP_CLOSE_WAIT).contains(&state.u8_at(0)));
    is_open.then_some(Entry {
        is_answered: entry.be32(attr::STATUS)? & SEEN_REPLY != 0,
        tuples: tuples(body)?,
        seconds: entry.be32(attr::TIMEOUT).unwrap_or(0),
        mark: entry.be32(attr::MARK).map(|mark| (mark, u32::MAX)),
        labels: entry.get(attr::LABELS).map(|labels| bytemuck::cast(labels.array::<16>(0))),
    })
}

fn tuples(body: Bytes) -> Option<[Tuple; 2]> {
    let entry = body.skip(4);
    Some([tuple(entry.nested(attr::TUPLE_ORIG))?, tuple(entry.nested(attr::TUPLE_REPLY))?])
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
    fn requests(&self) -> [Option<Request>; 2] {
        let reply = match self {
            Self::Put(entry) | Self::PutTranslated(entry) => entry.tuples[1],
            Self::DeleteOriginal(original) => original.reverse(),
            Self::Delete { reply } => *reply,
        };
        let is_ping = reply.is_icmp() && reply.src_port == u16::from(echo_types(reply.ipv6)[0]);
        if !is_ping && !matches!(reply.protocol, protocol::TCP | protocol::UDP) {
            return [None, None];
        }
        let start = |kind, flags| Request::new(kind, flags, &family_header::<4>(family_of(reply.ipv6)));
        let with_original =
            |request: Request, tuple| request.nest(attr::TUPLE_ORIG, |to| direction(to, tuple, false));
        let with_reply =
            |request: Request, tuple| request.nest(attr::TUPLE_REPLY, |to| direction(to, tuple, true));
        match self {
            Self::Put(entry) => {
                let request = with_original(start(NEW_ENTRY, NLM_F_CREATE), &entry.tuples[0]);
                [Some(describe(with_reply(request, &reply), entry)), None]
            }
            // An update may not name a translation, so each is tried, and one of them is refused.
            Self::PutTranslated(entry @ Entry { tuples: [original, _], .. }) => {
                let untranslated = original.reverse();
                let mut create = with_original(start(NEW_ENTRY, NLM_F_CREATE | NLM_F_EXCL), original);
                create = with_reply(create, &untranslated);
                for (kind, end) in [(attr::NAT_SRC, reply.reverse()), (attr::NAT_DST, reply)] {
                    create = create.nest(kind, |range| only_source_of(range, &end));
                }
                [with_reply(start(NEW_ENTRY, 0), &reply), create]
                    .map(|request| Some(describe(request, entry)))
            }
            Self::DeleteOriginal(original) => [Some(with_original(start(DELETE_ENTRY, 0), original)), None],
            Self::Delete { reply } => [Some(with_reply(start(DELETE_ENTRY, 0), reply)), None],
        }
    }
}

/// A range for the kernel's NAT that leaves it no choice.
fn only_source_of(range: Request, tuple: &Tuple) -> Request {
    let least = if tuple.ipv6 { attr::NAT_V6_MINIP } else { attr::NAT_V4_MINIP };
    let port = tuple.src_port.to_be_bytes();
    range.ip(least, tuple.src_ip()).ip(least + 1, tuple.src_ip()).nest(attr::NAT_PROTO, |ports| {
        ports.attr(attr::PROTONAT_PORT_MIN, port).attr(attr::PROTONAT_PORT_MIN + 1, port)
    })
}

fn describe(
    request: Request,
    &Entry { tuples: [tuple, _], seconds, is_answered, mark, labels }: &Entry,
) -> Request {
    let mut request = request.attr(attr::TIMEOUT, seconds.max(1).to_be_bytes());
    // The kernel refuses a whole update that would take these back.
    if is_answered {
        request = request.attr(attr::STATUS, (SEEN_REPLY | ASSURED | CONFIRMED).to_be_bytes());
    }
    if let Some((mark, mask)) = mark {
        request = request.attr(attr::MARK, mark.to_be_bytes()).attr(attr::MARK_MASK, mask.to_be_bytes());
    }
    if let Some(labels) = labels {
        request = request.attr(attr::LABELS, bytemuck::bytes_of(&labels));
    }
    if tuple.protocol != protocol::TCP {
        return request;
    }
    // Liberal, because the tracker has missed the window scale and some of the sequence numbers.
    request.nest(attr::PROTOINFO, |info| {
        info.nest(attr::PROTOINFO_TCP, |tcp| {
            tcp.attr(attr::TCP_STATE, [if is_answered { TCP_ESTABLISHED } else { TCP_SYN_SENT }])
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
