//! What the store's logic needs of the machine that it runs on. A simulation provides the same.

use crate::{Error, Result};
use kvferry::{Block, Direction, Span};
use std::{io, ops::Range, time::Duration};

/// Work for another thread, or the wait for its end.
pub type Task = Box<dyn FnOnce() + Send>;

/// Time, and the end of all waits.
pub trait Clock: Send + Sync {
    /// The time since any fixed origin. It runs on while the process is frozen.
    fn now(&self) -> Duration;

    /// Waits for `time`. Fails once the clock is closed.
    fn sleep(&self, time: Duration) -> Result<()>;

    /// Makes every wait fail, now and later.
    fn close(&self);

    /// Fails once the clock is closed.
    fn check_open(&self) -> Result<()>;
}

/// A client's machine. Every call blocks.
pub trait Host: Clock {
    /// Runs `task` on a new thread, and gives what waits for it.
    fn spawn(&self, name: &str, task: Task) -> Result<Task>;

    /// Whether etcd says where the master is.
    fn has_elections(&self) -> bool;

    /// The master's address, or nothing if etcd knows of no leader.
    fn leader(&self, timeout: Duration) -> Result<Option<String>>;

    /// Connects to a master.
    fn dial(
        &self,
        address: &str,
        timeout: Duration,
    ) -> std::result::Result<Box<dyn Connection>, DialError>;

    /// Whether transfers to `engine` could start within `timeout`.
    fn reaches(&self, engine: &str, timeout: Duration) -> bool;

    /// Runs all `transfers` at once, and returns the failure of each. A transfer fails once its
    /// holder has made no progress for `stall_timeout`. Calls `tick` some twenty times a second.
    /// Fails as a whole if `tick` returns false, or our own engine fails.
    ///
    /// # Safety
    /// The local ranges must stay valid for `direction`, as for [`kvferry::Engine::transfer`].
    unsafe fn transfer(
        &self,
        direction: Direction,
        transfers: Vec<HolderTransfer<'_>>,
        stall_timeout: Duration,
        tick: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Option<Error>>>;
}

/// Why there is no connection to a master.
pub struct DialError {
    /// The error to show the caller.
    pub error: Error,
    /// Whether there is certainly no master, as opposed to one that is out of reach.
    pub has_no_master: bool,
}

/// The blocks for one holder.
pub struct HolderTransfer<'a> {
    /// The name of the holder's engine.
    pub engine: &'a str,
    /// The address of a word in the holder's memory, and the value that it must have.
    pub fencing_token: (u64, u64),
    /// The blocks to move, of which there is at least one.
    pub blocks: Vec<Block>,
}

/// A connection that carries messages in order. After a failure it must be dropped.
pub trait Connection: Send + Sync {
    /// Sends what `encode` appends.
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, timeout: Duration) -> Result<()>;

    /// The next message, unless `timeout` passes first.
    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>>;

    /// Makes the connection break once the other host has acknowledged nothing for `timeout`.
    fn expect_delivery_within(&self, timeout: Duration) -> Result<()>;

    /// Breaks the connection, and drops what the kernel has yet to deliver. A connection that does
    /// not go through the kernel has nothing to do.
    fn reset(&self) {}

    /// Sends a last message, and waits a moment for the master to have seen it. This works when the
    /// host is closed, too.
    fn finish(self: Box<Self>, encode: &dyn Fn(Vec<u8>) -> Vec<u8>);
}

/// Lent memory and its fencing tokens, as in [`kvferry::internal::Segment`].
pub trait Memory: Send + Sync {
    /// Where objects go.
    fn payload(&self) -> Span;

    /// The address of the fencing token at token index 0.
    fn fencing_table_start(&self) -> u64;

    /// Gives all fencing tokens one fresh value, and returns it.
    fn reset(&self) -> Result<u64>;

    /// Adds one to a fencing token, so that transfers under its old value fail.
    fn revoke(&self, token_index: u32);

    /// Whether no write goes on under the revoked fencing tokens at `token_indices`.
    fn is_fenced(&self, token_indices: Range<u32>) -> bool;

    /// Whether the memory's engine is still open.
    fn is_served(&self) -> bool;

    /// Whether another engine has taken the name of the memory's engine, so that no peer finds it.
    fn is_displaced(&self) -> bool;
}

/// The two files of a holder's disk, which no other holder uses meanwhile.
pub trait DiskFiles: Send + Sync {
    /// The file of the objects' bytes. Its reads and writes are whole blocks, aligned in memory
    /// too.
    fn data(&self) -> &dyn File;

    /// The file of the replica index.
    fn index(&self) -> &dyn File;

    /// Makes the data file at least `len` bytes long, and takes the space for that.
    fn grow_data(&self, len: u64) -> io::Result<()>;

    /// The time since the Unix epoch.
    fn wall_time(&self) -> Duration;
}

/// A power cut may lose or tear any change to a file since its last `sync`.
pub trait File: Send + Sync {
    /// The file's length.
    fn size(&self) -> io::Result<u64>;

    /// Fills `buffer` as far as the file goes, and returns how far that is.
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes all of `bytes`.
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Cuts off all from `len` on.
    fn truncate(&self, len: u64) -> io::Result<()>;

    /// Makes every earlier change outlast a power cut.
    fn sync(&self) -> io::Result<()>;
}

/// Where a master keeps its state, as named blobs.
pub trait Storage {
    /// The blob called `name`, if there is one.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// Replaces a blob as a whole, or deletes it. On success that outlasts a power cut.
    fn write(&self, name: &str, blob: Option<&[u8]>) -> Result<()>;
}

/// etcd, as a master sees it. The calls are those of [`kvferry_metadata::Election`].
pub trait ElectionService: Clock {
    /// The leader's address.
    fn leader(&self) -> Result<Option<String>>;

    /// The epoch of the latest leader.
    fn epoch(&self) -> Result<Option<u64>>;

    /// Claims the leadership with the second of `epochs`. Succeeds if there is no leader, and the
    /// latest had the first.
    fn claim(&self, address: &str, epochs: (Option<u64>, u64), lifetime: Duration) -> Result<bool>;

    /// Whether our claim stands, for a whole lifetime from this call on.
    fn renew(&self, epoch: u64) -> Result<bool>;

    /// Reads a blob of the state, as [`Storage::read`] does.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// Writes a blob of the state, as [`Storage::write`] does. Fails unless our claim stands.
    fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()>;

    /// Sleeps, but wakes early once the master has something to save.
    fn pause(&self, time: Duration) -> Result<()>;

    /// Ends our claim, if etcd can be reached at once. This works when closed, too.
    fn resign(&self, epoch: u64);
}
