//! The maps, as the process sees them.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ahash::HashSet;
use anyhow::{Result, anyhow};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use nix::time::ClockId;
use strum::{EnumIter, IntoStaticStr};

use crate::flow::{FlowIndex, TupleHasher};
use crate::model::layout::*;
use crate::model::shared::Region;
use crate::model::{Address, Timestamp};

/// What became of a packet in the programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[repr(usize)]
pub enum Action {
    Worker = ACTION_WORKER,
    Offload = ACTION_OFFLOAD,
    Kernel = ACTION_KERNEL,
    Drop = ACTION_DROP,
    Pass = ACTION_PASS,
    Closed = ACTION_CLOSED,
}

pub struct Maps {
    pub index: Arc<FlowIndex>,
    /// The flows are those that an earlier process left.
    pub inherited: bool,
    settings: Region<Settings>,
    egress_notes: Region<EgressNote>,
    merged_notes: Region<MergedNote>,
    action_counts: MapHandle,
    local_addresses: MapHandle,
    sockets: MapHandle,
}

pub fn monotonic() -> u64 {
    Duration::from(ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock")).as_nanos() as u64
}

fn wall() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl Maps {
    pub(super) fn open(map: impl Fn(&str) -> libbpf_rs::Result<MapHandle>, inherited: bool) -> Result<Self> {
        fn region<T: crate::model::shared::Shareable>(map: MapHandle) -> Result<Region<T>> {
            Ok(Region::map(map.as_fd(), map.max_entries() as usize)?)
        }
        let (settings, buckets) = (region::<Settings>(map("settings")?)?, region(map("buckets")?)?);
        let shared = &settings[0];
        if !inherited {
            shared.version.set(LAYOUT_VERSION);
            shared.bucket_count.set(FlowIndex::home_count(buckets.len()));
            shared.hash_keys.iter().zip(TupleHasher::random().keys).for_each(|(stored, key)| stored.set(key));
            shared.clock_offset.set(wall().wrapping_sub(monotonic()));
            // The few numbers from here up are this instance's stamps, and zero is none.
            shared.stamp.set(fastrand::u16(0x1000..0xf000));
        }
        let hasher = TupleHasher { keys: shared.hash_keys.each_ref().map(|key| key.get()) };
        Ok(Self {
            index: Arc::new(FlowIndex::new(
                region(map("records")?)?,
                buckets,
                region(map("detained")?)?,
                hasher,
            )?),
            inherited,
            settings,
            egress_notes: region(map("egress_notes")?)?,
            merged_notes: region(map("merged_notes")?)?,
            action_counts: map("action_counts")?,
            local_addresses: map("local_addresses")?,
            sockets: map("sockets")?,
        })
    }

    /// Copies the flows of maps that have another size.
    pub(super) fn take_over(&mut self, earlier: &Self) -> Result<()> {
        let (ours, theirs) = (self.settings(), earlier.settings());
        ours.clock_offset.set(theirs.clock_offset.get());
        ours.rules_fingerprint.set(theirs.rules_fingerprint.get());
        ours.stamp.set(theirs.stamp.get());
        ours.generation.set(theirs.generation.get());
        ours.edition.set(theirs.edition.get());
        self.set_ports(&earlier.ports());
        ours.ports
            .iter()
            .zip(&theirs.ports)
            .for_each(|(ours, theirs)| ours.adjusted.set(theirs.adjusted.get()));
        self.inherited = true;
        self.index.copy_from(&earlier.index).map_err(|_| {
            anyhow!(
                "{} flows are open, which is more than flows.max; raise it, or forget them with `xskfw detach`",
                earlier.index.flows().count()
            )
        })
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings[0]
    }

    /// The time as flow records have it. It started as the wall time, but is never set.
    #[inline]
    pub fn now(&self) -> Timestamp {
        Timestamp(monotonic().wrapping_add(self.settings().clock_offset.get()))
    }

    /// What a wall clock would call `time`, as it is set now.
    pub fn to_wall(&self, time: Timestamp) -> Timestamp {
        Timestamp(time.0.wrapping_add(wall()).wrapping_sub(self.now().0))
    }

    /// Tells the programs to count on the workers until `time`.
    pub fn stay_alive_until(&self, time: Timestamp) {
        self.settings().alive_until.set(time.0.wrapping_sub(self.settings().clock_offset.get()));
    }

    pub fn is_alive(&self) -> bool {
        monotonic() < self.settings().alive_until.get()
    }

    /// The devices that the programs take for ports, in order.
    pub fn ports(&self) -> Vec<u32> {
        self.settings()
            .ports
            .iter()
            .map(|port| port.ifindex.get())
            .take_while(|&ifindex| ifindex != 0)
            .collect()
    }

    pub fn set_ports(&self, devices: &[u32]) {
        let (shared, old) = (self.settings(), self.ports());
        if old == devices {
            return;
        }
        // Entries name ports by their position. A new device in the place of one that is gone is that port again.
        let position = |port: usize| {
            let is_successor = devices.get(port).is_some_and(|ifindex| !old.contains(ifindex));
            devices.iter().position(|ifindex| Some(ifindex) == old.get(port)).or(is_successor.then_some(port))
        };
        for side in self.index.flows().flat_map(|(_, record)| &record.sides) {
            let FlowEntry { place, vlans, .. } = side.entry();
            match usize::from(place & !PLACE_EGRESS).checked_sub(1).and_then(position) {
                Some(port) => side.expect_at((port as u8 + 1) | place & PLACE_EGRESS, vlans),
                None => side.clear_entry(),
            }
        }
        for (position, port) in shared.ports.iter().enumerate() {
            port.ifindex.set(devices.get(position).copied().unwrap_or(0));
        }
        let place_of = |ifindex: &u32| &shared.port_of[*ifindex as usize % shared.port_of.len()];
        old.iter().filter(|ifindex| !devices.contains(ifindex)).for_each(|ifindex| place_of(ifindex).set(0));
        devices.iter().zip(1..).for_each(|(ifindex, place)| place_of(ifindex).set(place));
    }

    /// `port` is [`MAX_PORTS`] for the helper.
    pub fn add_socket(&self, port: usize, queue: u32, socket: BorrowedFd) -> Result<()> {
        let key = (port * MAX_QUEUES) as u32 + queue;
        Ok(self.sockets.update(&key.to_ne_bytes(), &socket.as_raw_fd().to_ne_bytes(), MapFlags::ANY)?)
    }

    /// `macs` are each with the index of a port.
    pub fn set_local_addresses(
        &self,
        ips: impl Iterator<Item = IpAddr>,
        macs: impl Iterator<Item = (u8, [u8; 6])>,
        interfaces: impl Iterator<Item = u32>,
    ) -> Result<()> {
        let ips = ips.map(|ip| (Address::from(ip), if ip.is_ipv6() { LOCAL_IPV6 } else { LOCAL_IPV4 }));
        let macs = macs.map(|(port, mac)| (Address::from_slice(&mac), LOCAL_MAC + u32::from(port)));
        let interfaces =
            interfaces.map(|ifindex| (Address::from_slice(&ifindex.to_ne_bytes()), LOCAL_INTERFACE));
        let key = |(Address(address), kind): (_, u32)| {
            bytemuck::bytes_of(&LocalAddress { address, kind: kind.into() }).into()
        };
        let mut missing: HashSet<Vec<u8>> = ips.chain(macs).chain(interfaces).map(key).collect();
        let gone: Vec<_> = self.local_addresses.keys().filter(|key| !missing.remove(key)).collect();
        gone.iter().try_for_each(|key| self.local_addresses.delete(key))?;
        Ok(missing.iter().try_for_each(|key| self.local_addresses.update(key, &[1], MapFlags::ANY))?)
    }

    pub fn count(&self, action: Action) -> ActionCount {
        let by_cpu = self.action_counts.lookup_percpu(&(action as u32).to_ne_bytes(), MapFlags::ANY);
        let counts = by_cpu.ok().flatten().unwrap_or_default().into_iter();
        counts.map(|bytes| bytemuck::pod_read_unaligned::<ActionCount>(&bytes)).fold(
            ActionCount { packets: 0, bytes: 0 },
            |sum, count| ActionCount { packets: sum.packets + count.packets, bytes: sum.bytes + count.bytes },
        )
    }

    /// The note of a frame that was caught on its way out, or a later one that has taken its place.
    #[inline]
    pub fn egress_note(&self, serial: u32) -> &EgressNote {
        &self.egress_notes[serial as usize % EGRESS_NOTES]
    }

    #[inline]
    pub fn merged_note(&self, serial: u32) -> &MergedNote {
        &self.merged_notes[serial as usize % MERGED_NOTES]
    }
}
