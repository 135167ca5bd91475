//! `xskfw drops`, `xskfw explain` and `xskfw kill`.

use std::io::ErrorKind;

use anyhow::Result;
use xskfw::lab::{CLIENT, SERVER, wait_until};

use crate::support::*;

#[test]
fn drops_names_the_stage_the_reason_and_the_rule() -> Result<()> {
    let lab = plain_lab()?;
    let settings = "[[policy.rule]]\nname = 'no echo'\nport = 7\naction = 'reject'\n[[policy.rule]]\nin = 'lan'\naction = 'inspect'";
    let daemon = configured(&lab, settings, BOTH_PORTS, r#"drop udp any any -> any 9 (msg:"x"; sid:51;)"#)?;
    for (server, port) in [(SERVER.ipv4, 7), (SERVER.ipv6, 9)] {
        let datagrams = Datagrams::connect(&lab.client, &lab.server, server, port)?;
        for _ in 0..2 {
            let _ = datagrams.client.send(b"in vain");
            assert!(datagrams.server_hears_nothing());
        }
    }
    lab.client.succeeds("ping -c 1 -W 1 -t 1 203.0.113.2")?;
    let seen = |filter: &str| -> Result<Vec<String>> {
        let keys = ["stage", "reason", "in_iface", "rule", "line", "sid"];
        let show =
            |line: &serde_json::Value| keys.map(|key| line[key].to_string().replace('"', "")).join(" ");
        Ok(listing(&daemon, &format!("drops {filter}"))?.iter().map(show).collect())
    };
    assert_eq!(
        seen("--host 10.0.1.0/24")?,
        ["policy policy lan no echo 1 null", "route ttl_expired lan null null null"]
    );
    let mut by_signature = seen(&format!("--host {} --port 9", CLIENT.ipv6))?;
    by_signature.sort();
    assert_eq!(by_signature, ["inspect rule lan null null 51", "xdp dropped_flow lan null null 51"]);
    assert!(daemon.command("drops")?.finish()?.contains("no echo, line 1"));
    Ok(())
}

#[test]
fn kill_ends_flows_on_every_path_for_good() -> Result<()> {
    for (ports, rules) in [(BOTH_PORTS, WATCH), (BOTH_PORTS, NO_RULES), ("--iface wan", NO_RULES)] {
        let lab = plain_lab()?;
        let daemon = start(&lab, &format!("{ports} --masquerade wan"), rules)?;
        let mut echoes =
            [7, 8, 9].map(|port| Echo::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
        echoes.iter_mut().try_for_each(|echo| echo.chat(5))?;
        let [cut, reset, kept] = &mut echoes;
        assert!(listing(&daemon, "kill").is_err());
        assert_eq!(listing(&daemon, "kill --host 10.0.1.2 --port 7")?.len(), 1);
        assert_eq!(listing(&daemon, "kill --proto tcp --port 8 --reset")?.len(), 1);
        for end in [&lab.client, &lab.server] {
            assert!(wait_until(|| end.run("ss -Htn state established").unwrap().lines().count() == 2));
        }
        assert_eq!(
            reset.say("gone").unwrap_err().downcast::<std::io::Error>()?.kind(),
            ErrorKind::ConnectionReset
        );
        lab.firewall
            .write("/run/lab.rules", &format!("{rules}\nalert ip any any -> any any (ttl:1; sid:9;)"))?;
        daemon.command("reload")?.finish()?;
        assert!(cut.is_cut());
        kept.chat(3)?;
    }
    Ok(())
}

#[test]
fn explain_gives_each_decision_with_its_line() -> Result<()> {
    let lab = plain_lab()?;
    let settings = "policy.rule = [{ name = 'out', in = 'lan', action = 'inspect' }]\n\
                    nat.source = [{ out = 'wan', to = 'masquerade' }]\n\
                    nat.destination = [{ in = 'wan', port = 80, to = '10.0.1.2:8080' }]";
    let daemon = configured(&lab, settings, BOTH_PORTS, WATCH)?;
    let explain = |packet: &str| -> Result<String> {
        let show = |each: &serde_json::Value| {
            format!("{} {} {}\n", each["stage"], each["line"], each["finding"]).replace('"', "")
        };
        Ok(listing(&daemon, &format!("explain {packet}"))?.iter().map(show).collect())
    };
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    let (outside, inside) = (datagrams.round_trip(b"hello")?, datagrams.client.local_addr()?.port());
    let leaves_as = format!("nat 2 it leaves as 203.0.113.1 port {}", outside.port());
    let cases: [(&str, &[&str]); 5] = [
        (
            "tcp 10.0.1.2:5 203.0.113.2:80",
            &["policy 1 from lan to wan: out says inspect", "nat 2 it leaves with wan's", "path offload"],
        ),
        (
            "tcp 203.0.113.2:5 203.0.113.1:80",
            &["nat 3 forwarded to 10.0.1.2 port 8080", "policy null from wan to lan: (default) says drop"],
        ),
        ("icmp 203.0.113.9 203.0.113.2 --in lan", &["policy null dropped as spoofed"]),
        (
            "icmp fd00:1::2 2001:db8:2::77",
            &["route null out of wan to 2001:db8:2::77", "neighbour null not resolved"],
        ),
        (
            &format!("udp 10.0.1.2:{inside} 203.0.113.2:7"),
            &["open flow", "policy 1", "sid 1", &leaves_as, "path null inspect"],
        ),
    ];
    for (packet, expected) in cases {
        let account = explain(packet)?;
        assert!(expected.iter().all(|part| account.contains(part)), "{account}");
    }
    assert!(flows_to(&daemon, "TCP", SERVER.ipv4, 80)?.is_empty() && explain("udp ::1 10.0.0.1").is_err());
    Ok(())
}
