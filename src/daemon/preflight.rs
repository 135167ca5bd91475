//! What the machine must offer before anything is changed.

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::host::KernelVersion;

const OLDEST_KERNEL: KernelVersion = KernelVersion(6, 6);
const CAP_SYS_ADMIN: u32 = 21;
/// With their numbers, and whether `CAP_SYS_ADMIN` stands in for them.
const CAPABILITIES: [(&str, u32, bool); 4] = [
    ("CAP_NET_ADMIN", 12, false),
    ("CAP_NET_RAW", 13, false),
    ("CAP_PERFMON", 38, true),
    ("CAP_BPF", 39, true),
];

pub fn check_kernel() -> Result<()> {
    let running = KernelVersion::running()?;
    ensure!(
        running >= OLDEST_KERNEL,
        "this is Linux {running}, and xskfw needs {OLDEST_KERNEL}; boot a newer kernel"
    );
    Ok(())
}

pub fn check_privilege() -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap_or_default();
    let held = u64::from_str_radix(field.trim(), 16).unwrap_or(0);
    let has = |number: u32| held >> number & 1 != 0;
    let lacking = CAPABILITIES
        .into_iter()
        .filter(|&(_, number, implied)| !(has(number) || implied && has(CAP_SYS_ADMIN)));
    let names: Vec<_> = lacking.map(|(name, ..)| name).collect();
    ensure!(
        names.is_empty(),
        "this process lacks {}; run it as root, for example with sudo",
        names.join(", ")
    );
    Ok(())
}

/// One CPU for each worker, of which there are no more than there are queues to serve.
pub fn choose_cpus(config: &Config, queues: u32) -> Result<Vec<usize>> {
    let allowed = core_affinity::get_core_ids().context("cannot tell which CPUs this process may use")?;
    let allowed: Vec<_> = allowed.into_iter().map(|core| core.id).collect();
    for cpu in &config.cpus {
        ensure!(
            allowed.contains(cpu),
            "this process cannot run on CPU {cpu}; give --cpus some of {allowed:?}"
        );
    }
    let mut cpus = if config.cpus.is_empty() { allowed } else { config.cpus.clone() };
    cpus.truncate(config.queues.unwrap_or(queues) as usize);
    Ok(cpus)
}
