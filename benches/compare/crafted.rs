//! What input that is made to be costly costs, per byte on the wire, beside ordinary traffic. ET Open is loaded.

use std::io::Write;
use std::path::Path;
use std::{fs, thread};

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use xskfw::model::Direction::{ToClient, ToServer};

use crate::contender::Contender;
use crate::made::{self, Capture, FULL_SEGMENT};
use crate::replay::{Run, bits_in, et_open, recorded, run};
use crate::report::{Figure, Samples, rounds};

const MEGABYTES: u64 = 60;
/// In Mbit/s: about where the costliest input fills a worker. Faster input is lent less work.
const PACE: u64 = 100;
const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const LEAST_QUESTION: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\0\0\x01\0\x01";
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n";
const BROTLI_WINDOW: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Encoding: br\r\n\r\n\xaf\xff\xff\x0fa";
/// In these, each `#` stands for a random letter, since a value that comes again is not scanned again.
const SMALL_TALK: [&[u8]; 2] = [
    b"GET /api/v1/items?id=## HTTP/1.1\r\nHost: shop.example.com\r\nUser-Agent: curl/8.5.0\r\nAccept: */*\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nServer: nginx\r\nContent-Type: application/json\r\nContent-Length: 11\r\n\r\n{\"ok\":\"##\"}",
];
const DENSE_TALK: [&[u8]; 2] = [
    b"GET /?id=### HTTP/1.1\r\nHost: ###.example\r\nUser-Agent: curl/###\r\nAccept: */*\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nServer: nginx###\r\nContent-Length: 2\r\n\r\n##",
];
const TERSE_TALK: [&[u8]; 2] = [
    b"GET /#.php?id= HTTP/1.1\nHost:##\nUser-Agent:##\nAccept:##\nCookie:##\nReferer:##\nContent-Length:1\n\na",
    b"HTTP/1.1 200 ##\nServer:##\nContent-Type:##\nContent-Length:1\n\na",
];
const SUSPECT_NAME: &[u8] = b"\x02##\x02su";

/// Text that brings rules up.
struct Bait {
    /// Each rule's contents but for its last, so that it waits and does not alert.
    keys: Vec<Vec<u8>>,
    /// All the contents of each rule that has a `pcre`.
    preludes: Vec<Vec<u8>>,
    /// The contents of the shortest rules that ask for nothing else, on any port.
    alarms: Vec<u8>,
    random: fastrand::Rng,
}

fn contents(rule: &str) -> Vec<Vec<u8>> {
    let decode = |(part, is_hex): (&str, bool)| match is_hex {
        true => hex::decode(part.replace(' ', "")).unwrap_or_default(),
        false => part.into(),
    };
    let texts = rule.split("content:\"").skip(1).filter_map(|rest| rest.split('"').next());
    texts
        .map(|text| text.split('|').zip([false, true].into_iter().cycle()).flat_map(decode).collect())
        .collect()
}

impl Bait {
    fn new(rules: &str) -> Self {
        let of_bodies = |rule: &&str| {
            rule.starts_with("alert")
                && (rule.contains("file.data") || rule.contains("file_data") || !rule.contains("http"))
        };
        let rules = || {
            rules
                .lines()
                .filter(of_bodies)
                .filter(|rule| !rule.starts_with("alert dns") && !rule.starts_with("alert tls"))
        };
        let keys = rules().filter_map(|rule| contents(rule).split_last().map(|(_, others)| others.concat()));
        let preludes = rules().filter(|rule| rule.contains("pcre:")).map(|rule| contents(rule).concat());
        let is_easy = |rule: &&str| {
            let header: Vec<_> = rule.split(' ').take(7).collect();
            let others = ["pcre:", "depth:", "within:", "byte_", "dsize:", "threshold:", "flow", "ip_proto:"];
            matches!(header[..], [_, "udp" | "ip", _, "any", _, _, "any"])
                && !others.iter().any(|keyword| rule.contains(keyword))
        };
        let mut easy: Vec<_> = rules().filter(is_easy).map(|rule| contents(rule).concat()).collect();
        easy.retain(|text| !text.is_empty());
        easy.sort_by_key(Vec::len);
        let alarms = easy.into_iter().take(15).flatten().collect();
        let filled = |text: &Vec<u8>| !text.is_empty();
        Self {
            alarms,
            keys: keys.filter(filled).collect(),
            preludes: preludes.filter(filled).collect(),
            random: fastrand::Rng::with_seed(1),
        }
    }

    fn keys(&mut self, len: usize) -> Vec<u8> {
        std::iter::repeat_with(|| &self.keys[self.random.usize(..self.keys.len())])
            .flatten()
            .copied()
            .take(len)
            .collect()
    }

    fn vary(&mut self, text: &[u8]) -> Vec<u8> {
        text.iter().map(|&byte| if byte == b'#' { self.random.alphabetic() as u8 } else { byte }).collect()
    }

    fn talk(&mut self, turns: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
        turns.iter().map(|turn| self.vary(turn.as_ref())).collect()
    }

    /// One rule's contents, again and again or followed by one letter.
    fn prelude(&mut self, len: usize) -> Vec<u8> {
        let prelude = &self.preludes[self.random.usize(..self.preludes.len())];
        let filler = [&prelude[..], b"a", b" ", b"0"][self.random.usize(..4)];
        prelude.iter().chain(filler.iter().cycle()).copied().take(len).collect()
    }
}

fn at(capture: &mut Capture, place: u32, bytes: &[u8]) -> Result<()> {
    capture.next[0] = 1001 + place;
    capture.send(ToServer, bytes, FULL_SEGMENT).map(drop)
}

fn bomb(text: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&text.repeat((100 << 10) / text.len()))?;
    let body = encoder.finish()?;
    Ok([
        format!("HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: {}\r\n\r\n", body.len()).into(),
        body,
    ]
    .concat())
}

/// A long header enters the table, and every further byte repeats it.
fn header_bomb() -> Vec<u8> {
    let block = [&b"\x82\x84\x40\x01a\x7f\xf5\x02"[..], &[b'a'; 500], &[0xbe; 900]].concat();
    [PREFACE, b"\0", &(block.len() as u16).to_be_bytes(), b"\x01\x05\0\0\0\x01", &block].concat()
}

/// A DNS message whose later questions point to the first.
fn questions(count: u8, labels: &[u8]) -> Vec<u8> {
    let header = [0, 1, 1, 0, 0, count, 0, 0, 0, 0, 0, 0];
    [&header, labels, b"\0\0\x01\0\x01", &b"\xc0\x0c\0\x01\0\x01".repeat(usize::from(count) - 1)].concat()
}

fn smallest_streams() -> Vec<Vec<u8>> {
    let headers =
        |stream: u8, block: &[u8]| [&[0, 0, block.len() as u8, 1, 5, 0, 0, 0, stream], block].concat();
    let exchange =
        |number: u8| [&b"\x82\x84\x86\x01\x02##"[..], b"\x88"].map(|block| headers(2 * number + 1, block));
    [PREFACE.to_vec(), Vec::new()].into_iter().chain((0..6).flat_map(exchange)).collect()
}

/// A virtual machine's host takes free memory back, and its first use then costs fifteen times what it does on hardware.
fn reclaim_memory() -> Result<()> {
    let mut memory = memmap2::MmapMut::map_anon(2 << 30)?;
    memory.advise(memmap2::Advice::HugePage)?;
    memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    Ok(())
}

/// Its name, the server's port, and what writes one flow. Flows are short, since one that was dropped costs little.
type Attack<'a> = (&'a str, u16, &'a dyn Fn(&mut Capture, &mut Bait) -> Result<()>);

pub fn compare() -> Result<Vec<(String, Samples)>> {
    let (text, work) = (et_open()?, tempfile::tempdir()?);
    let (rules, mut bait) = (work.path().join("test.rules"), Bait::new(&text));
    fs::write(&rules, text)?;
    let bombs: Vec<_> = (0..64).map(|_| bomb(&bait.keys(300))).collect::<Result<_>>()?;
    let attacks: &[Attack] = &[
        ("10-byte segments of rules' contents", 445, &|out, bait| {
            out.connect()?.send(ToServer, &bait.keys(1000), 10).map(drop)
        }),
        ("10-byte segments of a body", 80, &|out, bait| {
            out.connect()?
                .send(ToServer, GET, 99)?
                .send(ToClient, OK, 99)?
                .send(ToClient, &bait.keys(1000), 10)
                .map(drop)
        }),
        ("full segments of rules' contents", 80, &|out, bait| {
            out.converse(&[GET, &[OK, &bait.keys(2800)].concat()])
        }),
        ("datagrams of rules' contents", 53, &|out, bait| out.datagram(ToServer, &bait.keys(200))),
        ("bodies for regular expressions", 80, &|out, bait| {
            out.converse(&[GET, &[OK, &bait.prelude(8000)].concat()])
        }),
        ("single bytes in reverse", 80, &|out, _| {
            out.connect().and_then(|out| (0..16_000).rev().try_for_each(|place| at(out, place, b"a")))
        }),
        ("segments that overlap many others", 80, &|out, _| {
            out.connect()?;
            (1..700).try_for_each(|place| at(out, 2 * place, b"a"))?;
            (0..100).try_for_each(|_| at(out, 1, &[b'b'; 1400]))
        }),
        ("8-byte fragments out of order", 0, &|out, _| {
            let blocks = (0..4000).rev().map(|block| 2 * block).chain((0..4000).map(|block| 2 * block + 1));
            blocks
                .into_iter()
                .try_for_each(|block| out.fragment(block, block < 7999, b"\0\x07\0\x07\xfa\0\0\0"))
        }),
        ("datagrams that each raise an alert", 7, &|out, _| {
            (0..100).try_for_each(|_| out.datagram(ToClient, b"uid=0(root)"))
        }),
        ("datagrams that each raise many alerts", 7, &|out, bait| {
            (0..100).try_for_each(|_| out.datagram(ToClient, &bait.alarms))
        }),
        ("a flow for each datagram that raises an alert", 7, &|out, _| {
            out.datagram(ToClient, b"uid=0(root)")
        }),
        ("a flow for each datagram that raises many alerts", 7, &|out, bait| {
            out.datagram(ToClient, &bait.alarms)
        }),
        ("a flow for each question that raises an alert", 53, &|out, bait| {
            out.datagram(ToServer, &questions(1, &bait.vary(SUSPECT_NAME)))
        }),
        ("the same for four such questions", 53, &|out, bait| {
            out.datagram(ToServer, &questions(4, &bait.vary(SUSPECT_NAME)))
        }),
        ("such questions in a stream", 53, &|out, bait| {
            out.converse(&[bait.vary(&[&[0, 23], &questions(1, SUSPECT_NAME)[..]].concat().repeat(12))])
        }),
        ("smallest HTTP/2 requests and answers", 80, &|out, bait| {
            out.converse(&bait.talk(&smallest_streams()))
        }),
        ("a connection for each smallest request", 80, &|out, _| out.converse(&[b"GET / HTTP/1.1\n\n"])),
        ("pipelined requests", 80, &|out, bait| {
            out.converse(&[bait.vary(&b"GET /## HTTP/1.1\n\n".repeat(80))])
        }),
        ("small requests and answers, as of a busy API", 80, &|out, bait| {
            out.converse(&bait.talk(&SMALL_TALK.repeat(50)))
        }),
        ("denser ones, in which each field differs", 80, &|out, bait| {
            out.converse(&bait.talk(&DENSE_TALK.repeat(5)))
        }),
        ("denser ones that repeat", 80, &|out, _| out.converse(&DENSE_TALK.repeat(12))),
        ("requests of many tiny fields", 80, &|out, bait| out.converse(&bait.talk(&TERSE_TALK.repeat(6)))),
        ("gzip bombs", 80, &|out, bait| out.converse(&[GET, &bombs[bait.random.usize(..bombs.len())]])),
        ("brotli windows of a mebibyte", 80, &|out, _| out.converse(&[GET, BROTLI_WINDOW])),
        ("HPACK bombs", 80, &|out, _| out.converse(&[header_bomb()])),
        ("DNS names that point to one", 53, &|out, _| {
            out.datagram(ToServer, &questions(201, &b"\x01a".repeat(120)))
        }),
        ("a flow for each smallest datagram", 53, &|out, _| out.datagram(ToServer, LEAST_QUESTION)),
        ("the same in eight tunnels", 53, &|out, _| out.tunnelled(8, LEAST_QUESTION)),
        ("a flow for each TFTP request", 69, &|out, _| out.datagram(ToServer, b"\0\x01a\0octet\0")),
        ("a flow for each SIP request", 5060, &|out, _| out.datagram(ToServer, b"ACK sip:a SIP/2.0\n")),
        ("a SYN with data for each flow", 80, &|out, _| out.open(b"GET / ")),
    ];

    let [empty, crafted] = ["empty.pcap", "crafted.pcap"].map(|name| work.path().join(name));
    made::write(&empty, (0, PACE), 0, |_| Ok(()))?;
    // Counting its bits also brings a mix into memory.
    let weighed = |name| recorded(name).and_then(|mix| Ok((bits_in(&mix)?, mix)));
    let mixes = [weighed("enterprise")?, weighed("apps")?];
    let mut tables = Vec::new();
    for &(name, port, flow) in attacks {
        made::write(&crafted, (MEGABYTES, PACE), port, |out| flow(out, &mut bait))?;
        let (bits, mut ratios, mut megabytes) = (bits_in(&crafted)?, Vec::new(), 0.0);
        for (mix_bits, mix) in mixes.iter().cycle().take(rounds(4)?) {
            let [loading, ordinary, attack] = run_together([&empty, mix, &crafted], &rules)?;
            let cost = |run: &Run, bits| (run.seconds - loading.seconds) / bits;
            ensure!(ordinary.seconds > loading.seconds, "the ordinary mix took no time");
            ratios.push(cost(&attack, bits) / cost(&ordinary, *mix_bits));
            megabytes = attack.peak_megabytes.max(megabytes);
        }
        let samples = Samples::new(Figure::cost("times as much"), vec![(Contender::Xskfw, ratios)]);
        tables.push((format!("{name}, in {megabytes:.0} MiB"), samples));
    }
    Ok(tables)
}

/// They take turns on one CPU, so that changes in the machine's speed fall on all alike.
fn run_together(captures: [&Path; 3], rules: &Path) -> Result<[Run; 3]> {
    reclaim_memory()?;
    let [first, second, third] = thread::scope(|scope| {
        let runs = captures.map(|capture| scope.spawn(move || run(Contender::Xskfw, capture, rules)));
        runs.map(|run| run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    Ok([first?, second?, third?])
}
