//! Where a Linux bridge would send a frame.

use super::{BridgePort, Link, Member, Role, Routing};
use crate::wire::vlan::Tags;

/// A MAC address as a bridge knows it: with the bridge's index and the VLAN, or zero if it does not filter.
pub type Station = (u32, u16, [u8; 6]);

/// How a bridge sends a frame on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switched {
    pub ifindex: u32,
    /// None if the bridge does not look at tags.
    pub tags: Option<Tags>,
    pub mtu: u32,
}

impl Routing {
    fn bridge_port(&self, ifindex: u32) -> Option<(&Link, &BridgePort, &Link)> {
        let link = self.link(ifindex)?;
        let Member::OfBridge(port) = &link.member else { return None };
        Some((link, port, self.link(link.master?)?))
    }

    /// `mac` on the bridge of the port `from`, for a frame in `vlan`.
    pub fn station(&self, from: u32, vlan: u16, mac: [u8; 6]) -> Option<Station> {
        let (_, _, bridge) = self.bridge_port(from)?;
        Some((bridge.ifindex, if bridge.role == (Role::Bridge { filters: true }) { vlan } else { 0 }, mac))
    }

    /// The port that a frame leaves by. If it is flooded to several, the bridge stands for them.
    pub fn bridge_exit(&self, from: u32, vlan: u16, mac: [u8; 6]) -> Option<u32> {
        let station @ (bridge, vlan, _) = self.station(from, vlan, mac)?;
        self.stations.get(&station).copied().or_else(|| {
            let carries = |link: &&Link| matches!(&link.member, Member::OfBridge(port) if vlan == 0 || port.tagging(vlan).is_some());
            let mut others = self.links.values().filter(|link| link.master == Some(bridge) && link.ifindex != from).filter(carries);
            Some(others.next().filter(|_| others.next().is_none()).map_or(bridge, |only| only.ifindex))
        })
    }

    /// Nothing unless the bridge would send the frame out of exactly one port, and do no more.
    pub fn switch(&self, from: u32, tags: Tags, vlan: u16, mac: [u8; 6]) -> Option<Switched> {
        let (_, arrival, bridge) = self.bridge_port(from)?;
        let (link, departure, _) = self.bridge_port(*self.stations.get(&self.station(from, vlan, mac)?)?)?;
        let is_open = arrival.forwards && departure.forwards && !(arrival.isolated && departure.isolated);
        if !is_open || !link.up || !bridge.up || link.ifindex == from {
            return None;
        }
        let tags = match bridge.role {
            Role::Bridge { filters: false } => None,
            Role::Bridge { filters: true } if tags == Tags::NONE || tags == Tags::single(vlan) => {
                arrival.tagging(vlan)?;
                Some(if departure.tagging(vlan)? { Tags::single(vlan) } else { Tags::NONE })
            }
            _ => return None,
        };
        Some(Switched { ifindex: link.ifindex, tags, mtu: link.mtu })
    }
}
