//! Sends any frames through the pipeline. Nothing may panic or hang.
//!
//! An input is pieces: each a byte of options, a byte of length, and the data. The options give the pause before
//! it, and say whether it is a whole frame, or the rest of a packet of one flow after its ports.
#![no_main]

mod engine;

use std::sync::LazyLock;

use xskfw::detect::Loaded;

/// They make every stage of inspection run.
const RULES: &str = r#"
alert pkthdr any any -> any any (decode-event:ipv4.trunc_pkt; sid:1;)
alert tcp any any -> any any (stream-event:fin_syn; sid:2;)
alert ip any any -> any any (ttl:1; ipv4.hdr; content:"|46|"; ipopts:any; tag:host; sid:3;)
alert ip any any -> any any (itype:>0; icmp_id:>0; sid:4;)
alert ip any any -> any any (tcp.mss:>0; tcpv4-csum:invalid; vlan.id:7; sid:5;)
drop ip any any -> any any (content:"a"; byte_jump:1,0,relative; content:"zz"; within:9; sid:6;)
alert tcp-pkt any any -> any any (content:"old"; replace:"new"; tag:session; sid:7;)
alert http any any -> any any (file.data; content:"x"; filestore; flowbits:set,a; sid:8;)
alert dns any any -> any any (dns.query; content:"a"; threshold:type both, track by_src, count 2, seconds 9; sid:9;)
reject ip any any -> any any (flowbits:isset,a; pcre:"/a.+b/"; sid:10;)
alert ip any any -> any any (app-layer-event:applayer_mismatch_protocol_both_directions; sid:11;)
"#;

static LOADED: LazyLock<Loaded> = LazyLock::new(|| {
    engine::load(RULES.as_bytes()).filter(|loaded| loaded.problems.is_empty()).expect("the rules are valid")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut pieces = input;
    let frames = std::iter::from_fn(|| {
        let (&[options, len], rest) = pieces.split_first_chunk()?;
        let data;
        (data, pieces) = rest.split_at(rest.len().min(len.into()));
        let frame = match options >> 1 & 3 {
            0 => [&[2; 12], data].concat(),
            1 => engine::packet(options & 1 == 0, 17, data),
            _ => engine::packet(options & 1 == 0, 6, data),
        };
        Some((1 << (options >> 4), frame))
    });
    engine::replay(&LOADED.rules, frames);
});
