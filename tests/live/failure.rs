//! What happens to traffic while no process runs.

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{CLIENT, Daemon, LAN, Lab, Layout, SERVER, WAN, WebServer, wait_until};

use crate::support::*;

const BYPASS: &str =
    r#"alert tcp any any -> any 5001 (msg:"bypassed"; bypass; flow:established,to_server; sid:40;)"#;

/// All that xskfw may leave on the firewall.
pub fn traces(lab: &Lab) -> Result<String> {
    lab.firewall.run("ip -details link; ethtool -k lan; find /sys/fs/bpf; find /run -type s")
}

pub fn end(daemon: &mut Daemon, signal: Signal) -> Result<()> {
    daemon.process.signal(signal)?;
    daemon.process.wait().map(drop)
}

fn a_killed_firewall_stays_closed_until_detach(layout: Layout) -> Result<()> {
    let lab = Lab::new(layout)?;
    let untouched = traces(&lab)?;
    let _webs = [WebServer::start(&lab.server, 80)?, WebServer::start(&lab.firewall, 80)?];
    let mut daemon = start(&lab, BOTH_PORTS, &format!("{BYPASS}\n{WATCH}"))?;
    let mut connections = Vec::new();
    for server in SERVER.both() {
        let mut pair = [5001, 7].map(|port| Echo::connect(&lab.client, &lab.server, server, port).unwrap());
        pair.iter_mut().try_for_each(|echo| echo.chat(3))?;
        connections.push(pair);
    }
    end(&mut daemon, Signal::SIGKILL)?;

    for (server, [offloaded, inspected]) in SERVER.both().into_iter().zip(&mut connections) {
        assert!(is_silent(&lab.client, server)? && is_silent(&lab.server, CLIENT.like(server))?);
        assert!(inspected.is_cut());
        offloaded.chat(3)?;
        assert!(pings(&lab.client, LAN.like(server))? && pings(&lab.server, WAN.like(server))?);
        assert_eq!(fetch(&lab.client, LAN.like(server), "/")?, CLIENT.like(server).to_string());
        assert_eq!(fetch(&lab.firewall, server, "/")?, WAN.like(server).to_string());
    }
    let mut status = daemon.command("status")?;
    assert!(!status.wait()?.success() && status.stderr().contains("xskfw detach"), "{}", status.transcript());

    assert!(daemon.command("detach")?.finish()?.contains("lan, wan"));
    assert_eq!(traces(&lab)?, untouched);
    for server in SERVER.both() {
        assert!(pings(&lab.client, server)?);
        assert_eq!(fetch(&lab.client, server, "/")?, CLIENT.like(server).to_string());
    }
    Ok(())
}
on_every_layout!(a_killed_firewall_stays_closed_until_detach);

fn a_failure_on_the_second_port_undoes_the_first(layout: Layout) -> Result<()> {
    let lab = Lab::new(layout)?;
    // Another instance's program stays on the second port.
    let mut other = start(&lab, "--iface wan --fail-open --set paths.pins=/sys/fs/bpf/other", NO_RULES)?;
    end(&mut other, Signal::SIGTERM)?;
    let before = traces(&lab)?;
    let mut refused = Daemon::launch(&lab.firewall, BINARY.as_ref(), BOTH_PORTS, WATCH)?;
    assert!(!refused.process.wait()?.success());
    assert!(
        refused.process.stderr().contains("wan already has an XDP program"),
        "{}",
        refused.process.transcript()
    );
    assert_eq!(traces(&lab)?, before);
    for server in SERVER.both() {
        assert!(pings(&lab.client, server)?);
    }
    Ok(())
}
on_every_layout!(a_failure_on_the_second_port_undoes_the_first);

#[test]
fn a_clean_exit_stays_closed_too_and_says_so() -> Result<()> {
    let lab = plain_lab()?;
    let mut daemon = start(&lab, "--iface lan", WATCH)?;
    let mut early = daemon.command("detach")?;
    assert!(!early.wait()?.success() && early.stderr().contains("stop it first"), "{}", early.transcript());
    daemon.process.signal(Signal::SIGTERM)?;
    assert!(daemon.process.wait()?.success());
    assert!(
        daemon.process.stderr().contains("is blocked") && daemon.process.stderr().contains("`xskfw detach`")
    );
    // One port must stop both what enters by it and what would leave by it.
    let inward = Datagrams::connect(&lab.server, &lab.client, CLIENT.ipv4, 7)?;
    let outward = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    for datagrams in [inward, outward] {
        datagrams.client.send(b"anyone?")?;
        assert!(datagrams.server_hears_nothing());
    }
    Ok(())
}

#[test]
fn fail_open_forwards_but_leaks_no_inside_source() -> Result<()> {
    let lab = plain_lab()?;
    end(&mut start(&lab, &format!("{BOTH_PORTS} --fail-open"), WATCH)?, Signal::SIGKILL)?;
    assert!(pings(&lab.client, SERVER.ipv4)? && pings(&lab.client, SERVER.ipv6)?);

    let mut daemon = start(&lab, &format!("{BOTH_PORTS} --fail-open --masquerade wan"), WATCH)?;
    let mut open = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    open.chat(2)?;
    end(&mut daemon, Signal::SIGKILL)?;
    open.chat(2)?;
    let fresh = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    fresh.client.send(b"from inside")?;
    assert!(fresh.server_hears_nothing());
    Ok(())
}

#[test]
fn a_frozen_process_counts_as_dead_until_it_runs_again() -> Result<()> {
    let lab = plain_lab()?;
    let mut daemon = start(&lab, BOTH_PORTS, WATCH)?;
    daemon.process.signal(Signal::SIGSTOP)?;
    assert!(pings(&lab.client, LAN.ipv4)?, "the host stays reachable");
    assert!(is_silent(&lab.client, SERVER.ipv4)?);
    daemon.process.signal(Signal::SIGCONT)?;
    assert!(pings(&lab.client, SERVER.ipv4)?);
    Ok(())
}

fn one_hung_worker_is_a_failure_until_it_runs_again(fail_open: bool) -> Result<()> {
    let lab = plain_lab()?;
    let arguments = format!("{BOTH_PORTS} --set fail-open={fail_open}");
    let daemon = start(&lab, &arguments, &format!("{BYPASS}\n{WATCH}"))?;
    let [mut offloaded, mut inspected] =
        [5001, 7].map(|port| Echo::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    offloaded.chat(3).and(inspected.chat(3))?;
    assert!(pings(&lab.client, SERVER.ipv4)?);
    daemon.process.with_thread_stopped("worker-0", || {
        // No slowness can fail this: a heartbeat only lapses.
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert_eq!(daemon.status()?["workers"][0]["alive"], false);
        assert!(!daemon.command("status")?.wait()?.success());
        offloaded.chat(3)?;
        for server in SERVER.both() {
            assert!(loses_none(&lab.client, "", 5, LAN.like(server))?);
            assert!(if fail_open {
                loses_none(&lab.client, "", 5, server)?
            } else {
                is_silent(&lab.client, server)?
            });
        }
        for command in ["reload", "kill --proto icmp"] {
            let outcome = daemon.command(command)?.finish();
            assert!(outcome.is_err_and(|error| error.to_string().contains("a worker hangs")), "{command}");
        }
        anyhow::Ok(())
    })??;
    wait_for_status(&daemon, |status| status["healthy"] == true)?;
    inspected.say("needle")?;
    alerts(&daemon, 1, 1).map(drop)
}

#[test]
fn one_hung_worker_closes_the_firewall() -> Result<()> {
    one_hung_worker_is_a_failure_until_it_runs_again(false)
}

#[test]
fn one_hung_worker_opens_a_firewall_that_fails_open() -> Result<()> {
    one_hung_worker_is_a_failure_until_it_runs_again(true)
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build can be made to panic")]
fn a_panic_while_inspecting_costs_only_that_flow() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.write("/run/lab.rules", WATCH)?;
    let options = format!("{BOTH_PORTS} -S /run/lab.rules -l /run/log --set flows.max=64");
    let mut process = lab.firewall.start(&format!("env XSKFW_PANIC_ON=poison {BINARY} {options}"))?;
    process.wait_for("ready")?;
    let [mut poisoned, mut spared] =
        [7, 9].map(|port| Echo::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    spared.say("a nee")?;
    poisoned.send("poison")?;
    process.wait_for("panicked")?;
    assert!(poisoned.is_cut());
    spared.say("dle")?;
    assert!(wait_until(|| lab.firewall.read("/run/log/fast.log").is_ok_and(|log| log.contains("watched"))));
    let status: serde_json::Value =
        serde_json::from_str(&lab.firewall.run(&format!("{BINARY} status --json"))?)?;
    assert_eq!(status["drops"]["inspection_failed"], 1);
    Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 11)?.chat(2)
}

#[test]
fn a_restart_keeps_translated_connections_and_judges_them_by_its_own_rules() -> Result<()> {
    let lab = plain_lab()?;
    let arguments = format!("{BOTH_PORTS} --masquerade wan");
    let mut daemon = start(&lab, &arguments, &format!("{BYPASS}\n{WATCH}"))?;
    let mut echoes =
        [5001, 7].map(|port| Echo::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    for (signal, size) in [(Signal::SIGKILL, 4096), (Signal::SIGTERM, 4096), (Signal::SIGKILL, 100)] {
        echoes.iter_mut().try_for_each(|echo| echo.chat(3))?;
        alerts(&daemon, 40, 1)?;
        end(&mut daemon, signal)?;
        daemon = start(&lab, &format!("{arguments} --set flows.max={size}"), &format!("{BYPASS}\n{WATCH}"))?;
    }
    echoes.iter_mut().try_for_each(|echo| echo.say("needle"))?;
    assert!(alerts(&daemon, 1, 2)?.iter().all(|line| line.contains(":7")));
    assert_eq!(alerts(&daemon, 40, 1)?.len(), 1);

    end(&mut daemon, Signal::SIGKILL)?;
    let daemon = start(&lab, &arguments, r#"drop tcp any any -> any 5001 (msg:"now denied"; sid:50;)"#)?;
    assert!(echoes[0].is_cut());
    echoes[1].chat(2)?;
    assert!(wait_until(
        || flow_to(&daemon, "TCP", SERVER.ipv4, 5001).is_ok_and(|flow| flow["path"] == "drop")
    ));
    Ok(())
}

#[test]
fn pins_that_would_go_with_the_process_are_noticed() -> Result<()> {
    let lab = plain_lab()?;
    let script = format!("umount /sys/fs/bpf && exec {BINARY} --iface lan -l /run/log --set flows.max=64");
    let mut process = lab.firewall.start(&format!("unshare --mount sh -c '{script}'"))?;
    process.wait_for("ready")?;
    assert!(
        process.stderr().contains("/sys/fs/bpf/xskfw goes with this process"),
        "{}",
        process.transcript()
    );
    drop(process);
    assert_eq!(start(&lab, "--iface lan", NO_RULES)?.status()?["warnings"], serde_json::json!([]));
    Ok(())
}
