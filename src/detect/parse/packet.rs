//! The keywords that test a packet's headers and its flow.

use super::draft::Draft;
use super::header::application_protocols;
use super::values::{
    Parsed, choice, compared, comparison, integer, items, negation, number, number_among, unknown, unquoted,
};
use crate::detect::events::{self, Events};
use crate::detect::rule::{
    Comparison, Condition, Number, PayloadUse, Property, ProtocolSet, ProtocolView, Traits, Transports,
};
use crate::model::Direction::{self, ToClient, ToServer};
use crate::model::protocol::{ICMP, ICMPV6, TCP, UDP};
use crate::wire::tcp::SYN;

const IP_PROTOCOLS: [(&str, u64); 17] = [
    ("icmp", 1),
    ("igmp", 2),
    ("ipencap", 4),
    ("tcp", 6),
    ("egp", 8),
    ("udp", 17),
    ("ipv6", 41),
    ("rsvp", 46),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("ipv6-icmp", 58),
    ("ospf", 89),
    ("pim", 103),
    ("vrrp", 112),
    ("l2tp", 115),
    ("sctp", 132),
];

/// Adds a test of the packet itself, which keeps the rule's payload checks to that packet too.
pub fn test(draft: &mut Draft, condition: Condition) -> Parsed {
    draft.conditions.push(condition);
    draft.require(Traits::REAL)
}

fn test_number(draft: &mut Draft, property: Property, number: Number) -> Parsed {
    use Property::*;
    match property {
        Seq | Ack | Window | TcpFlags | Mss | WindowScale => draft.keep_transports(Transports::of(&[TCP]))?,
        IcmpType | IcmpCode | IcmpId | IcmpSeq => draft.keep_transports(Transports::of(&[ICMP, ICMPV6]))?,
        IcmpMtu => draft.keep_transports(Transports::of(&[ICMPV6]))?,
        PayloadLen if !number.holds(0) => draft.require(Traits::PAYLOAD)?,
        _ => {}
    }
    test(draft, Condition::Number(property, number))
}

pub fn field(draft: &mut Draft, value: &str, property: Property, bits: u32) -> Parsed {
    test_number(draft, property, number(value, u64::MAX >> (64 - bits), &[])?)
}

pub fn tos(draft: &mut Draft, value: &str) -> Parsed {
    let value = value.replace("0x", "x").replace(['x', 'X'], "0x");
    field(draft, &value, Property::Tos, 8)
}

/// Letters for bits, with `+` for at least these, `*` for any of them or `!` for none of them.
fn bits(text: &str, letters: &str, ignored: &str) -> Parsed<Number> {
    let set = |text: &str| {
        text.chars().filter(|c| !"+*! 0".contains(*c)).try_fold(0, |set, letter| {
            let known = letter.to_ascii_uppercase();
            let known = if known == '1' {
                'C'
            } else if known == '2' {
                'E'
            } else {
                known
            };
            let bit =
                letters.find(known).ok_or_else(|| format!("`{letter}` is not one of the flags {letters}"))?;
            Parsed::Ok(set | 1 << bit)
        })
    };
    let wanted = set(text)?;
    Ok(match text.chars().find(|c| "+*!".contains(*c)) {
        Some('+') => Number::masked(wanted, wanted),
        Some('*') => Number::masked(wanted, 0).negated_if(true),
        Some(_) => Number::masked(wanted, 0),
        None => Number::masked(!set(ignored)?, wanted),
    })
}

pub fn flags(draft: &mut Draft, value: &str) -> Parsed {
    let (wanted, ignored) = unquoted(value).split_once(',').unwrap_or((unquoted(value), ""));
    let mut test = bits(wanted, "FSRPAUEC", ignored)?;
    if wanted.contains('!') {
        test = Number::masked(test.mask, test.mask).negated_if(true);
    }
    if !test.negated && test.least & u64::from(SYN) != 0 {
        draft.require(Traits::SYN)?;
    }
    test_number(draft, Property::TcpFlags, test)
}

pub fn fragbits(draft: &mut Draft, value: &str) -> Parsed {
    test_number(draft, Property::FragmentBits, bits(unquoted(value), "MDR", "")?)
}

pub fn ip_proto(draft: &mut Draft, value: &str) -> Parsed {
    let test = number(value, 255, &IP_PROTOCOLS)?;
    draft.keep_transports(Transports::matching(|number| test.holds(number.into())))
}

pub fn l3_proto(draft: &mut Draft, value: &str) -> Parsed {
    let families =
        [("ipv4", Traits::IPV4), ("ip4", Traits::IPV4), ("ipv6", Traits::IPV6), ("ip6", Traits::IPV6)];
    draft.require(choice(&families, unquoted(value))?)
}

pub fn ipopts(draft: &mut Draft, value: &str) -> Parsed {
    let kinds = [
        ("eol", 0),
        ("nop", 1),
        ("rr", 7),
        ("ts", 68),
        ("sec", 130),
        ("lsrr", 131),
        ("esec", 133),
        ("cipso", 134),
        ("satid", 136),
        ("ssrr", 137),
    ];
    let kind = (!value.eq_ignore_ascii_case("any")).then(|| choice(&kinds, value)).transpose()?;
    test(draft, Condition::IpOption(kind))
}

pub fn vlan_id(draft: &mut Draft, value: &str) -> Parsed {
    let (number, among) = number_among(value, 4095, &[])?;
    test(draft, Condition::Vlan(number, among))
}

pub fn checksum(draft: &mut Draft, value: &str, family: Traits, transport: Option<u8>) -> Parsed {
    draft.require(family)?;
    draft.keep_transports(transport.map_or(Transports::ANY, |number| Transports::of(&[number])))?;
    let valid = choice(&[("valid", true), ("invalid", false)], unquoted(value))?;
    test(draft, Condition::Checksum { transport: transport.is_some(), valid })
}

/// A layer in the name takes the place of `layer`.
pub fn event(draft: &mut Draft, layer: &str, name: &str) -> Parsed {
    let inert = events::IMPOSSIBLE.iter().any(|known| known.0 == name).then(Events::default);
    let (layer, name) = name.split_once('.').unwrap_or((layer, name));
    let missing = || match events::names().any(|known| known.0 == layer) {
        true => unknown("event", name, events::names().filter(|known| known.0 == layer).map(|known| known.1)),
        false => unknown("layer", layer, events::names().map(|known| known.0)),
    };
    draft.conditions.push(Condition::Event(Events::named(layer, name).or(inert).ok_or_else(missing)?));
    draft.require(Traits::EVENT)
}

pub fn rpc(draft: &mut Draft, value: &str) -> Parsed {
    let mut wanted = [None; 3];
    for (item, place) in items(value).zip(0..) {
        let number = (item != "*").then(|| integer(item)).transpose()?;
        *wanted.get_mut(place).ok_or("it is written PROGRAM, VERSION, PROCEDURE")? = number;
    }
    draft.keep_transports(Transports::of(&[TCP, UDP]))?;
    test(draft, Condition::Rpc(wanted))
}

pub fn flow(draft: &mut Draft, value: &str) -> Parsed {
    let options = [
        ("established", (Traits::ESTABLISHED, None)),
        ("to_server", (Traits::TO_SERVER, None)),
        ("to_client", (Traits::TO_CLIENT, None)),
        ("from_client", (Traits::TO_SERVER, None)),
        ("from_server", (Traits::TO_CLIENT, None)),
        ("not_established", (Traits::NOT_ESTABLISHED, None)),
        ("stateless", (Traits::empty(), None)),
        ("only_frag", (Traits::REBUILT, None)),
        ("no_frag", (Traits::NOT_REBUILT, None)),
        ("only_stream", (Traits::empty(), Some(PayloadUse::StreamOnly))),
        ("no_stream", (Traits::empty(), Some(PayloadUse::Packet))),
    ];
    for item in items(value) {
        let (traits, reads) = choice(&options, item)?;
        draft.require(traits)?;
        draft.head.reads = reads.or(draft.head.reads);
        if !traits.intersects(Traits::TO_SERVER | Traits::TO_CLIENT) {
            draft.per_packet = true;
            draft.require(Traits::FLOW)?;
        }
    }
    Ok(())
}

pub fn flow_number(draft: &mut Draft, value: &str, property: Property) -> Parsed {
    draft.conditions.push(Condition::Number(property, number(value, u64::MAX, &[])?));
    draft.require(Traits::FLOW)
}

fn by_direction(draft: &mut Draft, side: &str, property: fn(Direction) -> Property, test: Number) -> Parsed {
    let sides: [(&str, &[Direction]); 6] = [
        ("toserver", &[ToServer]),
        ("toclient", &[ToClient]),
        ("client", &[ToServer]),
        ("server", &[ToClient]),
        ("both", &Direction::BOTH),
        ("either", &[]),
    ];
    match choice(&sides, side)? {
        [] => draft.conditions.push(Condition::Either(Direction::BOTH.map(property), test)),
        sides => draft.conditions.extend(sides.iter().map(|&side| Condition::Number(property(side), test))),
    }
    draft.require(Traits::FLOW)
}

pub fn flow_total(draft: &mut Draft, value: &str, property: fn(Direction) -> Property) -> Parsed {
    let (side, test) = value.split_once(',').ok_or("it is written DIRECTION, NUMBER")?;
    by_direction(draft, side, property, number(test, u64::MAX, &[])?)
}

pub fn stream_size(draft: &mut Draft, value: &str) -> Parsed {
    let [side, operator, size] = items(value).collect::<Vec<_>>()[..] else {
        return Err("it is written SIDE, OPERATOR, NUMBER".into());
    };
    let comparison: Comparison =
        comparison(operator).0.ok_or_else(|| format!("`{operator}` is not a comparison"))?;
    draft.keep_transports(Transports::of(&[TCP]))?;
    by_direction(draft, side, Property::StreamSize, compared(comparison, integer(size)?)?)
}

pub fn app_layer_protocol(draft: &mut Draft, value: &str) -> Parsed {
    let views = [
        ("direction", ProtocolView::OwnDirection),
        ("to_server", ProtocolView::Direction(ToServer)),
        ("to_client", ProtocolView::Direction(ToClient)),
        ("either", ProtocolView::Either),
        ("final", ProtocolView::Final),
        ("original", ProtocolView::Original),
    ];
    let (negated, value) = negation(unquoted(value));
    let (name, view) = value.split_once(',').unwrap_or((value, "direction"));
    let states = [("failed", ProtocolSet::FAILED), ("unknown", ProtocolSet::UNKNOWN)];
    let protocols = choice(&states, name).or_else(|_| application_protocols(name.trim()))?;
    draft.conditions.push(Condition::Protocol { protocols, negated, view: choice(&views, view)? });
    draft.per_packet |= protocols == ProtocolSet::UNKNOWN;
    draft.require(Traits::FLOW)
}
