//! What needs a real driver or another kernel runs in a QEMU guest, which starts this same program again.

use std::io::Write;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;
use xskfw::lab::{LAN, Lab, Layout, SERVER, Wiring, in_guest, wait_until};

use crate::bypass::{bypass_on, drop_on};
use crate::support::*;

/// Runs `body` if this is a guest, and otherwise boots one that runs the calling test.
pub fn within_guest(kernel: &str, nic: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if in_guest() {
        return body();
    }
    let _turn = ONE_AT_A_TIME.lock();
    let mut boot = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/guest"));
    boot.args([kernel, nic]).arg(std::env::current_exe()?).arg("--exact").args(std::thread::current().name());
    let output = boot.output()?;
    let console = String::from_utf8_lossy(&output.stdout);
    let passed = output.status.success() && console.contains(" 1 passed");
    if !passed {
        // Past the harness, which shows its report only at the end, where a CI log may be cut.
        let lines = Vec::from_iter(console.lines().filter(|line| !line.trim().is_empty()));
        writeln!(std::io::stderr(), "{}", lines[lines.len().saturating_sub(30)..].join("\n"))?;
    }
    ensure!(passed, "{console}{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
fn igb_passes_bypass_and_drop() -> Result<()> {
    within_guest("newest", "igb", || {
        let lab = Lab::new(Layout::new(Wiring::GuestNics, 4))?;
        for path in ["local", "kernel", "offload"] {
            bypass_on(&lab, path)?;
            lab.firewall.run(&format!("{BINARY} detach; rm -r /run/log"))?;
        }
        drop_on(&lab)
    })
}

fn zero_copy_works_and_recovers(driver: &str) -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::GuestNics, 4))?;
    let mut daemon = start(&lab, &example("zero-copy"), WATCH)?;
    let status = daemon.status()?;
    for port in [&status["ports"][0], &status["ports"][1]] {
        assert!(port["driver"] == driver && port["queues"] == 4 && port["zero_copy"] == true, "{status:#}");
    }
    assert!(pings(&lab.client, SERVER.ipv4)?, "{:#}\n{}", daemon.status()?, daemon.process.transcript());
    let connect = |port| Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port);
    let talk = |ports: std::ops::Range<u16>| {
        ports.into_iter().try_for_each(|port| connect(port)?.round_trip(&[7; 1400]).map(drop))
    };
    talk(7000..7016)?;
    // Nothing follows this packet that could push it out.
    std::thread::sleep(Duration::from_secs(5));
    talk(7016..7017)?;

    let flood = connect(9)?;
    let send = |count| (0..count).for_each(|_| drop(flood.client.send(&[0; 64])));
    daemon.process.signal(Signal::SIGSTOP)?;
    send(4000);
    // Some of these share the queue that the flood has filled.
    for port in 7100..7132 {
        let host = Datagrams::connect(&lab.client, &lab.firewall, LAN.ipv4, port)?;
        assert!(wait_until(|| host.client.send(b"hello").is_ok() && !host.server_hears_nothing()), "{port}");
    }
    daemon.process.signal(Signal::SIGCONT)?;
    send(8000);
    assert!(pings(&lab.client, SERVER.ipv4)?, "{}", daemon.process.transcript());
    let is_balanced = |status: &Value| {
        let workers = |name| {
            status["workers"].as_array().into_iter().flatten().map(|each| number(&each[name])).sum::<u64>()
        };
        let dropped: u64 =
            status["drops"].as_object().into_iter().flatten().map(|(_, count)| number(count)).sum();
        status["healthy"] == true
            && status["xdp"]["worker"]["packets"] == workers("transmitted") + workers("to_kernel") + dropped
    };
    // The ping may have passed a queue that is still full, where a single datagram can be lost.
    assert!(wait_until(|| flood.server_hears_nothing()));
    talk(7020..7036)?;
    let status = wait_for_status(&daemon, is_balanced)?;
    assert!(
        number(&status["xdp"]["worker"]["packets"]) > 1000 && status["drops"]["stray_frame"] == 0,
        "{status:#}"
    );
    Ok(())
}

#[test]
fn zero_copy_on_igb() -> Result<()> {
    within_guest("newest", "igb", || zero_copy_works_and_recovers("igb"))
}

#[test]
fn zero_copy_on_virtio() -> Result<()> {
    within_guest("newest", "virtio", || zero_copy_works_and_recovers("virtio_net"))
}

#[test]
fn an_old_kernel_is_refused_by_name() -> Result<()> {
    within_guest("6.1", "virtio", || {
        let output = Command::new(BINARY).args(["--iface", "eth0"]).output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains("this is Linux 6.1, and xskfw needs 6.6"),
            "{message}"
        );
        Ok(())
    })
}
