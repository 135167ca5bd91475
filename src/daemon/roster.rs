//! Remembers the members of the bonds and bridges that are named as interfaces.
//!
//! At boot, xskfw starts before the network service makes them. Their ports must be closed before that too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::ports::{self, Port};
use super::say;
use crate::config::Config;
use crate::host::link;
use crate::model::file;
use crate::route::Link;

const FILE: &str = "members.json";

/// The names of ports, by that of their bond or bridge.
type Members = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone)]
pub struct Roster(Arc<Mutex<Lists>>);

struct Lists {
    /// Those of an earlier process that have yet to join.
    awaited: Members,
    /// Those that have joined since this process started. None leaves, since all do at shutdown.
    joined: Members,
}

fn read(config: &Config) -> io::Result<Members> {
    match fs::read(config.paths.state.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Members::new()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}

fn write(config: &Config, members: &Members) -> io::Result<()> {
    fs::create_dir_all(&config.paths.state)?;
    file::replace(&config.paths.state.join(FILE), &serde_json::to_vec(members)?)
}

fn warn(action: &str, config: &Config, error: io::Error) {
    say(format_args!("warning: cannot {action} {}: {error}", config.paths.state.join(FILE).display()));
}

impl Roster {
    pub fn recall(config: &Config) -> Result<Self> {
        let links = link::all()?;
        let mut awaited = read(config).map_err(|error| warn("read", config, error)).unwrap_or_default();
        awaited.retain(|name, _| config.interfaces.contains(name) && ports::members(name, &links).is_err());
        for (name, ports) in &awaited {
            let ports = Vec::from_iter(ports.iter().map(String::as_str)).join(", ");
            say(format_args!("{name} is not set up yet; holding the ports that it last had: {ports}"));
        }
        Ok(Self(Arc::new(Mutex::new(Lists { awaited, joined: Members::new() }))))
    }

    /// The ports to hold now.
    pub fn find(&self, config: &Config) -> Result<Vec<Port>> {
        let (links, mut lists) = (link::all()?, self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let Lists { awaited, joined } = &mut *lists;
        let (earlier, mut groups) = (joined.clone(), Vec::new());
        for name in &config.interfaces {
            let is_expected = links.iter().any(|link| is_among(awaited, name, link));
            let former = || links.iter().filter(|link| is_among(joined, name, link)).cloned().collect();
            let members =
                ports::members(name, &links).or_else(|error| is_expected.then(former).ok_or(error))?;
            let is_group = link::find(name)?.is_some_and(|named| ports::is_group(&named));
            for port in &members {
                awaited.values_mut().for_each(|ports| _ = ports.remove(&port.name));
                if is_group {
                    joined.entry(name.clone()).or_default().insert(port.name.clone());
                }
            }
            groups.push((name, members));
        }
        if *joined != earlier {
            // What is still to come keeps its entry.
            let all = awaited.clone().into_iter().chain(joined.clone()).collect();
            write(config, &all).unwrap_or_else(|error| warn("write", config, error));
        }
        // In the same order before and after they have joined, so that nothing is bound again.
        let held = groups.into_iter().flat_map(|(name, mut members)| {
            members.extend(links.iter().filter(|link| is_among(awaited, name, link)).cloned());
            members.sort_by_key(|port| port.ifindex);
            members
        });
        ports::check(held, config)
    }
}

fn is_among(members: &Members, name: &str, link: &Link) -> bool {
    members.get(name).is_some_and(|ports| ports.contains(&link.name))
}
