//! `xskfw capture`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sys::signal::Signal;

use crate::config::Config;
use crate::daemon::capture::{Direction, Session, Summary, Wish};
use crate::model::printable;

#[derive(Debug, Args)]
pub struct Capture {
    /// Write to this file, or with - to standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    write: PathBuf,
    /// Only what arrives at the ports, or what leaves them
    #[arg(short = 'Q', long, value_enum, default_value_t)]
    direction: Direction,
    /// Keep only so many bytes of each frame [default: all]
    #[arg(short, long, value_name = "BYTES")]
    snaplen: Option<u32>,
    /// Stop after so many frames
    #[arg(long, value_name = "FRAMES")]
    count: Option<u64>,
    /// Only frames that match this, written as for tcpdump
    #[arg(value_name = "FILTER")]
    filter: Vec<String>,
}

impl Capture {
    pub fn run(&self, config: &Config, ports: &[String]) -> Result<ExitCode> {
        let wish = Wish {
            ports: ports.to_vec(),
            direction: self.direction,
            filter: self.filter.join(" "),
            snap_len: self.snaplen,
            count: self.count,
        };
        let on = if ports.is_empty() { "every port".into() } else { ports.join(", ") };
        let Summary { captured, lost, .. } =
            record(config, wish, &self.write, || eprintln!("xskfw: listening on {}", printable(&on)))?;
        eprintln!("xskfw: {captured} frame(s) captured, {lost} lost");
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes pcapng until the count is reached or a signal comes.
pub fn record(config: &Config, wish: Wish, path: &Path, begun: impl FnOnce()) -> Result<Summary> {
    let to_stdout = path == Path::new("-");
    ensure!(
        !(to_stdout && io::stdout().is_terminal()),
        "pcapng is not for a terminal; give -w FILE, or pipe it into `tcpdump -nr -`"
    );
    let session = Session::open(&config.paths.run, wish)?;
    let mut file = if to_stdout {
        File::from(io::stdout().as_fd().try_clone_to_owned()?)
    } else {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))?
    };
    // A hang-up is left as it was, for nohup.
    let (stop, signals) = (session.stopper()?, Signal::SIGINT | Signal::SIGTERM);
    signals.thread_block()?;
    std::thread::spawn(move || {
        // A second signal gives up on a reader that takes nothing more.
        let _ = signals.wait().map(|_| stop()).and_then(|()| signals.wait());
        std::process::exit(1)
    });
    begun();
    session.copy_to(&mut file)
}
