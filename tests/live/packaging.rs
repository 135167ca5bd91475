//! The service, and the programs that drive xskfw where it is installed.

use std::os::unix::net::UnixDatagram;

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{Daemon, Host, PATIENCE, SERVER};

use crate::support::*;

const UNIT: &str = include_str!("../../packaging/xskfw.service");

#[test]
fn systemd_finds_nothing_wrong_with_the_unit() -> Result<()> {
    let host = Host::new()?;
    host.write("/run/xskfw.service", &UNIT.replace("/usr/bin/xskfw", BINARY))?;
    assert_eq!(host.run("systemd-analyze verify --man=no /run/xskfw.service 2>&1")?, "");
    host.run("systemd-analyze security --offline=yes --threshold=40 /run/xskfw.service").map(drop)
}

#[test]
fn the_units_capabilities_are_enough() -> Result<()> {
    let lab = plain_lab()?;
    let granted = UNIT.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let granted = granted.to_lowercase().replace("cap_", "+").replace(' ', ",");
    // That one more stands in for the unit's LimitMEMLOCK, which not every machine lets a test raise.
    let limits = format!("setpriv --no-new-privs --bounding-set -all,{granted},+ipc_lock");
    lab.firewall.write("/run/confined", &format!("#!/bin/sh\nexec {limits} {BINARY} \"$@\"\n"))?;
    lab.firewall.run("chmod +x /run/confined")?;
    let options = format!(
        "{BOTH_PORTS} --masquerade wan --set flows.max=4096 --set mirror=true --metrics 127.0.0.1:9469"
    );
    let daemon = Daemon::start(&lab.firewall, "/run/confined".as_ref(), &options, WATCH)?;
    Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?.say("needle")?;
    alerts(&daemon, 1, 1)?;
    wait_for_status(&daemon, |status| number(&status["copies"]["made"]) > 0)?;
    daemon.command("reload")?.finish().map(drop)
}

#[test]
fn systemd_is_told_of_readiness_and_then_reassured() -> Result<()> {
    let (lab, folder) = (plain_lab()?, tempfile::tempdir()?);
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path)?;
    systemd.set_read_timeout(Some(PATIENCE))?;
    let environment = format!("NOTIFY_SOCKET={} WATCHDOG_USEC=400000 WATCHDOG_PID=$$", path.display());
    lab.firewall.write("/run/service", &format!("#!/bin/sh\nexec env {environment} {BINARY} \"$@\"\n"))?;
    lab.firewall.run("chmod +x /run/service")?;
    let options = format!("{BOTH_PORTS} --set flows.max=4096 --set paths.state=/run/state");
    let daemon = Daemon::launch(&lab.firewall, "/run/service".as_ref(), &options, WATCH)?;
    for expected in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        let mut message = [0; 64];
        let len = systemd.recv(&mut message)?;
        assert_eq!(str::from_utf8(&message[..len])?.trim(), expected);
        assert_eq!(daemon.status()?["workers"][0]["alive"], true);
    }
    Ok(())
}

#[test]
fn a_service_that_fails_after_a_boot_closes_the_ports_that_it_had() -> Result<()> {
    const SOUND: &str = "flows.max = 4096\npaths.state = '/run/state'\npolicy.default = 'inspect'\n";
    let lab = plain_lab()?;
    lab.firewall
        .write("/run/service", &format!("#!/bin/sh\nNOTIFY_SOCKET=/run/none exec {BINARY} \"$@\"\n"))?;
    lab.firewall.run("chmod +x /run/service")?;
    let launch = |settings: &str| {
        lab.firewall.write("/run/lab.toml", settings)?;
        Daemon::launch(
            &lab.firewall,
            "/run/service".as_ref(),
            &format!("-c /run/lab.toml {BOTH_PORTS}"),
            WATCH,
        )
    };
    let fail =
        || launch(&format!("{SOUND}typo = 1"))?.process.wait().map(|end| assert_eq!(end.code(), Some(1)));
    let run_and_stop = || {
        let mut daemon = launch(SOUND)?;
        daemon.process.wait_for("ready")?;
        assert!(pings(&lab.client, SERVER.ipv4)?);
        daemon.process.signal(Signal::SIGTERM)?;
        daemon.process.wait()
    };
    fail()?;
    assert!(pings(&lab.client, SERVER.ipv4)?, "it has never run");
    run_and_stop()?;
    // This takes away the pins and leaves the disk alone, as a boot does.
    lab.firewall.run(&format!("{BINARY} detach --force --set paths.state=/run/other"))?;
    fail()?;
    lab.firewall.run("ip address add 10.0.1.9/24 dev lan")?;
    fail()?;
    assert!(is_silent(&lab.client, SERVER.ipv4)? && pings(&lab.client, [10, 0, 1, 9].into())?);
    assert!(!lab.firewall.succeeds(&format!("{BINARY} -c /run/lab.toml detach"))?, "it had a policy");
    run_and_stop()?;
    lab.firewall.run(&format!("{BINARY} -c /run/lab.toml detach --force"))?;
    fail()?;
    assert!(pings(&lab.client, SERVER.ipv4)?);
    Ok(())
}

#[test]
fn the_manual_page_and_the_completions_name_every_command() -> Result<()> {
    let host = Host::new()?;
    let help = host.run(&format!("{BINARY} --help"))?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"status"), "{help}");
    let page = host.run(&format!("{BINARY} manual"))?;
    host.run(&format!("{BINARY} completions bash >/run/xskfw.bash; bash -n /run/xskfw.bash"))?;
    let completions = host.read("/run/xskfw.bash")?;
    for command in commands.into_iter().filter(|&command| command != "help") {
        assert!(page.contains(&format!(".SS \"xskfw {command}\"")), "{command}");
        assert!(completions.contains(&format!("xskfw,{command})")), "{command}");
    }
    Ok(())
}

#[test]
fn suricata_update_tests_and_reloads_and_keeps_bad_rules_out() -> Result<()> {
    const RULES: &str = "/run/update/rules/suricata.rules";
    let lab = plain_lab()?;
    lab.firewall.run(&format!("mkdir -p /run/update/rules; touch {RULES}"))?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} -s {RULES}"), NO_RULES)?;
    let settings = format!(
        "sources: [file:///run/source.rules]\ndist-rule-directory: /run/none\n\
         test-command: {BINARY} -T -S $OUTPUT_FILENAME\nreload-command: {BINARY} reload\n"
    );
    lab.firewall.write("/run/update.yaml", &settings)?;
    let update = |options: &str| -> Result<_> {
        lab.firewall.write(
            "/run/source.rules",
            &format!("drop udp any any -> any any (msg:\"New\"; {options} sid:7;)\n"),
        )?;
        let mut process = lab.firewall.start("suricata-update -c /run/update.yaml -D /run/update --force")?;
        Ok((process.wait()?.success(), process.transcript()))
    };
    let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    pair.round_trip(b"fresh threat")?;

    let (succeeded, said) = update("content:\"threat\";")?;
    assert!(succeeded, "{said}");
    let (succeeded, said) = update("no_such_keyword;")?;
    assert!(!succeeded && said.contains("no_such_keyword"), "{said}");
    assert!(lab.firewall.read(RULES)?.contains("threat"));
    pair.client.send(b"fresh threat")?;
    assert!(pair.server_hears_nothing());
    alerts(&daemon, 7, 1).map(drop)
}
