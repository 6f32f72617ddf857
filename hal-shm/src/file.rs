//! Memory files. No directory lists them, so the kernel frees them with their last user.

use crate::{
    fault::unsupported,
    mapping::{Mapping, READ_WRITE},
};
use kvferry_core::address::{Span, word};
use kvferry_hal::{Fault, FaultKind};
use kvferry_os::fork::{Private, without_forks};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    libc,
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, MmapAdvise, madvise, mmap},
        resource::{RLIM_INFINITY, Resource, getrlimit},
    },
};
use std::{fs::File, io, num::NonZero};

/// A file of `len` bytes, which takes pages only where it is used.
pub(crate) fn create(name: &str, len: u64) -> Result<Private<File>, Fault> {
    create_with(name, len, MFdFlags::empty())
}

fn create_with(name: &str, len: u64, flags: MFdFlags) -> Result<Private<File>, Fault> {
    // A file past this limit would kill the process with SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(limit, _)| limit != RLIM_INFINITY) {
        return Err(unsupported("shared memory needs `ulimit -f unlimited`"));
    }
    let flags = flags | MFdFlags::MFD_ALLOW_SEALING | MFdFlags::MFD_CLOEXEC;
    let file = without_forks(|| memfd_create(name, flags).map(File::from).map(Private::new));
    let file = file.map_err(no_memory)?;
    file.set_len(len).map_err(no_memory)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&*file, FcntlArg::F_ADD_SEALS(seals)).map_err(no_memory)?;
    Ok(file)
}

/// Puts a new file behind `span`, so that peers can map it.
///
/// # Safety
/// As for [`Transport::share`](kvferry_hal::Transport::share).
pub(crate) unsafe fn map_over(
    span: Span,
    huge_page_len: Option<u64>,
) -> Result<Private<File>, Fault> {
    let huge =
        huge_page_len.map_or(0, |len| libc::MFD_HUGETLB | len.ilog2() << libc::MFD_HUGE_SHIFT);
    let file = create_with("kvferry-memory", span.len, MFdFlags::from_bits_retain(huge))?;
    if huge_page_len.is_some() {
        // The first mapping sets the pages aside for the file. That can fail, and a failed
        // `MAP_FIXED` would leave the caller's range unmapped.
        Mapping::of_payload(&file, span.len)?;
    }
    let len = NonZero::new(word(span.len)).ok_or(unsupported("the memory is empty"))?;
    let (start, flags) = (word(span.start), MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
    // SAFETY: the caller owns the range, and gives up its contents.
    let start = unsafe { mmap(NonZero::new(start), len, READ_WRITE, flags, &*file, 0) };
    // A core dump would fill every unused page first, and peers would go on copying meanwhile.
    // SAFETY: the range was just mapped.
    let advise = |at| unsafe { madvise(at, len.get(), MmapAdvise::MADV_DONTDUMP) };
    start.and_then(advise).map(|()| file).map_err(no_memory)
}

fn no_memory(error: impl Into<io::Error>) -> Fault {
    Fault::new(FaultKind::Exhausted, "no shared memory").with_os_code(error.into().raw_os_error())
}
