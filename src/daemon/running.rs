//! The main thread's work while the firewall is up: following the host, and carrying out reloads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::crew::Threads;
use super::follow::Follower;
use super::helper::Helper;
use super::journal::Scribe;
use super::logger::Logger;
use super::mirror::Pair;
use super::reload::{self, InForce, Order, Orders};
use super::{Firewall, capture, control, home, metrics, say};
use crate::offload::Pins;
use crate::pipeline::{Options, Pipeline};

/// How often the workers are asked whether they have judged every flow again.
const REVIEW_POLL: Duration = Duration::from_millis(5);
/// How long a worker waits for the others to enter their mappings, since one may hang.
const RESTORING_PATIENCE: Duration = Duration::from_secs(1);

/// The fields are in the order in which they must go.
pub struct Running {
    pub(super) _control: control::Server,
    pub(super) orders: Orders,
    pub(super) threads: Threads,
    pub(super) follower: Follower,
    pub(super) firewall: Arc<Firewall>,
    pub(super) scribe: Option<Scribe>,
    /// What comes back, and when, unless the latest reload is confirmed.
    pub(super) fallback: Option<(Arc<InForce>, Instant)>,
    pub(super) home: home::Watch,
    pub(super) _metrics: Option<metrics::Endpoint>,
    pub(super) _collector: capture::Collector,
    pub(super) _logger: Logger,
    pub(super) _helper: Helper,
    pub(super) _pins: Pins,
}

impl Running {
    pub fn take_turn(&mut self, length: Duration) -> Result<()> {
        ensure!(self.threads.all_run(), "a worker has failed");
        self.follower.follow(&self.firewall, length);
        while let Ok((order, answer)) = self.orders.try_recv() {
            let outcome = self.carry_out(order);
            let left = self
                .fallback
                .as_ref()
                .map(|(_, deadline)| deadline.saturating_duration_since(Instant::now()));
            // Whoever asked may have gone.
            let _ = answer.send(outcome.map(|()| left));
        }
        if let Some((earlier, _)) = self.fallback.take_if(|(_, deadline)| Instant::now() >= *deadline) {
            say("the reload was not confirmed; going back to what was in force before it");
            earlier.rulebook.policy.iter().for_each(|policy| policy.forget_sources());
            self.apply(earlier).unwrap_or_else(|error| say(format_args!("warning: {error:#}")));
        }
        self.home.follow(&self.firewall);
        Ok(())
    }

    pub fn firewall(&self) -> &Arc<Firewall> {
        &self.firewall
    }

    /// Whether it must be started again, on the ports as they are now.
    pub fn is_outgrown(&self) -> bool {
        self.follower.ports_changed
    }

    fn carry_out(&mut self, order: Order) -> Result<()> {
        let (fresh, confirm_within) = match order {
            Order::Apply(fresh, confirm_within) => (fresh, confirm_within),
            Order::Confirm => {
                return self.fallback.take().map(drop).context("no reload is waiting to be confirmed");
            }
            Order::Renew { stale, fresh } => {
                return if Arc::ptr_eq(&stale, &self.firewall.in_force.load()) {
                    self.apply(fresh)
                } else {
                    Ok(())
                };
            }
        };
        // A plain reload confirms nothing, since it may be the rules' nightly update that asks for it.
        if let Some(time) = confirm_within {
            let confirmed = self
                .fallback
                .take()
                .map_or_else(|| self.firewall.in_force.load_full(), |(earlier, _)| earlier);
            self.fallback = Some((confirmed, Instant::now() + time));
        }
        self.firewall.maps.settings().edition.set(fresh.edition);
        self.apply(fresh)
    }

    fn apply(&mut self, fresh: Arc<InForce>) -> Result<()> {
        let (firewall, follower) = (&self.firewall, &mut self.follower);
        let (Firewall { maps, crew, .. }, earlier) = (&**firewall, firewall.in_force.load_full());
        firewall.captures.set_mirror(fresh.config.mirror)?;
        // The book knows each pool's addresses and blocks, so other pools need another.
        let has_new_pools = !earlier.rulebook.nat.plans().eq(fresh.rulebook.nat.plans());
        if has_new_pools {
            let mappings = Arc::default();
            self.scribe = None;
            self.scribe = Scribe::start_if_wanted(&fresh, &mappings, maps)?;
            follower.mappings = mappings;
        }
        follower.set_rulebook(fresh.rulebook.clone())?;
        maps.settings().generation.add(1);
        let (view, network) = follower.survey(&fresh.config, maps)?;
        let (options, rules) =
            (Options::new(&fresh.config, reload::mode(&fresh.config)), fresh.rules.clone());
        let is_changed = !Arc::ptr_eq(&rules, &earlier.rules);
        if is_changed {
            rules.inherit(&earlier.rules);
        }
        let (revocation, now) = (is_changed.then(|| Arc::new(fresh.upheld(Some(&earlier)))), maps.now());
        let restoring = Arc::new(AtomicUsize::new(crew.cpus.len()));
        follower.hand_out(&fresh.config, maps, &network, |network| {
            // What they let go of is freed here, where no packet waits for it.
            drop(crew.ask_all(move |pipeline: &mut Pipeline| {
                if has_new_pools {
                    pipeline.restore_mappings(&network, now);
                    // Otherwise a new flow could be given a port that another worker has yet to enter.
                    restoring.fetch_sub(1, Ordering::AcqRel);
                    let deadline = Instant::now() + RESTORING_PATIENCE;
                    while restoring.load(Ordering::Acquire) > 0 && Instant::now() < deadline {
                        std::thread::yield_now();
                    }
                }
                pipeline.set_network(network.clone());
                pipeline.set_rules(options, rules.clone(), revocation.clone())
            }));
        });
        if is_changed {
            fresh.rules.inherit_changes(&earlier.rules);
        }
        self.scribe.iter().for_each(Scribe::stop_waiting);
        firewall.network.store(network);
        firewall.view.store(Arc::new(view));
        let all_have_judged = loop {
            match crew.ask_all(|pipeline| pipeline.is_reviewing()) {
                answers if answers.contains(&true) => std::thread::sleep(REVIEW_POLL),
                answers => break answers.len() == crew.cpus.len(),
            }
        };
        // Zero has the next process judge every flow again, whichever rules it starts with.
        maps.settings().rules_fingerprint.set(if all_have_judged { fresh.rules.fingerprint() } else { 0 });
        maps.settings().fail_open.set(fresh.config.fail_open.into());
        say(format_args!("reloaded: {} rules ({} skipped)", fresh.rules.len(), fresh.rules.skipped()));
        firewall.in_force.store(fresh);
        super::shutter::remember(firewall);
        firewall.pair.iter().for_each(Pair::read_again);
        ensure!(
            all_have_judged,
            "it is loaded, but a worker hangs, whose flows keep their verdicts until it runs"
        );
        Ok(())
    }
}
