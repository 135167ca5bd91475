//! The compound calls of version 4, up to the first operation that has no bearing on files.

use super::*;

const ACCESS: u32 = 3;
const CLOSE: u32 = 4;
const COMMIT: u32 = 5;
const GETATTR: u32 = 9;
const GETFH: u32 = 10;
const LOOKUP: u32 = 15;
const LOOKUPP: u32 = 16;
const OPEN: u32 = 18;
const PUTFH: u32 = 22;
const PUTPUBFH: u32 = 23;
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

/// The bytes of an operation's arguments and of its result, for those where both are fixed.
fn fixed_sizes(operation: u32) -> Option<[usize; 2]> {
    Some(match operation {
        SEQUENCE => [32, 36],
        ACCESS => [4, 8],
        CLOSE => [4 + STATE_ID, STATE_ID],
        COMMIT => [12, 8],
        LOOKUPP | PUTPUBFH | PUTROOTFH | SAVEFH | RESTOREFH => [0, 0],
        _ => return None,
    })
}

impl Nfs {
    pub(super) fn compound(
        &mut self,
        direction: Direction,
        call: &mut Call,
        mut body: Reader,
        ledger: &mut Ledger,
    ) -> Option<()> {
        opaque(&mut body)?;
        // A call has its minor version here.
        body.skip(if direction == ToServer { 4 } else { 0 });
        for _ in 0..body.u32()? {
            let operation = body.u32()?;
            if direction == ToClient && body.u32()? != 0 {
                break;
            }
            match (direction, operation) {
                (ToServer, GETATTR) => bitmap(&mut body)?,
                (ToClient, GETATTR) => attributes(&mut body)?,
                (ToServer, PUTFH) => call.handle = name(&mut body)?,
                (ToServer, LOOKUP) => call.name = name(&mut body)?,
                (ToServer, GETFH) | (ToClient, PUTFH | LOOKUP) => {}
                (ToClient, GETFH) => {
                    call.handle = name(&mut body)?;
                    if !call.name.is_empty() {
                        self.learn(call.handle.clone(), call.name.clone(), ledger);
                    }
                }
                (ToServer, OPEN) => call.name = opened_name(&mut body)?,
                (ToClient, OPEN) => open_result(&mut body)?,
                (ToServer, READ) => (call.offset, _) = (body.skip(STATE_ID).number(8)?, body.u32()?),
                (ToClient, READ) => {
                    let is_last = body.u32()? != 0;
                    self.transfer(ToClient, call, opaque(&mut body)?, is_last, ledger);
                }
                (ToServer, WRITE) => {
                    call.offset = body.skip(STATE_ID).number(8)?;
                    self.write(call, body.u32()?, opaque(&mut body)?, ledger);
                }
                (ToClient, WRITE) => drop(body.take(16)?),
                _ => {
                    let Some(sizes) = fixed_sizes(operation) else { break };
                    body.take(sizes[direction.index()])?;
                    if direction == ToServer && matches!(operation, CLOSE | COMMIT) {
                        self.finish(ToServer, &call.handle, ledger);
                    }
                }
            }
        }
        Some(())
    }
}
