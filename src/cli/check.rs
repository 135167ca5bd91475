//! `xskfw -T`: checks the configuration and the rules.

use std::io::{Write, stdout};
use std::process::ExitCode;

use crate::config::Config;
use crate::detect::{self, LoadOptions, Mode};
use crate::pipeline::Rulebook;

pub fn run(config: &Config) -> anyhow::Result<ExitCode> {
    let options = LoadOptions { mode: Mode { blocking: true, live: false }, extra_home_net: Vec::new() };
    let idle = Rulebook::compile(config, 0)?.idle_rules(config);
    idle.iter().for_each(|problem| eprintln!("{problem}"));
    let loaded = detect::load(config, &options)?;
    for problem in &loaded.problems {
        eprintln!("{problem}");
    }
    let (sound, skipped) = (loaded.rules.len(), loaded.rules.skipped());
    let errors = idle.len() + loaded.problems.len();
    if errors == 0 {
        writeln!(stdout(), "The configuration is sound. Rules loaded: {sound}.")?;
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!("Errors: {errors}. Rules loaded: {sound}. Rules skipped: {skipped}.");
    Ok(ExitCode::FAILURE)
}
