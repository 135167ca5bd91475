use std::net::IpAddr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::model::*;

fn alert() -> Alert {
    let address = |text: &str| Address::from(text.parse::<IpAddr>().unwrap());
    let time = Timestamp(1_700_000_000_000_123_999);
    Alert {
        time,
        signature: Arc::new(Signature {
            gid: 1,
            sid: 7,
            rev: 2,
            message: "two\nlines".into(),
            category: None,
            priority: 3,
            metadata: "tag b, created_at 2020_01_01,tag a".into(),
        }),
        action: AlertAction::Blocked,
        tuple: Tuple {
            src: address("2001:db8::1"),
            dst: address("2001:db8::2"),
            src_port: 80,
            dst_port: 1024,
            protocol: protocol::TCP,
            ipv6: true,
        },
        icmp: None,
        vlans: [5, 0],
        flow: Some(FlowSummary {
            id: 9,
            start: time,
            direction: Direction::ToClient,
            packets: [1, 2],
            bytes: [3, 4],
        }),
        app_proto: Some("http"),
        details: [("tx_id", 0)].into_iter().collect(),
        findings: Default::default(),
        source: AlertSource::Port(0),
    }
}

#[test]
fn appends_whole_lines_in_both_formats() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let mut logs = Logs::open(folder.path(), &Eve::default(), vec!["eth0".into()]).unwrap();
        logs.clock = Clock::new(TimeZone::fixed(jiff::tz::offset(2)));
        logs.write_alert(&alert()).unwrap();
    }
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let line = "11/15/2023-00:13:20.000123  [Drop] [**] [1:7:2] two\\nlines [**] [Classification: (null)] \
        [Priority: 3] {TCP} 2001:0db8:0000:0000:0000:0000:0000:0001:80 -> \
        2001:0db8:0000:0000:0000:0000:0000:0002:1024\n";
    assert_eq!(read("fast.log"), line.repeat(2));
    let record: Value = serde_json::from_str(read("eve.json").lines().nth(1).unwrap()).unwrap();
    assert_eq!(record["timestamp"], "2023-11-15T00:13:20.000123+0200");
    assert_eq!(record["alert"]["action"], "blocked");
    assert_eq!(record["alert"]["metadata"], json!({"created_at": ["2020_01_01"], "tag": ["b", "a"]}));
    assert_eq!(
        [&record["in_iface"], &record["vlan"], &record["tx_id"]],
        [&json!("eth0"), &json!([5]), &json!(0)]
    );
    assert_eq!(record["flow"]["dest_port"], 80);
}

#[test]
fn protocols_have_their_names() {
    let names = [17, 47, 58, 112, 132, 200].map(|number| protocol_name(number, "PROTO:"));
    assert_eq!(names, ["UDP", "GRE", "IPv6-ICMP", "VRRP", "SCTP", "PROTO:200"]);
}

#[test]
fn an_unusable_folder_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = Logs::open(file.path(), &Eve::default(), Vec::new()).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()), "{error}");
}

#[test]
fn community_ids_are_suricatas() {
    let id = |src: &str, dst: &str, protocol, icmp| {
        let [src, dst] = [src, dst].map(|end| end.parse::<std::net::SocketAddr>().unwrap());
        let (src_port, dst_port, ipv6) = (src.port(), dst.port(), src.is_ipv6());
        let tuple = Tuple { src: src.ip().into(), dst: dst.ip().into(), src_port, dst_port, protocol, ipv6 };
        let (mut format, mut line) = (eve::Format::new(Vec::new(), 0), Vec::new());
        format.alert(&mut line, &Alert { tuple, icmp, ..alert() }, &mut Clock::new(TimeZone::UTC));
        serde_json::from_slice::<Value>(&line).unwrap()["community_id"].take()
    };
    assert_eq!(id("10.2.38.178:49608", "48.2.39.48:80", 6, None), "1:7URuaO5v0JowY0C0GD75pDL1mLw=");
    assert_eq!(id("48.2.39.48:80", "10.2.38.178:49608", 6, None), "1:7URuaO5v0JowY0C0GD75pDL1mLw=");
    assert_eq!(id("10.0.0.2:0", "10.0.0.1:0", 1, Some((8, 0))), "1:E5tNYkCqpM09ZPfoLcq+JJj0QuQ=");
    assert_eq!(id("10.0.0.1:0", "10.0.0.2:0", 1, Some((0, 0))), "1:E5tNYkCqpM09ZPfoLcq+JJj0QuQ=");
    assert_eq!(id("[fd00::2]:5", "[fd00::1]:6", 17, None), "1:V+SrXCMddKFaujjgxwgytifGXDk=");
}

#[test]
fn half_a_line_from_a_crash_spoils_no_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "one\ntw").unwrap();
    for _ in 0..2 {
        let mut log = super::LogFile::open(file.path().into()).unwrap();
        log.add(|line| line.extend(b"more\n")).and_then(|()| log.flush()).unwrap();
    }
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "one\ntw\nmore\nmore\n");
}
