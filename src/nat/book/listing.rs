//! What `xskfw nat` shows of the book.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{Book, Mappings, Public};
use crate::classify::{address_number, number_address};
use crate::nat::Kind;

#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    pub outside_ip: IpAddr,
    pub subscribers: usize,
    pub tcp: usize,
    pub udp: usize,
    pub icmp: usize,
    /// How many each protocol can have.
    pub ports: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mapping {
    pub proto: Kind,
    pub inside_ip: IpAddr,
    pub inside_port: u16,
    pub outside_ip: IpAddr,
    pub outside_port: u16,
    pub flows: u32,
}

impl Mappings {
    /// Each address that has subscribers, in order.
    pub fn usage(&self) -> Vec<Usage> {
        let describe = |(_, public): (usize, &Public)| Usage {
            outside_ip: number_address(public.address),
            subscribers: public.subscribers,
            tcp: public.used(Kind::Tcp),
            udp: public.used(Kind::Udp),
            icmp: public.used(Kind::Icmp),
            ports: public.plan.ports.len(),
        };
        let mut usage: Vec<_> =
            self.book().publics.iter().map(describe).filter(|each| each.subscribers > 0).collect();
        usage.sort_unstable_by_key(|each| each.outside_ip);
        usage
    }

    /// The mappings of one address. The workers are let in between every few.
    pub fn list(&self, outside_ip: IpAddr) -> impl Iterator<Item = Mapping> {
        const LOT: usize = 256;
        let address = address_number(outside_ip);
        let with_ports = move |book: &Book, kind: Kind| {
            let ports = &book.publics[*book.public_of.get(&address)?].ports;
            Some(ports[kind as usize].items().map(|(port, _)| port).collect::<Vec<_>>())
        };
        Kind::iter().flat_map(move |proto| {
            let mut in_use = with_ports(&self.book(), proto).unwrap_or_default();
            in_use.sort_unstable();
            let describe = |lot: &[u16]| {
                let book = self.book();
                let describe = |&outside_port: &u16| {
                    let ports = &book.publics[*book.public_of.get(&address)?].ports;
                    let holder = ports[proto as usize].get(outside_port)?;
                    let inside_ip = number_address(book.subscribers[holder.subscriber()].address);
                    Some(Mapping {
                        proto,
                        inside_ip,
                        inside_port: holder.port(),
                        outside_ip,
                        outside_port,
                        flows: holder.flows(),
                    })
                };
                lot.iter().filter_map(describe).collect::<Vec<_>>()
            };
            in_use.chunks(LOT).flat_map(describe).collect::<Vec<_>>()
        })
    }
}
