//! Typed access to a flow's shared record.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::tcp::{Peer, State, Tracker};
use crate::config::Timeouts;
use crate::model::layout::*;
use crate::model::shared::SharedU64;
use crate::model::{Address, Direction, Path, Timestamp, Tuple, protocol};
use crate::wire::tcp::Segment;
use crate::wire::tunnel;

/// How long XDP goes on dropping for the policy after the last packet.
const REFUSAL_SECONDS: u32 = 10;
const DNS_PORT: u16 = 53;

const _: () = assert!(
    TCP_PEER_SEEN == Peer::SEEN
        && TCP_PEER_SENT_SYN == Peer::SENT_SYN
        && TCP_PEER_LIMITED == Peer::LIMITED
        && TCP_MIN_SLACK == super::tcp::MIN_SLACK
);

/// The outside addresses of a flow: the client as the server sees it, and the server as the client does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Translation {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub src_ip: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub src_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dest_ip: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dest_port: Option<u16>,
}

#[inline]
fn load(address: &[SharedU64; 2]) -> Address {
    Address(bytemuck::cast([address[0].get(), address[1].get()]))
}

#[inline]
fn store(stored: &[SharedU64; 2], address: Address) {
    let [first, second] = bytemuck::cast(address.0);
    stored[0].set(first);
    stored[1].set(second);
}

#[inline]
fn unpack(packets: u32, bytes: u64) -> (u64, u64) {
    (bytes >> COUNT_BYTE_BITS << 32 | u64::from(packets), bytes & ((1 << COUNT_BYTE_BITS) - 1))
}

impl FlowSide {
    /// The index of the port that its packets cross, which is no port's until one has.
    pub fn port(&self) -> u8 {
        (self.entry().place & !PLACE_EGRESS).wrapping_sub(1)
    }

    #[inline]
    pub fn source(&self) -> (Address, u16) {
        (load(&self.src), self.src_port.get())
    }

    #[inline]
    pub fn destination(&self) -> (Address, u16) {
        (load(&self.dst), self.dst_port.get())
    }

    /// Whether packets with these addresses and ports arrive on this side, given that their family does.
    #[inline(always)]
    fn receives(&self, tuple: &Tuple) -> bool {
        let [src, dst]: [[u64; 2]; 2] = [bytemuck::cast(tuple.src.0), bytemuck::cast(tuple.dst.0)];
        let differs = |half: usize| self.src[half].get() ^ src[half] | self.dst[half].get() ^ dst[half];
        let ports = self.src_port.get() ^ tuple.src_port | self.dst_port.get() ^ tuple.dst_port;
        differs(0) | u64::from(ports) | if tuple.ipv6 { differs(1) } else { 0 } == 0
    }

    #[inline]
    pub(super) fn set_tuple(&self, tuple: &Tuple) {
        store(&self.src, tuple.src);
        store(&self.dst, tuple.dst);
        self.src_port.set(tuple.src_port);
        self.dst_port.set(tuple.dst_port);
    }

    #[inline]
    pub fn entry(&self) -> FlowEntry {
        bytemuck::cast(self.entry.get())
    }

    #[inline]
    pub fn hop(&self) -> FlowHop {
        bytemuck::cast(self.hop.get())
    }

    #[inline]
    pub fn set_entry(&self, entry: FlowEntry, hop: FlowHop) {
        self.hop.set(bytemuck::cast(hop));
        self.entry.publish(bytemuck::cast(entry));
    }

    #[inline]
    pub fn clear_entry(&self) {
        self.entry.set(0);
    }

    /// Notes where this direction arrives, and leaves its way to be planned.
    #[inline]
    pub fn expect_at(&self, place: u8, vlans: [u16; 2]) {
        self.entry.publish(bytemuck::cast(FlowEntry { action: ENTRY_WORKER, place, mtu: 0, vlans }));
    }

    /// The same for one that is switched, and addressed to `mac`.
    #[inline]
    pub fn expect_from(&self, place: u8, vlans: [u16; 2], mac: [u8; 6]) {
        self.expect_at(place, vlans);
        self.hop.set(bytemuck::cast(FlowHop { mac, exit: 0 }));
    }

    /// Sends this direction back to the worker. That is always safe.
    #[inline]
    pub fn recall(&self) {
        let FlowEntry { place, vlans, .. } = self.entry();
        self.expect_at(place, vlans);
    }

    #[inline]
    pub fn count_in_worker(&self, bytes: usize) {
        let (packets, carry) = self.worker_packets.get().overflowing_add(1);
        self.worker_packets.set(packets);
        self.worker_bytes.add(u64::from(carry) << COUNT_BYTE_BITS | bytes as u64);
    }

    /// Packets and bytes.
    #[inline]
    pub fn in_worker(&self) -> (u64, u64) {
        unpack(self.worker_packets.get(), self.worker_bytes.get())
    }

    #[inline]
    pub fn in_xdp(&self) -> (u64, u64) {
        unpack(self.xdp_packets.get(), self.xdp_bytes.get())
    }

    #[inline]
    pub fn packets(&self) -> u64 {
        self.in_worker().0 + self.in_xdp().0
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.in_worker().1 + self.in_xdp().1
    }

    #[inline]
    fn peer(&self) -> Peer {
        Peer {
            end: self.tcp_end.get(),
            limit: self.tcp_limit.get(),
            window: self.tcp_window.get(),
            scale: self.tcp_scale.get(),
            flags: self.tcp_flags.get(),
        }
    }

    #[inline]
    fn set_peer(&self, peer: Peer) {
        self.tcp_end.set(peer.end);
        self.tcp_limit.set(peer.limit);
        self.tcp_window.set(peer.window);
        self.tcp_scale.set(peer.scale);
        self.tcp_flags.set(peer.flags);
    }

    /// Records a plain segment of an established connection if it fits, as the programs do.
    #[inline(always)]
    pub fn follow(&self, other: &Self, segment: &Segment) -> bool {
        let (mut sender, mut receiver) = (self.peer(), other.peer());
        let is_known = sender.has(Peer::SEEN) & receiver.has(Peer::LIMITED);
        let fits =
            is_known & sender.may_send(&receiver, segment) & sender.may_acknowledge(&receiver, segment.ack());
        if fits {
            sender.advance(&mut receiver, segment);
            self.tcp_end.set(sender.end);
            self.tcp_window.set(sender.window);
            other.tcp_limit.set(receiver.limit);
        }
        fits
    }

    /// Leaves alone what has not changed, since the programs may be advancing it.
    #[inline(always)]
    fn update_peer(&self, old: Peer, new: Peer) {
        if old.end != new.end {
            self.tcp_end.set(new.end);
        }
        if old.limit != new.limit {
            self.tcp_limit.set(new.limit);
        }
        if (old.window, old.scale, old.flags) != (new.window, new.scale, new.flags) {
            self.tcp_window.set(new.window);
            self.tcp_scale.set(new.scale);
            self.tcp_flags.set(new.flags);
        }
    }
}

impl FlowRecord {
    /// Makes this the record of a new, untranslated flow.
    #[inline(always)]
    pub(super) fn open(&self, to_server: &Tuple, zone: u32, owner: u8, now: Timestamp) {
        for (side, tuple) in self.sides.iter().zip([to_server, &to_server.reverse()]) {
            side.set_tuple(tuple);
            side.set_peer(Peer::default());
            for word in [&side.entry, &side.hop, &side.worker_bytes, &side.xdp_bytes] {
                word.set(0);
            }
            side.worker_packets.set(0);
            side.xdp_packets.set(0);
        }
        self.zone.set(zone);
        self.last_seen.set(now.secs() as u32);
        self.started.set(now.0);
        self.sid.set(0);
        self.trail.set(0);
        self.mark.set(0);
        self.departure.set(0);
        self.owner.set(owner);
        self.protocol.set(to_server.protocol);
        self.set_path(Path::Inspect);
        self.tcp_state.set(State::None as u8);
        self.flags.publish(FLOW_IN_USE | if to_server.ipv6 { FLOW_IPV6 } else { 0 });
    }

    /// Makes this a copy of another table's record, back with the workers.
    pub(super) fn copy_from(&self, other: &Self) {
        self.open(
            &other.tuple(Direction::ToServer),
            other.zone.get(),
            other.owner.get(),
            Timestamp(other.started.get()),
        );
        for (side, theirs) in self.sides.iter().zip(&other.sides) {
            side.expect_from(theirs.entry().place, theirs.entry().vlans, theirs.hop().mac);
            side.xdp_packets.set(theirs.xdp_packets.get());
            side.xdp_bytes.set(theirs.xdp_bytes.get());
            side.worker_packets.set(theirs.worker_packets.get());
            side.worker_bytes.set(theirs.worker_bytes.get());
        }
        self.set_tracker(&other.tracker());
        self.last_seen.set(other.last_seen.get());
        self.sid.set(other.sid.get());
        self.mark.set(other.mark.get());
        self.ingress.set(other.ingress.get());
        self.generation.set(other.generation.get());
        self.set_path(other.path());
        self.flags.publish(other.flags.get());
    }

    #[inline]
    pub fn side(&self, direction: Direction) -> &FlowSide {
        &self.sides[direction.index()]
    }

    /// The tuple that packets arrive with.
    #[inline(always)]
    pub fn tuple(&self, direction: Direction) -> Tuple {
        let side = self.side(direction);
        let ((src, src_port), (dst, dst_port)) = (side.source(), side.destination());
        Tuple { src, dst, src_port, dst_port, protocol: self.protocol.get(), ipv6: self.has(FLOW_IPV6) }
    }

    /// The tuple between the real ends, whatever is translated on the way.
    #[inline(always)]
    pub fn inside_tuple(&self, direction: Direction) -> Tuple {
        let mut tuple = self.tuple(direction);
        if self.is_translated() {
            (tuple.dst, tuple.dst_port) = self.side(direction.reverse()).source();
        }
        tuple
    }

    /// The direction in which `tuple` belongs to this flow.
    #[inline(always)]
    pub(super) fn direction_of(&self, tuple: &Tuple, zone: u32) -> Option<Direction> {
        let kind = FLOW_IN_USE | if tuple.ipv6 { FLOW_IPV6 } else { 0 };
        if self.flags.get() & (FLOW_IN_USE | FLOW_IPV6) != kind
            || self.protocol.get() != tuple.protocol
            || self.zone.get() != zone
        {
            return None;
        }
        // Without a branch on the direction, which no processor can guess.
        let [to_server, to_client] = [self.sides[0].receives(tuple), self.sides[1].receives(tuple)];
        (u8::from(to_server) + u8::from(to_client) > 0).then_some(Direction::BOTH[usize::from(!to_server)])
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub fn has(&self, flags: u16) -> bool {
        self.flags.get() & flags != 0
    }

    /// For the owner. It may undo another thread's `FLOW_INTRODUCED`, which then is only earned again.
    #[inline]
    pub fn raise(&self, flags: u16) {
        self.flags.set(self.flags.get() | flags);
    }

    #[inline]
    pub fn lower(&self, flags: u16) {
        self.flags.set(self.flags.get() & !flags);
    }

    pub fn note_introduced(&self) {
        self.flags.atomic().fetch_or(FLOW_INTRODUCED, Relaxed);
    }

    /// Whether it runs inside a tunnel.
    pub fn is_nested(&self) -> bool {
        self.zone.get() >> ZONE_NESTING_SHIFT != 0
    }

    /// The direction of its first packet.
    #[inline]
    pub fn opener(&self) -> Direction {
        if self.has(FLOW_OPENED_BY_SERVER) { Direction::ToClient } else { Direction::ToServer }
    }

    /// Whether it is a TCP connection that both ends have closed, or one has reset.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.tcp_state() >= State::Closed
    }

    /// Puts the flow under inspection, with the flows inside it if it may be a tunnel.
    pub fn inspect_afresh(&self) {
        self.sides.iter().for_each(FlowSide::recall);
        self.set_path(Path::Inspect);
        if tunnel::may_carry(&self.tuple(self.opener())) {
            self.raise(FLOW_TUNNEL);
        }
    }

    #[inline]
    pub fn is_translated(&self) -> bool {
        self.has(FLOW_NAT_CLIENT | FLOW_NAT_SERVER | FLOW_HOST_NAT)
    }

    /// What xskfw makes of the source of packets in this direction, if it changes it.
    #[inline(always)]
    pub fn new_source(&self, direction: Direction) -> Option<(Address, u16)> {
        let flag = if direction == Direction::ToServer { FLOW_NAT_CLIENT } else { FLOW_NAT_SERVER };
        self.has(flag).then(|| self.side(direction.reverse()).destination())
    }

    #[inline(always)]
    pub fn new_destination(&self, direction: Direction) -> Option<(Address, u16)> {
        let flag = if direction == Direction::ToServer { FLOW_NAT_SERVER } else { FLOW_NAT_CLIENT };
        self.has(flag).then(|| self.side(direction.reverse()).source())
    }

    pub fn translation(&self) -> Option<Translation> {
        let (asking, answer) = (self.tuple(Direction::ToServer), self.tuple(Direction::ToClient));
        let (client, server) = (self.has(FLOW_NAT_CLIENT), self.has(FLOW_NAT_SERVER));
        (client || server).then(|| Translation {
            src_ip: client.then(|| answer.dst_ip()),
            src_port: client.then_some(answer.dst_port),
            dest_ip: server.then(|| asking.dst_ip()),
            dest_port: server.then_some(asking.dst_port),
        })
    }

    #[inline]
    pub fn path(&self) -> Path {
        Path::from_repr(self.path.get()).unwrap_or(Path::Inspect)
    }

    #[inline]
    pub fn set_path(&self, path: Path) {
        self.path.set(path as u8);
    }

    #[inline]
    pub fn tcp_state(&self) -> State {
        State::from_repr(self.tcp_state.get()).unwrap_or_default()
    }

    #[inline(always)]
    pub fn tracker(&self) -> Tracker {
        Tracker { state: self.tcp_state(), peers: [self.sides[0].peer(), self.sides[1].peer()] }
    }

    #[inline]
    pub fn set_tracker(&self, tracker: &Tracker) {
        self.tcp_state.set(tracker.state as u8);
        self.sides[0].set_peer(tracker.peers[0]);
        self.sides[1].set_peer(tracker.peers[1]);
    }

    #[inline(always)]
    pub fn update_tracker(&self, old: &Tracker, new: &Tracker) {
        self.tcp_state.set(new.state as u8);
        self.sides[0].update_peer(old.peers[0], new.peers[0]);
        self.sides[1].update_peer(old.peers[1], new.peers[1]);
    }

    pub fn is_answered(&self) -> bool {
        self.side(Direction::ToClient).packets() > 0
    }

    /// TCP that was taken up midway counts too, since its answers may go another way.
    pub fn is_established(&self) -> bool {
        self.is_answered() || self.tcp_state() > State::SynSent
    }

    pub fn timeout(&self, timeouts: &Timeouts) -> u32 {
        let mapped = self.has(FLOW_NAT_CLIENT);
        match (self.protocol.get(), self.tcp_state()) {
            _ if self.has(FLOW_REFUSED) => REFUSAL_SECONDS,
            (protocol::TCP, State::SynSent | State::SynReceived | State::Reset) if mapped => {
                timeouts.nat_transitory
            }
            // A resolver takes a new port for each question, and would soon hold them all.
            (protocol::UDP, _) if mapped && self.sides[0].dst_port.get() == DNS_PORT => timeouts.unanswered,
            (protocol::UDP, _) if mapped => timeouts.nat_udp,
            (protocol::TCP, State::Established)
                if self.is_answered() || self.has(FLOW_INTRODUCED) || self.path() == Path::Drop =>
            {
                timeouts.tcp_established
            }
            (protocol::TCP, State::Established | State::HalfClosed) => timeouts.tcp_closing,
            (protocol::TCP, State::Closed | State::Reset) => timeouts.tcp_closed,
            (protocol::TCP, _) => timeouts.tcp_opening,
            (protocol::ICMP | protocol::ICMPV6, _) => timeouts.icmp,
            _ if self.is_answered() => timeouts.answered,
            _ => timeouts.unanswered,
        }
    }

    /// A capture's time can go back, and the programs' can be ahead.
    #[inline(always)]
    pub fn refresh(&self, now: Timestamp) {
        self.last_seen.set(self.last_seen.get().max(now.secs() as u32));
    }

    #[inline]
    pub fn is_expired(&self, now: Timestamp, timeouts: &Timeouts) -> bool {
        let idle = (now.secs() as u32).saturating_sub(self.last_seen.get());
        idle > 0 && idle > self.timeout(timeouts)
    }
}
