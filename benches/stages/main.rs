//! Each stage of the pipeline by itself, and then all of them without sockets.

mod connections;
mod router;

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use criterion::{Criterion, Throughput};
use etherparse::PacketBuilder;
use xskfw::app::{App, Needs, ProtocolId};
use xskfw::config::Reassembly;
use xskfw::detect::literal::{Literal, Matcher};
use xskfw::flow::stream::{Limits, Reassembler};
use xskfw::flow::tcp::Tracker;
use xskfw::flow::{FlowIndex, FlowTable};
use xskfw::model::{Direction, Timestamp, Tuple};
use xskfw::pipeline::{BATCH, Origin};
use xskfw::ring::{Exchange, Packet};
use xskfw::route::{Entry, Link, Routing};
use xskfw::wire::rewrite::{self, End};
use xskfw::wire::{Headers, checksum};

use router::Router;

/// As in the product.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const FLOWS: u16 = 10_000;
const REQUEST: &[u8] = b"GET /images/logo.png?size=large HTTP/1.1\r\nHost: www.example.com\r\n\
    User-Agent: Mozilla/5.0 (X11; Linux x86_64)\r\nAccept: image/png\r\nCookie: session=0123456789abcdef\r\n\r\n";
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: image/png\r\nContent-Length: 4\r\n\r\n.PNG";

fn segment(payload: &[u8]) -> (Vec<u8>, Headers) {
    let mut frame = Vec::new();
    let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 1, 0, 1], [203, 0, 113, 2], 64);
    ip.tcp(40_000, 80, 1000, 65535).ack(1).write(&mut frame, payload).unwrap();
    let headers = Headers::decode(&frame).unwrap();
    (frame, headers)
}

fn letters(random: &mut fastrand::Rng, count: usize) -> Vec<u8> {
    (0..count).map(|_| random.alphanumeric() as u8).collect()
}

fn headers(criterion: &mut Criterion) {
    let (mut frame, headers) = segment(b"ten bytes.");
    criterion.bench_function("stage/decode", |bencher| bencher.iter(|| Headers::decode(black_box(&frame))));
    let mut tracker = Tracker::default();
    criterion.bench_function("stage/track", |bencher| {
        bencher.iter(|| tracker.track(Direction::ToServer, &headers.tcp(black_box(&frame)).unwrap()));
    });
    criterion.bench_function("stage/translate", |bencher| {
        bencher.iter(|| {
            rewrite::translate(
                black_box(&mut frame),
                &headers,
                End::Source,
                black_box((headers.tuple.dst, 1024)),
            )
        });
    });
}

fn tables(criterion: &mut Criterion) {
    let index = Arc::new(FlowIndex::private(1 << 20).unwrap());
    let (mut flows, first) = (FlowTable::<()>::create(&index, 1).remove(0), segment(&[]).1.tuple);
    let tuples: Vec<_> = (0..FLOWS).map(|src_port| Tuple { src_port, ..first }).collect();
    for tuple in &tuples {
        assert!(flows.open(index.hasher.hash(tuple, 0), tuple, 0, Direction::ToServer, Timestamp(0)).is_ok());
    }
    let mut turns = tuples.iter().cycle();
    criterion.bench_function("stage/find-flow", |bencher| {
        bencher.iter(|| index.find(turns.next().unwrap(), 0).unwrap())
    });

    let (mut routing, mut random) = (Routing::default(), fastrand::Rng::with_seed(4));
    routing.add_link(Link::ethernet(2, "wan", [2; 6], 1500));
    let mut remote = || std::net::Ipv4Addr::from_bits(random.u32(0x2000_0000..0x4000_0000) & !0xff).into();
    let networks: Vec<_> = (0..FLOWS).map(|_| remote()).collect();
    for &network in &networks {
        routing.add_route(ipnet::IpNet::new_assert(network, 24), Entry::via(2, Some(first.dst_ip())));
    }
    let mut turns = networks.iter().cycle();
    criterion.bench_function("stage/route", |bencher| {
        bencher.iter(|| routing.route(2, first.src_ip(), *turns.next().unwrap()))
    });
}

fn payloads(criterion: &mut Criterion) {
    let mut random = fastrand::Rng::with_seed(5);
    let (text, limits) =
        (letters(&mut random, 1448), Limits::new(&Reassembly { depth: 0, ..Reassembly::default() }));
    let (mut frame, headers) = segment(&text);
    let mut group = criterion.benchmark_group("stage");
    group.throughput(Throughput::Bytes(text.len() as u64));
    group.bench_function("checksum", |bencher| {
        bencher.iter(|| checksum::transport_is_valid(black_box(&frame), &headers))
    });

    let (mut tracker, mut streams, mut seq) = (Tracker::default(), Reassembler::default(), 0u32);
    group.bench_function("reassemble", |bencher| {
        bencher.iter(|| {
            seq = seq.wrapping_add(text.len() as u32);
            frame[headers.transport + 4..][..4].copy_from_slice(&seq.to_be_bytes());
            let step = tracker.track(Direction::ToServer, &headers.tcp(&frame).unwrap());
            streams.admit(Direction::ToServer, &mut frame, &headers, step, &limits);
            assert_eq!(
                streams.next_chunk(Direction::ToServer, &limits).unwrap().new_bytes().len(),
                text.len()
            );
        });
    });
    for count in [2, 5000] {
        let words: Vec<_> = (0..count).map(|at| letters(&mut random, 4 + at % 16)).collect();
        let matcher =
            Matcher::new(words.iter().zip(0..).map(|(bytes, id)| Literal { bytes, nocase: id % 2 == 0, id }));
        group.bench_function(format!("match-{count}-literals"), |bencher| {
            bencher.iter(|| matcher.scan(black_box(&text), 0, |id, _| _ = black_box(id)));
        });
    }

    let (mut app, mut needs) = (App::new(&headers.tuple, Direction::ToServer), Needs::default());
    needs.parse(ProtocolId::named("http").unwrap());
    group.throughput(Throughput::Bytes((REQUEST.len() + RESPONSE.len()) as u64)).bench_function(
        "parse-http",
        |bencher| {
            bencher.iter(|| {
                for (direction, message) in [(Direction::ToServer, REQUEST), (Direction::ToClient, RESPONSE)]
                {
                    app.feed(direction, message, &needs);
                    assert!(app.transactions().count() == 1 && app.settle(direction, &limits));
                }
            });
        },
    );
}

fn inspection(criterion: &mut Criterion) {
    let mut router = Router::new("", "drop ip any any -> any any (content:\"forbidden\"; sid:1;)");
    let opening =
        |port| router::Packet::opening(([10, 1, 0, 1], port).into(), ([203, 0, 113, 2], 5001).into());
    let data = router.connect(&(1024..1024 + FLOWS).map(opening).collect::<Vec<_>>());
    let mut group = criterion.benchmark_group("inspected");
    group.throughput(Throughput::Elements(FLOWS.into()));
    group.bench_function("10k-connections", |bencher| bencher.iter(|| router.forward(&data, |_| {})));
}

/// From one core to another, a batch at a time. An item is as large as a worker's.
fn hand_over(criterion: &mut Criterion) {
    type Item = (Packet, Origin);
    let mut group = criterion.benchmark_group("stage");
    group.throughput(Throughput::Elements(BATCH as u64)).bench_function("hand-over", |bencher| {
        let [mut sender, mut receiver] = Exchange::<Item>::between(2).unwrap().try_into().ok().unwrap();
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut batch = Vec::with_capacity(BATCH);
                while !done.load(Relaxed) {
                    receiver.receive(0, BATCH, &mut batch);
                    black_box(&mut batch).clear();
                }
            });
            bencher.iter(|| {
                for _ in 0..BATCH {
                    while sender.send(1, (Packet::Owned(Vec::new()), Origin::default())).is_err() {}
                }
                sender.announce();
            });
            done.store(true, Relaxed);
        });
    });
}

fn main() {
    let brief = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    let mut criterion = brief.nresamples(5000).configure_from_args();
    for measure in [headers, tables, payloads, hand_over, inspection, connections::measure] {
        measure(&mut criterion);
    }
}
