//! The regions of a target, written by it alone and read by initiators without a lock.
//!
//! The loom models compile this very file, so it uses nothing of this crate but `sync`.

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};
use kvferry_core::address::Span;
use kvferry_hal::RegionFile;

/// Holds `SLOT_COUNT` regions, and remembers where the latest `RECENT_COUNT` went.
#[repr(C)]
pub(crate) struct Catalog<const SLOT_COUNT: usize, const RECENT_COUNT: usize> {
    pub(crate) last_id: AtomicU64,
    /// No slot from here on has ever been used.
    pub(crate) slot_count: AtomicU32,
    /// The slot of each id, modulo the length. With it, to catch up takes time for the news alone.
    pub(crate) recent: [AtomicU32; RECENT_COUNT],
    pub(crate) slots: [Slot; SLOT_COUNT],
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Slot {
    /// Zero while it is empty. No id is used twice.
    id: AtomicU64,
    start: AtomicU64,
    len: AtomicU64,
    /// Zero if the region has no file.
    file_id: AtomicU64,
    file_start: AtomicU64,
    file_descriptor: AtomicU32,
}

/// A region, as it was once listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listing {
    pub(crate) slot: u32,
    pub(crate) id: u64,
    pub(crate) span: Span,
    pub(crate) file: Option<RegionFile>,
}

impl<const SLOT_COUNT: usize, const RECENT_COUNT: usize> Catalog<SLOT_COUNT, RECENT_COUNT> {
    /// Fills an empty slot. One thread at a time may list.
    pub(crate) fn list(&self, slot: u32, span: Span, file: Option<RegionFile>) {
        let id = self.last_id.load(Ordering::Relaxed).wrapping_add(1);
        let place = &self.slots[slot as usize];
        // Pairs with the fence in `read`: who sees a new field sees that the old id is gone.
        fence(Ordering::Release);
        place.start.store(span.start, Ordering::Relaxed);
        place.len.store(span.len, Ordering::Relaxed);
        let file = file.unwrap_or(RegionFile { descriptor: 0, id: 0, start: 0 });
        place.file_id.store(file.id, Ordering::Relaxed);
        place.file_start.store(file.start, Ordering::Relaxed);
        place.file_descriptor.store(file.descriptor.cast_unsigned(), Ordering::Relaxed);
        place.id.store(id, Ordering::Release);
        self.slot_count.fetch_max(slot + 1, Ordering::Relaxed);
        self.recent(id).store(slot, Ordering::Release);
        self.last_id.store(id, Ordering::Release);
    }

    /// Empties a slot. Lanes that hold it already are found with `Seat::holds`.
    pub(crate) fn unlist(&self, slot: u32) {
        self.slots[slot as usize].id.store(0, Ordering::Relaxed);
    }

    pub(crate) fn is_listed(&self, listing: &Listing) -> bool {
        self.slots[listing.slot as usize].id.load(Ordering::Relaxed) == listing.id
    }

    /// Gives `learn` at least the regions that were listed after the id `seen` and still are.
    /// Returns the id that is then seen.
    pub(crate) fn catch_up(&self, seen: u64, mut learn: impl FnMut(Listing)) -> u64 {
        // Acquire, here and on `recent`: pairs with the stores in `list`.
        let last_id = self.last_id.load(Ordering::Acquire);
        let is_recent = |id: u64| id.wrapping_sub(seen) < RECENT_COUNT as u64;
        if is_recent(last_id) {
            let slots = (seen..last_id).map(|id| self.recent(id + 1).load(Ordering::Acquire));
            slots.filter_map(|slot| self.read(slot)).for_each(&mut learn);
        }
        // Asked afterwards, since the target may have gone round `recent` meanwhile.
        if !is_recent(self.last_id.load(Ordering::Relaxed)) {
            let slots = (0..self.slot_count.load(Ordering::Relaxed)).take(SLOT_COUNT);
            slots.filter_map(|slot| self.read(slot)).for_each(learn);
        }
        last_id
    }

    fn read(&self, slot: u32) -> Option<Listing> {
        let place = self.slots.get(slot as usize)?;
        let id = place.id.load(Ordering::Acquire);
        let span =
            Span::new(place.start.load(Ordering::Relaxed), place.len.load(Ordering::Relaxed));
        let file = Some(place.file_id.load(Ordering::Relaxed)).filter(|&id| id > 0).map(|id| {
            let descriptor = place.file_descriptor.load(Ordering::Relaxed).cast_signed();
            RegionFile { descriptor, id, start: place.file_start.load(Ordering::Relaxed) }
        });
        fence(Ordering::Acquire);
        Some(Listing { slot, id, span, file }).filter(|listing| id > 0 && self.is_listed(listing))
    }

    fn recent(&self, id: u64) -> &AtomicU32 {
        &self.recent[usize::try_from(id % RECENT_COUNT as u64).unwrap_or_default()]
    }
}
