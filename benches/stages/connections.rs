//! The whole pipeline on one core: policy, tracking and NAT behind a /24.

use std::cell::LazyCell;
use std::fmt::Write;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};

use crate::router::{Packet, Router};

const CONNECTIONS: u32 = 944_000;
const PER_HOST: u32 = 59_000;
/// Packets in one of criterion's iterations.
const LOT: usize = 4000;
const POOL: &str = "[[nat.source]]\nout = 'wan'\nto = '198.51.100.0/24'\n";

/// In 32.0.0.0/3, outside the policy's set if it is odd.
fn remote(random: &mut fastrand::Rng, odd: bool) -> Ipv4Addr {
    Ipv4Addr::from_bits(random.u32(0x2000_0000..0x4000_0000) & !1 | u32::from(odd))
}

/// Every connection gets past all the rules but the last.
fn settings(flows: u32, rules: u32, addresses: u32) -> String {
    let mut random = fastrand::Rng::with_seed(2);
    let set = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{addresses}-addresses"));
    fs::write(
        &set,
        (0..addresses).map(|_| remote(&mut random, false).to_string() + "\n").collect::<String>(),
    )
    .unwrap();
    let mut text = format!("flows.max = {flows}\nsets.listed.files = [{set:?}]\n{POOL}");
    text += "[[policy.rule]]\ndst = '@listed'\naction = 'drop'\n";
    for rule in 0..rules - 2 {
        let (src, dst) = (Ipv4Addr::from_bits(0x0a00_0000 | (rule % 512) << 8), remote(&mut random, false));
        let (port, action) =
            ([443, 1024 + rule][rule as usize % 2], ["accept", "drop", "reject"][rule as usize % 3]);
        writeln!(text, "[[policy.rule]]\nsrc = '{src}/24'\ndst = '{dst}'\nproto = 'tcp'\nport = {port}\naction = '{action}'").unwrap();
    }
    text + "[[policy.rule]]\nin = 'lan'\nout = 'wan'\naction = 'accept'\n"
}

/// In a random order, from as few hosts as can hold them, to one server or else each to its own.
fn openings(count: u32, one_server: bool) -> Vec<Packet> {
    let (hosts, mut random) = (count.div_ceil(PER_HOST), fastrand::Rng::with_seed(3));
    let only = remote(&mut random, true);
    let opening = |number| {
        let client = (Ipv4Addr::from_bits(0x0a01_0001 + number % hosts), 1024 + (number / hosts) as u16);
        let server = if one_server { only } else { remote(&mut random, true) };
        Packet::opening(client.into(), SocketAddr::from((server, 443)))
    };
    let mut openings: Vec<_> = (0..count).map(opening).collect();
    random.shuffle(&mut openings);
    openings
}

fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_circumfix("VmRSS:", "kB"));
    size.unwrap().trim().parse::<usize>().unwrap() << 10
}

fn established(
    criterion: &mut Criterion,
    name: &str,
    count: u32,
    make: impl FnOnce() -> Router,
    one_server: bool,
) {
    let mut ready = LazyCell::new(|| {
        let (openings, before) = (openings(count, one_server), resident_bytes());
        let mut router = make();
        let data = router.connect(&openings);
        let bytes = resident_bytes() - before - size_of_val(data.as_slice());
        println!("\n{name}: {} bytes of memory a connection", bytes / count as usize);
        (router, data, 0)
    });
    let mut group = criterion.benchmark_group("established");
    group.throughput(Throughput::Elements(LOT as u64)).bench_function(name, |bencher| {
        let (router, data, at) = &mut *ready;
        let mut lot = || {
            *at = (*at + LOT) % data.len();
            router.forward(&data[*at..*at + LOT], |_| {})
        };
        bencher.iter_custom(|times| (0..times).map(|_| lot()).sum::<Duration>());
    });
}

/// The first packet of each connection, until the table and the subscribers' ports are nine tenths full.
fn opening(criterion: &mut Criterion, name: &str, make: impl FnOnce() -> Router, one_server: bool) {
    let mut ready = LazyCell::new(|| (make(), openings(CONNECTIONS, one_server)));
    let mut group = criterion.benchmark_group("opening");
    group
        .sampling_mode(SamplingMode::Flat)
        .sample_size(10)
        .throughput(Throughput::Elements(CONNECTIONS.into()));
    group.bench_function(name, |bencher| {
        let (router, openings) = &mut *ready;
        let mut fill = || {
            router.end_all();
            router.forward(openings, |_| {})
        };
        bencher.iter_custom(|times| (0..times).map(|_| fill()).sum::<Duration>());
    });
}

pub fn measure(criterion: &mut Criterion) {
    let router = |flows, rules, addresses| move || Router::new(&settings(flows, rules, addresses), "");
    established(criterion, "944k-connections", CONNECTIONS, router(1 << 20, 10, 10), true);
    established(criterion, "10m-connections", 10_000_000, router(10 << 20, 10, 10), true);
    opening(criterion, "944k-connections", router(1 << 20, 10, 10), true);
    for (name, rules, addresses) in [("policy-10-rules", 10, 10), ("policy-10k-rules", 10_000, 1_000_000)] {
        established(criterion, name, CONNECTIONS, router(1 << 20, rules, addresses), false);
        opening(criterion, name, router(1 << 20, rules, addresses), false);
    }
}
