//! What the store's logic needs of the machine that it runs on. A simulation provides the same.

use crate::{Error, Result};
use kvferry::{Block, Direction, Span};
use std::{ops::Range, time::Duration};

/// Work for another thread, or the wait for its end.
pub type Task = Box<dyn FnOnce() + Send>;

/// Time, and the end of all waits.
pub trait Clock: Send + Sync {
    /// From any origin. It runs on while the process is frozen.
    fn now(&self) -> Duration;

    /// Fails once this is closed.
    fn sleep(&self, time: Duration) -> Result<()>;

    /// Makes every wait fail, now and later.
    fn close(&self);

    /// Fails once this is closed.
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

    /// Runs all transfers at once, and gives the failure of each. One fails once its holder has made
    /// no progress for `stall_timeout`. Calls `tick` some twenty times a second. Fails as a whole if that
    /// gives false, or our own engine fails.
    ///
    /// # Safety
    /// As for [`kvferry::Engine::transfer`].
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
    /// For the caller.
    pub error: Error,
    /// Whether that is because there is certainly no master.
    pub has_no_master: bool,
}

/// The blocks for one holder.
pub struct HolderTransfer<'a> {
    /// What transfers call it.
    pub engine: &'a str,
    /// The address of a word there, and the value that it must have.
    pub fencing_token: (u64, u64),
    /// At least one.
    pub blocks: Vec<Block>,
}

/// A connection that carries messages in order. After a failure it must be dropped.
pub trait Connection: Send + Sync {
    /// Sends what `encode` appends.
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, timeout: Duration) -> Result<()>;

    /// The next message, unless `timeout` passes first.
    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>>;

    /// Has it break once the other host has acknowledged nothing for `timeout`.
    fn expect_delivery_within(&self, timeout: Duration) -> Result<()>;

    /// Sends a last message, and waits a moment for the master to have seen it. This works when the
    /// host is closed, too.
    fn finish(self: Box<Self>, encode: &dyn Fn(Vec<u8>) -> Vec<u8>);
}

/// Lent memory and its fencing tokens, as in [`kvferry::internal::Segment`].
pub trait Memory: Send + Sync {
    /// Where objects go.
    fn payload(&self) -> Span;

    /// Where the fencing token of fence index 0 is.
    fn fence_table_start(&self) -> u64;

    /// Gives all fencing tokens one fresh value.
    fn reset(&self) -> Result<u64>;

    /// Adds one to a fencing token.
    fn revoke(&self, fence_index: u32);

    /// Whether no write goes on under the revoked fencing tokens of `fence_indices`.
    fn is_fenced(&self, fence_indices: Range<u32>) -> bool;

    /// Whether its engine is still open.
    fn is_served(&self) -> bool;

    /// Whether another engine has taken the name of its own, so that no peer finds it.
    fn is_displaced(&self) -> bool;
}

/// Where a master keeps its state, as named blobs.
pub trait Storage {
    /// `None` if there is none of that name.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// Replaces a blob as a whole, or deletes it. On success that outlasts a power cut.
    fn write(&self, name: &str, blob: Option<&[u8]>) -> Result<()>;
}

/// etcd, as a master sees it. The calls are those of [`kvferry::internal::Election`].
pub trait ElectionService: Clock {
    /// The leader's address.
    fn leader(&self) -> Result<Option<String>>;

    /// That of the latest leader.
    fn epoch(&self) -> Result<Option<u64>>;

    /// Succeeds if there is no leader, and the latest had the first of `epochs`.
    fn claim(&self, address: &str, epochs: (Option<u64>, u64), lifetime: Duration) -> Result<bool>;

    /// Whether our claim stands, for a whole lifetime from this call on.
    fn renew(&self, epoch: u64) -> Result<bool>;

    /// As [`Storage::read`].
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// As [`Storage::write`]. Fails unless our claim stands.
    fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()>;

    /// As `sleep`, but it ends early once the master has something to save.
    fn pause(&self, time: Duration) -> Result<()>;

    /// Ends our claim, if etcd can be reached at once. This works when closed, too.
    fn resign(&self, epoch: u64);
}
