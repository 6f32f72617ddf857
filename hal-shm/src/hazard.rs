//! How a lane shows the target which regions it is copying.
//!
//! The lane shows the regions and then checks that they are listed. The target unlists a region
//! and then looks at the hazard slots. Each has a full fence between its two steps, so one of them
//! sees the other. A count of users would not do, since nobody could take back the share of a lane
//! that was killed.
//!
//! A write's fencing token is shown and checked in the same way. A read checks its token
//! afterwards, so that a frozen reader delays no revocation.
//!
//! The loom models compile this very file, so it uses nothing of this crate but `sync`.

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};
use kvferry_core::address::Direction;

/// What one lane is copying. Written by one lane at a time.
#[repr(C, align(128))]
pub(crate) struct HazardSlot<const ENTRY_COUNT_MAX: usize> {
    /// The bytes that all its lanes have moved, by direction.
    pub(crate) moved: [AtomicU64; 2],
    /// For the proof that the lane's peer is the owner of this control block.
    pub(crate) challenge: AtomicU64,
    /// While the slot shows entries: the address of its write's fencing word, or zero.
    pub(crate) fencing_token: AtomicU64,
    pub(crate) entry_count: AtomicU32,
    /// Entries of the region table.
    pub(crate) entries: [AtomicU32; ENTRY_COUNT_MAX],
}

impl<const ENTRY_COUNT_MAX: usize> HazardSlot<ENTRY_COUNT_MAX> {
    /// Shows `entries` and `fencing_token`, and runs `copy` if `may_copy` then still agrees.
    pub(crate) fn while_showing<T, E>(
        &self,
        entries: impl Iterator<Item = u32>,
        fencing_token: u64,
        may_copy: impl FnOnce() -> Result<(), E>,
        copy: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        // Release, on every store: a target that sees any of them sees the previous copy over.
        let mut count = 0;
        for entry in entries {
            self.entries[count as usize].store(entry, Ordering::Release);
            count += 1;
        }
        self.fencing_token.store(fencing_token, Ordering::Release);
        self.entry_count.store(count, Ordering::Release);
        fence(Ordering::SeqCst);
        let result = may_copy().and_then(|()| copy());
        self.clear();
        result
    }

    pub(crate) fn clear(&self) {
        self.entry_count.store(0, Ordering::Release);
    }

    pub(crate) fn count(&self, direction: Direction, len: u64) {
        self.moved[direction as usize].fetch_add(len, Ordering::Relaxed);
    }

    /// Whether it shows an entry that `is_wanted`. To be asked after [`before_looking`].
    pub(crate) fn shows(&self, is_wanted: impl Fn(u32) -> bool) -> bool {
        let count = self.entry_count.load(Ordering::Acquire);
        self.entries
            .iter()
            .take(count as usize)
            .any(|entry| is_wanted(entry.load(Ordering::Acquire)))
    }

    /// Whether it writes under a fencing word that `is_wanted`. Ask after [`before_looking`].
    pub(crate) fn writes_under(&self, is_wanted: impl Fn(u64) -> bool) -> bool {
        self.entry_count.load(Ordering::Acquire) > 0
            && is_wanted(self.fencing_token.load(Ordering::Acquire))
    }
}

/// Whether the fencing `word` still has `value`, and so had it throughout the earlier reads.
pub(crate) fn is_current(word: &AtomicU64, value: u64) -> bool {
    fence(Ordering::Acquire);
    word.load(Ordering::Relaxed) == value
}

/// The target's memory fence, between turning lanes away and looking at their hazard slots.
pub(crate) fn before_looking() {
    fence(Ordering::SeqCst);
}
