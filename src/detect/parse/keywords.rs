//! The table of the keywords that belong to no application protocol.

use std::sync::LazyLock;

use ahash::AHashMap;

use super::buffers::{self, packet_part, transform};
use super::draft::{Draft, Target};
use super::packet::{self, checksum, field, flow_number, flow_total};
use super::values::{Parsed, integer, unknown, unquoted};
use super::{bytes, content, datasets, limits, meta, outputs, state};
use crate::app::Kind;
use crate::detect::events;
use crate::detect::rule::{
    AppKeyword, Condition, Effect, PacketPart, Property, ProtocolSet, TextScope, Traits, Transform,
};
use crate::model::Direction::{ToClient, ToServer};
use crate::model::protocol::{ICMP, ICMPV6, TCP, UDP};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    None,
    Optional,
    Needed,
}

/// Its spellings with spaces between them, whether it takes a value, and what it does.
type Keyword = (&'static str, Value, fn(&mut Draft, &str) -> Parsed);

const DESCRIPTION: &[Keyword] = &[
    ("msg", Value::Needed, meta::msg),
    ("sid", Value::Needed, meta::sid),
    ("rev", Value::Needed, |d, v| integer(unquoted(v)).map(|rev| d.signature.rev = rev)),
    ("gid", Value::Needed, |d, v| integer(unquoted(v)).map(|gid| d.signature.gid = gid)),
    ("priority", Value::Needed, |d, v| integer(unquoted(v)).map(|priority| d.priority = Some(priority))),
    ("classtype", Value::Needed, meta::classtype),
    ("metadata", Value::Needed, meta::metadata),
    ("reference", Value::Needed, meta::reference),
    ("target", Value::Needed, meta::target),
    ("requires", Value::Needed, |_, _| Ok(())),
];

const OUTCOME: &[Keyword] = &[
    ("bypass", Value::None, |d, _| {
        d.effects.push(Effect::Bypass);
        Ok(())
    }),
    ("noalert", Value::None, |d, _| state::flowbits(d, "noalert")),
    ("alert", Value::None, |d, _| {
        d.head.alerts = true;
        Ok(())
    }),
    ("threshold", Value::Needed, limits::threshold),
    ("detection_filter", Value::Needed, limits::detection_filter),
    ("replace", Value::Needed, content::replace),
];

const PAYLOAD: &[Keyword] = &[
    ("content", Value::Needed, content::content),
    ("uricontent", Value::Needed, content::uricontent),
    ("nocase", Value::None, content::nocase),
    ("offset", Value::Needed, content::place::<false, false>),
    ("depth", Value::Needed, content::place::<false, true>),
    ("distance", Value::Needed, content::place::<true, false>),
    ("within", Value::Needed, content::place::<true, true>),
    ("startswith", Value::None, content::startswith),
    ("endswith", Value::None, content::endswith),
    ("fast_pattern", Value::Optional, content::fast_pattern),
    ("pcre", Value::Needed, content::pcre),
    ("isdataat", Value::Needed, bytes::isdataat),
    ("bsize", Value::Needed, bytes::bsize),
    ("dsize", Value::Needed, |d, v| field(d, v, Property::PayloadLen, 16)),
    ("urilen", Value::Needed, buffers::urilen),
    ("absent", Value::Optional, buffers::absent),
    ("byte_test", Value::Needed, bytes::byte_test),
    ("byte_jump", Value::Needed, bytes::byte_jump),
    ("byte_extract", Value::Needed, bytes::byte_extract),
    ("byte_math", Value::Needed, bytes::byte_math),
    ("base64_decode", Value::Optional, bytes::base64_decode),
    ("base64_data", Value::None, bytes::base64_data),
    ("entropy", Value::Needed, bytes::entropy),
    ("asn1", Value::Needed, bytes::asn1),
    ("rpc", Value::Needed, packet::rpc),
    ("dataset", Value::Needed, datasets::dataset),
    ("datarep", Value::Needed, datasets::datarep),
    ("pkt_data", Value::None, |d, _| d.aim(Target::Payload)),
    ("frame", Value::Needed, buffers::frame),
];

const TRANSFORMS: &[Keyword] = &[
    ("dotprefix", Value::None, |d, _| transform(d, Transform::DotPrefix)),
    ("domain", Value::None, |d, _| transform(d, Transform::Domain)),
    ("tld", Value::None, |d, _| transform(d, Transform::TopLevelDomain)),
    ("strip_whitespace", Value::None, |d, _| transform(d, Transform::StripWhitespace)),
    ("compress_whitespace", Value::None, |d, _| transform(d, Transform::CompressWhitespace)),
    ("to_lowercase", Value::None, |d, _| transform(d, Transform::Lowercase)),
    ("to_uppercase", Value::None, |d, _| transform(d, Transform::Uppercase)),
    ("to_md5", Value::None, |d, _| transform(d, Transform::Md5)),
    ("to_sha1", Value::None, |d, _| transform(d, Transform::Sha1)),
    ("to_sha256", Value::None, |d, _| transform(d, Transform::Sha256)),
    ("url_decode", Value::None, |d, _| transform(d, Transform::UrlDecode)),
    ("header_lowercase", Value::None, |d, _| transform(d, Transform::HeaderLowercase)),
    ("strip_pseudo_headers", Value::None, |d, _| transform(d, Transform::StripPseudoHeaders)),
    ("pcrexform", Value::Needed, buffers::pcrexform),
    ("xor", Value::Needed, buffers::xor),
    ("from_base64", Value::Optional, buffers::from_base64),
    ("gunzip", Value::Optional, |d, v| buffers::inflation(d, v, |most| Transform::Gunzip { most })),
    ("zlib_deflate", Value::Optional, |d, v| buffers::inflation(d, v, |most| Transform::Inflate { most })),
];

const HEADERS: &[Keyword] = &[
    ("ttl", Value::Needed, |d, v| field(d, v, Property::Ttl, 8)),
    ("tos", Value::Needed, packet::tos),
    ("id", Value::Needed, |d, v| field(d, v, Property::IpId, 16)),
    ("ip_proto", Value::Needed, packet::ip_proto),
    ("l3_proto", Value::Needed, packet::l3_proto),
    ("ipopts", Value::Needed, packet::ipopts),
    ("iprep", Value::Needed, datasets::iprep),
    ("sameip", Value::None, |d, _| packet::test(d, Condition::SameAddress)),
    ("fragbits", Value::Needed, packet::fragbits),
    ("fragoffset", Value::Needed, |d, v| field(d, v, Property::FragmentOffset, 16)),
    ("tcp.flags flags", Value::Needed, packet::flags),
    ("tcp.seq seq", Value::Needed, |d, v| field(d, v, Property::Seq, 32)),
    ("tcp.ack ack", Value::Needed, |d, v| field(d, v, Property::Ack, 32)),
    ("tcp.window window", Value::Needed, |d, v| field(d, v, Property::Window, 16)),
    ("tcp.mss", Value::Needed, |d, v| field(d, v, Property::Mss, 16)),
    ("tcp.wscale", Value::Needed, |d, v| field(d, v, Property::WindowScale, 8)),
    ("itype", Value::Needed, |d, v| field(d, v, Property::IcmpType, 8)),
    ("icode", Value::Needed, |d, v| field(d, v, Property::IcmpCode, 8)),
    ("icmp_id", Value::Needed, |d, v| field(d, v, Property::IcmpId, 16)),
    ("icmp_seq", Value::Needed, |d, v| field(d, v, Property::IcmpSeq, 16)),
    ("icmpv6.mtu", Value::Needed, |d, v| field(d, v, Property::IcmpMtu, 32)),
    ("vlan.id", Value::Needed, packet::vlan_id),
    ("vlan.layers", Value::Needed, |d, v| field(d, v, Property::VlanLayers, 8)),
    ("ether.hdr", Value::None, |d, _| packet_part(d, PacketPart::Ethernet)),
    ("ipv4.hdr", Value::None, |d, _| packet_part(d, PacketPart::Ipv4)),
    ("ipv6.hdr", Value::None, |d, _| packet_part(d, PacketPart::Ipv6)),
    ("tcp.hdr", Value::None, |d, _| packet_part(d, PacketPart::Tcp)),
    ("udp.hdr", Value::None, |d, _| packet_part(d, PacketPart::Udp)),
    ("icmpv4.hdr", Value::None, |d, _| packet_part(d, PacketPart::Icmpv4)),
    ("icmpv6.hdr", Value::None, |d, _| packet_part(d, PacketPart::Icmpv6)),
    ("ip.src", Value::None, |d, _| packet_part(d, PacketPart::SourceAddress)),
    ("ip.dst", Value::None, |d, _| packet_part(d, PacketPart::DestinationAddress)),
    ("ipv4-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV4, None)),
    ("tcpv4-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV4, Some(TCP))),
    ("tcpv6-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV6, Some(TCP))),
    ("udpv4-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV4, Some(UDP))),
    ("udpv6-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV6, Some(UDP))),
    ("icmpv4-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV4, Some(ICMP))),
    ("icmpv6-csum", Value::Needed, |d, v| checksum(d, v, Traits::IPV6, Some(ICMPV6))),
];

const FLOWS: &[Keyword] = &[
    ("flow", Value::Needed, packet::flow),
    ("flow.age", Value::Needed, |d, v| flow_number(d, v, Property::FlowAge)),
    ("flow.pkts", Value::Needed, |d, v| flow_total(d, v, Property::FlowPackets)),
    ("flow.bytes", Value::Needed, |d, v| flow_total(d, v, Property::FlowBytes)),
    ("flow.pkts_toserver", Value::Needed, |d, v| flow_number(d, v, Property::FlowPackets(ToServer))),
    ("flow.pkts_toclient", Value::Needed, |d, v| flow_number(d, v, Property::FlowPackets(ToClient))),
    ("flow.bytes_toserver", Value::Needed, |d, v| flow_number(d, v, Property::FlowBytes(ToServer))),
    ("flow.bytes_toclient", Value::Needed, |d, v| flow_number(d, v, Property::FlowBytes(ToClient))),
    ("stream_size", Value::Needed, packet::stream_size),
    ("app-layer-protocol", Value::Needed, packet::app_layer_protocol),
    ("flowbits", Value::Needed, state::flowbits),
    ("flowint", Value::Needed, state::flowint),
    ("flowvar", Value::Needed, |d, v| state::variable(d, v, TextScope::Flow)),
    ("pktvar", Value::Needed, |d, v| state::variable(d, v, TextScope::Packet)),
    ("xbits", Value::Needed, state::xbits),
    ("hostbits", Value::Needed, state::hostbits),
];

const FILES: &[Keyword] = &[
    ("filename", Value::Needed, |d, v| buffers::file_text(d, v, "file.name", Vec::new())),
    ("fileext", Value::Needed, buffers::fileext),
    ("filemagic", Value::Needed, |d, v| buffers::file_text(d, v, "file.data", vec![Transform::Magic])),
    ("file.magic", Value::None, buffers::file_magic),
    ("filemd5", Value::Needed, |d, v| datasets::file_hashes(d, v, "file.md5", 16)),
    ("filesha1", Value::Needed, |d, v| datasets::file_hashes(d, v, "file.sha1", 20)),
    ("filesha256", Value::Needed, |d, v| datasets::file_hashes(d, v, "file.sha256", 32)),
];

const EVENTS: &[Keyword] = &[
    ("app-layer-event", Value::Needed, buffers::event),
    ("decode-event engine-event", Value::Needed, |d, v| {
        packet::event(d, events::WHOLE_PACKET, unquoted(v).trim_start_matches("decoder."))
    }),
    ("stream-event", Value::Needed, |d, v| packet::event(d, events::STREAM, unquoted(v))),
];

const OUTPUTS: &[Keyword] = &[
    ("tag", Value::Needed, outputs::tag),
    ("config", Value::Needed, outputs::config),
    ("tls.store tls_store", Value::None, outputs::tls_store),
    ("filestore", Value::Optional, outputs::filestore),
];

/// They change no result in Suricata either.
const WITHOUT_EFFECT: &[Keyword] =
    &[("prefilter", Value::None, |_, _| Ok(())), ("rawbytes", Value::None, |_, _| Ok(()))];

const GROUPS: [(&str, &[Keyword]); 10] = [
    ("Description", DESCRIPTION),
    ("Outcome", OUTCOME),
    ("Payload and buffers", PAYLOAD),
    ("Transforms", TRANSFORMS),
    ("Packet headers", HEADERS),
    ("Flows and state", FLOWS),
    ("Files", FILES),
    ("Events", EVENTS),
    ("Logs and stores", OUTPUTS),
    ("Hints that change no result", WITHOUT_EFFECT),
];

const REFUSED: [(&[&str], &str); 4] = [
    (&["lua", "luajit", "luaxform"], "Lua scripts are not supported"),
    (&["geoip"], "there is no GeoIP database; list the networks in a variable instead"),
    (
        &["flow.rate", "flow.elephant"],
        "the rates of flows are not tracked; test `flow.bytes` and `flow.age` instead",
    ),
    (&["nfq_set_mark"], "packets do not pass through NFQUEUE"),
];

static BY_NAME: LazyLock<AHashMap<&str, &Keyword>> = LazyLock::new(|| {
    let keywords = GROUPS.iter().flat_map(|group| group.1);
    keywords.flat_map(|keyword| keyword.0.split(' ').map(move |name| (name, keyword))).collect()
});

fn is_public(keyword: &&AppKeyword) -> bool {
    keyword.predicate.is_some() || keyword.field_among(ProtocolSet::ANY).kind != Kind::Hidden
}

pub fn exists(name: &str) -> bool {
    BY_NAME.contains_key(name) || AppKeyword::named(name).filter(is_public).is_some()
}

pub fn apply(draft: &mut Draft, name: &str, value: Option<&str>) -> Parsed {
    let outcome = if let Some(&&(_, takes, apply)) = BY_NAME.get(name) {
        match (takes, value.unwrap_or_default()) {
            (Value::Needed, "") => Err("it needs a value after a colon".into()),
            (Value::None, value) if !value.is_empty() => Err("it takes no value".into()),
            (_, value) => apply(draft, value),
        }
    } else if let Some(keyword) = AppKeyword::named(name).filter(is_public) {
        buffers::of_protocol(draft, keyword, value.unwrap_or_default())
    } else if name.contains(|c: char| c.is_ascii_uppercase()) {
        return apply(draft, &name.to_ascii_lowercase(), value);
    } else if let Some((_, why)) = REFUSED.iter().find(|(names, _)| names.contains(&name)) {
        Err((*why).into())
    } else {
        let own = GROUPS.iter().flat_map(|group| group.1).flat_map(|keyword| keyword.0.split(' '));
        return Err(unknown(
            "keyword",
            name,
            own.chain(AppKeyword::all().filter(is_public).map(|known| known.name)),
        ));
    };
    outcome.map_err(|cause| format!("{name}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::ProtocolId;

    fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
        names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn the_manual_lists_every_keyword_and_event() {
        let mut tables = String::from("| Group | Keywords |\n|---|---|\n");
        for (group, keywords) in GROUPS {
            tables +=
                &format!("| {group} | {} |\n", listed(keywords.iter().flat_map(|entry| entry.0.split(' '))));
        }
        tables += &format!("| Refused | {} |\n", listed(REFUSED.iter().flat_map(|entry| entry.0).copied()));
        tables += "\n| Protocol | Keywords | Frames | Events |\n|---|---|---|---|\n";
        for id in ProtocolId::all() {
            let fields = id.get().fields;
            let is_own = |keyword: &&AppKeyword| keyword.field(id).is_some_and(|(field, _)| field > 0);
            let keywords = AppKeyword::all().filter(is_public).filter(is_own).map(|keyword| keyword.name);
            let frames = fields.iter().filter(|field| field.kind == Kind::Frame).map(|field| field.name());
            let events = match fields.first().map(|field| field.kind) {
                Some(Kind::Number(events)) => events,
                _ => &[],
            };
            let lists = [listed(keywords), listed(frames), listed(events.iter().map(|event| event.0))];
            tables += &format!("| {} | {} |\n", id.get().name(), lists.join(" | "));
        }
        tables += "\n| Layer | Events |\n|---|---|\n";
        for layer in events::names().collect::<Vec<_>>().chunk_by(|a, b| a.0 == b.0) {
            tables += &format!("| {} | {} |\n", layer[0].0, listed(layer.iter().map(|event| event.1)));
        }
        tables += "\n| Event that cannot arise | Why |\n|---|---|\n";
        for (event, why) in events::IMPOSSIBLE.iter().chain(&crate::app::IMPOSSIBLE_EVENTS) {
            tables += &format!("| `{event}` | {why} |\n");
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/rules.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let (prose, written) = manual.split_at(manual.find("| Group |").unwrap());
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(path, [prose, &tables].concat()).unwrap();
        }
        assert!(written == tables, "docs/rules.md is stale; run this test with UPDATE_DOCS=1");
    }
}
