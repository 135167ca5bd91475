//! `xskfw -T`: checks the configuration and the rules.

use std::process::ExitCode;

use crate::config::Config;
use crate::detect::{self, LoadOptions, Mode};

pub fn run(config: &Config) -> anyhow::Result<ExitCode> {
    let options = LoadOptions { mode: Mode { blocking: true, live: false }, extra_home_net: Vec::new() };
    let loaded = detect::load(config, &options)?;
    for problem in &loaded.problems {
        eprintln!("{problem}");
    }
    let (sound, skipped) = (loaded.rules.len(), loaded.rules.skipped());
    if loaded.problems.is_empty() {
        println!("The configuration is sound. Rules loaded: {sound}.");
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!("Errors: {}. Rules loaded: {sound}. Rules skipped: {skipped}.", loaded.problems.len());
    Ok(ExitCode::FAILURE)
}
