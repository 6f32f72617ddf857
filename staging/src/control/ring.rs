//! A ring of bounce buffers that is registered as a region, for one initiator to fill and to empty.

use super::Range;
use crate::{
    Shared,
    bounce::{BUFFER_LEN, HostMemory, Packer, RING_LEN},
    device::{CopyList, Device},
};
use kvferry_core::address::{LocalAddr, Span};
use kvferry_hal::{Binding, Error, ErrorKind, Memory, Region, Regions, Result};
use kvferry_os::{expiry::Expiry, pending::Pending};
use std::{
    mem,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

const RING_COUNT_MAX: usize = 64;
/// A ring's initiator has hung up, and so has nothing under way, unless the engine is closing.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

pub(crate) struct BounceRing {
    shared: Arc<Shared>,
    regions: Arc<dyn Regions>,
    /// `None` until it is registered.
    memory: Option<Arc<HostMemory>>,
}

impl BounceRing {
    /// To be called on a thread of `device`.
    pub(crate) fn open(
        shared: Arc<Shared>,
        device: Arc<Device>,
        binding: &Binding,
    ) -> Result<Self> {
        let regions = shared.regions()?;
        let other_count = shared.exports.ring_count.fetch_add(1, Ordering::Relaxed);
        let mut ring = Self { shared, regions, memory: None };
        if other_count >= RING_COUNT_MAX {
            let cause = format!("{RING_COUNT_MAX} connections have a bounce ring already");
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        let mut memory = HostMemory::map_for(device, binding, RING_LEN as u64 * BUFFER_LEN)?;
        // SAFETY: our drop keeps the memory until it is unregistered.
        ring.regions.register_unlisted(unsafe { Region::new(memory.span, Memory::Host) })?;
        // An initiator that has lost the control channel may still write to the ring's addresses.
        memory.keep_addresses();
        ring.memory = Some(memory.into());
        Ok(ring)
    }

    pub(crate) fn start(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.span.start)
    }

    /// Copies between the buffer at `index` and `ranges`, which are all checked before any byte
    /// moves. The copy is a write if it has an `expiry`.
    pub(crate) fn copy(
        &self,
        expiry: Option<Expiry>,
        index: u8,
        ranges: &[Range],
    ) -> Result<Pending<()>> {
        let unfit = || Error::new(ErrorKind::Protocol, "the ranges do not fit a bounce buffer");
        let memory =
            self.memory.clone().filter(|_| usize::from(index) < RING_LEN).ok_or_else(unfit)?;
        let (mut packer, mut copies) = (Packer::new(BUFFER_LEN), CopyList::default());
        let is_write = expiry.is_some();
        copies.expiry = expiry;
        let mut last: Option<Arc<Region>> = None;
        for &(start, len) in ranges {
            let (offset, _) =
                packer.fit(len).filter(|it| it.1 == len && len > 0).ok_or_else(unfit)?;
            let (span, kind) = (Span::new(start, len), last.as_ref().map(|it| it.memory()));
            let found =
                last.filter(|it| it.span().contains(span)).or_else(|| self.regions.find(span));
            let region = found.filter(|it| kind.is_none_or(|kind| kind == it.memory()));
            let region = region.ok_or_else(|| outside(span))?;
            let place = memory.span.start + u64::from(index) * BUFFER_LEN + offset;
            let (from, to) = if is_write { (place, start) } else { (start, place) };
            copies.push(from, to, len);
            copies.guard(&region);
            last = Some(region);
        }
        let last = last.ok_or_else(unfit)?;
        let Memory::Device(device) = last.memory() else { return Err(outside(last.span())) };
        let device = self.shared.device(device)?;
        // SAFETY: each copy is between a place in `memory` and a range of the list's regions.
        Ok(unsafe { device.copy(memory.copy_kind(&device, is_write), copies, memory) })
    }
}

fn outside(span: Span) -> Error {
    Error::new(ErrorKind::Refused, format!("{span} is not inside one region of the device"))
}

impl Drop for BounceRing {
    fn drop(&mut self) {
        self.shared.exports.ring_count.fetch_sub(1, Ordering::Relaxed);
        let Some(memory) = self.memory.take() else { return };
        if self.regions.unregister_unlisted(LocalAddr(memory.span.start), DRAIN_TIMEOUT).is_err() {
            mem::forget(memory);
        }
    }
}
