//! Zeroed words on pages of their own, for a NIC to read and write.

use kvferry_core::address::{LocalAddr, Span};
use kvferry_hal::{Fault, FaultKind};
use memmap2::{MmapOptions, MmapRaw};
use std::{slice, sync::atomic::AtomicU64};

pub(crate) struct Words(MmapRaw);

impl Words {
    pub(crate) fn new(count: usize) -> Result<Self, Fault> {
        let pages = MmapOptions::new().len(count * size_of::<AtomicU64>()).map_anon();
        let fault = Fault::new(FaultKind::Exhausted, "mmap failed");
        pages.map(|it| Self(it.into())).map_err(|error| fault.with_os_code(error.raw_os_error()))
    }

    pub(crate) fn span(&self) -> Span {
        Span::new(LocalAddr::of(self.0.as_mut_ptr()).0, self.0.len() as u64)
    }

    pub(crate) fn all(&self) -> &[AtomicU64] {
        let count = self.0.len() / size_of::<AtomicU64>();
        // SAFETY: the mapping is aligned and that long, and we reach it only as atomics.
        unsafe { slice::from_raw_parts(self.0.as_mut_ptr().cast(), count) }
    }
}
