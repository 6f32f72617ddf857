//! The address space behind managed buffers and segments.

pub(crate) use super::placement::Placement;

use crate::transports::Transports;
use kvferry_core::{
    address::{LocalAddr, Span, pointer, word},
    size::ByteSize,
};
use kvferry_hal::{Error, ErrorKind, Memory, Region, RegionFile, Result, VolatileSlice};
use kvferry_os::{
    fork::{CopyOnWrite, without_forks},
    memory::{populate, populate_reserved},
};
use nix::{
    errno::Errno,
    libc,
    sys::mman::{MapFlags, ProtFlags, mmap_anonymous},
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
    /// As for [`Region::stripe_len`].
    stripe_len: u64,
    /// Whether it has HugeTLB pages, which it gets at once.
    is_reserved: bool,
}

/// Unmaps its range when it is dropped.
struct Pages(Span);

impl Pages {
    /// Private memory. HugeTLB pages are set aside in their pool, unless `flags` say otherwise.
    fn map(len: NonZero<usize>, huge_page_len: Option<u64>, flags: MapFlags) -> Result<Self> {
        let huge = huge_page_len
            .map_or(0, |len| libc::MAP_HUGETLB | len.ilog2().cast_signed() << libc::MAP_HUGE_SHIFT);
        let flags = flags | MapFlags::MAP_PRIVATE | MapFlags::from_bits_retain(huge);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: without an address, the kernel takes a range that is free.
        let start = unsafe { mmap_anonymous(None, len, access, flags) }.map_err(failed)?;
        Ok(Self(Span::new(LocalAddr::of(start.as_ptr()).0, len.get() as u64)))
    }
}

fn failed(error: Errno) -> Error {
    Error::os(ErrorKind::Exhausted, "mmap failed", error)
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is the mapping that this owns, and its users borrow the `Mapping`.
        unsafe { libc::munmap(pointer(self.0.start), word(self.0.len)) };
    }
}

impl Mapping {
    pub(super) fn new(transports: &Transports, len: usize, inherit: Inherit) -> Result<Self> {
        Self::with_pages(transports, len, None, inherit)
    }

    /// If the HugeTLB pool lacks the pages, it warns and takes ordinary ones.
    pub(super) fn for_segment(
        transports: &Transports,
        len: usize,
        placement: &Placement,
    ) -> Result<Self> {
        let bind = |mapping: Self| Self { stripe_len: placement.bind(mapping.span), ..mapping };
        if let Some(page_len) = placement.huge_page_len {
            let len = len.next_multiple_of(word(page_len));
            let mapping =
                Self::with_pages(transports, len, Some(page_len), Inherit::Nothing).map(bind);
            // A cgroup may refuse pages that the pool has set aside, but only when they are
            // touched. SAFETY: the mapping is new, and nothing uses it.
            match mapping.and_then(|it| unsafe { populate_reserved(it.span) }.map(|()| it)) {
                Ok(mapping) => return Ok(mapping),
                Err(error) => log::warn!(
                    "MC_STORE_USE_HUGEPAGE is set, but the segment takes ordinary memory, since it \
                     cannot have {} HugeTLB pages of {}: {error}",
                    len as u64 / page_len,
                    ByteSize(page_len)
                ),
            }
        }
        Self::new(transports, len, Inherit::Nothing).map(bind)
    }

    fn with_pages(
        transports: &Transports,
        len: usize,
        huge_page_len: Option<u64>,
        inherit: Inherit,
    ) -> Result<Self> {
        without_forks(|| {
            let len = NonZero::new(len).unwrap_or(NonZero::<usize>::MIN);
            let mut pages = Pages::map(len, huge_page_len, MapFlags::MAP_NORESERVE)?;
            // SAFETY: the mapping was just made, and only one transport puts a file behind it.
            let file = transports
                .all()
                .find_map(|it| unsafe { it.share(pages.0, huge_page_len) }.transpose())
                .transpose()?;
            // A file sets its HugeTLB pages aside by itself, and they must not be asked for twice.
            if file.is_none() && huge_page_len.is_some() {
                pages = Pages::map(len, huge_page_len, MapFlags::empty())?;
            }
            let span = pages.0;
            // SAFETY: the range is the new mapping, and no advice given here changes its bytes.
            let advise = |advice| unsafe { libc::madvise(pointer(span.start), len.get(), advice) };
            // Huge pages speed up copies, but nothing depends on them.
            advise(libc::MADV_HUGEPAGE);
            if inherit == Inherit::Nothing {
                Errno::result(advise(libc::MADV_DONTFORK)).map_err(failed)?;
            }
            let shared = file.as_ref().filter(|_| inherit == Inherit::Copy);
            // SAFETY: `span` maps the whole file, and both outlive the result.
            let copy_on_write = shared.map(|(file, _)| unsafe {
                CopyOnWrite::new(span, BorrowedFd::borrow_raw(file.fd))
            });
            Ok(Self {
                _copy_on_write: copy_on_write,
                file,
                _pages: pages,
                span,
                stripe_len: span.len,
                is_reserved: huge_page_len.is_some(),
            })
        })
    }

    /// The region that shows peers `part`.
    ///
    /// # Safety
    /// The mapping must outlive every access to the region.
    pub(super) unsafe fn region(&self, part: Span) -> Region {
        assert!(self.span.contains(part));
        // SAFETY: `part` is mapped, and the caller keeps the mapping beyond every access.
        let region = unsafe { Region::new(part, Memory::Host) };
        region
            .with_file(self.file.as_ref().map(|it| it.0))
            .with_stripes(self.stripe_len.min(part.len))
    }

    /// # Safety
    /// `part` must start at a page, and nothing may be using its pages.
    pub(super) unsafe fn populate(&self, part: Span) -> Result<()> {
        assert!(self.span.contains(part));
        if self.is_reserved {
            return Ok(());
        }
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
