//! What capture and the logs cost a running firewall.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libbpf_rs::{Link, MapCore, MapHandle, Object, ObjectBuilder};
use nix::sys::signal::Signal;
use xskfw::lab::{Daemon, Lab, SERVER, WebServer};

use crate::burst::{Rig, apart};
use crate::contender::Contender::{self, *};
use crate::firewall::{Firewall, Job};
use crate::report::{Figure, Samples};
use crate::sockets;
use crate::threads::Threads;
use crate::traffic::Traffic;

const TAPPED: &str = concat!(env!("OUT_DIR"), "/xskfw.bpf.o");
const UNTAPPED: &str = concat!(env!("OUT_DIR"), "/untapped.bpf.o");
const PINS: &str = "/sys/fs/bpf/xskfw";
const REQUESTS: u32 = 2000;
/// The machine's speed drifts by more than is to be measured, so the turns are many and short.
const TURNS: usize = 600;

/// Loads programs on the running firewall's flows.
fn load(object: &str) -> Result<Object> {
    let mut open = ObjectBuilder::default().open_file(object)?;
    for mut map in open.maps_mut() {
        let pin = format!("{PINS}/maps/{}", map.name().to_string_lossy());
        if let Ok(pinned) = MapHandle::from_pinned_path(&pin) {
            map.set_max_entries(pinned.max_entries())?;
            map.reuse_pinned_map(pin)?;
        }
    }
    Ok(open.load()?)
}

/// One firewall carries the same offloaded flows with each program in turn, so that nothing else differs. A worker
/// asks whether anybody listens only once a batch.
pub fn idle_capture() -> Result<Samples> {
    let job = Job::Masquerade;
    apart(|| {
        let lab = Xskfw.lab()?;
        let rig = Rig::new(Xskfw, &lab, job, Traffic::USUAL)?;
        rig.establish()?;
        rig.measure(job)?;
        let port = lab.firewall.read("/sys/class/net/lan/ifindex")?;
        lab.firewall.enter(|| {
            let (objects, mut link) =
                ([load(TAPPED)?, load(UNTAPPED)?], Link::open(format!("{PINS}/links/{}-xdp", port.trim()))?);
            Samples::take(Figure::cost("ns a packet"), &[Xskfw, Untapped], TURNS, |at| {
                link.update_prog(
                    &objects[at].progs().find(|it| it.name() == "port_xdp").context("no program")?,
                )?;
                rig.measure_briefly()
            })
        })
    })
}

/// Returns the rates, and the share of the copies that were lost.
pub fn capturing() -> Result<(Samples, f64)> {
    let lab = Xskfw.lab()?;
    let firewall = Firewall::start(Xskfw, &lab.firewall, Job::Masquerade)?;
    let Firewall::Xskfw(daemon, _) = &firewall else { unreachable!("xskfw was started") };
    let rates = Samples::take(Figure::rate("Mbit/s"), &[Xskfw, Capturing], 3, |at| {
        let mut capture = (at == 1).then(|| daemon.command("capture -w /dev/null")).transpose()?;
        capture.iter_mut().try_for_each(|capture| capture.wait_for("listening"))?;
        let rate = sockets::stream(&lab, &firewall, "--bitrate 1G")?;
        if let Some(mut capture) = capture {
            capture.signal(Signal::SIGINT)?;
            capture.finish()?;
        }
        Ok(rate / 1e6)
    })?;
    let copies = &daemon.status()?["copies"];
    let [made, lost] = ["made", "lost"].map(|count| copies[count].as_f64().unwrap_or_default());
    ensure!(made > 0.0, "nothing was captured");
    Ok((rates, lost / (made + lost)))
}

fn browse(lab: &Lab) -> Result<()> {
    let fetch = |number| {
        let mut stream = TcpStream::connect((SERVER.ipv4, 80))?;
        let headers = "Host: www.example.com\r\nUser-Agent: Mozilla/5.0 (X11; Linux x86_64)\r\nAccept: */*";
        stream.write_all(format!("GET /page/{number} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
        stream.read_to_end(&mut Vec::new()).map(drop)
    };
    lab.client.enter(|| (0..REQUESTS).try_for_each(fetch))
}

/// The worst case: each connection is a few packets, and has an `http` and a `flow` record.
pub fn full_eve() -> Result<Samples> {
    let contenders = [Xskfw, FullEve];
    let rules =
        format!("{}alert http any any -> any any (http.uri; content:\"/admin\"; sid:3;)", crate::TWO_RULES);
    let labs = contenders.iter().map(|contender| contender.lab()).collect::<Result<Vec<_>>>()?;
    let start = |(contender, lab): (&Contender, _)| {
        let (lab, binary): (&Lab, _) = (lab, contender.binary().context("no binary")?);
        let types = if *contender == FullEve { crate::replay::FULL_EVE } else { "eve.types=['alert']" };
        let options = format!("--iface lan --iface wan --set flows.timeouts.tcp-closed=1 --set {types}");
        Ok((WebServer::start(&lab.server, 80)?, Daemon::start(&lab.firewall, &binary, &options, &rules)?))
    };
    let running = contenders.iter().zip(&labs).map(start).collect::<Result<Vec<_>>>()?;
    let samples = Samples::take(Figure::cost("us a request"), &contenders, 5, |at| {
        let (daemon, lab) = (&running[at].1, &labs[at]);
        let threads = Threads::of_process(daemon.process.id())?;
        let before = threads.run_time()?;
        browse(lab)?;
        // Until the flows have ended, and their records are written.
        thread::sleep(Duration::from_secs(3));
        Ok((threads.run_time()? - before).as_secs_f64() * 1e6 / f64::from(REQUESTS))
    })?;
    for kind in ["http", "flow"] {
        let records = running[1].1.eve()?.iter().filter(|record| record["event_type"] == kind).count();
        ensure!(records >= REQUESTS as usize, "only {records} {kind} records were written");
    }
    Ok(samples)
}
