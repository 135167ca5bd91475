//! The compound calls of version 4, up to the first operation that has no bearing on files.

use super::*;

const ACCESS: u32 = 3;
const CLOSE: u32 = 4;
const COMMIT: u32 = 5;
const GETATTR: u32 = 9;
const GETFH: u32 = 10;
const LOOKUP: u32 = 15;
const OPEN: u32 = 18;
const PUTFH: u32 = 22;
const PUTROOTFH: u32 = 24;
const READ: u32 = 25;
const RESTOREFH: u32 = 31;
const SAVEFH: u32 = 32;
const WRITE: u32 = 38;
const SEQUENCE: u32 = 53;

const STATE_ID: usize = 16;

fn bitmap(body: &mut Reader) -> Option<()> {
    body.u32().and_then(|words| body.take(4 * words as usize)).map(drop)
}

fn attributes(body: &mut Reader) -> Option<()> {
    bitmap(body).and(opaque(body)).map(drop)
}

/// The name that an OPEN claims, if it has one.
fn opened_name(body: &mut Reader) -> Option<Vec<u8>> {
    opaque(body.skip(20))?;
    match if body.u32()? == 1 { body.u32() } else { None } {
        Some(0 | 1) => attributes(body)?,
        Some(2) => drop(body.take(8)),
        Some(_) => attributes(body.skip(8))?,
        None => {}
    }
    if body.u32()? == 0 { name(body) } else { Some(Vec::new()) }
}

fn open_result(body: &mut Reader) -> Option<()> {
    bitmap(body.skip(STATE_ID + 24))?;
    match body.u32()? {
        delegation @ (1 | 2) => opaque(body.skip(STATE_ID + 4 + 12 * delegation as usize)).map(drop),
        3 => body.u32().and_then(|why| body.take(if matches!(why, 1 | 2) { 4 } else { 0 })).map(drop),
        _ => Some(()),
    }
}

impl Nfs {
    pub(super) fn compound_call(
        &mut self,
        call: &mut Call,
        mut body: Reader,
        ledger: &mut Ledger,
    ) -> Option<()> {
        opaque(&mut body)?;
        for _ in 0..body.skip(4).u32()? {
            match body.u32()? {
                SEQUENCE => drop(body.take(32)?),
                ACCESS => drop(body.take(4)?),
                GETATTR => bitmap(&mut body)?,
                GETFH | PUTROOTFH | SAVEFH | RESTOREFH => {}
                PUTFH => call.handle = name(&mut body)?,
                LOOKUP => call.name = name(&mut body)?,
                OPEN => call.name = opened_name(&mut body)?,
                READ => (call.offset, _) = (body.skip(STATE_ID).number(8)?, body.u32()?),
                WRITE => {
                    call.offset = body.skip(STATE_ID).number(8)?;
                    self.write(call, body.u32()?, opaque(&mut body)?, ledger);
                }
                operation @ (CLOSE | COMMIT) => {
                    body.take(if operation == CLOSE { 4 + STATE_ID } else { 12 })?;
                    self.finish(ToServer, &call.handle, ledger);
                }
                _ => break,
            }
        }
        Some(())
    }

    pub(super) fn compound_reply(
        &mut self,
        call: &mut Call,
        mut body: Reader,
        ledger: &mut Ledger,
    ) -> Option<()> {
        opaque(&mut body)?;
        for _ in 0..body.u32()? {
            match (body.u32()?, body.u32()?) {
                (SEQUENCE, 0) => drop(body.take(36)?),
                (ACCESS, 0) => drop(body.take(8)?),
                (GETATTR, 0) => attributes(&mut body)?,
                (PUTFH | PUTROOTFH | SAVEFH | RESTOREFH | LOOKUP, 0) => {}
                (OPEN, 0) => open_result(&mut body)?,
                (GETFH, 0) if !call.name.is_empty() => {
                    call.handle = name(&mut body)?;
                    self.learn(call.handle.clone(), call.name.clone(), ledger);
                }
                (READ, 0) => {
                    let is_last = body.u32()? != 0;
                    self.transfer(ToClient, call, opaque(&mut body)?, is_last, ledger);
                }
                _ => break,
            }
        }
        Some(())
    }
}
