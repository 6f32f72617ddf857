//! Bounce buffers: the pinned memory through which staged bytes pass, and how blocks lie in one.

use crate::{Library, closed, device::Device};
use kvferry_core::address::{LocalAddr, Span, word};
use kvferry_hal::{
    Binding, COPY_ALIGNMENT, CopyKind, Error, ErrorKind, Memory, PeerAccess, Region, Regions,
    Result, VolatileSlice,
};
use kvferry_os::{
    pending::Pending,
    process::PerProcess,
    sync::{AtomicUsize, Mutex, Ordering, Unpoisoned},
    warning::WarnOnce,
};
use memmap2::{MmapOptions, MmapRaw};
use nix::libc;
use std::{
    mem,
    ops::Deref,
    sync::{Arc, Weak},
};

/// Shorter copies waste a device's bandwidth.
pub(crate) const BUFFER_LEN: u64 = 2 << 20;
/// For host memory. These count against the limit on locked memory, which is often 8 MiB.
const HOST_BUFFER_LEN: u64 = 512 << 10;
/// The most bounce buffers that one connection uses at once.
pub(crate) const RING_LEN: usize = 8;
/// With this many buffers in use, a connection gets only one. No connection waits for another's
/// buffers, which a frozen peer could keep.
const BUFFER_COUNT_USUAL_MAX: usize = 64;

/// The bounce buffers for one device, or for host memory.
pub(crate) struct BufferPool {
    spares: Mutex<Vec<Registered>>,
    used_count: AtomicUsize,
    regions: Weak<dyn Regions>,
    pub(crate) device: Option<Arc<Device>>,
}

/// A buffer's memory, which the transports that pin memory may use.
struct Registered {
    memory: HostMemory,
    region: Arc<Region>,
    regions: Weak<dyn Regions>,
}

/// A buffer that is in use. It goes back to its pool on drop.
pub(crate) struct BounceBuffer {
    registered: Option<Registered>,
    pool: Arc<BufferPool>,
}

/// Host memory that a device, if there is one, copies to and from.
pub(crate) struct HostMemory {
    pub(crate) span: Span,
    device: Option<Arc<Device>>,
    is_pinned: bool,
    /// `None` if the device's library has allocated it.
    pages: Option<MmapRaw>,
    keeps_addresses: bool,
}

impl BufferPool {
    pub(crate) fn new(device: Option<Arc<Device>>, regions: Weak<dyn Regions>) -> Self {
        Self { spares: Mutex::default(), used_count: AtomicUsize::new(0), regions, device }
    }

    pub(crate) fn buffer_len(&self) -> u64 {
        if self.device.is_some() { BUFFER_LEN } else { HOST_BUFFER_LEN }
    }

    /// Whether a connection that has `held_count` buffers may take another.
    pub(crate) fn allows(&self, held_count: usize) -> bool {
        held_count == 0
            || held_count < RING_LEN
                && self.used_count.load(Ordering::Relaxed) < BUFFER_COUNT_USUAL_MAX
    }

    pub(crate) fn take(self: &Arc<Self>) -> Pending<Arc<BounceBuffer>> {
        self.used_count.fetch_add(1, Ordering::Relaxed);
        let registered = self.spares.lock().unpoisoned().pop();
        let buffer = BounceBuffer { registered, pool: self.clone() };
        match self.device.clone() {
            _ if buffer.registered.is_some() => Pending::ready(Ok(buffer.into())),
            None => {
                Pending::ready(HostMemory::map(HOST_BUFFER_LEN).and_then(|it| buffer.adopt(it)))
            }
            Some(device) => device.clone().run(move |_, binding| {
                // NICs may refuse the memory that a device's library allocates.
                let is_for_nics = buffer.pool.regions.upgrade().is_some_and(|it| it.pins_memory());
                let make = if is_for_nics { HostMemory::map_for } else { HostMemory::allocate_for };
                buffer.adopt(make(device, binding, BUFFER_LEN)?)
            }),
        }
    }
}

impl BounceBuffer {
    fn adopt(mut self, memory: HostMemory) -> Result<Arc<Self>> {
        // SAFETY: `Registered` unpins the region, which drains it, before it frees the memory.
        let region = unsafe { Region::new(memory.span, Memory::Host) };
        let region = Arc::new(region.with_peer_access(PeerAccess::None));
        self.pool.regions.upgrade().ok_or_else(closed)?.pin(&region)?;
        self.registered = Some(Registered { memory, region, regions: self.pool.regions.clone() });
        Ok(self.into())
    }
}

impl Deref for BounceBuffer {
    type Target = HostMemory;

    fn deref(&self) -> &HostMemory {
        &self.registered.as_ref().expect("a buffer is given out only with its memory").memory
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        let other_count = self.pool.used_count.fetch_sub(1, Ordering::Relaxed) - 1;
        let mut spares = self.pool.spares.lock().unpoisoned();
        if other_count + spares.len() < BUFFER_COUNT_USUAL_MAX {
            spares.extend(self.registered.take());
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(regions) = self.regions.upgrade() {
            regions.unpin(&self.region);
        }
    }
}

impl HostMemory {
    /// Ordinary pages, for no device.
    fn map(len: u64) -> Result<Self> {
        let pages = MmapOptions::new().len(word(len)).populate().map_anon().map(MmapRaw::from);
        let pages = pages.map_err(|error| Error::os(ErrorKind::Exhausted, "mmap failed", error))?;
        let span = Span::new(LocalAddr::of(pages.as_mut_ptr()).0, len);
        Ok(Self {
            span,
            device: None,
            is_pinned: false,
            pages: Some(pages),
            keeps_addresses: false,
        })
    }

    /// Ordinary pages, pinned for `device` if the system can.
    pub(crate) fn map_for(device: Arc<Device>, binding: &Binding, len: u64) -> Result<Self> {
        static WARNINGS: PerProcess<WarnOnce> = PerProcess::new(WarnOnce::default);
        let mut memory = Self::map(len)?;
        // SAFETY: our drop unpins the pages before it unmaps them.
        match unsafe { device.library.pin(binding, memory.span) } {
            Ok(()) => memory.is_pinned = true,
            Err(fault) => {
                let cause = "device copies use pageable memory, which is slower";
                WARNINGS.warn(cause, format_args!("{cause}: {fault}"));
            }
        }
        memory.device = Some(device);
        Ok(memory)
    }

    /// Memory from the device's library, which is always pinned.
    fn allocate_for(device: Arc<Device>, binding: &Binding, len: u64) -> Result<Self> {
        let span = Span::new(device.library.allocate_pinned(binding, len)?.0, len);
        Ok(Self {
            span,
            device: Some(device),
            is_pinned: true,
            pages: None,
            keeps_addresses: false,
        })
    }

    /// Its bytes, for the CPU.
    pub(crate) fn view(&self) -> VolatileSlice<'_> {
        // SAFETY: the range is ours until we are dropped, and no reference is ever made into it.
        unsafe { VolatileSlice::new(self.span) }
    }

    /// Nothing else will ever have its addresses, so that a late write to them can only fail.
    pub(crate) fn keep_addresses(&mut self) {
        self.keeps_addresses = true;
    }

    /// The kind of a copy between this memory and `device`.
    pub(crate) fn copy_kind(&self, device: &Device, is_to_device: bool) -> CopyKind {
        let is_ours = self.device.as_ref().is_some_and(|ours| ours.index == device.index);
        let is_pinned = self.is_pinned && is_ours;
        if is_to_device { CopyKind::ToDevice { is_pinned } } else { CopyKind::ToHost { is_pinned } }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let Self { span, is_pinned, keeps_addresses, .. } = *self;
        let Some(device) = &self.device else { return };
        let (start, pages) = (LocalAddr(span.start), self.pages.take());
        device.clean_up(move |library: Library, binding| {
            match (binding, &pages) {
                // SAFETY: the memory came from `allocate_pinned`, and each copy keeps
                // its owner alive.
                (Some(binding), None) => unsafe { library.free_pinned(binding, start) },
                (Some(binding), Some(_)) if is_pinned => library.unpin(binding, start),
                _ => {}
            }
            if let Some(pages) = pages.filter(|_| keeps_addresses) {
                retire(pages);
            }
        });
    }
}

/// Frees the pages, and leaves their addresses taken.
fn retire(pages: MmapRaw) {
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let start = pages.as_mut_ptr().cast();
    // SAFETY: the range is a mapping of ours, which nothing uses any more.
    unsafe { libc::mmap(start, pages.len(), libc::PROT_NONE, flags, -1, 0) };
    mem::forget(pages);
}

/// Lays blocks into a bounce buffer in order, each where a copy of it is fast. Both ends of a
/// bounce ring do the same, so the layout is part of the protocol.
pub(crate) struct Packer {
    end: u64,
    room: u64,
}

impl Packer {
    pub(crate) fn new(room: u64) -> Self {
        Self { end: 0, room }
    }

    /// The offset for a block of `len` bytes, and how many of them fit. `None` if the
    /// buffer is full.
    pub(crate) fn fit(&mut self, len: u64) -> Option<(u64, u64)> {
        let offset =
            Some(self.end.next_multiple_of(COPY_ALIGNMENT)).filter(|&at| at < self.room)?;
        let len = len.min(self.room - offset);
        self.end = offset + len;
        Some((offset, len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_start_aligned_and_the_last_is_cut() {
        let mut packer = Packer::new(256);
        let places = [1, 64, 3, 100, 1].map(|len| packer.fit(len));
        assert_eq!(places, [Some((0, 1)), Some((64, 64)), Some((128, 3)), Some((192, 64)), None]);
    }
}
