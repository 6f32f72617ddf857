//! How the two ends of a ring hand slots to each other, sleep, and give a write up.
//!
//! The initiator counts the requests that it has submitted, and the target those that it has
//! served. Either end may find any value here, since the other is not trusted, so no count is used
//! as an index without a remainder.
//!
//! The loom models compile this very file, so it uses nothing of this crate but `sync`.

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};

/// The bits of [`RingHeader::write_state`].
const COPYING: u32 = 1;
const ABORTED: u32 = 2;
/// The initiator has raised the control block's `abandoned_copy_count`, and the target lowers it
/// when the running copy ends.
const COUNTED: u32 = 4;

/// The start of a ring. It is all atomics, so any bytes are a valid header.
#[repr(C)]
pub(crate) struct RingHeader<const SLOT_COUNT: usize> {
    /// Counts the requests that it has put into slots.
    pub(crate) initiator: End,
    /// Counts the requests that it has served.
    pub(crate) target: End,
    /// The answer to the request in each slot.
    pub(crate) statuses: [AtomicU64; SLOT_COUNT],
    pub(crate) write_state: AtomicU32,
}

/// What one end shows the other. It has a cache line to itself, since the other end spins on it.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct End {
    count: AtomicU32,
    is_asleep: AtomicU32,
}

impl End {
    /// How many slots this end has handed over. All that it did to them is visible afterwards.
    pub(crate) fn count(&self) -> u32 {
        // Acquire: pairs with the store in `publish`.
        self.count.load(Ordering::Acquire)
    }

    /// Hands over the slots up to `count`. Gives whether the `other` end must be woken.
    pub(crate) fn publish(&self, count: u32, other: &Self) -> bool {
        self.count.store(count, Ordering::Release);
        // Pairs with the fence in `may_sleep`: one of the two ends sees the other's store.
        fence(Ordering::SeqCst);
        other.is_asleep.load(Ordering::Relaxed) > 0
            && other.is_asleep.swap(0, Ordering::Relaxed) > 0
    }

    /// Whether the `other` end's count is still `seen`. If so, that end wakes this one at its next
    /// change.
    pub(crate) fn may_sleep(&self, other: &Self, seen: u32) -> bool {
        self.is_asleep.swap(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        other.count() == seen
    }
}

impl<const SLOT_COUNT: usize> RingHeader<SLOT_COUNT> {
    /// Runs the target's `copy` into its own memory, unless the initiator has aborted. Also gives
    /// whether the initiator has set [`COUNTED`] meanwhile.
    pub(crate) fn unless_aborted<T>(&self, copy: impl FnOnce() -> T) -> Option<(T, bool)> {
        self.write_state.compare_exchange(0, COPYING, Ordering::Acquire, Ordering::Relaxed).ok()?;
        let result = copy();
        // Release: pairs with `abort`.
        Some((result, self.write_state.fetch_and(!COPYING, Ordering::Release) & COUNTED > 0))
    }

    /// Lets the target start no further copy of a write, and gives whether none goes on either.
    /// With `is_counted`, it also sets [`COUNTED`].
    pub(crate) fn abort(&self, is_counted: bool) -> bool {
        let bits = if is_counted { ABORTED | COUNTED } else { ABORTED };
        self.write_state.fetch_or(bits, Ordering::AcqRel) & COPYING == 0
    }
}
