//! The settings that xskfw changes on a port. Each change is noted in the pinned maps, so that `detach` undoes it.

use std::io;

use anyhow::{Context, Result};

use super::ports::Port;
use crate::host::link;
use crate::model::layout::{self, Settings};

/// By ethtool's long and short name. Each has the bit of its position in a port's `adjusted`.
pub const FEATURES: [(&str, &str); 4] = [
    ("rx-vlan-hw-parse", "rxvlan"),
    ("rx-vlan-stag-hw-parse", "rx-vlan-stag-hw-parse"),
    ("rx-vlan-filter", "rx-vlan-filter"),
    ("rx-vlan-stag-filter", "rx-vlan-stag-filter"),
];
/// The first so many take tags off frames. The others matter only on a wire, where no VLAN is registered.
pub const STRIPPING: usize = 2;
const PROMISCUOUS: u32 = 1 << FEATURES.len();
/// It was set down because the other end of the wire lost its link.
pub const HELD_DOWN: u32 = PROMISCUOUS << 1;

/// Undoes its changes when it is dropped, unless they were kept.
#[derive(Default)]
pub struct Adjustments(Vec<(u32, u32)>);

impl Adjustments {
    /// Lets XDP see every frame's tags, and on a wire every frame.
    pub fn make(ports: &[Port], wire: bool) -> Result<Self> {
        let mut made = Self::default();
        for port @ Port { link, .. } in ports {
            let (name, ifindex) = (&link.name, link.ifindex);
            let features =
                link::features(ifindex).with_context(|| format!("cannot read the offloads of {name}"))?;
            let relevant = FEATURES.iter().take(if wire { FEATURES.len() } else { STRIPPING });
            for (bit, &(feature, short)) in
                relevant.enumerate().filter(|(_, (feature, _))| features.is_active(feature))
            {
                if features.can_change(feature) {
                    link::set_features(ifindex, &[feature], false)
                        .with_context(|| format!("cannot switch off {short} on {name}"))?;
                    made.0.push((ifindex, 1 << bit));
                } else if bit < STRIPPING {
                    port.check_stripping(short)?;
                }
            }
            if wire && !link.promiscuous {
                link::set_flag(ifindex, libc::IFF_PROMISC, true)
                    .with_context(|| format!("cannot make {name} promiscuous"))?;
                made.0.push((ifindex, PROMISCUOUS));
            }
        }
        Ok(made)
    }

    /// Adds them to the `earlier` ones, which are undone where their port is no longer held.
    pub fn keep(mut self, earlier: Vec<(u32, u32)>, shared: &Settings) {
        shared.ports.iter().for_each(|port| port.adjusted.set(0));
        self.0.extend(earlier);
        self.0.retain(|&(ifindex, bits)| {
            let held = shared.ports.iter().find(|port| port.ifindex.get() == ifindex);
            held.inspect(|port| port.adjusted.set(port.adjusted.get() | bits)).is_none()
        });
    }

    pub fn noted(shared: &Settings) -> Vec<(u32, u32)> {
        let read = |port: &layout::Port| (port.ifindex.get(), port.adjusted.get());
        shared.ports.iter().map(read).filter(|&(_, bits)| bits != 0).collect()
    }

    pub fn undo(noted: Vec<(u32, u32)>) {
        drop(Self(noted));
    }
}

fn restore(ifindex: u32, bits: u32) -> io::Result<()> {
    let features: Vec<_> =
        (0..).zip(FEATURES).filter(|(bit, _)| bits >> bit & 1 != 0).map(|(_, (name, _))| name).collect();
    if !features.is_empty() {
        link::set_features(ifindex, &features, true)?;
    }
    let flags = [(PROMISCUOUS, libc::IFF_PROMISC, false), (HELD_DOWN, libc::IFF_UP, true)];
    flags
        .into_iter()
        .filter(|(bit, ..)| bits & bit != 0)
        .try_for_each(|(_, flag, on)| link::set_flag(ifindex, flag, on))
}

impl Drop for Adjustments {
    fn drop(&mut self) {
        for (ifindex, bits) in self.0.drain(..) {
            if let Err(error) = restore(ifindex, bits)
                && error.raw_os_error() != Some(libc::ENODEV)
            {
                super::say(format_args!(
                    "warning: cannot restore the settings of interface {ifindex}: {error}"
                ));
            }
        }
    }
}
