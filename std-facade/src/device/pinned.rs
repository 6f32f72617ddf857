//! Host memory that a device copies to and from.

use super::{Device, Driver, FirstTime};
use crate::{Error, ErrorKind, LocalAddr, Result, Span, error::from_fault};
use kvferry_core::address::word;
use kvferry_hal::{Binding, CopyKind};
use memmap2::{MmapOptions, MmapRaw};
use nix::libc;
use std::{mem, sync::Arc};

pub(super) struct HostMemory {
    pub(super) span: Span,
    device: Arc<Device>,
    is_pinned: bool,
    /// `None` if it is the driver's.
    pages: Option<MmapRaw>,
    keeps_addresses: bool,
}

impl HostMemory {
    /// The driver's own, which is always pinned, but which NICs may refuse.
    pub(super) fn allocate(device: Arc<Device>, binding: &Binding, len: u64) -> Result<Self> {
        let start = device.driver.allocate_pinned(binding, len).map_err(from_fault)?;
        let span = Span::new(start.0, len);
        Ok(Self { span, device, is_pinned: true, pages: None, keeps_addresses: false })
    }

    /// Ordinary pages, pinned if the system can.
    pub(super) fn map(device: Arc<Device>, binding: &Binding, len: u64) -> Result<Self> {
        static UNPINNED: FirstTime = FirstTime::new();
        let pages = MmapOptions::new().len(word(len)).populate().map_anon().map(MmapRaw::from);
        let pages = pages.map_err(|error| Error::os(ErrorKind::Exhausted, "mmap failed", error))?;
        let span = Span::new(LocalAddr::of(pages.as_mut_ptr()).0, len);
        // SAFETY: our drop unpins the pages before it unmaps them.
        let pinned = unsafe { device.driver.pin(binding, span) }.inspect_err(|fault| {
            UNPINNED
                .warn(format_args!("device copies use pageable memory, which is slower: {fault}"));
        });
        Ok(Self {
            span,
            device,
            is_pinned: pinned.is_ok(),
            pages: Some(pages),
            keeps_addresses: false,
        })
    }

    /// Nothing else will ever have its addresses, so that a late write to them can only fail.
    pub(super) fn keep_addresses(&mut self) {
        self.keeps_addresses = true;
    }

    /// That of a copy between it and `device`.
    pub(super) fn copy_kind(&self, device: &Device, is_to_device: bool) -> CopyKind {
        let is_pinned = self.is_pinned && device.index == self.device.index;
        if is_to_device { CopyKind::ToDevice { is_pinned } } else { CopyKind::ToHost { is_pinned } }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let Self { span, is_pinned, keeps_addresses, .. } = *self;
        let (start, pages) = (LocalAddr(span.start), self.pages.take());
        self.device.clean_up(move |driver: Driver, binding| {
            match (binding, &pages) {
                // SAFETY: it came from `allocate_pinned`, and each copy keeps its owner alive.
                (Some(binding), None) => unsafe { driver.free_pinned(binding, start) },
                (Some(binding), Some(_)) if is_pinned => driver.unpin(binding, start),
                _ => {}
            }
            pages.filter(|_| keeps_addresses).into_iter().for_each(retire);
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
