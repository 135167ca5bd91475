//! Floods, each bounded, while other connections must go on.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use nix::sys::socket::{setsockopt, sockopt};
use xskfw::lab::{CLIENT, Crowd, Daemon, Forger, Lab, Layout, PATIENCE, SERVER, Wiring, wait_until};
use xskfw::load::tcp::Segment;
use xskfw::wire::tcp::{ACK, SYN};

use crate::support::*;

const FORBID: &str = r#"drop ip any any -> any any (msg:"forbidden"; content:"forbidden"; sid:2;)"#;

/// A firewall with a crowd passing through it.
struct Siege<'a> {
    daemon: Daemon<'a>,
    crowd: Crowd,
    calm_mebibytes: f64,
}

fn lab() -> Result<Lab> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 2))?;
    // Forged sources lie here, and the server's answers to them go nowhere.
    lab.firewall.run("ip route add 10.1.0.0/16 via 10.0.1.2")?;
    lab.server.run("ip route add blackhole 10.1.0.0/16")?;
    Ok(lab)
}

fn forged(number: u32) -> SocketAddr {
    (Ipv4Addr::new(10, 1, (number >> 8) as u8, number as u8), 2000 + (number >> 16) as u16).into()
}

fn segment(from: u32, seq: u32, flags: u8, payload: &[u8]) -> Segment<'_> {
    Segment { from: forged(from), to: (SERVER.ipv4, 80).into(), seq, ack: 1, flags, payload }
}

impl<'a> Siege<'a> {
    fn begin(lab: &'a Lab, settings: &str, rules: &str) -> Result<Self> {
        let daemon = configured(lab, settings, BOTH_PORTS, rules)?;
        let crowd = Crowd::gather(&lab.client, &[CLIENT.ipv4], &lab.server, (SERVER.ipv4, 7).into(), 20)?;
        Ok(Self { calm_mebibytes: daemon.heap_mebibytes()?, daemon, crowd })
    }

    /// Sends one wave after another until the counter has moved, since a busy machine loses part of each.
    fn until_counted(
        &self,
        [group, counter]: [&str; 2],
        mut wave: impl FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        for number in 0..20 {
            wave(number)?;
            if self::number(&self.daemon.status()?[group][counter]) > 0 {
                return self.crowd.carries_on();
            }
        }
        panic!("{counter} stays at zero: {:#}", self.daemon.status()?)
    }

    /// The crowd has lived, is still inspected, and the flood has cost no more memory than this.
    fn end(self, lab: &Lab, mebibytes: f64) -> Result<()> {
        self.crowd.carries_on()?;
        let grown = self.daemon.heap_mebibytes()? - self.calm_mebibytes;
        assert!(grown < mebibytes, "it has grown by {grown} MiB");
        let mut late = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 9)?;
        late.say(&"x".repeat(50_000))?;
        late.send("forbidden")?;
        assert!(late.is_cut());
        drop(self.crowd);
        wait_for_status(&self.daemon, |status| status["held"]["frames"] == 0).map(drop)
    }
}

#[test]
fn a_syn_flood_locks_nobody_out() -> Result<()> {
    let lab = lab()?;
    let (siege, forger) = (Siege::begin(&lab, "", FORBID)?, Forger::new(&lab.client, SERVER.ipv4)?);
    let wave =
        |wave: u32| forger.segments((0..6000).map(|number| segment(wave * 6000 + number, 0, SYN, &[])));
    siege.until_counted(["limits", "flows_evicted"], wave)?;
    std::thread::scope(|scope| {
        let flood = scope.spawn(|| (20..26).try_for_each(wave));
        // Far sooner than the half-open flows time out.
        let listener = lab.server.enter(|| TcpListener::bind((SERVER.ipv4, 81)))?;
        for _ in 0..20 {
            lab.client.enter(|| TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE / 3))?;
        }
        flood.join().unwrap()
    })?;
    assert!(number(&siege.daemon.status()?["flows"]["active"]) <= 4096 + 1024);
    siege.end(&lab, 16.0)
}

#[test]
fn a_full_table_can_refuse_instead_and_gives_everything_back() -> Result<()> {
    let lab = lab()?;
    let settings = "flows = { when-full = 'drop', timeouts = { tcp-opening = 3 } }";
    let (siege, forger) = (Siege::begin(&lab, settings, FORBID)?, Forger::new(&lab.client, SERVER.ipv4)?);
    let wave =
        |wave: u32| forger.segments((0..6000).map(|number| segment(wave * 6000 + number, 0, SYN, &[])));
    siege.until_counted(["drops", "flow_table_full"], wave)?;
    wait_for_status(&siege.daemon, |status| number(&status["held"]["slots"]) < 40)?;
    let audit = siege.daemon.audit()?;
    assert!(
        (20..40).contains(&number(&audit["held"]["index_entries"])) && audit["limits"]["flows_evicted"] == 0
    );
    siege.end(&lab, 16.0)
}

#[test]
fn with_the_flow_map_full_old_flows_stay_offloaded_and_new_ones_work() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let daemon = start(&lab, &format!("{BOTH_PORTS} --set flows.max=256"), NO_RULES)?;
    let connect = |port| Echo::connect(&lab.client, &lab.server, SERVER.ipv4, port);
    let mut old = connect(7)?;
    old.chat(3)?;
    for port in 1000..1256 {
        Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port)?.round_trip(b"hello")?;
    }
    // The first few may take the places of the hosts' stray packets.
    let mut late = (100..120).map(connect).collect::<Result<Vec<_>>>()?;
    late.iter_mut().try_for_each(|echo| echo.chat(5))?;
    assert_eq!(flow_to(&daemon, "TCP", SERVER.ipv4, 119)?["path"], "local");
    let in_xdp = || flow_to(&daemon, "TCP", SERVER.ipv4, 7).map(|flow| both_ways(&flow, "xdp_packets"));
    let before = in_xdp()?;
    old.chat(20)?;
    assert!(in_xdp()? >= before + 40);
    assert_eq!(flow_to(&daemon, "TCP", SERVER.ipv4, 7)?["path"], "offload");
    Ok(())
}

#[test]
fn a_fragment_flood_leaves_room_for_whole_datagrams() -> Result<()> {
    let lab = lab()?;
    let siege = Siege::begin(&lab, "defrag.memcap = '1mb'", FORBID)?;
    let forger = Forger::new(&lab.client, SERVER.ipv4)?;
    let wave = |wave: u32| forger.first_fragments(forged(wave).ip(), 1..=5000, &[b'x'; 1400]);
    siege.until_counted(["drops", "bad_fragment"], wave)?;
    // Enough different sources to fill every worker's share, and ten times the limit.
    (20..36).try_for_each(|source| forger.first_fragments(forged(source).ip(), 1..=1000, &[b'x'; 1400]))?;
    assert!(number(&siege.daemon.status()?["held"]["fragment_bytes"]) <= 2 << 20);
    let reassembled = lab.server.run("nstat --ignore --zeros IpReasmReqds | awk '/Reqds/ { print $2 }'")?;
    assert_eq!(reassembled.trim(), "0", "fragments have passed that were never inspected whole");

    let datagrams = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    datagrams.round_trip(&[b'x'; 5000])?;
    datagrams.client.send(&[&[b'x'; 1468][..], b"forbidden", &[b'x'; 2000]].concat())?;
    assert!(datagrams.server_hears_nothing());
    siege.end(&lab, 16.0)
}

#[test]
fn endless_tiny_and_disordered_segments_starve_no_other_stream() -> Result<()> {
    let lab = lab()?;
    let siege = Siege::begin(&lab, "stream.reassembly.memcap = '2mb'", FORBID)?;
    let forger = Forger::new(&lab.client, SERVER.ipv4)?;
    // One byte in every two, so that none ever joins another.
    let tiny = |flow| (0..2000).map(move |step| segment(flow, 2 * step, ACK, b"x"));
    siege.until_counted(["limits", "stream_memory"], |wave| {
        forger.segments((4 * wave..4 * wave + 4).flat_map(tiny))
    })?;
    // In order, and never acknowledged.
    let bulky = |flow| (0..200).map(move |step| segment(flow, 1400 * step, ACK, &[b'x'; 1400]));
    forger.segments((100..140).flat_map(bulky))?;
    let status = siege.daemon.status()?;
    assert!(
        number(&status["held"]["stream_bytes"]) <= 2 << 20
            && number(&status["drops"]["inspection_limit"]) > 0
    );

    let mut echo = Echo::connect(&lab.client, &lab.server, SERVER.ipv4, 8)?;
    "a forbidde".split_inclusive(|_| true).try_for_each(|letter| echo.say(letter))?;
    echo.send("n")?;
    assert!(echo.is_cut());
    siege.end(&lab, 16.0)
}

#[test]
fn a_sparse_flow_goes_ahead_of_a_standing_queue_which_keeps_its_order() -> Result<()> {
    const QUEUED: u16 = 1500;
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let daemon = start(&lab, BOTH_PORTS, FORBID)?;
    let bulk = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 7)?;
    bulk.round_trip(b"hello")?;
    setsockopt(&bulk.server, sockopt::RcvBufForce, &(8 << 20))?;
    // Flows are told apart by a random hash, so one of the two may be taken for the bulky one.
    let bind = |address| {
        lab.client.run(&format!("ip address add {address}/24 dev eth0"))?;
        lab.client.enter(|| UdpSocket::bind((address, 0)))
    };
    let sparse = [bind("10.0.1.3")?, bind("10.0.1.4")?];
    daemon.process.with_thread_stopped("worker-0", || {
        (0..QUEUED).try_for_each(|serial| bulk.client.send(&serial.to_be_bytes()).map(drop))?;
        sparse.iter().try_for_each(|socket| socket.send_to(&QUEUED.to_be_bytes(), (SERVER.ipv4, 7)).map(drop))
    })??;
    let receive = |_| {
        let mut serial = [0; 2];
        bulk.server.recv(&mut serial).map(|_| u16::from_be_bytes(serial))
    };
    let arrived = (0..QUEUED + 2).map(receive).collect::<Result<Vec<_>, _>>()?;
    assert!(arrived.iter().copied().filter(|&serial| serial < QUEUED).eq(0..QUEUED));
    assert!(arrived[..arrived.len() - 2].contains(&QUEUED), "both waited for the whole queue");
    wait_for_status(&daemon, |status| status["held"]["frames"] == 0).map(drop)
}

/// A response of a few hundred bytes that two layers of gzip make 64 MiB of.
fn bomb(start: &str) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(GzEncoder::new(Vec::new(), Compression::best()), Compression::fast());
    encoder.write_all(start.as_bytes())?;
    (0..64).try_for_each(|_| encoder.write_all(&vec![0; 1 << 20]))?;
    let body = encoder.finish()?.finish()?;
    let head =
        format!("HTTP/1.1 200 OK\r\nContent-Encoding: gzip, gzip\r\nContent-Length: {}\r\n\r\n", body.len());
    Ok([head.as_bytes(), &body].concat())
}

#[test]
fn compression_bombs_are_bounded_and_hide_nothing_that_follows() -> Result<()> {
    use std::io::Read;
    let rules = r#"drop http any any -> any any (msg:"in a body"; file.data; content:"forbidden"; sid:3;)
                   alert http any any -> any any (msg:"sized"; filesize:>100000000; sid:4;)"#;
    let lab = lab()?;
    let siege = Siege::begin(&lab, "", &format!("{FORBID}\n{rules}"))?;
    let listener = lab.server.enter(|| TcpListener::bind((SERVER.ipv4, 80)))?;
    let mut client = lab.client.enter(|| TcpStream::connect((SERVER.ipv4, 80)))?;
    let (mut server, _) = listener.accept()?;
    let mut fetch = |response: &[u8], patience| {
        const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: server\r\n\r\n";
        client.write_all(REQUEST)?;
        server.read_exact(&mut [0; REQUEST.len()])?;
        server.write_all(response)?;
        client.set_read_timeout(Some(patience))?;
        client.read_exact(&mut vec![0; response.len()])
    };
    let harmless = bomb("harmless")?;
    (0..20).try_for_each(|_| fetch(&harmless, PATIENCE))?;
    assert!(wait_until(|| siege
        .daemon
        .status()
        .is_ok_and(|status| number(&status["limits"]["parser"]) >= 20)));
    assert!(fetch(&bomb("forbidden")?, SILENCE).is_err());
    alerts(&siege.daemon, 3, 1)?;
    siege.end(&lab, 16.0)
}
