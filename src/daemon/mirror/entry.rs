//! A flow as a conntrack entry, and back.
//!
//! The last word of the labels holds, from its top: one bit for offload, two for the verdict, two for the turn,
//! one that says where the translation is, four flags, and a sid or the rules' fingerprint.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use crate::config::Timeouts;
use crate::daemon::Firewall;
use crate::flow::tcp::State;
use crate::host::conntrack::Entry;
use crate::model::layout::*;
use crate::model::{Address, Direction, Path, Tuple, protocol};
use crate::pipeline::{Connection, KILLED, Network, Verdict};

/// Netlink cannot set conntrack's own `[OFFLOAD]`, so label 127 stands for it.
const OFFLOAD: u32 = 1 << 31;
const VERDICT_SHIFT: u32 = 29;
const TURN_SHIFT: u32 = 27;
/// The tuples are the inside ones, and the first three words hold the outside addresses and ports.
const OUTSIDE_IN_LABELS: u32 = 1 << 26;
const FLAGS_SHIFT: u32 = 22;
const DETAIL: u32 = (1 << FLAGS_SHIFT) - 1;

/// Goes up by one, and round, whenever a node starts to carry a flow. It tells news from an echo.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Turn(u32);

impl Turn {
    pub fn of(entry: &Entry) -> Self {
        Self(last_word(entry) >> TURN_SHIFT & 3)
    }

    pub fn next(self) -> Self {
        Self((self.0 + 1) & 3)
    }
}

fn last_word(entry: &Entry) -> u32 {
    entry.labels.map_or(0, |labels| labels[3])
}

/// Whether a node of a pair wrote it.
pub fn is_shared(entry: &Entry) -> bool {
    last_word(entry) >> VERDICT_SHIFT & 3 != 0
}

/// What is in force, read once for many flows.
pub struct Terms {
    network: Arc<Network>,
    timeouts: Timeouts,
    fingerprint: u32,
    shows_bypassed: bool,
    shares: bool,
}

impl Terms {
    pub fn of(firewall: &Firewall) -> Self {
        let in_force = firewall.in_force.load();
        Self {
            network: firewall.network.load_full(),
            timeouts: in_force.config.flows.timeouts,
            fingerprint: in_force.rules.fingerprint() as u32 & DETAIL,
            shows_bypassed: in_force.config.bypass.conntrack,
            shares: in_force.config.failover,
        }
    }

    /// Nothing if conntrack is not to be told of the flow.
    pub fn entry(&self, record: &FlowRecord, turn: Turn) -> Option<Entry> {
        if !record.has(FLOW_IN_USE) || record.has(FLOW_REFUSED) || record.is_nested() {
            return None;
        }
        let (path, skips_stack) = (record.path(), record.side(record.opener()).hop().exit != 0);
        let is_open = record.protocol.get() != protocol::TCP
            || matches!(record.tcp_state(), State::Established | State::HalfClosed);
        // An entry for what the host's own rules refuse would open them.
        let is_let_through = is_open && (skips_stack || record.sides.iter().all(|side| side.packets() > 0));
        let is_shown =
            self.shows_bypassed && (path == Path::Drop || (path != Path::Inspect && is_let_through));
        let is_shared =
            self.shares && (is_let_through || (is_open && path == Path::Drop)) && self.can_move(record);
        if !is_shown && !is_shared {
            return None;
        }
        // Twice as long as it may go without being renewed.
        let connection = Connection::of(record, 2 * record.timeout(&self.timeouts).max(10));
        let marking = self.network.rulebook.marking;
        let [first, second, third] = marking.on(path).extra;
        let mut labels = [first, second, third, if path == Path::Offload { OFFLOAD } else { 0 }];
        // The stack sees xskfw's translations undone, so a flow that goes through it needs the inside tuples.
        let tuples = if skips_stack || path == Path::Drop && is_shared || record.has(FLOW_HOST_NAT) {
            connection.tuples
        } else {
            Direction::BOTH.map(|direction| record.inside_tuple(direction))
        };
        if is_shared && (tuples == connection.tuples || note_outside(&connection, &mut labels).is_some()) {
            labels[3] |= self.last_word_for(&connection, turn);
        }
        let mark = Some((record.mark.get(), marking.mask | record.mark.get()));
        Some(Entry {
            tuples,
            seconds: connection.seconds,
            is_answered: record.is_established(),
            mark,
            labels: Some(labels),
        })
    }

    /// Whether it is a routed TCP or UDP flow between two other hosts.
    fn can_move(&self, record: &FlowRecord) -> bool {
        let is_sent_here = |side: &FlowSide| side.entry().place & PLACE_EGRESS != 0;
        let tuple = record.inside_tuple(Direction::ToServer);
        record.zone.get() == 0
            && matches!(tuple.protocol, protocol::TCP | protocol::UDP)
            && !(record.sides.iter().any(is_sent_here)
                && [tuple.src_ip(), tuple.dst_ip()].into_iter().any(|end| self.network.routing.is_local(end)))
    }

    fn last_word_for(&self, connection: &Connection, turn: Turn) -> u32 {
        let (verdict, detail) = match connection.verdict {
            Verdict::Inspect => (1, 0),
            Verdict::Released => (2, self.fingerprint),
            Verdict::Dropped { sid } => (3, sid.min(DETAIL)),
        };
        let flags = Connection::FLAGS.iter().zip(FLAGS_SHIFT..);
        let flags: u32 = flags.map(|(flag, at)| u32::from(connection.flags & flag != 0) << at).sum();
        verdict << VERDICT_SHIFT | turn.0 << TURN_SHIFT | flags | detail
    }

    /// Nothing unless a node of a pair wrote the entry.
    pub fn connection(&self, entry: &Entry) -> Option<Connection> {
        let ([client, server, ports, word], mut tuples) = (entry.labels?, entry.tuples);
        let verdict = match (word >> VERDICT_SHIFT & 3, word & DETAIL) {
            (0, _) => return None,
            (2, fingerprint) if fingerprint == self.fingerprint => Verdict::Released,
            // Its sid did not fit, so no reload can tell whether to free it.
            (3, DETAIL) => Verdict::Dropped { sid: KILLED },
            (3, sid) => Verdict::Dropped { sid },
            _ => Verdict::Inspect,
        };
        if word & OUTSIDE_IN_LABELS != 0 {
            let address = |bits| Address::from(IpAddr::from(Ipv4Addr::from_bits(bits)));
            tuples[1] = Tuple { dst: address(client), dst_port: (ports >> 16) as u16, ..tuples[1] };
            tuples[0] = Tuple { dst: address(server), dst_port: ports as u16, ..tuples[0] };
        }
        let flags = Connection::FLAGS.iter().zip(FLAGS_SHIFT..).filter(|(_, at)| word >> at & 1 != 0);
        Some(Connection { tuples, flags: flags.map(|(flag, _)| flag).sum(), verdict, seconds: entry.seconds })
    }
}

/// There is room for IPv4 only.
fn note_outside(
    Connection { tuples: [asking, answer], .. }: &Connection,
    labels: &mut [u32; 4],
) -> Option<()> {
    let bits = |tuple: &Tuple| match tuple.dst_ip() {
        IpAddr::V4(address) => Some(address.to_bits()),
        IpAddr::V6(_) => None,
    };
    let ports = u32::from(answer.dst_port) << 16 | u32::from(asking.dst_port);
    *labels = [bits(answer)?, bits(asking)?, ports, labels[3] | OUTSIDE_IN_LABELS];
    Some(())
}
