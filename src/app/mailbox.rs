//! IMAP and POP3, as far as it takes to find where TLS begins.

use super::head::{chomp, is, starts_with, word};
use super::*;

pub(super) static IMAP: Protocol = Protocol::over_tcp(&["imap"], |opening| {
    opening.starts(ToClient, &["* OK "]).or(opening.starts(ToServer, &["1 CAPABILITY"]))
})
.parsed(FIELDS, Framed::<Mailbox>::start, |_, _| {})
.steering();

pub(super) static POP3: Protocol =
    Protocol::over_tcp(&["pop3"], |opening| opening.starts(ToClient, &["+OK "]))
        .parsed(FIELDS, Framed::<Mailbox>::start, |_, _| {})
        .steering();

/// A longer line is read in pieces.
const MAX_LINE: usize = 4096;
/// TLS is asked for before logging in, so within this many commands or not at all.
const MAX_COMMANDS: u8 = 8;
const MAX_UNANSWERED: u16 = 256;

fields! {
    events ["too_many_transactions" "request_too_long" "response_too_long"];
    PDU = frame(&["pdu"]);
}

#[derive(Default)]
struct Mailbox {
    commands: u8,
    /// Lines that the client has sent since the server last spoke.
    unanswered: u16,
    /// The start of the reply that would accept the request for TLS.
    consent: Option<String>,
}

impl Messages for Mailbox {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        Extent::line(bytes, MAX_LINE)
    }

    fn message(&mut self, direction: Direction, line: &[u8], ledger: &mut Ledger) {
        ledger.frame(direction, PDU, line);
        if !line.ends_with(b"\n") {
            ledger.raise(direction, ["request_too_long", "response_too_long"][direction.index()]);
        }
        self.unanswered = if direction == ToServer { self.unanswered.saturating_add(1) } else { 0 };
        if self.unanswered == MAX_UNANSWERED + 1 {
            ledger.raise(direction, "too_many_transactions");
        }
        if direction == ToClient {
            if self.consent.as_ref().is_some_and(|consent| starts_with(line, consent)) {
                ledger.handover = Some(Handover::Tls);
            }
            return;
        }
        self.consent = match word(chomp(line)) {
            (tag, command) if is(command, "STARTTLS") => Some(format!("{} OK", String::from_utf8_lossy(tag))),
            (command, _) => is(command, "STLS").then(|| "+OK".into()),
        };
        self.commands = self.commands.saturating_add(1);
        if self.commands > MAX_COMMANDS && ledger.wanted == [0; 2] {
            ledger.phase = Phase::Finished;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::tcp;
    use crate::app::tls::tests::client_hello_record;

    #[test]
    fn hands_over_to_tls_only_if_the_server_agrees() {
        for (greeting, request, reply, protocol) in [
            ("* OK ready\r\n", "a1 STARTTLS\r\n", "a1 OK go on\r\n", "tls"),
            ("* OK ready\r\n", "a1 STARTTLS\r\n", "a1 BAD\r\n", "imap"),
            ("+OK ready\r\n", "STLS\r\n", "+OK\r\n", "tls"),
            ("+OK ready\r\n", "STLS\r\n", "-ERR\r\n", "pop3"),
        ] {
            let hello = client_hello_record();
            let turns = [greeting.as_bytes(), request.as_bytes(), reply.as_bytes(), &hello];
            let turns: Vec<_> = [ToClient, ToServer].into_iter().cycle().zip(turns).collect();
            assert_eq!(tcp(143, &turns).protocol, Some(protocol));
        }
    }

    #[test]
    fn reports_a_flood_of_commands() {
        let events =
            |count| tcp(110, &[(ToClient, b"+OK a\r\n"), (ToServer, &b"NOOP\n".repeat(count))]).events();
        assert_eq!([events(256), events(257)], [&[][..], &["too_many_transactions"]]);
    }
}
