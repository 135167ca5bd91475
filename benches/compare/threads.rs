//! Finding, placing and timing the threads that do a firewall's work.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xskfw::lab::Host;

#[derive(Clone, Default)]
pub struct Threads(pub Vec<u32>);

fn numbered_in(folder: &str) -> Result<Vec<u32>> {
    Ok(fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// The one that a measurement is confined to.
pub fn chosen_cpu() -> Result<usize> {
    Ok(core_affinity::get_core_ids().and_then(|mut cpus| cpus.pop()).context("no CPU is allowed")?.id)
}

impl Threads {
    pub fn of_process(id: u32) -> Result<Self> {
        numbered_in(&format!("/proc/{id}/task")).map(Self)
    }

    pub fn this() -> Self {
        Self(vec![nix::unistd::gettid().as_raw() as u32])
    }

    /// Moves a device's receive work from soft interrupts, which are charged to anyone, to a thread.
    pub fn receiving_on(host: &Host, device: &str) -> Result<Self> {
        let before = numbered_in("/proc")?;
        host.write(&format!("/sys/class/net/{device}/threaded"), "1")?;
        let prefix = format!("napi/{device}-");
        let is_its = |id: &u32| {
            !before.contains(id)
                && fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name.starts_with(&prefix))
        };
        let found: Vec<_> = numbered_in("/proc")?.into_iter().filter(is_its).collect();
        ensure!(
            found.len() == 1,
            "cannot find the kernel's thread for {device}; run this outside a container"
        );
        Ok(Self(found))
    }

    /// Puts them on one CPU, where none interrupts another, so that a burst stays whole.
    pub fn confine(&self, host: &Host) -> Result<()> {
        let cpu = chosen_cpu()?;
        let script = self.0.iter().map(|id| format!("taskset -pc {cpu} {id}; chrt --batch -p 0 {id}\n"));
        host.run(&script.collect::<String>()).map(drop)
    }

    pub fn run_time(&self) -> Result<Duration> {
        let of = |id| {
            let line = fs::read_to_string(format!("/proc/{id}/schedstat")).context("a thread has ended")?;
            Ok(Duration::from_nanos(line.split(' ').next().unwrap_or_default().parse()?))
        };
        self.0.iter().map(of).sum()
    }
}
