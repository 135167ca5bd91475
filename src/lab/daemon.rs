//! xskfw running on a lab's firewall, driven through its command line.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Host, Process};

const RULES: &str = "/run/lab.rules";
const LOGS: &str = "/run/log";

pub struct Daemon<'a> {
    host: &'a Host,
    binary: PathBuf,
    pub process: Process,
}

fn spawn(host: &Host, binary: &Path, arguments: &str) -> Result<Process> {
    let mut command = Command::new(binary);
    command.args(arguments.split_whitespace());
    host.spawn(command)
}

impl<'a> Daemon<'a> {
    /// Starts xskfw with these rules alone, without waiting to see whether it comes up.
    pub fn launch(host: &'a Host, binary: &Path, arguments: &str, rules: &str) -> Result<Self> {
        host.write(RULES, rules)?;
        host.run(&format!("mkdir -p {LOGS}"))?;
        let process = spawn(host, binary, &format!("-S {RULES} -l {LOGS} {arguments}"))?;
        Ok(Self { host, binary: binary.into(), process })
    }

    /// Returns once xskfw is forwarding.
    pub fn start(host: &'a Host, binary: &Path, arguments: &str, rules: &str) -> Result<Self> {
        let mut daemon = Self::launch(host, binary, arguments, rules)?;
        daemon.process.wait_for("ready")?;
        Ok(daemon)
    }

    /// Starts a subcommand beside the daemon.
    pub fn command(&self, arguments: &str) -> Result<Process> {
        spawn(self.host, &self.binary, arguments)
    }

    /// The status, healthy or not.
    pub fn status(&self) -> Result<Value> {
        self.report("status --json")
    }

    /// The same, with all that it holds.
    pub fn audit(&self) -> Result<Value> {
        self.report("status --json --audit")
    }

    fn report(&self, command: &str) -> Result<Value> {
        let mut process = self.command(command)?;
        process.wait()?;
        serde_json::from_str(&process.stdout()).with_context(|| process.transcript())
    }

    pub fn flows(&self) -> Result<Vec<Value>> {
        json_lines(&self.command("flows --json")?.finish()?)
    }

    /// The most so far, the flow maps included.
    pub fn resident_mebibytes(&self) -> Result<f64> {
        self.mebibytes("VmHWM:")
    }

    /// What is resident now, without the program and the flow maps.
    pub fn heap_mebibytes(&self) -> Result<f64> {
        self.mebibytes("RssAnon:")
    }

    fn mebibytes(&self, field: &'static str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let size = status.lines().find_map(|line| line.strip_circumfix(field, "kB"));
        Ok(size.context(field)?.trim().parse::<f64>()? / 1024.0)
    }

    /// For the next reload.
    pub fn write_rules(&self, rules: &str) -> Result<()> {
        self.host.write(RULES, rules)
    }

    pub fn fast_log(&self) -> Result<String> {
        self.host.read(&format!("{LOGS}/fast.log"))
    }

    pub fn eve(&self) -> Result<Vec<Value>> {
        json_lines(&self.host.read(&format!("{LOGS}/eve.json"))?)
    }
}

fn json_lines(text: &str) -> Result<Vec<Value>> {
    text.lines().map(|line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))).collect()
}
