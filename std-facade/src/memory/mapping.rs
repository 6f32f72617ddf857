//! The address space behind managed buffers and segments.

use super::populate::populate;
use crate::{
    Error, ErrorKind, LocalAddr, Result, Span,
    same_host::{MemoryFile, SameHost},
};
use kvferry_core::address::{pointer, word};
use kvferry_hal::{Memory, Region};
use kvferry_os::fork::{CopyOnWrite, without_forks};
use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::libc;
use std::os::fd::BorrowedFd;

/// What a forked child gets of a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inherit {
    /// A mapping of its own, whose writes the parent does not see.
    Copy,
    /// Nothing, so that it keeps no memory alive.
    Nothing,
}

/// It has pages only where it is populated.
pub(super) struct Mapping {
    // Fields drop in order, and this one refers to the other two.
    _copy_on_write: Option<CopyOnWrite>,
    /// What peers of this host map. `None` if the same-host path is off.
    file: Option<MemoryFile>,
    _pages: MmapRaw,
    pub(super) span: Span,
}

impl Mapping {
    pub(super) fn new(same_host: &SameHost, len: usize, inherit: Inherit) -> Result<Self> {
        let failed = |error| Error::os(ErrorKind::Exhausted, "mmap failed", error);
        without_forks(|| {
            let pages = MmapOptions::new().len(len).no_reserve_swap().map_anon().map_err(failed)?;
            let pages = MmapRaw::from(pages);
            let span = Span::new(LocalAddr::of(pages.as_mut_ptr()).0, pages.len() as u64);
            // SAFETY: the mapping was just made.
            let file = unsafe { same_host.share(span) }?;
            // Huge pages speed up copies, but nothing depends on them.
            let _ = pages.advise(Advice::HugePage);
            if inherit == Inherit::Nothing {
                pages.advise(Advice::DontFork).map_err(failed)?;
            }
            let shared = file.as_ref().filter(|_| inherit == Inherit::Copy);
            // SAFETY: `span` maps the whole file, and both outlive the result.
            let copy_on_write = shared.map(|file| unsafe {
                CopyOnWrite::new(span, BorrowedFd::borrow_raw(file.listing().descriptor))
            });
            Ok(Self { _copy_on_write: copy_on_write, file, _pages: pages, span })
        })
    }

    /// The region that shows peers `part`.
    pub(super) fn region(&self, part: Span) -> Region {
        let mut region = Region::new(part, Memory::Host);
        region.file = self.file.as_ref().map(MemoryFile::listing);
        region
    }

    /// # Safety
    /// `part` must start at a page, and nothing may be using its pages.
    pub(super) unsafe fn populate(&self, part: Span) -> Result<()> {
        assert!(self.span.contains(part));
        // SAFETY: it is mapped, and the caller answers for the rest.
        unsafe { populate(part) }
    }

    /// Gives the pages of `part` back, even those that a peer has mapped. False if a sandbox refuses.
    ///
    /// # Safety
    /// As for [`populate`](Self::populate).
    pub(super) unsafe fn discard(&self, part: Span) -> bool {
        assert!(self.span.contains(part));
        let (start, len) = (pointer(part.start), word(part.len));
        let advice = if self.file.is_some() { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
        // SAFETY: it is mapped, and the caller gives up its contents.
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
        // SAFETY: it is mapped, and the caller gives up its contents.
        unsafe { pointer::<u8>(part.start).write_bytes(0, word(part.len)) };
    }
}

pub(super) fn page_len() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.try_into().expect("Linux knows its page size")
}
