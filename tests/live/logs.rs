//! The log files of a running firewall.

use std::path::Path;

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{Daemon, Lab, Layout, SERVER, Wiring, wait_until};

const PINGS: &str = "alert icmp any any -> any any (msg:\"Ping\"; itype:8; sid:1;)";

fn start<'a>(lab: &'a Lab, arguments: &str, rules: &str) -> Result<Daemon<'a>> {
    let binary = Path::new(env!("CARGO_BIN_EXE_xskfw"));
    Daemon::start(&lab.firewall, binary, &format!("--iface lan --iface wan {arguments}"), rules)
}

/// Fails unless each is answered.
fn ping(lab: &Lab, count: usize) -> Result<()> {
    let report = lab.client.run(&format!("ping -q -f -W 30 -c {count} {}", SERVER.ipv4))?;
    assert!(report.contains(&format!("{count} received")), "{report}");
    Ok(())
}

#[test]
fn a_hangup_reopens_rotated_logs() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let mut daemon = start(&lab, "", PINGS)?;
    ping(&lab, 2)?;
    assert!(wait_until(|| daemon.eve().is_ok_and(|records| records.len() == 2)));
    lab.firewall.run("cd /run/log; mv fast.log fast.log.1; mv eve.json eve.json.1")?;
    daemon.process.signal(Signal::SIGHUP)?;
    assert!(wait_until(|| daemon.eve().is_ok()));
    ping(&lab, 3)?;
    assert!(wait_until(|| daemon.eve().is_ok_and(|records| records.len() == 3)));
    assert_eq!(daemon.fast_log()?.lines().count(), 3);
    assert_eq!(lab.firewall.read("/run/log/eve.json.1")?.lines().count(), 2);
    Ok(())
}

#[test]
fn a_full_disk_loses_whole_counted_lines_and_no_traffic() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.run("mkdir /run/log; mount -t tmpfs -o size=16k tmpfs /run/log")?;
    let daemon = start(&lab, "", PINGS)?;
    ping(&lab, 200)?;
    let counts = || -> Result<_> {
        let written = daemon.eve()?.len() + daemon.fast_log()?.lines().count();
        Ok((written as u64, daemon.status()?["log_records_lost"].as_u64().unwrap()))
    };
    assert!(
        wait_until(|| counts().is_ok_and(|(written, lost)| written + lost == 400 && lost > 0)),
        "{:?}",
        counts()
    );
    assert!(daemon.process.stderr().contains("No space left"));
    Ok(())
}

#[test]
fn a_stalled_disk_does_not_stall_forwarding() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.run("mkdir /run/log; mkfifo /run/log/eve.json")?;
    let _never_reads = lab.firewall.start("sleep 600 <>/run/log/eve.json")?;
    let daemon = start(&lab, "", PINGS)?;
    ping(&lab, 40_000)?;
    let alerts = &daemon.status()?["alerts"];
    assert!(alerts["raised"] == 40_000 && alerts["lost"] != 0, "{alerts}");
    Ok(())
}
