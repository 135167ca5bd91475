//! The Prometheus endpoint.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use xskfw::lab::{Lab, Layout, SERVER, Wiring, wait_until};

use crate::support::*;

const ADDRESS: &str = "127.0.0.1:9469";
const ALERT_RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/prometheus-alerts.yml");

fn scrape(lab: &Lab) -> Result<String> {
    lab.firewall.run(&format!("curl --silent --show-error --fail --noproxy '*' http://{ADDRESS}/metrics"))
}

fn value(metrics: &str, series: &str) -> u64 {
    let line = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    line.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse::<f64>().unwrap() as u64
}

#[test]
fn nothing_listens_unless_it_is_asked_for() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    assert_eq!(lab.firewall.run("ss -Hlnt")?, "");
    Ok(())
}

#[test]
fn promtool_accepts_the_metrics_and_the_alert_rules_that_use_them() -> Result<()> {
    let lab = plain_lab()?;
    lab.firewall.run("ip link add 'a\"b\\c' type veth peer name other; ip link set 'a\"b\\c' up")?;
    let options = format!("{BOTH_PORTS} --iface a\"b\\c --masquerade wan --metrics {ADDRESS}");
    lab.firewall.run("ip link set other up")?;
    let _daemon = start(&lab, &options, WATCH)?;
    Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?.round_trip(b"needle")?;
    let metrics = scrape(&lab)?;
    lab.firewall.write("/run/metrics", &metrics)?;
    lab.firewall.run(&format!("promtool check metrics </run/metrics; promtool check rules {ALERT_RULES}"))?;
    assert!(metrics.lines().all(|line| line.starts_with('#') || line.starts_with("xskfw_")));
    assert_eq!(value(&metrics, "xskfw_alerts_total"), 2);
    assert_eq!(value(&metrics, r#"xskfw_port_forwarding{port="a\"b\\c"}"#), 1);
    assert_eq!(value(&metrics, r#"xskfw_nat_ports_used{address="203.0.113.1",proto="udp"}"#), 1);

    let rules = std::fs::read_to_string(ALERT_RULES)?;
    for name in rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|it| it.starts_with("xskfw_"))
    {
        assert!(metrics.contains(&format!("# TYPE {name} ")), "no {name}");
    }
    Ok(())
}

#[test]
fn flows_the_flow_record_and_the_metrics_each_count_every_packet() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 4))?;
    let settings = "eve.types = ['flow']\nflows.timeouts = { answered = 3 }";
    let rules = format!("{WATCH}\nalert udp any any -> any any (content:\"trusted\"; bypass; sid:2;)");
    let daemon = configured(&lab, settings, &format!("{BOTH_PORTS} --metrics {ADDRESS}"), &rules)?;
    let by_action = || -> Result<_> {
        let metrics = scrape(&lab)?;
        Ok(["worker", "offload"]
            .map(|name| value(&metrics, &format!("xskfw_packets_total{{action=\"{name}\"}}"))))
    };
    let (pair, before) = (Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?, by_action()?);
    for round in 0..5000 {
        pair.round_trip(if round == 2000 { b"trusted" } else { b"unknown" })?;
    }
    let (listed, after) = (flow_to(&daemon, "UDP", SERVER.ipv4, 5001)?, by_action()?);
    assert_eq!([after[0] - before[0], after[1] - before[1]], [4001, 5999]);
    assert_eq!(["worker_packets", "xdp_packets"].map(|counter| both_ways(&listed, counter)), [4001, 5999]);
    let record = || daemon.eve().ok()?.into_iter().find(|record| record["dest_port"] == 5001);
    assert!(wait_until(|| record().is_some()));
    let flow = &record().unwrap()["flow"];
    assert_eq!(number(&flow["pkts_toserver"]) + number(&flow["pkts_toclient"]), 10_000);
    Ok(())
}

#[test]
fn garbled_and_silent_clients_keep_no_scraper_out() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, &format!("{BOTH_PORTS} --metrics {ADDRESS}"), NO_RULES)?;
    let connect = || lab.firewall.enter(|| TcpStream::connect(ADDRESS));
    let cases: [(&[u8], _); 3] = [
        (b"\xff\0\r\n\r\n", 400),
        (b"GET /other HTTP/1.1\r\n\r\n", 404),
        (b"PUT /metrics HTTP/1.1\r\n\r\n", 405),
    ];
    for (request, status) in cases {
        let (mut stream, mut answer) = (connect()?, String::new());
        stream.write_all(request)?;
        stream.read_to_string(&mut answer)?;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{answer}");
    }
    let _silent = (0..6).map(|_| connect()).collect::<Result<Vec<_>>>()?;
    assert_eq!(value(&scrape(&lab)?, "xskfw_healthy"), 1);
    Ok(())
}
