//! The regions of a target, written by it alone and read by initiators without a lock.
//!
//! The loom models compile this very file, so it uses nothing of this crate but `sync`.

use crate::sync::{AtomicU32, AtomicU64, Ordering, fence};
use kvferry_core::address::Span;

/// Holds `ENTRY_COUNT` regions, and remembers where the latest `RECENT_COUNT` went.
#[repr(C)]
pub(crate) struct SharedRegionTable<const ENTRY_COUNT: usize, const RECENT_COUNT: usize> {
    pub(crate) last_id: AtomicU64,
    /// No entry from here on has ever been used.
    pub(crate) entry_count: AtomicU32,
    /// The entry of each id, modulo the length. It lets a reader catch up on the changes alone.
    pub(crate) recent: [AtomicU32; RECENT_COUNT],
    pub(crate) entries: [Entry; ENTRY_COUNT],
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Entry {
    /// Zero while the entry is empty. No id is used twice.
    id: AtomicU64,
    start: AtomicU64,
    len: AtomicU64,
    /// Zero if the region has no file.
    file_id: AtomicU64,
    file_start: AtomicU64,
    /// Above zero for a fencing table.
    is_read_only: AtomicU32,
}

/// The memory file that holds a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedFile {
    /// What an initiator asks for it by.
    pub(crate) id: u64,
    /// The address at which the target has its first byte.
    pub(crate) start: u64,
}

/// A region, as it was once listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListedRegion {
    pub(crate) entry: u32,
    pub(crate) id: u64,
    pub(crate) span: Span,
    pub(crate) file: Option<SharedFile>,
    pub(crate) is_read_only: bool,
}

impl<const ENTRY_COUNT: usize, const RECENT_COUNT: usize>
    SharedRegionTable<ENTRY_COUNT, RECENT_COUNT>
{
    /// Fills an empty entry. One thread at a time may list.
    pub(crate) fn list(
        &self,
        entry: u32,
        span: Span,
        file: Option<SharedFile>,
        is_read_only: bool,
    ) {
        let id = self.last_id.load(Ordering::Relaxed).wrapping_add(1);
        let place = &self.entries[entry as usize];
        // Pairs with the fence in `read`: whoever sees a new field sees that the old id is gone.
        fence(Ordering::Release);
        place.start.store(span.start, Ordering::Relaxed);
        place.len.store(span.len, Ordering::Relaxed);
        let file = file.unwrap_or(SharedFile { id: 0, start: 0 });
        place.file_id.store(file.id, Ordering::Relaxed);
        place.file_start.store(file.start, Ordering::Relaxed);
        place.is_read_only.store(is_read_only.into(), Ordering::Relaxed);
        place.id.store(id, Ordering::Release);
        self.entry_count.fetch_max(entry + 1, Ordering::Relaxed);
        self.recent(id).store(entry, Ordering::Release);
        self.last_id.store(id, Ordering::Release);
    }

    /// Empties an entry. Lanes that hold it already are found with `HazardSlot::shows`.
    pub(crate) fn unlist(&self, entry: u32) {
        self.entries[entry as usize].id.store(0, Ordering::Relaxed);
    }

    pub(crate) fn is_listed(&self, listing: &ListedRegion) -> bool {
        self.entries[listing.entry as usize].id.load(Ordering::Relaxed) == listing.id
    }

    /// Gives `learn` at least the regions that were listed after the id `seen` and still are.
    /// Returns the id that is then seen.
    pub(crate) fn catch_up(&self, seen: u64, mut learn: impl FnMut(ListedRegion)) -> u64 {
        // Acquire, here and on `recent`: pairs with the stores in `list`.
        let last_id = self.last_id.load(Ordering::Acquire);
        let is_recent = |id: u64| id.wrapping_sub(seen) < RECENT_COUNT as u64;
        if is_recent(last_id) {
            let entries = (seen..last_id).map(|id| self.recent(id + 1).load(Ordering::Acquire));
            entries.filter_map(|entry| self.read(entry)).for_each(&mut learn);
        }
        // Asked afterwards, since the target may have gone round `recent` meanwhile.
        if !is_recent(self.last_id.load(Ordering::Relaxed)) {
            let entries = (0..self.entry_count.load(Ordering::Relaxed)).take(ENTRY_COUNT);
            entries.filter_map(|entry| self.read(entry)).for_each(learn);
        }
        last_id
    }

    fn read(&self, entry: u32) -> Option<ListedRegion> {
        let place = self.entries.get(entry as usize)?;
        let id = place.id.load(Ordering::Acquire);
        let span =
            Span::new(place.start.load(Ordering::Relaxed), place.len.load(Ordering::Relaxed));
        let file = Some(place.file_id.load(Ordering::Relaxed))
            .filter(|&id| id > 0)
            .map(|id| SharedFile { id, start: place.file_start.load(Ordering::Relaxed) });
        let is_read_only = place.is_read_only.load(Ordering::Relaxed) > 0;
        fence(Ordering::Acquire);
        Some(ListedRegion { entry, id, span, file, is_read_only })
            .filter(|listing| id > 0 && self.is_listed(listing))
    }

    fn recent(&self, id: u64) -> &AtomicU32 {
        &self.recent[usize::try_from(id % RECENT_COUNT as u64).unwrap_or_default()]
    }
}
