//! The commands of SMB 2 and 3.

use super::transfers::{MAX_TRANSFER, Span};
use super::*;

const HEADER: usize = 64;
const NEGOTIATE: u16 = 0;
const SESSION_SETUP: u16 = 1;
const TREE_CONNECT: u16 = 3;
const CREATE: u16 = 5;
const CLOSE: u16 = 6;
const READ: u16 = 8;
const WRITE: u16 = 9;
const IOCTL: u16 = 11;
const CANCEL: u16 = 12;
const GET_INFO: u16 = 16;
const SET_INFO: u16 = 17;

const PENDING: u32 = 0x103;
const BUFFER_OVERFLOW: u32 = 0x8000_0005;
const PIPE_TRANSCEIVE: u32 = 0x0011_c017;
/// In a chain of requests: the handle that an earlier one opens.
const CHAINED: u128 = u128::MAX;

#[rustfmt::skip]
pub const COMMANDS: &[(&str, u64)] = &[
    ("NEGOTIATE_PROTOCOL", 0), ("SESSION_SETUP", 1), ("SESSION_LOGOFF", 2), ("TREE_CONNECT", 3), ("TREE_DISCONNECT", 4),
    ("CREATE", 5), ("CLOSE", 6), ("FLUSH", 7), ("READ", 8), ("WRITE", 9), ("LOCK", 10), ("IOCTL", 11), ("CANCEL", 12),
    ("KEEPALIVE", 13), ("FIND", 14), ("CHANGE_NOTIFY", 15), ("GET_INFO", 16), ("SET_INFO", 17), ("OPLOCK_BREAK", 18),
];

/// Whether the message is a lone read or write.
pub fn carries_data(message: &[u8]) -> bool {
    matches!(Reader::at(message, 12).u16_le(), Some(READ | WRITE))
        && Reader::at(message, 20).u32_le() == Some(0)
}

/// One command with its header. Offsets into the body start after that.
#[derive(Clone, Copy)]
struct Command<'a> {
    bytes: &'a [u8],
    code: u16,
    number: u64,
    status: u32,
}

impl<'a> Command<'a> {
    fn at(self, offset: usize) -> Reader<'a> {
        Reader::at(self.bytes, HEADER + offset)
    }

    fn handle(self, offset: usize) -> Option<u128> {
        self.at(offset).array().map(u128::from_le_bytes)
    }

    /// The bytes that an offset and a length of 16 bits point to.
    fn buffer(self, offset: usize) -> Option<&'a [u8]> {
        let mut place = self.at(offset);
        Reader::at(self.bytes, place.u16_le()?.into()).take(place.u16_le()?.into())
    }

    /// For an IOCTL, whose data has an offset and a length of 32 bits.
    fn exchange(self, offset: usize) -> Option<Span> {
        let mut place = self.at(offset);
        let (start, len) = (place.u32_le()? as usize, place.u32_le()? as usize);
        let len = if self.at(4).u32_le()? == PIPE_TRANSCEIVE { len } else { 0 };
        Some(Span { handle: self.handle(8)?, offset: 0, start, len, version: 2 })
    }
}

impl Smb {
    pub(super) fn version_2(
        &mut self,
        direction: Direction,
        message: &[u8],
        ledger: &mut Ledger,
    ) -> Option<()> {
        let (mut chain, mut opened) = (Reader(message), CHAINED);
        while !chain.is_empty() {
            let next = Reader::at(chain.0, 20).u32_le()? as usize;
            if next > chain.0.len() {
                ledger.raise(direction, "record_overflow");
            }
            let bytes = chain.take_up_to(if next == 0 { usize::MAX } else { next });
            let mut header = Reader::at(bytes.get(..HEADER)?, 8);
            let (status, code, flags) = (header.u32_le()?, header.u16_le()?, header.skip(2).u32_le()?);
            let command = Command { bytes, code, status, number: header.skip(4).u64_le()? };
            self.open_frames(direction, [PDU_2, HEADER_2, DATA_2], bytes, HEADER, ledger);
            match (check_direction(direction, flags & 1 != 0, ledger), direction) {
                (false, _) => {}
                (true, ToServer) => self.request_2(command, ledger)?,
                (true, ToClient) => self.response_2(command, &mut opened, ledger)?,
            }
        }
        Some(())
    }

    fn request_2(&mut self, command: Command, ledger: &mut Ledger) -> Option<()> {
        let mut request = Request::default();
        match command.code {
            READ => {
                let mut body = command.at(4);
                if body.u32_le()? as usize > MAX_TRANSFER {
                    ledger.raise(ToServer, "read_request_too_large");
                }
                (request.offset, request.handle) = (body.u64_le()?, command.handle(16)?);
            }
            WRITE => {
                let mut body = command.at(2);
                let (start, len) = (body.u16_le()?.into(), body.u32_le()? as usize);
                let span =
                    Span { handle: command.handle(16)?, offset: body.u64_le()?, start, len, version: 2 };
                self.transfers.begin(ToServer, span, command.bytes, ledger);
                return Some(());
            }
            IOCTL if command.exchange(24)?.len > 0 => {
                self.transfers.begin(ToServer, command.exchange(24)?, command.bytes, ledger)
            }
            GET_INFO | SET_INFO | CANCEL => return Some(()),
            code => {
                let side = Self::ask(&mut request, 2, code, ledger);
                match code {
                    NEGOTIATE => side.raise_if(
                        command.at(2).u16_le().is_none_or(|count| count == 0),
                        "negotiate_malformed_dialects",
                    ),
                    SESSION_SETUP => read_credentials(command.buffer(12).unwrap_or_default(), side),
                    TREE_CONNECT => read_tree(&text(command.buffer(4).unwrap_or_default(), true), side),
                    CREATE => {
                        request.name = text(command.buffer(44).unwrap_or_default(), true);
                        side.keep(PATH, &request.name);
                    }
                    CLOSE => {
                        request.handle = command.handle(8).unwrap_or_default();
                        self.transfers.close(request.handle, true, ledger);
                    }
                    _ => {}
                }
                // A write in the same chain comes before the server has given the file a handle.
                if code == CREATE {
                    self.transfers.open(CHAINED, request.name.clone(), None, ledger);
                }
            }
        }
        self.remember(command.number, request, ledger);
        Some(())
    }

    fn response_2(&mut self, command: Command, opened: &mut u128, ledger: &mut Ledger) -> Option<()> {
        if command.status == PENDING {
            return Some(());
        }
        let mut header = Reader::at(command.bytes, 36);
        let (tree, session) = (header.u32_le()?, header.u64_le()?);
        self.place = [session, tree.into()];
        self.dialect = if command.code == NEGOTIATE { command.at(4).u16_le() } else { self.dialect };
        let request = self.answer(command.number, command.status, ledger).unwrap_or_default();
        if command.code == SESSION_SETUP {
            check_challenge(command.bytes, ledger);
        }
        if !matches!(command.status, 0 | BUFFER_OVERFLOW) {
            return Some(());
        }
        match command.code {
            NEGOTIATE => {
                let mut sizes = command.at(32);
                for event in ["negotiate_max_read_size_too_large", "negotiate_max_write_size_too_large"] {
                    if sizes.u32_le()? as usize > MAX_TRANSFER {
                        ledger.raise(ToClient, event);
                    }
                }
            }
            CREATE => {
                *opened = command.handle(64)?;
                self.transfers.open(*opened, request.name, command.at(48).u64_le(), ledger);
            }
            READ => {
                let (start, len) = (command.at(2).u8()?.into(), command.at(4).u32_le()? as usize);
                let handle = if request.handle == CHAINED { *opened } else { request.handle };
                let span = Span { handle, offset: request.offset, start, len, version: 2 };
                self.transfers.begin(ToClient, span, command.bytes, ledger);
            }
            CLOSE if request.handle == CHAINED => self.transfers.close(*opened, true, ledger),
            IOCTL => self.transfers.begin(ToClient, command.exchange(32)?, command.bytes, ledger),
            _ => {}
        }
        Some(())
    }
}
