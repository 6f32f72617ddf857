//! The task that keeps this engine's listing up to date, and the callers that wait for it.
//!
//! That task makes every write, so they stay in order.

use super::listing::Listing;
use crate::node::Node;
use kvferry_hal::Result;
use kvferry_metadata::RECORD_LIFETIME;
use kvferry_os::{
    executor::{self, Callers, Workers},
    sync::{Mutex, Unpoisoned},
};
use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

const ROUND_PERIOD: Duration = Duration::from_secs(2);
const _: () = assert!(4 * ROUND_PERIOD.as_secs() < RECORD_LIFETIME.as_secs());
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(1);
/// With more regions than this, a small change waits for the next round. Each write lists them all,
/// so registering one by one would otherwise take quadratic time.
const PROMPT_REGION_COUNT_MAX: u64 = 256;

/// What the publishing task shares with the engine's callers.
#[derive(Default)]
pub(super) struct Publisher(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest revision of the registry that a caller waits for.
    wanted: u64,
    /// The revision that the last round set out to publish.
    handled: u64,
    /// Whether the last round failed.
    is_cut_off: bool,
    is_closing: bool,
    is_running: bool,
    task: Option<Waker>,
    waiters: Vec<Waker>,
}

impl Publisher {
    pub(super) fn start(self: &Arc<Self>, listing: Listing, workers: &Workers) {
        self.0.lock().unpoisoned().is_running = true;
        let publisher = self.clone();
        workers.spawn(async move { publisher.maintain(listing).await });
    }

    /// Waits until the service has the regions of `node` as they are now, unless it is down.
    pub(super) fn flush(&self, node: &Node, callers: &Callers) {
        let (revision, region_count) = node.registry.revision_and_count();
        let change_count = revision.saturating_sub(self.0.lock().unpoisoned().handled);
        if region_count <= PROMPT_REGION_COUNT_MAX || 2 * change_count >= region_count {
            let ask = |state: &mut State| state.wanted = state.wanted.max(revision);
            let is_over = |state: &State| state.handled >= revision || state.is_cut_off;
            // The change stands, and is published, even if the wait is interrupted.
            let _ = callers.block_on(self.ask(ask, is_over, node.config.timeout));
        }
    }

    /// Removes the records, if the service answers soon.
    pub(super) fn withdraw(&self) {
        let withdrawal = self.ask(|state| state.is_closing = true, |_| false, WITHDRAW_TIMEOUT);
        // The engine's own callers are closed by now.
        let _ = Callers::new(None).and_then(|callers| callers.block_on(withdrawal));
        self.report(|state| state.is_running = false);
    }

    /// Tells the task of a request, and waits until it `is_over`, the task ends or time is up.
    async fn ask(
        &self,
        request: impl FnOnce(&mut State),
        is_over: impl Fn(&State) -> bool,
        timeout: Duration,
    ) -> Result<()> {
        let task = {
            let mut state = self.0.lock().unpoisoned();
            request(&mut state);
            state.task.take()
        };
        if let Some(task) = task {
            task.wake();
        }
        let wait = poll_fn(|context| {
            let mut state = self.0.lock().unpoisoned();
            if is_over(&state) || !state.is_running {
                return Poll::Ready(());
            }
            if !state.waiters.iter().any(|waiter| waiter.will_wake(context.waker())) {
                state.waiters.push(context.waker().clone());
            }
            Poll::Pending
        });
        executor::within(timeout, wait).await;
        Ok(())
    }

    async fn maintain(&self, mut listing: Listing) {
        while self.next_round().await {
            let revision = listing.revision();
            let result = listing.refresh().await;
            let was_cut_off = self.0.lock().unpoisoned().is_cut_off;
            match (&result, was_cut_off) {
                (Err(error), false) => log::warn!("{error}; new peers may not find this engine"),
                (Ok(()), true) => log::warn!("the metadata service answers again"),
                _ => {}
            }
            self.report(|state| {
                state.handled = revision;
                state.is_cut_off = result.is_err();
            });
        }
        if let Err(error) = listing.withdraw().await {
            log::info!("left the engine's records behind: {error}");
        }
        self.report(|state| state.is_running = false);
    }

    /// Waits until a round is due. False if the engine is closing.
    async fn next_round(&self) -> bool {
        let asked = poll_fn(|context| {
            let mut state = self.0.lock().unpoisoned();
            state.task = Some(context.waker().clone());
            let is_asked = state.is_closing || state.wanted > state.handled && !state.is_cut_off;
            if is_asked { Poll::Ready(()) } else { Poll::Pending }
        });
        executor::within(ROUND_PERIOD, asked).await;
        !self.0.lock().unpoisoned().is_closing
    }

    fn report(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock().unpoisoned();
        change(&mut state);
        let waiters = mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}
