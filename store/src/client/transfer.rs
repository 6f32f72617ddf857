//! Moving an operation's bytes: one transfer for each holder, all at once.

use super::connection::{Dialer, MasterConnection};
use crate::{
    Error, ErrorKind, Result,
    host::HolderTransfer,
    protocol::{HolderInfo, Place, Request},
};
use kvferry::{Block, Direction, LocalAddr, RemoteAddr, Span};
use std::time::Duration;

/// How long a holder may make no progress, where another could take its place.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// The connection of an operation, which keeps its space for as long as it is renewed.
pub(super) struct Operation {
    pub(super) connection: MasterConnection,
    timeout: Duration,
    renewed_at: Duration,
}

/// The blocks for each holder of a placement.
pub(crate) struct TransferPlan(Vec<Vec<Block>>);

/// Checks a buffer ahead, so that one key's null pointer does not fail the other keys of its
/// holder.
pub(super) fn check_local(local: Span) -> Result<()> {
    if local.len > 0 && (local.start == 0 || local.end().is_none()) {
        return Err(Error::invalid(format!("the buffer of {local} is impossible")));
    }
    Ok(())
}

impl Operation {
    /// The operation's timeout counts from now.
    pub(super) fn new(connection: MasterConnection, timeout: Duration) -> Self {
        Self { renewed_at: connection.now(), connection, timeout }
    }

    pub(super) fn is_expired(&self) -> bool {
        self.connection.now().saturating_sub(self.renewed_at) > self.timeout
    }

    /// Renews the operation if that is due. Call this often while its bytes move.
    pub(super) fn renew(&mut self) {
        let now = self.connection.now();
        let age = now.saturating_sub(self.renewed_at);
        // If the connection has failed, the master ends the operation, and its holders fence it.
        if self.timeout / 4 < age
            && age <= self.timeout
            && self.connection.send(&Request::Renew, STALL_TIMEOUT).is_ok()
        {
            self.renewed_at = now;
        }
    }
}

impl TransferPlan {
    pub(crate) fn new(holders: &[HolderInfo]) -> Self {
        Self(vec![Vec::new(); holders.len()])
    }

    /// Moves `local` to or from the bytes at `offset` in a replica.
    pub(crate) fn add(&mut self, (holder, place): (usize, &Place), offset: u64, local: Span) {
        let mut next = local.start;
        place.visit(offset, local.len, |remote, len| {
            self.0[holder].push(Block { local: LocalAddr(next), remote: RemoteAddr(remote), len });
            next += len;
        });
    }

    /// Returns each holder's failure, if it has one. Fails as a whole if our own engine does.
    /// `stall_timeout` and `tick` are as for [`Host::transfer`](crate::host::Host::transfer).
    ///
    /// # Safety
    /// The local ranges must stay valid for `direction`, as for [`kvferry::Engine::transfer`].
    pub(super) unsafe fn run(
        self,
        dialer: &Dialer,
        direction: Direction,
        holders: &[HolderInfo],
        stall_timeout: Duration,
        tick: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Option<Error>>> {
        let (mut places, mut transfers) = (Vec::new(), Vec::new());
        for (at, blocks) in self.0.into_iter().enumerate().filter(|it| !it.1.is_empty()) {
            places.push(at);
            let HolderInfo { engine, fencing_token, .. } = &holders[at];
            transfers.push(HolderTransfer { engine, fencing_token: *fencing_token, blocks });
        }
        // SAFETY: our caller keeps the local ranges valid.
        let results = unsafe { dialer.host.transfer(direction, transfers, stall_timeout, tick) }?;
        let mut failures = vec![None; holders.len()];
        for (at, failure) in places.into_iter().zip(results) {
            let name = &holders[at].segment;
            failures[at] =
                failure.map(|it| Error::new(it.kind(), format!("the holder {name:?} fails: {it}")));
        }
        Ok(failures)
    }
}

/// The position of each holder that failed, with its error.
pub(super) fn errors(failures: &[Option<Error>]) -> impl Iterator<Item = (usize, &Error)> {
    failures.iter().enumerate().filter_map(|(at, failure)| Some((at, failure.as_ref()?)))
}

/// The positions of the holders that failed, as the master takes them.
pub(super) fn positions(failures: &[Option<Error>]) -> impl Iterator<Item = u32> {
    (0..).zip(failures).filter(|it| it.1.is_some()).map(|it| it.0)
}

pub(super) fn transfer_error(error: &Error) -> Error {
    Error::new(ErrorKind::Transfer, error.to_string())
}
