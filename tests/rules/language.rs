//! Each keyword, with traffic that it must match and a near miss that it must not.

use std::time::Duration;

use crate::traffic::{CLIENT, Engine, INLINE, Talk, datagram, fires};

#[test]
fn payload_keywords_tell_a_match_from_a_near_miss() {
    let cases: &[(&str, &[u8], &[u8])] = &[
        (r#"content:"a|3b 00|\"\;";"#, b"xa;\0\";", b"xa;\0\":"),
        (r#"content:"AbC"; nocase;"#, b"aBc", b"aBd"),
        (r#"content:"ab"; offset:2; depth:3;"#, b"...ab", b"....ab"),
        (r#"content:"ab"; startswith; content:"yz"; endswith;"#, b"ab.yz", b"ab.yz."),
        (r#"content:"a"; content:"b"; distance:1; within:2;"#, b"a....a..b", b"a...b"),
        (r#"content:"cd"; content:"ab"; distance:-4; within:2;"#, b"abcd", b"ab.cd"),
        (r#"content:"a"; content:!"b"; within:1;"#, b"abac", b"abab"),
        (r#"content:"id="; pcre:"/^\d{3}$/R";"#, b"id=1&id=123", b"id=1234"),
        (r#"pcre:!"/^ok/i";"#, b"no", b"OK"),
        (r#"content:"a"; isdataat:3,relative;"#, b"a123", b"a12"),
        (r#"content:"a"; isdataat:!1,relative;"#, b"a.a", b"a.a."),
        (r#"content:!"a"; isdataat:!1,relative;"#, b"a.", b".a"),
        ("dsize:2<>4;", b"123", b"1234"),
        ("byte_test:2,>,0x100,1,little;", b".\x01\x01", b".\0\x01"),
        ("byte_test:3,=,123,0,string,dec;", b"123", b"124"),
        ("byte_test:0,>,500,0,string,dec;", b"4772", b"477"),
        ("byte_test:1,!&,0x80,0;", b"\x7f", b"\x80"),
        ("byte_test:1,=,3,0,bitmask 0x30;", b"\xf0", b"\xe0"),
        (r#"byte_jump:1,0,multiplier 2,post_offset -1; content:"x"; within:1;"#, b"\x02...x", b"\x02....x"),
        (r#"byte_jump:1,0,align; content:"x"; within:1;"#, b"\x01....x", b"\x01.x..."),
        (r#"byte_extract:1,0,len; content:"x"; distance:len; within:1;"#, b"\x02..x", b"\x03..x."),
        ("byte_math:bytes 1,offset 0,oper *,rvalue 3,result n; byte_test:1,=,n,1;", b"\x02\x06", b"\x02\x05"),
        (r#"content:"k="; base64_decode:relative; base64_data; content:"foo";"#, b"k=Zm9v", b"k=Zm9w"),
        ("entropy:value >1.9;", b"abcd", b"aabc"),
        ("asn1:oversize_length 2;", b"\x04\x03abc", b"\x04\x02abc"),
        (r#"pcre:"/u=(\w+)/,flow:user"; dsize:5;"#, b"u=bob", b"u=..."),
    ];
    for (options, hit, miss) in cases {
        let outcomes = [hit, miss].map(|payload| fires("udp", options, &[datagram(1, payload)]));
        assert_eq!(outcomes, [true, false], "{options}");
    }
}

#[test]
fn header_keywords_tell_a_match_from_a_near_miss() {
    let frames = Talk::open().ask("12345").frames;
    let cases = [
        ("ttl:>63;", "ttl:65-70;"),
        ("flags:SA;", "flags:SF;"),
        ("flags:S+;", "flags:*FR;"),
        ("flags:S,A; seq:5000;", "flags:S; seq:5000;"),
        ("window:60000;", "window:!60000;"),
        ("fragbits:D;", "fragbits:M+;"),
        ("ip_proto:tcp;", "ip_proto:>6;"),
        ("tos:0;", "tos:x10;"),
        ("vlan.layers:0;", "vlan.id:0;"),
        ("tcpv4-csum:valid;", "ipv4-csum:invalid;"),
        (r#"tcp.hdr; content:"|00 50|"; offset:2; depth:2;"#, r#"tcp.hdr; content:"12345";"#),
        (r#"ip.dst; content:"|c0 00 02 07|";"#, "sameip;"),
        ("flow:established,to_server; dsize:5;", "flow:not_established; dsize:5;"),
        ("stream_size:client,=,6;", "stream_size:server,>,1;"),
        ("flow.pkts_toserver:3;", "flow.pkts:either,4;"),
    ];
    for (hit, miss) in cases {
        assert_eq!([hit, miss].map(|options| fires("ip", options, &frames)), [true, false], "{hit}");
    }
}

#[test]
fn buffers_and_transforms_tell_a_match_from_a_near_miss() {
    let frames = Talk::open()
        .ask("POST /a/../b%20c?q=Zm9v HTTP/1.1\r\nHost: www.Shop.co.uk\r\nContent-Length: 4\r\n\r\nbody")
        .answer("HTTP/1.1 200 OK\r\nContent-Disposition: attachment; filename=\"R.pdf\"\r\nContent-Length: 8\r\n\r\n%PDF-1.7")
        .frames;
    let cases = [
        (r#"http.uri; content:"/b c"; startswith;"#, r#"http.uri.raw; content:"/b c";"#),
        (
            r#"content:"POST"; http_method; content:"body"; http_client_body;"#,
            r#"content:"body"; http_header;"#,
        ),
        (r#"pcre:"/^\/b/U";"#, r#"pcre:"/^\/b/I";"#),
        ("urilen:11;", "urilen:11,raw;"),
        (r#"http.host; domain; content:"shop.co.uk"; bsize:10;"#, "http.host; bsize:10;"),
        (r#"http.host; dotprefix; content:".www."; startswith;"#, r#"http.host; content:".www.";"#),
        (
            r#"http.host; dotprefix; content:"uk"; bsize:15;"#,
            r#"http.host; dotprefix; content:"uk"; bsize:14;"#,
        ),
        (r#"http.host; dotprefix; content:"."; depth:1;"#, r#"http.host; dotprefix; content:"w"; depth:1;"#),
        (r#"http.uri; pcrexform:"q=(.*)"; from_base64; content:"foo";"#, r#"http.uri; content:"foo";"#),
        ("http.referer; absent;", r#"http.referer; content:!"x";"#),
        (r#"fileext:"PDF"; filesize:8;"#, r#"filename:"S.pdf";"#),
        (r#"filemagic:"pdf document";"#, r#"file.magic; content:"Zip";"#),
        (r#"frame:http1.response; content:"1.7"; endswith;"#, r#"frame:http1.request; content:"1.7";"#),
    ];
    for (hit, miss) in cases {
        assert_eq!([hit, miss].map(|options| fires("http", options, &frames)), [true, false], "{hit}");
    }
    let both_sides = r#"alert http any any => any any (http.method; content:"POST"; http.stat_code; content:"200"; sid:1;)
        alert http any any => any any (http.method; content:"GET"; http.stat_code; content:"200"; sid:2;)"#;
    assert_eq!(Engine::new(both_sides).sids(&frames), [1]);
}

#[test]
fn data_in_the_handshake_is_shown_to_payload_rules_for_established_flows() {
    let frames = Talk::new(CLIENT, 40000, 80).send(0, "S", b"early").frames;
    assert!(fires("tcp", r#"flow:established; content:"early";"#, &frames));
    assert!(!fires("tcp", "flow:established;", &frames));
}

#[test]
fn address_and_port_lists_hold_what_they_say() {
    let cases = [
        ("$HOME_NET any -> $EXTERNAL_NET 53000", true),
        ("$EXTERNAL_NET any -> any any", false),
        ("$EXTERNAL_NET 53000 <> $HOME_NET any", true),
        ("[10.0.0.0/8, ![10.0.0.0/31, 10.9.9.9]] any -> any any", false),
        ("[10.0.0.1-10.0.0.9,::/0] :1024 -> 192.0.2.0/255.255.255.0 [1024:,!53001]", true),
        ("any any -> any ![80,53000]", false),
    ];
    for (header, expected) in cases {
        let sids = Engine::new(&format!("alert udp {header} (sid:1;)")).sids(&[datagram(7, b"x")]);
        assert_eq!(sids.len(), usize::from(expected), "{header}");
    }
}

#[test]
fn flows_and_hosts_remember() {
    let mut engine = Engine::new(
        r#"alert udp any any -> any any (content:"use"; flowbits:isset,in; sid:1;)
        alert udp any any -> any any (content:"login"; flowbits:set,in; xbits:set,seen,track ip_src,expire 5; noalert; sid:2;)
        alert udp any any -> any any (content:"host"; xbits:isset,seen,track ip_src; sid:3;)
        alert udp any any -> any any (content:"fail"; flowint:fails,+,1; noalert; sid:4;)
        alert udp any any -> any any (content:"fail"; flowint:fails,==,2; sid:5;)"#,
    );
    let mut send = |port, text: &str| engine.sids(&[datagram(port, text.as_bytes())]);
    assert_eq!([send(1, "use host"), send(1, "login use"), send(2, "use host")], [vec![], vec![1], vec![3]]);
    assert_eq!([send(1, "fail"), send(2, "fail"), send(1, "fail")], [vec![], vec![], vec![5]]);
    engine.now = engine.now + Duration::from_secs(6);
    assert_eq!(engine.sids(&[datagram(2, b"host")]), [0; 0]);
}

#[test]
fn thresholds_thin_alerts_but_not_drops() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("threshold.config");
    std::fs::write(&file, "suppress gen_id 1, sig_id 3, track by_src, ip [10.0.0.0/8,::1]\n").unwrap();
    let rules =
        "drop udp any any -> any any (dsize:1; threshold:type limit,track by_src,count 1,seconds 9; sid:1;)
        alert udp any any -> any any (dsize:1; detection_filter:track by_dst,count 2,seconds 9; sid:2;)
        alert udp any any -> any any (dsize:1; sid:3;)";
    let mut engine = Engine::with(rules, &[&format!("threshold-file={}", file.display())], INLINE);
    assert_eq!(engine.sids(&[1, 2, 3, 4].map(|port| datagram(port, b"x"))), [1, 2, 2]);
    assert_eq!(engine.dropped, [true; 4]);
}

#[test]
fn lists_are_read_from_files() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let (hosts, categories) = (write("hosts", "YmFkLm9yZw==\r\n"), write("categories", "4,Bad,Bad hosts\n"));
    let scores = write("scores", "192.0.2.0/24,4,90\n10.0.0.0/8,4,90\n10.0.0.1,4,10\n");
    let rules = format!(
        "alert http any any -> any any (http.host; dataset:isset,bad,type string,load {hosts}; sid:1;)
        alert http any any -> any any (http.host; dataset:set,new,type string; sid:2;)
        alert ip any any -> any 80 (iprep:dst,Bad,>,50; sid:3;)
        alert ip any any -> any any (iprep:both,Bad,>,50; sid:4;)"
    );
    let overrides =
        [format!("reputation-categories-file={categories}"), format!("reputation-files=['{scores}']")];
    let request = |talk: Talk, host| talk.ask(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"));
    let talk = ["good.org", "good.org", "bad.org"].into_iter().fold(Talk::open(), request);
    assert_eq!(
        Engine::with(&rules, &[&overrides[0], &overrides[1]], INLINE).sids(&talk.frames),
        [3, 2, 1, 2]
    );
}

#[test]
fn dns_rules_read_what_http_2_carries() {
    let question = b"\0\0\x01\0\0\x01\0\0\0\0\0\0\x04evil\0\0\x01\0\x01";
    let frame = |kind: u8, flags: u8, body: &[u8]| {
        [&[0, 0, body.len() as u8, kind, flags, 0, 0, 0, 1], body].concat()
    };
    let get = frame(1, 5, b"\x82\x04\x25/q?dns=AAABAAABAAAAAAAABGV2aWwAAAEAAQ");
    let post = [frame(1, 4, b"\x83\x5f\x17application/dns-message"), frame(0, 1, question)].concat();
    let test = r#"dns.query; content:"evil";"#;
    for request in [get, post] {
        let talk = Talk::open().ask("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").ask(request);
        assert!(fires("dns", test, &talk.frames) && fires("doh2", test, &talk.frames));
    }
    let plain = [datagram(53, question)];
    assert!(fires("dns", test, &plain) && !fires("doh2", test, &plain));
}
