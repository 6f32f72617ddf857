//! The result of work that another thread or task does, and that can be called off until it starts.

use crate::{
    Error, ErrorKind, Result,
    sync::{Condvar, Mutex, Unpoisoned},
};
use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

/// Dropping it calls the work off, unless that has started.
pub(super) struct Pending<T>(Arc<Shared<T>>);

/// The worker's end. Dropping it fails the work.
pub(super) struct Promise<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    is_done: Condvar,
}

struct State<T> {
    stage: Stage<T>,
    waker: Option<Waker>,
}

enum Stage<T> {
    Queued,
    Running,
    Done(Result<T>),
    /// Called off, or done and taken.
    Over,
}

impl<T> Pending<T> {
    pub(super) fn new() -> (Promise<T>, Self) {
        let pending = Self::at(Stage::Queued);
        (Promise(pending.0.clone()), pending)
    }

    pub(super) fn ready(result: Result<T>) -> Self {
        Self::at(Stage::Done(result))
    }

    fn at(stage: Stage<T>) -> Self {
        let state = Mutex::new(State { stage, waker: None });
        Self(Arc::new(Shared { state, is_done: Condvar::new() }))
    }

    /// It is ready only once.
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Result<T>> {
        let state = &mut *self.0.state.lock().unpoisoned();
        match mem::replace(&mut state.stage, Stage::Over) {
            Stage::Done(result) => Poll::Ready(result),
            stage => {
                state.stage = stage;
                state.waker.get_or_insert_with(|| waker.clone()).clone_from(waker);
                Poll::Pending
            }
        }
    }

    pub(super) async fn get(mut self) -> Result<T> {
        poll_fn(|context| self.poll(context.waker())).await
    }

    pub(super) fn wait(self) -> Result<T> {
        let is_due = |state: &mut State<T>| matches!(state.stage, Stage::Queued | Stage::Running);
        let state = self.0.is_done.wait_while(self.0.state.lock().unpoisoned(), is_due);
        match mem::replace(&mut state.unpoisoned().stage, Stage::Over) {
            Stage::Done(result) => result,
            _ => Err(given_up()),
        }
    }

    /// Returns once the work is over, or will never start.
    pub(super) fn settle(self) {
        self.call_off();
        let _ = self.wait();
    }

    pub(super) fn call_off(&self) {
        let stage = &mut self.0.state.lock().unpoisoned().stage;
        if matches!(stage, Stage::Queued) {
            *stage = Stage::Over;
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.call_off();
    }
}

impl<T> Promise<T> {
    /// False if the work was called off.
    pub(super) fn start(&self) -> bool {
        let stage = &mut self.0.state.lock().unpoisoned().stage;
        let is_wanted = matches!(stage, Stage::Queued);
        if is_wanted {
            *stage = Stage::Running;
        }
        is_wanted
    }

    pub(super) fn keep(self, result: Result<T>) {
        self.finish(|| result);
    }

    fn finish(&self, result: impl FnOnce() -> Result<T>) {
        let mut state = self.0.state.lock().unpoisoned();
        if matches!(state.stage, Stage::Queued | Stage::Running) {
            state.stage = Stage::Done(result());
            let waker = state.waker.take();
            drop(state);
            self.0.is_done.notify_one();
            waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.finish(|| Err(given_up()));
    }
}

fn given_up() -> Error {
    Error::new(ErrorKind::Cancelled, "the work on the device was given up")
}
