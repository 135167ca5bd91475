//! Subcommands and what they print.

mod arguments;
mod check;
mod replay;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use crate::model::printable;
use arguments::Arguments;

pub fn main() -> ExitCode {
    dispatch(&Arguments::parse()).unwrap_or_else(|error| {
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let message = format!("{error:#}");
        eprintln!("xskfw: {}", message.lines().map(printable).collect::<Vec<_>>().join("\n"));
        ExitCode::FAILURE
    })
}

fn dispatch(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let config = arguments.config()?;
    match &arguments.replay {
        Some(file) => replay::run(&config, file, arguments.simulate_ips),
        None => check::run(&config),
    }
}
