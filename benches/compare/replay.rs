//! ET Open on recorded traffic, beside Suricata. Both are other people's data, kept beside the checkout.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::contender::Contender;
use crate::firewall::SURICATA_SETTINGS;
use crate::report::{Figure, Samples, rounds};
use crate::threads::chosen_cpu;

pub const SHARED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared");
pub const FULL_EVE: &str = "eve.types=['alert','drop','flow','http','dns','tls','ssh']";
const PCAP_HEADER: usize = 24;
const LEAST_AGREEMENT: f64 = 0.95;

pub fn has_data() -> bool {
    ["et-open", "traffic/mix"].iter().all(|name| Path::new(SHARED).join(name).exists())
}

pub fn et_open() -> Result<String> {
    let files = glob::glob(&format!("{}/et-open/*.rules", glob::Pattern::escape(SHARED)))?;
    files.map(|file| Ok(String::from_utf8_lossy(&fs::read(file?)?).into_owned() + "\n")).collect()
}

fn succeed(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub struct Run {
    /// Of CPU time, which on one CPU is the time taken, less any disturbance.
    pub seconds: f64,
    pub peak_megabytes: f64,
    /// As the engine reports it, without its loading.
    pub elapsed: f64,
    /// Each rule that fired, with the flow that it fired on.
    alerts: HashSet<String>,
}

impl Run {
    fn rules_fired(&self) -> HashSet<Option<&str>> {
        self.alerts.iter().map(|alert| alert.split(' ').next()).collect()
    }

    /// In words, and as a share.
    fn agreement(&self, other: &Self, mix: &str) -> (String, f64) {
        let (both, either) =
            (self.alerts.intersection(&other.alerts).count(), self.alerts.union(&other.alerts).count());
        let words = format!("the {mix} mix, where {both} of {either} alerts (rule and flow) are the same");
        (words, if either == 0 { 1.0 } else { both as f64 / either as f64 })
    }
}

/// On as many CPUs as it has workers.
pub fn run(contender: Contender, capture: &Path, rules: &Path) -> Result<Run> {
    run_on(if contender == Contender::TwoWorkers { 2 } else { 1 }, contender, capture, rules)
}

fn run_on(cpus: usize, contender: Contender, capture: &Path, rules: &Path) -> Result<Run> {
    let cpus =
        format!("{}-{}", (chosen_cpu()? + 1).checked_sub(cpus).context("too few CPUs")?, chosen_cpu()?);
    let logs = tempfile::tempdir()?;
    let usage = logs.path().join("usage");
    let mut command = Command::new("taskset");
    command.args(["-c", &cpus, "time", "--format=%M %U %S", "--output"]).arg(&usage);
    match contender.binary() {
        Some(binary) => command.arg(binary),
        None => command.args(["suricata", "-c", SURICATA_SETTINGS, "--runmode", "single", "-v"]),
    };
    command
        .args(["--simulate-ips", "-k", "none", "-r"])
        .arg(capture)
        .arg("-S")
        .arg(rules)
        .arg("-l")
        .arg(logs.path());
    match contender {
        Contender::FullEve => command.args(["--set", FULL_EVE]),
        Contender::KeepingAll => command.args(["--set", "bypass.only-by-rule=true"]),
        Contender::TwoWorkers => command.args(["--cpus", &cpus]),
        _ => &mut command,
    };
    let summary = succeed(&mut command).context(contender)?;
    let stated =
        |before| summary.split_once(before).and_then(|(_, rest)| rest.split([' ', 's']).next()?.parse().ok());
    let elapsed =
        stated("malformed) in ").or_else(|| stated("time elapsed ")).context("it states no time")?;
    let usage: Vec<f64> =
        fs::read_to_string(usage)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;

    let rule_and_flow = |line: &str| {
        let rule = line.split_once("[**] ")?.1.split(' ').next()?;
        let (from, to) = line.rsplit_once("} ")?.1.split_once(" -> ")?;
        Some(format!("{rule} {} {}", from.min(to), from.max(to)))
    };
    let alerts = String::from_utf8_lossy(&fs::read(logs.path().join("fast.log"))?)
        .lines()
        .filter_map(rule_and_flow)
        .collect();
    Ok(Run { seconds: usage[1..].iter().sum(), peak_megabytes: usage[0] / 1024.0, elapsed, alerts })
}

/// Making a mix takes a while, so it is kept with the build.
pub fn mix(name: &str, folder: &Path, options: &[&str]) -> Result<PathBuf> {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.pcap"));
    if !path.exists() {
        let (traffic, unfinished) = (Path::new(SHARED).join("traffic"), path.with_extension("part"));
        succeed(Command::new(traffic.join("mix")).arg(folder).arg(&unfinished).args(options))?;
        fs::rename(unfinished, &path)?;
    }
    Ok(path)
}

pub fn recorded(name: &str) -> Result<PathBuf> {
    mix(name, &Path::new(SHARED).join("traffic").join(name), &[])
}

/// Reads the capture, which also brings it into the page cache, and adds up its frames.
pub fn bits_in(capture: &Path) -> Result<f64> {
    let (mut capture, mut bytes) = (xskfw::replay::capture::Capture::open(capture)?, 0);
    while let Some(record) = capture.next_record()? {
        bytes += record.bytes.len();
    }
    Ok(8.0 * bytes as f64)
}

pub fn compare() -> Result<Vec<(String, Samples)>> {
    compare_on(&et_open()?, &both_mixes()?, &[Contender::KeepingAll, Contender::SuricataReplay])
}

fn both_mixes() -> Result<[(&'static str, PathBuf); 2]> {
    Ok([("enterprise", recorded("enterprise")?), ("apps", recorded("apps")?)])
}

/// A figure of a run, by its name.
type Reading = (&'static str, fn(&Run) -> f64);

/// xskfw beside another form of itself, each on so many CPUs.
fn beside(contenders: [(Contender, usize); 2], readings: &[Reading]) -> Result<Vec<(String, Samples)>> {
    let (rules, mut tables) = (tempfile::NamedTempFile::new()?, Vec::new());
    fs::write(&rules, et_open()?)?;
    for (name, capture) in both_mixes()? {
        bits_in(&capture)?;
        let round = |_| {
            let [one, other] =
                contenders.map(|(contender, cpus)| run_on(cpus, contender, &capture, rules.path()));
            let runs = [one?, other?];
            // Among workers, a threshold may let another of a host's flows alert.
            ensure!(runs[0].rules_fired() == runs[1].rules_fired(), "different rules fire on the {name} mix");
            Ok(runs)
        };
        let runs = (0..rounds(11)?).map(round).collect::<Result<Vec<_>>>()?;
        for (title, read) in readings {
            let values = |at: usize| (contenders[at].0, runs.iter().map(|round| read(&round[at])).collect());
            let samples = Samples::new(Figure::cost("seconds"), vec![values(0), values(1)]);
            tables.push((format!("{title} on {}", runs[0][0].agreement(&runs[0][1], name).0), samples));
        }
    }
    Ok(tables)
}

pub fn workers() -> Result<Vec<(String, Samples)>> {
    beside([(Contender::Xskfw, 1), (Contender::TwoWorkers, 2)], &[("time taken", |run| run.elapsed)])
}

/// As in a running firewall, the logs are written on another CPU than the worker's.
pub fn full_eve() -> Result<Vec<(String, Samples)>> {
    let readings: [Reading; 2] =
        [("time taken", |run| run.elapsed), ("CPU time of all threads, loading included", |run| run.seconds)];
    beside([(Contender::Xskfw, 2), (Contender::FullEve, 2)], &readings)
}

/// The last of the `others` is Suricata.
pub fn compare_on(
    text: &str,
    mixes: &[(&str, PathBuf)],
    others: &[Contender],
) -> Result<Vec<(String, Samples)>> {
    let (work, contenders) = (tempfile::tempdir()?, Contender::against(others));
    let (rules, empty) = (work.path().join("test.rules"), work.path().join("empty.pcap"));
    fs::write(&rules, text)?;
    let mut header = [0; PCAP_HEADER];
    std::io::Read::read_exact(&mut fs::File::open(&mixes[0].1)?, &mut header)?;
    // One frame of zeros, since Suricata refuses a capture with none.
    fs::write(&empty, [&header[..], &[0; 8], &60u32.to_le_bytes(), &60u32.to_le_bytes(), &[0; 60]].concat())?;

    let run_all = |capture: &Path| -> Result<Vec<Vec<Run>>> {
        let round = |_| contenders.iter().map(|&contender| run(contender, capture, &rules)).collect();
        (0..rounds(3)?).map(round).collect()
    };
    let samples = |figure, runs: &[Vec<Run>], value: &dyn Fn(usize, &Run) -> f64| {
        let of = |at: usize| runs.iter().map(|round| value(at, &round[at])).collect();
        Samples::new(
            figure,
            contenders.iter().enumerate().map(|(at, &contender)| (contender, of(at))).collect(),
        )
    };
    let peak = |runs: &[Vec<Run>]| samples(Figure::cost("MiB at most"), runs, &|_, run| run.peak_megabytes);

    let loads = run_all(&empty)?;
    let loading = samples(Figure::cost("CPU seconds"), &loads, &|_, run| run.seconds);
    // Loading takes Suricata several times as long as a replay, and varies by too much to be subtracted.
    let (overheads, mut agreed) =
        (samples(Figure::cost("seconds"), &loads, &|_, run| run.elapsed).medians(), 0);
    let mut tables = vec![("loading".into(), loading), ("loading".into(), peak(&loads))];
    for (name, capture) in mixes {
        let (bits, runs) = (bits_in(capture)?, run_all(capture)?);
        let (agreement, share) = runs[0][0].agreement(&runs[0][contenders.len() - 1], name);
        ensure!(share >= LEAST_AGREEMENT, "the engines disagree on {agreement}");
        agreed += runs[0][0].alerts.len();
        let rate =
            samples(Figure::rate("Gbit/s"), &runs, &|at, run| bits / (run.elapsed - overheads[at]) / 1e9);
        tables.extend([(agreement, rate), (format!("the {name} mix"), peak(&runs))]);
    }
    // One mix may be wholly harmless, but not all.
    ensure!(agreed > 0, "no rule fired");
    Ok(tables)
}
