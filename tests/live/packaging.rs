//! The service, and the programs that drive xskfw where it is installed.

use anyhow::Result;
use xskfw::lab::{Daemon, Host, SERVER};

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
