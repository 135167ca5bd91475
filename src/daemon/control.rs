//! The control socket. A client sends one line of JSON, and reads lines of JSON until an empty one.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ahash::HashMap;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::inquiry::{self, Described, Selection};
use super::overview::Overview;
use super::reload::Order;
use super::report::{FlowReport, Status, policy_lines};
use super::{Firewall, capture};
use crate::model::Path as FlowPath;

const SOCKET: &str = "control";
const MAX_REQUEST: u64 = 64 << 10;
/// How long either side waits for the other to speak.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many flows the workers are asked about at once, so that forwarding never waits long.
const LOT: usize = 512;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Status,
    /// The status, with what is costly to count.
    Audit,
    Flows,
    /// With the milliseconds to measure over.
    Top(u16),
    Policy,
    Nat,
    Mappings,
    /// With the seconds after which it is undone, unless it is confirmed.
    Reload(Option<u32>),
    Confirm,
    Failover(super::mirror::Notice),
    Drops(Selection),
    Explain(Described),
    Capture(capture::Wish),
    Kill {
        selection: Selection,
        reset: bool,
    },
}

/// Nothing listens on the control socket.
#[derive(Debug, thiserror::Error)]
#[error("it is not running (nothing listens in {})", .0.display())]
pub struct NotRunning(PathBuf);

/// Passes each line of the answer to `each`.
pub fn ask(folder: &Path, request: &Request, each: impl FnMut(&str) -> Result<()>) -> Result<()> {
    read_answer(&mut BufReader::new(open(folder, request)?), each)
}

/// Connects, and sends the request.
pub(super) fn open(folder: &Path, request: &Request) -> Result<UnixStream> {
    let path = folder.join(SOCKET);
    let mut stream = match UnixStream::connect(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            bail!(NotRunning(folder.into()))
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("{} is for root only; run this with sudo", path.display())
        }
        stream => stream.with_context(|| format!("cannot connect to {}", path.display()))?,
    };
    // A large rule set takes as long as it takes.
    stream.set_read_timeout((!matches!(request, Request::Reload(_))).then_some(PATIENCE))?;
    writeln!(stream, "{}", serde_json::to_string(request)?).context("it does not listen")?;
    Ok(stream)
}

pub(super) fn read_answer(stream: &mut impl BufRead, mut each: impl FnMut(&str) -> Result<()>) -> Result<()> {
    for line in stream.lines() {
        match line.context("it does not answer")?.as_str() {
            "" => return Ok(()),
            line => match line.strip_prefix('!') {
                Some(refusal) => bail!(serde_json::from_str::<String>(refusal)?),
                None => each(line)?,
            },
        }
    }
    bail!("it stopped in the middle of its answer")
}

/// Removes the socket of a process that was killed.
pub(super) fn remove_if_dead(folder: &Path) {
    let path = folder.join(SOCKET);
    if UnixStream::connect(&path).is_err() {
        // What stays behind is replaced by the next start.
        let _ = fs::remove_file(&path);
    }
}

/// Removes the socket when it is dropped.
pub(super) struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

/// Stops answering when it is dropped.
pub(super) struct Server(Listener);

impl Listener {
    pub fn bind(folder: &Path) -> Result<Self> {
        let path = folder.join(SOCKET);
        ensure!(
            UnixStream::connect(&path).is_err(),
            "another xskfw listens on {}; stop it, or give this one its own paths.run",
            path.display()
        );
        let bind = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            fs::remove_file(&path)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
            let socket = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| socket)
        };
        let socket = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { socket, path })
    }

    pub fn serve(self, firewall: Arc<Firewall>) -> io::Result<Server> {
        let socket = self.socket.try_clone()?;
        thread::Builder::new().name("control".into()).spawn(move || {
            for client in socket.incoming() {
                let firewall = firewall.clone();
                match client {
                    // A client that goes away, or cannot be served now, harms nothing.
                    Ok(client) => drop(thread::Builder::new().spawn(move || converse(&client, &firewall))),
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        })?;
        Ok(Server(self))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // What stays behind is replaced by the next start.
        let _ = fs::remove_file(&self.path);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This wakes the accepting thread with an error.
        let _ = shutdown(self.0.socket.as_raw_fd(), Shutdown::Both);
    }
}

fn converse(client: &UnixStream, firewall: &Firewall) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, client);
    client.set_read_timeout(Some(PATIENCE))?;
    let mut line = Vec::new();
    BufReader::new(client.take(MAX_REQUEST)).read_until(b'\n', &mut line)?;
    if ![0, geteuid().as_raw()].contains(&getsockopt(client, sockopt::PeerCredentials)?.uid()) {
        return refuse(&mut out, "the control socket is for root only");
    }
    let mappings = firewall.network.load().mappings.clone();
    match serde_json::from_slice(&line) {
        Ok(Request::Status) => send(&mut out, &Status::of(firewall))?,
        Ok(Request::Audit) => {
            let mut status = Status::of(firewall);
            status.held.index_entries = Some(firewall.maps.index.item_count());
            send(&mut out, &status)?;
        }
        Ok(Request::Flows) => list_flows(&mut out, firewall)?,
        Ok(Request::Top(millis)) => {
            send(&mut out, &Overview::of(firewall, Duration::from_millis(millis.into())))?
        }
        Ok(Request::Policy) => match policy_lines(firewall) {
            Some(lines) => lines.iter().try_for_each(|line| send(&mut out, line))?,
            None => return refuse(&mut out, "the configuration has no [policy], so everything is inspected"),
        },
        Ok(Request::Reload(seconds)) => {
            match firewall
                .reloader
                .reload(firewall, seconds.map(|seconds| Duration::from_secs(seconds.into())))
            {
                Ok(reloaded) => send(&mut out, &reloaded)?,
                Err(error) => return refuse(&mut out, format_args!("{error:#}")),
            }
        }
        Ok(Request::Confirm) => {
            if let Err(error) = firewall.reloader.order(Order::Confirm) {
                return refuse(&mut out, error);
            }
        }
        Ok(Request::Failover(notice)) => match &firewall.pair {
            Some(pair) => send(&mut out, &pair.heed(notice))?,
            None => return refuse(&mut out, "it is not one of a pair; set `failover = true` and restart it"),
        },
        Ok(Request::Drops(selection)) => {
            inquiry::drops(firewall, &selection).try_for_each(|each| send(&mut out, &each))?
        }
        Ok(Request::Kill { selection, reset }) => match inquiry::kill(firewall, &selection, reset) {
            Ok(flows) => flows.iter().try_for_each(|flow| send(&mut out, flow))?,
            Err(error) => return refuse(&mut out, error),
        },
        Ok(Request::Explain(packet)) => match inquiry::explain(firewall, packet) {
            Ok(decisions) => decisions.iter().try_for_each(|decision| send(&mut out, decision))?,
            Err(error) => return refuse(&mut out, error),
        },
        Ok(Request::Capture(wish)) => match firewall.captures.listen(&wish) {
            Ok(listening) => {
                let summary = capture::serve(client, listening, &wish)?;
                send(&mut out, &summary)?;
            }
            Err(error) => return refuse(&mut out, format_args!("{error:#}")),
        },
        Ok(Request::Nat) => mappings.usage().iter().try_for_each(|usage| send(&mut out, usage))?,
        Ok(Request::Mappings) => {
            let mut all = mappings.usage().into_iter().flat_map(|usage| mappings.list(usage.outside_ip));
            all.try_for_each(|mapping| send(&mut out, &mapping))?;
        }
        Err(_) => {
            return refuse(&mut out, "the running xskfw does not know this request; is it another version?");
        }
    }
    writeln!(out)?;
    out.flush()
}

fn refuse(out: &mut impl Write, reason: impl ToString) -> io::Result<()> {
    write!(out, "!")?;
    send(out, &reason.to_string())
}

fn send(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}

fn list_flows(out: &mut impl Write, firewall: &Firewall) -> io::Result<()> {
    let maps = &firewall.maps;
    let mut flows = maps.index.flows().peekable();
    while flows.peek().is_some() {
        let lot: Vec<_> = flows.by_ref().take(LOT).collect();
        let inspected = lot.iter().filter(|(_, record)| record.path() == FlowPath::Inspect);
        let slots: Arc<[_]> = inspected.map(|&(slot, _)| slot).collect();
        let mut reasons = HashMap::default();
        if !slots.is_empty() && maps.is_alive() {
            let answers = firewall.crew.ask_all(move |pipeline| {
                slots
                    .iter()
                    .filter_map(|&slot| Some((slot.index(), pipeline.why_inspected(slot)?)))
                    .collect::<Vec<_>>()
            });
            reasons.extend(answers.into_iter().flatten());
        }
        let (now, network) = (maps.now(), firewall.network.load_full());
        for (slot, record) in lot {
            send(
                out,
                &FlowReport::of(record, reasons.remove(&slot.index()), network.rulebook.policy.as_ref(), now),
            )?;
        }
    }
    Ok(())
}
