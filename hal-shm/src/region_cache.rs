//! What an initiator has read of a region table, sorted by address.

use crate::{mapping::Mapping, region_table::ListedRegion};
use kvferry_core::{
    address::{RemoteSpan, Span},
    region::{RegionError, RegionTable},
};
use kvferry_hal::VolatileSlice;
use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

/// A region that is gone stays until another takes its entry or its addresses, so a cache is never
/// larger than the region table has been.
#[derive(Default)]
pub(crate) struct RegionCache {
    /// The id up to which the region table has been read.
    pub(crate) seen: u64,
    table: RegionTable<BTreeMap<u64, (Span, Arc<KnownRegion>)>>,
    start_by_entry: HashMap<u32, u64>,
}

pub(crate) struct KnownRegion {
    pub(crate) listing: ListedRegion,
    /// The mapping of the region's file, made on first use.
    pub(crate) mapping: OnceLock<Arc<Mapping>>,
}

impl KnownRegion {
    pub(crate) fn span(&self) -> RemoteSpan {
        RemoteSpan::from_peer(self.listing.span)
    }

    /// `None` unless the region's file is mapped, and holds all of it.
    pub(crate) fn memory(&self) -> Option<VolatileSlice<'_>> {
        let ListedRegion { span, file, .. } = self.listing;
        self.mapping.get()?.memory().subslice(span.start.checked_sub(file?.start)?, span.len)
    }
}

impl RegionCache {
    pub(crate) fn find(&self, span: RemoteSpan) -> Option<&Arc<KnownRegion>> {
        self.table.find(span.for_peer())
    }

    /// `listing` was read after all that the cache has, so whatever is in its way is gone.
    pub(crate) fn learn(&mut self, listing: ListedRegion) {
        if self.table.get(listing.span.start).is_some_and(|known| known.listing == listing) {
            return;
        }
        if let Some(&start) = self.start_by_entry.get(&listing.entry) {
            self.forget(start);
        }
        let known = Arc::new(KnownRegion { listing, mapping: OnceLock::new() });
        while let Err(error) = self.table.insert(listing.span, known.clone()) {
            let RegionError::Overlap { existing, .. } = error else { return };
            self.forget(existing.start);
        }
        self.start_by_entry.insert(listing.entry, listing.span.start);
    }

    fn forget(&mut self, start: u64) {
        if let Some(known) = self.table.remove(start) {
            self.start_by_entry.remove(&known.listing.entry);
        }
    }
}
