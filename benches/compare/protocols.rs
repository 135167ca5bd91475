//! A replay for each protocol, beside Suricata: copies of one capture, and a rule that reads it.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::contender::Contender;
use crate::made;
use crate::replay::{SHARED, compare_on, mix};
use crate::report::Samples;

/// The protocol, the conformance case that lends its capture, and rules of which the first matches there.
#[rustfmt::skip]
const REPLAYS: &[(&str, &str, &[&str])] = &[
    ("http2", "http2-host", &[r#"http.host; content:"play.google";"#]),
    ("quic", "quic-ietf", &[r#"quic.sni; content:"msquic";"#]),
    ("smb", "smb2-03-rule", &[r#"file.data; content:"%PDF-1.5";"#]),
    ("dcerpc", "dcerpc--dcerpc-dce-stub-data", &[r#"flow:to_server; dcerpc.stub_data; content:"|09 00 00 00|";"#]),
    ("smtp", "smtp-keywords", &[r#"file.data; content:"Version 4.9";"#]),
    ("ftp", "detect-ftp--ftp-mode-02", &[r#"content:"RETR resume";"#, "ftpbounce;"]),
    ("krb5", "bug-8278-krb5-03", &["krb5_err_code:25;"]),
    ("dhcp", "dhcp-eve-extended", &["dhcp.leasetime:<7200;"]),
    ("ntp", "ntp-keywords", &[r#"content:"LOCL";"#, "app-layer-event:ntp.malformed_data;"]),
    ("snmp", "snmp-community", &[r#"snmp.community; content:"R0_C";"#]),
    ("sip", "sip-method", &[r#"sip.method; content:"REGISTER";"#]),
    ("tftp", "output-eve-tftp-01", &[r#"content:"rfc1350";"#]),
    ("ike", "ikev1-rules", &[r#"ike.vendor; content:"4a131c81";"#]),
    ("nfs", "nfs4-01", &["flow:to_server; nfs.version:4;"]),
];
/// Enough alerts to show that both engines read the same, and too few for the log to be what is measured.
const FEW: &str = "threshold: type limit, track by_rule, count 100, seconds 86400;";

/// For the protocols that have no long capture: the port, what writes a connection, and the rules.
#[rustfmt::skip]
const MADE_UP: &[(&str, u16, Turns, &[&str])] = &[
    ("mqtt", 1883, mqtt, &[r#"mqtt.publish.topic; content:"door/7";"#]),
    ("rdp", 3389, rdp, &[r#"flow:to_server; content:"mstshash=admin";"#]),
    ("websocket", 80, websocket, &[
        r#"requires:version >= 8; websocket.payload; content:"price 39,";"#,
        r#"requires:version < 8; flow:to_client; content:"price 39,";"#,
    ]),
];

/// The client's and the server's, by turns.
type Turns = fn() -> Vec<Vec<u8>>;

fn mqtt() -> Vec<Vec<u8>> {
    let mut turns = vec![b"\x10\x12\0\x04MQTT\x04\x02\0\x3c\0\x06sensor".into(), b"\x20\x02\0\0".into()];
    for number in 1..=40 {
        let topic = format!("site/door/{number:<2}");
        turns.push([b"\x32\x74\0\x0c", topic.as_bytes(), &[0, number], &[b'x'; 100]].concat());
        turns.push(vec![0x40, 2, 0, number]);
    }
    turns
}

/// The opening of a session with RDP's own encryption, and then updates of the screen.
fn rdp() -> Vec<Vec<u8>> {
    let packet = |body: &[u8]| [&[3, 0], &(body.len() as u16 + 4).to_be_bytes(), body].concat();
    let data = |len| packet(&[&b"\x02\xf0\x80\x68"[..], &vec![0x55; len]].concat());
    let request = packet(b"\x26\xe0\0\0\0\0\0Cookie: mstshash=admin\r\n\x01\0\x08\0\0\0\0\0");
    let confirm = packet(b"\x0e\xd0\0\0\x12\x34\0\x02\0\x08\0\0\0\0\0");
    [request, confirm].into_iter().chain((0..10).flat_map(|_| [data(40), data(1200)])).collect()
}

fn websocket() -> Vec<Vec<u8>> {
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let opening = [
        format!("GET /feed HTTP/1.1\r\nHost: a\r\n{upgrade}"),
        format!("HTTP/1.1 101 Switching\r\n{upgrade}"),
    ];
    let exchange = |number| {
        [
            [&b"\x81\x94mask"[..], &[b'q'; 20]].concat(),
            [b"\x81\x78", format!("{:120}", format!("price {number},")).as_bytes()].concat(),
        ]
    };
    opening.map(Vec::from).into_iter().chain((0..40).flat_map(exchange)).collect()
}

pub fn compare() -> Result<Vec<(String, Samples)>> {
    let (mut tables, mut replays, work) = (Vec::new(), Vec::new(), tempfile::tempdir()?);
    for &(protocol, case, tests) in REPLAYS {
        let folder = tempfile::tempdir()?;
        let lent = Path::new(SHARED).join("conformance/cases").join(case).join("input.pcap");
        fs::copy(lent, folder.path().join("a.pcap"))?;
        replays.push((protocol, mix(protocol, folder.path(), &["--megabytes", "100"])?, tests));
    }
    for &(protocol, port, turns, tests) in MADE_UP {
        let (capture, turns) = (work.path().join(protocol), turns());
        made::write(&capture, (60, made::LINE_RATE), port, |out| out.converse(&turns))?;
        replays.push((protocol, capture, tests));
    }
    for (protocol, capture, tests) in replays {
        // Suricata 7 has no parser for WebSocket, so it is given a rule on the stream, under the same sid.
        let header = if protocol == "websocket" { "tcp" } else { protocol };
        let rule = |(test, sid)| format!("alert {header} any any -> any any ({test} {FEW} sid:{sid};)\n");
        let rules: String =
            tests.iter().zip((0..).map(|at| if header == protocol { at + 1 } else { 1 })).map(rule).collect();
        let measured = compare_on(&rules, &[(protocol, capture)], &[Contender::SuricataReplay])?;
        tables.extend(measured.into_iter().filter(|(title, _)| title != "loading").take(1));
    }
    Ok(tables)
}
