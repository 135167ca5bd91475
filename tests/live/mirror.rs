//! The interfaces that show each port's frames to ordinary programs.

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{LAN, Lab, Layout, SERVER, WebServer, Wiring, wait_until};

use crate::support::*;

fn mirrors(lab: &Lab) -> Result<Vec<String>> {
    let names = lab.firewall.run("ls /sys/class/net")?;
    Ok(names.lines().filter(|name| name.starts_with("mir-")).map(String::from).collect())
}

#[test]
fn tcpdump_sees_an_offloaded_flow_and_the_stack_sees_no_copy() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 4))?;
    let daemon = configured(&lab, "mirror = true", &format!("{BOTH_PORTS} --masquerade wan"), NO_RULES)?;
    let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    (0..3).try_for_each(|_| pair.round_trip(b"early").map(drop))?;
    let mut dumps = Vec::new();
    for name in mirrors(&lab)? {
        let mut dump =
            lab.firewall.start(&format!("tcpdump -Z root -nli {name} -c 200 'udp and udp[4:2] = 9'"))?;
        dump.wait_for("listening")?;
        dumps.push(dump);
    }
    (0..100).try_for_each(|_| pair.round_trip(b"x").map(drop))?;
    for (dump, near_end) in dumps.into_iter().zip(["10.0.1.2.", "203.0.113.1."]) {
        let printed = dump.finish()?;
        let count = |text: String| printed.matches(&text).count();
        assert_eq!(
            [count(format!("IP {near_end}")), count(format!("> {near_end}"))],
            [100, 100],
            "{printed}"
        );
    }
    assert!(both_ways(&flow_to(&daemon, "UDP", SERVER.ipv4, 5001)?, "xdp_packets") >= 200);

    // The stack would take a broadcast from any interface.
    let echoes = || lab.firewall.run("nstat -asz IcmpInEchos | awk '/Icmp/ { print $2 }'").unwrap();
    let mut dump = lab.firewall.start("tcpdump -Z root -nli mir-lan -c 5 'icmp[icmptype] = icmp-echo'")?;
    dump.wait_for("listening")?;
    lab.client.succeeds("ping -b -c 4 -i 0.01 -W 0.1 255.255.255.255")?;
    lab.client.run(&format!("ping -c 1 {}", LAN.ipv4))?;
    dump.finish()?;
    assert_eq!(echoes(), "5\n");
    Ok(())
}

#[test]
fn suricata_follows_an_offloaded_connection_on_it() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 4))?;
    let _web = WebServer::start(&lab.server, 80)?;
    let daemon = configured(&lab, "mirror = true", BOTH_PORTS, NO_RULES)?;
    let rule = r#"alert http any any -> any any (flow:established; http.uri; content:"/passive"; sid:77;)"#;
    lab.firewall.write("/run/ids.rules", rule)?;
    let settings = "%YAML 1.1\n---\noutputs:\n  - fast:\n      enabled: yes\n      filename: ids.log\n\
                    af-packet:\n  - interface: mir-lan\n    threads: 1\n    cluster-id: 7\n";
    lab.firewall.write("/run/ids.yaml", settings)?;
    let mut ids = lab.firewall.start("suricata -c /run/ids.yaml -S /run/ids.rules -l /run --af-packet")?;
    ids.wait_for("started")?;
    fetch(&lab.client, SERVER.ipv4, "/passive")?;
    let has_alerted = || lab.firewall.read("/run/ids.log").is_ok_and(|log| log.contains("[1:77:"));
    assert!(wait_until(has_alerted), "{}", ids.transcript());
    assert!(number(&daemon.status()?["xdp"]["offload"]["packets"]) > 0);
    Ok(())
}

#[test]
fn it_is_off_by_default_and_comes_and_goes_with_the_configuration() -> Result<()> {
    let lab = plain_lab()?;
    let mut daemon = configured(&lab, "", BOTH_PORTS, NO_RULES)?;
    assert!(mirrors(&lab)?.is_empty());
    for (setting, expected) in [(true, 2), (false, 0), (true, 2)] {
        lab.firewall.write("/run/lab.toml", &format!("mirror = {setting}"))?;
        daemon.command("reload")?.finish()?;
        assert_eq!(mirrors(&lab)?.len(), expected);
    }
    daemon.process.signal(Signal::SIGKILL)?;
    daemon.process.wait()?;
    daemon.command("detach")?.finish()?;
    assert_eq!(lab.firewall.run("ls /sys/class/net")?, "lan\nlo\nwan\n");
    Ok(())
}
