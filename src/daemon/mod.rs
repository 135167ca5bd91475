//! Start-up, threads, the control socket and shutdown.

mod adjust;
pub mod capture;
mod clerk;
pub mod control;
mod crew;
mod dispatch;
pub mod doctor;
mod follow;
mod forwarding;
pub mod held;
mod helper;
mod home;
pub mod inquiry;
mod journal;
mod logger;
mod metrics;
pub mod mirror;
mod names;
mod notes;
pub mod overview;
mod ports;
mod preflight;
mod reload;
pub mod report;
mod roster;
mod running;
mod shutter;
mod start;
mod supervisor;
mod wire;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::config::{Config, Paths};
use crate::host::link;
use crate::offload::{Maps, Pins};
use crate::pipeline::Network;
pub use shutter::close_ports;

/// How long the main thread follows the host before it looks for a signal.
const TURN: Duration = Duration::from_millis(100);

/// What the threads of a running firewall share.
struct Firewall {
    in_force: ArcSwap<reload::InForce>,
    reloader: reload::Reloader,
    maps: Arc<Maps>,
    crew: crew::Crew,
    captures: Arc<capture::Hub>,
    log_losses: Arc<logger::Losses>,
    latest_alerts: Arc<logger::LatestAlerts>,
    pair: Option<mirror::Pair>,
    network: ArcSwap<Network>,
    view: ArcSwap<follow::View>,
}

/// Writes a line for the operator. Unlike `eprintln!`, it carries on when nobody reads any more.
fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "xskfw: {}", crate::model::printable_lines(&text.to_string()));
}

/// Filters the configured ports until SIGINT or SIGTERM. `reread` gives the configuration again, for a reload.
pub fn run(config: &Config, reread: reload::Reread) -> Result<()> {
    logger::hold_hangups()?;
    let reload_signal = SigSet::from(Signal::SIGUSR2);
    reload_signal.thread_block()?;
    let reloads = SignalFd::with_flags(&reload_signal, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let stop = Arc::new(AtomicBool::new(false));
    let stop_on_signal = stop.clone();
    ctrlc::set_handler(move || stop_on_signal.store(true, Ordering::Relaxed))?;

    let roster = roster::Roster::recall(config)?;
    let mut running = start::start(config, None, reread.clone(), &roster)?;
    let pins_last = running.follower.pins_last;
    let mut supervisor = supervisor::Supervisor::told_ready();
    let (outcome, in_force) = loop {
        let (turn, firewall) = (running.take_turn(TURN), running.firewall().clone());
        let in_force = firewall.in_force.load_full();
        if turn.is_err() || stop.load(Ordering::Relaxed) {
            drop(running);
            break (turn, in_force);
        }
        supervisor.reassure(firewall.maps.is_alive());
        if running.is_outgrown() {
            say("the ports have changed; binding them again");
            let fallback = running.fallback.take();
            drop((running, firewall));
            running = match start_again(&in_force, &reread, &roster) {
                Ok(running) => running::Running { fallback, ..running },
                Err(error) => break (Err(error), in_force),
            };
        } else if matches!(reloads.read_signal(), Ok(Some(_))) {
            std::thread::spawn(move || {
                firewall.reloader.reload(&firewall, None).inspect_err(|error| say(format_args!("{error:#}")))
            });
        }
    };
    say(format_args!(
        "stopped. {}",
        if pins_last { while_stopped(in_force.config.fail_open) } else { UNPINNED }
    ));
    outcome.and(in_force.rules.save_datasets())
}

/// A port that has just been made may need a moment to become what it should be.
fn start_again(
    in_force: &Arc<reload::InForce>,
    reread: &reload::Reread,
    roster: &roster::Roster,
) -> Result<running::Running> {
    const ATTEMPTS: usize = 50;
    let attempt = || start::start(&in_force.config, Some(in_force.clone()), reread.clone(), roster);
    (1..ATTEMPTS)
        .find_map(|_| attempt().inspect_err(|_| std::thread::sleep(TURN)).ok())
        .map_or_else(attempt, Ok)
}

const UNPINNED: &str = "Its BPF file system goes with it, so the host forwards unfiltered.";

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
    let forget = || shutter::forget(paths).context("cannot forget the ports that the service held");
    preflight::check_privilege()?;
    if !folder.exists() {
        return forget().map(|()| Vec::new());
    }
    let pins = Pins::claim(folder)?;
    ensure!(
        force || pins.settings().is_none_or(|settings| settings[0].has_policy.get() == 0),
        "xskfw ran with a [policy], and without it the host would forward everything; to allow that, add --force"
    );
    forget()?;
    control::remove_if_dead(&paths.run);
    link::delete(&pins.helper_names()[0]).context("cannot delete the helper veth pair")?;
    let adjustments = pins.settings().map(|settings| adjust::Adjustments::noted(&settings[0]));
    let freed = pins.remove().with_context(|| format!("cannot remove the pins in {}", folder.display()))?;
    freed.iter().try_for_each(|&port| capture::delete_mirror(port)).context("cannot delete a mirror")?;
    adjust::Adjustments::undo(adjustments.unwrap_or_default());
    Ok(link::all()?.into_iter().filter(|link| freed.contains(&link.ifindex)).map(|link| link.name).collect())
}
