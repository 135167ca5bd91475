//! Keeps a copy of the host's network state up to date.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::{HashMap, HashSet};
use bitflags::bitflags;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::duty::{self, Duty, Ipsec};
use super::fib::{self, Applied};
use super::netfilter::{HostNat, Netfilter};
use super::netlink::{Message, Socket};
use super::{address, bridge, link, neighbour, ports, rules};
use crate::nat::BusyPorts;
use crate::route::{MAIN_TABLE, Routing, Rule};

/// How often to ask about what sends no notification.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const PORTS_INTERVAL: Duration = Duration::from_secs(1);
/// A storm of notifications is reported in slices of this length.
const DRAIN_LIMIT: Duration = Duration::from_millis(100);
/// A link's IPv6 MTU changes unannounced, so links are probed too while that is cheap.
const PROBED_LINKS: usize = 32;

const GROUPS: [u32; 12] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
];

#[derive(Clone, Debug, Default)]
pub struct HostState {
    pub routing: Routing,
    pub duties: Vec<Duty>,
    pub source_nat: Vec<HostNat>,
    /// Whether the host has a NAT rule of any kind.
    pub translates: bool,
    /// Empty until [`Monitor::watch_ports`].
    pub busy_ports: BusyPorts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub any: bool,
    /// Forwarding decisions made so far may no longer hold.
    pub stale: bool,
}

impl Changes {
    fn note(&mut self, stale: bool) {
        self.any = true;
        self.stale |= stale;
    }

    /// Stores a value that decisions rest on, and returns whether it differs.
    fn store<T: PartialEq>(&mut self, place: &mut T, value: impl Into<T>) -> bool {
        let value = value.into();
        let differs = *place != value;
        if differs {
            *place = value;
            self.note(true);
        }
        differs
    }
}

bitflags! {
    /// The parts that must be read again.
    #[derive(Clone, Copy)]
    struct Outdated: u16 {
        const LINKS = 1;
        const ADDRESSES = 1 << 1;
        const NEIGHBOURS = 1 << 2;
        const NEXTHOPS = 1 << 3;
        const LOCAL_ROUTES = 1 << 4;
        const MAIN_ROUTES = 1 << 5;
        const POLICY = 1 << 6;
        const PROBES = 1 << 7;
        const OTHER_ROUTES = 1 << 8;
        const ROUTES =
            Self::NEXTHOPS.bits() | Self::LOCAL_ROUTES.bits() | Self::MAIN_ROUTES.bits() | Self::OTHER_ROUTES.bits();
    }
}

pub struct Monitor {
    events: Socket,
    requests: Socket,
    netfilter: Netfilter,
    ipsec: Ipsec,
    /// Policy routing and traffic control.
    announced_duties: Vec<Duty>,
    /// IPsec and IPVS.
    probed_duties: [Option<Duty>; 2],
    /// What netlink does not show.
    told_duties: Vec<Duty>,
    port_watch: Option<(Socket, Instant)>,
    state: HostState,
    changes: Changes,
    outdated: Outdated,
    outdated_at_probe: Outdated,
    next_probe: Instant,
}

impl Monitor {
    /// Reads the state of the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        let events = Socket::route()?;
        events.subscribe(&GROUPS)?;
        let mut monitor = Self {
            events,
            requests: Socket::route()?,
            netfilter: Netfilter::new(),
            ipsec: Ipsec::new(),
            announced_duties: Vec::new(),
            probed_duties: [None, None],
            told_duties: Vec::new(),
            port_watch: None,
            state: HostState::default(),
            changes: Changes::default(),
            outdated: Outdated::all(),
            outdated_at_probe: Outdated::empty(),
            next_probe: Instant::now() + PROBE_INTERVAL,
        };
        monitor.read_outdated()?;
        monitor.changes = Changes::default();
        Ok(monitor)
    }

    pub fn state(&self) -> &HostState {
        &self.state
    }

    /// Fills `busy_ports`, now and every second from here on.
    pub fn watch_ports(&mut self) -> io::Result<()> {
        self.port_watch = Some((Socket::open(libc::NETLINK_SOCK_DIAG)?, Instant::now()));
        self.read_ports()
    }

    /// Replaces the duties that the caller has found. The next [`Self::wait`] reports a change in them.
    pub fn tell_duties(&mut self, duties: Vec<Duty>) {
        if duties != self.told_duties {
            self.told_duties = duties;
            self.gather_duties();
        }
    }

    /// Returns at the first change, or after `timeout`. What an error left unread is read by the next call.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<Changes> {
        let deadline = Instant::now() + timeout;
        loop {
            let pause = deadline.min(self.next_probe).saturating_duration_since(Instant::now());
            match ppoll(&mut [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)], Some(pause.into()), None)
            {
                Ok(0) | Err(Errno::EINTR) => {}
                outcome => outcome.map_err(io::Error::from).and_then(|_| self.drain())?,
            }
            if Instant::now() >= self.next_probe {
                self.next_probe = Instant::now() + PROBE_INTERVAL;
                self.outdated |=
                    Outdated::PROBES | std::mem::replace(&mut self.outdated_at_probe, Outdated::empty());
                if self.state.routing.links.len() <= PROBED_LINKS {
                    self.outdated |= Outdated::LINKS;
                }
                self.read_ports()?;
            }
            // Reading the policy again also gathers duties that were read before the error.
            self.read_outdated().inspect_err(|_| self.outdated |= Outdated::POLICY)?;
            if self.changes.any || Instant::now() >= deadline {
                return Ok(std::mem::take(&mut self.changes));
            }
        }
    }

    fn drain(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + DRAIN_LIMIT;
        while Instant::now() < deadline {
            match self.events.pending() {
                Ok(None) => break,
                Ok(Some(messages)) => {
                    for message in messages {
                        let routing = &mut self.state.routing;
                        self.outdated |= notice(routing, &mut self.changes, message);
                    }
                }
                // What is still queued predates the loss, so it is read before the dumps are.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    self.outdated = Outdated::all();
                    self.outdated_at_probe = Outdated::all();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn read_outdated(&mut self) -> io::Result<()> {
        let links_changed = self.read_interfaces()?;
        let mut duties_changed = links_changed;
        if self.outdated.contains(Outdated::POLICY) {
            let (rules, mut duties) = rules::dump(&mut self.requests)?;
            if self.changes.store(&mut self.state.routing.rules, rules) {
                self.outdated |= Outdated::OTHER_ROUTES;
            }
            duties.extend(duty::traffic_control(&mut self.requests, &self.state.routing)?);
            self.announced_duties = duties;
            duties_changed = true;
        }
        self.read_routes()?;
        if self.outdated.contains(Outdated::PROBES) {
            let found = [self.ipsec.duty()?, duty::load_balancing()];
            duties_changed |= self.netfilter.refresh()? | (found != self.probed_duties);
            self.probed_duties = found;
        }
        if duties_changed {
            self.gather_duties();
        }
        self.outdated = Outdated::empty();
        Ok(())
    }

    /// Returns whether a link has changed.
    fn read_interfaces(&mut self) -> io::Result<bool> {
        let (socket, routing) = (&mut self.requests, &mut self.state.routing);
        let mut links_changed = false;
        if self.outdated.contains(Outdated::LINKS) {
            let links = link::dump(socket)?.into_iter().map(|link| (link.ifindex, link));
            links_changed = self.changes.store(&mut routing.links, Arc::new(links.collect()));
            self.changes.store(&mut routing.settings, address::settings(socket)?);
        }
        let addresses_changed = self.outdated.contains(Outdated::ADDRESSES)
            && self.changes.store(&mut routing.addresses, address::dump(socket)?);
        if links_changed || addresses_changed {
            // The kernel drops or revives routes unannounced, and only after it has announced the cause.
            self.outdated |= Outdated::ROUTES | Outdated::POLICY;
            self.outdated_at_probe |= Outdated::ROUTES;
        }
        Ok(links_changed)
    }

    fn read_routes(&mut self) -> io::Result<()> {
        let (socket, routing) = (&mut self.requests, &mut self.state.routing);
        if self.outdated.contains(Outdated::NEIGHBOURS) {
            self.changes.store(&mut routing.neighbours, neighbour::dump(socket)?);
            self.changes.store(&mut routing.stations, bridge::stations(socket)?);
        }
        if self.outdated.contains(Outdated::NEXTHOPS) {
            self.changes.store(&mut routing.nexthops, fib::dump_nexthops(socket)?);
        }
        if self.outdated.contains(Outdated::LOCAL_ROUTES) {
            self.changes.store(&mut routing.local, fib::dump(socket, fib::LOCAL_TABLE)?);
        }
        if self.outdated.contains(Outdated::MAIN_ROUTES) {
            self.changes.store(&mut routing.main, fib::dump(socket, MAIN_TABLE)?);
        }
        if self.outdated.contains(Outdated::OTHER_ROUTES) {
            let named: HashSet<_> = routing.rules.iter().filter_map(Rule::table).collect();
            // A VRF's rule names table zero.
            let others = named.into_iter().filter(|id| ![0, MAIN_TABLE, fib::LOCAL_TABLE].contains(id));
            let tables = others.map(|id| Ok((id, Arc::new(fib::dump(socket, id)?))));
            self.changes.store(&mut routing.other_tables, tables.collect::<io::Result<HashMap<_, _>>>()?);
        }
        Ok(())
    }

    fn gather_duties(&mut self) {
        let state = &mut self.state;
        let mut duties = self.netfilter.duties(&state.routing);
        let probed @ [_, balancing] = &self.probed_duties;
        duties.extend(
            self.announced_duties.iter().chain(probed.iter().flatten()).chain(&self.told_duties).cloned(),
        );
        self.changes.store(&mut state.duties, duties);
        self.changes.store(&mut state.source_nat, self.netfilter.source_nat(&state.routing));
        self.changes.store(&mut state.translates, self.netfilter.translates() || balancing.is_some());
    }

    fn read_ports(&mut self) -> io::Result<()> {
        let Some((socket, due)) = self.port_watch.as_mut().filter(|(_, due)| Instant::now() >= *due) else {
            return Ok(());
        };
        *due = Instant::now() + PORTS_INTERVAL - PROBE_INTERVAL / 2;
        let ports = ports::busy(socket)?;
        if ports != self.state.busy_ports {
            self.state.busy_ports = ports;
            self.changes.note(false);
        }
        Ok(())
    }
}

/// Applies a notification where it says enough, and returns what must be read where it does not.
fn notice(routing: &mut Routing, changes: &mut Changes, message: Message) -> Outdated {
    match message.kind {
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => notice_neighbour(routing, changes, message),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => return notice_route(routing, changes, message),
        // A link or an address may be back by the time it is read, but its routes are gone.
        libc::RTM_NEWLINK if message.body.u32_at(8) & libc::IFF_LOWER_UP as u32 == 0 => {
            return Outdated::LINKS | Outdated::ROUTES;
        }
        libc::RTM_DELADDR => return Outdated::LINKS | Outdated::ADDRESSES | Outdated::ROUTES,
        libc::RTM_NEWLINK | libc::RTM_DELLINK => return Outdated::LINKS,
        libc::RTM_NEWNETCONF if fib::turns_on_carrier(message.body) => {
            return Outdated::LINKS | Outdated::ROUTES;
        }
        libc::RTM_NEWNETCONF => return Outdated::LINKS,
        libc::RTM_NEWADDR => return Outdated::LINKS | Outdated::ADDRESSES,
        fib::RTM_NEWNEXTHOP => return Outdated::NEXTHOPS,
        fib::RTM_DELNEXTHOP => return Outdated::ROUTES,
        libc::RTM_NEWRULE..=libc::RTM_DELTFILTER => return Outdated::POLICY,
        _ => {}
    }
    Outdated::empty()
}

fn notice_route(routing: &mut Routing, changes: &mut Changes, message: Message) -> Outdated {
    let (table, whole) = match fib::table_of(message.body) {
        // It is small enough to dump.
        fib::LOCAL_TABLE => return Outdated::LOCAL_ROUTES,
        MAIN_TABLE => (Some(&mut routing.main), Outdated::MAIN_ROUTES),
        id => (routing.other_tables.get_mut(&id), Outdated::OTHER_ROUTES),
    };
    match table.map(|table| fib::apply(table, message)) {
        None | Some(Applied::Unchanged) => {}
        Some(Applied::Changed) => changes.note(true),
        Some(Applied::Ambiguous) => return whole,
    }
    Outdated::empty()
}

fn notice_neighbour(routing: &mut Routing, changes: &mut Changes, message: Message) {
    if let Some((station, port)) = bridge::parse(message.body) {
        let port = (message.kind == libc::RTM_NEWNEIGH).then_some(port);
        if routing.stations.get(&station).copied() != port {
            let stations = Arc::make_mut(&mut routing.stations);
            match port {
                Some(port) => stations.insert(station, port),
                None => stations.remove(&station),
            };
            // Even a new one changes the way of flows that were being flooded.
            changes.note(true);
        }
    }
    let Some((key, mac)) = neighbour::parse(message.body) else { return };
    let mac = mac.filter(|_| message.kind == libc::RTM_NEWNEIGH);
    let known = routing.neighbours.get(&key).copied();
    if known != mac {
        let neighbours = Arc::make_mut(&mut routing.neighbours);
        match mac {
            Some(mac) => neighbours.insert(key, mac),
            None => neighbours.remove(&key),
        };
        changes.note(known.is_some());
    }
}
