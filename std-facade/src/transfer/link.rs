//! What the engine knows of each kind of lane, beyond how to drive it.

use crate::{Error, error::from_fault};
use kvferry_hal::{Fault, Lane};
use kvferry_hal_tcp::{Route, TcpLane};
use std::{
    fmt,
    time::{Duration, Instant},
};

/// Below this much for each carrier, a helper costs more than it brings.
const TCP_SHARE_LEN_MIN: u64 = 4 << 20;
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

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
}

impl Path {
    pub(super) const SLOWEST_FIRST: [Self; 4] =
        [Self::Tcp, Self::Rdma, Self::CrossMemory, Self::SharedMemory];

    /// What it prints as.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::CrossMemory => "cross-memory",
            Self::SharedMemory => "shared-memory",
            Self::Rdma => "rdma",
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

    /// Where to take operations that it does not support. That lane's limits are no lower.
    fn detour(&self) -> Option<Route> {
        None
    }

    /// As [`Terms::may_stage`](super::Terms::may_stage), for the operations to come.
    fn allow_staging(&mut self, _: bool) {}

    /// The error for the fault that it has just given.
    fn explain(&mut self, fault: Fault) -> Error {
        from_fault(fault)
    }
}

impl Link for TcpLane {
    fn path(&self) -> Path {
        Path::Tcp
    }

    fn share_count(&self, len: u64, _: u64) -> u64 {
        len / TCP_SHARE_LEN_MIN
    }

    fn is_stale(&self, since: Instant) -> bool {
        since.elapsed() >= TCP_IDLE_TIMEOUT
    }
}
