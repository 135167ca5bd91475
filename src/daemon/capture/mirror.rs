//! An interface for each port, on which its frames arrive once more, for programs that open packet sockets.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, bind, socket};
use nix::unistd::write;

use super::listener::{Listening, Shared};
use super::{Hub, Wish};
use crate::daemon::ports::HELPER_MTU;
use crate::daemon::say;
use crate::host::link;
use crate::offload::BpfLink;

/// Deletes its interfaces when it is dropped.
pub struct Mirror {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// A veth pair. Copies are sent into the end that nobody looks at.
struct Pair {
    port: u32,
    /// Bound to that end.
    socket: Option<OwnedFd>,
    _seal: Option<BpfLink>,
}

fn name_for(port: &str, ifindex: u32) -> String {
    Some(format!("mir-{port}")).filter(|name| name.len() < libc::IFNAMSIZ).unwrap_or(format!("mir-{ifindex}"))
}

fn feed_name(port: u32) -> String {
    format!("xskfwm{port:x}")
}

/// Deletes the mirror of the port with this index, if it has one.
pub fn delete(port: u32) -> io::Result<()> {
    link::delete(&feed_name(port)).map(drop)
}

impl Pair {
    fn create(hub: &Hub, name: &str, port: u32) -> Result<Self> {
        delete(port)?;
        let [feed, shown] = link::create_veth([&feed_name(port), name], 1, HELPER_MTU)?;
        let mut pair = Self { port, socket: None, _seal: None };
        pair._seal = Some(hub.tapping.seal(shown.ifindex)?);
        let addresses = getifaddrs()?.filter(|each| each.interface_name == feed.name);
        let address = addresses.filter_map(|each| each.address?.as_link_addr().copied()).next();
        let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        bind(socket.as_raw_fd(), &address.context("it has no address")?)?;
        pair.socket = Some(socket);
        Ok(pair)
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        delete(self.port).unwrap_or_else(|error| say(format_args!("cannot delete a mirror: {error}")));
    }
}

impl Mirror {
    pub(super) fn start(hub: &Hub) -> Result<Self> {
        let pair = |(port, ifindex): &(String, u32)| {
            let name = name_for(port, *ifindex);
            Pair::create(hub, &name, *ifindex).with_context(|| format!("cannot make {name}"))
        };
        let pairs = hub.ports.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let listening = hub.listen(&Wish::default())?;
        let shared = listening.shared.clone();
        let thread = thread::Builder::new().name("mirror".into()).spawn(move || feed(&listening, &pairs))?;
        Ok(Self { shared, thread: Some(thread) })
    }
}

fn feed(listening: &Listening, pairs: &[Pair]) {
    for (port, frame) in std::iter::from_fn(|| listening.next_lot()).flatten() {
        // Nothing here could say that such a frame never left.
        let was_on_wire = !(frame.outbound && frame.dropped.is_some());
        if was_on_wire
            && pairs[port].socket.as_ref().is_none_or(|socket| write(socket, &frame.bytes).is_err())
        {
            listening.shared.lose(port, 1);
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.shared.finish();
        // A panic has printed its own message.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
