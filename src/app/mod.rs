//! Protocol detection, and one streaming parser per application protocol.
//!
//! A flow has one [`App`]. For each packet the engine calls [`App::feed`], reads the
//! [`App::transactions`] whose [`Side`] has changed, and calls [`App::settle`]. What it can read there
//! is listed in each protocol's [`Protocol`] table, and only what [`Needs`] asks for is built.

mod argument;
mod ber;
mod dcerpc;
mod dhcp;
mod dht;
mod dnp3;
mod dns;
mod driver;
mod file;
mod filename;
mod framing;
pub mod ftp;
mod head;
mod http;
mod http2;
mod ike;
mod keepsake;
mod kerberos;
mod ldap;
mod ledger;
mod mailbox;
mod mime;
mod modbus;
mod mqtt;
mod nfs;
mod ntp;
mod quic;
mod rdp;
mod reader;
mod record;
mod rfb;
mod side;
mod sip;
mod smb;
mod smtp;
mod snmp;
mod ssh;
mod table;
mod telnet;
#[cfg(test)]
mod testing;
mod tftp;
mod tls;
mod transaction;
mod websocket;

pub use driver::{App, DETECTION_EVENTS, Detection, Dormant, Phase};
use framing::{Extent, Framed, Messages};
pub use keepsake::Keepsake;
use ledger::{Handover, Ledger};
use reader::Reader;
use record::Record;
pub use side::{Side, Value};
pub use table::{COMPLETE, Field, FieldId, FieldSet, Kind, Predicate, Progress, Protocol, Test};
use table::{EVENT, Guess, Opening, Parser, buffer, event_code, fields, frame, hidden, multi, named, number};
pub use transaction::Transaction;

use crate::model::Direction;
use crate::model::Direction::{ToClient, ToServer};

/// Every protocol, in the order in which detection tries them.
pub static PROTOCOLS: &[&Protocol] = &[
    &tls::TLS,
    &ftp::FTP_DATA,
    &http2::HTTP2,
    &http::HTTP,
    &sip::SIP,
    &ssh::SSH,
    &ftp::FTP,
    &smtp::SMTP,
    &mailbox::IMAP,
    &mailbox::POP3,
    &smb::SMB,
    &dcerpc::DCERPC,
    &dns::MDNS,
    &quic::QUIC,
    &dns::DNS,
    &kerberos::KERBEROS,
    &websocket::WEBSOCKET,
    &dhcp::DHCP,
    &ntp::NTP,
    &snmp::SNMP,
    &tftp::TFTP,
    &rdp::RDP,
    &ike::IKE,
    &ldap::LDAP,
    &nfs::NFS,
    &rfb::RFB,
    &telnet::TELNET,
    &modbus::MODBUS,
    &dnp3::DNP3,
    &dht::DHT,
    &mqtt::MQTT,
];

/// Events that Suricata's own rule files name and whose condition cannot arise here, each with the reason.
pub const IMPOSSIBLE_EVENTS: [(&str, &str); 3] = [
    ("http.unknown_error", "Whatever the parser finds has an event of its own"),
    (
        "http.lzma_memlimit_reached",
        "LZMA is not decompressed, as in Suricata's stock configuration; it is `abnormal_ce_header`",
    ),
    ("smb.internal_error", "A parser that fails drops its flow, which `status` counts"),
];

/// An index into [`PROTOCOLS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProtocolId(u8);

impl ProtocolId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..PROTOCOLS.len() as u8).map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        let own = Self::all().find(|id| id.get().name().eq_ignore_ascii_case(name));
        own.or_else(|| Self::all_named(name).next())
    }

    /// What a rule means by the name: `http` covers HTTP/2, and `dcerpc` covers SMB, which carries it.
    pub fn all_named(name: &str) -> impl Iterator<Item = Self> {
        Self::all().filter(move |id| id.get().names.iter().any(|known| known.eq_ignore_ascii_case(name)))
    }

    fn of(protocol: &'static Protocol) -> Self {
        Self::all().find(|id| std::ptr::eq(id.get(), protocol)).expect("every protocol is registered")
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    #[inline]
    pub fn get(self) -> &'static Protocol {
        PROTOCOLS[self.index()]
    }
}

/// What the loaded rules read.
#[derive(Clone, Debug)]
pub struct Needs {
    fields: Vec<Option<[FieldSet; 2]>>,
    /// A rule reads [`App::take_events`].
    pub detection_events: bool,
}

impl Default for Needs {
    fn default() -> Self {
        Self { fields: vec![None; PROTOCOLS.len()], detection_events: false }
    }
}

impl Needs {
    /// Asks for a protocol's transactions, with all their EVE fields.
    pub fn parse(&mut self, protocol: ProtocolId) {
        self.fields[protocol.index()].get_or_insert_default();
        for (_, id) in protocol.get().fields.iter().zip(0..).filter(|(field, _)| field.in_log) {
            Direction::BOTH.into_iter().for_each(|direction| self.read(protocol, id, direction));
        }
    }

    /// Every field of every protocol.
    pub fn everything(with_frames: bool) -> Self {
        let mut needs = Self::default();
        for protocol in ProtocolId::all() {
            let fields = protocol.get().fields.iter().zip(0..);
            for (field, id) in fields.filter(|(field, _)| with_frames || field.kind != Kind::Frame) {
                let directions = Direction::BOTH.into_iter().filter(|&direction| field.exists(direction));
                directions.for_each(|direction| needs.read(protocol, id, direction));
            }
        }
        needs
    }

    pub fn read(&mut self, protocol: ProtocolId, field: FieldId, direction: Direction) {
        self.fields[protocol.index()].get_or_insert_default()[direction.index()] |= 1 << field;
    }
}
