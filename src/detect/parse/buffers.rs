//! The keywords that choose, transform or test a buffer or a field as a whole.

use super::bytes::Settings;
use super::content;
use super::draft::{Draft, Part, Target};
use super::header::application_protocols;
use super::values::{Parsed, choice, items, negation, number, number_among, quoted, unknown, unquoted};
use crate::app::Kind;
use crate::detect::events::DETECTION;
use crate::detect::rule::{
    Absent, Among, AppKeyword, Base64Mode, Capture, Check, Demand, Needle, Number, PacketPart, PayloadUse,
    ProtocolSet, Source, Traits, Transform, Transports,
};
use crate::model::{Direction, protocol};

const SIDES: [(&str, Direction); 2] =
    [("to_server", Direction::ToServer), ("to_client", Direction::ToClient)];
/// What `gunzip` and `zlib_deflate` yield unless told otherwise, and at most.
const INFLATED: [u64; 2] = [1024, 16 << 20];

/// A keyword that a protocol's parser offers.
pub fn of_protocol(draft: &mut Draft, keyword: &'static AppKeyword, value: &str) -> Parsed {
    if keyword.is_modifier {
        return content::move_to(draft, keyword);
    }
    let mut part = draft.field(keyword)?;
    let (first, rest) = value.split_once(',').unwrap_or((value, ""));
    let side = choice(&SIDES, first).ok();
    let value = if side.is_some() { rest } else { value };
    match side {
        Some(side) if !draft.head.transactional => draft.require(Traits::going(side))?,
        _ => part.side = side,
    }
    part.demand = Some(match (keyword.predicate, keyword.field_among(draft.head.protocols).kind) {
        (Some(predicate), _) => Demand::Predicate((predicate.compile)(value)?),
        (None, Kind::Number(names)) => {
            number_among(value, u64::MAX, names).map(|(test, among)| Demand::Number(test, among))?
        }
        _ if value.is_empty() => return draft.aim(Target::Named(part)),
        _ => return Err("it takes no value; put a `content` after it".into()),
    });
    draft.add_part(part);
    Ok(())
}

pub fn packet_part(draft: &mut Draft, part: PacketPart) -> Parsed {
    match part {
        PacketPart::Ipv4 => draft.require(Traits::IPV4)?,
        PacketPart::Ipv6 => draft.require(Traits::IPV6)?,
        PacketPart::Tcp => draft.keep_transports(Transports::of(&[protocol::TCP]))?,
        PacketPart::Udp => draft.keep_transports(Transports::of(&[protocol::UDP]))?,
        PacketPart::Icmpv4 => draft.keep_transports(Transports::of(&[protocol::ICMP]))?,
        PacketPart::Icmpv6 => draft.keep_transports(Transports::of(&[protocol::ICMPV6]))?,
        _ => {}
    }
    draft.require(Traits::REAL)?;
    draft.aim(Target::Named(Part::new(Source::Packet(part))))
}

pub fn frame(draft: &mut Draft, value: &str) -> Parsed {
    let mut name = unquoted(value);
    if let Some((protocols, rest)) =
        name.split_once('.').map(|(first, rest)| (ProtocolSet::named(first), rest))
        && protocols != ProtocolSet::NONE
    {
        draft.keep_protocols(protocols)?;
        name = rest;
    }
    if draft.head.protocols == ProtocolSet::ANY {
        return Err("name the protocol, in the rule's header or as in `frame:http1.request`".into());
    }
    if name == "stream" {
        draft.head.reads = Some(PayloadUse::StreamOnly);
        return draft.aim(Target::Payload);
    }
    let fields = draft.head.protocols.iter().flat_map(|id| id.get().fields);
    let known = fields.filter(|field| field.kind == Kind::Frame).map(|field| field.name());
    let part = draft.field(AppKeyword::frame(name).ok_or_else(|| unknown("frame", name, known))?)?;
    draft.aim(Target::Named(part))
}

pub fn event(draft: &mut Draft, value: &str) -> Parsed {
    let Some((protocol, name)) = unquoted(value).split_once('.') else {
        return super::packet::event(draft, DETECTION, unquoted(value));
    };
    let protocols = application_protocols(protocol)?;
    draft.keep_protocols(protocols)?;
    let mut part = draft.field_named("app-layer-event")?;
    let lists = draft.head.protocols.iter().map(|id| id.get().fields[0].kind);
    let names: Vec<_> =
        lists.flat_map(|kind| if let Kind::Number(names) = kind { names } else { &[] }).copied().collect();
    part.demand = Some(Demand::Number(Number::exactly(choice(&names, name)?), Among::Any));
    draft.add_part(part);
    Ok(())
}

pub fn absent(draft: &mut Draft, value: &str) -> Parsed {
    let part = draft.current();
    if !matches!(draft.parts[part].source, Source::Field(_)) {
        return Err("it needs a protocol's sticky buffer before it".into());
    }
    draft.parts[part].absent = choice(&[("", Absent::Required), ("or_else", Absent::Passes)], value)?;
    Ok(())
}

/// Checks a field without making it the sticky buffer.
pub fn check_field(draft: &mut Draft, name: &str, transforms: Vec<Transform>, check: Check) -> Parsed {
    let part = Part { transforms, ..draft.field_named(name)? };
    let part = draft.add_part(part);
    draft.steps.push((part, check));
    Ok(())
}

pub fn urilen(draft: &mut Draft, value: &str) -> Parsed {
    let (test, form) = value.split_once(',').unwrap_or((value, "norm"));
    let field = choice(&[("norm", "http.uri"), ("raw", "http.uri.raw")], form)?;
    check_field(draft, field, Vec::new(), Check::Size(number(test, u64::MAX, &[])?))
}

/// `filename` and `filemagic`, which ignore case.
pub fn file_text(draft: &mut Draft, value: &str, field: &str, transforms: Vec<Transform>) -> Parsed {
    let (negated, text) = negation(value);
    let mut content = content::plain(draft, &format!("\"{}\"", unquoted(text)))?;
    content.negated = negated;
    content.needle.ignore_case();
    check_field(draft, field, transforms, Check::Content(content))
}

pub fn fileext(draft: &mut Draft, value: &str) -> Parsed {
    file_text(draft, value, "file.name", Vec::new())?;
    let (_, content) = draft.last_content()?;
    content.needle = Needle::new([b".", content.needle.bytes()].concat().into());
    content.needle.ignore_case();
    content.ends_buffer = true;
    Ok(())
}

pub fn file_magic(draft: &mut Draft, _: &str) -> Parsed {
    let part = Part { transforms: vec![Transform::Magic], ..draft.field_named("file.data")? };
    draft.aim(Target::Named(part))
}

pub fn transform(draft: &mut Draft, transform: Transform) -> Parsed {
    match &mut draft.target {
        Target::Named(part) => part.transforms.push(transform),
        Target::Payload => {
            draft.target = Target::Named(Part { transforms: vec![transform], ..Part::new(Source::Payload) })
        }
        &mut Target::Part(index) => {
            let Part { source, ref transforms, side, decoded_by: None, .. } = draft.parts[index] else {
                return Err("`base64_data` cannot be transformed; use `from_base64`".into());
            };
            let transforms = [transforms, &[transform][..]].concat();
            draft.target = Target::Named(Part { transforms, side, ..Part::new(source) });
        }
    }
    Ok(())
}

pub fn pcrexform(draft: &mut Draft, value: &str) -> Parsed {
    let regex = draft.environment.regex(&draft.bytes(quoted(value)?), 0)?;
    if regex.groups() == 0 {
        return Err("the regular expression needs a group, whose match is kept".into());
    }
    transform(draft, Transform::Capture(Capture(regex)))
}

pub fn xor(draft: &mut Draft, value: &str) -> Parsed {
    let key = hex::decode(unquoted(value)).ok().filter(|key| !key.is_empty());
    transform(draft, Transform::Xor(key.ok_or("the key is written in pairs of hexadecimal digits")?.into()))
}

pub fn from_base64(draft: &mut Draft, value: &str) -> Parsed {
    let modes =
        [("rfc4648", Base64Mode::Rfc4648), ("rfc2045", Base64Mode::Rfc2045), ("strict", Base64Mode::Strict)];
    let mut settings = Settings::new(items(value));
    let mode = choice(&modes, settings.take("mode").unwrap_or("rfc4648"))?;
    let (bytes, offset) = (settings.integer("bytes", 0)?, settings.integer("offset", 0)?);
    settings.finish()?;
    transform(draft, Transform::FromBase64 { bytes, offset, mode })
}

pub fn inflation(draft: &mut Draft, value: &str, make: fn(u64) -> Transform) -> Parsed {
    let mut settings = Settings::new(items(value));
    let most = settings.integer("max-size", INFLATED[0])?;
    settings.finish()?;
    if most > INFLATED[1] {
        return Err(format!("`max-size` may be {} at most", INFLATED[1]));
    }
    transform(draft, make(most))
}
