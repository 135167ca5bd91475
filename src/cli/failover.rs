//! `xskfw failover`: what keepalived runs.

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::mirror::{Notice, Readiness};
use crate::daemon::report::Status;

#[derive(Debug, Args)]
pub struct Failover {
    /// conntrackd's configuration
    #[arg(long, value_name = "FILE", default_value = "/etc/conntrackd/conntrackd.conf")]
    conntrackd: PathBuf,
    #[command(subcommand)]
    hook: Hook,
}

#[derive(Debug, Subcommand)]
enum Hook {
    /// Exit 0 only if this node forwards and has the other's flows; ask for those if it has just started
    Ready,
    /// Act on an election, given as keepalived gives it to a `notify` script
    Notify {
        /// GROUP or INSTANCE
        kind: String,
        name: String,
        /// MASTER or BACKUP; any other changes nothing
        state: String,
        priority: Option<u8>,
    },
}

impl Failover {
    pub fn run(&self, config: &Config) -> Result<ExitCode> {
        match &self.hook {
            Hook::Ready => self.check(config)?,
            Hook::Notify { state, .. } if state == "MASTER" => {
                tell(config, Notice::Elected)?;
                // From now on it is this node that must answer a request for all entries, idle ones too.
                self.conntrackd(&["-f", "internal"])?;
                self.conntrackd(&["-R"])?;
            }
            Hook::Notify { state, .. } if state == "BACKUP" => self.conntrackd(&["-f", "internal"])?,
            Hook::Notify { .. } => {}
        }
        Ok(ExitCode::SUCCESS)
    }

    fn check(&self, config: &Config) -> Result<()> {
        super::ask(config, &Request::Status, |line| {
            let status: Status = serde_json::from_str(line)?;
            let standing = status
                .failover
                .as_ref()
                .context("it is not one of a pair; set `failover = true` and restart it")?;
            ensure!(status.forwards(), "not ready: not every queue is forwarding; see `xskfw status`");
            // A request is lost if the link between the nodes is not up yet.
            let is_unanswered = standing.state == Readiness::Resyncing && !standing.has_heard;
            if standing.state == Readiness::Unsynced || is_unanswered {
                self.conntrackd(&["-n"])?;
                tell(config, Notice::Resyncing)?;
            }
            ensure!(standing.state == Readiness::Ready, "not ready: waiting for the other node's flows");
            println!("{standing}");
            Ok(())
        })
    }

    fn conntrackd(&self, arguments: &[&str]) -> Result<()> {
        let output = Command::new("conntrackd").arg("-C").arg(&self.conntrackd).args(arguments).output();
        let output = output.context("cannot run conntrackd; is it installed, and on the PATH?")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`conntrackd {}` failed: {}", arguments.join(" "), complaint.trim());
        Ok(())
    }
}

fn tell(config: &Config, notice: Notice) -> Result<()> {
    super::ask(config, &Request::Failover(notice), |_| Ok(()))
}
