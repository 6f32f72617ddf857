//! The initiator's side. A [`Job`] is a batch of blocks for one peer; carriers move its slices over
//! lanes from the [`Pool`]; its owner watches through a [`Transfer`].

mod background;
mod carrier;
mod completion;
mod dial;
mod hold;
mod job;
mod link;
mod pool;
mod tcp_link;

pub(crate) use background::Backlog;
pub(crate) use carrier::connect;
#[cfg(feature = "rdma")]
pub(crate) use dial::until_idle;
pub(crate) use hold::hold;
pub(crate) use job::Job;
pub use job::Terms;
pub(crate) use link::Link;
pub use link::Path;
pub(crate) use pool::Pool;

use crate::{
    Result,
    node::Node,
    owner::Owner,
    runtime::{INTERRUPT_PERIOD, Tick, interrupted},
};
use kvferry_core::batch::Failure;
use std::{
    fmt,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

/// A transfer under way. Wait for it, poll it, or `.await` it on any runtime.
///
/// Once it has an outcome, the engine never touches its local memory again. Dropping it before
/// that [cancels](Transfer::cancel) it. A waker is called on the engine's threads, and so must not
/// itself wait for a transfer or close the engine.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    job: Arc<Job>,
    owner: Owner,
    interrupt: Option<fn() -> bool>,
}

impl Transfer {
    /// Carries `job` on this thread.
    pub(crate) fn run(
        node: &Arc<Node>,
        job: Job,
        mut tick: Option<Tick<'_>>,
    ) -> Result<Option<Path>> {
        let transfer = Self::new(node, job);
        // In a block, since the job has no outcome until an interrupted carrier is dropped.
        let led = {
            let lead = pin!(async {
                carrier::lead(node, &transfer.job).await;
                Ok(())
            });
            node.callers.block_on_with(lead, tick.as_deref_mut().map(|it| it as Tick<'_>))
        };
        if let Err(error) = led {
            transfer.job.completion.stop(Failure::Error(error));
        }
        let outcome = transfer.wait_with(tick.unwrap_or(&mut || true));
        node.owner.check()?;
        transfer.job.count(node);
        outcome.map(|()| transfer.job.path())
    }

    /// Leaves `job` to the workers.
    pub(crate) fn spawn(node: &Arc<Node>, job: Job) -> Result<Self> {
        let transfer = Self::new(node, job);
        background::spawn(node, &transfer.job).map(|()| transfer)
    }

    fn new(node: &Node, job: Job) -> Self {
        Self { job: Arc::new(job), owner: node.owner, interrupt: node.config.interrupt }
    }

    /// How it ended, if it has. Does not block.
    pub fn outcome(&self) -> Option<Result<()>> {
        match self.owner.check() {
            Ok(()) => self.job.completion.outcome(None).map(|outcome| self.job.explain(outcome)),
            forked => Some(forked),
        }
    }

    /// The path of the bytes that have arrived so far, if any have.
    pub fn path(&self) -> Option<Path> {
        self.job.path()
    }

    /// Blocks until it has an outcome, which is by its deadline at the latest.
    pub fn wait(&self) -> Result<()> {
        self.wait_with(&mut || true)
    }

    /// The same, where `tick` is called some twenty times a second, and gives false to cancel.
    #[doc(hidden)]
    pub fn wait_with(&self, tick: &mut dyn FnMut() -> bool) -> Result<()> {
        loop {
            // Checked each time round, since the interrupt hook may fork.
            self.owner.check()?;
            if let Some(outcome) = self.job.completion.wait(INTERRUPT_PERIOD) {
                return self.job.explain(outcome);
            }
            if self.interrupt.is_some_and(|is_interrupted| is_interrupted())
                || self.owner.check().is_ok() && !tick()
            {
                self.job.completion.stop(Failure::Error(interrupted()));
            }
        }
    }

    /// Stops it, and returns once it has an outcome. If it had finished, its outcome stands;
    /// otherwise its destination is left undefined. A write to a peer that does not answer takes
    /// until it has expired there: 1 s, or longer on a slow link.
    pub fn cancel(&self) {
        if self.owner.check().is_ok() {
            self.job.completion.stop(Failure::Cancelled);
            while self.job.completion.wait(INTERRUPT_PERIOD).is_none() {}
        }
    }
}

impl Future for &Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.owner.check()?;
        let outcome = self.job.completion.outcome(Some(context.waker()));
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(self.job.explain(outcome)))
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut &*self).poll(context)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transfer({})", self.job)
    }
}
