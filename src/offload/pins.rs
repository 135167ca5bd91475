//! The folder in bpffs that keeps the programs attached and the flows known while no process runs.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::link::{Hook, Link, count_programs};

const USUAL_MOUNT: &str = "/sys/fs/bpf";

/// Only one process holds a folder at a time.
pub struct Pins {
    folder: PathBuf,
    lock: File,
}

fn is_bpffs(path: &Path) -> bool {
    let existing = path.ancestors().find_map(|path| statfs(path).ok());
    existing.is_some_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn link_pin(folder: &Path, ifindex: u32, hook: Hook) -> PathBuf {
    folder.join("links").join(format!("{ifindex}-{hook}"))
}

impl Pins {
    /// Makes the folder if need be.
    pub fn claim(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder)?;
        if !is_bpffs(&folder) && folder.starts_with(USUAL_MOUNT) {
            mount(Some("bpf"), USUAL_MOUNT, Some("bpf"), MsFlags::empty(), Some("mode=700"))
                .with_context(|| format!("cannot mount the BPF file system on {USUAL_MOUNT}"))?;
        }
        let shown = folder.display();
        ensure!(
            is_bpffs(&folder),
            "paths.pins is {shown}, which is not on a BPF file system; choose a folder under {USUAL_MOUNT}"
        );
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {shown}"))?;
        let lock = File::open(&folder).with_context(|| format!("cannot open {shown}"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { folder, lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "xskfw is running with its pins in {shown}; stop it first, or give another instance \
                 its own paths.pins and paths.run"
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {shown}")),
        }
    }

    /// Whether programs that were pinned here are still attached.
    pub fn hold_ports(folder: &Path) -> bool {
        entries(&folder.join("links")).is_ok_and(|links| !links.is_empty())
    }

    /// Whether a device has tcx programs besides those that are pinned here. They are counted, since asking
    /// whose a program is takes `CAP_SYS_ADMIN`.
    pub fn share_device(folder: &Path, ifindex: u32) -> io::Result<bool> {
        let is_shared = |hook| {
            let is_ours = || Link::open_on(&link_pin(folder, ifindex, hook), ifindex).is_some();
            count_programs(ifindex, hook).map(|count| count > 1 || (count == 1 && !is_ours()))
        };
        Ok(is_shared(Hook::Ingress)? || is_shared(Hook::Egress)?)
    }

    /// False if the file system goes with this process, as one does that was mounted under `ip netns exec`.
    pub fn outlive_this_process(&self) -> bool {
        let Ok(device) = self.lock.metadata().map(|folder| folder.dev()) else { return true };
        let own = PathBuf::from(format!("/proc/{}", std::process::id()));
        let processes = entries(Path::new("/proc")).unwrap_or_default().into_iter();
        let others = processes.filter(|process| *process != own && !process.is_symlink());
        let mount = format!(" 0:{} ", libc::minor(device));
        others.flat_map(|process| entries(&process.join("task")).unwrap_or_default()).any(|thread| {
            fs::read_to_string(thread.join("mountinfo")).is_ok_and(|mounts| mounts.contains(&mount))
        })
    }

    /// A name for the helper veth pair that no other instance on this host has.
    pub fn helper_names(&self) -> [String; 2] {
        let mut checksum = flate2::Crc::new();
        checksum.update(self.folder.as_os_str().as_encoded_bytes());
        ["k", "w"].map(|end| format!("xskfw{:08x}{end}", checksum.sum()))
    }

    pub(super) fn map(&self, name: &str) -> PathBuf {
        self.folder.join("maps").join(name)
    }

    pub(super) fn link(&self, ifindex: u32, hook: Hook) -> PathBuf {
        link_pin(&self.folder, ifindex, hook)
    }

    pub(super) fn make_room(&self) -> io::Result<()> {
        ["maps", "links"].into_iter().try_for_each(|part| fs::create_dir_all(self.folder.join(part)))
    }

    /// Detaches and unpins every link but those in `keep`. Returns the devices that they were on.
    pub(super) fn remove_links(&self, keep: &[PathBuf]) -> io::Result<Vec<u32>> {
        let mut devices = Vec::new();
        for pin in entries(&self.folder.join("links"))?.into_iter().filter(|pin| !keep.contains(pin)) {
            let link = Link::open(&pin)?;
            devices.push(link.ifindex()?);
            link.detach()?;
            fs::remove_file(pin)?;
        }
        devices.retain(|&ifindex| ifindex != 0);
        devices.sort();
        devices.dedup();
        Ok(devices)
    }

    /// Detaches everything and forgets the flows. Returns the devices that were freed.
    pub fn remove(self) -> io::Result<Vec<u32>> {
        let devices = self.remove_links(&[])?;
        entries(&self.folder.join("maps"))?.into_iter().try_for_each(fs::remove_file)?;
        Ok(devices)
    }
}

impl Drop for Pins {
    /// Only empty folders can be removed, so this tidies up after a failed start or a detach, and no more.
    fn drop(&mut self) {
        for folder in [self.folder.join("maps"), self.folder.join("links"), self.folder.clone()] {
            let _ = fs::remove_dir(folder);
        }
    }
}
