//! A child process that ends with its handle and keeps its output in memory.
//!
//! Invariant: no `unsafe` call here passes a pointer, or allocates between fork and exec.
#![allow(unsafe_code)]

use std::fs::{DirEntry, File, read_dir, read_to_string};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::wait_until;

pub struct Process {
    child: Child,
    title: String,
    stdout: File,
    stderr: File,
}

fn capture() -> Result<File> {
    let file = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?);
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(file)
}

fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().map_or(0, |metadata| metadata.len() as usize)];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

impl Process {
    /// The kernel kills the child when the calling thread ends, however that happens.
    pub(super) fn spawn(mut command: Command) -> Result<Self> {
        let (stdout, stderr) = (capture()?, capture()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let title = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let child = command.spawn().with_context(|| format!("cannot run `{title}`"))?;
        Ok(Self { child, title, stdout, stderr })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// The command and all that it has printed.
    pub fn transcript(&self) -> String {
        format!("`{}`\n{}{}", self.title, self.stdout(), self.stderr())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it has been waited for, its number may be another's.
        ensure!(self.is_running(), "already ended: {}", self.transcript());
        Ok(kill(Pid::from_raw(self.id() as i32), signal)?)
    }

    /// Stops the one thread of this name, as a debugger would, for as long as `work` takes.
    pub fn with_thread_stopped<T>(&self, name: &str, work: impl FnOnce() -> T) -> Result<T> {
        let is_named =
            |task: &DirEntry| read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name);
        let task = read_dir(format!("/proc/{}/task", self.id()))?.flatten().find(is_named);
        let thread = Pid::from_raw(task.context("no such thread")?.file_name().to_string_lossy().parse()?);
        // SAFETY: none of these requests reads or writes memory.
        let trace =
            |request| Errno::result(unsafe { libc::ptrace(request, thread.as_raw(), 0usize, 0usize) });
        trace(libc::PTRACE_SEIZE)
            .and_then(|_| trace(libc::PTRACE_INTERRUPT))
            .context("cannot trace the thread")?;
        waitpid(thread, Some(WaitPidFlag::__WALL))?;
        // A traced thread that is killed waits for its tracer, and its process with it.
        let outcome = catch_unwind(AssertUnwindSafe(work));
        trace(libc::PTRACE_DETACH)?;
        Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Waits until the process prints `word` as a whole word.
    pub fn wait_for(&mut self, word: &str) -> Result<()> {
        let said = |process: &Self| {
            (process.stdout() + &process.stderr()).split(|c: char| !c.is_alphanumeric()).any(|w| w == word)
        };
        wait_until(|| said(self) || !self.is_running());
        ensure!(said(self), "no {word:?} from {}", self.transcript());
        Ok(())
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until(|| !self.is_running());
        self.child.try_wait()?.with_context(|| format!("timed out: {}", self.transcript()))
    }

    /// Waits for success and returns the standard output.
    pub fn finish(mut self) -> Result<String> {
        let status = self.wait()?;
        ensure!(status.success(), "{status} from {}", self.transcript());
        Ok(self.stdout())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only if the child has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
