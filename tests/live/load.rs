//! `xskfw load`, across a plain Linux router and across xskfw.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use anyhow::Result;
use serde_json::Value;
use xskfw::lab::{CLIENT, Daemon, Host, Lab, Layout, PATIENCE, Process, SERVER, WAN, Wiring};

const XSKFW: &str = env!("CARGO_BIN_EXE_xskfw");
const PORT: u16 = 5001;

/// With spare addresses routed to the client.
fn lab() -> Result<Lab> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    lab.firewall.run(&format!(
        "ip route add 10.1.0.0/16 via {}; ip route add fd00:9::/64 via {}",
        CLIENT.ipv4, CLIENT.ipv6
    ))?;
    Ok(lab)
}

fn serve(lab: &Lab, protocol: &str, address: IpAddr) -> Result<Process> {
    let mut server = lab
        .server
        .start(&format!("'{XSKFW}' load {protocol}-server '{}'", SocketAddr::new(address, PORT)))?;
    server.wait_for("Listening")?;
    Ok(server)
}

struct Run {
    succeeded: bool,
    lines: Vec<Value>,
    complaint: String,
}

impl Run {
    fn of(host: &Host, protocol: &str, server: IpAddr, options: &str) -> Result<Self> {
        let server = SocketAddr::new(server, PORT);
        let mut client = host.start(&format!("'{XSKFW}' load {protocol} '{server}' --json {options}"))?;
        let succeeded = client.wait()?.success();
        let lines = client.stdout().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        Ok(Self { succeeded, lines, complaint: client.stderr() })
    }

    fn totals<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        names.map(|name| self.lines.last().and_then(|totals| totals[name].as_u64()).expect(&self.complaint))
    }
}

fn connect(lab: &Lab, server: IpAddr, connections: u64) -> Result<Run> {
    let from = if server.is_ipv6() { "fd00:9::1-fd00:9::10" } else { "10.1.0.1-10.1.0.16" };
    Run::of(
        &lab.client,
        "tcp",
        server,
        &format!("--from {from} --connections {connections} --rounds 3 --seconds 50"),
    )
}

fn assert_sound(run: &Run, connections: u64) {
    let totals = run.totals(["established", "exchanges", "closed", "failed", "lost", "crossed"]);
    assert_eq!(totals, [connections, 3 * connections, connections, 0, 0, 0]);
    assert!(run.succeeded, "{}", run.complaint);
}

#[test]
fn ping_pong_counts_what_the_router_counts() -> Result<()> {
    for server in SERVER.both() {
        let lab = lab()?;
        let _server = serve(&lab, "udp", server)?;
        lab.client.run(&format!("ping -c 1 -w 30 {server}"))?;
        lab.firewall.run(
            "nft 'table inet t { chain c { type filter hook forward priority 0; udp sport 5001 udp length 108 counter; }; }'",
        )?;
        let run = Run::of(&lab.client, "udp", server, "--clients 8 --size 100 --seconds 1")?;
        let [answered, lost] = run.totals(["answered", "lost"]);
        assert!(run.succeeded && answered > 8 && lost == 0, "{:?}", run.lines);
        assert!(lab.firewall.run("nft list ruleset")?.contains(&format!("packets {answered} ")));
    }
    Ok(())
}

#[test]
fn a_ramp_stops_at_the_first_loss() -> Result<()> {
    let lab = lab()?;
    let _server = serve(&lab, "udp", SERVER.ipv4)?;
    lab.firewall.run(
        "nft 'table ip t { set first { type inet_service; flags dynamic; size 3; };
            chain c { type filter hook forward priority 0; policy drop; iif wan accept; add @first { udp sport } accept; }; }'",
    )?;
    let run = Run::of(&lab.client, "udp", SERVER.ipv4, "--ramp")?;
    let (_, seconds) = run.lines.split_last().expect(&run.complaint);
    let steps: Vec<_> =
        seconds.iter().map(|second| (second["clients"].as_u64(), second["lost"] != 0)).collect();
    assert_eq!(steps, [(Some(1), false), (Some(2), false), (Some(4), true)]);
    assert_eq!(
        Some(run.totals(["loss_free_pps"])[0]),
        seconds[0]["pps"].as_u64().max(seconds[1]["pps"].as_u64())
    );
    Ok(())
}

#[test]
fn connections_satisfy_conntrack() -> Result<()> {
    let lab = lab()?;
    lab.firewall.sysctl("netfilter.nf_conntrack_tcp_loose", 0)?;
    lab.firewall.run(
        "nft 'table inet t { chain c { type filter hook forward priority 0; ct state invalid counter drop; }; }'",
    )?;
    for server in SERVER.both() {
        let _server = serve(&lab, "tcp", server)?;
        assert_sound(&connect(&lab, server, 2000)?, 2000);
    }
    assert!(lab.firewall.run("nft list ruleset")?.contains("packets 0 "));
    Ok(())
}

#[test]
fn each_end_talks_to_the_kernels_tcp() -> Result<()> {
    let lab = lab()?;
    let _server = serve(&lab, "tcp", SERVER.ipv6)?;
    let mut stream =
        lab.client.enter(|| TcpStream::connect_timeout(&(SERVER.ipv6, PORT).into(), PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    for request in [*b"one", *b"two"] {
        let mut reply = [0; 3];
        stream.write_all(&request).and_then(|()| stream.read_exact(&mut reply))?;
        assert_eq!(reply, request);
    }

    let listener = lab.server.enter(|| TcpListener::bind((SERVER.ipv4, PORT)))?;
    thread::spawn(move || {
        for stream in listener.incoming().take(20).map_while(Result::ok) {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    assert_sound(&connect(&lab, SERVER.ipv4, 20)?, 20);
    Ok(())
}

#[test]
fn connections_survive_xskfws_masquerade() -> Result<()> {
    let lab = lab()?;
    let _server = serve(&lab, "tcp", SERVER.ipv4)?;
    lab.server.run(&format!("ip route del default; ping -c 1 -w 30 {}", WAN.ipv4))?;
    let _daemon =
        Daemon::start(&lab.firewall, Path::new(XSKFW), "--iface lan --iface wan --masquerade wan", "")?;
    assert_sound(&connect(&lab, SERVER.ipv4, 20_000)?, 20_000);
    Ok(())
}

/// The short form of the benchmark's ten-minute hold, with more connections than one address has ports.
#[test]
fn sixteen_hosts_hold_connections_to_one_port_through_a_pool() -> Result<()> {
    const CONNECTIONS: u64 = 70_000;
    let lab = lab()?;
    let _server = serve(&lab, "tcp", SERVER.ipv4)?;
    lab.firewall.write("/run/pool.toml", "[[nat.source]]\nout = 'wan'\nto = '198.51.100.0/24'")?;
    lab.server.run(&format!("ip route del default; ip route add 198.51.100.0/24 via {}", WAN.ipv4))?;
    let daemon =
        Daemon::start(&lab.firewall, Path::new(XSKFW), "--iface lan --iface wan -c /run/pool.toml", "")?;
    assert_sound(&connect(&lab, SERVER.ipv4, CONNECTIONS)?, CONNECTIONS);
    assert!(daemon.status()?["xdp"]["offload"]["packets"].as_u64() > Some(CONNECTIONS));
    assert!(daemon.resident_mebibytes()? < 600.0);
    Ok(())
}

#[test]
fn a_run_that_cannot_work_stops_and_says_why() -> Result<()> {
    let lab = lab()?;
    for (protocol, options, cause) in [
        ("udp", "--seconds 600", "does not answer"),
        ("udp", "--seconds 0", "1..=86400"),
        ("udp", "--size 3", "16..=65507"),
        ("tcp", "--from 10.1.0.1 --seconds 600", "no connection to"),
        ("tcp", "--from 10.0.1.2", "this host's own address"),
        ("tcp", "--from 10.1.0.1 --ports 9-1", "ends before it starts"),
    ] {
        let run = Run::of(&lab.client, protocol, SERVER.ipv4, options)?;
        assert!(!run.succeeded && run.complaint.contains(cause), "{options}: {}", run.complaint);
    }
    Ok(())
}
