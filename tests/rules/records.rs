//! The EVE records besides alerts.

use serde_json::{Value, json};
use xskfw::output::Logs;

use crate::traffic::{Engine, INLINE, Talk, counted, datagram, handshake, settings};

/// What eve.json holds once the frames have passed and their flows have ended.
fn records(types: &str, rules: &str, frames: &[Vec<u8>]) -> Vec<Value> {
    records_in(tempfile::tempdir().unwrap().path(), types, rules, frames)
}

fn records_in(folder: &std::path::Path, types: &str, rules: &str, frames: &[Vec<u8>]) -> Vec<Value> {
    let types = format!("eve.types={types}");
    let mut engine = Engine::with(rules, &[&types], INLINE);
    let mut logs = Logs::open(folder, &settings(&[&types]).eve, Vec::new()).unwrap();
    engine.alerts(frames).iter().for_each(|alert| logs.write_alert(alert).unwrap());
    while engine.pipeline.finish(engine.now) {}
    engine.pipeline.output().events.iter().for_each(|event| logs.write_event(event).unwrap());
    logs.flush().unwrap();
    let text = std::fs::read_to_string(folder.join("eve.json")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn picked(records: &[Value], pointers: &[&str]) -> Value {
    let pick = |record: &Value| pointers.iter().map(|&at| record.pointer(at).cloned()).collect::<Value>();
    records.iter().map(pick).collect()
}

fn browsing() -> Talk {
    Talk::open()
        .ask("GET /one HTTP/1.1\r\nHost: a\r\n\r\nGET /two HTTP/1.1\r\nHost: a\r\n\r\n")
        .answer("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhiHTTP/1.1 404 No\r\nContent-Length: 0\r\n\r\n")
        .ask("GET /unanswered HTTP/1.1\r\nHost: a\r\nUser-Agent: \u{1b}[2J\"\r\n\r\n")
}

#[test]
fn each_transaction_has_one_record_without_any_rule() {
    let records = records("['http', 'flow']", "", &browsing().frames);
    assert_eq!(
        picked(&records, &["/event_type", "/dest_port", "/tx_id", "/http/url", "/http/status", "/app_proto"]),
        json!([
            ["http", 80, 0, "/one", 200, null],
            ["http", 80, 1, "/two", 404, null],
            ["http", 80, 2, "/unanswered", null, null],
            ["flow", 80, null, null, null, "http"],
        ])
    );
    assert_eq!(records[2]["http"]["http_user_agent"], "\u{1b}[2J\"");
    assert!(records.iter().all(|record| record["flow_id"] == records[0]["flow_id"]));
}

#[test]
fn only_the_chosen_types_are_written() {
    let rule = "drop http any any -> any any (http.uri; content:\"/unanswered\"; sid:1;)";
    let types = |types| picked(&records(types, rule, &browsing().frames), &["/event_type"]);
    assert_eq!(types("['alert']"), json!([["alert"]]));
    assert_eq!(types("['drop', 'dns']"), json!([["drop"]]));
}

#[test]
fn a_question_and_a_handshake_that_get_no_answer_are_logged() {
    let question = datagram(53, b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x07example\x03com\0\0\x01\0\x01");
    let dns = &records("['dns']", "", &[question])[0]["dns"];
    let expected = json!({"version": 2, "type": "query", "id": 0x1234, "rrname": "example.com", "rrtype": "A", "tx_id": 0, "opcode": 0});
    assert_eq!(*dns, expected);
    let ssh = records("['ssh']", "", &Talk::open().ask("SSH-2.0-Example_1\r\n").frames);
    assert_eq!(picked(&ssh, &["/ssh/client/software_version"]), json!([["Example_1"]]));
}

#[test]
fn a_handshake_that_is_broken_off_is_logged_once() {
    let banners = Talk::open().ask("SSH-2.0-scanner\r\n").answer("SSH-2.0-server\r\n");
    let closed = banners.send(0, "FA", b"").send(1, "FA", b"").send(0, "A", b"");
    let records = records("['ssh']", "", &closed.frames);
    assert_eq!(picked(&records, &["/ssh/client/software_version"]), json!([["scanner"]]));
}

#[test]
fn drops_show_their_packet_and_their_reason() {
    let rule = "drop tcp any any -> any 80 (flow:established,to_server; content:\"evil\"; sid:1;)";
    let records = records("['drop', 'flow']", rule, &Talk::open().ask("evil").answer("late").frames);
    assert_eq!(
        picked(&records[..2], &["/direction", "/drop/reason", "/drop/len", "/drop/tcpseq", "/drop/ack"]),
        json!([["to_server", "rules", 44, u32::MAX - 19, true], ["to_client", "flow drop", 44, 5001, true]])
    );
    assert_eq!(
        picked(
            &records[2..],
            &["/flow/action", "/flow/alerted", "/flow/pkts_toserver", "/flow/reason", "/tcp/state"]
        ),
        json!([["drop", true, 3, "shutdown", "established"]])
    );
}

#[test]
fn a_tag_logs_the_next_packets_of_its_flow_or_host() {
    let frames =
        [Talk::open().ask("evil").answer("a").answer("b").frames, vec![datagram(1, b"c"); 2]].concat();
    let protocols = |types, tag: &str| {
        let rule = format!(r#"alert tcp-pkt any any -> any any (content:"evil"; tag:{tag}; sid:1;)"#);
        picked(&records(types, &rule, &frames), &["/proto"]).to_string().replace(['[', ']', '"'], "")
    };
    assert_eq!(protocols("['packet']", "session"), "TCP,TCP,TCP");
    assert_eq!(protocols("['packet']", "session,2,packets"), "TCP,TCP");
    assert_eq!(protocols("['packet']", "host,4,packets,src"), "TCP,TCP,TCP,UDP");
    assert_eq!(protocols("['packet']", "host,9,seconds,dst"), "TCP,TCP,TCP,UDP,UDP");
    assert_eq!(protocols("['packet']", "host,60,bytes"), "TCP,TCP");
    assert_eq!(protocols("[]", "session"), "");
}

#[test]
fn a_config_rule_keeps_transactions_out_of_the_log() {
    let urls = |scope| {
        let rule = format!(
            r#"config http any any -> any any (http.uri; content:"/two"; config:logging disable, type tx, scope {scope}; sid:1;)"#
        );
        picked(&records("['alert', 'http']", &rule, &browsing().frames), &["/http/url"])
    };
    assert_eq!([urls("tx"), urls("flow")], [json!([["/one"], ["/unanswered"]]), json!([])]);
}

#[test]
fn filestore_keeps_the_file_that_matched_if_the_store_is_on() {
    let rule = r#"alert http any any -> any any (file.name; content:"one"; filestore; noalert; sid:1;)"#;
    let folder = tempfile::tempdir().unwrap();
    let stored = records_in(folder.path(), "['stored']", rule, &browsing().frames);
    assert_eq!(picked(&stored, &["/fileinfo/filename", "/fileinfo/state"]), json!([["/one", "CLOSED"]]));
    assert_eq!(
        std::fs::read(folder.path().join(stored[0]["fileinfo"]["path"].as_str().unwrap())).unwrap(),
        b"hi"
    );
    assert!(records("['alert']", rule, &browsing().frames).is_empty());
}

#[test]
fn any_protocol_can_be_logged_with_fields_that_no_rule_reads() {
    let mqtt = Talk::open().ask(b"\x10\x0d\0\x04MQTT\x04\x02\0\x3c\0\x01a").answer(b"\x20\x02\0\x05");
    let pointers = ["/event_type", "/mqtt/connect/flags/clean_session", "/mqtt/connack/return_code"];
    assert_eq!(picked(&records("['mqtt']", "", &mqtt.frames), &pointers), json!([["mqtt", true, 5]]));
    let get = b"\x30\x1c\x02\x01\x01\x04\x01c\xa0\x14\x02\x01\x01\x02\x01\0\x02\x01\0\x30\x09\x30\x07\x06\x03\x2b\x81\x01\x05\0";
    assert_eq!(records("['snmp']", "", &[datagram(161, get)])[0]["snmp"]["vars"], json!(["1.3.129"]));
    let refusal =
        xskfw::detect::load_text(b"", &settings(&["eve.types=['mqt']"]), &crate::traffic::options(INLINE));
    assert!(refusal.err().unwrap().to_string().contains("the nearest known one is `mqtt`"));
}

#[test]
fn tls_store_keeps_the_chain_that_matched_if_the_store_is_on() {
    let rule =
        r#"alert tls any any -> any any (tls.cert_subject; content:"kept"; tls.store; noalert; sid:1;)"#;
    let der = |tag: u8, parts: &[&[u8]]| [&[tag], &counted(1, &parts.concat())[..]].concat();
    let certificate = |name: &[u8]| {
        let name = der(0x30, &[&der(0x31, &[&der(0x30, &[b"\x06\x03\x55\x04\x03", &der(12, &[name])])])]);
        let (algorithm, bits) = (der(0x30, &[b"\x06\x03\x2b\x65\x70"]), b"\x03\x02\0\x01");
        let validity = der(0x30, &[&b"\x17\x0d200101000000Z".repeat(2)]);
        let key = der(0x30, &[&algorithm, bits]);
        der(
            0x30,
            &[&der(0x30, &[b"\x02\x01\x01", &algorithm, &name, &validity, &name, &key]), &algorithm, bits],
        )
    };
    let chain = |leaf: &[u8]| [certificate(leaf), certificate(b"root")];
    let frames = |leaf: &[u8]| {
        let list = counted(3, &chain(leaf).map(|one| counted(3, &one)).concat());
        Talk::open().answer(handshake(11, &list)).frames
    };
    let folder = tempfile::tempdir().unwrap();
    let stored = records_in(folder.path(), "['stored']", rule, &frames(b"kept"));
    assert_eq!(stored.len(), 1);
    let path = stored[0]["fileinfo"]["path"].as_str().unwrap();
    assert!(path.starts_with("certs/") && path.ends_with(".pem"), "{path}");
    let text = std::fs::read(folder.path().join(path)).unwrap();
    let blocks = x509_parser::pem::Pem::iter_from_buffer(&text).map(|block| block.unwrap().contents);
    assert_eq!(Vec::from_iter(blocks), chain(b"kept"));
    assert!(records("['stored']", rule, &frames(b"else")).is_empty());
    assert!(records("['alert']", rule, &frames(b"kept")).is_empty());
}
