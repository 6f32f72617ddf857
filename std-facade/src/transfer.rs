//! The initiator's side of the engine. A *driver* moves the slices of a transfer over a
//! `connection` from the `pool`, and the transfer's owner watches through a [`Transfer`].
//!
//! The loom models and the simulation compile this module as it is, so it takes its locks, its
//! clock and its executor from `kvferry_os`, and reaches peers only through a [`Connector`].

mod completion;
mod connection;
mod driver;
mod pool;
mod prepared;
mod state;

pub(crate) use connection::{Connection, Connector};
pub(crate) use driver::Drivers;
pub(crate) use prepared::{Pattern, operation};
pub use prepared::{PreparedTransfer, TransferOptions};
pub(crate) use state::TransferState;

use crate::traffic::TrafficTable;
use completion::Outcome;
use kvferry_core::batch::Failure;
use kvferry_hal::{Error, ErrorKind, Path, Result, TransferContext};
use kvferry_os::{
    executor::{Callers, Detach, INTERRUPT_PERIOD, Tick, interrupted, run_detached},
    process::Owner,
    sync::{Mutex, Unpoisoned},
};
use pool::Checkout;
use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

/// The limit for each peer, so that a frozen peer cannot use up the share of the others.
const BACKGROUND_COUNT_MAX: usize = 65_536;

/// Starts an engine's transfers.
pub(crate) struct Initiator {
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) callers: Callers,
    owner: Owner,
    interrupt: Option<fn() -> bool>,
    /// How many background transfers have no outcome yet, by peer.
    background_counts: Arc<Mutex<HashMap<Arc<str>, usize>>>,
}

/// Ends a background transfer if the engine closes and drops its task.
struct BackgroundTask {
    drivers: Arc<Drivers>,
    counts: Arc<Mutex<HashMap<Arc<str>, usize>>>,
    state: Arc<TransferState>,
}

impl Initiator {
    /// `interrupt` is the hook that `callers` have.
    pub(crate) fn new(drivers: Drivers, callers: Callers, interrupt: Option<fn() -> bool>) -> Self {
        Self {
            drivers: drivers.into(),
            callers,
            owner: Owner::this_process(),
            interrupt,
            background_counts: Arc::default(),
        }
    }

    /// Drives the transfer on this thread, and returns once it has an outcome.
    pub(crate) fn run(&self, state: TransferState, tick: Option<Tick<'_>>) -> Result<Option<Path>> {
        let checkout = self.drivers.try_check_out(&state);
        self.run_on(&self.handle(state), checkout, tick)
    }

    /// As [`run`](Self::run), where all that may sleep runs inside `detach`.
    pub(crate) fn run_briefly(
        &self,
        state: TransferState,
        detach: Detach<'_>,
    ) -> Result<Option<Path>> {
        let checkout = self.drivers.try_check_out(&state);
        let connection = checkout.as_ref().and_then(|it| it.connection.as_ref());
        let is_brief =
            connection.is_some_and(|it| it.has_low_latency()) && !state.has_device_memory();
        let transfer = self.handle(state);
        if !is_brief {
            return run_detached(detach, || self.run_on(&transfer, checkout, None));
        }
        let drive = async {
            self.drivers.drive(&transfer.state, checkout).await;
            Ok(())
        };
        let driven = self.callers.block_on_briefly(drive, detach);
        match transfer.outcome() {
            Some(outcome) if driven.is_ok() => outcome.map(|()| transfer.path()),
            _ => run_detached(detach, || self.finish(&transfer, driven, None)),
        }
    }

    fn run_on(
        &self,
        transfer: &Transfer,
        checkout: Option<Checkout<Connection>>,
        mut tick: Option<Tick<'_>>,
    ) -> Result<Option<Path>> {
        // In a block, since the transfer has no outcome until an interrupted driver is dropped.
        let driven = {
            let drive = pin!(async {
                self.drivers.drive(&transfer.state, checkout).await;
                Ok(())
            });
            self.callers.block_on_with(drive, tick.as_deref_mut().map(|it| it as Tick<'_>))
        };
        self.finish(transfer, driven, tick)
    }

    /// Waits for the outcome, once this thread's driver has ended as `driven` says.
    fn finish(
        &self,
        transfer: &Transfer,
        driven: Result<()>,
        tick: Option<Tick<'_>>,
    ) -> Result<Option<Path>> {
        if let Err(error) = driven {
            transfer.state.completion.stop(Failure::Error(error));
        }
        transfer.wait_with(tick.unwrap_or(&mut || true)).map(|()| transfer.path())
    }

    /// Leaves the transfer to the workers.
    pub(crate) fn spawn(&self, state: TransferState) -> Result<Transfer> {
        match self
            .background_counts
            .lock()
            .unpoisoned()
            .entry(state.prepared.peer.clone())
            .or_default()
        {
            &mut BACKGROUND_COUNT_MAX => {
                let cause =
                    format!("{BACKGROUND_COUNT_MAX} transfers are under way; wait for some");
                return Err(Error::new(ErrorKind::Exhausted, cause));
            }
            count => *count += 1,
        }
        let transfer = self.handle(state);
        let (drivers, counts) = (self.drivers.clone(), self.background_counts.clone());
        let task = BackgroundTask { drivers, counts, state: transfer.state.clone() };
        self.drivers.workers.spawn(async move { task.run().await });
        Ok(transfer)
    }

    fn handle(&self, state: TransferState) -> Transfer {
        let traffic = self.drivers.traffic.clone();
        Transfer { state: Arc::new(state), traffic, owner: self.owner, interrupt: self.interrupt }
    }
}

impl BackgroundTask {
    async fn run(&self) {
        self.drivers.drive(&self.state, self.drivers.try_check_out(&self.state)).await;
        // Other drivers, or a hold, may still keep the outcome back.
        poll_fn(|context| match self.state.completion.outcome(Some(context.waker())) {
            Some(_) => Poll::Ready(()),
            None => Poll::Pending,
        })
        .await;
    }
}

impl Drop for BackgroundTask {
    fn drop(&mut self) {
        match self.counts.lock().unpoisoned().entry(self.state.prepared.peer.clone()) {
            Entry::Occupied(last) if *last.get() == 1 => _ = last.remove(),
            entry => _ = entry.and_modify(|count| *count -= 1),
        }
        self.state.completion.stop(Failure::Cancelled);
        let has_succeeded = matches!(self.state.completion.outcome(None), Some(Ok(())));
        self.state.record(&self.drivers.traffic, has_succeeded);
    }
}

/// A transfer under way. Wait for it, poll it, or `.await` it on any runtime.
///
/// Once it has an outcome, the engine never touches its local memory again. Dropping it before
/// that [cancels](Transfer::cancel) it. A waker is called on the engine's threads, and so must not
/// itself wait for a transfer or close the engine.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    state: Arc<TransferState>,
    traffic: Arc<TrafficTable>,
    owner: Owner,
    interrupt: Option<fn() -> bool>,
}

impl Transfer {
    /// How it ended, if it has. Does not block.
    pub fn outcome(&self) -> Option<Result<()>> {
        match self.owner.check() {
            Ok(()) => self.state.completion.outcome(None).map(|outcome| self.conclude(outcome)),
            forked => Some(forked),
        }
    }

    /// The path of the bytes that have arrived so far, if any have.
    pub fn path(&self) -> Option<Path> {
        self.state.completion.path()
    }

    /// Blocks until it has an outcome, which is by its deadline at the latest.
    pub fn wait(&self) -> Result<()> {
        self.wait_with(&mut || true)
    }

    /// As [`wait`](Self::wait), where `tick` is called some twenty times a second, and gives
    /// false to cancel.
    #[doc(hidden)]
    pub fn wait_with(&self, tick: &mut dyn FnMut() -> bool) -> Result<()> {
        loop {
            // Checked each time round, since the interrupt hook may fork.
            self.owner.check()?;
            if let Some(outcome) = self.state.completion.wait(INTERRUPT_PERIOD) {
                return self.conclude(outcome);
            }
            if self.interrupt.is_some_and(|is_interrupted| is_interrupted())
                || self.owner.check().is_ok() && !tick()
            {
                self.state.completion.stop(Failure::Error(interrupted()));
            }
        }
    }

    /// Stops it, and returns once it has an outcome. If it had finished, its outcome stands;
    /// otherwise its destination is left undefined. A write to a peer that does not answer takes
    /// until it has expired there: 1 s, or longer on a slow link.
    pub fn cancel(&self) {
        if self.owner.check().is_ok() {
            self.state.completion.stop(Failure::Cancelled);
            while self.state.completion.wait(INTERRUPT_PERIOD).is_none() {}
        }
    }

    /// Counts the transfer before its owner hears of `outcome`.
    fn conclude(&self, outcome: Outcome<Error>) -> Result<()> {
        self.state.record(&self.traffic, outcome.is_ok());
        self.state.explain(outcome)
    }
}

impl Future for &Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.owner.check()?;
        let outcome = self.state.completion.outcome(Some(context.waker()));
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(self.conclude(outcome)))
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
        write!(f, "Transfer({})", self.state)
    }
}
