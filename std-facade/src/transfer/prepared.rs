//! What a transfer is to move, checked once and ready to be started any number of times.

use kvferry_core::{
    address::{Block, Direction, FencingToken, total_len},
    blocks::{BlockList, PagePair, Strides},
};
use kvferry_hal::{Error, Result};
use std::{fmt, sync::Arc, time::Duration};

/// A transfer that is described and checked, for [`Engine::run`](crate::Engine::run) and
/// [`Engine::spawn`](crate::Engine::spawn). To start it again, or to clone it, copies no list.
#[derive(Clone)]
pub struct PreparedTransfer {
    pub(super) peer: Arc<str>,
    pub(super) direction: Direction,
    pattern: Arc<Pattern>,
    pub(crate) options: TransferOptions,
    /// The name and the message.
    pub(super) notification: Option<Arc<(String, String)>>,
}

/// The parts of a [`BlockList`]. Without strides, the runs are a plain list of blocks.
pub(crate) struct Pattern {
    pub(crate) runs: Vec<Block>,
    pub(crate) strides: Vec<Strides>,
    pub(crate) pages: Vec<PagePair>,
    /// The sum of the blocks' lengths.
    pub(crate) len: u64,
}

/// What a caller may choose for one transfer.
#[derive(Clone, Copy, Debug)]
pub struct TransferOptions {
    /// The transfer fails unless this token stays current.
    pub fencing_token: Option<FencingToken>,
    /// The limit on the whole transfer, in place of the engine's.
    pub timeout: Option<Duration>,
    /// The transfer fails once no transfer to its peer has made progress for this long.
    pub stall_timeout: Duration,
    /// Whether local memory that a transport cannot use is copied, instead of refused.
    pub may_stage: bool,
}

impl TransferOptions {
    pub(crate) const USUAL: Self =
        Self { fencing_token: None, timeout: None, stall_timeout: Duration::MAX, may_stage: false };
    pub(crate) const STAGED: Self = Self { may_stage: true, ..Self::USUAL };
}

/// Names a transfer in an error.
pub(crate) fn operation(peer: &str, direction: Direction) -> String {
    match direction {
        Direction::Read => format!("read from {peer:?}"),
        Direction::Write => format!("write to {peer:?}"),
    }
}

impl PreparedTransfer {
    /// A transfer of `blocks`, to or from `peer`.
    pub fn new(peer: &str, direction: Direction, blocks: impl Into<Vec<Block>>) -> Result<Self> {
        let runs = blocks.into();
        let len =
            total_len(&runs).map_err(|it| Error::invalid(it).during(operation(peer, direction)))?;
        Ok(Self::of(peer, direction, Pattern { runs, strides: Vec::new(), pages: Vec::new(), len }))
    }

    /// No block of `pattern` may run past the address space.
    pub(crate) fn of(peer: &str, direction: Direction, pattern: Pattern) -> Self {
        let (peer, pattern) = (peer.into(), pattern.into());
        Self { peer, direction, pattern, options: TransferOptions::USUAL, notification: None }
    }

    /// The same transfer, which fails if it takes longer than `timeout`, whatever the engine's is.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// The same transfer, which [notifies](crate::Engine::notify) the peer once every byte has
    /// arrived. It succeeds only when the peer has the notification too. After a failure the peer
    /// may have both all the same, so a retry can notify it twice.
    pub fn with_notification(self, name: impl Into<String>, message: impl Into<String>) -> Self {
        Self { notification: Some(Arc::new((name.into(), message.into()))), ..self }
    }

    pub(crate) fn with_options(self, options: TransferOptions) -> Self {
        Self { options, ..self }
    }

    /// How many bytes it moves.
    pub fn byte_count(&self) -> u64 {
        self.pattern.len
    }

    pub(crate) fn blocks(&self) -> BlockList<'_> {
        let Pattern { runs, strides, pages, .. } = &*self.pattern;
        if strides.is_empty() { runs.into() } else { BlockList::pattern(runs, strides, pages) }
    }
}

impl fmt::Display for PreparedTransfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&operation(&self.peer, self.direction))
    }
}

impl fmt::Debug for PreparedTransfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PreparedTransfer({self}, {} bytes)", self.byte_count())
    }
}
