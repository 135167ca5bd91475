//! The running kernel's version and modules.

use std::path::PathBuf;
use std::{fmt, fs, io};

use nix::sys::utsname::uname;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelVersion(pub u32, pub u32);

impl KernelVersion {
    pub fn running() -> io::Result<Self> {
        let release = release()?;
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok());
        match (numbers.next(), numbers.next()) {
            (Some(major), Some(minor)) => Ok(Self(major, minor)),
            _ => Err(io::Error::other(format!("the kernel release {release:?} holds no version"))),
        }
    }
}

impl fmt::Display for KernelVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

fn release() -> io::Result<String> {
    Ok(uname()?.release().to_string_lossy().into_owned())
}

/// A part of the kernel that a question to it would load.
pub(super) struct Module {
    /// None unless it is known to be loadable; what is built in or unknown is always asked.
    when_loaded: Option<PathBuf>,
}

impl Module {
    pub fn new(name: &str) -> Self {
        let index =
            release().and_then(|release| fs::read_to_string(format!("/lib/modules/{release}/modules.dep")));
        let loadable = index.is_ok_and(|index| index.contains(&format!("/{name}.ko")));
        let modules = PathBuf::from("/sys/module");
        Self { when_loaded: (loadable && modules.exists()).then(|| modules.join(name)) }
    }

    pub fn is_in_use(&self) -> bool {
        self.when_loaded.as_ref().is_none_or(|path| path.exists())
    }
}
