//! Finding out which device, if any, has a local block.

use crate::{Span, device::Devices, memory::Regions};
use kvferry_hal::Memory;
use std::collections::BTreeMap;

/// Drivers reserve addresses for a device in aligned ranges of at least this length.
const GRANULE_LEN: u64 = 2 << 20;

/// Where a block lies, if not on the host.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(super) device: u32,
    /// Whether our NICs reach it.
    pub(super) is_direct: bool,
}

/// Asks the driver only about memory that is not registered.
pub(crate) struct Locator<'a> {
    devices: &'a Devices,
    regions: Regions<'a>,
    /// Most blocks lie in the region of the one before.
    last: (Span, Option<Place>),
    /// What the driver has said.
    granules: BTreeMap<u64, Option<u32>>,
}

impl<'a> Locator<'a> {
    pub(crate) fn new(devices: &'a Devices, regions: Regions<'a>) -> Self {
        Self { devices, regions, last: (Span::new(0, 0), None), granules: BTreeMap::new() }
    }

    /// Inlined, since each block of host memory pays for it too.
    #[inline(always)]
    pub(crate) fn place(&mut self, span: Span) -> Option<Place> {
        let (region, place) = self.last;
        let room = region.len.saturating_sub(span.start.wrapping_sub(region.start));
        if (1..=room).contains(&span.len) { place } else { self.look_up(span) }
    }

    /// By its first byte, since a block may run on into a neighbour.
    fn look_up(&mut self, span: Span) -> Option<Place> {
        let Some(region) = self.regions.find(Span::new(span.start, 1)) else {
            let ask = || self.devices.locate(span.start);
            let found = *self.granules.entry(span.start / GRANULE_LEN).or_insert_with(ask);
            return found.map(|device| Place { device, is_direct: false });
        };
        let place = match region.memory {
            Memory::Device(device) => {
                let is_direct = region.span.contains(span) && self.devices.fabric.has(region.span);
                Some(Place { device, is_direct })
            }
            _ => None,
        };
        self.last = (region.span, place);
        place
    }
}
