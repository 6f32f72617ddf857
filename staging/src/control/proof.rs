//! Showing a target that we may inspect its process. An import gives access to a whole allocation,
//! registered or not, so only such a process gets one.
//!
//! The secret is the name of a memory file. The kernel shows that name under the rule for tracing,
//! less Yama's part. The name also has the control channel's address, so that no channel can pass
//! off another's secret.

use kvferry_os::access;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::{
    fs,
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
};

/// A process, and its fd of the file.
pub(crate) type ProcessFd = (u32, u32);

pub(crate) struct Secret {
    pub(crate) value: u64,
    file: OwnedFd,
}

impl Secret {
    pub(crate) fn new(address: SocketAddr) -> Option<Self> {
        let value = access::random().ok()?;
        let file =
            memfd_create(&*format!("{}{value}", prefix(address)), MFdFlags::MFD_CLOEXEC).ok()?;
        Some(Self { value, file })
    }

    pub(crate) fn process_fd(&self) -> ProcessFd {
        (std::process::id(), self.file.as_raw_fd().cast_unsigned())
    }
}

pub(crate) fn read(address: SocketAddr, (process, fd): ProcessFd) -> Option<u64> {
    let path = fs::read_link(format!("/proc/{process}/fd/{fd}")).ok()?;
    let name = path.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
    name.strip_prefix(&prefix(address))?.parse().ok()
}

fn prefix(address: SocketAddr) -> String {
    format!("kvferry-{}-{}-", address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_is_read_only_for_its_own_channel() {
        let secret = Secret::new("[::ffff:127.0.0.1]:15".parse().unwrap()).unwrap();
        let found = ["127.0.0.1:15", "127.0.0.1:1", "127.0.0.2:15"]
            .map(|address| read(address.parse().unwrap(), secret.process_fd()));
        assert_eq!(found, [Some(secret.value), None, None]);
    }
}
