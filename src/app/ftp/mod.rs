//! FTP's control connection. A command and its replies are a transaction.

mod data;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::IpAddr;

pub(super) use data::FTP_DATA;

use super::argument::BOOLEANS;
use super::head::{chomp, is, leading_number, starts_with, word};
use super::ledger::MAX_OPEN;
use super::record::name_of;
use super::*;
use crate::flow::expected::{Announcement, Expected};
use crate::model::Address;

pub(super) static FTP: Protocol = Protocol::over_tcp(&["ftp"], probe)
    .parsed(FIELDS, Framed::<Ftp>::start, describe)
    .steering()
    .with(&[Predicate { names: &["ftpbounce"], field: BOUNCE, compile: |_| Ok(Box::new(|_, _| true)) }]);

/// A longer line is cut.
const MAX_LINE: usize = 4096;
/// The most lines of one reply that rules see.
const MAX_REPLY_LINES: usize = 1024;
/// A data connection is never expected on a service's port, which would hide that service from its rules.
pub const MIN_DATA_PORT: u16 = 1024;
const MODES: &[(&str, u64)] = &[("active", 0), ("passive", 1)];

fields! {
    events ["request_command_too_long" "response_command_too_long" "too_many_transactions"];
    COMMAND = buffer(&["ftp.command"]).request().logged();
    ARGUMENT = buffer(&["ftp.command_data"]).request().logged();
    BOUNCE = hidden(&["bounce"]).request();
    CODE = multi(&["ftp.completion_code"]).response().logged();
    REPLY = multi(&["ftp.reply"]).response().logged();
    REPLIED = named(&["ftp.reply_received"], BOOLEANS).response();
    PORT = number(&["ftp.dynamic_port"]).logged();
    MODE = named(&["ftp.mode"], MODES).logged();
}

/// What a data connection is for.
#[derive(Default)]
struct Purpose {
    command: u64,
    name: Vec<u8>,
}

static PURPOSES: Expected<Purpose> = Expected::none();

fn probe(opening: &Opening) -> Guess {
    let on_own_port = opening.server_port == 21 && opening.is_from_client();
    let commands = ["USER ", "PASS ", "PORT ", "FEAT", "AUTH TLS", "AUTH SSL", "SYST", "OPTS ", "QUIT"];
    // On its own port any greeting will do, since the client's first command may be any.
    let greetings = if opening.server_port == 21 { &["220 ", "220-"][..] } else { &["220 ("] };
    match opening.server_port {
        110 => Guess::No,
        _ => opening
            .starts(ToServer, &commands[..if on_own_port { 9 } else { 6 }])
            .or(opening.starts(ToClient, greetings)),
    }
}

/// The address and the port in `h,h,h,h,p,p` or `|family|address|port|`, whatever is around them.
pub fn endpoint(text: &[u8]) -> Option<(Option<Address>, u16)> {
    let text = str::from_utf8(text).ok()?;
    if let [_, _, address, port, _] = text.split('|').collect::<Vec<_>>()[..] {
        return Some((address.parse::<IpAddr>().ok().map(Address::from), port.parse().ok()?));
    }
    let list = text
        .split(|letter: char| !letter.is_ascii_digit() && letter != ',')
        .find(|part| part.contains(','))?;
    let numbers = list.split(',').map(|number| number.parse().ok()).collect::<Option<Vec<u8>>>()?;
    let [a, b, c, d, high, low] = numbers[..] else { return None };
    Some((Some(Address::from_slice(&[a, b, c, d])), u16::from_be_bytes([high, low])))
}

#[derive(Default)]
struct Ftp {
    /// The commands whose replies are not over, oldest first.
    waiting: VecDeque<u64>,
    reply_lines: usize,
    /// By direction: the next bytes are the rest of a line that was cut.
    overflowing: [bool; 2],
    announcement: Option<Announcement<Purpose>>,
}

impl Messages for Ftp {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        Extent::line(bytes, MAX_LINE)
    }

    fn message(&mut self, direction: Direction, line: &[u8], ledger: &mut Ledger) {
        let is_cut = !line.ends_with(b"\n");
        if std::mem::replace(&mut self.overflowing[direction.index()], is_cut) || chomp(line).is_empty() {
            return;
        }
        let id = match direction {
            ToServer => self.command(chomp(line), ledger),
            ToClient => self.reply(chomp(line), ledger),
        };
        if is_cut {
            ledger
                .side(id, direction)
                .exceed(["request_command_too_long", "response_command_too_long"][direction.index()]);
        }
    }

    fn close(&mut self, direction: Direction, ledger: &mut Ledger) {
        for id in self.waiting.drain(..if direction == ToClient { self.waiting.len() } else { 0 }) {
            let side = ledger.side(id, ToClient);
            if side.bytes(REPLY).is_none() {
                side.put_number(REPLIED, false);
            }
            side.reach(COMPLETE);
        }
    }
}

impl Ftp {
    /// `listener` is the direction whose sender waits for the data connection.
    fn announce(&mut self, listener: Direction, port: u16, id: u64, ledger: &mut Ledger) {
        let addresses = [listener.reverse(), listener].map(|end| ledger.addresses[end.index()]);
        self.announcement =
            (port >= MIN_DATA_PORT).then(|| PURPOSES.announce((port, addresses), Purpose::default()));
        let side = ledger.side(id, listener);
        side.keep_number(PORT, port);
        side.keep_number(MODE, listener == ToClient);
    }

    fn command(&mut self, line: &[u8], ledger: &mut Ledger) -> u64 {
        // Telnet's interrupt may come before an ABOR.
        let (verb, argument) = word(&line[line.iter().take_while(|&&byte| byte >= 0xf0).count()..]);
        let (client, id) = (ledger.addresses[0], ledger.open().id);
        let side = ledger.side(id, ToServer);
        if self.waiting.len() == MAX_OPEN {
            self.waiting.pop_front();
            side.raise("too_many_transactions");
        }
        self.waiting.push_back(id);
        side.keep_built(COMMAND, |out| out.extend(verb.iter().map(u8::to_ascii_uppercase)));
        if !argument.is_empty() {
            side.keep(ARGUMENT, argument);
        }
        side.reach(COMPLETE);
        if let Some((address, port)) =
            (is(verb, "PORT") || is(verb, "EPRT")).then_some(argument).and_then(endpoint)
        {
            if address != Some(client) {
                side.put_number(BOUNCE, true);
            }
            self.announce(ToServer, port, id, ledger);
        } else if let Some(&(_, command)) = data::COMMANDS.iter().find(|(name, _)| is(verb, name)) {
            let purpose = Purpose { command, name: argument.into() };
            self.announcement =
                self.announcement.as_ref().map(|earlier| PURPOSES.announce(earlier.key, purpose));
        } else if ["LIST", "NLST", "MLSD"].iter().any(|listing| is(verb, listing)) {
            self.announcement = None;
        }
        id
    }

    fn reply(&mut self, line: &[u8], ledger: &mut Ledger) -> u64 {
        let code = leading_number(line, 10).filter(|code| (100..600).contains(code));
        // A greeting answers no command, even one that has come first.
        if self.waiting.is_empty() || code == Some(220) && self.reply_lines == 0 {
            self.waiting.push_front(ledger.open_one_way(ToClient).id);
        }
        let id = self.waiting[0];
        let asked_for_tls =
            ledger.side(id, ToServer).bytes(COMMAND).is_some_and(|verb| starts_with(verb, "AUTH"));
        let side = ledger.side(id, ToClient);
        if self.reply_lines == 0 {
            side.put_number(REPLIED, true);
        }
        self.reply_lines += 1;
        let text = if code.is_some() { line.get(4..).unwrap_or_default() } else { line };
        if side.admits(self.reply_lines, MAX_REPLY_LINES, &[REPLY, CODE]) {
            side.keep(REPLY, text);
            code.into_iter().for_each(|_| side.keep(CODE, &line[..3]));
        }
        let Some(code @ 200..) = code.filter(|_| line.get(3) != Some(&b'-')) else { return id };
        side.reach(COMPLETE);
        (_, self.reply_lines) = (self.waiting.pop_front(), 0);
        match code {
            227 | 229 => {
                endpoint(text).into_iter().for_each(|(_, port)| self.announce(ToClient, port, id, ledger))
            }
            234 if asked_for_tls => ledger.handover = Some(Handover::Tls),
            _ => {}
        }
        id
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let (request, response) = (transaction.side(ToServer), transaction.side(ToClient));
    record.texts(request, &[("command", COMMAND), ("command_data", ARGUMENT)]);
    record.list("completion_code", response, CODE);
    record.list("reply", response, REPLY);
    record.set("reply_received", if response.bytes(CODE).is_some() { "yes" } else { "no" });
    record.set("dynamic_port", request.number(PORT).or(response.number(PORT)));
    record.set("mode", request.number(MODE).or(response.number(MODE)).and_then(|mode| name_of(MODES, mode)));
}
