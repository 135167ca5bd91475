//! `xskfw -r` on captures of every link type and tunnel, and the logs that it writes.

use std::fs;
use std::process::Command;

use etherparse::{IpNumber, PacketBuilder};
use serde_json::{Value, json};

use crate::traffic::{Talk, datagram};

const XSKFW: &str = env!("CARGO_BIN_EXE_xskfw");
const ETHERNET: u32 = 1;
const RULE: &str = r#"drop http any any -> any any (http.uri; content:"/attack"; sid:1;)"#;

/// Replays the packets and returns one of the logs.
fn replay(
    (engine, options): (&str, &[&str]),
    link: u32,
    packets: &[Vec<u8>],
    rules: &str,
    log: &str,
) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut capture = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, link].map(u32::to_le_bytes).concat();
    for (packet, micros) in packets.iter().zip(1..) {
        let len = packet.len() as u32;
        capture.extend([1_700_000_000, micros, len, len].map(u32::to_le_bytes).concat());
        capture.extend(packet);
    }
    fs::write(folder.path().join("in.pcap"), capture).unwrap();
    fs::write(folder.path().join("test.rules"), format!("{rules}\n")).unwrap();
    let arguments = ["-r", "in.pcap", "-S", "test.rules", "-l", ".", "--simulate-ips"];
    let output = Command::new(engine)
        .args(arguments)
        .args(options)
        .current_dir(&folder)
        .env("TZ", "UTC")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::read_to_string(folder.path().join(log)).unwrap()
}

fn alerts(link: u32, packets: &[Vec<u8>], rules: &str) -> Vec<Value> {
    let log = replay((XSKFW, &[]), link, packets, rules, "eve.json");
    let records = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    records.filter(|record| record["event_type"] == "alert").collect()
}

/// Gives each IP packet of a request that is cut in two to `carry`.
fn assert_blocked(name: &str, link: u32, carry: impl Fn(&[u8]) -> Vec<u8>) {
    let talk = Talk::open().ask("GET /att").ask("ack HTTP/1.1\r\nHost: a\r\n\r\n");
    let packets: Vec<_> = talk.frames.iter().map(|frame| carry(&frame[14..])).collect();
    let found: Vec<_> = alerts(link, &packets, RULE)
        .iter()
        .map(|alert| json!([alert["pcap_cnt"], alert["src_ip"], alert["alert"]["action"]]))
        .collect();
    assert_eq!(found, [json!([5, "10.0.0.1", "blocked"])], "{name}");
}

fn ethernet(rest: &[u8]) -> Vec<u8> {
    [&[2; 12], rest].concat()
}

#[test]
fn reads_every_link_type_and_shim() {
    for (name, link, header) in [
        ("raw IP", 101, vec![]),
        ("loopback", 0, vec![2, 0, 0, 0]),
        ("cooked", 113, [&[0; 14][..], &[8, 0]].concat()),
        ("cooked 2", 276, [&[8, 0][..], &[0; 18]].concat()),
        ("PPP", 9, vec![0xff, 3, 0, 0x21]),
        ("two VLANs", ETHERNET, ethernet(&[0x88, 0xa8, 0, 5, 0x81, 0, 0, 6, 8, 0])),
        ("MPLS", ETHERNET, ethernet(&[0x88, 0x47, 0, 1, 0, 9, 0, 2, 1, 9])),
        (
            "a pseudowire",
            ETHERNET,
            [ethernet(&[0x88, 0x47, 0, 2, 1, 9]), vec![0x4c; 12], vec![8, 0]].concat(),
        ),
    ] {
        assert_blocked(name, link, |packet| [&header, packet].concat());
    }
    assert_blocked("PPPoE", ETHERNET, |packet| {
        [&ethernet(&[0x88, 0x64, 0x11, 0, 0, 1, 0, packet.len() as u8 + 2, 0, 0x21]), packet].concat()
    });
}

#[test]
fn several_workers_write_what_one_does() {
    let mut packets = Vec::new();
    for host in 0..1500u16 {
        let [high, low] = host.to_be_bytes();
        let client = [10, 0, high, low];
        let talk = Talk::new(client, 40_000, 80).connect().ask("GET /mark HTTP/1.1\r\n\r\n");
        let mut error = Vec::new();
        let from_router = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 254], client, 64);
        from_router.icmpv4_raw(3, 4, [0; 4]).write(&mut error, &talk.frames[3][14..]).unwrap();
        packets.extend(talk.ask("GET /att").ask("ack HTTP/1.1\r\n\r\n").frames);
        packets.insert(packets.len() - 1, error);
    }
    let rules = format!(
        r#"{RULE}
        alert http any any -> any any (http.uri; content:"/mark"; flowbits:set,marked; sid:2;)
        alert icmp any any -> any any (itype:3; flowbits:isset,marked; sid:3;)"#
    );
    let [one, several] = [&[][..], &["--cpus", "0-2"]]
        .map(|options| replay((XSKFW, options), ETHERNET, &packets, &rules, "fast.log"));
    assert_eq!(one.lines().count(), 3 * 1500);
    assert!(one == several);
}

#[test]
fn looks_inside_every_tunnel() {
    let bridged = |header: &[u8]| [header, &ethernet(&[8, 0])].concat();
    for (name, protocol, port, header) in [
        ("IP in IP", 4, None, vec![]),
        ("GRE", 47, None, vec![0x20, 0, 8, 0, 0, 0, 0, 7]),
        ("ERSPAN", 47, None, bridged(&[0x10, 0, 0x88, 0xbe, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0])),
        ("VXLAN", 17, Some(4789), bridged(&[8, 0, 0, 0, 0, 0, 1, 0])),
        ("Geneve", 17, Some(6081), bridged(&[0, 0, 0x65, 0x58, 0, 0, 1, 0])),
    ] {
        for is_ipv6 in [false, true] {
            assert_blocked(name, ETHERNET, |packet| {
                let (link, carried) = (PacketBuilder::ethernet2([2; 6], [4; 6]), [&header, packet].concat());
                let ip =
                    if is_ipv6 { link.ipv6([0x20; 16], [0x21; 16], 9) } else { link.ipv4([1; 4], [2; 4], 9) };
                let mut frame = Vec::new();
                match port {
                    Some(port) => ip.udp(50_000, port).write(&mut frame, &carried).unwrap(),
                    None => ip.write(&mut frame, IpNumber(protocol), &carried).unwrap(),
                }
                frame
            });
        }
    }
}

#[test]
fn an_alert_has_its_protocols_metadata() {
    let talk = Talk::open()
        .ask("GET /a.txt HTTP/1.1\r\nHost: a.test\r\nUser-Agent: me\r\n\r\n")
        .answer("HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 6\r\n\r\nattack");
    let found = alerts(
        ETHERNET,
        &talk.frames,
        r#"alert http any any -> any any (file.data; content:"attack"; sid:1;)"#,
    );
    let http = json!({
        "hostname": "a.test", "url": "/a.txt", "http_user_agent": "me", "http_content_type": "text/plain",
        "http_method": "GET", "protocol": "HTTP/1.1", "status": 200, "length": 6,
    });
    assert_eq!(
        (&found[0]["http"], &found[0]["app_proto"], &found[0]["tx_id"]),
        (&http, &json!("http"), &json!(0))
    );
    assert_eq!(
        (&found[0]["files"][0]["filename"], &found[0]["files"][0]["size"]),
        (&json!("/a.txt"), &json!(6))
    );
}

fn fast_log(engine: &str) -> Vec<String> {
    let rules = r#"
alert udp any any -> any any (msg:"A \"quoted\"\; text"; content:"one"; classtype:trojan-activity; sid:1; rev:3;)
drop http any any -> any any (msg:"Blocked"; http.uri; content:"/attack"; priority:2; gid:7; sid:2;)
alert icmp any any -> any any (itype:128; sid:3;)
alert ip any any -> any any (msg:"Any protocol"; ttl:7; sid:4;)"#;
    let link = || PacketBuilder::ethernet2([2; 6], [4; 6]);
    let mut echo = Vec::new();
    let address = |last| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).octets();
    link().ipv6(address(1), address(2), 9).icmpv6_echo_request(1, 1).write(&mut echo, b"").unwrap();
    let mut packets = Talk::open().ask("GET /attack HTTP/1.1\r\nHost: a\r\n\r\n").frames;
    packets.extend([datagram(9, b"one"), echo]);
    for number in 0..=u8::MAX {
        packets.push(Vec::new());
        let ip = link().ipv4([1; 4], [2; 4], 7);
        ip.write(packets.last_mut().unwrap(), IpNumber(number), &[0; 40]).unwrap();
    }
    let mut lines: Vec<_> = replay((engine, &[]), ETHERNET, &packets, rules, "fast.log")
        .split_inclusive('\n')
        .map(String::from)
        .collect();
    // Suricata's threads write in any order.
    lines.sort();
    lines
}

#[test]
fn the_fast_log_is_suricatas_byte_for_byte() {
    let [ours, theirs] = [XSKFW, "suricata"].map(fast_log);
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    assert_eq!([ours.len(), theirs.len()], [259; 2]);
}

#[test]
fn a_broken_link_header_and_deep_nesting_raise_their_events() {
    let nest = |inner: Vec<u8>, _| {
        let mut outer = Vec::new();
        PacketBuilder::ipv4([1; 4], [2; 4], 9).write(&mut outer, IpNumber::IPV4, &inner).unwrap();
        outer
    };
    let sound = datagram(1, b"a").split_off(14);
    let mut routed = Vec::new();
    PacketBuilder::ipv4([1; 4], [2; 4], 9)
        .write(&mut routed, IpNumber::GRE, b"\x40\0\x08\0\0\0\0\0\0\0\0\x09")
        .unwrap();
    for (event, link, packet) in [
        ("sll.pkt_too_small", 113, vec![0; 9]),
        ("chdlc.pkt_too_small", 104, vec![0; 3]),
        ("ltnull.pkt_too_small", 0, vec![2; 3]),
        ("ltnull.unsupported_type", 0, vec![9; 30]),
        ("ipraw.invalid_ip_version", 101, vec![9; 30]),
        ("gre.version0_malformed_sre_hdr", 101, routed),
        ("too_many_layers", 101, (0..12).fold(sound.clone(), nest)),
    ] {
        let rule = format!("alert pkthdr any any -> any any (decode-event:{event}; sid:1;)");
        let counts =
            [alerts(link, &[packet], &rule).len(), alerts(101, &[nest(sound.clone(), 0)], &rule).len()];
        assert_eq!(counts, [1, 0], "{event}");
    }
}
