use serde_json::json;

use crate::app::testing::{counted, tcp, udp};
use crate::app::{ToClient, ToServer};

const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03www\x07Example\x04test\0\0\x01\0\x01";

fn response() -> Vec<u8> {
    let alias = b"\xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x06\x03cdn\xc0\x10";
    let address = b"\xc0\x2e\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x01";
    [b"\x12\x34\x81\x80\0\x01\0\x02\0\0\0\0", &QUERY[12..], alias, address].concat()
}

#[test]
fn reads_names_over_udp_and_tcp_on_any_port() {
    let stream = [counted(2, QUERY), counted(2, &response())];
    for port in [53, 5300] {
        let datagrams = udp(port, &[(ToServer, QUERY), (ToClient, &response())]);
        assert_eq!(tcp(port, &[(ToServer, &stream[0]), (ToClient, &stream[1])]), datagrams);
        assert_eq!(datagrams.request("dns.query"), ["www.Example.test"]);
        assert_eq!(datagrams.response("dns.answers.rrname"), ["www.Example.test", "cdn.Example.test"]);
        assert_eq!(datagrams.response("dns.response.rrname").len(), 4);
        assert_eq!(datagrams.response("dns.rrtype"), ["CNAME", "A"]);
        let address = json!({"rrname": "cdn.Example.test", "rrtype": "A", "ttl": 60, "rdata": "192.0.2.1"});
        assert_eq!(datagrams.records[&1]["dns"]["answer"]["answers"][1], address);
    }
}

#[test]
fn lookalikes_are_not_dns() {
    assert_eq!(udp(5353, &[(ToServer, QUERY)]).request("mdns.queries.rrname"), ["www.Example.test"]);
    assert_eq!(udp(137, &[(ToServer, QUERY)]).protocol, None);
    assert_eq!(udp(5300, &[(ToServer, &[QUERY, b"x"].concat())]).protocol, None);
}

#[test]
fn reports_what_is_irregular() {
    let events = |message: &[u8]| udp(53, &[(ToServer, QUERY), (ToServer, message)]).events();
    assert_eq!(events(&[b"\0\0\0\x40", &QUERY[4..]].concat()), ["z_flag_set"]);
    assert_eq!(events(&response()), ["not_request"]);
    assert_eq!(events(&QUERY[..20]), ["malformed_data"]);
    assert_eq!(events(&[&QUERY[..12], b"\xc0\x0c\0\x01\0\x01"].concat()), ["infinite_loop"]);
    assert_eq!(events(&[&QUERY[..12], b"\x01a\xc0\x0c\0\x01\0\x01"].concat()), ["too_many_labels"]);
}
