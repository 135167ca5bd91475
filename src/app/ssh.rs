//! SSH, up to the point where it is encrypted.

use super::head::{chomp, split};
use super::record::push_md5;
use super::*;

pub(super) static SSH: Protocol =
    Protocol::over_tcp(&["ssh"], |opening| opening.starts(opening.direction, &["SSH-"]))
        .parsed(FIELDS, Framed::<Ssh>::start, describe)
        .steering();

const BANNER: Progress = 1;
const OFFER: Progress = 2;

const MAX_BANNER: usize = 256;
/// A longer offer of algorithms raises an event.
const MAX_OFFER: usize = 64 << 10;
const HEADER: usize = 6;
const KEXINIT: u8 = 20;
const NEWKEYS: u8 = 21;
/// So many segments are searched for the start of a packet. What has none by then is ciphertext.
const MAX_SEARCHED: u8 = 32;

fields! {
    events ["invalid_banner" "long_banner" "invalid_record" "long_kex_record"];
    VERSION = buffer(&["ssh.proto", "ssh_proto"]).at(BANNER);
    SOFTWARE = buffer(&["ssh.software", "ssh_software"]).at(BANNER);
    HASSH = buffer(&["ssh.hassh", "ssh-hassh"]).request().at(OFFER);
    HASSH_STRING = buffer(&["ssh.hassh.string", "ssh-hassh-string"]).request().at(OFFER);
    SERVER_HASSH = buffer(&["ssh.hassh.server", "ssh-hassh-server"]).response().at(OFFER);
    SERVER_HASSH_STRING = buffer(&["ssh.hassh.server.string", "ssh-hassh-server-string"]).response().at(OFFER);
    RECORD_HEADER = frame(&["record.hdr", "record_hdr"]);
    RECORD_DATA = frame(&["record.data", "record_data"]);
    RECORD = frame(&["record.pdu", "record_pdu"]);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Banner,
    /// The rest of a line that was too long.
    Overflow {
        was_banner: bool,
    },
    Records,
    Encrypted,
    /// After a gap or a broken packet, with the segments that have been searched since.
    Lost(u8),
}

impl State {
    fn is_over(self) -> bool {
        matches!(self, Self::Encrypted | Self::Lost(MAX_SEARCHED))
    }

    /// The state in which to read bytes that start a segment or follow a message.
    fn before(self, bytes: &[u8]) -> Self {
        match (self, bytes) {
            (Self::Lost(..MAX_SEARCHED), [b'S', b'S', b'H', b'-', ..]) => Self::Banner,
            // In the clear, a packet fills whole blocks of eight, and only the transport's messages are sent.
            // The banner may have been lost before the protocol was known.
            (Self::Banner | Self::Lost(..MAX_SEARCHED), [0, 0, _, low, 4..=255, 1..50, ..])
                if low % 8 == 4 =>
            {
                Self::Records
            }
            _ => self,
        }
    }
}

#[derive(Default)]
struct Ssh {
    transaction: Option<u64>,
    states: [State; 2],
}

impl Ssh {
    fn side<'a>(&mut self, direction: Direction, ledger: &'a mut Ledger) -> &'a mut Side {
        let id = *self.transaction.get_or_insert_with(|| ledger.open().id);
        ledger.side(id, direction)
    }
}

impl Messages for Ssh {
    fn extent(&self, direction: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match (self.states[direction.index()].before(bytes), Extent::counted(bytes, 4, 4)) {
            (State::Banner | State::Overflow { .. }, _) => Extent::line(bytes, MAX_BANNER),
            (State::Encrypted | State::Lost(_), _) => Extent::Whole(bytes.len()),
            (State::Records, Extent::Whole(len)) if len < HEADER => Extent::Invalid,
            (State::Records, extent) => extent,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let state = self.states[direction.index()].before(bytes);
        let side = self.side(direction, ledger);
        self.states[direction.index()] = match state {
            State::Banner | State::Overflow { .. } => {
                let was_banner =
                    if let State::Overflow { was_banner } = state { was_banner } else { banner(bytes, side) };
                match (bytes.ends_with(b"\n"), was_banner) {
                    (false, _) => State::Overflow { was_banner },
                    (true, true) => State::Records,
                    (true, false) => State::Banner,
                }
            }
            State::Records => {
                let (header, data) = bytes.split_at(HEADER);
                side.raise_if(header[HEADER - 1] == KEXINIT && bytes.len() > MAX_OFFER, "long_kex_record");
                match header[HEADER - 1] {
                    KEXINIT if side.progress() < OFFER => offer(direction, data, side),
                    NEWKEYS => side.reach(COMPLETE),
                    _ => {}
                }
                ledger.frames(direction, [RECORD, RECORD_HEADER, RECORD_DATA], bytes, HEADER);
                if header[HEADER - 1] == NEWKEYS { State::Encrypted } else { state }
            }
            State::Encrypted => state,
            State::Lost(searched) => State::Lost(MAX_SEARCHED.min(searched + 1)),
        };
        // Payload rules stop reading only where both changes of keys were seen.
        if self.states.iter().all(|state| state.is_over()) {
            ledger.phase =
                if self.states == [State::Encrypted; 2] { Phase::Encrypted } else { Phase::Finished };
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.side(direction, ledger).raise("invalid_record");
        self.interrupt(direction, ledger);
    }

    fn interrupt(&mut self, direction: Direction, _: &mut Ledger) {
        let state = &mut self.states[direction.index()];
        if !state.is_over() {
            *state = State::Lost(0);
        }
    }
}

/// False for the other lines that a server may send first.
fn banner(line: &[u8], side: &mut Side) -> bool {
    let parts = chomp(line).strip_prefix(b"SSH-").and_then(|rest| split(rest, b'-'));
    side.raise_if(line.len() >= MAX_BANNER, "long_banner");
    side.raise_if(parts.is_none(), "invalid_banner");
    let Some((version, software)) = parts else { return false };
    side.keep(VERSION, version);
    side.keep(SOFTWARE, software);
    side.reach(BANNER);
    true
}

/// HASSH is the key exchanges, and the sender's own ciphers, MACs and compressions.
fn offer(direction: Direction, data: &[u8], side: &mut Side) {
    let mut reader = Reader::at(data, 16);
    let lists: [_; 8] = std::array::from_fn(|_| reader.counted(4).unwrap_or_default());
    let own = direction.index();
    let offer = [0, 2 + own, 4 + own, 6 + own].map(|list| lists[list]).join(&b';');
    side.put([HASSH_STRING, SERVER_HASSH_STRING][own], &offer);
    side.build([HASSH, SERVER_HASSH][own], |out| push_md5(out, &offer));
    side.reach(OFFER);
}

fn describe(transaction: &Transaction, record: &mut Record) {
    for (key, direction, hash, text) in
        [("client", ToServer, HASSH, HASSH_STRING), ("server", ToClient, SERVER_HASSH, SERVER_HASSH_STRING)]
    {
        let side = transaction.side(direction);
        let end = Record::of(|end| {
            end.text("proto_version", side.bytes(VERSION));
            end.text("software_version", side.bytes(SOFTWARE).map(|software| head::word(software).0));
            end.set("hassh", Record::of(|hassh| hassh.texts(side, &[("hash", hash), ("string", text)])));
        });
        record.set(key, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::{Flow, counted, tcp};

    #[test]
    fn reads_banners_and_offers_until_both_sides_have_new_keys() {
        let lists = ["kex", "key", "enc1", "enc2", "mac1", "mac2", "zip1", "zip2", "", ""];
        let lists = lists.map(|list| counted(4, list.as_bytes())).concat();
        let offer = counted(4, &[&[4, KEXINIT][..], &[0; 16], &lists, &[0; 9]].concat());
        let rest = [offer, counted(4, &[4, NEWKEYS, 0, 0, 0, 0]), b"ciphertext".into()].concat();
        let seen = tcp(
            2222,
            &[
                (ToClient, b"SSH-1.99-Server 1\n"),
                (ToServer, b"SSH-2.0-Client-2\r\n"),
                (ToServer, &rest),
                (ToClient, &rest),
            ],
        );
        assert_eq!([seen.request("ssh.software"), seen.response("ssh.proto")], [["Client-2"], ["1.99"]]);
        assert_eq!(seen.request("ssh.hassh.string"), ["kex;enc1;mac1;zip1"]);
        assert_eq!(seen.response("ssh.hassh.server.string"), ["kex;enc2;mac2;zip2"]);
        assert_eq!(seen.records[&0]["ssh"]["server"]["software_version"], "Server");
        assert_eq!((seen.phase, seen.events()), (Phase::Encrypted, vec![]));
    }

    #[test]
    fn resumes_after_a_gap_and_takes_nothing_for_encrypted_that_it_has_not_seen_to_be() {
        let offer = counted(4, &[&[6, KEXINIT][..], &[0; 16], &counted(4, b"k1"), &[0; 44]].concat());
        let keys = counted(4, &[&[10, NEWKEYS][..], &[0; 10]].concat());
        let start = || {
            let flow =
                Flow::tcp(22).send(ToServer, b"SSH-2.0-a").lose(ToServer, 9).send(ToServer, b"tail\r\n");
            flow.send(ToClient, b"SSH-2.0-b\n").send(ToServer, &offer).send(ToClient, &keys)
        };
        let seen = start().lose(ToClient, 9).play(&[(ToServer, &keys)]);
        assert_eq!([seen.request("ssh.hassh.string"), seen.response("ssh.software")], [["k1;;;"], ["b"]]);
        assert_eq!(seen.phase, Phase::Encrypted);
        let flow = Flow::tcp(22).send(ToServer, b"SSH-2.0-a\n").send(ToServer, &offer[..9]).lose(ToServer, 9);
        let seen = flow.play(&[(ToServer, &offer[18..]), (ToServer, &offer)]);
        assert_eq!(seen.request("ssh.hassh.string"), ["k1;;;"]);
        let ciphertext = [(ToServer, &b"\0\0\0\x10\x0a\x15ciphertext"[..]); MAX_SEARCHED as usize];
        assert_eq!(start().lose(ToServer, 16).play(&ciphertext).phase, Phase::Finished);
    }

    #[test]
    fn reports_a_long_offer() {
        let offer = counted(4, &[&[4, KEXINIT][..], &[0; MAX_OFFER]].concat());
        assert_eq!(
            Flow::tcp(22).play(&[(ToServer, b"SSH-2.0-a\n"), (ToServer, &offer)]).events(),
            ["long_kex_record"]
        );
    }
}
