//! Counts the instructions of the hot stages under valgrind, so that a slowdown fails without a clock.
//!
//! The counts are those of the test build. They show a change of work, not the speed of a release.

#[path = "../benches/stages/router.rs"]
mod router;

use std::env;
use std::process::Command;

use router::{Packet, Router};

const PACKETS: u16 = 2048;
/// Compilers differ by less. A count that falls by as much fails too, so that the table stays tight.
const TOLERANCE: f64 = 1.15;

const ACCEPTING: &str =
    "flows.max = 8192\npolicy.default = 'accept'\nnat.source = [{ out = 'wan', to = '198.51.100.0/24' }]";
const CONTENT: &str = r#"drop ip any any -> any any (content:"forbidden"; sid:1;)"#;

/// Each with its instructions for one packet.
const STAGES: [(&str, f64); 3] = [("opening", 9_400.0), ("established", 1_440.0), ("inspected", 5_300.0)];

#[inline(never)]
fn counted(router: &mut Router, packets: &[Packet]) {
    router.forward(packets, |_| {});
}

fn run(stage: &str) {
    let mut router = if stage == "inspected" {
        Router::new("flows.max = 8192", CONTENT)
    } else {
        Router::new(ACCEPTING, "")
    };
    // The sweep goes by the clock.
    router.started = None;
    let opening = |port| Packet::opening(([10, 1, 0, 1], port).into(), ([32, 0, 0, 1], 443).into());
    let openings: Vec<_> = (1024..1024 + PACKETS).map(opening).collect();
    let packets = if stage == "opening" { openings } else { router.connect(&openings) };
    counted(&mut router, &packets);
    router.end_all();
}

fn count(stage: &str) -> f64 {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--collect-atstart=no"])
        .args(["--toggle-collect=instructions::counted", "--read-inline-info=no"])
        .arg(env::current_exe().unwrap())
        .env("STAGE", stage)
        .output()
        .expect("valgrind is needed; `make test` installs it");
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    let total = report.lines().find_map(|line| line.split_once("Collected :")?.1.trim().parse::<f64>().ok());
    total.expect("valgrind reports a total") / f64::from(PACKETS)
}

#[test]
#[cfg_attr(
    not(all(target_arch = "x86_64", debug_assertions)),
    ignore = "the counts are for x86-64 test builds"
)]
fn the_hot_stages_take_as_many_instructions_as_they_did() {
    if let Ok(stage) = env::var("STAGE") {
        return run(&stage);
    }
    let counts = STAGES.map(|(stage, expected)| (stage, count(stage).round(), expected));
    let holds = |&(_, counted, expected): &(_, f64, f64)| {
        (1.0 / TOLERANCE..TOLERANCE).contains(&(counted / expected))
    };
    assert!(counts.iter().all(holds), "(stage, counted, expected): {counts:?}");
}
