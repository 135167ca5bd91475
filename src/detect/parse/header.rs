//! The part of a rule before its options.

use std::sync::Arc;

use super::Environment;
use super::values::{Parsed, choice, unknown};
use crate::app::ProtocolId;
use crate::detect::Reject;
use crate::detect::rule::{Action, Header, PayloadUse, ProtocolSet, Traits, Transports};
use crate::model::protocol::{ICMP, ICMPV6, TCP, UDP};

pub const ACTIONS: [(&str, Action); 8] = [
    ("alert", Action::Alert),
    ("pass", Action::Pass),
    ("drop", Action::Drop),
    ("reject", Action::Reject(Reject::Source)),
    ("rejectsrc", Action::Reject(Reject::Source)),
    ("rejectdst", Action::Reject(Reject::Destination)),
    ("rejectboth", Action::Reject(Reject::Both)),
    ("config", Action::Alert),
];

/// Names, their IP protocols or none for all, and what else they say.
const NETWORK_PROTOCOLS: [(&str, &[u8], Traits, Option<PayloadUse>); 15] = [
    ("tcp", &[TCP], Traits::empty(), None),
    ("tcp-pkt", &[TCP], Traits::empty(), Some(PayloadUse::Packet)),
    ("tcp-stream", &[TCP], Traits::empty(), Some(PayloadUse::StreamOnly)),
    ("udp", &[UDP], Traits::empty(), None),
    ("icmp", &[ICMP, ICMPV6], Traits::empty(), None),
    ("icmpv4", &[ICMP], Traits::empty(), None),
    ("icmpv6", &[ICMPV6], Traits::empty(), None),
    ("sctp", &[132], Traits::empty(), None),
    ("esp", &[50], Traits::empty(), None),
    ("ip", &[], Traits::empty(), None),
    ("pkthdr", &[], Traits::empty(), None),
    ("ipv4", &[], Traits::IPV4, None),
    ("ip4", &[], Traits::IPV4, None),
    ("ipv6", &[], Traits::IPV6, None),
    ("ip6", &[], Traits::IPV6, None),
];

pub struct Head {
    pub action: Action,
    pub alerts: bool,
    pub header: Arc<Header>,
    pub transactional: bool,
    pub transports: Transports,
    pub protocols: ProtocolSet,
    /// The flow has to be of this protocol, and the transactions are those that it carries.
    pub carrier: Option<ProtocolSet>,
    pub requires: Traits,
    pub reads: Option<PayloadUse>,
}

/// Splits at the spaces that are outside brackets and do not follow a `!`.
fn words(text: &str) -> Vec<&str> {
    let (mut open, mut negating) = (0i32, false);
    let is_break = |c: char| {
        open += i32::from(c == '[') - i32::from(c == ']');
        negating = c == '!' || negating && c.is_whitespace();
        c.is_whitespace() && open <= 0 && !negating
    };
    text.split(is_break).filter(|word| !word.is_empty()).collect()
}

pub fn application_protocols(name: &str) -> Parsed<ProtocolSet> {
    let protocols = ProtocolSet::named(name);
    let applications = ProtocolId::all().flat_map(|id| id.get().names.iter().copied());
    let known = NETWORK_PROTOCOLS.iter().map(|entry| entry.0).chain(applications);
    if protocols == ProtocolSet::NONE { Err(unknown("protocol", name, known)) } else { Ok(protocols) }
}

/// An error comes with the word at fault.
pub fn parse<'a>(text: &'a str, environment: &mut Environment) -> Result<Head, (&'a str, String)> {
    let [verb, protocol, sources, source_ports, arrow, destinations, destination_ports] = words(text)[..]
    else {
        let form = "a rule starts with ACTION PROTOCOL SOURCE PORT -> DESTINATION PORT, with paired brackets";
        return Err((text, form.into()));
    };
    let at = |word: &'a str| move |cause| (word, cause);
    let actions = || ACTIONS.iter().map(|entry| entry.0);
    let action = choice(&ACTIONS, verb).map_err(|_| (verb, unknown("action", verb, actions())))?;
    if protocol.contains(':') {
        return Err((protocol, format!("`{protocol}` names a rule hook, and hooks are not supported")));
    }
    let (both_ways, transactional) = match arrow {
        "->" => (false, false),
        "<>" => (true, false),
        "=>" => (false, true),
        _ => return Err((arrow, format!("`{arrow}` is not a direction; write `->`, `<>` or `=>`"))),
    };
    let ends = &text[sources.as_ptr() as usize - text.as_ptr() as usize..];
    let header = match environment.headers.get(ends) {
        Some(header) => header.clone(),
        None => {
            let header = Arc::new(Header {
                sources: environment.addresses.parse(sources).map_err(at(sources))?,
                source_ports: environment.ports.parse(source_ports).map_err(at(source_ports))?,
                destinations: environment.addresses.parse(destinations).map_err(at(destinations))?,
                destination_ports: environment
                    .ports
                    .parse(destination_ports)
                    .map_err(at(destination_ports))?,
                both_ways,
            });
            environment.headers.insert(ends.into(), header.clone());
            header
        }
    };
    // DNS transactions, in a flow of HTTP/2.
    let carrier = protocol.eq_ignore_ascii_case("doh2").then(|| ProtocolSet::named("http2"));
    let name = if carrier.is_some() { "dns" } else { protocol };
    let network = NETWORK_PROTOCOLS.iter().find(|entry| entry.0.eq_ignore_ascii_case(protocol));
    let &(_, numbers, requires, reads) = network.unwrap_or(&("", &[], Traits::empty(), None));
    Ok(Head {
        action,
        alerts: !verb.eq_ignore_ascii_case("config") && action != Action::Pass,
        header,
        transactional,
        transports: if numbers.is_empty() { Transports::ANY } else { Transports::of(numbers) },
        protocols: network
            .map_or_else(|| application_protocols(name), |_| Ok(ProtocolSet::ANY))
            .map_err(at(protocol))?,
        carrier,
        requires,
        reads,
    })
}
