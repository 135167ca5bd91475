//! `xskfw demo`.

use std::env;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::table::{Table, scaled};
use crate::daemon::report::FlowReport;
use crate::lab::{CLIENT, Daemon, Lab, Layout, PATIENCE, SERVER, WAN, WebServer, Wiring, wait_until};
use crate::model::Path;

const INSPECTED_PORT: u16 = 80;
const TRUSTED_PORT: u16 = 5001;
const RULES: &str = r#"drop tcp any any -> any 80 (msg:"Request for the password file"; flow:established,to_server; content:"/etc/passwd"; sid:1;)
drop tcp any 80 -> any any (msg:"Password file in a reply"; flow:established,to_client; content:"root:x:0:0"; sid:2;)
pass tcp any any -> any 5001 (msg:"Trusted transfer"; flow:established,to_server; bypass; sid:3;)
"#;
const ARGUMENTS: &str = "--iface lan --iface wan --masquerade wan";
/// How long each transfer runs, and how long the blocked request waits.
const SPELL: Duration = Duration::from_secs(1);
/// More than a transfer can fetch in that time.
const TRANSFER_BYTES: u64 = 1 << 36;

/// Nothing needs tidying: the kernel removes the lab and all in it when this process ends, however it ends.
pub fn run() -> Result<ExitCode> {
    let out = &mut io::stdout();
    let lab = Lab::new(Layout::new(Wiring::Tuned, 1))?;
    let _servers =
        [WebServer::start(&lab.server, INSPECTED_PORT)?, WebServer::start(&lab.server, TRUSTED_PORT)?];
    writeln!(out, "Three namespaces of the demo's own, with no link to this machine's network:\n")?;
    writeln!(out, "    client {} ---- lan [firewall] wan ---- server {}\n", CLIENT.ipv4, SERVER.ipv4)?;
    writeln!(out, "The firewall runs `xskfw {ARGUMENTS}` with these rules:\n\n{}", indented(RULES))?;
    let daemon = Daemon::start(&lab.firewall, &env::current_exe()?, ARGUMENTS, RULES)?;

    writeln!(out, "1. A request is allowed\n\n{}", indented(&allowed(&lab)?))?;
    writeln!(out, "2. A request is blocked\n\n{}", indented(&blocked(&lab, &daemon)?))?;
    writeln!(out, "3. A transfer is offloaded\n\n{}", indented(&transfers(&lab, &daemon)?))?;
    writeln!(out, "Nothing is left behind. To filter a port of your own: xskfw --iface IFACE")?;
    Ok(ExitCode::SUCCESS)
}

fn indented(text: &str) -> String {
    text.lines().flat_map(|line| ["    ", line, "\n"]).collect()
}

fn request(lab: &Lab, port: u16, path: &str) -> Result<TcpStream> {
    let mut stream =
        lab.client.enter(|| TcpStream::connect_timeout(&(SERVER.ipv4, port).into(), PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: {}\r\n\r\n", SERVER.ipv4).as_bytes())?;
    Ok(stream)
}

fn allowed(lab: &Lab) -> Result<String> {
    let start = Instant::now();
    let reply =
        io::read_to_string(request(lab, INSPECTED_PORT, "/")?).context("the server did not answer")?;
    let (Some(status), Some(seen_as)) = (reply.lines().next(), reply.lines().last()) else {
        bail!("the server's answer was empty")
    };
    ensure!(seen_as == WAN.ipv4.to_string(), "the request was not masqueraded: it came from {seen_as}");
    Ok(format!("GET / gets {status} in {:.1?}. The server sees the client as {seen_as}.", start.elapsed()))
}

fn blocked(lab: &Lab, daemon: &Daemon) -> Result<String> {
    let mut stream = request(lab, INSPECTED_PORT, "/../../etc/passwd")?;
    stream.set_read_timeout(Some(SPELL))?;
    let is_unanswered = stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    ensure!(is_unanswered, "the request for /etc/passwd was not blocked");
    let is_logged = wait_until(|| daemon.fast_log().is_ok_and(|log| log.contains("[Drop]")));
    ensure!(is_logged, "the blocked request was not logged");
    Ok(format!("GET /../../etc/passwd never reaches the server. fast.log says:\n{}", daemon.fast_log()?))
}

fn transfers(lab: &Lab, daemon: &Daemon) -> Result<String> {
    let mut table = Table::new([">PORT", "PATH", ">BIT/S", ">PACKETS IN THE WORKER", ">PACKETS IN XDP"]);
    for (port, expected) in [(INSPECTED_PORT, Path::Inspect), (TRUSTED_PORT, Path::Offload)] {
        let mut stream = request(lab, port, &format!("/bytes/{TRANSFER_BYTES}"))?;
        let rate = scaled(download(&mut stream)?);
        let client_port = stream.local_addr()?.port();
        let flow = daemon
            .flows()?
            .into_iter()
            .find(|flow| flow["src_port"] == client_port && flow["dest_port"] == port);
        let FlowReport { path, to_server, to_client, .. } =
            serde_json::from_value(flow.context("the transfer is not among the flows")?)?;
        ensure!(path == expected, "the transfer from port {port} is on the path {path}, not {expected}");
        let in_worker = to_server.worker_packets + to_client.worker_packets;
        table.row([&port, &path, &rate, &in_worker, &(to_server.xdp_packets + to_client.xdp_packets)]);
    }
    Ok(format!(
        "Two downloads. Rules read all of the first; the third rule hands the second to XDP.\n{table}"
    ))
}

/// Bits a second.
fn download(stream: &mut TcpStream) -> Result<u64> {
    let (start, mut buffer, mut bytes) = (Instant::now(), vec![0; 1 << 18], 0);
    while start.elapsed() < SPELL {
        let count = stream.read(&mut buffer).context("the transfer stalled")?;
        ensure!(count > 0, "the transfer ended early");
        bytes += count;
    }
    Ok((8.0 * bytes as f64 / start.elapsed().as_secs_f64()) as u64)
}
