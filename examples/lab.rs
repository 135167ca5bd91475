//! Runs a shell, or any command, beside a fresh lab.
//!
//! `$CLIENT`, `$FIREWALL` and `$SERVER` are prefixes that run a command on that host:
//!
//! ```text
//! cargo build --example lab
//! sudo target/debug/examples/lab --queues 4 -- sh -c '$CLIENT curl -s 203.0.113.2'
//! ```

use std::process::{Command, ExitCode};

use clap::Parser;
use xskfw::lab::{Lab, Layout, WebServer, Wiring};

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1)]
    queues: u32,
    #[arg(long, default_value_t = 1500)]
    mtu: u32,
    /// Have the client and the server finish checksums and accept XDP redirects.
    #[arg(long)]
    tuned: bool,
    #[arg(default_value = "bash", trailing_var_arg = true)]
    command: Vec<String>,
}

fn main() -> anyhow::Result<ExitCode> {
    let Options { queues, mtu, tuned, command } = Options::parse();
    let lab =
        Lab::new(Layout { wiring: if tuned { Wiring::Tuned } else { Wiring::Untouched }, queues, mtu })?;
    let _web = WebServer::start(&lab.server, 80)?;
    let hosts = [("CLIENT", &lab.client), ("FIREWALL", &lab.firewall), ("SERVER", &lab.server)];
    let prefixes = hosts.map(|(name, host)| (name, host.nsenter()));
    let status = Command::new(&command[0]).args(&command[1..]).envs(prefixes).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
