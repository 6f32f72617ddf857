//! Moving an operation's bytes: one transfer for each holder, all at once.

use super::line::Dialer;
use crate::{Error, ErrorKind, Result, host::Shipment, protocol::Holder};
use kvferry::{Block, Direction, LocalAddr, RemoteAddr, Span};
use std::time::Duration;

/// The blocks for each holder of a placement.
pub(super) struct Moves(Vec<Vec<Block>>);

/// So that one key's null pointer does not fail the others of its holder.
pub(super) fn check_local(local: Span) -> Result<()> {
    if local.len > 0 && (local.start == 0 || local.end().is_none()) {
        return Err(Error::invalid(format!("the buffer of {local} is impossible")));
    }
    Ok(())
}

impl Moves {
    pub(super) fn new(holders: &[Holder]) -> Self {
        Self(vec![Vec::new(); holders.len()])
    }

    /// Moves `local` to or from the bytes at `offset` in a replica.
    pub(super) fn add(&mut self, (holder, start): (u32, u64), offset: u64, local: Span) {
        let remote = RemoteAddr(start + offset);
        self.0[holder as usize].push(Block {
            local: LocalAddr(local.start),
            remote,
            len: local.len,
        });
    }

    /// In bytes.
    pub(super) fn len(&self) -> u64 {
        self.0.iter().flatten().map(|block| block.len).fold(0, u64::saturating_add)
    }

    /// Gives each holder's failure, if it has one. Fails as a whole if our own engine does.
    /// No holder is waited for beyond `patience`, or the engine's own timeout.
    ///
    /// # Safety
    /// As for [`kvferry::Engine::transfer`].
    pub(super) unsafe fn run(
        self,
        dialer: &Dialer,
        direction: Direction,
        holders: &[Holder],
        patience: Duration,
    ) -> Result<Vec<Option<Error>>> {
        let (mut places, mut shipments) = (Vec::new(), Vec::new());
        for (at, blocks) in self.0.into_iter().enumerate().filter(|it| !it.1.is_empty()) {
            places.push(at);
            shipments.push(Shipment {
                engine: &holders[at].engine,
                permit: holders[at].permit,
                blocks,
            });
        }
        // SAFETY: the caller's duty is the same.
        let results = unsafe { dialer.host.transfer(direction, shipments, patience) }?;
        let mut failures = vec![None; holders.len()];
        places.into_iter().zip(results).for_each(|(at, failure)| failures[at] = failure);
        Ok(failures)
    }
}

/// Those of the holders that failed.
pub(super) fn positions(failures: &[Option<Error>]) -> impl Iterator<Item = u32> {
    (0..).zip(failures).filter(|it| it.1.is_some()).map(|it| it.0)
}

pub(super) fn transfer_error(error: &Error) -> Error {
    Error::new(ErrorKind::Transfer, error.to_string())
}
