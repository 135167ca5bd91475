//! What needs a real driver runs in a QEMU guest, which starts this same program again.

use std::process::Command;

use anyhow::{Result, ensure};
use xskfw::lab::{Lab, Layout, Wiring, in_guest};

use crate::bypass::{bypass_on, drop_on};
use crate::support::*;

/// Runs `body` if this is a guest, and otherwise boots one that runs the test `name`.
pub fn within_guest(name: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    if in_guest() {
        return body();
    }
    let mut boot = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/guest"));
    let output = boot.arg(std::env::current_exe()?).args(["--exact", name]).output()?;
    let console = String::from_utf8_lossy(&output.stdout);
    let passed = output.status.success() && console.contains(" 1 passed");
    ensure!(passed, "{console}{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
fn igb_has_zero_copy_on_four_queues_and_passes_bypass_and_drop() -> Result<()> {
    within_guest("guest::igb_has_zero_copy_on_four_queues_and_passes_bypass_and_drop", || {
        let lab = Lab::new(Layout::new(Wiring::GuestNics, 4))?;
        let status = start(&lab, &format!("{BOTH_PORTS} --queues 4"), NO_RULES)?.status()?;
        for port in [&status["ports"][0], &status["ports"][1]] {
            assert!(
                port["driver"] == "igb" && port["queues"] == 4 && port["zero_copy"] == true,
                "{status:#}"
            );
        }
        let afresh = || lab.firewall.run(&format!("{BINARY} detach; rm -r /run/log"));
        for path in ["local", "kernel", "offload"] {
            afresh()?;
            bypass_on(&lab, path)?;
        }
        afresh()?;
        drop_on(&lab)
    })
}
