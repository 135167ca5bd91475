//! One machine of a lab.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Sender, bounded};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use super::{Process, wait_until};

type Launch = (Command, Sender<Result<Process>>);

/// Network and mount namespaces with their own /sys, bpffs and /run.
///
/// They have no name and no process holds them, so they go when this process does.
pub struct Host {
    network: File,
    mounts: File,
    /// To the thread that made the namespaces, which is the parent of all that runs in them.
    launches: Sender<Launch>,
}

fn isolate_this_thread() -> Result<(File, File)> {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
        .context("cannot make a network namespace; run this as root, for example with sudo")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    for (kind, target) in [("sysfs", "/sys"), ("bpf", "/sys/fs/bpf"), ("tmpfs", "/run")] {
        mount(Some(kind), target, Some(kind), MsFlags::empty(), None::<&str>)
            .with_context(|| format!("cannot mount {kind} on {target}"))?;
    }
    Ok((File::open("/proc/thread-self/ns/net")?, File::open("/proc/thread-self/ns/mnt")?))
}

fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

impl Host {
    pub fn new() -> Result<Self> {
        let (launches, requests) = bounded::<Launch>(0);
        let (report, made) = bounded(1);
        thread::spawn(move || {
            // Nothing is launched unless this succeeds, and nobody listens once the host is dropped.
            let _ = report.send(isolate_this_thread());
            for (command, reply) in requests {
                let _ = reply.send(Process::spawn(command));
            }
        });
        let (network, mounts) = made.recv()??;
        let host = Self { network, mounts, launches };
        host.run("ip link set lo up").context("the lab needs `ip`, from the iproute2 package")?;
        Ok(host)
    }

    /// One that neither filters by reverse path nor waits to use an IPv6 address, whatever the machine does.
    pub(super) fn bare() -> Result<Self> {
        let host = Self::new()?;
        let keys = ["ipv4.conf.all.rp_filter", "ipv4.conf.default.rp_filter", "ipv6.conf.default.accept_dad"];
        keys.into_iter().try_for_each(|key| host.sysctl(key, 0)).map(|()| host)
    }

    pub(super) fn forward(&self) -> Result<()> {
        ["ipv4.ip_forward", "ipv6.conf.all.forwarding"].into_iter().try_for_each(|key| self.sysctl(key, 1))
    }

    pub fn wait_for_carrier(&self, name: &str) -> Result<()> {
        let is_up =
            || self.read(&format!("/sys/class/net/{name}/operstate")).is_ok_and(|state| state == "up\n");
        ensure!(wait_until(is_up), "{name} has no carrier");
        Ok(())
    }

    /// What `ip link set DEVICE netns` takes.
    pub fn network_path(&self) -> String {
        path_of(&self.network)
    }

    /// A prefix that runs a command here from any shell.
    pub fn nsenter(&self) -> String {
        format!("nsenter --net={} --mount={} --wd=.", self.network_path(), path_of(&self.mounts))
    }

    pub fn spawn(&self, mut command: Command) -> Result<Process> {
        let path = env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin")).env("LC_ALL", "C");
        let (reply, outcome) = bounded(1);
        self.launches.send((command, reply)).ok().context("the host's thread has ended")?;
        outcome.recv()?
    }

    /// Starts one command, written as for a shell.
    pub fn start(&self, command: &str) -> Result<Process> {
        self.shell(&format!("exec {command}"))
    }

    /// Runs a shell script, which stops at its first failure, and returns its output.
    pub fn run(&self, script: &str) -> Result<String> {
        self.shell(script)?.finish()
    }

    pub fn succeeds(&self, script: &str) -> Result<bool> {
        Ok(self.shell(script)?.wait()?.success())
    }

    fn shell(&self, script: &str) -> Result<Process> {
        let mut command = Command::new("sh");
        command.args(["-ec", script]);
        self.spawn(command)
    }

    /// Runs `work` on a thread inside the host. Sockets and threads that it makes stay there.
    pub fn enter<T: Send, E: Into<anyhow::Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send,
    ) -> Result<T> {
        let inside = || {
            unshare(CloneFlags::CLONE_FS)?;
            setns(&self.network, CloneFlags::CLONE_NEWNET)?;
            setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
            work().map_err(Into::into)
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn read(&self, path: &str) -> Result<String> {
        self.enter(|| fs::read_to_string(path)).with_context(|| format!("cannot read {path}"))
    }

    /// Only /run and /sys are the host's own.
    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        self.enter(|| fs::write(path, text)).with_context(|| format!("cannot write {path}"))
    }

    /// Sets a key under `net.`, such as `ipv4.ip_forward`.
    pub fn sysctl(&self, key: &str, value: impl ToString) -> Result<()> {
        self.write(&format!("/proc/sys/net/{}", key.replace('.', "/")), &value.to_string())
    }
}
