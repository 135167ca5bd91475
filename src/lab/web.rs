//! Just enough of a web server to be fetched from.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;

use anyhow::Result;
use nix::sys::socket::{Shutdown, shutdown};

use super::{Host, PATIENCE};

/// Answers `/bytes/N` with N bytes, and any other path with the address that the request came from.
pub struct WebServer(TcpListener);

impl WebServer {
    /// Listens on both families until dropped.
    pub fn start(host: &Host, port: u16) -> Result<Self> {
        let listener = host.enter(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)))?;
        let server = Self(listener.try_clone()?);
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                thread::spawn(move || answer(&stream));
            }
        });
        Ok(server)
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        // This wakes the accepting thread with an error.
        let _ = shutdown(self.0.as_raw_fd(), Shutdown::Both);
    }
}

fn answer(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let lines = BufReader::new(stream).lines();
    let head: Vec<_> =
        lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty)).collect::<Result<_, _>>()?;
    let size = head.first().and_then(|line| line.split(' ').nth(1)?.strip_prefix("/bytes/")?.parse().ok());
    let piece = match size {
        Some(_) => "0123456789abcdef".repeat(4096),
        None => stream.peer_addr()?.ip().to_canonical().to_string(),
    };
    let size: usize = size.unwrap_or(piece.len());
    stream.write_all(
        format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    (0..size)
        .step_by(piece.len())
        .try_for_each(|sent| stream.write_all(&piece.as_bytes()[..piece.len().min(size - sent)]))
}
