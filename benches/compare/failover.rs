//! A pair with the real keepalived and conntrackd: how soon the standby has the flows, and traffic resumes.

use std::net::IpAddr;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xskfw::lab::{Crowd, Daemon, Node, PAIRED, PATIENCE, Process, SERVER, Site, Trickle};
use xskfw::load::tcp;

use crate::contender::Contender;
use crate::report::{Figure, Samples, rounds};
use crate::sockets::while_serving;

const FLOWS: u64 = 100_000;
const OPENINGS_PER_SECOND: u32 = 10_000;
const LAG_PROBES: u16 = 9;
/// Half of the busy connections leave inspection.
const RULES: &str = r#"
alert tcp any any -> any 5001 (msg:"Bypassed"; flags:S; bypass; noalert; sid:1;)
alert ip any any -> any any (msg:"Watched"; content:"/etc/shadow"; sid:2;)
"#;

/// The milliseconds until it holds.
fn time_until(what: &str, mut holds: impl FnMut() -> bool) -> Result<f64> {
    let start = Instant::now();
    while !holds() {
        ensure!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(1e3 * start.elapsed().as_secs_f64())
}

fn flows(daemon: &Daemon) -> u64 {
    daemon.status().ok().and_then(|status| status["flows"]["active"].as_u64()).unwrap_or(0)
}

fn boot(node: &Node) -> Result<(Daemon<'_>, [Process; 2])> {
    node.host.run("ip route add 10.1.0.0/16 via 10.0.1.2")?;
    node.boot(Path::new(env!("CARGO_BIN_EXE_xskfw")), PAIRED, "--set flows.max=262144", RULES)
}

fn is_master(node: &Node) -> bool {
    node.virtual_addresses().is_ok_and(|count| count > 0)
}

/// Opens the connections and leaves them open.
fn fill(site: &Site) -> Result<()> {
    let plan = tcp::Plan {
        server: (SERVER.ipv4, 5002).into(),
        addresses: IpAddr::from([10, 1, 0, 1])..=IpAddr::from([10, 1, 0, 24]),
        ports: 1024..=u16::MAX,
        connections: FLOWS as usize,
        rounds: u32::MAX,
        window: 64,
        rate: OPENINGS_PER_SECOND,
        duration: 5 * PATIENCE,
    };
    let (mut server, mut opened) = (site.server.enter(|| tcp::Server::bind(plan.server))?, 0);
    let break_off = |_, counts: &tcp::Counts| {
        opened = counts.established;
        ensure!(opened < FLOWS, "all are open");
        Ok(())
    };
    let outcome =
        while_serving(|spell| _ = server.serve(spell), || site.client.enter(|| tcp::run(&plan, break_off)));
    ensure!(opened == FLOWS, "only {opened} connections opened: {outcome:?}");
    Ok(())
}

/// In the order of the titles in [`measure`].
fn one_round() -> Result<[Vec<f64>; 5]> {
    let site = Site::new()?;
    site.client.run("ip route add default via 10.0.1.1")?;
    let (first, second) = (site.node(11)?, site.node(12)?);
    let (master, standby) = (boot(&first)?, boot(&second)?);
    time_until("an election", || is_master(&first) && !is_master(&second))?;
    let behind = thread::scope(|scope| {
        let filling = scope.spawn(|| fill(&site));
        while flows(&master.0) < FLOWS && !filling.is_finished() {
            thread::sleep(Duration::from_millis(20));
        }
        let behind = time_until("the standby's flows", || flows(&standby.0) >= FLOWS);
        filling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(behind)
    })?;
    let trickle = |port| Trickle::start(&site.client, &site.server, (SERVER.ipv4, port).into(), b"hello");
    let lag = |port| {
        // At any point of the master's walk.
        thread::sleep(Duration::from_millis(fastrand::u64(..200)));
        let (known, _trickle) = (flows(&standby.0), trickle(port)?);
        time_until("a new flow", || flows(&standby.0) > known)
    };
    let lags = (6000..6000 + LAG_PROBES).map(lag).collect::<Result<_>>()?;

    let gather =
        |port| Crowd::gather(&site.client, &Site::clients(), &site.server, (SERVER.ipv4, port).into(), 500);
    let (crowds, probe) = ([gather(5001)?, gather(7)?], trickle(7)?);
    let all = FLOWS + 1001;
    time_until("the busy flows", || flows(&standby.0) >= all + u64::from(LAG_PROBES))?;
    site.unplug(&first)?;
    thread::sleep(Duration::from_millis(50));
    let arrived = probe.arrived();
    time_until("an election", || is_master(&second))?;
    let elected = Instant::now();
    let first_packet = time_until("a datagram", || probe.arrived() > arrived)?;
    crowds.iter().try_for_each(Crowd::carries_on)?;
    let every_connection = 1e3 * elected.elapsed().as_secs_f64();

    drop(master);
    let first = site.node(11)?;
    let master = boot(&first)?;
    let resync = time_until("the resync", || flows(&master.0) >= all)?;
    time_until("the way back", || is_master(&first) && !is_master(&second))?;
    crowds.iter().try_for_each(Crowd::carries_on)?;
    Ok([vec![behind], lags, vec![first_packet], vec![every_connection], vec![resync]])
}

pub fn measure() -> Result<Vec<(String, Samples)>> {
    let titles = [
        format!("the standby's lag after {FLOWS} connections have opened, {OPENINGS_PER_SECOND} a second"),
        "its lag for one more".into(),
        "from the election after a power cut to the first packet through".into(),
        "and to a new exchange on each of 1,000 busy connections".into(),
        "from the start of keepalived on an empty node until it holds every flow".into(),
    ];
    let all = (0..rounds(3)?).map(|_| one_round()).collect::<Result<Vec<_>>>()?;
    let gather = |(number, title): (usize, String)| {
        let values = all.iter().flat_map(|round| round[number].clone()).collect();
        (title, Samples::new(Figure::cost("ms"), vec![(Contender::Xskfw, values)]))
    };
    Ok(titles.into_iter().enumerate().map(gather).collect())
}
