//! Closes the service's ports when it fails to start after a boot, which the pinned programs did not survive.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::follow::Follower;
use super::roster::Roster;
use super::{Firewall, ports, say, supervisor};
use crate::config::{Config, Paths};
use crate::host::{Monitor, link};
use crate::model::file;
use crate::offload::{Pins, Programs};
use crate::pipeline::Rulebook;
use crate::route::Link;

const FILE: &str = "held.json";
/// The fewest that there can be room for. None is opened.
const FLOWS: u32 = 16;

/// What the service held when it last ran.
#[derive(Serialize, Deserialize)]
struct Held {
    ports: Vec<String>,
    wire: bool,
    has_policy: bool,
    pins: PathBuf,
}

/// To be called whenever a configuration comes into force.
pub(super) fn remember(firewall: &Firewall) {
    let Config { wire, policy, fail_open, paths, .. } = &firewall.in_force.load().config;
    let ports = firewall.view.load().ports.iter().map(|port| port.name.clone()).collect();
    let held = Held { ports, wire: *wire, has_policy: policy.is_some(), pins: paths.pins.clone() };
    let write = || {
        let (path, text) = (paths.state.join(FILE), serde_json::to_vec(&held)?);
        if fs::read(&path).is_ok_and(|earlier| earlier == text) {
            return Ok(());
        }
        fs::create_dir_all(&paths.state)?;
        file::replace(&path, &text)
    };
    if supervisor::is_present()
        && let Err(error) = if *fail_open { forget(paths) } else { write() }
    {
        say(format_args!("warning: cannot write {}: {error}", paths.state.join(FILE).display()));
    }
}

pub(super) fn forget(paths: &Paths) -> io::Result<()> {
    let path = paths.state.join(FILE);
    if path.exists() { fs::remove_file(path) } else { Ok(()) }
}

/// Each attempt to start calls it again, which keeps the host reachable at the addresses that it has by then.
pub fn close_ports(paths: &Paths) {
    let text = fs::read(paths.state.join(FILE)).ok().filter(|_| supervisor::is_present());
    if let Some(Err(error)) = text.map(|text| close(serde_json::from_slice(&text)?, paths)) {
        say(format_args!("warning: cannot close the ports that it last held: {error:#}"));
    }
}

fn close(held: Held, paths: &Paths) -> Result<()> {
    let pins = Pins::claim(&held.pins)?;
    // Editions count from one, so these were left by a process that ran.
    if pins.settings().is_some_and(|settings| settings[0].edition.get() != 0) {
        return Ok(());
    }
    let (routing, links) = (Monitor::open()?.state().routing.clone(), link::all()?);
    let usable = |link: Link| ports::check([link], &Config::default()).ok()?.pop();
    let mut ports: Vec<_> =
        links.into_iter().filter(|link| held.ports.contains(&link.name)).filter_map(usable).collect();
    let (programs, maps) = Programs::load(FLOWS, Some(&pins))?;
    // A port that is refused may be why the start failed, and must not keep the others open.
    let config = loop {
        let wire = held.wire && ports.len() == 2 && ports::check_wire(&ports, &routing).is_ok();
        let interfaces = ports.iter().map(|port| port.link.name.clone()).collect();
        let config = Config { wire, interfaces, paths: paths.clone(), ..Config::default() };
        ensure!(!ports.is_empty(), "none of them can be held");
        let hooks: Vec<_> = ports.iter().map(|port| (port.link.ifindex, port.xdp)).collect();
        maps.set_ports(&Vec::from_iter(hooks.iter().map(|&(ifindex, _)| ifindex)));
        let (roster, rulebook) = (Roster::recall(&config)?, Arc::new(Rulebook::compile(&config, 0)?));
        Follower::new(Monitor::open()?, (roster, ports.clone()), rulebook, true)?.survey(&config, &maps)?;
        maps.settings().has_policy.set(held.has_policy.into());
        match programs.attach(&hooks, &pins)? {
            Ok(()) => break config,
            Err(refusal) => ports.retain(|port| port.link.ifindex != refusal.ifindex),
        }
    };
    say(format_args!(
        "transit traffic on {} is blocked until xskfw starts, or you run `xskfw detach`.",
        config.interfaces.join(", ")
    ));
    Ok(())
}
