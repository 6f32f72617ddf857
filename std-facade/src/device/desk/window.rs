//! A ring of slots that is registered as a region, for one initiator to fill and to empty.

use super::Range;
use crate::{
    Error, ErrorKind, LocalAddr, Result, Span,
    device::{
        Device,
        pending::Pending,
        pinned::HostMemory,
        slot::{Packer, RING_LEN, SLOT_LEN},
        threads::Batch,
    },
    memory::{Holder, Registry},
};
use kvferry_hal::{Binding, Memory, Region};
use kvferry_hal_tcp::Expiry;
use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

const WINDOW_COUNT_MAX: usize = 64;
/// Its initiator has hung up, and so has nothing under way, unless the engine is closing.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Window {
    registry: Arc<Registry>,
    /// `None` until it is registered.
    memory: Option<Arc<HostMemory>>,
}

impl Window {
    /// To be called on a thread of `device`.
    pub(super) fn open(
        registry: Arc<Registry>,
        device: Arc<Device>,
        binding: &Binding,
    ) -> Result<Self> {
        let other_count = registry.devices.office.window_count.fetch_add(1, Ordering::Relaxed);
        let mut window = Self { registry, memory: None };
        if other_count >= WINDOW_COUNT_MAX {
            let cause = format!("{WINDOW_COUNT_MAX} connections have a window already");
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        let mut memory = HostMemory::map(device, binding, RING_LEN as u64 * SLOT_LEN)?;
        let region = Region::new(memory.span, Memory::Host);
        // SAFETY: our drop keeps the memory until it is unregistered.
        unsafe { window.registry.register(vec![region], Holder::Window) }?;
        // Its initiator may be cut off from the desk, and not from the window.
        memory.keep_addresses();
        window.memory = Some(memory.into());
        Ok(window)
    }

    pub(super) fn start(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.span.start)
    }

    /// Checks every range before any byte moves. It is a write if it has an `expiry`.
    pub(super) fn copy(
        &self,
        expiry: Option<Expiry>,
        slot: u8,
        ranges: &[Range],
    ) -> Result<Pending<()>> {
        let unfit = || Error::new(ErrorKind::Protocol, "the ranges do not fit a slot");
        let memory =
            self.memory.clone().filter(|_| usize::from(slot) < RING_LEN).ok_or_else(unfit)?;
        let (mut packer, mut batch) = (Packer::new(SLOT_LEN), Batch::default());
        let is_write = expiry.is_some();
        batch.expiry = expiry;
        let mut last: Option<Arc<Region>> = None;
        for &(start, len) in ranges {
            let (offset, _) =
                packer.fit(len).filter(|it| it.1 == len && len > 0).ok_or_else(unfit)?;
            let (span, kind) = (Span::new(start, len), last.as_ref().map(|it| it.memory));
            let found = last
                .filter(|it| it.span.contains(span))
                .or_else(|| self.registry.regions().find(span).cloned());
            let region = found.filter(|it| kind.is_none_or(|kind| kind == it.memory));
            let region = region.ok_or_else(|| outside(span))?;
            let place = memory.span.start + u64::from(slot) * SLOT_LEN + offset;
            let (from, to) = if is_write { (place, start) } else { (start, place) };
            batch.push(from, to, len);
            batch.guard(&region);
            last = Some(region);
        }
        let last = last.ok_or_else(unfit)?;
        let Memory::Device(index) = last.memory else { return Err(outside(last.span)) };
        let device = &self.registry.devices.stock(index)?.device;
        // SAFETY: each copy is between a place in `memory` and a range of the batch's regions.
        Ok(unsafe { device.copy(memory.copy_kind(device, is_write), batch, memory) })
    }
}

fn outside(span: Span) -> Error {
    Error::new(ErrorKind::Refused, format!("{span} is not inside one region of the device"))
}

impl Drop for Window {
    fn drop(&mut self) {
        self.registry.devices.office.window_count.fetch_sub(1, Ordering::Relaxed);
        let Some(memory) = self.memory.take() else { return };
        let start = LocalAddr(memory.span.start);
        if self.registry.unregister(&[start], Holder::Window, DRAIN_TIMEOUT).is_err() {
            std::mem::forget(memory);
        }
    }
}
