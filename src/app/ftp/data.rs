//! An FTP data connection, which is one file.

use super::PURPOSES;
use crate::app::file::Transfer;
use crate::app::record::name_of;
use crate::app::*;

pub static FTP_DATA: Protocol = Protocol::over_tcp(&["ftp-data"], |opening| {
    Guess::when(PURPOSES.get((opening.server_port, opening.addresses)).is_some())
})
.parsed(FIELDS, |_| Box::<Data>::default(), describe);

pub const COMMANDS: &[(&str, u64)] = &[("RETR", 1), ("STOR", 2), ("APPE", 3), ("STOU", 4)];

fields! {
    events [];
    files [true, true];
    COMMAND = named(&["ftpdata_command"], COMMANDS);
}

#[derive(Default)]
struct Data([Option<Transfer>; 2]);

impl Parser for Data {
    fn feed(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) -> usize {
        let transfer = self.0[direction.index()].get_or_insert_with(|| {
            let purpose = PURPOSES.claim((ledger.server_port, ledger.addresses)).unwrap_or_default();
            let transfer = Transfer::open(direction, &purpose.name, ledger);
            transfer.side(ledger).keep_number(COMMAND, purpose.command);
            transfer
        });
        transfer.write_at(transfer.position(), bytes, ledger);
        bytes.len()
    }

    fn gap(&mut self, direction: Direction, len: u64, _: &mut Ledger) {
        if let Some(transfer) = &mut self.0[direction.index()] {
            transfer.skip(len);
        }
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.0[direction.index()].take().into_iter().for_each(|transfer| transfer.close(true, ledger));
    }

    fn held(&self) -> usize {
        0
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    record.text("filename", transaction.message().bytes(file::NAME));
    record
        .set("command", transaction.message().number(COMMAND).and_then(|command| name_of(COMMANDS, command)));
}
