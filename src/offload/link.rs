//! BPF links. libbpf-rs has no call for tcx, nor one that chooses XDP's mode.
//!
//! Invariant: each call passes descriptors that are borrowed, and structures that outlive it.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libbpf_rs::libbpf_sys as sys;
use strum::Display;

/// Where on a device a program runs. The names are those of the pins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Hook {
    Xdp,
    /// For a driver without XDP of its own.
    GenericXdp,
    Ingress,
    Egress,
}

/// It detaches when it is dropped, unless it is pinned.
pub struct Link(OwnedFd);

fn checked(code: i32) -> io::Result<i32> {
    if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(code) }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// How many programs are on a device's tcx hook; none if the device is gone.
pub(super) fn count_programs(ifindex: u32, hook: Hook) -> io::Result<u32> {
    let kind = if hook == Hook::Ingress { sys::BPF_TCX_INGRESS } else { sys::BPF_TCX_EGRESS };
    let sz = size_of::<sys::bpf_prog_query_opts>() as _;
    let mut query = sys::bpf_prog_query_opts { sz, ..Default::default() };
    // SAFETY: see the invariant. Given no arrays, the call writes only into `query`.
    match checked(unsafe { sys::bpf_prog_query_opts(ifindex as i32, kind, &mut query) }) {
        // SAFETY: both parts of the union are names for the count.
        Ok(_) => Ok(unsafe { query.__bindgen_anon_1.count }),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENOENT)) => Ok(0),
        Err(error) => Err(error),
    }
}

impl Link {
    pub(super) fn attach(program: BorrowedFd, ifindex: u32, hook: Hook) -> io::Result<Self> {
        // First at ingress and last at egress, so that other tc programs see untranslated packets.
        let (kind, flags) = match hook {
            Hook::Xdp => (sys::BPF_XDP, sys::XDP_FLAGS_DRV_MODE),
            Hook::GenericXdp => (sys::BPF_XDP, sys::XDP_FLAGS_SKB_MODE),
            Hook::Ingress => (sys::BPF_TCX_INGRESS, sys::BPF_F_BEFORE),
            Hook::Egress => (sys::BPF_TCX_EGRESS, sys::BPF_F_AFTER),
        };
        let sz = size_of::<sys::bpf_link_create_opts>() as _;
        let options = sys::bpf_link_create_opts { sz, flags, ..Default::default() };
        // SAFETY: see the invariant; the call returns a new descriptor, which nothing else owns.
        unsafe {
            let fd = checked(sys::bpf_link_create(program.as_raw_fd(), ifindex as i32, kind, &options))?;
            Ok(Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    pub(super) fn open(pin: &Path) -> io::Result<Self> {
        let pin = c_path(pin)?;
        // SAFETY: see the invariant; the call returns a new descriptor, which nothing else owns.
        unsafe { Ok(Self(OwnedFd::from_raw_fd(checked(sys::bpf_obj_get(pin.as_ptr()))?))) }
    }

    pub(super) fn pin(&self, path: &Path) -> io::Result<()> {
        let path = c_path(path)?;
        // SAFETY: see the invariant.
        checked(unsafe { sys::bpf_obj_pin(self.0.as_raw_fd(), path.as_ptr()) }).map(drop)
    }

    /// The pinned link, if it is still on this device.
    pub(super) fn open_on(pin: &Path, ifindex: u32) -> Option<Self> {
        Self::open(pin).ok().filter(|link| link.ifindex().is_ok_and(|attached| attached == ifindex))
    }

    /// The device that it is attached to; zero once that is gone.
    pub(super) fn ifindex(&self) -> io::Result<u32> {
        let (mut info, mut len) = (sys::bpf_link_info::default(), size_of::<sys::bpf_link_info>() as u32);
        // SAFETY: see the invariant. The parts of the union for XDP and for tcx both start with the index.
        unsafe {
            checked(sys::bpf_link_get_info_by_fd(self.0.as_raw_fd(), &mut info, &mut len))?;
            Ok(info.__bindgen_anon_1.xdp.ifindex)
        }
    }

    /// Swaps the program between two packets.
    pub(super) fn replace_program(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: see the invariant; the options may be null.
        checked(unsafe { sys::bpf_link_update(self.0.as_raw_fd(), program.as_raw_fd(), std::ptr::null()) })
            .map(drop)
    }

    /// Detaches at once, whoever else holds the link.
    pub(super) fn detach(&self) -> io::Result<()> {
        // SAFETY: see the invariant.
        checked(unsafe { sys::bpf_link_detach(self.0.as_raw_fd()) }).map(drop)
    }
}
