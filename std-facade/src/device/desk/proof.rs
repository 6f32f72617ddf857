//! Showing a target that we may inspect its process. A loan gives access to a whole allocation,
//! registered or not, so only such a process gets one.
//!
//! The secret is the name of a memory file. The kernel shows that name under the rule for tracing,
//! less Yama's part.

use crate::access;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::{
    fs,
    os::fd::{AsRawFd, OwnedFd},
};

const NAME_PREFIX: &str = "kvferry-devices-";

/// A process, and its descriptor of the file.
pub(super) type Place = (u32, u32);

pub(super) struct Secret {
    pub(super) value: u64,
    file: OwnedFd,
}

impl Secret {
    pub(super) fn new() -> Option<Self> {
        let value = access::random().ok()?;
        let file = memfd_create(&*format!("{NAME_PREFIX}{value}"), MFdFlags::MFD_CLOEXEC).ok()?;
        Some(Self { value, file })
    }

    pub(super) fn place(&self) -> Place {
        (std::process::id(), self.file.as_raw_fd().cast_unsigned())
    }
}

pub(super) fn read((process, descriptor): Place) -> Option<u64> {
    let path = fs::read_link(format!("/proc/{process}/fd/{descriptor}")).ok()?;
    let name = path.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
    name.strip_prefix(NAME_PREFIX)?.parse().ok()
}
