//! Mixed traffic and reloads for a long time: memory must stay level, and all that was taken come back.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use xskfw::lab::*;
use xskfw::load::tcp::Segment;
use xskfw::wire::tcp::{ACK, SYN};

use crate::contender::Contender;
use crate::report::{Figure, Samples};

const BINARY: &str = env!("CARGO_BIN_EXE_xskfw");
const ROUND: Duration = Duration::from_secs(1);
const ROUNDS_PER_RELOAD: u32 = 20;
/// The allocator takes memory from the system and gives it back in pieces of some megabytes.
const LEEWAY_MEBIBYTES: f64 = 8.0;
const SETTINGS: &str = "
failover = true
masquerade = ['wan']
nat.source = [{ out = 'wan', src = '10.1.0.0/16', to = '198.51.100.0/30', log = true }]
policy.rule = [{ in = 'lan', port = 5001, action = 'accept' }, { in = 'lan', port = '!23', action = 'inspect' }]
defrag.memcap = '2mb'
flows.max = 65536

[flows.timeouts]
tcp-opening = 5
tcp-established = 20
tcp-closing = 5
tcp-closed = 5
unanswered = 5
answered = 5
icmp = 5
nat-udp = 5
nat-transitory = 5
";
const RULES: &str = r#"
drop ip any any -> any any (msg:"Forbidden"; content:"forbidden!"; sid:1;)
alert http any any -> any any (msg:"Watched"; http.uri; content:"/bytes/7"; sid:2;)
alert http any any -> any any (msg:"In a body"; file.data; content:"/etc/shadow"; sid:3;)
"#;

fn levels(title: String, readings: &[f64]) -> Result<Vec<(String, Samples)>> {
    let [early, late] = early_and_late(readings);
    ensure!(
        late <= early * 1.1 + LEEWAY_MEBIBYTES,
        "memory has grown from {early} to {late} MiB: {readings:?}"
    );
    let alone = |value| Samples::new(Figure::cost("MiB of heap"), vec![(Contender::Xskfw, vec![value])]);
    Ok(vec![(title + "; the second quarter", alone(early)), ("the last quarter".into(), alone(late))])
}

fn start<'a>(lab: &'a Lab, settings: &str, rules: &str) -> Result<Daemon<'a>> {
    lab.firewall.write("/run/xskfw.toml", settings)?;
    Daemon::start(&lab.firewall, Path::new(BINARY), "-c /run/xskfw.toml --iface lan,wan", rules)
}

pub fn reloads() -> Result<Vec<(String, Samples)>> {
    let (lab, rules) = (Lab::new(Layout::new(Wiring::Tuned, 2))?, crate::replay::et_open()?);
    let daemon = start(&lab, "masquerade = ['wan']", &rules)?;
    let Reloads { mebibytes, seconds, datagrams } = Reloads::under_load(&lab, &daemon, &rules, 100)?;
    let mut tables =
        levels(format!("100 reloads of ET Open, none of {datagrams} datagrams lost"), &mebibytes)?;
    tables.push(("each reload".into(), Samples::new(Figure::cost("s"), vec![(Contender::Xskfw, seconds)])));
    Ok(tables)
}

/// Short connections of both families on every path, some of them refused or dropped.
fn ordinary_traffic(lab: &Lab, echo: &UdpSocket, round: u32) -> Result<()> {
    use std::io::{Read, Write};
    lab.client.enter(|| {
        for number in 0..40 {
            let (server, port) = (SERVER.both()[number % 2], [80, 5001][number / 2 % 2]);
            let mut stream = TcpStream::connect_timeout(&(server, port).into(), PATIENCE)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            let size = fastrand::usize(..60_000);
            write!(stream, "GET /bytes/{size} HTTP/1.1\r\nHost: server\r\n\r\n")?;
            ensure!(stream.read_to_end(&mut Vec::new())? > size, "a response was cut short");

            let socket = UdpSocket::bind((CLIENT.like(server), 0))?;
            socket.send_to(b"refused", (server, 23))?;
            socket.send_to(b"forbidden!", (server, 9))?;
            socket.send_to(&vec![b'x'; [100, 4000][number / 2 % 2]], (server, 53))?;
            // A datagram may be lost, and then only this answer is missing.
            if let Ok((_, sender)) = echo.recv_from(&mut [0]) {
                echo.send_to(&round.to_be_bytes(), sender)?;
            }
        }
        Ok(())
    })?;
    lab.client.run(&format!("ping -c 1 -w 10 {}", SERVER.ipv4)).map(drop)
}

/// Openings, segments and fragments that never come to anything.
fn hostile_traffic(forger: &Forger, round: u32) -> Result<()> {
    let address = |number: u32| IpAddr::from(Ipv4Addr::new(10, 1, round as u8, number as u8));
    let to = SocketAddr::new(SERVER.ipv4, 81);
    let segment = |from: u32, seq, flags, payload| Segment {
        from: (address(from), 2000 + from as u16).into(),
        to,
        seq,
        ack: 1,
        flags,
        payload,
    };
    forger.segments((0..500).map(|from| segment(from, 0, SYN, &[][..])))?;
    forger.segments((0..500).map(|step| segment(600 + step % 5, 2 * step, ACK, b"x")))?;
    forger.first_fragments(address(0), 1..=100, &[b'x'; 1400])
}

pub fn measure() -> Result<Vec<(String, Samples)>> {
    let seconds = env::var("SOAK_SECONDS").map_or(Ok(1200), |text| text.parse()).context("SOAK_SECONDS")?;
    let lab = Lab::new(Layout::new(Wiring::Tuned, 2))?;
    lab.firewall.run("ip route add 10.1.0.0/16 via 10.0.1.2")?;
    lab.server.run("ip route add blackhole 198.51.100.0/24")?;
    let daemon = start(&lab, SETTINGS, RULES)?;
    let _webs = [WebServer::start(&lab.server, 80)?, WebServer::start(&lab.server, 5001)?];
    let (echo, forger) =
        (lab.server.enter(|| UdpSocket::bind("[::]:53"))?, Forger::new(&lab.client, SERVER.ipv4)?);
    echo.set_read_timeout(Some(Duration::from_millis(100)))?;
    let crowd = Crowd::gather(&lab.client, &[CLIENT.ipv4], &lab.server, (SERVER.ipv4, 7).into(), 50)?;

    let (start, mut readings) = (Instant::now(), Vec::new());
    for round in (1..).take_while(|&round| round == 1 || start.elapsed().as_secs() < seconds) {
        let began = Instant::now();
        ordinary_traffic(&lab, &echo, round).and_then(|()| hostile_traffic(&forger, round))?;
        if round % ROUNDS_PER_RELOAD == 0 {
            daemon.write_rules(&RULES.replace("/bytes/7", &format!("/bytes/{}", round % 9 + 1)))?;
            daemon.command("reload")?.finish()?;
            // The logs lie in memory.
            lab.firewall.run("truncate --size 0 /run/log/*")?;
        }
        readings.push(daemon.heap_mebibytes()?);
        thread::sleep(ROUND.saturating_sub(began.elapsed()));
    }
    crowd.carries_on()?;
    drop(crowd);

    let has_all_back = |status: &serde_json::Value| {
        let held = status["held"].as_object().into_iter().flat_map(|held| held.values());
        held.chain([&status["flows"]["active"], &status["failover"]["carried"]]).all(|count| count == 0)
    };
    // Fragments wait for as long as patience lasts.
    (0..2).any(|_| wait_until(|| daemon.audit().is_ok_and(|status| has_all_back(&status))));
    let (status, entries) = (daemon.audit()?, lab.firewall.run("conntrack --count")?);
    ensure!(
        has_all_back(&status) && entries.trim() == "0",
        "{entries} conntrack entries are left, and {status:#}"
    );
    let packets: u64 =
        ["worker", "offload", "drop"].iter().filter_map(|way| status["xdp"][way]["packets"].as_u64()).sum();
    levels(format!("{packets} packets in {seconds} s, every frame, port and entry returned"), &readings)
}
