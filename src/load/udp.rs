//! UDP ping-pong. Each client has a port of its own and one datagram in flight.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hdrhistogram::Histogram;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;

use super::{INTERVAL, ensure_one_host, wait_readable, widen};

/// A server answers only the first, and with the second, so two servers cannot keep each other busy.
const PING: &[u8; 8] = b"xskfw >>";
const PONG: &[u8; 8] = b"xskfw <<";
/// The marker and a serial number.
pub const SMALLEST: usize = 16;
pub const LARGEST: usize = 65_507;
/// A datagram that is not answered in this time is lost.
const PATIENCE: Duration = Duration::from_millis(500);
const GLANCE_MILLISECONDS: u8 = 50;

pub struct Server(UdpSocket);

impl Server {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let socket = UdpSocket::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        widen(&socket)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Returns how many datagrams it answered.
    pub fn serve(&self, duration: Duration) -> Result<u64> {
        let (start, mut buffer, mut answered) = (Instant::now(), vec![0; LARGEST], 0);
        while let Some(left) = duration.checked_sub(start.elapsed()) {
            match self.0.recv_from(&mut buffer) {
                Ok((size, client)) if buffer[..size].starts_with(PING) => {
                    buffer[..PONG.len()].copy_from_slice(PONG);
                    // The client counts what cannot be sent as lost.
                    answered += u64::from(self.0.send_to(&buffer[..size], client).is_ok());
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => wait_readable(&self.0, left),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(answered)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub server: SocketAddr,
    /// Of the UDP payload, from [`SMALLEST`] to [`LARGEST`].
    pub size: usize,
    pub clients: usize,
    /// Start with one client and double them each second, until a loss or `clients`.
    pub ramp: bool,
    pub seconds: u32,
}

/// One second of a run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Second {
    pub clients: usize,
    /// Both directions count.
    pub pps: u64,
    pub answered: u64,
    pub lost: u64,
    /// Round trips in microseconds.
    pub p50_us: u64,
    pub p99_us: u64,
    pub p999_us: u64,
    pub max_us: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Totals {
    pub answered: u64,
    pub lost: u64,
    /// The rate of the best second without a loss.
    pub loss_free_pps: u64,
}

pub fn run(plan: &Plan, mut report: impl FnMut(&Second) -> Result<()>) -> Result<Totals> {
    ensure_one_host(plan.server.ip())?;
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let (mut game, mut totals) = (Game::new(plan)?, Totals::default());
    for _ in 0..plan.seconds {
        let wanted = if plan.ramp { (2 * game.clients.len()).clamp(1, plan.clients) } else { plan.clients };
        while game.clients.len() < wanted {
            game.add_client()
                .with_context(|| format!("cannot open socket {} of {wanted}", game.clients.len() + 1))?;
        }
        let second = game.play()?;
        report(&second)?;
        totals.answered += second.answered;
        totals.lost += second.lost;
        if totals.answered == 0 {
            bail!("{} does not answer; is `xskfw load udp-server` running there?", plan.server);
        }
        if second.lost == 0 {
            totals.loss_free_pps = totals.loss_free_pps.max(second.pps);
        }
        if plan.ramp && (second.lost > 0 || wanted == plan.clients) {
            break;
        }
    }
    Ok(totals)
}

struct Client {
    socket: UdpSocket,
    /// The serial number of the datagram in flight, and when it left.
    awaited: Option<(u64, Instant)>,
}

struct Game {
    server: SocketAddr,
    clients: Vec<Client>,
    readable: Epoll,
    ping: Vec<u8>,
    /// One byte longer than a sound answer.
    pong: Vec<u8>,
    serial: u64,
    in_flight: usize,
}

impl Game {
    fn new(plan: &Plan) -> Result<Self> {
        Ok(Self {
            server: plan.server,
            clients: Vec::new(),
            readable: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            ping: PING.iter().copied().chain((b'a'..=b'z').cycle()).take(plan.size).collect(),
            pong: vec![0; plan.size + 1],
            serial: 0,
            in_flight: 0,
        })
    }

    fn add_client(&mut self) -> Result<()> {
        let any: IpAddr =
            if self.server.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(self.server)?;
        socket.set_nonblocking(true)?;
        self.readable.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.clients.len() as u64))?;
        self.clients.push(Client { socket, awaited: None });
        Ok(())
    }

    fn send(&mut self, client: usize) {
        self.serial += 1;
        self.in_flight += 1;
        self.ping[PING.len()..SMALLEST].copy_from_slice(&self.serial.to_be_bytes());
        let client = &mut self.clients[client];
        client.awaited = Some((self.serial, Instant::now()));
        // One that cannot be sent is counted when its answer is missed.
        let _ = client.socket.send(&self.ping);
    }

    /// The round trip's time, if the awaited answer has come, whole and unchanged.
    fn receive(&mut self, client: usize) -> Option<Duration> {
        let client = &mut self.clients[client];
        let size = client.socket.recv(&mut self.pong).ok()?;
        let (serial, rest) = self.pong[..size].strip_prefix(PONG)?.split_first_chunk()?;
        let is_intact = *rest == self.ping[SMALLEST..];
        let (_, sent) =
            client.awaited.take_if(|(awaited, _)| is_intact && awaited.to_be_bytes() == *serial)?;
        Some(sent.elapsed())
    }

    /// Plays for a second, then waits for what is in flight, so that each loss falls in its own second.
    fn play(&mut self) -> Result<Second> {
        let (mut trips, mut lost) = (Histogram::<u64>::new_with_max(60_000_000, 2)?, 0);
        let (start, mut events) = (Instant::now(), [EpollEvent::empty(); 256]);
        let (mut last_answer, mut last_glance, mut free) = (start, start, Vec::new());
        (0..self.clients.len()).for_each(|client| self.send(client));
        while self.in_flight > 0 {
            let ready = self.readable.wait(&mut events, GLANCE_MILLISECONDS).unwrap_or(0);
            let now = Instant::now();
            for client in events[..ready].iter().map(|event| event.data() as usize) {
                if let Some(trip) = self.receive(client) {
                    trips.saturating_record(trip.as_micros() as u64);
                    last_answer = now;
                    free.push(client);
                }
            }
            if (now - last_glance).as_millis() >= GLANCE_MILLISECONDS.into() {
                last_glance = now;
                for (number, client) in self.clients.iter_mut().enumerate() {
                    if client.awaited.take_if(|(_, sent)| now - *sent > PATIENCE).is_some() {
                        lost += 1;
                        free.push(number);
                    }
                }
            }
            self.in_flight -= free.len();
            free.drain(..).filter(|_| now - start < INTERVAL).for_each(|client| self.send(client));
        }
        Ok(Second {
            clients: self.clients.len(),
            pps: (2.0 * trips.len() as f64 / (last_answer - start).max(INTERVAL).as_secs_f64()) as u64,
            answered: trips.len(),
            lost,
            p50_us: trips.value_at_quantile(0.5),
            p99_us: trips.value_at_quantile(0.99),
            p999_us: trips.value_at_quantile(0.999),
            max_us: trips.max(),
        })
    }
}
