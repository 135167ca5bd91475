//! How long each command takes, at a usual size and at ten times that.

use std::time::Instant;

use anyhow::Result;
use xskfw::lab::Daemon;

use crate::burst::{Rig, apart};
use crate::contender::Contender::Xskfw;
use crate::firewall::Job;
use crate::replay::et_open;
use crate::report::{Figure, Samples};
use crate::traffic::Traffic;

const BINARY: &str = env!("CARGO_BIN_EXE_xskfw");
const POLICY: &str = "[[policy.rule]]\nin = 'lan'\naction = 'accept'";
const QUESTIONS: &[&str] = &[
    "status",
    "flows",
    "flows --json",
    "nat",
    "policy",
    "drops",
    "kill --host 192.0.2.1",
    "doctor",
    "reload",
];

fn timed(title: String, mut command: impl FnMut() -> Result<()>) -> Result<(String, Samples)> {
    let once = |_| {
        let start = Instant::now();
        command().map(|()| 1e3 * start.elapsed().as_secs_f64())
    };
    Ok((title, Samples::take(Figure::cost("ms"), &[Xskfw], 3, once)?))
}

/// The daemon and each command share one CPU.
pub fn with_flows() -> Result<Vec<(String, Samples)>> {
    let with = |flows| {
        let traffic = Traffic { flows, tcp: true, ..Traffic::USUAL };
        let lab = Xskfw.lab()?;
        let rig = Rig::new(Xskfw, &lab, Job::Pool, traffic)?;
        lab.firewall.run(&format!("echo \"{POLICY}\" >>/run/pool.toml; '{BINARY}' reload"))?;
        rig.establish()?;
        // The first command pays for this process's allocator, which tidies up after the frames.
        lab.firewall.run("true")?;
        let time = |question| {
            let ask = || lab.firewall.run(&format!("'{BINARY}' {question} >/dev/null")).map(drop);
            timed(format!("`xskfw {question}` with {flows} translated connections"), ask)
        };
        QUESTIONS.iter().map(time).collect::<Result<Vec<_>>>()
    };
    Ok([apart(|| with(100_000))?, apart(|| with(1_000_000))?].into_iter().flatten().collect())
}

pub fn with_rules() -> Result<Vec<(String, Samples)>> {
    let (text, lab, mut tables) = (et_open()?, Xskfw.lab()?, Vec::new());
    for copies in [1, 10] {
        // Each copy has sids of its own.
        let rules: String = (1..=copies).map(|copy| text.replace("sid:", &format!("sid:{copy}"))).collect();
        let title = |what| format!("{what} with ET Open, {copies} times over");
        let start = || Daemon::start(&lab.firewall, BINARY.as_ref(), "--iface lan --iface wan", &rules);
        tables.push(timed(title("starting and stopping"), || start().map(drop))?);
        let daemon = start()?;
        for command in ["-T -S /run/lab.rules", "reload"] {
            tables.push(timed(title(command), || daemon.command(command)?.finish().map(drop))?);
        }
    }
    Ok(tables)
}
