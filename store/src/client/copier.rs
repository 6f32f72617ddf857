//! Copying objects out of our segment, in place of replicas that were lost.

use super::{
    line::Dialer,
    moves::{Moves, positions},
    put::patience_for,
};
use crate::{
    Result,
    host::{Memory, Task},
    protocol::{Reply, Request, Stamp},
};
use kvferry::{Direction, Span};
use std::sync::Arc;

/// When it is dropped it waits for its thread, which keeps the engine open.
pub(super) struct Copier {
    source: Arc<Source>,
    join: Option<Task>,
}

struct Source {
    dialer: Dialer,
    memory: Arc<dyn Memory>,
}

impl Copier {
    pub(super) fn new(dialer: Dialer, memory: Arc<dyn Memory>) -> Self {
        Self { source: Arc::new(Source { dialer, memory }), join: None }
    }

    /// Copies one batch on a thread of its own, unless one is under way.
    pub(super) fn start(&mut self, member: Stamp) {
        let report = |error| log::debug!("cannot rebuild replicas: {error}");
        if Arc::strong_count(&self.source) == 1 {
            self.wait();
            let source = self.source.clone();
            let copy = Box::new(move || source.copy_batch(member).unwrap_or_else(report));
            self.join = self.source.dialer.host.spawn("kvferry-copier", copy).map_err(report).ok();
        }
    }

    fn wait(&mut self) {
        self.join.take().into_iter().for_each(|join| join());
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.wait();
    }
}

impl Source {
    fn copy_batch(&self, member: Stamp) -> Result<()> {
        let (dialer, timeout) = (&self.dialer, self.dialer.reply_timeout());
        let mut line = dialer.dial().map_err(|it| it.error)?;
        let reply = dialer.exchange(&mut line, &Request::Rebuild(member), timeout)?;
        let (placement, starts) = dialer.interpret(reply, |reply| match reply {
            Reply::Copies(it, starts) if it.is_sound(starts.len()) => Some((it, starts)),
            _ => None,
        })?;
        if !placement.has_bytes_to_move() {
            return Ok(());
        }
        let mut moves = Moves::new(&placement.holders);
        for (copy, start) in placement.objects.iter().flatten().zip(starts) {
            let source = Span::new(start, copy.len);
            if !self.memory.payload().contains(source) {
                return Err(dialer.garbled());
            }
            copy.replicas.iter().for_each(|&replica| moves.add(replica, 0, source));
        }
        let patience = patience_for(&placement, moves.len(), true);
        // SAFETY: each source is in our segment, which `self` keeps.
        let failures =
            unsafe { moves.run(dialer, Direction::Write, &placement.holders, patience) }?;
        let commit = Request::Commit { failed: positions(&failures).collect() };
        dialer.exchange(&mut line, &commit, timeout).map(drop)
    }
}
