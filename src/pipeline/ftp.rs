//! Lets FTP's data connections through the policy and NAT.
//!
//! A control connection stays in its worker. Each end may announce one port of its own at a time, which the
//! other end may then connect to once. Where the announcer's address is translated, so is the announcement,
//! and the sequence numbers after it move by the difference in length.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::{Fate, Flow, Frame, Made, Network, Run};
use crate::app::ftp::{MIN_DATA_PORT, endpoint};
use crate::config::Action;
use crate::flow::Slot;
use crate::flow::expected::{Announcement, Expected, Key};
use crate::model::layout::FlowRecord;
use crate::model::{Address, Direction, DropReason, Tuple, protocol};
use crate::wire::tcp::{ACK, before};
use crate::wire::{Headers, checksum, rewrite};

/// The inside ends of the announced connections.
static ANNOUNCED: Expected<SocketAddr> = Expected::none();

/// How many outside ports an announcement tries.
const ATTEMPTS: usize = 64;

/// How one direction's sequence numbers move.
#[derive(Clone, Copy, Default)]
struct Shift {
    /// The latest announcement: where it starts, and the outside port that it was given.
    latest: Option<(u32, u16)>,
    up_to_it: i32,
    after_it: i32,
}

impl Shift {
    /// `moved` says whether `number` is one that the receiver sees.
    fn at(&self, number: u32, moved: bool) -> i32 {
        let start = self
            .latest
            .map_or(number, |latest| latest.0.wrapping_add_signed(if moved { self.up_to_it } else { 0 }));
        if before(start, number) { self.after_it } else { self.up_to_it }
    }
}

#[derive(Default)]
struct Control {
    shifts: [Shift; 2],
    /// By direction, the end of the latest segment that stopped in the middle of a line.
    mid_line: [Option<u32>; 2],
    announcement: Option<Announcement<SocketAddr>>,
}

/// One worker's control connections, and the data connections that they let in.
#[derive(Default)]
pub(super) struct Connections {
    controls: AHashMap<usize, Control>,
    admitted: AHashSet<usize>,
}

fn key(tuple: &Tuple) -> Key {
    (tuple.dst_port, [tuple.src, tuple.dst])
}

/// The inside end of a connection that was announced.
#[inline(always)]
pub(super) fn announced(tuple: &Tuple) -> Option<Arc<SocketAddr>> {
    if tuple.protocol == protocol::TCP { ANNOUNCED.get(key(tuple)) } else { None }
}

impl Connections {
    #[cold]
    pub fn admit(&mut self, slot: Slot, tuple: &Tuple) {
        ANNOUNCED.claim(key(tuple));
        self.admitted.insert(slot.index());
    }

    /// What the policy does with a data connection that none of its rules decides.
    pub fn admission(&self, slot: Slot) -> Option<Action> {
        self.admitted.contains(&slot.index()).then_some(Action::Inspect)
    }

    #[inline]
    pub fn forget(&mut self, slot: Slot) {
        if !self.controls.is_empty() || !self.admitted.is_empty() {
            self.controls.remove(&slot.index());
            self.admitted.remove(&slot.index());
        }
    }
}

impl Network {
    #[inline(always)]
    pub(super) fn follows_ftp(&self, record: &FlowRecord) -> bool {
        !self.rulebook.is_empty()
            && record.protocol.get() == protocol::TCP
            && self.rulebook.ftp_ports.contains(record.side(Direction::ToClient).src_port.get())
    }
}

/// The line that says what `line` says, about another address and port.
fn restate(line: &[u8], address: IpAddr, port: u16) -> Option<String> {
    let [high, low] = port.to_be_bytes();
    let listed =
        || address.is_ipv4().then(|| format!("{},{high},{low}", address.to_string().replace('.', ",")));
    Some(match line[..4].to_ascii_uppercase().as_slice() {
        b"PORT" => format!("PORT {}\r\n", listed()?),
        b"EPRT" => format!("EPRT |{}|{address}|{port}|\r\n", if address.is_ipv4() { 1 } else { 2 }),
        b"227 " => format!("227 Entering Passive Mode ({})\r\n", listed()?),
        _ => format!("229 Entering Extended Passive Mode (|||{port}|)\r\n"),
    })
}

/// The port that a segment announces, if that is one whole line and names its sender or nobody.
fn announced_port(flow: Flow, line: &[u8]) -> Option<u16> {
    let starts = [["PORT ", "EPRT "], ["227 ", "229 "]][flow.direction().index()];
    let start = starts.iter().find(|start| {
        line.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start.as_bytes()))
    })?;
    let (address, port) =
        endpoint(line[start.len()..].strip_suffix(b"\r\n").filter(|text| !text.contains(&b'\n'))?)?;
    let is_own = address.is_none_or(|address| {
        [flow.own().source().0, flow.other().destination().0, Address::default()].contains(&address)
    });
    (is_own && port >= MIN_DATA_PORT).then_some(port)
}

impl Control {
    /// Expects the connection, and returns the line to send instead if the sender is translated.
    fn announce(
        &mut self,
        network: &Network,
        flow: Flow,
        seq: u32,
        line: &[u8],
    ) -> Result<Option<String>, DropReason> {
        let Some(port) = announced_port(flow, line) else { return Ok(None) };
        let (own, back) =
            (flow.record.tuple(flow.direction()), flow.record.tuple(flow.direction().reverse()));
        let (shift, is_translated) = (&mut self.shifts[flow.direction().index()], own.src != back.dst);
        let restated = |port| is_translated.then(|| restate(line, back.dst_ip(), port)).flatten();
        match shift.latest {
            Some((start, outside)) if start == seq => return Ok(restated(outside)),
            Some((start, _)) if before(seq, start) => return Ok(None),
            _ => self.announcement = None,
        }
        let key = |port| (port, [back.src, back.dst]);
        let is_free = |&port: &u16| {
            !is_translated
                || ANNOUNCED.get(key(port)).is_none() && !network.busy_ports.contains(protocol::TCP, port)
        };
        let outside = std::iter::successors(Some(port), |_| Some(fastrand::u16(MIN_DATA_PORT..)))
            .take(ATTEMPTS)
            .find(is_free)
            .ok_or(DropReason::NatNoPort)?;
        self.announcement = Some(ANNOUNCED.announce(key(outside), SocketAddr::new(own.src_ip(), port)));
        let text = restated(outside);
        let growth = text.as_ref().map_or(0, |text| text.len() as i32 - line.len() as i32);
        *shift = Shift {
            latest: Some((seq, outside)),
            up_to_it: shift.after_it,
            after_it: shift.after_it.wrapping_add(growth),
        };
        Ok(text)
    }
}

impl Run<'_> {
    /// Gives an arriving acknowledgement the number that its receiver expects.
    #[cold]
    pub(super) fn unshift_ftp(&self, frame: &mut Frame, headers: &Headers, flow: Flow) {
        let Some(control) = self.state.ftp.controls.get(&flow.found.slot.index()) else { return };
        if let Some(ack) =
            headers.tcp(frame.bytes).filter(|segment| segment.has(ACK)).map(|segment| segment.ack())
        {
            let shift = control.shifts[flow.direction().reverse().index()].at(ack, true);
            self.finish_checksum(frame, headers);
            rewrite::shift_sequence(frame.bytes, headers, rewrite::ACKNOWLEDGEMENT, shift.wrapping_neg());
        }
    }

    /// Takes a control connection's packet that is ready to meet `fate`, with its source translated.
    #[cold]
    pub(super) fn follow_ftp(
        &mut self,
        network: &Network,
        frame: &mut Frame,
        headers: &Headers,
        flow: Flow,
        fate: Fate,
    ) -> Fate {
        let Ok(headers) = Headers::decode_ip(frame.bytes, headers.network, headers.tuple.ipv6) else {
            return fate;
        };
        let Some(segment) = headers.tcp(frame.bytes) else { return fate };
        let (seq, line, index) = (segment.seq(), segment.payload(), flow.direction().index());
        let control = self.state.ftp.controls.entry(flow.found.slot.index()).or_default();
        let mut text = Ok(None);
        if !line.is_empty() && checksum::transport_is_valid(frame.bytes, &headers) {
            if control.mid_line[index] != Some(seq) {
                text = control.announce(network, flow, seq, line);
            }
            control.mid_line[index] =
                (!line.ends_with(b"\n")).then(|| segment.end()).or(control.mid_line[index]);
        }
        rewrite::shift_sequence(
            frame.bytes,
            &headers,
            rewrite::SEQUENCE,
            control.shifts[index].at(seq, false),
        );
        match text {
            Ok(None) => fate,
            Ok(Some(text)) => {
                let mut bytes = rewrite::with_payload(frame.bytes, &headers, text.as_bytes());
                frame.retag.inspect(|retag| retag.apply(&mut bytes));
                self.state.output.frames.push(Made { bytes, origin: frame.origin, fate });
                Fate::Consumed
            }
            Err(reason) => reason.into(),
        }
    }
}
