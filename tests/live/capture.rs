//! `xskfw capture`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pcap_parser::traits::{PcapNGPacketBlock, PcapReaderIterator};
use pcap_parser::{Block, OptionCode, PcapBlockOwned, PcapError, PcapNGReader};
use xskfw::lab::{CLIENT, Daemon, Lab, Layout, Process, SERVER, WAN, WebServer, Wiring, wait_until};
use xskfw::wire::{Headers, checksum};

use crate::support::*;

const MASQUERADE: &str = "--iface lan --iface wan --masquerade wan";
const SIDES: [&str; 4] = ["lan in", "wan out", "wan in", "lan out"];

#[derive(Debug)]
struct Seen {
    /// The port and the direction.
    side: String,
    comment: String,
    len: usize,
    bytes: Vec<u8>,
}

impl Seen {
    fn headers(&self) -> Headers {
        Headers::decode(&self.bytes).unwrap()
    }

    fn payload(&self) -> &[u8] {
        self.headers().payload(&self.bytes)
    }
}

/// Reads pcapng with another library than the one that wrote it.
fn parse<T>(file: impl Read, mut digest: impl FnMut(Seen) -> T) -> Vec<T> {
    let (mut reader, mut ports, mut all) =
        (PcapNGReader::new(1 << 20, file).unwrap(), Vec::new(), Vec::new());
    loop {
        let (used, block) = match reader.next() {
            Err(PcapError::Eof) => return all,
            Err(PcapError::Incomplete(_)) => {
                reader.refill().unwrap();
                continue;
            }
            other => other.unwrap(),
        };
        match block {
            PcapBlockOwned::NG(Block::InterfaceDescription(port)) => {
                ports.push(port.if_name().unwrap().unwrap().to_owned())
            }
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                let option = |code| packet.options.iter().find(|it| it.code == OptionCode(code)).unwrap();
                let direction = ["", "in", "out"][option(2).as_u32_le().unwrap() as usize];
                all.push(digest(Seen {
                    side: format!("{} {direction}", ports[packet.if_id as usize]),
                    comment: option(1).as_str().unwrap().into(),
                    len: packet.origlen as usize,
                    bytes: packet.packet_data().into(),
                }));
            }
            _ => {}
        }
        reader.consume_noshift(used);
    }
}

struct Capturing<T> {
    process: Process,
    reader: JoinHandle<Vec<T>>,
}

impl<T: Send + 'static> Capturing<T> {
    fn start(
        lab: &Lab,
        daemon: &Daemon,
        options: &str,
        digest: impl FnMut(Seen) -> T + Send + 'static,
    ) -> Result<Self> {
        let pipe = lab.firewall.run("name=$(mktemp -u -p /run); mkfifo $name; printf $name")?;
        let mut process = daemon.command(&format!("capture -w {pipe} {options}"))?;
        let pipe = lab.firewall.enter(|| File::open(&pipe))?;
        process.wait_for("listening")?;
        Ok(Self { process, reader: thread::spawn(move || parse(pipe, digest)) })
    }

    /// The frames, and how many it says that it lost.
    fn stop(mut self) -> Result<(Vec<T>, u64)> {
        self.process.signal(Signal::SIGINT)?;
        self.wait()
    }

    fn wait(mut self) -> Result<(Vec<T>, u64)> {
        assert!(self.process.wait()?.success(), "{}", self.process.transcript());
        let (frames, said) = (self.reader.join().unwrap(), self.process.stderr());
        let lost =
            said.split_once(&format!(" {} frame(s) captured, ", frames.len())).context(said.clone())?.1;
        Ok((frames, lost.trim_end_matches(" lost\n").parse()?))
    }
}

fn capture(lab: &Lab, daemon: &Daemon, options: &str) -> Result<Capturing<Seen>> {
    Capturing::start(lab, daemon, options, |seen| seen)
}

fn offloaded_pair(lab: &Lab, daemon: &Daemon) -> Result<Datagrams> {
    let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    (0..3).try_for_each(|_| pair.round_trip(b"hello").map(drop))?;
    assert_eq!(flow_to(daemon, "UDP", SERVER.ipv4, 5001)?["path"], "offload");
    Ok(pair)
}

fn a_fast_offloaded_flow_is_captured_exactly(mtu: u32) -> Result<()> {
    const BITS_PER_SECOND: u32 = 200_000_000;
    let lab = Lab::new(Layout { mtu, ..Layout::new(Wiring::Tuned, 4) })?;
    let daemon = start(&lab, MASQUERADE, NO_RULES)?;
    let pair = offloaded_pair(&lab, &daemon)?;
    let before = flow_to(&daemon, "UDP", SERVER.ipv4, 5001)?;
    let filler: Vec<u8> = (0..mtu - 32).map(|at| (at % 251) as u8).collect();
    let (expected, frames_read) = (filler.clone(), Arc::new(AtomicU32::new(0)));
    let counter = frames_read.clone();
    let capturing = Capturing::start(&lab, &daemon, "udp port 5001", move |seen| {
        counter.fetch_add(1, Relaxed);
        let (number, rest) = seen.payload().split_first_chunk().unwrap();
        assert!(rest == expected && seen.len == mtu as usize + 14 && seen.comment == "path=offload");
        let tuple = seen.headers().tuple;
        let near_end = if seen.side.starts_with("lan") { CLIENT } else { WAN };
        assert!([tuple.src_ip(), tuple.dst_ip()].contains(&near_end.ipv4), "{tuple:?} on {}", seen.side);
        (SIDES.iter().position(|side| *side == seen.side).unwrap(), u32::from_be_bytes(*number))
    })?;

    let (rounds, begun) = (BITS_PER_SECOND / mtu, Instant::now());
    for round in 0..rounds {
        pair.round_trip(&[&round.to_be_bytes()[..], &filler].concat())?;
        if round % 16 == 0 {
            thread::sleep((Duration::from_secs(8) * round / rounds).saturating_sub(begun.elapsed()));
            // On a busy machine this test's own reader can be starved, and a slow reader loses copies.
            let unread_bytes = || (4 * (round + 1) - frames_read.load(Relaxed)) * mtu;
            assert!(wait_until(|| unread_bytes() < 24 << 20), "the copies have stopped coming");
        }
    }
    let (frames, lost) = capturing.stop()?;
    assert_eq!((frames.len(), lost), (4 * rounds as usize, 0));
    assert!(frames.into_iter().eq((0..rounds).flat_map(|round| (0..4).map(move |side| (side, round)))));
    let after = flow_to(&daemon, "UDP", SERVER.ipv4, 5001)?;
    let counted = |counter| both_ways(&after, counter) - both_ways(&before, counter);
    assert_eq!((counted("xdp_packets"), counted("worker_packets")), (2 * u64::from(rounds), 0));
    Ok(())
}

#[test]
fn at_200_megabits_and_mtu_1500_the_captured_frames_are_the_forwarded_ones() -> Result<()> {
    a_fast_offloaded_flow_is_captured_exactly(1500)
}

#[test]
fn at_200_megabits_and_mtu_9000_the_captured_frames_are_the_forwarded_ones() -> Result<()> {
    a_fast_offloaded_flow_is_captured_exactly(9000)
}

#[test]
fn a_bulky_stream_leaves_a_virtual_port_merged_and_is_captured_as_frames() -> Result<()> {
    const BYTES: usize = 8_000_000;
    const GRO: &str = "ethtool -K wan gro on";
    let big_tcp = format!("{GRO}; ip link set wan gro_max_size 131072");
    for (setting, server, merges) in [
        ("true", SERVER.ipv4, false),
        (GRO, SERVER.ipv4, true),
        (GRO, SERVER.ipv6, true),
        (&big_tcp, SERVER.ipv6, false),
    ] {
        let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
        lab.firewall.run(setting)?;
        let (daemon, _web) = (start(&lab, MASQUERADE, NO_RULES)?, WebServer::start(&lab.server, 80)?);
        let capturing = Capturing::start(&lab, &daemon, "src port 80", |seen| (seen.side, seen.len))?;
        assert_eq!(fetch(&lab.client, server, &format!("/bytes/{BYTES}"))?.len(), BYTES);
        let (frames, lost) = capturing.stop()?;
        assert!(frames.iter().all(|&(_, len)| len <= 1514));
        let on = |side| frames.iter().filter(|(seen, _)| seen == side).count() as u64;
        assert!(
            on("wan in").abs_diff(on("lan out")) <= lost + 2 && on("lan out") + lost > BYTES as u64 / 1500
        );
        let mean =
            BYTES / lab.client.read("/sys/class/net/eth0/statistics/rx_packets")?.trim().parse::<usize>()?;
        assert_eq!(mean > 1500, merges, "{mean} bytes in a packet");
    }
    Ok(())
}

fn each_path_shows_each_frame_once_on_each_side(layout: Layout) -> Result<()> {
    let cases = [
        ("", WATCH, "inspect", "inspect"),
        ("--set bypass.path=local", NO_RULES, "local", "local"),
        ("--set bypass.path=kernel", NO_RULES, "kernel", "kernel"),
        ("--set forwarding=kernel", WATCH, "inspect", "kernel"),
        ("", NO_RULES, "offload", "offload"),
    ];
    for (options, rules, arrives, leaves) in cases {
        let lab = Lab::new(layout)?;
        let daemon = start(&lab, &format!("{MASQUERADE} {options}"), rules)?;
        let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
        let is_settled =
            || flow_to(&daemon, "UDP", SERVER.ipv4, 5001).is_ok_and(|flow| flow["path"] == arrives);
        assert!(wait_until(|| pair.round_trip(b"hello").is_ok() && is_settled()));
        pair.round_trip(b"hello")?;
        let capturing = capture(&lab, &daemon, "udp")?;
        (0..20).try_for_each(|round| pair.round_trip(&[round]).map(drop))?;
        let (frames, _) = capturing.stop()?;
        let told: Vec<_> =
            frames.iter().map(|it| format!("{} {} {:?}", it.side, it.comment, it.payload())).collect();
        let expected = (0..20).flat_map(|round| {
            SIDES.map(|side| {
                format!("{side} path={} [{round}]", if side.ends_with("in") { arrives } else { leaves })
            })
        });
        assert_eq!(told, expected.collect::<Vec<_>>(), "{options}");
        let sources = [0, 1].map(|at| frames[at].headers().tuple.src_ip());
        assert_eq!(sources, [CLIENT.ipv4, WAN.ipv4], "{options}");
    }
    Ok(())
}
on_every_layout!(each_path_shows_each_frame_once_on_each_side);

#[test]
fn a_dropped_frame_comes_with_its_reason() -> Result<()> {
    let lab = plain_lab()?;
    let rules =
        "drop udp any any -> any 5001 (content:\"bad\"; sid:1;)\ndrop udp any any -> any 5002 (sid:2;)";
    let daemon = start(&lab, BOTH_PORTS, rules)?;
    let capturing = capture(&lab, &daemon, "udp")?;
    for (port, times) in [(5001, 1), (5002, 2)] {
        let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, port)?;
        for _ in 0..times {
            pair.client.send(b"bad")?;
            assert!(pair.server_hears_nothing());
        }
    }
    let told: Vec<_> = capturing.stop()?.0.iter().map(|it| format!("{} {}", it.side, it.comment)).collect();
    let expected = ["rule", "rule", "dropped_flow"].map(|reason| format!("lan in path=drop drop={reason}"));
    assert_eq!(told, expected);
    Ok(())
}

#[test]
fn what_the_device_cuts_up_is_shown_as_frames() -> Result<()> {
    const LEN: usize = 4 << 20;
    let lab = plain_lab()?;
    let daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let listener = lab.client.enter(|| std::net::TcpListener::bind((CLIENT.ipv4, 5001)))?;
    let capturing = capture(&lab, &daemon, "--iface lan -Q out tcp")?;
    let sent: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
    let mut stream = lab.firewall.enter(|| std::net::TcpStream::connect((CLIENT.ipv4, 5001)))?;
    let reader = thread::spawn(move || std::io::copy(&mut listener.accept()?.0, &mut std::io::sink()));
    std::io::Write::write_all(&mut stream, &sent)?;
    drop(stream);
    assert_eq!(reader.join().unwrap()?, LEN as u64);

    let (frames, _) = capturing.stop()?;
    let seq = |frame: &Seen| frame.headers().tcp(&frame.bytes).unwrap().seq();
    let mut rebuilt = vec![0; LEN];
    for frame in frames.iter().filter(|frame| !frame.payload().is_empty()) {
        let (headers, at) = (frame.headers(), seq(frame).wrapping_sub(seq(&frames[0])) as usize - 1);
        assert!(frame.len <= 1514 && checksum::ip_is_valid(&frame.bytes, &headers));
        assert!(
            checksum::transport_is_valid(&frame.bytes, &headers)
                || checksum::is_unfinished(&frame.bytes, &headers)
        );
        rebuilt[at..][..frame.payload().len()].copy_from_slice(frame.payload());
    }
    assert!(rebuilt == sent);
    Ok(())
}

#[test]
fn listeners_choose_ports_directions_lengths_and_counts_each_for_itself() -> Result<()> {
    let lab = plain_lab()?;
    let daemon = start(&lab, MASQUERADE, NO_RULES)?;
    let pair = offloaded_pair(&lab, &daemon)?;
    let sides = |frames: &[Seen]| {
        frames.iter().fold(BTreeMap::new(), |mut counts, it| {
            *counts.entry(it.side.clone()).or_insert(0) += 1;
            counts
        })
    };
    let leaving = capture(&lab, &daemon, "--iface wan --direction out --snaplen 50 udp")?;
    let few = capture(&lab, &daemon, "--count 3 udp and udp[100] = 7")?;
    let inside = capture(&lab, &daemon, "udp and host 10.0.1.2")?;
    (0..10).try_for_each(|round| pair.round_trip(&[round; 200]).map(drop))?;

    let (leaving, few, inside) = (leaving.stop()?.0, few.wait()?.0, inside.stop()?.0);
    assert_eq!(sides(&leaving), [("wan out".into(), 10)].into());
    assert!(leaving.iter().all(|it| (it.bytes.len(), it.len) == (50, 242)));
    assert!(few.len() == 3 && few.iter().all(|it| it.payload() == [7; 200]));
    assert_eq!(sides(&inside), [("lan in".into(), 10), ("lan out".into(), 10)].into());

    for (options, complaint) in [("--iface eth9", "its ports are lan, wan"), ("port and", "syntax error")] {
        let mut process = daemon.command(&format!("capture -w /run/never {options}"))?;
        assert!(
            !process.wait()?.success() && process.stderr().contains(complaint),
            "{}",
            process.transcript()
        );
    }
    assert!(!lab.firewall.succeeds("test -e /run/never")?);
    Ok(())
}

#[test]
fn a_slow_reader_loses_counted_copies_and_no_traffic() -> Result<()> {
    const ROUNDS: u64 = 4000;
    let lab = Lab::new(Layout { mtu: 9000, ..Layout::new(Wiring::Tuned, 1) })?;
    let mut daemon = start(&lab, MASQUERADE, NO_RULES)?;
    let pair = offloaded_pair(&lab, &daemon)?;
    let mut slow = Capturing::start(&lab, &daemon, "udp", drop)?;
    slow.process.signal(Signal::SIGSTOP)?;
    (0..ROUNDS).try_for_each(|_| pair.round_trip(&[0; 8900]).map(drop))?;
    slow.process.signal(Signal::SIGCONT)?;
    let (frames, lost) = slow.stop()?;
    assert!(lost > 0 && frames.len() as u64 + lost == 4 * ROUNDS, "{} and {lost}", frames.len());

    // With the whole process stopped, it is the programs' ring that fills.
    let starved = Capturing::start(&lab, &daemon, "udp", drop)?;
    daemon.process.signal(Signal::SIGSTOP)?;
    (0..ROUNDS).try_for_each(|_| pair.round_trip(&[0; 8900]).map(drop))?;
    daemon.process.signal(Signal::SIGCONT)?;
    let (frames, lost) = starved.stop()?;
    // The ring cannot filter, so it counts the hosts' own chatter too.
    let total = frames.len() as u64 + lost;
    assert!(lost > 0 && (4 * ROUNDS..4 * ROUNDS + 20).contains(&total), "{} and {lost}", frames.len());
    Ok(())
}

#[test]
fn it_pipes_into_tcpdump_and_serves_wireshark() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, MASQUERADE, NO_RULES)?;
    let _pings = lab.client.start(&format!("ping -i 0.05 -w 60 {}", SERVER.ipv4))?;
    let printed = lab.firewall.run(&format!("{BINARY} capture --count 8 -w - icmp | tcpdump -nr -"))?;
    assert_eq!(printed.lines().count(), 8);
    assert!(
        printed.contains("10.0.1.2 > 203.0.113.2") && printed.contains("203.0.113.1 > 203.0.113.2"),
        "{printed}"
    );

    let fields = "-e frame.interface_name -e frame.packet_flags_direction -e frame.comment -e ip.src";
    let printed = lab.firewall.run(&format!(
        "export HOME=/run/home XDG_CONFIG_HOME=/run/home TMPDIR=/run
         mkdir -p /run/home/wireshark/extcap; ln -s {BINARY} /run/home/wireshark/extcap/
         tshark -i xskfw -f 'icmp[icmptype] = icmp-echo' -c 4 -T fields {fields}"
    ))?;
    assert!(printed.contains("wan\t0x00000002\tpath=offload\t203.0.113.1"), "{printed}");
    Ok(())
}
