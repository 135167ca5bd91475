//! The HTTP endpoint for Prometheus. Anybody may connect, so each client's time and size are bounded.

mod families;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, SockRef, Socket, Type};

use super::Firewall;

/// How many clients are served at once. The others wait.
const THREADS: usize = 4;
const MAX_REQUEST: usize = 16 << 10;
/// For the whole request.
const PATIENCE: Duration = Duration::from_secs(2);

/// Stops answering when it is dropped.
pub struct Endpoint(TcpListener);

impl Endpoint {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            // xskfw starts before the network has its addresses.
            socket.set_freebind_v4(true)?;
            socket.bind(&address.into())?;
            socket.listen(64).map(|()| Self(socket.into()))
        };
        bind().with_context(|| format!("cannot serve metrics on {address}"))
    }

    pub(super) fn serve(&self, firewall: &Arc<Firewall>) -> io::Result<()> {
        (0..THREADS).try_for_each(|_| {
            let (listener, firewall) = (self.0.try_clone()?, Arc::downgrade(firewall));
            thread::Builder::new()
                .name("metrics".into())
                .spawn(move || accept(&listener, &firewall))
                .map(drop)
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // This wakes the threads with an error.
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

fn accept(listener: &TcpListener, firewall: &Weak<Firewall>) {
    for client in listener.incoming() {
        match client {
            // A client that goes away harms nothing.
            Ok(client) => drop(answer(client, firewall)),
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

/// Whether it is a request for the metrics, or else the status to refuse it with.
fn read_request(client: &mut TcpStream) -> io::Result<Result<(), &'static str>> {
    let (mut bytes, mut len, deadline) = ([0; MAX_REQUEST], 0, Instant::now() + PATIENCE);
    loop {
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let read = client.read(&mut bytes[len..])?;
        len += read;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        return Ok(match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) if read > 0 => continue,
            Ok(httparse::Status::Partial) | Err(_) => Err("400 Bad Request"),
            _ if request.method != Some("GET") => Err("405 Method Not Allowed"),
            _ if request.path.and_then(|path| path.split('?').next()) == Some("/metrics") => Ok(()),
            _ => Err("404 Not Found"),
        });
    }
}

fn answer(mut client: TcpStream, firewall: &Weak<Firewall>) -> io::Result<()> {
    let firewall =
        read_request(&mut client)?.and_then(|()| firewall.upgrade().ok_or("503 Service Unavailable"));
    let (status, body) = match firewall {
        Ok(firewall) => ("200 OK", families::text(&firewall)),
        Err(status) => (status, "Metrics are at GET /metrics.\n".into()),
    };
    let head =
        format!("Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}", body.len());
    client.set_write_timeout(Some(PATIENCE))?;
    client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\nConnection: close\r\n\r\n{body}").as_bytes())
}
