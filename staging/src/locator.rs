//! Finding out which device, if any, has a local block.

use crate::Shared;
use kvferry_core::address::Span;
use kvferry_hal::{Memory, Regions};
use std::collections::BTreeMap;

/// Drivers reserve addresses for a device in aligned ranges of at least this length.
const GRANULE_LEN: u64 = 2 << 20;

/// Where a block lies, if not on the host.
#[derive(Clone, Copy)]
pub(crate) struct Residence {
    pub(crate) device: u32,
    /// Whether our NICs reach it.
    pub(crate) is_direct: bool,
}

/// Asks the device's library only about memory that is not registered.
pub(crate) struct Locator<'a> {
    shared: &'a Shared,
    regions: &'a dyn Regions,
    /// Most blocks lie in the region of the one before.
    last: (Span, Option<Residence>),
    /// What the device's library has said.
    granules: BTreeMap<u64, Option<u32>>,
}

impl<'a> Locator<'a> {
    pub(crate) fn new(shared: &'a Shared, regions: &'a dyn Regions) -> Self {
        Self { shared, regions, last: (Span::new(0, 0), None), granules: BTreeMap::new() }
    }

    /// Inlined, since each block of host memory pays for it too.
    #[inline(always)]
    pub(crate) fn residence(&mut self, span: Span) -> Option<Residence> {
        let (region, place) = self.last;
        let room = region.len.saturating_sub(span.start.wrapping_sub(region.start));
        if (1..=room).contains(&span.len) { place } else { self.look_up(span) }
    }

    /// Goes by the first byte, since a block may run on into a neighbour.
    fn look_up(&mut self, span: Span) -> Option<Residence> {
        let Some(region) = self.regions.find(Span::new(span.start, 1)) else {
            let ask = || self.shared.locate(span.start);
            let found = *self.granules.entry(span.start / GRANULE_LEN).or_insert_with(ask);
            return found.map(|device| Residence { device, is_direct: false });
        };
        let place = match region.memory() {
            Memory::Device(device) => {
                Some(Residence { device, is_direct: is_pinned(self.regions, region.span()) })
            }
            _ => None,
        };
        self.last = (region.span(), place);
        place.map(|it| Residence { is_direct: it.is_direct && region.span().contains(span), ..it })
    }
}

/// Whether the engine has a transport that pins memory, and that has all of `span`.
pub(crate) fn is_pinned(regions: &dyn Regions, span: Span) -> bool {
    regions.pins_memory() && regions.check_local(&mut [span].into_iter()).is_ok()
}
