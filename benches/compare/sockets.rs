//! Rows whose traffic comes from ordinary programs, free to use every core.

use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;
use xskfw::lab::{Lab, SERVER};
use xskfw::load::udp;

use crate::burst::apart;
use crate::contender::Contender;
use crate::firewall::{Firewall, Job};
use crate::report::{Figure, Samples};
use crate::threads::Threads;

/// Starts each contender, and calls `measure` on them in turn.
fn compare(
    figure: Figure,
    peers: &[Contender],
    (job, rounds): (Job, usize),
    measure: impl Fn(&Lab, &Firewall) -> Result<f64>,
) -> Result<Samples> {
    let contenders = Contender::against(peers);
    let labs = contenders.iter().map(|contender| contender.lab()).collect::<Result<Vec<_>>>()?;
    let mut firewalls = Vec::new();
    for (&contender, lab) in contenders.iter().zip(&labs) {
        firewalls.push(Firewall::start(contender, &lab.firewall, job).context(contender)?);
    }
    Samples::take(figure, &contenders, rounds, |at| measure(&labs[at], &firewalls[at]))
}

pub fn iperf3(peers: &[Contender], job: Job) -> Result<Samples> {
    compare(Figure::rate("Gbit/s"), peers, (job, 5), |lab, firewall| Ok(stream(lab, firewall, "")? / 1e9))
}

/// The bits a second of one TCP stream.
pub fn stream(lab: &Lab, firewall: &Firewall, options: &str) -> Result<f64> {
    let mut server = lab.server.start("iperf3 --server --one-off --port 5001 --forceflush")?;
    server.wait_for("listening")?;
    let client = format!("iperf3 --client {} --port 5001 --time 2 --json {options}", SERVER.ipv4);
    let report: Value = serde_json::from_str(&firewall.checking_path(|| lab.client.run(&client))?)?;
    let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
    rate.with_context(|| format!("iperf3 failed: {}", report["error"]))
}

/// Calls `serve` over and over on a thread of its own, for as long as `traffic` runs.
pub fn while_serving<T>(mut serve: impl FnMut(Duration) + Send, traffic: impl FnOnce() -> T) -> T {
    let (running, ended) = crossbeam_channel::bounded::<()>(0);
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.try_recv().is_err_and(|error| error.is_empty()) {
                serve(Duration::from_millis(100));
            }
        });
        let _running = running;
        traffic()
    })
}

/// With few cores, which threads happen to share one matters as much as what each costs. On one, only that does.
pub fn ping_pong(title: &str, peers: &[Contender], job: Job) -> Result<Vec<(String, Samples)>> {
    let ramp = |cpus, confined| anyhow::Ok((format!("{title}, on {cpus}"), ramp(peers, job, confined)?));
    Ok(vec![ramp("all CPUs", false)?, ramp("one CPU", true)?])
}

/// The best second without a loss, as clients double from 1 to 4,096.
fn ramp(peers: &[Contender], job: Job, confined: bool) -> Result<Samples> {
    let plan =
        udp::Plan { server: (SERVER.ipv4, 5001).into(), size: 512, clients: 4096, ramp: true, seconds: 13 };
    compare(Figure::rate("kpps, no loss"), peers, (job, 3), |lab, firewall| {
        let server = lab.server.enter(|| udp::Server::bind(plan.server))?;
        let ramp = || firewall.checking_path(|| lab.client.enter(|| udp::run(&plan, |_| Ok(()))));
        let play = || {
            if confined {
                firewall.threads()?.confine(&lab.firewall)?;
                Threads::this().confine(&lab.client)?;
            }
            while_serving(|spell| assert!(server.serve(spell).is_ok()), ramp)
        };
        Ok(apart(play)?.loss_free_pps as f64 / 1e3)
    })
}

/// Each round is one second, in the middle of a stream that takes all it can get.
pub fn round_trip(peers: &[Contender], job: Job) -> Result<Samples> {
    let plan =
        udp::Plan { server: (SERVER.ipv4, 5002).into(), size: 64, clients: 1, ramp: false, seconds: 1 };
    compare(Figure::cost("microseconds"), peers, (job, 5), |lab, firewall| {
        let server = lab.server.enter(|| udp::Server::bind(plan.server))?;
        let mut slowest = 0;
        let ping = || {
            thread::sleep(Duration::from_millis(500));
            lab.client.enter(|| {
                udp::run(&plan, |second| {
                    slowest = second.p99_us;
                    Ok(())
                })
            })
        };
        thread::scope(|scope| {
            let load = scope.spawn(|| stream(lab, firewall, ""));
            while_serving(|spell| assert!(server.serve(spell).is_ok()), ping)?;
            load.join().unwrap_or_else(|panic| resume_unwind(panic))
        })?;
        Ok(slowest as f64)
    })
}

pub fn idle(peers: &[Contender], job: Job) -> Result<Samples> {
    compare(Figure::cost("% of a core"), peers, (job, 3), |_, firewall| {
        let threads = firewall.threads()?;
        let (start, before) = (Instant::now(), threads.run_time()?);
        thread::sleep(Duration::from_secs(2));
        Ok(100.0 * (threads.run_time()? - before).div_duration_f64(start.elapsed()))
    })
}
