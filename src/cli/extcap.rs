//! What Wireshark asks of a program in its extcap folder.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::config;
use crate::daemon::capture::{Direction, Wish};

const INTERFACES: &str = concat!(
    "extcap {version=",
    env!("CARGO_PKG_VERSION"),
    "}\ninterface {value=xskfw}{display=xskfw firewall ports}"
);
const LINK_TYPES: &str = "dlt {number=1}{name=EN10MB}{display=Ethernet}";
const OPTIONS: &str = "\
arg {number=0}{call=--iface}{display=Ports}{type=string}{tooltip=Separated by commas; empty for all}
arg {number=1}{call=--direction}{display=Direction}{type=selector}
value {arg=1}{value=inout}{display=Both}{default=true}
value {arg=1}{value=in}{display=As frames arrive}
value {arg=1}{value=out}{display=As frames leave}
arg {number=2}{call=--config}{display=Configuration}{type=fileselect}{tooltip=Needed only if it moves paths.run}";

#[derive(Parser)]
struct Call {
    #[arg(long)]
    extcap_interfaces: bool,
    #[arg(long)]
    extcap_version: Option<Option<String>>,
    #[arg(long)]
    extcap_interface: Option<String>,
    #[arg(long)]
    extcap_dlts: bool,
    #[arg(long)]
    extcap_config: bool,
    #[arg(long, default_value = "")]
    extcap_capture_filter: String,
    #[arg(long)]
    capture: bool,
    #[arg(long)]
    fifo: Option<PathBuf>,
    #[arg(long, value_delimiter = ',')]
    iface: Vec<String>,
    #[arg(long, value_enum, default_value_t)]
    direction: Direction,
    #[arg(long)]
    config: Option<PathBuf>,
}

pub fn is_meant() -> bool {
    std::env::args_os().skip(1).any(|word| word.as_encoded_bytes().starts_with(b"--extcap-"))
}

pub fn run() -> Result<ExitCode> {
    // The word may follow `capture` too.
    let words = std::env::args_os().enumerate().filter(|(at, word)| *at != 1 || word != "capture");
    let call = Call::parse_from(words.map(|(_, word)| word));
    if call.capture {
        let wish = Wish {
            ports: call.iface.into_iter().filter(|name| !name.is_empty()).collect(),
            direction: call.direction,
            filter: call.extcap_capture_filter,
            ..Wish::default()
        };
        let fifo = call.fifo.context("--capture needs --fifo")?;
        // Wireshark takes anything on standard error for a failure.
        super::capture::record(&config::load_paths(call.config.as_deref(), &[])?, wish, &fifo, || ())?;
    } else if call.extcap_dlts {
        println!("{LINK_TYPES}");
    } else if call.extcap_config {
        println!("{OPTIONS}");
    } else if call.extcap_interfaces || call.extcap_interface.is_none() {
        println!("{INTERFACES}");
    }
    Ok(ExitCode::SUCCESS)
}
