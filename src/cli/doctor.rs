//! `xskfw doctor`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::table::Table;
use crate::config::Config;
use crate::daemon::doctor::{Level, examine};

pub fn run(config: &Config, json: bool) -> Result<ExitCode> {
    let (findings, mut table) = (examine(config)?, Table::new(["SUBJECT", "LEVEL", "FINDING"]));
    for finding in &findings {
        match json {
            true => writeln!(io::stdout(), "{}", serde_json::to_string(finding)?)?,
            false => table.row([&finding.subject, &finding.level, &finding.finding]),
        }
    }
    if !json {
        write!(io::stdout(), "{table}")?;
    }
    let would_start = findings.iter().all(|finding| finding.level != Level::Problem);
    Ok(if would_start { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
