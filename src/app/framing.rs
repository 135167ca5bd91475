//! Cuts a stream into messages, for the protocols that are a series of them.

use std::mem;

use super::{Direction, Ledger, Parser, Reader};
use crate::flow::effort;

/// The most bytes of a message that are gathered; the rest of a longer one is skipped.
pub(super) const MAX_MESSAGE: usize = 1 << 20;
const MESSAGE_EFFORT: usize = 30;

/// What the first bytes of a message say about its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    NeedMore,
    Invalid,
    /// Malformed, but if a message does start here, the receiver passes over this many bytes and reads on.
    Unreadable(usize),
    /// Gather this many bytes.
    Whole(usize),
    /// Gather `head` bytes, and pass the `rest` on as it comes. `head` covers all that was looked at.
    Streamed {
        head: usize,
        rest: u64,
    },
}

impl Extent {
    /// For a message that has its big-endian length at the end of its header.
    pub fn counted(bytes: &[u8], header: usize, width: usize) -> Self {
        let len = Reader::at(bytes, header - width).number(width);
        len.map_or(Self::NeedMore, |len| Self::Whole(header + len as usize))
    }

    /// A line with its end, or the first `limit` bytes of a longer one.
    pub fn line(bytes: &[u8], limit: usize) -> Self {
        match memchr::memchr(b'\n', &bytes[..bytes.len().min(limit)]) {
            Some(end) => Self::Whole(end + 1),
            None if bytes.len() >= limit => Self::Whole(limit),
            None => Self::NeedMore,
        }
    }
}

pub(super) trait Messages: Default + Send + 'static {
    /// Asked over TCP only: a datagram is one message.
    fn extent(&self, _direction: Direction, bytes: &[u8], _ledger: &Ledger) -> Extent {
        Extent::Whole(bytes.len())
    }

    /// Whether a segment starts a message, once the place in the stream is lost. For protocols where almost any
    /// bytes have an extent, which could then swallow the messages that follow.
    fn resumes_at(&self, _bytes: &[u8]) -> bool {
        true
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger);

    fn datagram(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        self.message(direction, bytes, ledger);
    }

    /// The next bytes after a streamed message's head, with how many are `left` after them.
    fn rest(&mut self, _direction: Direction, _bytes: &[u8], _left: u64, _ledger: &mut Ledger) {}

    /// The extent was invalid. Parsing resumes at the next segment that starts a message.
    fn invalid(&mut self, _direction: Direction, _ledger: &mut Ledger) {}

    /// Bytes were lost.
    fn interrupt(&mut self, _direction: Direction, _ledger: &mut Ledger) {}

    fn close(&mut self, _direction: Direction, _ledger: &mut Ledger) {}

    fn held(&self) -> usize {
        0
    }
}

/// One direction's position in a series of messages.
#[derive(Debug, Default)]
pub(super) struct Cutter {
    gathered: Vec<u8>,
    left: u64,
    /// The rest of this message is not passed on.
    skipping: bool,
    lost: bool,
    /// The last message was sound, so the next starts where that one ends.
    aligned: bool,
}

impl Cutter {
    /// Returns how many bytes it used.
    pub fn feed(
        &mut self,
        messages: &mut impl Messages,
        direction: Direction,
        bytes: &[u8],
        ledger: &mut Ledger,
    ) -> usize {
        let mut input = Reader(bytes);
        while !input.is_empty() && ledger.is_running() {
            if self.left > 0 {
                let part = input.take_up_to(usize::try_from(self.left).unwrap_or(usize::MAX));
                self.left -= part.len() as u64;
                if !self.skipping {
                    messages.rest(direction, part, self.left, ledger);
                }
            } else if !self.next(messages, direction, &mut input, ledger) {
                return bytes.len();
            }
        }
        bytes.len() - input.0.len()
    }

    /// False if the input holds no further message.
    fn next(
        &mut self,
        messages: &mut impl Messages,
        direction: Direction,
        input: &mut Reader,
        ledger: &mut Ledger,
    ) -> bool {
        let earlier = self.gathered.len();
        if earlier > 0 {
            self.gathered.extend_from_slice(input.0);
        } else if self.lost && !messages.resumes_at(input.0) {
            return false;
        }
        let bytes = if earlier > 0 { &self.gathered } else { input.0 };
        effort::spend(MESSAGE_EFFORT);
        let (head, rest) = match messages.extent(direction, bytes, ledger) {
            Extent::Whole(len) => (len, 0),
            Extent::Streamed { head, rest } => (head, rest),
            Extent::NeedMore if bytes.len() < MAX_MESSAGE => (usize::MAX, 0),
            Extent::Unreadable(len) if self.aligned => {
                messages.invalid(direction, ledger);
                (self.left, self.skipping) = (len.saturating_sub(earlier) as u64, true);
                self.gathered = Vec::new();
                return true;
            }
            Extent::NeedMore | Extent::Invalid | Extent::Unreadable(_) => {
                self.aligned = false;
                if !mem::replace(&mut self.lost, true) {
                    messages.invalid(direction, ledger);
                }
                self.gathered = Vec::new();
                return false;
            }
        };
        let kept = head.min(MAX_MESSAGE);
        if bytes.len() < kept {
            if earlier == 0 {
                self.gathered.extend_from_slice(input.0);
            }
            return false;
        }
        (self.left, self.skipping, self.lost) = (rest + (head - kept) as u64, kept < head, false);
        self.aligned = true;
        ledger.limits_hit += u32::from(self.skipping);
        messages.message(direction, &bytes[..kept], ledger);
        input.take_up_to(kept.saturating_sub(earlier));
        self.gathered = Vec::new();
        true
    }

    pub fn gap(&mut self, len: u64) {
        self.lost = len > self.left;
        self.aligned &= !self.lost;
        (self.gathered, self.left, self.skipping) = (Vec::new(), self.left.saturating_sub(len), true);
    }

    pub fn held(&self) -> usize {
        self.gathered.capacity()
    }
}

/// Makes a [`Parser`] of [`Messages`].
pub(super) struct Framed<M> {
    tcp: bool,
    cutters: [Cutter; 2],
    messages: M,
}

impl<M: Messages> Framed<M> {
    pub fn start(tcp: bool) -> Box<dyn Parser> {
        Box::new(Self { tcp, cutters: Default::default(), messages: M::default() })
    }
}

impl<M: Messages> Parser for Framed<M> {
    fn feed(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> usize {
        if self.tcp {
            return self.cutters[direction.index()].feed(&mut self.messages, direction, bytes, ledger);
        }
        self.messages.datagram(direction, bytes, ledger);
        bytes.len()
    }

    fn gap(&mut self, direction: Direction, len: u64, ledger: &mut Ledger) {
        self.cutters[direction.index()].gap(len);
        self.messages.interrupt(direction, ledger);
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.messages.close(direction, ledger);
    }

    fn held(&self) -> usize {
        self.cutters.iter().map(Cutter::held).sum::<usize>() + self.messages.held()
    }

    fn remembers_nothing(&self) -> bool {
        !self.tcp && size_of::<M>() == 0
    }
}

#[test]
fn the_tail_of_a_message_does_not_swallow_the_next() {
    let nfs = [0x8000_002c_u32, 1, 0, 2, 100_003, 3, 1, 0, 0, 0, 0, 0].map(u32::to_be_bytes).concat();
    let cases: [(u16, &str, &[u8], &[u8]); 5] = [
        (1883, "mqtt.publish.topic", b"\x30\x04\0\x01ta", b"2, \"b\": 3}"),
        (502, "unit and function", b"\0\x01\0\0\0\x02\x03\x07", b"abcdefgh"),
        (88, "krb5_msg_type", b"\0\0\0\x09\x6e\x07\x30\x05\xa0\x03\x02\x01\x05", b"\0abcdefgh"),
        (389, "ldap.request.dn", b"\x30\x06\x02\x01\x01\x4a\x01a", b"0abcdefgh"),
        (2049, "procedure", &nfs, b"\x80abcdefghijklmnop"),
    ];
    for (port, field, message, tail) in cases {
        let side = Direction::ToServer;
        let flow = super::testing::Flow::tcp(port).send(side, message).lose(side, 9);
        assert_eq!(flow.play(&[(side, tail), (side, message)]).request(field).len(), 2, "{field}");
    }
}
