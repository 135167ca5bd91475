//! `xskfw policy`.

use std::process::ExitCode;

use anyhow::Result;

use super::table::Table;
use crate::config::Config;
use crate::daemon::control::Request;
use crate::policy::Line;

const TITLES: [&str; 9] =
    ["RULE", ">LINE", "ACTION", "FROM", ">EVALUATED", ">BYTES", ">MATCHED", ">BYTES", ">CONNECTIONS"];

pub fn run(config: &Config, json: bool) -> Result<ExitCode> {
    super::list(config, &Request::Policy, json, TITLES, |table: &mut Table<9>, line: &Line| {
        let Line { evaluated, matched, .. } = line;
        table.row([
            &line.rule,
            &line.line.map_or(String::new(), |number| number.to_string()),
            &line.action.map_or(String::new(), |action| action.to_string()),
            &line.interface.as_deref().unwrap_or_default(),
            &evaluated.packets,
            &evaluated.bytes,
            &matched.packets,
            &matched.bytes,
            &matched.flows,
        ]);
    })
}
