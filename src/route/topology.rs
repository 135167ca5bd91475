//! How the host's interfaces stand on the held ports: through bonds, VLANs, macvlans and bridges, or as a wire.

use ahash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{Link, Member, Role, Routing};
use crate::model::layout::ZONE_SEGMENT_SHIFT;
use crate::wire::vlan::Tags;

/// Devices are stacked no deeper.
const MAX_DEPTH: usize = 8;
/// The zone of a flow has room for so many bridges, less one for a wire. Further ones share the last.
const SEGMENTS: u32 = 14;

/// One way for an interface's frames to leave the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outlet {
    pub port: u8,
    pub tags: Tags,
    /// The source address of routed frames.
    pub mac: [u8; 6],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Switching {
    #[default]
    Routed,
    /// With the other port.
    Wire(u8),
    /// With the bridge's index.
    Bridged(u32),
}

/// A held port's place among the host's interfaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// The port itself, or its bond.
    pub carrier: u32,
    /// Frames to this address are for the host, or to be routed by it.
    pub mac: Option<[u8; 6]>,
    /// So are those to others, which [`Topology::is_ours`] knows.
    pub more_macs: bool,
    pub switching: Switching,
    /// The high bits of the zone of each flow that it switches.
    pub segment: u32,
    /// The VLAN of untagged frames, on a bridge that filters.
    pub pvid: u16,
    /// Its bond, if any, uses it.
    pub active: bool,
    /// Itself, or an interface on it, if that has a master whose work xskfw does not mirror, such as a VRF.
    pub enslaved: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub ports: Vec<Standing>,
    /// The interface that frames for the host belong to, by port and tags.
    entrances: HashMap<(u8, Tags), u32>,
    outlets: HashMap<u32, SmallVec<Outlet, 2>>,
    /// The held ports that each interface stands on.
    beneath: HashMap<u32, SmallVec<u8, 2>>,
    macs: HashSet<(u8, [u8; 6])>,
}

impl Topology {
    pub fn new(routing: &Routing, held: &[u32], wire: bool) -> Self {
        let mut uppers: HashMap<u32, Vec<&Link>> = HashMap::default();
        for link in routing.links.values().filter(|link| !held.contains(&link.ifindex)) {
            link.lower.into_iter().for_each(|lower| uppers.entry(lower).or_default().push(link));
        }
        let (mut topology, mut bridges) = (Self::default(), Vec::new());
        for (port, &ifindex) in (0..).zip(held) {
            let mut standing = Standing { carrier: ifindex, ..Standing::default() };
            if wire {
                (standing.switching, standing.segment) = (Switching::Wire(port ^ 1), 1 << ZONE_SEGMENT_SHIFT);
                topology.beneath.entry(ifindex).or_default().push(port);
            } else if let Some(link) = routing.link(ifindex) {
                topology.place(routing, &uppers, port, link, &mut standing);
            }
            if let Switching::Bridged(bridge) = standing.switching {
                bridges.extend((!bridges.contains(&bridge)).then_some(bridge));
                let number = bridges.iter().position(|&known| known == bridge).unwrap_or(0) as u32 + 2;
                standing.segment = number.min(SEGMENTS) << ZONE_SEGMENT_SHIFT;
            }
            standing.more_macs =
                topology.macs.iter().any(|&(on, mac)| on == port && Some(mac) != standing.mac);
            topology.ports.push(standing);
        }
        topology
    }

    fn place(
        &mut self,
        routing: &Routing,
        uppers: &HashMap<u32, Vec<&Link>>,
        port: u8,
        link: &Link,
        standing: &mut Standing,
    ) {
        let master = |link: &Link| routing.master_of(link);
        let bond = master(link).filter(|master| matches!(master.role, Role::Bond { .. }));
        let carrier = bond.unwrap_or(link);
        standing.carrier = carrier.ifindex;
        standing.active = bond.is_none() || (link.up && link.member == Member::OfBond { active: true });
        standing.enslaved = (carrier.role == Role::Bond { rewrites: true }).then_some(link.ifindex);
        self.beneath.entry(link.ifindex).or_default().push(port);
        let top = match (&carrier.member, master(carrier)) {
            (Member::OfBridge(member), Some(bridge)) => {
                (standing.switching, standing.pvid) = (Switching::Bridged(bridge.ifindex), member.pvid);
                self.beneath.entry(carrier.ifindex).or_default().push(port);
                // A VLAN device on the port takes its frames before the bridge sees them.
                standing.enslaved =
                    standing.enslaved.or(uppers.get(&carrier.ifindex).map(|_| carrier.ifindex));
                bridge
            }
            (_, other) => {
                standing.enslaved = standing.enslaved.or(other.map(|_| carrier.ifindex));
                carrier
            }
        };
        standing.mac = top.mac;
        let sends = standing.active && standing.switching == Switching::Routed;
        let mut pending = vec![(top, Tags::NONE, 0)];
        while let Some((link, tags, depth)) = pending.pop() {
            let mac = link.mac.unwrap_or_default();
            self.beneath.entry(link.ifindex).or_default().push(port);
            // What a VLAN device in a bridge receives, the host gets from the bridge.
            let bridge =
                master(link).filter(|master| depth > 0 && matches!(master.role, Role::Bridge { .. }));
            if let Some(bridge) = bridge {
                standing.enslaved = Some(link.ifindex);
                self.beneath.entry(bridge.ifindex).or_default().push(port);
                self.macs.extend(bridge.mac.map(|mac| (port, mac)));
            }
            if link.role != Role::Macvlan || depth == 0 {
                self.entrances.insert((port, tags), bridge.unwrap_or(link).ifindex);
            }
            if link.up {
                self.macs.insert((port, mac));
                self.outlets.entry(link.ifindex).or_default().extend(sends.then_some(Outlet {
                    port,
                    tags,
                    mac,
                }));
            }
            for upper in uppers.get(&link.ifindex).into_iter().flatten().filter(|_| depth < MAX_DEPTH) {
                let tags = if let Role::Vlan(tag) = upper.role { tags.with_inner(tag) } else { Some(tags) };
                pending.extend(tags.map(|tags| (*upper, tags, depth + 1)));
            }
        }
    }

    /// The interface on which the host receives frames with these tags.
    #[inline]
    pub fn entrance(&self, port: u8, tags: Tags) -> Option<u32> {
        let standing = &self.ports[usize::from(port)];
        match (standing.switching, tags.without_priority()) {
            (Switching::Routed, Tags::NONE) => Some(standing.carrier),
            (Switching::Bridged(bridge), Tags::NONE) => {
                Some(self.entrances.get(&(port, Tags::single(standing.pvid))).copied().unwrap_or(bridge))
            }
            (_, tags) => self.entrances.get(&(port, tags)).copied(),
        }
    }

    /// Several for a bond that spreads its traffic.
    #[inline]
    pub fn outlets(&self, ifindex: u32) -> &[Outlet] {
        self.outlets.get(&ifindex).map_or(&[], |outlets| outlets)
    }

    pub fn ports_beneath(&self, ifindex: u32) -> &[u8] {
        self.beneath.get(&ifindex).map_or(&[], |ports| ports)
    }

    /// Every interface whose traffic crosses a held port, with those ports.
    pub fn covered(&self) -> impl Iterator<Item = (u32, &[u8])> {
        self.beneath.iter().map(|(&ifindex, ports)| (ifindex, &ports[..]))
    }

    /// The interfaces that can be routed between without the stack.
    pub fn routed_count(&self) -> usize {
        self.entrances.values().collect::<HashSet<_>>().len()
    }

    #[inline(always)]
    pub fn is_ours(&self, port: u8, mac: [u8; 6]) -> bool {
        let standing = &self.ports[usize::from(port)];
        standing.mac == Some(mac) || (standing.more_macs && self.macs.contains(&(port, mac)))
    }

    pub fn own_macs(&self) -> impl Iterator<Item = (u8, [u8; 6])> {
        self.macs.iter().copied()
    }
}
