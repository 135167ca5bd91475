//! What the tests of the running firewall share.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xskfw::lab::{CLIENT, Daemon, Host, Lab, Layout, PATIENCE, Process, SERVER, Wiring, wait_until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_xskfw");
pub const BOTH_PORTS: &str = "--iface lan --iface wan";
/// Keeps every flow under inspection, and alerts on a packet that holds the word.
pub const WATCH: &str = r#"alert ip any any -> any any (msg:"watched"; content:"needle"; sid:1;)"#;
/// Lets every flow leave the workers at once.
pub const NO_RULES: &str = "# none";
/// How long something that must not arrive is waited for.
pub const SILENCE: Duration = Duration::from_millis(400);

/// Makes a test of `fn NAME(Layout)` for each kind of veth peer, on one queue and on four.
macro_rules! on_every_layout {
    ($name:ident) => {
        mod $name {
            use xskfw::lab::{Layout, Wiring};
            $crate::support::on_every_layout!($name, untouched_1_queue, Untouched, 1);
            $crate::support::on_every_layout!($name, untouched_4_queues, Untouched, 4);
            $crate::support::on_every_layout!($name, tuned_1_queue, Tuned, 1);
            $crate::support::on_every_layout!($name, tuned_4_queues, Tuned, 4);
        }
    };
    ($name:ident, $test:ident, $wiring:ident, $queues:literal) => {
        #[test]
        fn $test() -> anyhow::Result<()> {
            super::$name(Layout::new(Wiring::$wiring, $queues))
        }
    };
}
pub(crate) use on_every_layout;

pub fn plain_lab() -> Result<Lab> {
    Lab::new(Layout::new(Wiring::Untouched, 4))
}

/// Starts xskfw with a small flow table, which an emulated machine clears in good time.
pub fn start<'a>(lab: &'a Lab, arguments: &str, rules: &str) -> Result<Daemon<'a>> {
    // A flow to a neighbour that is not known yet would leave the workers only some packets later.
    let neighbours =
        [CLIENT, SERVER].map(|end| format!("ping -c 1 -W 1 {}; ping -c 1 -W 2 {}", end.ipv4, end.ipv6));
    lab.firewall
        .run(&format!("set +e; ip route | grep -q 10.0.1.0 || exit 0; {}; true", neighbours.join("; ")))?;
    let arguments = format!("--set flows.max=4096 --set paths.state=/run/state {arguments}");
    let daemon = Daemon::start(&lab.firewall, Path::new(BINARY), &arguments, rules)?;
    lab.wait_for_carrier()?;
    wait_for_status(&daemon, |status| status["healthy"] == true)?;
    Ok(daemon)
}

/// The same with a configuration file.
pub fn configured<'a>(lab: &'a Lab, settings: &str, arguments: &str, rules: &str) -> Result<Daemon<'a>> {
    lab.firewall.write("/run/lab.toml", settings)?;
    start(lab, &format!("-c /run/lab.toml {arguments}"), rules)
}

pub fn wait_for_status(daemon: &Daemon, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut last = Value::Null;
    let held = wait_until(|| {
        last = daemon.status().unwrap_or_default();
        holds(&last)
    });
    ensure!(held, "the status stays {last:#}\n{}", daemon.process.transcript());
    Ok(last)
}

/// The lines of a subcommand's listing.
pub fn listing(daemon: &Daemon, command: &str) -> Result<Vec<Value>> {
    let text = daemon.command(&format!("{command} --json"))?.finish()?;
    Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

/// What a policy rule has matched, from every interface.
pub fn matched(daemon: &Daemon, rule: &str, counter: &str) -> Result<u64> {
    let lines = listing(daemon, "policy")?;
    Ok(lines.iter().filter(|line| line["rule"] == rule).map(|line| number(&line["matched"][counter])).sum())
}

/// The option that loads one of the files in examples/.
pub fn example(name: &str) -> String {
    format!("-c {}/examples/{name}.toml", env!("CARGO_MANIFEST_DIR"))
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

/// The flows of one protocol to a server's port.
pub fn flows_to(daemon: &Daemon, proto: &str, server: IpAddr, port: u16) -> Result<Vec<Value>> {
    let wanted = |flow: &Value| {
        flow["proto"] == proto && flow["dest_ip"] == server.to_string() && flow["dest_port"] == port
    };
    Ok(daemon.flows()?.into_iter().filter(wanted).collect())
}

pub fn flow_to(daemon: &Daemon, proto: &str, server: IpAddr, port: u16) -> Result<Value> {
    let mut flows = flows_to(daemon, proto, server, port)?;
    ensure!(flows.len() == 1, "not one {proto} flow to {server} port {port}: {:#?}", daemon.flows()?);
    Ok(flows.remove(0))
}

/// One of a flow's counters, over both directions.
pub fn both_ways(flow: &Value, counter: &str) -> u64 {
    number(&flow["to_server"][counter]) + number(&flow["to_client"][counter])
}

/// The lines of fast.log with this sid, once there are at least `least`.
pub fn alerts(daemon: &Daemon, sid: u32, least: usize) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    let logged = wait_until(|| {
        let log = daemon.fast_log().unwrap_or_default();
        lines = log.lines().filter(|line| line.contains(&format!("[1:{sid}:"))).map(String::from).collect();
        lines.len() >= least
    });
    ensure!(logged, "fewer than {least} alerts of sid {sid}: {lines:#?}");
    Ok(lines)
}

pub fn pings(host: &Host, target: IpAddr) -> Result<bool> {
    host.succeeds(&format!("ping -c 1 -w 10 -i 0.2 {target}"))
}

/// Whether each of the first `count` pings is answered, however slow the machine is.
pub fn loses_none(host: &Host, options: &str, count: u32, target: IpAddr) -> Result<bool> {
    let report = host.run(&format!("ping -c {count} -w 10 -i 0.02 {options} {target} || true"))?;
    Ok((1..=count).all(|number| report.contains(&format!(" icmp_seq={number} ttl="))))
}

pub fn is_silent(host: &Host, target: IpAddr) -> Result<bool> {
    Ok(!host.succeeds(&format!("ping -c 2 -i 0.1 -W 0.4 {target}"))?)
}

pub fn fetch(host: &Host, server: IpAddr, path: &str) -> Result<String> {
    host.run(&format!(
        "curl --silent --show-error --max-time 50 http://{}{path}",
        SocketAddr::new(server, 80)
    ))
}

pub fn iperf3_server(host: &Host, port: u16) -> Result<Process> {
    let mut server = host.start(&format!("iperf3 --server --forceflush --port {port}"))?;
    server.wait_for("listening")?;
    Ok(server)
}

/// A TCP connection whose server sends everything back.
pub struct Echo {
    stream: TcpStream,
    /// The client as the server sees it.
    pub seen_as: SocketAddr,
}

impl Echo {
    pub fn connect(client: &Host, server: &Host, address: IpAddr, port: u16) -> Result<Self> {
        Self::connect_to(client, (address, port).into(), server, (address, port).into())
    }

    /// To a server that listens elsewhere than it is called.
    pub fn connect_to(client: &Host, called: SocketAddr, server: &Host, own: SocketAddr) -> Result<Self> {
        let listener = server.enter(|| TcpListener::bind(own))?;
        let stream = client.enter(|| TcpStream::connect_timeout(&called, PATIENCE))?;
        let (accepted, seen_as) = listener.accept()?;
        stream.set_nodelay(true)?;
        accepted.set_nodelay(true)?;
        thread::spawn(move || std::io::copy(&mut &accepted, &mut &accepted));
        Ok(Self { stream, seen_as })
    }

    fn exchange(&mut self, text: &str, patience: Duration) -> Result<()> {
        let mut answer = vec![0; text.len()];
        self.stream.set_read_timeout(Some(patience))?;
        self.stream.write_all(text.as_bytes())?;
        self.stream.read_exact(&mut answer).context("no echo")?;
        ensure!(answer == text.as_bytes(), "the echo differs");
        Ok(())
    }

    pub fn say(&mut self, text: &str) -> Result<()> {
        self.exchange(text, PATIENCE)
    }

    /// Waits for no echo.
    pub fn send(&mut self, text: &str) -> Result<()> {
        Ok(self.stream.write_all(text.as_bytes())?)
    }

    pub fn chat(&mut self, rounds: usize) -> Result<()> {
        (0..rounds).try_for_each(|round| self.say(&format!("round {round}")))
    }

    pub fn is_cut(&mut self) -> bool {
        self.exchange("anyone there?", SILENCE).is_err()
    }
}

/// Two UDP sockets that the test works in turn.
pub struct Datagrams {
    pub client: UdpSocket,
    pub server: UdpSocket,
}

impl Datagrams {
    pub fn connect(client: &Host, server: &Host, address: IpAddr, port: u16) -> Result<Self> {
        let server = server.enter(|| UdpSocket::bind((address, port)))?;
        let client = client.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)))?;
        client.connect((address, port))?;
        Ok(Self { client, server })
    }

    fn receive(socket: &UdpSocket, patience: Duration) -> Result<(Vec<u8>, SocketAddr)> {
        let mut room = vec![0; 1 << 16];
        socket.set_read_timeout(Some(patience))?;
        let (len, sender) = socket.recv_from(&mut room).context("no datagram")?;
        room.truncate(len);
        Ok((room, sender))
    }

    /// Sends `bytes` there and back, and returns the client as the server sees it.
    pub fn round_trip(&self, bytes: &[u8]) -> Result<SocketAddr> {
        self.client.send(bytes)?;
        let (arrived, sender) = Self::receive(&self.server, PATIENCE)?;
        self.server.send_to(&arrived, sender)?;
        ensure!(Self::receive(&self.client, PATIENCE)?.0 == bytes, "the datagram came back changed");
        Ok(sender)
    }

    /// Closes the server's socket, and sends until the ICMP error about that reaches the client's.
    pub fn await_refusal(self) -> Result<()> {
        let Self { client, server } = self;
        drop(server);
        client.set_read_timeout(Some(SILENCE))?;
        let ask = || client.send(b"closed?").and_then(|_| client.recv(&mut [0]));
        let is_refused = || ask().is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused);
        ensure!(wait_until(is_refused), "no ICMP error arrived");
        Ok(())
    }

    pub fn server_hears_nothing(&self) -> bool {
        Self::receive(&self.server, SILENCE).is_err()
    }
}
