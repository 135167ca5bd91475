//! The short way through a worker, for a packet that the XDP program could have forwarded: everything about its
//! flow is decided, and only the window, the counters and the bytes are left to see to.

use super::network::mac_at;
use super::{Fate, Frame, Network, Run, Sorted};
use crate::flow::tcp::State;
use crate::model::layout::{ENTRY_LOCAL, FLOW_NAT_CLIENT, FLOW_NAT_SERVER};
use crate::model::protocol;
use crate::wire::tcp::{ACK, FIN, RST, SYN};
use crate::wire::vlan::Tags;
use crate::wire::{ETHERNET_LEN, checksum, rewrite};

impl Run<'_> {
    /// Changes nothing unless it returns a fate. The long way gives any packet the same one.
    #[inline(always)]
    pub(super) fn express(&self, network: &Network, frame: &mut Frame, sorted: &Sorted) -> Option<Fate> {
        let (headers, origin) = (&sorted.headers, &frame.origin);
        let found = self.index.confirm(sorted.likely?, &headers.tuple, 0)?;
        let record = self.index.record(found.slot);
        let (own, other) = (record.side(found.direction), record.side(found.direction.reverse()));
        let (entry, hop, now) = (own.entry(), own.hop(), frame.time.secs() as u32);
        if entry.action < ENTRY_LOCAL {
            return None;
        }
        let exit = network.exits.get(hop.exit)?;
        let is_decided = (entry.place == origin.port + 1)
            & (entry.vlans == [0; 2])
            & (record.generation.get() == network.generation)
            & (u16::from(record.owner.get()) == self.state.options.worker)
            & exit.is_routed()
            & (exit.outlet.tags == Tags::NONE);
        let is_plain = origin.egress.is_none()
            & origin.fragmented.is_none()
            & (headers.network == ETHERNET_LEN)
            & !headers.has_ip_options()
            & headers.fragment.is_none()
            & matches!(headers.tuple.protocol, protocol::TCP | protocol::UDP)
            & (headers.ip_len() <= entry.mtu.into())
            & (headers.ttl(frame.bytes) > 1)
            & (network.standing(origin.port).mac == Some(mac_at(frame.bytes, 0)));
        if !(is_decided & is_plain) || !checksum::ip_is_valid(frame.bytes, headers) {
            return None;
        }
        match headers.tcp(frame.bytes) {
            Some(segment) => {
                let is_ordinary = segment.flags() & (SYN | ACK | FIN | RST) == ACK
                    && record.tcp_state() == State::Established;
                (is_ordinary && own.follow(other, &segment)).then_some(())?;
            }
            None if record.is_expired(frame.time, &self.state.options.timeouts) => return None,
            None => {}
        }
        own.count_in_worker(frame.bytes.len());
        record.last_seen.set(record.last_seen.get().max(now));
        self.finish_checksum(frame, headers);
        if record.has(FLOW_NAT_CLIENT | FLOW_NAT_SERVER) {
            rewrite::translate_both(frame.bytes, headers, other.destination(), other.source());
        }
        rewrite::route(frame.bytes, headers, exit.outlet.mac, hop.mac);
        Some(Fate::Transmit(exit.outlet.port))
    }
}
