//! `xskfw top`.

mod screen;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Receiver, bounded};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::overview::Overview;

/// Milliseconds. The first look is short, so that the screen comes at once.
const FIRST_LOOK: u16 = 200;
const LOOK: u16 = 1000;
const KEY_POLL: Duration = Duration::from_millis(50);

fn look(config: &Config, millis: u16) -> Result<Overview> {
    let mut overview = None;
    super::ask(config, &Request::Top(millis), |line| {
        Ok(serde_json::from_str(line).map(|read| overview = read)?)
    })?;
    overview.context("it gave no answer")
}

pub fn run(config: &Config, json: bool) -> Result<ExitCode> {
    if json {
        super::ask(config, &Request::Top(LOOK), |line| Ok(writeln!(io::stdout(), "{line}")?))?;
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(io::stdout().is_terminal(), "this needs a terminal; --json prints the same figures once");
    let (first, config) = (look(config, FIRST_LOOK)?, config.clone());
    let (sender, later) = bounded(0);
    thread::spawn(move || {
        let pause = |_: &_| thread::sleep(Duration::from_millis(LOOK.into()));
        while sender.send(look(&config, LOOK).inspect_err(pause)).is_ok() {}
    });
    // Waiting for a key never ends once the terminal has hung up.
    ctrlc::set_handler(|| {
        let _ = ratatui::try_restore();
        std::process::exit(0)
    })?;
    let outcome = ratatui::try_init().and_then(|mut terminal| watch(&mut terminal, first, &later));
    ratatui::restore();
    outcome.map(|()| ExitCode::SUCCESS).context("cannot use the terminal")
}

/// While xskfw does not answer, its last figures stay, under the reason.
fn watch(
    terminal: &mut DefaultTerminal,
    mut overview: Overview,
    later: &Receiver<Result<Overview>>,
) -> io::Result<()> {
    let (mut trouble, mut is_stale) = (None, true);
    loop {
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| screen::draw(frame, &overview, trouble.as_deref()))?;
        }
        if event::poll(KEY_POLL)? {
            match event::read()? {
                Event::Key(key) if matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) => break,
                Event::Key(key)
                    if (key.modifiers, key.code) == (KeyModifiers::CONTROL, KeyCode::Char('c')) =>
                {
                    break;
                }
                _ => is_stale = true,
            }
        }
        if let Ok(answer) = later.try_recv() {
            trouble = answer.map(|fresh| overview = fresh).err().map(|error| format!("{error:#}"));
            is_stale = true;
        }
    }
    Ok(())
}
