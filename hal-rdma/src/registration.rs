//! Memory that one NIC may reach.

use crate::{handle::Handle, nic::Nic, sys::*};
use kvferry_core::address::Span;
use kvferry_hal::{Fault, FaultKind};
use std::{os::fd::RawFd, sync::Arc};

pub(crate) const REMOTE_ACCESS: u32 = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

/// Once it is dropped, the NIC no longer touches the memory, for us or for a peer.
pub(crate) struct Registration {
    nic: Arc<Nic>,
    handle: Handle<ibv_mr>,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
}

impl Registration {
    /// `access` is what to allow besides local reads and writes.
    pub(crate) fn new(nic: &Arc<Nic>, span: Span, access: u32) -> Result<Self, Fault> {
        let (register, access) = (nic.verbs.ibv_reg_mr_iova2, access | IBV_ACCESS_LOCAL_WRITE);
        // SAFETY: the domain is alive, and the kernel checks the range.
        Self::made(nic, unsafe {
            register(nic.domain.raw(), span.start, span.len, span.start, access)
        })
    }

    /// As `new`, for device memory that a dma-buf holds from the address `start` on.
    pub(crate) fn of_dma_buf(
        nic: &Arc<Nic>,
        span: Span,
        access: u32,
        (file, start): (RawFd, u64),
    ) -> Result<Self, Fault> {
        let old = Fault::new(FaultKind::Unsupported, "libibverbs is too old for dma-buf");
        let (register, access) =
            (nic.verbs.ibv_reg_dmabuf_mr.ok_or(old)?, access | IBV_ACCESS_LOCAL_WRITE);
        let offset = span.start - start;
        // SAFETY: the domain is alive, and the kernel checks the range.
        Self::made(nic, unsafe {
            register(nic.domain.raw(), offset, span.len, span.start, file, access)
        })
    }

    fn made(nic: &Arc<Nic>, region: *mut ibv_mr) -> Result<Self, Fault> {
        let handle = Handle::made(region, "the NIC does not take the memory")?;
        // SAFETY: the library has just made the registration and filled it in.
        let ibv_mr { lkey: local_key, rkey: remote_key, .. } = unsafe { *handle.raw() };
        Ok(Self { nic: nic.clone(), handle, local_key, remote_key })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            return;
        }
        // SAFETY: we own the registration. With no memory window bound to it, this fails only on a
        // device that is gone.
        unsafe { (self.nic.verbs.ibv_dereg_mr)(self.handle.raw()) };
    }
}
