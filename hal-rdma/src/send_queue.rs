//! Posting chains without overrunning a queue pair.

use crate::{chain::Chain, completions::Completions, nic::Nic, queue_pair::QueuePair};
use kvferry_hal::Fault;
use std::sync::Arc;

const DEPTH_MAX: u32 = 1024;
const PART_COUNT_MAX: u32 = 4;

/// Requests complete in order, so each is known by how many were posted up to it.
pub(crate) struct SendQueue {
    pub(crate) pair: QueuePair,
    pub(crate) part_count_max: u32,
    pub(crate) posted_count: u64,
    pub(crate) retired_count: u64,
    depth: u32,
}

impl SendQueue {
    pub(crate) fn new(nic: &Arc<Nic>) -> Result<Self, Fault> {
        let limits = &nic.limits;
        let depth = DEPTH_MAX.min(limits.max_qp_wr).min(limits.max_cqe);
        let part_count_max = PART_COUNT_MAX.min(limits.max_sge).min(limits.max_sge_rd.max(1));
        // After an error, every request has a completion.
        let completions = Arc::new(Completions::new(nic, depth)?);
        let pair = QueuePair::new(nic, completions, depth, part_count_max)?;
        Ok(Self { pair, part_count_max, posted_count: 0, retired_count: 0, depth })
    }

    /// Posts as much of `chain` as leaves room for `spare_count` more. True if that is all of it.
    ///
    /// # Safety
    /// The chain's local memory must be free for the NIC to use until it retires or we are dropped.
    pub(crate) unsafe fn post(
        &mut self,
        chain: &mut Chain,
        spare_count: u64,
    ) -> Result<bool, Fault> {
        let used = self.posted_count - self.retired_count + spare_count;
        let room = u64::from(self.depth).saturating_sub(used);
        let count = chain.len().min(room.try_into().unwrap_or(0));
        if count > 0 {
            self.posted_count += count as u64;
            // SAFETY: the list was just made, and the caller keeps its memory free for the NIC.
            unsafe { self.pair.post(chain.take(count, self.posted_count)) }?;
        }
        Ok(chain.len() == 0)
    }

    pub(crate) fn reap(&mut self) -> Result<(), Fault> {
        self.pair.completions.poll(|id| self.retired_count = id)
    }
}
