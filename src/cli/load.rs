//! `xskfw load`.

use std::fmt::Display;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, Subcommand, value_parser};
use serde::Serialize;

use super::table::scaled;
use crate::load::{tcp, udp};

const A_DAY: i64 = 86_400;

#[derive(Debug, Args)]
pub struct Load {
    #[command(subcommand)]
    role: Role,
    /// Stop after this long [default: 600 for a server, 20 for a ramp, otherwise 10]
    #[arg(long, value_name = "N", global = true, value_parser = value_parser!(u32).range(1..=A_DAY))]
    seconds: Option<u32>,
    /// Print one JSON object a line; the last has the totals
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Role {
    /// Play UDP ping-pong with a `udp-server`; exits 1 on a loss, unless it is a ramp
    Udp(Udp),
    /// Answer `load udp`
    UdpServer {
        /// The address and port to listen on
        listen: SocketAddr,
    },
    /// Hold TCP connections to a `tcp-server` or any echo server; exits 1 unless all stay sound
    Tcp(Tcp),
    /// Answer `load tcp`
    TcpServer {
        /// One of this host's addresses, and a port
        listen: SocketAddr,
    },
}

#[derive(Debug, Args)]
struct Udp {
    /// The server's address and port
    server: SocketAddr,
    /// Bytes of UDP payload
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = value_parser!(u16).range(udp::SMALLEST as i64..=udp::LARGEST as i64))]
    size: u16,
    /// Clients, each with one datagram in flight [default: 4096 at the top of a ramp, otherwise 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    clients: Option<u16>,
    /// Start with one client, and double them each second until the first loss
    #[arg(long)]
    ramp: bool,
}

#[derive(Debug, Args)]
struct Tcp {
    /// The server's address and port
    server: SocketAddr,
    /// Spare addresses that the firewall routes to this host, such as 10.1.0.1-10.1.0.16
    #[arg(long, value_name = "RANGE", value_parser = range::<IpAddr>)]
    from: RangeInclusive<IpAddr>,
    /// The source ports of each address
    #[arg(long, value_name = "RANGE", value_parser = range::<u16>, default_value = "1024-65535")]
    ports: RangeInclusive<u16>,
    /// Connections to hold at once
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000_000))]
    connections: u32,
    /// Close after this many 64-byte requests on each, even if there is time left
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,
    /// The most openings, requests and closings in a second
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    rate: u32,
    /// The most segments that wait for an answer
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    window: u16,
}

fn range<T: FromStr<Err: Display> + PartialOrd>(text: &str) -> Result<RangeInclusive<T>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let parse = |end: &str| end.parse::<T>().map_err(|error| format!("{error}; write FIRST-LAST"));
    Some(parse(first)?..=parse(last)?)
        .filter(|range| !range.is_empty())
        .ok_or("it ends before it starts".into())
}

impl Load {
    pub fn run(&self) -> Result<ExitCode> {
        let serving = Duration::from_secs(self.seconds.unwrap_or(600).into());
        let announce = |listen| eprintln!("Listening on {listen} for {serving:?}.");
        let is_sound = match &self.role {
            Role::Udp(options) => self.udp(options)?,
            Role::Tcp(options) => self.tcp(options)?,
            Role::UdpServer { listen } => {
                let server = udp::Server::bind(*listen)?;
                announce(listen);
                let answered = server.serve(serving)?;
                self.print(&serde_json::json!({ "answered": answered }), format!("Answered {answered}."))?;
                true
            }
            Role::TcpServer { listen } => {
                let mut server = tcp::Server::bind(*listen)?;
                announce(listen);
                let served @ tcp::Served { opened, requests, closed, stray } = server.serve(serving);
                self.print(
                    &served,
                    format!("Opened {opened}, requests {requests}, closed {closed}, stray {stray}."),
                )?;
                stray == 0
            }
        };
        Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn print(&self, figures: &impl Serialize, words: String) -> Result<()> {
        Ok(writeln!(io::stdout(), "{}", if self.json { serde_json::to_string(figures)? } else { words })?)
    }

    fn udp(&self, &Udp { server, size, clients, ramp }: &Udp) -> Result<bool> {
        let (usual_clients, usual_seconds) = if ramp { (4096, 20) } else { (1, 10) };
        let (clients, seconds) =
            (clients.unwrap_or(usual_clients).into(), self.seconds.unwrap_or(usual_seconds));
        let totals = udp::run(&udp::Plan { server, size: size.into(), clients, ramp, seconds }, |second| {
            let udp::Second { clients, lost, p50_us, p99_us, p999_us, max_us, .. } = second;
            let trips = format!("50% {p50_us}, 99% {p99_us}, 99.9% {p999_us}, longest {max_us}");
            let rate = scaled(second.pps);
            self.print(
                second,
                format!(
                    "{clients:>5} clients {rate:>8} packets/s {lost:>5} lost   round trip in µs: {trips}"
                ),
            )
        })?;
        let (udp::Totals { answered, lost, .. }, rate) = (totals, scaled(totals.loss_free_pps));
        self.print(
            &totals,
            format!("Answered {answered}, lost {lost}. Best second without loss: {rate} packets/s."),
        )?;
        Ok(ramp || lost == 0)
    }

    fn tcp(&self, options: &Tcp) -> Result<bool> {
        #[derive(Serialize)]
        struct Progress {
            seconds: f64,
            #[serde(flatten)]
            counts: tcp::Counts,
            /// Answered openings, requests and closings a second.
            rate: u64,
        }
        let show = |(then, before): (Duration, tcp::Counts), now: Duration, counts: tcp::Counts| {
            let steps = |counts: tcp::Counts| counts.established + counts.exchanges + counts.closed;
            let rate = ((steps(counts) - steps(before)) as f64 / (now - then).as_secs_f64()) as u64;
            let tcp::Counts { established, failed, lost, exchanges, crossed, resent, closed } = counts;
            let words = format!(
                "{now:>6.1?} {:>8}/s   established {established}, failed {failed}, exchanges {exchanges}, \
                 resent {resent}, lost {lost}, crossed {crossed}, closed {closed}",
                scaled(rate)
            );
            self.print(&Progress { seconds: now.as_secs_f64(), counts, rate }, words)
        };
        let plan = tcp::Plan {
            server: options.server,
            addresses: options.from.clone(),
            ports: options.ports.clone(),
            connections: options.connections as usize,
            rounds: options.rounds.unwrap_or(u32::MAX),
            window: options.window.into(),
            rate: options.rate,
            duration: Duration::from_secs(self.seconds.unwrap_or(10).into()),
        };
        let (start, mut last) = (Instant::now(), Default::default());
        let counts =
            tcp::run(&plan, |now, &counts| show(std::mem::replace(&mut last, (now, counts)), now, counts))?;
        show(Default::default(), start.elapsed(), counts)?;
        let untried = u64::from(options.connections) - counts.established - counts.failed;
        anyhow::ensure!(
            untried == 0,
            "the time ran out with {untried} connections unopened; raise --seconds or --rate"
        );
        Ok(counts.failed + counts.lost + counts.crossed == 0)
    }
}
