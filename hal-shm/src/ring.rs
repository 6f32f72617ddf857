//! The memory file through which one lane's payload passes, with one copy at each end.
//!
//! After its header, a ring has a few slots. Each holds one request of the data protocol, and that
//! request's payload. All of it is small enough to stay in the CPU's cache.

use crate::{
    fault::BAD_LOCAL_MEMORY, file, mapping::Mapping, ring_header::RingHeader,
    writable::WritableMemory,
};
use kvferry_core::{
    address::{Span, pointer, word},
    frame::{HEAD_LEN, native::SPAN_LEN},
    slice::SliceLimits,
};
use kvferry_hal::{Fault, VolatileSlice};
use kvferry_os::fork::{Private, without_forks};
use nix::{
    fcntl::{FallocateFlags, fallocate},
    libc,
};
use std::{fs::File, os::fd::AsRawFd};

pub(crate) const SLOT_COUNT: usize = 8;
/// What one slot holds.
pub(crate) const SLOT: SliceLimits = SliceLimits { piece_count_max: 254, len_max: 64 << 10 };
const HEADER_LEN: u64 = 4096;
const REQUEST_LEN: u64 = 4096;
const SLOT_LEN: u64 = REQUEST_LEN + SLOT.len_max;
const LEN: u64 = HEADER_LEN + SLOT_COUNT as u64 * SLOT_LEN;
/// How many blocks ahead of the copy the prefetch runs.
const PREFETCH_DISTANCE: usize = 6;

// The head has the first span, and a fencing token takes the room of one.
const _: () = assert!(HEAD_LEN + SLOT.piece_count_max * SPAN_LEN <= word(REQUEST_LEN));
const _: () = assert!(size_of::<RingHeader<SLOT_COUNT>>() <= word(HEADER_LEN));
// Counts wrap around, and must then still give the same slots at both ends.
const _: () = assert!(SLOT_COUNT.is_power_of_two());

pub(crate) struct Ring {
    pub(crate) file: Private<File>,
    mapping: Mapping,
}

/// Which way a copy between a slot and this process's memory goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    IntoSlot,
    OutOfSlot,
}

impl Ring {
    pub(crate) fn create() -> Result<Self, Fault> {
        Self::map(file::create("kvferry-ring", LEN)?)
    }

    /// Fails unless `file` is long enough, and sealed against shrinking.
    pub(crate) fn map(file: Private<File>) -> Result<Self, Fault> {
        Ok(Self { mapping: without_forks(|| Mapping::new(&file, LEN))?, file })
    }

    /// Frees its pages, in every process that maps it.
    pub(crate) fn discard(&self) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&*self.file, flags, 0, LEN.cast_signed());
    }

    pub(crate) fn header(&self) -> &RingHeader<SLOT_COUNT> {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are a header.
        unsafe { &*self.mapping.start().cast() }
    }

    /// The first `len` bytes of the request that has this `number`, unless a slot is too short.
    pub(crate) fn request(&self, number: u32, len: usize) -> Option<VolatileSlice<'_>> {
        self.mapping.memory().subslice(slot_start(number), REQUEST_LEN)?.subslice(0, len as u64)
    }

    /// Copies between `spans` and the payload of the request that has this `number`. Panics unless
    /// they fit a slot.
    ///
    /// # Safety
    /// Whatever is mapped at `spans` must be ours to read, and for [`Flow::OutOfSlot`] to write.
    pub(crate) unsafe fn copy(
        &self,
        (number, flow): (u32, Flow),
        spans: &[Span],
        writable: &WritableMemory,
    ) -> Result<(), Fault> {
        let start = slot_start(number) + REQUEST_LEN;
        let len = spans.iter().map(|span| span.len).sum();
        let payload = self.mapping.memory().subslice(start, len).filter(|_| len <= SLOT.len_max);
        let payload = payload.expect("the spans fit a slot");
        if !writable.covers(spans) {
            // SAFETY: the caller lets us access the spans.
            return unsafe { self.copy_in_kernel(start, flow, spans, len) };
        }
        // SAFETY: the caller lets us access the spans, and `covers` has found them mapped.
        let view = |span: &Span| unsafe { VolatileSlice::new(*span) };
        spans.iter().take(PREFETCH_DISTANCE).for_each(|span| view(span).prefetch());
        let mut offset = 0;
        for (at, span) in spans.iter().enumerate() {
            if let Some(later) = spans.get(at + PREFETCH_DISTANCE) {
                view(later).prefetch();
            }
            let in_slot = payload.subslice(offset, span.len).expect("the payload has every span");
            match flow {
                Flow::IntoSlot => in_slot.copy_from_volatile(view(span)),
                Flow::OutOfSlot => view(span).copy_from_volatile(in_slot),
            }
            offset += span.len;
        }
        Ok(())
    }

    /// A third slower than a plain copy, but a bad address is an error and not a crash.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_in_kernel(
        &self,
        offset: u64,
        flow: Flow,
        spans: &[Span],
        len: u64,
    ) -> Result<(), Fault> {
        let range =
            |span: &Span| libc::iovec { iov_base: pointer(span.start), iov_len: word(span.len) };
        let ranges: Vec<_> = spans.iter().map(range).collect();
        let count = ranges.len().try_into().map_err(|_| BAD_LOCAL_MEMORY)?;
        let call = if flow == Flow::IntoSlot { libc::pwritev } else { libc::preadv };
        // SAFETY: the list has `count` ranges, which the caller lets us access.
        let copied =
            unsafe { call(self.file.as_raw_fd(), ranges.as_ptr(), count, offset.cast_signed()) };
        if u64::try_from(copied) == Ok(len) { Ok(()) } else { Err(BAD_LOCAL_MEMORY) }
    }
}

/// The slot of the request that has this `number`.
pub(crate) fn slot_index(number: u32) -> usize {
    number as usize % SLOT_COUNT
}

fn slot_start(number: u32) -> u64 {
    HEADER_LEN + slot_index(number) as u64 * SLOT_LEN
}
