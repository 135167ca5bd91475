//! `xskfw reload`.

use std::net::UdpSocket;

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{Daemon, LAN, Lab, Layout, Reloads, SERVER, Wiring, early_and_late, wait_until};

use crate::support::*;

const OUTBOUND: &str = "masquerade = ['wan']\n[[policy.rule]]\nin = 'lan'\naction = 'inspect'\n";

fn reload(daemon: &Daemon, options: &str) -> Result<String> {
    daemon.command(&format!("reload {options}"))?.finish().map_err(|error| anyhow::anyhow!("{error:#}"))
}

#[test]
fn a_new_denial_stops_an_offloaded_flow_and_its_removal_frees_it() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = configured(&lab, OUTBOUND, BOTH_PORTS, NO_RULES)?;
    let [denied, kept] =
        [7, 9].map(|port| Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    let seen_as = [denied.round_trip(b"hello")?, kept.round_trip(b"hello")?];
    let by_policy = OUTBOUND.replace("in = 'lan'", "in = 'lan'\nport = '!7'");
    let by_signature = r#"drop udp any any -> any 7 (msg:"denied"; sid:2;)"#;
    for (file, changed, original) in
        [("/run/lab.toml", &*by_policy, OUTBOUND), ("/run/lab.rules", by_signature, NO_RULES)]
    {
        (0..3).try_for_each(|_| denied.round_trip(b"hello").map(drop))?;
        assert_eq!(flow_to(&daemon, "UDP", SERVER.ipv4, 7)?["path"], "offload");
        lab.firewall.write(file, changed)?;
        reload(&daemon, "")?;
        denied.client.send(b"too late")?;
        assert!(denied.server_hears_nothing());
        lab.firewall.write(file, original)?;
        reload(&daemon, "")?;
        assert_eq!([denied.round_trip(b"again")?, kept.round_trip(b"still")?], seen_as);
    }
    Ok(())
}

#[test]
fn an_error_leaves_everything_as_it_was() -> Result<()> {
    let lab = plain_lab()?;
    let known_fault = format!("{WATCH}\nalert ip any any -> any any (contnet:\"x\"; sid:2;)\n");
    let daemon = configured(&lab, OUTBOUND, BOTH_PORTS, &known_fault)?;
    let mistakes = [
        (
            "/run/lab.rules",
            format!("\n{known_fault}alert ip any any -> any any (ttll:1; sid:3;)"),
            "lab.rules:4",
        ),
        ("/run/lab.toml", format!("{OUTBOUND}from = 'nowhere'"), "lab.toml:5: unknown zone"),
        ("/run/lab.toml", format!("cpus = [0]\n{OUTBOUND}"), "cpus takes a restart"),
    ];
    for (file, text, expected) in mistakes {
        let original = lab.firewall.read(file)?;
        lab.firewall.write(file, &text)?;
        let complaint = reload(&daemon, "").unwrap_err().to_string();
        assert!(complaint.contains(expected) && complaint.contains("nothing was changed"), "{complaint}");
        lab.firewall.write(file, &original)?;
    }
    Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?.round_trip(b"needle")?;
    alerts(&daemon, 1, 2)?;
    assert!(reload(&daemon, "")?.contains("1 rule"));
    Ok(())
}

#[test]
fn an_unconfirmed_change_is_undone() -> Result<()> {
    let lab = plain_lab()?;
    let mut daemon = configured(&lab, OUTBOUND, BOTH_PORTS, WATCH)?;
    lab.firewall.write("/run/lab.toml", "[policy]")?;
    reload(&daemon, "--confirm-within 3")?;
    assert!(reload(&daemon, "")?.contains("run `xskfw reload --confirm` within"));
    assert!(is_silent(&lab.client, SERVER.ipv4)?);
    assert!(wait_until(|| daemon.process.stderr().contains("not confirmed")));
    assert!(pings(&lab.client, SERVER.ipv4)? && reload(&daemon, "--confirm").is_err());

    reload(&daemon, "--confirm-within 2")?;
    reload(&daemon, "--confirm")?;
    lab.firewall.run("sleep 2")?;
    assert!(is_silent(&lab.client, SERVER.ipv4)?);
    lab.firewall.write("/run/lab.toml", OUTBOUND)?;
    daemon.process.signal(Signal::SIGUSR2)?;
    assert!(pings(&lab.client, SERVER.ipv4)?);
    Ok(())
}

#[test]
fn home_net_takes_in_a_later_ipv6_network_but_no_edit_and_confirms_nothing() -> Result<()> {
    let lab = plain_lab()?;
    let rule = r#"alert udp $HOME_NET any -> any 7 (msg:"from inside"; sid:1;)"#;
    let daemon = start(&lab, BOTH_PORTS, rule)?;
    let says =
        |text: &str, times: usize| wait_until(|| daemon.process.stderr().matches(text).count() == times);
    reload(&daemon, "--confirm-within 600")?;
    lab.firewall.run("ip address add 2001:db8:7::1/64 dev lan nodad")?;
    lab.client.run("ip address add 2001:db8:7::2/64 dev eth0 nodad")?;
    assert!(says("reloaded", 2));
    let socket = lab.client.enter(|| UdpSocket::bind("[2001:db8:7::2]:0"))?;
    socket.send_to(b"hello", (SERVER.ipv6, 7))?;
    assert!(alerts(&daemon, 1, 1)?[0].contains("2001:0db8:0007:"));
    reload(&daemon, "--confirm")?;

    daemon.write_rules(NO_RULES)?;
    lab.firewall.run("ip address add 2001:db8:8::1/64 dev lan nodad")?;
    assert!(says("the rule files have changed", 1));
    assert_eq!(daemon.status()?["rules"]["loaded"], 1);
    Ok(())
}

#[test]
fn a_dataset_with_a_state_file_keeps_what_the_rules_added() -> Result<()> {
    let lab = plain_lab()?;
    let rule = "alert udp any any -> any any (ip.dst; dataset:set,seen,type ipv4,state seen.txt; sid:1;)";
    let daemon = start(&lab, BOTH_PORTS, rule)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    datagrams.round_trip(b"hello")?;
    for _ in 0..2 {
        reload(&daemon, "")?;
        assert_eq!(lab.firewall.read("/run/seen.txt")?, "10.0.1.2\n203.0.113.2\n");
    }
    Datagrams::connect(&lab.client, &lab.firewall, LAN.ipv4, 7)?.round_trip(b"hello")?;
    lab.firewall.write("/run/seen.txt", "10.0.1.2\n192.0.2.1\nno address")?;
    assert!(reload(&daemon, "").is_err() && lab.firewall.read("/run/seen.txt")?.ends_with("no address"));
    lab.firewall.write("/run/seen.txt", "10.0.1.2\n192.0.2.1")?;
    reload(&daemon, "")?;
    assert_eq!(lab.firewall.read("/run/seen.txt")?, "10.0.1.1\n10.0.1.2\n192.0.2.1\n");
    datagrams.round_trip(b"new again")?;
    alerts(&daemon, 1, 4).map(drop)
}

#[test]
fn a_match_straddles_a_reload_that_leaves_the_signatures_alone() -> Result<()> {
    let lab = plain_lab()?;
    let rule = r#"alert tcp any any -> any 7 (flow:established; content:"needle"; sid:1;)"#;
    let daemon = configured(&lab, OUTBOUND, BOTH_PORTS, rule)?;
    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    echo.say("a nee")?;
    lab.firewall.write("/run/lab.toml", &OUTBOUND.replace("in = 'lan'", "in = 'lan'\nport = '!9'"))?;
    reload(&daemon, "")?;
    echo.say("dle")?;
    alerts(&daemon, 1, 1).map(drop)
}

#[test]
fn bits_and_counts_outlast_a_change_of_other_rules() -> Result<()> {
    let lab = plain_lab()?;
    let rules = r#"alert udp any any -> any 7 (content:"mark"; xbits:set,marked,track ip_src,expire 600; sid:1;)
        alert udp any any -> any 7 (content:"test"; xbits:isset,marked,track ip_src; sid:2;)
        alert udp any any -> any 7 (content:"t"; detection_filter:track by_src,count 1,seconds 600; sid:3;)
        alert udp any any -> any 7 (content:"mark"; flowbits:set,seen; sid:5;)
        alert udp any any -> any 7 (content:"test"; flowbits:isset,seen; sid:6;)"#;
    let daemon = start(&lab, BOTH_PORTS, rules)?;
    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    datagrams.round_trip(b"mark it")?;
    daemon.write_rules(&format!(
        "drop udp any any -> any 9 (content:\"a\"; flowbits:set,first; sid:4;)\n{rules}"
    ))?;
    reload(&daemon, "")?;
    datagrams.round_trip(b"test")?;
    [2, 3, 6].into_iter().try_for_each(|sid| alerts(&daemon, sid, 1).map(drop))
}

#[test]
fn a_drop_stands_until_its_rule_is_edited_or_no_longer_fits() -> Result<()> {
    let lab = plain_lab()?;
    let rule = |ports: &str| format!("drop udp any any -> any {ports} (sid:2;)\n");
    let rules = rule("$BARRED") + r#"drop tcp any any -> any 9 (flow:established; content:"bad"; sid:3;)"#;
    let daemon = configured(&lab, "vars.port-groups.BARRED = '[7,8]'", BOTH_PORTS, &rules)?;
    let [kept, freed] =
        [7, 8].map(|port| Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    [&kept, &freed].iter().try_for_each(|datagrams| datagrams.client.send(b"hello").map(drop))?;
    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 9)?;
    echo.send("bad")?;
    alerts(&daemon, 2, 2).and(alerts(&daemon, 3, 1))?;
    let path = |proto, port| anyhow::Ok(flow_to(&daemon, proto, SERVER.ipv4, port)?["path"].clone());

    lab.firewall.write("/run/lab.toml", "vars.port-groups.BARRED = '7'")?;
    reload(&daemon, "")?;
    freed.round_trip(b"hello")?;
    assert!(path("UDP", 7)? == "drop" && path("TCP", 9)? == "drop");
    daemon.write_rules(&rules.replace("sid:3;", "sid:3; rev:2;"))?;
    reload(&daemon, "")?;
    assert_eq!(path("TCP", 9)?, "drop");
    daemon.write_rules(&rules.replace("bad", "worse"))?;
    reload(&daemon, "")?;
    assert!(path("UDP", 7)? == "drop" && path("TCP", 9)? != "drop");
    Ok(())
}

#[test]
fn an_edited_list_brings_released_flows_back_to_the_rules() -> Result<()> {
    let lab = plain_lab()?;
    let settings = "reputation-categories-file = '/run/kinds'\nreputation-files = ['/run/scores']";
    let rules = "pass udp any any -> any any (ip.dst; dataset:isnotset,barred,type ipv4,load barred; \
                 dataset:isnotset,learnt,type ipv4,state learnt; \
                 iprep:dst,bad,isnotset; bypass; sid:1;)
                 drop udp any any -> any any (content:\"hello\"; sid:2;)";
    let files = [
        ("/run/barred", "192.0.2.1", "203.0.113.2"),
        ("/run/learnt", "192.0.2.1", "203.0.113.2"),
        ("/run/scores", "203.0.113.2,2,9", "203.0.113.2,1,9"),
        ("/run/kinds", "1,bad,\n2,fair,", "2,bad,\n1,fair,"),
    ];
    files.iter().try_for_each(|(file, original, _)| lab.firewall.write(file, original))?;
    let daemon = configured(&lab, settings, BOTH_PORTS, rules)?;
    for ((file, original, edited), port) in files.into_iter().zip(7..) {
        let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port)?;
        (0..3).try_for_each(|_| datagrams.round_trip(b"hello").map(drop))?;
        reload(&daemon, "")?;
        assert_eq!(flow_to(&daemon, "UDP", SERVER.ipv4, port)?["path"], "offload");
        lab.firewall.write(file, edited)?;
        reload(&daemon, "")?;
        datagrams.client.send(b"hello")?;
        assert!(datagrams.server_hears_nothing(), "{file}");
        lab.firewall.write(file, original)?;
        reload(&daemon, "")?;
    }
    Ok(())
}

#[test]
fn reloads_under_load_lose_no_packet_and_move_no_mapping() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 2))?;
    let settings = |last: u32| {
        format!("nat.source = [{{ out = 'wan', to = '198.51.100.0-198.51.100.{last}', log = true }}]")
    };
    let daemon = configured(&lab, &settings(0), BOTH_PORTS, WATCH)?;
    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    let mut server = lab.server.start(&format!("{BINARY} load udp-server 203.0.113.2:5001"))?;
    server.wait_for("Listening")?;
    let mut load =
        lab.client.start(&format!("{BINARY} load udp 203.0.113.2:5001 --clients 8 --seconds 4"))?;
    assert!(wait_until(|| daemon.flows().unwrap().len() > 8));
    let mut reloads = 0;
    while load.is_running() {
        reloads += 1;
        lab.firewall.write("/run/lab.toml", &settings(reloads))?;
        lab.firewall.write("/run/lab.rules", [WATCH, NO_RULES][reloads as usize % 2])?;
        reload(&daemon, "")?;
        echo.chat(2)?;
    }
    assert!(load.wait()?.success() && reloads > 2, "{}", load.transcript());
    let mappings = listing(&daemon, "nat --mappings")?;
    assert!(
        mappings.len() == 9 && mappings.iter().any(|each| each["outside_port"] == echo.seen_as.port()),
        "{mappings:?}"
    );
    Ok(())
}

#[test]
fn a_hundred_reloads_of_many_rules_lose_nothing_and_leave_memory_level() -> Result<()> {
    let rule = |sid: u32| {
        let word = format!("{:x}", sid.wrapping_mul(0x9e37_79b9));
        let options = match sid % 8 {
            0 => format!("content:\"{word}\"; pcre:\"/{word}[a-z]+\\d/\";"),
            1 | 2 => format!("http.uri; content:\"/{word}\";"),
            3 => format!("tls.sni; content:\"{word}.example\";"),
            _ => format!("content:\"{word}\"; content:\"-{sid}\"; distance:0;"),
        };
        format!("alert tcp any any -> any any (msg:\"made up\"; flow:established; {options} sid:{sid};)\n")
    };
    let lab = Lab::new(Layout::new(Wiring::Tuned, 2))?;
    let daemon = configured(&lab, OUTBOUND, BOTH_PORTS, NO_RULES)?;
    let reloads = Reloads::under_load(&lab, &daemon, &(1..=2000).map(rule).collect::<String>(), 100)?;
    let [early, late] = early_and_late(&reloads.mebibytes);
    // One copy of the rules takes over a MiB, and fifty reloads lie between the two.
    assert!(late < early + 16.0, "{:?}", reloads.mebibytes);
    assert_eq!(daemon.status()?["rules"], serde_json::json!({ "loaded": 2003, "skipped": 0 }));
    Ok(())
}
