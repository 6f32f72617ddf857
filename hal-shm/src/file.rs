//! Memory files. No directory lists them, so the kernel frees them with their last user.

use crate::{
    fault::{IMPOSTOR, because, unsupported},
    mapping::READ_WRITE,
    offer::Offer,
};
use kvferry_core::address::{Span, word};
use kvferry_hal::{Fault, FaultKind, RegionFile};
use kvferry_os::fork::{Private, without_forks};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    libc,
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, MmapAdvise, madvise, mmap},
        resource::{RLIM_INFINITY, Resource, getrlimit},
    },
    unistd::geteuid,
};
use std::{
    fs::{self, File},
    io,
    num::NonZero,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

pub(crate) fn control_block_name(secret: u64) -> String {
    format!("kvferry-{secret:x}")
}

pub(crate) fn memory_name(secret: u64, id: u64) -> String {
    format!("kvferry-{secret:x}-{id:x}")
}

/// A file of `len` bytes, which takes pages only where it is used.
pub(crate) fn create(name: &str, len: u64) -> Result<Private<File>, Fault> {
    // A file past this limit would kill the process with SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(limit, _)| limit != RLIM_INFINITY) {
        return Err(unsupported("shared memory needs `ulimit -f unlimited`"));
    }
    let flags = MFdFlags::MFD_ALLOW_SEALING | MFdFlags::MFD_CLOEXEC;
    let file = without_forks(|| memfd_create(name, flags).map(File::from).map(Private::new));
    let file = file.map_err(no_memory)?;
    file.set_len(len).map_err(no_memory)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&*file, FcntlArg::F_ADD_SEALS(seals)).map_err(no_memory)?;
    Ok(file)
}

/// The file behind some memory that peers can map.
#[derive(Debug)]
pub(crate) struct MemoryFile {
    _file: Private<File>,
    listing: RegionFile,
}

impl MemoryFile {
    /// # Safety
    /// As for [`Transport::share`](kvferry_hal::Transport::share).
    pub(crate) unsafe fn map_over(span: Span, secret: u64) -> Result<Self, Fault> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let file = create(&memory_name(secret, id), span.len)?;
        let len = NonZero::new(word(span.len)).ok_or(unsupported("the memory is empty"))?;
        let (start, flags) = (word(span.start), MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
        // SAFETY: the caller owns the range, and gives up its contents.
        let start = unsafe { mmap(NonZero::new(start), len, READ_WRITE, flags, &*file, 0) };
        // A core dump would fill every unused page first, and peers would go on copying meanwhile.
        // SAFETY: the range was just mapped.
        let advise = |at| unsafe { madvise(at, len.get(), MmapAdvise::MADV_DONTDUMP) };
        start.and_then(advise).map_err(no_memory)?;
        let listing = RegionFile { fd: file.as_raw_fd(), id, start: span.start };
        Ok(Self { _file: file, listing })
    }

    /// For [`Region::file`](kvferry_hal::Region::file).
    pub(crate) fn listing(&self) -> RegionFile {
        self.listing
    }
}

fn no_memory(error: impl Into<io::Error>) -> Fault {
    Fault::new(FaultKind::Exhausted, "no shared memory").with_os_code(error.into().raw_os_error())
}

/// Opens afresh the memory file called `name`, which the process of `offer` has as `descriptor`.
pub(crate) fn open_remote(offer: &Offer, descriptor: RawFd, name: &str) -> Result<File, Fault> {
    let explain = |error: io::Error| match error.raw_os_error() {
        Some(libc::ENOENT) => because("the peer's process is not to be seen in /proc")(error),
        Some(libc::EACCES | libc::EPERM) => because(
            "this process may not inspect the peer; run both as one user, with equal privileges",
        )(error),
        _ => because("the peer's memory file cannot be opened")(error),
    };
    // Merely to open a stranger's file, such as a device, could do harm. So its name is
    // checked first.
    let theirs = format!("/proc/{}/fd/{descriptor}", offer.pid);
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(theirs);
    let handle = handle.map_err(explain)?;
    let ours = format!("/proc/self/fd/{}", handle.as_raw_fd());
    if fs::read_link(&ours).map_err(explain)? != Path::new(&format!("/memfd:{name} (deleted)")) {
        return Err(IMPOSTOR);
    }
    // Root may trace anyone, but must not trust a control block that another user writes.
    if handle.metadata().map_err(explain)?.uid() != geteuid().as_raw() {
        return Err(unsupported("the peer is another user's; run both as one user"));
    }
    File::options().read(true).write(true).open(ours).map_err(explain)
}
