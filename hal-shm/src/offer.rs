//! How a process says where it runs, and who may reach it there.

use crate::{
    control_block,
    fault::{because, unsupported},
};
use kvferry_hal::Fault;
use nix::{errno::Errno, libc};
use serde::{Deserialize, Serialize};
use std::{fs, os::unix::fs::MetadataExt};

/// Where a process claims that its control block is. An initiator believes none of it
/// without proof.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// The version of the control block's layout.
    pub(crate) version: u64,
    /// The id of the running kernel, which all its containers share.
    pub(crate) boot_id: String,
    /// The inode of the process's pid namespace.
    pub(crate) pid_namespace: u64,
    /// Its id in that namespace.
    pub(crate) pid: u32,
    /// Its descriptor of the control block.
    pub(crate) descriptor: i32,
    /// Part of the names of its memory files.
    pub(crate) secret: u64,
}

impl Offer {
    pub(crate) fn of_this_process(descriptor: i32, secret: u64) -> Result<Self, Fault> {
        let unreadable = because("/proc is not readable");
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(&unreadable)?;
        Ok(Self {
            version: control_block::VERSION,
            boot_id: boot_id.trim().into(),
            pid_namespace: fs::metadata("/proc/self/ns/pid").map_err(&unreadable)?.ino(),
            pid: std::process::id(),
            descriptor,
            secret,
        })
    }

    /// Whether both claim to run on one kernel.
    pub(crate) fn shares_host_with(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id
    }

    pub(crate) fn check_against(&self, ours: &Self) -> Result<(), Fault> {
        let cause = if !self.shares_host_with(ours) {
            "the peer is on another host"
        } else if self.version != ours.version {
            "the peer has another version of the same-host transport; run one release at both ends"
        } else if self.pid_namespace != ours.pid_namespace {
            "the peer is in another pid namespace; let the two containers share one"
        } else {
            return Ok(());
        };
        Err(unsupported(cause))
    }
}

/// Lets every process of this user trace this one, which Yama allows only to its ancestors.
/// Without Yama it does nothing.
pub fn allow_tracing() -> Result<(), Fault> {
    // SAFETY: this option takes no pointer.
    match Errno::result(unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) }) {
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(errno) => Err(because("the kernel refuses PR_SET_PTRACER")(errno)),
    }
}
