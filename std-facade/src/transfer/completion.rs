//! A batch shared between the threads that drive it and the one that waits for it.

use kvferry_core::{
    batch::{Batch, Failure, OpId},
    blocks::BlockList,
    slice::{Slice, SliceLimits},
};
use kvferry_hal::Path;
use kvferry_os::sync::{Condvar, Mutex, Unpoisoned};
use std::{mem, task::Waker, time::Duration};

pub(crate) type Outcome<E> = Result<(), Failure<E>>;

pub(crate) struct Completion<E> {
    state: Mutex<State<E>>,
    is_final: Condvar,
}

struct State<E> {
    batch: Batch<E>,
    /// Woken when the batch fails, so that they let go of it, and when its notification is due.
    drivers: Vec<Waker>,
    /// Woken when the batch has an outcome.
    watchers: Vec<Waker>,
    has_sleeper: bool,
    /// The slowest path that any bytes have taken.
    path: Option<Path>,
    /// While this is above zero, the batch's outcome is kept back.
    hold_count: usize,
}

impl<E: Clone> Completion<E> {
    pub(crate) fn new(batch: Batch<E>) -> Self {
        let state = State {
            batch,
            drivers: Vec::new(),
            watchers: Vec::new(),
            has_sleeper: false,
            path: None,
            hold_count: 0,
        };
        Self { state: Mutex::new(state), is_final: Condvar::new() }
    }

    pub(crate) fn claim<'a>(
        &self,
        blocks: impl Into<BlockList<'a>>,
        limits: SliceLimits,
    ) -> Option<(OpId, Slice)> {
        self.state.lock().unpoisoned().batch.claim(blocks, limits)
    }

    pub(crate) fn is_claimed(&self) -> bool {
        self.state.lock().unpoisoned().batch.is_claimed()
    }

    /// Some bytes have arrived by `path`. `finished` is their slice, if they were its last. Returns
    /// whether the batch is still running.
    pub(crate) fn complete(&self, path: Path, finished: Option<OpId>) -> bool {
        self.update(|state| {
            state.path = Some(state.path.map_or(path, |earlier| earlier.or_slower(path)));
            if let Some(id) = finished {
                state.batch.complete(id, Ok(()));
            }
            state.batch.is_running()
        })
    }

    /// Gives a slice up, which fails the batch. Nothing may touch its local memory any more.
    pub(crate) fn abandon(&self, id: OpId) {
        self.update(|state| state.batch.complete(id, Err(Failure::Cancelled)));
    }

    pub(crate) fn is_notification_due(&self) -> bool {
        self.state.lock().unpoisoned().is_notification_due()
    }

    pub(crate) fn notified(&self) {
        self.update(|state| state.batch.notified());
    }

    pub(crate) fn path(&self) -> Option<Path> {
        self.state.lock().unpoisoned().path
    }

    pub(crate) fn stop(&self, failure: Failure<E>) {
        self.update(|state| state.batch.stop(failure));
    }

    /// Keeps the outcome back until `release`. False if there is one already.
    pub(crate) fn hold(&self) -> bool {
        let mut state = self.state.lock().unpoisoned();
        let is_in_time = !state.is_final();
        state.hold_count += usize::from(is_in_time);
        is_in_time
    }

    pub(crate) fn release(&self) {
        self.update(|state| state.hold_count -= 1);
    }

    /// Whether a driver should go on at the time `now`. If so, it is woken when the batch fails.
    pub(crate) fn is_running(&self, now: Duration, driver: &Waker) -> bool {
        self.update(|state| {
            state.batch.handle_time(now);
            let is_running = state.batch.is_running();
            if is_running {
                enlist(&mut state.drivers, driver);
            }
            is_running
        })
    }

    /// The outcome, if there is one. If not, `watcher` is woken when there is.
    pub(crate) fn outcome(&self, watcher: Option<&Waker>) -> Option<Outcome<E>> {
        let mut state = self.state.lock().unpoisoned();
        let outcome = state.outcome();
        if let (None, Some(watcher)) = (&outcome, watcher) {
            enlist(&mut state.watchers, watcher);
        }
        outcome
    }

    /// The outcome, after sleeping for it for at most `timeout`.
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Outcome<E>> {
        let mut state = self.state.lock().unpoisoned();
        if !state.is_final() {
            state.has_sleeper = true;
            state = self.is_final.wait_timeout(state, timeout).unpoisoned().0;
        }
        state.outcome()
    }

    fn update<T>(&self, change: impl FnOnce(&mut State<E>) -> T) -> T {
        let mut state = self.state.lock().unpoisoned();
        let was_due = state.is_notification_due();
        let result = change(&mut state);
        let mut wakers = Vec::new();
        let has_failed =
            !state.batch.is_running() && !matches!(state.batch.outcome(), Some(Ok(())));
        if has_failed || !was_due && state.is_notification_due() {
            wakers.append(&mut state.drivers);
        }
        if state.is_final() {
            wakers.append(&mut state.watchers);
            if mem::take(&mut state.has_sleeper) {
                self.is_final.notify_all();
            }
        }
        // A watcher's waker is the user's code, and may call back.
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        result
    }
}

impl<E: Clone> State<E> {
    /// A held write may yet land, and the peer must not be told before it has.
    fn is_notification_due(&self) -> bool {
        self.hold_count == 0 && self.batch.is_notification_due()
    }

    fn is_final(&self) -> bool {
        self.hold_count == 0 && self.batch.outcome().is_some()
    }

    fn outcome(&self) -> Option<Outcome<E>> {
        let outcome = self.batch.outcome().filter(|_| self.hold_count == 0);
        outcome.map(|outcome| outcome.map_err(Failure::clone))
    }
}

fn enlist(wakers: &mut Vec<Waker>, waker: &Waker) {
    if !wakers.iter().any(|known| known.will_wake(waker)) {
        wakers.push(waker.clone());
    }
}
