//! VLANs and bonds, in guests, since not every kernel has them.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::Value;
use xskfw::lab::{Daemon, Host, Lab, Layout, SERVER, WAN, WebServer, Wiring, wait_until};

use crate::guest::within_guest;
use crate::support::*;

const RULES: &str = r#"
alert tcp any any -> any 5001 (msg:"bypassed"; bypass; flow:established,to_server; sid:40;)
alert udp any any -> any 5001 (msg:"bypassed"; bypass; sid:41;)
drop udp any any -> any 5003 (msg:"dropped"; sid:51;)
alert ip any any -> any any (msg:"watched"; content:"needle"; sid:1;)
"#;

fn in_vlan(id: u8) -> IpAddr {
    [10, 0, id, 2].into()
}

/// Makes the VLAN on the firewall's `port`, and on `carrier` of `switch` for the host `end`.
fn add_vlan(firewall: &Host, port: &str, (switch, carrier): (&Host, &str), end: &Host, id: u8) -> Result<()> {
    firewall.run(&format!("ip link add {port}.{id} link {port} mtu 1500 up type vlan id {id}; ip address add 10.0.{id}.1/24 dev {port}.{id}"))?;
    switch.run(&format!(
        "ip link add v{id} link {carrier} mtu 1500 netns {} type vlan id {id}",
        end.network_path()
    ))?;
    end.run(&format!(
        "ip link set v{id} up; ip address add 10.0.{id}.2/24 dev v{id}; ip route replace default via 10.0.{id}.1; \
         ip route add default via 10.0.{id}.1 table {id}; ip rule add from 10.0.{id}.2 table {id}"
    ))?;
    Ok(())
}

fn conntrack_line(lab: &Lab, selection: &str, expected: &[&str]) {
    let mut line = String::new();
    let listed = wait_until(|| {
        line = lab.firewall.run(&format!("conntrack -L {selection} -o labels")).unwrap();
        expected.iter().all(|part| line.contains(part))
    });
    assert!(listed, "{expected:?} is not in {line}");
}

fn router_on_a_stick(wiring: Wiring) -> Result<()> {
    let (lab, servers) = (Lab::new(Layout::new(wiring, 2))?, Host::new()?);
    if wiring != Wiring::GuestNics {
        lab.client.run("ethtool -K eth0 txvlan off")?;
    }
    add_vlan(&lab.firewall, "lan", (&lab.client, "eth0"), &lab.client, 101)?;
    add_vlan(&lab.firewall, "lan", (&lab.client, "eth0"), &servers, 201)?;
    // What a guest writes is lost with it.
    lab.firewall.run("mkdir -p /etc/xtables")?;
    lab.firewall.write("/etc/xtables/connlabel.conf", "0 one\n4 four\n6 six\n127 offload\n")?;
    let untouched = lab.firewall.run("ethtool -k lan | grep vlan")?;
    for path in ["local", "offload", "kernel"] {
        if path == "kernel" {
            lab.firewall.run(
                "nft 'table inet seen { chain early { type filter hook forward priority 0; \
                 ct state invalid drop; meta mark 0x7bd1f0d counter; }; }'",
            )?;
        }
        let daemon =
            start(&lab, &format!("{} --set bypass.path={path}", example("router-on-a-stick")), RULES)?;
        assert!(pings(&lab.client, in_vlan(201))? && pings(&servers, SERVER.ipv4)?);
        bypasses(&lab, &servers, &daemon, path)?;
        drops(&lab, &servers, &daemon)?;
        drop(daemon);
        lab.firewall.run(&format!("{BINARY} detach --force; rm -r /run/log; conntrack -F"))?;
        assert_eq!(lab.firewall.run("ethtool -k lan | grep vlan")?, untouched);
    }
    let rules = lab.firewall.run("nft list table inet seen")?;
    assert!(rules.contains("counter packets") && !rules.contains("counter packets 0 "), "{rules}");
    Ok(())
}

fn bypasses(lab: &Lab, servers: &Host, daemon: &Daemon, path: &str) -> Result<()> {
    let mut connections = Vec::new();
    for (server, address) in [(servers, in_vlan(201)), (&lab.server, SERVER.ipv4)] {
        let mut echo = Echo::connect(&lab.client, server, address, 5001)?;
        let datagrams = Datagrams::connect(&lab.client, server, address, 5001)?;
        for _ in 0..10 {
            echo.say(&"x".repeat(3000))?;
            datagrams.round_trip(&[7; 1472])?;
        }
        assert_eq!(echo.seen_as.ip(), if address == SERVER.ipv4 { WAN.ipv4 } else { in_vlan(101) });
        for proto in ["TCP", "UDP"] {
            let flow = flow_to(daemon, proto, address, 5001)?;
            assert!(flow["path"] == path && flow["mark"] == 0x7bd1f0d, "{flow:#}");
            assert_eq!(both_ways(&flow, "xdp_packets") > 15, path != "local", "{flow:#}");
            let seen_as = format!("dst={}", if path == "kernel" { in_vlan(101) } else { echo.seen_as.ip() });
            let labels =
                if path == "offload" { "labels=one,four,six,offload" } else { "labels=one,four,six" };
            conntrack_line(
                lab,
                &format!("-p {proto} -d {address} --dport 5001"),
                &["mark=129834765", &seen_as, labels],
            );
        }
        connections.push(echo);
    }
    assert_eq!([alerts(daemon, 40, 2)?.len(), alerts(daemon, 41, 2)?.len()], [2, 2]);
    assert!(matched(daemon, "bypassed", "flows")? == 4 && matched(daemon, "extra", "bytes")? > 150_000);
    let logged =
        |prefix| daemon.eve().unwrap().iter().filter(|record| record["policy"]["prefix"] == prefix).count();
    assert_eq!([logged("bypass"), logged("extra")], [4, 4]);
    assert!(
        daemon
            .eve()?
            .iter()
            .filter(|record| record["event_type"] == "alert")
            .all(|record| record["extra_marks"][0] == 0x51)
    );
    Ok(())
}

fn drops(lab: &Lab, servers: &Host, daemon: &Daemon) -> Result<()> {
    // By a signature, and by the policy.
    for (from, to, address, port) in
        [(&lab.client, servers, in_vlan(201), 5003), (servers, &lab.client, in_vlan(101), 7)]
    {
        let (datagrams, mut flow) = (Datagrams::connect(from, to, address, port)?, Value::Null);
        let died_in_xdp = wait_until(|| {
            (0..5).for_each(|_| drop(datagrams.client.send(b"in vain")));
            flow = flow_to(daemon, "UDP", address, port).unwrap_or_default();
            flow["to_server"]["xdp_packets"].as_u64() > Some(0)
        });
        assert!(died_in_xdp && flow["path"] == "drop" && datagrams.server_hears_nothing(), "{flow:#}");
    }
    assert!(alerts(daemon, 51, 1)?[0].contains("[Drop]") && matched(daemon, "dropped", "packets")? > 0);
    conntrack_line(lab, "-p udp --dport 5003", &["mark=134217728"]);
    Ok(())
}

#[test]
fn guest_router_on_a_stick_with_igb() -> Result<()> {
    within_guest("newest", "igb", || router_on_a_stick(Wiring::GuestNics))
}

#[test]
fn guest_router_on_a_stick_on_6_12() -> Result<()> {
    within_guest("6.12", "virtio", || router_on_a_stick(Wiring::Tuned))
}

#[test]
fn guest_a_vlan_in_a_bridge_counts_as_the_bridge_and_ipvs_sees_its_answers() -> Result<()> {
    within_guest("6.12", "virtio", || {
        let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
        lab.client.run("ethtool -K eth0 txvlan off")?;
        add_vlan(&lab.firewall, "lan", (&lab.client, "eth0"), &lab.client, 101)?;
        lab.firewall.run(
            "ip address flush dev lan.101; ip link add br101 up type bridge; ip link set lan.101 master br101
             ip address add 10.0.101.1/24 dev br101; ethtool -K wan gro on",
        )?;
        let settings = "masquerade = ['wan']\npolicy.rule = [{ in = 'br101', action = 'inspect' }]";
        let daemon = configured(&lab, settings, BOTH_PORTS, WATCH)?;
        let _web = WebServer::start(&lab.server, 80)?;
        assert_eq!(fetch(&lab.client, SERVER.ipv4, "/bytes/500000")?.len(), 500_000);
        assert_eq!(daemon.status()?["drops"]["spoofed"], 0);

        let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
        let (daemon, _web) = (start(&lab, BOTH_PORTS, WATCH)?, WebServer::start(&lab.server, 80)?);
        lab.firewall.run(
            "modprobe ip_vs; ipvsadm -A -t 10.0.1.1:80 -s rr; ipvsadm -a -t 10.0.1.1:80 -r 203.0.113.2 -m",
        )?;
        wait_for_status(&daemon, |status| status["forwarding"]["reason"].to_string().contains("IPVS"))?;
        assert_eq!(fetch(&lab.client, [10, 0, 1, 1].into(), "/")?, "10.0.1.2");
        Ok(())
    })
}

#[test]
fn guest_an_ipvlan_on_a_port_is_reached_from_its_link() -> Result<()> {
    within_guest("6.12", "virtio", || {
        let (lab, tenant) = (Lab::new(Layout::new(Wiring::Tuned, 1))?, Host::new()?);
        lab.firewall.run(&format!(
            "ip link add link lan name eth0 netns {} type ipvlan mode l2",
            tenant.network_path()
        ))?;
        tenant.run("ip address add 10.0.1.7/24 dev eth0; ip link set eth0 up")?;
        let daemon = start(&lab, BOTH_PORTS, WATCH)?;
        assert_eq!(daemon.status()?["forwarding"]["kind"], "direct");
        Echo::connect(&lab.client, &tenant, [10, 0, 1, 7].into(), 7)?.chat(5)
    })
}

#[test]
fn guest_stacked_tags_are_rewritten_in_the_worker_in_xdp_and_in_tc() -> Result<()> {
    within_guest("6.12", "virtio", || {
        for (wiring, rules) in
            [(Wiring::Tuned, WATCH), (Wiring::Tuned, NO_RULES), (Wiring::Untouched, NO_RULES)]
        {
            let (lab, servers) = (Lab::new(Layout { mtu: 1508, ..Layout::new(wiring, 1) })?, Host::new()?);
            lab.client.run("ethtool -K eth0 txvlan off tx-vlan-stag-hw-insert off")?;
            lab.client.run("ip link add outer link eth0 up type vlan protocol 802.1ad id 7")?;
            lab.firewall.run("ip link add outer link lan up type vlan protocol 802.1ad id 7")?;
            add_vlan(&lab.firewall, "outer", (&lab.client, "outer"), &servers, 201)?;
            add_vlan(&lab.firewall, "lan", (&lab.client, "eth0"), &lab.client, 101)?;
            let daemon = configured(
                &lab,
                "policy.rule = [{ in = 'outer.201', action = 'inspect' }]",
                BOTH_PORTS,
                rules,
            )?;
            for (server, address) in [(&lab.client, in_vlan(101)), (&lab.server, SERVER.ipv4)] {
                assert!(pings(&servers, address)? && is_silent(server, in_vlan(201))?);
                let mut echo = Echo::connect(&servers, server, address, 7)?;
                (0..10).try_for_each(|_| echo.say(&"x".repeat(9000)))?;
                let flow = flow_to(&daemon, "TCP", address, 7)?;
                assert_eq!(flow["path"], if rules == WATCH { "inspect" } else { "offload" });
            }
            assert!(pings(&servers, [10, 0, 201, 1].into())? && pings(&lab.firewall, in_vlan(201))?);
        }
        Ok(())
    })
}

fn trunk(mode: &str, vlans: u8) -> Result<()> {
    let [firewall, switch, clients, servers] = [(); 4].map(|()| Host::new().unwrap());
    for port in ["lan", "wan"] {
        firewall
            .run(&format!("ip link add {port} type veth peer name {port} netns {}", switch.network_path()))?;
        switch.run(&format!("ethtool -K {port} gro on tso off tx off txvlan off"))?;
    }
    for host in [&firewall, &switch] {
        host.run(&format!(
            "ip link add bond0 type bond mode {mode} miimon 100; \
             ip link set lan master bond0; ip link set wan master bond0; ip link set bond0 up"
        ))?;
    }
    firewall.sysctl("ipv4.ip_forward", 1)?;
    let pairs = || (101..101 + vlans / 2).map(|id| (id, id + 7));
    for (client, server) in pairs() {
        add_vlan(&firewall, "bond0", (&switch, "bond0"), &clients, client)?;
        add_vlan(&firewall, "bond0", (&switch, "bond0"), &servers, server)?;
    }
    let daemon = Daemon::start(
        &firewall,
        BINARY.as_ref(),
        &format!("--set flows.max=4096 {}", example("trunk")),
        NO_RULES,
    )?;
    let mut players = Vec::new();
    for (client, server) in pairs() {
        assert!(clients.succeeds(&format!(
            "ping -c 3 -i 0.2 -w 30 -I {} {}",
            in_vlan(client),
            in_vlan(server)
        ))?);
        players.push(servers.start(&format!("{BINARY} load udp-server {}:5001", in_vlan(server)))?);
    }
    assert!(is_silent(&servers, in_vlan(101))?);
    players.iter_mut().try_for_each(|server| server.wait_for("Listening"))?;
    let ramp = clients
        .run(&format!("{BINARY} load udp {}:5001 --ramp --clients 8 --seconds 5 --json", in_vlan(108)))?;
    let totals: Value = serde_json::from_str(ramp.lines().last().unwrap_or_default())?;
    let offloaded = || number(&daemon.status().unwrap()["xdp"]["offload"]["packets"]);
    assert!(totals["lost"] == 0 && offloaded() > 500, "{ramp}");

    // Whichever member a flow is on, it is pulled.
    for member in ["lan", "wan"] {
        let mut load =
            clients.start(&format!("{BINARY} load udp {}:5001 --clients 2 --seconds 300", in_vlan(108)))?;
        // It gives up on a server that it has never heard.
        load.wait_for("lost")?;
        switch.run(&format!("ip link set {member} down"))?;
        pairs()
            .try_for_each(|(_, server)| pings(&clients, in_vlan(server)).map(|answered| assert!(answered)))?;
        let before = offloaded();
        assert!(wait_until(|| offloaded() > before + 200), "{}\n{:#?}", load.transcript(), daemon.flows()?);
        assert!(load.is_running());
        switch.run(&format!("ip link set {member} up"))?;
        wait_for_status(&daemon, |status| status["healthy"] == true)?;
    }
    Ok(())
}

#[test]
fn guest_trunk_of_fourteen_vlans_over_lacp() -> Result<()> {
    within_guest("newest", "virtio", || trunk("802.3ad lacp_rate fast", 14))
}

#[test]
fn guest_trunk_over_active_backup() -> Result<()> {
    within_guest("6.12", "virtio", || trunk("active-backup", 2))
}
