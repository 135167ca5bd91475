//! Subcommands and what they print.

mod arguments;
mod capture;
mod check;
mod demo;
mod doctor;
mod explain;
mod extcap;
mod failover;
mod flows;
mod inquiry;
mod load;
mod manual;
mod nat;
mod policy;
mod replay;
mod status;
mod table;
mod top;

use std::io::{BufWriter, Write};
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use clap::Parser;

use crate::config::Config;
use crate::daemon::{self, control};
use crate::host::link;
use crate::model::{printable, printable_lines};
use arguments::{Arguments, Command};

pub fn main() -> ExitCode {
    let outcome = if extcap::is_meant() { extcap::run() } else { dispatch(&Arguments::parse()) };
    outcome.unwrap_or_else(|error| {
        // Whoever read the output has had enough. An error about any other pipe comes with that pipe's name.
        let bare = error.chain().next().and_then(|error| error.downcast_ref::<std::io::Error>());
        if bare.is_some_and(|error| error.raw_os_error() == Some(libc::EPIPE)) {
            return ExitCode::SUCCESS;
        }
        eprintln!("xskfw: {}", printable_lines(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

fn dispatch(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    ensure!(
        arguments.command.is_none() || (!arguments.test && arguments.replay.is_none()),
        "-T and -r take no command; leave out one or the other"
    );
    if arguments.command.is_none() && arguments.replay.is_none() && !arguments.test {
        return filter(arguments)
            .map(|()| ExitCode::SUCCESS)
            .inspect_err(|_| daemon::close_ports(&arguments.paths().unwrap_or_default().paths));
    }
    let config = arguments.config()?;
    match (&arguments.command, &arguments.replay) {
        (Some(Command::Status { listing, audit }), _) => status::run(&config, listing.json, *audit),
        (Some(Command::Flows(listing)), _) => flows::run(&config, listing.json),
        (Some(Command::Doctor(listing)), _) => doctor::run(&config, listing.json),
        (Some(Command::Reload { confirm: true, .. }), _) => {
            ask(&config, &control::Request::Confirm, |_| Ok(())).map(|()| ExitCode::SUCCESS)
        }
        (Some(Command::Reload { confirm_within, .. }), _) => reload(&config, *confirm_within),
        (Some(Command::Top(listing)), _) => top::run(&config, listing.json),
        (Some(Command::Capture(capture)), _) => capture.run(&config, &arguments.iface),
        (Some(Command::Drops(filter)), _) => inquiry::drops(&config, filter),
        (Some(Command::Kill { filter, reset }), _) => inquiry::kill(&config, filter, *reset),
        (Some(Command::Explain(packet)), _) => explain::run(&config, packet),
        (Some(Command::Policy(listing)), _) => policy::run(&config, listing.json),
        (Some(Command::Nat(question)), _) => nat::run(&config, question),
        (Some(Command::Failover(hook)), _) => hook.run(&config),
        (Some(Command::Detach { force }), _) => detach(&config, *force),
        (Some(Command::Manual), _) => manual::page(),
        (Some(Command::Completions { shell }), _) => manual::completions(*shell),
        (Some(Command::Demo), _) => demo::run(),
        (Some(Command::Load(load)), _) => load.run(),
        (None, Some(file)) => replay::run(&config, file, arguments.simulate_ips),
        (None, None) => check::run(&config),
    }
}

fn filter(arguments: &Arguments) -> anyhow::Result<()> {
    let config = arguments.config()?;
    ensure!(
        !config.interfaces.is_empty(),
        "no port is named; give --iface, or `interfaces` in a configuration"
    );
    for name in arguments.masquerade.iter().filter(|name| !config.interfaces.contains(name)) {
        ensure!(
            link::find(name)?.is_some(),
            "there is no interface {name} to masquerade on; if it is made later, name it in the configuration's \
             `masquerade` instead"
        );
    }
    daemon::run(&config, std::sync::Arc::new(|| Arguments::parse().config()))
}

fn reload(config: &Config, confirm_within: Option<u32>) -> anyhow::Result<ExitCode> {
    ask(config, &control::Request::Reload(confirm_within), |answer| {
        let daemon::report::Reloaded { rules, confirm_within } = serde_json::from_str(answer)?;
        writeln!(std::io::stdout(), "In force now, with {rules} rule(s).")?;
        if let Some(seconds) = confirm_within {
            writeln!(std::io::stdout(), "To keep it, run `xskfw reload --confirm` within {seconds} s.")?;
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}

fn detach(config: &Config, force: bool) -> anyhow::Result<ExitCode> {
    match daemon::detach(&config.paths, force)?.join(", ") {
        ports if ports.is_empty() => writeln!(std::io::stdout(), "Nothing was attached.")?,
        ports => writeln!(
            std::io::stdout(),
            "Detached from {}. The host forwards unfiltered again.",
            printable(&ports)
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Asks the running firewall, and passes on each line of its answer.
fn ask(
    config: &Config,
    request: &control::Request,
    each: impl FnMut(&str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    control::ask(&config.paths.run, request, each).map_err(|error| {
        if error.is::<control::NotRunning>() && daemon::holds_ports(config) {
            return anyhow!("{error}, but it still holds its ports; start it again, or run `xskfw detach`");
        }
        error
    })
}

/// Prints an answer as it comes, or as a table. A long one is printed in parts, each with its own heading.
fn list<T: serde::de::DeserializeOwned, const N: usize>(
    config: &Config,
    request: &control::Request,
    json: bool,
    titles: [&'static str; N],
    add: impl Fn(&mut table::Table<N>, &T),
) -> anyhow::Result<ExitCode> {
    const PART: usize = 10_000;
    let (mut out, mut table) =
        (BufWriter::with_capacity(1 << 16, std::io::stdout().lock()), table::Table::new(titles));
    ask(config, request, |line| {
        if json {
            return Ok(writeln!(out, "{line}")?);
        }
        if table.len() == PART {
            writeln!(out, "{}", std::mem::replace(&mut table, table::Table::new(titles)))?;
        }
        add(&mut table, &serde_json::from_str(line)?);
        Ok(())
    })?;
    if !json {
        write!(out, "{table}")?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
