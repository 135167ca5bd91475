//! `xskfw demo`, from a copy of the binary away from the checkout.

use std::fs;
use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;
use tempfile::TempDir;
use xskfw::lab::{Host, Process, wait_until};

/// All that the demo might leave on the machine that runs it.
const TRACES: &str = "ip -brief link; ip netns; find /run /sys/fs/bpf; cat /proc/self/mounts";

fn start(machine: &Host) -> Result<(TempDir, Process)> {
    let folder = tempfile::tempdir()?;
    machine.run(&format!("cp '{}' '{}'", env!("CARGO_BIN_EXE_xskfw"), folder.path().display()))?;
    let mut command = Command::new(folder.path().join("xskfw"));
    command.arg("demo").current_dir(&folder);
    Ok((folder, machine.spawn(command)?))
}

fn processes_from(folder: &TempDir) -> usize {
    let programs =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path().join("exe")).ok());
    programs.filter(|program| program.starts_with(folder)).count()
}

#[test]
fn the_demo_allows_blocks_and_offloads() -> Result<()> {
    let machine = Host::new()?;
    let before = machine.run(TRACES)?;
    let (folder, demo) = start(&machine)?;
    let output = demo.finish()?;
    assert!(output.contains("200 OK") && output.contains("[Drop] [**] [1:1:0]"), "{output}");
    let packets = |path: &str| -> Vec<u64> {
        let row = output.lines().find(|line| line.split_whitespace().nth(1) == Some(path)).expect(&output);
        row.split_whitespace().rev().take(2).map(|count| count.parse().unwrap()).collect()
    };
    assert!(matches!(packets("inspect")[..], [0, (100..)]), "{output}");
    assert!(matches!(packets("offload")[..], [in_xdp, in_worker] if in_xdp > in_worker), "{output}");
    assert_eq!((processes_from(&folder), fs::read_dir(&folder)?.count()), (0, 1));
    assert_eq!(machine.run(TRACES)?, before);
    Ok(())
}

#[test]
fn an_interrupted_demo_leaves_nothing() -> Result<()> {
    let machine = Host::new()?;
    let before = machine.run(TRACES)?;
    let (folder, mut demo) = start(&machine)?;
    demo.wait_for("allowed")?;
    assert!(processes_from(&folder) >= 2, "the demo and its firewall");
    demo.signal(Signal::SIGINT)?;
    assert!(!demo.wait()?.success());
    assert!(wait_until(|| processes_from(&folder) == 0));
    assert_eq!(machine.run(TRACES)?, before);
    Ok(())
}

#[test]
fn without_privilege_the_demo_says_what_to_do() -> Result<()> {
    let binary = env!("CARGO_BIN_EXE_xskfw");
    let machine = Host::new()?;
    let mut demo = machine.start(&format!("setpriv --bounding-set -all '{binary}' demo"))?;
    assert!(!demo.wait()?.success());
    assert!(demo.stderr().contains("run this as root"), "{}", demo.transcript());
    Ok(())
}
