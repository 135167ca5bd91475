//! The manual page and the shells' completions, made from the command line's own description.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::{Generator, Shell};
use clap_mangen::Man;

use super::arguments::Arguments;

const CLOSING_SECTIONS: &str = include_str!("../../packaging/manual.roff");

pub fn page() -> Result<ExitCode> {
    let (out, command) = (&mut io::stdout().lock(), Arguments::command().disable_help_subcommand(true));
    let page = Man::new(command.clone()).section("8");
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    command.get_subcommands().try_for_each(|subcommand| describe(out, "xskfw", subcommand))?;
    out.write_all(CLOSING_SECTIONS.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// clap would refer to a page of its own for each command.
fn describe(out: &mut impl Write, parent: &str, command: &Command) -> Result<()> {
    let name = format!("{parent} {}", command.get_name());
    let mut sections = Vec::new();
    let page = Man::new(command.clone().disable_help_flag(true));
    page.render_description_section(&mut sections)?;
    page.render_options_section(&mut sections)?;
    writeln!(out, ".SS \"{name}\"")?;
    let text = String::from_utf8(sections)?;
    text.lines().filter(|line| !line.starts_with(".SH")).try_for_each(|line| writeln!(out, "{line}"))?;
    command.get_subcommands().try_for_each(|subcommand| describe(out, &name, subcommand))
}

pub fn completions(shell: Shell) -> Result<ExitCode> {
    let mut command = Arguments::command().bin_name("xskfw");
    command.build();
    shell.try_generate(&command, &mut io::stdout())?;
    Ok(ExitCode::SUCCESS)
}
