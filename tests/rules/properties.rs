//! Random rules on random traffic.

use std::collections::BTreeSet;

use fastrand::Rng;
use xskfw::detect::load_text;

use crate::traffic::{CLIENT, Engine, INLINE, Talk, datagram, options, settings};

/// The most alerts that a packet logs.
const MAX_ALERTS: usize = 15;

fn text(random: &mut Rng, lengths: std::ops::Range<usize>) -> String {
    (0..random.usize(lengths)).map(|_| char::from(b"abcdAB"[random.usize(..6)])).collect()
}

struct Content {
    text: String,
    nocase: bool,
    negated: bool,
    relative: bool,
    skip: i64,
    span: Option<i64>,
}

impl Content {
    /// Mostly a piece of one of the samples. A `steady` one stays matched as its data grows.
    fn random(random: &mut Rng, samples: &[String], first: bool, steady: bool) -> Self {
        let (sample, len) =
            (&samples[random.usize(..samples.len())], random.usize(if first { 3..14 } else { 1..5 }));
        let start = random.usize(..=sample.len() - len);
        let relative = !first && random.bool();
        let placed = relative || !steady && random.u8(..3) == 0;
        Self {
            text: sample[start..start + len].into(),
            nocase: random.u8(..4) == 0,
            negated: !steady && !first && random.u8(..4) == 0,
            relative,
            skip: if placed { random.i64(if relative && !steady { -6..6 } else { 0..6 }) } else { 0 },
            span: (placed && random.bool()).then(|| len as i64 + random.i64(0..30)),
        }
    }

    fn written(&self) -> String {
        let [skip, span] = if self.relative { ["distance", "within"] } else { ["offset", "depth"] };
        let modifiers = [
            self.nocase.then(|| "nocase;".to_string()),
            (self.relative || self.skip != 0).then(|| format!("{skip}:{};", self.skip)),
            self.span.map(|len| format!("{span}:{len};")),
        ];
        let negation = if self.negated { "!" } else { "" };
        format!(
            "content:{negation}\"{}\"; {}",
            self.text,
            modifiers.into_iter().flatten().collect::<String>()
        )
    }
}

/// Tries every place, with no index and no short cut.
fn holds(contents: &[Content], data: &str, cursor: i64) -> bool {
    let [content, rest @ ..] = contents else { return true };
    let (start, len) = (content.skip + if content.relative { cursor } else { 0 }, content.text.len() as i64);
    let end = content.span.map_or(i64::MAX, |span| start + span).min(data.len() as i64);
    let mut places = (start.max(0)..=end - len).filter(|&at| {
        let there = &data[at as usize..(at + len) as usize];
        there == content.text || content.nocase && there.eq_ignore_ascii_case(&content.text)
    });
    if content.negated {
        places.next().is_none() && holds(rest, data, cursor)
    } else {
        places.any(|at| holds(rest, data, at + len))
    }
}

fn random_rules(random: &mut Rng, samples: &[String], count: usize, steady: bool) -> Vec<Vec<Content>> {
    let rule = |_| {
        (0..random.usize(1..4)).map(|index| Content::random(random, samples, index == 0, steady)).collect()
    };
    (0..count).map(rule).collect()
}

fn written(rules: &[Vec<Content>], opening: impl Fn(usize) -> &'static str) -> String {
    let line = |(sid, rule): (usize, &Vec<Content>)| {
        format!(
            "alert {} {} sid:{sid};)\n",
            opening(sid),
            rule.iter().map(Content::written).collect::<String>()
        )
    };
    (1..).zip(rules).map(line).collect()
}

#[test]
fn the_prefilter_hides_nothing_that_plain_evaluation_finds() {
    let (mut random, mut matches) = (Rng::with_seed(5), 0);
    for count in [3, 40, 200, 600].repeat(6) {
        let samples: Vec<_> = (0..count / 2 + 5).map(|_| text(&mut random, 14..90)).collect();
        let rules = random_rules(&mut random, &samples, count, false);
        let mut on_packets = Engine::new(&written(&rules, |sid| {
            ["udp any any -> any any (", "udp any any -> any 53000 ("][sid % 2]
        }));
        let mut on_fields = Engine::new(&written(&rules, |_| "http any any -> any any (http.user_agent;"));
        let mut talk = Talk::open();
        for sample in &samples {
            let matching = (1..).zip(&rules).filter(|(_, rule)| holds(rule, sample, 0));
            let expected: Vec<u32> = matching.map(|(sid, _)| sid).take(MAX_ALERTS).collect();
            assert_eq!(on_packets.sids(&[datagram(1, sample.as_bytes())]), expected, "{sample}");
            talk = talk
                .ask(format!("GET / HTTP/1.1\r\nUser-Agent: {sample}\r\n\r\n"))
                .answer("HTTP/1.1 204 No\r\n\r\n");
            assert_eq!(on_fields.sids(&std::mem::take(&mut talk.frames)), expected, "{sample}");
            matches += expected.len();
        }
    }
    assert!(matches > 3000, "{matches}");
}

#[test]
fn the_prefilter_hides_nothing_behind_a_dot_prefix() {
    let (mut random, mut matches) = (Rng::with_seed(6), 0);
    for count in [3, 40, 200].repeat(6) {
        let dotted = |_| format!(".{}", text(&mut random, 14..24).replace('d', "."));
        let samples: Vec<_> = (0..count / 2 + 5).map(dotted).collect();
        let rules = random_rules(&mut random, &samples, count, false);
        let mut engine =
            Engine::new(&written(&rules, |_| "http any any -> any any (http.user_agent; dotprefix;"));
        for (port, sample) in (1..).zip(&samples) {
            let matching = (1..).zip(&rules).filter(|(_, rule)| holds(rule, sample, 0));
            let expected: Vec<u32> = matching.map(|(sid, _)| sid).take(MAX_ALERTS).collect();
            let request = format!("GET / HTTP/1.1\r\nUser-Agent: {}\r\n\r\n", &sample[1..]);
            assert_eq!(
                engine.sids(&Talk::new(CLIENT, port, 80).connect().ask(request).frames),
                expected,
                "{sample}"
            );
            matches += expected.len();
        }
    }
    assert!(matches > 500, "{matches}");
}

/// Sends the text in random pieces, some of them out of order or twice.
fn cut(mut talk: Talk, side: usize, mut text: &[u8], random: &mut Rng) -> Talk {
    let (first, longest) = (talk.frames.len(), [1, 3, 20, 200][random.usize(..4)]);
    while !text.is_empty() {
        let (piece, rest) = text.split_at(random.usize(1..=longest).min(text.len()));
        (talk, text) = (talk.send(side, "A", piece), rest);
    }
    for _ in 0..random.usize(..4) {
        let [a, b] = [(); 2].map(|()| random.usize(first..talk.frames.len()));
        if random.bool() { talk.frames.swap(a, b) } else { talk.frames.insert(a, talk.frames[b].clone()) }
    }
    talk
}

#[test]
fn cutting_a_stream_differently_changes_nothing() {
    const ON_FIELDS: [&str; 4] = [
        "http any any -> any any (http.uri;",
        "http any any -> any any (http.header;",
        "http any any -> any any (http.request_body;",
        "http any any -> any any (flow:to_client; file.data;",
    ];
    let (mut random, mut matches) = (Rng::with_seed(6), 0);
    for round in 0..150 {
        let samples: Vec<_> = (0..4).map(|_| text(&mut random, 20..60)).collect();
        let [uri, header, sent, received] = &samples[..] else { unreachable!() };
        let request =
            format!("POST /{uri} HTTP/1.1\r\nA: {header}\r\nContent-Length: {}\r\n\r\n{sent}", sent.len());
        let response = format!(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n{received}\r\n0\r\n\r\n",
            received.len()
        );
        let on_stream = round % 3 == 0;
        let rules = random_rules(&mut random, &samples, if on_stream { 7 } else { MAX_ALERTS }, on_stream);
        let rules = written(&rules, |sid| {
            if on_stream { "tcp any any -> any any (flow:established;" } else { ON_FIELDS[sid % 4] }
        });
        let loaded = load_text(rules.as_bytes(), &settings(&[]), &options(INLINE)).unwrap();
        let fired = |talk: Talk| BTreeSet::from_iter(Engine::of(&loaded, &[], INLINE).sids(&talk.frames));
        let whole = fired(Talk::open().ask(&request).answer(&response));
        for _ in 0..6 {
            let asked = cut(Talk::open(), 0, request.as_bytes(), &mut random);
            assert_eq!(
                fired(cut(asked, 1, response.as_bytes(), &mut random)),
                whole,
                "{rules}{request}\n{response}"
            );
        }
        matches += whole.len();
    }
    assert!(matches > 300, "{matches}");
}
