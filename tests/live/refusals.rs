//! Bad input gives the cause and the fix, and leaves the host as it was.

use anyhow::{Result, ensure};
use xskfw::lab::{Daemon, Lab, Layout, SERVER, Wiring};

use crate::failure::traces;
use crate::support::*;

fn refused(lab: &Lab, command: &str, expected: &[&str]) -> Result<()> {
    let before = traces(lab)?;
    let mut process = lab.firewall.start(command)?;
    ensure!(process.wait()?.code() == Some(1), "not refused: {}", process.transcript());
    let message = process.stderr();
    ensure!(expected.iter().all(|part| message.contains(part)), "{expected:?} is not in {message}");
    assert_eq!(traces(lab)?, before);
    Ok(())
}

fn run(arguments: &str) -> String {
    format!("{BINARY} -l /run/log {arguments}")
}

#[test]
fn ports_that_cannot_be_used() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Untouched, 2))?;
    refused(&lab, &run("--iface lan --iface eth7"), &["no interface eth7", "lan, wan"])?;
    refused(&lab, &run("--iface lo"), &["lo is not an Ethernet port"])?;
    refused(&lab, &run("--iface lan --queues 4"), &["lan has 2 receive queue", "at most 2", "--queues 2"])?;
    refused(&lab, &run("--iface lan --masquerade wan"), &["add --iface wan"])?;
    refused(&lab, &run("--iface wan --masquerade wna"), &["no interface wna to masquerade"])?;
    refused(&lab, &run("--iface lan --cpus 4000"), &["CPU 4000", "--cpus"])?;
    lab.firewall.run("ethtool -L wan rx 1")?;
    refused(&lab, &run("--iface wan --queues 2"), &["ethtool -L wan rx 2"])?;
    lab.firewall.run("ethtool -L wan rx 2; ip link set wan mtu 30000")?;
    refused(&lab, &run(BOTH_PORTS), &["wan has MTU 30000", "ip link set wan mtu"])?;
    assert!(pings(&lab.client, SERVER.ipv4)?);
    Ok(())
}

#[test]
fn missing_privilege() -> Result<()> {
    let lab = plain_lab()?;
    let powerless = "setpriv --bounding-set=-all --inh-caps=-all";
    refused(&lab, &format!("{powerless} {}", run(BOTH_PORTS)), &["lacks CAP_NET_ADMIN", "sudo"])?;
    refused(&lab, &format!("{powerless} {BINARY} detach"), &["lacks CAP_NET_ADMIN", "sudo"])
}

#[test]
fn a_broken_configuration() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.write("/run/x.toml", "interfaces = [\"lan\"]\nforwardng = \"direct\"\n")?;
    refused(&lab, &run("-c /run/x.toml"), &["x.toml:2", "`forwardng`", "`forwarding`"])?;
    refused(&lab, &run("-c /run/absent.toml"), &["cannot read", "absent.toml"])?;
    refused(&lab, &run("-T detach"), &["take no command"])?;
    refused(&lab, &run("--set alert-only=true"), &["no port is named", "--iface"])?;
    refused(&lab, &run("--iface lan --set paths.pins=/run/pins"), &["not on a BPF file system"])?;
    refused(&lab, &format!("{BINARY} --iface lan -l /proc/logs"), &["/proc/logs"])
}

#[test]
fn a_broken_drop_rule_is_refused_and_any_other_skipped() -> Result<()> {
    let lab = plain_lab()?;
    let broken = r#"tcp any any -> any 80 (msg:"x"; contnet:"x"; sid:2;)"#;
    for action in ["drop", "reject"] {
        lab.firewall.write("/run/x.rules", &format!("{WATCH}\n{action} {broken}"))?;
        refused(&lab, &run("--iface lan -S /run/x.rules"), &["x.rules:2", "contnet"])?;
    }
    let daemon = start(&lab, "--iface lan", &format!("{WATCH}\nalert {broken}"))?;
    assert!(daemon.process.stderr().contains("lab.rules:2"), "{}", daemon.process.transcript());
    assert_eq!(daemon.status()?["rules"], serde_json::json!({ "loaded": 1, "skipped": 1 }));
    refused(&lab, &run("-T -S /run/lab.rules"), &["lab.rules:2"])
}

#[test]
fn a_second_instance_needs_its_own_folders() -> Result<()> {
    let lab = plain_lab()?;
    let _first = start(&lab, "--iface lan", WATCH)?;
    refused(&lab, &run("--iface wan"), &["xskfw is running", "paths.pins"])?;
    let own = "--set paths.pins=/sys/fs/bpf/second --set paths.run=/run/second --set flows.max=64";
    refused(&lab, &run(&format!("--iface lan {own}")), &["lan already has an AF_XDP socket"])?;
    let _second = Daemon::start(&lab.firewall, BINARY.as_ref(), &format!("--iface wan {own}"), WATCH)?;
    Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?.chat(3)
}

#[test]
fn commands_outlast_a_typo_in_the_file_and_refuse_what_they_would_ignore() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = configured(&lab, "", BOTH_PORTS, WATCH)?;
    daemon.write_rules("")?;
    refused(&lab, &format!("{BINARY} reload"), &["lab.rules is empty"])?;
    refused(&lab, &format!("{BINARY} kill --iface lan --port 22"), &["--iface would have no effect"])?;
    refused(&lab, &format!("{BINARY} reload --set alert-only=true"), &["--set would have no effect"])?;
    lab.firewall.write("/run/lab.toml", "typo = 1")?;
    daemon.command("-c /run/lab.toml status")?.finish().map(drop)
}

#[test]
fn names_that_cannot_match_are_warned_of() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.run("ip link add outside up type bridge; ip link set wan master outside")?;
    let settings = "masquerade = ['wan']\nzones.inside = ['lna', 'lan', 'tun*']\npolicy.default = 'inspect'";
    let warnings = configured(&lab, settings, BOTH_PORTS, WATCH)?.status()?["warnings"].to_string();
    assert!(warnings.contains("names lna, but") && warnings.contains("that of outside"), "{warnings}");
    Ok(())
}

#[test]
fn the_doctor_names_what_is_in_the_way_and_its_cure() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Untouched, 1))?;
    lab.firewall.run("nft 'table ip old { chain out { type nat hook postrouting priority 100; oifname wan masquerade; }; }'")?;
    let before = traces(&lab)?;
    let report = lab.firewall.run(&format!("{BINARY} --masquerade wan doctor {BOTH_PORTS}"))?;
    let expected = [
        "Linux ",
        "veth driver has native XDP",
        "no zero-copy",
        "PEER gro on",
        "lan rxvlan off",
        "NAT conflict on wan",
    ];
    assert!(expected.iter().all(|part| report.contains(part)), "{report}");
    assert_eq!(traces(&lab)?, before);
    let mut doomed = lab.firewall.start(&format!("{BINARY} --wire doctor {BOTH_PORTS} --json"))?;
    assert!(
        !doomed.wait()?.success() && doomed.stdout().contains("ip address flush dev lan"),
        "{}",
        doomed.transcript()
    );
    Ok(())
}
