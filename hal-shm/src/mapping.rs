//! Mappings of rings, of control blocks and of peers' memory.

use crate::fault::{because, unsupported};
use kvferry_core::address::{LocalAddr, Span, word};
use kvferry_hal::{Fault, VolatileSlice};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap},
        statfs::{FsType, HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs},
    },
};
use std::{ffi::c_void, fs::File, num::NonZero, ptr::NonNull};

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A shared mapping of a memory file. A forked child does not inherit it, and so keeps no
/// dead peer's memory.
pub(crate) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
    owner: u32,
}

// SAFETY: a mapping only hands out its address, which any thread may use or unmap.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only the address and volatile views.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file`.
    pub(crate) fn new(file: &File, len: u64) -> Result<Self, Fault> {
        Self::near(0, file, len)
    }

    /// As `new`, for a file that holds regions. It must come from a process of this user. It may
    /// have HugeTLB pages, since its owner gives them back only when no copy is running.
    pub(crate) fn of_payload(file: &File, len: u64) -> Result<Self, Fault> {
        Self::map(0, (file, &[TMPFS_MAGIC, HUGETLBFS_MAGIC]), len)
    }

    /// As `new`, at `address` if that is free.
    pub(crate) fn near(address: u64, file: &File, len: u64) -> Result<Self, Fault> {
        Self::map(address, (file, &[TMPFS_MAGIC]), len)
    }

    fn map(address: u64, (file, kinds): (&File, &[FsType]), len: u64) -> Result<Self, Fault> {
        // An access would kill this process past the end of a file, and also in a hole of a HugeTLB
        // file when no huge page is free.
        let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_retain);
        let has_room = seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK))
            && fstatfs(file).is_ok_and(|it| kinds.contains(&it.filesystem_type()))
            && file.metadata().is_ok_and(|metadata| metadata.len() >= len);
        let len = NonZero::new(word(len))
            .filter(|_| has_room)
            .ok_or(unsupported("the peer's memory file is short, or could shrink"))?;

        let failed = because("shared memory cannot be mapped");
        let hint = NonZero::new(word(address));
        // SAFETY: without `MAP_FIXED`, the kernel takes only a free address.
        let start = unsafe { mmap(hint, len, READ_WRITE, MapFlags::MAP_SHARED, file, 0) };
        let start = start.map_err(&failed)?;
        let mapping = Self { start, len: len.get(), owner: std::process::id() };
        for advice in [MmapAdvise::MADV_DONTFORK, MmapAdvise::MADV_DONTDUMP] {
            // SAFETY: the range is the mapping that was just made.
            unsafe { madvise(start, len.get(), advice) }.map_err(&failed)?;
        }
        Ok(mapping)
    }

    /// All its bytes, which another process may be writing.
    pub(crate) fn memory(&self) -> VolatileSlice<'_> {
        let span = Span::new(LocalAddr::of(self.start()).0, self.len as u64);
        // SAFETY: the range is this mapping, whose file cannot shrink.
        unsafe { VolatileSlice::new(span) }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child, something else may be at that address.
        if self.owner == std::process::id() {
            // SAFETY: the range is this mapping, and its users borrow it.
            let _ = unsafe { munmap(self.start, self.len) };
        }
    }
}
