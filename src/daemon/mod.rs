//! Start-up, threads, the control socket and shutdown.

mod adjust;
mod clerk;
pub mod control;
mod crew;
pub mod doctor;
mod follow;
mod forwarding;
mod journal;
mod logger;
mod mirror;
mod ports;
mod preflight;
pub mod report;
mod start;
mod supervisor;
mod wire;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;

use crate::config::{Config, Paths};
use crate::detect::RuleSet;
use crate::host::link;
use crate::offload::{Maps, Pins};
use crate::pipeline::Network;

/// How long the main thread follows the host before it looks for a signal.
const TURN: Duration = Duration::from_millis(100);

/// What the threads of a running firewall share.
struct Firewall {
    config: Config,
    maps: Arc<Maps>,
    rules: Arc<RuleSet>,
    crew: crew::Crew,
    log_losses: Arc<logger::Losses>,
    network: ArcSwap<Network>,
    view: ArcSwap<follow::View>,
}

/// Writes a line for the operator. Unlike `eprintln!`, it carries on when nobody reads any more.
fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "xskfw: {}", crate::model::printable_lines(&text.to_string()));
}

/// Filters the configured ports until SIGINT or SIGTERM.
pub fn run(config: Config) -> Result<()> {
    logger::hold_hangups()?;
    let stop = Arc::new(AtomicBool::new(false));
    let stop_on_signal = stop.clone();
    ctrlc::set_handler(move || stop_on_signal.store(true, Ordering::Relaxed))?;

    let afterwards = while_stopped(config.fail_open);
    let mut running = start::start(config.clone(), None)?;
    let mut supervisor = supervisor::Supervisor::told_ready();
    let outcome = loop {
        let turn = running.take_turn(TURN);
        if turn.is_err() || stop.load(Ordering::Relaxed) {
            let rules = running.rules();
            drop(running);
            break turn.and(rules.save_datasets());
        }
        supervisor.reassure(running.workers_are_alive());
        if let Some(rules) = running.outgrown() {
            say("the ports have changed; binding them again");
            drop(running);
            running = match start_again(&config, &rules) {
                Ok(running) => running,
                Err(error) => break Err(error),
            };
        }
    };
    say(format_args!("stopped. {afterwards}"));
    outcome
}

/// A port that has just been made may need a moment to become what it should be.
fn start_again(config: &Config, rules: &Arc<RuleSet>) -> Result<start::Running> {
    const ATTEMPTS: usize = 50;
    let attempt = || start::start(config.clone(), Some(rules.clone()));
    (1..ATTEMPTS)
        .find_map(|_| attempt().inspect_err(|_| std::thread::sleep(TURN)).ok())
        .map_or_else(attempt, Ok)
}

fn while_stopped(fail_open: bool) -> &'static str {
    if fail_open {
        "Traffic is being forwarded uninspected, but for sources that need a new translation. Start xskfw again, \
         or run `xskfw detach` to give the ports back."
    } else {
        "Offloaded flows carry on and the host is reachable, but other transit traffic is blocked. Start xskfw \
         again, or run `xskfw detach` to forward unfiltered."
    }
}

/// Whether a stopped xskfw still holds ports.
pub fn holds_ports(config: &Config) -> bool {
    Pins::hold_ports(&config.paths.pins)
}

/// Undoes all that a stopped xskfw left, and returns the names of the ports that it held.
pub fn detach(paths: &Paths, force: bool) -> Result<Vec<String>> {
    let folder = &paths.pins;
    preflight::check_privilege()?;
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let pins = Pins::claim(folder)?;
    ensure!(
        force || !pins.settings().is_some_and(|settings| settings[0].has_policy.get() != 0),
        "xskfw ran with a [policy], and without it the host would forward everything; to allow that, add --force"
    );
    control::remove_if_dead(&paths.run);
    link::delete(&pins.helper_names()[0]).context("cannot delete the helper veth pair")?;
    let adjustments = pins.settings().map(|settings| adjust::Adjustments::noted(&settings[0]));
    let freed = pins.remove().with_context(|| format!("cannot remove the pins in {}", folder.display()))?;
    adjust::Adjustments::undo(adjustments.unwrap_or_default());
    Ok(link::all()?.into_iter().filter(|link| freed.contains(&link.ifindex)).map(|link| link.name).collect())
}
