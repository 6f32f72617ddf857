//! Posting chains without overrunning a queue pair.

use crate::{chain::Chain, completions::Completions, nic::Nic, queue_pair::QueuePair};
use kvferry_core::address::word;
use kvferry_hal::Fault;
use std::sync::Arc;

const DEPTH_MAX: u32 = 1024;
const PART_COUNT_MAX: u32 = 4;
/// The most queue pairs of one rail.
pub(crate) const PAIR_COUNT_MAX: u32 = 8;

/// The queue pairs of one rail, which share a completion queue.
pub(crate) struct SendQueues {
    pub(crate) all: Vec<SendQueue>,
    pub(crate) completions: Arc<Completions>,
    pub(crate) part_count_max: u32,
}

/// One queue pair's requests complete in order, so each is known by how many were posted up to it.
pub(crate) struct SendQueue {
    pub(crate) pair: QueuePair,
    pub(crate) posted_count: u64,
    pub(crate) retired_count: u64,
    /// Its position among the rail's.
    index: u32,
    depth: u32,
}

impl SendQueues {
    /// Makes `count` queue pairs, but at least one and at most [`PAIR_COUNT_MAX`].
    pub(crate) fn new(nic: &Arc<Nic>, count: usize) -> Result<Self, Fault> {
        let count = count.try_into().unwrap_or(u32::MAX).clamp(1, PAIR_COUNT_MAX);
        let limits = &nic.limits;
        let depth = DEPTH_MAX.min(limits.max_qp_wr).min(limits.max_cqe / count);
        let part_count_max = PART_COUNT_MAX.min(limits.max_sge).min(limits.max_sge_rd.max(1));
        // After an error, every request has a completion.
        let completions = Arc::new(Completions::new(nic, depth * count)?);
        let make = |index| {
            let pair = QueuePair::new(nic, completions.clone(), depth, part_count_max)?;
            Ok(SendQueue { pair, posted_count: 0, retired_count: 0, index, depth })
        };
        let all: Vec<_> = (0..count).map(make).collect::<Result<_, Fault>>()?;
        QueuePair::initialize_together(nic, all.iter().map(|it| &it.pair), false)?;
        Ok(Self { all, completions, part_count_max })
    }

    pub(crate) fn reap(&mut self) -> Result<(), Fault> {
        let spread = u64::from(PAIR_COUNT_MAX);
        self.completions.poll(|id| self.all[word(id % spread)].retired_count = id / spread)
    }

    /// How many requests have retired on all the queue pairs.
    pub(crate) fn retired_count(&self) -> u64 {
        self.all.iter().map(|it| it.retired_count).sum()
    }
}

impl SendQueue {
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
            // The completion's id tells `reap` both the queue pair and its count.
            let id = self.posted_count * u64::from(PAIR_COUNT_MAX) + u64::from(self.index);
            // SAFETY: the list was just made, and the caller keeps its memory free for the NIC.
            unsafe { self.pair.post(chain.take(count, id)) }?;
        }
        Ok(chain.len() == 0)
    }
}
