//! A completion queue, and sleeping on it.

use crate::{
    handle::{Handle, check},
    nic::Nic,
    sys::*,
};
use kvferry_hal::{Fault, FaultKind, Wait};
use nix::libc;
use std::{ptr, sync::Arc};

const POLL_COUNT_MAX: u8 = 16;

pub(crate) struct Completions {
    pub(crate) queue: Handle<ibv_cq>,
    /// The header's inline functions have no symbol, and call through this table.
    operations: ibv_context_ops,
    channel: Channel,
}

struct Channel {
    nic: Arc<Nic>,
    handle: Handle<ibv_comp_channel>,
    fd: i32,
}

impl Completions {
    pub(crate) fn new(nic: &Arc<Nic>, len: u32) -> Result<Self, Fault> {
        let (channel, create) = (Channel::new(nic)?, nic.verbs.ibv_create_cq);
        // SAFETY: the context and the channel outlive the queue.
        let queue =
            unsafe { create(nic.context.raw(), len, ptr::null_mut(), channel.handle.raw(), 0) };
        let queue = Handle::made(queue, "the NIC has no completion queue to spare")?;
        Ok(Self { queue, operations: nic.operations(), channel })
    }

    /// Gives `retire` the id of each request that has succeeded, up to the first that has failed.
    pub(crate) fn poll(&self, mut retire: impl FnMut(u64)) -> Result<(), Fault> {
        let mut entries = [ibv_wc::default(); POLL_COUNT_MAX as usize];
        // SAFETY: the queue is alive, and `entries` has that many.
        let poll = |poll: PollCq| unsafe {
            poll(self.queue.raw(), POLL_COUNT_MAX.into(), entries.as_mut_ptr())
        };
        let count = self.operations.poll_cq.map(poll).and_then(|count| usize::try_from(count).ok());
        let count = count.ok_or(Fault::new(FaultKind::Disconnected, "the NIC has failed"))?;
        entries[..count]
            .iter()
            .try_for_each(|entry| outcome(entry.status).map(|()| retire(entry.wr_id)))
    }

    /// Makes [`event`](Self::event) happen at the next completion, and not for earlier ones.
    pub(crate) fn arm(&self) -> Result<(), Fault> {
        let (verbs, mut queue, mut context) =
            (self.channel.nic.verbs, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and the queue are alive, and the two results are valid to write.
        let code = unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.handle.raw(), &mut queue, &mut context) == 0
            {
                // Destroying the queue waits until every event is acknowledged.
                (verbs.ibv_ack_cq_events)(self.queue.raw(), 1);
            }
            self.operations.req_notify_cq.map_or(libc::ENOSYS, |ask| ask(self.queue.raw(), 0))
        };
        check(code, "the NIC does not announce completions")
    }

    pub(crate) fn event(&self) -> Wait {
        Wait::readable(self.channel.fd)
    }
}

fn outcome(status: u32) -> Result<(), Fault> {
    let (kind, cause) = match status {
        IBV_WC_SUCCESS => return Ok(()),
        IBV_WC_REM_ACCESS_ERR => (FaultKind::Refused, "the peer's NIC denies access to a range"),
        IBV_WC_LOC_PROT_ERR => {
            (FaultKind::BadLocalMemory, "a local buffer was unregistered in use")
        }
        IBV_WC_RETRY_EXC_ERR => (FaultKind::Disconnected, "the peer's NIC does not answer"),
        IBV_WC_WR_FLUSH_ERR => (FaultKind::Disconnected, "our NIC has shut the queue pair down"),
        _ => (FaultKind::Disconnected, "a work request failed; do the two ends' MTUs differ?"),
    };
    Err(Fault::new(kind, cause))
}

impl Drop for Completions {
    fn drop(&mut self) {
        if self.queue.is_inherited() {
            return;
        }
        // SAFETY: each queue pair keeps its completion queue alive, so none is left.
        unsafe { (self.channel.nic.verbs.ibv_destroy_cq)(self.queue.raw()) };
    }
}

impl Channel {
    fn new(nic: &Arc<Nic>) -> Result<Self, Fault> {
        // SAFETY: the context outlives the channel.
        let channel = unsafe { (nic.verbs.ibv_create_comp_channel)(nic.context.raw()) };
        let handle = Handle::made(channel, "the NIC has no completion channel to spare")?;
        // SAFETY: the library has just made the channel and filled it in.
        let fd = unsafe { (*handle.raw()).fd };
        // SAFETY: the fd is the channel's, and so open, which is all that this needs.
        unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) };
        Ok(Self { nic: nic.clone(), handle, fd })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            return;
        }
        // SAFETY: the channel's one completion queue is already destroyed.
        unsafe { (self.nic.verbs.ibv_destroy_comp_channel)(self.handle.raw()) };
    }
}
