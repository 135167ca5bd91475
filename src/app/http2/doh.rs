//! DNS over HTTP/2. Each message becomes a DNS transaction of the same flow.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::*;
use crate::app::head::starts_with;

const MAX_MESSAGE: usize = u16::MAX as usize;

/// The DNS message of one direction of a stream, if it has one.
#[derive(Default)]
pub struct Carried(Option<Vec<u8>>);

impl Carried {
    pub fn new(headers: &Headers) -> Self {
        let query = headers.get(":path").and_then(|path| split(path, b'?')).unwrap_or_default().1;
        let coded = query.split(|&byte| byte == b'&').find_map(|parameter| parameter.strip_prefix(b"dns="));
        let asked = coded.and_then(|text| {
            BASE64_URL_SAFE_NO_PAD.decode(split(text, b'=').map_or(text, |parts| parts.0)).ok()
        });
        let is_dns =
            headers.get("content-type").is_some_and(|kind| starts_with(kind, "application/dns-message"));
        // The body of a POST counts, whatever its path says.
        Self(if is_dns && headers.get(":method") != Some(b"GET") { Some(Vec::new()) } else { asked })
    }

    pub fn write(&mut self, direction: Direction, bytes: &[u8], side: &mut Side) {
        if self.0.take_if(|message| message.len() + bytes.len() > MAX_MESSAGE).is_some() {
            side.exceed(["dns_request_too_long", "dns_response_too_long"][direction.index()]);
        }
        self.0.iter_mut().for_each(|message| message.extend_from_slice(bytes));
    }

    pub fn finish(self, direction: Direction, ledger: &mut Ledger) {
        if let Some(message) = self.0.filter(|message| !message.is_empty()) {
            ledger.as_carried(|ledger| dns::Dns.datagram(direction, &message, ledger));
        }
    }

    pub fn held(&self) -> usize {
        self.0.as_ref().map_or(0, Vec::capacity)
    }
}
