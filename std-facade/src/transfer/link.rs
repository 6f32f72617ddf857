//! What the engine knows of each kind of lane, beyond how to drive it.

use super::Job;
use crate::{Error, error::from_fault};
use kvferry_hal::{Fault, Lane};
use kvferry_hal_tcp::Route;
use std::{fmt, sync::Arc, task::Waker, time::Instant};

/// How the bytes of a transfer moved. If they took several paths, this is the slowest of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// Through a socket. It prints as `tcp`.
    Tcp,
    /// On one host, by one copy in the kernel. It prints as `cross-memory`.
    CrossMemory,
    /// On one host, by a plain copy to or from the peer's [`Buffer`](crate::Buffer). It prints as
    /// `shared-memory`.
    SharedMemory,
    /// From NIC to NIC. It prints as `rdma`.
    Rdma,
    /// On one host, from device to device. It prints as `device-ipc`.
    DeviceIpc,
}

impl Path {
    pub(super) const SLOWEST_FIRST: [Self; 5] =
        [Self::Tcp, Self::Rdma, Self::CrossMemory, Self::SharedMemory, Self::DeviceIpc];

    #[cfg(feature = "_device")]
    pub(crate) fn or_slower(self, other: Self) -> Self {
        Self::SLOWEST_FIRST.into_iter().find(|it| [self, other].contains(it)).unwrap_or(self)
    }

    /// What it prints as.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::CrossMemory => "cross-memory",
            Self::SharedMemory => "shared-memory",
            Self::Rdma => "rdma",
            Self::DeviceIpc => "device-ipc",
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

pub(crate) trait Link: Lane + Send {
    /// That of the operation that completed last.
    fn path(&self) -> Path;

    /// How many carriers a batch of this size is worth.
    fn share_count(&self, len: u64, block_count: u64) -> u64;

    /// Whether to close it, if it has been idle from `since` on.
    fn is_stale(&self, since: Instant) -> bool;

    /// Whether it is done with its operations after a fault, and fit for others.
    fn survives_faults(&self) -> bool {
        false
    }

    /// Where to take operations that it does not support, or has no room for just now. That lane's
    /// limits are no lower.
    fn detour(&self) -> Option<Route> {
        None
    }

    /// Whether it has learnt from its last fault, and is to be given its operations again.
    fn wants_retry(&mut self) -> bool {
        false
    }

    /// How many slices it has sent again by itself, since this was last asked.
    fn take_retry_count(&mut self) -> usize {
        0
    }

    /// The operations to come are `job`'s, and `waker` is that of the task that polls it.
    fn begin(&mut self, _job: &Arc<Job>, _waker: &Waker) {}

    /// The error for the fault that it has just given.
    fn explain(&mut self, fault: Fault) -> Error {
        from_fault(fault)
    }
}
