//! EVE beside Suricata's, field by field, on a capture of real programs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::Value;
use xskfw::lab::{Lab, Layout, SERVER, WebServer, Wiring};

use crate::support::*;

const TYPES: [&str; 7] = ["alert", "drop", "flow", "http", "dns", "tls", "ssh"];
const RULES: &str = r#"
alert http any any -> any any (msg:"A page"; http.uri; content:"/page"; classtype:policy-violation; metadata:kind page; sid:1; rev:2;)
alert dns any any -> any any (msg:"A name"; dns.query; content:"example"; sid:2;)
drop udp any any -> any 5001 (msg:"A datagram"; content:"unwanted"; sid:3;)
alert tls any any -> any any (ja3.string; content:"none"; ja3.hash; content:"00000000000000000000000000000000"; sid:4;)
alert tls any any -> any any (ja3s.string; content:"none"; ja3s.hash; content:"00000000000000000000000000000000"; sid:5;)
"#;
const SURICATA: &str = "%YAML 1.1
---
app-layer:
  protocols:
    tls: { enabled: yes, ja3-fingerprints: yes }
    ssh: { enabled: yes, hassh: yes }
outputs:
  - eve-log:
      enabled: yes
      filename: eve.json
      community-id: true
      types:
        - alert
        - drop: { alerts: no, flows: all }
        - flow
        - http: { extended: yes }
        - dns
        - tls: { extended: yes }
        - ssh
";
/// By record, or for all: the fields that docs/logs.md says differ.
const DIFFERENCES: &[(&str, &[&str])] = &[
    ("", &["/flow_id"]),
    ("flow", &["/flow/end", "/flow/path", "/tcp/tcp_flags", "/tcp/ts_max", "/tcp/tc_max"]),
    ("flow", &["/tcp/syn", "/tcp/ack", "/tcp/psh", "/tcp/fin", "/tcp/rst"]),
    ("tls", &["/timestamp", "/pcap_cnt"]),
    ("ssh", &["/timestamp", "/pcap_cnt", "/pkt_src"]),
];

fn talk(lab: &Lab) -> Result<()> {
    let _web = WebServer::start(&lab.server, 80)?;
    for server in SERVER.both() {
        fetch(&lab.client, server, "/page?id=7")?;
        assert!(pings(&lab.client, server)?);
    }

    let dns = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 53)?;
    let question = b"\x03www\x07example\x03com\0\0\x01\0\x01";
    dns.client.send(&[b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0", &question[..]].concat())?;
    let answers =
        b"\xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x02\xc0\x10\xc0\x10\0\x01\0\x01\0\0\x01\x2c\0\x04\xc0\0\x02\x01";
    let answer = [b"\x12\x34\x81\x80\0\x01\0\x02\0\0\0\0", &question[..], answers].concat();
    dns.server.send_to(&answer, dns.server.recv_from(&mut [0; 512])?.1)?;
    let unwanted = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    unwanted.client.send(b"unwanted")?;

    let listener = lab.server.enter(|| TcpListener::bind((SERVER.ipv4, 22)))?;
    let mut ends = [lab.client.enter(|| TcpStream::connect((SERVER.ipv4, 22)))?, listener.accept()?.0];
    for banner in ["SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", "SSH-2.0-dropbear_2022.83\r\n"] {
        ends[0].write_all(banner.as_bytes())?;
        ends[1].read_exact(&mut vec![0; banner.len()])?;
        ends.reverse();
    }
    drop(ends);

    let key = "-keyout /run/key -out /run/key -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
    lab.server.run(&format!("openssl req -x509 {key} -subj '/O=Example/CN=www.example.com'"))?;
    let mut server = lab.server.start("openssl s_server -www -accept 443 -cert /run/key")?;
    server.wait_for("ACCEPT")?;
    for version in ["1.2", "1.3"] {
        let name = format!("--resolve www.example.com:443:{} https://www.example.com", SERVER.ipv4);
        lab.client.run(&format!("curl --silent --insecure --noproxy '*' --tls-max {version} {name}"))?;
    }
    Ok(())
}

fn flatten(at: String, value: &Value, fields: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(object) => {
            object.iter().for_each(|(key, value)| flatten(format!("{at}/{key}"), value, fields))
        }
        other => drop(fields.insert(at, other.clone())),
    }
}

/// Each record's fields, under a name that says what it is about.
fn records(lab: &Lab, command: &str, folder: &str) -> Result<BTreeMap<String, BTreeMap<String, Value>>> {
    let arguments = "-r /run/talk.pcap -S /run/eve.rules --simulate-ips -k none";
    lab.firewall.run(&format!("mkdir {folder}; {command} {arguments} -l {folder}"))?;
    let mut all = BTreeMap::new();
    for line in lab.firewall.read(&format!("{folder}/eve.json"))?.lines() {
        let (record, mut fields): (Value, _) = (serde_json::from_str(line)?, BTreeMap::new());
        flatten(String::new(), &record, &mut fields);
        let kind = record["event_type"].as_str().unwrap();
        let excused =
            DIFFERENCES.iter().filter(|(of, _)| ["", kind].contains(of)).flat_map(|(_, names)| *names);
        excused.for_each(|name| fields.retain(|field, _| !field.starts_with(name)));
        // Of a flow that is dropped at once, only Suricata says that it found no protocol.
        fields.retain(|field, value| field != "/app_proto" || value != "failed");
        let name =
            format!("{kind} {} {} {}", record["dest_port"], record["community_id"], record["dns"]["type"]);
        assert!(all.insert(name, fields).is_none(), "a second {line}");
    }
    Ok(all)
}

#[test]
fn every_kind_of_record_has_suricatas_fields_and_values() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let filter = "tcp or udp or icmp or (icmp6 and ip6[40] < 130)";
    let mut capture = daemon.command(&format!("capture --iface lan -w /run/talk.pcapng {filter}"))?;
    capture.wait_for("listening")?;
    talk(&lab)?;
    capture.signal(Signal::SIGINT)?;
    capture.finish()?;
    lab.firewall.run("tcpdump -r /run/talk.pcapng -w - >/run/talk.pcap")?;
    lab.firewall.write("/run/eve.rules", RULES)?;
    lab.firewall.write("/run/suricata.yaml", SURICATA)?;

    let ours = records(&lab, &format!("{BINARY} --set 'eve.types={TYPES:?}'"), "/run/ours")?;
    let theirs = records(&lab, "suricata -c /run/suricata.yaml --runmode single", "/run/theirs")?;
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    assert!(TYPES.iter().all(|kind| ours.keys().any(|name| name.starts_with(kind))), "{:?}", ours.keys());
    let mut differences = String::new();
    for ((name, ours), theirs) in ours.iter().zip(theirs.values()) {
        for field in BTreeSet::from_iter(ours.keys().chain(theirs.keys())) {
            let [ours, theirs] = [ours, theirs].map(|fields| fields.get(field).unwrap_or(&Value::Null));
            if ours != theirs {
                differences += &format!("{name}: {field} is {ours}, and Suricata's {theirs}\n");
            }
        }
    }
    assert!(differences.is_empty(), "{differences}");
    Ok(())
}
