//! The layout of a control block, and which lane has which hazard slot.

use crate::{
    fault::{GONE, because, unsupported},
    hazard::HazardSlot,
    liveness::LivenessWord,
    mapping::Mapping,
    region_table::SharedRegionTable,
};
use kvferry_hal::Fault;
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
};
use std::{
    fs::File,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

/// Changes with the layout or the meaning of anything in a [`ControlBlock`].
pub(crate) const VERSION: u64 = 2;
pub(crate) const LEN: u64 = size_of::<ControlBlock>() as u64;
pub(crate) const REGION_COUNT_MAX: usize = 1 << 20;
/// The most regions that one copy touches.
pub(crate) const ENTRY_COUNT_MAX: usize = 128;
const RECENT_COUNT: usize = 1 << 16;
const HAZARD_SLOT_COUNT: u32 = 4096;
/// How many used hazard slots a new lane tries before it takes a fresh one.
const REUSE_TRY_COUNT: u32 = 8;

/// Reasons to turn lanes away, as bits of [`ControlBlock::barriers`].
pub(crate) const CLOSED: u32 = 1;
pub(crate) const PAUSED: u32 = 2;
pub(crate) const OVERFULL: u32 = 4;

/// What a target shares with its initiators. It is all atomics, so zeroed memory is a valid control
/// block, and no bytes that a peer writes make it invalid.
#[repr(C)]
pub(crate) struct ControlBlock {
    pub(crate) liveness: LivenessWord,
    /// The address of this control block in the target.
    pub(crate) address: AtomicU64,
    pub(crate) owner_pid: AtomicU64,
    pub(crate) heartbeat_count: AtomicU64,
    pub(crate) barriers: AtomicU32,
    /// No hazard slot from here on has ever been taken.
    hazard_count: AtomicU32,
    next_try: AtomicU32,
    hazards: [HazardSlot<ENTRY_COUNT_MAX>; HAZARD_SLOT_COUNT as usize],
    pub(crate) region_table: SharedRegionTable<REGION_COUNT_MAX, RECENT_COUNT>,
}

/// The right to a hazard slot: a lock on that byte of the control block's file, which this
/// mapping alone keeps open. So the kernel frees it exactly when no thread of the lane's process
/// can copy any more.
pub(crate) struct HazardLock {
    pub(crate) index: u32,
    _mapping: Mapping,
}

impl ControlBlock {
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

    pub(crate) fn used_hazards(&self) -> std::ops::Range<u32> {
        0..self.hazard_count.load(Relaxed).min(HAZARD_SLOT_COUNT)
    }

    /// `file` is this control block's, opened for this call alone.
    pub(crate) fn take_hazard_slot(&self, file: File) -> Result<HazardLock, Fault> {
        let mapping = Mapping::new(&file, 1)?;
        let used = self.used_hazards();
        let tries = (0..REUSE_TRY_COUNT.min(used.end))
            .map(|_| self.next_try.fetch_add(1, Relaxed) % used.end);
        for index in tries.chain(used.end..HAZARD_SLOT_COUNT).chain(used.clone()) {
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_of(index))) {
                Ok(_) => {
                    self.hazard_count.fetch_max(index + 1, Relaxed);
                    // The slot's last lane may have been killed in mid-copy.
                    self.hazard(index).clear();
                    return Ok(HazardLock { index, _mapping: mapping });
                }
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                Err(errno) => return Err(because("the kernel refuses a file lock")(errno)),
            }
        }
        Err(unsupported("the peer has 4,096 same-host connections"))
    }
}

/// False only if it is certain that no lane has the hazard slot.
pub(crate) fn is_taken(file: &File, index: u32) -> bool {
    let mut lock = lock_of(index);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err()
        || i32::from(lock.l_type) != libc::F_UNLCK
}

fn lock_of(index: u32) -> libc::flock {
    #[expect(clippy::cast_possible_truncation, reason = "the constant is 1")]
    let l_type = libc::F_WRLCK as libc::c_short;
    libc::flock { l_type, l_whence: 0, l_start: index.into(), l_len: 1, l_pid: 0 }
}
