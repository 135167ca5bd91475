//! 944,000 connections from 16 hosts to one server port, held through a pool for ten minutes.

use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use xskfw::lab::{Daemon, Host, SERVER};
use xskfw::load::tcp;

use crate::CONNECTIONS;
use crate::contender::Contender;
use crate::firewall::{Firewall, Job};
use crate::report::{Figure, Samples};
use crate::sockets::while_serving;

/// Once all are open, lists them. Returns the milliseconds that that took, and those of several `status`.
fn question(host: &Host, daemon: &Daemon, plan: &tcp::Plan) -> Result<[Vec<f64>; 2]> {
    let all_open =
        || daemon.status().is_ok_and(|status| status["flows"]["active"].as_u64() >= Some(CONNECTIONS.into()));
    let start = Instant::now();
    while !all_open() {
        ensure!(start.elapsed() < plan.duration, "the connections did not all open");
        thread::sleep(Duration::from_secs(1));
    }
    let timed = |arguments: &str| {
        let start = Instant::now();
        let output = host.run(&format!("'{}' {arguments}", env!("CARGO_BIN_EXE_xskfw")))?;
        anyhow::Ok((output, 1e3 * start.elapsed().as_secs_f64()))
    };
    let statuses = (0..9).map(|_| Ok(timed("status")?.1)).collect::<Result<_>>()?;
    let (listed, listing) = timed("flows --json | grep -c TCP")?;
    ensure!(listed.trim() == CONNECTIONS.to_string(), "{} flows were listed", listed.trim());
    Ok([vec![listing], statuses])
}

pub fn measure() -> Result<Vec<(String, Samples)>> {
    let seconds = env::var("HOLD_SECONDS").map_or(Ok(600), |text| text.parse()).context("HOLD_SECONDS")?;
    let plan = tcp::Plan {
        server: (SERVER.ipv4, 5001).into(),
        addresses: IpAddr::from([10, 1, 0, 1])..=IpAddr::from([10, 1, 0, 16]),
        ports: 1024..=u16::MAX,
        connections: CONNECTIONS as usize,
        rounds: u32::MAX,
        window: 64,
        rate: 50_000,
        duration: Duration::from_secs(seconds),
    };
    let lab = Contender::Xskfw.lab()?;
    let Firewall::Xskfw(daemon, _) = Firewall::start(Contender::Xskfw, &lab.firewall, Job::Pool)? else {
        bail!("another contender started")
    };
    let mut server = lab.server.enter(|| tcp::Server::bind(plan.server))?;
    let (counts, answers) = while_serving(
        |spell| _ = server.serve(spell),
        || {
            thread::scope(|scope| {
                let answers = scope.spawn(|| question(&lab.firewall, &daemon, &plan));
                (lab.client.enter(|| tcp::run(&plan, |_, _| Ok(()))), answers.join())
            })
        },
    );
    let (counts, served) = (counts?, server.serve(Duration::ZERO));
    let is_sound = [counts.established, counts.closed] == [u64::from(CONNECTIONS); 2]
        && counts.crossed + served.stray == 0;
    ensure!(is_sound, "the clients counted {counts:?}, and the server {served:?}");
    let [listing, statuses] = answers.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;

    let alone = |unit, values| Samples::new(Figure::cost(unit), vec![(Contender::Xskfw, values)]);
    let title = format!(
        "{CONNECTIONS} connections for {seconds} s: {} exchanges, {} segments resent, none lost or crossed",
        counts.exchanges, counts.resent
    );
    Ok(vec![
        (title, alone("MiB resident", vec![daemon.resident_mebibytes()?])),
        ("`xskfw status` meanwhile".into(), alone("ms", statuses)),
        ("`xskfw flows --json` meanwhile".into(), alone("ms", listing)),
    ])
}
