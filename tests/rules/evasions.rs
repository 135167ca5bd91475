//! Traffic that its receiver accepts, in forms that could hide it from a rule.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};

use crate::traffic::{CLIENT, Engine, Talk, counted, datagram_to, fires, handshake};

/// The last packet is dropped if the field has the word `evil`, and no packet is if it has `good` there.
#[track_caller]
fn blocks(field: &str, traffic: impl Fn(&str) -> Vec<Vec<u8>>) {
    let run = |word| {
        let mut engine =
            Engine::new(&format!("drop ip any any -> any any ({field}; content:\"evil\"; sid:1;)"));
        (engine.sids(&traffic(word)), engine.dropped)
    };
    let (sids, dropped) = run("evil");
    assert_eq!((sids, dropped.last()), (vec![1], Some(&true)));
    assert!(!run("good").1.contains(&true));
}

fn get(word: &str) -> String {
    format!("GET /{word} HTTP/1.1\r\nHost: a\r\n\r\n")
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn post(headers: &str, body: impl AsRef<[u8]>) -> Vec<Vec<u8>> {
    let head = format!("POST / HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
    Talk::open().ask([head.as_bytes(), body.as_ref()].concat()).frames
}

#[test]
fn a_second_syn_does_not_move_the_stream() {
    for shift in [-1000, 1000] {
        let begun = Talk::new(CLIENT, 40000, 80).send(0, "S", b"").send(1, "SA", b"");
        blocks("http.uri", |word| begun.clone().stray(0, shift, "S", b"").ask(get(word)).frames);
        let talk = begun.stray(1, shift, "SA", b"").ask(get(""));
        blocks("file.data", |word| talk.clone().answer(format!("HTTP/1.1 200 OK\r\n\r\n{word}")).frames);
    }
}

#[test]
fn a_syn_cannot_disown_the_data_of_an_earlier_one() {
    let talk =
        Talk::new(CLIENT, 40000, 80).stray(0, 0, "S", b"POST / HTTP/1.1\r\nContent-Length: 999\r\n\r\n");
    let mut engine = Engine::new(r#"drop http any any -> any any (http.uri; content:"evil"; sid:1;)"#);
    engine.alerts(&talk.stray(0, 0, "S", b"").stray(0, 5000, "S", b"").frames);
    assert_eq!(engine.dropped, [false, false, true]);
}

#[test]
fn no_data_follows_a_fin() {
    let last_is_dropped = |talk: Talk| {
        let mut engine = Engine::new(r#"drop http any any -> any any (http.uri; content:"evil"; sid:1;)"#);
        engine.alerts(&talk.frames);
        engine.dropped[talk.frames.len() - 1]
    };
    let ended = Talk::open().ask("GET /ev").stray(0, 0, "FA", b"");
    assert!(last_is_dropped(ended.clone().ask("il HTTP/1.1\r\n\r\n")));
    assert!(last_is_dropped(ended.clone().send(0, "FA", b"il HTTP/1.1\r\n\r\n")));
    assert!(!last_is_dropped(ended.ask("\0")), "a keep-alive");
    blocks("http.uri", |word| {
        Talk::open().stray(0, 3, "FA", b"").ask("GET /").ask(word).ask(" HTTP/1.1\r\n\r\n").frames
    });
}

#[test]
fn any_method_is_found_however_it_is_cut() {
    for (start, end) in [("PURGE", ""), ("A1", ""), ("USER", ""), ("HELO", ""), ("\r\nPURGE", " ")] {
        for (earlier, cut) in
            [String::new(), get("")].iter().flat_map(|text| (1..9).map(move |cut| (text, cut)))
        {
            blocks("http.uri", |word| {
                let request = format!("{start} /{word} HTTP/1.1{end}\r\n\r\n");
                Talk::open().ask([earlier, &request[..cut]].concat()).ask(&request[cut..]).frames
            });
        }
    }
    blocks("http.uri", |word| Talk::open().ask(format!("OPTIONS sip://a/{word} HTTP/1.1\r\n")).frames);
    blocks("sip.uri", |word| Talk::open().ask("OPTIONS sip:").ask(format!("{word} SIP/2.0\r\n\r\n")).frames);
    blocks("http.uri", |word| Talk::open().ask("\r\n".repeat(9000)).ask(get(word)).frames);
}

#[test]
fn a_request_is_also_read_as_a_server_does_that_ignores_its_encoding() {
    // An empty deflate stream comes first.
    blocks("http.request_body", |word| post("Content-Encoding: deflate", format!("\x03\0&a={word}")));
    blocks("file.name", |word| {
        let body = format!("\x03\0\r\n--b\r\nContent-Disposition: a; filename={word}\r\n\r\nc\r\n--b--\r\n");
        post("Content-Encoding: deflate\r\nContent-Type: multipart/form-data; boundary=b", body)
    });
}

#[test]
fn a_soundly_compressed_request_is_read_only_as_decoded() {
    let (coding, body) = ("Content-Encoding: gzip", gzip(&"{a}".repeat(30)));
    let matches = ["\"{a}\"", "!\"{a}\"", "\"|1f 8b|\""].map(|content| {
        fires("http", &format!("http.request_body; content:{content};"), &post(coding, &body))
    });
    assert_eq!(matches, [true, false, false]);
    blocks("http.request_body", |word| post(coding, [&body, word.as_bytes()].concat()));
    blocks("http.request_body", |word| {
        let with_name = [b"\x1f\x8b\x08\x08", &body[4..10], word.as_bytes(), b"\0", &body[10..]];
        post(coding, with_name.concat())
    });
}

#[test]
fn a_file_has_each_name_that_a_receiver_may_give_it() {
    for part in ["filename=%\r\nContent-Type: multipart/x; boundary=c", "filename=a; filename=%"] {
        blocks("file.name", |word| {
            let body =
                format!("--b\r\nContent-Disposition: a; {}\r\n\r\nc\r\n--b--\r\n", part.replace('%', word));
            post("Content-Type: multipart/form-data; boundary=b", body)
        });
    }
    blocks("file.name", |word| {
        let head = format!("HTTP/1.1 200 OK\r\nContent-Disposition: a; filename=b; filename*=utf-8''{word}");
        Talk::open().ask(get("")).answer(head + "\r\n\r\nc").frames
    });
    blocks("file.name", |word| {
        let (start, end) = word.split_at(2);
        let head = format!("Content-Type: a/b; name*0={start}; name*1={end}\r\n\r\n");
        Talk::to(25).ask("HELO a\r\nDATA\r\n").ask(head).frames
    });
}

#[test]
fn a_mail_begins_and_ends_where_the_server_says() {
    let mail = |preamble: &str, word: &str| {
        format!(
            "Content-Type: multipart/a; boundary=b\r\n\r\n{preamble}--b\r\nContent-Type: a/b; name={word}\r\n\r\n"
        )
    };
    let greeted = Talk::to(25).answer("220 a\r\n").ask("HELO a\r\n").answer("250 a\r\n");
    for dot in ["a\n.\n", "a\n.\r\n", "a\r\n.\n"] {
        blocks("file.name", |word| {
            greeted.clone().ask("DATA\r\n").answer("354 a\r\n").ask(mail(dot, word)).frames
        });
    }
    for refused in ["DATA", "BDAT 9999"] {
        let talk = greeted.clone().ask(format!("{refused}\r\nMAIL FROM:<a>\r\nRCPT TO:<b>\r\nDATA\r\n"));
        let talk = talk.answer("503 a\r\n250 a\r\n250 a\r\n354 a\r\n");
        blocks("file.name", |word| talk.clone().ask(mail("", word)).frames);
    }
}

#[test]
fn ftp_is_found_on_its_port_whatever_comes_first() {
    let talk = Talk::to(21).answer("220 Welcome\r\n").ask("NOOP\r\n").answer("200 a\r\n");
    blocks("ftp.command_data", |word| talk.clone().ask(format!("RETR {word}\r\n")).frames);
}

#[test]
fn a_message_that_the_server_ignores_hides_no_other() {
    let query = |flags: u8, word: &str| {
        [&[0, 1, flags, 0, 0, 1, 0, 0, 0, 0, 0, 0], &counted(1, word.as_bytes())[..], b"\0\0\x01\0\x01"]
            .concat()
    };
    for first in [vec![1], vec![0xff; 20_000], query(0x80, "a"), b"INVITE sip:a".into()] {
        blocks("dns.query", |word| {
            [&first, &query(1, word)].map(|bytes| datagram_to([999, 53], bytes)).into()
        });
    }
    blocks("dns.query", |word| {
        let messages = [counted(2, &[0xff; 12]), counted(2, &query(1, word))];
        Talk::to(53).ask(counted(2, &query(1, "a"))).ask(messages.concat()).frames
    });
    let smb = |command: u8, body: &[u8]| {
        counted(4, &[&b"\xfeSMB"[..], &[0; 8], &[command], &[0; 51], body].concat())
    };
    blocks("smb.share", |word| {
        let name = word.bytes().flat_map(|letter| [letter, 0]);
        let connect = smb(3, &Vec::from_iter([0, 0, 0, 0, 0x48, 0, 8, 0].into_iter().chain(name)));
        Talk::to(445).ask(smb(13, &[0; 4])).ask([&b"\x42\0\0\x01a"[..], &connect].concat()).frames
    });
}

#[test]
fn the_name_is_read_from_a_second_hello_and_from_records_of_any_version() {
    let client_hello = |name: &str| {
        let names = counted(2, &counted(2, &[b"\0", &counted(2, name.as_bytes())[..]].concat()));
        let early_data = b"\0\x2a\0\0";
        let extensions = counted(2, &[b"\0\0", &names[..], early_data].concat());
        handshake(1, &[&b"\x03\x03"[..], &[0; 32], b"\0\0\x02\x13\x01\x01\0", &extensions].concat())
    };
    let server_hello = |random: &[u8]| handshake(2, &[b"\x03\x03", random, b"\0\x13\x01\0"].concat());
    let retry = server_hello(&Sha256::digest("HelloRetryRequest"));
    let talk =
        Talk::to(443).ask(client_hello("a")).answer(retry).ask(b"\x14\x03\x03\0\x01\x01\x17\x03\x03\0\x01a");
    blocks("tls.sni", |word| talk.clone().ask(client_hello(word)).frames);
    blocks("tls.sni", |word| {
        let hello = [&[22, 2, 0], &client_hello(word)[3..]].concat();
        Talk::to(443).ask(hello).answer(server_hello(&[0; 32])).ask("").frames
    });
}

#[test]
fn nothing_that_precedes_the_answer_to_a_syn_moves_the_stream() {
    let post = b"POST / HTTP/1.1\r\nContent-Length: 999\r\n\r\n";
    let begun = Talk::new(CLIENT, 40000, 80).send(0, "S", b"");
    let verdicts = |talk: Talk, word| {
        let mut engine = Engine::new(r#"drop http any any -> any any (http.uri; content:"evil"; sid:1;)"#);
        engine.alerts(&talk.send(1, "SA", b"").ask("").ask(get(word)).frames);
        engine.dropped
    };
    for shift in [-5000, -1 - post.len() as i32, 5000] {
        let talk = begun.clone().stray(0, shift, "S", post).stray(0, -1, "S", b"");
        assert_eq!(verdicts(talk.clone(), "good"), [false, true, false, false, false, false]);
        assert_eq!(verdicts(talk, "evil").last(), Some(&true));
    }
    for shift in [-(post.len() as i32), 5000] {
        assert_eq!(verdicts(begun.clone().stray(0, shift, "A", post), "evil").last(), Some(&true));
    }
    let mut moved = begun.clone().stray(0, -5000, "S", b"").stray(0, -1, "S", b"a");
    moved.next[0] = moved.next[0].wrapping_sub(4999);
    assert_eq!(verdicts(moved, "evil").last(), Some(&true));

    let mut ahead = begun.clone();
    ahead.next[1] += 1000;
    ahead = ahead.stray(0, 1000, "A", b"");
    ahead.next = begun.next;
    blocks("file.data", |word| {
        ahead.clone().send(1, "SA", b"").ask(get("")).answer(format!("HTTP/1.1 200 OK\r\n\r\n{word}")).frames
    });
    // Fast open, on the second try.
    blocks("http.uri", |word| begun.clone().stray(0, -1, "S", get(word).as_bytes()).frames);
}

#[test]
fn junk_before_a_status_line_hides_no_body() {
    let response = |junk: &str, word: &str| {
        let head = format!("{junk}HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n");
        [head.into(), gzip(&word.repeat(20))].concat()
    };
    for cut in 0..12 {
        blocks("file.data", |word| {
            let response = response("xH\r\nH", word);
            Talk::open().ask(get("")).answer(&response[..cut]).answer(&response[cut..]).frames
        });
    }
    blocks("file.data", |word| {
        Talk::open().ask(get("").repeat(2)).answer(response("HTTP/1.1 204 No\r\n\r\nx", word)).frames
    });
}

#[test]
fn an_old_response_is_read_with_and_without_its_chunks() {
    let head = Talk::open().ask(get("")).answer("HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    for (before, between) in [("0\r\n", ""), ("1;", ""), ("1\r\na", ""), ("", ""), ("1;a\r\n", "\r\n3\r\n")] {
        blocks("file.data", |word| {
            head.clone()
                .answer([before, &word[..1]].concat())
                .send(1, "FA", [between, &word[1..]].concat().as_bytes())
                .frames
        });
    }
    blocks("file.data", |word| head.clone().answer(format!("0\r\n{word}")).frames);
    let sound = head.answer("2\r\nab\r\n0\r\n\r\n").frames;
    assert!(!fires("http", r#"file.data; content:!"ab"; depth:2;"#, &sound));
}

#[test]
fn neither_headers_nor_an_attached_mail_hide_an_attachment() {
    let named = "Content-Type: message/rfc822; name=a.eml\r\n\r\n";
    for start in ["a: b\r\n".repeat(1030), named.into(), named.repeat(3)] {
        blocks("file.name", |word| {
            let part = format!("Content-Type: a/b;\r\n name={word}\r\n\r\nc\r\n.\r\n");
            Talk::to(25).ask("HELO a\r\nDATA\r\n").ask(&start).ask(part).frames
        });
    }
}

#[test]
fn an_agent_is_read_after_junk_and_with_a_padded_version() {
    blocks("snmp.community", |word| {
        let request = [b"\x30\x0c\x02\x02\0\x01\x04\x04", word.as_bytes(), b"\xa3\0"].concat();
        [&b"a"[..], &request].map(|bytes| datagram_to([999, 161], bytes)).into()
    });
}

#[test]
fn a_fields_length_rules_a_rule_out_only_once_it_is_known() {
    let rules = r#"alert http any any -> any any (http.method; content:"POST"; http.uri; content:"/evil"; sid:1;)
        alert http any any -> any any (urilen:6<>9; http.header; content:"agent"; sid:2;)
        alert http any any -> any any (http.uri; content:"/evil"; fast_pattern; http.host; bsize:4; sid:3;)
        alert http any any -> any any (http.request_header; content:"none such"; sid:4;)"#;
    let sids = |line: &str, host: &str, padding: usize| {
        let padding = String::from_iter((0..padding).map(|number| format!("x{number}: a\r\n")));
        let talk = Talk::open().ask(format!("{line} HTTP/1.1\r\n"));
        let mut sids =
            Engine::new(rules).sids(&talk.ask(format!("{padding}Host: {host}\r\nA: agent\r\n\r\n")).frames);
        sids.sort_unstable();
        sids
    };
    assert_eq!(sids("GET /evil1", "abc", 0), [0; 0]);
    assert_eq!(sids("POST /evil12", "abcde", 0), [1, 2]);
    assert_eq!(sids("XPOST /evil123", "abcd", 0), [1, 2, 3]);
    // The host is then further on than the table of a transaction's fields can say.
    assert_eq!(sids("GET /evil1234", "abcd", 300), [3]);
}

#[test]
fn a_fields_length_spares_no_rule_that_stores() {
    let storing = |checks: &str| {
        let rules = format!(
            r#"alert http any any -> any any ({checks} sid:1;)
            alert http any any -> any any (http.user_agent; dataset:isset,seen,type string; sid:2;)"#
        );
        let first = Talk::open().ask("GET /evil HTTP/1.1\r\nCookie: YWJj\r\nHost: abc\r\n\r\n");
        Engine::new(&rules).sids(&first.ask("GET / HTTP/1.1\r\nUser-Agent: abc\r\n\r\n").frames)
    };
    let (key, store) = (r#"http.uri; content:"/evil"; fast_pattern;"#, "dataset:set,seen,type string;");
    assert_eq!(storing(&format!("{key} http.host; {store} http.cookie; bsize:9;")), [2]);
    assert_eq!(
        storing(&format!("{key} http.cookie; base64_decode; base64_data; {store} http.host; bsize:9;")),
        [2]
    );
    assert_eq!(
        storing(&format!(r#"http.host; content:"abc"; fast_pattern; {store} content:"longer";"#)),
        [2]
    );
    assert_eq!(storing(&format!("{key} http.host; {store} http.cookie; bsize:4;")), [1, 2]);
}

#[test]
fn a_request_is_read_behind_a_proxy_and_with_a_dotted_host() {
    blocks("http.uri", |word| {
        Talk::open().ask(format!("PROXY TCP4 10.0.0.1 10.0.0.2 1 80\r\nGET /{word} HTTP/1.1\r\n\r\n")).frames
    });
    let dotted = Talk::open().ask("GET / HTTP/1.1\r\nHost: evil.example.:80\r\n\r\n");
    assert!(fires("http", r#"http.host; content:".example"; endswith;"#, &dotted.frames));
    blocks("tls.sni", |word| {
        let names = counted(2, &[&[0][..], &counted(2, word.as_bytes())].concat());
        let extensions = counted(2, &[&[0, 0][..], &counted(2, &names)].concat());
        let hello = handshake(1, &[&[3, 3][..], &[0; 32], &[0, 0, 2, 0, 47, 1, 0], &extensions].concat());
        Talk::open().ask([&b"CONNECT a:443 HTTP/1.1\r\n\r\n"[..], &hello].concat()).frames
    });
}

#[test]
fn answers_that_cross_a_reset_displace_no_open_stream() {
    let frame = |kind: u8, flags: u8, stream: u32, body: &[u8]| {
        [&counted(3, body)[..3], &[kind, flags], &stream.to_be_bytes(), body].concat()
    };
    let opened =
        Talk::open().ask(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").ask(frame(1, 4, 1, b"\x83\x04\x06/watch"));
    let talk = (1..600).map(|number| 2 * number + 1).fold(opened, |talk, stream| {
        let cancelled = [frame(1, 5, stream, b"\x82\x84"), frame(3, 0, stream, &[0, 0, 0, 8])].concat();
        talk.ask(cancelled).answer(frame(1, 4, stream, b"\x88"))
    });
    let options = r#"http.uri; content:"/watch"; http.request_body; content:"evil";"#;
    assert!(fires("http2", options, &talk.ask(frame(0, 1, 1, b"evil")).frames));
}

#[test]
fn a_connection_is_read_on_the_ports_of_one_that_never_finished() {
    blocks("http.uri", |word| {
        let mut talk = Talk::open().ask("GET / HTTP/1.1\r\n\r\n").send(0, "FA", b"");
        talk.next = [7_000_000, 9_000_000];
        talk.connect().ask(format!("GET /{word} HTTP/1.1\r\n\r\n")).frames
    });
}
