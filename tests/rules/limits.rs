//! A limit stops whoever reaches it, and nobody else.

use std::time::Duration;

use xskfw::detect::load_text;
use xskfw::model::Timestamp;

use crate::traffic::{
    CLIENT, Engine, INLINE, Talk, counted, datagram, datagram_to, handshake, options, settings,
};

#[test]
fn a_stray_segment_that_costs_too_much_does_not_end_its_flow() {
    let rule = |sid| {
        format!("drop tcp any any -> any any (content:\"key\"; byte_test:1,=,1,0,relative; sid:{sid};)\n")
    };
    let rules: String = (1..=300).map(rule).collect();
    for (shift, ends_flow) in [(1 << 30, false), (0, true)] {
        let loaded = load_text(rules.as_bytes(), &settings(&[]), &options(INLINE)).unwrap();
        let mut engine = Engine::of(&loaded, &[], INLINE);
        let talk = Talk::open().ask("a").stray(0, shift, "A", "key".repeat(20_000).as_bytes());
        engine.alerts(&talk.answer("b").frames);
        assert!(loaded.rules.counters().contains(&("flow_work", 1)));
        assert_eq!(engine.dropped[4..], [true, ends_flow]);
    }
}

#[test]
fn many_rules_without_contents_do_not_use_up_a_flows_allowance() {
    let rule = |sid| format!("alert udp any any -> any any (ttl:<2; sid:{sid};)\n");
    let rules: String = (1..=900).map(rule).collect();
    let loaded = load_text(rules.as_bytes(), &settings(&[]), &options(INLINE)).unwrap();
    let mut engine = Engine::of(&loaded, &[], INLINE);
    assert!(engine.sids(&vec![datagram(1, b"a"); 5000]).is_empty());
    assert_eq!(engine.dropped, [false; 5000]);
}

#[test]
fn a_flood_of_alerts_hides_no_other_rule_and_changes_no_verdict() {
    let rule =
        |(action, sid)| format!("{action} udp any any -> any any (content:\"{action}\"; sid:{sid};)\n");
    let rules: String = (1..=600).map(|sid| ("alert", sid)).chain([("drop", 999)]).map(rule).collect();
    let many = ["packet-alert-max=999"];
    let loaded = load_text(rules.as_bytes(), &settings(&many), &options(INLINE)).unwrap();
    let mut engine = Engine::of(&loaded, &many, INLINE);
    // The packets come a millisecond apart.
    let counts: Vec<_> = (0..110).map(|_| engine.sids(&[datagram(1, b"alert")]).len()).collect();
    assert_eq!(counts, [&[600; 34][..], &[234], &[1; 51], &[2], &[1; 23]].concat());
    assert!(
        loaded.rules.counters().contains(&("alert_rate", 110 * 600 - counts.iter().sum::<usize>() as u64))
    );
    let (flooded, mut logged) = (engine.now, Vec::new());
    for _ in 0..4 {
        engine.now = Timestamp(flooded.0 - 1_000_000);
        logged.push(engine.sids(&[datagram(1, b"drop")]));
    }
    assert_eq!(logged, [vec![999], vec![], vec![], vec![]]);
    assert_eq!(engine.dropped[109..], [false, true, true, true, true]);
    // A capture's clock may also go back.
    let counts = [900, 901].map(|second| {
        engine.now = Timestamp::from_secs(second) + Duration::from_millis(second);
        engine.sids(&[datagram(1, b"alert")]).len()
    });
    assert_eq!(counts, [1, 600]);
}

/// A datagram that holds `key` brings up all of these, and matches none.
fn costly_rules() -> String {
    let rule = |sid| format!("alert udp any any -> any any (content:\"key\"; content:!\"k\"; sid:{sid};)\n");
    (1..=300).map(rule).collect()
}

/// The clock stands still, since time would repay the loans.
fn is_dropped_at(time: Timestamp, engine: &mut Engine, frame: &[u8]) -> bool {
    engine.now = time;
    engine.alerts(&[frame.to_vec()]);
    engine.dropped.last() == Some(&true)
}

#[test]
fn small_requests_go_on_while_an_attack_takes_all_that_is_lent() {
    let fields = ["uri", "host", "user_agent", "header", "header_names", "start", "stat_msg", "server"];
    let web = |(field, sid)| {
        format!("alert http any any -> any any (http.{field}; content:\"evil\"; sid:{sid};)\n")
    };
    let rules = costly_rules() + &String::from_iter(fields.into_iter().zip(900..).map(web));
    let mut engine = Engine::new(&rules);
    let start = engine.now;
    let mut is_dropped = |frame: &[u8]| is_dropped_at(start, &mut engine, frame);
    let exchange = |talk: Talk, _| {
        talk.ask("GET /items?id=7 HTTP/1.1\r\nHost: shop.example\r\nUser-Agent: curl/8.5.0\r\n\r\n")
            .answer("HTTP/1.1 200 OK\r\nServer: nginx\r\nContent-Length: 2\r\n\r\n{}")
    };
    let mut attack = (1..=u16::MAX).map(|port| datagram(port, b"key"));
    assert!(attack.any(|frame| is_dropped(&frame)));
    for frame in (0..100).fold(Talk::open(), exchange).frames {
        assert!(is_dropped(&attack.next().unwrap()) && !is_dropped(&frame));
    }
}

#[test]
fn an_alert_that_uses_up_the_allowance_still_names_the_question() {
    let rules = costly_rules() + r#"alert dns any any -> any any (dns.query; content:"su"; sid:999;)"#;
    let mut engine = Engine::new(&rules);
    let start = engine.now;
    assert!((1..=u16::MAX).any(|port| is_dropped_at(start, &mut engine, &datagram(port, b"key"))));
    engine.now = start;
    let latest =
        engine.alerts(&[datagram_to([1024, 53], b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x02su\0\0\x01\0\x01")]);
    assert_eq!(engine.dropped.last(), Some(&true));
    assert_eq!(latest[0].details.to_map()["dns"]["query"][0]["rrname"], "a.su");
}

#[test]
fn a_flood_of_openings_with_data_loses_its_packets_and_cuts_no_connection() {
    let mut engine = Engine::new(r#"alert http any any -> any any (http.uri; content:"/evil"; sid:1;)"#);
    let start = engine.now;
    let mut send = |frame: &Vec<u8>| {
        engine.now = start;
        (engine.sids(std::slice::from_ref(frame)), engine.dropped.last() == Some(&true))
    };
    let opening = |port, data: &[u8]| Talk::new(CLIENT, port, 80).send(0, "S", data);
    let is_refused = |&port: &u16| send(&opening(port, b"GET /").frames[0]).1;
    let port = (1..=u16::MAX).find(is_refused).unwrap();
    let again = opening(port, b"").send(1, "SA", b"").send(0, "A", b"").ask("GET /evil HTTP/1.1\r\n\r\n");
    let (sids, dropped): (Vec<_>, Vec<_>) = again.frames.iter().map(&mut send).unzip();
    assert_eq!((sids.concat(), dropped), (vec![1], vec![false; 4]));

    // An early acknowledgement that is put off must not let later bytes pass for the start of the stream.
    let early = opening(port + 1, b"").send(0, "A", b"").stray(0, 100, "A", &[b'a'; 1000]);
    let request = early.send(1, "SA", b"").ask("GET /evil HTTP/1.1\r\n\r\n");
    let (sids, dropped) = request.frames.iter().map(send).collect::<Vec<_>>().remove(4);
    assert!(dropped || sids == [1]);
}

#[test]
fn two_hosts_that_fill_the_memory_leave_enough_for_the_others() {
    let rule = r#"drop http any any -> any any (file.data; content:"evil"; sid:1;)"#;
    let mut engine = Engine::with(rule, &["stream.reassembly.memcap=16mb"], INLINE);
    let download = |client, port| {
        let talk = Talk::new(client, port, 80).connect().ask("GET / HTTP/1.1\r\n\r\n");
        talk.answer("HTTP/1.1 200 OK\r\n\r\n").ask("").answer([b'a'; 16_000]).frames
    };
    let honest = [2, 3].map(|host| download([10, 0, 0, host], 1));
    honest.iter().for_each(|frames| drop(engine.alerts(&frames[..6])));
    (1..600).for_each(|port| drop(engine.alerts(&download(CLIENT, port))));
    assert_eq!(engine.dropped.last(), Some(&true));
    // Pairs are told apart by a random hash, so one of the two may be taken for the hoarders.
    let goes_on =
        |frames: &Vec<_>| engine.sids(&frames[6..]).is_empty() && engine.dropped.last() == Some(&false);
    assert!(honest.iter().any(goes_on));
}

#[test]
fn segments_out_of_order_have_half_of_the_memory_whatever_bodies_hold() {
    let rule = r#"drop http any any -> any any (file.data; content:"evil"; sid:1;)"#;
    let small = ["stream.reassembly.memcap=16mb"];
    let loaded = load_text(rule.as_bytes(), &settings(&small), &options(INLINE)).unwrap();
    let mut engine = Engine::of(&loaded, &small, INLINE);
    let is_kept = |engine: &mut Engine, talk: Talk| {
        engine.alerts(&talk.frames);
        engine.dropped.last() == Some(&false)
    };
    let talk = |port| Talk::new(CLIENT, port, 80).connect();
    let early = |port| talk(port).ask("a").stray(0, 1, "A", &[b'a'; 16_000]);
    let download = |port| {
        talk(port).ask("GET / HTTP/1.1\r\n\r\n").answer("HTTP/1.1 200 OK\r\n\r\n").answer([b'a'; 16_000])
    };
    let mut ports = 1..;
    while loaded.rules.stream_memory() < 9 << 20 {
        assert!(is_kept(&mut engine, download(ports.next().unwrap())));
    }
    assert!(is_kept(&mut engine, early(ports.next().unwrap())));

    let mut engine = Engine::with(rule, &small, INLINE);
    let kept = (1..1000).filter(|&port| is_kept(&mut engine, early(port))).count();
    assert!((6 << 20..8 << 20).contains(&(kept * 16_000)), "{kept}");
}

#[test]
fn a_request_that_the_depth_cuts_in_two_is_not_judged_as_whole() {
    let rules = r#"drop http any any -> any any (http.header_names; content:!"User-Agent"; sid:1;)
        drop http any any -> any any (http.uri; content:".sh"; endswith; sid:2;)"#;
    let talk = Talk::open().ask("GET /a.shtml HTTP/1.1\r\nHost: a\r\nUser-Agent: b\r\n\r\n");
    for depth in [9, 35] {
        let mut engine = Engine::with(rules, &[&format!("stream.reassembly.depth={depth}")], INLINE);
        assert_eq!((engine.sids(&talk.frames), engine.dropped[3]), (vec![], false));
    }
}

#[test]
fn a_message_that_a_limit_keeps_from_its_rules_is_dropped() {
    let is_dropped = |field, talk: &Talk| {
        let mut engine =
            Engine::new(&format!("drop tcp any any -> any any ({field}; content:\"evil\"; sid:1;)"));
        engine.alerts(&talk.frames);
        engine.dropped.contains(&true)
    };
    let headers = |count| Talk::open().ask(format!("GET / HTTP/1.1\r\n{}\r\n", "a:\r\n".repeat(count)));
    assert_eq!([1024, 1025].map(|count| is_dropped("http.user_agent", &headers(count))), [false, true]);
    assert!(!is_dropped("http.stat_msg", &headers(1025)));

    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let indexed = |count: u16| {
        let frame = [&[0], &count.to_be_bytes()[..], &[1, 5, 0, 0, 0, 1], &vec![0x90; count.into()]].concat();
        Talk::open().ask(preface).ask(frame)
    };
    assert_eq!([1024, 1025].map(|count| is_dropped("http.user_agent", &indexed(count))), [false, true]);

    let layers = |count| {
        Talk::open().answer(format!("HTTP/1.1 200 OK\r\nContent-Encoding: {}\r\n\r\n", "gzip,".repeat(count)))
    };
    assert_eq!([2, 3].map(|count| is_dropped("file.data", &layers(count))), [false, true]);

    let nested = |count| {
        let part = |depth| format!("Content-Type: multipart/x; boundary={depth}.\r\n\r\n--{depth}.\r\n");
        Talk::to(25).ask("HELO a\r\nDATA\r\n").ask(String::from_iter((0..count).map(part)))
    };
    assert_eq!([32, 33].map(|count| is_dropped("file.name", &nested(count))), [false, true]);

    let mail =
        |line: &str, count| Talk::to(25).ask("HELO a\r\nDATA\r\n").ask(line.repeat(count) + "\r\na\r\n.\r\n");
    let attached = "Content-Type: message/rfc822; name=a\r\n\r\n";
    assert_eq!([32, 33].map(|count| is_dropped("file.name", &mail(attached, count))), [false, true]);
    assert_eq!(
        ["a:\r\n", "Content-A:\r\n"].map(|line| is_dropped("file.name", &mail(line, 1025))),
        [false, true]
    );

    let mut bounds = Vec::new();
    let mut bound = |field, most: usize, talk: &dyn Fn(usize) -> Talk| {
        bounds.push((field, [most, most + 1].map(|count| is_dropped(field, &talk(count)))));
    };
    bound("file.name", 1024, &|count| {
        let parts = "--a\r\nContent-Disposition: form-data; filename=b\r\n\r\nc\r\n".repeat(count);
        let head = "POST / HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=a\r\nContent-Length:";
        Talk::open().ask(format!("{head} {}\r\n\r\n{parts}", parts.len()))
    });
    bound("email.url", 1024, &|count| mail(&format!("\r\n{}", "http://a\r\n".repeat(count)), 1));
    bound("smtp.rcpt_to", 4096, &|count| {
        Talk::to(25).ask("HELO a\r\nMAIL FROM:<a>\r\n").ask("RCPT TO:<b>\r\n".repeat(count))
    });
    bound("dns.query", 6000, &|count| {
        let questions = |count: usize| {
            let head = [&[0, 1, 1, 0], &(count as u16).to_be_bytes()[..], &[0; 6]].concat();
            counted(2, &[head, b"\x01a\0\0\x01\0\x01".repeat(count)].concat())
        };
        Talk::to(53).ask(questions(1)).ask(questions(count))
    });
    bound("tls.sni", 64, &|count| {
        let hello = handshake(1, &[&[3, 3][..], &[0; 32], &[0, 0, 2, 0, 47, 1, 0]].concat());
        Talk::to(443).ask(hello).ask(handshake(0, &[]).repeat(count - 1))
    });
    assert!(bounds.iter().all(|(_, dropped)| *dropped == [false, true]), "{bounds:?}");
}

#[test]
fn a_transform_that_gives_up_skips_no_drop_rule() {
    let rule =
        r#"drop http any any -> any any (http.uri; pcrexform:"((?:a+)+b|evil)"; content:"evil"; sid:1;)"#;
    let mut engine = Engine::with(rule, &["rules.work.per-byte=0"], INLINE);
    let mut is_dropped = |port, uri: &str| {
        engine.dropped.clear();
        engine.alerts(&Talk::to(port).ask(format!("GET /{uri} HTTP/1.1\r\n\r\n")).frames);
        engine.dropped.contains(&true)
    };
    let costly = "a".repeat(40) + "/evil";
    assert_eq!([is_dropped(80, "a"), is_dropped(81, &costly), is_dropped(82, &costly)], [false, true, true]);
}

#[test]
fn a_stream_that_falls_silent_keeps_only_its_look_back() {
    let rule = b"alert tcp any any -> any any (content:\"needle\"; sid:1;)";
    let loaded = load_text(rule, &settings(&[]), &options(INLINE)).unwrap();
    let mut engine = Engine::of(&loaded, &[], INLINE);
    let mut talk = (0..40).fold(Talk::to(9), |talk, _| talk.answer([0; 1400])).answer("nee");
    engine.alerts(&std::mem::take(&mut talk.frames));
    assert!(loaded.rules.stream_memory() > 40 * 1400);
    assert_eq!(engine.sids(&talk.ask("").answer("dle").frames), [1]);
    assert!(loaded.rules.stream_memory() < 16 << 10);
}
