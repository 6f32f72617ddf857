//! The address space behind managed buffers and segments.

use crate::transports::Transports;
use kvferry_core::address::{LocalAddr, Span, pointer, word};
use kvferry_hal::{Error, ErrorKind, Memory, Region, RegionFile, Result, VolatileSlice};
use kvferry_os::{
    fork::{CopyOnWrite, without_forks},
    memory::populate,
};
use nix::{
    libc,
    sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous},
};
use std::{num::NonZero, os::fd::BorrowedFd};

/// What a forked child gets of a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inherit {
    /// A mapping of its own, whose writes the parent does not see.
    Copy,
    /// Nothing, so that it keeps no memory alive.
    Nothing,
}

/// A mapping has pages only where it is populated.
pub(super) struct Mapping {
    // Fields drop in order, and this one refers to the other two.
    _copy_on_write: Option<CopyOnWrite>,
    /// What peers of this host map, and what keeps it open. `None` if no transport maps memory.
    file: Option<(RegionFile, Box<dyn Send + Sync>)>,
    _pages: Pages,
    pub(super) span: Span,
}

/// Unmaps its range when it is dropped.
struct Pages(Span);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is the mapping that this owns, and its users borrow the `Mapping`.
        unsafe { libc::munmap(pointer(self.0.start), word(self.0.len)) };
    }
}

impl Mapping {
    pub(super) fn new(transports: &Transports, len: usize, inherit: Inherit) -> Result<Self> {
        let failed = |error| Error::os(ErrorKind::Exhausted, "mmap failed", error);
        without_forks(|| {
            let len = NonZero::new(len).unwrap_or(NonZero::<usize>::MIN);
            let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
            // SAFETY: without an address, the kernel takes a range that is free.
            let start = unsafe { mmap_anonymous(None, len, access, flags) }.map_err(failed)?;
            let span = Span::new(LocalAddr::of(start.as_ptr()).0, len.get() as u64);
            let pages = Pages(span);
            // SAFETY: the range is the new mapping, and no advice given here changes its bytes.
            let advise = |advice| unsafe { madvise(start, len.get(), advice) };
            // SAFETY: the mapping was just made, and only one transport puts a file behind it.
            let file = transports
                .all()
                .find_map(|it| unsafe { it.share(span) }.transpose())
                .transpose()?;
            // Huge pages speed up copies, but nothing depends on them.
            let _ = advise(MmapAdvise::MADV_HUGEPAGE);
            if inherit == Inherit::Nothing {
                advise(MmapAdvise::MADV_DONTFORK).map_err(failed)?;
            }
            let shared = file.as_ref().filter(|_| inherit == Inherit::Copy);
            // SAFETY: `span` maps the whole file, and both outlive the result.
            let copy_on_write = shared.map(|(file, _)| unsafe {
                CopyOnWrite::new(span, BorrowedFd::borrow_raw(file.fd))
            });
            Ok(Self { _copy_on_write: copy_on_write, file, _pages: pages, span })
        })
    }

    /// The region that shows peers `part`.
    ///
    /// # Safety
    /// The mapping must outlive every access to the region.
    pub(super) unsafe fn region(&self, part: Span) -> Region {
        assert!(self.span.contains(part));
        // SAFETY: `part` is mapped, and the caller keeps the mapping beyond every access.
        unsafe { Region::new(part, Memory::Host) }.with_file(self.file.as_ref().map(|it| it.0))
    }

    /// # Safety
    /// `part` must start at a page, and nothing may be using its pages.
    pub(super) unsafe fn populate(&self, part: Span) -> Result<()> {
        assert!(self.span.contains(part));
        // SAFETY: `part` is mapped, and the caller gives one that starts at a page and is unused.
        unsafe { populate(part) }
    }

    /// Gives the pages of `part` back, even those that a peer has mapped. False if a
    /// sandbox refuses.
    ///
    /// # Safety
    /// As for [`populate`](Self::populate).
    pub(super) unsafe fn discard(&self, part: Span) -> bool {
        assert!(self.span.contains(part));
        let (start, len) = (pointer(part.start), word(part.len));
        let advice = if self.file.is_some() { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
        // SAFETY: `part` is mapped, and the caller gives up its contents.
        unsafe {
            // The kernel keeps pages that are locked, as after `mlockall`.
            libc::madvise(start, len, advice) == 0
                || libc::munlock(start, len) == 0 && libc::madvise(start, len, advice) == 0
        }
    }

    /// Zeroes `part`, and keeps its pages.
    ///
    /// # Safety
    /// As for [`populate`](Self::populate).
    pub(super) unsafe fn clear(&self, part: Span) {
        assert!(self.span.contains(part));
        // SAFETY: `part` is mapped, and the caller gives up its contents.
        unsafe { VolatileSlice::new(part) }.clear();
    }
}

pub(super) fn page_len() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.try_into().expect("Linux knows its page size")
}
