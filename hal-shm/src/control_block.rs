//! The layout of a control block.

use crate::{
    fault::{GONE, unsupported},
    hazard::HazardSlot,
    liveness::LivenessWord,
    region_table::SharedRegionTable,
};
use kvferry_hal::Fault;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

pub(crate) const LEN: u64 = size_of::<ControlBlock>() as u64;
pub(crate) const REGION_COUNT_MAX: usize = 1 << 20;
/// The most regions that one copy touches.
pub(crate) const ENTRY_COUNT_MAX: usize = 128;
const RECENT_COUNT: usize = 1 << 16;
/// Each lane has a hazard slot.
pub(crate) const LANE_COUNT_MAX: u32 = 4096;

/// Reasons to turn lanes away, as bits of [`ControlBlock::barriers`].
pub(crate) const CLOSED: u32 = 1;
pub(crate) const PAUSED: u32 = 2;
pub(crate) const OVERFULL: u32 = 4;

/// What a target shares with its own user's initiators. It is all atomics, so zeroed memory is a
/// valid control block, and no bytes that a peer writes make it invalid.
#[repr(C)]
pub(crate) struct ControlBlock {
    pub(crate) liveness: LivenessWord,
    /// The address of this control block in the target.
    pub(crate) address: AtomicU64,
    pub(crate) heartbeat_count: AtomicU64,
    pub(crate) barriers: AtomicU32,
    /// How many writes the target is still copying out of rings, though they were given up.
    pub(crate) abandoned_copy_count: AtomicU32,
    hazards: [HazardSlot<ENTRY_COUNT_MAX>; LANE_COUNT_MAX as usize],
    pub(crate) region_table: SharedRegionTable<REGION_COUNT_MAX, RECENT_COUNT>,
}

impl ControlBlock {
    /// Whether the target serves rings.
    pub(crate) fn is_serving(&self) -> bool {
        self.barriers.load(Relaxed) & (CLOSED | PAUSED) == 0 && self.liveness.is_alive()
    }

    /// Fails unless initiators may copy by themselves.
    pub(crate) fn admits(&self) -> Result<(), Fault> {
        match self.barriers.load(Relaxed) {
            barriers if barriers & CLOSED > 0 || !self.liveness.is_alive() => Err(GONE),
            0 => Ok(()),
            PAUSED => Err(unsupported("the peer has paused")),
            _ => Err(unsupported("the peer has had over 1,048,576 regions at once")),
        }
    }

    pub(crate) fn hazard(&self, index: u32) -> &HazardSlot<ENTRY_COUNT_MAX> {
        &self.hazards[index as usize]
    }
}
