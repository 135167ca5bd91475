//! Stateful TCP. Both ends are a small TCP of their own, since a kernel socket for each of a million connections
//! would take gigabytes and more descriptors than a process may have.

mod clients;
mod echo;
mod plan;
mod segment;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{MsgFlags, SockaddrStorage, recv};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};

use super::{INTERVAL, ensure_one_host, wait_readable, widen};
use clients::Clients;
pub use clients::Counts;
use echo::Echo;
pub use echo::Served;
pub use plan::Plan;
pub use segment::Segment;

const BURST: usize = 64;
/// The longest sleep, and so the grain of the pacing.
const GLANCE: Duration = Duration::from_millis(1);

/// The kernel routes what is sent and finds the next hop. All that arrives is seen, whatever its address.
struct RawIp {
    incoming: Socket,
    outgoing: Socket,
}

impl RawIp {
    fn open(like: SocketAddr) -> Result<Self> {
        let ether_type = if like.is_ipv6() { libc::ETH_P_IPV6 } else { libc::ETH_P_IP } as u16;
        let incoming = Socket::new(Domain::PACKET, Type::DGRAM, Some(i32::from(ether_type.to_be()).into()))
            .context("cannot open a packet socket; run this as root")?;
        let outgoing = Socket::new(Domain::for_address(like), Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
        widen(&incoming).and(widen(&outgoing))?;
        Ok(Self { incoming, outgoing })
    }

    /// What cannot be sent counts as lost on the way.
    fn sender(&self) -> impl FnMut(&Segment) {
        let mut packet = Vec::new();
        move |segment| {
            packet.clear();
            segment.write(&mut packet);
            let _ = self.outgoing.send_to(&packet, &SocketAddr::new(segment.to.ip(), 0).into());
        }
    }

    /// Passes on a burst of segments, and returns whether anything had arrived.
    fn receive(&self, buffer: &mut [u8], mut each: impl FnMut(&Segment)) -> bool {
        for count in 0..BURST {
            let Ok(size) = recv(self.incoming.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT) else {
                return count > 0;
            };
            Segment::read(&buffer[..size]).iter().for_each(&mut each);
        }
        true
    }
}

pub struct Server {
    ip: RawIp,
    echo: Echo,
    /// It holds the port and hears nothing, so that the kernel sends no resets.
    _deaf: TcpListener,
}

impl Server {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        ensure_one_host(address.ip())?;
        let deaf = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        SockRef::from(&deaf).attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)])?;
        Ok(Self { ip: RawIp::open(address)?, echo: Echo::new(address), _deaf: deaf })
    }

    /// Returns the totals since it was bound.
    pub fn serve(&mut self, duration: Duration) -> Served {
        let (start, mut buffer, mut send) = (Instant::now(), vec![0; 1 << 16], self.ip.sender());
        while let Some(left) = duration.checked_sub(start.elapsed()) {
            if !self.ip.receive(&mut buffer, |segment| self.echo.answer(segment).iter().for_each(&mut send)) {
                wait_readable(&self.ip.incoming, left);
            }
        }
        self.echo.served
    }
}

fn ensure_spare(plan: &Plan) -> Result<()> {
    let ip = |address: SockaddrStorage| -> Option<IpAddr> {
        let ipv4 = address.as_sockaddr_in().map(|address| address.ip().into());
        ipv4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
    };
    match getifaddrs()?.filter_map(|found| ip(found.address?)).find(|own| plan.addresses.contains(own)) {
        Some(own) => bail!(
            "{own} is this host's own address, so its kernel would reset the connections; \
             give spare addresses that the firewall routes to this host"
        ),
        None => Ok(()),
    }
}

/// Calls `report` each second with the time so far and the totals.
pub fn run(plan: &Plan, mut report: impl FnMut(Duration, &Counts) -> Result<()>) -> Result<Counts> {
    plan.check()?;
    ensure_spare(plan)?;
    let (ip, mut clients) = (RawIp::open(plan.server)?, Clients::new(plan.clone()));
    let (start, mut buffer, mut send) = (Instant::now(), vec![0; 1 << 16], ip.sender());
    let (mut next_report, mut spent) = (INTERVAL, 0);
    while !clients.is_done() && start.elapsed() < 2 * plan.duration {
        let now = start.elapsed();
        if now >= plan.duration {
            clients.wind_down();
        }
        // Time lost to a stall is not made up by more than a window.
        let earned = (now.as_secs_f64() * f64::from(plan.rate)) as u64;
        spent = earned.saturating_sub(plan.window as u64).max(spent);
        spent += clients.advance(now, earned - spent, &mut send);
        if !ip.receive(&mut buffer, |segment| clients.receive(segment, &mut send)) {
            wait_readable(&ip.incoming, GLANCE);
        }
        if now >= next_report {
            next_report += INTERVAL;
            report(now, &clients.counts)?;
        }
        if clients.counts.established == 0 && clients.counts.failed >= plan.window as u64 {
            break;
        }
    }
    ensure!(
        clients.counts.established > 0,
        "no connection to {} opened; is `xskfw load tcp-server` running there, and are the sources routed to this host?",
        plan.server
    );
    Ok(clients.counts)
}
