//! Traffic for testing a firewall from the operator's own hosts. Every run is bounded in time and count.

pub mod tcp;
pub mod udp;

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{setsockopt, sockopt};

/// How often progress is reported.
const INTERVAL: Duration = Duration::from_secs(1);
const SOCKET_BUFFER: usize = 32 << 20;

/// Keeps the generator's own socket from being where packets are lost, as far as privilege allows.
pub(crate) fn widen(socket: &impl AsFd) -> nix::Result<()> {
    setsockopt(socket, sockopt::RcvBufForce, &SOCKET_BUFFER)
        .and(setsockopt(socket, sockopt::SndBufForce, &SOCKET_BUFFER))
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &SOCKET_BUFFER))
}

fn wait_readable(socket: &impl AsFd, longest: Duration) {
    // An interrupted wait is only a short one.
    let _ = ppoll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], Some(longest.into()), None);
}

fn ensure_one_host(address: IpAddr) -> Result<()> {
    let is_group = address.is_multicast() || matches!(address, IpAddr::V4(address) if address.is_broadcast());
    ensure!(!is_group && !address.is_unspecified(), "{address} is not the address of one host");
    Ok(())
}
