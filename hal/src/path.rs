//! The ways that bytes can take, as users see them.

use core::fmt;

/// How the bytes of a transfer moved. If they took several paths, this is the slowest of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// Through a socket. It prints as `tcp`.
    Tcp,
    /// On one host, through a ring in shared memory, with one copy at each end. It prints as
    /// `shared-ring`.
    SharedRing,
    /// On one host, by one copy in the kernel. It prints as `cross-memory`.
    CrossMemory,
    /// On one host, by a plain copy to or from memory that the peer's engine has allocated. It
    /// prints as `shared-memory`.
    SharedMemory,
    /// From NIC to NIC. It prints as `rdma`.
    Rdma,
    /// On one host, from device to device. It prints as `device-ipc`.
    DeviceIpc,
    /// From NPU to NPU, within a host or a super pod. It prints as `hccs`.
    Hccs,
    /// Through the network ports of two NPUs. It prints as `npu-roce`.
    NpuRoce,
    /// By a transport of the program's own. It prints as this name, and counts as faster than TCP
    /// and slower than the rest.
    Other(&'static str),
}

impl Path {
    /// What it prints as.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::SharedRing => "shared-ring",
            Self::CrossMemory => "cross-memory",
            Self::SharedMemory => "shared-memory",
            Self::Rdma => "rdma",
            Self::DeviceIpc => "device-ipc",
            Self::Hccs => "hccs",
            Self::NpuRoce => "npu-roce",
            Self::Other(name) => name,
        }
    }

    /// The slower of the two.
    pub fn or_slower(self, other: Self) -> Self {
        if other.speed_rank() < self.speed_rank() { other } else { self }
    }

    fn speed_rank(self) -> u8 {
        match self {
            Self::Tcp => 0,
            Self::Other(_) => 1,
            Self::Rdma => 2,
            Self::SharedRing => 3,
            Self::CrossMemory => 4,
            Self::SharedMemory => 5,
            Self::NpuRoce => 6,
            Self::DeviceIpc => 7,
            Self::Hccs => 8,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
