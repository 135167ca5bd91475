//! `xskfw -r`: runs the rules on a capture.

use std::io::{Write, stdout};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::bail;
use indicatif::{ProgressBar, ProgressStyle};

use crate::config::Config;
use crate::detect::{self, LoadOptions, Mode};
use crate::replay::capture::{Capture, Cause};
use crate::replay::replay;

/// A replay that takes longer shows its progress.
const LONG: Duration = Duration::from_millis(500);

/// It is drawn only on a terminal.
fn progress_bar(file: &Path) -> anyhow::Result<ProgressBar> {
    let (bar, template) = match file.metadata().ok().filter(|file| file.is_file()) {
        Some(file) => {
            (ProgressBar::new(file.len()), "Replaying {wide_bar} {bytes} of {total_bytes}, {eta} left")
        }
        None => (ProgressBar::no_length(), "Replaying: {bytes} so far"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}

pub fn run(config: &Config, file: &Path, simulate_ips: bool) -> anyhow::Result<ExitCode> {
    let capture = Capture::open(file)?;
    let mode = Mode { blocking: simulate_ips && !config.alert_only, live: false };
    let loaded = detect::load(config, &LoadOptions { mode, extra_home_net: Vec::new() })?;
    loaded.problems.iter().for_each(|problem| eprintln!("skipped: {problem}"));

    let started = Instant::now();
    let folder = config.paths.logs.as_deref().unwrap_or(Path::new("."));
    let (bar, mut shown) = (progress_bar(file)?, 0);
    let totals = replay(capture, folder, config, mode, loaded.rules.clone(), |read| {
        if std::mem::replace(&mut shown, read) != read && started.elapsed() > LONG {
            bar.set_position(read);
        }
    });
    bar.finish_and_clear();
    let totals = totals?;
    let told = writeln!(
        stdout(),
        "Replayed {} packets ({} bytes, {} malformed) in {:.3} s with {} rules \
         ({} skipped): {} alerts.",
        totals.packets,
        totals.bytes,
        totals.malformed,
        started.elapsed().as_secs_f64(),
        loaded.rules.len(),
        loaded.rules.skipped(),
        totals.alerts,
    );
    for (limit, times) in loaded.rules.counters().into_iter().filter(|&(_, times)| times > 0) {
        eprintln!("warning: the limit {limit} was reached {times} times");
    }
    loaded.rules.save_datasets()?;
    // Freeing a large rule set takes longer than a short replay, and the process is about to end.
    std::mem::forget(loaded);
    if totals.unseen > 0 {
        bail!(
            "{} packets were not inspected because the flow table was full; raise flows.max",
            totals.unseen
        );
    }
    match totals.ended_by {
        // A capture that was stopped or spoilt in the middle of a packet is still whole up to there.
        Some(error) if matches!(error.cause, Cause::Truncated(_) | Cause::Damaged(1.., _)) => {
            eprintln!("warning: {error}")
        }
        Some(error) => return Err(error.into()),
        None => {}
    }
    told?;
    Ok(ExitCode::SUCCESS)
}
