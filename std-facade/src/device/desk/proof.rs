//! Showing a target that we may inspect its process. A loan gives access to a whole allocation,
//! registered or not, so only such a process gets one.
//!
//! The secret is the name of a memory file. The kernel shows that name under the rule for tracing,
//! less Yama's part. The name also has the desk's address, so that no desk can pass off another's.

use crate::access;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::{
    fs,
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
};

/// A process, and its descriptor of the file.
pub(super) type Place = (u32, u32);

pub(super) struct Secret {
    pub(super) value: u64,
    file: OwnedFd,
}

impl Secret {
    pub(super) fn new(desk: SocketAddr) -> Option<Self> {
        let value = access::random().ok()?;
        let file =
            memfd_create(&*format!("{}{value}", prefix(desk)), MFdFlags::MFD_CLOEXEC).ok()?;
        Some(Self { value, file })
    }

    pub(super) fn place(&self) -> Place {
        (std::process::id(), self.file.as_raw_fd().cast_unsigned())
    }
}

pub(super) fn read(desk: SocketAddr, (process, descriptor): Place) -> Option<u64> {
    let path = fs::read_link(format!("/proc/{process}/fd/{descriptor}")).ok()?;
    let name = path.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
    name.strip_prefix(&prefix(desk))?.parse().ok()
}

fn prefix(desk: SocketAddr) -> String {
    format!("kvferry-{}-{}-", desk.ip().to_canonical(), desk.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_is_read_only_for_its_own_desk() {
        let secret = Secret::new("[::ffff:127.0.0.1]:15".parse().unwrap()).unwrap();
        let found = ["127.0.0.1:15", "127.0.0.1:1", "127.0.0.2:15"]
            .map(|desk| read(desk.parse().unwrap(), secret.place()));
        assert_eq!(found, [Some(secret.value), None, None]);
    }
}
