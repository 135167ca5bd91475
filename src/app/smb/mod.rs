//! SMB 1 to 3. A command and its answer are a transaction, and so is a file that is read or written.

mod one;
#[cfg(test)]
mod tests;
mod transfers;
mod two;

use std::collections::BTreeMap;

use smallvec::SmallVec;
use transfers::Transfers;

use super::ledger::{MAX_OPEN, OpenFrame};
use super::record::name_of;
use super::*;

pub(super) static SMB: Protocol = Protocol::over_tcp(&["smb", "dcerpc"], probe)
    .parsed(FIELDS, Framed::<Smb>::start, describe)
    .endless()
    .with(&dcerpc::predicates(INTERFACE));

const NETBIOS: usize = 4;
/// So much of a read or a write holds all but its data.
const TRANSFER_HEAD: usize = NETBIOS + 112;

#[rustfmt::skip]
const STATUSES: &[(&str, u64)] = &[
    ("STATUS_SUCCESS", 0), ("STATUS_BUFFER_OVERFLOW", 0x8000_0005), ("STATUS_NO_MORE_FILES", 0x8000_0006),
    ("STATUS_INVALID_PARAMETER", 0xc000_000d), ("STATUS_NO_SUCH_FILE", 0xc000_000f), ("STATUS_END_OF_FILE", 0xc000_0011),
    ("STATUS_MORE_PROCESSING_REQUIRED", 0xc000_0016), ("STATUS_ACCESS_DENIED", 0xc000_0022),
    ("STATUS_OBJECT_NAME_NOT_FOUND", 0xc000_0034), ("STATUS_OBJECT_NAME_COLLISION", 0xc000_0035),
    ("STATUS_OBJECT_PATH_NOT_FOUND", 0xc000_003a), ("STATUS_SHARING_VIOLATION", 0xc000_0043),
    ("STATUS_LOGON_FAILURE", 0xc000_006d), ("STATUS_NOT_SUPPORTED", 0xc000_00bb), ("STATUS_BAD_NETWORK_NAME", 0xc000_00cc),
    ("STATUS_CANCELLED", 0xc000_0120), ("STATUS_NOT_FOUND", 0xc000_0225), ("STATUS_ACCOUNT_LOCKED_OUT", 0xc000_0234),
];

fields! {
    events [
        "internal_error" "malformed_data" "record_overflow" "malformed_ntlmssp_request" "malformed_ntlmssp_response"
        "duplicate_negotiate" "negotiate_malformed_dialects" "file_overlap" "response_to_server" "request_to_client"
        "read_request_too_large" "read_response_too_large" "write_request_too_large"
        "negotiate_max_read_size_too_large" "negotiate_max_write_size_too_large" "write_queue_size_exceeded"
        "write_queue_cnt_exceeded" "read_queue_size_exceeded" "read_queue_cnt_exceeded" "too_many_transactions"
        "unusual_ntlmssp_order"
    ];
    files [true, true];
    INTERFACE = dcerpc::SHARED[0];
    _OPERATION = dcerpc::SHARED[1];
    _STUB = dcerpc::SHARED[2];
    _PACKET_TYPE = dcerpc::SHARED[3];
    _CALL = dcerpc::SHARED[4];
    SESSION = hidden(&["session"]).logged();
    TREE = hidden(&["tree"]).logged();
    DIALECT = hidden(&["dialect"]).logged();
    HOST = hidden(&["host"]).logged();
    VERSION = number(&["smb.version"]);
    COMMAND = hidden(&["command"]);
    STATUS = hidden(&["status"]).response();
    PATH = hidden(&["path"]).request();
    SHARE = buffer(&["smb.share", "smb_share"]).request();
    PIPE = buffer(&["smb.named_pipe", "smb_named_pipe"]).request();
    USER = buffer(&["smb.ntlmssp_user"]).request();
    DOMAIN = buffer(&["smb.ntlmssp_domain"]).request();
    NETBIOS_PDU = frame(&["nbss.pdu"]);
    NETBIOS_HEADER = frame(&["nbss.hdr"]);
    NETBIOS_DATA = frame(&["nbss.data"]);
    PDU_1 = frame(&["smb1.pdu"]);
    HEADER_1 = frame(&["smb1.hdr"]);
    DATA_1 = frame(&["smb1.data"]);
    PDU_2 = frame(&["smb2.pdu"]);
    HEADER_2 = frame(&["smb2.hdr"]);
    DATA_2 = frame(&["smb2.data"]);
    PDU_3 = frame(&["smb3.pdu"]);
    HEADER_3 = frame(&["smb3.hdr"]);
    DATA_3 = frame(&["smb3.data"]);
}

fn probe(opening: &Opening) -> Guess {
    let sent = |flag: Option<&u8>, mask| match flag {
        Some(flag) => opening.sent(if flag & mask == 0 { ToServer } else { ToClient }),
        None => Guess::NeedMore,
    };
    match opening.bytes {
        [0, _, _, _, 0xff, b'S', b'M', b'B', rest @ ..] => sent(rest.get(5), 0x80),
        [0, _, _, _, 0xfe, b'S', b'M', b'B', rest @ ..] => sent(rest.get(12), 1),
        [0, _, _, _, 0xfd, b'S', b'M', b'B', ..] => Guess::Yes,
        [0x81, 0, 0, 0x44..=0x48, ..] => Guess::when(opening.uses_port(&[139, 445])),
        [0 | 0x81, ..] if opening.bytes.len() < 8 && opening.uses_port(&[139, 445]) => Guess::NeedMore,
        [0, 0 | 1, ..] | [0] if opening.bytes.len() < 8 => Guess::NeedMore,
        _ => Guess::No,
    }
}

/// What the answer to a request needs to know.
#[derive(Default)]
struct Request {
    transaction: Option<u64>,
    version: u8,
    negotiates: bool,
    name: Vec<u8>,
    handle: u128,
    offset: u64,
}

#[derive(Default)]
struct Smb {
    /// By message number.
    requests: BTreeMap<u64, Request>,
    /// A negotiation waits for its answer.
    negotiating: bool,
    dialect: Option<u16>,
    /// The session and the tree of the answer being read.
    place: [u64; 2],
    transfers: Transfers,
    frames: [SmallVec<Option<OpenFrame>, 1>; 2],
}

impl Messages for Smb {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        let Extent::Whole(len) = Extent::counted(bytes, NETBIOS, 3) else { return Extent::NeedMore };
        let streams = match bytes {
            [0x81..=0x85, 0, ..] => false,
            [0, ..] if bytes.len() < len.min(NETBIOS + one::HEADER + 2) => return Extent::NeedMore,
            [0, _, _, _, 0xff, b'S', b'M', b'B', ..] => one::carries_data(&bytes[NETBIOS..]),
            [0, _, _, _, 0xfe, b'S', b'M', b'B', ..] => two::carries_data(&bytes[NETBIOS..]),
            [0, _, _, _, 0xfc | 0xfd, b'S', b'M', b'B', ..] => true,
            _ => return Extent::Unreadable(len),
        };
        match len.checked_sub(TRANSFER_HEAD).filter(|_| streams) {
            Some(rest) => Extent::Streamed { head: TRANSFER_HEAD, rest: rest as u64 },
            None => Extent::Whole(len),
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        self.transfers.end_message(direction);
        self.close_frames(direction, ledger);
        self.open_frames(direction, [NETBIOS_PDU, NETBIOS_HEADER, NETBIOS_DATA], bytes, NETBIOS, ledger);
        let message = &bytes[NETBIOS..];
        let outcome = match message.first().filter(|_| bytes[0] == 0) {
            Some(0xff) => {
                self.open_frames(direction, [PDU_1, HEADER_1, DATA_1], message, one::HEADER, ledger);
                self.version_1(direction, message, ledger)
            }
            Some(0xfe) => self.version_2(direction, message, ledger),
            Some(0xfd) => {
                self.open_frames(direction, [PDU_3, HEADER_3, DATA_3], message, 52, ledger);
                Some(())
            }
            _ => Some(()),
        };
        if outcome.is_none() {
            self.invalid(direction, ledger);
        }
        if Extent::counted(bytes, NETBIOS, 3) == Extent::Whole(bytes.len()) {
            self.close_frames(direction, ledger);
        }
    }

    fn rest(&mut self, direction: Direction, bytes: &[u8], left: u64, ledger: &mut Ledger) {
        self.frames[direction.index()].iter_mut().for_each(|frame| ledger.extend_frame(frame, bytes));
        self.transfers.data(direction, bytes, ledger);
        if left == 0 {
            self.close_frames(direction, ledger);
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        ledger.raise(direction, "malformed_data");
    }

    fn interrupt(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.close_frames(direction, ledger);
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.transfers.close_all(direction, ledger);
    }

    fn held(&self) -> usize {
        self.requests.len() * (size_of::<Request>() + 256) + self.transfers.held()
    }
}

impl Smb {
    fn open_frames(
        &mut self,
        direction: Direction,
        fields: [FieldId; 3],
        bytes: &[u8],
        header: usize,
        ledger: &mut Ledger,
    ) {
        let (header, data) = bytes.split_at(header.min(bytes.len()));
        ledger.frame(direction, fields[1], header);
        for (field, start) in [(fields[0], bytes), (fields[2], data)] {
            let mut frame = ledger.open_frame(direction, field);
            ledger.extend_frame(&mut frame, start);
            self.frames[direction.index()].extend(frame.map(Some));
        }
    }

    fn close_frames(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.frames[direction.index()].drain(..).for_each(|mut frame| ledger.close_frame(&mut frame));
    }

    /// Opens the transaction of a request, whose side is complete.
    fn ask<'a>(request: &mut Request, version: u8, command: u16, ledger: &'a mut Ledger) -> &'a mut Side {
        let transaction = ledger.open();
        (request.transaction, request.version) = (Some(transaction.id), version);
        request.negotiates = matches!((version, command), (1, 0x72) | (2, 0));
        let side = transaction.side_mut(ToServer);
        side.keep_number(VERSION, version);
        side.keep_number(COMMAND, command);
        side.reach(COMPLETE);
        side
    }

    fn remember(&mut self, number: u64, request: Request, ledger: &mut Ledger) {
        if request.negotiates && std::mem::replace(&mut self.negotiating, true) {
            ledger.raise(ToServer, "duplicate_negotiate");
        }
        let oldest = (self.requests.len() >= 2 * MAX_OPEN).then(|| self.requests.pop_first()).flatten();
        if oldest.is_some() {
            ledger.message(ToServer).exceed("too_many_transactions");
        }
        for dropped in oldest.map(|entry| entry.1).into_iter().chain(self.requests.insert(number, request)) {
            dropped.transaction.into_iter().for_each(|id| ledger.side(id, ToClient).reach(COMPLETE));
        }
    }

    fn answer(&mut self, number: u64, status: u32, ledger: &mut Ledger) -> Option<Request> {
        self.negotiating = false;
        let request = self.requests.remove(&number)?;
        if let Some(id) = request.transaction {
            let side = ledger.side(id, ToClient);
            side.keep_number(VERSION, request.version);
            side.keep_number(STATUS, status);
            [SESSION, TREE]
                .into_iter()
                .zip(self.place)
                .for_each(|(field, number)| side.put_number(field, number));
            self.dialect.into_iter().for_each(|dialect| side.put_number(DIALECT, dialect));
            side.reach(COMPLETE);
        }
        Some(request)
    }
}

/// False, with an event, if a message goes the wrong way.
fn check_direction(direction: Direction, is_response: bool, ledger: &mut Ledger) -> bool {
    let is_right = is_response == (direction == ToClient);
    if !is_right {
        ledger.raise(direction, if is_response { "response_to_server" } else { "request_to_client" });
    }
    is_right
}

/// A name up to any terminator, as UTF-8 if it was UTF-16.
fn text(bytes: &[u8], is_wide: bool) -> Vec<u8> {
    let bytes = &bytes[..bytes.len().min(8192)];
    if !is_wide {
        return bytes.iter().copied().take_while(|&byte| byte != 0).collect();
    }
    let units =
        bytes.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit)).take_while(|&unit| unit != 0);
    String::from_iter(char::decode_utf16(units).map(|letter| letter.unwrap_or('?'))).into()
}

fn read_tree(name: &[u8], side: &mut Side) {
    let is_pipe = name.rsplit(|&byte| byte == b'\\').next().is_some_and(|share| head::is(share, "IPC$"));
    side.keep(SHARE, name);
    if is_pipe {
        side.keep(PIPE, name);
    }
}

/// Finds an NTLM message of this type, whatever wraps it.
fn ntlm_message(blob: &[u8], kind: u8) -> Option<&[u8]> {
    memchr::memmem::find(blob, &[*b"NTLM", *b"SSP\0", [kind, 0, 0, 0]].concat()).map(|start| &blob[start..])
}

/// The offset and the bytes of the field that is described at `at`.
fn ntlm_field(message: &[u8], at: usize) -> Option<(usize, &[u8])> {
    let mut place = Reader::at(message, at);
    let (len, offset) = (place.u16_le()?, place.skip(2).u32_le()? as usize);
    Some((offset, Reader::at(message, offset).take(len.into())?))
}

fn read_credentials(blob: &[u8], side: &mut Side) {
    const FIXED_PART: usize = 64;
    let Some(message) = ntlm_message(blob, 3) else { return };
    for (field, at) in [(DOMAIN, 28), (USER, 36), (HOST, 44)] {
        let Some((offset, bytes)) = ntlm_field(message, at) else {
            side.raise("malformed_ntlmssp_request");
            continue;
        };
        side.raise_if(offset < FIXED_PART && !bytes.is_empty(), "unusual_ntlmssp_order");
        side.keep(field, &text(bytes, message.get(60).is_none_or(|flags| flags & 1 != 0)));
    }
}

/// Takes the answer to a session's set-up.
fn check_challenge(blob: &[u8], ledger: &mut Ledger) {
    if ntlm_message(blob, 2).is_some_and(|message| message.len() < 32 || ntlm_field(message, 12).is_none()) {
        ledger.raise(ToClient, "malformed_ntlmssp_response");
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let request = transaction.message();
    let command = request.number(COMMAND).map(|command| {
        let (prefix, names) = match request.number(VERSION) {
            Some(1) => ("SMB1_COMMAND_", one::COMMANDS),
            _ => ("SMB2_COMMAND_", two::COMMANDS),
        };
        name_of(names, command).map_or_else(|| command.to_string(), |name| format!("{prefix}{name}"))
    });
    record.set("command", command);
    let response = transaction.side(ToClient);
    record.set("id", transaction.logged_id + 1);
    record.set(
        "dialect",
        response.number(DIALECT).map(|number| format!("{:x}.{:02x}", number >> 8, number & 0xff)),
    );
    record.set("status", response.number(STATUS).and_then(|status| name_of(STATUSES, status)));
    record.set("status_code", response.number(STATUS).map(|status| format!("{status:#x}")));
    record.set("session_id", response.number(SESSION));
    record.set("tree_id", response.number(TREE));
    let tree = if request.bytes(PIPE).is_some() { ("named_pipe", PIPE) } else { ("share", SHARE) };
    record.texts(request, &[tree, ("filename", PATH), ("filename", file::NAME)]);
    record.set(
        "ntlmssp",
        Record::of(|login| login.texts(request, &[("domain", DOMAIN), ("user", USER), ("host", HOST)])),
    );
    record.set("dcerpc", Record::of(|call| dcerpc::describe::<INTERFACE>(transaction, call)));
}
