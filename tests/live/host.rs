//! What `xskfw::host` reads and does, against what the usual tools set up.

use std::net::{IpAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xskfw::host::conntrack::{Change, Entry};
use xskfw::host::link::{self, Queues, XdpFeatures};
use xskfw::host::{HostState, Monitor, neighbour};
use xskfw::lab::{CLIENT, Lab, Layout, PATIENCE, SERVER, WAN, Wiring};
use xskfw::model::protocol::{TCP, UDP};
use xskfw::route::{Hop, Route};

struct Watched {
    lab: Lab,
    monitor: Monitor,
    lan: u32,
    wan: u32,
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

impl Watched {
    fn new() -> Result<Self> {
        let lab = Lab::new(Layout::new(Wiring::Untouched, 4))?;
        let index = |name| lab.firewall.enter(|| link::find(name)).map(|link| link.unwrap().ifindex);
        Ok(Self { monitor: lab.firewall.enter(Monitor::open)?, lan: index("lan")?, wan: index("wan")?, lab })
    }

    /// Runs a script and follows the host until `holds`. Returns whether decisions went stale.
    fn after(&mut self, script: &str, holds: impl Fn(&HostState) -> bool + Sync) -> Result<bool> {
        self.lab.firewall.run(script)?;
        let (start, mut stale) = (Instant::now(), false);
        self.lab.firewall.enter(|| {
            loop {
                stale |= self.monitor.wait(Duration::from_millis(20))?.stale;
                if holds(self.monitor.state()) {
                    return Ok(stale);
                }
                ensure!(start.elapsed() < PATIENCE, "after `{script}`: {:?}", self.monitor.state());
            }
        })
    }

    /// Lets the link-local addresses and the probe that follows them pass.
    fn settle(&mut self) -> Result<()> {
        self.lab.firewall.enter(|| {
            while self.monitor.wait(Duration::from_millis(600))?.any {}
            anyhow::Ok(())
        })
    }

    fn expect_hop(
        &mut self,
        script: &str,
        dst: &str,
        holds: impl Fn(Option<Hop>) -> bool + Sync,
    ) -> Result<bool> {
        let lan = self.lan;
        self.after(script, |state| match state.routing.route(lan, CLIENT.like(ip(dst)), ip(dst)) {
            Route::Forward(hop) => holds(Some(hop)),
            Route::Host => holds(None),
        })
    }

    fn expect_next(&mut self, script: &str, dst: &str, next: Option<&str>) -> Result<()> {
        self.expect_hop(script, dst, |hop| hop.map(|hop| hop.next) == next.map(ip)).map(drop)
    }
}

#[test]
fn routes_are_followed() -> Result<()> {
    let mut host = Watched::new()?;
    for (script, next) in [
        ("ip route add 9.0.0.0/8 via 203.0.113.2 metric 20", Some("203.0.113.2")),
        ("ip route add 9.0.0.0/8 via 203.0.113.3 metric 10", Some("203.0.113.3")),
        ("ip route replace 9.0.0.0/8 via 203.0.113.4 metric 10", Some("203.0.113.4")),
        ("ip route prepend 9.0.0.0/8 via 203.0.113.5 metric 10", Some("203.0.113.5")),
        ("ip route del 9.0.0.0/8 via 203.0.113.5 metric 10", Some("203.0.113.4")),
        ("ip route add 9.0.0.0/8 tos 0x10 via 203.0.113.6 metric 99", None),
        ("ip route add 9.9.0.0/16 via inet6 fe80::9 dev wan", Some("fe80::9")),
        ("ip route add blackhole 9.9.9.0/24", None),
        (
            "ip nexthop add id 1 via 203.0.113.7 dev wan; ip nexthop add id 2 group 1; ip route add 9.9.9.9 nhid 2",
            Some("203.0.113.7"),
        ),
        ("ip nexthop replace id 1 via 203.0.113.8 dev wan", Some("203.0.113.8")),
        ("ip nexthop del id 1", None),
        (
            "ip route add 9.9.9.9 nexthop via 203.0.113.9 nexthop via 203.0.113.9 weight 2",
            Some("203.0.113.9"),
        ),
        ("ip link set wan down; ip link set wan up; ip route del 9.9.9.0/24", None),
        ("ip route add default via 203.0.113.2", Some("203.0.113.2")),
        ("ip address del 203.0.113.1/24 dev wan; ip address add 203.0.113.1/24 dev wan", None),
    ] {
        host.expect_next(script, "9.9.9.9", next)?;
    }
    for (script, next) in [
        ("ip route add 2001:db8:9::/48 via fe80::1 dev wan", Some("fe80::1")),
        (
            "ip route append 2001:db8:9::/48 via fe80::2 dev wan; ip route del 2001:db8:9::/48 via fe80::1 dev wan",
            Some("fe80::2"),
        ),
        ("ip route add unreachable 2001:db8:9::/64", None),
    ] {
        host.expect_next(script, "2001:db8:9::9", next)?;
    }
    let mtu = |mtu| move |hop: Option<Hop>| hop.is_some_and(|hop| hop.mtu == mtu);
    host.expect_hop("ip route add 8.0.0.0/8 dev wan mtu 1300", "8.8.8.8", mtu(1300))?;
    host.expect_hop("echo 1400 >/proc/sys/net/ipv6/conf/wan/mtu", "2001:db8:9:1::9", mtu(1400)).map(drop)
}

#[test]
fn a_route_without_a_carrier_gives_way_if_the_host_says_so() -> Result<()> {
    let mut host = Watched::new()?;
    host.lab.server.run("ip link set eth0 down")?;
    for (family, net, dst, main, spare) in [
        ("ipv4", "9.0.0.0/8", "9.9.9.9", "203.0.113.2", "10.0.1.3"),
        ("ipv6", "2001:db8:9::/48", "2001:db8:9::9", "2001:db8:2::2", "fd00:1::3"),
    ] {
        let routes =
            format!("ip route add {net} via {main} metric 1; ip route add {net} via {spare} metric 2");
        let ignore = |on| format!("echo {on} >/proc/sys/net/{family}/conf/wan/ignore_routes_with_linkdown");
        for (script, exit) in [(routes, host.wan), (ignore(1), host.lan), (ignore(0), host.wan)] {
            host.after(&script, |state| state.routing.exit(CLIENT.like(ip(dst)), ip(dst)) == Some(exit))?;
            host.settle()?;
        }
    }
    Ok(())
}

#[test]
fn a_flood_of_routes_is_mirrored_whole() -> Result<()> {
    let mut host = Watched::new()?;
    let address = |n: u32| IpAddr::from((0x0900_0000 + n).to_be_bytes());
    let batch: String = (0..60_000).map(|n| format!("route add {} via 203.0.113.2\n", address(n))).collect();
    host.lab.firewall.write("/run/batch", &batch)?;
    let all = |state: &HostState| (0..60_000).all(|n| state.routing.main.get(address(n).into()).len() == 1);
    host.after("ip -batch /run/batch", all).map(drop)
}

#[test]
fn only_a_changed_or_lost_neighbour_makes_decisions_stale() -> Result<()> {
    let mut host = Watched::new()?;
    host.settle()?;
    let mac = |last: Option<u8>| move |hop: Option<Hop>| hop.unwrap().mac == last.map(|n| [2, 0, 0, 0, 0, n]);
    let set = |last, state| {
        format!("ip neigh replace 203.0.113.9 dev wan lladdr 02:00:00:00:00:0{last} nud {state}")
    };
    assert!(!host.expect_hop(&set(1, "reachable"), "203.0.113.9", mac(Some(1)))?);
    assert!(!host.expect_hop(&set(1, "stale"), "203.0.113.9", mac(Some(1)))?);
    assert!(host.expect_hop(&set(2, "permanent"), "203.0.113.9", mac(Some(2)))?);
    host.lab.firewall.enter(|| neighbour::refresh(host.wan, ip("203.0.113.9")))?;
    assert!(host.lab.firewall.run("ip neigh show 203.0.113.9")?.contains("PERMANENT"));
    assert!(host.expect_hop("ip neigh del 203.0.113.9 dev wan", "203.0.113.9", mac(None))?);
    for server in SERVER.both() {
        host.lab.firewall.enter(|| neighbour::refresh(host.wan, server))?;
        host.expect_hop("", &server.to_string(), |hop| hop.unwrap().mac.is_some())?;
    }
    Ok(())
}

#[test]
fn addresses_and_sysctls_are_followed() -> Result<()> {
    let mut host = Watched::new()?;
    let (lan, routing) = (host.lan, &host.monitor.state().routing);
    for local in ["10.0.1.1", "10.0.1.255", "fd00:1::1", "127.0.0.9"] {
        assert!(routing.is_local(ip(local)), "{local}");
    }
    assert!(!routing.is_local(CLIENT.ipv4));
    assert_eq!(SERVER.both().map(|server| routing.source_address(host.wan, server).unwrap()), WAN.both());
    for (setting, source, passes) in [
        ("1 >ipv4/conf/all/rp_filter", SERVER.ipv4, false),
        ("2 >ipv4/conf/lan/rp_filter", SERVER.ipv4, true),
        ("0 >ipv4/conf/lan/forwarding", CLIENT.ipv4, false),
        ("1 >ipv6/conf/lan/disable_ipv6", CLIENT.ipv6, false),
        ("0 >ipv6/conf/lan/disable_ipv6", CLIENT.ipv6, true),
        ("0 >ipv6/conf/all/forwarding", CLIENT.ipv6, false),
    ] {
        let follows = |state: &HostState| {
            state.routing.kernel_would_forward(lan, source, SERVER.like(source)) == passes
        };
        assert!(host.after(&format!("cd /proc/sys/net; echo {setting}"), follows)?);
    }
    // Linux 6.17 brought this switch.
    if host.lab.firewall.sysctl("ipv6.conf.lan.force_forwarding", 1).is_ok() {
        host.after("", |state| state.routing.kernel_would_forward(lan, CLIENT.ipv6, SERVER.ipv6))?;
    }
    Ok(())
}

#[test]
fn duties_come_and_go() -> Result<()> {
    let mut host = Watched::new()?;
    assert_eq!(host.lab.firewall.run("cat /proc/net/ip*_tables_names || true")?, "");
    let harmless = "nft 'add table inet t; add chain inet t f { type filter hook forward priority 0; }
            add chain inet t i { type filter hook input priority 0; policy drop; }; add rule inet t i accept'
        iptables-legacy -N mine; iptables-legacy -A mine -j DROP; iptables-legacy -A INPUT -j mine
        ip6tables-legacy -P OUTPUT DROP; tc qdisc add dev lan clsact";
    host.lab.firewall.run(harmless)?;
    let ipsec = "src 9.0.0.0/8 dst 8.0.0.0/8 dir fwd";
    let ingress = "nft 'add table netdev n; add chain netdev n c { type filter hook ingress device lan priority 0; policy drop; }'";
    for (add, remove, reason, ifindex) in [
        (
            "nft add rule inet t f counter",
            "nft flush chain inet t f",
            "rules in nftables table inet t, chain f",
            None,
        ),
        (
            ingress,
            "nft delete table netdev n",
            "drop policy in nftables table netdev n, chain c",
            Some(host.lan),
        ),
        (
            "iptables-legacy -A FORWARD -j mine",
            "iptables-legacy -F FORWARD",
            "rules in iptables-legacy table filter, chain FORWARD",
            None,
        ),
        (
            "ip6tables-legacy -P FORWARD DROP",
            "ip6tables-legacy -P FORWARD ACCEPT",
            "drop policy in ip6tables-legacy table filter, chain FORWARD",
            None,
        ),
        (
            "ip rule add from 9.0.0.0/8 lookup main",
            "ip rule del from 9.0.0.0/8",
            "IPv4 policy routing rules",
            None,
        ),
        ("ip -6 rule add lookup 7", "ip -6 rule del lookup 7", "IPv6 policy routing rules", None),
        (&format!("ip xfrm policy add {ipsec} action block"), "ip xfrm policy flush", "IPsec policies", None),
        (
            "ip xfrm policy setdefault fwd block",
            "ip xfrm policy setdefault fwd accept",
            "IPsec policies",
            None,
        ),
        (
            "tc qdisc add dev wan root tbf rate 1mbit burst 10k limit 10k",
            "tc qdisc del dev wan root",
            "tbf qdisc on wan",
            Some(host.wan),
        ),
        (
            "tc filter add dev lan egress u32 match u32 0 0 classid 1:1",
            "tc filter del dev lan egress",
            "tc filter on lan",
            Some(host.lan),
        ),
    ] {
        host.after(add, |state| {
            state.duties.iter().map(|duty| (&*duty.reason, duty.ifindex)).eq([(reason, ifindex)])
        })?;
        host.after(remove, |state| state.duties.is_empty())?;
    }
    Ok(())
}

#[test]
fn source_nat_is_traced_to_its_interfaces() -> Result<()> {
    let mut host = Watched::new()?;
    let ports = [host.lan, host.wan];
    let nft = |rule| {
        let chains = "add chain inet t p { type nat hook postrouting priority 100; }; add chain inet t mine";
        (format!("nft 'add table inet t; {chains}; add rule inet t {rule}'"), "nft flush ruleset".to_string())
    };
    let xt = |tool, rule| {
        let tool = format!("{tool} -t nat");
        (
            format!("{tool} -N mine; {tool} -A mine -j MASQUERADE; {tool} -A {rule}"),
            format!("{tool} -F; {tool} -X"),
        )
    };
    for ((add, remove), applies) in [
        (nft("p masquerade"), [true, true]),
        (nft("p oifname wan ip saddr 10.0.0.0/8 snat ip to 203.0.113.1"), [false, true]),
        (nft("p oif != wan ip6 saddr fd00::/9 masquerade"), [true, false]),
        (nft("p oifname \"w*\" jump mine; add rule inet t mine masquerade"), [false, true]),
        (xt("iptables-legacy", "POSTROUTING -o wa+ -j mine"), [false, true]),
        (xt("ip6tables-legacy", "POSTROUTING ! -o wan -j mine"), [true, false]),
        (xt("iptables-nft", "POSTROUTING -o wa -j mine"), [false, false]),
        (
            xt(
                "iptables-legacy",
                "POSTROUTING -j mine; iptables-legacy -t nat -R mine 1 -s 172.17.0.0/16 -j MASQUERADE",
            ),
            [true, true],
        ),
    ] {
        host.after(&add, |state| {
            let found = state.source_nat.iter().map(|nat| ports.map(|port| nat.applies_to(port)));
            state.translates && found.eq([applies])
        })?;
        host.after(&remove, |state| !state.translates && state.source_nat.is_empty())?;
    }
    let redirect = "iptables-legacy -t nat -A PREROUTING -p tcp -j REDIRECT";
    host.after(redirect, |state| state.translates && state.source_nat.is_empty()).map(drop)
}

#[test]
fn busy_ports_are_those_bound_reserved_or_ephemeral() -> Result<()> {
    let mut host = Watched::new()?;
    host.lab.firewall.sysctl("ipv4.ip_local_port_range", "40000 40009")?;
    host.lab.firewall.sysctl("ipv4.ip_local_reserved_ports", "7,20-21")?;
    host.lab.firewall.enter(|| host.monitor.watch_ports())?;
    let _tcp = host.lab.firewall.enter(|| TcpListener::bind("[::]:2000"))?;
    let _udp = host.lab.firewall.enter(|| UdpSocket::bind("10.0.1.1:3000"))?;
    host.after("", |state| {
        [(TCP, 2000), (UDP, 3000)].into_iter().all(|(protocol, bound)| {
            let busy = (0..=u16::MAX).filter(|port| state.busy_ports.contains(protocol, *port));
            busy.eq([7, 20, 21, bound].into_iter().chain(40000..=40009))
        })
    })
    .map(drop)
}

#[test]
fn ports_are_described_and_veth_pairs_made() -> Result<()> {
    let Watched { lab, wan, .. } = Watched::new()?;
    lab.firewall.run("ethtool -L wan rx 2")?;
    let takes_redirect =
        || anyhow::Ok(lab.firewall.enter(|| link::xdp_features(wan))?.contains(XdpFeatures::TAKES_REDIRECT));
    assert!(!takes_redirect()?);
    lab.server.run("ethtool -K eth0 gro on")?;
    assert!(takes_redirect()?);
    lab.firewall.enter(|| {
        assert_eq!(link::queues(wan)?, Queues { current: 2, max: 4 });
        assert_eq!(link::queues(1)?, Queues { current: 1, max: 1 });
        assert_eq!(link::find("a-name-too-long-for-a-port")?, None);
        for end in link::create_veth(["near", "far"], 3, 9000)? {
            assert!(end.up && end.mtu == 9000, "{end:?}");
            assert_eq!((link::driver(&end)?, link::queues(end.ifindex)?.current), ("veth".into(), 3));
        }
        anyhow::Ok(())
    })?;
    for end in ["near", "far"] {
        let on = lab
            .firewall
            .run(&format!("ethtool -k {end} | grep -E '(segment|checksum|gso|tx-vlan).*: on'"))?;
        assert_eq!(on, "rx-checksumming: on\n");
        let addresses = lab.firewall.run(&format!("ip address show {end}"))?;
        assert!(addresses.contains("NOARP") && !addresses.contains("inet"), "{addresses}");
    }
    assert!(lab.firewall.enter(|| link::delete("near"))?);
    assert!(!lab.firewall.enter(|| link::delete("far"))?);
    Ok(())
}

#[test]
fn introduced_flows_are_established_to_conntrack() -> Result<()> {
    let Watched { lab, .. } = Watched::new()?;
    let flows = SERVER.both().into_iter().flat_map(|server| {
        let (icmp, echo) = if server.is_ipv6() { (58, 128) } else { (1, 8) };
        [(TCP, 80), (UDP, 53), (icmp, echo)].into_iter().flat_map(move |(protocol, dst_port)| {
            let (src, dst, ipv6) = (CLIENT.like(server).into(), server.into(), server.is_ipv6());
            (1..=200).map(move |src_port| xskfw::model::Tuple {
                src,
                dst,
                src_port,
                dst_port,
                protocol,
                ipv6,
            })
        })
    });
    let mut conntrack = lab.firewall.enter(xskfw::host::conntrack::Conntrack::open)?;
    for seconds in [100, 5000] {
        let entry = |tuple: xskfw::model::Tuple| Entry {
            is_answered: true,
            tuples: [tuple, tuple.reverse()],
            seconds,
            mark: None,
            labels: None,
        };
        conntrack.apply(flows.clone().map(entry).map(Change::Put))?;
    }
    let table = lab.firewall.run("conntrack -L")?;
    let renewed = |line: &&str| line.split_whitespace().nth(2).unwrap().parse::<u32>().unwrap() > 100;
    assert_eq!(
        table.lines().filter(renewed).filter(|line| line.contains("[ASSURED]")).count(),
        1200,
        "{table}"
    );
    assert_eq!(table.matches("ESTABLISHED").count(), 400);
    Ok(())
}
