//! The result of work that another thread or task does, and that can be cancelled until it starts.

use crate::sync::{Condvar, Mutex, Unpoisoned};
use kvferry_hal::{Error, ErrorKind, Result};
use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

/// Dropping it cancels the work, unless that has started.
pub struct Pending<T>(Arc<Shared<T>>);

/// The worker's end. Dropping it fails the work.
pub struct Completer<T>(Arc<Shared<T>>);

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
    /// Cancelled, or done and taken.
    Over,
}

impl<T> Pending<T> {
    /// Work that is queued, and the end by which its worker completes it.
    pub fn new() -> (Completer<T>, Self) {
        let pending = Self::at(Stage::Queued);
        (Completer(pending.0.clone()), pending)
    }

    /// Work that is done already.
    pub fn ready(result: Result<T>) -> Self {
        Self::at(Stage::Done(result))
    }

    fn at(stage: Stage<T>) -> Self {
        let state = Mutex::new(State { stage, waker: None });
        Self(Arc::new(Shared { state, is_done: Condvar::new() }))
    }

    /// Gives the result only once.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<T>> {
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

    /// Suspends the task until the result has come.
    pub async fn get(mut self) -> Result<T> {
        poll_fn(|context| self.poll(context.waker())).await
    }

    /// Blocks the thread until the result has come.
    pub fn wait(self) -> Result<T> {
        let is_due = |state: &mut State<T>| matches!(state.stage, Stage::Queued | Stage::Running);
        let state = self.0.is_done.wait_while(self.0.state.lock().unpoisoned(), is_due);
        match mem::replace(&mut state.unpoisoned().stage, Stage::Over) {
            Stage::Done(result) => result,
            _ => Err(given_up()),
        }
    }

    /// Returns once the work is over, or will never start.
    pub fn cancel_and_wait(self) {
        self.cancel();
        let _ = self.wait();
    }

    /// Keeps the work from starting. False if it is running.
    pub fn cancel(&self) -> bool {
        let stage = &mut self.0.state.lock().unpoisoned().stage;
        if matches!(stage, Stage::Queued) {
            *stage = Stage::Over;
        }
        !matches!(stage, Stage::Running)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<T> Completer<T> {
    /// Whether nobody wants the work any more.
    pub fn is_cancelled(&self) -> bool {
        matches!(self.0.state.lock().unpoisoned().stage, Stage::Over)
    }

    /// False if the work was cancelled.
    pub fn start(&self) -> bool {
        let stage = &mut self.0.state.lock().unpoisoned().stage;
        let is_wanted = matches!(stage, Stage::Queued);
        if is_wanted {
            *stage = Stage::Running;
        }
        is_wanted
    }

    /// Gives the waiter `result`, unless the work was cancelled.
    pub fn complete(self, result: Result<T>) {
        self.finish(|| result);
    }

    fn finish(&self, result: impl FnOnce() -> Result<T>) {
        let mut state = self.0.state.lock().unpoisoned();
        if matches!(state.stage, Stage::Queued | Stage::Running) {
            state.stage = Stage::Done(result());
            let waker = state.waker.take();
            drop(state);
            self.0.is_done.notify_one();
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }
}

impl<T> Drop for Completer<T> {
    fn drop(&mut self) {
        self.finish(|| Err(given_up()));
    }
}

fn given_up() -> Error {
    Error::new(ErrorKind::Cancelled, "the work on the device was given up")
}
