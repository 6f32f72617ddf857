//! What an initiator has read of a catalog, sorted by address.

use crate::{catalog::Listing, mapping::Mapping};
use kvferry_core::{
    address::Span,
    region::{RegionError, RegionTable},
};
use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

/// A region that is gone stays until another takes its slot or its addresses, so a view is never
/// larger than the catalog has been.
#[derive(Default)]
pub(crate) struct View {
    /// The id up to which it has read.
    pub(crate) seen: u64,
    table: RegionTable<BTreeMap<u64, (Span, Arc<Known>)>>,
    start_by_slot: HashMap<u32, u64>,
}

pub(crate) struct Known {
    pub(crate) listing: Listing,
    /// That of its file, found on first use.
    pub(crate) mapping: OnceLock<Arc<Mapping>>,
}

impl View {
    pub(crate) fn find(&self, span: Span) -> Option<&Arc<Known>> {
        self.table.find(span)
    }

    /// `listing` was read after all that the view has, so whatever is in its way is gone.
    pub(crate) fn learn(&mut self, listing: Listing) {
        if self.table.get(listing.span.start).is_some_and(|known| known.listing == listing) {
            return;
        }
        if let Some(&start) = self.start_by_slot.get(&listing.slot) {
            self.forget(start);
        }
        let known = Arc::new(Known { listing, mapping: OnceLock::new() });
        while let Err(error) = self.table.insert(listing.span, known.clone()) {
            let RegionError::Overlap { existing, .. } = error else { return };
            self.forget(existing.start);
        }
        self.start_by_slot.insert(listing.slot, listing.span.start);
    }

    fn forget(&mut self, start: u64) {
        if let Some(known) = self.table.remove(start) {
            self.start_by_slot.remove(&known.listing.slot);
        }
    }
}
