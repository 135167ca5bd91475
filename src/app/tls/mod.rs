//! TLS and SSL, up to the point where they are encrypted. A connection is one transaction.

mod certificate;
pub(super) mod hello;
mod keywords;
#[cfg(test)]
pub(super) mod tests;

use hello::Hello;

use super::framing::Cutter;
use super::*;

pub(super) static TLS: Protocol = Protocol::over_tcp(&["tls", "ssl"], probe)
    .parsed(FIELDS, Framed::<Tls>::start, describe)
    .steering()
    .with(keywords::PREDICATES);

const GREETED: Progress = 1;
const CERTIFIED: Progress = 2;

const HEADER: usize = 5;
const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const HEARTBEAT: u8 = 24;

const CLIENT_HELLO: u8 = 1;
const SERVER_HELLO: u8 = 2;
const CERTIFICATE: u8 = 11;
const SERVER_KEY_EXCHANGE: u8 = 12;
const CLIENT_KEY_EXCHANGE: u8 = 16;
/// The most handshake messages of one direction that are read.
const MAX_MESSAGES: u8 = 64;

fields! {
    events [
        "invalid_sslv2_header" "invalid_tls_header" "invalid_record_version" "invalid_record_type"
        "invalid_record_length" "invalid_handshake_message" "invalid_certificate" "certificate_invalid_length"
        "error_message_encountered" "invalid_ssl_record" "heartbeat_message" "overflow_heartbeat_message"
        "invalid_heartbeat_message" "dataleak_heartbeat_mismatch" "multiple_sni_extensions" "invalid_sni_type"
        "invalid_sni_length" "handshake_invalid_length" "too_many_records_in_packet" "certificate_invalid_version"
        "certificate_invalid_serial" "certificate_invalid_algorithmidentifier" "certificate_invalid_x509name"
        "certificate_invalid_date" "certificate_invalid_extensions" "certificate_invalid_der"
        "certificate_invalid_subject" "certificate_invalid_issuer" "certificate_invalid_validity"
    ];
    SNI = buffer(&["tls.sni", "tls_sni"]).request().at(GREETED);
    RANDOM = buffer(&["tls.random"]).at(GREETED);
    RANDOM_TIME = buffer(&["tls.random_time"]).at(GREETED);
    RANDOM_BYTES = buffer(&["tls.random_bytes"]).at(GREETED);
    ALPN = multi(&["tls.alpn"]).at(GREETED);
    JA3 = buffer(&["ja3.hash", "ja3_hash"]).request().at(GREETED);
    JA3_STRING = buffer(&["ja3.string", "ja3_string"]).request().at(GREETED);
    JA3S = buffer(&["ja3s.hash"]).response().at(GREETED);
    JA3S_STRING = buffer(&["ja3s.string"]).response().at(GREETED);
    JA4 = buffer(&["ja4.hash", "ja4_hash"]).request().at(GREETED);
    VERSION = hidden(&["version"]).at(GREETED);
    SESSION = hidden(&["session"]).at(GREETED);
    STATE = hidden(&["state"]);
    LEAF = hidden(&["certificate"]).at(CERTIFIED);
    CHAIN = multi(&["tls.certs"]).at(CERTIFIED);
    CHAIN_LENGTH = number(&["tls.cert_chain_len"]).at(CERTIFIED);
    SUBJECT = buffer(&["tls.cert_subject", "tls_cert_subject"]).at(CERTIFIED);
    ISSUER = buffer(&["tls.cert_issuer", "tls_cert_issuer"]).at(CERTIFIED);
    SERIAL = buffer(&["tls.cert_serial", "tls_cert_serial"]).at(CERTIFIED);
    FINGERPRINT = buffer(&["tls.cert_fingerprint", "tls_cert_fingerprint"]).at(CERTIFIED);
    ALTERNATIVE_NAME = multi(&["tls.subjectaltname"]).response().at(CERTIFIED);
    NOT_BEFORE = hidden(&["not before"]).response().at(CERTIFIED);
    NOT_AFTER = hidden(&["not after"]).response().at(CERTIFIED);
    VALIDITY = hidden(&["validity"]).response().at(CERTIFIED);
    PDU = frame(&["pdu"]);
    PDU_HEADER = frame(&["hdr"]);
    PDU_DATA = frame(&["data"]);
    ALERT_FRAME = frame(&["alert"]);
    HEARTBEAT_FRAME = frame(&["heartbeat"]);
    SSL2_HEADER = frame(&["ssl2.hdr"]);
    SSL2_PDU = frame(&["ssl2.pdu"]);
}

const FRAMES: [FieldId; 7] = [PDU, PDU_HEADER, PDU_DATA, ALERT_FRAME, HEARTBEAT_FRAME, SSL2_HEADER, SSL2_PDU];

fn probe(opening: &Opening) -> Guess {
    match *opening.bytes {
        [HANDSHAKE, 3, 0..=4, _, _, SERVER_HELLO, ..]
            if opening.is_from_client() && opening.client_port == 443 =>
        {
            Guess::Reversed
        }
        [HANDSHAKE, 3, 0..=4, ..] => Guess::Yes,
        [ALERT | APPLICATION_DATA, 3, 0..=4, ..] => Guess::when(!opening.is_from_client()),
        [0x80..=0xff, _, CLIENT_HELLO, 0, 2, ..] | [0x80..=0xff, _, CLIENT_HELLO, 3, 0..=3, ..] => {
            opening.sent(ToServer)
        }
        [ALERT..=APPLICATION_DATA] | [ALERT..=APPLICATION_DATA, 3] => Guess::NeedMore,
        [0x80] | [0x80, _] | [0x80, _, CLIENT_HELLO] | [0x80, _, CLIENT_HELLO, 0 | 3] => Guess::NeedMore,
        _ => Guess::No,
    }
}

/// The messages inside handshake records.
#[derive(Default)]
struct Handshake {
    transaction: Option<u64>,
    messages: [u8; 2],
    /// The client may send data before the server has answered.
    early_data: bool,
    /// The server has asked for a second hello, which may name another host.
    is_retried: bool,
}

impl Handshake {
    fn side<'a>(&mut self, direction: Direction, ledger: &'a mut Ledger) -> &'a mut Side {
        let id = *self.transaction.get_or_insert_with(|| ledger.open().id);
        ledger.side(id, direction)
    }
}

impl Messages for Handshake {
    fn extent(&self, _: Direction, bytes: &[u8], _: &Ledger) -> Extent {
        match (bytes[0], Extent::counted(bytes, 4, 3)) {
            (CLIENT_HELLO | SERVER_HELLO | CERTIFICATE, extent) => extent,
            (0..=25 | 67 | 254, Extent::Whole(len)) => Extent::Streamed { head: 4, rest: len as u64 - 4 },
            (0..=25 | 67 | 254, extent) => extent,
            _ => Extent::Invalid,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = self.side(direction, ledger);
        let count = &mut self.messages[direction.index()];
        *count = count.saturating_add(1);
        if *count > MAX_MESSAGES {
            side.blind();
            return side.exceed("too_many_records_in_packet");
        }
        let (kind, body) = (bytes[0], &bytes[4..]);
        side.put_number(STATE, kind);
        match kind {
            CLIENT_HELLO | SERVER_HELLO if side.progress() < GREETED => {
                let Some(hello) = Hello::parse(body, kind == CLIENT_HELLO) else {
                    return side.raise("handshake_invalid_length");
                };
                self.is_retried = hello.is_retry_request();
                if !self.is_retried {
                    self.early_data = kind == CLIENT_HELLO && hello.extension(hello::EARLY_DATA).is_some();
                }
                read_hello(direction, &hello, side);
            }
            CLIENT_HELLO if self.is_retried => {
                self.early_data = false;
                let name = Hello::parse(body, true).and_then(|hello| hello.server_name());
                if let Some((_, name)) = name.filter(|(_, name)| side.bytes(SNI) != Some(name)) {
                    side.keep(SNI, name);
                }
            }
            CERTIFICATE if side.progress() < CERTIFIED => {
                certificate::read_chain(body, side);
                side.reach(CERTIFIED);
            }
            _ => {}
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        self.side(direction, ledger).raise("invalid_handshake_message");
    }
}

fn read_hello(direction: Direction, hello: &Hello, side: &mut Side) {
    side.keep_number(VERSION, hello.version());
    side.keep(SESSION, hello.session);
    side.put(RANDOM, hello.random);
    side.put(RANDOM_TIME, &hello.random[..4]);
    side.put(RANDOM_BYTES, &hello.random[4..]);
    if side.wants(ALPN) {
        hello.protocols().for_each(|name| side.put(ALPN, name));
    }
    hello.put_ja3([[JA3, JA3_STRING], [JA3S, JA3S_STRING]][direction.index()], side);
    side.build(JA4, |out| hello.write_ja4('t', out));
    if let Some((kind, name)) = hello.server_name().filter(|_| direction == ToServer) {
        side.keep(SNI, name);
        side.raise_if(kind != 0, "invalid_sni_type");
        side.raise_if(!(1..256).contains(&name.len()), "invalid_sni_length");
        let repeated = || hello.extensions().filter(|(kind, _)| *kind == hello::SERVER_NAME).count() > 1;
        side.raise_if(side.wants(EVENT) && repeated(), "multiple_sni_extensions");
    }
    side.reach(GREETED);
}

#[derive(Default)]
struct Half {
    cutter: Cutter,
    /// The record being read holds handshake messages in the clear.
    in_handshake: bool,
    ciphered: bool,
}

#[derive(Default)]
struct Tls {
    halves: [Half; 2],
    handshake: Handshake,
    /// The length of a heartbeat request that has no answer yet.
    heartbeat: Option<(Direction, usize)>,
}

impl Messages for Tls {
    fn extent(&self, direction: Direction, bytes: &[u8], ledger: &Ledger) -> Extent {
        match (bytes, Extent::counted(bytes, HEADER, 2)) {
            (&[high @ 0x80..=0xff, low, ..], _) => {
                Extent::Whole(2 + (usize::from(high & 0x7f) << 8 | usize::from(low)))
            }
            ([0x80..=0xff] | [CHANGE_CIPHER_SPEC..=HEARTBEAT], _) => Extent::NeedMore,
            ([HANDSHAKE | APPLICATION_DATA, 3 | 0x7f, ..], Extent::Whole(len))
                if !ledger.wants(direction, &FRAMES) =>
            {
                Extent::Streamed { head: HEADER, rest: (len - HEADER) as u64 }
            }
            ([CHANGE_CIPHER_SPEC..=HEARTBEAT, 3 | 0x7f, ..], extent) => extent,
            // Servers ignore the version on the records of the first hello (RFC 8446).
            ([HANDSHAKE, ..], extent) if direction == ToServer && self.handshake.messages[0] == 0 => extent,
            _ => Extent::Invalid,
        }
    }

    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        if bytes[0] >= 0x80 {
            return self.ssl2_record(direction, bytes, ledger);
        }
        let (header, data) = bytes.split_at(HEADER);
        let half = &mut self.halves[direction.index()];
        // Only TLS 1.3 retries, and its change of ciphers is for show.
        half.in_handshake = header[0] == HANDSHAKE && (!half.ciphered || self.handshake.is_retried);
        let side = self.handshake.side(direction, ledger);
        side.raise_if(!matches!(header[1..3], [3, 0..=4] | [0x7f, _]), "invalid_record_version");
        side.raise_if(u16::from_be_bytes([header[3], header[4]]) > (1 << 14) + 2048, "invalid_record_length");
        match header[0] {
            CHANGE_CIPHER_SPEC => half.ciphered = true,
            ALERT => ledger.frame(direction, ALERT_FRAME, data),
            HEARTBEAT => {
                self.check_heartbeat(direction, data, ledger);
                ledger.frame(direction, HEARTBEAT_FRAME, data);
            }
            APPLICATION_DATA if !self.handshake.early_data => self.end_handshake(ledger),
            _ => self.rest(direction, data, 0, ledger),
        }
        ledger.frames(direction, [PDU, PDU_HEADER, PDU_DATA], bytes, HEADER);
    }

    fn rest(&mut self, direction: Direction, bytes: &[u8], _: u64, ledger: &mut Ledger) {
        let half = &mut self.halves[direction.index()];
        if half.in_handshake {
            half.cutter.feed(&mut self.handshake, direction, bytes, ledger);
        }
    }

    fn invalid(&mut self, direction: Direction, ledger: &mut Ledger) {
        let side = self.handshake.side(direction, ledger);
        ["invalid_record_type", "invalid_tls_header", "invalid_ssl_record"]
            .into_iter()
            .for_each(|event| side.raise(event));
    }

    fn interrupt(&mut self, direction: Direction, _: &mut Ledger) {
        self.halves[direction.index()].cutter.gap(u64::MAX);
    }

    fn held(&self) -> usize {
        self.halves.iter().map(|half| half.cutter.held()).sum()
    }
}

impl Tls {
    /// Rules on frames go on reading records.
    fn end_handshake(&mut self, ledger: &mut Ledger) {
        if Direction::BOTH.iter().any(|&direction| ledger.wants(direction, &FRAMES)) {
            Direction::BOTH
                .into_iter()
                .for_each(|direction| self.handshake.side(direction, ledger).reach(COMPLETE));
        } else {
            ledger.phase = Phase::Encrypted;
        }
    }

    fn ssl2_record(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = self.handshake.side(direction, ledger);
        let greeted = side.progress() >= GREETED;
        match (direction, greeted, &bytes[2..]) {
            (ToServer, false, &[1, major, minor, ..]) | (ToClient, false, &[4, _, _, major, minor, ..]) => {
                side.keep_number(VERSION, u16::from_be_bytes([major, minor]));
                side.put_number(STATE, [CLIENT_HELLO, SERVER_HELLO][direction.index()]);
                side.reach(GREETED);
            }
            (ToServer, true, [2, ..]) => {
                side.put_number(STATE, CLIENT_KEY_EXCHANGE);
                self.end_handshake(ledger);
            }
            (_, _, [0, ..]) => side.raise("error_message_encountered"),
            (_, false, _) => side.raise("invalid_sslv2_header"),
            _ => {}
        }
        ledger.frame(direction, SSL2_HEADER, &bytes[..bytes.len().min(3)]);
        ledger.frame(direction, SSL2_PDU, bytes);
    }

    /// An encrypted heartbeat gives a leak away by an answer that is longer than its request.
    fn check_heartbeat(&mut self, direction: Direction, data: &[u8], ledger: &mut Ledger) {
        let side = self.handshake.side(direction, ledger);
        side.raise("heartbeat_message");
        if !self.halves[direction.index()].ciphered {
            let mut reader = Reader(data);
            side.raise_if(!matches!(reader.u8(), Some(1 | 2)), "invalid_heartbeat_message");
            match reader.counted(2) {
                Some(_) => side.raise_if(reader.0.len() < 16, "invalid_heartbeat_message"),
                None => side.raise("overflow_heartbeat_message"),
            }
        }
        match self.heartbeat.take() {
            Some((asker, len)) if asker != direction => {
                side.raise_if(data.len() > len, "dataleak_heartbeat_mismatch")
            }
            _ => self.heartbeat = Some((direction, data.len())),
        }
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let (client, server) = (transaction.side(ToServer), transaction.side(ToClient));
    server.bytes(LEAF).into_iter().for_each(|der| certificate::describe(der, record));
    // TLS 1.3 echoes the session whether or not it resumes one.
    let is_echoed = client
        .bytes(SESSION)
        .is_some_and(|session| !session.is_empty() && server.bytes(SESSION) == Some(session));
    record.set("session_resumed", (is_echoed && server.number(VERSION) < Some(0x0304)).then_some(true));
    record.text("sni", client.bytes(SNI));
    let version = match server.number(VERSION) {
        None => "UNDETERMINED".into(),
        Some(2) => "SSLv2".into(),
        Some(0x0300) => "SSLv3".into(),
        Some(0x0301) => "TLSv1".into(),
        Some(version @ 0x0302..=0x0304) => format!("TLS 1.{}", version - 0x0301),
        Some(draft @ 0x7f00..0x8000) => format!("TLS 1.3 draft-{}", draft - 0x7f00),
        Some(draft @ 0xfb00..0xfc00) => format!("TLS 1.3 draft-{}-fb", draft - 0xfb00),
        Some(other) => format!("0x{other:04x}"),
    };
    record.set("version", version);
    record.set("ja3", Record::of(|ja3| ja3.texts(client, &[("hash", JA3), ("string", JA3_STRING)])));
    record.set("ja3s", Record::of(|ja3s| ja3s.texts(server, &[("hash", JA3S), ("string", JA3S_STRING)])));
    record.text("ja4", client.bytes(JA4));
    record.set("client", client.bytes(LEAF).map(|der| Record::of(|own| certificate::describe(der, own))));
}
