//! A disk's two files on a real file system.

use crate::{
    disk::Found,
    host::{DiskFiles, File},
    protocol::BLOCK_LEN,
};
use kvferry_os::{fork::Private, sync::Unpoisoned};
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, OFlag, PosixFadviseAdvice, fallocate, fcntl, posix_fadvise},
    sys::statvfs::fstatvfs,
};
use std::{
    fs::{self, TryLockError},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::Mutex,
    time::{Duration, SystemTime},
};

pub(super) const EXTENSIONS: [&str; 2] = ["data", "index"];
/// The data file grows by this much at a time, so that it lies in few pieces.
const GROWTH_LEN: u64 = 64 << 20;

pub(super) struct Files {
    pub(super) data: RealFile,
    pub(super) index: RealFile,
    /// The data file grows no longer than this.
    pub(super) data_len_max: u64,
    /// The data file stops growing when one of this many parts of the file system is free.
    pub(super) free_parts: u64,
    growing: Mutex<()>,
}

pub(super) struct RealFile {
    /// A forked child must not keep the file's lock.
    file: Private<fs::File>,
    /// Whether this is a data file whose file system has no direct I/O. Its pages are then dropped
    /// from the page cache after use.
    pub(super) is_cached_data: bool,
}

impl Files {
    /// Opens the files at `stem` with their two extensions, or creates them.
    pub(super) fn open(stem: &Path) -> io::Result<Self> {
        let [data, index] = EXTENSIONS.map(|it| RealFile::open(&stem.with_extension(it), true));
        let (data, index) = (data?, index?);
        Ok(Self { data, index, data_len_max: 0, free_parts: 1, growing: Mutex::default() })
    }

    /// What the files at `stem` are, of which one may be missing. It changes neither.
    pub(super) fn find_header(stem: &Path) -> io::Result<Found> {
        let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        match EXTENSIONS.map(|it| RealFile::open(&stem.with_extension(it), false)) {
            [Ok(data), Ok(index)] => Found::in_files([&data, &index]),
            [Ok(file), Err(error)] | [Err(error), Ok(file)] if is_missing(&error) => {
                Found::in_files([&file, &file])
            }
            [Err(error), _] | [_, Err(error)] => Err(error),
        }
    }

    /// Returns false if another holder has the files.
    pub(super) fn lock(&self) -> io::Result<bool> {
        match self.index.file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }

    /// How many more bytes the data file may take of its file system.
    pub(super) fn available_len(&self) -> io::Result<u64> {
        let usage = fstatvfs(&*self.data.file)?;
        if usage.blocks() == 0 {
            // The file system does not tell its size.
            return Ok(u64::MAX);
        }
        let spare_count = usage.blocks_available().saturating_sub(usage.blocks() / self.free_parts);
        Ok(spare_count.saturating_mul(usage.fragment_size()))
    }
}

impl RealFile {
    /// A missing file is created `for_writing`.
    fn open(path: &Path, for_writing: bool) -> io::Result<Self> {
        let mut options = fs::File::options();
        options.read(true).write(for_writing).create(for_writing).mode(0o600);
        // Without the second flag, the open of a named pipe would wait.
        options.custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits());
        let file = Private::new(options.open(path)?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{path:?} is no plain file"),
            ));
        }
        Ok(Self { file, is_cached_data: false })
    }

    /// Has reads and writes pass the page cache by, where the file system allows it.
    pub(super) fn use_direct_io(&mut self) {
        let set_flags = |flags| fcntl(&*self.file, nix::fcntl::F_SETFL(flags)).is_ok();
        // Some file systems take the flag, and then refuse the I/O.
        let is_direct = set_flags(OFlag::O_DIRECT) && Found::in_files([&*self, &*self]).is_ok();
        self.is_cached_data = !is_direct && set_flags(OFlag::empty());
    }

    /// Makes reads see only what is on the disk. After a sync that has failed, even in an earlier
    /// process, the page cache may have changes that will never be written.
    pub(super) fn forget_cached(&self) -> io::Result<()> {
        self.file.sync_data()?;
        Ok(posix_fadvise(&*self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
    }

    /// A length of zero reaches to the end. Dirty pages stay, but begin to be written.
    fn drop_pages(&self, offset: u64, len: usize) {
        if self.is_cached_data
            && let (Ok(offset), Ok(len)) = (offset.try_into(), len.try_into())
        {
            let _ =
                posix_fadvise(&*self.file, offset, len, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    }
}

impl DiskFiles for Files {
    fn data(&self) -> &dyn File {
        &self.data
    }

    fn index(&self) -> &dyn File {
        &self.index
    }

    fn grow_data(&self, len: u64) -> io::Result<()> {
        let _growing = self.growing.lock().unpoisoned();
        let old_len = self.data.size()?;
        if len <= old_len {
            return Ok(());
        }
        let reach = old_len.saturating_add(self.available_len()?) / BLOCK_LEN * BLOCK_LEN;
        if reach < len {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let new_len = (len + GROWTH_LEN).min(self.data_len_max).min(reach).max(len);
        let [start, added] =
            [old_len, new_len - old_len].map(|it| it.try_into().unwrap_or(i64::MAX));
        match fallocate(&*self.data.file, FallocateFlags::empty(), start, added) {
            Err(Errno::EOPNOTSUPP) => self.data.file.set_len(new_len),
            result => Ok(result?),
        }
    }

    fn wall_time(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}

impl File for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut len = 0;
        while len < buffer.len() {
            match self.file.read_at(&mut buffer[len..], offset + len as u64) {
                Ok(count) => {
                    len += count;
                    // This is the file's end, and direct I/O could not go on from there.
                    if count == 0 || !(count as u64).is_multiple_of(BLOCK_LEN) {
                        break;
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.drop_pages(offset, buffer.len());
        Ok(len)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)?;
        self.drop_pages(offset, bytes.len());
        Ok(())
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.file.set_len(len)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        self.drop_pages(0, 0);
        Ok(())
    }
}
