//! What the targets that run the whole pipeline share.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use xskfw::config::{self, Config};
use xskfw::detect::{LoadOptions, Loaded, Mode, RuleSet, load_text};
use xskfw::model::Timestamp;
use xskfw::pipeline::{Frame, Origin, Pipeline};

const INLINE: Mode = Mode { blocking: true, live: false };
const SETTINGS: [&str; 3] = [
    "flows.max=64",
    "stream.midstream=true",
    "eve.types=['drop','flow','packet','stored','http','dns','tls','smb']",
];

static CONFIG: LazyLock<Config> =
    LazyLock::new(|| config::load(None, &SETTINGS.map(String::from)).expect("the settings are valid"));

pub fn load(text: &[u8]) -> Option<Loaded> {
    load_text(text, &CONFIG, &LoadOptions { mode: INLINE, extra_home_net: Vec::new() }).ok()
}

/// Each frame comes with the milliseconds since the one before.
pub fn replay(rules: &Arc<RuleSet>, frames: impl Iterator<Item = (u16, Vec<u8>)>) {
    let mut pipeline = Pipeline::standalone(&CONFIG, INLINE, rules.clone()).expect("there is memory");
    let mut now = Timestamp::from_secs(1000);
    for (pause, mut bytes) in frames {
        now = now + Duration::from_millis(pause.into());
        pipeline.process(&mut [Frame::new(&mut bytes, Origin::default(), now)]);
        pipeline.maintain(now);
    }
    while pipeline.finish(now) {}
}

/// From the client of one connection to port 80, or else from its server.
pub fn packet(is_request: bool, protocol: u8, transport: &[u8]) -> Vec<u8> {
    let mut ends = [([10, 0, 0, 1], [156, 64]), ([192, 0, 2, 7], [0, 80])];
    ends.rotate_left((!is_request).into());
    let len = (24 + transport.len() as u16).to_be_bytes();
    let ip = [0x45, 0, len[0], len[1], 0, 0, 0, 0, 64, protocol, 0, 0];
    let mut frame =
        [&[2; 12][..], &[8, 0], &ip, &ends[0].0, &ends[1].0, &ends[0].1, &ends[1].1, transport].concat();
    if let Ok(headers) = xskfw::wire::Headers::decode_ip(&frame, 14, false) {
        xskfw::wire::checksum::fill_ipv4(&mut frame, 14);
        xskfw::wire::checksum::fill_transport(&mut frame, &headers);
    }
    frame
}
