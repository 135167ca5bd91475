//! Many real TCP connections that keep talking.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use super::{Host, PATIENCE, wait_until};

/// The least between two rounds over all connections. After a long round it is five times that round.
const PAUSE: Duration = Duration::from_millis(40);
const GREETING: &[u8] = b"how do you do?";

/// Each sends a few bytes, waits for their echo and sends again, until this is dropped. The server's sockets hold
/// the address and port that they first saw, so a changed translation is answered by a reset.
pub struct Crowd(Arc<Mutex<Talk>>);

struct Talk {
    conversations: Vec<Conversation>,
    failure: Option<String>,
}

struct Conversation {
    client: TcpStream,
    server: TcpStream,
    /// Bytes of the echo that are still to come.
    awaited: usize,
    begun: u64,
    next_words: Option<&'static [u8]>,
}

fn receive(mut stream: &TcpStream, room: &mut [u8]) -> io::Result<usize> {
    match stream.read(room) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        outcome => outcome,
    }
}

impl Conversation {
    fn step(&mut self) -> io::Result<()> {
        let mut room = [0; 256];
        let heard = receive(&self.server, &mut room)?;
        self.server.write_all(&room[..heard])?;
        self.awaited -= receive(&self.client, &mut room)?;
        if self.awaited == 0 {
            let words = self.next_words.take().unwrap_or(GREETING);
            self.client.write_all(words)?;
            (self.awaited, self.begun) = (words.len(), self.begun + 1);
        }
        Ok(())
    }
}

impl Talk {
    /// Gives each connection a turn, until one fails.
    fn go_round(&mut self) {
        let mut steps = self.conversations.iter_mut().map(Conversation::step).enumerate();
        self.failure = self.failure.take().or_else(|| {
            steps.find_map(|(number, step)| Some(format!("connection {number}: {}", step.err()?)))
        });
    }
}

fn lock(talk: &Mutex<Talk>) -> MutexGuard<'_, Talk> {
    talk.lock().unwrap_or_else(PoisonError::into_inner)
}

fn socket_on(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into()).map(|()| socket)
}

impl Crowd {
    /// Opens `count` connections, which take the `sources` in turn.
    pub fn gather(
        client: &Host,
        sources: &[IpAddr],
        server: &Host,
        at: SocketAddr,
        count: usize,
    ) -> Result<Self> {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let listener = server.enter(|| socket_on(at))?;
        listener.listen(1)?;
        listener.set_read_timeout(Some(PATIENCE))?;
        let open = |&source: &IpAddr| {
            let client = socket_on((source, 0).into())?;
            client.connect_timeout(&at.into(), PATIENCE)?;
            let (server, _) = listener.accept()?;
            [&client, &server].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
            let (client, server) = (client.into(), server.into());
            Ok(Conversation { client, server, awaited: 0, begun: 0, next_words: None })
        };
        let conversations = client
            .enter(|| sources.iter().cycle().take(count).map(open).collect::<io::Result<_>>())
            .with_context(|| format!("cannot open {count} connections to {at}"))?;
        let talk = Arc::new(Mutex::new(Talk { conversations, failure: None }));
        let shared = Arc::downgrade(&talk);
        thread::spawn(move || {
            while let Some(talk) = shared.upgrade() {
                let (mut talk, began) = (lock(&talk), Instant::now());
                talk.go_round();
                drop(talk);
                thread::sleep((5 * began.elapsed()).clamp(PAUSE, 10 * PAUSE));
            }
        });
        let crowd = Self(talk);
        crowd.carries_on().map(|()| crowd)
    }

    /// The clients as the server sees them.
    pub fn seen_as(&self) -> Result<Vec<SocketAddr>> {
        lock(&self.0).conversations.iter().map(|each| Ok(each.server.peer_addr()?)).collect()
    }

    /// Has each connection say these words next, once.
    pub fn say(&self, words: &'static [u8]) {
        lock(&self.0).conversations.iter_mut().for_each(|each| each.next_words = Some(words));
    }

    /// Waits until every connection has had the echo of something that it sent after this call.
    pub fn carries_on(&self) -> Result<()> {
        let earlier: Vec<_> = lock(&self.0).conversations.iter().map(|each| each.begun).collect();
        let mut silent = 0;
        wait_until(|| {
            // Without the pauses, the wait is the network's alone.
            let mut talk = lock(&self.0);
            talk.go_round();
            silent =
                talk.conversations.iter().zip(&earlier).filter(|(now, then)| now.begun < *then + 2).count();
            silent == 0 || talk.failure.is_some()
        });
        lock(&self.0).failure.clone().map_or(Ok(()), |failure| Err(anyhow::anyhow!(failure)))?;
        ensure!(silent == 0, "{silent} of {} connections stay silent", earlier.len());
        Ok(())
    }
}
