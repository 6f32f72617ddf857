//! Moving an operation's bytes: one transfer for each holder, all at once.

use crate::{Error, ErrorKind, Result, protocol::Holder};
use kvferry::{Block, Direction, Engine, LocalAddr, RemoteAddr, Span, internal::Terms};
use kvferry_core::address::Permit;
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

    /// Gives each holder's failure, if it has one. Fails as a whole if our own engine does.
    /// No holder is waited for beyond `patience`, or the engine's own timeout.
    ///
    /// # Safety
    /// As for [`Engine::transfer`].
    pub(super) unsafe fn run(
        self,
        engine: &Engine,
        direction: Direction,
        holders: &[Holder],
        patience: Duration,
    ) -> Result<Vec<Option<kvferry::Error>>> {
        let mut jobs: Vec<_> =
            self.0.into_iter().enumerate().filter(|it| !it.1.is_empty()).collect();
        let to = |at: usize| {
            let Holder { engine, permit: (word, value), .. } = &holders[at];
            let permit = Some(Permit { word: RemoteAddr(*word), value: *value });
            (Terms { permit, patience, may_stage: true }, engine)
        };
        let (last, mut failures) = (jobs.pop(), vec![None; holders.len()]);
        let submit = |(at, blocks)| {
            let (terms, peer) = to(at);
            // SAFETY: the caller's duty is the same, and the transfer is dropped before we return.
            (at, unsafe { engine.submit_under(terms, peer, direction, blocks) })
        };
        let others: Vec<_> = jobs.into_iter().map(submit).collect();
        // The last runs on this thread, which for most calls saves every thread switch.
        let ours = last.map(|(at, blocks)| {
            let (terms, peer) = to(at);
            // SAFETY: the caller's duty is the same.
            (at, unsafe { engine.transfer_under(terms, peer, direction, blocks) }.map(drop))
        });
        let others = others.into_iter().map(|(at, it)| (at, it.and_then(|it| it.wait())));
        for (at, result) in ours.into_iter().chain(others) {
            match result {
                Err(error) if is_ours(&error) => return Err(error.into()),
                result => failures[at] = result.err(),
            }
        }
        Ok(failures)
    }
}

fn is_ours(error: &kvferry::Error) -> bool {
    matches!(error.kind(), kvferry::ErrorKind::Cancelled | kvferry::ErrorKind::Closed)
}

pub(super) fn transfer_error(error: &kvferry::Error) -> Error {
    Error::new(ErrorKind::Transfer, error.to_string())
}
