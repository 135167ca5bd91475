//! The commands of SMB 1.

use super::transfers::Span;
use super::*;

pub const HEADER: usize = 32;
const CLOSE: u8 = 0x04;
const WRITE: u8 = 0x0b;
const LOCKING_ANDX: u8 = 0x24;
const TRANS: u8 = 0x25;
const WRITE_AND_CLOSE: u8 = 0x2c;
const OPEN_ANDX: u8 = 0x2d;
const READ_ANDX: u8 = 0x2e;
const WRITE_ANDX: u8 = 0x2f;
const TRANS2: u8 = 0x32;
const NEGOTIATE: u8 = 0x72;
const SESSION_SETUP_ANDX: u8 = 0x73;
const TREE_CONNECT_ANDX: u8 = 0x75;
const NT_CREATE_ANDX: u8 = 0xa2;

const TRANSACT_PIPE: u16 = 0x26;
const BUFFER_OVERFLOW: u32 = 0x8000_0005;

#[rustfmt::skip]
pub const COMMANDS: &[(&str, u64)] = &[
    ("CREATE_DIRECTORY", 0), ("DELETE_DIRECTORY", 1), ("OPEN", 2), ("CREATE", 3), ("CLOSE", 4), ("FLUSH", 5),
    ("DELETE", 6), ("RENAME", 7), ("LOCKING_ANDX", 0x24), ("ECHO", 0x2b), ("OPEN_ANDX", 0x2d), ("FIND_CLOSE2", 0x34),
    ("TREE_DISCONNECT", 0x71), ("NEGOTIATE_PROTOCOL", 0x72), ("SESSION_SETUP_ANDX", 0x73), ("LOGOFF_ANDX", 0x74),
    ("TREE_CONNECT_ANDX", 0x75), ("NT_TRANS", 0xa0), ("NT_CREATE_ANDX", 0xa2), ("NT_CANCEL", 0xa4),
];

/// Whether the message is a lone read or write.
pub fn carries_data(message: &[u8]) -> bool {
    let is_lone = message.get(HEADER + 1) == Some(&0xff);
    matches!(
        (message.get(4), is_lone),
        (Some(&(WRITE | WRITE_AND_CLOSE)), _) | (Some(&(READ_ANDX | WRITE_ANDX)), true)
    )
}

/// One command of a chain.
#[derive(Clone, Copy)]
struct Command<'a> {
    message: &'a [u8],
    code: u8,
    words: &'a [u8],
    /// Where the bytes that follow the words start in the message.
    data: usize,
    is_wide: bool,
}

impl Command<'_> {
    fn word(self, offset: usize) -> Option<u16> {
        Reader::at(self.words, offset).u16_le()
    }

    /// A number whose halves are apart. The high one may be missing.
    fn joined(self, low: usize, high: usize, bits: u32) -> Option<u64> {
        let half =
            |at| if bits == 16 { self.word(at).map(u32::from) } else { Reader::at(self.words, at).u32_le() };
        Some(u64::from(half(low)?) | u64::from(half(high).unwrap_or(0)) << bits)
    }

    fn name(self, skip: usize) -> Vec<u8> {
        let start = (self.data + skip).next_multiple_of(if self.is_wide { 2 } else { 1 });
        text(Reader::at(self.message, start).0, self.is_wide)
    }

    /// Takes the offset of the word that says where the data starts.
    fn span(self, handle: u128, offset: u64, start: usize, len: u64) -> Option<Span> {
        Some(Span { handle, offset, start: self.word(start)?.into(), len: len as usize, version: 1 })
    }
}

impl Smb {
    pub(super) fn version_1(
        &mut self,
        direction: Direction,
        message: &[u8],
        ledger: &mut Ledger,
    ) -> Option<()> {
        let mut header = Reader::at(message, 4);
        let (mut code, status, flags) = (header.u8()?, header.u32_le()?, header.u8()?);
        let is_wide = header.u16_le()? & 0x8000 != 0;
        // The process and the multiplex number.
        let mut number = u64::from(header.skip(14).u16_le()?) << 16 | u64::from(header.skip(2).u16_le()?);
        // Version 2 may answer a negotiation, as message zero.
        number *= u64::from(code != NEGOTIATE);
        let (mut at, mut opened) = (HEADER, None);
        while check_direction(direction, flags & 0x80 != 0, ledger) {
            let count = usize::from(*message.get(at)?);
            let words = message.get(at + 1..at + 1 + 2 * count)?;
            let command = Command { message, code, words, data: at + 3 + 2 * count, is_wide };
            match direction {
                ToServer => self.request_1(command, number, &mut opened, ledger)?,
                ToClient => self.response_1(command, number, status, &mut opened, ledger)?,
            }
            let chains = matches!(code, LOCKING_ANDX | OPEN_ANDX..=WRITE_ANDX | SESSION_SETUP_ANDX..=TREE_CONNECT_ANDX | NT_CREATE_ANDX);
            match (words.first(), command.word(2).map(usize::from)) {
                (Some(&next @ ..=0xfe), Some(offset)) if chains && offset > at => (code, at) = (next, offset),
                _ => break,
            }
            number += 1 << 32;
        }
        Some(())
    }

    /// `opened` is the handle of a file that the same chain has opened.
    fn request_1(
        &mut self,
        command: Command,
        number: u64,
        opened: &mut Option<u128>,
        ledger: &mut Ledger,
    ) -> Option<()> {
        let mut request = Request::default();
        let handle = |offset| opened.or(command.word(offset).map(u128::from));
        let span = match command.code {
            READ_ANDX => {
                (request.handle, request.offset) = (handle(4)?, command.joined(6, 20, 32)?);
                None
            }
            WRITE_ANDX => {
                Some(command.span(handle(4)?, command.joined(6, 24, 32)?, 22, command.joined(20, 18, 16)?)?)
            }
            WRITE | WRITE_AND_CLOSE => {
                let start = command.data + if command.code == WRITE { 3 } else { 1 };
                let (offset, len) = (command.joined(4, 6, 16)?, command.word(2)?.into());
                Some(Span { handle: handle(0)?, offset, start, len, version: 1 })
            }
            TRANS if command.word(28) == Some(TRANSACT_PIPE) => {
                request.handle = handle(30)?;
                Some(command.span(request.handle, 0, 24, command.word(22)?.into())?)
            }
            TRANS | TRANS2 => return Some(()),
            code => {
                let side = Self::ask(&mut request, 1, code.into(), ledger);
                match code {
                    NEGOTIATE => side.raise_if(
                        command.message.get(command.data) != Some(&2),
                        "negotiate_malformed_dialects",
                    ),
                    SESSION_SETUP_ANDX => read_credentials(Reader::at(command.message, command.data).0, side),
                    TREE_CONNECT_ANDX => read_tree(&command.name(command.word(6).unwrap_or(0).into()), side),
                    NT_CREATE_ANDX | OPEN_ANDX => {
                        request.name = command.name(0);
                        side.keep(PATH, &request.name);
                        self.transfers.open(*opened.insert(u128::MAX), request.name.clone(), None, ledger);
                    }
                    CLOSE => self.transfers.close(handle(0).unwrap_or_default(), true, ledger),
                    _ => {}
                }
                None
            }
        };
        span.into_iter().for_each(|span| self.transfers.begin(ToServer, span, command.message, ledger));
        self.remember(number, request, ledger);
        Some(())
    }

    fn response_1(
        &mut self,
        command: Command,
        number: u64,
        status: u32,
        opened: &mut Option<u128>,
        ledger: &mut Ledger,
    ) -> Option<()> {
        self.place = [28, 24].map(|at| Reader::at(command.message, at).u16_le().unwrap_or(0).into());
        let request = self.answer(number, status, ledger);
        if command.code == SESSION_SETUP_ANDX {
            check_challenge(Reader::at(command.message, command.data).0, ledger);
        }
        let Some(request) =
            request.filter(|_| matches!(status, 0 | BUFFER_OVERFLOW) && !command.words.is_empty())
        else {
            return Some(());
        };
        let span = match command.code {
            NT_CREATE_ANDX | OPEN_ANDX => {
                let (handle, size) = match command.code {
                    OPEN_ANDX => (command.word(4)?, command.joined(12, 14, 16)),
                    _ => (command.word(5)?, command.joined(55, 59, 32)),
                };
                self.transfers.open(*opened.insert(handle.into()), request.name, size, ledger);
                return Some(());
            }
            READ_ANDX => command.span(
                opened.unwrap_or(request.handle),
                request.offset,
                12,
                command.joined(10, 14, 16)?,
            )?,
            TRANS => command.span(request.handle, 0, 14, command.word(12)?.into())?,
            _ => return Some(()),
        };
        self.transfers.begin(ToClient, span, command.message, ledger);
        Some(())
    }
}
