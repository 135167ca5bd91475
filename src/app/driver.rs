//! Finds a flow's protocol and runs its parser.

use std::mem;
use std::sync::LazyLock;

use super::{
    COMPLETE, Guess, Handover, Ledger, Needs, Opening, Parser, Protocol, ProtocolId, Transaction, http,
};
use crate::flow::stream::{Charge, Limits};
use crate::model::{Direction, Tuple, protocol};

/// The most bytes of one direction that wait for the other to reveal the protocol.
const MAX_UNDETECTED: usize = 16 << 10;

/// The `app-layer-event`s that belong to no protocol, in the order of their bits.
pub const DETECTION_EVENTS: [&str; 6] = [
    "applayer_mismatch_protocol_both_directions",
    "applayer_wrong_direction_first_data",
    "applayer_detect_protocol_only_one_direction",
    "applayer_proto_detection_skipped",
    "applayer_no_tls_after_starttls",
    "applayer_unexpected_protocol",
];
const MISMATCH: u8 = 1;
const WRONG_DIRECTION: u8 = 1 << 1;
const ONE_DIRECTION: u8 = 1 << 2;
const SKIPPED: u8 = 1 << 3;
const NO_TLS: u8 = 1 << 4;
const UNEXPECTED: u8 = 1 << 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detection {
    #[default]
    Pending,
    Failed,
    Known(ProtocolId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// More transactions may come, or the protocol may yet be found or change.
    #[default]
    Open,
    /// The rest of the flow is ciphertext, which payload rules do not read.
    Encrypted,
    /// The protocol is final and no transaction will change.
    Finished,
}

/// The application layer of one TCP or UDP flow.
///
/// Every direction that it takes is the flow's own, but the sides of transactions are the true ones:
/// see [`App::orient`].
#[derive(Default)]
pub struct App {
    tcp: bool,
    /// The client's, then the server's.
    ports: [u16; 2],
    picked_up: bool,
    endless: bool,
    reversed: bool,
    detection: Detection,
    by_direction: [Detection; 2],
    /// By direction: its datagrams are unknown so far, but a protocol wants to see the next.
    is_awaited: [bool; 2],
    original: Option<ProtocolId>,
    expects_tls: bool,
    events: u8,
    undetected: [Vec<u8>; 2],
    parser: Option<Box<dyn Parser>>,
    ledger: Ledger,
    charge: Charge,
    /// It has been fed since `charge` was set.
    is_unpaid: bool,
}

/// All that an idle [`App`] of datagrams knows, in a few bytes.
#[derive(Clone, Copy)]
pub struct Dormant {
    reversed: bool,
    detection: Detection,
    by_direction: [Detection; 2],
    is_awaited: [bool; 2],
    phase: Phase,
    next_id: u8,
}

/// A load balancer may name the real client before the client's own bytes, in one line of the PROXY protocol.
fn after_proxy_line(bytes: &[u8]) -> &[u8] {
    const LONGEST: usize = 107;
    let is_proxied = bytes.starts_with(b"PROXY TCP") || bytes.starts_with(b"PROXY UNKNOWN");
    let end = is_proxied.then(|| bytes.iter().take(LONGEST).position(|&byte| byte == b'\n')).flatten();
    end.map_or(bytes, |end| &bytes[end + 1..])
}

impl App {
    /// Takes the tuple and direction of any of the flow's packets. Allocates nothing.
    pub fn new(tuple: &Tuple, direction: Direction) -> Self {
        let mut ports = [tuple.src_port, tuple.dst_port];
        ports.rotate_left(direction.index());
        let (tcp, charge) = (tuple.protocol == protocol::TCP, Charge::between(tuple));
        let mut app = Self { tcp, ports, charge, ..Self::default() };
        app.ledger.addresses = [tuple.src, tuple.dst];
        app.ledger.addresses.rotate_left(direction.index());
        app
    }

    /// What [`Self::wake`] needs to make a new one the same as this, if that is so little.
    pub fn dormant(&self) -> Option<Dormant> {
        let Self { reversed, detection, by_direction, is_awaited, ref ledger, .. } = *self;
        let is_idle = !self.tcp
            && self.parser.as_ref().is_none_or(|parser| parser.remembers_nothing())
            && (ledger.frames, self.original) == (0, None)
            && self.holds_nothing();
        let next_id = ledger.next_id.try_into().ok()?;
        is_idle.then_some(Dormant {
            reversed,
            detection,
            by_direction,
            is_awaited,
            phase: ledger.phase,
            next_id,
        })
    }

    pub fn wake(&mut self, dormant: Dormant, needs: &Needs) {
        if dormant.reversed {
            self.reverse();
        }
        (self.by_direction, self.is_awaited) = (dormant.by_direction, dormant.is_awaited);
        self.ledger.next_id = dormant.next_id.into();
        (self.detection, self.ledger.phase) = (dormant.detection, dormant.phase);
        if let (Detection::Known(protocol), Phase::Open) = (dormant.detection, dormant.phase) {
            self.adopt(protocol, needs);
        }
    }

    fn reverse(&mut self) {
        self.reversed = true;
        self.ports.reverse();
        self.ledger.addresses.reverse();
    }

    pub fn detection(&self) -> Detection {
        self.detection
    }

    /// What this direction's own bytes have shown; pending until it has sent some.
    pub fn detection_in(&self, direction: Direction) -> Detection {
        self.by_direction[direction.index()]
    }

    pub fn protocol(&self) -> Option<ProtocolId> {
        if let Detection::Known(protocol) = self.detection { Some(protocol) } else { None }
    }

    /// The protocol before a CONNECT, an upgrade or a STARTTLS.
    pub fn original(&self) -> Option<ProtocolId> {
        self.original
    }

    pub fn phase(&self) -> Phase {
        self.ledger.phase
    }

    /// Whether it is parsing a protocol that the reassembly depth does not apply to.
    #[inline]
    pub fn is_endless(&self) -> bool {
        self.endless && self.parser.is_some()
    }

    /// The true direction. It differs where a flow was picked up from its server's packet.
    #[inline]
    pub fn orient(&self, direction: Direction) -> Direction {
        if self.reversed { direction.reverse() } else { direction }
    }

    /// Takes a chunk's new bytes, or a datagram. [`Self::settle`] pays for what is kept of them.
    pub fn feed(&mut self, direction: Direction, bytes: &[u8], needs: &Needs) {
        let is_first = self.tcp && self.detection == Detection::Pending && self.undetected[0].is_empty();
        let bytes =
            if is_first && direction == Direction::ToServer { after_proxy_line(bytes) } else { bytes };
        if bytes.is_empty() {
            return;
        }
        if self.by_direction[direction.index()] == Detection::Pending {
            self.by_direction[direction.index()] = self.detection;
            if needs.detection_events && self.tcp {
                self.compare_directions(direction, bytes);
            }
        }
        if self.ledger.phase == Phase::Open {
            self.route(direction, bytes, needs);
            self.is_unpaid = true;
        }
    }

    pub fn holds_nothing(&self) -> bool {
        self.held() == 0
    }

    fn held(&self) -> usize {
        let undetected: usize = self.undetected.iter().map(Vec::capacity).sum();
        self.parser.as_ref().map_or(0, |parser| parser.held()) + undetected + self.ledger.held()
    }

    /// Bytes were lost before the next that are fed.
    pub fn gap(&mut self, direction: Direction, len: u64) {
        let side = self.orient(direction);
        match &mut self.parser {
            Some(parser) => parser.gap(side, len, &mut self.ledger),
            None => self.undetected[direction.index()].clear(),
        }
    }

    /// The direction's stream has reached the depth. What that cuts in two must not be judged as whole.
    pub fn cut_off(&mut self, direction: Direction) {
        let side = self.orient(direction);
        self.ledger.is_unread[side.index()] = true;
        for transaction in
            self.ledger.transactions.iter_mut().filter(|each| each.side(side).progress() < COMPLETE)
        {
            transaction.side_mut(side).met_depth = true;
        }
        self.gap(direction, 0);
        self.close(direction);
        if self.ledger.is_unread == [true; 2] {
            self.stop();
            self.is_unpaid = true;
        }
    }

    /// No more will be fed in this direction.
    pub fn close(&mut self, direction: Direction) {
        let side = self.orient(direction);
        if let Some(parser) = &mut self.parser {
            parser.close(side, &mut self.ledger);
        }
    }

    /// Oldest first.
    #[inline]
    pub fn transactions(&self) -> impl DoubleEndedIterator<Item = &Transaction> + Clone {
        self.ledger.transactions.iter()
    }

    /// Marks this direction's changes as read, and frees the transactions that are complete and read.
    /// A packet can change the other direction too; that stays marked until it is settled in turn.
    ///
    /// False if what remains passes the memory cap. Parsing has then ended, and the flow can no longer be inspected
    /// in full.
    #[inline]
    #[must_use]
    pub fn settle(&mut self, direction: Direction, limits: &Limits) -> bool {
        let open = self.ledger.transactions.len();
        self.ledger.settle(self.orient(direction));
        // An idle connection must not go on paying for its last body.
        let has_changed = mem::take(&mut self.is_unpaid) || self.ledger.transactions.len() < open;
        !has_changed || self.pay(limits)
    }

    fn pay(&mut self, limits: &Limits) -> bool {
        // Most flows of datagrams have one exchange, and then wait for their timeout.
        if !self.tcp && self.ledger.transactions.is_empty() {
            self.ledger.transactions.shrink_to_fit();
        }
        let affordable = self.charge.set(&limits.budget, self.held());
        if !affordable {
            self.ledger.limits_hit += 1;
            self.stop();
        }
        affordable
    }

    /// How often a parser met one of its limits since the last call.
    pub fn take_limits_hit(&mut self) -> u32 {
        mem::take(&mut self.ledger.limits_hit)
    }

    /// Whether a limit that no ordinary traffic reaches has kept from the rules what they read. Known
    /// once the direction is settled.
    #[inline]
    pub fn is_blinded(&self) -> bool {
        self.ledger.is_blinded
    }

    /// The [`DETECTION_EVENTS`] since the last call. See [`Needs::detection_events`].
    pub fn take_events(&mut self) -> u8 {
        mem::take(&mut self.events)
    }

    /// Checks a direction's first bytes against the protocol that the other has shown.
    fn compare_directions(&mut self, direction: Direction, bytes: &[u8]) {
        let Some(known) = self.protocol() else { return };
        let opening = self.opening(direction, bytes);
        match (known.get().probe)(&opening) {
            Guess::Yes | Guess::NeedMore => {}
            Guess::Reversed => self.events |= WRONG_DIRECTION,
            Guess::No
                if candidates(true).iter().any(|(_, other, _)| (other.probe)(&opening) == Guess::Yes) =>
            {
                self.events |= MISMATCH;
            }
            Guess::No => self.events |= ONE_DIRECTION,
        }
    }

    fn route(&mut self, direction: Direction, mut bytes: &[u8], needs: &Needs) {
        while !bytes.is_empty() && self.ledger.phase == Phase::Open {
            if self.detection == Detection::Pending && !self.detect(direction, bytes, needs) {
                return;
            }
            for earlier in [direction.reverse(), direction] {
                if !self.undetected[earlier.index()].is_empty() {
                    let waiting = mem::take(&mut self.undetected[earlier.index()]);
                    self.parse(earlier, &waiting, needs);
                }
            }
            bytes = &bytes[self.parse(direction, bytes, needs)..];
        }
    }

    fn parse(&mut self, direction: Direction, bytes: &[u8], needs: &Needs) -> usize {
        let side = self.orient(direction);
        let Some(parser) = &mut self.parser else { return 0 };
        let used = parser.feed(side, bytes, &mut self.ledger);
        if let Some(handover) = self.ledger.handover.take() {
            self.ledger.complete_all();
            self.original = self.original.or(self.protocol());
            (self.parser, self.detection, self.by_direction) = Default::default();
            match handover {
                Handover::Tls => self.expects_tls = true,
                Handover::Tunnel(port) => self.ports[1] = port.unwrap_or(self.ports[1]),
                Handover::To(protocol) => self.adopt(ProtocolId::of(protocol), needs),
            }
            return used;
        }
        if self.ledger.phase != Phase::Open {
            self.stop();
        }
        bytes.len()
    }

    fn stop(&mut self) {
        self.ledger.complete_all();
        (self.parser, self.undetected) = Default::default();
        if self.ledger.phase == Phase::Open {
            self.ledger.phase = Phase::Finished;
        }
        if self.detection == Detection::Pending {
            self.detection = Detection::Failed;
        }
    }

    /// True if the protocol is now known. Otherwise the bytes are kept for when it is.
    fn detect(&mut self, direction: Direction, bytes: &[u8], needs: &Needs) -> bool {
        let index = direction.index();
        let mut waiting = mem::take(&mut self.undetected[index]);
        let earlier = waiting.len();
        let is_pending = self.by_direction[index] == Detection::Pending;
        // A line that was not recognised by its start may be by its end.
        let ends_line =
            || earlier > 0 && !waiting.trim_ascii_start().contains(&b'\n') && bytes.contains(&b'\n');
        if is_pending || mem::take(&mut self.is_awaited[index]) || ends_line() {
            if earlier > 0 {
                waiting.extend_from_slice(bytes);
            }
            let found = self.probe(direction, if earlier > 0 { &waiting } else { bytes });
            if is_pending || found != Detection::Pending {
                self.by_direction[index] = found;
            }
            waiting.truncate(earlier);
        }
        if let Detection::Known(protocol) = self.by_direction[index] {
            self.undetected[index] = waiting;
            if self.tcp && self.by_direction.contains(&Detection::Failed) {
                self.events |= ONE_DIRECTION;
            }
            if mem::take(&mut self.expects_tls) && protocol.get().name() != "tls" {
                self.events |= NO_TLS | UNEXPECTED;
            }
            self.adopt(protocol, needs);
            return true;
        }
        if self.by_direction == [Detection::Failed; 2] || self.tcp && earlier + bytes.len() > MAX_UNDETECTED {
            self.events |= if self.by_direction.contains(&Detection::Pending) { SKIPPED } else { 0 };
            self.events |= if self.expects_tls { NO_TLS } else { 0 };
            self.stop();
        } else if self.tcp {
            waiting.extend_from_slice(bytes);
            self.undetected[index] = waiting;
        }
        false
    }

    fn opening<'a>(&self, direction: Direction, bytes: &'a [u8]) -> Opening<'a> {
        let [client_port, server_port] = self.ports;
        let (direction, addresses) = (self.orient(direction), self.ledger.addresses);
        Opening { bytes, direction, tcp: self.tcp, server_port, client_port, addresses }
    }

    fn probe(&mut self, direction: Direction, bytes: &[u8]) -> Detection {
        let opening = self.opening(direction, bytes);
        let mut outcome = Detection::Failed;
        // A web server answers any method and reads on, so one must not pass for a later protocol's command.
        let may_be_http = |id| {
            opening.tcp
                && opening.is_from_client()
                && id > ProtocolId::of(&http::HTTP)
                && http::may_become_request(bytes)
        };
        let all = candidates(self.tcp);
        let service = (!self.tcp && opening.is_from_client())
            .then(|| all.iter().find(|(.., port)| *port == Some(opening.server_port)))
            .flatten();
        self.is_awaited[direction.index()] = service.is_some();
        for &(id, protocol, _) in service.map_or(all, std::slice::from_ref) {
            match (protocol.probe)(&opening) {
                Guess::Yes if may_be_http(id) => return Detection::Pending,
                Guess::Yes => return Detection::Known(id),
                Guess::Reversed if self.may_reverse() => {
                    self.reverse();
                    return Detection::Known(id);
                }
                Guess::NeedMore if self.tcp => outcome = Detection::Pending,
                Guess::NeedMore => self.is_awaited[direction.index()] = true,
                _ => {}
            }
        }
        outcome
    }

    /// Notes that the connection's SYN was not seen, so that its client is only a guess.
    pub fn picked_up(&mut self) {
        self.picked_up = true;
    }

    fn may_reverse(&self) -> bool {
        (self.picked_up || !self.tcp) && self.original.is_none()
    }

    /// Skips detection.
    pub fn adopt(&mut self, protocol: ProtocolId, needs: &Needs) {
        self.detection = Detection::Known(protocol);
        let wanted = needs.fields[protocol.index()];
        let parsing = protocol.get().parsing.as_ref();
        let carried = parsing.and_then(|parsing| parsing.carries).map(ProtocolId::of);
        self.ledger.carried = carried.and_then(|inner| Some((inner, needs.fields[inner.index()]?)));
        match parsing.filter(|parsing| parsing.steers || wanted.is_some() || self.ledger.carried.is_some()) {
            Some(parsing) => {
                (self.ledger.protocol, self.ledger.wanted) = (protocol, wanted.unwrap_or_default());
                self.endless = parsing.endless;
                self.ledger.server_port = self.ports[1];
                self.parser = Some((parsing.start)(self.tcp));
            }
            None => self.stop(),
        }
    }
}

/// A protocol, with its [`Protocol::port`] at hand.
type Candidate = (ProtocolId, &'static Protocol, Option<u16>);

/// The protocols of a transport.
fn candidates(tcp: bool) -> &'static [Candidate] {
    static LISTS: LazyLock<[Vec<Candidate>; 2]> = LazyLock::new(|| {
        let all = || ProtocolId::all().map(|id| (id, id.get(), id.get().port));
        [
            all().filter(|(_, protocol, _)| protocol.udp).collect(),
            all().filter(|(_, protocol, _)| protocol.tcp).collect(),
        ]
    });
    &LISTS[usize::from(tcp)]
}
