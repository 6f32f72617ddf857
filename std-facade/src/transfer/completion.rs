//! A batch shared between the threads that carry it and the one that waits for it.
//!
//! The loom models compile this very file, so it uses nothing of this crate but `sync`.

use crate::sync::{Condvar, Mutex, Unpoisoned};
use kvferry_core::{
    address::Block,
    batch::{Batch, Failure, OpId},
    slice::{Slice, SliceLimits},
};
use std::{mem, task::Waker, time::Duration};

pub(crate) type Outcome<E> = Result<(), Failure<E>>;

pub(crate) struct Completion<E> {
    state: Mutex<State<E>>,
    is_final: Condvar,
}

struct State<E> {
    batch: Batch<E>,
    /// Woken when the batch fails, so that they let go of it.
    carriers: Vec<Waker>,
    /// Woken when it has an outcome.
    watchers: Vec<Waker>,
    has_sleeper: bool,
    /// While this is above zero, the batch's outcome is kept back.
    hold_count: usize,
}

impl<E: Clone> Completion<E> {
    pub(crate) fn new(batch: Batch<E>) -> Self {
        let state = State {
            batch,
            carriers: Vec::new(),
            watchers: Vec::new(),
            has_sleeper: false,
            hold_count: 0,
        };
        Self { state: Mutex::new(state), is_final: Condvar::new() }
    }

    pub(crate) fn claim(&self, blocks: &[Block], limits: SliceLimits) -> Option<(OpId, Slice)> {
        self.state.lock().unpoisoned().batch.claim(blocks, limits)
    }

    /// To be called only when nothing touches the slice's local memory any more. Returns whether
    /// the batch is still running.
    pub(crate) fn complete(&self, op_id: OpId, outcome: Outcome<E>) -> bool {
        self.update(|state| {
            state.batch.complete(op_id, outcome);
            state.batch.is_running()
        })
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

    /// Whether a carrier should go on at the time `now`. If so, it is woken when the batch fails.
    pub(crate) fn is_running(&self, now: Duration, carrier: &Waker) -> bool {
        self.update(|state| {
            state.batch.handle_time(now);
            let is_running = state.batch.is_running();
            if is_running {
                enlist(&mut state.carriers, carrier);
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
        let result = change(&mut state);
        let mut wakers = Vec::new();
        if !state.batch.is_running() && !matches!(state.batch.outcome(), Some(Ok(()))) {
            wakers.append(&mut state.carriers);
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
