//! Memory files. No directory lists them, so the kernel frees them with their last user.

use crate::{
    fault::{IMPOSTOR, because, unsupported},
    mapping::READ_WRITE,
    offer::Offer,
};
use kvferry_core::address::Span;
use kvferry_core::address::word;
use kvferry_hal::{Fault, FaultKind};
use nix::{
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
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
};

pub(crate) fn board_name(secret: u64) -> String {
    format!("kvferry-{secret:x}")
}

pub(crate) fn region_name(secret: u64, start: u64) -> String {
    format!("kvferry-{secret:x}-{start:x}")
}

/// The file behind some memory that peers can map. It takes pages only where it is used.
#[derive(Debug)]
pub struct MemoryFile {
    pub(crate) file: File,
    len: u64,
}

impl MemoryFile {
    pub(crate) fn create(name: &str, len: u64) -> Result<Self, Fault> {
        // A file past this limit would kill the process with SIGXFSZ.
        if getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(limit, _)| limit != RLIM_INFINITY) {
            return Err(unsupported("shared memory needs `ulimit -f unlimited`"));
        }
        let flags = MFdFlags::MFD_ALLOW_SEALING | MFdFlags::MFD_CLOEXEC;
        let file = File::from(memfd_create(name, flags).map_err(no_memory)?);
        file.set_len(len).map_err(no_memory)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map_err(no_memory)?;
        Ok(Self { file, len })
    }

    /// # Safety
    /// As for [`Shm::share`](crate::Shm::share).
    pub(crate) unsafe fn map_over(&self, span: Span) -> Result<(), Fault> {
        let len = NonZero::new(word(span.len)).ok_or(unsupported("the memory is empty"))?;
        let (start, flags) = (word(span.start), MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
        // SAFETY: the caller owns the range, and gives up its contents.
        let result = unsafe { mmap(NonZero::new(start), len, READ_WRITE, flags, &self.file, 0) };
        // A core dump would fill every unused page first, and peers would go on copying meanwhile.
        // SAFETY: the range was just mapped.
        let result =
            result.and_then(|at| unsafe { madvise(at, len.get(), MmapAdvise::MADV_DONTDUMP) });
        result.map_err(no_memory)
    }

    /// For [`Region::file`](kvferry_hal::Region::file).
    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Frees its pages now, although peers may still have them mapped.
    pub fn discard(self) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // If this fails, they are freed when the peers let go.
        let _ = fallocate(&self.file, flags, 0, self.len.cast_signed());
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
    // Merely to open a stranger's file, such as a device, could do harm. So its name comes first.
    let theirs = format!("/proc/{}/fd/{descriptor}", offer.pid);
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(theirs);
    let handle = handle.map_err(explain)?;
    let ours = format!("/proc/self/fd/{}", handle.as_raw_fd());
    if fs::read_link(&ours).map_err(explain)? != Path::new(&format!("/memfd:{name} (deleted)")) {
        return Err(IMPOSTOR);
    }
    // Root may trace anyone, but must not trust a board that another user writes.
    if handle.metadata().map_err(explain)?.uid() != geteuid().as_raw() {
        return Err(unsupported("the peer is another user's; run both as one user"));
    }
    File::options().read(true).write(true).open(ours).map_err(explain)
}
