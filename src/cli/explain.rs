//! `xskfw explain`.

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::config::Config;
use crate::daemon::control::Request;
use crate::daemon::inquiry::Described;
use crate::model::protocol;
use crate::pipeline::Decision;

#[derive(Debug, Args)]
pub struct Explain {
    proto: Proto,
    /// An address, with its port for TCP and UDP
    #[arg(value_parser = end)]
    from: SocketAddr,
    #[arg(value_parser = end)]
    to: SocketAddr,
    /// The interface that it arrives on [default: the one that leads to its source]
    #[arg(long = "in", value_name = "IFACE")]
    interface: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Proto {
    Tcp,
    Udp,
    /// A ping
    Icmp,
}

fn end(text: &str) -> Result<SocketAddr, std::net::AddrParseError> {
    text.parse::<IpAddr>().map(|address| (address, 0).into()).or_else(|_| text.parse())
}

pub fn run(config: &Config, explain: &Explain) -> Result<ExitCode> {
    let Explain { from, mut to, .. } = *explain;
    ensure!(from.is_ipv6() == to.is_ipv6(), "one address is IPv4 and the other IPv6; give two of one family");
    let (protocol, port) = match explain.proto {
        Proto::Tcp => (protocol::TCP, to.port()),
        Proto::Udp => (protocol::UDP, to.port()),
        // A query's type stands in the place of the server's port.
        Proto::Icmp if to.is_ipv6() => (protocol::ICMPV6, 128),
        Proto::Icmp => (protocol::ICMP, 8),
    };
    to.set_port(port);
    let request = Request::Explain(Described { protocol, from, to, interface: explain.interface.clone() });
    super::list(config, &request, explain.json, ["STAGE", ">LINE", "FINDING"], |table, each: &Decision| {
        table.row([&each.stage, &each.line.map_or(String::new(), |line| line.to_string()), &each.finding]);
    })
}
