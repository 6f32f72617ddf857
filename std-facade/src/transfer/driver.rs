//! Moving a transfer's slices over connections, as a [`Dispatcher`] decides.
//!
//! A transfer's first driver could do it all alone. For a large transfer it starts more, each with
//! a connection of its own, and all claim slices until none is left.

use super::{
    connection::{Connection, Connector},
    pool::{Checkout, PEER_CONNECTION_COUNT_MAX, Pool, Pooled},
    state::TransferState,
};
use crate::traffic::TrafficTable;
use kvferry_core::{
    batch::{Failure, OpId},
    transfer::{Action, Dispatcher, LANE_COUNT_MAX, Recovery},
};
use kvferry_hal::{Error, ErrorKind, LaneError, Op, Path, Result, Step, TransferContext, Wait};
use kvferry_os::{
    executor::{self, Workers},
    sync::Instant,
    warning::WarnOnce,
};
use std::{pin::pin, sync::Arc, time::Duration};

const COMPLETIONS_PER_TURN: u64 = 32;

/// What all the drivers of an engine share.
pub(crate) struct Drivers {
    pub(crate) workers: Arc<Workers>,
    pub(crate) traffic: Arc<TrafficTable>,
    pool: Pool<Connection>,
    connector: Box<dyn Connector>,
    core_count: usize,
    /// How long a further driver may take to connect.
    timeout: Duration,
    fallbacks: WarnOnce,
}

/// Moves slices of one transfer over one connection.
struct Driver<'a> {
    drivers: &'a Drivers,
    transfer: &'a Arc<TransferState>,
    checkout: Checkout<Connection>,
    dispatcher: Dispatcher,
    completed_count: u64,
    /// Whether the transfer has failed by an error of this connection.
    has_failed: bool,
}

impl Drivers {
    pub(crate) fn start(
        workers: Arc<Workers>,
        connector: Box<dyn Connector>,
        core_count: usize,
        timeout: Duration,
    ) -> Self {
        let pool = Pool::default();
        workers.spawn(pool.clone().sweep_forever());
        let (traffic, fallbacks) = Default::default();
        Self { workers, traffic, pool, connector, core_count, timeout, fallbacks }
    }

    /// Closes the idle connections, and from now on those that come back.
    pub(crate) fn close(&self) {
        self.pool.close();
    }

    /// Leaves a connection to `peer` in the pool. Gives false, and does nothing, if transfers have
    /// all the peer's connections and none has reached it yet.
    pub(crate) async fn connect(&self, peer: &str) -> Result<bool> {
        match self.pool.try_check_out(&peer.into(), 1) {
            Some(mut checkout) => self.ensure_connection(&mut checkout).await.map(|()| true),
            None => Ok(self.pool.is_reached(peer)),
        }
    }

    /// A connection to the peer, unless the transfer must wait for one.
    pub(super) fn try_check_out(&self, transfer: &TransferState) -> Option<Checkout<Connection>> {
        self.pool.try_check_out(&transfer.prepared.peer, PEER_CONNECTION_COUNT_MAX)
    }

    /// Returns when the transfer has failed, or other drivers have all that is left of it.
    /// `checkout` is from [`try_check_out`](Self::try_check_out).
    pub(super) async fn drive(
        self: &Arc<Self>,
        transfer: &Arc<TransferState>,
        checkout: Option<Checkout<Connection>>,
    ) {
        let (pool, peer) = (&self.pool, &transfer.prepared.peer);
        let checkout = match checkout {
            None => {
                let latest_progress = || pool.latest_progress(peer);
                Box::pin(transfer.while_queued(latest_progress, pool.check_out(peer))).await
            }
            checkout => checkout,
        };
        let Some(checkout) = checkout else { return };
        transfer.follow(&checkout.progress);
        // Pinned here, since each future that takes another by value copies it, and
        // this one is large.
        let work = pin!(async {
            let mut driver = Driver::new(self, transfer, checkout);
            let result = async {
                self.ensure_connection(&mut driver.checkout).await?;
                if driver.connection().is_own_process {
                    transfer.check_no_overlap()?;
                }
                driver.begin().await;
                let (len, block_count) = (transfer.byte_count(), transfer.blocks().count());
                self.start_more(transfer, driver.connection().lane().parallelism(len, block_count));
                driver.run().await
            };
            let result = result.await;
            driver.finish(result);
        });
        transfer.while_running(work).await;
        if let Some((name, message)) = transfer.prepared.notification.as_deref() {
            Box::pin(transfer.while_running(self.notify(transfer, name, message))).await;
        }
    }

    /// Waits for the other drivers, and then sends the transfer's notification.
    async fn notify(&self, transfer: &TransferState, name: &str, message: &str) {
        // `while_running` has had this task enlisted to be woken.
        while !transfer.completion.is_notification_due() {
            executor::until(Wait::NOTHING).await;
        }
        match self.connector.notify(&transfer.prepared.peer, name, message).await {
            Ok(()) => transfer.completion.notified(),
            Err(error) => {
                let error = error.with_hint("the bytes arrived, and only the notification failed");
                transfer.completion.stop(Failure::Error(error));
            }
        }
    }

    /// Starts drivers on the workers, so that there are up to `parallelism` in all.
    fn start_more(self: &Arc<Self>, transfer: &Arc<TransferState>, parallelism: u64) {
        let wanted = usize::try_from(parallelism).unwrap_or(usize::MAX);
        let driver_count = wanted.min(self.core_count).min(LANE_COUNT_MAX);
        for _ in 1..driver_count {
            // Other transfers to the peer count too: together they already keep as many lanes busy.
            let Some(mut checkout) = self.pool.try_check_out(&transfer.prepared.peer, driver_count)
            else {
                return;
            };
            let (drivers, transfer) = (self.clone(), transfer.clone());
            self.workers.spawn(async move {
                // The connection is worth having even if this transfer is over by the
                // time it is open.
                let opening = drivers.ensure_connection(&mut checkout);
                if let Some(Ok(())) = executor::within(drivers.timeout, opening).await {
                    let work = async {
                        let mut driver = Driver::new(&drivers, &transfer, checkout);
                        driver.begin().await;
                        let result = driver.run().await;
                        driver.finish(result);
                    };
                    transfer.while_running(work).await;
                }
            });
        }
    }

    async fn ensure_connection(&self, checkout: &mut Checkout<Connection>) -> Result<()> {
        if checkout.connection.is_none() {
            let mut connection = self.connector.connect(checkout.peer()).await?;
            connection.report_fallbacks(|cause, message| self.fallbacks.warn(cause, message));
            checkout.adopt(connection);
        }
        Ok(())
    }
}

impl<'a> Driver<'a> {
    fn new(
        drivers: &'a Drivers,
        transfer: &'a Arc<TransferState>,
        checkout: Checkout<Connection>,
    ) -> Self {
        let dispatcher = Dispatcher::default();
        Self { drivers, transfer, checkout, dispatcher, completed_count: 0, has_failed: false }
    }

    fn connection(&mut self) -> &mut Connection {
        self.checkout.connection.as_mut().expect("a driver runs only with a connection")
    }

    async fn begin(&mut self) {
        let (transfer, waker) = (self.context(), executor::waker().await);
        self.connection().choose_lane(&*transfer).await;
        self.connection().lane().begin(&transfer, &waker);
    }

    fn context(&self) -> Arc<dyn TransferContext> {
        self.transfer.clone()
    }

    async fn run(&mut self) -> Result<()> {
        let transfer = &**self.transfer;
        let TransferState { prepared, completion, .. } = transfer;
        let (blocks, fencing_token) = (prepared.blocks(), prepared.options.fencing_token);
        loop {
            let limits = self.connection().lane().limits();
            let claim = |limits| completion.claim(blocks, limits);
            match self.dispatcher.next_action(blocks, limits, || transfer.elapsed(), claim) {
                Action::Submit(id, slice) => {
                    let op = Op::new(id, prepared.direction, slice.pieces(blocks), fencing_token);
                    // SAFETY: the memory is ours until the transfer has an outcome, which waits for
                    // this id. The id goes back only after the lane has let go of the operation.
                    unsafe { self.connection().lane().submit(op) };
                }
                Action::Poll => self.poll().await?,
                // Choosing a lane may wait for a new connection, which only more work is worth.
                Action::LeaveFallback if !completion.is_claimed() => self.begin().await,
                Action::LeaveFallback | Action::Finish => return Ok(()),
            }
        }
    }

    async fn poll(&mut self) -> Result<()> {
        match self.connection().lane().poll() {
            Ok(Step::Completed(id, path)) => {
                // A lane that never has to wait would otherwise outrun the deadline.
                if self.handle_completion(id, path) {
                    executor::yield_now().await;
                }
            }
            Ok(Step::Progress) => executor::yield_now().await,
            Ok(Step::Blocked(event)) => {
                let (now, start) = (Instant::now(), self.transfer.progress.start);
                let connection = self.checkout.connection.as_mut();
                let moved_len = || connection.map_or(0, |it| it.lane().moved_len());
                if self.dispatcher.handle_blocked(now - start, moved_len) {
                    self.note_progress(now);
                }
                executor::until_either(event, start + self.dispatcher.next_sample()).await;
            }
            Ok(Step::Idle) => return Err(Error::new(ErrorKind::Protocol, "the lane lost a slice")),
            // Boxed, so that the many transfers that meet no error do not carry its state.
            Err(failure) => Box::pin(self.recover(failure)).await?,
        }
        Ok(())
    }

    /// Gives whether other tasks and the deadline are due for a turn.
    fn handle_completion(&mut self, id: OpId, path: Path) -> bool {
        let Some(moved) = self.dispatcher.handle_completion(id) else { return true };
        let (drivers, transfer) = (self.drivers, self.transfer);
        // Reported only now, since a wrong address or a dead peer fails on every transport.
        self.connection().report_fallbacks(|cause, message| drivers.fallbacks.warn(cause, message));
        log::debug!("{transfer}: {} bytes by {path}", moved.len);
        self.note_progress(Instant::now());
        self.completed_count += 1;
        let is_running = transfer.completion.complete(path, moved.ends_slice.then_some(id));
        let is_due = self.dispatcher.submitted_count() == 0
            || self.completed_count.is_multiple_of(COMPLETIONS_PER_TURN);
        is_running && is_due
    }

    async fn recover(&mut self, LaneError { error, recovery }: LaneError) -> Result<()> {
        self.has_failed = true;
        let is_reusable = self.connection().lane().is_reusable();
        match self.dispatcher.handle_error(self.transfer.elapsed(), recovery, is_reusable) {
            Recovery::Fail => return Err(error),
            Recovery::Retry => {}
            Recovery::NextTransport { is_lasting } => {
                self.connection().fall_back(error, is_lasting).await?;
                let (transfer, waker) = (self.context(), executor::waker().await);
                self.connection().lane().begin(&transfer, &waker);
            }
        }
        self.has_failed = false;
        // A lane that is unavailable has sent nothing, or has counted what it had sent.
        if recovery != (Recovery::NextTransport { is_lasting: false }) {
            self.transfer.note_retries(self.dispatcher.unfinished().len());
        }
        Ok(())
    }

    fn note_progress(&self, time: Instant) {
        self.transfer.progress.note(time);
        self.checkout.progress.note(time);
    }

    /// The error must become the transfer's before our drop gives up the slices, which cancels it.
    fn finish(&self, result: Result<()>) {
        if let Err(error) = result {
            self.transfer.completion.stop(Failure::Error(error));
        }
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        if self.dispatcher.unfinished().len() == 0 {
            return;
        }
        // The connection goes before the slices: until then, a lane may touch the caller's memory.
        let has_let_go = self.dispatcher.submitted_count() == 0;
        let is_lost =
            self.checkout.connection.take_if(|it| !(has_let_go && it.is_reusable())).is_some();
        if is_lost && (self.has_failed || self.transfer.time_left().is_zero()) {
            // If the peer's host has vanished, its other connections look healthy, and
            // each would fail.
            self.checkout.close_idle_connections();
        }
        self.dispatcher.unfinished().for_each(|id| self.transfer.completion.abandon(id));
    }
}
