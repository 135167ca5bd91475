//! Which connections to make.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::load::ensure_one_host;

#[derive(Clone, Debug)]
pub struct Plan {
    pub server: SocketAddr,
    /// The connections take the addresses in turn, and then the next port.
    pub addresses: RangeInclusive<IpAddr>,
    pub ports: RangeInclusive<u16>,
    pub connections: usize,
    /// The most requests on each connection.
    pub rounds: u32,
    /// The most segments that wait for an answer.
    pub window: usize,
    /// The most openings, requests and closings in a second.
    pub rate: u32,
    /// For opening and exchanging. Closing may take as long again.
    pub duration: Duration,
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Plan {
    pub fn check(&self) -> Result<()> {
        let (first, last) = (*self.addresses.start(), *self.addresses.end());
        [self.server.ip(), first, last].into_iter().try_for_each(ensure_one_host)?;
        let is_one_family = [first, last].iter().all(|address| address.is_ipv6() == self.server.is_ipv6());
        ensure!(is_one_family, "the sources and the server must be all IPv4 or all IPv6");
        ensure!(first <= last, "the range of addresses ends before it starts");
        let (addresses, ports) = (self.address_count(), self.ports.len());
        ensure!(
            self.connections <= addresses * ports,
            "{addresses} addresses and {ports} ports make fewer than {} connections; give more of either",
            self.connections
        );
        Ok(())
    }

    /// Of those in use.
    fn address_count(&self) -> usize {
        (bits(*self.addresses.end()) - bits(*self.addresses.start())).min(self.connections as u128 - 1)
            as usize
            + 1
    }

    pub fn source(&self, number: usize) -> SocketAddr {
        let address = bits(*self.addresses.start()) + (number % self.address_count()) as u128;
        let port = self.ports.start() + (number / self.address_count()) as u16;
        match self.server {
            SocketAddr::V4(_) => (Ipv4Addr::from_bits(address as u32), port).into(),
            SocketAddr::V6(_) => (Ipv6Addr::from_bits(address), port).into(),
        }
    }

    pub(super) fn number_of(&self, source: SocketAddr) -> Option<usize> {
        let address = usize::try_from(bits(source.ip()).checked_sub(bits(*self.addresses.start()))?).ok()?;
        let port = usize::from(source.port().checked_sub(*self.ports.start())?);
        let number = (address < self.address_count()).then(|| port * self.address_count() + address)?;
        (number < self.connections).then_some(number)
    }
}
