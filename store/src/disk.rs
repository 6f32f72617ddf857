//! A holder's disk: a data file with the bytes of its replicas, and an index file with its replica
//! index. `docs/disk.md` has the format.
//!
//! The master decides what lies where. This module only carries that out, and keeps account of
//! whether the disk can take writes.

mod buffer;
mod fencing;
mod format;
mod index;
mod job;

pub(crate) use buffer::Buffers;
pub(crate) use format::{FORMAT_VERSION, Found, Header};
pub(crate) use index::DiskIndex;
pub use index::list_entries;

use crate::{
    host::{DiskFiles, Host, Memory},
    protocol::{BLOCK_LEN, Stamp},
};
use buffer::Buffer;
use fencing::FencingTable;
use kvferry::ByteSize;
use kvferry_os::{sync::Unpoisoned, warning::Throttle};
use std::{
    io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

/// The shortest disk. Anything less is a size whose unit was forgotten.
pub(crate) const DISK_LEN_MIN: u64 = 1 << 20;
/// The data file's first block is its header, and the master's offsets count from there.
pub(crate) const DATA_START: u64 = BLOCK_LEN;
const DAY: Duration = Duration::from_secs(24 * 3600);
// After a failure the disk takes no writes for a pause, which doubles until one succeeds.
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(64);

/// Where a holder keeps objects besides its memory, and how many.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskConfig {
    /// The folder, which is created if need be. Several holders may share one.
    pub folder: PathBuf,
    /// The most bytes of objects. By default 2 TiB, or less if that would leave under a tenth of
    /// the file system free.
    pub len: Option<u64>,
    /// The most bytes of objects to write in one day, from midnight UTC. Any number by default.
    pub daily_write_len: Option<u64>,
    /// The most objects. By default there may be one for each 4 KiB, and at least a million.
    pub object_count: Option<u64>,
}

impl DiskConfig {
    /// A disk with the default limits.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), len: None, daily_write_len: None, object_count: None }
    }
}

/// What a holder's disk is made of.
pub struct DiskParts {
    /// The disk's files.
    pub files: Arc<dyn DiskFiles>,
    /// What logs call the files.
    pub name: String,
    /// The most bytes of objects.
    pub len: u64,
    /// The most bytes of objects to write in one day.
    pub daily_write_len: u64,
    /// The most objects.
    pub object_count: u64,
}

/// What the threads of one disk share.
pub(crate) struct Disk {
    pub(crate) parts: DiskParts,
    host: Arc<dyn Host>,
    /// The memory of the same holder.
    memory: Arc<dyn Memory>,
    fencing_table: Mutex<FencingTable>,
    condition: Mutex<Condition>,
    warnings: Throttle,
}

#[derive(Default)]
struct Condition {
    member: Stamp,
    /// The number of a day since the Unix epoch, and the bytes that were written in it.
    day: u64,
    written_len: u64,
    /// Whether a job has been refused in that day.
    is_day_spent: bool,
    /// Until this time, only this much of the disk takes writes.
    limit: (Duration, u64),
    pause: Duration,
    /// Whether a read or a write has failed since the index last looked.
    has_failed: bool,
}

impl Disk {
    pub(crate) fn new(parts: DiskParts, host: Arc<dyn Host>, memory: Arc<dyn Memory>) -> Self {
        let (fencing_table, condition, warnings) = Default::default();
        Self { parts, host, memory, fencing_table, condition, warnings }
    }

    /// The disk's member id.
    pub(crate) fn member(&self) -> Stamp {
        self.condition().member
    }

    /// How much of the disk, from its start, takes writes now.
    pub(crate) fn writable_len(&self) -> u64 {
        let (condition, now) = (self.condition(), self.host.now());
        match condition.limit {
            _ if condition.is_day_spent => 0,
            (end, len) if now < end => len,
            _ => self.parts.len,
        }
    }

    /// Counts `len` bytes against the day's writes, unless they would be too many.
    fn charge(&self, len: u64) -> bool {
        let (mut condition, DiskParts { name, daily_write_len, .. }) =
            (self.condition(), &self.parts);
        let total = condition.written_len.saturating_add(len);
        if total <= *daily_write_len {
            condition.written_len = total;
        } else if !std::mem::replace(&mut condition.is_day_spent, true) {
            let bound = ByteSize(*daily_write_len);
            log::warn!(
                "{name} has had its {bound} of writes for today; new objects stay in memory"
            );
        }
        total <= *daily_write_len
    }

    /// Stops the writes for a pause. If the disk is only full, its first `usable_len` bytes go on.
    fn report_failure(&self, error: &io::Error, usable_len: u64) {
        let (mut condition, now) = (self.condition(), self.host.now());
        condition.has_failed |= usable_len == 0;
        if now < condition.limit.0 {
            condition.limit.1 = usable_len.min(condition.limit.1);
            return;
        }
        condition.pause = (2 * condition.pause).clamp(PAUSE_MIN, PAUSE_MAX);
        condition.limit = (now + condition.pause, usable_len);
        drop(condition);
        let (name, used) = (&self.parts.name, ByteSize(usable_len));
        self.warnings.warn(format_args!(
            "{}",
            match usable_len {
                0 => format!("{name} fails: {error}; new objects stay in memory for now"),
                _ => format!("{name} cannot grow beyond {used} for now: {error}"),
            }
        ));
    }

    fn report_success(&self) {
        let mut condition = self.condition();
        if condition.limit.0 + condition.pause < self.host.now() {
            condition.pause = Duration::ZERO;
        }
    }

    /// Locks the condition, and resets its count of writes if a new day has begun.
    fn condition(&self) -> MutexGuard<'_, Condition> {
        let day = self.parts.files.wall_time().as_secs() / DAY.as_secs();
        let mut condition = self.condition.lock().unpoisoned();
        if condition.day != day {
            (condition.day, condition.written_len, condition.is_day_spent) = (day, 0, false);
        }
        condition
    }
}

/// Fails if not even the data file's header can be read. A read that has just failed then says
/// nothing of its own blocks, and must not cost their objects.
fn check_readable(files: &dyn DiskFiles) -> io::Result<()> {
    files.data().read(Buffer::default().get(BLOCK_LEN), 0).map(drop)
}
